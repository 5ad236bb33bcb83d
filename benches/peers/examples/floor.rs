//! The least that any operator can do: list the Notebooks, and make each one's three writes once.

use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use kube::{Api, Client, ResourceExt};
use peers::{CONCURRENCY, Notebook};
use serde_json::json;

type Error = Box<dyn std::error::Error>;

#[tokio::main]
async fn main() -> Result<(), Error> {
    let client = Client::try_default().await?;
    let notebooks = Api::<Notebook>::all_with(client.clone(), &peers::notebook_resource());
    stream::iter(notebooks.list(&ListParams::default()).await?)
        .map(Ok)
        .try_for_each_concurrent(usize::from(CONCURRENCY), |notebook| serve(&client, notebook))
        .await?;
    // It stays, so that what it used can be read.
    std::future::pending().await
}

async fn serve(client: &Client, notebook: Notebook) -> Result<(), Error> {
    let namespace = notebook.namespace().unwrap_or_default();
    let at = |group: &str, plural: &str| Request::new(format!("{group}/namespaces/{namespace}/{plural}"));
    let (post, status) = (PostParams::default(), Patch::Merge(json!({"status": peers::status(0, None)})));
    for request in [
        at("/apis/apps/v1", "statefulsets")
            .create(&post, peers::statefulset(&notebook).to_string().into())?,
        at("/api/v1", "services").create(&post, peers::service(&notebook).to_string().into())?,
        at("/apis/kubeflow.org/v1", "notebooks").patch_subresource(
            "status",
            &notebook.name_any(),
            &PatchParams::default(),
            &status,
        )?,
    ] {
        client.request_text(request).await?;
    }
    Ok(())
}
