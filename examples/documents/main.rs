//! An operator of files outside the cluster, on a ring. `stock.rs` is the same one without dogwatch.

mod reconciler;

use dogwatch::{Ring, Settings, Watch};
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::Config;

use self::reconciler::{CREDENTIALS, Context, Document, error_policy, reconcile};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().init();
    let named = Config::default().fields(&format!("metadata.name={CREDENTIALS}"));
    let ring = Ring::new(Settings::from_env("documents")?, kube::Config::infer().await?)?;
    let credentials = Watch::new(named).within(ring.client().default_namespace()).everywhere();
    let controller = ring.controller::<Document>(Config::default());
    let documents = controller.store();
    let all_documents = move || documents.state().into_iter().map(|document| ObjectRef::from_obj(&*document));
    let controller = controller.watches(credentials, move |_: &Secret| all_documents());
    controller.reconcile(reconcile, error_policy, Context::new(ring.client())?);
    ring.run().await?;
    Ok(())
}
