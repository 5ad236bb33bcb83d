//! The successor's side: notice that a shard needs one, take a turn, warm, offer, acquire.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::holder::{oldest_proof, trouble};
use super::io::{Health, Note, ShardOrder};
use super::roster::Arrivals;
use super::scene::{Scene, ready_offer};
use super::sight::POLL_EVERY;
use super::stretch::Stretch;
use crate::clock::{Moment, millis, secs};
use crate::health::{Check, Fault, Report, Score};
use crate::lease::record::{MemberRecord, Move, Offer, Reason, ShardRecord, Trouble, identity_of};
use crate::lease::slot::Slot;
use crate::shard::Shard;

/// How long each member in line has before the next one joins in.
const TURN: Duration = secs(2);

/// How long a member's bid may take to arrive once it finds a Lease free.
const BID_TAKES: Duration = millis(500);

/// How long a slow auxiliary feed may hold up an offer before it is counted against it instead.
const AUXILIARY_PATIENCE: Duration = secs(3);

/// Why a shard may need a successor.
#[derive(Clone, Copy, Debug)]
pub(super) enum Need<'a> {
    /// Its Lease is overdue, expired, released or missing.
    Unattended,
    Trouble(&'a Trouble),
    /// Its holder is draining or shutting down.
    Drain {
        leaving: bool,
    },
    /// Placement gives it to this replica.
    Planned,
}

/// What a non-holder knows about one shard in one step.
pub(super) struct Prospect<'a> {
    pub(super) scene: &'a Scene<'a>,
    pub(super) shard: Shard,
    pub(super) slot: &'a Slot<ShardRecord>,
    pub(super) health: &'a Health,
    pub(super) arrivals: &'a Arrivals,
    /// The Lease names this process although it has no claim: an acquisition went unanswered.
    pub(super) is_mine: bool,
    /// The longest that any member may be valid for.
    pub(super) longest_lease: Duration,
    pub(super) announced_until: Moment,
}

#[derive(Debug)]
pub(super) struct Candidacy {
    pub(super) since: Moment,
    /// Only attempts opened from here on count, or a fault that hits every replica would look like
    /// the holder's alone to those whose watches have not yet been reopened.
    fresh_since: Moment,
    saw_trouble: bool,
    willing_since: Option<Moment>,
    warm_since: Option<Moment>,
    outdone_since: Option<Moment>,
    probing: Vec<Arc<Check>>,
    pub(super) offer: Option<Offer>,
}

/// An attempt to acquire, and the checks that would start out quarantined.
pub(super) struct Bid {
    pub(super) record: ShardRecord,
    pub(super) quarantined: BTreeSet<Arc<Check>>,
    pub(super) stretch: Stretch,
}

impl<'a> Prospect<'a> {
    /// When the Lease may be taken. A missing one may have a holder who is still valid.
    pub(super) fn free_at(&self) -> Moment {
        match self.slot.record() {
            Some(_) if self.is_mine => self.slot.since(),
            Some(record) if record.holder.is_none() => self.slot.since() + record.duration,
            Some(record) => self.slot.since() + record.duration + self.scene.pace.grace,
            None => self.slot.since() + self.longest_lease,
        }
    }

    fn turn(&self) -> Duration {
        TURN + self.scene.timing.exchange()
    }

    pub(super) fn need(&self) -> Option<Need<'a>> {
        let Scene { now, timing, pace, me, sight, .. } = *self.scene;
        let record = self.slot.record();
        if sight.horizon(now).since(self.slot.since()) >= timing.overdue_after() + pace.grace
            || now >= self.free_at()
            || record.is_some_and(|record| record.holder.is_none())
        {
            return Some(Need::Unattended);
        }
        let trouble = record?.trouble.as_ref();
        let holder = self.holder().and_then(|holder| self.scene.member(holder));
        match (trouble, holder) {
            (Some(trouble), _) if !trouble.quarantined => Some(Need::Trouble(trouble)),
            (_, Some(holder)) if holder.is_draining() => {
                Some(Need::Drain { leaving: holder.standing.leaving })
            }
            // When slowness sets in, each replica first takes it for its own and asks to be relieved.
            _ if self.scene.planned(self.shard) == Some(me) && !pace.is_unsettled => Some(Need::Planned),
            _ => trouble.map(Need::Trouble),
        }
    }

    fn holder(&self) -> Option<&'a str> {
        self.slot.record()?.holder.as_deref()
    }

    fn trouble(&self) -> Option<&'a Trouble> {
        self.slot.record()?.trouble.as_ref()
    }

    fn holder_score(&self) -> Score {
        self.trouble().map_or(Score::PERFECT, |trouble| trouble.score)
    }

    pub(super) fn is_meant_for_me(&self) -> bool {
        self.is_mine || self.slot.record().is_some_and(|it| it.successor.as_ref() == Some(self.scene.me))
    }

    /// The others in line: those ahead of this replica, and those behind.
    fn rivals(&self) -> (Vec<&'a MemberRecord>, Vec<&'a MemberRecord>) {
        let mut ahead = self.scene.line(self.shard, self.holder());
        let my_place = ahead.iter().position(|member| member.holder == *self.scene.me);
        let behind = my_place.map(|place| ahead.drain(place..).skip(1).collect()).unwrap_or_default();
        (ahead, behind)
    }

    /// How long after this replica `member` may come to bid. It counts the expiry from its own poll,
    /// up to one later than ours. A newcomer counts from its start, and waiting for that could outlast L.
    fn patience_with(&self, member: &MemberRecord) -> Duration {
        let saw_last_renewal = self.arrivals.get(&member.holder).is_some_and(|&at| at <= self.slot.since());
        self.scene.timing.exchange() + if saw_last_renewal { POLL_EVERY + BID_TAKES } else { BID_TAKES }
    }

    fn cause(&self) -> Move {
        let expired = |holder: &str| {
            let fault = self.trouble().and_then(|trouble| trouble.faults.first());
            let detail = fault.map_or_else(|| "its Lease was not renewed".to_owned(), Fault::to_string);
            Move { from: Some(identity_of(holder).to_owned()), reason: Reason::Expired, detail, at: None }
        };
        let recorded = || self.slot.record().and_then(|record| record.last_move.clone()).unwrap_or_default();
        self.holder().filter(|_| !self.is_mine).map_or_else(|| Move { at: None, ..recorded() }, expired)
    }
}

impl Candidacy {
    pub(super) fn new(now: Moment) -> Self {
        Self {
            since: now,
            fresh_since: now,
            saw_trouble: false,
            willing_since: None,
            warm_since: None,
            outdone_since: None,
            probing: Vec::new(),
            offer: None,
        }
    }

    pub(super) fn is_warm(&self) -> bool {
        self.warm_since.is_some()
    }

    pub(super) fn order(&self) -> Option<ShardOrder> {
        self.warm_since.map(|_| ShardOrder { valid_until: None, recheck_since: self.fresh_since })
    }

    pub(super) fn order_probes(&self, probes: &mut BTreeMap<Arc<Check>, Moment>) {
        for check in &self.probing {
            let since = probes.entry(Arc::clone(check)).or_default();
            *since = self.fresh_since.max(*since);
        }
    }

    pub(super) fn advance(&mut self, prospect: &Prospect<'_>, need: Need<'_>, notes: &mut Vec<Note>) {
        let (now, shard) = (prospect.scene.now, prospect.shard);
        // What the holder fails at is tried by everyone at once: it is cheap, and it tells the
        // holder early when the fault is not its own.
        let faults = prospect.trouble().map_or(&[][..], |trouble| &trouble.faults);
        self.probing = faults.iter().map(|fault| Arc::clone(&fault.check)).collect();
        let is_urgent = prospect.trouble().is_some_and(|trouble| !trouble.quarantined);
        if is_urgent && !self.saw_trouble {
            self.fresh_since = now;
        }
        self.saw_trouble = is_urgent;

        let is_willing = self.is_willing(prospect, need);
        self.willing_since = is_willing.then(|| self.willing_since.unwrap_or(now));
        match self.willing_since {
            None if self.warm_since.take().is_some() => notes.push(Note::Abandoned { shard }),
            Some(since) if !self.is_warm() && is_my_turn(prospect, need, since) => {
                (self.warm_since, self.fresh_since) = (Some(now), now);
                let traceparent = prospect.slot.record().and_then(|record| record.traceparent.clone());
                let reason = match need {
                    Need::Unattended => prospect.cause().reason,
                    Need::Trouble(_) => Reason::Fault,
                    Need::Drain { .. } => Reason::Drain,
                    Need::Planned => Reason::Rebalance,
                };
                notes.push(Note::Warming { shard, reason, traceparent });
            }
            _ => {}
        }

        let was_ready = self.is_ready();
        self.offer = (self.is_warm() || !self.probing.is_empty()).then(|| self.appraise(prospect));
        if self.is_ready() && !was_ready {
            notes.push(Note::Warm { shard });
        }
        let is_outdone = self.is_warm()
            && !matches!(need, Need::Unattended)
            && Score::of(self.failing(prospect)) > prospect.holder_score();
        self.outdone_since = is_outdone.then(|| self.outdone_since.unwrap_or(now));
    }

    fn is_ready(&self) -> bool {
        self.offer.as_ref().is_some_and(|offer| offer.ready)
    }

    fn is_willing(&self, prospect: &Prospect<'_>, need: Need<'_>) -> bool {
        let Scene { now, timing, me, .. } = *prospect.scene;
        let myself = prospect.scene.member(me);
        let probes = || self.probing.iter().map(|check| prospect.health.probes.get(check));
        match need {
            Need::Unattended | Need::Planned => true,
            Need::Drain { leaving } => leaving || myself.is_some_and(MemberRecord::takes_share),
            // A check that this replica does not even have, such as the holder's loop, cannot fail here.
            // A holder may quarantine before it has every answer, so a warm under way needs no new proof.
            Need::Trouble(trouble) if trouble.quarantined => probes().any(|probe| {
                probe.is_none_or(|report| {
                    (self.is_warm() || report.attempted >= Some(self.since))
                        && !report.is_unproven(now, timing)
                })
            }),
            Need::Trouble(trouble) => {
                self.is_warm()
                    || Score::of(probes().flatten().filter(|it| it.failure.is_some())) < trouble.score
            }
        }
    }

    /// The shard's own checks, if it is warm, and the probes that they do not cover.
    fn reports<'h>(&self, prospect: &Prospect<'h>) -> Vec<&'h Report> {
        let own = prospect.health.shards.get(&prospect.shard).filter(|_| self.is_warm());
        let mut reports: Vec<_> = own.iter().flat_map(|health| &health.reports).collect();
        for probe in self.probing.iter().filter_map(|check| prospect.health.probes.get(check)) {
            if reports.iter().all(|report| report.check != probe.check) {
                reports.push(probe);
            }
        }
        reports
    }

    fn failing<'h>(&self, prospect: &Prospect<'h>) -> Vec<&'h Report> {
        self.reports(prospect).into_iter().filter(|report| report.failure.is_some()).collect()
    }

    fn appraise(&self, prospect: &Prospect<'_>) -> Offer {
        let Scene { now, timing, .. } = *prospect.scene;
        let mut unproven = self.reports(prospect);
        unproven.retain(|report| !report.is_proven_since(self.fresh_since, now, timing));
        let waited_enough = self
            .warm_since
            .is_some_and(|since| now.since(since) >= AUXILIARY_PATIENCE + timing.poll_gap() * 2);
        let ready = self.is_warm()
            && prospect.health.shards.contains_key(&prospect.shard)
            && unproven.iter().all(|report| report.failure.is_some() || (!report.essential && waited_enough));
        unproven.retain(|report| ready || report.failure.is_some());
        Offer { score: Score::of(unproven), ready, traceparent: None }
    }

    /// What this replica fails at and the holder does not, once the holder would have noticed a
    /// fault that they share.
    pub(super) fn shortcomings<'h>(&self, prospect: &Prospect<'h>) -> Option<Vec<&'h Report>> {
        let Scene { now, timing, .. } = *prospect.scene;
        (now.since(self.outdone_since?) > timing.stale_after() + secs(1)).then(|| self.failing(prospect))
    }

    pub(super) fn bid(&self, prospect: &Prospect<'_>) -> Option<Bid> {
        let Scene { now, timing, pace, me, .. } = *prospect.scene;
        let reports = &prospect.health.shards.get(&prospect.shard)?.reports;
        // A warm that never ends must not keep the rest of a shard from being served.
        let is_prepared =
            self.is_ready() || prospect.is_meant_for_me() || now.since(self.warm_since?) >= timing.period;
        if !self.is_warm() || !is_prepared || now < prospect.free_at() + self.deference(prospect) {
            return None;
        }
        let failing: Vec<_> = reports.iter().filter(|report| report.is_unproven(now, timing)).collect();
        let quarantined = failing.iter().map(|report| Arc::clone(&report.check)).collect();
        // Whoever bids is the best there is, however slow.
        let mut stretch = Stretch { is_tolerated: pace.slow_alone_since.is_some(), ..Stretch::default() };
        let proof = oldest_proof(reports, &quarantined, now);
        let transitions = prospect.slot.record().map_or(0, |record| record.transitions);
        let record = ShardRecord {
            holder: Some(Arc::clone(me)),
            duration: stretch.duration(prospect.scene, proof, true, None, prospect.announced_until),
            transitions: transitions.saturating_add(i32::from(!prospect.is_mine)),
            trouble: trouble(&failing, &quarantined),
            last_move: Some(prospect.cause()),
            ..ShardRecord::default()
        };
        Some(Bid { record, quarantined, stretch })
    }

    /// How long a free Lease is left to others with a better right to it. The compare-and-swap
    /// settles any race; this only keeps the shard from moving twice.
    fn deference(&self, prospect: &Prospect<'_>) -> Duration {
        if prospect.is_meant_for_me() {
            return Duration::ZERO;
        }
        let mine = self.offer.as_ref().map_or(Score::PERFECT, |offer| offer.score);
        let (ahead, behind) = prospect.rivals();
        let offered = |member: &&MemberRecord| ready_offer(member, prospect.shard).map(|offer| offer.score);
        let mut everyone = ahead.iter().chain(&behind).map(offered);
        if everyone.clone().flatten().any(|score| score < mine) {
            prospect.turn() * 2
        } else if prospect.slot.record().is_some_and(|record| record.successor.is_some())
            || (mine > Score::PERFECT && everyone.any(|score| score.is_none()))
        {
            prospect.turn()
        } else {
            let equals = ahead.iter().filter(|member| offered(member) == Some(mine));
            equals.map(|member| prospect.patience_with(member)).max().unwrap_or_default()
        }
    }
}

/// The first in line warms at once, the second a turn later, and after two turns everyone, unless
/// somebody has made a good offer by then. Those who have made a bad one are skipped.
fn is_my_turn(prospect: &Prospect<'_>, need: Need<'_>, willing_since: Moment) -> bool {
    let now = prospect.scene.now;
    if matches!(need, Need::Planned) || prospect.is_meant_for_me() {
        return true;
    }
    let is_good = |score: Score| match need {
        Need::Trouble(trouble) => score < trouble.score,
        Need::Drain { .. } => score <= prospect.holder_score(),
        Need::Unattended | Need::Planned => score == Score::PERFECT,
    };
    let (ahead, behind) = prospect.rivals();
    let mut ready = ahead.iter().chain(&behind).filter_map(|member| ready_offer(member, prospect.shard));
    if ready.any(|offer| is_good(offer.score)) && now < prospect.free_at() + prospect.turn() {
        return false;
    }
    let hopeful =
        ahead.iter().filter(|it| it.offers.get(&prospect.shard).is_none_or(|offer| is_good(offer.score)));
    // When a shared fault ends, the holder will notice within a turn as well.
    let extra = u32::from(matches!(need, Need::Trouble(trouble) if trouble.quarantined));
    now >= willing_since + prospect.turn() * (hopeful.count().min(2) as u32 + extra)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ring::machine::fixtures::{eligible_member, seen_lease};
    use crate::ring::machine::sight::Sight;
    use crate::timing::Timing;

    const LAST_RENEWAL: Moment = Moment(secs(100));

    /// How long the first and the second in line leave a dead holder's Lease alone, when both are
    /// warm and each first saw the other at `arrived`.
    fn deferences(arrived: Moment) -> [Duration; 2] {
        let offer = Offer { score: Score::PERFECT, ready: true, traceparent: None };
        let members = ["a", "b"].map(|holder| {
            Arc::new(MemberRecord { offers: [(0, offer.clone())].into(), ..eligible_member(holder, 1) })
        });
        let arrivals = members.iter().map(|member| (Arc::clone(&member.holder), arrived)).collect();
        let record =
            ShardRecord { holder: Some("dead".into()), duration: secs(12), ..ShardRecord::default() };
        let slot = seen_lease(record, LAST_RENEWAL);

        let (now, timing) = (LAST_RENEWAL + secs(12), Timing::new(secs(15)));
        let (sight, health) = (Sight::default(), Health::default());
        let mut waits = members.each_ref().map(|member| {
            let scene = &Scene::new(now, timing, &member.holder, &sight, &members, [&slot].into_iter());
            let prospect = Prospect {
                scene,
                shard: 0,
                slot: &slot,
                health: &health,
                arrivals: &arrivals,
                is_mine: false,
                longest_lease: timing.period,
                announced_until: now,
            };
            Candidacy::new(now).deference(&prospect)
        });
        waits.sort();
        waits
    }

    #[test]
    fn the_second_in_line_waits_out_the_poll_of_the_first_unless_that_is_a_newcomer() {
        assert_eq!(deferences(LAST_RENEWAL), [Duration::ZERO, millis(1500)]);
        assert_eq!(deferences(LAST_RENEWAL + millis(1)), [Duration::ZERO, millis(500)]);
    }
}
