//! An operator with more watches than a Lease could spell out.

use dogwatch::testbed::{Fault, Requests};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};

use super::crew::{Crew, RING, seconds};
use super::problems::{PROBLEM, expect_problem};
use super::proxy::{IDLE, Watch, client_of};
use super::watching::{MAPS, version_of};
use crate::common::{LEASE_NAMESPACE, Replica, equal, eventually, throughout, within};
use crate::rig::secs;

async fn watch_namespaces(client: &Client, count: usize) -> Vec<Watch> {
    let version = version_of(client, MAPS).await;
    let open = async |index| {
        let path = format!("/api/v1/namespaces/team-{index}/configmaps?watch=1&resourceVersion={version}");
        Watch::open(client, &path).await
    };
    stream::iter(0..count).map(open).buffered(4).collect().await
}

async fn expect_published(crew: &Crew, count: usize) {
    eventually("all are published", async || {
        let operators = crew.status().await.members.into_iter().filter_map(|it| it.operator);
        equal(operators.map(|it| it.watches.len()).sum::<usize>(), count)
    })
    .await;
}

#[tokio::test]
async fn a_watch_that_cannot_be_proven_is_reported_and_the_admin_port_shows_no_path() {
    let crew = Crew::start(IDLE, 1, &[]).await;
    let replica = &crew.replicas[0];
    let client = client_of(replica).await;
    let _watches = watch_namespaces(&client, 140).await;
    let _long =
        Watch::open(&client, &format!("{MAPS}?watch=1&labelSelector={}x", "private,".repeat(500))).await;
    expect_published(&crew, 140).await;
    let cause = "1 of its 141 watches, such as one of configmaps, are not proven: a URL may have 4096 bytes";
    expect_problem(&crew, cause).await;
    assert_eq!(replica.logged(PROBLEM).len(), 1);

    let shards: serde_json::Value = serde_json::from_str(&replica.get("/shards").await.1).unwrap();
    let activity = serde_json::json!({"problems": {"watch_limit": "see `dogwatch status`"}});
    assert_eq!(shards["operator"]["activity"], activity);
    assert_eq!(shards["shards"][0]["checks"].as_array().unwrap().len(), 141);
    for text in [shards.to_string(), replica.get("/metrics").await.1] {
        assert!(!["team", "/api/", "private"].iter().any(|name| text.contains(name)), "{text}");
    }
}

/// In seconds.
fn processor_time(replica: &Replica) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", replica.process.pid())).unwrap();
    let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    ticks.map(|it| it.parse::<f64>().unwrap()).sum::<f64>() / 100.0
}

/// Each watch is opened again four times in a lease period, on two replicas. At the default period that would be
/// 1,000 requests a second, which is more than a small machine's API server and fault proxy can carry.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow"]
async fn full_any_one_of_two_thousand_watches_moves_the_shard() {
    const WATCHES: usize = 2000;
    let flags = ["--lease-duration=120s"];
    let mut crew = Crew::start(IDLE, 1, &flags).await;
    let _watches = watch_namespaces(&client_of(&crew.replicas[0]).await, WATCHES).await;
    expect_published(&crew, WATCHES).await;
    crew.replicas.push(crew.builder(&flags).spawn().await);
    let [holder, standby] = [0, 1].map(|index| &crew.replicas[index]);
    eventually("the standby proves them all", async || {
        let proven = standby.get("/shards").await.1.matches("configmaps").count();
        tokio::time::sleep(secs(1)).await;
        equal((proven, crew.status().await.shards[0].standbys.iter().any(|it| it.ready)), (WATCHES, true))
    })
    .await;

    let leases = Api::<Lease>::namespaced(crew.plane.client(), LEASE_NAMESPACE);
    let bytes = serde_json::to_vec(&leases.get(&format!("{RING}-member-r0")).await.unwrap()).unwrap().len();
    assert!(bytes < 24 << 10, "the Lease has {bytes} bytes");
    let load = |it: &Replica| (processor_time(it), it.proxy.count(Requests::watches()));
    let before = [holder, standby].map(load);
    throughout(secs(30), "the shard stays", async || equal(crew.holder().await, 0)).await;
    for (replica, (time, requests)) in [holder, standby].into_iter().zip(before) {
        let (now, footprint) = (load(replica), replica.footprint());
        println!(
            "measured: {WATCHES} watches, {}: {:.0}% of a core, {} watches a second, {} MiB, {} files; the Lease has {bytes} bytes",
            replica.identity(),
            (now.0 - time) / 0.3,
            (now.1 - requests) / 30,
            footprint.heap_kib >> 10,
            footprint.files,
        );
    }

    // The last in the order of the Lease.
    holder.proxy.inject_now(Requests::watches().namespace("team-999"), Fault::Forbidden);
    let since = Timestamp::now();
    within(secs(120), "the standby takes over", async || equal(crew.holder().await, 1)).await;
    println!("measured: {WATCHES} watches, one gets 403: moved in {:.1} s", seconds(since, Timestamp::now()));
    assert_eq!(crew.status().await.shards[0].last_move.as_ref().unwrap().reason, "fault");
}
