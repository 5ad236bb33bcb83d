//! A cluster-scoped object that owns namespaced ones.

use dogwatch::testbed::{ControlPlane, Job};
use k8s_openapi::api::core::v1::ResourceQuota;
use k8s_openapi::api::rbac::v1::RoleBinding;
use kube::Api;
use serde_json::{Value, json};

use super::Example;
use crate::common::eventually;

pub struct Tenants;

fn children(plane: &ControlPlane, job: &Job) -> (Api<ResourceQuota>, Api<RoleBinding>) {
    let namespace = format!("tenant-{}", job.name);
    (Api::namespaced(plane.client(), &namespace), Api::namespaced(plane.client(), &namespace))
}

impl Example for Tenants {
    const NAME: &str = "tenants";

    async fn prepare(plane: &ControlPlane) -> Self {
        plane.apply(include_str!("../../../examples/tenants/crds.yaml")).await.unwrap();
        Self
    }

    fn work(job: &Job) -> Value {
        let spec = json!({"owner": "owner", "pods": 5});
        json!({"apiVersion": "example.com/v1", "kind": "Tenant", "metadata": {"name": job.name}, "spec": spec})
    }

    async fn is_served(&self, plane: &ControlPlane, job: &Job) -> bool {
        let (quotas, bindings) = children(plane, job);
        bindings.get("owner").await.is_ok() && quotas.get("tenant").await.is_ok()
    }

    async fn follows_its_relations(&self, plane: &ControlPlane, job: &Job) {
        let (quotas, bindings) = children(plane, job);
        quotas.delete("tenant", &Default::default()).await.unwrap();
        eventually("the quota is made again", async || self.is_served(plane, job).await).await;
        bindings.delete("owner", &Default::default()).await.unwrap();
        eventually("the binding is made again", async || self.is_served(plane, job).await).await;
    }
}
