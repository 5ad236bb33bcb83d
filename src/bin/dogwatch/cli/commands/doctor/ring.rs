//! Whether a running ring is well, and set up to survive a fault.

use std::collections::BTreeSet;

use dogwatch::inspect::{Member, RingStatus};

use super::finding::Findings;
use crate::cli::output::{count, list};
use crate::cli::ring_state;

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
            format!("--shards is {wanted}, and the ring still has {}", ring.shard_count),
            "finish the rollout: the count changes once every live replica asks for the same",
        );
    }
    let named = |has: fn(&Member) -> bool| {
        Some(list(live.iter().filter(|it| has(it)).map(|it| &it.identity))).filter(|it| !it.is_empty())
    };
    if let Some(replicas) = named(|member| member.polls) {
        findings.warning(
            "ring",
            format!("{replicas} cannot watch the ring's Leases; takeovers are a second slower, and cost more requests"),
            "grant `watch` on leases in the lease namespace",
        );
    }
    if let Some(replicas) = named(|member| member.deadlines_void) {
        findings.warning(
            "ring",
            format!(
                "a proxy voids the deadlines of the writes of {replicas}, so a crash is taken over later"
            ),
            "let the proxy before the API server pass `Expect: 100-continue` on, or go round it",
        );
    }
}
