//! When the present run of a session began. Every clock belongs to one run.

use k8s_openapi::{
    api::core::v1::{ContainerStatus, Pod},
    jiff::Timestamp,
};

/// The start of the run that `pod` is part of, or `None` if the pod is on its way out.
///
/// `resumed` is when the session was last told to start. It counts when it is later, since a quick
/// stop and start can leave the old pod in place.
pub fn started(pod: &Pod, resumed: Option<Timestamp>) -> Option<Timestamp> {
    if pod.metadata.deletion_timestamp.is_some() {
        return None;
    }
    let on_node = pod.status.as_ref().and_then(|status| status.start_time.as_ref());
    let pod_started = on_node.or(pod.metadata.creation_timestamp.as_ref())?.0;
    Some(resumed.map_or(pod_started, |resumed| resumed.max(pod_started)))
}

/// The status of the container called `name`.
pub fn container<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerStatus> {
    pod.status.as_ref()?.container_statuses.as_ref()?.iter().find(|status| status.name == name)
}

/// Since when a container has been running: after the image pull, and after its last crash.
pub fn running_since(container: &ContainerStatus) -> Option<Timestamp> {
    Some(container.state.as_ref()?.running.as_ref()?.started_at.as_ref()?.0)
}

/// A time as annotations hold it: RFC 3339, to the second.
pub fn stamp(time: Timestamp) -> String {
    format!("{time:.0}")
}
