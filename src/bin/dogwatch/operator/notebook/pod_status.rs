//! What a Notebook's pod says about it.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde_json::Value;

use super::mark::Mark;
use super::resource::{Notebook, StatefulSet};
use crate::operator::read::{pods, storage};
use crate::operator::write::events::Notice;

/// A pod's status keeps its last kill for ever, but the Event that told of it expires. A kill older than this
/// is not reported, or it would be reported again each time.
const OOM_NEWS: Duration = Duration::from_secs(30 * 60);

/// The container named like the Notebook, or else the first in its spec.
pub fn server<'a>(notebook: &Notebook, pod_spec: &Value, pod: &'a Pod) -> Option<&'a ContainerStatus> {
    pods::container(pod, notebook.name())
        .or_else(|| pods::container(pod, pod_spec["containers"][0]["name"].as_str()?))
}

/// Why the server cannot run, if that is more than waiting its turn.
pub fn failure(pod: &Pod, server: Option<&ContainerStatus>) -> Option<String> {
    let status = pod.status.as_ref()?;
    if pods::phase(pod) == Some("Failed") {
        return Some("the pod has failed".into());
    }
    if server.and_then(pods::running_since).is_some() {
        return None;
    }
    status.init_container_statuses.iter().flatten().chain(server).find_map(|container| {
        let state = container.state.as_ref()?;
        let waiting = state.waiting.as_ref().and_then(|waiting| waiting.reason.clone());
        let exited = state.terminated.as_ref().filter(|end| end.exit_code != 0);
        let reason = waiting
            .filter(|reason| !matches!(reason.as_str(), "ContainerCreating" | "PodInitializing"))
            .or(exited.map(|end| format!("exit code {}", end.exit_code)))?;
        Some(format!("container {}: {reason}", container.name))
    })
}

/// Whether the pod must be deleted although nobody asked.
pub fn must_be_replaced(notebook: &Notebook, pod_spec: &Value, statefulset: &StatefulSet, pod: &Pod) -> bool {
    if pod.metadata.deletion_timestamp.is_some() || notebook.is_stopped() {
        return false;
    }
    // A StatefulSet updates its pod only once the pod is ready. If the update is what would make the pod
    // ready, it waits for ever, so dogwatch deletes the pod.
    let progress = statefulset.progress();
    let is_stuck = !pods::is_ready(pod)
        && progress.observed_generation == statefulset.metadata.generation
        && pods::has_old_revision(pod, progress.update_revision.as_deref())
        && statefulset.rolls();
    // An adopted StatefulSet may have been waiting like that since before the takeover. Nobody is asking for
    // a restart now, so a pod whose server runs, or that holds the only copy of its files, stays.
    let may_hold_work = || {
        Mark::of(statefulset).is_none_or(|mark| mark.adopted)
            && (server(notebook, pod_spec, pod).and_then(pods::running_since).is_some()
                || storage::holds_only_copy(pod, statefulset.is_ephemeral()))
    };
    is_stuck && !may_hold_work()
}

/// Recent out-of-memory kills. The kubelet posts no Event for them.
pub fn oom_kills(pod: &Pod, now: Timestamp) -> Vec<Notice> {
    let kills = pods::containers(pod).filter_map(|container| {
        let ends = [&container.state, &container.last_state].into_iter().flatten();
        let end = ends.filter_map(|state| state.terminated.as_ref()).next()?;
        let at = end.finished_at.as_ref().map(|time| time.0);
        let is_news = at.is_none_or(|at| now.duration_since(at).unsigned_abs() < OOM_NEWS);
        (is_news && end.reason.as_deref() == Some("OOMKilled")).then(|| {
            let message = format!(
                "Container {} ran out of memory and was killed. Use less memory, or raise its limit",
                container.name
            );
            Notice::warning("OOMKilled", message).caused_by(serde_json::json!([
                pod.uid(),
                container.name,
                at
            ]))
        })
    });
    kills.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::fixtures::{NOW, notebook, pod, statefulset};
    use super::super::mark;
    use super::*;
    use crate::operator::read::pods::REVISION_LABEL;

    fn is_replaced(adopted: bool, ready: &str, state: Value) -> bool {
        is_replaced_under(json!({}), adopted, ready, state)
    }

    fn is_replaced_under(strategy: Value, adopted: bool, ready: &str, state: Value) -> bool {
        let mark = json!({"spec": "x", "adopted": adopted}).to_string();
        let statefulset = statefulset(json!({
            "spec": {"updateStrategy": strategy},
            "metadata": {"annotations": {mark::ANNOTATION: mark}},
            "status": {"observedGeneration": 1, "updateRevision": "new"},
        }));
        let server = json!({"name": "lab", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state});
        let mut pod =
            pod(json!({"conditions": [{"type": "Ready", "status": ready}], "containerStatuses": [server]}));
        pod.labels_mut().insert(REVISION_LABEL.into(), "old".into());
        must_be_replaced(&notebook(json!({})), &Value::Null, &statefulset, &pod)
    }

    #[test]
    fn an_outdated_pod_is_deleted_only_if_it_is_stuck_and_a_takeover_is_not_the_cause() {
        let running = json!({"running": {"startedAt": NOW}});
        assert!(is_replaced(false, "False", running.clone()));
        assert!(!is_replaced(false, "True", running.clone()));
        assert!(is_replaced(true, "False", json!({"waiting": {}})));
        assert!(!is_replaced(true, "False", running.clone()));
        for strategy in [json!({"type": "OnDelete"}), json!({"rollingUpdate": {"partition": 1}})] {
            assert!(!is_replaced_under(strategy, false, "False", running.clone()));
        }
    }
}
