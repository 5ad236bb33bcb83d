//! A sharded ring, while its shards move.

use std::time::{Duration, Instant};

use dogwatch::inspect::set_draining;
use dogwatch::testbed::{Fault, Requests, name_in_shard};
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::Api;
use serde_json::json;

use super::crew::{Crew, Operator, RING};
use super::puppet::PUPPET;
use crate::common::{LEASE_NAMESPACE, TIMEOUT, eventually, with_leeway};
use crate::rig::L;

const SHARDS: u16 = 6;

/// Work keeps arriving until `victim` holds nothing, or holds something again.
async fn work_until(crew: &Crew, teams: &[String], jobs: &mut Vec<String>, victim: usize, holds: bool) {
    eventually("the shards have moved", async || {
        jobs.push(crew.submit(&teams[jobs.len() % teams.len()]).await);
        tokio::time::sleep(Duration::from_millis(300)).await;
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

#[tokio::test]
#[ignore = "slow"]
async fn full_an_object_that_crashes_the_operator_costs_only_its_shard() {
    let mut crew = Crew::new(PUPPET).await;
    let teams: Vec<_> = (0..12).map(|shard| name_in_shard("team", shard, 12)).collect();
    crew.plane.create_namespaces(&teams).await.unwrap();
    for _ in 0..3 {
        crew.add_puppet("", &["--shards=12"]).await;
    }
    eventually("each has its share", async || {
        crew.status().await.members.iter().filter(|it| it.shards.len() == 4).count() == 3
    })
    .await;
    let moves = || crew.replicas.iter().map(|it| it.logged("acquired shard").len()).sum::<usize>();
    let before = moves();

    crew.create_map(&teams[5], json!({"name": "poison"})).await;
    let is_named = async || {
        crew.status()
            .await
            .members
            .iter()
            .flat_map(|it| &it.operator)
            .any(|it| it.fault.as_deref().is_some_and(|it| it.ends_with("without shard 5")))
    };
    eventually("the shard is named", is_named).await;
    let (began, mut longest) = (Instant::now(), Duration::ZERO);
    while began.elapsed() < Duration::from_secs(60) {
        for team in teams.iter().filter(|it| **it != teams[5]) {
            let submitted = Instant::now();
            crew.server_in(team).await;
            longest = longest.max(submitted.elapsed());
        }
    }
    println!("measured: {} moves; other shards waited at most {longest:?}", moves() - before);
    assert!(moves() - before <= 12 && longest <= with_leeway(L));

    Api::<ConfigMap>::namespaced(crew.plane.client(), &teams[5])
        .delete("poison", &Default::default())
        .await
        .unwrap();
    crew.server_in(&teams[5]).await;
    crew.assert_one_writer(12);
}
