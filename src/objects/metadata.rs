//! The metadata in the reply to a write.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde::Deserialize;
use serde::de::DeserializeOwned;

#[derive(Deserialize)]
pub(super) struct WithMeta<Meta> {
    #[serde(default)]
    pub(super) metadata: Meta,
}

/// All of it, or as much as `Meta` asks for. A reply that is no object has none.
pub(super) fn metadata<Meta: DeserializeOwned + Default>(reply: &[u8]) -> Meta {
    serde_json::from_slice(reply).map(|it: WithMeta<Meta>| it.metadata).unwrap_or_default()
}

/// The name, and what a [`Fingerprint`](super::loops::Fingerprint) is made of. Every reply is read
/// for these, and `managedFields` would take longer than all of them.
pub(super) fn identity(reply: &[u8]) -> ObjectMeta {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Identity {
        name: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        generation: Option<i64>,
        deletion_timestamp: Option<Time>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
    }
    let Identity { name, uid, resource_version, generation, deletion_timestamp, labels, annotations } =
        metadata(reply);
    ObjectMeta {
        name,
        uid,
        resource_version,
        generation,
        deletion_timestamp,
        labels,
        annotations,
        ..ObjectMeta::default()
    }
}
