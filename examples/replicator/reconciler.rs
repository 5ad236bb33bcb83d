//! Copies each Secret labelled `example.com/replicate-to: GROUP` into every namespace labelled
//! `example.com/group: GROUP`, and removes the copies that are no longer wanted. Nothing here knows about dogwatch.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use kube::runtime::controller::Action;
use kube::runtime::finalizer::{self, Event, finalizer};
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

pub const SOURCE: &str = "example.com/replicate-to";
/// Its value is the source's uid.
pub const COPY: &str = "example.com/copy-of";
const ORIGIN: &str = "example.com/source-namespace";
const GROUP: &str = "example.com/group";

type Error = finalizer::Error<kube::Error>;

pub async fn reconcile(source: Arc<Secret>, client: Arc<Client>) -> Result<Action, Error> {
    let sources = Api::namespaced(Client::clone(&client), &source.namespace().unwrap_or_default());
    finalizer(&sources, "example.com/copies", source, async |event| match event {
        Event::Apply(source) => {
            let group = source.labels().get(SOURCE).cloned().unwrap_or_default();
            let members = ListParams::default().labels(&format!("{GROUP}={group}"));
            let namespaces = Api::<Namespace>::all(Client::clone(&client)).list_metadata(&members).await?;
            copy_to(namespaces.iter().map(ResourceExt::name_any).collect(), &source, &client).await
        }
        Event::Cleanup(source) => copy_to(Vec::new(), &source, &client).await,
    })
    .await
}

/// Leaves a copy in exactly `namespaces`. Another Secret of the same name stays as it is.
async fn copy_to(namespaces: Vec<String>, source: &Secret, client: &Client) -> kube::Result<Action> {
    let (name, uid) = (source.name_any(), source.uid().unwrap_or_default());
    let within = |namespace: &str| Api::<Secret>::namespaced(client.clone(), namespace);
    let metadata = json!({"name": name, "labels": {COPY: uid, ORIGIN: source.namespace()}});
    let copy = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": source.type_, "data": source.data});
    for namespace in &namespaces {
        let found = within(namespace).get_opt(&name).await?;
        if found.is_none_or(|it| it.labels().get(COPY) == Some(&uid) && it.data != source.data) {
            within(namespace)
                .patch(&name, &PatchParams::apply("replicator").force(), &Patch::Apply(&copy))
                .await?;
        }
    }
    let ours = ListParams::default().labels(&format!("{COPY}={uid}"));
    for copy in Api::<Secret>::all(client.clone()).list_metadata(&ours).await? {
        if let Some(namespace) = copy.namespace().filter(|it| !namespaces.contains(it)) {
            let unchanged = Preconditions { uid: copy.uid(), resource_version: copy.resource_version() };
            within(&namespace).delete(&name, &DeleteParams::default().preconditions(unchanged)).await?;
        }
    }
    Ok(Action::await_change())
}

pub fn source_of(copy: &Secret) -> Option<ObjectRef<Secret>> {
    Some(ObjectRef::new(&copy.name_any()).within(copy.labels().get(ORIGIN)?))
}

pub fn error_policy(_: Arc<Secret>, _: &Error, _: Arc<Client>) -> Action {
    Action::requeue(Duration::from_secs(5))
}
