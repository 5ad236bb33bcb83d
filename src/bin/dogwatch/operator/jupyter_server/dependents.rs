//! What exists of one session: its children, its pod and what was last said about creating that pod.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ConfigMap, Event, PersistentVolumeClaim, Pod, Secret, Service};
use k8s_openapi::api::networking::v1::Ingress;
use kube::api::{ApiResource, DynamicObject};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::render::{self, AUTHORIZED_USERS};
use super::resource::{
    ADOPTED, CHANGED_UNDER, CHILD_KEY, CONFIGMAP, JupyterServer, KIND, PARENT_NAME, PARENT_UID, STATEFULSET,
};
use super::workload;
use super::workload::{FOUND_ANNOTATION, RESOURCES_ANNOTATION};
use crate::operator::read::{pods, storage};
use crate::operator::write::{children, events};

pub const STATEFULSET_EVENTS: &str = "involvedObject.kind=StatefulSet";

/// The kinds that are watched, and that patches may always add.
pub fn child_kinds() -> [ApiResource; 6] {
    [
        ApiResource::erase::<StatefulSet>(&()),
        ApiResource::erase::<Service>(&()),
        ApiResource::erase::<Ingress>(&()),
        ApiResource::erase::<ConfigMap>(&()),
        ApiResource::erase::<Secret>(&()),
        ApiResource::erase::<PersistentVolumeClaim>(&()),
    ]
}

pub fn watched_kind(api_version: &str, kind: &str) -> Option<ApiResource> {
    child_kinds().into_iter().find(|watched| watched.api_version == api_version && watched.kind == kind)
}

/// The field in which [`trim`] leaves its conclusions about what it drops. No object has it by itself.
const SUMMARY: &str = "summary";

/// Drops all that is not read from the cache: above all a Secret's data, and the pod template, whose
/// variables may be credentials. The reply to a write is trimmed twice, which changes nothing more.
pub fn trim(object: &mut DynamicObject) {
    let spec = &object.data["spec"];
    let jupyter = &spec["template"]["spec"]["containers"][0];
    let mut kept = json!({"status": object.data["status"]});
    if let Some(summary) = object.data.get(SUMMARY).cloned().or_else(|| summarise(&object.data)) {
        kept[SUMMARY] = summary;
    }
    if spec["replicas"].is_number() {
        kept["spec"] = json!({
            "replicas": spec["replicas"],
            "podManagementPolicy": spec["podManagementPolicy"],
            "updateStrategy": spec["updateStrategy"],
            "template": {"spec": {"containers": [{"image": jupyter["image"], "resources": jupyter["resources"]}]}},
        });
    }
    if let Some(node) = spec["nodeName"].as_str() {
        kept["spec"] = json!({"nodeName": node});
    }
    object.data = kept;
    object.annotations_mut().retain(|key, _| {
        [RESOURCES_ANNOTATION, FOUND_ANNOTATION, ADOPTED, CHANGED_UNDER].contains(&key.as_str())
    });
    object.managed_fields_mut().iter_mut().for_each(|entry| entry.fields_v1 = None);
}

fn summarise(data: &Value) -> Option<Value> {
    if let Some(file) = data["data"][AUTHORIZED_USERS].as_str() {
        return Some(json!({"users": render::digest_of_users(file)}));
    }
    let pod = data.pointer("/spec/template/spec").unwrap_or(&data["spec"]);
    pod["containers"].is_array().then(|| {
        json!({"isEphemeral": storage::is_ephemeral(pod), "hasFrozenUsers": render::has_frozen_users(pod)})
    })
}

/// The digest of the addresses in a trimmed ConfigMap, if it lists any for oauth2-proxy.
pub fn users_digest(trimmed: &DynamicObject) -> Option<&str> {
    trimmed.data[SUMMARY]["users"].as_str()
}

fn is_ephemeral(trimmed: &DynamicObject) -> bool {
    trimmed.data[SUMMARY]["isEphemeral"] == true
}

/// The names of the sessions that have to look at `child`: its owner's, and the one in its label, which is all
/// that an orphan has. Whether it belongs to one of them is for [`Dependents::admit`] to say.
pub fn parent_names(child: &DynamicObject) -> Vec<&str> {
    let labelled = child.labels().get(PARENT_NAME).map(String::as_str);
    let mut names: Vec<_> = children::owner_name(&child.metadata, KIND).into_iter().chain(labelled).collect();
    names.dedup();
    names
}

/// Reads a child from the API server, untrimmed. Null if the session owns none of that name.
pub async fn read_child(
    client: &Client,
    server: &JupyterServer,
    kind: &ApiResource,
    name: &str,
) -> kube::Result<Value> {
    let child =
        Api::<DynamicObject>::namespaced_with(client.clone(), server.namespace(), kind).get_opt(name).await?;
    Ok(json!(child.filter(|child| children::is_owned_by(&child.metadata, &server.metadata))))
}

#[derive(Default)]
pub struct Dependents {
    /// By key, each as `status.children` shows it.
    pub children: BTreeMap<String, Value>,
    pub statefulset: Option<Arc<DynamicObject>>,
    pub config: Option<Arc<DynamicObject>>,
    pub pod: Option<MainPod>,
    /// The latest Event in which the StatefulSet's controller says that it did or could not create the pod.
    pub creation: Option<Arc<Event>>,
    /// Objects that are labelled as the session's children, and that it does not own. They may be orphans.
    pub unowned: Vec<Unowned>,
    /// When the session took over children that were made for an earlier one, as after a restore from backup.
    pub restored: Option<Timestamp>,
    /// When the oldest child was made.
    pub built: Option<Timestamp>,
}

#[derive(Clone)]
pub struct Unowned {
    pub key: String,
    pub kind: ApiResource,
    pub object: Arc<DynamicObject>,
}

pub struct MainPod {
    /// As `status.mainPod` shows it, with the fields that `Pod` does not know.
    pub entry: Value,
    pub typed: Pod,
    is_ephemeral: bool,
}

impl Dependents {
    /// Takes `object` in if it is a child of `server`.
    pub fn admit(&mut self, server: &JupyterServer, kind: &ApiResource, object: &Arc<DynamicObject>) {
        let Some(key) = object.labels().get(CHILD_KEY) else { return };
        if !children::is_owned_by(&object.metadata, &server.metadata) {
            if object.labels().get(PARENT_NAME).is_some_and(|name| name == server.name()) {
                self.unowned.push(Unowned { key: key.clone(), kind: kind.clone(), object: object.clone() });
            }
            return;
        }
        // Some backup tools point a restored child's owner reference at the restored session, so nothing is
        // adopted. The label still has the old uid, and gives the restore away.
        if object.labels().get(PARENT_UID).is_some_and(|uid| uid != server.id()) {
            self.restored = self.restored.max(server.creation_timestamp().map(|time| time.0));
        }
        // Someone's copy of a child, such as a backup of the Secret, has the same labels and owner. The object
        // whose uid the status records wins, and failing that the lowest uid, so that all replicas agree.
        let recorded = server.created().and_then(|created| created.get(key)?.as_str());
        let rank = |uid: &Value| (uid.as_str() != recorded, uid.as_str().map(str::to_owned));
        if self.children.get(key).is_none_or(|held| rank(&json!(object.uid())) <= rank(&held["uid"])) {
            self.insert(key, kind, object);
        }
    }

    pub fn insert(&mut self, key: &str, kind: &ApiResource, object: &Arc<DynamicObject>) {
        self.children.insert(key.to_owned(), entry(&kind.api_version, &kind.kind, object));
        self.restored =
            self.restored.max(object.annotations().get(ADOPTED).and_then(|time| time.parse().ok()));
        self.built = self.built.into_iter().chain(object.creation_timestamp().map(|time| time.0)).min();
        if key == STATEFULSET {
            self.statefulset = Some(object.clone());
        } else if key == CONFIGMAP && kind.kind == "ConfigMap" {
            self.config = Some(object.clone());
        }
    }

    /// Each child's uid, by its key.
    pub fn uids(&self) -> Map<String, Value> {
        self.children.iter().map(|(key, child)| (key.clone(), child["uid"].clone())).collect()
    }

    /// The name of the child under `key`, which a patch may have changed.
    pub fn name_of<'a>(&'a self, key: &str, server: &'a JupyterServer) -> &'a str {
        self.children.get(key).and_then(|child| child["name"].as_str()).unwrap_or(server.name())
    }

    /// The child under `key` with all that [`trim`] drops, from the API server. Null if there is none.
    pub async fn read<K: Resource<DynamicType = ()>>(
        &self,
        key: &str,
        client: &Client,
        server: &JupyterServer,
    ) -> kube::Result<Value> {
        read_child(client, server, &ApiResource::erase::<K>(&()), self.name_of(key, server)).await
    }

    pub fn pod_name(&self, server: &JupyterServer) -> String {
        format!("{}-0", self.name_of(STATEFULSET, server))
    }

    /// Takes `pod` in if the session owns it through its StatefulSet. Anyone can make a pod of the right
    /// name and labels, and an earlier session of this name may have left one behind.
    pub fn set_pod(&mut self, server: &JupyterServer, pod: Option<&DynamicObject>) {
        let own = pod.zip(self.statefulset.as_ref()).and_then(|(pod, set)| {
            children::is_pod_of(&pod.metadata, &set.metadata, &server.metadata).then_some(pod)
        });
        self.pod = own.map(|pod| MainPod {
            entry: entry("v1", "Pod", pod),
            is_ephemeral: is_ephemeral(pod),
            typed: Pod {
                metadata: pod.metadata.clone(),
                spec: pods::placed_on(pod.data["spec"]["nodeName"].as_str()),
                status: Option::deserialize(&pod.data["status"]).ok().flatten(),
            },
        });
    }

    pub fn read_events(&mut self, events: impl IntoIterator<Item = Arc<Event>>) {
        let uid = self.statefulset.as_ref().and_then(|set| set.uid());
        let about_the_pod = events
            .into_iter()
            .filter(|event| uid.is_some() && event.involved_object.uid == uid && is_about_creation(event));
        self.creation = about_the_pod.max_by_key(|event| (events::last_seen(event), event.reason.clone()));
    }

    /// The pod, unless it is on its way out or about to be replaced.
    pub fn current_pod(&self) -> Option<&Pod> {
        let pod = &self.pod.as_ref()?.typed;
        let outdated = self.statefulset.as_ref().is_some_and(|set| workload::is_outdated(set, pod));
        (pod.metadata.deletion_timestamp.is_none() && !outdated).then_some(pod)
    }

    /// Whether the session is awake, with a pod in which someone may have work.
    pub fn is_in_use(&self, server: &JupyterServer) -> bool {
        !server.is_hibernated()
            && self.statefulset.as_deref().is_some_and(workload::is_scaled_up)
            && self.pod.as_ref().is_some_and(|pod| pods::may_hold_work(&pod.typed))
    }

    /// Whether the session's files go with its pod, so that hibernation erases them. Patches can replace
    /// the workspace's volume, so the pod decides and not `spec.storage`.
    pub fn loses_files(&self) -> bool {
        let by_template = || self.statefulset.as_deref().is_some_and(is_ephemeral);
        self.pod.as_ref().map_or_else(by_template, |pod| pod.is_ephemeral)
    }

    /// Whether hibernation would now erase files that someone may have made.
    pub fn holds_only_copy(&self) -> bool {
        self.pod.as_ref().is_some_and(|pod| storage::holds_only_copy(&pod.typed, self.loses_files()))
    }

    /// Whether the list of addresses has changed under a pod that [cannot see that](render::has_frozen_users).
    pub fn pod_has_old_users(&self) -> bool {
        let marked = self.config.as_ref().and_then(|config| config.annotations().get(CHANGED_UNDER));
        self.pod.as_ref().is_some_and(|pod| marked.is_some() && pod.typed.metadata.uid.as_ref() == marked)
            && self.statefulset.as_ref().is_some_and(|set| set.data[SUMMARY]["hasFrozenUsers"] == true)
    }

    pub fn has_claim(&self) -> bool {
        self.children.values().any(|child| child["kind"] == "PersistentVolumeClaim")
    }

    /// Whether the session's creation ran to its end, and it still has every child that it got.
    /// The spec of such a session is not rendered. An older Amalthea may have made it, with patches that would
    /// fail on today's manifests.
    pub fn has_all_children(&self, server: &JupyterServer) -> bool {
        server.created().is_some_and(|created| created.keys().all(|key| self.children.contains_key(key)))
    }

    /// The children's uids, if the status records other ones. When a deleted child is made again and the status
    /// write then fails, the next pass finds nothing to repair. The new uid must be recorded all the same.
    pub fn unrecorded_uids(&self, server: &JupyterServer) -> Option<Map<String, Value>> {
        let recorded = server.created()?;
        let live = recorded.keys().map(|key| Some((key.clone(), self.children.get(key)?["uid"].clone())));
        live.collect::<Option<Map<_, _>>>().filter(|live| live != recorded)
    }
}

/// Whether an Event on a StatefulSet tells of an attempt to create its pod.
pub fn is_about_creation(event: &Event) -> bool {
    matches!(event.reason.as_deref(), Some("FailedCreate" | "SuccessfulCreate"))
}

fn entry(api_version: &str, kind: &str, object: &DynamicObject) -> Value {
    json!({
        "apiVersion": api_version,
        "kind": kind,
        "name": object.metadata.name,
        "uid": object.metadata.uid,
        "status": object.data["status"],
    })
}

/// A StatefulSet at `replicas`, and a pod with `status` if there is one.
#[cfg(test)]
pub fn example(replicas: u8, status: Option<Value>) -> Dependents {
    let object = |value| serde_json::from_value::<DynamicObject>(value).unwrap();
    let mut dependents = Dependents::default();
    let owned_by =
        |uid| json!([{"apiVersion": "v1", "kind": "Any", "name": "lab", "uid": uid, "controller": true}]);
    let metadata = json!({"name": "lab", "uid": "set", "ownerReferences": owned_by("u-1")});
    let set = object(json!({"metadata": metadata, "spec": {"replicas": replicas}}));
    dependents.insert(STATEFULSET, &child_kinds()[0], &Arc::new(set));
    let metadata = json!({"name": "lab-0", "uid": "pod", "ownerReferences": owned_by("set"), "creationTimestamp": "2026-01-01T00:00:00Z"});
    let pod = status.map(|status| object(json!({"metadata": metadata, "status": status})));
    dependents.set_pod(&super::resource::example(json!({})), pod.as_ref());
    dependents
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_credential_is_cached() {
        let container =
            json!({"env": [{"name": "A", "value": "hush"}], "resources": {"limits": {"cpu": "1"}}});
        for body in [
            json!({"data": {"token": "hush"}}),
            json!({"spec": {"replicas": 1, "template": {"spec": {"containers": [container]}}}}),
            json!({"spec": {"containers": [container]}}),
        ] {
            let mut object = json!({"metadata": {"annotations": {"kubectl.kubernetes.io/last-applied-configuration": "hush"}}});
            json_patch::merge(&mut object, &body);
            let mut object = serde_json::from_value(object).unwrap();
            trim(&mut object);
            assert!(!json!(object).to_string().contains("hush"), "{body}");
        }
    }
}
