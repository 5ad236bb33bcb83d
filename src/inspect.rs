//! Looking at a ring from outside, through its Leases alone.
//!
//! ```
//! # async fn show(client: kube::Client) -> kube::Result<()> {
//! for shard in dogwatch::inspect::status(&client, "operators", "my-operator").await?.shards {
//!     println!("{}: {:?}", shard.index, shard.holder);
//! }
//! # Ok(()) }
//! ```
//!
//! Unlike the replicas, which use no wall clock, this judges expiry by the local one.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::gate::Target;
use crate::lease::listing::{Listed, Listing};
use crate::lease::{api, format, watch_list};
pub use crate::observe::Slowness;
use crate::protocol::{
    self, Assignment, Holder, Latency, LeaseId, MemberRecord, Record, Stage, StandbyState, Timing,
    identity_of, secs,
};

/// Where a ring lives.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RingName {
    /// The namespace of its Leases.
    pub namespace: String,
    /// Its name.
    pub name: String,
}

/// A ring as its Leases describe it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct RingStatus {
    /// Its name.
    pub ring: String,
    /// The namespace of its Leases.
    pub namespace: String,
    /// The stored shard count; zero if there is no such ring.
    pub shard_count: u16,
    /// The namespaces that its members list; empty in cluster scope.
    pub namespaces: Vec<String>,
    /// What narrows cluster scope.
    pub namespace_selector: Option<String>,
    /// Its replicas, by identity.
    pub members: Vec<Member>,
    /// Every shard, in order.
    pub shards: Vec<Shard>,
    /// Set while the API server is slow for every replica.
    pub slowness: Option<Slowness>,
    /// The names of its Leases that hold a time which cannot be read.
    pub damaged_leases: Vec<String>,
}

/// One replica.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Member {
    /// Its name in the ring.
    pub identity: String,
    /// The version of this library that it runs.
    pub version: String,
    /// Its member Lease has not expired, and no other replica has fenced it.
    pub live: bool,
    /// False while it proves itself after a fault, or waits for an operator that it replaces.
    pub eligible: bool,
    /// It has been drained, or is shutting down.
    pub draining: bool,
    /// The shards that it holds.
    pub shards: Vec<u16>,
    /// It cannot watch the ring's Leases, and lists them instead.
    pub polls: bool,
    /// A proxy keeps the API server from enforcing the deadlines of its writes.
    pub deadlines_void: bool,
    /// How many standbys it wants each shard to have.
    pub standbys_wanted: u8,
    /// The zone that it runs in, if it knows.
    pub zone: Option<String>,
    /// The node that it runs on, if it knows.
    pub node: Option<String>,
    /// The state of its pod. No Lease has it, so [`status`] leaves it to a caller who may read pods.
    pub pod: Option<PodState>,
    /// Its own part of [`RingStatus::namespaces`].
    #[serde(skip)]
    pub namespaces: Vec<String>,
    /// Its own [`RingStatus::namespace_selector`].
    #[serde(skip)]
    pub namespace_selector: Option<String>,
    /// What keeps it from being eligible.
    pub faults: Vec<Fault>,
    /// How often it has crashed in a row, while that keeps it on probation.
    pub crash_loop: Option<u8>,
    /// When it last wrote its member Lease, by its own clock.
    pub renewed: Option<Timestamp>,
    /// When its member Lease was created, by the API server's clock.
    pub joined: Option<Timestamp>,
    /// The identity that it was given, if another process has that too and `identity` is a stand-in.
    pub shared_identity: Option<String>,
    /// The names of its controllers; empty if its release does not say.
    pub controllers: Vec<String>,
    /// Those of them that run whole on the holder of shard 0.
    pub unsharded: Vec<String>,
    /// A trigger that it has lost in the last ten minutes, with the controller and the reason.
    pub dropped_relation: Option<String>,
    /// The lease period that it was given.
    pub lease_period_seconds: u64,
    /// How long its Lease requests take; zero if under half a second.
    pub latency_seconds: f64,
    /// How many objects its reconcilers keep failing on.
    pub failing_objects: u32,
    /// One of them, with what the API server said.
    pub failing_example: Option<String>,
    /// How long its oldest unserved change has waited; zero if under a third of the lease period.
    pub oldest_wait_seconds: u64,
    /// The program that it runs, if it is a `dogwatch wrap`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operator: Option<Operator>,
}

impl Member {
    /// Whether its pod is known to be on its way out.
    pub fn is_ending(&self) -> bool {
        self.pod.is_some_and(|pod| pod != PodState::Running)
    }
}

/// How far a replica's pod is from its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum PodState {
    /// Nobody has deleted it.
    Running,
    /// It has been deleted.
    Terminating,
    /// It was deleted so long ago that a working kubelet would have sent it SIGTERM.
    Overdue,
}

/// A program under `dogwatch wrap`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Operator {
    /// `stopped`, `starting`, `running`, `waiting` behind its own leader election, `unresponsive`,
    /// `suspended` while its permit has lapsed, `stopping`, or `failed` and not yet due to start again.
    pub state: String,
    /// How often it has failed on this replica.
    pub faults: u32,
    /// Why it seems to hang, or else why it failed last, if that was lately.
    pub fault: Option<String>,
    /// What it watches; empty unless it is at work.
    pub watches: Vec<OperatorWatch>,
    /// What keeps it from its work, and no takeover would mend: a sentence for each reason, such as `errors`.
    pub problems: BTreeMap<String, String>,
}

/// Something that a wrapped program watches.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct OperatorWatch {
    /// Such as `pods` or `deployments.apps`.
    pub resource: String,
    /// `None` for all namespaces.
    pub namespace: Option<String>,
}

impl Operator {
    fn of(operator: &protocol::Operator) -> Self {
        let protocol::Operator { state, faults, fault, activity, .. } = operator.clone();
        let watch = |url: &String| {
            let target = Target::parse(url.split('?').next().unwrap_or_default());
            let resource = target.resource();
            OperatorWatch { resource, namespace: Some(target.namespace).filter(|it| !it.is_empty()) }
        };
        let watches: BTreeSet<_> = watch_list::read(operator).iter().map(watch).collect();
        Self { state, faults, fault, watches: watches.into_iter().collect(), problems: activity.problems }
    }
}

/// One shard.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Shard {
    /// Its number; see [`shard_of`](crate::shard_of).
    pub index: u16,
    /// False if no listed namespace belongs to it, so that it needs no holder.
    pub in_scope: bool,
    /// The identity that holds it.
    pub holder: Option<String>,
    /// The other live replicas that keep it cached, or are about to.
    pub standbys: Vec<Standby>,
    /// It has a holder, which is not live.
    pub expired: bool,
    /// It has faults, and no replica does better.
    pub quarantined: bool,
    /// What its holder cannot prove; at most 16.
    pub faults: Vec<Fault>,
    /// How often it has been acquired.
    pub transitions: i32,
    /// The move that made its holder, or the one under way.
    pub last_move: Option<Move>,
}

/// A replica that stands by for a shard.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Standby {
    /// Its name in the ring.
    pub identity: String,
    /// It could take the shard over without a LIST.
    pub ready: bool,
    /// `waiting` for its turn to list, `filling`, `ready`, `unproven`, or `failing` for so long that
    /// another takes its place.
    pub state: String,
}

/// A shard's change of holder.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Move {
    /// The identity that held it before.
    pub from: Option<String>,
    /// The identity that took it, or is about to.
    pub to: Option<String>,
    /// `fault`, `drain`, `rebalance`, `expired` or `vacant`.
    pub reason: String,
    /// More about the reason; may be empty.
    pub detail: String,
    /// When, by the clock of the replica that wrote it.
    pub at: Option<Timestamp>,
}

/// Something that a replica cannot do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Fault {
    /// `list`, `watch`, the verb of a write, `reach` for the way to a pod, or `reconcile` for a controller's loop.
    pub verb: String,
    /// Such as `pods` or `notebooks.kubeflow.org/status`; for a loop, the controller's name.
    pub resource: String,
    /// `None` for all namespaces.
    pub namespace: Option<String>,
    /// Such as `403 Forbidden`.
    pub cause: String,
    /// False for an auxiliary feed, whose failure pauses nothing.
    pub essential: bool,
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        protocol::word_fault(out, &self.verb, &self.resource, self.namespace.as_deref(), &self.cause)
    }
}

impl Fault {
    pub(crate) fn of(fault: &protocol::Fault) -> Self {
        Self {
            verb: fault.verb().into(),
            resource: fault.check.resource.clone(),
            namespace: fault.check.namespace.clone(),
            cause: fault.cause.clone(),
            essential: fault.essential,
        }
    }
}

/// The rings in `namespace`, or in the whole cluster.
///
/// # Errors
/// If the Leases cannot be listed within 15 seconds.
pub async fn rings(client: &Client, namespace: Option<&str>) -> kube::Result<Vec<RingName>> {
    let leases = ring_leases(client, namespace).await?;
    let name = |lease: &Lease| {
        Some(RingName { namespace: lease.namespace()?, name: format::ring_of(lease)?.to_owned() })
    };
    Ok(leases.iter().filter_map(|listed| name(&listed.lease)).collect::<BTreeSet<_>>().into_iter().collect())
}

/// The state of one ring.
///
/// # Errors
/// If its Leases cannot be listed within 15 seconds.
pub async fn status(client: &Client, namespace: &str, ring: &str) -> kube::Result<RingStatus> {
    let leases = ring_leases(client, Some(namespace)).await?;
    let damaged = leases.iter().filter(|it| it.is_damaged && format::ring_of(&it.lease) == Some(ring));
    let damaged_leases = damaged.map(|it| it.lease.name_any()).collect();
    let leases: Vec<_> = leases.into_iter().map(|it| it.lease).collect();
    Ok(RingStatus { damaged_leases, ..describe(namespace, ring, &leases, Timestamp::now()) })
}

/// Asks a replica to hand its shards to the others and take no share, or takes that back. It keeps
/// what no other replica can serve.
///
/// # Errors
/// With 404 if the ring has no such member, or if its Lease cannot be patched within 15 seconds.
pub async fn set_draining(
    client: &Client,
    namespace: &str,
    ring: &str,
    identity: &str,
    draining: bool,
) -> kube::Result<()> {
    let name = in_path(&format::name(ring, &LeaseId::Member(identity.to_owned())));
    let patch =
        Patch::Merge(json!({"metadata": {"annotations": {format::DRAIN: draining.then_some("true")}}}));
    let request = leases(Some(namespace)).patch(&name, &PatchParams::default(), &patch);
    in_time(client.request_text(request.map_err(kube::Error::BuildRequest)?)).await.map(drop)
}

/// What one stored version of a Lease says of its ring. The testbed reads a ring's history from these.
#[cfg(feature = "testbed")]
#[derive(Debug)]
pub(crate) struct LeaseClaims {
    pub(crate) ring: RingName,
    pub(crate) revision: u64,
    pub(crate) shard_count: Option<u16>,
    /// The process that it names, the shards that it claims for that, and for how long.
    pub(crate) holder: String,
    pub(crate) shards: BTreeSet<u16>,
    pub(crate) permit: std::time::Duration,
}

#[cfg(feature = "testbed")]
impl LeaseClaims {
    /// `None` for anything but a Lease of a ring that can be read.
    pub(crate) fn of(object: &serde_json::Value) -> Option<Self> {
        let Listed { lease, .. } = Listed::deserialize(object).ok()?;
        let ring = RingName { namespace: lease.namespace()?, name: format::ring_of(&lease)?.to_owned() };
        let (id, stored) = format::decode(&ring.name, &lease)?;
        let (shard_count, shards, permit) = match (stored.record, id) {
            (Record::Config(config), _) => (config.shards, BTreeSet::new(), secs(0)),
            (Record::FormerShard(it), LeaseId::FormerShard(shard)) => {
                (None, it.holder.iter().map(|_| shard).collect(), it.duration)
            }
            (Record::Member(member), _) if member.is_former => (None, BTreeSet::new(), secs(0)),
            (Record::Member(it), _) => {
                (Some(it.profile.count), it.claims().collect(), it.beat.as_ref()?.permit())
            }
            _ => return None,
        };
        let holder = format::holder(&lease).unwrap_or_default().to_owned();
        Some(Self { ring, revision: stored.version.revision, shard_count, holder, shards, permit })
    }
}

async fn ring_leases(client: &Client, namespace: Option<&str>) -> kube::Result<Vec<Listed>> {
    let request = leases(namespace).list(&ListParams::default().labels(format::RING_LABEL));
    Ok(in_time(client.request::<Listing>(request.map_err(kube::Error::BuildRequest)?)).await?.items)
}

/// Not an `Api`, which fails on a whole list for one Lease that it cannot decode.
fn leases(namespace: Option<&str>) -> kube::core::Request {
    kube::core::Request::new(api::path(namespace.map(in_path).as_deref()))
}

/// kube puts names into paths as they are.
fn in_path(name: &str) -> String {
    form_urlencoded::byte_serialize(name.as_bytes()).collect()
}

async fn in_time<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    let too_late = |_| kube::Error::Service("the API server did not answer within 15 seconds".into());
    tokio::time::timeout(secs(15), request).await.map_err(too_late)?
}

pub(crate) fn describe(namespace: &str, ring: &str, leases: &[Lease], now: Timestamp) -> RingStatus {
    let decoded = leases.iter().filter_map(|lease| Some((format::decode(ring, lease)?, lease)));
    let records: BTreeMap<_, _> = decoded.map(|((id, stored), lease)| (id, (stored.record, lease))).collect();
    let renewed = |lease: &Lease| Some(lease.spec.as_ref()?.renew_time.as_ref()?.0);
    let is_live = |lease: &Lease, duration| {
        renewed(lease).and_then(|at| at.checked_add(duration).ok()).is_some_and(|end| now < end)
    };
    let stored = records.iter().filter_map(|entry| match entry {
        (LeaseId::Member(identity), (Record::Member(record), lease)) => Some((identity, (&**record, *lease))),
        _ => None,
    });
    let stored: BTreeMap<_, _> = stored.collect();
    let config = match records.get(&LeaseId::Config) {
        Some((Record::Config(config), _)) => config.clone(),
        _ => protocol::Config::default(),
    };
    let (shard_count, map) = (config.shards.unwrap_or(0), config.map.unwrap_or_default());
    let profiles = || stored.values().map(|(record, _)| &record.profile);

    // A shard changes hands when the last holder's claim goes, which is after the map has named the next.
    let holder_of = |index| {
        if let Some((Record::FormerShard(shard), lease)) = records.get(&LeaseId::FormerShard(index)) {
            return Some((shard.holder.as_ref()?, is_live(lease, shard.duration)));
        }
        let claims =
            |it: &MemberRecord| it.profile.count == shard_count && it.claims().any(|claim| claim == index);
        let claimants = stored.values().filter(|(record, _)| claims(record));
        let (record, lease) =
            claimants.min_by_key(|(record, _)| map.holder(index) == Some(&record.holder))?;
        Some((&record.holder, is_live(lease, record.duration)))
    };
    let holders: Vec<_> = (0..shard_count).map(holder_of).collect();

    let members = stored.iter().map(|(&identity, &(record, lease))| {
        let held =
            (0..).zip(&holders).filter(|(_, it)| it.is_some_and(|(holder, _)| *holder == record.holder));
        Member {
            identity: identity.clone(),
            version: record.profile.version.clone(),
            live: is_live(lease, record.duration) && record.beat.as_ref().is_none_or(|beat| !beat.is_fenced),
            eligible: record.standing.eligible,
            draining: record.is_draining(),
            shards: held.map(|(index, _)| index).collect(),
            polls: record.standing.polls,
            deadlines_void: record.standing.deadlines_void,
            standbys_wanted: record.profile.standbys,
            zone: record.profile.location.zone.clone(),
            node: record.profile.location.node.clone(),
            pod: None,
            namespaces: record.profile.namespaces.clone(),
            namespace_selector: record.profile.selector.clone(),
            faults: record.standing.faults.iter().map(Fault::of).collect(),
            crash_loop: (record.standing.crashes.map(u8::from))
                .filter(|&crashes| crashes >= protocol::CRASH_LOOP && !record.standing.eligible),
            renewed: renewed(lease),
            joined: lease.metadata.creation_timestamp.as_ref().map(|time| time.0),
            shared_identity: Some(identity_of(&record.holder).to_owned())
                .filter(|given| given != identity && stored.contains_key(given)),
            controllers: record.profile.controllers.iter().cloned().collect(),
            unsharded: record.profile.unsharded.iter().cloned().collect(),
            dropped_relation: record.failing.dropped_relation.clone(),
            lease_period_seconds: record.period().as_secs(),
            latency_seconds: record.latency.worst().as_secs_f64(),
            failing_objects: record.failing.objects,
            oldest_wait_seconds: record.failing.oldest_wait.unwrap_or(0),
            operator: record.operator.as_deref().map(Operator::of),
            failing_example: Some(record.failing.example.clone()).filter(|example| !example.is_empty()),
        }
    });
    let members: Vec<_> = members.collect();
    let live = || stored.values().zip(&members).filter(|(_, it)| it.live).map(|(it, _)| it.0);
    let latency = live().map(|record| record.latency).reduce(Latency::shared_with).filter(|it| it.is_slow());
    let period = live().map(|record| record.period()).min();
    let slowness =
        latency.zip(period).map(|(latency, period)| Slowness::of(Timing { latency, ..Timing::new(period) }));
    // A process that shares its identity goes by the name of its member Lease.
    let identity = |holder: &Holder| {
        let member = stored.iter().find(|(_, (record, _))| record.holder == *holder);
        member.map_or_else(|| identity_of(holder).to_owned(), |(&name, _)| name.clone())
    };
    let shards = (0..).zip(&holders).map(|(index, held)| {
        let (holder, missing) = (held.map(|(holder, _)| holder), Assignment::default());
        let assignment = map.shards.get(usize::from(index)).unwrap_or(&missing);
        let trouble =
            stored.values().find(|(it, _)| Some(&it.holder) == holder).and_then(|(it, _)| it.trouble(index));
        let standbys = live().filter(|record| Some(&record.holder) != holder).filter_map(|record| {
            let state = record.standby_for(index)?;
            let (identity, ready) = (identity(&record.holder), state == StandbyState::Ready);
            Some(Standby { identity, ready, state: state.as_str().into() })
        });
        Shard {
            index,
            standbys: standbys.collect(),
            in_scope: stored.is_empty() || profiles().any(|profile| profile.shards.contains(&index)),
            holder: holder.map(identity),
            expired: held.is_some_and(|(_, is_live)| !is_live),
            quarantined: trouble.is_some_and(|trouble| trouble.stage == Stage::Quarantined),
            faults: trouble.iter().flat_map(|trouble| &trouble.faults).map(Fault::of).collect(),
            transitions: assignment.transitions,
            last_move: assignment.last_move.as_ref().map(|last| Move {
                from: last.from.clone(),
                to: assignment.holder.as_ref().map(identity),
                reason: last.reason.as_str().to_owned(),
                detail: last.detail.clone(),
                at: last.at,
            }),
        }
    });
    let shards = shards.collect();
    let namespaces: BTreeSet<_> = profiles().flat_map(|profile| profile.namespaces.iter().cloned()).collect();
    RingStatus {
        ring: ring.to_owned(),
        namespace: namespace.to_owned(),
        shard_count,
        namespaces: namespaces.into_iter().collect(),
        namespace_selector: profiles().find_map(|profile| profile.selector.clone()),
        shards,
        members,
        slowness,
        damaged_leases: Vec::new(),
    }
}
