//! One namespace of a control plane, and the moves that users and a kubelet make in it.

use std::ops::Deref;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dogwatch::testbed::{ControlPlane, Requests, Rights};
use jiff::Timestamp;
use serde_json::{Value, json};

pub use crate::common::merged;
use crate::common::{
    LEASE_NAMESPACE, Namespace, Replica, ReplicaBuilder, equal, eventually, metrics_api, plane_with_crds,
    report, throughout,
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
        .allow(&["get", "list", "watch", "create", "update", "delete"], &["leases.coordination.k8s.io"])
        .allow(&["create"], &["events"])
        .in_namespace(LEASE_NAMESPACE)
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

/// Makes two tests of `async fn $name(World)`: with JupyterServers served alone, and beside Notebooks.
macro_rules! alone_and_beside_notebooks {
    ($name:ident) => {
        mod $name {
            use crate::world::World;

            #[tokio::test]
            async fn alone() {
                super::$name(World::start().await).await;
            }

            #[tokio::test]
            async fn beside_notebooks() {
                super::$name(World::start().await.with_notebooks()).await;
            }
        }
    };
}
pub(crate) use alone_and_beside_notebooks;

pub struct World {
    pub plane: ControlPlane,
    namespace: Namespace,
    serves_notebooks: bool,
}

impl Deref for World {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl World {
    pub async fn start() -> Self {
        Self::on(plane_with_crds().await).await
    }

    pub async fn on(plane: ControlPlane) -> Self {
        plane.create_namespaces([NAMESPACE, LEASE_NAMESPACE]).await.unwrap();
        Self { namespace: Namespace::existing(&plane, NAMESPACE), plane, serves_notebooks: false }
    }

    /// Its replicas serve both kinds, which then share the watches that they have in common.
    pub fn with_notebooks(self) -> Self {
        Self { serves_notebooks: true, ..self }
    }

    /// The rights that its replicas need where sessions are.
    pub fn rights(&self) -> Rights {
        let notebooks = ["notebooks.kubeflow.org", "notebooks.kubeflow.org/status"];
        if self.serves_notebooks { rights().allow(&["list", "watch", "patch"], &notebooks) } else { rights() }
    }

    pub fn replica(&self, identity: &str) -> ReplicaBuilder<'_> {
        let kinds = if self.serves_notebooks { "notebook,jupyterserver" } else { "jupyterserver" };
        Replica::builder(&self.plane, identity)
            .args(["--kinds", kinds, "--shards=1"])
            .rights([self.rights(), ring_rights()])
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

    pub async fn until_state(&self, name: &str, state: &str) -> Value {
        self.until(SERVERS, name, "/status/state", state).await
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
        self.set_status("pods", &format!("{name}-0"), status).await;
    }

    pub async fn install_metrics_api(&self) {
        self.plane.apply_object(&metrics_api()).await.unwrap();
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
        self.until_event("JupyterServer", name, reason, "").await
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

    /// Waits for a period in which `replica` writes nothing. A write loop has none.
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

    pub async fn report(&self, args: &[&str]) -> Value {
        report(&self.plane, args).await
    }

    pub async fn explain(&self, name: &str) -> Value {
        self.report(&["explain", &format!("{NAMESPACE}/{name}"), "--lease-namespace", LEASE_NAMESPACE]).await
            ["sessions"][0]
            .take()
    }
}

#[track_caller]
pub fn assert_contains(value: &Value, expected: &str) {
    assert!(text(value).contains(expected), "{value} lacks {expected:?}");
}
