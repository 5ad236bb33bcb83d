//! Rings that people got wrong, or that are in the middle of an update.

use dogwatch::testbed::Rights;
use jiff::Timestamp;
use serde_json::json;

use crate::common::{LEASE_NAMESPACE, eventually, install_crds};
use crate::rig::{Fleet, L, SHARDS, Scope, Work, secs};

#[tokio::test]
async fn an_unreadable_lease_costs_at_most_itself() {
    const NEVER: &str = "9999-12-31T23:59:59.000000Z";
    let fleet = Fleet::start(Scope::Cluster).await;
    fleet.await_quick().await;
    let incident = fleet.incident("a replica is killed beside an unreadable Lease", 0);
    let leases = fleet.api(LEASE_NAMESPACE, "Lease");
    let labels = leases.get("dogwatch-member-a").await.unwrap().metadata.labels;
    let metadata = json!({"name": "dogwatch-stray", "labels": labels});
    let spec = json!({"renewTime": NEVER});
    let stray =
        json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec});
    fleet.create(LEASE_NAMESPACE, stray).await;
    fleet.expect_problem("Lease dogwatch-stray has").await;

    // The ring's own: a member's and the map.
    incident.victim.process.kill();
    let ours = ["dogwatch-member-c", "dogwatch-config"];
    for name in ours {
        fleet.patch(LEASE_NAMESPACE, "Lease", name, json!({"spec": spec})).await;
    }
    incident.expect_takeover(Timestamp::now(), L).await;
    for name in ours {
        eventually(&format!("{name} is repaired"), async || {
            leases.get(name).await.unwrap().data["spec"]["renewTime"] != NEVER
        })
        .await;
    }
}

#[tokio::test]
async fn a_lease_that_is_copied_or_given_another_holder_stops_no_takeover() {
    let fleet = Fleet::start(Scope::Cluster).await;
    let leases = fleet.api(LEASE_NAMESPACE, "Lease");
    let mut copy = serde_json::to_value(leases.get("dogwatch-member-a").await.unwrap()).unwrap();
    let (name, labels, annotations) =
        ("dogwatch-member-a-copy", copy["metadata"]["labels"].take(), copy["metadata"]["annotations"].take());
    copy["metadata"] = json!({"name": name, "labels": labels, "annotations": annotations});
    let holder = json!({"spec": {"holderIdentity": copy["spec"]["holderIdentity"]}});
    fleet.create(LEASE_NAMESPACE, copy).await;
    fleet.patch(LEASE_NAMESPACE, "Lease", "dogwatch-member-b", holder).await;
    Work::round(&fleet).await.served(&fleet).await;

    let incident = fleet.incident("a replica is killed beside a copy of its Lease", 0);
    incident.victim.process.kill();
    incident.expect_takeover(Timestamp::now(), L).await;
}

/// The ring serves while it takes in a newcomer, and from then on with no move and no LIST.
async fn expect_calm(fleet: &Fleet, what: &str, joined: Timestamp) {
    let meanwhile = fleet.trickle(2 * L).await;
    fleet.expect_started(what, &meanwhile, 2 * L).await;
    eventually("every process has its share", async || {
        let ledger = fleet.ledger();
        let shares: Vec<_> = fleet.replicas.iter().map(|it| ledger.shards_of(it.identity()).len()).collect();
        let is_even = shares.iter().all(|share| (1..=2).contains(share));
        if is_even && shares.iter().sum::<usize>() == usize::from(SHARDS) { Ok(()) } else { Err(shares) }
    })
    .await;
    let (calm, lists) = (Timestamp::now(), fleet.lists());
    fleet.expect_started(&format!("{what}, later"), &fleet.trickle(2 * L).await, secs(5)).await;
    assert_eq!(fleet.lists() - lists, 0, "{what}: LISTs");
    fleet.assert_steady_since(calm);
    let moves = fleet.ledger().moves_since(joined);
    assert!(moves.len() <= SHARDS.into(), "{what}: {moves:?}");
}

#[tokio::test]
#[ignore = "slow"]
async fn full_two_processes_with_one_identity_settle_and_say_so() {
    let mut fleet = Fleet::start(Scope::Cluster).await;
    let joined = Timestamp::now();
    fleet.launch(1, &["--identity=a"], fleet.rights()).await;
    expect_calm(&fleet, "two processes share an identity", joined).await;
    fleet.expect_problem("share the identity").await;

    fleet.replicas[3].stop().await;
    fleet.expect_all_clear("share the identity").await;
    Work::round(&fleet).await.served(&fleet).await;
}

scopes!(different_lease_periods_are_named_and_cost_nothing: full cluster, full listed);
async fn different_lease_periods_are_named_and_cost_nothing(scope: Scope) {
    let mut fleet = Fleet::start(scope).await;
    let joined = Timestamp::now();
    fleet.launch(1, &["--lease-duration=60s"], fleet.rights()).await;
    expect_calm(&fleet, "lease periods differ", joined).await;
    fleet.expect_problem("different lease periods").await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_different_kinds_are_named_and_all_are_served() {
    let mut fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await;
    install_crds(&fleet.plane).await;
    let (fewer, more) = (["--kinds=jupyterserver"], ["--kinds=jupyterserver,notebook"]);
    fleet.launch(2, &fewer, vec![Rights::all()]).await;
    fleet.settle().await;

    // An update that adds Notebooks has reached its first replica.
    fleet.launch(1, &more, vec![Rights::all()]).await;
    let work = Work::first(&fleet).await;
    fleet.expect_served("one replica of three serves Notebooks", &work, work.made, 2 * L).await;
    fleet.expect_problem("different controllers").await;

    // It is rolled back, and another replica without them joins.
    let joined = Timestamp::now();
    fleet.launch(1, &fewer, vec![Rights::all()]).await;
    fleet.expect_started("a replica with fewer kinds joins", &fleet.trickle(2 * L).await, secs(5)).await;
    fleet.assert_steady_since(joined);
}
