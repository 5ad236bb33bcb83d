//! One namespace of a control plane, and the moves that users and a kubelet make in it.

use std::{process::Output, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use dogwatch::testbed::{ControlPlane, Requests, Rights};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::common::{
    LEASE_NAMESPACE, Replica, ReplicaBuilder, dogwatch, equal, eventually, plane_with_crds, throughout,
};

pub const NAMESPACE: &str = "team";
pub const SERVERS: &str = "jupyterservers";
pub const SETS: &str = "statefulsets";
pub const CLAIMS: &str = "persistentvolumeclaims";
pub const CHILD_KINDS: [&str; 6] = [SETS, "services", "ingresses", "configmaps", "secrets", CLAIMS];
pub const POD_SPEC: &str = "/spec/template/spec";
pub const LONG_AGO: &str = "2020-01-01T00:00:00+00:00";
/// Long enough for a write loop, or a one-second threshold, to show.
pub const A_WHILE: Duration = Duration::from_secs(3);

/// The rights that the manual lists as required for this kind, and no more.
pub fn rights() -> Rights {
    let children =
        ["statefulsets.apps", "services", "ingresses.networking.k8s.io", "configmaps", "secrets", CLAIMS];
    Rights::none()
        .allow(&["get", "list", "watch", "patch", "delete"], &["jupyterservers.amalthea.dev"])
        .allow(&["update"], &["jupyterservers.amalthea.dev/finalizers"])
        .allow(&["get", "list", "watch", "create", "patch"], &children)
        .allow(&["get", "list", "watch", "delete"], &["pods"])
        .allow(&["get", "list", "watch", "create"], &["events"])
        .allow(&["get"], &["pods.metrics.k8s.io"])
}

pub fn ring_rights() -> Rights {
    Rights::none()
        .allow(&["get", "list", "create", "update", "delete"], &["leases.coordination.k8s.io"])
        .allow(&["create"], &["events"])
        .in_namespace(LEASE_NAMESPACE)
}

pub fn merged(mut base: Value, patch: Value) -> Value {
    json_patch::merge(&mut base, &patch);
    base
}

pub fn json_patch(operations: Value) -> Value {
    json!({"type": "application/json-patch+json", "patch": operations})
}

pub fn merge_patch(patch: Value) -> Value {
    json!({"type": "application/merge-patch+json", "patch": patch})
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn owner(object: &Value) -> Value {
    let metadata = &object["metadata"];
    json!([{"apiVersion": object["apiVersion"], "kind": object["kind"], "name": metadata["name"], "uid": metadata["uid"], "controller": true}])
}

/// The status of a pod that has been ready, or not, since `since`.
pub fn pod_status(ready: bool, since: &str) -> Value {
    json!({
        "phase": "Running",
        "podIP": "127.0.0.1",
        "startTime": since,
        "conditions": [{"type": "Ready", "status": if ready { "True" } else { "False" }, "lastTransitionTime": since}],
        "containerStatuses": [{"name": "jupyter-server", "ready": ready, "restartCount": 0, "state": {"running": {"startedAt": since}}}],
    })
}

pub fn now() -> String {
    format!("{:.0}", Timestamp::now())
}

pub struct World {
    pub plane: ControlPlane,
}

impl World {
    pub async fn start() -> Self {
        Self::on(plane_with_crds().await).await
    }

    pub async fn on(plane: ControlPlane) -> Self {
        plane.create_namespaces([NAMESPACE, LEASE_NAMESPACE]).await.unwrap();
        Self { plane }
    }

    pub fn replica(&self, identity: &str) -> ReplicaBuilder<'_> {
        Replica::builder(&self.plane, identity)
            .args(["--kinds=jupyterserver", "--shards=1"])
            .rights([rights(), ring_rights()])
    }

    /// Sends JSON to `plural`, or `plural/name[/subresource]`. An object that is not there is null.
    async fn send(&self, method: &str, path: &str, body: &Value) -> Value {
        let group = match path.split('/').next().unwrap() {
            SERVERS => "apis/amalthea.dev/v1alpha1",
            SETS => "apis/apps/v1",
            "ingresses" => "apis/networking.k8s.io/v1",
            _ => "api/v1",
        };
        let request = http::Request::builder()
            .method(method)
            .uri(format!("/{group}/namespaces/{NAMESPACE}/{path}"))
            .header(
                "content-type",
                if method == "PATCH" { "application/merge-patch+json" } else { "application/json" },
            )
            .body(if body.is_null() { Vec::new() } else { body.to_string().into_bytes() });
        match self.plane.client().request(request.unwrap()).await {
            Err(kube::Error::Api(status)) if status.code == 404 && method == "GET" => Value::Null,
            reply => reply.unwrap(),
        }
    }

    pub async fn get(&self, plural: &str, name: &str) -> Value {
        self.send("GET", &format!("{plural}/{name}"), &Value::Null).await
    }

    pub async fn list(&self, plural: &str) -> Vec<Value> {
        self.send("GET", plural, &Value::Null).await["items"].as_array().unwrap().clone()
    }

    pub async fn create(&self, plural: &str, object: Value) -> Value {
        self.send("POST", plural, &object).await
    }

    pub async fn patch(&self, plural: &str, name: &str, patch: Value) -> Value {
        self.send("PATCH", &format!("{plural}/{name}"), &patch).await
    }

    pub async fn delete(&self, plural: &str, name: &str) {
        self.send("DELETE", &format!("{plural}/{name}"), &Value::Null).await;
    }

    /// A JupyterServer at `/<name>`, with `more` merged in.
    pub async fn create_server(&self, name: &str, more: Value) -> Value {
        let server = json!({
            "apiVersion": "amalthea.dev/v1alpha1",
            "kind": "JupyterServer",
            "metadata": {"name": name},
            "spec": {"routing": {"host": "example.com", "path": format!("/{name}")}},
        });
        self.create(SERVERS, merged(server, more)).await
    }

    pub async fn hibernate(&self, name: &str, hibernated: bool) {
        self.patch(SERVERS, name, json!({"spec": {"jupyterServer": {"hibernated": hibernated}}})).await;
    }

    /// Waits until the object has `expected` at the JSON `pointer`, and returns the object.
    pub async fn until(&self, plural: &str, name: &str, pointer: &str, expected: impl Into<Value>) -> Value {
        let expected = expected.into();
        eventually(&format!("{pointer} of {plural}/{name}"), async || {
            let object = self.get(plural, name).await;
            equal(object.pointer(pointer).unwrap_or(&Value::Null), &expected).map(|()| object.clone())
        })
        .await
    }

    pub async fn until_state(&self, name: &str, state: &str) -> Value {
        self.until(SERVERS, name, "/status/state", state).await
    }

    pub async fn until_exists(&self, plural: &str, name: &str) -> Value {
        let exists = async || Some(self.get(plural, name).await).filter(|object| !object.is_null());
        eventually(&format!("{plural}/{name} exists"), exists).await
    }

    /// Waits for the StatefulSet, then does what its controller and a kubelet would.
    pub async fn run_pod(&self, name: &str, status: Value) {
        let set = self.until_exists(SETS, name).await;
        let template = &set["spec"]["template"];
        let metadata = json!({"name": format!("{name}-0"), "labels": template["metadata"]["labels"], "ownerReferences": owner(&set)});
        self.create("pods", json!({"metadata": metadata, "spec": template["spec"]})).await;
        self.set_pod_status(name, status).await;
    }

    pub async fn set_pod_status(&self, name: &str, status: Value) {
        self.patch("pods", &format!("{name}-0/status"), json!({"status": status})).await;
    }

    /// Stands in for the metrics API with a CRD of the same path.
    pub async fn install_metrics_api(&self) {
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": "pods.metrics.k8s.io", "annotations": {"api-approved.kubernetes.io": "unapproved, a test"}},
            "spec": {
                "group": "metrics.k8s.io",
                "scope": "Namespaced",
                "names": {"kind": "PodMetrics", "plural": "pods"},
                "versions": [{"name": "v1beta1", "served": true, "storage": true, "schema": schema}],
            },
        });
        self.plane.apply_object(&crd).await.unwrap();
    }

    pub async fn set_cpu(&self, name: &str, cpu: &str) {
        let sample = json!({
            "apiVersion": "metrics.k8s.io/v1beta1",
            "kind": "PodMetrics",
            "metadata": {"name": format!("{name}-0"), "namespace": NAMESPACE},
            "containers": [{"name": "jupyter-server", "usage": {"cpu": cpu, "memory": "2048Ki"}}],
        });
        self.plane.apply_object(&sample).await.unwrap();
    }

    pub async fn token(&self, name: &str) -> String {
        let secret = self.until_exists("secrets", name).await;
        String::from_utf8(BASE64_STANDARD.decode(text(&secret["data"]["jupyterServerAppToken"])).unwrap())
            .unwrap()
    }

    /// Waits for an Event with `reason` about the JupyterServer, and returns it.
    pub async fn event(&self, name: &str, reason: &str) -> Value {
        eventually(&format!("{name} has a {reason} Event"), async || {
            let is_wanted = |event: &Value| {
                let about = &event["involvedObject"];
                about["kind"] == "JupyterServer" && about["name"] == name && event["reason"] == reason
            };
            self.list("events").await.into_iter().find(is_wanted)
        })
        .await
    }

    pub async fn children_of(&self, name: &str) -> Vec<Value> {
        let mut children = Vec::new();
        for plural in CHILD_KINDS {
            children.extend(self.list(plural).await);
        }
        children.retain(|child| child["metadata"]["ownerReferences"][0]["name"] == name);
        children
    }

    /// What `replica` has asked to write in the namespace, as `verb plural/name`.
    pub fn writes(&self, replica: &Replica) -> Vec<String> {
        let entries = self.plane.audit(Requests::writes().namespace(NAMESPACE)).unwrap();
        let own = entries.iter().filter(|entry| entry.user == replica.user.name());
        own.map(|entry| format!("{} {}/{}", entry.verb, entry.resource, entry.name)).collect()
    }

    /// Waits for a spell in which `replica` writes nothing. A write loop has none.
    pub async fn until_at_rest(&self, replica: &Replica) -> Vec<String> {
        for _ in 0..3 {
            let before = self.writes(replica);
            tokio::time::sleep(A_WHILE).await;
            if self.writes(replica) == before {
                return before;
            }
        }
        panic!("it keeps writing: {:?}", self.writes(replica));
    }

    pub async fn assert_restart_writes_nothing(&self, replica: &mut Replica) {
        let before = self.until_at_rest(replica).await;
        replica.stop().await;
        replica.respawn();
        let sessions = self.list(SERVERS).await.len() as f64;
        eventually("every session has been looked at", async || {
            replica.metric("controller_runtime_reconcile_total", &[("controller", "jupyterserver")]).await
                >= sessions
        })
        .await;
        throughout(A_WHILE / 3, "a restart writes nothing", async || {
            equal(self.writes(replica), before.clone())
        })
        .await;
    }

    /// Runs a subcommand as the administrator, and returns its JSON.
    pub fn report(&self, args: &[&str]) -> Value {
        json_of(
            dogwatch().env("KUBECONFIG", self.plane.kubeconfig()).args(args).arg("-ojson").output().unwrap(),
        )
    }

    pub fn explain(&self, name: &str) -> Value {
        self.report(&["explain", &format!("{NAMESPACE}/{name}"), "--lease-namespace", LEASE_NAMESPACE])["sessions"][0].take()
    }
}

pub fn json_of(output: Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

/// What a plan would do to the session `name`, as `effect Kind/name`.
pub fn planned(plan: &Value, name: &str) -> Vec<String> {
    let session =
        plan["sessions"].as_array().unwrap().iter().find(|session| session["name"] == name).unwrap();
    let changes = session["changes"].as_array().unwrap();
    changes.iter().map(|change| format!("{} {}", text(&change["effect"]), text(&change["object"]))).collect()
}

#[track_caller]
pub fn assert_contains(value: &Value, expected: &str) {
    assert!(text(value).contains(expected), "{value} lacks {expected:?}");
}
