//! The pod template that a Notebook stands for.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PodSpec;
use serde_json::{Value, json};

use super::resource::{NAME_LABEL, Notebook, STOPPED};
use crate::operator::policy::edits::{APPLY_EDITS, RESTART};

const DEFAULT_PORT: u16 = 8888;
const FS_GROUP: u16 = 100;

/// The user's pod spec with Kubeflow's four defaults, and nothing else: whatever differs from what
/// Kubeflow's controller renders would restart the pod on going back to it.
pub fn pod_spec(notebook: &Notebook, mut spec: Value, add_fs_group: bool) -> Value {
    if let Some(server) = spec.pointer_mut("/containers/0").filter(|server| server.is_object()) {
        if is_unset(&server["workingDir"]) {
            server["workingDir"] = json!("/home/jovyan");
        }
        if is_unset(&server["ports"]) {
            server["ports"] =
                json!([{"name": "notebook-port", "containerPort": DEFAULT_PORT, "protocol": "TCP"}]);
        }
        if server["env"].is_null() {
            server["env"] = json!([]);
        }
        if let Some(env) = server["env"].as_array_mut()
            && !env.iter().any(|variable| variable["name"] == "NB_PREFIX")
        {
            env.push(json!({"name": "NB_PREFIX", "value": notebook.prefix()}));
        }
    }
    if add_fs_group && spec.is_object() && spec["securityContext"].is_null() {
        spec["securityContext"] = json!({"fsGroup": FS_GROUP});
    }
    spec
}

fn is_unset(value: &Value) -> bool {
    value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty)
}

/// Whether a live pod spec was rendered with `ADD_FSGROUP` on.
pub fn has_fs_group(live: &Value) -> bool {
    live["securityContext"]["fsGroup"] == FS_GROUP
}

/// The port that the Service sends to.
pub fn server_port(spec: &Value) -> Value {
    spec.pointer("/containers/0/ports/0/containerPort").cloned().unwrap_or(DEFAULT_PORT.into())
}

pub fn default_selector(notebook: &Notebook) -> Value {
    json!({"statefulset": notebook.name()})
}

/// The labels that the pod is found by. A Notebook's own labels cannot override them.
pub fn fixed_labels(notebook: &Notebook, selector: &Value) -> Value {
    let mut labels = json!({NAME_LABEL: notebook.name()});
    if selector.is_object() {
        json_patch::merge(&mut labels, selector);
    }
    labels
}

pub fn inherited_labels(notebook: &Notebook) -> BTreeMap<String, String> {
    notebook.metadata.labels.clone().unwrap_or_default()
}

pub fn inherited_annotations(notebook: &Notebook) -> BTreeMap<String, String> {
    let mut annotations = notebook.metadata.annotations.clone().unwrap_or_default();
    annotations.retain(|key, _| {
        !key.contains("kubectl")
            && !key.contains("notebook")
            && ![STOPPED, APPLY_EDITS, RESTART].contains(&key.as_str())
    });
    annotations
}

/// Whether `live` holds everything that the user's `spec` asks for, whoever rendered it and
/// whatever they added.
pub fn honours(live: &Value, spec: &Value) -> bool {
    // The API server drops fields that a PodSpec does not have, so they cannot be asked of it.
    let known = serde_json::from_value::<PodSpec>(spec.clone()).and_then(serde_json::to_value);
    let mut asked = known.unwrap_or_else(|_| spec.clone());
    drop_blanks(&mut asked);
    dogwatch::covers(live, &asked)
}

/// An empty string asks for the default, such as the working directory's.
fn drop_blanks(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| field != "");
            fields.values_mut().for_each(drop_blanks);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_blanks),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::notebook;
    use super::*;

    fn render(spec: Value) -> Value {
        pod_spec(&notebook(json!({})), spec, true)
    }

    #[test]
    fn the_four_defaults_fill_only_what_is_unset() {
        let bare = json!({"containers": [{"name": "a", "ports": [], "env": [{"name": "Z"}]}, {"name": "b"}], "novel": 1});
        let server = json!({
            "name": "a",
            "workingDir": "/home/jovyan",
            "ports": [{"name": "notebook-port", "containerPort": 8888, "protocol": "TCP"}],
            "env": [{"name": "Z"}, {"name": "NB_PREFIX", "value": "/notebook/team/lab"}],
        });
        assert_eq!(
            render(bare),
            json!({"containers": [server, {"name": "b"}], "securityContext": {"fsGroup": 100}, "novel": 1})
        );

        let server =
            json!({"workingDir": "/w", "ports": [{"containerPort": 22}], "env": [{"name": "NB_PREFIX"}]});
        let complete = json!({"containers": [server], "securityContext": {}});
        assert_eq!(render(complete.clone()), complete);
    }

    #[test]
    fn a_malformed_spec_is_left_for_the_server_to_refuse() {
        for spec in
            [json!(null), json!([]), json!({"containers": [1]}), json!({"containers": [{"env": "x"}]})]
        {
            assert_eq!(render(spec.clone())["containers"][0]["env"], spec["containers"][0]["env"]);
        }
    }
}
