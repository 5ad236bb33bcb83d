//! What the admin routes show of the machine.

use std::sync::Arc;

use super::Machine;
use crate::protocol::{Health, Latency, Moment, Stage, StandbyState, Summary, Timing};

impl Machine {
    pub(crate) fn summary(&self, health: &Health, now: Moment) -> Summary {
        let Self { draft, timing, .. } = self;
        let ready_for = |shard| {
            let ready = self.peers.live().filter(|it| it.standby_for(shard) == Some(StandbyState::Ready));
            (shard, ready.map(|it| Arc::clone(&it.holder)).collect())
        };
        let held = self.holdings.wanted().into_iter().filter(|_| draft.profile.standbys > 0);
        let quarantined = draft.troubles.iter().filter(|it| it.stage == Stage::Quarantined);
        let reports = quarantined
            .flat_map(|it| &it.shards)
            .filter_map(|it| health.shards.get(it))
            .flat_map(|it| &it.reports);
        let latency = self.peers.live().map(|it| it.latency).fold(draft.latency, Latency::shared_with);
        Summary {
            arriving: !self.standbys.has_arrived,
            standby: draft.standby.clone(),
            standbys_of_held: held.map(ready_for).collect(),
            profile: Arc::clone(&draft.profile),
            in_touch: self.is_in_touch(now),
            eligible: self.probation.is_eligible(),
            slowness: latency.is_slow().then_some(Timing { latency, ..*timing }),
            leaving: self.leaving_since.is_some(),
            awaits_rival: self.awaits_rival,
            quarantined: reports
                .filter(|it| it.is_unproven(now, *timing))
                .map(|it| Arc::clone(&it.check))
                .collect(),
        }
    }
}
