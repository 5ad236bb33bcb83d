//! The stored format against what earlier releases wrote. Fixtures are added, never edited.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::Value;

use super::format::{decode, encode};
use crate::protocol::*;

const FORMAT_1: &str = include_str!("../../tests/fixtures/leases/format-1.json");
const FORMAT_1_LATENCY: &str = include_str!("../../tests/fixtures/leases/format-1-latency.json");
const FORMAT_1_STANDBYS: &str = include_str!("../../tests/fixtures/leases/format-1-standbys.json");

fn leases() -> Vec<Lease> {
    serde_json::from_str(FORMAT_1).unwrap()
}

fn written_at() -> Timestamp {
    "2026-12-25T10:00:00Z".parse().unwrap()
}

/// What the fixture means. Every field is set somewhere.
fn meaning() -> (ConfigRecord, [ShardRecord; 2], MemberRecord) {
    let holder: Holder = "a_00000000000000aa".into();
    let traceparent = Some("00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01".to_owned());
    let check = Check {
        verb: "watch".into(),
        resource: "pods".into(),
        namespace: Some("team-a".into()),
        selector: "notebook-name".into(),
        ..Check::default()
    };
    let faults =
        vec![Fault { check: Arc::new(check), essential: true, listing: true, cause: "403 Forbidden".into() }];
    let score = Score { essential: 1, auxiliary: 2 };
    let moved =
        |reason| Some(Move { from: Some("b".into()), reason, detail: "why".into(), at: Some(written_at()) });
    let held = ShardRecord {
        holder: Some(holder.clone()),
        duration: secs(9),
        transitions: 4,
        trouble: Some(Trouble { score, quarantined: true, faults: faults.clone() }),
        successor: None,
        last_move: moved(Reason::Expired),
        traceparent: traceparent.clone(),
        last_writes: None,
    };
    let released = ShardRecord {
        transitions: 1,
        successor: Some(holder.clone()),
        last_move: moved(Reason::Fault),
        ..Default::default()
    };
    let profile = Profile {
        version: "0.1.0".into(),
        shards: [0, 1].into(),
        namespaces: vec!["team-a".into()],
        selector: Some("tier=a".into()),
        ..Profile::default()
    };
    let member = MemberRecord {
        holder,
        duration: secs(15),
        drain_requested: true,
        profile: Arc::new(profile),
        standing: Standing { eligible: true, leaving: true, faults, crashes: None },
        offers: BTreeMap::from([(1, Offer { score, ready: true, traceparent })]),
        ..MemberRecord::default()
    };
    (ConfigRecord { shards: Some(2) }, [held, released], member)
}

fn read(leases: &[Lease]) -> (ConfigRecord, [ShardRecord; 2], MemberRecord) {
    let Snapshot { config, shards, members, .. } = decode("ring", leases, secs(15));
    let shard = |index| ShardRecord::clone(&shards[&index].record);
    (
        ConfigRecord::clone(&config.unwrap().record),
        [shard(0), shard(1)],
        MemberRecord::clone(&members["a"].record),
    )
}

#[test]
fn format_1_is_read_whole() {
    assert_eq!(read(&leases()), meaning());
}

#[test]
fn format_1_is_what_is_written() {
    let (config, [held, released], member) = meaning();
    let written = [
        (LeaseId::Config, Change::Config(config.into())),
        (LeaseId::Shard(0), Change::Shard(held.into())),
        (LeaseId::Shard(1), Change::Shard(released.into())),
        (LeaseId::Member("a".into()), Change::Member(member.into())),
    ];
    let expected = Some(Version { uid: "u".into(), resource_version: "7".into() });
    let written = written
        .map(|(id, change)| encode("ring", &Write { id, expected: expected.clone(), change }, written_at()));
    assert_eq!(written.as_slice(), leases());
}

#[test]
fn what_a_slow_member_adds_to_format_1_is_written_and_read() {
    let lease: Lease = serde_json::from_str(FORMAT_1_LATENCY).unwrap();
    let check = Check { verb: "patch".into(), resource: "pods".into(), name: "x".into(), ..Check::default() };
    let faults = vec![Fault { check: check.into(), essential: true, ..Fault::default() }];
    let profile =
        Profile { controllers: ["notebook".into()].into(), period_seconds: Some(15), ..Profile::default() };
    let member = MemberRecord {
        holder: "a_1".into(),
        duration: secs(53),
        profile: profile.into(),
        standing: Standing { faults, ..Standing::default() },
        latency: Latency::new(millis(750), secs(8), true),
        failing: FailingWork { objects: 2, example: "notebook team-a/x".into(), ..FailingWork::default() },
        ..MemberRecord::default()
    };
    assert_eq!(*decode("ring", std::slice::from_ref(&lease), secs(15)).members["a"].record, member);
    let write =
        Write { id: LeaseId::Member("a".into()), expected: None, change: Change::Member(member.into()) };
    assert_eq!(encode("ring", &write, written_at()), lease);
}

#[test]
fn what_standbys_add_to_format_1_is_written_and_read() {
    use StandbyState::{Failing, Filling, Ready, Unproven, Waiting};
    let leases: Vec<Lease> = serde_json::from_str(FORMAT_1_STANDBYS).unwrap();
    let written = |revision, unknown| crate::protocol::LastWrite { revision, unknown };
    let last_writes =
        Some([("pods".into(), written(0, true)), ("statefulsets.apps".into(), written(812, false))].into());
    let released = ShardRecord { transitions: 3, last_writes, ..ShardRecord::default() };
    let location = Location { zone: Some("zone-a".into()), node: Some("node-1".into()) };
    let member = MemberRecord {
        holder: "a_1".into(),
        duration: secs(15),
        profile: Profile { standbys: 1, location, ..Profile::default() }.into(),
        standby: (0..).zip([Waiting, Filling, Ready, Unproven, Failing]).collect(),
        ..MemberRecord::default()
    };
    let snapshot = decode("ring", &leases, secs(15));
    assert_eq!((&*snapshot.shards[&0].record, &*snapshot.members["a"].record), (&released, &member));
    let written = [
        (LeaseId::Shard(0), Change::Shard(released.into())),
        (LeaseId::Member("a".into()), Change::Member(member.into())),
    ];
    let written =
        written.map(|(id, change)| encode("ring", &Write { id, expected: None, change }, written_at()));
    assert_eq!(written.as_slice(), leases);
    assert_eq!(serde_json::from_str::<StandbyState>(r#""novel""#).unwrap(), Unproven);
}

#[test]
fn the_oldest_wait_is_stored_beside_the_failing_objects() {
    let failing = FailingWork { oldest_wait: Some(90), ..FailingWork::default() };
    let member = MemberRecord { failing: failing.clone(), ..MemberRecord::default() };
    let write =
        Write { id: LeaseId::Member("a".into()), expected: None, change: Change::Member(member.into()) };
    let lease = encode("ring", &write, written_at());
    let stored = &lease.metadata.annotations.as_ref().unwrap()["dogwatch.dev/failing"];
    assert_eq!(stored, r#"{"objects":0,"example":"","oldestWaitSeconds":90}"#);
    assert_eq!(decode("ring", &[lease], secs(15)).members["a"].record.failing, failing);
}

#[test]
fn a_wrapped_operator_is_stored_in_an_annotation_of_its_own() {
    let (state, fault, watches) = ("running".into(), Some("why".into()), vec!["/api/v1/pods?".into()]);
    let operator = crate::protocol::Operator { state, faults: 2, fault, watches, ..Default::default() };
    let member = MemberRecord { operator: Some(operator.into()), ..MemberRecord::default() };
    let change = Change::Member(member.clone().into());
    let lease =
        encode("ring", &Write { id: LeaseId::Member("a".into()), expected: None, change }, written_at());
    let stored = &lease.metadata.annotations.as_ref().unwrap()["dogwatch.dev/operator"];
    assert_eq!(stored, r#"{"state":"running","faults":2,"fault":"why","watches":["/api/v1/pods?"]}"#);
    assert_eq!(decode("ring", &[lease], secs(15)).members["a"].record.operator, member.operator);
}

#[test]
fn unsharded_controllers_and_a_dropped_relation_are_stored_beside_what_was_there() {
    let failing = FailingWork { dropped_relation: Some("why".into()), ..FailingWork::default() };
    let profile = Profile { unsharded: ["tenant".into()].into(), ..Profile::default() };
    let member = MemberRecord { failing, profile: profile.into(), ..MemberRecord::default() };
    let change = Change::Member(member.clone().into());
    let lease =
        encode("ring", &Write { id: LeaseId::Member("a".into()), expected: None, change }, written_at());
    let stored = lease.metadata.annotations.as_ref().unwrap();
    assert_eq!(stored["dogwatch.dev/failing"], r#"{"objects":0,"example":"","droppedRelation":"why"}"#);
    assert_eq!(stored["dogwatch.dev/profile"], r#"{"version":"","shards":[],"unsharded":["tenant"]}"#);
    let read = &decode("ring", &[lease], secs(15)).members["a"].record;
    assert_eq!((&read.failing, &read.profile), (&member.failing, &member.profile));
}

fn with_annotations(change: impl Fn(&str, &mut String)) -> Vec<Lease> {
    let mut leases = leases();
    let annotations = leases.iter_mut().flat_map(|lease| lease.metadata.annotations.as_mut().unwrap());
    annotations.for_each(|(key, value)| change(key, value));
    leases
}

#[test]
fn what_a_later_release_adds_is_passed_over() {
    let leases = with_annotations(|key, value| match serde_json::from_str(value) {
        _ if key.ends_with("/format") => *value = "2".into(),
        Ok(Value::Object(_)) if !key.ends_with("/offers") => {
            *value = value.replacen('{', r#"{"novel":[1],"#, 1).replace("expired", "novel")
        }
        _ => {}
    });
    let mut expected = meaning();
    expected.1[0].last_move.as_mut().unwrap().reason = Reason::Vacant;
    assert_eq!(read(&leases), expected);
}

#[test]
fn garbage_never_hides_a_holder_or_parks_a_shard() {
    for garbage in ["", "{", "null", "-1", "99999", "[1]", "{\"faults\":7}", "\u{0}"] {
        let mut leases = with_annotations(|_, value| *value = garbage.into());
        leases[1].spec.as_mut().unwrap().lease_duration_seconds = Some(i32::MAX);
        let (config, [held, _], member) = read(&leases);
        assert_eq!(
            (config.shards, held.holder, held.duration),
            (None, Some(member.holder), secs(300)),
            "{garbage}"
        );
        assert!(held.trouble.is_none() && member.offers.is_empty() && !member.drain_requested, "{garbage}");
    }
}

#[test]
fn status_reads_the_fixture() {
    let status =
        |seconds_later| crate::inspect::describe("ns", "ring", &leases(), written_at() + secs(seconds_later));
    let [held, released] = &status(8).shards[..] else { panic!("not two shards") };
    assert_eq!((held.holder.as_deref(), held.expired, held.quarantined), (Some("a"), false, true));
    assert_eq!(held.faults[0].to_string(), "list pods in team-a: 403 Forbidden");
    assert_eq!(
        (released.holder.as_deref(), released.last_move.as_ref().unwrap().to.as_deref()),
        (None, Some("a"))
    );
    assert_eq!(
        (status(9).shards[0].expired, status(14).members[0].live, status(15).members[0].live),
        (true, true, false)
    );
}
