//! How much time writes need: all of them, and those that need more, as they do behind a webhook that hangs. Pure.

use std::collections::HashMap;
use std::time::Duration;

use super::Target;
use crate::protocol::{LONGEST_REQUEST, Moment, millis, secs};

const MOST_REMEMBERED: usize = 4096;

/// An error policy may wait minutes before it retries. If the longer span were forgotten by then, each retry
/// would get the usual one, and time out again.
const FORGET_AFTER: Duration = secs(1800);

/// A webhook may select objects, so one quick write to another object does not show that it is gone.
const QUICK_WRITES_TO_FORGET: u8 = 8;

/// The least time that a write gets. It fits into the shortest permit.
const LEAST: Duration = millis(950);

/// A write that has timed out gets at least this much the next time. That is enough for a webhook's default time-out.
const AFTER_TIME_OUT: Duration = secs(12);

/// The slowest write sets the time for all for this long.
const PEAK_COUNTS_FOR: Duration = secs(10);

#[derive(Default)]
pub(super) struct SlowWrites {
    /// By namespace and resource.
    needs: HashMap<(String, String), Need>,
    /// The last write that was slow, until one of that resource is quick. A webhook that hangs in one namespace
    /// mostly does so in the next, where a short deadline would be waited out in vain.
    last: Option<(String, String)>,
    /// The longest that a write has lately taken, and when that was.
    peak: (Duration, Moment),
}

struct Need {
    span: Duration,
    /// The object that was slow, and when.
    name: String,
    at: Moment,
    quick_writes: u8,
}

/// How one write went.
pub(super) struct Timed {
    /// A write that takes less than this needs nothing remembered.
    pub(super) quick: Duration,
    pub(super) allowed: Duration,
    pub(super) took: Duration,
    /// The server gave its verdict, good or bad.
    pub(super) is_settled: bool,
}

fn key(target: &Target) -> (String, String) {
    (target.namespace.clone(), target.resource())
}

impl SlowWrites {
    /// The time for any write: a server that is getting busy should time none out.
    pub(super) fn usual(&self, now: Moment) -> Duration {
        let (peak, at) = self.peak;
        LEAST.max(if now.since(at) < PEAK_COUNTS_FOR { peak * 6 } else { Duration::ZERO })
    }

    pub(super) fn note_usual(&mut self, took: Duration, now: Moment) {
        if took >= self.peak.0 || now.since(self.peak.1) >= PEAK_COUNTS_FOR {
            self.peak = (took, now);
        }
    }

    pub(super) fn span(&self, target: &Target, now: Moment) -> Option<Duration> {
        let own = (!self.needs.is_empty()).then(|| key(target))?;
        let like = self.last.as_ref().filter(|(_, resource)| *resource == own.1);
        let need = self.needs.get(&own).or_else(|| self.needs.get(like?))?;
        (now.since(need.at) < FORGET_AFTER).then_some(need.span)
    }

    pub(super) fn note(&mut self, target: &Target, timed: &Timed, name: impl Fn() -> String, now: Moment) {
        let Timed { quick, allowed, took, is_settled } = *timed;
        self.note_usual(took, now);
        let has_timed_out = !is_settled && took >= allowed * 4 / 5;
        if took < quick && !has_timed_out {
            self.last.take_if(|(_, resource)| is_settled && *resource == target.resource());
            let Some(need) =
                (is_settled && !self.needs.is_empty()).then(|| self.needs.get_mut(&key(target))).flatten()
            else {
                return;
            };
            need.quick_writes += 1;
            if need.quick_writes >= QUICK_WRITES_TO_FORGET || need.name == name() {
                self.needs.remove(&key(target));
            }
            return;
        }
        let span = if has_timed_out { AFTER_TIME_OUT.max(allowed * 3) } else { took * 3 / 2 + secs(1) };
        let span = span.min(LONGEST_REQUEST);
        if self.needs.len() >= MOST_REMEMBERED {
            // The map must not grow without limit. Writes that are still slow time out once more, and are entered again.
            self.needs.clear();
        }
        self.last = Some(key(target));
        self.needs.insert(key(target), Need { span, name: name(), at: now, quick_writes: 0 });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Moment = Moment(secs(100));

    /// Writes to `name` behind a webhook that hangs for `hang` seconds. Returns the span that it had.
    fn write(slow: &mut SlowWrites, name: &str, hang: u64) -> u64 {
        write_in(slow, "a", name, hang)
    }

    fn write_in(slow: &mut SlowWrites, namespace: &str, name: &str, hang: u64) -> u64 {
        let target = Target::parse(&format!("/apis/apps/v1/namespaces/{namespace}/statefulsets"));
        let (usual, hang) = (secs(5), secs(hang));
        let allowed = slow.span(&target, NOW).unwrap_or(usual);
        let (took, is_settled) = (hang.min(allowed), hang < allowed);
        let timed = Timed { quick: secs(2), allowed, took, is_settled };
        slow.note(&target, &timed, || name.into(), NOW);
        allowed.as_secs()
    }

    #[test]
    fn the_span_grows_until_any_hang_fits_and_shrinks_with_it() {
        let mut slow = SlowWrites::default();
        let spans = [30, 30, 30, 10, 10, 0, 0].map(|hang| write(&mut slow, "x", hang));
        assert_eq!(spans, [5, 15, 35, 35, 16, 16, 5]);
    }

    #[test]
    fn a_hang_is_expected_in_the_next_namespace_until_a_write_is_quick() {
        let mut slow = SlowWrites::default();
        let writes = [("a", 10), ("b", 10), ("c", 0), ("d", 0), ("a", 10)];
        assert_eq!(
            writes.map(|(namespace, hang)| write_in(&mut slow, namespace, "x", hang)),
            [5, 15, 16, 5, 15]
        );
    }

    #[test]
    fn the_slowest_recent_write_sets_the_time_for_all() {
        let mut slow = SlowWrites::default();
        [500, 20].into_iter().for_each(|took| slow.note_usual(millis(took), NOW));
        assert_eq!([9, 10].map(|later| slow.usual(NOW + secs(later))), [secs(3), LEAST]);
    }

    #[test]
    fn a_quick_write_to_another_object_does_not_starve_the_slow_one() {
        let mut slow = SlowWrites::default();
        assert_eq!(
            [("x", 10), ("y", 0), ("x", 10)].map(|(name, hang)| write(&mut slow, name, hang)),
            [5, 15, 15]
        );
        assert_eq!([0; 9].map(|hang| write(&mut slow, "y", hang)), [16, 16, 16, 16, 16, 16, 16, 16, 5]);
    }
}
