//! Memory, connections and open files under faults.

use dogwatch::testbed::{Fault, Requests};
use jiff::Timestamp;

use crate::common::{MEMORY_CAP, eventually};
use crate::rig::{Fleet, L, SHARDS, Scope, Work, first_hit, secs};

#[tokio::test]
#[ignore = "slow"]
async fn full_a_list_that_never_ends_is_refused_under_a_memory_cap() {
    let fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await;
    let fleet = fleet.serve_with(3, |replica| replica.limits(&[MEMORY_CAP])).await;
    let incident = fleet.incident("a list never ends", 0);
    let (victim, before) = (incident.victim, incident.victim.footprint());
    let lists = victim.proxy.inject(Requests::lists().resource("pods"), Fault::EndlessBody);
    victim.proxy.inject_now(Requests::watches().resource("pods").times(1), Fault::Gone);
    first_hit(&lists).await;
    eventually("it has given up several lists", async || {
        victim.assert_running();
        lists.hits() > 4
    })
    .await;
    fleet.expect_problem("larger than 64 MiB").await;
    incident.expect_takeover(Timestamp::now(), L).await;
    let after = victim.footprint();
    println!("measured: a list that never ends: {before:?} to {after:?}");
    // A buffer that doubles up to the limit, and what the allocator has not yet given back.
    assert!(after.peak_kib < before.peak_kib + (256 << 10), "{before:?} to {after:?}");
    incident.expect_recovery("feed recovered").await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_listed_scope_keeps_few_connections_through_faults() {
    // Far fewer than the 24 feeds of each replica.
    const MOST_OPEN: usize = 10;
    let fleet = Fleet::prepare(Scope::Listed, (0..SHARDS).chain(0..SHARDS)).await.serve(3, &[]).await;
    let before: Vec<_> = fleet.replicas.iter().map(|replica| replica.footprint().files).collect();
    for (requests, fault) in [
        (Requests::watches(), Fault::Forbidden),
        (Requests::watches(), Fault::SilenceOpen),
        (Requests::all(), Fault::LoseUpstream),
        (Requests::watches(), Fault::InternalError),
        (Requests::watches(), Fault::EndWatch),
    ] {
        let connections = fleet.connections();
        let rules = fleet.inject_everywhere(&requests, fault);
        tokio::time::sleep(secs(8)).await;
        assert!(rules.iter().all(|rule| rule.hits() > 0), "{fault:?}");
        fleet.lift_everywhere();
        for replica in &fleet.replicas {
            replica.wait_ready().await;
        }
        // Before the work, whose writes have connections of their own.
        let made = fleet.connections() - connections;
        Work::round(&fleet).await.served(&fleet).await;
        println!("measured: connections that 72 feeds make for {fault:?}: {made}");
        assert!(made < 72, "{fault:?} cost {made} connections");
        for (replica, before) in fleet.replicas.iter().zip(&before) {
            eventually(&format!("connections and files are level after {fault:?}"), async || {
                let (open, files) = (replica.proxy.open_connections(), replica.footprint().files);
                if open <= MOST_OPEN && files <= before + 4 { Ok(()) } else { Err((open, before, files)) }
            })
            .await;
        }
    }
}
