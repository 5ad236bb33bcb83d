//! Every span that follows from the lease period L and the measured latency.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::protocol::{LONGEST_REQUEST, Latency, Moment, secs};

pub(crate) const LEASE_PERIODS: RangeInclusive<Duration> = secs(12)..=secs(300);

/// How long a watch of a quick server may stay silent past its deadline.
pub(crate) const SILENCE: Duration = secs(1);

/// How far an API server may be behind another. Several servers on kine learn of each other's writes
/// once a second. An earlier revision is a sign of a restore of etcd only if it lasts longer than this.
pub(crate) const LONGEST_LAG: Duration = secs(3);

/// The part of L that is left to the others: one poll to see the last renewal, and a second to
/// acquire the Lease and start work.
const TAKEOVER_RESERVE: Duration = secs(2);

/// A quick server has answered a small request by then.
const ANSWER_EXPECTED: Duration = secs(2);

/// A poll that has waited longer than this is lost, and no sign that everything has become slow.
const LATE_POLL: Duration = secs(4);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    /// L.
    pub(crate) period: Duration,
    /// How much sooner than its Lease a holder's validity ends. It absorbs clock drift.
    pub(crate) margin: Duration,
    /// This replica's own, except that it is held up only if the whole ring is.
    pub(crate) latency: Latency,
    /// The shortest period in the ring. All renew often enough for it, so that none looks overdue.
    pub(crate) shortest_period: Duration,
    /// The longest period by which some member paces its renewals.
    pub(crate) slowest_pace: Duration,
    /// When the poll was sent that has not been answered yet.
    pub(crate) awaited_poll: Option<Moment>,
}

impl Timing {
    pub(crate) fn new(period: Duration) -> Self {
        let latency = Latency::default();
        Self {
            period,
            margin: secs(1),
            latency,
            shortest_period: period,
            slowest_pace: period,
            awaited_poll: None,
        }
    }

    /// When the poll was sent that may be about to show that everything has become slow.
    pub(crate) fn telling_poll(self, now: Moment) -> Option<Moment> {
        self.awaited_poll.filter(|&sent| now < sent + LATE_POLL)
    }

    /// The latency of reads, or what that poll has taken so far.
    pub(crate) fn likely_read(self, now: Moment) -> Duration {
        self.latency.with_read_of_at_least(now.since(self.telling_poll(now).unwrap_or(now))).read()
    }

    /// The length of a healthy feed's watches, in the whole seconds that the API takes. Windows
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

    /// The longest that a 429 may put off a Lease request.
    pub(crate) fn longest_back_off(self) -> Duration {
        self.period / 3
    }

    fn hold_up(self) -> Duration {
        if self.latency.held_up { self.longest_back_off() } else { Duration::ZERO }
    }

    /// How much longer than in health it takes to write something and for another to read it.
    pub(crate) fn exchange(self) -> Duration {
        self.latency.write() + self.latency.read() * 2 + self.hold_up()
    }

    /// How much longer than in health the gap between two polls' findings is.
    pub(crate) fn poll_gap(self) -> Duration {
        self.latency.read() * 2 + self.hold_up()
    }

    /// When a small read is probably lost.
    pub(crate) fn read_timeout(self) -> Duration {
        ANSWER_EXPECTED + self.latency.read() * 2
    }

    /// When a connection that has not brought an answer from etcd is given up. It is longer than a
    /// poll's timeout, so that a poll can show first that everything has become slow.
    pub(crate) fn etcd_timeout(self) -> Duration {
        self.read_timeout() + secs(1)
    }

    /// When a Lease write is probably lost.
    pub(crate) fn write_timeout(self) -> Duration {
        ANSWER_EXPECTED + self.latency.worst() * 2
    }

    pub(crate) fn renew_every(self) -> Duration {
        self.shortest_period / 5
    }

    /// From sending one renewal to the answer to the next.
    pub(crate) fn renewal_cycle(self) -> Duration {
        self.renew_every().max(self.latency.write()) + self.latency.write()
    }

    /// A Lease unchanged for this long has missed a renewal, if the server is quick.
    pub(crate) fn due_after(self) -> Duration {
        self.slowest_pace / 5 + secs(2)
    }

    /// A Lease unchanged for this long has missed a renewal.
    pub(crate) fn overdue_after(self) -> Duration {
        self.due_after() + self.exchange()
    }

    /// The time that a reconciler's write gets, unless its like has needed more.
    pub(crate) fn write_deadline(self) -> Duration {
        ((self.period / 3).min(secs(30)) + self.latency.write() * 2).min(LONGEST_REQUEST)
    }

    /// What a stretched Lease always leaves for a write. Some are two in one: the API server stores a
    /// Service's address first.
    pub(crate) fn likely_write(self) -> Duration {
        self.latency.write() * 2
    }

    /// The `leaseDurationSeconds` that a proof earns: the Lease runs out within L of the proof,
    /// however late it is renewed.
    pub(crate) fn earned(self, proof: Moment, now: Moment) -> Duration {
        secs(self.period.saturating_sub(TAKEOVER_RESERVE + now.since(proof)).as_secs())
    }

    /// The shortest Lease that never lapses at this latency and always has room for one write.
    /// Zero if the server is not slow.
    pub(crate) fn stretch(self) -> Duration {
        let needed = self.margin + self.renewal_cycle() + self.likely_write() + secs(1);
        if self.latency.is_slow() { whole_seconds(needed.max(self.period * 3 / 5)) } else { Duration::ZERO }
    }

    /// The Lease that leaves room for a write of `span` once its renewal is answered.
    pub(crate) fn covering(self, span: Duration) -> Duration {
        whole_seconds(self.margin + self.latency.write() + span + secs(2))
    }

    /// How long past its end a replica that waits `latency` for answers leaves another's Lease
    /// alone. The holder may be as slow, and needs a few round trips to learn that and stretch it.
    pub(crate) fn grace(self, latency: Duration, is_throttled: bool) -> Duration {
        latency.saturating_sub(ANSWER_EXPECTED) * 5 + self.longest_back_off() * 2 * u32::from(is_throttled)
    }

    /// L as slowness has stretched it.
    pub(crate) fn period_in_force(self) -> Duration {
        whole_seconds(
            self.period.max(self.stretch() + TAKEOVER_RESERVE)
                + self.grace(self.latency.worst(), self.latency.held_up),
        )
    }
}

/// Rounds up.
pub(crate) fn whole_seconds(span: Duration) -> Duration {
    secs(span.as_secs() + u64::from(span.subsec_nanos() > 0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::millis;

    #[test]
    fn windows_are_a_quarter_of_the_period_and_at_least_three_seconds() {
        let window = |period| Timing::new(secs(period)).window().as_secs();
        assert_eq!([window(12), window(13), window(15), window(300)], [3, 3, 4, 75]);
    }

    #[test]
    fn the_lease_is_stretched_by_what_renewing_and_writing_take() {
        let at =
            |ms| Timing { latency: Latency::new(millis(ms), millis(ms), false), ..Timing::new(secs(15)) };
        let latencies = [499, 1000, 2500, 3000, 8000];
        assert_eq!(latencies.map(|ms| at(ms).stretch().as_secs()), [0, 9, 13, 14, 34]);
        assert_eq!(latencies.map(|ms| at(ms).period_in_force().as_secs()), [15, 15, 18, 21, 66]);
    }

    #[test]
    fn an_older_proof_earns_a_shorter_lease() {
        let proof = Moment(secs(100));
        let earned = |age| Timing::new(secs(15)).earned(proof, proof + millis(age)).as_secs();
        assert_eq!([0, 1, 4000, 12_000, 12_001, 60_000].map(earned), [13, 12, 9, 1, 0, 0]);
    }
}
