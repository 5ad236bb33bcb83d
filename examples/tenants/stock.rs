//! A tenant operator, on stock kube-rs.

mod reconciler;

use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Namespace, ResourceQuota};
use k8s_openapi::api::rbac::v1::RoleBinding;
use kube::runtime::Controller;
use kube::runtime::watcher::Config;
use kube::{Api, Client};

use self::reconciler::{LABEL, Tenant, error_policy, reconcile};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().init();
    let ours = || Config::default().labels(LABEL);
    let client = Client::try_default().await?;
    let controller = Controller::new(Api::<Tenant>::all(client.clone()), Config::default())
        .owns(Api::<Namespace>::all(client.clone()), ours())
        .owns(Api::<ResourceQuota>::all(client.clone()), ours())
        .owns(Api::<RoleBinding>::all(client.clone()), ours());
    controller.shutdown_on_signal().run(reconcile, error_policy, Arc::new(client)).count().await;
    Ok(())
}
