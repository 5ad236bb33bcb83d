//! When to poll, and how far the last poll can be trusted.

use std::time::Duration;

use crate::clock::{Moment, millis, secs};

pub(super) const POLL_EVERY: Duration = secs(1);
const POLL_DURING_HANDOVER: Duration = millis(200);

/// One lost poll and the wait for the next fit in this; a longer gap is blindness.
const BLIND_AFTER: Duration = millis(3500);

/// After an outage every Lease looks expired. This is its holder's head start.
const GRACE: Duration = secs(4);

#[derive(Debug, Default)]
pub(super) struct Sight {
    in_flight: bool,
    last_sent: Option<Moment>,
    /// When the last successful poll was sent.
    current_as_of: Option<Moment>,
    failed_since_then: bool,
    outage_ended: Option<Moment>,
    grace_began: Option<Moment>,
}

pub(super) struct Polled {
    pub(super) sent: Moment,
    pub(super) was_blind: bool,
}

impl Sight {
    pub(super) fn next_poll(&self, hurry: bool) -> Option<Moment> {
        let gap = if hurry && !self.failed_since_then { POLL_DURING_HANDOVER } else { POLL_EVERY };
        (!self.in_flight).then(|| self.last_sent.map_or(Moment::default(), |sent| sent + gap))
    }

    pub(super) fn send(&mut self, now: Moment) {
        self.in_flight = true;
        self.last_sent = Some(now);
    }

    pub(super) fn fail(&mut self) {
        self.in_flight = false;
        self.failed_since_then = true;
    }

    pub(super) fn succeed(&mut self, now: Moment, period: Duration) -> Polled {
        let was_blind = self.current_as_of.is_some() && !self.is_current(now);
        if was_blind && self.failed_since_then {
            self.outage_ended = Some(now);
            // Rationed, or a flaky connection would put off a takeover for ever.
            if self.grace_began.is_none_or(|began| now.since(began) >= period) {
                self.grace_began = Some(now);
            }
        }
        self.in_flight = false;
        self.failed_since_then = false;
        self.current_as_of = self.last_sent;
        Polled { sent: self.last_sent.unwrap_or_default(), was_blind }
    }

    /// `now`, but no later than the next poll should have been answered. A Lease is not overdue just
    /// because we have stopped hearing of it.
    pub(super) fn horizon(&self, now: Moment) -> Moment {
        now.min(self.current_as_of.unwrap_or_default() + POLL_EVERY + POLL_DURING_HANDOVER)
    }

    pub(super) fn is_current(&self, now: Moment) -> bool {
        self.current_as_of.is_some_and(|as_of| now.since(as_of) <= BLIND_AFTER)
    }

    /// Whether what the Leases say about others is a fair ground for acting against them.
    pub(super) fn can_judge(&self, now: Moment) -> bool {
        self.is_current(now) && self.grace_began.is_none_or(|began| now.since(began) >= GRACE)
    }

    pub(super) fn outage_just_ended(&self, now: Moment) -> bool {
        self.outage_ended.is_some_and(|ended| now.since(ended) < GRACE)
    }
}
