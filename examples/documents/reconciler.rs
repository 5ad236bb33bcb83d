//! Keeps a file for each Document in the folder `DOCUMENTS_FOLDER`, sealed with a key from the operator's own
//! namespace. A finalizer removes the file. Nothing here knows about dogwatch.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::runtime::controller::Action;
use kube::runtime::finalizer::{self, Event, finalizer};
use kube::{Api, Client, ResourceExt};
use kube_derive::CustomResource;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha512_256};

/// The Secret with the `key`.
pub const CREDENTIALS: &str = "documents";

#[derive(Clone, Debug, CustomResource, Deserialize, Serialize)]
#[kube(group = "example.com", version = "v1", kind = "Document", schema = "disabled", namespaced)]
pub struct DocumentSpec {
    text: String,
}

pub struct Context {
    client: Client,
    folder: PathBuf,
}

impl Context {
    pub fn new(client: Client) -> Result<Arc<Self>, &'static str> {
        let folder = std::env::var_os("DOCUMENTS_FOLDER").ok_or("DOCUMENTS_FOLDER must name a folder")?;
        Ok(Arc::new(Self { client, folder: folder.into() }))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the credentials: {0}")]
    Credentials(#[from] kube::Error),
    #[error("cannot change the file: {0}")]
    File(#[from] std::io::Error),
}

pub async fn reconcile(
    document: Arc<Document>,
    context: Arc<Context>,
) -> Result<Action, finalizer::Error<Error>> {
    let namespace = document.namespace().unwrap_or_default();
    // Neither name can have a slash or an underscore.
    let path = context.folder.join(format!("{namespace}_{}", document.name_any()));
    let documents = Api::namespaced(context.client.clone(), &namespace);
    finalizer(&documents, "example.com/file", document, async |event| {
        match event {
            Event::Apply(document) => {
                let secret =
                    Api::<Secret>::default_namespaced(context.client.clone()).get(CREDENTIALS).await?;
                let key = secret.data.unwrap_or_default().remove("key").unwrap_or_default();
                let seal = Sha512_256::new().chain_update(key.0).chain_update(&document.spec.text).finalize();
                let seal: String = seal.iter().map(|byte| format!("{byte:02x}")).collect();
                std::fs::write(path, format!("{seal}\n{}", document.spec.text))?;
            }
            Event::Cleanup(_) => match std::fs::remove_file(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                other => other?,
            },
        }
        Ok(Action::await_change())
    })
    .await
}

pub fn error_policy(_: Arc<Document>, _: &finalizer::Error<Error>, _: Arc<Context>) -> Action {
    Action::requeue(Duration::from_secs(5))
}
