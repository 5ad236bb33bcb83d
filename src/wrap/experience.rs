//! What one replica learns about the operator belongs to the ring. This takes in what the peers have published, and
//! makes what this replica publishes.

use super::shared::{Shared, State};
use crate::protocol::{Experience, Moment, Orders};

/// Also returns whether this replica steps aside. `is_stale` is whether one of its watches is not proven.
pub(super) fn compare_notes(
    shared: &Shared,
    orders: &Orders,
    is_stale: bool,
    now: Moment,
) -> (Experience, bool) {
    let holds_any = !shared.replica.gate.held().is_empty();
    let mut state = shared.state.lock();
    let State { peers, rollout, standbys, calls, .. } = &mut *state;
    rollout.hear(peers, holds_any, now);
    standbys.hear(peers, rollout.revision());
    // A standby that passes calls on would have to give its ports to an operator that cannot answer yet.
    if !orders.shards.is_empty() && calls.ports.is_empty() && peers.iter().any(|it| it.experience.is_ending) {
        rollout.expect_shard(now);
    }

    let (listeners, is_cold) = (state.listeners(), !shared.is_warm(&state));
    let State { instance, peers, rollout, standbys, culprits, calls, .. } = &mut *state;
    if !listeners.is_empty() {
        calls.ports.extend(
            listeners.iter().map(|it| it.port()).filter(|it| shared.options.service_ports.contains(it)),
        );
        calls.awaited_until = now + shared.ring().timing().period + rollout.start();
    }

    let trial = rollout.trial(is_cold, now);
    let has_spare_shards = shared.ring().shard_count().is_some_and(|count| usize::from(count) > peers.len());
    let experience = Experience {
        revision: rollout.revision().to_owned(),
        trial,
        holds_any,
        is_ending: holds_any && instance.as_ref().is_some_and(|it| it.condition.lock().is_last),
        start_seconds: rollout.start().as_secs(),
        warmth: standbys.known(),
        listens_on: instance.iter().flat_map(|it| it.listens_on()).collect(),
        is_current: holds_any && instance.is_some() && !is_stale,
        crashed_with: culprits.crashed_with(now),
    };
    let steps_aside = rollout.steps_aside(trial, holds_any, has_spare_shards);
    state.stale_since = is_stale.then(|| state.stale_since.unwrap_or(now));
    (experience, steps_aside)
}
