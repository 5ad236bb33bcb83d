//! When to poll, and how far the last poll can be trusted.

use std::time::Duration;

use crate::protocol::{LONGEST_REQUEST, Moment, RequestError, Timing, Wait, millis, secs};

pub(super) const POLL_EVERY: Duration = secs(1);
const POLL_DURING_HANDOVER: Duration = millis(200);

/// One lost poll and the wait for the next fit in this; after a longer gap this replica is out of touch.
const OUT_OF_TOUCH_AFTER: Duration = millis(3500);

/// After an outage every Lease looks expired. This is its holder's head start.
const GRACE: Duration = secs(4);

#[derive(Debug, Default)]
pub(super) struct Polling {
    in_flight: bool,
    last_sent: Option<Moment>,
    /// When the poll was sent whose answer is overdue.
    overdue: Option<Moment>,
    throttled_until: Moment,
    /// When the last successful poll was sent.
    current_as_of: Option<Moment>,
    failed_since_then: bool,
    outage_ended: Option<Moment>,
    grace_began: Option<Moment>,
    /// What slowness adds to the gap between polls.
    allowance: Duration,
    /// Writes may be waiting for word of the others' latency, so no poll waits for the last.
    is_comparing: bool,
}

pub(super) struct Polled {
    pub(super) was_out_of_touch: bool,
    /// Out of touch because polls failed, and not because this process was paused.
    pub(super) ends_outage: bool,
}

impl Polling {
    pub(super) fn allow_for(&mut self, timing: Timing, is_comparing: bool) {
        (self.allowance, self.is_comparing) = (timing.poll_gap(), is_comparing);
    }

    pub(super) fn next_poll(&self, hurry: bool) -> Option<Moment> {
        let is_quick = hurry && !self.failed_since_then && self.allowance.is_zero();
        let gap = if is_quick { POLL_DURING_HANDOVER } else { POLL_EVERY };
        let due = self.last_sent.map_or(Moment::default(), |sent| sent + gap);
        (!self.in_flight || self.is_comparing).then_some(due.max(self.throttled_until))
    }

    pub(super) fn send(&mut self, now: Moment, timing: Timing) -> Wait {
        self.in_flight = true;
        self.last_sent = Some(now);
        Wait::new(timing.read_timeout(), LONGEST_REQUEST, self.overdue.is_none())
    }

    pub(super) fn fail(&mut self, sent: Moment, error: RequestError, now: Moment, timing: Timing) {
        if !self.discard(sent) {
            return;
        }
        match error {
            RequestError::Overdue => self.overdue = Some(sent),
            RequestError::Throttled(asked) => {
                self.throttled_until = now + asked.min(timing.longest_back_off())
            }
            RequestError::Failed => self.failed_since_then = true,
        }
    }

    /// Stops waiting for the poll sent at `sent`. Returns whether it was the latest.
    pub(super) fn discard(&mut self, sent: Moment) -> bool {
        self.overdue.take_if(|overdue| *overdue == sent);
        let is_latest = self.in_flight && self.last_sent == Some(sent);
        self.in_flight &= !is_latest;
        is_latest
    }

    /// `None` if a later poll has been answered already.
    pub(super) fn succeed(&mut self, sent: Moment, now: Moment, period: Duration) -> Option<Polled> {
        if Some(sent) < self.current_as_of {
            return None;
        }
        let was_out_of_touch = self.current_as_of.is_some() && !self.is_current(now);
        let has_failed = self.failed_since_then || self.overdue.is_some_and(|overdue| overdue < sent);
        let ends_outage = was_out_of_touch && has_failed;
        if ends_outage {
            self.outage_ended = Some(now);
            // Rationed, or a flaky connection would put off a takeover for ever.
            if self.grace_began.is_none_or(|began| now.since(began) >= period) {
                self.grace_began = Some(now);
            }
        }
        (self.in_flight, self.overdue, self.failed_since_then) = (false, None, false);
        self.current_as_of = Some(sent);
        Some(Polled { was_out_of_touch, ends_outage })
    }

    /// `now`, but no later than the next poll should have been answered. A Lease is not overdue just
    /// because we have stopped hearing of it.
    pub(super) fn horizon(&self, now: Moment) -> Moment {
        now.min(self.current_as_of.unwrap_or_default() + POLL_EVERY + POLL_DURING_HANDOVER)
    }

    pub(super) fn awaited(&self) -> Option<Moment> {
        self.overdue.or(self.last_sent.filter(|_| self.in_flight))
    }

    pub(super) fn has_polled_since(&self, moment: Moment) -> bool {
        self.current_as_of >= Some(moment)
    }

    pub(super) fn is_current(&self, now: Moment) -> bool {
        self.current_as_of.is_some_and(|as_of| now.since(as_of) <= OUT_OF_TOUCH_AFTER + self.allowance)
    }

    /// Whether what the Leases say about others is a fair ground for acting against them.
    pub(super) fn can_judge(&self, now: Moment) -> bool {
        self.is_current(now) && self.grace_began.is_none_or(|began| now.since(began) >= GRACE)
    }

    pub(super) fn outage_just_ended(&self, now: Moment) -> bool {
        self.outage_ended.is_some_and(|ended| now.since(ended) < GRACE)
    }
}
