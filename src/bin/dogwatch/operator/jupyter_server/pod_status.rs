//! What a pod's status says about its session now.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use serde_json::{Value, json};

use crate::operator::read::pods::{self, condition, phase};
use crate::operator::read::stuck::TERMINATING_POD;

const IMAGE_ERRORS: [&str; 4] = ["ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"];

/// How often a container may restart before its next crash counts as failure.
#[derive(Clone, Copy, Debug)]
pub struct RestartLimits {
    pub init: u32,
    pub regular: u32,
}

/// `status.containerStates`, given its previous value. Without `pod`, every known container waits.
pub fn container_states(pod: Option<&Pod>, previous: &Value, limits: RestartLimits) -> Value {
    let status = pod.and_then(|pod| pod.status.as_ref());
    let summary = |statuses: Option<&Vec<ContainerStatus>>, previous: &Value, limit| {
        let states: BTreeMap<_, _> = match statuses {
            Some(statuses) => statuses
                .iter()
                .map(|it| (&it.name, container_state(it, previous[&it.name] == "failed", limit)))
                .collect(),
            None => previous.as_object().into_iter().flatten().map(|(name, _)| (name, "waiting")).collect(),
        };
        json!(states)
    };
    json!({
        "init": summary(status.and_then(|it| it.init_container_statuses.as_ref()), &previous["init"], limits.init),
        "regular": summary(status.and_then(|it| it.container_statuses.as_ref()), &previous["regular"], limits.regular),
    })
}

/// A container that has run for weeks can have many restarts and be healthy, so the count alone is no failure.
/// A crash beyond the limit is. The container then stays `failed` until it is ready again, because in a crash
/// loop it runs for moments, and each of those would restart the failed threshold's clock.
fn container_state(status: &ContainerStatus, had_failed: bool, limit: u32) -> &'static str {
    let state = status.state.clone().unwrap_or_default();
    let running = state.running.is_some();
    let crashing = i64::from(status.restart_count) > i64::from(limit) && (had_failed || !running);
    let no_image =
        state.waiting.and_then(|wait| wait.reason).is_some_and(|why| IMAGE_ERRORS.contains(&why.as_str()));
    if status.ready && (running || has_completed(status)) {
        "ready"
    } else if crashing || no_image {
        "failed"
    } else if running {
        "executing"
    } else {
        "waiting"
    }
}

pub fn has_completed(status: &ContainerStatus) -> bool {
    status.state.as_ref().and_then(|state| state.terminated.as_ref()).is_some_and(|end| end.exit_code == 0)
}

/// The pod's own readiness probes ask Jupyter and the proxy, so this needs no request of ours.
pub fn is_serving(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none() && phase(pod) == Some("Running") && pods::is_ready(pod)
}

pub fn has_failed(pod: &Pod, container_states: &Value) -> bool {
    let mut states =
        ["init", "regular"].into_iter().filter_map(|kind| container_states[kind].as_object()).flatten();
    phase(pod) == Some("Failed") || is_unschedulable(pod) || states.any(|(_, state)| state == "failed")
}

/// Every pod with a new claim is unschedulable until the claim is bound; that is no failure.
pub fn is_unschedulable(pod: &Pod) -> bool {
    condition(pod, "PodScheduled").is_some_and(|scheduled| {
        scheduled.reason.as_deref() == Some("Unschedulable")
            && scheduled
                .message
                .as_ref()
                .is_some_and(|why| !why.to_lowercase().contains("persistentvolumeclaim"))
    })
}

/// What keeps the pod from serving, in Kubernetes' words.
pub fn why_not_ready(pod: &Pod) -> Option<String> {
    if pod.metadata.deletion_timestamp.is_some() {
        return Some(TERMINATING_POD.into());
    }
    let status = pod.status.as_ref()?;
    let waiting = pods::containers(pod).find_map(|container| {
        let reason = container
            .state
            .as_ref()?
            .waiting
            .as_ref()?
            .reason
            .as_ref()
            .filter(|why| *why != "PodInitializing")?;
        Some(format!(
            "container {} is in {reason}, after {} restarts",
            container.name, container.restart_count
        ))
    });
    let unmet = || {
        ["PodScheduled", "Initialized", "Ready"]
            .into_iter()
            .find_map(|kind| condition(pod, kind)?.message.clone())
    };
    waiting.or(status.message.clone()).or_else(unmet).or_else(|| Some(format!("its pod is {}", phase(pod)?)))
}

/// Whether the pod has been ready at some time, also while no operator looked.
pub fn has_served(pod: &Pod) -> bool {
    // The kubelet sets Ready to false as it starts the pod. A later time of transition means that it has been
    // true since.
    let started = pod.status.as_ref().and_then(|status| status.start_time.as_ref());
    let changed = condition(pod, "Ready").and_then(|ready| ready.last_transition_time.as_ref());
    is_serving(pod)
        || started
            .zip(changed)
            .is_some_and(|(started, changed)| changed.0.duration_since(started.0).as_secs() > 5)
}

/// When the pod stopped being ready, or when it was created if it has never been.
pub fn unready_since(pod: &Pod) -> Option<Timestamp> {
    let transition = condition(pod, "Ready").and_then(|ready| ready.last_transition_time.as_ref());
    transition.into_iter().chain(&pod.metadata.creation_timestamp).map(|time| time.0).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(status: Value) -> Pod {
        serde_json::from_value(json!({"status": status})).unwrap()
    }

    #[test]
    fn a_container_is_judged_by_its_present_state() {
        let waiting = |reason| json!({"waiting": {"reason": reason}});
        let running = json!({"running": {}});
        for (state, ready, restarts, before, expected) in [
            (&running, true, 9, "failed", "ready"),
            (&running, false, 9, "ready", "executing"),
            (&running, false, 9, "failed", "failed"),
            (&running, false, 0, "failed", "executing"),
            (&waiting("CrashLoopBackOff"), false, 3, "executing", "waiting"),
            (&waiting("CrashLoopBackOff"), false, 4, "executing", "failed"),
            (&waiting("ImagePullBackOff"), false, 0, "waiting", "failed"),
            (&json!({"terminated": {"exitCode": 0}}), true, 4, "executing", "ready"),
        ] {
            let status = json!({"name": "c", "state": state, "ready": ready, "restartCount": restarts});
            let pod = pod(json!({"containerStatuses": [status]}));
            let states = container_states(
                Some(&pod),
                &json!({"regular": {"c": before}}),
                RestartLimits { init: 1, regular: 3 },
            );
            assert_eq!(states, json!({"init": {}, "regular": {"c": expected}}), "{status} after {before}");
            assert_eq!(has_failed(&pod, &states), expected == "failed");
        }
    }

    #[test]
    fn waiting_for_a_claim_is_not_failure() {
        let failed = |message| {
            let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
            has_failed(&pod(json!({"phase": "Pending", "conditions": [condition]})), &Value::Null)
        };
        assert!(failed("0/1 nodes are available: 1 Insufficient cpu"));
        assert!(!failed("pod has unbound immediate PersistentVolumeClaims"));
    }
}
