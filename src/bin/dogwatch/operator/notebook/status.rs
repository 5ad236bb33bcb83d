//! A Notebook's status, which is what the web app shows.

use k8s_openapi::api::core::v1::{Pod, PodCondition};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::pod_status;
use super::resource::{Notebook, StatefulSet};
use crate::operator::read::stuck::{POD_STUCK, StuckPod};
use crate::operator::text::values::stamp;
use crate::operator::write::children::merge_patch;

/// The merge patch that brings the status up to date, if it is not.
pub fn patch(
    notebook: &Notebook,
    pod_spec: &Value,
    statefulset: Option<&StatefulSet>,
    pod: Option<&Pod>,
    now: Timestamp,
) -> Option<Value> {
    let stored = notebook.status.unpack();
    let server = pod.and_then(|pod| pod_status::server(notebook, pod_spec, pod));
    let conditions = pod.and_then(|pod| pod.status.as_ref()?.conditions.as_ref()).into_iter().flatten();
    // The web app shows the first condition that has a reason.
    let stuck = pod.and_then(|pod| StuckPod::of(pod, now)).map(|stuck| PodCondition {
        type_: POD_STUCK.into(),
        status: "True".into(),
        reason: Some(POD_STUCK.into()),
        message: Some(stuck.to_string()),
        ..PodCondition::default()
    });
    let status = json!({
        "readyReplicas": statefulset.map_or(0, |statefulset| statefulset.progress().ready_replicas),
        "containerState": server.and_then(|server| server.state.clone()).unwrap_or_default(),
        "conditions": stuck.iter().chain(conditions).map(|condition| mirror(condition, &stored, now)).collect::<Vec<_>>(),
    });
    (status != stored).then(|| json!({"status": merge_patch(&stored, &status)}))
}

fn mirror(condition: &PodCondition, stored: &Value, now: Timestamp) -> Value {
    let mut mirrored = json!({"type": condition.type_, "status": condition.status});
    // The web app shows any reason as a warning, and fails on one that has no message.
    let is_healthy = condition.status == "True"
        && matches!(
            condition.type_.as_str(),
            "PodScheduled" | "PodReadyToStartContainers" | "Initialized" | "ContainersReady" | "Ready"
        );
    let text = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
    let reason = text(&condition.reason).filter(|_| !is_healthy);
    if let Some(message) = text(&condition.message).or(reason.clone()) {
        mirrored["message"] = message.into();
    }
    if let Some(reason) = reason {
        mirrored["reason"] = reason.into();
    }
    // The status needs both times, and a pod's condition may lack one. The present time stands in, and is
    // then kept from the stored status, or every reconcile would be a write.
    let mut before = stored["conditions"].as_array().into_iter().flatten();
    let before = before.find(|old| old["type"] == mirrored["type"] && old["status"] == mirrored["status"]);
    for (field, time) in [
        ("lastProbeTime", &condition.last_probe_time),
        ("lastTransitionTime", &condition.last_transition_time),
    ] {
        let kept = || before.and_then(|old| old.get(field)).filter(|time| time.is_string()).cloned();
        mirrored[field] = time.as_ref().map(|time| json!(time)).or_else(kept).unwrap_or(stamp(now).into());
    }
    mirrored
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::fixtures::{NOW, notebook, pod};
    use super::*;

    #[test]
    fn conditions_are_safe_for_the_web_app_and_written_once() {
        let pod = pod(json!({"conditions": [
            {"type": "Initialized", "status": "True", "reason": "PodCompleted"},
            {"type": "Ready", "status": "False", "reason": "PodFailed", "lastTransitionTime": "2026-01-01T00:00:00Z"},
        ]}));
        let first = patch(&notebook(json!({})), &Value::Null, None, Some(&pod), NOW).unwrap();
        let conditions = json!([
            {"type": "Initialized", "status": "True", "lastProbeTime": NOW, "lastTransitionTime": NOW},
            {
                "type": "Ready", "status": "False", "reason": "PodFailed", "message": "PodFailed",
                "lastProbeTime": NOW, "lastTransitionTime": "2026-01-01T00:00:00Z",
            },
        ]);
        assert_eq!(
            first,
            json!({"status": {"readyReplicas": 0, "containerState": {}, "conditions": conditions}})
        );
        assert_eq!(
            patch(&notebook(first), &Value::Null, None, Some(&pod), NOW + Duration::from_secs(60)),
            None
        );
    }
}
