//! An administrator's pause holds back every stop, at once, and nothing else.

use dogwatch::testbed::{Fault, Requests};
use serde_json::json;

use crate::common::{equal, eventually, plane_with_crds, report};
use crate::culling::{culler, stale};
use crate::servers::{Answer, Servers};
use crate::team::*;

#[tokio::test]
async fn no_notebook_is_stopped_during_a_pause_or_while_that_cannot_be_told() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let mut replica = culler(&plane, "only", &servers.url).start().await;
    let paused = report(&plane, &["pause", "--reason", "exams <this> week"]).await;
    assert_eq!(paused["problems"], json!([]));
    for tool in [&["status"][..], &["sessions", "-A"], &["explain", "team"], &["pause"]] {
        assert_eq!(report(&plane, tool).await["stopsPaused"]["reason"], "exams <this> week", "{tool:?}");
    }

    servers.kernels("idle", Answer::no_kernels());
    team.old_notebook("idle", stale()).await;
    team.event("idle", "CullingDelayed", "has paused all stops").await;
    // It outlasts the replicas, and its owner can still stop a notebook.
    replica.stop().await;
    replica.respawn();
    team.old_notebook("done", json!({})).await;
    team.annotate("done", STOPPED, "by its owner").await;
    team.until("StatefulSet", "done", "/spec/replicas", 0).await;
    let held = async |reason| replica.metric("dogwatch_stops_held_total", &[("reason", reason)]).await;
    eventually("the new process holds the stop back", async || held("paused").await > 1.0).await;
    assert!(!team.is_stopped("idle").await);

    let unreadable = replica.proxy.inject(Requests::lists().name("dogwatch-paused"), Fault::InternalError);
    assert!(report(&plane, &["resume"]).await["stopsPaused"].is_null());
    team.event("idle", "CullingDelayed", "cannot tell").await;
    eventually("it goes on asking", async || held("unreadable").await > 2.0).await;
    assert!(!team.is_stopped("idle").await);

    unreadable.lift();
    team.until_stopped("idle").await;
    let made = async || replica.metric("dogwatch_stops_total", &[("action", "stop")]).await;
    eventually("the stop is counted", async || equal(made().await, 1.0)).await;
}
