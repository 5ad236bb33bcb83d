//! One shard's Lease and this replica's part in it: holder, candidate or bystander.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::bench::Bench;
use super::candidate::{Bid, Candidacy, Need, Prospect};
use super::holder::{Claim, Decision, Post, Wish};
use super::io::{Health, Note, ShardHealth, Step};
use super::roster::Arrivals;
use super::scene::Scene;
use super::stretch::Stretch;
use crate::clock::{Moment, millis};
use crate::health::Check;
use crate::lease::record::{Change, LeaseId, Offer, Outcome, Reason, Setback, ShardRecord, Write};
use crate::lease::slot::Slot;
use crate::shard::Shard;
use crate::timing::Timing;

/// How much longer an overdue write of a shard's Lease is waited for.
const LATE_ANSWER: Duration = millis(1500);

#[derive(Debug)]
pub(super) struct Seat {
    shard: Shard,
    pub(super) slot: Slot<ShardRecord>,
    pub(super) claim: Option<Claim>,
    candidacy: Option<Candidacy>,
    /// The write under way, and before it one whose answer is overdue.
    sent: Vec<Sent>,
    /// The longest that a member has said it may be valid for, since the Lease was last seen.
    longest_lease: Duration,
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
        stretch: Stretch,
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
    pub(super) longest_lease: Duration,
    pub(super) announced_until: Moment,
}

impl Seat {
    pub(super) fn new(shard: Shard, now: Moment) -> Self {
        Self {
            shard,
            slot: Slot::absent(now),
            claim: None,
            candidacy: None,
            sent: Vec::new(),
            longest_lease: Duration::ZERO,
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

    pub(super) fn answer(
        &mut self,
        sent: Moment,
        answer: Result<Outcome, Setback>,
        now: Moment,
        timing: Timing,
        notes: &mut Vec<Note>,
    ) {
        let needed_by = self.claim.as_ref().map_or(now, |claim| claim.valid_until);
        if !self.slot.answer(sent, answer, needed_by, now) {
            return;
        }
        // Should the Lease be deleted, a later create that is still on its way can yet arrive.
        let later = self.sent.iter().filter(|it| it.at >= sent && it.record.holder.is_some());
        let valid_until =
            later.map(|it| it.at + it.record.duration).min().unwrap_or_default() - timing.margin;
        let Some(Sent { at, record, purpose }) = self.sent.drain(..).find(|it| it.at == sent) else { return };
        match (purpose, &mut self.claim) {
            (Purpose::Acquire { quarantined, stretch }, claim) => {
                let took = now.since(self.candidacy.take().map_or(at, |candidacy| candidacy.since));
                let cause = record.last_move.clone().unwrap_or_default();
                notes.push(Note::Acquired { shard: self.shard, cause, took });
                if let Some(trouble) = &record.trouble {
                    notes.push(Note::Quarantined { shard: self.shard, faults: trouble.faults.clone() });
                }
                *claim = Some(Claim::new(record, at, valid_until, quarantined, stretch));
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
        let remembered = if self.slot.record().is_none() { self.longest_lease } else { Duration::ZERO };
        self.longest_lease = round.longest_lease.max(remembered);
        if round.is_founding && !self.ever_existed && self.slot.is_writable(now) {
            self.send(ShardRecord::default(), Purpose::Clear, round.scene, step);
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
        let post = Post {
            scene: round.scene,
            shard,
            health,
            wish: round.wish,
            beat,
            announced_until: round.announced_until,
        };
        let decision = claim.decide(&post, &mut step.notes);
        let is_busy =
            claim.is_in_doubt() || round.scene.planned(shard).is_some_and(|planned| planned != &**me);
        match decision {
            Decision::Renew(record) if self.slot.is_writable(now) => {
                // Others will count from this record if it arrives, answered or not.
                claim.valid_until = claim.valid_until.min(now + record.duration - timing.margin);
                self.send(record, Purpose::Renew, round.scene, step);
            }
            // A release never creates the Lease: arriving late, it would free another's shard.
            Decision::Release(record) if self.slot.is_writable(now) && !is_missing => {
                self.send(record, Purpose::Clear, round.scene, step);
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
            longest_lease: self.longest_lease,
            announced_until: round.announced_until,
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
        if let Some(Bid { record, quarantined, stretch }) =
            candidacy.bid(&prospect).filter(|_| self.slot.is_writable(now))
        {
            let traceparent = self.slot.record().and_then(|record| record.traceparent.clone());
            step.notes.push(Note::Acquiring { shard: self.shard, traceparent });
            self.send(record, Purpose::Acquire { quarantined, stretch }, round.scene, step);
        }
        is_busy
    }

    fn send(&mut self, record: ShardRecord, purpose: Purpose, scene: &Scene<'_>, step: &mut Step) {
        let (now, timing, record) = (scene.now, scene.timing, Arc::new(record));
        let expected = self.slot.send(Some(Arc::clone(&record)), now);
        self.sent.retain(|earlier| Some(earlier.at) == self.slot.overdue_since());
        self.sent.push(Sent { at: now, record: Arc::clone(&record), purpose });
        // Others count from a renewal's arrival. Unless they are slow too, a late one would keep
        // them waiting past L, so it is given up.
        let is_tolerated = self.claim.as_ref().is_none_or(Claim::is_tolerated);
        let latency = if is_tolerated { timing.latency } else { scene.pace.shared };
        let patience = Timing { latency, ..timing }.write_patience();
        let wait = self.slot.wait(patience, patience + LATE_ANSWER);
        step.writes
            .push((Write { id: LeaseId::Shard(self.shard), expected, change: Change::Shard(record) }, wait));
    }
}
