//! Server-side apply that sends nothing when nothing would change.

use std::fmt::Debug;

use k8s_openapi::ByteString;
use kube::api::{Patch, PatchParams};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::compare::covers;
use crate::objects::names::digest;

/// Applies `desired` as the field manager `manager`, unless `live` already matches it.
///
/// Returns the server's reply if it wrote, to be passed to [`Cache::record`](crate::Cache::record),
/// and `None` if it sent nothing. It writes when:
///
/// - `live` is `None`;
/// - `live` does not [cover](covers) `desired`;
/// - `desired` sets other fields than it did last time, so that a field you drop is removed. To know
///   this, an annotation under `dogwatch.dev/` holds a digest of the field names (never the values).
///
/// Conflicts with other managers are forced, as a controller should. The write applies only if the
/// object is still exactly `live`: a stale cache gets a 409, and the newer object then triggers
/// another reconcile. `status` is ignored.
///
/// ```no_run
/// # use k8s_openapi::api::core::v1::ConfigMap;
/// # async fn reconcile(client: kube::Client, cache: dogwatch::Cache<ConfigMap>, desired: ConfigMap)
/// # -> kube::Result<()> {
/// let api = kube::Api::namespaced(client, "team-a");
/// let live = cache.get("team-a", "settings");
/// if let Some(reply) = dogwatch::apply(&api, "my-operator", live.as_deref(), &desired).await? {
///     cache.record(reply);
/// }
/// # Ok(()) }
/// ```
pub async fn apply<K>(api: &Api<K>, manager: &str, live: Option<&K>, desired: &K) -> kube::Result<Option<K>>
where
    K: Resource + Clone + Debug + Serialize + DeserializeOwned,
{
    let mut body = body(manager, serde_json::to_value(desired).map_err(kube::Error::SerdeError)?)?;
    if let Some(live) = live {
        let mut stored = serde_json::to_value(live).map_err(kube::Error::SerdeError)?;
        if let Some(stored) = stored.as_object_mut() {
            // The items of a LIST come without these.
            stored.extend(["apiVersion", "kind"].map(|key| (key.into(), body[key].clone())));
        }
        if covers(&stored, &as_stored(body.clone())) {
            return Ok(None);
        }
        body["metadata"]["uid"] = json!(live.uid());
        body["metadata"]["resourceVersion"] = json!(live.resource_version());
    }
    api.patch(&desired.name_any(), &PatchParams::apply(manager).force(), &Patch::Apply(body)).await.map(Some)
}

/// `desired` without what is the server's to set, and with the digest of its fields.
fn body(manager: &str, mut desired: Value) -> kube::Result<Value> {
    let Some(metadata) = desired.get_mut("metadata").and_then(Value::as_object_mut) else {
        return Err(kube::Error::SerdeError(serde::ser::Error::custom(
            "the object to apply has no metadata",
        )));
    };
    for key in ["uid", "resourceVersion", "generation", "creationTimestamp", "managedFields"] {
        metadata.remove(key);
    }
    // Two managers may apply to one object. With one annotation they would overwrite each other's digest for
    // ever, so each has its own.
    let key = format!("dogwatch.dev/fields-{}", digest(manager, 4));
    if let Some(annotations) = metadata.get_mut("annotations").and_then(Value::as_object_mut) {
        annotations.remove(&key);
    }
    if let Some(object) = desired.as_object_mut() {
        object.remove("status");
    }
    let mut fields = shape(&desired);
    fields.sort_all_objects();
    desired["metadata"]["annotations"][key] = digest(&fields.to_string(), 8).into();
    Ok(desired)
}

/// The fields of `value`, without their values.
fn shape(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let set = fields.iter().filter(|(_, value)| !value.is_null());
            set.map(|(key, value)| (key.clone(), shape(value))).collect()
        }
        Value::Array(items) => items.iter().map(shape).collect(),
        _ => Value::Null,
    }
}

/// A Secret's `stringData` is write-only: the server moves it into `data`.
fn as_stored(mut body: Value) -> Value {
    if body["apiVersion"] == "v1"
        && body["kind"] == "Secret"
        && let Some(Value::Object(texts)) =
            body.as_object_mut().and_then(|secret| secret.remove("stringData"))
    {
        for (key, text) in texts {
            body["data"][key] = json!(ByteString(text.as_str().unwrap_or_default().into()));
        }
    }
    body
}
