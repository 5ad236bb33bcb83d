//! One replica has nobody to hand over to, and must come back from each fault by itself.

use dogwatch::testbed::{Fault, Requests};
use jiff::Timestamp;

use crate::rig::{Fleet, L, Scope, Work, first_hit, secs, sleep_until, watches_closed};
use crate::shared;

async fn one_replica(scope: Scope) -> Fleet {
    Fleet::prepare(scope, [0, 2, 5]).await.serve(1, &[]).await
}

scopes!(one_replica_holds_all_and_recovers_from_each_fault: cluster, full listed);
async fn one_replica_holds_all_and_recovers_from_each_fault(scope: Scope) {
    let mut fleet = one_replica(scope).await;

    // The faults that reach Leases last until those have run out.
    for (what, requests, fault, lasts) in [
        ("alone, watches get 403", Requests::watches(), Fault::Forbidden, secs(3)),
        ("alone, watches go silent", Requests::watches(), Fault::Silence, secs(7)),
        ("alone, the token gets 401", Requests::all(), Fault::Unauthorized, L),
        ("alone, partitioned", Requests::all(), Fault::Partition, L),
    ] {
        let incident = fleet.incident(what, 0);
        let rule = incident.victim.proxy.inject(requests, fault);
        let struck = first_hit(&rule).await;
        if matches!(fault, Fault::Forbidden | Fault::Unauthorized) {
            incident.victim.proxy.reset_watches();
            watches_closed(incident.victim).await;
        }
        let work = Work::round(&fleet).await;
        incident.expect_unready("failed", "feed failed").await;
        sleep_until(struck + lasts).await;
        incident.assert_no_flood();
        let repaired = Timestamp::now();
        rule.lift();
        fleet.expect_served(what, &work, repaired, L).await;
        incident.expect_recovery("feed recovered").await;
        fleet.settle().await;
    }

    fleet.replicas[0].process.pause();
    let work = Work::round(&fleet).await;
    sleep_until(work.made + L).await;
    let woken = Timestamp::now();
    fleet.replicas[0].process.resume();
    fleet.expect_served("alone, paused", &work, woken, L).await;

    // The new process waits out the old one's Leases.
    fleet.replicas[0].process.kill();
    let work = Work::round(&fleet).await;
    let restarted = Timestamp::now();
    fleet.replicas[0].respawn();
    fleet.expect_served("alone, killed and started again", &work, restarted, L + secs(5)).await;
}

scopes!(one_replica_recovers_from_lost_rights_and_an_api_outage: listed, full cluster);
async fn one_replica_recovers_from_lost_rights_and_an_api_outage(scope: Scope) {
    let fleet = one_replica(scope).await;
    shared::lose_rights(&fleet, "alone, all rights are lost", 0..).await;
    fleet.settle().await;
    shared::lose_api_server(&fleet, "alone, the API server is killed").await;
}
