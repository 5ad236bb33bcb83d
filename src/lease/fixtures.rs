//! The stored format against what earlier releases wrote. Fixtures are added, never edited.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::Value;

use super::format::{decode, encode};
use crate::inspect::describe;
use crate::protocol::*;

const FORMAT_1: &str = include_str!("../../tests/fixtures/leases/format-1.json");
const FORMAT_1_LATENCY: &str = include_str!("../../tests/fixtures/leases/format-1-latency.json");
const FORMAT_1_STANDBYS: &str = include_str!("../../tests/fixtures/leases/format-1-standbys.json");
const FORMAT_2: &str = include_str!("../../tests/fixtures/leases/format-2.json");

fn leases(fixture: &str) -> Vec<Lease> {
    serde_json::from_str(fixture).unwrap()
}

fn written_at() -> Timestamp {
    "2026-12-25T10:00:00Z".parse().unwrap()
}

fn read(leases: &[Lease]) -> Vec<Record> {
    leases.iter().map(|lease| decode("ring", lease).unwrap().1.record).collect()
}

fn member(record: &Record) -> &MemberRecord {
    let Record::Member(member) = record else { panic!("{record:?}") };
    member
}

/// What the fixture of format 2 means. Every field is set somewhere.
fn meaning() -> [Record; 2] {
    use StandbyState::{Failing, Filling, Ready, Unproven, Waiting};
    let holder: Holder = "a_00000000000000aa".into();
    let traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01".to_owned();
    let (verb, resource, namespace) = ("watch".into(), "pods".into(), Some("team-a".into()));
    let check =
        Arc::new(Check { verb, resource, namespace, selector: "notebook-name".into(), name: "x".into() });
    let faults = vec![Fault {
        check,
        essential: true,
        listing: true,
        symptom: Symptom::Certain,
        cause: "403 Forbidden".into(),
    }];
    let cause = Move::new(Some(&"b_1".into()), Reason::Expired, "why");
    let last_move = Some(Move { at: Some(written_at()), traceparent: Some(traceparent.clone()), ..cause });
    let map = Map {
        shards: vec![
            Assignment { holder: Some(holder.clone()), transitions: 4, last_move },
            Assignment::default(),
        ],
        seats: [(holder.clone(), Seat { lease: "a".into(), longest_seconds: 15 })].into(),
    };
    let profile = Profile {
        version: "0.2.0".into(),
        count: 2,
        asked_count: Some(3),
        shards: [0, 1].into(),
        namespaces: vec!["team-a".into()],
        selector: Some("tier=a".into()),
        controllers: ["notebook".into(), "tenant".into()].into(),
        unsharded: ["tenant".into()].into(),
        has_singleton: true,
        period_seconds: Some(15),
        standbys: 1,
        location: Location { zone: Some("zone-a".into()), node: Some("node-1".into()) },
    };
    let mut written = CatchUp::default();
    written.note("pods", 812, Moment(secs(1)));
    let (eligible, leaving, absent, polls, deadlines_void) = [true; 5].into();
    let (challenges, crashes) = ([("b_1".into(), 9)].into(), std::num::NonZeroU8::new(2));
    let (score, traceparents) = (Score { essential: 1, auxiliary: 2 }, [(0, traceparent)].into());
    let (state, fault, watches) = ("running".into(), Some("why".into()), vec!["/api/v1/pods?".into()]);
    let member = MemberRecord {
        holder,
        duration: secs(15),
        drain_requested: true,
        is_former: false,
        beat: Some(Beat {
            number: 7,
            permit_ms: 2000,
            claims: [0].into(),
            written: Some(written.told(Moment(secs(2)))),
            succeeds: None,
            is_fenced: false,
        }),
        profile: Arc::new(profile),
        standing: Standing {
            eligible,
            leaving,
            absent,
            polls,
            deadlines_void,
            challenges,
            faults: faults.clone(),
            crashes,
        },
        troubles: vec![Trouble {
            shards: [0].into(),
            score,
            stage: Stage::Quarantined,
            faults,
            traceparents,
        }],
        seen: [(u64::MAX, 811)].into(),
        standby: (1..).zip([Waiting, Filling, Ready, Unproven, Failing]).collect(),
        latency: Latency::new(millis(750), secs(8), true),
        failing: FailingWork {
            objects: 2,
            example: "x".into(),
            oldest_wait: Some(90),
            dropped_relation: Some("why".into()),
        },
        operator: Some(Operator { state, faults: 2, fault, watches, ..Default::default() }.into()),
    };
    [Record::Config(Config { shards: Some(2), map: Some(map.into()) }), Record::Member(member.into())]
}

#[test]
fn format_2_is_what_is_written_and_is_read_whole() {
    let ids = [LeaseId::Config, LeaseId::Member("a".into())];
    let write = |(id, record)| encode("ring", id, None, Some(&record), written_at());
    let written: Vec<_> = ids.iter().zip(meaning()).map(write).collect();
    assert!(written == leases(FORMAT_2), "{}", serde_json::to_string(&written).unwrap());
    assert_eq!(read(&leases(FORMAT_2)), meaning());
}

#[test]
fn format_1_gives_its_shard_count_its_holders_and_its_members() {
    let [config, held, released, a] = &read(&leases(FORMAT_1))[..] else { panic!("not four Leases") };
    let holder = Some("a_00000000000000aa".into());
    assert_eq!(*config, Record::Config(Config { shards: Some(2), map: None }));
    assert_eq!(*held, Record::FormerShard(FormerShard { holder, duration: secs(9) }));
    assert_eq!(*released, Record::FormerShard(FormerShard::default()));
    let a = member(a);
    assert!(a.is_former && a.beat.is_none() && a.drain_requested && a.standing.eligible, "{a:?}");
    assert_eq!((&*a.profile.version, &a.profile.shards), ("0.1.0", &[0, 1].into()));

    let slow = read(&[serde_json::from_str(FORMAT_1_LATENCY).unwrap()]);
    assert_eq!((member(&slow[0]).latency.worst(), member(&slow[0]).failing.objects), (secs(8), 2));
    let standbys = read(&leases(FORMAT_1_STANDBYS));
    assert_eq!(member(&standbys[1]).standby_for(2), Some(StandbyState::Ready));
}

fn with_annotations(change: impl Fn(&str, &mut String)) -> Vec<Lease> {
    let mut leases = leases(FORMAT_2);
    let annotations = leases.iter_mut().flat_map(|lease| lease.metadata.annotations.as_mut().unwrap());
    annotations.for_each(|(key, value)| change(key, value));
    leases
}

#[test]
fn what_a_later_release_adds_is_passed_over_and_a_later_format_is_not_read() {
    let leases = with_annotations(|key, value| {
        if matches!(serde_json::from_str(value), Ok(Value::Object(_)))
            && !key.ends_with("/seen")
            && !key.ends_with("/standby")
        {
            *value = value.replacen('{', r#"{"novel":[1],"#, 1);
        }
    });
    assert_eq!(read(&leases), meaning());
    assert_eq!(serde_json::from_str::<StandbyState>(r#""novel""#).unwrap(), StandbyState::Unproven);
    assert_eq!(serde_json::from_str::<Reason>(r#""novel""#).unwrap(), Reason::Vacant);
    let later = with_annotations(|key, value| {
        *value = if key.ends_with("/format") { "3".into() } else { value.clone() }
    });
    assert_eq!(read(&later), [Record::Newer(3), Record::Newer(3)]);
}

/// A Lease without a beat counts as missing, so its seat is waited out.
#[test]
fn garbage_is_never_taken_for_a_beat_without_claims_and_parks_no_shard() {
    for garbage in ["", "{", "null", "-1", "99999", "[1]", "{\"faults\":7}", "\u{0}"] {
        let leases = with_annotations(|key, value| {
            *value = if key.ends_with("/format") { "2" } else { garbage }.into()
        });
        let records = read(&leases);
        assert_eq!(records[0], Record::Config(Config::default()), "{garbage}");
        assert!(member(&records[1]).beat.is_none() && !member(&records[1]).drain_requested, "{garbage}");
    }
    assert_eq!(Beat { permit_ms: u64::MAX, ..Beat::default() }.permit(), secs(300));
}

#[test]
fn a_member_lease_counts_only_under_its_holders_name() {
    let read_as = |name: &str| {
        let mut lease = leases(FORMAT_2).remove(1);
        lease.metadata.name = Some(format!("ring-member-{name}"));
        let record = read(&[lease]).remove(0);
        (member(&record).beat.is_some(), member(&record).holder.is_empty())
    };
    assert_eq!(["a", "a-00000000000000aa"].map(read_as), [(true, false); 2]);
    assert_eq!(["a-copy", "b"].map(read_as), [(false, true); 2]);
}

#[test]
fn status_reads_both_formats() {
    for (fixture, lasts) in [(FORMAT_1, 9), (FORMAT_2, 15)] {
        let status =
            |seconds_later| describe("ns", "ring", &leases(fixture), written_at() + secs(seconds_later));
        let [held, released] = &status(lasts - 1).shards[..] else { panic!("not two shards") };
        assert_eq!((held.holder.as_deref(), held.expired, &released.holder), (Some("a"), false, &None));
        assert_eq!(
            (status(lasts).shards[0].expired, status(14).members[0].live, status(15).members[0].live),
            (true, true, false)
        );
    }
    let held = &describe("ns", "ring", &leases(FORMAT_2), written_at()).shards[0];
    assert_eq!(
        (held.quarantined, &*held.faults[0].to_string()),
        (true, "list pods in team-a: 403 Forbidden")
    );
    assert_eq!(held.last_move.as_ref().unwrap().to.as_deref(), Some("a"));
}
