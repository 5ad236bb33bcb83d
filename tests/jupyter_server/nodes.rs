//! Sessions on a node that is lost, hangs or comes back. The tests set what the node controller and a kubelet would.

use std::time::Duration;

use dogwatch::testbed::Requests;
use serde_json::{Value, json};

use crate::common::*;
use crate::culling::{run, stand_in};
use crate::expiry::limited;
use crate::world::*;

/// The node controller changes nothing but this condition.
fn marked_unready() -> Value {
    json!({"conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": now()}]})
}

#[tokio::test]
async fn a_user_who_was_locked_out_gets_time_back() {
    let (world, (via, probes)) = (World::start().await, stand_in().await);
    let flags = [&via, "--jupyter-idle-check-period=500ms", "--jupyter-cpu-threshold=off"];
    let _replica = world.replica("a").args(flags).start().await;
    run(&world, "away", json!({"idleSecondsThreshold": 1_000_000_000})).await;
    world.until_state("away", "running").await;
    world.set_pod_status("away", marked_unready()).await;
    world.until_state("away", "starting").await;
    let overdue = json!({
        "metadata": {"annotations": {"renku.io/lastActivityDate": LONG_AGO}},
        "spec": {"culling": {"idleSecondsThreshold": 3600}},
    });
    world.patch(SERVERS, "away", overdue).await;

    // The kubelet never thought the pod unready, and reports the old time.
    world.set_pod_status("away", pod_status(true, LONG_AGO)).await;
    probes.lock().clear();
    let is_hibernated =
        async || world.get(SERVERS, "away").await["spec"]["jupyterServer"]["hibernated"] == true;
    eventually("it is probed", async || {
        is_hibernated().await || probes.lock().get("away").is_some_and(|it| it.0 >= 6)
    })
    .await;
    assert!(!is_hibernated().await);
    let stops_at: jiff::Timestamp = text(&world.explain("away").await["stopsAt"]).parse().unwrap();
    assert!((1800..3900).contains(&stops_at.duration_since(jiff::Timestamp::now()).as_secs()), "{stops_at}");
}

#[tokio::test]
async fn a_session_that_answers_is_not_ended_as_one_that_cannot_start() {
    let (world, (via, _)) = (World::start().await, stand_in().await);
    let _replica = world.replica("a").args([&via]).start().await;
    for name in ["computing", "patchy", "locked-out", "booting"] {
        world.create_server(name, limited("starting", 3600)).await;
        world.run_pod(name, pod_status(true, &now())).await;
        world.until_state(name, "running").await;
        world.set_pod_status(name, marked_unready()).await;
        world.patch(SERVERS, name, limited("starting", 1)).await;
    }
    world.until_state("booting", "hibernated").await;
    for name in ["computing", "patchy", "locked-out"] {
        throughout(A_WHILE, &format!("{name} stays"), async || {
            equal(world.get(SETS, name).await["spec"]["replicas"].take(), json!(1))
        })
        .await;
    }
    assert_contains(&world.event("computing", "NotCulled").await["message"], "Jupyter answers");
}

#[tokio::test]
async fn a_pod_that_is_stuck_on_a_lost_node_is_reported_and_never_forced() {
    let world = World::start().await;
    let replica = world.replica("a").start().await;
    world.create_server("lab", json!({})).await;
    world.run_pod("lab", pod_status(true, &now())).await;
    world.until_state("lab", "running").await;
    world.set_pod_status("lab", marked_unready()).await;
    terminate_pod(&world.plane, NAMESPACE, "lab-0", "w2", Duration::from_secs(57)).await;
    let explained = world.explain("lab").await;
    assert!(text(&explained["reason"]).contains("terminating"), "{explained}");

    let server = world.until(SERVERS, "lab", "/status/errorReason", "PodStuck").await;
    assert_contains(&server["status"]["error"], "node w2");
    assert_contains(&world.event("lab", "PodStuck").await["message"], "node w2");
    assert_eq!(replica.metric("dogwatch_stuck_pods", &[("node", "w2")]).await, 1.0);
    world.patch(SERVERS, "lab", json!({"metadata": {"annotations": {"dogwatch.dev/restart": "true"}}})).await;
    world.event("lab", "RestartDelayed").await;
    for hibernated in [false, true] {
        world.hibernate("lab", hibernated).await;
        world.until_state("lab", if hibernated { "hibernated" } else { "starting" }).await;
        assert_names_the_lost_node(&world.plane, NAMESPACE, "lab", "w2").await;
    }
    assert_eq!(replica.proxy.count(Requests::verb("delete").resource("pods")), 0);

    world.api("Pod").delete("lab-0", &kube::api::DeleteParams::default().grace_period(0)).await.unwrap();
    world.until(SERVERS, "lab", "/status/error", Value::Null).await;
    assert_eq!(replica.metric("dogwatch_stuck_pods", &[]).await, 0.0);
}

#[tokio::test]
async fn a_session_without_an_idle_threshold_is_never_listed_as_idle() {
    let (world, (via, _)) = (World::start().await, stand_in().await);
    let flags = [&via, "--jupyter-idle-check-period=500ms", "--jupyter-cpu-threshold=off"];
    let _replica = world.replica("a").args(flags).start().await;
    run(&world, "computing", json!({})).await;
    run(&world, "idle", json!({"idleSecondsThreshold": 1_000_000_000})).await;
    for name in ["computing", "idle"] {
        world.until_state(name, "running").await;
        world
            .patch(
                SERVERS,
                name,
                json!({"metadata": {"annotations": {"renku.io/lastActivityDate": LONG_AGO}}}),
            )
            .await;
    }
    let report = world.report(&["sessions", "-A", "--idle-for=1h"]).await;
    assert_eq!(
        Value::from_iter(report["sessions"].as_array().unwrap().iter().map(|it| it["name"].clone())),
        json!(["idle"])
    );
    assert_contains(&report["problems"][0], "1 running session");
}
