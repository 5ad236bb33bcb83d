//! How slow the API server is for this replica, and whether it is so for the others too. Slowness
//! that all share stretches the Leases; a replica that is slow alone gives way.

use std::time::Duration;

use super::io::Health;
use crate::protocol::{Gauge, LONGEST_REQUEST, Latency, Moment, Timing, secs};

/// A replica gives way only if it is at least this slow.
const TOO_SLOW: Duration = secs(1);

/// A feed that has waited this long is held up. One 410 or one short 429 is routine.
const LONG_WAIT: Duration = secs(3);

/// The machine is stepped every second. A gap this long means that the process was not running.
const PAUSE: Duration = secs(4);

#[derive(Debug, Default)]
pub(super) struct Meter {
    /// When the process was last known to run, and when it last woke from a pause.
    ran_at: Moment,
    woke_at: Moment,
    reads: Gauge,
    writes: Gauge,
    held_up_at: Option<Moment>,
    throttled_at: Option<Moment>,
    /// When the last request was sent that got a quick answer, for reads and for writes.
    quick_at: (Moment, Moment),
    slow_period: Option<SlowPeriod>,
    /// Slowness is ending, and until then others may still be waiting for late answers.
    easing_until: Moment,
}

/// A time of slowness. Quick moments do not end it, or a ring on a busy machine would never even out.
#[derive(Clone, Copy, Debug)]
struct SlowPeriod {
    /// When it began or last became twice as bad, and how bad that was.
    since: Moment,
    latency: Duration,
    last_slow: Moment,
}

/// What the measurements mean in one step.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pace {
    /// What this replica publishes.
    pub(super) own: Latency,
    /// As much of that as the others bear out.
    pub(super) shared: Latency,
    /// When it was last as quick as the others, if it no longer is.
    pub(super) slow_alone_since: Option<Moment>,
    /// How long past its end another's Lease is left alone.
    pub(super) grace: Duration,
    /// Its latency has changed too recently to be compared with what the others have published.
    pub(super) is_unsettled: bool,
}

impl Meter {
    /// Whether the process has run all the time since `since`. If not, the time that an answer took
    /// says nothing of the server.
    fn has_run_since(&mut self, since: Moment, now: Moment) -> bool {
        if now.since(std::mem::replace(&mut self.ran_at, now)) >= PAUSE {
            self.woke_at = now;
        }
        since >= self.woke_at
    }

    pub(super) fn read(&mut self, sent: Moment, now: Moment, timing: Timing) {
        if !self.has_run_since(sent, now) {
            return;
        }
        self.reads.record(sent, now, timing.period / 2);
        if now.since(sent) < TOO_SLOW {
            self.quick_at.0 = sent;
        }
    }

    pub(super) fn wrote(&mut self, sent: Moment, now: Moment, timing: Timing) {
        if !self.has_run_since(sent, now) {
            return;
        }
        self.writes.record(sent, now, timing.period / 2);
        if now.since(sent) < TOO_SLOW {
            self.quick_at.1 = sent;
        }
    }

    pub(super) fn throttled(&mut self, now: Moment) {
        (self.held_up_at, self.throttled_at) = (Some(now), Some(now));
    }

    /// `others` is the lowest latency among the other members, if there are any. `unanswered` is
    /// how long a write has been waiting although reads get through.
    pub(super) fn judge(
        &mut self,
        health: &Health,
        others: Option<Latency>,
        unanswered: Duration,
        now: Moment,
        timing: Timing,
    ) -> Pace {
        let unanswered = if self.has_run_since(now - unanswered, now) { unanswered } else { Duration::ZERO };
        let mut reports = health.shards.values().flat_map(|shard| &shard.reports);
        if reports.any(|report| report.waiting_since.is_some_and(|since| now.since(since) >= LONG_WAIT)) {
            self.held_up_at = Some(now);
        }
        let held_up = self.held_up_at.is_some_and(|at| now.since(at) < timing.period);
        let own = Latency::new(self.reads.peak(), self.writes.peak(), held_up);
        let tolerated = others.map_or(own, Latency::with_tolerance);

        let exceeds =
            |sustained: Duration, tolerated: Duration| sustained >= TOO_SLOW && sustained > tolerated;
        // One slow read is a hiccup, unless it is very slow or a write was slow too. Then a read that
        // is still under way counts, or the next renewal would go out before it.
        let latest = self.reads.latest();
        let awaited = now.since(timing.telling_poll(now).filter(|&sent| sent >= self.woke_at).unwrap_or(now));
        let reads = if latest >= TOO_SLOW * 2 {
            latest
        } else {
            self.reads.sustained().max(latest.max(awaited).min(self.writes.latest()))
        };
        let slow_alone_since = [
            exceeds(reads, tolerated.read()).then_some(self.quick_at.0),
            exceeds(self.writes.sustained(), tolerated.write()).then_some(self.quick_at.1),
        ];
        // Not discounted: when slowness ends, the others' requests from before are still under way.
        let worst = self.reads.slowest().max(self.writes.slowest()).max(unanswered).min(LONGEST_REQUEST);
        if worst > own.worst() * 2 && worst >= TOO_SLOW {
            self.easing_until = now + worst;
        }
        let is_new = worst >= TOO_SLOW && {
            let goes_on =
                |it: &SlowPeriod| worst < it.latency * 2 && now.since(it.last_slow) < timing.period * 2;
            let slow_period = self.slow_period.filter(goes_on).unwrap_or(SlowPeriod {
                since: now,
                latency: worst,
                last_slow: now,
            });
            self.slow_period = Some(SlowPeriod { last_slow: now, ..slow_period });
            now.since(slow_period.since) < timing.period * 2 + worst * 4
        };
        Pace {
            own,
            shared: own.shared_with(tolerated),
            slow_alone_since: slow_alone_since.into_iter().flatten().max().filter(|_| others.is_some()),
            grace: timing.grace(worst, self.throttled_at.is_some_and(|at| now.since(at) < timing.period)),
            is_unsettled: is_new || now < self.easing_until,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_that_waited_out_a_pause_is_no_latency() {
        let (timing, health, at) =
            (Timing::new(secs(15)), Health::default(), |seconds| Moment(secs(seconds)));
        for (steps_until, latency) in [(108, 8), (101, 0)] {
            let mut meter = Meter::default();
            (100..steps_until)
                .for_each(|now| _ = meter.judge(&health, None, Duration::ZERO, at(now), timing));
            meter.read(at(100), at(108), timing);
            assert_eq!(meter.judge(&health, None, Duration::ZERO, at(108), timing).own.read(), secs(latency));
        }
    }
}
