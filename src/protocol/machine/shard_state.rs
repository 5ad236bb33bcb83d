//! One shard's Lease and this replica's part in it: holder, candidate, standby or bystander.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::candidate::{Bid, Candidacy, CandidateInput, Need};
use super::holder::{Claim, Decision, HolderInput, Intent};
use super::io::{Health, Note, ShardHealth, ShardOrder, Step};
use super::member_leases::Arrivals;
use super::probation::Probation;
use super::standby::{Standby, StandbyInput};
use super::stretch::Stretch;
use super::view::RingView;
use crate::protocol::{
    CatchUp, Change, Check, Holder, KnownLease, LeaseId, Moment, Move, Offer, Outcome, Reason, RequestError,
    Shard, ShardRecord, Timing, Write, identity_of, millis, whole_seconds,
};

/// How much longer an overdue write of a shard's Lease is waited for.
const LATE_ANSWER: Duration = millis(1500);

#[derive(Debug)]
pub(super) struct ShardState {
    shard: Shard,
    pub(super) lease: KnownLease<ShardRecord>,
    pub(super) claim: Option<Claim>,
    candidacy: Option<Candidacy>,
    pub(super) standby: Standby,
    /// The write under way, and before it one whose answer is overdue.
    sent: Vec<Sent>,
    /// The longest that a member has said it may be valid for, since the Lease was last seen.
    longest_lease: Duration,
    ever_existed: bool,
    first_look: Moment,
    /// How often the Lease had been acquired when it was last seen, and since when that has been so.
    acquisitions: (Option<i32>, Moment),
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
        catch_up: Arc<CatchUp>,
    },
    Renew,
    /// A release or a first, empty Lease. What follows is read off the Lease itself.
    Clear,
}

/// What every shard is told in one step.
pub(super) struct StepInput<'a> {
    pub(super) view: &'a RingView<'a>,
    pub(super) health: &'a Health,
    pub(super) arrivals: &'a Arrivals,
    pub(super) intent: Intent,
    pub(super) beat: Moment,
    pub(super) may_campaign: bool,
    /// A shard may be warmed only because placement gives it to this replica.
    pub(super) may_even_out: bool,
    pub(super) is_founding: bool,
    /// How many standbys a shard should have; none if this replica is not to be one.
    pub(super) standbys: usize,
    /// This replica's former process, which is known to have ended, and when its last write runs out.
    pub(super) former: Option<&'a (Holder, Moment)>,
    pub(super) longest_lease: Duration,
    pub(super) announced_until: Moment,
}

impl ShardState {
    pub(super) fn new(shard: Shard, now: Moment) -> Self {
        Self {
            shard,
            lease: KnownLease::absent(now),
            claim: None,
            candidacy: None,
            standby: Standby::default(),
            sent: Vec::new(),
            longest_lease: Duration::ZERO,
            ever_existed: false,
            first_look: now,
            acquisitions: (None, now),
        }
    }

    /// A newcomer counts a dead holder's Lease from its own start, so it will bid late. Its offer
    /// would only keep those who can bid on time from warming.
    pub(super) fn offer(&self, is_attending: impl Fn(&str) -> bool) -> Option<&Offer> {
        let holder = self.lease.record().and_then(|record| record.holder.as_deref());
        let is_late =
            self.lease.since() == self.first_look && holder.is_some_and(|holder| !is_attending(holder));
        self.candidacy.as_ref()?.offer.as_ref().filter(|_| !is_late)
    }

    pub(super) fn answer(
        &mut self,
        sent: Moment,
        answer: Result<Outcome, RequestError>,
        now: Moment,
        timing: Timing,
        notes: &mut Vec<Note>,
    ) {
        let needed_by = self.claim.as_ref().map_or(now, |claim| claim.valid_until);
        if !self.lease.answer(sent, answer, needed_by, now) {
            return;
        }
        // Should the Lease be deleted, a later create that is still on its way can yet arrive.
        let later = self.sent.iter().filter(|it| it.at >= sent && it.record.holder.is_some());
        let valid_until =
            later.map(|it| it.at + it.record.duration).min().unwrap_or_default() - timing.margin;
        let Some(Sent { at, record, purpose }) = self.sent.drain(..).find(|it| it.at == sent) else { return };
        match (purpose, &mut self.claim) {
            (Purpose::Acquire { quarantined, stretch, catch_up }, claim) => {
                let took = now.since(self.candidacy.take().map_or(at, |candidacy| candidacy.since));
                let cause = record.last_move.clone().unwrap_or_default();
                notes.push(Note::Acquired { shard: self.shard, cause, took, catch_up });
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
        input: &StepInput<'_>,
        in_scope: bool,
        probation: &mut Probation,
        step: &mut Step,
    ) -> bool {
        let now = input.view.now;
        self.ever_existed |= self.lease.record().is_some();
        let remembered = if self.lease.record().is_none() { self.longest_lease } else { Duration::ZERO };
        self.longest_lease = input.longest_lease.max(remembered);
        if input.is_founding && !self.ever_existed && self.lease.is_writable(now) {
            self.send(ShardRecord::default(), Purpose::Clear, input.view, step);
        }
        let acquisitions = self.lease.record().map(|record| record.transitions);
        if acquisitions != self.acquisitions.0 {
            self.acquisitions = (acquisitions, self.lease.since());
        }
        self.release_for_former(input, step);
        self.check_claim(input, probation, &mut step.notes);
        let is_busy = if self.claim.is_some() {
            self.hold(input, step)
        } else {
            self.campaign(input, in_scope && input.may_campaign, probation, step)
        };

        let order = self.claim.as_ref().map(Claim::order).or_else(|| self.candidacy.as_ref()?.order());
        step.orders.shards.extend(order.map(|order| (self.shard, order)));
        if let Some(candidacy) = &self.candidacy {
            candidacy.order_probes(&mut step.orders.probes);
        }
        is_busy || self.lease.awaits_poll()
    }

    /// Keeps the shard cached if this replica is to stand by for it. It comes after every shard's
    /// [`step`](Self::step), whose LISTs it can share.
    pub(super) fn stand_by(
        &mut self,
        input: &StepInput<'_>,
        in_scope: bool,
        may_list: bool,
        step: &mut Step,
    ) {
        if self.claim.is_some() || !in_scope || input.standbys == 0 {
            return self.standby = Standby::default();
        }
        let standby = StandbyInput {
            view: input.view,
            shard: self.shard,
            count: input.standbys,
            health: input.health.shards.get(&self.shard),
            trouble: self.lease.record().and_then(|record| record.trouble.as_ref()),
            is_warming: step.orders.shards.contains_key(&self.shard),
            may_list,
        };
        self.standby.review(&standby, &mut step.notes);
        if self.standby.is_kept() {
            step.orders.shards.entry(self.shard).or_insert(ShardOrder::STAND_BY);
        }
    }

    /// Does what the former process would have done had it been able to shut down. The shard then goes
    /// to whoever can serve it first.
    fn release_for_former(&mut self, input: &StepInput<'_>, step: &mut Step) {
        let now = input.view.now;
        let (Some((former, quiet_from)), Some(held)) = (input.former, self.lease.record()) else { return };
        if held.holder.as_ref() != Some(former) || !input.may_campaign || !self.lease.is_writable(now) {
            return;
        }
        let (from, detail) = (Some(identity_of(former).to_owned()), "its process ended".to_owned());
        let released = ShardRecord {
            duration: whole_seconds(quiet_from.since(now)).min(held.duration),
            transitions: held.transitions,
            last_move: Some(Move { from, reason: Reason::Expired, detail, at: None }),
            ..ShardRecord::default()
        };
        step.notes.push(Note::Reclaiming { shard: self.shard });
        self.send(released, Purpose::Clear, input.view, step);
    }

    /// Ends the claim if the Lease no longer bears it out.
    fn check_claim(&mut self, input: &StepInput<'_>, probation: &mut Probation, notes: &mut Vec<Note>) {
        let RingView { now, timing, me, .. } = *input.view;
        let holder = self.lease.record().map(|record| record.holder.clone());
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
            let reports = input.health.shards.get(&self.shard).into_iter().flat_map(|health| &health.reports);
            probation.begin(
                &reports.filter(|it| it.is_unproven(now, timing)).collect::<Vec<_>>(),
                now,
                timing,
                notes,
            );
        }
    }

    fn hold(&mut self, input: &StepInput<'_>, step: &mut Step) -> bool {
        let RingView { now, timing, me, .. } = *input.view;
        let (Some(claim), shard) = (&mut self.claim, self.shard) else { return false };
        let unwatched = ShardHealth::default();
        let health = input.health.shards.get(&shard).unwrap_or(&unwatched);
        let is_missing = self.lease.record().is_none();
        let beat = if is_missing { now } else { input.beat };
        let holder = HolderInput {
            view: input.view,
            shard,
            health,
            intent: input.intent,
            beat,
            announced_until: input.announced_until,
        };
        let decision = claim.decide(&holder, &mut step.notes);
        let is_busy =
            claim.is_in_doubt() || input.view.planned(shard).is_some_and(|planned| planned != &**me);
        match decision {
            Decision::Renew(record) if self.lease.is_writable(now) => {
                // Others will count from this record if it arrives, answered or not.
                claim.valid_until = claim.valid_until.min(now + record.duration - timing.margin);
                self.send(record, Purpose::Renew, input.view, step);
            }
            // A release never creates the Lease: arriving late, it would free another's shard.
            Decision::Release(record) if self.lease.is_writable(now) && !is_missing => {
                self.send(record, Purpose::Clear, input.view, step);
            }
            _ => {}
        }
        is_busy
    }

    fn campaign(
        &mut self,
        input: &StepInput<'_>,
        allowed: bool,
        probation: &mut Probation,
        step: &mut Step,
    ) -> bool {
        let RingView { now, timing, me, polling, .. } = *input.view;
        let is_mine = self.lease.record().is_some_and(|record| record.holder.as_ref() == Some(me));
        let is_unused = self.lease.record().is_some_and(|record| record.transitions == 0);
        let candidate = CandidateInput {
            view: input.view,
            shard: self.shard,
            lease: &self.lease,
            health: input.health,
            arrivals: input.arrivals,
            is_mine,
            may_even_out: input.may_even_out,
            is_starting: input.standbys > 0 && (is_unused || self.lease.since() == self.first_look),
            holder_seen_at: self.acquisitions.1,
            longest_lease: self.longest_lease,
            announced_until: input.announced_until,
        };
        if self.lease.is_in_flight() || (allowed && !polling.can_judge(now) && !candidate.is_meant_for_me()) {
            return self.candidacy.as_ref().is_some_and(Candidacy::is_warm);
        }
        let Some(need) = candidate.need().filter(|_| allowed) else {
            if self.candidacy.take().is_some_and(|candidacy| candidacy.is_warm()) {
                step.notes.push(Note::Abandoned { shard: self.shard });
            }
            return false;
        };

        let candidacy = self.candidacy.get_or_insert_with(|| Candidacy::new(now));
        candidacy.advance(&candidate, need, &mut step.notes);
        if let Some(failed) = candidacy.shortcomings(&candidate) {
            probation.begin(&failed, now, timing, &mut step.notes);
        }
        if candidacy.is_warm() && candidate.free_at() > now {
            step.wake_at = step.wake_at.min(candidate.free_at());
        }
        step.wake_at = candidacy.prepare_catch_up(&candidate).into_iter().fold(step.wake_at, Moment::min);
        let is_lasting = matches!(need, Need::Drain { leaving: false })
            || matches!(need, Need::Trouble(trouble) if trouble.quarantined);
        let is_busy = candidacy.is_warm() || !is_lasting;
        if let Some(Bid { record, quarantined, stretch, catch_up }) =
            candidacy.bid(&candidate).filter(|_| self.lease.is_writable(now))
        {
            let traceparent = self.lease.record().and_then(|record| record.traceparent.clone());
            step.notes.push(Note::Acquiring { shard: self.shard, traceparent });
            let purpose = Purpose::Acquire { quarantined, stretch, catch_up: Arc::new(catch_up) };
            self.send(record, purpose, input.view, step);
        }
        is_busy
    }

    fn send(&mut self, record: ShardRecord, purpose: Purpose, view: &RingView<'_>, step: &mut Step) {
        let (now, timing, record) = (view.now, view.timing, Arc::new(record));
        let expected = self.lease.send(Some(Arc::clone(&record)), now);
        self.sent.retain(|earlier| Some(earlier.at) == self.lease.overdue_since());
        self.sent.push(Sent { at: now, record: Arc::clone(&record), purpose });
        // Others count from a renewal's arrival. Unless they are slow too, a late one would keep
        // them waiting past L, so it is given up.
        let is_tolerated = self.claim.as_ref().is_none_or(Claim::is_tolerated);
        let latency = if is_tolerated { timing.latency } else { view.pace.shared };
        let timeout = Timing { latency, ..timing }.write_timeout();
        let wait = self.lease.wait(timeout, timeout + LATE_ANSWER);
        step.writes
            .push((Write { id: LeaseId::Shard(self.shard), expected, change: Change::Shard(record) }, wait));
    }
}
