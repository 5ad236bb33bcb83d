//! Decoding metadata without building the trees in `managedFields`, which take longer than all the
//! rest of an object.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, ObjectMeta, OwnerReference, Time};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// The fields that anything here reads.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata<Managed> {
    name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    generation: Option<i64>,
    creation_timestamp: Option<Time>,
    deletion_timestamp: Option<Time>,
    finalizers: Option<Vec<String>>,
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<BTreeMap<String, String>>,
    /// Boxed, so that it has no spare room.
    owner_references: Option<Box<[OwnerReference]>>,
    managed_fields: Option<Managed>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Writer {
    manager: Option<String>,
    subresource: Option<String>,
    time: Option<Time>,
    fields_v1: Option<Box<RawValue>>,
}

impl<Managed> Metadata<Managed> {
    fn finish(self, entries: impl FnOnce(Managed) -> Option<Vec<ManagedFieldsEntry>>) -> ObjectMeta {
        ObjectMeta {
            name: self.name,
            namespace: self.namespace,
            uid: self.uid,
            resource_version: self.resource_version,
            generation: self.generation,
            creation_timestamp: self.creation_timestamp,
            deletion_timestamp: self.deletion_timestamp,
            finalizers: self.finalizers,
            labels: self.labels,
            annotations: self.annotations,
            owner_references: self.owner_references.map(Vec::from),
            managed_fields: self.managed_fields.and_then(entries),
            ..ObjectMeta::default()
        }
    }
}

/// Leaves out `managedFields`.
pub fn without_writers<'de, D: Deserializer<'de>>(input: D) -> Result<ObjectMeta, D::Error> {
    Ok(Metadata::deserialize(input)?.finish(|IgnoredAny| None))
}

/// Keeps who wrote and when. It keeps what they wrote only if that includes the field `telling`.
pub fn with_writers_of<'de, D: Deserializer<'de>>(input: D, telling: &str) -> Result<ObjectMeta, D::Error> {
    let entry = |Writer { manager, subresource, time, fields_v1 }| {
        let telling = fields_v1.filter(|fields| fields.get().contains(telling));
        let fields_v1 = telling.and_then(|fields| serde_json::from_str(fields.get()).ok());
        ManagedFieldsEntry { manager, subresource, time, fields_v1, ..ManagedFieldsEntry::default() }
    };
    Ok(Metadata::deserialize(input)?
        .finish(|writers: Vec<Writer>| Some(writers.into_iter().map(entry).collect())))
}

/// An object, read for all of its metadata.
#[derive(Deserialize)]
pub(crate) struct Whole {
    #[serde(default)]
    pub(crate) metadata: ObjectMeta,
}

/// The metadata in `json`. What is no object has none.
pub(crate) fn whole_of(json: &[u8]) -> ObjectMeta {
    serde_json::from_slice(json).map(|Whole { metadata }| metadata).unwrap_or_default()
}

/// The same, [without its writers](without_writers).
pub(crate) fn brief_of(json: &[u8]) -> ObjectMeta {
    #[derive(Deserialize)]
    struct Brief {
        #[serde(deserialize_with = "without_writers")]
        metadata: ObjectMeta,
    }
    serde_json::from_slice(json).map(|Brief { metadata }| metadata).unwrap_or_default()
}
