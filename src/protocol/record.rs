//! What a ring's Leases say, apart from how it is spelled on the API server.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU8;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::protocol::{
    FailingWork, Fault, FeedId, LEASE_PERIODS, LastWrites, Latency, Operator, Revision, Score, Shard,
    UNSHARDED, millis, secs, shard_of,
};

/// One process: `<identity>_<random>`. A restarted replica is a stranger to its old Lease.
pub(crate) type Holder = Arc<str>;

pub(crate) const MOST_STANDBYS: u8 = 2;

/// No beat states a longer permit, and nobody else may park a shard for good.
pub(crate) const LONGEST_PERMIT: Duration = secs(300);

pub(crate) fn identity_of(holder: &str) -> &str {
    holder.rsplit_once('_').map_or(holder, |(identity, _)| identity)
}

/// What a process's Lease goes by if another running process has its identity.
pub(crate) fn twin_name(holder: &str) -> String {
    holder.replace('_', "-")
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum LeaseId {
    Config,
    Member(String),
    /// Of format 1.
    FormerShard(Shard),
}

/// What a write compares against. The uid matters because an update of a missing Lease creates it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Version {
    pub(crate) uid: Arc<str>,
    pub(crate) revision: Revision,
}

#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub(crate) version: Version,
    pub(crate) record: Record,
}

/// All of a ring's Leases, from one LIST.
#[derive(Clone, Debug, Default)]
pub(crate) struct Snapshot {
    pub(crate) revision: Revision,
    pub(crate) leases: BTreeMap<LeaseId, Stored>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Record {
    Config(Config),
    Member(Arc<MemberRecord>),
    FormerShard(FormerShard),
    /// Any Lease of a later format.
    Newer(u32),
}

/// Each part is `None` if it cannot be read. Format 1 has no map.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Config {
    pub(crate) shards: Option<u16>,
    pub(crate) map: Option<Arc<Map>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct FormerShard {
    pub(crate) holder: Option<Holder>,
    pub(crate) duration: Duration,
}

/// Who should hold what. It gives nobody leave to work: only a claim does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Map {
    pub(crate) shards: Vec<Assignment>,
    pub(crate) seats: BTreeMap<Holder, Seat>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Assignment {
    pub(crate) holder: Option<Holder>,
    /// How often it has been given to a holder.
    pub(crate) transitions: i32,
    /// The move that made its holder, or left it without one.
    pub(crate) last_move: Option<Move>,
}

/// A process that may have a claim.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Seat {
    /// What its Lease goes by.
    pub(crate) lease: String,
    /// None of its permits is longer.
    pub(crate) longest_seconds: u64,
}

impl Seat {
    pub(crate) fn longest(&self) -> Duration {
        secs(self.longest_seconds).min(LONGEST_PERMIT)
    }
}

impl Map {
    pub(crate) fn count(&self) -> u16 {
        self.shards.len() as u16
    }

    pub(crate) fn holder(&self, shard: Shard) -> Option<&Holder> {
        self.shards.get(usize::from(shard))?.holder.as_ref()
    }

    pub(crate) fn gives_any(&self, holder: &Holder) -> bool {
        self.shards.iter().any(|it| it.holder.as_ref() == Some(holder))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Move {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) from: Option<String>,
    pub(crate) reason: Reason,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) detail: String,
    /// For people only. This and the trace are set when the move is first written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) traceparent: Option<String>,
}

impl Move {
    pub(crate) fn new(from: Option<&Holder>, reason: Reason, detail: &str) -> Self {
        let (from, detail) = (from.map(|it| identity_of(it).to_owned()), detail.chars().take(300).collect());
        Self { from, reason, detail, at: None, traceparent: None }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Reason {
    Fault,
    Drain,
    Rebalance,
    Expired,
    /// Nobody held it. Also stands in for the reasons of later releases.
    #[default]
    #[serde(other)]
    Vacant,
}

impl Reason {
    pub(crate) const ALL: [Self; 5] =
        [Self::Fault, Self::Drain, Self::Rebalance, Self::Expired, Self::Vacant];

    pub(crate) fn as_str(self) -> &'static str {
        ["fault", "drain", "rebalance", "expired", "vacant"][self as usize]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct MemberRecord {
    pub(crate) holder: Holder,
    /// Tools take the member for live this long.
    pub(crate) duration: Duration,
    /// Set by an administrator, never by the member.
    pub(crate) drain_requested: bool,
    /// It is of format 1.
    pub(crate) is_former: bool,
    /// `None` if that or the profile cannot be read.
    pub(crate) beat: Option<Beat>,
    pub(crate) profile: Arc<Profile>,
    pub(crate) standing: Standing,
    pub(crate) troubles: Vec<Trouble>,
    /// The latest event of each feed that has had one lately.
    pub(crate) seen: BTreeMap<FeedId, Revision>,
    /// The shards that it keeps, or is about to keep, without holding them.
    pub(crate) standby: BTreeMap<Shard, StandbyState>,
    pub(crate) latency: Latency,
    pub(crate) failing: FailingWork,
    pub(crate) operator: Option<Arc<Operator>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Beat {
    pub(crate) number: u64,
    pub(crate) permit_ms: u64,
    pub(crate) claims: BTreeSet<Shard>,
    /// On a beat that releases a shard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) written: Option<LastWrites>,
    /// The process that had this Lease before, if its state directory shows that it has ended and is quiet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) succeeds: Option<Holder>,
    /// Another member has struck out the claims.
    #[serde(default, rename = "fenced", skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_fenced: bool,
}

impl Beat {
    pub(crate) fn permit(&self) -> Duration {
        millis(self.permit_ms).min(LONGEST_PERMIT)
    }
}

impl MemberRecord {
    pub(crate) fn claims(&self) -> impl Iterator<Item = Shard> {
        self.beat.iter().flat_map(|beat| &beat.claims).copied()
    }

    /// Its lease period.
    pub(crate) fn period(&self) -> Duration {
        let period = self.profile.period_seconds.map_or(self.duration, secs);
        period.clamp(*LEASE_PERIODS.start(), *LEASE_PERIODS.end())
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.drain_requested || self.standing.leaving
    }

    /// Whether placement gives it a share.
    pub(crate) fn takes_share(&self) -> bool {
        self.standing.eligible && !self.is_draining()
    }

    pub(crate) fn standby_for(&self, shard: Shard) -> Option<StandbyState> {
        self.standby.get(&shard).copied()
    }

    /// Whether it could take the shard without a LIST, and keep it.
    pub(crate) fn is_hot(&self, shard: Shard) -> bool {
        self.takes_share() && self.standby_for(shard) == Some(StandbyState::Ready)
    }

    pub(crate) fn trouble(&self, shard: Shard) -> Option<&Trouble> {
        self.troubles.iter().find(|trouble| trouble.shards.contains(&shard))
    }

    pub(crate) fn score(&self, shard: Shard) -> Score {
        self.trouble(shard).map_or(Score::PERFECT, |trouble| trouble.score)
    }
}

/// What changes only with the shard count while a member runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Profile {
    pub(crate) version: String,
    /// The shard count that its claims and its scope go by, and the one that it has been told to ask for.
    pub(crate) count: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) asked_count: Option<u16>,
    /// The shards in its scope. Format 1 calls this `shards`, so its replicas never wait for one of ours.
    #[serde(rename = "scope", alias = "shards")]
    pub(crate) shards: BTreeSet<Shard>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) namespaces: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) selector: Option<String>,
    pub(crate) controllers: BTreeSet<String>,
    /// Those of them that run whole on one replica.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) unsharded: BTreeSet<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_singleton: bool,
    pub(crate) period_seconds: Option<u64>,
    /// How many standbys it wants each shard to have. With none, it is no standby itself.
    pub(crate) standbys: u8,
    #[serde(flatten)]
    pub(crate) location: Location,
}

impl Profile {
    pub(crate) fn with_count(&self, count: u16) -> Self {
        let mut shards: BTreeSet<_> = match self.namespaces.as_slice() {
            [] => (0..count).collect(),
            listed => listed.iter().map(|namespace| shard_of(namespace, count)).collect(),
        };
        shards.extend((self.has_singleton || !self.unsharded.is_empty()).then_some(UNSHARDED));
        Self { count, shards, ..self.clone() }
    }

    /// Whether one of the two runs a controller unsharded that the other runs sharded. Holding different shards
    /// would then not keep them from serving the same object.
    pub(crate) fn is_rival_of(&self, other: &Self) -> bool {
        let is_run_by_both = |name| self.controllers.contains(name) && other.controllers.contains(name);
        self.count > 1 && self.unsharded.symmetric_difference(&other.unsharded).any(is_run_by_both)
    }

    /// Whether an object can be both in our `shard` and in `theirs`. One hash gives both numbers, so they agree
    /// modulo any divisor that the two counts share.
    pub(crate) fn overlaps(&self, shard: Shard, other: &Self, theirs: Shard) -> bool {
        let shares =
            |divisor: &u16| self.count.is_multiple_of(*divisor) && other.count.is_multiple_of(*divisor);
        let divisor = (1..=self.count).rev().find(shares).unwrap_or(1);
        shard % divisor == theirs % divisor || self.is_rival_of(other)
    }
}

/// What a member is likely to fail together with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Location {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) zone: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) node: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum StandbyState {
    /// For its turn to list.
    Waiting,
    Filling,
    /// The shard is cached, and whatever works for its holder is proven.
    Ready,
    /// It has been unproven for so long that another takes its place.
    Failing,
    /// Also stands in for the states of later releases.
    #[serde(other)]
    Unproven,
}

impl StandbyState {
    pub(crate) fn as_str(self) -> &'static str {
        ["waiting", "filling", "ready", "failing", "unproven"][self as usize]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Standing {
    pub(crate) eligible: bool,
    /// It is shutting down and will take nothing.
    pub(crate) leaving: bool,
    /// It serves nothing, whatever the map says.
    pub(crate) absent: bool,
    /// Its watch of the Leases does not work, so it hears of changes late.
    pub(crate) polls: bool,
    /// A proxy keeps the API server from enforcing the deadlines of its writes.
    pub(crate) deadlines_void: bool,
    /// The members that it suspects, each with its last beat.
    pub(crate) challenges: BTreeMap<Holder, u64>,
    /// What keeps it from being eligible.
    pub(crate) faults: Vec<Fault>,
    /// How many of this identity's processes have crashed in a row before this one, if that was lately.
    pub(crate) crashes: Option<NonZeroU8>,
}

/// What a member cannot prove in some shards, whether or not it holds them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Trouble {
    pub(crate) shards: BTreeSet<Shard>,
    pub(crate) score: Score,
    pub(crate) stage: Stage,
    pub(crate) faults: Vec<Fault>,
    /// The traces of the hand-overs that may follow.
    pub(crate) traceparents: BTreeMap<Shard, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Stage {
    /// It may have been one dead connection.
    #[default]
    Suspected,
    /// A second attempt has failed too.
    Confirmed,
    /// Nobody does better, so the holder keeps the shard and serves what it can.
    Quarantined,
}
