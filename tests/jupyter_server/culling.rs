//! Hibernation for idleness and age, against a stand-in for Jupyter that plays one part per session.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{Path, RawQuery};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use axum::{Json, Router};
use futures::FutureExt;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::common::*;
use crate::world::*;

/// By session: how often its status was asked for, and the last `Authorization` and query.
type Probes = Arc<Mutex<HashMap<String, (usize, String)>>>;

pub async fn stand_in() -> (String, Probes) {
    let probes = Probes::default();
    let seen = probes.clone();
    let answer = async move |Path((name, endpoint)): Path<(String, String)>,
                             RawQuery(query): RawQuery,
                             headers: HeaderMap| {
        if endpoint == "status" {
            let mut seen = seen.lock();
            let (count, request) = seen.entry(name.clone()).or_default();
            let authorization = headers.get("authorization").map_or("", |value| value.to_str().unwrap());
            (*count, *request) = (*count + 1, format!("{authorization} ?{}", query.unwrap_or_default()));
        }
        let kernel_state = match name.as_str() {
            "computing" | "old" => "busy",
            "dead" => "dead",
            _ => "idle",
        };
        let behind = jiff::Timestamp::now() - std::time::Duration::from_secs(36_000);
        Ok(Json(match (name.as_str(), endpoint.as_str()) {
            ("booting", _) => return Err(StatusCode::SERVICE_UNAVAILABLE),
            ("locked-out", _) => return Err(StatusCode::FORBIDDEN),
            ("patchy", _) if seen.lock().get(&name).is_some_and(|(count, _)| count % 2 == 1) => {
                return Err(StatusCode::BAD_GATEWAY);
            }
            (_, "status") => {
                json!({"started": LONG_AGO, "last_activity": LONG_AGO, "kernels": 1, "connections": u8::from(name == "connected")})
            }
            ("behind-login", _) => return Err(StatusCode::FOUND),
            ("behind", "kernels") => json!([{"execution_state": "idle", "last_activity": behind}]),
            (_, "kernels") => json!([{"execution_state": kernel_state, "last_activity": LONG_AGO}]),
            _ => json!([]),
        }))
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let via = format!("--probe-via=http://{}", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, Router::new().route("/{name}/api/{endpoint}", get(answer))).into_future(),
    );
    (via, probes)
}

pub async fn run(world: &World, name: &str, culling: Value) {
    world.create_server(name, json!({"spec": {"culling": culling}})).await;
    world.run_pod(name, pod_status(true, LONG_AGO)).await;
    backdate_pod(&world.plane, &world.name, &format!("{name}-0"), LONG_AGO).await;
}

/// Waits until each session has been probed for longer than its limit, and checks that it still runs.
async fn assert_survive(world: &World, probes: &Probes, names: &[&str]) {
    probes.lock().clear();
    for name in names {
        eventually(&format!("{name} is probed"), async || {
            probes.lock().get(*name).is_some_and(|(count, _)| *count >= 5)
        })
        .await;
        assert_eq!(world.get(SERVERS, name).await["spec"]["jupyterServer"]["hibernated"], false, "{name}");
    }
}

#[tokio::test]
async fn only_what_is_seen_idle_or_too_old_is_hibernated() {
    let (world, (via, probes)) = (World::start().await, stand_in().await);
    world.install_metrics_api().await;
    let replica = world
        .replica("a")
        .args([&via])
        .env("JUPYTER_SERVER_IDLE_CHECK_INTERVAL_SECONDS", "1")
        .env("CPU_USAGE_MILLICORES_IDLE_THRESHOLD", "500")
        .start()
        .await;
    let in_use = ["computing", "connected", "crunching", "booting", "unmeasured", "behind"];
    for name in in_use.into_iter().chain(["idle", "behind-login"]) {
        if name != "unmeasured" {
            world.set_cpu(name, if name == "crunching" { "600m" } else { "400m" }).await;
        }
        run(&world, name, json!({"idleSecondsThreshold": 1})).await;
    }
    run(&world, "old", json!({"maxAgeSecondsThreshold": 3600})).await;
    run(&world, "unlimited", json!({})).await;
    world.set_cpu("patient", "1m").await;
    run(&world, "patient", json!({"idleSecondsThreshold": 3600})).await;

    for (name, why) in [
        ("idle", "idleSecondsThreshold"),
        ("behind-login", "idleSecondsThreshold"),
        ("old", "maxAgeSecondsThreshold"),
    ] {
        let annotations = world.until_state(name, "hibernated").await["metadata"]["annotations"].take();
        let note: Value = serde_json::from_str(text(&annotations["renku.io/hibernation"])).unwrap();
        let date = &annotations["renku.io/hibernationDate"];
        assert_eq!(note, json!({"branch": "", "commit": "", "dirty": "", "synchronized": "", "date": date}));
        assert_contains(date, "+00:00");
        assert_contains(&world.event(name, "Culled").await["message"], why);
    }
    let sent = probes.lock()["idle"].1.clone();
    assert_eq!(sent, format!("token {} ?no_track_activity=1", world.token("idle").await));

    assert_survive(&world, &probes, &in_use).await;
    assert!(!probes.lock().contains_key("unlimited"));
    assert_eq!(
        world.get(SERVERS, "computing").await["metadata"]["annotations"]["renku.io/lastActivityDate"],
        ""
    );
    assert_contains(
        &world.event("unmeasured", "IdlenessUnknown").await["message"],
        "--jupyter-cpu-threshold off",
    );
    assert_contains(&world.explain("booting").await["problems"][0], "HTTP 503");
    assert_contains(&world.explain("patient").await["culling"], "if it stays idle");
    assert!(
        replica
            .metric("dogwatch_idle_probes_total", &[("kind", "JupyterServer"), ("result", "unknown")])
            .await
            > 0.0
    );
    let plan = world.report(&["plan"]).await;
    let uncullable =
        plan["sessions"].as_array().unwrap().iter().find(|session| session["name"] == "unmeasured").unwrap();
    assert_contains(&uncullable["cannotCull"], "metrics API");
    world.until_at_rest(&replica).await;
    replica.stop().await;

    // Without a CPU signal, a kernel that cannot be seen may be computing.
    let replica = world.replica("b").args([
        &via,
        "--jupyter-idle-check-period=1s",
        "--jupyter-cpu-threshold=off",
        "--cull-dry-run",
    ]);
    let _replica = replica.start().await;
    world.hibernate("behind-login", false).await;
    assert_contains(
        &world.event("unmeasured", "WouldCull").await["message"],
        "Would be hibernated: idle since",
    );
    assert_contains(&world.event("behind-login", "IdlenessUnknown").await["message"], "redirected");
    assert_survive(&world, &probes, &["unmeasured"]).await;
}

#[tokio::test]
async fn a_limit_is_kept_to_the_second_between_checks_and_a_wrong_clock_is_not_idleness() {
    let (world, (via, probes)) = (World::start().await, stand_in().await);
    // No check comes in its turn during this test.
    let flags = [&via, "--jupyter-idle-check-period=1000h", "--jupyter-cpu-threshold=off"];
    let _replica = world.replica("a").args(flags).start().await;
    let ends = async |name, threshold: &str| {
        let began = jiff::Timestamp::now().as_second();
        world.create_server(name, json!({"spec": {"culling": {threshold: 4}}})).await;
        world.run_pod(name, pod_status(true, &now())).await;
        let server = world.until_state(name, "hibernated").await;
        let date: jiff::Timestamp =
            text(&server["metadata"]["annotations"]["renku.io/hibernationDate"]).parse().unwrap();
        assert!(date.as_second() >= began + 4, "{name} was stopped early");
    };
    let behind = async {
        run(&world, "behind", json!({"idleSecondsThreshold": 1})).await;
        eventually("it is probed again and again", async || {
            probes.lock().get("behind").is_some_and(|it| it.0 >= 4)
        })
        .await;
        assert_eq!(world.get(SERVERS, "behind").await["spec"]["jupyterServer"]["hibernated"], false);
    };
    side_by_side([
        ("idle", ends("idle", "idleSecondsThreshold").boxed_local()),
        ("dead", ends("dead", "idleSecondsThreshold").boxed_local()),
        ("age", ends("old", "maxAgeSecondsThreshold").boxed_local()),
        ("behind", behind.boxed_local()),
    ])
    .await;
}

#[tokio::test]
async fn its_owner_is_warned_of_lost_files_and_a_slow_node_does_not_age_it() {
    let (world, (via, probes)) = (World::start().await, stand_in().await);
    let _replica = world.replica("a").args([&via, "--jupyter-idle-check-period=500ms"]).start().await;
    let aged = json!({"spec": {"culling": {"maxAgeSecondsThreshold": 3600}}});
    let warned = async |name, has_claim: bool| {
        let since = format!("{:.0}", jiff::Timestamp::now() - std::time::Duration::from_secs(3000));
        world
            .create_server(
                name,
                merged(aged.clone(), json!({"spec": {"storage": {"pvc": {"enabled": has_claim}}}})),
            )
            .await;
        world.run_pod(name, pod_status(true, &since)).await;
        backdate_pod(&world.plane, &world.name, &format!("{name}-0"), &since).await;
        let warning = world.event(name, "CullingSoon").await["message"].to_string();
        assert!(
            warning.contains("will be hibernated at") && warning.contains("its files") != has_claim,
            "{warning}"
        );
        assert_eq!(world.explain(name).await["losesFiles"], !has_claim);
    };
    let on_a_slow_node = async {
        world.create_server("behind-login", aged.clone()).await;
        world.run_pod("behind-login", pod_status(true, LONG_AGO)).await;
        assert_survive(&world, &probes, &["behind-login"]).await;
        assert_eq!(
            world.explain("behind-login").await["unreadSignals"],
            json!(["api/kernels", "api/terminals"])
        );
    };
    side_by_side([
        ("an emptyDir", warned("scratch", false).boxed_local()),
        ("a claim", warned("kept", true).boxed_local()),
        ("a slow node", on_a_slow_node.boxed_local()),
    ])
    .await;
}
