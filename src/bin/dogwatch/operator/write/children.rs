//! Whose child an object is, and the guarded writes that create, repair and remove one.
//!
//! Bodies are JSON throughout: a round trip through typed structs would drop fields they don't know.

use std::borrow::Borrow;
use std::time::Duration;

use dogwatch::objects::names::digest;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions, PropagationPolicy};
use kube::core::Request;
use kube::{Api, Resource, ResourceExt};

use serde_json::{Map, Value, json};

use crate::operator::read::resource::{Object, Session};
use crate::operator::read::{clock, namespaces};

/// Our name in `managedFields`, whatever the ring is called.
pub const FIELD_MANAGER: &str = "dogwatch";
/// A user who deletes a session and creates it again expects a fresh one, but for a moment the old children
/// still exist. The garbage collector gets this long to remove them before the new session adopts them.
const COLLECTION: Duration = Duration::from_secs(10);

/// What stands where a session's child belongs.
#[derive(Debug)]
pub enum Ownership<'a, K> {
    Missing,
    Ours(&'a K),
    /// Made for a session of this name, and without a live owner: restored from a backup, or orphaned.
    Orphan(&'a K),
    /// The child is being deleted, or is about to be collected. It can be neither repaired nor made again
    /// yet.
    Leaving,
    /// Someone else's object of the same name, to be left alone and reported.
    Foreign,
}

impl<'a, K: Resource> Ownership<'a, K> {
    /// `owner` is a session of `kind`. `is_marked` says whether an object that nothing owns was made for it.
    pub fn of(
        kind: &str,
        owner: &ObjectMeta,
        live: Option<&'a K>,
        is_marked: impl FnOnce(&K) -> bool,
    ) -> Self {
        let Some(live) = live else { return Self::Missing };
        let (child, references) = (live.meta(), live.owner_references());
        let is_owned = is_owned_by(child, owner);
        // Two sessions cannot have one name at once, so an owner with this kind and name but another uid must
        // be gone. Any other owner may still exist, so its child is never taken for an orphan.
        let is_namesake = |it: &OwnerReference| it.kind == kind && Some(&it.name) == owner.name.as_ref();
        let is_orphan =
            || if references.is_empty() { is_marked(live) } else { references.iter().all(is_namesake) };
        let awaits_collection = || {
            let created = owner.creation_timestamp.as_ref();
            !references.is_empty()
                && child.creation_timestamp.as_ref() < created
                && created.is_some_and(|at| clock::now().duration_since(at.0).unsigned_abs() < COLLECTION)
        };
        if !is_owned && !is_orphan() {
            Self::Foreign
        } else if child.deletion_timestamp.is_some() || (!is_owned && awaits_collection()) {
            Self::Leaving
        } else if is_owned {
            Self::Ours(live)
        } else {
            Self::Orphan(live)
        }
    }
}

/// Whether the API server still has this very session, and is not deleting it. To be asked before an
/// adoption: the caches may show an orphan before they show the deletion that made it one, and a
/// reference to a deleted session has the garbage collector remove the child.
pub async fn is_alive<K: Object>(api: &Api<K>, session: &K) -> kube::Result<bool> {
    let live = read_metadata(api, &session.name_any()).await?;
    Ok(live.is_some_and(|live| live.uid == session.uid() && live.deletion_timestamp.is_none()))
}

/// An object's metadata, read from the API server and not from a cache. It is a LIST, because a replica that
/// may watch a kind may list it, but may lack `get`.
pub async fn read_metadata<K: Object>(api: &Api<K>, name: &str) -> kube::Result<Option<ObjectMeta>> {
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    Ok(api.list_metadata(&named).await?.items.pop().map(|object| object.metadata))
}

/// Owners are matched by UID: the reference's `apiVersion` depends on who wrote it, and a name is reused.
pub fn is_owned_by(child: &ObjectMeta, owner: &ObjectMeta) -> bool {
    child.owner_references.iter().flatten().any(|reference| Some(&reference.uid) == owner.uid.as_ref())
}

/// Whether `pod` is the session's: the session owns `statefulset`, and `statefulset` owns `pod`.
///
/// Anyone who may create a session can name it after someone else's StatefulSet or pod. So a name, a
/// label or the lack of an owner never makes a pod the session's. A pod that has lost its owner, as in a
/// restore, counts again as soon as the StatefulSet's controller has adopted it.
pub fn is_pod_of(pod: &ObjectMeta, statefulset: &ObjectMeta, session: &ObjectMeta) -> bool {
    is_owned_by(statefulset, session) && is_owned_by(pod, statefulset)
}

/// The name of the object of `kind` that owns `child`, if one does.
pub fn owner_name<'a>(child: &'a ObjectMeta, kind: &str) -> Option<&'a str> {
    let mut references = child.owner_references.iter().flatten();
    references.find(|reference| reference.kind == kind).map(|reference| reference.name.as_str())
}

/// Finds the child of `owner`, which Open Data Hub may have given a generated name.
///
/// An owned child comes first: `named`, the one with the usual name, or else the oldest of `all`. With no
/// owned child, the result is `named`, even if that is someone else's and in the way, or else the oldest that
/// `is_orphan`.
pub fn find_child<K: Resource, C: Borrow<K>, All: IntoIterator<Item = C>>(
    owner: &ObjectMeta,
    named: Option<C>,
    all: impl Fn() -> All,
    is_orphan: impl Fn(&K) -> bool,
) -> Option<C> {
    let is_owned = |child: &C| is_owned_by(child.borrow().meta(), owner);
    if named.as_ref().is_some_and(is_owned) {
        return named;
    }
    let oldest = |is_wanted: &dyn Fn(&C) -> bool| {
        let wanted = all().into_iter().filter(|child| is_wanted(child));
        wanted.min_by_key(|child| (child.borrow().creation_timestamp(), child.borrow().name_any()))
    };
    oldest(&is_owned).or(named).or_else(|| oldest(&|child| is_orphan(child.borrow())))
}

/// The reference that has a child garbage-collected with its session.
pub fn owner_reference<K: Session>(owner: &K) -> OwnerReference {
    OwnerReference {
        api_version: K::REFERENCE_VERSION.into(),
        kind: K::kind(&()).into(),
        name: owner.meta().name.clone().unwrap_or_default(),
        uid: owner.uid().unwrap_or_default(),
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
    /// A StatefulSet labels its pod with its own name and 11 more characters, and a label may have 63.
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
    digest(&sorted.to_string(), 8)
}

pub async fn create<K: Object>(api: &Api<K>, object: &Value, dry_run: bool) -> kube::Result<K> {
    let params = PostParams { field_manager: Some(FIELD_MANAGER.into()), dry_run };
    let request = Request::new(api.resource_url()).create(&params, object.to_string().into_bytes());
    api.clone().into_client().request(request.map_err(kube::Error::BuildRequest)?).await
}

/// Sends a merge patch that applies only if the object is still exactly `live`.
pub async fn patch<K: Object>(api: &Api<K>, live: &K, patch: Value) -> kube::Result<K> {
    api.patch(&live.name_any(), &patch_params(), &guarded(live.meta(), patch)).await
}

/// Like [`patch`], for the status subresource.
pub async fn patch_status<K: Object>(api: &Api<K>, live: &K, patch: Value) -> kube::Result<K> {
    api.patch_status(&live.name_any(), &patch_params(), &guarded(live.meta(), patch)).await
}

pub fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() }
}

pub fn guarded(live: &ObjectMeta, mut patch: Value) -> Patch<Value> {
    let preconditions = json!({"metadata": {"uid": live.uid, "resourceVersion": live.resource_version}});
    json_patch::merge(&mut patch, &preconditions);
    Patch::Merge(patch)
}

/// Deletes the object if it is still exactly `live`. One that is already gone is no error.
pub async fn delete<K: Object>(api: &Api<K>, live: &K, propagation: PropagationPolicy) -> kube::Result<()> {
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
        _ if namespaces::is_terminating(error) => None,
        // 500 is among these because the API server answers so when it cannot reach an admission webhook.
        kube::Error::Api(status) if matches!(status.code, 400 | 403 | 413 | 422 | 500) => {
            Some(&status.message)
        }
        _ => None,
    }
}

/// Whether a refusal is for what the session's owner wrote, and so no fault of the cluster.
pub fn is_invalid(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if match status.code {
413 | 422 => true,
// A 400 means that the body could not be decoded, unless a webhook chose that code for its denial.
400 => !status.message.contains("admission webhook"),
_ => false })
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
    fn only_what_was_made_for_this_name_and_has_no_live_owner_is_an_orphan() {
        let ownership = |age: u64, owners: &[(&str, &str)], is_marked: bool| {
            let created = clock::now() - Duration::from_secs(age);
            let session = json!({"name": "lab", "uid": "new", "creationTimestamp": created});
            let owners: Vec<_> = owners
                .iter()
                .map(|(kind, name)| json!({"apiVersion": "v1", "kind": kind, "name": name, "uid": "old"}))
                .collect();
            let child =
                json!({"metadata": {"ownerReferences": owners, "creationTimestamp": "2020-01-01T00:00:00Z"}});
            let child: kube::api::DynamicObject = serde_json::from_value(child).unwrap();
            match Ownership::of("Notebook", &serde_json::from_value(session).unwrap(), Some(&child), |_| {
                is_marked
            }) {
                Ownership::Orphan(_) => "orphan",
                Ownership::Leaving => "leaving",
                Ownership::Foreign => "foreign",
                Ownership::Missing | Ownership::Ours(_) => "other",
            }
        };
        assert_eq!([ownership(0, &[], true), ownership(0, &[], false)], ["orphan", "foreign"]);
        let namesake = ("Notebook", "lab");
        assert_eq!(
            [ownership(0, &[namesake], true), ownership(60, &[namesake], false)],
            ["leaving", "orphan"]
        );
        for other in [("Notebook", "other"), ("Deployment", "lab")] {
            assert_eq!(
                [ownership(60, &[other], true), ownership(60, &[namesake, other], true)],
                ["foreign"; 2]
            );
        }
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
