//! Children as Kubeflow's controller and its relatives leave them.

use serde_json::{Value, json};

use crate::team::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vintage {
    Current,
    /// Copied no annotations, and ran with `ADD_FSGROUP` off.
    Old,
    /// Created stopped and relabelled since, neither of which reached the template.
    Frozen,
    /// A webhook added a sidecar and a variable.
    Injected,
    Odh,
    /// With a name so long that the StatefulSet's is generated.
    OdhGenerated,
    Stopped,
}

pub const VINTAGES: [Vintage; 7] = {
    use Vintage::*;
    [Current, Old, Frozen, Injected, Odh, OdhGenerated, Stopped]
};

pub struct Adoptee {
    pub name: String,
    pub statefulset: String,
}

/// The pod spec that Kubeflow's controller renders for [`user_spec`].
pub fn rendered_spec(team: &Team<'_>, name: &str) -> Value {
    let mut spec = user_spec(name);
    spec["securityContext"] = json!({"fsGroup": 100});
    let server = &mut spec["containers"][0];
    server["workingDir"] = json!("/home/jovyan");
    server["ports"] = json!([{"name": "notebook-port", "containerPort": 8888, "protocol": "TCP"}]);
    server["env"] =
        json!([{"name": "EMPTY"}, {"name": "NB_PREFIX", "value": format!("/notebook/{}/{name}", team.name)}]);
    spec
}

/// Full of what the API server stores otherwise than it was written.
pub fn user_spec(name: &str) -> Value {
    json!({
        "containers": [{
            "name": name, "image": "jupyter:1", "workingDir": "", "env": [{"name": "EMPTY", "value": ""}],
            "resources": {"limits": {"cpu": 2, "memory": "1.2Gi"}, "requests": {"cpu": "0.5"}},
            "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm", "readOnly": false}],
        }],
        "serviceAccountName": "default-editor",
        "tolerations": [],
        "ttlSecondsAfterFinished": 300,
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1024Mi"}}],
    })
}

pub async fn leave_behind(team: &Team<'_>, vintage: Vintage, number: usize) -> Adoptee {
    let (name, statefulset) = match vintage {
        Vintage::OdhGenerated => (format!("{}-{number}", "long".repeat(14)), format!("nb-x{number}")),
        _ => (format!("lab-{number}"), format!("lab-{number}")),
    };
    let stop = (vintage == Vintage::Stopped).then(|| ago(HOUR));
    let metadata = json!({"labels": {"app": name}, "annotations": {"team": "blue", STOPPED: stop}});
    let notebook =
        team.notebook(&name, merged(pod_spec(user_spec(&name)), json!({"metadata": metadata}))).await;

    let selector = json!({"statefulset": name});
    let mut template = json!({
        "metadata": {"labels": {"statefulset": name, "notebook-name": name, "app": name}, "annotations": {"team": "blue"}},
        "spec": rendered_spec(team, &name),
    });
    let mut port = format!("http-{name}");
    match vintage {
        Vintage::Current | Vintage::Stopped => {}
        Vintage::Old => {
            template = merged(
                template,
                json!({"metadata": {"annotations": null}, "spec": {"securityContext": null}}),
            )
        }
        Vintage::Frozen => {
            template = merged(
                template,
                json!({"metadata": {"labels": {"app": "was"}, "annotations": {STOPPED: "then"}}}),
            );
        }
        Vintage::Injected => {
            let containers = template["spec"]["containers"].as_array_mut().unwrap();
            containers[0]["env"].as_array_mut().unwrap().insert(0, json!({"name": "PROXY", "value": "on"}));
            containers.push(json!({"name": "agent", "image": "agent"}));
        }
        Vintage::Odh | Vintage::OdhGenerated => {
            template["metadata"]["labels"]["opendatahub.io/workbenches"] = json!("true");
            port = "http-notebook".into();
        }
    }

    let owner = json!({
        "apiVersion": if vintage == Vintage::Odh { "kubeflow.org/v1" } else { "kubeflow.org/v1beta1" },
        "kind": "Notebook", "name": name, "uid": notebook["metadata"]["uid"], "controller": true, "blockOwnerDeletion": true,
    });
    let child =
        |spec| json!({"metadata": {"ownerReferences": [owner], "labels": {"backup": "yes"}}, "spec": spec});
    let spec = json!({"replicas": i32::from(stop.is_none()), "selector": {"matchLabels": selector}, "template": template});
    team.create("StatefulSet", &statefulset, child(spec)).await;
    let ports = json!([{"name": port, "port": 80, "targetPort": 8888}]);
    team.create("Service", &name, child(json!({"selector": selector, "ports": ports}))).await;
    Adoptee { name, statefulset }
}
