//! How the operator has failed on this replica, and what follows for its next run. Pure.

use std::time::Duration;

use crate::protocol::{Moment, secs};

/// The backoff after a first failure. It is long enough for another replica to take over first.
const FIRST_PAUSE: Duration = secs(4);
const FIRST_PAUSE_ALONE: Duration = secs(1);
const LONGEST_PAUSE: Duration = secs(60);

/// After this long without a failure, the backoff starts from its first step again.
const BACKOFF_RESETS_AFTER: Duration = secs(600);

/// An operator in a crash loop runs for a moment after each pause. So that it never looks healthy, a
/// failure is still shown for this long after its pause.
const SHOWN_FOR: Duration = secs(30);

const MOST_DOUBLINGS: u32 = 4;
const DOUBLINGS_LAST: Duration = secs(86_400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Exited,
    NeverCalled,
    Frozen,
    DeadWatcher,
    Probe,
}

impl Kind {
    pub(super) const LABELS: [&str; 5] = ["exited", "never_called", "frozen", "dead_watcher", "probe"];
}

#[derive(Debug, Default)]
pub(super) struct Failures {
    /// By [`Kind`].
    pub(super) counts: [u32; 5],
    in_a_row: u32,
    /// How many were inferred from its silence, and not from an exit.
    silent_failures: u32,
    cause: String,
    retry_at: Option<Moment>,
}

impl Failures {
    /// Returns the pause before the next start.
    pub(super) fn note(&mut self, kind: Kind, cause: String, has_peers: bool, now: Moment) -> Duration {
        self.silent_failures = self.doublings(now);
        if self.retry_at.is_some_and(|at| now.since(at) >= BACKOFF_RESETS_AFTER) {
            self.in_a_row = 0;
        }
        let first = if has_peers { FIRST_PAUSE } else { FIRST_PAUSE_ALONE };
        let pause = (first * (1 << self.in_a_row.min(8))).min(LONGEST_PAUSE);
        self.in_a_row = self.in_a_row.saturating_add(1);
        self.silent_failures =
            self.silent_failures.saturating_add((!matches!(kind, Kind::Exited | Kind::Probe)).into());
        self.counts[kind as usize] = self.counts[kind as usize].saturating_add(1);
        (self.cause, self.retry_at) = (cause, Some(now + pause));
        pause
    }

    pub(super) fn is_first(&self) -> bool {
        self.in_a_row == 1
    }

    /// Ends the pause, since another replica would do no better.
    pub(super) fn excuse(&mut self, now: Moment) {
        self.retry_at = Some(now);
    }

    /// How long the operator may seem to hang. One that is only slow would be ended again and again, so the
    /// time-out that was set doubles with each such failure.
    pub(super) fn timeout(&self, set: Duration, now: Moment) -> Duration {
        set * (1 << self.doublings(now))
    }

    fn doublings(&self, now: Moment) -> u32 {
        let has_lapsed = self.retry_at.is_some_and(|at| now.since(at) >= DOUBLINGS_LAST);
        if has_lapsed { 0 } else { self.silent_failures.min(MOST_DOUBLINGS) }
    }

    /// The cause, while the operator must not be started.
    pub(super) fn pausing(&self, now: Moment) -> Option<&str> {
        self.retry_at.filter(|&at| now < at).map(|_| &*self.cause)
    }

    pub(super) fn recent(&self, now: Moment) -> Option<&str> {
        self.retry_at.filter(|&at| now < at + SHOWN_FOR).map(|_| &*self.cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Moment {
        Moment(secs(seconds))
    }

    #[test]
    fn pauses_double_up_to_a_minute_and_start_over_after_ten_good_ones() {
        for (has_peers, expected) in
            [(false, [1, 2, 4, 8, 16, 32, 60, 1]), (true, [4, 8, 16, 32, 60, 60, 60, 4])]
        {
            let mut failures = Failures::default();
            let pauses = [0, 100, 200, 300, 400, 500, 600, 1260]
                .map(|now| failures.note(Kind::Exited, "it exited".into(), has_peers, at(now)).as_secs());
            assert_eq!(pauses, expected);
        }
    }

    #[test]
    fn a_failure_is_shown_for_longer_than_it_keeps_the_operator_down() {
        let mut failures = Failures::default();
        failures.note(Kind::Exited, "why".into(), true, at(100));
        let seen = [103, 104, 133, 134].map(|now| (failures.pausing(at(now)), failures.recent(at(now))));
        assert_eq!(
            seen,
            [(Some("why"), Some("why")), (None, Some("why")), (None, Some("why")), (None, None)]
        );
    }

    #[test]
    fn only_verdicts_from_silence_double_the_timeout_and_that_lasts_a_day() {
        let mut failures = Failures::default();
        let kinds =
            [Kind::Exited, Kind::Frozen, Kind::DeadWatcher, Kind::NeverCalled, Kind::Frozen, Kind::Frozen];
        let timeout = kinds.map(|kind| {
            failures.note(kind, String::new(), false, at(0));
            failures.timeout(secs(15), at(86_400)).as_secs()
        });
        assert_eq!(timeout, [15, 30, 60, 120, 240, 240]);
        failures.note(Kind::Frozen, String::new(), false, at(86_500));
        assert_eq!(failures.timeout(secs(15), at(86_500)), secs(30));
        assert_eq!(failures.timeout(secs(15), at(200_000)), secs(15));
    }
}
