//! Standbys take the LIST out of a takeover, and are filled again afterwards.

use std::collections::BTreeSet;

use dogwatch::testbed::{AuditEntry, ControlPlane, Fault, Requests, Rights};
use jiff::Timestamp;
use serde_json::Value;

use crate::common::{equal, eventually, install_crds, throughout, within};
use crate::rig::{
    Chore, Fleet, Incident, L, SHARDS, Scope, Work, first_hit, secs, sender, strike_watches, watches_closed,
};

fn lists() -> Requests {
    Requests::lists().except_leases()
}

async fn fleet_with_audited_reads(scope: Scope) -> Fleet {
    let fleet = Fleet::prepare_on(ControlPlane::builder().audit_reads(), scope, 0..SHARDS).await;
    fleet.serve(3, &["--standbys=1"]).await
}

fn lists_since(fleet: &Fleet, since: Timestamp) -> Vec<AuditEntry> {
    let mut found = fleet.plane.audit(lists()).unwrap();
    found.retain(|it| it.received >= since && sender(it).is_some());
    found
}

/// In listed scope, a replica that tries another's failing feed asks for one object, to get a version.
fn is_probe(list: &AuditEntry) -> bool {
    !list.namespace.is_empty() && list.uri.split(['?', '&']).any(|it| it == "limit=1")
}

/// Each of the victim's shards goes to its standby, which serves it before anyone has listed anything.
async fn expect_takeover_without_list(
    incident: &Incident<'_>,
    standbys: &[String],
    struck: Timestamp,
    bound: u64,
) {
    let fleet = incident.fleet;
    incident.expect_takeover(struck, secs(bound)).await;
    let ledger = fleet.ledger();
    let (mut served, lists) = (struck, lists_since(fleet, incident.began));
    for (&shard, namespace) in incident.shards.iter().zip(&incident.namespaces) {
        let standby = &*standbys[usize::from(shard)];
        assert_eq!(ledger.holder(shard), Some(standby), "the holder of shard {shard}");
        let is_its = |it: &&AuditEntry| {
            it.received >= struck && it.namespace == *namespace && sender(it) == Some(standby)
        };
        served = served.max(ledger.writes.iter().find(is_its).unwrap().received);
    }
    let standby_of = |namespace: &str| &*standbys[usize::from(dogwatch::shard_of(namespace, SHARDS))];
    let is_by_another = |it: &AuditEntry| sender(it) != Some(standby_of(&it.namespace));
    let early: Vec<_> =
        lists.iter().filter(|it| it.received < served && !(is_probe(it) && is_by_another(it))).collect();
    assert!(early.is_empty(), "listed before {served}: {early:#?}");
}

/// By shard.
async fn standbys(fleet: &Fleet) -> Vec<String> {
    fleet.status().await.shards.iter().map(|shard| shard.standbys[0].identity.clone()).collect()
}

scopes!(no_list_lies_between_a_fault_and_service: cluster, full listed);
async fn no_list_lies_between_a_fault_and_service(scope: Scope) {
    let mut fleet = fleet_with_audited_reads(scope).await;

    let (incident, ready) = (fleet.incident("watches get 403, with standbys", 0), standbys(&fleet).await);
    fleet.inject_everywhere(&lists(), Fault::Latency(secs(1)));
    let refused = strike_watches(incident.victim, Requests::watches(), Fault::Forbidden).await.1;
    watches_closed(incident.victim).await;
    expect_takeover_without_list(&incident, &ready, refused, 4).await;
    expect_filling_in_turn(&fleet, refused).await;
    fleet.restart([0]).await;

    let (incident, ready) = (fleet.incident("a replica is killed, with standbys", 1), standbys(&fleet).await);
    let struck = Timestamp::now();
    incident.victim.process.kill();
    expect_takeover_without_list(&incident, &ready, struck, L.as_secs()).await;
}

/// The two replicas that are left stand by for each other, and one has listed before the other begins.
/// Each LIST must be answered a second late.
async fn expect_filling_in_turn(fleet: &Fleet, since: Timestamp) {
    eventually("every shard has a standby again", async || {
        fleet.status().await.shards.iter().all(|shard| shard.standbys.iter().any(|it| it.ready))
    })
    .await;
    fleet.lift_everywhere();
    let mut listed = lists_since(fleet, since);
    listed.retain(|it| !is_probe(it));
    let times = |identity| listed.iter().filter(move |it| sender(it) == Some(identity)).map(|it| it.received);
    let (last_of_b, first_of_c) = (times("b").max().unwrap(), times("c").min().unwrap());
    assert!(first_of_c >= last_of_b + secs(1), "b listed until {last_of_b}, and c from {first_of_c}");
}

scopes!(no_list_lies_between_any_other_fault_and_service: full cluster, full listed);
async fn no_list_lies_between_any_other_fault_and_service(scope: Scope) {
    let mut fleet = fleet_with_audited_reads(scope).await;
    for (index, what) in ["silence", "a partition", "a pause", "SIGTERM", "a drain"].into_iter().enumerate() {
        let (incident, ready) = (fleet.incident(what, index % 3), standbys(&fleet).await);
        let (victim, mut struck) = (incident.victim, Timestamp::now());
        match what {
            "silence" => _ = victim.proxy.inject(Requests::watches(), Fault::Silence),
            "a partition" => _ = victim.proxy.inject(Requests::all(), Fault::Partition),
            "a pause" => victim.process.pause(),
            "SIGTERM" => victim.process.terminate(),
            _ => {
                let (client, namespace) = (fleet.plane.client(), crate::common::LEASE_NAMESPACE);
                dogwatch::inspect::set_draining(&client, namespace, "dogwatch", victim.identity(), true)
                    .await
                    .unwrap();
            }
        }
        // These go on serving until they hand over.
        if matches!(what, "SIGTERM" | "a drain") {
            incident.expect_shards_lost(struck, secs(5)).await;
            struck = Timestamp::now();
        }
        expect_takeover_without_list(&incident, &ready, struck, L.as_secs()).await;
        victim.proxy.lift_all();
        if what == "a pause" {
            victim.process.resume();
        }
        fleet.restart([index % 3]).await;
    }
}

#[tokio::test]
async fn a_standby_that_cannot_prove_its_feeds_is_replaced_and_shown() {
    // One shard is in use, so the standby holds nothing whose loss would give it away.
    let fleet = Fleet::prepare(Scope::Listed, [0]).await.serve(3, &["--standbys=1"]).await;
    let holder = &fleet.replicas[fleet.holder_of(&fleet.namespaces[0])];
    let shard = async || fleet.status().await.shards.remove(0);
    let first = shard().await.standbys.remove(0).identity;
    let failing = fleet.replicas.iter().find(|it| it.identity() == first).unwrap();
    let second =
        fleet.replicas.iter().find(|it| ![holder.identity(), &first].contains(&it.identity())).unwrap();
    assert_eq!(failing.metric("dogwatch_shard_standby", &[("shard", "0")]).await, 1.0);

    let began = Timestamp::now();
    strike_watches(failing, Requests::watches().except_leases(), Fault::Silence).await;
    eventually("another stands by", async || {
        let ready = shard().await.standbys.into_iter().filter(|it| it.ready).map(|it| it.identity);
        equal(ready.collect::<BTreeSet<_>>(), BTreeSet::from([second.identity().to_owned()]))
    })
    .await;
    eventually("the holder knows of it", async || {
        let view: Value = serde_json::from_str(&holder.get("/shards").await.1).unwrap();
        equal(view["shards"][0]["standbys"].clone(), serde_json::json!([second.identity()]))
    })
    .await;
    let uncovered = async || holder.metric("dogwatch_shards_without_standby", &[]).await;
    assert_eq!(uncovered().await, 0.0);
    let members = async || fleet.status().await.members;
    eventually("its fault is shown", async || {
        members().await.iter().any(|it| it.identity == first && !it.faults.is_empty())
    })
    .await;

    strike_watches(second, Requests::watches(), Fault::Forbidden).await;
    fleet.expect_problem("none ready for shard 0").await;
    eventually("the holder knows of that too", async || equal(uncovered().await, 1.0)).await;
    fleet.ledger().assert_no_hand_over_since(began);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_replica_whose_lists_are_throttled_holds_up_no_start() {
    let mut fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await;
    install_crds(&fleet.plane).await;
    let (began, throttled) = (Timestamp::now(), Fault::TooManyRequests(secs(1)));
    fleet.launch_faulty(1, &lists(), throttled, vec![Rights::all()]).await;
    fleet.launch(1, &[], vec![Rights::all()]).await;
    fleet.expect_served("one replica's LISTs are throttled", &Work::first(&fleet).await, began, L * 2).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_takeover_does_not_wait_for_a_list_that_fills_standbys() {
    let fleet = Fleet::start(Scope::Cluster).await;
    let survivor = &fleet.replicas[1];
    let filling = survivor.proxy.inject(lists(), Fault::Stall);
    fleet.replicas[0].process.terminate();
    first_hit(&filling).await;
    // The LISTs under way stay unanswered until they time out, in over 4 s.
    filling.lift();
    let (struck, before) = (Timestamp::now(), survivor.proxy.count(lists()));
    fleet.replicas[2].process.terminate();
    eventually("it lists again", async || survivor.proxy.count(lists()) > before + 4).await;
    fleet.measure("a LIST that fills standbys is broken off", struck, Timestamp::now(), secs(3));
    Work::round(&fleet).await.served(&fleet).await;
}

#[tokio::test]
async fn replicas_that_start_together_load_only_their_own_and_are_ready_only_then() {
    let mut fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await;
    install_crds(&fleet.plane).await;
    let listing = secs(7);
    fleet.launch_faulty(3, &lists(), Fault::Latency(listing), vec![Rights::all()]).await;
    let kept = async |index: usize| {
        let view: Value = serde_json::from_str(&fleet.replicas[index].get("/shards").await.1).unwrap();
        ["shards", "standbyFor"].map(|part| view[part].as_array().unwrap().len()).iter().sum::<usize>()
    };
    let has_its_own = async || equal([kept(0).await, kept(1).await, kept(2).await], [4; 3]);
    // Shares even out after the LISTs anyway, but by then the memory is taken.
    within(listing, "each lists two shards to hold and two to stand by for", has_its_own).await;
    let (status, checks) = fleet.replicas[0].get("/readyz?verbose").await;
    assert!(status == 503 && checks.contains("standbys are still being filled"), "{checks}");
    throughout(listing, "none loads more", has_its_own).await;
    fleet.settle().await;
}

#[tokio::test]
async fn a_restarted_replica_waits_only_for_a_write_in_doubt() {
    let fleet = Fleet::prepare(Scope::Cluster, [0]).await;
    let directory = fleet.plane.dir().to_owned();
    // With 30 s, a replica that waited for its old Leases to expire would miss every bound here.
    let mut fleet = fleet
        .serve_with(1, |it| {
            it.args(["--lease-duration=30s", "--permit=24s"]).env("DOGWATCH_STATE_DIR", &directory)
        })
        .await;
    tokio::time::sleep(secs(2)).await;
    fleet.replicas[0].process.kill();
    let work = Work::round(&fleet).await;
    let restarted = Timestamp::now();
    fleet.replicas[0].respawn();
    fleet.expect_served("alone, killed at rest and started again", &work, restarted, secs(4)).await;

    // A write is in doubt only once the API server has its body, so it is held there and not on the way.
    let webhook = fleet.plane.hanging_webhook(&["statefulsets"], secs(30)).await.unwrap();
    let sent = Timestamp::now();
    let work = Work::make_in(&fleet, &fleet.namespaces, &[Chore::Create("in-doubt".into())]).await;
    eventually("the write is held", async || webhook.hits() > 0).await;
    // By then the wait for the writes that were answered has been taken back.
    tokio::time::sleep(secs(2)).await;
    fleet.replicas[0].process.kill();
    webhook.lift().await.unwrap();
    fleet.replicas[0].respawn();
    fleet.expect_served("alone, killed during a write and started again", &work, sent, secs(18)).await;
    let acquired = fleet.ledger().acquired_since(0, sent).unwrap();
    assert!(
        acquired >= sent + secs(10),
        "a write sent at {sent} has 10 s, but its shard was taken at {acquired}"
    );
}
