//! A tenant operator, on a ring. `stock.rs` is the same one without dogwatch.

mod reconciler;

use std::sync::Arc;

use dogwatch::{Ring, Settings};
use k8s_openapi::api::core::v1::{Namespace, ResourceQuota};
use k8s_openapi::api::rbac::v1::RoleBinding;
use kube::runtime::watcher::Config;

use self::reconciler::{LABEL, Tenant, error_policy, reconcile};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().init();
    let ours = || Config::default().labels(LABEL);
    let ring = Ring::new(Settings::from_env("tenants")?, kube::Config::infer().await?)?;
    let controller = ring.controller::<Tenant>(Config::default()).unsharded();
    let controller =
        controller.owns::<Namespace>(ours()).owns::<ResourceQuota>(ours()).owns::<RoleBinding>(ours());
    controller.reconcile(reconcile, error_policy, Arc::new(ring.client()));
    ring.run().await?;
    Ok(())
}
