//! What a ring's Leases say, apart from how it is spelled on the API server.

use core::net::SocketAddr;
use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU8;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::activity::Activity;
use crate::protocol::{FailingWork, Fault, LEASE_PERIODS, LastWrites, Latency, Score, Shard};

/// One process: `<identity>_<random>`. A restarted replica is a stranger to its old Leases.
pub(crate) type Holder = Arc<str>;

pub(crate) fn identity_of(holder: &str) -> &str {
    holder.rsplit_once('_').map_or(holder, |(identity, _)| identity)
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LeaseId {
    Config,
    Shard(Shard),
    /// By identity.
    Member(String),
}

/// What a write compares against. The uid matters because an update of a missing Lease creates it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Version {
    pub(crate) uid: Arc<str>,
    pub(crate) resource_version: Arc<str>,
}

impl Version {
    /// Zero if the version is not a number.
    pub(crate) fn revision(&self) -> u64 {
        self.resource_version.parse().unwrap_or(0)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Stored<R> {
    pub(crate) version: Version,
    pub(crate) record: Arc<R>,
}

/// All of a ring's Leases, from one LIST.
#[derive(Clone, Debug, Default)]
pub(crate) struct Snapshot {
    /// Where etcd stood; zero if that is not known.
    pub(crate) revision: u64,
    pub(crate) config: Option<Stored<ConfigRecord>>,
    pub(crate) shards: BTreeMap<Shard, Stored<ShardRecord>>,
    pub(crate) members: BTreeMap<String, Stored<MemberRecord>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ConfigRecord {
    /// `None` if the annotation is unreadable.
    pub(crate) shards: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ShardRecord {
    pub(crate) holder: Option<Holder>,
    /// How long after first seeing this record others must keep off. A released Lease has a
    /// duration only if a write of its last holder may still be under way.
    pub(crate) duration: Duration,
    pub(crate) transitions: i32,
    pub(crate) trouble: Option<Trouble>,
    /// Whom a released Lease is meant for.
    pub(crate) successor: Option<Holder>,
    /// The move that made the present holder or, on a released Lease, the one under way.
    pub(crate) last_move: Option<Move>,
    /// The W3C context of a hand-over under way.
    pub(crate) traceparent: Option<String>,
    /// On a released Lease, if its holder knows what became of all its writes.
    pub(crate) last_writes: Option<LastWrites>,
}

/// What the holder of a shard cannot prove.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Trouble {
    pub(crate) score: Score,
    /// Nobody did better, so the holder keeps the shard and serves what it can.
    pub(crate) quarantined: bool,
    pub(crate) faults: Vec<Fault>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Move {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) from: Option<String>,
    pub(crate) reason: Reason,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) detail: String,
    /// For people only. Set when the record is first written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) at: Option<Timestamp>,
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
        match self {
            Self::Fault => "fault",
            Self::Drain => "drain",
            Self::Rebalance => "rebalance",
            Self::Expired => "expired",
            Self::Vacant => "vacant",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct MemberRecord {
    pub(crate) holder: Holder,
    /// The lease period, or more: no shard's Lease is stretched past the end of this one.
    pub(crate) duration: Duration,
    /// Set by an administrator, never by the member.
    pub(crate) drain_requested: bool,
    pub(crate) profile: Arc<Profile>,
    pub(crate) standing: Standing,
    pub(crate) offers: BTreeMap<Shard, Offer>,
    /// The shards that it keeps, or is about to keep, without holding them.
    pub(crate) standby: BTreeMap<Shard, StandbyState>,
    pub(crate) latency: Latency,
    pub(crate) failing: FailingWork,
    pub(crate) operator: Option<Arc<Operator>>,
}

/// The program that a member wraps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Operator {
    pub(crate) state: String,
    /// How often it has failed under this member.
    pub(crate) faults: u32,
    /// Why it failed last, if that was lately.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) fault: Option<String>,
    #[serde(skip_serializing_if = "Activity::is_empty")]
    pub(crate) activity: Activity,
    /// What it watches while it is at work, as paths with selectors. `activity` may have more.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) watches: Vec<String>,
    /// What this member has learnt by running it.
    #[serde(skip_serializing_if = "Experience::is_empty")]
    pub(crate) experience: Experience,
}

/// What one member tells the others about the program that they wrap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Experience {
    /// Empty if the member was not told. It then takes no part in trials.
    pub(crate) revision: String,
    pub(crate) trial: Trial,
    pub(crate) holds_any: bool,
    /// How long the operator has needed to become ready.
    pub(crate) start_seconds: u64,
    pub(crate) warmth: Warmth,
    /// Where the operator takes calls now.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) listens_on: Vec<SocketAddr>,
    /// It is at work, and all its watches are proven.
    pub(crate) is_current: bool,
    /// The shards of which one may hold an object that crashes it.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) crashed_with: BTreeSet<Shard>,
}

impl Experience {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// Whether a revision of the operator is known to start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Trial {
    /// This member wants a shard, since it cannot run the operator without one.
    Asking,
    Passed,
    Failed,
    #[default]
    #[serde(other)]
    Pending,
}

/// Whether standbys run the operator. A later variant rests on more evidence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", rename_all = "lowercase")]
pub(crate) enum Warmth {
    /// It has not been seen to hold an election, so it must run only once.
    #[default]
    Unknown,
    /// It asks for the Lease of its election before it writes anything.
    Elects,
    /// It has become ready on a standby.
    Warm,
    /// It cannot wait on a standby: it writes there, or is ready only as the leader.
    Cold,
}

/// serde's own stand-in for the names of later releases would have to be the last variant.
impl From<String> for Warmth {
    fn from(name: String) -> Self {
        match &*name {
            "elects" => Self::Elects,
            "warm" => Self::Warm,
            "cold" => Self::Cold,
            _ => Self::Unknown,
        }
    }
}

impl MemberRecord {
    /// Its lease period. A member that does not state it never stretches its Lease.
    pub(crate) fn period(&self) -> Duration {
        let period = self.profile.period_seconds.map_or(self.duration, Duration::from_secs);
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
}

/// What does not change while a member runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Profile {
    pub(crate) version: String,
    /// The shards in its scope.
    pub(crate) shards: BTreeSet<Shard>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) namespaces: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) selector: Option<String>,
    /// Empty if it does not say.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) controllers: BTreeSet<String>,
    /// Those of them that run whole on one replica.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) unsharded: BTreeSet<String>,
    /// A member that states its period also renews often enough for any shorter one in the ring.
    #[serde(rename = "periodSeconds", skip_serializing_if = "Option::is_none")]
    pub(crate) period_seconds: Option<u64>,
    /// How many standbys it wants each shard to have. With none, it is no standby itself.
    #[serde(skip_serializing_if = "is_zero")]
    pub(crate) standbys: u8,
    #[serde(flatten)]
    pub(crate) location: Location,
}

pub(crate) const MOST_STANDBYS: u8 = 2;

fn is_zero(count: &u8) -> bool {
    *count == 0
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
        match self {
            Self::Waiting => "waiting",
            Self::Filling => "filling",
            Self::Ready => "ready",
            Self::Failing => "failing",
            Self::Unproven => "unproven",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Standing {
    pub(crate) eligible: bool,
    /// It is shutting down and will take nothing.
    pub(crate) leaving: bool,
    /// What keeps it from being eligible.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) faults: Vec<Fault>,
    /// How many of this identity's processes have crashed in a row before this one, if that was lately.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) crashes: Option<NonZeroU8>,
}

/// How well a member would serve a shard.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Offer {
    /// Until the offer is ready this can only get worse.
    pub(crate) score: Score,
    /// Its caches are warm and every check has been tried.
    pub(crate) ready: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) traceparent: Option<String>,
}

/// One compare-and-swap.
#[derive(Clone, Debug)]
pub(crate) struct Write {
    pub(crate) id: LeaseId,
    /// `None` creates the Lease.
    pub(crate) expected: Option<Version>,
    pub(crate) change: Change,
}

/// How long to wait for the answer to a Lease request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wait {
    /// By then it is probably lost, and the machine wants to hear [`RequestError::Overdue`].
    pub(crate) timeout: Duration,
    /// If this is longer, an answer is still wanted until then, beside that to a second try.
    pub(crate) deadline: Duration,
    /// An earlier one is still unanswered, so this must not go the same way.
    pub(crate) is_second_try: bool,
}

impl Wait {
    /// Only the first of a run of unanswered requests is waited for to the end, which bounds the
    /// connections that a dead server costs.
    pub(crate) fn new(timeout: Duration, deadline: Duration, is_first: bool) -> Self {
        let deadline = if is_first { deadline.max(timeout) } else { timeout };
        Self { timeout, deadline, is_second_try: !is_first }
    }
}

/// Why a Lease request has brought nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestError {
    /// No answer yet. One will follow, or a failure.
    Overdue,
    /// A 429, with its `Retry-After`.
    Throttled(Duration),
    /// Refused or unanswered. A write may still be applied.
    Failed,
}

#[derive(Clone, Debug)]
pub(crate) enum Change {
    Config(Arc<ConfigRecord>),
    Shard(Arc<ShardRecord>),
    Member(Arc<MemberRecord>),
    Delete,
}

#[derive(Clone, Debug)]
pub(crate) enum Outcome {
    Written(Version),
    Deleted,
    /// The Lease was not as expected.
    Conflict,
}
