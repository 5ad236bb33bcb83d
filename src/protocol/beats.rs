//! When this replica writes its Lease, and with how long a permit.

use std::time::Duration;

use crate::protocol::{
    Clock, Health, Kernel, MemberRecord, Moment, Role, Timing, Trouble, margin, millis, rest,
};

/// Beats for events or for writes are this far apart, so a busy member writes less than twice a second.
const BUSY: Duration = millis(510);

/// A permit is renewed this long before it would be too short.
const LEAD: Duration = millis(100);

/// How a replica's permits are to be.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Permits {
    pub(crate) length: Duration,
    /// Nothing but writes to Kubernetes needs one, so none is kept at rest.
    pub(crate) on_demand: bool,
}

impl Permits {
    /// Work that acts outside Kubernetes stops when its permit ends, so that has room for a slow beat or two.
    pub(crate) fn lasting(period: Duration) -> Self {
        Self { length: period * 4 / 5, on_demand: false }
    }

    /// How much of a permit must be left at any time.
    fn reserve(self, health: &Health) -> Duration {
        match (self.on_demand, health.is_writing) {
            (true, _) => health.write_span,
            (false, is_writing) => {
                let at_rest = (self.length * 9 / 20).saturating_sub(margin(self.length));
                if is_writing { at_rest.max(health.write_span) } else { at_rest }
            }
        }
    }

    /// A permit runs from when its beat is sent, but can be used only a round trip later, and its renewal takes
    /// another. So it covers the reserve, two round trips and the gap between beats.
    pub(super) fn next(self, health: &Health, timing: Timing) -> Duration {
        // Writes have lately needed long, but none is waiting. If one comes, a quick server soon grants another beat.
        let is_idle = self.on_demand && !health.is_writing && !timing.latency.is_slow();
        let needed =
            if is_idle { Duration::ZERO } else { self.reserve(health) + timing.lag * 2 + BUSY + LEAD };
        self.length.max(needed + margin(needed))
    }
}

/// What speaks for a beat in one step.
pub(super) struct Beating<'a> {
    pub(super) kernel: &'a Kernel,
    pub(super) draft: &'a MemberRecord,
    pub(super) health: &'a Health,
    pub(super) permits: Permits,
    pub(super) has_peers: bool,
    /// Another member has challenged our last beat, or is slow and waits for us to find out whether we are too.
    pub(super) is_asked: bool,
    pub(super) last_sent: Moment,
}

impl Beating<'_> {
    pub(super) fn is_due(&self, timing: Timing, clock: &Clock) -> bool {
        let Self { kernel, draft, health, permits, .. } = *self;
        let Some(stored) = kernel.own().filter(|_| !kernel.has_news() && !self.is_asked) else { return true };
        let gist = |it: &Trouble| (it.shards.clone(), it.score, it.stage);
        let is_urgent = draft.standing != stored.standing
            || !draft.troubles.iter().map(gist).eq(stored.troubles.iter().map(gist))
            || (&draft.profile, draft.latency, &draft.standby)
                != (&stored.profile, stored.latency, &stored.standby);
        let mut events = health.sightings.iter().filter(|it| it.is_urgent && self.has_peers);
        let has_news = events
            .any(|it| stored.seen.get(&it.feed) < Some(&it.revision) && it.at >= self.last_sent)
            || draft.operator != stored.operator;
        let needs_permit = kernel.roles().any(|(_, role)| role != Role::Releasing)
            && (!permits.on_demand || health.is_writing);
        let renew_at = kernel.permit_until() - permits.reserve(health) - timing.lag - LEAD;
        is_urgent
            || clock.has_come(self.last_sent + rest(timing.period))
            || (has_news && clock.has_come(self.last_sent + BUSY))
            || (draft.failing != stored.failing && clock.has_come(self.last_sent + timing.period / 5))
            || (needs_permit && clock.has_come(renew_at.max(self.last_sent + LEAD)))
    }
}
