//! What one probe of a session leaves for the next: what its server reported, and when to look again.
//!
//! A server's clock may be wrong by hours. So a timestamp that was not there at the previous probe is
//! activity now, whatever time it names.

use k8s_openapi::jiff::Timestamp;

use super::decision::{SOON, after};
use super::{Activity, Lane, Observation};

#[derive(Debug, Default)]
pub struct History {
    pub lane: Lane,
    tried: Option<Timestamp>,
    again: Option<Timestamp>,
    run: Option<Timestamp>,
    answered: Option<Timestamp>,
    reported: Option<Vec<Timestamp>>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Comparison {
    /// When this run last answered this replica. `None` at the first answer, which alone cannot show that the
    /// server's timestamps have stopped changing.
    pub previous: Option<Timestamp>,
    /// The timestamps to store on the session, so that after a hand-over the next replica can tell whether
    /// they have changed. They are needed only if the server's clock is behind, and are empty otherwise.
    pub store: Vec<Timestamp>,
}

impl History {
    /// Called as each check begins, whatever comes of it.
    pub fn begin(&mut self, now: Timestamp) {
        (self.tried, self.again) = (Some(now), None);
    }

    pub fn again_soon(&mut self, now: Timestamp) {
        self.again = Some(after(now, SOON));
    }

    /// When to probe ahead of the next period: once at each deadline. A stop never follows a first probe, so
    /// a session that has not been probed yet gets one just before its deadline.
    pub fn alarm(&self, deadlines: impl IntoIterator<Item = Timestamp>) -> Option<Timestamp> {
        let due = deadlines.into_iter().filter_map(|deadline| match self.tried {
            None => deadline.checked_sub(SOON).ok(),
            Some(tried) => (deadline > tried).then_some(deadline),
        });
        due.chain(self.again).min()
    }

    /// Makes `seen` busy if it reports anything new. `stored` is the last [`Comparison::store`] of this run.
    pub fn compare(&mut self, run: Timestamp, seen: &mut Observation, stored: Vec<Timestamp>) -> Comparison {
        if self.run.replace(run) != Some(run) {
            (self.answered, self.reported) = (None, None);
        }
        let previous = self.answered;
        if seen.activity.is_answer() {
            self.answered = Some(seen.at);
        }
        let Some(reported) = seen.reported.clone() else { return Comparison { previous, store: stored } };
        let before = self.reported.replace(reported.clone());
        let before = before.as_ref().or(Some(&stored).filter(|stored| !stored.is_empty()));
        let news = before.and_then(|before| reported.iter().filter(|time| !before.contains(time)).max());
        let is_behind = news.zip(previous).is_some_and(|(news, previous)| after(*news, SOON) < previous);
        if news.is_some() {
            seen.activity = Activity::Busy;
        }
        // The timestamps of a server in use change at every probe, and storing them each time would cost a
        // write each time. So once some are stored, they are replaced only after a probe finds them
        // unchanged.
        let is_stored = if stored.is_empty() { is_behind } else { news.is_none() && !reported.is_empty() };
        Comparison { previous, store: if is_stored { reported } else { stored } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + second).unwrap()
    }

    /// Whether the probe counts as activity, and what it leaves stored.
    fn look(history: &mut History, now: i64, reported: &[i64], stored: &[i64]) -> (bool, Vec<Timestamp>) {
        let times = |seconds: &[i64]| seconds.iter().copied().map(at).collect::<Vec<_>>();
        let mut seen = Observation { reported: Some(times(reported)), ..Observation::quiet(at(now)) };
        let store = history.compare(at(0), &mut seen, times(stored)).store;
        (seen.activity == Activity::Busy, store)
    }

    #[test]
    fn only_a_new_timestamp_is_activity_and_only_a_wrong_clock_is_stored() {
        let history = &mut History::default();
        assert_eq!(look(history, 60, &[10, 50], &[]), (false, vec![]));
        assert_eq!(look(history, 120, &[10], &[]), (false, vec![]), "a kernel was shut down");
        assert_eq!(look(history, 180, &[170], &[]), (true, vec![]));
        assert_eq!(look(history, 240, &[170, -900], &[]), (true, vec![at(170), at(-900)]));
        assert_eq!(look(history, 300, &[-800], &[-900]), (true, vec![at(-900)]));
        assert_eq!(look(history, 360, &[-800], &[-900]), (false, vec![at(-800)]));

        assert!(!look(&mut History::default(), 420, &[-800], &[-800]).0);
        assert!(look(&mut History::default(), 420, &[-700], &[-800]).0, "used during a hand-over");
    }

    #[test]
    fn a_deadline_rings_once() {
        let mut history = History::default();
        assert_eq!(history.alarm([at(100)]), Some(at(95)));
        history.begin(at(95));
        assert_eq!(history.alarm([at(200), at(100)]), Some(at(100)));
        history.begin(at(100));
        assert_eq!(history.alarm([at(100)]), None);
    }
}
