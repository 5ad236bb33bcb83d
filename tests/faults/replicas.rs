//! A whole replica is cut off, stops running or shuts down.

use dogwatch::testbed::{Fault, Requests};
use jiff::Timestamp;

use crate::rig::{Chore, Fleet, L, Scope, TAKEOVER, Work, first_hit, secs, watches_closed};

scopes!(a_partitioned_or_unauthorised_replica_is_taken_over: cluster, full listed);
async fn a_partitioned_or_unauthorised_replica_is_taken_over(scope: Scope) {
    let mut fleet = Fleet::start(scope).await;

    let incident = fleet.incident("a replica is partitioned", 0);
    incident.lease_renewed().await;
    let rule = incident.victim.proxy.inject(Requests::all(), Fault::Partition);
    incident.expect_takeover(first_hit(&rule).await, TAKEOVER).await;
    incident.expect_unready("Leases cannot be read", "cannot read Leases").await;
    incident.expect_others_ready().await;
    incident.assert_no_flood();
    incident.expect_recovery("can read Leases again").await;
    fleet.restart([0]).await;

    let incident = fleet.incident("a replica's token gets 401", 1);
    incident.lease_renewed().await;
    let struck = Timestamp::now();
    let rule = incident.victim.proxy.inject(Requests::all(), Fault::Unauthorized);
    incident.victim.proxy.reset_watches();
    first_hit(&rule).await;
    watches_closed(incident.victim).await;
    incident.expect_takeover(struck, L).await;
    incident.expect_unready("Leases cannot be read", "401 Unauthorized").await;
    incident.expect_others_ready().await;
    incident.assert_no_flood();
    incident.expect_recovery("can read Leases again").await;
}

scopes!(a_killed_paused_or_terminated_replica_is_taken_over: cluster, full listed);
async fn a_killed_paused_or_terminated_replica_is_taken_over(scope: Scope) {
    let mut fleet = Fleet::start(scope).await;
    kill(&fleet, 0).await;
    fleet.restart([0]).await;
    terminate(&fleet, 1).await;
    fleet.restart([1]).await;
    pause(&fleet, 2).await;
}

#[tokio::test]
#[ignore = "needs the machine to itself"]
async fn exact_a_killed_partitioned_or_deaf_replica_is_taken_over_within_3_s() {
    let mut fleet = Fleet::start(Scope::Cluster).await;
    // The first work meets a cold API server. The replicas allow for its slow answers for a lease period.
    tokio::time::sleep(L).await;
    for (index, what) in ["killed", "partitioned", "deaf"].into_iter().enumerate() {
        fleet.restart(index.checked_sub(1)).await;
        let incident = fleet.incident(what, index);
        incident.lease_renewed().await;
        let struck = Timestamp::now();
        match what {
            "killed" => incident.victim.process.kill(),
            "partitioned" => _ = incident.victim.proxy.inject(Requests::all(), Fault::Partition),
            _ => _ = incident.victim.proxy.inject(Requests::watches().except_leases(), Fault::Silence),
        }
        let work = Work::make_in(&fleet, &incident.namespaces, &[Chore::Create(what.into())]).await;
        let took = work.served(&fleet).await.duration_since(struck).unsigned_abs();
        println!("measured: a replica is {what}, with no other test running: {took:.2?}");
        assert!(took <= TAKEOVER, "{what}: {took:?}");
        incident.assert_moved_once();
        incident.victim.proxy.lift_all();
    }
}

async fn kill(fleet: &Fleet, victim: usize) {
    let incident = fleet.incident("a replica is killed", victim);
    incident.lease_renewed().await;
    let struck = Timestamp::now();
    incident.victim.process.kill();
    incident.expect_takeover(struck, TAKEOVER).await;
    incident.expect_others_ready().await;
}

async fn terminate(fleet: &Fleet, victim: usize) {
    let incident = fleet.incident("a replica gets SIGTERM", victim);
    let signalled = Timestamp::now();
    incident.victim.process.terminate();
    let exit = async {
        let status = incident.victim.process.wait(L).await.unwrap();
        assert!(status.success(), "{status}");
        Timestamp::now()
    };
    // It serves while its successors warm, so the gap comes later: keep work coming until it has passed.
    let work = async {
        fleet.expect_served("a replica gets SIGTERM", &Work::round(fleet).await, signalled, secs(2)).await;
        let (mut waits, mut has_exited) = (Vec::new(), false);
        while !has_exited {
            has_exited = incident.victim.process.exit_status().is_some();
            let chores = [Chore::Create(format!("trickle-{}", waits.len()))];
            let work = Work::make_in(fleet, &incident.namespaces, &chores).await;
            waits.push((work.made, work.served(fleet).await));
        }
        waits
    };
    let (exited, waits) = tokio::join!(exit, work);

    let (made, served) = waits.into_iter().max_by_key(|(made, served)| served.duration_since(*made)).unwrap();
    fleet.measure("the longest wait during the hand-over after SIGTERM", made, served, secs(2));
    fleet.measure("the exit after SIGTERM", signalled, exited, secs(6));
    incident.assert_moved_once();
}

/// The replica wakes in the middle of a reconcile, and with more events waiting in its sockets.
async fn pause(fleet: &Fleet, victim: usize) {
    let incident = fleet.incident("a replica is paused", victim);
    let held_up =
        incident.victim.proxy.inject(Requests::verb("create").resource("statefulsets"), Fault::Stall);
    incident.lease_renewed().await;
    let begun = Work::make_in(fleet, &incident.namespaces, &[Chore::Create("half-done".into())]).await;
    first_hit(&held_up).await;
    let struck = Timestamp::now();
    incident.victim.process.pause();
    incident.expect_takeover(struck, TAKEOVER).await;
    begun.served(fleet).await;

    held_up.lift();
    let woken = Timestamp::now();
    incident.victim.process.resume();
    incident.expect_logged("WARN", "lost shard").await;
    incident.victim.wait_ready().await;
    tokio::time::sleep(secs(3)).await;
    fleet.ledger().assert_no_writes_since(woken);
    incident.assert_moved_once();
}
