//! A pod that was deleted and does not go.
//!
//! Only the kubelet can confirm that a pod has ended, so on a lost node it stays, and its StatefulSet makes no
//! other. It may still be running and writing to its volume. So dogwatch never forces the deletion, and only
//! says which node is in the way.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

/// The reason of the Event, and of the session's status.
pub const POD_STUCK: &str = "PodStuck";
/// Why a session that has a terminating pod does not run.
pub const TERMINATING_POD: &str = "its pod is terminating";
/// After the grace period a working kubelet may still be unmounting volumes.
const CLEAN_UP: Duration = Duration::from_secs(60);

pub struct StuckPod {
    name: String,
    pub node: String,
    since: Timestamp,
    finalizer: Option<String>,
}

impl StuckPod {
    pub fn of(pod: &Pod, now: Timestamp) -> Option<Self> {
        let (since, node) =
            (pod.metadata.deletion_timestamp.as_ref()?.0, pod.spec.as_ref()?.node_name.clone()?);
        let finalizer = pod.finalizers().first().cloned();
        Self::due_in(pod, now).is_none().then(|| Self { name: pod.name_any(), node, since, finalizer })
    }

    /// How long until a pod that is terminating counts as stuck. No watch event marks that moment.
    pub fn due_in(pod: &Pod, now: Timestamp) -> Option<Duration> {
        let due = pod.metadata.deletion_timestamp.as_ref()?.0.checked_add(CLEAN_UP).unwrap_or(Timestamp::MAX);
        // A grace period can be centuries long, which would overflow a timer.
        Duration::try_from(due.duration_since(now)).ok().map(|left| left.min(Duration::from_secs(3600)))
    }

    /// What is wrong, and what an administrator can do.
    pub fn with_remedy(&self) -> String {
        match &self.finalizer {
            Some(finalizer) => format!("{self}. It waits for the finalizer {finalizer}"),
            None => format!(
                "{self}. Bring the node back; or, once it is powered off: \
                 kubectl taint node {} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute",
                self.node
            ),
        }
    }
}

impl fmt::Display for StuckPod {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, node, since, .. } = self;
        write!(
            out,
            "pod {name} is stuck terminating on node {node} since {since:.0}, so no stop or start can finish"
        )
    }
}
