//! When a new replica is ready, so that a rolling update may end the next one: it has listed what it
//! is to keep, and every shard that can have a standby has one.

use std::time::Duration;

use super::view::RingView;
use crate::protocol::{Moment, Shard, StandbyState, millis, secs};

/// The replica that this one replaces may not have said yet that it is leaving.
const STEADY: Duration = millis(1500);

/// A ring that cannot fill its standbys must still be able to roll.
const LONGEST: Duration = secs(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arrival {
    Pending { steady_since: Option<Moment> },
    Done,
}

impl Arrival {
    /// `own` has this replica's state as the standby of each shard.
    pub(super) fn review(
        &mut self,
        view: &RingView<'_>,
        mut own: impl Iterator<Item = (Shard, Option<StandbyState>)>,
        holds_any: bool,
        joined_at: Moment,
    ) {
        let (Self::Pending { steady_since }, now) = (*self, view.now) else { return };
        let is_done = |(shard, state): (Shard, Option<StandbyState>)| {
            let mut able = (view.standby_line(shard))
                .filter(|it| it.takes_share() && it.standby_for(shard) != Some(StandbyState::Failing));
            let has_standby = able.next().is_none() || view.standby_line(shard).any(|it| it.is_hot(shard));
            has_standby && !matches!(state, Some(StandbyState::Waiting | StandbyState::Filling))
        };
        let is_steady = view.member(view.me).is_some()
            && view.others().all(|it| !it.standing.leaving)
            && own.all(is_done);
        let steady_since = is_steady.then(|| steady_since.unwrap_or(now));
        // The first of several that start together is alone too, but has not acquired anything by then.
        let needed = if holds_any && view.others().next().is_none() { Duration::ZERO } else { STEADY };
        let is_over =
            steady_since.is_some_and(|since| now.since(since) >= needed) || now.since(joined_at) >= LONGEST;
        *self = if is_over { Self::Done } else { Self::Pending { steady_since } };
    }
}
