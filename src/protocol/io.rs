//! What goes into the machine and what comes out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::{
    CatchUp, Check, Extent, FailingWork, Fault, FeedId, Holder, LastWrites, Moment, Move, Operator, Profile,
    Reach, Reason, Report, Revision, Shard, StandbyState, Timing, Write, secs,
};

/// What the work knows at this moment.
#[derive(Debug, Default)]
pub(crate) struct Health {
    /// Each shard that is cached, held or not.
    pub(crate) shards: BTreeMap<Shard, ShardHealth>,
    /// Each ordered probe that this replica is able to run.
    pub(crate) probes: BTreeMap<Arc<Check>, Report>,
    /// An operator that we replace may be at work, so nothing may be held.
    pub(crate) barred: bool,
    /// Any other replica should rather have the shards, though this one can serve them.
    pub(crate) steps_aside: bool,
    /// Nothing is served any more, so a replica that leaves gains nothing by keeping its shards.
    pub(crate) has_stopped: bool,
    /// The span that a permit must cover for a write, and whether one is waiting for that or under way.
    pub(crate) write_span: Duration,
    pub(crate) is_writing: bool,
    /// The API server does not enforce the deadlines of writes.
    pub(crate) deadlines_void: bool,
    pub(crate) written: LastWrites,
    pub(crate) sightings: Vec<Sighting>,
    pub(crate) failing: FailingWork,
    pub(crate) operator: Option<Arc<Operator>>,
}

impl Health {
    pub(crate) fn add_to_shards(&mut self, reach: Reach, report: impl Fn(Shard) -> Report) {
        let concerned = self.shards.iter_mut().filter(|&(&shard, _)| reach.concerns(shard));
        concerned.for_each(|(&shard, health)| health.reports.push(report(shard)));
    }

    /// Adds a running feed's reports: for its shards, and by itself (`None`) if it is probed.
    pub(crate) fn add_feed(
        &mut self,
        orders: &Orders,
        reach: Reach,
        check: &Arc<Check>,
        report: impl Fn(Option<Shard>) -> Report,
    ) {
        self.add_to_shards(reach, |shard| report(Some(shard)));
        if orders.probes.contains_key(check) {
            self.probes.insert(Arc::clone(check), report(None));
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct ShardHealth {
    pub(crate) reports: Vec<Report>,
    /// From when no write that was sent can be applied any more. `None` while the gate is open.
    pub(crate) quiet_from: Option<Moment>,
    /// If the shard is handed over, the work wants the gate to stay open until it has finished.
    pub(crate) needs_to_finish: bool,
}

/// The latest event of one of this replica's feeds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sighting {
    pub(crate) feed: FeedId,
    /// The shard of the feed's namespace, if it has one.
    pub(crate) only: Option<Shard>,
    pub(crate) revision: Revision,
    pub(crate) at: Moment,
    /// It is worth a beat. An event of a Lease is not, since a beat makes one.
    pub(crate) is_urgent: bool,
}

/// What the other replicas can say about this one's feeds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Testimony {
    pub(crate) seen: BTreeMap<FeedId, Revision>,
    /// The shards whose feeds work on another replica too.
    pub(crate) witnessed: BTreeSet<Shard>,
    /// Long watches end at `turn`, or whole cycles later. Each replica has another turn, so a fault that all share
    /// is found within about a lease period.
    pub(crate) turn: Moment,
    pub(crate) cycle: Duration,
}

impl Testimony {
    /// When a watch that opens now should end, if its feed has a witness.
    pub(crate) fn rest_until(&self, only: Option<Shard>, now: Moment) -> Option<Moment> {
        let is_witnessed = only.map_or(!self.witnessed.is_empty(), |shard| self.witnessed.contains(&shard));
        let cycles = (now + secs(5)).since(self.turn).as_millis().div_ceil(self.cycle.as_millis().max(1));
        is_witnessed.then(|| self.turn + self.cycle.saturating_mul(cycles as u32))
    }
}

/// What the work should be doing. It must be in force before the step's writes are sent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Orders {
    /// The shards to list and watch.
    pub(crate) shards: BTreeMap<Shard, ShardOrder>,
    /// Checks to keep trying without caching anything, and from when an attempt counts.
    pub(crate) probes: BTreeMap<Arc<Check>, Moment>,
}

impl Orders {
    /// What they ask of a feed. `None` if it is not to run.
    pub(crate) fn for_feed(&self, reach: Reach, check: impl FnOnce() -> Check) -> Option<FeedOrder> {
        let wanted = self.shards.iter().filter(|&(&shard, _)| reach.concerns(shard));
        let probe = (!self.probes.is_empty()).then(|| self.probes.get(&check()).copied()).flatten();
        let recheck_since = wanted.clone().map(|(_, order)| order.recheck_since).max().max(probe);
        let needed = wanted.clone().filter(|(_, order)| order.is_needed);
        let is_everywhere = reach.extent == Extent::Everywhere;
        let always = (0..reach.shard_count).filter(|_| is_everywhere);
        // In cluster scope a replica with no shard watches too, so it knows its health before it is needed.
        (recheck_since.is_some() || reach.only.is_none() || is_everywhere).then(|| FeedOrder {
            shards: reach.kept_for(wanted.map(|(&shard, _)| shard).chain(always).collect()),
            needed: reach.kept_for(needed.map(|(&shard, _)| shard).collect()),
            recheck_since: recheck_since.unwrap_or_default(),
            shard_count: reach.shard_count,
        })
    }
}

pub(crate) struct FeedOrder {
    /// The shards whose objects it keeps.
    pub(crate) shards: Vec<Shard>,
    /// Those of them that are served, or about to be.
    pub(crate) needed: Vec<Shard>,
    pub(crate) recheck_since: Moment,
    pub(crate) shard_count: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ShardOrder {
    /// The gate is open until then.
    pub(crate) valid_until: Option<Moment>,
    /// Writes must have ended by then. It is earlier than `valid_until` only if permits are taken on demand.
    pub(crate) permit_until: Moment,
    /// The shard is served, or about to be. Otherwise it is cached for a standby.
    pub(crate) is_needed: bool,
    /// A feed with no attempt opened since then should make one now.
    pub(crate) recheck_since: Moment,
}

#[derive(Debug, Default)]
pub(crate) struct Step {
    pub(crate) orders: Orders,
    pub(crate) testimony: Testimony,
    /// List the ring's Leases.
    pub(crate) list: Option<Wait>,
    /// Watch them from this revision, in place of the last watch.
    pub(crate) watch: Option<Revision>,
    pub(crate) writes: Vec<(Write, Wait)>,
    pub(crate) notes: Vec<Note>,
    /// When to step again if nothing else happens.
    pub(crate) wake_at: Moment,
}

/// How to send a Lease request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wait {
    pub(crate) deadline: Duration,
    /// An earlier one is still unanswered, so this must not go the same way.
    pub(crate) is_second_try: bool,
}

/// Why a Lease request has brought nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestError {
    /// The Lease was not as a write expected.
    Conflict,
    /// A 429, with its `Retry-After`.
    Throttled(Duration),
    /// Refused or unanswered. A write may still be applied.
    Failed,
}

/// The machine's state, as far as the admin routes show it.
#[derive(Debug, Default)]
pub(crate) struct Summary {
    pub(crate) profile: Arc<Profile>,
    /// It can read the ring's Leases and renew its own.
    pub(crate) in_touch: bool,
    pub(crate) eligible: bool,
    pub(crate) leaving: bool,
    /// It waits until no member runs unsharded what it runs sharded, or the other way round.
    pub(crate) awaits_rival: bool,
    /// It has only just joined, and the ring's standbys are still being filled.
    pub(crate) arriving: bool,
    pub(crate) standby: BTreeMap<Shard, StandbyState>,
    /// The ready standbys of each shard that it holds, if shards are to have any.
    pub(crate) standbys_of_held: BTreeMap<Shard, Vec<Holder>>,
    /// What fails in the shards that it keeps, since nobody does better.
    pub(crate) quarantined: BTreeSet<Arc<Check>>,
    /// The spans in force, if the API server is slow for the whole ring.
    pub(crate) slowness: Option<Timing>,
}

/// Something that people want to hear of. Each is said once.
#[derive(Clone, Debug)]
pub(crate) enum Note {
    Troubled {
        shard: Shard,
        faults: Vec<Fault>,
    },
    Quarantined {
        shard: Shard,
        faults: Vec<Fault>,
    },
    Recovered {
        shard: Shard,
    },
    Warming {
        shard: Shard,
        reason: Reason,
        traceparent: Option<String>,
    },
    Warm {
        shard: Shard,
    },
    /// The warm shard is no longer wanted.
    Abandoned {
        shard: Shard,
    },
    Yielding {
        shard: Shard,
        reason: Reason,
        traceparent: Option<String>,
    },
    Released {
        shard: Shard,
        to: Option<Holder>,
        cause: Move,
    },
    Acquiring {
        shard: Shard,
    },
    Acquired {
        shard: Shard,
        cause: Move,
        took: Duration,
        catch_up: Arc<CatchUp>,
    },
    Lost {
        shard: Shard,
        to: Option<Holder>,
    },
    OnProbation {
        faults: Vec<Fault>,
        proof_needed: Duration,
    },
    Eligible,
    /// This replica goes by this many shards, from the start or from now on.
    Counted {
        shards: u16,
        asked_for: Option<u16>,
    },
    MapUnreadable,
    /// Replicas of format 1 are in the ring, or a Lease has a later format than this. Nothing is served here.
    OtherFormat(u32),
    /// The watch of the Leases has gone silent, so other connections may be dead too.
    Silence,
    /// Another running process has this identity, so this one's member Lease has moved.
    DuplicateIdentity {
        member: String,
    },
    /// The API server answers again, after a time in which anything may have happened to it.
    OutageEnded,
    /// etcd has been restored from a snapshot: every version seen so far may be used again.
    Restored,
}
