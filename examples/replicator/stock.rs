//! A Secret replicator, on stock kube-rs.

mod reconciler;

use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::runtime::Controller;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::Config;
use kube::{Api, Client};

use self::reconciler::{COPY, SOURCE, error_policy, reconcile, source_of};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().init();
    let (labelled, copies) = (Config::default().labels(SOURCE), Config::default().labels(COPY));
    let client = Client::try_default().await?;
    let controller = Controller::new(Api::<Secret>::all(client.clone()), labelled).shutdown_on_signal();
    let sources = controller.store();
    let all_sources = move || sources.state().into_iter().map(|source| ObjectRef::from_obj(&*source));
    controller
        .watches(Api::all(client.clone()), Config::default(), move |_: Namespace| all_sources())
        .watches(Api::all(client.clone()), copies, |copy| source_of(&copy))
        .run(reconcile, error_policy, Arc::new(client))
        .count()
        .await;
    Ok(())
}
