//! The objects whose last reconcile failed. Pure.

use std::collections::HashMap;
use std::time::Duration;

use crate::feed::Key;
use crate::protocol::{FailingWork, Moment};

#[derive(Default)]
pub(super) struct Failures(HashMap<Key, Run>);

#[derive(Clone, Copy)]
pub(super) struct PassTimes {
    pub(super) queued_at: Moment,
    pub(super) started: Moment,
}

/// One object's failures in a row.
struct Run {
    count: u32,
    since: Moment,
    /// When the first of them was queued.
    queued_at: Moment,
    /// What the API server last said, if it refused a request.
    refusal: Option<String>,
}

impl Failures {
    /// Counts the failure of a pass. Returns how many there are in a row.
    pub(super) fn add(&mut self, key: Key, times: PassTimes, refusal: Option<String>) -> u32 {
        let PassTimes { queued_at, started } = times;
        let run = self.0.entry(key).or_insert(Run { count: 0, since: started, queued_at, refusal: None });
        (run.count, run.refusal) = (run.count.saturating_add(1), refusal);
        run.count
    }

    /// Returns since when the object had been waiting for a pass that succeeds.
    pub(super) fn remove(&mut self, key: &Key) -> Option<Moment> {
        self.0.remove(key).map(|run| run.queued_at)
    }

    pub(super) fn keeps_failing(&self, key: &Key) -> bool {
        self.0.get(key).is_some_and(|run| run.count > 1)
    }

    pub(super) fn oldest(&self) -> Option<Moment> {
        self.0.values().map(|run| run.queued_at).min()
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.0.keys()
    }

    /// Those that have failed more than once, and for `lasting`.
    pub(super) fn summary(&self, controller: &str, lasting: Duration, now: Moment) -> FailingWork {
        let failing = self.0.iter().filter(|(_, run)| run.count > 1 && now.since(run.since) >= lasting);
        let example = failing.clone().min_by_key(|&(key, run)| (run.refusal.is_none(), run.since, key));
        let describe = |(key, run): (&Key, &Run)| match &run.refusal {
            Some(refusal) => format!("{controller} {key} ({refusal})"),
            None => format!("{controller} {key}"),
        };
        let example = example.map(describe).unwrap_or_default();
        FailingWork { objects: failing.count() as u32, example, ..FailingWork::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::secs;

    #[test]
    fn work_keeps_failing_when_it_has_failed_twice_and_for_a_while() {
        let (mut failures, began) = (Failures::default(), Moment(secs(100)));
        for (name, refusal) in [("once", None), ("a", None), ("a", None), ("b", None), ("b", Some("500"))] {
            failures.add(
                Key::new("ns", name),
                PassTimes { queued_at: began - secs(1), started: began },
                refusal.map(String::from),
            );
        }
        assert_eq!(failures.summary("c", secs(5), began + secs(4)), FailingWork::default());
        let expected = FailingWork { objects: 2, example: "c ns/b (500)".into(), ..FailingWork::default() };
        assert_eq!(failures.summary("c", secs(5), began + secs(5)), expected);
        assert_eq!(failures.oldest(), Some(began - secs(1)));
    }
}
