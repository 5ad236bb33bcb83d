//! Nothing changed, nothing written.

use dogwatch::inspect;
use dogwatch::testbed::Requests;
use jiff::Timestamp;

use crate::common::{LEASE_NAMESPACE, equal, eventually, field, shares_the_processor};
use crate::rig::{Fleet, L, SHARDS, Scope, Work, secs};

scopes!(nothing_is_written_at_rest_on_hand_over_or_on_restart: cluster, full listed);
async fn nothing_is_written_at_rest_on_hand_over_or_on_restart(scope: Scope) {
    // Two shards are empty, and in listed scope the other four do not divide by three.
    let mut fleet = Fleet::prepare(scope, [0, 1, 1, 3, 4]).await.serve(3, &["--audit-period=10s"]).await;
    Work::round(&fleet).await.served(&fleet).await;

    let rested = Timestamp::now();
    tokio::time::sleep(L).await;
    fleet.ledger().assert_no_hand_over_since(rested);
    for replica in &fleet.replicas {
        // In listed scope, this shows that Roles are enough.
        assert_eq!(replica.metric("rest_client_requests_total", &[("code", "403")]).await, 0.0);
        assert!(replica.proxy.count(Requests::watches()) > 0);
        let mut complaints = replica.logs();
        complaints.retain(|line| line["level"] != "INFO");
        // Beside other tests, a write of the work before can run out of time, which is rightly logged.
        if shares_the_processor() {
            complaints
                .retain(|line| field(line, "timestamp").unwrap().parse::<Timestamp>().unwrap() >= rested);
        }
        assert!(complaints.is_empty(), "{complaints:#?}");
    }

    let client = fleet.plane.client();
    inspect::set_draining(&client, LEASE_NAMESPACE, "dogwatch", "a", true).await.unwrap();
    eventually("a is drained", async || equal(fleet.ledger().shards_of("a").len(), 0)).await;
    inspect::set_draining(&client, LEASE_NAMESPACE, "dogwatch", "a", false).await.unwrap();
    fleet.settle().await;

    for replica in 0..3 {
        fleet.restart([replica]).await;
    }
    for replica in &fleet.replicas {
        replica.stop().await;
    }
    fleet.restart(0..3).await;

    fleet.launch(1, &["--shards=9"], fleet.rights()).await;
    fleet.settle().await;
    assert_eq!(fleet.status().await.shard_count, SHARDS);

    // A holder that has not yet reconciled its Notebooks writes nothing either, so wait until each has.
    for replica in &fleet.replicas {
        let shards = fleet.ledger().shards_of(replica.identity());
        let served = fleet.namespaces.iter().filter(|it| shards.contains(&dogwatch::shard_of(it, SHARDS)));
        let notebooks = 4.0 * served.count() as f64;
        eventually("every Notebook is reconciled", async || {
            replica.metric("controller_runtime_reconcile_total", &[("controller", "notebook")]).await
                >= notebooks
        })
        .await;
    }
    fleet.ledger().assert_no_writes_since(rested);

    // The newcomer must split namespaces as the others do.
    Work::round(&fleet).await.served(&fleet).await;
}

/// That is several turns of everything that recurs: the audits, the LISTs of the Leases, the test of deadlines, and
/// the compaction of etcd.
#[tokio::test]
#[ignore = "slow"]
async fn full_an_hour_at_rest_moves_nothing() {
    let rest = async |scope| {
        let fleet = Fleet::start(scope).await;
        Work::round(&fleet).await.served(&fleet).await;
        let rested = Timestamp::now();
        tokio::time::sleep(secs(3600)).await;
        fleet.ledger().assert_no_hand_over_since(rested);
        fleet.ledger().assert_no_writes_since(rested);
        Work::round(&fleet).await.served(&fleet).await;
    };
    tokio::join!(rest(Scope::Cluster), rest(Scope::Listed));
}
