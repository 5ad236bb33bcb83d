//! The thresholds that delete a session and its files.

use dogwatch::testbed::{Fault, Requests};
use serde_json::{Value, json};

use crate::common::*;
use crate::world::*;

/// With no garbage collector here, a foreground deletion stays visible.
pub async fn is_deleted(world: &World, name: &str) -> bool {
    world.get(SERVERS, name).await["metadata"]["finalizers"] == json!(["foregroundDeletion"])
}

pub fn limited(state: &str, seconds: u64) -> Value {
    json!({"spec": {"culling": {format!("{state}SecondsThreshold"): seconds}, "storage": {"pvc": {"enabled": true}}}})
}

fn asleep(seconds: u64) -> Value {
    merged(limited("hibernated", seconds), json!({"spec": {"jupyterServer": {"hibernated": true}}}))
}

alone_and_beside_notebooks!(a_session_is_deleted_only_in_the_state_that_its_threshold_names);
async fn a_session_is_deleted_only_in_the_state_that_its_threshold_names(world: World) {
    let rehearsal = world.replica("a").args(["--cull-dry-run"]).start().await;
    let dated = json!({"metadata": {"annotations": {"renku.io/hibernationDate": LONG_AGO}}});
    world.create_server("starting", limited("starting", 1)).await;
    world.create_server("failed", limited("failed", 1)).await;
    world.run_pod("failed", json!({"phase": "Failed"})).await;
    world.create_server("hibernated", merged(asleep(3600), dated.clone())).await;
    world.create_server("undated", asleep(1)).await;
    let due = ["starting", "failed", "hibernated", "undated"];

    world.create_server("napping", limited("hibernated", 3600)).await;
    world.until_state("napping", "starting").await;
    world.patch(SERVERS, "napping", merged(asleep(3600), dated)).await;
    world.create_server("healthy", merged(limited("starting", 1), limited("failed", 1))).await;
    world.run_pod("healthy", pod_status(true, LONG_AGO)).await;
    world.create_server("for-ever", limited("starting", i64::MAX.unsigned_abs())).await;

    for name in due {
        assert_contains(&world.event(name, "WouldCull").await["message"], "Would be deleted");
        assert!(!is_deleted(&world, name).await, "{name}");
    }
    world.until_state("napping", "hibernated").await;
    world.until_state("healthy", "running").await;
    rehearsal.stop().await;
    let plan = world.report(&["plan"]).await;
    assert_eq!(planned(&plan, "hibernated"), ["delete JupyterServer/hibernated"]);
    assert_contains(&world.explain("napping").await["culling"], "due to be deleted");

    let replica = world.replica("b").start().await;
    // This replica cannot know that the first two never ran, so two more start under its eyes.
    world.create_server("never-started", limited("starting", 1)).await;
    world.create_server("never-worked", limited("failed", 1)).await;
    world.run_pod("never-worked", json!({"phase": "Failed"})).await;
    for name in due.into_iter().chain(["never-started", "never-worked"]) {
        assert_contains(&world.event(name, "Culled").await["message"], "SecondsThreshold allows");
        assert_eq!(is_deleted(&world, name).await, !due[..2].contains(&name), "{name}");
    }
    // The garbage collector's turn: what it removes must not come back.
    world.delete(CLAIMS, "never-started").await;

    // Two sessions recover, unknown to the caches, a moment before their time is up.
    world.create_server("recovers", json!({})).await;
    world.run_pod("recovers", pod_status(false, LONG_AGO)).await;
    world.until(SERVERS, "recovers", "/status/containerStates/regular/jupyter-server", "executing").await;
    let pods = replica.proxy.inject(Requests::watches().resource("pods"), Fault::DropEvents);
    world.set_pod_status("recovers", pod_status(true, &now())).await;
    eventually("the pod's recovery is dropped", async || pods.hits() > 0).await;
    let looks = || replica.proxy.count(Requests::verb("get").resource("pods").name("recovers-0"));
    world.patch(SERVERS, "recovers", limited("starting", 1)).await;

    let held = replica.proxy.inject(Requests::verb("delete").name("resumes"), Fault::InternalError);
    world.create_server("resumes", asleep(1)).await;
    eventually("its deletion is attempted", async || held.hits() > 0).await;
    replica.proxy.inject(Requests::watches().resource(SERVERS), Fault::DropEvents);
    world.hibernate("resumes", false).await;
    held.lift();
    eventually("the API server refuses the stale deletion", async || {
        world
            .plane
            .audit(Requests::verb("delete").name("resumes"))
            .unwrap()
            .iter()
            .any(|entry| entry.code == 409)
    })
    .await;
    eventually("the pod is read afresh", async || looks() > 0).await;

    throughout(A_WHILE, "the others stay", async || {
        let mut deleted = Vec::new();
        for name in ["napping", "healthy", "for-ever", "recovers", "resumes"] {
            deleted.extend(is_deleted(&world, name).await.then_some(name));
        }
        equal(deleted, [""; 0])
    })
    .await;
    assert_eq!(world.get(CLAIMS, "never-started").await, Value::Null);
}
