//! One shard's Lease and this replica's part in it: holder, candidate or bystander.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::bench::Bench;
use super::candidate::{Bid, Candidacy, Need, Prospect};
use super::holder::{Claim, Decision, Post, Wish};
use super::io::{Health, Note, ShardHealth, Step};
use super::roster::Arrivals;
use super::scene::Scene;
use crate::clock::Moment;
use crate::health::Check;
use crate::lease::record::{Change, LeaseId, Offer, Outcome, Reason, ShardRecord, Write};
use crate::lease::slot::Slot;
use crate::shard::Shard;
use crate::timing::Timing;

#[derive(Debug)]
pub(super) struct Seat {
    shard: Shard,
    pub(super) slot: Slot<ShardRecord>,
    pub(super) claim: Option<Claim>,
    candidacy: Option<Candidacy>,
    sent: Option<Sent>,
    ever_existed: bool,
    first_look: Moment,
}

#[derive(Debug)]
struct Sent {
    at: Moment,
    record: Arc<ShardRecord>,
    purpose: Purpose,
}

#[derive(Debug)]
enum Purpose {
    Acquire {
        quarantined: BTreeSet<Arc<Check>>,
    },
    Renew,
    /// A release or a first, empty Lease. What follows is read off the Lease itself.
    Clear,
}

/// What every seat is told in one step.
pub(super) struct Round<'a> {
    pub(super) scene: &'a Scene<'a>,
    pub(super) health: &'a Health,
    pub(super) arrivals: &'a Arrivals,
    pub(super) wish: Wish,
    pub(super) beat: Moment,
    pub(super) may_campaign: bool,
    pub(super) is_founding: bool,
}

impl Seat {
    pub(super) fn new(shard: Shard, now: Moment) -> Self {
        Self {
            shard,
            slot: Slot::absent(now),
            claim: None,
            candidacy: None,
            sent: None,
            ever_existed: false,
            first_look: now,
        }
    }

    /// A newcomer counts a dead holder's Lease from its own start, so it will bid late. Its offer
    /// would only keep those who can bid on time from warming.
    pub(super) fn offer(&self, is_attending: impl Fn(&str) -> bool) -> Option<&Offer> {
        let holder = self.slot.record().and_then(|record| record.holder.as_deref());
        let is_late =
            self.slot.since() == self.first_look && holder.is_some_and(|holder| !is_attending(holder));
        self.candidacy.as_ref()?.offer.as_ref().filter(|_| !is_late)
    }

    pub(super) fn answer(&mut self, outcome: Outcome, now: Moment, timing: Timing, notes: &mut Vec<Note>) {
        let applied = self.slot.answer(outcome, now);
        let Some(Sent { at, record, purpose }) = self.sent.take().filter(|_| applied) else { return };
        let valid_until = at + record.duration - timing.margin;
        match (purpose, &mut self.claim) {
            (Purpose::Acquire { quarantined }, claim) => {
                let took = now.since(self.candidacy.take().map_or(at, |candidacy| candidacy.since));
                let cause = record.last_move.clone().unwrap_or_default();
                notes.push(Note::Acquired { shard: self.shard, cause, took });
                if let Some(trouble) = &record.trouble {
                    notes.push(Note::Quarantined { shard: self.shard, faults: trouble.faults.clone() });
                }
                *claim = Some(Claim::new(record, at, valid_until, quarantined));
            }
            (Purpose::Renew, Some(claim)) => {
                (claim.valid_until, claim.renewed_at, claim.published) = (valid_until, at, record);
            }
            _ => {}
        }
    }

    /// Returns whether a hand-over is under way.
    pub(super) fn step(
        &mut self,
        round: &Round<'_>,
        in_scope: bool,
        bench: &mut Bench,
        step: &mut Step,
    ) -> bool {
        let now = round.scene.now;
        self.ever_existed |= self.slot.record().is_some();
        if round.is_founding && !self.ever_existed && self.slot.is_writable(now) {
            self.send(ShardRecord::default(), Purpose::Clear, now, step);
        }
        self.check_claim(round, bench, &mut step.notes);
        let is_busy = if self.claim.is_some() {
            self.hold(round, step)
        } else {
            self.campaign(round, in_scope && round.may_campaign, bench, step)
        };

        let order = self.claim.as_ref().map(Claim::order).or_else(|| self.candidacy.as_ref()?.order());
        step.orders.shards.extend(order.map(|order| (self.shard, order)));
        if let Some(candidacy) = &self.candidacy {
            candidacy.order_probes(&mut step.orders.probes);
        }
        is_busy || self.slot.awaits_poll()
    }

    /// Ends the claim if the Lease no longer bears it out.
    fn check_claim(&mut self, round: &Round<'_>, bench: &mut Bench, notes: &mut Vec<Note>) {
        let Scene { now, timing, me, .. } = *round.scene;
        let holder = self.slot.record().map(|record| record.holder.clone());
        let Some(claim) = &self.claim else { return };
        // A missing Lease may be put back only while nobody else could have taken it.
        if holder.as_ref().map_or(now < claim.valid_until, |holder| holder.as_ref() == Some(me)) {
            return;
        }

        let was_at_fault = match self.claim.take().and_then(Claim::into_handover) {
            Some((to, cause)) => {
                let was_at_fault = cause.reason == Reason::Fault;
                notes.push(Note::Released { shard: self.shard, to, cause });
                was_at_fault
            }
            None => {
                let to = holder.flatten();
                notes.push(Note::Lost { shard: self.shard, to: to.clone() });
                to.is_some()
            }
        };
        if was_at_fault {
            let reports = round.health.shards.get(&self.shard).into_iter().flat_map(|health| &health.reports);
            bench.sit(
                &reports.filter(|it| it.is_unproven(now, timing)).collect::<Vec<_>>(),
                now,
                timing,
                notes,
            );
        }
    }

    fn hold(&mut self, round: &Round<'_>, step: &mut Step) -> bool {
        let Scene { now, timing, me, .. } = *round.scene;
        let (Some(claim), shard) = (&mut self.claim, self.shard) else { return false };
        let unwatched = ShardHealth::default();
        let health = round.health.shards.get(&shard).unwrap_or(&unwatched);
        let is_missing = self.slot.record().is_none();
        let beat = if is_missing { now } else { round.beat };
        let post = Post { scene: round.scene, shard, health, wish: round.wish, beat };
        let decision = claim.decide(&post, &mut step.notes);
        let is_busy =
            claim.is_in_doubt() || round.scene.planned(shard).is_some_and(|planned| planned != &**me);
        match decision {
            Decision::Renew(record) if self.slot.is_writable(now) => {
                // Others will count from this record if it arrives, answered or not.
                claim.valid_until = claim.valid_until.min(now + record.duration - timing.margin);
                self.send(record, Purpose::Renew, now, step);
            }
            // A release never creates the Lease: arriving late, it would free another's shard.
            Decision::Release(record) if self.slot.is_writable(now) && !is_missing => {
                self.send(record, Purpose::Clear, now, step);
            }
            _ => {}
        }
        is_busy
    }

    fn campaign(&mut self, round: &Round<'_>, allowed: bool, bench: &mut Bench, step: &mut Step) -> bool {
        let Scene { now, timing, me, sight, .. } = *round.scene;
        let is_mine = self.slot.record().is_some_and(|record| record.holder.as_ref() == Some(me));
        let prospect = Prospect {
            scene: round.scene,
            shard: self.shard,
            slot: &self.slot,
            health: round.health,
            arrivals: round.arrivals,
            is_mine,
        };
        if self.slot.is_in_flight() || (allowed && !sight.can_judge(now) && !prospect.is_meant_for_me()) {
            return self.candidacy.as_ref().is_some_and(Candidacy::is_warm);
        }
        let Some(need) = prospect.need().filter(|_| allowed) else {
            if self.candidacy.take().is_some_and(|candidacy| candidacy.is_warm()) {
                step.notes.push(Note::Abandoned { shard: self.shard });
            }
            return false;
        };

        let candidacy = self.candidacy.get_or_insert_with(|| Candidacy::new(now));
        candidacy.advance(&prospect, need, &mut step.notes);
        if let Some(failed) = candidacy.shortcomings(&prospect) {
            bench.sit(&failed, now, timing, &mut step.notes);
        }
        if candidacy.is_warm() && prospect.free_at() > now {
            step.wake_at = step.wake_at.min(prospect.free_at());
        }
        let is_lasting = matches!(need, Need::Drain { leaving: false })
            || matches!(need, Need::Trouble(trouble) if trouble.quarantined);
        let is_busy = candidacy.is_warm() || !is_lasting;
        if let Some(Bid { record, quarantined }) =
            candidacy.bid(&prospect).filter(|_| self.slot.is_writable(now))
        {
            let traceparent = self.slot.record().and_then(|record| record.traceparent.clone());
            step.notes.push(Note::Acquiring { shard: self.shard, traceparent });
            self.send(record, Purpose::Acquire { quarantined }, now, step);
        }
        is_busy
    }

    fn send(&mut self, record: ShardRecord, purpose: Purpose, now: Moment, step: &mut Step) {
        let record = Arc::new(record);
        let expected = self.slot.send(Some(Arc::clone(&record)));
        self.sent = Some(Sent { at: now, record: Arc::clone(&record), purpose });
        step.writes.push(Write { id: LeaseId::Shard(self.shard), expected, change: Change::Shard(record) });
    }
}
