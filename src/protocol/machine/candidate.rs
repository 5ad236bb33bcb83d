//! The successor's side: notice that a shard needs one, take a turn, warm, offer, acquire.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::holder::{oldest_proof, trouble};
use super::io::{Health, Note, ShardOrder};
use super::member_leases::Arrivals;
use super::polling::POLL_EVERY;
use super::stretch::Stretch;
use super::view::{RingView, ready_offer};
use crate::protocol::{
    CatchUp, Check, Fault, KnownLease, LATELY, MemberRecord, Moment, Move, Offer, Reason, Report, Score,
    Shard, ShardRecord, StandbyState, Trouble, identity_of, millis, secs,
};

/// How long each member in line has before the next one joins in.
const TURN: Duration = secs(2);

/// How long a member's bid may take to arrive once it finds a Lease free.
const BID_TAKES: Duration = millis(500);

/// How long a slow auxiliary feed may hold up an offer before it is counted against it instead.
const AUXILIARY_TIMEOUT: Duration = secs(3);

/// How long before the last holder's writes end a short window is opened, to prove that none was missed.
const CATCH_UP_LEAD: Duration = millis(950);

/// How many L the first LIST of a ring that is starting may take before a shard is served without it.
const FIRST_LIST: u32 = 8;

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
pub(super) struct CandidateInput<'a> {
    pub(super) view: &'a RingView<'a>,
    pub(super) shard: Shard,
    pub(super) lease: &'a KnownLease<ShardRecord>,
    pub(super) health: &'a Health,
    pub(super) arrivals: &'a Arrivals,
    /// The Lease names this process although it has no claim: an acquisition went unanswered.
    pub(super) is_mine: bool,
    pub(super) may_even_out: bool,
    /// No holder has been at work since this replica joined, and members say what they are listing.
    pub(super) is_starting: bool,
    /// When the Lease was first seen with its latest holder.
    pub(super) holder_seen_at: Moment,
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
    /// When a window was asked for to catch up with, and the end of writes that it is to cover.
    catching_up: Option<(Moment, Moment)>,
    pub(super) offer: Option<Offer>,
}

/// An attempt to acquire, and the checks that would start out quarantined.
pub(super) struct Bid {
    pub(super) record: ShardRecord,
    pub(super) quarantined: BTreeSet<Arc<Check>>,
    pub(super) stretch: Stretch,
    pub(super) catch_up: CatchUp,
}

impl<'a> CandidateInput<'a> {
    /// When the Lease may be taken. A missing one may have a holder who is still valid.
    pub(super) fn free_at(&self) -> Moment {
        match self.lease.record() {
            Some(_) if self.is_mine => self.lease.since(),
            Some(record) if record.holder.is_none() => self.lease.since() + record.duration,
            Some(record) => self.lease.since() + record.duration + self.view.pace.grace,
            None => self.lease.since() + self.longest_lease,
        }
    }

    fn catch_up(&self) -> CatchUp {
        let Some(record) = self.lease.record().filter(|_| !self.is_mine) else {
            return CatchUp::until(self.free_at());
        };
        let writes_end = self.lease.since() + record.duration;
        match (&record.holder, &record.last_writes) {
            (None, _) if record.transitions == 0 => CatchUp::default(),
            // The holder knows nothing of what those before it wrote.
            (None, Some(last_writes)) => CatchUp {
                writes_end,
                unnamed_until: self.holder_seen_at.max(writes_end - LATELY),
                last_writes: last_writes.clone(),
            },
            _ => CatchUp::until(writes_end),
        }
    }

    /// Replicas that start together would each list everything, for no LIST is over within a turn.
    fn is_left_to_another(&self) -> bool {
        let is_on_its_way = |member: &&MemberRecord| match member.standby_for(self.shard) {
            Some(StandbyState::Filling) => true,
            Some(StandbyState::Ready | StandbyState::Unproven) => {
                self.view.now < self.free_at() + self.turn()
            }
            _ => false,
        };
        self.is_starting && self.others_in_line().0.iter().any(is_on_its_way)
    }

    fn turn(&self) -> Duration {
        TURN + self.view.timing.exchange()
    }

    pub(super) fn need(&self) -> Option<Need<'a>> {
        let RingView { now, timing, pace, me, polling, .. } = *self.view;
        let record = self.lease.record();
        if polling.horizon(now).since(self.lease.since()) >= timing.overdue_after() + pace.grace
            || now >= self.free_at()
            || record.is_some_and(|record| record.holder.is_none())
        {
            return Some(Need::Unattended);
        }
        let trouble = record?.trouble.as_ref();
        let holder = self.holder().and_then(|holder| self.view.member(holder));
        match (trouble, holder) {
            (Some(trouble), _) if !trouble.quarantined => Some(Need::Trouble(trouble)),
            (_, Some(holder)) if holder.is_draining() => {
                Some(Need::Drain { leaving: holder.standing.leaving })
            }
            // When slowness sets in, each replica first takes it for its own and asks to be relieved.
            _ if self.view.planned(self.shard) == Some(me) && !pace.is_unsettled => Some(Need::Planned),
            _ => trouble.map(Need::Trouble),
        }
    }

    fn holder(&self) -> Option<&'a str> {
        self.lease.record()?.holder.as_deref()
    }

    fn trouble(&self) -> Option<&'a Trouble> {
        self.lease.record()?.trouble.as_ref()
    }

    fn holder_score(&self) -> Score {
        self.trouble().map_or(Score::PERFECT, |trouble| trouble.score)
    }

    pub(super) fn is_meant_for_me(&self) -> bool {
        self.is_mine || self.lease.record().is_some_and(|it| it.successor.as_ref() == Some(self.view.me))
    }

    /// The others in line: those ahead of this replica, and those behind.
    fn others_in_line(&self) -> (Vec<&'a MemberRecord>, Vec<&'a MemberRecord>) {
        let mut ahead = self.view.line(self.shard, self.holder());
        let my_place = ahead.iter().position(|member| member.holder == *self.view.me);
        let behind = my_place.map(|place| ahead.drain(place..).skip(1).collect()).unwrap_or_default();
        (ahead, behind)
    }

    /// How long after this replica `member` may come to bid. It counts the expiry from its own poll,
    /// up to one later than ours. A newcomer counts from its start, and waiting for that could outlast L.
    fn timeout_with(&self, member: &MemberRecord) -> Duration {
        let saw_last_renewal = self.arrivals.get(&member.holder).is_some_and(|&at| at <= self.lease.since());
        self.view.timing.exchange() + if saw_last_renewal { POLL_EVERY + BID_TAKES } else { BID_TAKES }
    }

    fn cause(&self) -> Move {
        let expired = |holder: &str| {
            let fault = self.trouble().and_then(|trouble| trouble.faults.first());
            let detail = fault.map_or_else(|| "its Lease was not renewed".to_owned(), Fault::to_string);
            Move { from: Some(identity_of(holder).to_owned()), reason: Reason::Expired, detail, at: None }
        };
        let recorded = || self.lease.record().and_then(|record| record.last_move.clone()).unwrap_or_default();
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
            catching_up: None,
            offer: None,
        }
    }

    pub(super) fn is_warm(&self) -> bool {
        self.warm_since.is_some()
    }

    pub(super) fn order(&self) -> Option<ShardOrder> {
        let recheck_since = self.fresh_since.max(self.catching_up.unwrap_or_default().0);
        self.warm_since.map(|_| ShardOrder { valid_until: None, recheck_since })
    }

    /// Asks for the window that shows that no write of the holder was missed, so that it ends as the
    /// Lease does. It would cut short the first proof, so that comes first. Returns when to be called again.
    pub(super) fn prepare_catch_up(&mut self, input: &CandidateInput<'_>) -> Option<Moment> {
        let reports = &input.health.shards.get(&input.shard).filter(|_| self.is_ready())?.reports;
        let (now, catch_up) = (input.view.now, input.catch_up());
        if now < catch_up.writes_end - CATCH_UP_LEAD {
            return Some(catch_up.writes_end - CATCH_UP_LEAD);
        }
        let mut feeds = reports.iter().filter(|report| report.check.verb == Check::WATCH);
        if self.catching_up.is_none_or(|(_, covered)| covered != catch_up.writes_end)
            && feeds.any(|feed| catch_up.needs_proof(&feed.check, feed.proven_until))
        {
            self.catching_up = Some((now, catch_up.writes_end));
        }
        None
    }

    pub(super) fn order_probes(&self, probes: &mut BTreeMap<Arc<Check>, Moment>) {
        for check in &self.probing {
            let since = probes.entry(Arc::clone(check)).or_default();
            *since = self.fresh_since.max(*since);
        }
    }

    pub(super) fn advance(&mut self, input: &CandidateInput<'_>, need: Need<'_>, notes: &mut Vec<Note>) {
        let (now, shard) = (input.view.now, input.shard);
        // What the holder fails at is tried by everyone at once: it is cheap, and it tells the
        // holder early when the fault is not its own.
        let faults = input.trouble().map_or(&[][..], |trouble| &trouble.faults);
        self.probing = faults.iter().map(|fault| Arc::clone(&fault.check)).collect();
        let is_urgent = input.trouble().is_some_and(|trouble| !trouble.quarantined);
        if is_urgent && !self.saw_trouble {
            self.fresh_since = now;
        }
        self.saw_trouble = is_urgent;

        let is_willing = self.is_willing(input, need);
        self.willing_since = is_willing.then(|| self.willing_since.unwrap_or(now));
        match self.willing_since {
            None if self.warm_since.take().is_some() => notes.push(Note::Abandoned { shard }),
            Some(since) if !self.is_warm() && is_my_turn(input, need, since) => {
                (self.warm_since, self.fresh_since) = (Some(now), now);
                let traceparent = input.lease.record().and_then(|record| record.traceparent.clone());
                let reason = match need {
                    Need::Unattended => input.cause().reason,
                    Need::Trouble(_) => Reason::Fault,
                    Need::Drain { .. } => Reason::Drain,
                    Need::Planned => Reason::Rebalance,
                };
                notes.push(Note::Warming { shard, reason, traceparent });
            }
            _ => {}
        }

        let was_ready = self.is_ready();
        self.offer = (self.is_warm() || !self.probing.is_empty()).then(|| self.appraise(input));
        if self.is_ready() && !was_ready {
            notes.push(Note::Warm { shard });
        }
        let is_outdone = self.is_warm()
            && !matches!(need, Need::Unattended)
            && Score::of(self.failing(input)) > input.holder_score();
        self.outdone_since = is_outdone.then(|| self.outdone_since.unwrap_or(now));
    }

    fn is_ready(&self) -> bool {
        self.offer.as_ref().is_some_and(|offer| offer.ready)
    }

    fn is_willing(&self, input: &CandidateInput<'_>, need: Need<'_>) -> bool {
        let RingView { now, timing, me, .. } = *input.view;
        let myself = input.view.member(me);
        let probes = || self.probing.iter().map(|check| input.health.probes.get(check));
        match need {
            Need::Unattended => self.is_ready() || !input.is_left_to_another(),
            Need::Planned => true,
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
    fn reports<'h>(&self, input: &CandidateInput<'h>) -> Vec<&'h Report> {
        let own = input.health.shards.get(&input.shard).filter(|_| self.is_warm());
        let mut reports: Vec<_> = own.iter().flat_map(|health| &health.reports).collect();
        for probe in self.probing.iter().filter_map(|check| input.health.probes.get(check)) {
            if reports.iter().all(|report| report.check != probe.check) {
                reports.push(probe);
            }
        }
        reports
    }

    fn failing<'h>(&self, input: &CandidateInput<'h>) -> Vec<&'h Report> {
        self.reports(input).into_iter().filter(|report| report.failure.is_some()).collect()
    }

    fn appraise(&self, input: &CandidateInput<'_>) -> Offer {
        let RingView { now, timing, .. } = *input.view;
        let mut unproven = self.reports(input);
        unproven.retain(|report| !report.is_proven_since(self.fresh_since, now, timing));
        let waited_enough = self
            .warm_since
            .is_some_and(|since| now.since(since) >= AUXILIARY_TIMEOUT + timing.poll_gap() * 2);
        let ready = self.is_warm()
            && input.health.shards.contains_key(&input.shard)
            && unproven.iter().all(|report| report.failure.is_some() || (!report.essential && waited_enough));
        unproven.retain(|report| ready || report.failure.is_some());
        Offer { score: Score::of(unproven), ready, traceparent: None }
    }

    /// What this replica fails at and the holder does not, once the holder would have noticed a
    /// fault that they share.
    pub(super) fn shortcomings<'h>(&self, input: &CandidateInput<'h>) -> Option<Vec<&'h Report>> {
        let RingView { now, timing, .. } = *input.view;
        (now.since(self.outdone_since?) > timing.stale_after() + secs(1)).then(|| self.failing(input))
    }

    pub(super) fn bid(&self, input: &CandidateInput<'_>) -> Option<Bid> {
        let RingView { now, timing, pace, me, .. } = *input.view;
        let reports = &input.health.shards.get(&input.shard)?.reports;
        // A warm that never ends must not keep the rest of a shard from being served.
        let is_cluster_wide = reports.iter().all(|report| report.check.namespace.is_none());
        let timeout = timing.period * if input.is_starting && is_cluster_wide { FIRST_LIST } else { 1 };
        let is_prepared =
            self.is_ready() || input.is_meant_for_me() || now.since(self.warm_since?) >= timeout;
        if !self.is_warm() || !is_prepared || now < input.free_at() + self.deference(input) {
            return None;
        }
        let failing: Vec<_> = reports.iter().filter(|report| report.is_unproven(now, timing)).collect();
        let quarantined = failing.iter().map(|report| Arc::clone(&report.check)).collect();
        // Whoever bids is the best there is, however slow.
        let mut stretch = Stretch { is_tolerated: pace.slow_alone_since.is_some(), ..Stretch::default() };
        let proof = oldest_proof(reports, &quarantined, now);
        let transitions = input.lease.record().map_or(0, |record| record.transitions);
        let record = ShardRecord {
            holder: Some(Arc::clone(me)),
            duration: stretch.duration(input.view, proof, true, None, input.announced_until),
            transitions: transitions.saturating_add(i32::from(!input.is_mine)),
            trouble: trouble(&failing, &quarantined),
            last_move: Some(input.cause()),
            ..ShardRecord::default()
        };
        Some(Bid { record, quarantined, stretch, catch_up: input.catch_up() })
    }

    /// How long a free Lease is left to others with a better right to it. The compare-and-swap
    /// settles any race; this only keeps the shard from moving twice.
    fn deference(&self, input: &CandidateInput<'_>) -> Duration {
        if input.is_meant_for_me() {
            return Duration::ZERO;
        }
        let mine = self.offer.as_ref().map_or(Score::PERFECT, |offer| offer.score);
        let (ahead, behind) = input.others_in_line();
        let offered = |member: &&MemberRecord| ready_offer(member, input.shard).map(|offer| offer.score);
        let mut everyone = ahead.iter().chain(&behind).map(offered);
        if everyone.clone().flatten().any(|score| score < mine) {
            input.turn() * 2
        } else if input.lease.record().is_some_and(|record| record.successor.is_some())
            || (mine > Score::PERFECT && everyone.any(|score| score.is_none()))
        {
            input.turn()
        } else {
            let equals = ahead.iter().filter(|member| offered(member) == Some(mine));
            equals.map(|member| input.timeout_with(member)).max().unwrap_or_default()
        }
    }
}

/// The first in line warms at once, the second a turn later, and after two turns everyone, unless
/// somebody has made a good offer by then. Those who have made a bad one are skipped. A standby
/// has both turns to itself, since whoever joins in after it must list.
fn is_my_turn(input: &CandidateInput<'_>, need: Need<'_>, willing_since: Moment) -> bool {
    let now = input.view.now;
    if input.is_meant_for_me() {
        return true;
    }
    if matches!(need, Need::Planned) {
        return input.may_even_out;
    }
    let is_good = |score: Score| match need {
        Need::Trouble(trouble) => score < trouble.score,
        Need::Drain { .. } => score <= input.holder_score(),
        Need::Unattended | Need::Planned => score == Score::PERFECT,
    };
    let (ahead, behind) = input.others_in_line();
    let mut ready = ahead.iter().chain(&behind).filter_map(|member| ready_offer(member, input.shard));
    if ready.any(|offer| is_good(offer.score)) && now < input.free_at() + input.turn() {
        return false;
    }
    let hopeful =
        ahead.iter().filter(|it| it.offers.get(&input.shard).is_none_or(|offer| is_good(offer.score)));
    // When a shared fault ends, the holder will notice within a turn as well.
    let extra = u32::from(matches!(need, Need::Trouble(trouble) if trouble.quarantined));
    let turns: u32 = hopeful.map(|member| if member.is_hot(input.shard) { 2 } else { 1 }).sum();
    now >= willing_since + input.turn() * (turns.min(2) + extra)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Timing;
    use crate::protocol::machine::fixtures::{eligible_member, seen_lease};
    use crate::protocol::machine::polling::Polling;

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
        let lease = seen_lease(record, LAST_RENEWAL);

        let (now, timing) = (LAST_RENEWAL + secs(12), Timing::new(secs(15)));
        let (polling, health) = (Polling::default(), Health::default());
        let mut waits = members.each_ref().map(|member| {
            let view = &RingView::new(now, timing, &member.holder, &polling, &members, [&lease].into_iter());
            let input = CandidateInput {
                view,
                shard: 0,
                lease: &lease,
                health: &health,
                arrivals: &arrivals,
                is_mine: false,
                may_even_out: true,
                is_starting: false,
                holder_seen_at: LAST_RENEWAL,
                longest_lease: timing.period,
                announced_until: now,
            };
            Candidacy::new(now).deference(&input)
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
