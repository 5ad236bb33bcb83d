//! A certificate operator, on stock kube-rs.

mod reconciler;

use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::Controller;
use kube::runtime::watcher::Config;
use kube::{Api, Client};

use self::reconciler::{Certificate, ISSUED, error_policy, reconcile, signed_by};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().init();
    let (all, issued) = (Config::default(), Config::default().labels(ISSUED));
    let client = Client::try_default().await?;
    let controller = Controller::new(Api::<Certificate>::all(client.clone()), all.clone());
    let certificates = controller.store();
    controller
        .owns(Api::<Secret>::all(client.clone()), issued)
        .watches(Api::all(client.clone()), all, move |issuer| signed_by(&issuer, certificates.state()))
        .shutdown_on_signal()
        .run(reconcile, error_policy, Arc::new(client))
        .count()
        .await;
    Ok(())
}
