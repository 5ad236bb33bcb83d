//! One-off reads for `plan` and `explain`, which have no caches.

use std::collections::HashMap;

use anyhow::Context;
use futures::TryStreamExt;
use k8s_openapi::api::core::v1::Event;
use kube::Client;
use kube::api::ListParams;

use super::resource::Object;

/// Every `K` in `namespaces`, or in the cluster if none is named. `None` if the kind is not installed.
pub async fn list<K: Object>(
    client: &Client,
    kind: &K::DynamicType,
    namespaces: &[String],
    params: &ListParams,
) -> anyhow::Result<Option<Vec<K>>> {
    let scopes = match namespaces {
        [] => vec![None],
        named => named.iter().map(|namespace| Some(namespace.as_str())).collect(),
    };
    let mut objects = Vec::new();
    for namespace in scopes {
        let place = namespace.map_or("the cluster".into(), |namespace| format!("namespace {namespace}"));
        let found: Vec<K> = match dogwatch::list_pages(client, kind, namespace, params).try_concat().await {
            Err(kube::Error::Api(status)) if status.code == 404 => return Ok(None),
            Err(kube::Error::Api(status)) => Err(anyhow::anyhow!(status.message)),
            other => other.map_err(anyhow::Error::from),
        }
        .with_context(|| format!("cannot list {} in {place}", K::plural(kind)))?;
        objects.extend(found);
    }
    Ok(Some(objects))
}

/// The Events that match `fields`, by the uid of their subject. They only add detail, so it is no error
/// to lack the right to read them.
pub async fn events(
    client: &Client,
    namespaces: &[String],
    fields: &str,
) -> HashMap<Option<String>, Vec<Event>> {
    let found = list::<Event>(client, &(), namespaces, &ListParams::default().fields(fields)).await;
    let mut by_subject = HashMap::<_, Vec<_>>::new();
    for event in found.ok().flatten().unwrap_or_default() {
        by_subject.entry(event.involved_object.uid.clone()).or_default().push(event);
    }
    by_subject
}
