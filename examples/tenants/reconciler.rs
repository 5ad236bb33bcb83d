//! Gives each Tenant, which is cluster-scoped, a Namespace with a quota and a RoleBinding. Nothing here
//! knows about dogwatch.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Namespace, ResourceQuota};
use k8s_openapi::api::rbac::v1::RoleBinding;
use kube::api::{Patch, PatchParams};
use kube::runtime::controller::Action;
use kube::{Api, Client, Resource, ResourceExt};
use kube_derive::CustomResource;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub const LABEL: &str = "example.com/tenant";

#[derive(Clone, Debug, CustomResource, Deserialize, Serialize)]
#[kube(group = "example.com", version = "v1", kind = "Tenant", schema = "disabled")]
pub struct TenantSpec {
    /// The user who may edit in its namespace.
    owner: String,
    pods: u32,
}

pub async fn reconcile(tenant: Arc<Tenant>, client: Arc<Client>) -> kube::Result<Action> {
    let (namespace, ours) = (format!("tenant-{}", tenant.name_any()), PatchParams::apply("tenants").force());
    let metadata = |name: &str| json!({"name": name, "labels": {LABEL: tenant.uid()}, "ownerReferences": [tenant.controller_owner_ref(&())]});
    let client = || Client::clone(&client);

    let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata(&namespace)});
    Api::<Namespace>::all(client()).patch(&namespace, &ours, &Patch::Apply(object)).await?;

    let spec = json!({"hard": {"pods": tenant.spec.pods.to_string()}});
    let quota =
        json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata("tenant"), "spec": spec});
    Api::<ResourceQuota>::namespaced(client(), &namespace)
        .patch("tenant", &ours, &Patch::Apply(quota))
        .await?;

    let rbac = "rbac.authorization.k8s.io";
    let binding = json!({
        "apiVersion": format!("{rbac}/v1"),
        "kind": "RoleBinding",
        "metadata": metadata("owner"),
        "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "edit"},
        "subjects": [{"apiGroup": rbac, "kind": "User", "name": tenant.spec.owner}],
    });
    Api::<RoleBinding>::namespaced(client(), &namespace)
        .patch("owner", &ours, &Patch::Apply(binding))
        .await?;
    Ok(Action::await_change())
}

pub fn error_policy(_: Arc<Tenant>, _: &kube::Error, _: Arc<Client>) -> Action {
    Action::requeue(Duration::from_secs(5))
}
