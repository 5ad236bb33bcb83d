//! The Notebook, and the StatefulSet, Service and status that the peers give it. They match what
//! dogwatch writes, so that the API server has the same work whoever asks.

use k8s_openapi::api::core::v1::{Pod, PodTemplateSpec};
use kube::ResourceExt;
use kube::core::{ApiResource, GroupVersionKind, Object};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const CONCURRENCY: u16 = 16;
pub const NAME_LABEL: &str = "notebook-name";

pub type Notebook = Object<NotebookSpec, Value>;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct NotebookSpec {
    template: PodTemplateSpec,
}

pub fn notebook_resource() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("kubeflow.org", "v1", "Notebook"))
}

pub fn statefulset(notebook: &Notebook) -> Value {
    let (name, namespace) = (notebook.name_any(), notebook.namespace().unwrap_or_default());
    let mut pod = json!(notebook.spec.template.spec);
    pod["securityContext"] = json!({"fsGroup": 100});
    if let Some(server) = pod.pointer_mut("/containers/0") {
        server["workingDir"] = json!("/home/jovyan");
        server["ports"] = json!([{"name": "notebook-port", "containerPort": 8888, "protocol": "TCP"}]);
        let mut env = server["env"].as_array().cloned().unwrap_or_default();
        env.push(json!({"name": "NB_PREFIX", "value": format!("/notebook/{namespace}/{name}")}));
        server["env"] = env.into();
    }
    let mut labels = json!(notebook.labels());
    (labels["statefulset"], labels[NAME_LABEL]) = (json!(name), json!(name));
    json!({
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": child_metadata(notebook),
        "spec": {
            "replicas": 1,
            "selector": {"matchLabels": {"statefulset": name}},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    })
}

pub fn service(notebook: &Notebook) -> Value {
    let name = notebook.name_any();
    let port = json!({"name": format!("http-{name}"), "port": 80, "protocol": "TCP", "targetPort": 8888});
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": child_metadata(notebook),
        "spec": {"type": "ClusterIP", "selector": {"statefulset": name}, "ports": [port]},
    })
}

pub fn status(ready_replicas: i32, pod: Option<&Pod>) -> Value {
    let pod = pod.and_then(|pod| pod.status.as_ref());
    let state = pod.and_then(|pod| pod.container_statuses.as_ref()?.first()?.state.clone());
    let conditions = pod.iter().flat_map(|pod| pod.conditions.iter().flatten()).map(|condition| {
        let since = &condition.last_transition_time;
        json!({"type": condition.type_, "status": condition.status, "lastProbeTime": since, "lastTransitionTime": since})
    });
    json!({
        "readyReplicas": ready_replicas,
        "containerState": state.unwrap_or_default(),
        "conditions": conditions.collect::<Vec<_>>(),
    })
}

fn child_metadata(notebook: &Notebook) -> Value {
    let owner = json!({
        "apiVersion": "kubeflow.org/v1",
        "kind": "Notebook",
        "name": notebook.name_any(),
        "uid": notebook.uid(),
        "controller": true,
        "blockOwnerDeletion": true,
    });
    json!({"name": notebook.name_any(), "namespace": notebook.namespace(), "ownerReferences": [owner]})
}
