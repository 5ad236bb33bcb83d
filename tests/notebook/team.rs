//! One namespace, as its user, its kubelet and its StatefulSet controller act on it.

use std::ops::Deref;
use std::time::Duration;

use dogwatch::testbed::{AuditEntry, ControlPlane, Requests, Rights};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

pub use crate::common::merged;
use crate::common::{Namespace, Replica, ReplicaBuilder, backdate_pod, eventually, planned, report};
use crate::servers::Servers;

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
        .allow(&["get", "list", "watch", "create", "update", "delete"], &["leases.coordination.k8s.io"])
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

pub fn annotations(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

pub fn pod_spec(spec: Value) -> Value {
    json!({"spec": {"template": {"spec": spec}}})
}

pub fn pod_template(notebook: &str) -> Value {
    let containers = json!([{"name": "server", "image": "jupyter:1"}]);
    json!({"metadata": {"labels": {"notebook-name": notebook}}, "spec": {"containers": containers}})
}

/// A pod spec whose home is on a volume claim.
pub fn with_claim() -> Value {
    let server = json!({"name": "server", "image": "jupyter:1", "volumeMounts": [{"name": "home", "mountPath": "/home/jovyan"}]});
    pod_spec(
        json!({"containers": [server], "volumes": [{"name": "home", "persistentVolumeClaim": {"claimName": "home"}}]}),
    )
}

pub struct Team<'a> {
    pub plane: &'a ControlPlane,
    namespace: Namespace,
}

impl Deref for Team<'_> {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl<'a> Team<'a> {
    pub async fn new(plane: &'a ControlPlane, name: &str) -> Self {
        Self { plane, namespace: Namespace::new(plane, name).await }
    }

    pub async fn create(&self, kind: &str, name: &str, object: Value) -> Value {
        self.namespace
            .create(kind, merged(object, json!({"apiVersion": null, "metadata": {"name": name}})))
            .await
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
        let template = self.until_exists("StatefulSet", statefulset).await["spec"]["template"].take();
        self.pod(statefulset, template, age).await;
        self.adopt_pod(statefulset).await;
    }

    /// Makes a pod that nothing owns.
    pub async fn pod(&self, statefulset: &str, template: Value, age: Duration) {
        self.pod_on_slow_node(statefulset, template, age, Duration::ZERO).await;
    }

    /// Likewise, on a node whose clock is `lag` behind.
    pub async fn pod_on_slow_node(&self, statefulset: &str, template: Value, age: Duration, lag: Duration) {
        let (name, created, since) = (format!("{statefulset}-0"), ago(age), ago(age + lag));
        let server = template["spec"]["containers"][0]["name"].as_str().unwrap().to_owned();
        self.create(
            "Pod",
            &name,
            merged(template, json!({"metadata": {"labels": {"controller-revision-hash": "one"}}})),
        )
        .await;
        if !age.is_zero() {
            backdate_pod(self.plane, &self.name, &name, &created).await;
        }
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
        self.pod(name, pod_template(name), 24 * HOUR).await;
        self.notebook(name, patch).await;
        self.adopt_pod(name).await;
    }

    /// Posts an Event about an object, as a controller or the kubelet would.
    pub async fn post(&self, event: &str, (kind, name): (&str, &str), severity: &str, reason: &str) {
        let uid = self.get(kind, name).await["metadata"]["uid"].take();
        let body = json!({
            "involvedObject": {"kind": kind, "namespace": self.name, "name": name, "uid": uid},
            "type": severity, "reason": reason, "message": "as it was said", "count": 1,
        });
        self.create("Event", event, body).await;
    }

    pub async fn is_stopped(&self, name: &str) -> bool {
        self.annotation(name, STOPPED).await.is_some()
    }

    /// Sees the Notebook through more checks than a warning and a stop would take.
    pub async fn assert_keeps_running(&self, servers: &Servers, name: &str) {
        let enough = servers.probes(name) + 6;
        eventually("it is checked", async || servers.probes(name) >= enough || self.is_stopped(name).await)
            .await;
        assert!(!self.is_stopped(name).await, "{name} was stopped");
    }

    /// Waits for the stop annotation, and returns its time.
    pub async fn until_stopped(&self, name: &str) -> Timestamp {
        eventually(&format!("{name} is stopped"), async || self.annotation(name, STOPPED).await)
            .await
            .parse()
            .unwrap()
    }

    pub async fn events(&self, name: &str, reason: &str) -> Vec<Value> {
        self.events_about("Notebook", name, reason).await
    }

    pub async fn event(&self, name: &str, reason: &str, text: &str) -> Value {
        self.until_event("Notebook", name, reason, text).await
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
        // A write shows in the object before it is answered, and in the audit log only after.
        eventually("its last write is audited", async || {
            self.writes_to(&name).contains(&"patch notebooks status".to_owned())
        })
        .await;
    }

    /// What `dogwatch explain` says about a Notebook.
    pub async fn explain(&self, name: &str) -> Value {
        report(self.plane, &["explain", &format!("{}/{name}", self.name)]).await["sessions"][0].take()
    }

    /// What `dogwatch plan` would do to a Notebook, as `effect Kind/name`.
    pub async fn planned(&self, name: &str) -> Vec<String> {
        planned(&report(self.plane, &["plan", "--kinds=notebook", "-n", &self.name]).await, name)
    }
}

/// What a tool prints for a person to read.
pub async fn printed(plane: &ControlPlane, args: &[&str]) -> String {
    let mut command = tokio::process::Command::from(crate::common::dogwatch());
    String::from_utf8(command.env("KUBECONFIG", plane.kubeconfig()).args(args).output().await.unwrap().stdout)
        .unwrap()
}

pub fn container(name: &str, state: Value) -> Value {
    json!({"name": name, "image": "image", "imageID": "", "ready": false, "restartCount": 0, "state": state})
}
