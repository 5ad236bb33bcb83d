//! Writes that are held in the network, or that fail while the Leases work.

use dogwatch::testbed::{Fault, Requests};
use jiff::Timestamp;

use crate::common::{eventually, report};
use crate::rig::{Chore, Fleet, L, SHARDS, Scope, Work, promptly, secs, sender, sleep_until};

fn writes() -> Requests {
    Requests::writes().except_leases()
}

/// The replica is paused, so it does not hang up on them.
#[tokio::test]
async fn writes_that_arrive_after_a_takeover_are_not_stored() {
    let (fleet, hold) = (Fleet::start(Scope::Cluster).await, secs(10));
    let incident = fleet.incident("writes are held in the network", 0);
    let held = incident.victim.proxy.inject(writes(), Fault::SlowRequest(hold));
    let chores: Vec<_> = (0..7).map(|number| Chore::Create(format!("held-{number}"))).collect();
    let work = Work::make_in(&fleet, &incident.namespaces, &chores).await;
    let open = || -> usize {
        incident.namespaces.iter().map(|it| incident.victim.proxy.count_open(writes().namespace(it))).sum()
    };
    promptly("the writes are on their way", || held.hits() >= 14 && open() > 0).await;
    incident.victim.process.pause();
    let paused = Timestamp::now();
    // It may have given some up just before.
    sleep_until(paused + secs(1)).await;
    let on_their_way = open();
    assert!(on_their_way > 0);
    work.served(&fleet).await;
    sleep_until(paused + hold + secs(2)).await;
    incident.victim.process.resume();

    let late = eventually("the API server has answered them", async || {
        let mut late = fleet.plane.audit(writes()).unwrap();
        late.retain(|it| sender(it) == Some("a") && it.received > paused && it.user_agent.contains("shard/"));
        if late.len() >= on_their_way { Ok(late) } else { Err(late.len()) }
    });
    let late = late.await;
    // With its body, each would have been refused as a duplicate.
    assert!(late.iter().all(|it| !it.succeeded() && it.code != 409), "{late:#?}");
}

#[tokio::test]
async fn behind_a_proxy_that_voids_deadlines_a_successor_waits_longer() {
    let mut fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await;
    crate::common::install_crds(&fleet.plane).await;
    fleet.launch_faulty(2, &writes(), Fault::Buffer, fleet.rights()).await;
    fleet.settle().await;
    Work::first(&fleet).await.served(&fleet).await;
    let findings = report(&fleet.plane, &["doctor"]).await.to_string();
    assert!(findings.contains("a proxy voids the deadlines of the writes of a, b"), "{findings}");

    let incident = fleet.incident("a replica is killed behind such a proxy", 0);
    incident.lease_renewed().await;
    let killed = Timestamp::now();
    incident.victim.process.kill();
    incident.expect_takeover(killed, L).await;
    assert!(fleet.ledger().acquired_since(incident.shards[0], killed).unwrap() > killed + secs(10));
}

#[tokio::test]
async fn a_replica_that_alone_cannot_write_is_replaced() {
    let mut fleet = Fleet::start(Scope::Cluster).await;
    for (victim, fault) in [Fault::Unavailable, Fault::Stall].into_iter().enumerate() {
        fleet.restart(0..victim).await;
        let what = format!("one replica's writes meet {fault:?}");
        let incident = fleet.incident(&what, victim);
        incident.victim.proxy.inject(writes(), fault);
        incident.expect_takeover(incident.began, L).await;
        incident.victim.proxy.lift_all();
    }
}

#[tokio::test]
async fn a_write_that_fails_for_every_replica_or_for_one_object_moves_nothing() {
    let fleet = Fleet::start(Scope::Cluster).await;
    let began = Timestamp::now();
    let status = Requests::writes().resource("notebooks/status").name("cursed");
    for (name, requests, everywhere) in [("refused", writes(), 3), ("cursed", status, 1)] {
        let inject = |index: usize| fleet.replicas[index].proxy.inject(requests.clone(), Fault::Unavailable);
        let rules: Vec<_> = (0..everywhere).map(inject).collect();
        let work = Work::make_in(&fleet, &fleet.namespaces, &[Chore::Create(name.into())]).await;
        sleep_until(work.made + L).await;
        assert!(rules.iter().all(|rule| rule.hits() > 2));
        fleet.lift_everywhere();
        work.served(&fleet).await;
        fleet.assert_steady_since(began);
    }
}
