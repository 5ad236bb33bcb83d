//! Replacing an operator that has one leader.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use dogwatch::testbed::{ControlPlane, Fault, Process, Requests, Rights};

use crate::common::{eventually, throughout, within};
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs `cargo build --examples --manifest-path benches/peers/Cargo.toml`"]
async fn full_the_ring_waits_for_a_real_leader_and_then_keeps_it_out() {
    let plane = plane_with_widgets().await;
    let start_old_operator = |log: &str| {
        let mut command = Command::new(
            Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/peers/target/debug/examples/single-leader"),
        );
        command.env("KUBECONFIG", plane.kubeconfig());
        Process::spawn(command, plane.dir().join(log)).expect("build benches/peers first")
    };
    let old = start_old_operator("old.log");
    eventually("the old operator leads", async || old.log().contains("leading")).await;

    let settings = |identity| settings(identity).predecessor_lease("default", "old-operator");
    let a = Member::start_with(&plane, "a", settings("a"), widgets).await;
    let b = Member::start_with(&plane, "b", settings("b"), widgets).await;
    put_widget(&plane, NAMESPACES[0], "early", 1).await;
    // Longer than the old Lease lasts without a renewal.
    throughout(Duration::from_secs(9), "the ring holds nothing", async || {
        a.held().is_empty() && b.held().is_empty()
    })
    .await;
    assert!(!old.log().contains("following"));
    assert!(a.handle.is_ready() && a.get("/shards").await.1.contains(r#""waitingForPredecessor":true"#));

    old.kill();
    eventually("the ring takes over", async || is_served(&plane, NAMESPACES[0], "early").await).await;

    // The Lease is the ring's, not one replica's: it stays held when they come and go.
    let revived = start_old_operator("revived.log");
    a.stop().await;
    b.holds(2).await;
    eventually("it has campaigned for longer than its own Lease would last", async || {
        revived.log().lines().count() >= 10
    })
    .await;
    assert!(revived.log().lines().all(|line| line == "following"), "{}", revived.log());
    serve_new_widgets(&plane, "late").await;
}

/// The rights of a ring that may do only `verbs` with the predecessor's Lease.
async fn start_with_lease_rights(plane: &ControlPlane, verbs: &[&str]) -> Member {
    let settings = settings("a").predecessor_lease("north", "old-operator");
    Member::start_with_rights(plane, "a", settings, |ring| {
        widgets(ring);
        vec![
            Rights::none().allow(&["*"], &["widgets.example.com", "widgets.example.com/status", "events"]),
            Rights::all().in_namespace("default"),
            Rights::none().allow(verbs, &["leases.coordination.k8s.io"]).in_namespace("north"),
        ]
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_ring_that_cannot_renew_the_predecessors_lease_does_not_start_on_an_old_renewal() {
    let plane = plane_with_widgets().await;
    let spec = "{holderIdentity: dogwatch/default/widgets, leaseDurationSeconds: 300}";
    let metadata = "{name: old-operator, namespace: north}";
    let lease =
        format!("{{apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {metadata}, spec: {spec}}}");
    plane.apply(&lease).await.unwrap();
    let member = start_with_lease_rights(&plane, &["get"]).await;
    throughout(Duration::from_secs(10), "the ring holds nothing", async || member.held().is_empty()).await;
    let _grant = member.user.grant(Rights::all()).await.unwrap();
    member.holds(2).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow"]
async fn full_the_ring_stops_before_a_lease_that_it_cannot_read_runs_out() {
    let plane = plane_with_widgets().await;
    let member = start_with_lease_rights(&plane, &["get", "create", "update"]).await;
    member.holds(2).await;
    let refusal =
        member.proxy.inject(Requests::all().resource("leases").namespace("north"), Fault::Forbidden);
    throughout(Duration::from_secs(90), "a short fault stops nothing", async || member.held().len() == 2)
        .await;
    within(Duration::from_secs(45), "the ring stops", async || member.held().is_empty()).await;
    refusal.lift();
    member.holds(2).await;
}
