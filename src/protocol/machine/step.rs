//! The order of one step.

use std::sync::Arc;
use std::time::Duration;

use super::{HAND_OVER, LEAVE_WITHIN, Machine};
use crate::protocol::policy::candidacy::Input;
use crate::protocol::policy::peers::Peer;
use crate::protocol::policy::ring::Ring;
use crate::protocol::{Clock, Health, Map, Moment, Note, Step, millis, secs};

/// A feed that has waited this long is held up. One 410 or one short 429 is routine.
const LONG_WAIT: Duration = secs(3);

impl Machine {
    pub(crate) fn step(&mut self, health: &Health, now: Moment) -> Step {
        let (clock, mut step) =
            (&Clock::at(now), Step { notes: std::mem::take(&mut self.notes), ..Step::default() });
        self.measure(health, now);
        let mut is_busy = true;
        match self.kernel.view.map.clone() {
            Some(map) => is_busy = self.take_part(&map, health, clock, &mut step),
            None => self.found(clock, &mut step),
        }
        if let Some(since) = self.leaving_since {
            let is_gone = self.kernel.own().is_none() && self.kernel.roles().next().is_none();
            self.has_left = is_gone || clock.has_come(since + LEAVE_WITHIN);
        }
        self.contact.read(&self.kernel.view, is_busy, self.timing, clock, &mut step);
        if step.notes.iter().any(|note| matches!(note, Note::Silence)) {
            self.recheck_since = now;
            clock.wake_at(now);
        }
        Step { wake_at: clock.alarm(), ..step }
    }

    fn measure(&mut self, health: &Health, now: Moment) {
        let mut reports = health.shards.values().flat_map(|shard| &shard.reports);
        let is_waiting =
            reports.any(|it| it.waiting_since.is_some_and(|since| now.since(since) >= LONG_WAIT));
        self.held_up_at =
            is_waiting.then_some(now).or(self.held_up_at).filter(|&at| now.since(at) < self.timing.period);
        let latency =
            self.contact.measure(&self.kernel.view, self.held_up_at.is_some(), &mut self.timing, now);
        if latency.sustained() != self.draft.latency.sustained() {
            self.latency_changed_at = Some(now);
        }
        (self.draft.latency, self.timing.latency) = (latency, latency);
        self.timing.latency.held_up &= self.peers.live().all(|member| member.latency.held_up);
    }

    /// Returns whether a hand-over is under way.
    fn take_part(&mut self, map: &Map, health: &Health, clock: &Clock, step: &mut Step) -> bool {
        let (me, timing, now) = (Arc::clone(&self.draft.holder), self.timing, clock.now);
        let is_superseded = self.note_format(step);
        if self.recount(map, clock, step) {
            return true;
        }
        self.peers.observe(&self.kernel, &me, now);
        self.peers.judge(
            self.kernel.own().map(|own| &**own),
            &health.sightings,
            &mut self.contact,
            timing,
            clock,
        );
        self.update_standing(map, health, is_superseded, clock, step);
        self.follow_map(map, health, clock, step);

        let draft = self.draft.clone();
        let is_suspect = |peer: &Peer| {
            peer.challenged_at().is_some() && (peer.is_live() || peer.record.claims().next().is_some())
        };
        let is_in_doubt = self.peers.0.values().any(is_suspect) || !self.is_in_touch(now);
        let ring = Ring::new(&draft, self.peers.live().map(|it| &**it), map, is_in_doubt);
        let (mut taken, mut resharded) = (Vec::new(), None);
        if draft.profile.count == map.count() {
            let (troubles, shortcomings) =
                self.troubles.review(&ring, health, timing, clock, &mut step.notes);
            if !shortcomings.is_empty() {
                self.probation.begin(&shortcomings, now, timing, &mut step.notes);
            }
            self.unrest_at = if ring.is_calm { self.unrest_at } else { now };
            let is_settled = clock.has_come(self.unrest_at + HAND_OVER);
            let (wrote, improved_at) =
                (self.contact.wrote, self.troubles.improved_at.max(self.contact.failed_at));
            let input = Input {
                ring: &ring,
                peers: &self.peers,
                health,
                timing,
                clock,
                wrote,
                is_settled,
                improved_at,
                latency_changed_at: self.latency_changed_at,
            };
            taken = self.candidacies.review(&input, &mut step.orders, &mut step.notes);
            let asked_count = ring.asked_count().filter(|_| self.other_format.is_none());
            let standby = self.standbys.review(&input, asked_count.is_some(), &mut step.orders);
            let is_serving = !self.holdings.is_empty() && self.holdings.is_steady();
            self.standbys.review_arrival(&input, is_serving, self.joined_at.unwrap_or(now));
            resharded = asked_count.and_then(|count| ring.resharded(count));
            if troubles != draft.troubles {
                // Our place in each line has changed, so nothing is taken before the next step.
                taken.clear();
                clock.wake_at(now + millis(1));
            }
            (self.draft.troubles, self.draft.standby) = (troubles, standby);
        } else {
            health.shards.keys().for_each(|&shard| _ = step.orders.shards.entry(shard).or_default());
        }
        self.awaits_rival = ring.has_rival();
        step.testimony = self.testimony(&ring, &step.orders, now);
        let (is_busy, is_first) = (!ring.is_calm || !self.holdings.is_steady(), ring.rank().0 == 0);
        self.order_rechecks(health, clock, &mut step.orders);

        if !is_superseded {
            let taken = if self.awaits_rival { Vec::new() } else { taken };
            self.write_map(map, (resharded, taken), (health, is_first), clock, step);
            self.clear_the_way(is_first, clock, step);
            self.beat(health, clock, step);
        }
        is_busy
    }
}
