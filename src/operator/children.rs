//! Whose child an object is, and the guarded writes that create, repair and remove one.
//!
//! Bodies are JSON throughout: a round trip through typed structs would drop fields they don't know.

use std::{borrow::Borrow, fmt::Debug};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions, PropagationPolicy},
    core::Request,
};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

/// Our name in `managedFields`, whatever the ring is called.
pub const FIELD_MANAGER: &str = "dogwatch";
/// Names the revision of its StatefulSet that a pod was made from.
pub const REVISION_LABEL: &str = "controller-revision-hash";

/// What stands where a session's child belongs.
#[derive(Debug)]
pub enum Claim<'a, K> {
    Missing,
    Ours(&'a K),
    /// Being deleted: it can be neither repaired nor made again yet.
    Leaving,
    /// Someone else's object of the same name, to be left alone and reported.
    Foreign,
}

impl<'a, K: Resource> Claim<'a, K> {
    pub fn of(owner: &ObjectMeta, live: Option<&'a K>) -> Self {
        match live {
            None => Self::Missing,
            Some(live) if !is_owned_by(live.meta(), owner) => Self::Foreign,
            Some(live) if live.meta().deletion_timestamp.is_some() => Self::Leaving,
            Some(live) => Self::Ours(live),
        }
    }
}

/// Owners are matched by UID: the reference's `apiVersion` depends on who wrote it, and a name is reused.
pub fn is_owned_by(child: &ObjectMeta, owner: &ObjectMeta) -> bool {
    child.owner_references.iter().flatten().any(|reference| Some(&reference.uid) == owner.uid.as_ref())
}

/// The name of the object of `kind` that owns `child`, if one does.
pub fn owner_name<'a>(child: &'a ObjectMeta, kind: &str) -> Option<&'a str> {
    let mut references = child.owner_references.iter().flatten();
    references.find(|reference| reference.kind == kind).map(|reference| reference.name.as_str())
}

/// The child of `owner`: `named` if it is that, else the oldest of `all` that is, whatever its name.
/// Failing both, `named`, which is then in the way.
pub fn find_child<K: Resource, C: Borrow<K>, All: IntoIterator<Item = C>>(
    owner: &ObjectMeta,
    named: Option<C>,
    all: impl FnOnce() -> All,
) -> Option<C> {
    let is_owned = |child: &C| is_owned_by(child.borrow().meta(), owner);
    if named.as_ref().is_some_and(is_owned) {
        return named;
    }
    let owned = all().into_iter().filter(is_owned);
    owned.min_by_key(|child| (child.borrow().creation_timestamp(), child.borrow().name_any())).or(named)
}

/// The reference that has a child garbage-collected with its session.
pub fn owner_reference(api_version: &str, kind: &str, owner: &ObjectMeta) -> OwnerReference {
    OwnerReference {
        api_version: api_version.into(),
        kind: kind.into(),
        name: owner.name.clone().unwrap_or_default(),
        uid: owner.uid.clone().unwrap_or_default(),
        controller: Some(true),
        block_owner_deletion: Some(true),
    }
}

/// Why no Service can have this name.
pub fn service_name_problem(name: &str) -> Option<&'static str> {
    if name.contains('.') {
        Some("a Service's name cannot contain a dot")
    } else if !name.starts_with(|first: char| first.is_ascii_lowercase()) {
        Some("a Service's name must start with a letter")
    } else if name.len() > 63 {
        Some("a Service's name has at most 63 characters")
    } else {
        None
    }
}

/// Why no session, with its Service and its pod, can have this name.
pub fn name_problem(name: &str) -> Option<String> {
    /// A pod's [`REVISION_LABEL`] is the name and 11 more characters, and may have 63.
    const LONGEST: usize = 52;
    if name.len() > LONGEST {
        return Some(format!("it has {} characters, and a pod allows {LONGEST}", name.len()));
    }
    service_name_problem(name).map(str::to_owned)
}

/// The JSON merge patch that turns `from` into `to`.
pub fn merge_patch(from: &Value, to: &Value) -> Value {
    let (Value::Object(from), Value::Object(to)) = (from, to) else { return to.clone() };
    let removed = from.keys().filter(|key| !to.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = to.iter().filter_map(|(key, new)| {
        let old = from.get(key).unwrap_or(&Value::Null);
        (old != new).then(|| (key.clone(), merge_patch(old, new)))
    });
    Value::Object(removed.chain(changed).collect::<Map<_, _>>())
}

/// A short digest of `value`. It is stored on objects, so it must never change.
pub fn fingerprint(value: &Value) -> String {
    let mut sorted = value.clone();
    sorted.sort_all_objects();
    Sha256::digest(sorted.to_string()).iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}

pub async fn create<K>(api: &Api<K>, object: &Value) -> kube::Result<K>
where
    K: Resource + Clone + DeserializeOwned,
{
    let request = Request::new(api.resource_url())
        .create(
            &PostParams { field_manager: Some(FIELD_MANAGER.into()), dry_run: false },
            object.to_string().into_bytes(),
        )
        .map_err(kube::Error::BuildRequest)?;
    api.clone().into_client().request(request).await
}

/// Sends a merge patch that applies only if the object is still exactly `live`.
pub async fn patch<K>(api: &Api<K>, live: &K, patch: Value) -> kube::Result<K>
where
    K: Resource + Clone + Debug + DeserializeOwned,
{
    api.patch(&live.name_any(), &patch_params(), &guarded(live.meta(), patch)).await
}

/// Like [`patch`], for the status subresource.
pub async fn patch_status<K>(api: &Api<K>, live: &K, patch: Value) -> kube::Result<K>
where
    K: Resource + Clone + Debug + DeserializeOwned,
{
    api.patch_status(&live.name_any(), &patch_params(), &guarded(live.meta(), patch)).await
}

fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() }
}

fn guarded(live: &ObjectMeta, mut patch: Value) -> Patch<Value> {
    let preconditions = json!({"metadata": {"uid": live.uid, "resourceVersion": live.resource_version}});
    json_patch::merge(&mut patch, &preconditions);
    Patch::Merge(patch)
}

/// Deletes the object if it is still exactly `live`. One that is already gone is no error.
pub async fn delete<K>(api: &Api<K>, live: &K, propagation: PropagationPolicy) -> kube::Result<()>
where
    K: Resource + Clone + Debug + DeserializeOwned,
{
    let params = DeleteParams {
        preconditions: Some(Preconditions { uid: live.uid(), resource_version: live.resource_version() }),
        propagation_policy: Some(propagation),
        ..DeleteParams::default()
    };
    api.delete_opt(&live.name_any(), &params).await.map(drop)
}

/// Whether a write failed only because the cache was a moment behind: the object has changed, or is gone.
pub fn is_stale(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if matches!(status.code, 404 | 409))
}

/// The server's words, if it refused a write for a reason that the session's owner should hear:
/// validation, admission, quota or RBAC.
pub fn refusal(error: &kube::Error) -> Option<&str> {
    match error {
        // A webhook that cannot be reached is a 500.
        kube::Error::Api(status) if matches!(status.code, 400 | 403 | 413 | 422 | 500) => {
            Some(&status.message)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merge_patch_turns_one_value_into_the_other() {
        let from = json!({"state": {"waiting": {"reason": "x"}}, "list": [1, 2], "same": {"a": 1}});
        let to = json!({"state": {"running": {}}, "list": [2], "same": {"a": 1}, "new": 0});
        let patch = merge_patch(&from, &to);
        assert_eq!(patch, json!({"state": {"waiting": null, "running": {}}, "list": [2], "new": 0}));
        let mut patched = from;
        json_patch::merge(&mut patched, &patch);
        assert_eq!(patched, to);
    }

    #[test]
    fn a_changed_or_deleted_object_is_no_failure() {
        let stale = |code| is_stale(&kube::Error::Api(kube::core::Status::default().with_code(code).boxed()));
        assert_eq!([404, 409, 403, 500].map(stale), [true, true, false, false]);
    }

    #[test]
    fn the_fingerprint_is_a_stored_format() {
        assert_eq!(fingerprint(&json!({"b": [2], "a": 1})), "0855bfc20eb6cfaa");
    }
}
