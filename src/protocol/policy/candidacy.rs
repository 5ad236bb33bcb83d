//! The successor's side: see that a shard needs one, warm it, show that this replica does better, and take it. A
//! replica gives shards only to itself, so it needs no word from the holder.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::peers::Peers;
use super::ring::Ring;
use super::troubles::{SLOW_LIST, reports};
use crate::protocol::{
    Check, Clock, Health, MemberRecord, Moment, Move, Note, Orders, Reason, Report, Score, Shard, Stage,
    StandbyState, Symptom, Timing, Trouble, millis, secs,
};

/// How long those ahead in line have before this replica joins in. One that is listing keeps its place.
const DEFER: Duration = secs(4);

/// When a fault that all share ends, the holder gets this long to notice too. A slow auxiliary feed may hold up a
/// takeover for as long, and is then counted as failing.
const HEAD_START: Duration = secs(3);

/// Why a shard needs a successor.
#[derive(Clone, Copy, Debug)]
enum Need<'a> {
    /// The map names nobody, or one who is dead or serves nothing.
    Vacant,
    Fault(&'a Trouble),
    /// The holder's requests are slow, and ours are not.
    Slow,
    Drain,
    /// Placement gives it to this replica.
    Rebalance,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    /// It only tries what the holder fails at.
    Probing,
    Warming,
    Warm,
    Taking,
}

#[derive(Debug)]
struct Candidacy {
    began: Moment,
    progress: Progress,
    /// The need as it last was: its reason, the holder's score, and whether its fault is confirmed.
    need: (Reason, Score, bool),
    need_since: Moment,
    /// Only attempts opened from here on count, or a fault that hits every replica would look like the holder's
    /// alone to those whose watches have not been opened again yet.
    fresh_since: Moment,
    /// When it was first seen to do better than the holder.
    better_since: Option<Moment>,
}

/// What every shard is told in one step.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub(crate) ring: &'a Ring<'a>,
    pub(crate) peers: &'a Peers,
    pub(crate) health: &'a Health,
    pub(crate) timing: Timing,
    pub(crate) clock: &'a Clock,
    /// When our last write that was stored had been sent.
    pub(crate) wrote: Moment,
    /// The last takeover is over, and its first writes are through.
    pub(crate) is_settled: bool,
    /// When a fault of this replica last ended.
    pub(crate) improved_at: Option<Moment>,
    /// When its latency last changed. The others' has then probably changed too, and their Leases say so later.
    pub(crate) latency_changed_at: Option<Moment>,
}

impl<'a> Input<'a> {
    fn need(&self, shard: Shard) -> Option<Need<'a>> {
        let Self { ring, timing, .. } = *self;
        if ring.is_mine(shard) || ring.me.standing.absent || ring.me.standing.leaving {
            return None;
        }
        let peer = ring.map.holder(shard).and_then(|holder| self.peers.0.get(holder));
        let Some(holder) = ring.holder(shard) else {
            // A member whose Lease was never seen is given time to put it back.
            return peer.is_none_or(|it| !it.is_live() || it.record.beat.is_some()).then_some(Need::Vacant);
        };
        let is_slower = peer.and_then(|it| it.slow_since).is_some_and(|since| self.wrote >= since)
            && self.latency_changed_at.is_none_or(|at| self.clock.has_come(at + holder.period()))
            && timing.allowance(self.clock.now) + millis(500) < holder.latency.sustained();
        let is_planned = ring.planned(shard) == Some(&ring.me.holder)
            && self.is_settled
            && ring.me.latency.sustained() <= holder.latency.worst() * 2 + millis(500);
        match holder.trouble(shard).filter(|_| holder.profile.count == ring.map.count()) {
            _ if is_slower => Some(Need::Slow),
            Some(trouble) if trouble.stage != Stage::Quarantined => Some(Need::Fault(trouble)),
            _ if holder.standing.leaving || (holder.drain_requested && ring.me.takes_share()) => {
                Some(Need::Drain)
            }
            _ if is_planned => Some(Need::Rebalance),
            trouble => trouble.map(Need::Fault),
        }
    }

    fn cause(&self, shard: Shard, need: Need<'_>) -> Move {
        let (assignment, from) = (&self.ring.map.shards[usize::from(shard)], self.ring.map.holder(shard));
        let peer = from.and_then(|holder| self.peers.0.get(holder));
        let (record, is_live) = (peer.map(|it| &it.record), peer.is_some_and(|it| it.is_live()));
        let fault = record.and_then(|it| it.trouble(shard)?.faults.first()).map(ToString::to_string);
        let (reason, detail) = match (need, record) {
            (Need::Vacant, _) if from.is_none() => {
                return Move {
                    at: None,
                    traceparent: None,
                    ..assignment.last_move.clone().unwrap_or_default()
                };
            }
            (Need::Vacant | Need::Drain, Some(it)) if it.standing.leaving => {
                (Reason::Drain, "shutting down".into())
            }
            (Need::Vacant, _) if is_live => (Reason::Drain, "it cannot serve".into()),
            (Need::Vacant, _) => (Reason::Expired, fault.unwrap_or_else(|| "it does not answer".into())),
            (Need::Fault(_), _) => (Reason::Fault, fault.unwrap_or_default()),
            (Need::Slow, _) => {
                let latency = record.map(|it| it.latency.sustained()).unwrap_or_default();
                (Reason::Fault, format!("its requests take {latency:?}, and others' do not"))
            }
            (Need::Drain, _) => (Reason::Drain, "drained".into()),
            (Need::Rebalance, _) => (Reason::Rebalance, String::new()),
        };
        Move::new(from, reason, &detail)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Candidacies(BTreeMap<Shard, Candidacy>);

impl Candidacies {
    /// When the need was first seen for which the shard has been taken.
    pub(crate) fn won(&mut self, shard: Shard) -> Option<Moment> {
        self.0.remove(&shard).map(|candidacy| candidacy.began)
    }

    /// Adds what is to be warmed to `orders`. Returns the shards to take now, and why.
    pub(crate) fn review(
        &mut self,
        input: &Input<'_>,
        orders: &mut Orders,
        notes: &mut Vec<Note>,
    ) -> Vec<(Shard, Move)> {
        let (mut before, mut taken, now) = (std::mem::take(&mut self.0), Vec::new(), input.clock.now);
        for &shard in &input.ring.me.profile.shards {
            let Some(need) = input.need(shard) else { continue };
            let mut candidacy = before.remove(&shard).unwrap_or(Candidacy {
                began: now,
                progress: Progress::Probing,
                need: Default::default(),
                need_since: now,
                fresh_since: now,
                better_since: None,
            });
            taken.extend(candidacy.advance(input, shard, need, notes).map(|cause| (shard, cause)));
            if candidacy.progress > Progress::Probing {
                let order = orders.shards.entry(shard).or_default();
                (order.is_needed, order.recheck_since) =
                    (true, order.recheck_since.max(candidacy.fresh_since));
                let faults = if let Need::Fault(trouble) = need { &trouble.faults[..] } else { &[] };
                for fault in faults {
                    let since = orders.probes.entry(Arc::clone(&fault.check)).or_default();
                    *since = candidacy.fresh_since.max(*since);
                }
            }
            self.0.insert(shard, candidacy);
        }
        before.retain(|_, candidacy| candidacy.progress > Progress::Probing);
        notes.extend(before.into_keys().map(|shard| Note::Abandoned { shard }));
        taken
    }
}

impl Candidacy {
    fn advance(
        &mut self,
        input: &Input<'_>,
        shard: Shard,
        need: Need<'_>,
        notes: &mut Vec<Note>,
    ) -> Option<Move> {
        let (Input { ring, timing, clock, .. }, now) = (*input, input.clock.now);
        let (cause, trouble) =
            (input.cause(shard, need), ring.holder(shard).and_then(|it| it.trouble(shard)));
        let theirs = trouble.map_or(Score::PERFECT, |it| it.score);
        let current = (cause.reason, theirs, trouble.is_some_and(|it| it.stage > Stage::Suspected));
        if current != self.need {
            self.fresh_since = if current.1 > self.need.1 { now } else { self.fresh_since };
            (self.need, self.need_since) = (current, now);
        }
        let score = ring.me.score(shard);

        // A candidate whose feeds fail drops back in line. If it stopped warming, its faults would vanish and it would
        // be first again. So only one without a fault stops when it loses its turn.
        let is_my_turn = self.is_my_turn(input, shard, need);
        if !is_my_turn && score == Score::PERFECT && self.progress > Progress::Probing {
            self.progress = Progress::Probing;
            notes.push(Note::Abandoned { shard });
        }
        let may_do_better = !matches!(need, Need::Fault(_)) || score < theirs;
        let is_quarantined = matches!(need, Need::Fault(it) if it.stage == Stage::Quarantined);
        let is_tried = || reports(ring, input.health, shard).iter().all(|it| it.attempted.is_some());
        if self.progress == Progress::Probing
            && is_my_turn
            && may_do_better
            && (!is_quarantined || is_tried())
        {
            // When a holder is challenged, those who cache its shards open their watches again. If it proves dead,
            // those watches are fresh enough, so attempts count from the challenge.
            let peer = ring.map.holder(shard).and_then(|holder| input.peers.0.get(holder));
            let is_cached = input.health.shards.contains_key(&shard);
            self.fresh_since =
                peer.filter(|it| !it.is_live() && is_cached).and_then(|it| it.challenged_at()).unwrap_or(now);
            self.progress = Progress::Warming;
            let traceparent = trouble.and_then(|it| it.traceparents.get(&shard).cloned());
            notes.push(Note::Warming { shard, reason: cause.reason, traceparent });
        }
        if self.progress == Progress::Probing || now <= self.fresh_since {
            return None;
        }

        let ours = self.appraise(input, shard, need)?;
        if self.progress == Progress::Warming {
            self.progress = Progress::Warm;
            notes.push(Note::Warm { shard });
        }
        let is_better = match need {
            Need::Vacant => true,
            Need::Fault(trouble) => {
                let only_waits = trouble.faults.iter().all(|fault| fault.symptom == Symptom::Waiting);
                // When the server turns slow, watches look silent until the latency has been measured.
                let is_certain = trouble.faults.iter().any(|fault| fault.symptom == Symptom::Certain);
                let changed = input
                    .latency_changed_at
                    .filter(|_| !is_certain)
                    .map(|at| at.min(self.began + HEAD_START));
                // The holder may have recovered at the same moment, and its word takes a round trip.
                self.better_since = (ours < theirs).then(|| self.better_since.unwrap_or(now));
                let holders_word =
                    if is_certain { Duration::ZERO } else { millis(250) + timing.allowance(now) };
                self.better_since.is_some_and(|since| clock.has_come(since + holders_word))
                    && trouble.stage > Stage::Suspected
                    && !(only_waits && ring.me.latency.held_up)
                    && input
                        .improved_at
                        .max(changed)
                        .is_none_or(|at| clock.has_come(at + HEAD_START + timing.allowance(now) * 2))
            }
            Need::Slow | Need::Drain | Need::Rebalance => ours <= theirs,
        };
        if !is_better || !is_my_turn {
            return None;
        }
        if std::mem::replace(&mut self.progress, Progress::Taking) != Progress::Taking {
            notes.push(Note::Acquiring { shard });
        }
        Some(cause)
    }

    fn is_my_turn(&mut self, input: &Input<'_>, shard: Shard, need: Need<'_>) -> bool {
        let Input { ring, timing, clock, .. } = *input;
        let line = ring.line(shard);
        let mut ahead = line.iter().take_while(|member| member.holder != ring.me.holder).peekable();
        let is_filling = |member: &&MemberRecord| member.standby_for(shard) == Some(StandbyState::Filling);
        // In a ring that is starting, LISTs that are slow for one are slow for all, so each keeps to its own shards.
        let is_anothers =
            ring.map.holder(shard).is_none() && ring.planned(shard).is_some_and(|it| it != &*ring.me.holder);
        let is_listing = ring.me.standby.values().any(|&state| state == StandbyState::Filling);
        let patience = timing.period * if is_listing { SLOW_LIST } else { 1 };
        if is_anothers
            && is_listing
            && self.progress == Progress::Probing
            && clock.now < self.began + patience
        {
            self.need_since = clock.now;
            return false;
        }
        if ahead.peek().is_none() || matches!(need, Need::Rebalance) {
            return true;
        }
        if ahead.any(is_filling) && clock.now < self.began + patience {
            self.need_since = clock.now;
        }
        clock.has_come(self.need_since + DEFER + timing.allowance(clock.now) * 2)
    }

    /// Our score, once every check has been tried afresh.
    fn appraise(&self, input: &Input<'_>, shard: Shard, need: Need<'_>) -> Option<Score> {
        let (Input { ring, health, timing, clock, .. }, since) = (*input, self.fresh_since);
        let is_urgent = match need {
            Need::Fault(it) => {
                it.faults.iter().all(|it| it.symptom == Symptom::Certain || it.check.verb != Check::WATCH)
            }
            other => matches!(other, Need::Vacant),
        };
        let works = |report: &Report| {
            let since = if is_urgent && report.accepted >= Some(since) { Moment::default() } else { since };
            report.is_proven_since(since, clock.now, timing)
        };
        let mut unproven = reports(ring, health, shard);
        unproven.retain(|report| !works(report));
        let has_waited = |span: Duration| clock.has_come(since + span + timing.read_delay() * 2);
        let is_known = |it: &&Report| {
            it.failure.is_some()
                || has_waited(if it.essential { timing.period * SLOW_LIST } else { HEAD_START })
        };
        (health.shards.contains_key(&shard) && unproven.iter().all(is_known)).then(|| Score::of(unproven))
    }
}
