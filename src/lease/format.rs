//! How records are spelled on Leases. This is a stored format: `tests/fixtures/leases` holds what
//! each release wrote. Reading never fails; what cannot be understood reads as nothing said.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::{
    Change, ConfigRecord, FailingWork, LEASE_PERIODS, LeaseId, MemberRecord, ShardRecord, Snapshot, Stored,
    Version, Write, secs,
};

pub(crate) const PREFIX: &str = "dogwatch.dev/";
pub(crate) const RING_LABEL: &str = "dogwatch.dev/ring";
pub(crate) const DRAIN: &str = "dogwatch.dev/drain";
const FORMAT: &str = "dogwatch.dev/format";
const SHARDS: &str = "dogwatch.dev/shards";
const HEALTH: &str = "dogwatch.dev/health";
const SUCCESSOR: &str = "dogwatch.dev/successor";
const LAST_MOVE: &str = "dogwatch.dev/last-move";
const TRACEPARENT: &str = "dogwatch.dev/traceparent";
const PROFILE: &str = "dogwatch.dev/profile";
const OFFERS: &str = "dogwatch.dev/offers";
const STANDBY: &str = "dogwatch.dev/standby";
const LAST_WRITES: &str = "dogwatch.dev/last-writes";
const LATENCY: &str = "dogwatch.dev/latency";
const FAILING: &str = "dogwatch.dev/failing";
const OPERATOR: &str = "dogwatch.dev/operator";

pub(crate) fn name(ring: &str, id: &LeaseId) -> String {
    match id {
        LeaseId::Config => format!("{ring}-config"),
        LeaseId::Shard(shard) => format!("{ring}-shard-{shard:02}"),
        LeaseId::Member(identity) => format!("{ring}-member-{identity}"),
    }
}

pub(crate) fn identify(ring: &str, lease: &Lease) -> Option<LeaseId> {
    let lease_name = lease.metadata.name.as_deref()?;
    let id = match lease_name.strip_prefix(ring)?.strip_prefix('-')?.split_once('-') {
        None => LeaseId::Config,
        Some(("shard", number)) => LeaseId::Shard(number.parse().ok()?),
        // Ring "a-member" has a Lease whose name would also fit a member of ring "a".
        Some((_, identity)) if ring_of(lease).is_none_or(|label| label == ring) => {
            LeaseId::Member(identity.to_owned())
        }
        Some(_) => return None,
    };
    (name(ring, &id) == lease_name).then_some(id)
}

pub(crate) fn ring_of(lease: &Lease) -> Option<&str> {
    lease.metadata.labels.as_ref()?.get(RING_LABEL).map(String::as_str)
}

pub(crate) fn version(lease: &Lease) -> Version {
    let text = |field: &Option<String>| field.as_deref().unwrap_or_default().into();
    Version { uid: text(&lease.metadata.uid), resource_version: text(&lease.metadata.resource_version) }
}

pub(crate) fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

pub(crate) fn duration(lease: &Lease) -> Option<Duration> {
    Some(secs(u64::try_from(lease.spec.as_ref()?.lease_duration_seconds?).ok()?))
}

/// `period` stands in for a duration that a held Lease does not give.
pub(crate) fn decode(ring: &str, leases: &[Lease], period: Duration) -> Snapshot {
    let mut snapshot = Snapshot::default();
    for lease in leases {
        let holder = holder(lease).map(Arc::from);
        let unstated = if holder.is_some() { period } else { Duration::ZERO };
        // No replica writes more than the longest period, and nobody else may park a shard for good.
        let duration = duration(lease).unwrap_or(unstated).min(*LEASE_PERIODS.end());
        match identify(ring, lease) {
            Some(LeaseId::Config) => {
                let shards =
                    json(lease, SHARDS).filter(|count| (1..=crate::protocol::MOST_SHARDS).contains(count));
                snapshot.config = Some(stored(lease, ConfigRecord { shards }));
            }
            Some(LeaseId::Shard(shard)) => {
                let record = ShardRecord {
                    holder,
                    duration,
                    transitions: lease.spec.as_ref().and_then(|spec| spec.lease_transitions).unwrap_or(0),
                    trouble: json(lease, HEALTH),
                    successor: text(lease, SUCCESSOR).map(Arc::from),
                    last_move: json(lease, LAST_MOVE),
                    traceparent: text(lease, TRACEPARENT).map(str::to_owned),
                    last_writes: json(lease, LAST_WRITES),
                };
                snapshot.shards.insert(shard, stored(lease, record));
            }
            Some(LeaseId::Member(identity)) => {
                let record = MemberRecord {
                    holder: holder.unwrap_or_default(),
                    duration,
                    drain_requested: text(lease, DRAIN) == Some("true"),
                    profile: json(lease, PROFILE).unwrap_or_default(),
                    standing: json(lease, HEALTH).unwrap_or_default(),
                    offers: json(lease, OFFERS).unwrap_or_default(),
                    standby: json(lease, STANDBY).unwrap_or_default(),
                    latency: json(lease, LATENCY).unwrap_or_default(),
                    failing: json(lease, FAILING).unwrap_or_default(),
                    operator: json(lease, OPERATOR),
                };
                snapshot.members.insert(identity, stored(lease, record));
            }
            None => {}
        }
    }
    snapshot
}

fn stored<R>(lease: &Lease, record: R) -> Stored<R> {
    Stored { version: version(lease), record: Arc::new(record) }
}

fn text<'a>(lease: &'a Lease, key: &str) -> Option<&'a str> {
    lease.metadata.annotations.as_ref()?.get(key).map(String::as_str)
}

fn json<T: DeserializeOwned>(lease: &Lease, key: &str) -> Option<T> {
    serde_json::from_str(text(lease, key)?).ok()
}

/// The Lease that `write` stores. `now` is for people; it also makes every renewal a new version.
pub(crate) fn encode(ring: &str, write: &Write, now: Timestamp) -> Lease {
    fn json(value: &impl Serialize) -> Option<String> {
        serde_json::to_string(value).ok()
    }
    let held = |holder: Option<&str>, duration: Duration| LeaseSpec {
        holder_identity: holder.map(str::to_owned),
        lease_duration_seconds: i32::try_from(duration.as_secs()).ok().filter(|&seconds| seconds > 0),
        renew_time: Some(MicroTime(now)),
        ..LeaseSpec::default()
    };
    let (spec, annotations) = match &write.change {
        Change::Config(record) => {
            (LeaseSpec::default(), vec![(SHARDS, record.shards.as_ref().and_then(json))])
        }
        Change::Shard(record) => (
            LeaseSpec {
                acquire_time: record
                    .holder
                    .as_ref()
                    .and(record.last_move.as_ref())
                    .and_then(|it| it.at)
                    .map(MicroTime),
                lease_transitions: Some(record.transitions),
                ..held(record.holder.as_deref(), record.duration)
            },
            vec![
                (HEALTH, record.trouble.as_ref().and_then(json)),
                (SUCCESSOR, record.successor.as_deref().map(str::to_owned)),
                (LAST_MOVE, record.last_move.as_ref().and_then(json)),
                (TRACEPARENT, record.traceparent.clone()),
                (LAST_WRITES, record.last_writes.as_ref().and_then(json)),
            ],
        ),
        Change::Member(record) => (
            held(Some(&record.holder), record.duration),
            vec![
                (DRAIN, record.drain_requested.then(|| "true".to_owned())),
                (PROFILE, json(&record.profile)),
                (HEALTH, json(&record.standing)),
                (OFFERS, json(&record.offers).filter(|_| !record.offers.is_empty())),
                (STANDBY, json(&record.standby).filter(|_| !record.standby.is_empty())),
                (LATENCY, json(&record.latency).filter(|_| record.latency.is_slow())),
                (FAILING, json(&record.failing).filter(|_| record.failing != FailingWork::default())),
                (OPERATOR, record.operator.as_ref().and_then(json)),
            ],
        ),
        Change::Delete => Default::default(),
    };
    let annotations = annotations.into_iter().chain([(FORMAT, Some("1".to_owned()))]);
    let metadata = ObjectMeta {
        name: Some(name(ring, &write.id)),
        uid: write.expected.as_ref().map(|version| version.uid.to_string()),
        resource_version: write.expected.as_ref().map(|version| version.resource_version.to_string()),
        labels: Some(BTreeMap::from([(RING_LABEL.to_owned(), ring.to_owned())])),
        annotations: Some(annotations.filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()),
        ..ObjectMeta::default()
    };
    Lease { metadata, spec: Some(spec) }
}
