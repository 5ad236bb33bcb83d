//! A rolling update from the last release and back, and a change of the shard count.

use std::path::{Path, PathBuf};

use dogwatch::testbed::Requests;
use jiff::Timestamp;
use serde_json::json;

use crate::common::{LEASE_NAMESPACE, equal, eventually, program};
use crate::rig::{Fleet, L, SHARDS, Scope, Work, secs};

/// Replaces one replica after another while Notebooks arrive. The last of the old ones is killed, if `kills`.
async fn roll(fleet: &mut Fleet, build: &Path, kills: bool) {
    for index in 0..3 {
        match kills && index == 2 {
            true => fleet.replicas[index].process.kill(),
            false => _ = fleet.replicas[index].stop().await,
        }
        fleet.replicas[index].respawn_as(build);
        let what = format!("replica {index} has become {}", build.display());
        fleet.expect_started(&what, &fleet.trickle(secs(SHARDS.into())).await, L).await;
        fleet.replicas[index].wait_ready().await;
        let versions: std::collections::BTreeSet<_> =
            fleet.status().await.members.into_iter().map(|it| it.version).collect();
        assert!(index == 2 || versions.len() == 2, "status cannot tell the releases apart: {versions:?}");
    }
    Work::round(fleet).await.served(fleet).await;
    assert_eq!(fleet.status().await.shard_count, SHARDS);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_rolling_update_from_the_released_build_and_back_has_one_writer() {
    let released = std::env::var_os("DOGWATCH_RELEASED").expect("DOGWATCH_RELEASED=$(.ci/released)");
    let released = PathBuf::from(released);
    let fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await;
    let mut fleet = fleet.serve_with(3, |replica| replica.program(&released)).await;
    for kills in [false, true] {
        roll(&mut fleet, &program(), kills).await;
        fleet.settle().await;
        let leases = fleet.api(LEASE_NAMESPACE, "Lease").list(&Default::default()).await.unwrap();
        assert_eq!(leases.items.len(), 4, "the shards' Leases are left");
        roll(&mut fleet, &released, kills).await;
    }
}

#[tokio::test]
async fn a_replica_that_meets_a_later_format_waits_and_says_so() {
    let fleet = Fleet::prepare(Scope::Cluster, [0]).await.serve(1, &[]).await;
    let incident = fleet.incident("a later release has joined", 0);
    let (labels, annotations) =
        (json!({"dogwatch.dev/ring": "dogwatch"}), json!({"dogwatch.dev/format": "3"}));
    let metadata = json!({"name": "dogwatch-member-z", "labels": labels, "annotations": annotations});
    fleet
        .create(
            LEASE_NAMESPACE,
            json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}),
        )
        .await;
    incident.expect_logged("WARN", "format").await;
    let work = Work::round(&fleet).await;
    tokio::time::sleep(secs(4)).await;
    fleet.ledger().assert_no_writes_since(work.made);
    fleet.delete(LEASE_NAMESPACE, "Lease", "dogwatch-member-z").await;
    work.served(&fleet).await;
}

#[tokio::test]
async fn the_shard_count_changes_once_every_replica_asks_for_it() {
    let mut fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await.serve(2, &[]).await;
    for count in [15, 4] {
        let (before, old) =
            (fleet.status().await.shard_count, fleet.replicas.len() - 2..fleet.replicas.len());
        fleet.launch(2, &[&format!("--shards={count}")], fleet.rights()).await;
        for replica in &fleet.replicas[old.end..] {
            replica.wait_ready().await;
        }
        fleet.replicas[old.start].stop().await;
        Work::round(&fleet).await.served(&fleet).await;
        assert_eq!(fleet.status().await.shard_count, before, "one replica has not asked");

        let change = async {
            fleet.replicas[old.start + 1].stop().await;
            eventually("the count changes", async || equal(fleet.status().await.shard_count, count)).await;
            Timestamp::now()
        };
        let (changed, work) = tokio::join!(change, fleet.trickle(secs(12)));
        fleet.expect_started(&format!("{before} shards become {count}"), &work, secs(2)).await;
        let pages = || fleet.count(&Requests::lists().resource("notebooks"));
        let listed = pages();
        Work::round(&fleet).await.served(&fleet).await;
        assert_eq!(pages(), listed, "LISTs after the change at {changed}");
        assert!(fleet.status().await.shards.iter().all(|shard| shard.holder.is_some()));
    }
}
