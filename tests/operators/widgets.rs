//! These operators' manifests and work, for the tests and the benchmark that run them bare and wrapped.

use std::fmt::Display;

use dogwatch::testbed::{ControlPlane, Job, Workload};
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use serde_json::json;

pub struct Widgets;

fn widgets(plane: &ControlPlane, job: &Job) -> Api<DynamicObject> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("example.com", "v1", "Widget"));
    Api::namespaced_with(plane.client(), &job.namespace, &kind)
}

impl Workload for Widgets {
    async fn submit(&self, plane: &ControlPlane, job: &Job) -> Result<(), impl Display> {
        let spec = json!({"blockSeconds": job.step.as_secs()});
        let widget = json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": job.name}, "spec": spec});
        widgets(plane, job)
            .patch(&job.name, &PatchParams::apply("test"), &Patch::Apply(widget))
            .await
            .map(drop)
    }

    async fn is_served(&self, plane: &ControlPlane, job: &Job) -> bool {
        widgets(plane, job).get(&job.name).await.is_ok_and(|it| it.data["status"]["served"] == true)
    }

    fn effect(&self, job: &Job) -> Option<String> {
        Some(format!("effect: {}", job.name))
    }
}

pub fn manifests(replicas: u8, command: &[&str]) -> String {
    let deployment = include_str!("deployment.yaml");
    let deployment =
        deployment.replace("REPLICAS", &replicas.to_string()).replace("COMMAND", &json!(command).to_string());
    format!("{}---\n{deployment}", include_str!("../faults/wrap/widgets.yaml"))
}
