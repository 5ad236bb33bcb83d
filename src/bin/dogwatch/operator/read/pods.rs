//! What a pod's status says, for every kind of session.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodCondition, PodSpec};
use kube::ResourceExt;
use serde_json::Value;

/// Names the revision of its StatefulSet that a pod was made from.
pub const REVISION_LABEL: &str = "controller-revision-hash";
/// Why a stuck pod is deleted. A StatefulSet updates only a pod that is ready, so it would wait for ever on
/// one that needs the update to become ready.
pub const STUCK: &str = "it is not ready and runs an outdated spec";

/// The start of the run that `pod` is part of, or `None` if the pod is on its way out. No limit counts from
/// earlier than this. A node whose clock is behind dates the start too early, so the pod's creation counts if
/// it is later.
///
/// `resumed` is when the session was last told to start. It counts if it is later still, since a quick stop
/// and start can leave the old pod in place.
pub fn run_started(pod: &Pod, resumed: Option<Timestamp>) -> Option<Timestamp> {
    if pod.metadata.deletion_timestamp.is_some() {
        return None;
    }
    let on_node = pod.status.as_ref().and_then(|status| status.start_time.as_ref());
    on_node.max(pod.metadata.creation_timestamp.as_ref()).map(|time| time.0).max(resumed)
}

/// A time by the clock of `pod`'s node, moved forward by as much as that clock is known to be behind.
///
/// The API server dates a pod's creation, and the node its start. A pod cannot start before it is created,
/// so a start that is dated earlier shows the node's clock to lag by at least the difference.
pub fn by_cluster_clock(pod: &Pod, time: Timestamp) -> Timestamp {
    let on_node = pod.status.as_ref().and_then(|status| status.start_time.as_ref());
    let lag = pod
        .metadata
        .creation_timestamp
        .as_ref()
        .zip(on_node)
        .map(|(made, began)| made.0.duration_since(began.0));
    lag.and_then(|lag| time.checked_add(lag).ok()).map_or(time, |corrected| corrected.max(time))
}

/// Where the manifest of a Pod, or of anything that makes pods, has the pod's `metadata` and `spec`.
///
/// The API server drops fields that it does not know, so a manifest can hold a harmless template in a place
/// that its kind does not use. The kind therefore decides where to look. Of a kind that is not known
/// here, every place is tried.
pub fn template_pointer(manifest: &Value) -> Option<&'static str> {
    let places: &[&str] = match manifest["kind"].as_str() {
        Some("Pod") => &[""],
        Some("CronJob") => &["/spec/jobTemplate/spec/template"],
        _ => &["/spec/template", "/spec/jobTemplate/spec/template", ""],
    };
    places.iter().copied().find(|place| manifest.pointer(&format!("{place}/spec/containers")).is_some())
}

/// The status of the container called `name`.
pub fn container<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerStatus> {
    pod.status.as_ref()?.container_statuses.as_ref()?.iter().find(|status| status.name == name)
}

/// Since when a container has been running: after the image pull, and after its last crash.
pub fn running_since(container: &ContainerStatus) -> Option<Timestamp> {
    Some(container.state.as_ref()?.running.as_ref()?.started_at.as_ref()?.0)
}

pub fn phase(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.phase.as_deref()
}

pub fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

/// Empty until the pod is scheduled.
pub fn node(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default()
}

pub fn is_ready(pod: &Pod) -> bool {
    condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

/// Since when the pod has been ready, by its kubelet's account.
pub fn ready_since(pod: &Pod) -> Option<Timestamp> {
    let since = condition(pod, "Ready").filter(|_| is_ready(pod))?.last_transition_time.as_ref()?;
    Some(by_cluster_clock(pod, since.0))
}

/// All that the caches keep of a pod's spec.
pub fn placed_on(node: Option<&str>) -> Option<PodSpec> {
    node.map(|node| PodSpec { node_name: Some(node.into()), ..PodSpec::default() })
}

/// The init containers, then the others.
pub fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status.iter().flat_map(|it| it.init_container_statuses.iter().chain(&it.container_statuses).flatten())
}

/// Whether the pod was made from another revision than the one that its StatefulSet `wants`.
pub fn has_old_revision(pod: &Pod, wants: Option<&str>) -> bool {
    wants.zip(pod.labels().get(REVISION_LABEL)).is_some_and(|(wants, has)| wants != has)
}

/// Whether a StatefulSet with this `updateStrategy` means its only pod to follow its template.
pub fn are_replaced_under(strategy: &Value) -> bool {
    strategy["type"] != "OnDelete" && strategy["rollingUpdate"]["partition"].as_u64().unwrap_or(0) == 0
}

/// Whether replacing `pod` could lose someone's work: it is not being deleted, and one of its containers has
/// started.
pub fn may_hold_work(pod: &Pod) -> bool {
    let has_started = |container: &ContainerStatus| {
        let mut states = [&container.state, &container.last_state].into_iter().flatten();
        states.any(|state| state.running.is_some() || state.terminated.is_some())
    };
    let mut regular = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let in_use = phase(pod) == Some("Running") || regular.any(has_started);
    in_use && pod.metadata.deletion_timestamp.is_none()
}
