//! The time that a user gets back after being locked out of a session.
//!
//! A node can be away for longer than the idle limit. When it returns, Jupyter's last activity is from before,
//! and the session would be stopped before its user could reach it. So a return that leaves less than half the
//! limit starts the limit again. A pod that keeps flapping would then never be stopped, so that happens only a
//! few times in a row.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Activity;

/// How often the limit starts again with no activity in between.
const MOST_RETURNS: u8 = 3;

/// It is a stored format: add only optional fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Outages {
    /// The session was seen to be unreachable, and has not answered since. A kubelet that comes back reports
    /// its pods as ready since before the outage, so the pod alone does not show one.
    pub is_away: bool,
    /// The return from which the idle limit counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub returned: Option<Timestamp>,
    pub returns: u8,
}

impl Outages {
    /// What to store, which is nothing for a session that has had no outage.
    pub fn stored(self) -> Option<Self> {
        (self != Self::default()).then_some(self)
    }

    /// When the idle limit began to count.
    pub fn idle_since(self, last_activity: Timestamp) -> Timestamp {
        self.returned.map_or(last_activity, |returned| returned.max(last_activity))
    }

    /// Takes in a probe of a running session. `ready_since` shows an outage that no replica saw, if the
    /// kubelet did.
    pub(super) fn next(
        mut self,
        activity: &Activity,
        (last_activity, idle): (Timestamp, Duration),
        ready_since: Option<Timestamp>,
        now: Timestamp,
    ) -> Self {
        if self.returned < Some(last_activity) {
            (self.returned, self.returns) = (None, 0);
        }
        if let Activity::Unknown(why) = activity {
            self.is_away |= why.is_unreachable();
            return self;
        }
        let back =
            if std::mem::take(&mut self.is_away) { Some(now) } else { ready_since.map(|at| at.min(now)) };
        let half_time = self.idle_since(last_activity).checked_add(idle / 2).unwrap_or(Timestamp::MAX);
        if let Some(back) = back.filter(|back| half_time < *back && self.returns < MOST_RETURNS) {
            (self.returned, self.returns) = (Some(back), self.returns + 1);
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::super::Unknown;
    use super::*;

    const IDLE: Duration = Duration::from_secs(1000);
    const QUIET: Activity = Activity::Quiet { last: None };

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + second).unwrap()
    }

    fn outage(before: Outages, last_activity: i64, back: i64) -> Outages {
        let idle = (at(last_activity), IDLE);
        let away = before.next(&Activity::Unknown(Unknown::Timeout), idle, None, at(back - 1));
        away.next(&QUIET, idle, None, at(back))
    }

    #[test]
    fn only_a_return_that_leaves_less_than_half_the_limit_starts_it_again() {
        assert_eq!(outage(Outages::default(), 0, 500).stored(), None);
        assert_eq!(outage(Outages::default(), 0, 501).idle_since(at(0)), at(501));
        let unseen = |before: Outages| before.next(&QUIET, (at(0), IDLE), Some(at(5000)), at(5100));
        assert_eq!(unseen(unseen(Outages::default())), outage(Outages::default(), 0, 5000));
    }

    #[test]
    fn flapping_ends_and_use_earns_new_returns() {
        let flapped = (1..1000).fold(Outages::default(), |before, flap| outage(before, 0, flap * 10));
        assert_eq!(flapped.idle_since(at(0)), at(1530));
        assert_eq!(outage(flapped, 2000, 9000).idle_since(at(2000)), at(9000));
    }
}
