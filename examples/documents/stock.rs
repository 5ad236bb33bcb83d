//! An operator of files outside the cluster, on stock kube-rs.

mod reconciler;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::runtime::Controller;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::Config;
use kube::{Api, Client};

use self::reconciler::{CREDENTIALS, Context, Document, error_policy, reconcile};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().init();
    let named = Config::default().fields(&format!("metadata.name={CREDENTIALS}"));
    let client = Client::try_default().await?;
    let controller = Controller::new(Api::<Document>::all(client.clone()), Config::default());
    let documents = controller.store();
    let all_documents = move || documents.state().into_iter().map(|document| ObjectRef::from_obj(&*document));
    let controller =
        controller.watches(Api::default_namespaced(client.clone()), named, move |_: Secret| all_documents());
    controller.shutdown_on_signal().run(reconcile, error_policy, Context::new(client)?).count().await;
    Ok(())
}
