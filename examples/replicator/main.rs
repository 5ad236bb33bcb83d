//! A Secret replicator, on a ring. `stock.rs` is the same one without dogwatch.

mod reconciler;

use std::sync::Arc;

use dogwatch::{Ring, Settings, Watch};
use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::Config;

use self::reconciler::{COPY, SOURCE, error_policy, reconcile, source_of};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().init();
    let (labelled, copies) = (Config::default().labels(SOURCE), Config::default().labels(COPY));
    let ring = Ring::new(Settings::from_env("replicator")?, kube::Config::infer().await?)?;
    let controller = ring.controller::<Secret>(labelled);
    let sources = controller.store();
    let all_sources = move || sources.state().into_iter().map(|source| ObjectRef::from_obj(&*source));
    controller
        .watches(Watch::new(Config::default()).everywhere(), move |_: &Namespace| all_sources())
        .watches(Watch::new(copies).everywhere(), source_of)
        .reconcile(reconcile, error_policy, Arc::new(ring.client()));
    ring.run().await?;
    Ok(())
}
