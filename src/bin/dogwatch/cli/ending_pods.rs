//! Which replicas' pods are being deleted. The Leases cannot tell: if a node's kubelet hangs, a replica there
//! never gets its SIGTERM, and goes on serving with the settings of the release before.

use std::collections::BTreeSet;
use std::time::Duration;

use dogwatch::inspect::{Member, PodState, RingStatus};
use futures::future::try_join_all;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, Client};

use super::discovery::ensure_may_list;

/// People read a ring's status during an outage, so the pods may delay it by no more than this.
const TIMEOUT: Duration = Duration::from_secs(3);
/// The time in which a working kubelet sends SIGTERM, and the replica says on its Lease that it is draining.
const SIGNAL_DELAY: SignedDuration = SignedDuration::from_secs(5);

/// Gives each member the state of its pod, and leaves the ending ones out of the ring's scope. If the pods
/// cannot be read, the ring stays as its Leases describe it.
pub async fn mark(client: &Client, ring: &mut RingStatus) {
    // The chart and `inject` tell each replica its node. Without one, it may well have no pod.
    if ring.members.iter().all(|member| member.node.is_none()) {
        return;
    }
    if let Ok(Ok(pods)) = tokio::time::timeout(TIMEOUT, read(client, ring)).await {
        apply(ring, &pods, Timestamp::now());
    }
}

/// It lists, because the chart grants `get` only for JupyterServers.
async fn read(client: &Client, ring: &RingStatus) -> anyhow::Result<Vec<Pod>> {
    ensure_may_list(client, "", "pods", &ring.namespace).await?;
    let pods = Api::<Pod>::namespaced(client.clone(), &ring.namespace);
    // A selector's own syntax is in no pod's name.
    let named =
        ring.members.iter().map(|member| &member.identity).filter(|it| !it.contains([',', '=', '\\']));
    let queries: Vec<_> =
        named.map(|name| ListParams::default().fields(&format!("metadata.name={name}"))).collect();
    Ok(try_join_all(queries.iter().map(|query| pods.list(query))).await?.into_iter().flatten().collect())
}

fn apply(ring: &mut RingStatus, pods: &[Pod], now: Timestamp) {
    for member in &mut ring.members {
        member.pod = match pods.iter().find(|pod| pod.metadata.name.as_ref() == Some(&member.identity)) {
            Some(pod) => Some(state(pod, now)),
            // Its peers have pods, so it had one too, which has just gone or was deleted by force.
            None => (!pods.is_empty() && member.node.is_some()).then_some(PodState::Terminating),
        };
    }
    let staying: Vec<_> = ring.members.iter().filter(|member| !member.is_ending()).collect();
    if !staying.is_empty() {
        let namespaces: BTreeSet<_> = staying.iter().flat_map(|member| member.namespaces.clone()).collect();
        ring.namespaces = namespaces.into_iter().collect();
        ring.namespace_selector = staying.iter().find_map(|member| member.namespace_selector.clone());
    }
}

fn state(pod: &Pod, now: Timestamp) -> PodState {
    // A pod's deletion time is the end of its grace period. A preStop hook may put SIGTERM off until then.
    let Some(deadline) = &pod.metadata.deletion_timestamp else { return PodState::Running };
    let mut containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let has_hook = containers.any(|it| it.lifecycle.as_ref().is_some_and(|it| it.pre_stop.is_some()));
    let grace = pod.metadata.deletion_grace_period_seconds.filter(|_| !has_hook).unwrap_or(0);
    let signal_due_for = now.duration_since(deadline.0).saturating_add(SignedDuration::from_secs(grace));
    if signal_due_for > SIGNAL_DELAY { PodState::Overdue } else { PodState::Terminating }
}

/// Names a replica that should have been told to end by now, and goes on serving.
pub fn problem(ring: &RingStatus, member: &Member) -> Option<String> {
    (member.pod == Some(PodState::Overdue) && !member.draining).then(|| {
        format!(
            "its pod is Terminating, but the kubelet of {} has not ended it, so it serves on with its old \
             settings; move its work with `dogwatch drain {} -n {} --ring {}`",
            member.node.as_deref().unwrap_or("its node"),
            member.identity,
            ring.namespace,
            ring.ring
        )
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sigterm_is_overdue_soon_after_the_deletion_or_else_after_a_hooks_time() {
        let hook = json!({"preStop": {"sleep": {"seconds": 20}}});
        for (lifecycle, seconds, expected) in [
            (json!(null), 5, PodState::Terminating),
            (json!(null), 6, PodState::Overdue),
            (hook.clone(), 35, PodState::Terminating),
            (hook, 36, PodState::Overdue),
        ] {
            let pod = serde_json::from_value(json!({
                "metadata": {"deletionTimestamp": "1970-01-01T00:00:30Z", "deletionGracePeriodSeconds": 30},
                "spec": {"containers": [{"name": "a", "lifecycle": lifecycle}]},
            }));
            assert_eq!(state(&pod.unwrap(), Timestamp::from_second(seconds).unwrap()), expected, "{seconds}");
        }
    }
}
