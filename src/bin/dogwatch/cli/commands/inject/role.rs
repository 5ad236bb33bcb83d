//! The rights that a ring needs beside its operator's own.

use serde_json::{Value, json};

pub fn for_ring(ring: &str, deployment: &Value) -> [Value; 2] {
    let (name, pod) = (format!("{ring}-dogwatch"), &deployment["spec"]["template"]["spec"]);
    let named = |field: &str| pod[field].as_str().filter(|name| !name.is_empty());
    let account = named("serviceAccountName").or(named("serviceAccount")).unwrap_or("default");
    // Without a namespace, all of it is in whichever the Deployment is applied to.
    let (mut metadata, mut subject) =
        (json!({"name": name}), json!({"kind": "ServiceAccount", "name": account}));
    if let Some(namespace) = deployment["metadata"].get("namespace") {
        (metadata["namespace"], subject["namespace"]) = (namespace.clone(), namespace.clone());
    }
    let (group, api_version) = ("rbac.authorization.k8s.io", "rbac.authorization.k8s.io/v1");
    let rules = json!([
        {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "list", "create", "update", "delete"]},
        {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
    ]);
    let role = json!({"apiGroup": group, "kind": "Role", "name": name});
    [
        json!({"apiVersion": api_version, "kind": "Role", "metadata": metadata, "rules": rules}),
        json!({"apiVersion": api_version, "kind": "RoleBinding", "metadata": metadata, "roleRef": role, "subjects": [subject]}),
    ]
}
