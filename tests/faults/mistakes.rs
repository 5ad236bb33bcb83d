//! Rings that people got wrong, or that are in the middle of an update.

use std::{collections::BTreeSet, path::PathBuf};

use dogwatch::testbed::{Fault, Requests, Rights};
use jiff::Timestamp;
use serde_json::json;

use crate::{
    common::{LEASE_NAMESPACE, eventually, install_crds, program},
    rig::{Fleet, L, SHARDS, Scope, Work, secs, sleep_until},
};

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

    // The ring's own: one of the dead, one of the living, a member's and the configuration.
    incident.victim.process.kill();
    let shards =
        [incident.shards[0], fleet.ledger().shards_of("b")[0]].map(|it| format!("dogwatch-shard-{it:02}"));
    let ours = [&shards[0], &shards[1], "dogwatch-member-c", "dogwatch-config"];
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

#[tokio::test]
#[ignore = "slow"]
async fn full_a_ring_mixed_with_the_released_build_has_one_writer() {
    let released = std::env::var_os("DOGWATCH_RELEASED").expect("DOGWATCH_RELEASED=$(.ci/released)");
    let released = PathBuf::from(released);
    let fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await;
    let mut fleet = fleet.serve_with(3, |replica| replica.program(&released)).await;

    for build in [program(), released.clone()] {
        for index in 0..3 {
            let work = Work::round(&fleet).await;
            fleet.replicas[index].stop().await;
            fleet.replicas[index].respawn_as(&build);
            work.served(&fleet).await;
            fleet.settle().await;
            // Each build is once in the majority.
            if index == 1 {
                let versions: BTreeSet<_> =
                    fleet.status().await.members.into_iter().map(|it| it.version).collect();
                assert_eq!(versions.len(), 2, "status cannot tell the releases apart: {versions:?}");
                slow_period(&mut fleet).await;
            }
        }
    }
}

/// Every reply is late for a while, and then one replica pauses while its Leases are at their longest.
async fn slow_period(fleet: &mut Fleet) {
    fleet.inject_everywhere(&Requests::all(), Fault::Latency(std::time::Duration::from_millis(2500)));
    let work = fleet.trickle(2 * L).await;
    fleet.replicas[0].process.pause();
    fleet.lift_everywhere();
    let paused = Timestamp::now();
    let work = Work::joined([work, Work::round(fleet).await]);
    sleep_until(paused + L).await;
    fleet.replicas[0].process.resume();
    work.served(fleet).await;
    // New processes need not wait out their probation.
    for replica in &mut fleet.replicas {
        replica.stop().await;
        replica.respawn();
    }
    fleet.settle().await;
}
