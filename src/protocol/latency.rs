//! How slow the API server is for one replica, measured on its Lease requests.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::{Moment, millis, secs};

/// The spans of a healthy ring have room for this much, so less is published as none.
const NOTICEABLE: Duration = millis(500);

/// Latency is rounded up to this, so that jitter does not rewrite the member Lease.
const STEP_MS: u16 = 250;

/// The API server works on no write for longer than 34 s, and this leaves a second to hear of it.
pub(crate) const LONGEST_REQUEST: Duration = secs(35);

/// As published on a member Lease. All zero on a healthy control plane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Latency {
    read_ms: u16,
    write_ms: u16,
    /// What two requests in a row have both taken.
    sustained_ms: u16,
    /// The server has lately kept requests waiting: with a 429, in a queue, or for a long LIST.
    pub(crate) held_up: bool,
}

fn rounded(latency: Duration) -> u16 {
    let ms = latency.min(LONGEST_REQUEST).as_millis() as u16;
    if latency < NOTICEABLE { 0 } else { ms.next_multiple_of(STEP_MS) }
}

impl Latency {
    pub(crate) fn new(read: Duration, write: Duration, held_up: bool) -> Self {
        Self { read_ms: rounded(read), write_ms: rounded(write), sustained_ms: 0, held_up }
    }

    pub(crate) fn read(self) -> Duration {
        millis(self.read_ms.into())
    }

    pub(crate) fn write(self) -> Duration {
        millis(self.write_ms.into())
    }

    pub(crate) fn sustained(self) -> Duration {
        millis(self.sustained_ms.into())
    }

    pub(crate) fn worst(self) -> Duration {
        self.read().max(self.write())
    }

    pub(crate) fn is_slow(self) -> bool {
        self != Self::default()
    }

    pub(crate) fn with_read_of_at_least(self, read: Duration) -> Self {
        Self { read_ms: self.read_ms.max(rounded(read)), ..self }
    }

    /// What both suffer.
    pub(crate) fn shared_with(self, other: Self) -> Self {
        Self::new(
            self.read().min(other.read()),
            self.write().min(other.write()),
            self.held_up && other.held_up,
        )
    }
}

#[derive(Debug, Default)]
pub(super) struct Meter {
    /// What the recent writes took and when each was answered, with every one slower than those after it.
    writes: VecDeque<(Duration, Moment)>,
    /// What the write before the last took.
    previous: Duration,
    read: (Duration, Moment),
}

impl Meter {
    pub(super) fn read(&mut self, sent: Moment, now: Moment) {
        self.read = (now.since(sent), now);
    }

    /// A slow write counts for `memory`, and for twice as long as it took: the others' requests may be under way
    /// that long.
    pub(super) fn wrote(&mut self, sent: Moment, now: Moment, memory: Duration) {
        if let Some(&(took, _)) = self.writes.back().filter(|&&(_, answered)| sent >= answered) {
            self.previous = took;
        }
        self.writes.retain(|&(took, at)| took > now.since(sent) && now < at + memory.max(took * 2));
        self.writes.push_back((now.since(sent), now));
    }

    /// What to be prepared for, unrounded. One very late answer, after an outage, must not stretch every wait for
    /// long, so it soon counts as a second at most.
    pub(super) fn lag(&self, now: Moment) -> Duration {
        let (latest, _) = self.writes.back().copied().unwrap_or(self.read);
        let counted = |&(took, at): &(Duration, Moment)| {
            if now < at + took * 2 { took } else { took.min(secs(1).max(latest * 4)) }
        };
        self.writes.iter().map(counted).fold(latest, Duration::max)
    }

    /// A ring at rest makes no reads. A write takes as long as a read, so quick writes outdate a slow read.
    pub(super) fn latency(&self, held_up: bool, now: Moment) -> Latency {
        let ((read, read_at), (latest, wrote_at)) =
            (self.read, self.writes.back().copied().unwrap_or_default());
        let write = if self.writes.is_empty() { Duration::ZERO } else { self.lag(now) };
        let read = if read_at > wrote_at { read } else { read.min(write) };
        let sustained = latest.min(self.previous.max(read));
        Latency { sustained_ms: rounded(sustained), ..Latency::new(read, write, held_up) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In milliseconds, when the last of these writes has been answered.
    fn lag_and_sustained(answers: &[(u64, u64)]) -> [u128; 2] {
        let (mut meter, mut now) = (Meter::default(), Moment::default());
        for &(sent, answered) in answers {
            now = Moment(millis(answered));
            meter.wrote(Moment(millis(sent)), now, secs(7));
        }
        [meter.lag(now), meter.latency(false, now).sustained()].map(|it| it.as_millis())
    }

    #[test]
    fn a_slow_write_counts_at_once_and_is_discounted_and_then_forgotten_after_quick_ones() {
        assert_eq!(lag_and_sustained(&[(0, 1500)]), [1500, 0]);
        assert_eq!(lag_and_sustained(&[(0, 1500), (4000, 4010)]), [1500, 0]);
        assert_eq!(lag_and_sustained(&[(0, 1500), (5000, 5010)]), [1000, 0]);
        assert_eq!(lag_and_sustained(&[(0, 1500), (9000, 9010)]), [10, 0]);
    }

    #[test]
    fn requests_that_are_late_together_are_one_hiccup() {
        assert_eq!(lag_and_sustained(&[(0, 3000), (1, 3001)])[1], 0);
        assert_eq!(lag_and_sustained(&[(0, 3000), (3000, 5000)])[1], 2000);
    }

    #[test]
    fn published_latency_is_rounded_up_and_bounded() {
        let read = |ms| Latency::new(millis(ms), Duration::ZERO, false).read().as_millis();
        assert_eq!([499, 500, 501, 2510, 600_000].map(read), [0, 500, 750, 2750, 35_000]);
    }
}
