//! How slow the API server is for one replica, measured on its Lease requests.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::{Moment, millis, secs};

/// The spans of a healthy ring have room for this much, so less counts as none.
const NOTICEABLE: Duration = millis(500);

/// Latency is rounded up to this, so that jitter does not rewrite the member Lease.
const STEP_MS: u16 = 250;

/// The API server works on no write for longer than 34 s, and this leaves a second to hear of it.
pub(crate) const LONGEST_REQUEST: Duration = secs(35);

/// What is left of a peak after a quick answer. One very late answer, after an outage,
/// must not stretch every deadline for long.
const OUTLIER: Duration = secs(2);

/// As published on a member Lease. All zero on a healthy control plane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Latency {
    read_ms: u16,
    write_ms: u16,
    /// The server has lately kept requests waiting: with a 429, in a queue, or for a long LIST.
    pub(crate) held_up: bool,
}

impl Latency {
    pub(crate) fn new(read: Duration, write: Duration, held_up: bool) -> Self {
        let rounded = |latency: Duration| {
            let ms = latency.min(LONGEST_REQUEST).as_millis() as u16;
            if latency < NOTICEABLE { 0 } else { ms.next_multiple_of(STEP_MS) }
        };
        Self { read_ms: rounded(read), write_ms: rounded(write), held_up }
    }

    pub(crate) fn read(self) -> Duration {
        millis(self.read_ms.into())
    }

    pub(crate) fn write(self) -> Duration {
        millis(self.write_ms.into())
    }

    pub(crate) fn worst(self) -> Duration {
        self.read().max(self.write())
    }

    pub(crate) fn is_slow(self) -> bool {
        self != Self::default()
    }

    pub(crate) fn with_read_of_at_least(self, read: Duration) -> Self {
        if read > self.read() { Self::new(read, self.write(), self.held_up) } else { self }
    }

    /// What both suffer.
    pub(crate) fn shared_with(self, other: Self) -> Self {
        Self {
            read_ms: self.read_ms.min(other.read_ms),
            write_ms: self.write_ms.min(other.write_ms),
            held_up: self.held_up && other.held_up,
        }
    }

    /// The most that another replica may measure and still count as no slower than this one. A write
    /// takes as long as a read, even if none has shown that yet.
    pub(crate) fn with_tolerance(self) -> Self {
        let tolerated =
            |latency: Duration| if latency.is_zero() { latency } else { latency * 2 + NOTICEABLE };
        Self::new(tolerated(self.read()), tolerated(self.worst()), self.held_up)
    }
}

/// The recent answers to one kind of request.
#[derive(Debug, Default)]
pub(crate) struct Gauge {
    /// Slow answers and when each came, with every one slower than those after it.
    peaks: VecDeque<(Duration, Moment)>,
    latest: Duration,
    answered_at: Moment,
    /// The latest answer that came before the latest one was even asked for.
    previous: Duration,
}

impl Gauge {
    /// A peak counts for `memory`, and for about as long again as it took: other replicas' requests
    /// may be under way that long. It ends only with the answer to a request sent after that.
    pub(crate) fn record(&mut self, sent: Moment, now: Moment, memory: Duration) {
        if sent >= self.answered_at {
            self.previous = self.latest;
        }
        (self.latest, self.answered_at) = (now.since(sent), now);
        self.peaks.retain(|&(peak, at)| peak > self.latest && sent < at + memory + peak.min(memory * 2));
        if self.latest >= NOTICEABLE {
            self.peaks.push_back((self.latest, now));
        }
    }

    /// The slowest recent answer.
    pub(crate) fn slowest(&self) -> Duration {
        self.peaks.front().map_or(Duration::ZERO, |&(peak, _)| peak)
    }

    /// What to be prepared for.
    pub(crate) fn peak(&self) -> Duration {
        self.slowest().min(OUTLIER.max(self.latest * 4))
    }

    pub(crate) fn latest(&self) -> Duration {
        self.latest
    }

    /// What two requests, one after the other, both took.
    pub(crate) fn sustained(&self) -> Duration {
        self.latest.min(self.previous)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gauge(answers: &[(u64, u64)]) -> Gauge {
        let mut gauge = Gauge::default();
        for &(sent, answered) in answers {
            gauge.record(Moment(millis(sent)), Moment(millis(answered)), secs(7));
        }
        gauge
    }

    #[test]
    fn a_peak_counts_at_once_and_is_forgotten_after_quick_answers() {
        assert_eq!(gauge(&[(0, 499)]).peak(), Duration::ZERO);
        assert_eq!(gauge(&[(0, 1500)]).peak(), millis(1500));
        assert_eq!(gauge(&[(0, 1500), (9999, 10_000)]).peak(), millis(1500));
        assert_eq!(gauge(&[(0, 1500), (10_000, 10_001)]).peak(), Duration::ZERO);
    }

    #[test]
    fn one_very_late_answer_is_discounted_by_the_next() {
        assert_eq!(gauge(&[(0, 20_000)]).peak(), secs(20));
        assert_eq!(gauge(&[(0, 20_000), (20_000, 20_010)]).peak(), secs(2));
    }

    #[test]
    fn requests_that_are_late_together_are_one_hiccup() {
        assert_eq!(gauge(&[(0, 3000), (1, 3001)]).sustained(), Duration::ZERO);
        assert_eq!(gauge(&[(0, 3000), (3000, 5000)]).sustained(), secs(2));
    }

    #[test]
    fn published_latency_is_rounded_up_and_bounded() {
        let read = |ms| Latency::new(millis(ms), Duration::ZERO, false).read().as_millis();
        assert_eq!([499, 500, 501, 2510, 600_000].map(read), [0, 500, 750, 2750, 35_000]);
    }
}
