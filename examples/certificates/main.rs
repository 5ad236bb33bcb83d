//! A certificate operator, on a ring. `stock.rs` is the same one without dogwatch.

mod reconciler;

use std::sync::Arc;

use dogwatch::{Ring, Settings, Watch};
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::watcher::Config;

use self::reconciler::{Certificate, ISSUED, error_policy, reconcile, signed_by};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().init();
    let (all, issued) = (Config::default(), Config::default().labels(ISSUED));
    let ring = Ring::new(Settings::from_env("certificates")?, kube::Config::infer().await?)?;
    let controller = ring.controller::<Certificate>(all.clone());
    let certificates = controller.store();
    controller
        .owns::<Secret>(issued)
        .watches(Watch::new(all).everywhere(), move |issuer| signed_by(issuer, certificates.state()))
        .reconcile(reconcile, error_policy, Arc::new(ring.client()));
    ring.run().await?;
    Ok(())
}
