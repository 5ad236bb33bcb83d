//! A replica that crashes again and again gets no shards, and is named.

use dogwatch::inspect::Member;

use crate::common::{eventually, install_crds, throughout};
use crate::rig::{Fleet, L, SHARDS, Scope, Work};

async fn member(fleet: &Fleet) -> Option<Member> {
    fleet.status().await.members.into_iter().find(|member| member.identity == "a")
}

async fn restart(fleet: &mut Fleet) {
    fleet.replicas[0].respawn();
    fleet.replicas[0].wait_ready().await;
}

async fn expect_probation(fleet: &Fleet) {
    fleet.expect_problem("a: it has crashed 2 times in a row").await;
    eventually("the other has all shards", async || {
        fleet.status().await.shards.iter().all(|shard| shard.holder.as_deref() == Some("b"))
    })
    .await;
    throughout(L / 2, "it holds nothing", async || {
        member(fleet).await.is_some_and(|it| it.shards.is_empty())
    })
    .await;
    Work::round(fleet).await.served(fleet).await;
}

#[tokio::test]
async fn its_member_lease_tells_of_the_crashes() {
    let mut fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await.serve(2, &[]).await;
    restart(&mut fleet).await;
    assert!(member(&fleet).await.unwrap().eligible, "one crash is no loop");
    restart(&mut fleet).await;
    expect_probation(&fleet).await;
    fleet.expect_all_clear("crashed").await;
}

/// The kubelet waits up to five minutes between restarts, and the member Lease is deleted after one lease period.
#[tokio::test]
async fn its_state_directory_tells_of_crashes_that_lie_far_apart() {
    let mut fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await;
    let directory = fleet.plane.dir().join("state");
    std::fs::create_dir(&directory).unwrap();
    install_crds(&fleet.plane).await;
    fleet.launch(1, &["--state-dir", directory.to_str().unwrap()], fleet.rights()).await;
    fleet.launch(1, &[], fleet.rights()).await;
    fleet.settle().await;
    Work::first(&fleet).await.served(&fleet).await;
    restart(&mut fleet).await;
    fleet.replicas[0].process.kill();
    eventually("its member Lease is gone", async || member(&fleet).await.is_none()).await;
    restart(&mut fleet).await;
    expect_probation(&fleet).await;

    fleet.replicas[0].stop().await;
    restart(&mut fleet).await;
    assert!(member(&fleet).await.unwrap().eligible, "a clean exit ends the loop");
}
