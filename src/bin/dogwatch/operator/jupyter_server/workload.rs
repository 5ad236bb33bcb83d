//! The only two things that change on a live StatefulSet: its replicas and Jupyter's resources.
//! Everything else stays as it is found, because Renku edits it directly, until a start
//! [applies edits](super::rebuild).

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use dogwatch::objects::quantity;

use super::pod_status;
use super::resource::JupyterServer;
use crate::operator::read::pods;
use crate::operator::write::children::fingerprint;

/// The fingerprint of the `spec.jupyterServer.resources` that were last acted on. Comparing the spec with
/// the template instead would undo Renku's direct edits. The session's generation is no help either: with no
/// status subresource, every status write raises it.
pub const RESOURCES_ANNOTATION: &str = "dogwatch.dev/resources";

/// The StatefulSet's generation when its resources were recorded as they were found.
pub const FOUND_ANNOTATION: &str = "dogwatch.dev/found-at-generation";

const RESOURCES: &str = "/spec/template/spec/containers/0";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resources {
    Unchanged,
    /// Nothing records what was last acted on, so the template is taken to be right.
    Unrecorded,
    Changed,
}

pub fn replicas(server: &JupyterServer) -> u8 {
    u8::from(!server.is_hibernated())
}

pub fn is_scaled_up(set: &DynamicObject) -> bool {
    set.data["spec"]["replicas"] != 0
}

pub fn needs_scaling(server: &JupyterServer, set: &DynamicObject) -> bool {
    set.data["spec"]["replicas"] != replicas(server)
}

pub fn resources(server: &JupyterServer, set: &DynamicObject) -> Resources {
    let (by_kopf, recorded) =
        (server.resources_handled_by_kopf(), set.annotations().get(RESOURCES_ANNOTATION));
    // Amalthea leaves dogwatch's record as it is when it resizes a session. So if the template has what kopf last
    // acted on, the record may be from before that, and the template alone is believed.
    let is_kopfs = recorded.is_some() && by_kopf.as_ref().is_some_and(|handled| asks_for(set, handled));
    match recorded.cloned().or_else(|| by_kopf.as_ref().map(fingerprint)) {
        _ if server.spec.jupyter_server.resources.is_too_large() => Resources::Unchanged,
        _ if is_kopfs && !has_resources(server, set) => Resources::Changed,
        None => Resources::Unrecorded,
        Some(handled) if handled == fingerprint(&server.spec.jupyter_server.resources()) => {
            Resources::Unchanged
        }
        Some(_) if is_kopfs => Resources::Unrecorded,
        Some(_) => Resources::Changed,
    }
}

/// Whether the template already asks for the spec's resources, however their amounts are spelt.
pub fn has_resources(server: &JupyterServer, set: &DynamicObject) -> bool {
    asks_for(set, &server.spec.jupyter_server.resources())
}

fn asks_for(set: &DynamicObject, wanted: &Value) -> bool {
    let live = set.data.pointer(RESOURCES).map_or(&Value::Null, |container| &container["resources"]);
    let amounts = |list: &Value| -> Vec<_> {
        list.as_object()
            .into_iter()
            .flatten()
            .map(|(name, amount)| (name.clone(), quantity::of(amount)))
            .collect()
    };
    ["requests", "limits"].iter().all(|list| amounts(&live[list]) == amounts(&wanted[list]))
}

/// Gives a new StatefulSet what the spec decides, whatever the patches said.
pub fn initialise(set: &mut Value, server: &JupyterServer) {
    json_patch::merge(set, &json!({"spec": {"replicas": replicas(server)}}));
    apply_resources(set, server);
    json_patch::merge(set, &record(server));
}

pub fn apply_resources(set: &mut Value, server: &JupyterServer) {
    if let Some(container) = set.pointer_mut(RESOURCES).and_then(Value::as_object_mut) {
        container.insert("resources".into(), server.spec.jupyter_server.resources());
    }
}

/// The merge patch that records the spec's resources as acted on.
pub fn record(server: &JupyterServer) -> Value {
    let handled = fingerprint(&server.spec.jupyter_server.resources());
    json!({"metadata": {"annotations": {RESOURCES_ANNOTATION: handled}}})
}

/// As [`record`], for a template that stays as it is.
pub fn record_as_found(server: &JupyterServer, set: &DynamicObject) -> Value {
    let mut patch = record(server);
    patch["metadata"]["annotations"][FOUND_ANNOTATION] = json!(generation(set));
    patch
}

fn generation(set: &DynamicObject) -> Option<String> {
    set.metadata.generation.map(|it| it.to_string())
}

/// Whether the StatefulSet controller is about to replace `pod`, or has yet to see a change that may make it.
pub fn is_outdated(set: &DynamicObject, pod: &Pod) -> bool {
    rolls(set) && (is_unobserved(set) || has_old_revision(set, pod))
}

/// Unless its policy is Parallel, a StatefulSet waits for a broken pod to get ready before it
/// replaces it, even when the new resources are the cure. Such a pod has to be deleted.
///
/// An inherited StatefulSet may have been waiting like that since before the takeover, with someone at work in its
/// pod. Nobody is asking for a restart then, so that pod stays until the StatefulSet is changed.
pub fn is_stuck(set: &DynamicObject, pod: &Pod) -> bool {
    let is_as_found = !set.annotations().contains_key(RESOURCES_ANNOTATION)
        || set.annotations().get(FOUND_ANNOTATION).is_some_and(|it| Some(it) == generation(set).as_ref());
    set.data["spec"]["podManagementPolicy"] != "Parallel"
        && !is_as_found
        && rolls(set)
        && !is_unobserved(set)
        && has_old_revision(set, pod)
        && !pod_status::is_serving(pod)
        && pod.metadata.deletion_timestamp.is_none()
}

fn rolls(set: &DynamicObject) -> bool {
    pods::are_replaced_under(&set.data["spec"]["updateStrategy"])
}

pub fn is_unobserved(set: &DynamicObject) -> bool {
    set.data["status"]["observedGeneration"]
        .as_i64()
        .is_some_and(|observed| Some(observed) < set.metadata.generation)
}

fn has_old_revision(set: &DynamicObject, pod: &Pod) -> bool {
    pods::has_old_revision(pod, set.data["status"]["updateRevision"].as_str())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::jupyter_server::resource::{KOPF_LAST_HANDLED, example};

    #[test]
    fn resources_count_as_changed_only_against_a_record() {
        let spec = |cpu| json!({"jupyterServer": {"resources": {"requests": {"cpu": cpu}}}});
        let server = |cpu, by_kopf: Option<&'static str>| {
            let handled = by_kopf.map(|cpu| json!({"spec": spec(cpu)}).to_string());
            example(json!({"spec": spec(cpu), "metadata": {"annotations": {KOPF_LAST_HANDLED: handled}}}))
        };
        let mut set = json!({"metadata": {}, "spec": {"template": {"spec": {"containers": [{}]}}}});
        let unmarked: DynamicObject = serde_json::from_value(set.clone()).unwrap();
        initialise(&mut set, &server("500m", None));
        let marked: DynamicObject = serde_json::from_value(set).unwrap();

        assert_eq!(resources(&server("1", None), &unmarked), Resources::Unrecorded);
        assert_eq!(resources(&server("1", Some("1")), &unmarked), Resources::Unchanged);
        assert_eq!(resources(&server("2", Some("1")), &unmarked), Resources::Changed);
        assert_eq!(resources(&server("500m", Some("1")), &marked), Resources::Unchanged);
        assert_eq!(resources(&server("1", Some("1")), &marked), Resources::Changed);
        assert!(has_resources(&server("0.5", None), &marked) && !has_resources(&server("1", None), &marked));
    }
}
