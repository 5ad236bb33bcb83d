//! The holder's side: renew by proof, publish trouble, quarantine, yield, release.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::io::{Note, ShardHealth, ShardOrder};
use super::stretch::Stretch;
use super::view::{RingView, ready_offer};
use crate::protocol::{
    Check, Fault, Holder, MemberRecord, Moment, Move, Reason, Report, Score, Shard, ShardRecord, Trouble,
    identity_of, millis, secs,
};

/// How long a better offer waits for the holder's own last attempt, which takes two seconds to
/// fail by silence, and longer if it is a LIST.
const LAST_CHANCE: Duration = secs(3);

/// A leaving replica serves this long while successors warm.
pub(crate) const LEAVE_TIMEOUT: Duration = millis(3500);

/// After this long it releases even with a write in doubt, and asks the others to wait that out.
const LEAVE_AT_ONCE: Duration = millis(4200);

/// With this much of L left since the last proof, waiting for every answer would lose the Lease.
const RUNNING_LOW: Duration = secs(7);

/// An expired Lease that nobody has taken for this long is not wanted by anybody better.
const UNCLAIMED: Duration = secs(3);

/// Which of its working shards the holder would give away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Intent {
    Stay,
    /// Those that placement gives to another.
    Rebalance,
    Drain,
    Leave {
        since: Moment,
    },
    Barred,
}

#[derive(Debug)]
pub(super) struct Claim {
    /// The earliest end among the last acknowledged renewal and later unanswered ones, counted
    /// from their sending, less the margin.
    pub(super) valid_until: Moment,
    /// When the last acknowledged renewal was sent.
    pub(super) renewed_at: Moment,
    pub(super) recheck_since: Moment,
    /// What the Lease last said, in case it must be created again.
    pub(super) published: Arc<ShardRecord>,
    pub(super) quarantined: BTreeSet<Arc<Check>>,
    pub(super) stretch: Stretch,
    /// The latest end among all renewals that were sent.
    may_last_until: Moment,
    troubled: bool,
    better_offer_since: Option<Moment>,
    closing: Option<Closing>,
}

#[derive(Debug)]
struct Closing {
    successor: Option<Holder>,
    cause: Move,
    /// The gate stays open, and the Lease is renewed, until the work has finished. Once this is false it stays
    /// so, because the release may then be on its way.
    is_finishing: bool,
}

/// What the holder would write, if anything.
pub(super) enum Decision {
    Wait,
    Renew(ShardRecord),
    Release(ShardRecord),
}

/// What a holder knows about one shard in one step.
pub(super) struct HolderInput<'a> {
    pub(super) view: &'a RingView<'a>,
    pub(super) shard: Shard,
    pub(super) health: &'a ShardHealth,
    pub(super) intent: Intent,
    /// A Lease not renewed since then is due.
    pub(super) beat: Moment,
    pub(super) announced_until: Moment,
}

impl Claim {
    /// The claim that an acknowledged acquisition makes. What failed then starts out quarantined.
    pub(super) fn new(
        published: Arc<ShardRecord>,
        sent: Moment,
        valid_until: Moment,
        quarantined: BTreeSet<Arc<Check>>,
        stretch: Stretch,
    ) -> Self {
        Self {
            valid_until,
            may_last_until: sent + published.duration,
            renewed_at: sent,
            recheck_since: Moment::default(),
            published,
            troubled: !quarantined.is_empty(),
            quarantined,
            stretch,
            better_offer_since: None,
            closing: None,
        }
    }

    fn is_open(&self) -> bool {
        self.closing.as_ref().is_none_or(|closing| closing.is_finishing)
    }

    pub(super) fn order(&self) -> ShardOrder {
        let valid_until = self.is_open().then_some(self.valid_until);
        ShardOrder { valid_until, recheck_since: self.recheck_since }
    }

    pub(super) fn is_troubled(&self) -> bool {
        self.troubled
    }

    pub(super) fn is_tolerated(&self) -> bool {
        self.stretch.is_tolerated
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        let waiting_for_offers = self.published.trouble.as_ref().is_some_and(|trouble| !trouble.quarantined);
        self.closing.is_some() || self.better_offer_since.is_some() || waiting_for_offers
    }

    /// The hand-over that this claim was closed for.
    pub(super) fn into_handover(self) -> Option<(Option<Holder>, Move)> {
        self.closing.map(|closing| (closing.successor, closing.cause))
    }

    pub(super) fn decide(&mut self, input: &HolderInput<'_>, notes: &mut Vec<Note>) -> Decision {
        let RingView { now, timing, .. } = *input.view;
        let failing: Vec<_> = input.health.reports.iter().filter(|it| it.is_unproven(now, timing)).collect();
        if self.troubled == failing.is_empty() {
            self.troubled = !failing.is_empty();
            notes.push(if self.troubled {
                Note::Troubled { shard: input.shard, faults: Fault::summarise(failing.iter().copied()) }
            } else {
                Note::Recovered { shard: input.shard }
            });
        }
        self.review_quarantine(input, &failing, notes);
        self.stretch.is_tolerated = input.view.pace.slow_alone_since.is_some()
            && (self.is_tolerated() || now >= self.may_last_until + UNCLAIMED);

        if self.closing.is_none() {
            self.closing = self.reason_to_yield(input, &failing);
            if let Some(Closing { successor, cause, .. }) = &self.closing {
                let offer = successor.as_ref().and_then(|it| input.view.member(it)?.offers.get(&input.shard));
                let traceparent = offer.and_then(|offer| offer.traceparent.clone());
                notes.push(Note::Yielding { shard: input.shard, reason: cause.reason, traceparent });
            }
        }
        // A predecessor or a rival may be at work already, and a replica that leaves has only seconds.
        let has_time = !matches!(input.intent, Intent::Barred | Intent::Leave { .. });
        self.closing.iter_mut().for_each(|it| it.is_finishing &= has_time && input.health.needs_to_finish);
        match self.release(input) {
            Some(record) => Decision::Release(record),
            None => self.renewal(input, &failing).map_or(Decision::Wait, Decision::Renew),
        }
    }

    /// Stops asking proof of the failing checks once it is clear that nobody does better.
    fn review_quarantine(&mut self, input: &HolderInput<'_>, failing: &[&Report], notes: &mut Vec<Note>) {
        let RingView { now, timing, me, polling, .. } = *input.view;
        // A holder that is out of touch could not see a better offer, so it must earn its renewals again.
        let still_failing: BTreeSet<_> = failing.iter().map(|it| &it.check).collect();
        self.quarantined.retain(|check| polling.is_current(now) && still_failing.contains(check));
        let unexcused = failing.iter().filter(|report| !self.quarantined.contains(&report.check));
        let Some(oldest_proof) = unexcused.map(|report| report.proven_until).min() else { return };
        if !polling.is_current(now) {
            return;
        }

        let score = Score::of(failing.iter().copied());
        let line = input.view.line(input.shard, Some(me));
        let answers = || line.iter().map(|member| member.offers.get(&input.shard));
        let nobody_does_better = answers().all(|offer| offer.is_some_and(|offer| offer.score >= score));
        let others_fail_too = answers().flatten().any(|offer| offer.score > Score::PERFECT)
            && !answers().flatten().any(|offer| offer.ready && offer.score < score);
        if nobody_does_better
            || polling.outage_just_ended(now)
            || (others_fail_too && now.since(oldest_proof) + RUNNING_LOW >= timing.period)
            || now >= self.valid_until + timing.margin + UNCLAIMED
        {
            if self.quarantined.is_empty() {
                notes.push(Note::Quarantined {
                    shard: input.shard,
                    faults: Fault::summarise(failing.iter().copied()),
                });
            }
            self.quarantined.extend(failing.iter().map(|report| Arc::clone(&report.check)));
        }
    }

    fn reason_to_yield(&mut self, input: &HolderInput<'_>, failing: &[&Report]) -> Option<Closing> {
        let RingView { now, timing, pace, me, polling, .. } = *input.view;
        let planned = input.view.planned(input.shard).filter(|planned| *planned != &**me);
        if failing.is_empty() && planned.is_none() && matches!(input.intent, Intent::Stay | Intent::Rebalance)
        {
            self.better_offer_since = None;
            return None;
        }
        let closing = |successor: Option<&MemberRecord>, reason, detail: String| {
            let cause = Move { from: Some(identity_of(me).to_owned()), reason, detail, at: None };
            let successor = successor.map(|member| Arc::clone(&member.holder));
            Some(Closing { successor, cause, is_finishing: true })
        };
        let score = Score::of(failing.iter().copied());
        let line = input.view.line(input.shard, Some(me));
        let offers = || {
            let line = line.iter().filter(|_| polling.is_current(now));
            line.filter_map(|&member| Some((member, ready_offer(member, input.shard)?.score)))
        };

        // A successor that the server keeps waiting too has only been luckier so far.
        let only_waits = failing.iter().all(|it| it.failure.is_none() && it.waiting_since.is_some());
        let candidates = offers().filter(|(member, _)| !(only_waits && member.latency.held_up));
        let better = candidates.min_by_key(|&(_, offered)| offered).filter(|&(_, offered)| offered < score);
        self.better_offer_since = better.map(|_| self.better_offer_since.unwrap_or(now));
        if let (Some((successor, offered)), Some(since)) = (better, self.better_offer_since) {
            // The fault may be over, or have been one dead connection: only a failure after the
            // offer shows that the successor really does better.
            self.recheck_since = self.recheck_since.max(since);
            let confirmed =
                failing.iter().copied().filter(|it| it.failure.is_some() && it.attempted >= Some(since));
            // A successor tries a write only once it has read of the refusal, so its offer may be
            // older than that. It has until the last chance is over to take it back.
            let confirmed = confirmed.filter(|it| !it.check.is_write());
            if offered < Score::of(confirmed) || now.since(since) >= LAST_CHANCE + timing.latency.read() * 3 {
                let faults = Fault::summarise(failing.iter().copied());
                return closing(
                    Some(successor),
                    Reason::Fault,
                    faults.first().map(Fault::to_string).unwrap_or_default(),
                );
            }
        }

        let mut as_good = offers().filter(|&(_, offered)| offered <= score).map(|(member, _)| member);
        let is_eligible = input.view.member(me).is_none_or(|myself| myself.standing.eligible);
        // Ready or not: an offer stops being ready for a moment whenever the trouble grows.
        let may_be_bettered =
            line.iter().filter_map(|it| it.offers.get(&input.shard)).any(|it| it.score < score);
        match input.intent {
            Intent::Barred => {
                closing(None, Reason::Drain, "the predecessor's Lease is held by another".into())
            }
            Intent::Leave { since } => {
                let successor = as_good.next();
                let is_late = now.since(since) + timing.latency.write() * 2 >= LEAVE_TIMEOUT;
                let is_time = successor.is_some() || line.is_empty() || is_late;
                closing(successor, Reason::Drain, "shutting down".into()).filter(|_| is_time)
            }
            Intent::Drain => {
                closing(Some(as_good.find(|it| !it.is_draining())?), Reason::Drain, "drained".into())
            }
            Intent::Stay => None,
            Intent::Rebalance if !input.view.is_plan_firm(input.shard) => None,
            // Placement wants the shard moved because the same fault has put this replica on probation.
            Intent::Rebalance if may_be_bettered && !is_eligible => None,
            Intent::Rebalance => {
                let successor = as_good.find(|it| Some(&*it.holder) == planned)?;
                if pace.slow_alone_since.is_none() {
                    return closing(Some(successor), Reason::Rebalance, String::new());
                }
                // It may have offered for another reason, and be as slow.
                if successor.latency.with_tolerance().worst() >= pace.own.worst() {
                    return None;
                }
                let detail = format!("its requests take {:?}, and others' do not", pace.own.worst());
                closing(Some(successor), Reason::Fault, detail)
            }
        }
    }

    /// The cleared Lease, once the gate is shut and what went through it has come to rest.
    fn release(&self, input: &HolderInput<'_>) -> Option<ShardRecord> {
        let now = input.view.now;
        let closing = self.closing.as_ref().filter(|closing| !closing.is_finishing)?;
        let in_doubt = input.health.quiet_from?.since(now);
        let out_of_time =
            matches!(input.intent, Intent::Leave { since } if now.since(since) >= LEAVE_AT_ONCE);
        (in_doubt.is_zero() || out_of_time).then(|| ShardRecord {
            duration: if in_doubt.is_zero() { in_doubt } else { secs(in_doubt.as_secs() + 1) },
            transitions: self.published.transitions,
            successor: closing.successor.clone(),
            last_move: Some(closing.cause.clone()),
            last_writes: input.health.last_writes.clone().filter(|_| in_doubt.is_zero()),
            ..ShardRecord::default()
        })
    }

    fn renewal(&mut self, input: &HolderInput<'_>, failing: &[&Report]) -> Option<ShardRecord> {
        let RingView { now, timing, .. } = *input.view;
        let trouble = trouble(failing, &self.quarantined);
        let gist = |trouble: &Option<Trouble>| trouble.as_ref().map(|it| (it.score, it.quarantined));
        let is_news = gist(&trouble) != gist(&self.published.trouble);
        let is_due = self.renewed_at < input.beat || is_news;
        let cover = input.health.wanted_cover.filter(|&span| self.is_open() && self.valid_until < now + span);
        if !is_due && cover.is_none() && !timing.latency.is_slow() {
            return None;
        }
        let is_proven = trouble.as_ref().is_none_or(|trouble| trouble.quarantined);
        let proof = oldest_proof(&input.health.reports, &self.quarantined, now);
        let mut stretch = self.stretch;
        let duration = stretch.duration(input.view, proof, is_proven, cover, input.announced_until);
        // Between beats a renewal is sent only to cover a write, or to save a tenure that would lapse.
        let valid_until = now + duration - timing.margin;
        let helps = match cover {
            Some(span) => valid_until >= now + timing.latency.write() + span,
            None => {
                self.valid_until < now + timing.renewal_cycle()
                    && valid_until > self.valid_until + timing.renew_every()
            }
        };
        // While a replica seems slow alone its Lease cannot grow. A renewal that gains less than it takes
        // would be in the way of the one that stretches it, once the others turn out to be as slow.
        let seems_alone = input.view.pace.slow_alone_since.is_some() && !self.is_tolerated();
        let is_in_the_way =
            seems_alone && !is_news && valid_until < self.valid_until + timing.latency.worst();
        if (!is_due && !helps) || is_in_the_way {
            return None;
        }
        // Writes already sent rely on the present end. Rounding may bring it forward by under a
        // second, which the margin covers; nothing else may.
        let keeps_promise = now + duration + secs(1) >= self.valid_until + timing.margin;
        if duration <= timing.margin || !keeps_promise {
            return None;
        }
        (self.stretch, self.may_last_until) = (stretch, self.may_last_until.max(now + duration));
        Some(ShardRecord { duration, trouble, traceparent: None, ..ShardRecord::clone(&self.published) })
    }
}

pub(super) fn oldest_proof(reports: &[Report], quarantined: &BTreeSet<Arc<Check>>, now: Moment) -> Moment {
    let counted = reports.iter().filter(|report| !quarantined.contains(&report.check));
    counted.map(|report| report.proven_until).min().unwrap_or(now)
}

pub(super) fn trouble(failing: &[&Report], quarantined: &BTreeSet<Arc<Check>>) -> Option<Trouble> {
    (!failing.is_empty()).then(|| Trouble {
        score: Score::of(failing.iter().copied()),
        quarantined: failing.iter().all(|report| quarantined.contains(&report.check)),
        faults: Fault::summarise(failing.iter().copied()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::known_lease::KnownLease;
    use crate::protocol::machine::polling::Polling;
    use crate::protocol::placement::affinity;
    use crate::protocol::{Cause, Offer, Profile, Standing, Timing};

    const NOW: Moment = Moment(secs(100));
    const DEAF: Score = Score { essential: 1, auxiliary: 0 };

    fn member(holder: &str, offer: Option<Offer>) -> Arc<MemberRecord> {
        Arc::new(MemberRecord {
            holder: holder.into(),
            profile: Arc::new(Profile { shards: [0].into(), ..Profile::default() }),
            standing: Standing { eligible: offer.is_some(), ..Standing::default() },
            offers: offer.map(|offer| (0, offer)).into_iter().collect(),
            ..MemberRecord::default()
        })
    }

    /// Why a deaf holder on probation yields, if it does, when the member that placement picks is deaf
    /// too and a third has not finished warming.
    fn reason_with_third(score: Score) -> Option<Reason> {
        let mut others = ["a", "b"];
        others.sort_by_key(|id| affinity(0, id));
        let [third, planned] = others;
        let offer = |score, ready| Some(Offer { score, ready, traceparent: None });
        let members =
            [member("me", None), member(planned, offer(DEAF, true)), member(third, offer(score, false))];
        let (timing, me, mut polling) = (Timing::new(secs(15)), "me".into(), Polling::default());
        polling.send(NOW, timing);
        polling.succeed(NOW, NOW, timing.period);
        let view = RingView::new(NOW, timing, &me, &polling, &members, [KnownLease::absent(NOW)].iter());
        assert_eq!(view.planned(0), Some(planned));

        let silent = Report {
            attempted: Some(NOW),
            failure: Some(Cause::new("silent")),
            ..Report::new(Arc::default(), NOW)
        };
        let health = ShardHealth::default();
        let input = HolderInput {
            view: &view,
            shard: 0,
            health: &health,
            intent: Intent::Rebalance,
            beat: NOW,
            announced_until: NOW,
        };
        let mut claim = Claim::new(Arc::default(), NOW, NOW + secs(10), BTreeSet::new(), Stretch::default());
        claim.reason_to_yield(&input, &[&silent]).map(|closing| closing.cause.reason)
    }

    #[test]
    fn a_shard_goes_from_one_deaf_replica_to_another_only_if_all_are_deaf() {
        assert_eq!(reason_with_third(Score::PERFECT), None);
        assert_eq!(reason_with_third(DEAF), Some(Reason::Rebalance));
    }
}
