//! An administrator's pause holds back hibernation and deletion alike.

use serde_json::json;

use crate::common::*;
use crate::culling::{run, stand_in};
use crate::expiry::{is_deleted, limited};
use crate::world::*;

#[tokio::test]
async fn no_session_is_hibernated_or_deleted_during_a_pause() {
    let world = World::start().await;
    let (via, _) = stand_in().await;
    let flags = [via.as_str(), "--jupyter-idle-check-period=500ms", "--jupyter-cpu-threshold=off"];
    let replica = world.replica("a").args(flags).start().await;
    assert_eq!(world.report(&["pause"]).await["problems"], json!([]));

    run(&world, "idle", json!({"idleSecondsThreshold": 1})).await;
    world.create_server("stuck", limited("starting", 1)).await;
    for name in ["idle", "stuck"] {
        assert_contains(&world.event(name, "CullingDelayed").await["message"], "has paused all stops");
    }
    throughout(A_WHILE, "both stay", async || {
        let is_hibernated = world.get(SERVERS, "idle").await["spec"]["jupyterServer"]["hibernated"] == true;
        !is_hibernated && !is_deleted(&world, "stuck").await
    })
    .await;

    world.report(&["resume"]).await;
    world.until(SERVERS, "idle", "/spec/jupyterServer/hibernated", true).await;
    eventually("the other is deleted", async || is_deleted(&world, "stuck").await).await;
    for action in ["stop", "delete"] {
        let made = async || replica.metric("dogwatch_stops_total", &[("action", action)]).await;
        eventually("it is counted", async || equal(made().await, 1.0)).await;
    }
}
