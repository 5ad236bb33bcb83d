//! Every span that follows from the lease period L and the measured latency.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::protocol::{LONGEST_REQUEST, Latency, Moment, millis, secs};

pub(crate) const LEASE_PERIODS: RangeInclusive<Duration> = secs(5)..=secs(300);

/// The permit of a replica that acts only on Kubernetes, and the shortest that any may choose.
pub(crate) const SHORT_PERMIT: Duration = secs(2);

/// How long a watch of a quick server may stay silent past its deadline.
pub(crate) const SILENCE: Duration = secs(1);

/// How far an API server may be behind another. Several servers on kine learn of each other's writes
/// once a second. An earlier revision is a sign of a restore of etcd only if it lasts longer than this.
pub(crate) const LONGEST_LAG: Duration = secs(3);

/// A quick server has answered a small request by then.
const ANSWER_EXPECTED: Duration = secs(2);

/// A Lease request that has waited longer than this is lost, and no sign that everything has become slow.
const LATE_ANSWER: Duration = secs(4);

/// How much sooner than it says a permit ends. The API server can store a write 0.1 s after its deadline, and two
/// clocks may differ in speed by 3%.
pub(crate) fn margin(permit: Duration) -> Duration {
    millis(200) + permit * 3 / 100
}

/// How often a member at rest beats. Three of them then write less than three replicas of client-go.
pub(crate) fn rest(period: Duration) -> Duration {
    period * 13 / 30
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    /// L.
    pub(crate) period: Duration,
    /// This replica's own, except that it is held up only if the whole ring is.
    pub(crate) latency: Latency,
    /// Its slowest recent write, however quick. A starved processor shows here as well.
    pub(crate) lag: Duration,
    /// When the Lease request was sent that has not been answered yet.
    pub(crate) awaited: Option<Moment>,
}

impl Timing {
    pub(crate) fn new(period: Duration) -> Self {
        Self { period, latency: Latency::default(), lag: Duration::ZERO, awaited: None }
    }

    /// What to add to any wait for another party: two round trips, and two more for jitter, up to a second.
    pub(crate) fn allowance(self, now: Moment) -> Duration {
        let lag = self.lag.max(now.since(self.awaited.unwrap_or(now)).min(LONGEST_REQUEST));
        lag * 2 + (lag * 2).min(secs(1))
    }

    /// When the request was sent that may be about to show that everything has become slow.
    pub(crate) fn telling_request(self, now: Moment) -> Option<Moment> {
        self.awaited.filter(|&sent| now < sent + LATE_ANSWER)
    }

    /// The latency of reads, or what that request has taken so far.
    pub(crate) fn likely_read(self, now: Moment) -> Duration {
        self.latency.with_read_of_at_least(now.since(self.telling_request(now).unwrap_or(now))).read()
    }

    /// The length of a feed's watches while it has no witness, in the whole seconds that the API takes. Windows
    /// under three seconds get no bookmarks.
    pub(crate) fn window(self) -> Duration {
        secs(((self.period.as_secs() + 2) / 4).max(3))
    }

    /// How long a watch may stay silent past its deadline.
    pub(crate) fn silence(self) -> Duration {
        SILENCE + self.latency.read()
    }

    /// A proof older than this counts as a fault, whatever its feed is busy with. On a slow server
    /// each proof takes a read of etcd and a watch, so it is two round trips old on arrival.
    pub(crate) fn stale_after(self) -> Duration {
        self.window() + SILENCE + secs(1) + self.latency.read() * 4 + self.hold_up()
    }

    /// The same for a feed that the server keeps waiting. If it does so to every replica, a
    /// successor would wait as long.
    pub(crate) fn stale_after_waiting(self) -> Duration {
        self.stale_after().max(if self.latency.held_up { self.period * 8 } else { Duration::ZERO })
    }

    fn hold_up(self) -> Duration {
        if self.latency.held_up { self.period / 3 } else { Duration::ZERO }
    }

    /// How much longer than in health a read may take.
    pub(crate) fn read_delay(self) -> Duration {
        self.latency.read() * 2 + self.hold_up()
    }

    /// When a small read is probably lost.
    pub(crate) fn read_timeout(self) -> Duration {
        ANSWER_EXPECTED + self.latency.read() * 2
    }

    /// When a connection that has not brought an answer from etcd is given up. It is longer than a read's timeout,
    /// so that a Lease request can show first that everything has become slow.
    pub(crate) fn etcd_timeout(self) -> Duration {
        self.read_timeout() + secs(1)
    }

    /// When a small write is probably lost.
    pub(crate) fn write_timeout(self) -> Duration {
        ANSWER_EXPECTED + self.latency.worst() * 2
    }

    /// The most time that a reconciler's write gets, unless its like has needed more.
    pub(crate) fn write_deadline(self) -> Duration {
        ((self.period / 3).min(secs(30)) + self.likely_write()).min(LONGEST_REQUEST)
    }

    /// What a write needs on a slow server. Some are two in one: the API server stores a Service's address first.
    pub(crate) fn likely_write(self) -> Duration {
        self.latency.write() * 2
    }

    /// L as slowness has stretched it. A takeover is nine round trips, counting those of the wait for an answer.
    pub(crate) fn period_in_force(self) -> Duration {
        let takeover = rest(self.period) + secs(3) + self.latency.worst() * 9 + self.hold_up() * 2;
        whole_seconds(if self.latency.is_slow() { self.period.max(takeover) } else { self.period })
    }
}

/// Rounds up.
pub(crate) fn whole_seconds(span: Duration) -> Duration {
    secs(span.as_secs() + u64::from(span.subsec_nanos() > 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_are_a_quarter_of_the_period_and_at_least_three_seconds() {
        let window = |period| Timing::new(secs(period)).window().as_secs();
        assert_eq!([window(5), window(13), window(15), window(300)], [3, 3, 4, 75]);
    }

    #[test]
    fn the_period_in_force_grows_with_latency() {
        let at =
            |ms| Timing { latency: Latency::new(millis(ms), millis(ms), false), ..Timing::new(secs(15)) };
        assert_eq!(
            [499, 500, 1000, 2500, 8000].map(|ms| at(ms).period_in_force().as_secs()),
            [15, 15, 19, 32, 82]
        );
    }
}
