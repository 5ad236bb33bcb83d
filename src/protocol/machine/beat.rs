//! What our own Lease says, and its writing.

use std::num::NonZeroU8;
use std::sync::Arc;

use super::{LEAVE_TIMEOUT, Machine};
use crate::protocol::beats::Beating;
use crate::protocol::policy::peers::TOO_SLOW;
use crate::protocol::{
    CRASHES_FORGOTTEN_AFTER, Check, Clock, Health, Map, MemberRecord, Note, Permits, Stage, Step,
};

impl Machine {
    /// Works out whether this replica may have shards, and what else its next beat says about it.
    pub(super) fn update_standing(
        &mut self,
        map: &Map,
        health: &Health,
        is_superseded: bool,
        clock: &Clock,
        step: &mut Step,
    ) {
        let (timing, now) = (self.timing, clock.now);
        let sustained = self.draft.latency.sustained();
        let is_slow_alone =
            sustained >= TOO_SLOW && self.peers.live().any(|it| it.latency.worst() * 2 < sustained);
        if is_slow_alone || !self.is_in_touch(now) || self.contact.back_at == now {
            self.probation.interrupt(now);
        }
        let is_shared = |check: &Check| {
            let holders = self.peers.live().filter(|member| map.gives_any(&member.holder));
            let quarantined = holders.flat_map(|it| &it.troubles).filter(|it| it.stage == Stage::Quarantined);
            quarantined.flat_map(|it| &it.faults).any(|fault| *fault.check == *check)
        };
        let faults = self.probation.review(health, is_shared, now, timing, &mut step.notes);

        // A replica that leaves serves on while another could still take over from it.
        let is_successor = |it: &Arc<MemberRecord>| {
            let is_able = !it.standing.leaving && !it.standing.absent;
            is_able && it.profile.shards.iter().any(|&shard| map.holder(shard) == Some(&self.draft.holder))
        };
        let is_done = self.leaving_since.is_some_and(|since| {
            clock.has_come(since + LEAVE_TIMEOUT - timing.lag * 2)
                || health.has_stopped
                || !self.peers.live().any(is_successor)
        });
        let has_settled = self.joined_at.is_some_and(|at| now.since(at) >= CRASHES_FORGOTTEN_AFTER);
        let standing = &mut self.draft.standing;
        standing.absent = is_done || health.barred || self.awaits_rival || is_superseded;
        standing.eligible = self.probation.is_eligible() && !standing.absent && !health.steps_aside;
        (standing.leaving, standing.polls) = (self.leaving_since.is_some(), self.contact.polls);
        (standing.challenges, standing.faults) = (self.peers.challenges(), faults);
        standing.deadlines_void = health.deadlines_void;
        standing.crashes = NonZeroU8::new(self.crashes).filter(|_| !has_settled);
        // A deleted or garbled Lease is put back as it was.
        if let Some(own) = self.kernel.own().filter(|own| own.beat.is_some()) {
            self.draft.drain_requested = own.drain_requested;
        }
    }

    /// Behind a proxy that voids deadlines, a write can land after a short permit has ended. So such a replica takes
    /// long ones, and its successor waits longer.
    pub(super) fn permits(&self, health: &Health) -> Permits {
        let is_too_short = health.deadlines_void && self.permits.on_demand;
        if is_too_short { Permits::lasting(self.timing.period) } else { self.permits }
    }

    /// Writes our own Lease if that is due, and deletes it at the end.
    pub(super) fn beat(&mut self, health: &Health, clock: &Clock, step: &mut Step) {
        let (kernel, standing) = (&self.kernel, &self.draft.standing);
        if standing.leaving && standing.absent && kernel.roles().next().is_none() {
            let withdrawal = kernel.own().and_then(|_| kernel.sweep(kernel.name()));
            if withdrawal.is_some() || kernel.own().is_none() {
                return self.send(withdrawal, clock, step);
            }
        }
        (self.draft.failing, self.draft.operator) = (health.failing.clone(), health.operator.clone());
        let (me, number) = (&self.draft.holder, kernel.own().and_then(|own| Some(own.beat.as_ref()?.number)));
        let is_challenged =
            self.peers.live().any(|it| number.is_some() && it.standing.challenges.get(me) == number.as_ref());
        let must_measure = self.peers.0.values().any(|it| it.is_live() && it.slow_since > Some(self.beat_at));
        let beating = Beating {
            kernel,
            draft: &self.draft,
            health,
            permits: self.permits(health),
            has_peers: self.peers.live().next().is_some(),
            is_asked: is_challenged || must_measure,
            last_sent: self.beat_at,
        };
        let (id, permit) = (self.own_id(), beating.permits.next(health, self.timing));
        let is_due = self.contact.is_writing(&id) || beating.is_due(self.timing, clock);
        if !is_due || !self.contact.may_write(&id, clock) {
            return;
        }
        let seen = health.sightings.iter().map(|it| (it.feed, it.revision)).collect();
        let duration = self.timing.period.max(crate::protocol::whole_seconds(self.timing.lag * 3));
        let record = MemberRecord { seen, duration, ..self.draft.clone() };
        let write = self.kernel.beat(record, permit, || health.written.clone(), clock);
        if self.own_id() != id {
            step.notes.push(Note::DuplicateIdentity { member: self.kernel.name().to_owned() });
        }
        self.beat_at = if write.is_some() { clock.now } else { self.beat_at };
        self.send(write, clock, step);
    }
}
