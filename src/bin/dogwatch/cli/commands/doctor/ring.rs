//! Whether a running ring is well, and set up to survive a fault.

use std::collections::BTreeSet;

use dogwatch::inspect::RingStatus;

use super::finding::Findings;
use crate::cli::{
    output::{count, list},
    ring_state,
};

pub fn check(ring: &RingStatus, wanted_shards: Option<u16>, findings: &mut Findings) {
    let live: Vec<_> = ring.members.iter().filter(|member| member.live && !member.is_ending()).collect();
    let problems = ring_state::problems(ring);
    if problems.is_empty() {
        let (shards, replicas) =
            (count(ring_state::in_scope(ring).count(), "shard"), count(live.len(), "replica"));
        findings.ok("ring", format!("{}/{} has {replicas} for {shards}", ring.namespace, ring.ring));
    }
    for problem in problems {
        findings.problem("ring", problem, "mend any problem below; else read the replicas' logs");
    }

    if live.len() == 1 {
        findings.warning("ring", "with one replica, nobody can take over", "run three");
    }
    for member in live.iter().filter(|member| member.draining) {
        let identity = &member.identity;
        findings.warning(
            "ring",
            format!("{identity} is drained"),
            format!("dogwatch drain --undo {identity}"),
        );
    }
    let versions: BTreeSet<_> = live.iter().map(|member| &member.version).collect();
    if versions.len() > 1 {
        findings.warning("ring", format!("replicas run versions {}", list(versions)), "finish the rollout");
    }
    if let Some(wanted) = wanted_shards.filter(|wanted| *wanted != ring.shard_count) {
        findings.warning(
            "settings",
            format!("--shards {wanted} is ignored: the ring was founded with {}", ring.shard_count),
            "set it back; or stop every replica, delete the ring's Leases and start again",
        );
    }
}
