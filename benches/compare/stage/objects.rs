//! The work: Notebooks like those of Kubeflow's web app, and pods like those a kubelet reports.

use std::ops::Range;

use serde_json::{Value, json};

const IMAGE: &str = "example.com/notebooks/jupyter-scipy:v1.10.0";
const STARTED: &str = "2026-01-01T00:00:00Z";

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Name {
    pub namespace: String,
    pub name: String,
}

impl Name {
    pub fn new(team: usize, name: impl Into<String>) -> Self {
        Self { namespace: namespace(team), name: name.into() }
    }
}

pub fn namespace(team: usize) -> String {
    format!("team-{team}")
}

/// Ten Notebooks to a namespace.
pub fn population(numbers: Range<usize>) -> Vec<Name> {
    numbers.map(|number| Name::new(number / 10, format!("notebook-{number}"))).collect()
}

pub fn notebook(name: &Name) -> Value {
    json!({
        "apiVersion": "kubeflow.org/v1",
        "kind": "Notebook",
        "metadata": {
            "name": name.name,
            "labels": {"app": name.name},
            "annotations": {"notebooks.kubeflow.org/server-type": "jupyter"},
        },
        "spec": {"template": {"spec": pod_spec(name)}},
    })
}

pub fn deployment(name: &Name) -> Value {
    let labels = json!({"app": name.name});
    let template = json!({"metadata": {"labels": labels}, "spec": pod_spec(name)});
    json!({"metadata": {"name": name.name}, "spec": {"selector": {"matchLabels": labels}, "template": template}})
}

pub fn pod(name: &Name) -> Value {
    let labels = json!({
        "app": name.name,
        "notebook-name": name.name,
        "statefulset": name.name,
        "controller-revision-hash": format!("{}-5d8f7c6b9d", name.name),
    });
    json!({"metadata": {"name": format!("{}-0", name.name), "labels": labels}, "spec": pod_spec(name)})
}

pub fn pod_status(name: &Name, is_ready: bool) -> Value {
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
        .map(|it| {
            let holds = is_ready || !it.ends_with("Ready");
            json!({"type": it, "status": if holds { "True" } else { "False" }, "lastTransitionTime": STARTED})
        });
    let server = json!({
        "name": name.name,
        "image": IMAGE,
        "imageID": format!("{IMAGE}@sha256:{:064}", 0),
        "containerID": format!("containerd://{:064}", 0),
        "ready": is_ready,
        "started": true,
        "restartCount": 0,
        "state": {"running": {"startedAt": STARTED}},
    });
    json!({"status": {
        "phase": "Running",
        "hostIP": "192.0.2.1",
        "podIP": "192.0.2.2",
        "startTime": STARTED,
        "conditions": conditions,
        "containerStatuses": [server],
    }})
}

fn pod_spec(name: &Name) -> Value {
    json!({
        "serviceAccountName": "default-editor",
        "containers": [{
            "name": name.name,
            "image": IMAGE,
            "imagePullPolicy": "IfNotPresent",
            "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"cpu": "2", "memory": "4Gi"}},
            "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}, {"name": "home", "mountPath": "/home/jovyan"}],
        }],
        "volumes": [
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
            {"name": "home", "persistentVolumeClaim": {"claimName": format!("{}-home", name.name)}},
        ],
    })
}
