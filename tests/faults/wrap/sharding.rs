//! client-go on a sharded ring, while its shards move.

use dogwatch::{
    inspect::set_draining,
    testbed::{Fault, Requests, name_in_shard},
};
use k8s_openapi::api::{apps::v1::ReplicaSet, core::v1::Pod};
use kube::Api;

use super::crew::{Crew, Operator, RING};
use crate::common::{LEASE_NAMESPACE, TIMEOUT, eventually};

const SHARDS: u16 = 6;

/// Work keeps arriving until `victim` holds nothing, or holds something again.
async fn work_until(crew: &Crew, teams: &[String], jobs: &mut Vec<String>, victim: usize, holds: bool) {
    eventually("the shards have moved", async || {
        jobs.push(crew.submit(&teams[jobs.len() % teams.len()]).await);
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        let shards = crew.status().await.shards;
        let is_its =
            |it: &dogwatch::inspect::Shard| it.holder.as_deref() == Some(crew.replicas[victim].identity());
        shards.iter().all(|it| it.holder.is_some()) && shards.iter().any(is_its) == holds
    })
    .await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_client_go_duplicates_and_deletes_nothing_through_five_hand_overs() {
    let mut crew = Crew::start(Operator::ClientGo, 3, &["--shards=6"]).await;
    let teams: Vec<_> = (0..SHARDS).map(|shard| name_in_shard("team", shard, SHARDS)).collect();
    crew.plane.create_namespaces(&teams).await.unwrap();
    crew.settled().await;
    let (client, mut jobs) = (crew.plane.client(), Vec::new());

    for draining in [true, false] {
        set_draining(&client, LEASE_NAMESPACE, RING, "r0", draining).await.unwrap();
        work_until(&crew, &teams, &mut jobs, 0, !draining).await;
    }
    crew.replicas[1].process.kill();
    work_until(&crew, &teams, &mut jobs, 1, false).await;
    crew.replicas[1].respawn();
    work_until(&crew, &teams, &mut jobs, 1, true).await;
    crew.replicas[2].proxy.inject(Requests::watches(), Fault::Silence);
    work_until(&crew, &teams, &mut jobs, 2, false).await;

    let (sets, pods) = (Api::<ReplicaSet>::all(client.clone()), Api::<Pod>::all(client));
    let counts = async || {
        (
            sets.list(&Default::default()).await.unwrap().items.len(),
            pods.list(&Default::default()).await.unwrap().items.len(),
        )
    };
    for job in &jobs {
        crew.served(job).await;
    }
    // Settling has made one job too.
    let expected = jobs.len() + 1;
    eventually("each has its pod", async || counts().await.1 >= expected).await;
    for replica in &crew.replicas {
        replica.process.terminate();
        replica.process.wait(TIMEOUT).await.unwrap();
    }
    assert_eq!(counts().await, (expected, expected));
    let writes = crew.plane.ledger(RING, SHARDS).unwrap().writes;
    assert!(writes.iter().all(|it| !it.verb.starts_with("delete")), "something was deleted");
    println!("measured: {expected} Deployments through five hand-overs");
    crew.assert_one_writer(SHARDS);
}
