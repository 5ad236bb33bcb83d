//! One namespace, as its user, its kubelet and its StatefulSet controller act on it.

use std::time::Duration;

use dogwatch::testbed::{AuditEntry, ControlPlane, Requests, Rights};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Api,
    api::{
        ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams,
        PostParams,
    },
};
use serde_json::{Value, json};

use crate::common::{Replica, ReplicaBuilder, dogwatch, eventually};

pub const STOPPED: &str = "kubeflow-resource-stopped";
pub const LAST_ACTIVITY: &str = "notebooks.kubeflow.org/last-activity";
pub const CHECKED: &str = "notebooks.kubeflow.org/last_activity_check_timestamp";
pub const RECORD: &str = "notebooks.dogwatch.dev/culling";
pub const IDLE_TIME: &str = "notebooks.dogwatch.dev/idle-time";
pub const MARK: &str = "dogwatch.dev/template";
pub const HOUR: Duration = Duration::from_secs(3600);

/// The rights that the manual lists as required.
pub fn required_rights() -> Rights {
    let routes = ["virtualservices.networking.istio.io", "httproutes.gateway.networking.k8s.io"];
    Rights::none()
        .allow(&["get", "list", "create", "update", "delete"], &["leases.coordination.k8s.io"])
        .allow(&["list", "watch", "patch"], &["notebooks.kubeflow.org"])
        .allow(&["patch"], &["notebooks.kubeflow.org/status"])
        .allow(
            &["list", "watch", "create", "patch"],
            &["statefulsets.apps", "services", routes[0], routes[1]],
        )
        .allow(&["list", "watch", "delete"], &["pods"])
        .allow(&["get", "list", "watch", "create", "patch"], &["events"])
        .allow(&["get"], &["pods.metrics.k8s.io"])
}

/// A replica with the rights that the manual lists and no others.
pub fn replica<'a>(plane: &'a ControlPlane, identity: &str) -> ReplicaBuilder<'a> {
    let rights = required_rights().allow(&["get"], &["namespaces"]);
    Replica::builder(plane, identity).rights([rights]).args(["--kinds", "notebook"])
}

pub fn ago(span: Duration) -> String {
    format!("{:.0}", Timestamp::now() - span)
}

pub fn time(text: &Value) -> Timestamp {
    text.as_str().unwrap().parse().unwrap()
}

pub fn merged(mut base: Value, patch: Value) -> Value {
    json_patch::merge(&mut base, &patch);
    base
}

pub fn annotations(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

pub fn pod_spec(spec: Value) -> Value {
    json!({"spec": {"template": {"spec": spec}}})
}

pub struct Team<'a> {
    pub plane: &'a ControlPlane,
    pub name: String,
}

impl<'a> Team<'a> {
    pub async fn new(plane: &'a ControlPlane, name: &str) -> Self {
        plane.create_namespaces([name]).await.unwrap();
        Self { plane, name: name.into() }
    }

    fn resource(kind: &str) -> ApiResource {
        let (group, version, name) = match kind {
            "Notebook" => ("kubeflow.org", "v1beta1", kind),
            "StatefulSet" | "Deployment" => ("apps", "v1", kind),
            "VirtualService" => ("networking.istio.io", "v1", kind),
            "HTTPRoute" => ("gateway.networking.k8s.io", "v1", kind),
            _ => ("", "v1", kind),
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, name))
    }

    pub fn api(&self, kind: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.plane.client(), &self.name, &Self::resource(kind))
    }

    pub async fn create(&self, kind: &str, name: &str, object: Value) -> Value {
        let base =
            json!({"apiVersion": Self::resource(kind).api_version, "kind": kind, "metadata": {"name": name}});
        let object = serde_json::from_value(merged(object, base)).unwrap();
        json!(self.api(kind).create(&PostParams::default(), &object).await.unwrap())
    }

    /// `null` if it does not exist.
    pub async fn get(&self, kind: &str, name: &str) -> Value {
        json!(self.api(kind).get_opt(name).await.unwrap())
    }

    pub async fn list(&self, kind: &str) -> Vec<Value> {
        self.api(kind)
            .list(&ListParams::default())
            .await
            .unwrap()
            .iter()
            .map(|object| json!(object))
            .collect()
    }

    pub async fn patch(&self, kind: &str, name: &str, patch: Value) -> Value {
        json!(self.api(kind).patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.unwrap())
    }

    pub async fn set_status(&self, kind: &str, name: &str, status: Value) {
        let patch = Patch::Merge(json!({"status": status}));
        self.api(kind).patch_status(name, &PatchParams::default(), &patch).await.unwrap();
    }

    pub async fn delete(&self, kind: &str, name: &str) {
        self.api(kind).delete(name, &DeleteParams::default()).await.unwrap();
    }

    /// Waits until the object's field at `pointer` equals `expected`, and returns the object.
    pub async fn until(&self, kind: &str, name: &str, pointer: &str, expected: impl Into<Value>) -> Value {
        let expected = expected.into();
        eventually(&format!("{kind} {name} has {expected} at {pointer:?}"), async || {
            let object = self.get(kind, name).await;
            if *object.pointer(pointer).unwrap_or(&Value::Null) == expected {
                Ok(object)
            } else {
                Err(object.to_string())
            }
        })
        .await
    }

    pub async fn exists(&self, kind: &str, name: &str) -> Value {
        self.until(kind, name, "/metadata/name", name).await
    }

    /// Takes a child's owner away, and waits for that same object to have it back.
    pub async fn assert_adopted_again(&self, kind: &str, name: &str) {
        let before = self.get(kind, name).await["metadata"].take();
        self.patch(kind, name, json!({"metadata": {"ownerReferences": null}})).await;
        let after =
            self.until(kind, name, "/metadata/ownerReferences", before["ownerReferences"].clone()).await;
        assert_eq!(after["metadata"]["uid"], before["uid"]);
    }

    /// Creates a Notebook whose one container is called `server`, with `patch` on top.
    pub async fn notebook(&self, name: &str, patch: Value) -> Value {
        let base = pod_spec(json!({"containers": [{"name": "server", "image": "jupyter:1"}]}));
        self.create("Notebook", name, merged(base, patch)).await
    }

    pub async fn annotate(&self, name: &str, key: &str, value: impl Into<Value>) {
        self.patch("Notebook", name, annotations(json!({key: value.into()}))).await;
    }

    pub async fn annotation(&self, name: &str, key: &str) -> Option<String> {
        self.get("Notebook", name).await["metadata"]["annotations"][key].as_str().map(str::to_owned)
    }

    /// Makes the pod of a StatefulSet, ready and running for `age`.
    pub async fn run_pod(&self, statefulset: &str, age: Duration) {
        let template = self.exists("StatefulSet", statefulset).await["spec"]["template"].take();
        self.pod(statefulset, template, age).await;
    }

    async fn pod(&self, statefulset: &str, template: Value, age: Duration) {
        let (name, since) = (format!("{statefulset}-0"), ago(age));
        let server = template["spec"]["containers"][0]["name"].as_str().unwrap().to_owned();
        self.create(
            "Pod",
            &name,
            merged(template, json!({"metadata": {"labels": {"controller-revision-hash": "one"}}})),
        )
        .await;
        let status = json!({
            "phase": "Running",
            "startTime": since,
            "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": since}],
            "containerStatuses": [container(&server, json!({"running": {"startedAt": since}}))],
        });
        self.set_status("Pod", &name, status).await;
    }

    /// A Notebook with a pod that has run for a day.
    ///
    /// The pod is whole before the Notebook exists, so that no check sees a run that has just begun.
    pub async fn old_notebook(&self, name: &str, patch: Value) {
        let containers = json!([{"name": "server", "image": "jupyter:1"}]);
        let template =
            json!({"metadata": {"labels": {"notebook-name": name}}, "spec": {"containers": containers}});
        self.pod(name, template, 24 * HOUR).await;
        self.notebook(name, patch).await;
        self.exists("StatefulSet", name).await;
    }

    pub async fn is_stopped(&self, name: &str) -> bool {
        self.annotation(name, STOPPED).await.is_some()
    }

    /// Waits for the stop annotation, and returns its time.
    pub async fn until_stopped(&self, name: &str) -> Timestamp {
        eventually(&format!("{name} is stopped"), async || self.annotation(name, STOPPED).await)
            .await
            .parse()
            .unwrap()
    }

    /// The Events with this reason on a Notebook, selected as the web app selects them.
    pub async fn events(&self, name: &str, reason: &str) -> Vec<Value> {
        let about = format!("involvedObject.kind=Notebook,involvedObject.name={name},reason={reason}");
        let events = self.api("Event").list(&ListParams::default().fields(&about)).await.unwrap();
        events.iter().map(|event| json!(event)).collect()
    }

    /// Waits for an Event with this reason whose message contains `text`.
    pub async fn event(&self, name: &str, reason: &str, text: &str) -> Value {
        eventually(&format!("{name} has an Event {reason} that says {text:?}"), async || {
            let events = self.events(name, reason).await;
            let found =
                events.iter().find(|event| event["message"].as_str().unwrap().contains(text)).cloned();
            found.ok_or_else(|| json!(events).to_string())
        })
        .await
    }

    /// Every write that a replica has sent to this namespace, refused ones too.
    pub fn writes(&self) -> Vec<AuditEntry> {
        let writes = self.plane.audit(Requests::writes().namespace(&self.name)).unwrap();
        writes.into_iter().filter(|entry| entry.user.contains(":testbed:")).collect()
    }

    /// The writes to objects called `name`, as `verb resource`.
    pub fn writes_to(&self, name: &str) -> Vec<String> {
        let writes = self.writes().into_iter().filter(|entry| entry.name == name);
        writes
            .map(|entry| format!("{} {} {}", entry.verb, entry.resource, entry.subresource).trim().to_owned())
            .collect()
    }

    /// Has a new Notebook served. Whatever was queued here before it has then had its turn.
    pub async fn settle(&self) {
        let name = format!("settle-{}", fastrand::u32(..));
        self.notebook(&name, annotations(json!({STOPPED: ""}))).await;
        self.until("Notebook", &name, "/status/readyReplicas", 0).await;
    }

    /// What `dogwatch explain` says about a Notebook.
    pub async fn explain(&self, name: &str) -> Value {
        self.report(&["explain", &format!("{}/{name}", self.name)]).await["sessions"][0].take()
    }

    /// What `dogwatch plan` would do to a Notebook, as `effect Kind/name`.
    pub async fn planned(&self, name: &str) -> Vec<String> {
        let plan = self.report(&["plan", "--kinds=notebook", "-n", &self.name]).await;
        let session = plan["sessions"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
        let text = |change: &Value, field: &str| change[field].as_str().unwrap().to_owned();
        let changes = session["changes"].as_array().unwrap().iter();
        changes.map(|change| format!("{} {}", text(change, "effect"), text(change, "object"))).collect()
    }

    async fn report(&self, args: &[&str]) -> Value {
        let mut command = dogwatch();
        command.env("KUBECONFIG", self.plane.kubeconfig()).args(args).arg("-ojson");
        let output = tokio::process::Command::from(command).output().await.unwrap();
        serde_json::from_slice(&output.stdout).unwrap()
    }
}

pub fn container(name: &str, state: Value) -> Value {
    json!({"name": name, "image": "image", "imageID": "", "ready": false, "restartCount": 0, "state": state})
}
