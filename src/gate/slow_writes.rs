//! Which writes need more than the usual time, as they do behind a webhook that hangs. Pure.

use std::collections::HashMap;
use std::time::Duration;

use super::Target;
use crate::protocol::{LONGEST_REQUEST, Moment, secs};

const MOST_REMEMBERED: usize = 4096;

/// An error policy may wait minutes before it retries. If the longer span were forgotten by then, each retry
/// would get the usual one, and time out again.
const FORGET_AFTER: Duration = secs(1800);

/// A webhook may select objects, so one quick write to another object does not show that it is gone.
const QUICK_WRITES_TO_FORGET: u8 = 8;

#[derive(Default)]
pub(super) struct SlowWrites(HashMap<(String, String), Need>);

struct Need {
    span: Duration,
    /// The object that was slow, and when.
    name: String,
    at: Moment,
    quick_writes: u8,
}

/// How one write went.
pub(super) struct Timed {
    /// A write that takes less than this fits into any tenure, and needs nothing remembered.
    pub(super) quick: Duration,
    pub(super) allowed: Duration,
    /// The end of the tenure left it less than it was meant to have.
    pub(super) is_cut_short: bool,
    pub(super) took: Duration,
    /// The server gave its verdict, good or bad.
    pub(super) is_settled: bool,
}

fn key(target: &Target) -> (String, String) {
    (target.namespace.clone(), target.resource())
}

impl SlowWrites {
    pub(super) fn span(&self, target: &Target, now: Moment) -> Option<Duration> {
        let need = (!self.0.is_empty()).then(|| self.0.get(&key(target)))??;
        (now.since(need.at) < FORGET_AFTER).then_some(need.span)
    }

    pub(super) fn note(&mut self, target: &Target, timed: &Timed, name: impl Fn() -> String, now: Moment) {
        let Timed { quick, allowed, is_cut_short, took, is_settled } = *timed;
        let has_timed_out = !is_settled && took >= allowed * 4 / 5;
        if took < quick && !has_timed_out {
            let Some(need) =
                (is_settled && !self.0.is_empty()).then(|| self.0.get_mut(&key(target))).flatten()
            else {
                return;
            };
            need.quick_writes += 1;
            if need.quick_writes >= QUICK_WRITES_TO_FORGET || need.name == name() {
                self.0.remove(&key(target));
            }
            return;
        }
        let span = match has_timed_out {
            // A write that the tenure's end cut short may be no slower than others. A long span would make the next
            // one wait for a longer Lease, so it gets only a little more.
            true if is_cut_short => quick.max(allowed * 3 / 2),
            true => allowed * 3,
            false => took * 3 / 2 + secs(1),
        };
        let span = span.min(LONGEST_REQUEST);
        if self.0.len() >= MOST_REMEMBERED {
            // The map must not grow without limit. Writes that are still slow time out once more, and are entered again.
            self.0.clear();
        }
        self.0.insert(key(target), Need { span, name: name(), at: now, quick_writes: 0 });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Moment = Moment(secs(100));

    /// Writes to `name` behind a webhook that hangs for `hang` seconds. Returns the span that it had.
    fn write(slow: &mut SlowWrites, name: &str, hang: u64) -> u64 {
        let target = Target::parse("/apis/apps/v1/namespaces/a/statefulsets");
        let (usual, hang) = (secs(5), secs(hang));
        let allowed = slow.span(&target, NOW).unwrap_or(usual);
        let (took, is_settled) = (hang.min(allowed), hang < allowed);
        let timed = Timed { quick: secs(2), allowed, is_cut_short: false, took, is_settled };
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
    fn a_write_that_the_end_of_its_tenure_cut_short_gets_a_little_more_next_time() {
        let (mut slow, target) = (SlowWrites::default(), Target::parse("/api/v1/namespaces/a/services"));
        for (quick, next) in [(secs(8), secs(8)), (secs(2), secs(6))] {
            let timed =
                Timed { quick, allowed: secs(4), is_cut_short: true, took: secs(4), is_settled: false };
            slow.note(&target, &timed, String::new, NOW);
            assert_eq!(slow.span(&target, NOW), Some(next));
        }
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
