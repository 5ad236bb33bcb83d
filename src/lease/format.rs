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
    Config, FormerShard, LEASE_PERIODS, LONGEST_PERMIT, LeaseId, MOST_SHARDS, Map, MemberRecord, Profile,
    Record, Stored, Version, identity_of, revision, secs, twin_name,
};

pub(crate) const PREFIX: &str = "dogwatch.dev/";
pub(crate) const RING_LABEL: &str = "dogwatch.dev/ring";
pub(crate) const DRAIN: &str = "dogwatch.dev/drain";
const FORMAT: u32 = 2;

pub(crate) fn name(ring: &str, id: &LeaseId) -> String {
    match id {
        LeaseId::Config => format!("{ring}-config"),
        LeaseId::FormerShard(shard) => format!("{ring}-shard-{shard:02}"),
        LeaseId::Member(identity) => format!("{ring}-member-{identity}"),
    }
}

fn identify(ring: &str, lease: &Lease) -> Option<LeaseId> {
    let lease_name = lease.metadata.name.as_deref()?;
    let id = match lease_name.strip_prefix(ring)?.strip_prefix('-')?.split_once('-') {
        None => LeaseId::Config,
        Some(("shard", number)) => LeaseId::FormerShard(number.parse().ok()?),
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
    let ObjectMeta { uid, resource_version, .. } = &lease.metadata;
    let uid = uid.as_deref().unwrap_or_default().into();
    Version { uid, revision: revision(resource_version.as_deref().unwrap_or_default()) }
}

pub(crate) fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

pub(crate) fn duration(lease: &Lease) -> Option<Duration> {
    Some(secs(u64::try_from(lease.spec.as_ref()?.lease_duration_seconds?).ok()?))
}

/// `None` if it is no Lease of that ring.
pub(crate) fn decode(ring: &str, lease: &Lease) -> Option<(LeaseId, Stored)> {
    let (id, holder) = (identify(ring, lease)?, holder(lease).map(Arc::from));
    let unstated = if holder.is_some() { *LEASE_PERIODS.end() } else { Duration::ZERO };
    let (duration, format) = (duration(lease).unwrap_or(unstated).min(LONGEST_PERMIT), json(lease, "format"));
    let record = match id {
        _ if format > Some(FORMAT) => Record::Newer(format?),
        LeaseId::Config => {
            let shards = json(lease, "shards").filter(|count| (1..=MOST_SHARDS).contains(count));
            let map =
                json(lease, "map").filter(|map: &Map| shards.map(usize::from) == Some(map.shards.len()));
            Record::Config(Config { shards, map: map.map(Arc::new) })
        }
        LeaseId::FormerShard(_) => Record::FormerShard(FormerShard { holder, duration }),
        LeaseId::Member(ref name) => {
            let (is_former, profile) = (format == Some(1), json::<Profile>(lease, "profile"));
            // Someone copies a Lease, or names another holder on it as one would to move a leader election. A process
            // writes only under its own name, so such a Lease is nobody's, and counts as garbled.
            let holder = holder.filter(|it| is_former || identity_of(it) == name || twin_name(it) == *name);
            let is_whole = holder.is_some() && profile.as_ref().is_some_and(|it| it.count <= MOST_SHARDS);
            Record::Member(Arc::new(MemberRecord {
                holder: holder.unwrap_or_default(),
                duration,
                drain_requested: text(lease, "drain") == Some("true"),
                is_former,
                beat: json(lease, "beat").filter(|_| is_whole),
                profile: profile.unwrap_or_default().into(),
                standing: json(lease, if is_former { "health" } else { "standing" }).unwrap_or_default(),
                troubles: json(lease, "troubles").unwrap_or_default(),
                seen: json(lease, "seen").unwrap_or_default(),
                standby: json(lease, "standby").unwrap_or_default(),
                latency: json(lease, "latency").unwrap_or_default(),
                failing: json(lease, "failing").unwrap_or_default(),
                operator: json(lease, "operator"),
            }))
        }
    };
    Some((id, Stored { version: version(lease), record }))
}

fn text<'a>(lease: &'a Lease, key: &str) -> Option<&'a str> {
    lease.metadata.annotations.as_ref()?.get(&format!("{PREFIX}{key}")).map(String::as_str)
}

fn json<T: DeserializeOwned>(lease: &Lease, key: &str) -> Option<T> {
    serde_json::from_str(text(lease, key)?).ok()
}

/// The Lease that stores `record` in place of the version `expected`. `now` is for people.
pub(crate) fn encode(
    ring: &str,
    id: &LeaseId,
    expected: Option<&Version>,
    record: Option<&Record>,
    now: Timestamp,
) -> Lease {
    fn json<T: Serialize + Default + PartialEq>(value: &T) -> Option<String> {
        serde_json::to_string(value).ok().filter(|_| *value != T::default())
    }
    let mut spec = LeaseSpec { renew_time: Some(MicroTime(now)), ..LeaseSpec::default() };
    let mut annotations = vec![("format", json(&FORMAT))];
    match record {
        Some(Record::Config(config)) => {
            annotations.extend([("shards", json(&config.shards)), ("map", json(&config.map))])
        }
        Some(Record::Member(member)) => {
            spec.holder_identity = Some(member.holder.to_string());
            spec.lease_duration_seconds = i32::try_from(member.duration.as_secs()).ok();
            annotations.extend([
                ("drain", json(&member.drain_requested)),
                ("beat", json(&member.beat)),
                ("profile", json(&member.profile)),
                ("standing", json(&member.standing)),
                ("troubles", json(&member.troubles)),
                ("seen", json(&member.seen)),
                ("standby", json(&member.standby)),
                ("latency", json(&member.latency)),
                ("failing", json(&member.failing)),
                ("operator", json(&member.operator)),
            ]);
        }
        // As a holder of format 1 leaves it. That the shard has been held before makes the next one catch up.
        Some(Record::FormerShard(_)) => {
            (spec.lease_transitions, annotations) = (Some(1), vec![("format", json(&1))])
        }
        Some(Record::Newer(_)) | None => {}
    }
    let annotations =
        annotations.into_iter().filter_map(|(key, value)| Some((format!("{PREFIX}{key}"), value?)));
    let metadata = ObjectMeta {
        name: Some(name(ring, id)),
        uid: expected.map(|version| version.uid.to_string()),
        resource_version: expected.map(|version| version.revision.to_string()),
        labels: Some(BTreeMap::from([(RING_LABEL.to_owned(), ring.to_owned())])),
        annotations: Some(annotations.collect()),
        ..ObjectMeta::default()
    };
    Lease { metadata, spec: Some(spec) }
}
