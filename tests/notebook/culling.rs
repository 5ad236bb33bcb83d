//! The culler stops only what it has seen idle in the present run.

use std::time::Duration;

use dogwatch::testbed::ControlPlane;
use futures::FutureExt;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::common::{ReplicaBuilder, equal, eventually, plane_with_crds, side_by_side};
use crate::servers::{Answer, Servers};
use crate::team::*;

/// A replica that checks twice a second, where an hour is too long to be idle.
pub fn culler<'a>(plane: &'a ControlPlane, identity: &str, probe_via: &str) -> ReplicaBuilder<'a> {
    replica(plane, identity).env("ENABLE_CULLING", "True").env("CULL_IDLE_TIME", "60").args([
        "--idleness-check-period",
        "500ms",
        "--cull-idle-time-min",
        "1s",
        "--probe-via",
        probe_via,
    ])
}

/// What Kubeflow's culler leaves on a notebook that it last saw active long ago.
pub fn stale() -> Value {
    annotations(json!({LAST_ACTIVITY: ago(20 * HOUR), CHECKED: ago(20 * HOUR)}))
}

#[tokio::test]
async fn unknown_is_not_idle_and_every_signal_counts() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let replica = culler(&plane, "only", &servers.url)
        .args(["--probe-timeout=2s", "--notebook-metrics-names"])
        .start()
        .await;
    let (long_ago, just_now) = (ago(10 * HOUR), ago(Duration::ZERO));

    let unknowns = [
        ("hangs", Answer::Hang, "timed out"),
        ("forbids", Answer::Status(403), "HTTP 403"),
        ("lacks", Answer::Status(404), "HTTP 404"),
        ("boots", Answer::Status(503), "HTTP 503"),
        ("babbles", Answer::Body("<html>".into()), "not the JSON"),
        ("floods", Answer::Body(format!("[{}]", " ".repeat(2 << 20))), "over 1 MiB"),
        ("redirects", Answer::Redirect, "redirected"),
        ("garbles", Answer::kernel("idle", "yesterday"), "unreadable timestamp"),
        ("foresees", Answer::kernel("idle", "2999-01-01T00:00:00Z"), "in the future"),
    ];
    let active = ["computes", "types", "edits", "spoilt", "postdated"];
    for name in active.into_iter().chain(["no-kernels", "idle-kernel", "lost-terminals"]) {
        servers.kernels(name, Answer::no_kernels());
    }
    servers.kernels("computes", Answer::kernel("busy", &long_ago));
    servers.kernels("idle-kernel", Answer::kernel("idle", &long_ago));
    servers.answer(
        "types",
        "terminals",
        Answer::Body(json!([{"name": "1", "last_activity": just_now}]).to_string()),
    );
    servers.answer("edits", "status", Answer::Body(json!({"last_activity": just_now}).to_string()));
    servers.answer("lost-terminals", "terminals", Answer::Status(500));
    for (name, answer, _) in &unknowns {
        servers.kernels(name, answer.clone());
        team.old_notebook(name, stale()).await;
    }
    for name in ["computes", "types", "edits", "lost-terminals", "no-kernels", "idle-kernel"] {
        team.old_notebook(name, stale()).await;
    }
    for (name, text) in [("spoilt", "garbage"), ("postdated", "2999-01-01T00:00:00Z")] {
        team.old_notebook(name, annotations(json!({LAST_ACTIVITY: text}))).await;
    }

    // Kernels alone are enough, as behind Istio. The warning comes first.
    for name in ["no-kernels", "idle-kernel"] {
        team.until("StatefulSet", name, "/spec/replicas", 0).await;
        let culled = team.event(name, "Culled", "idle since").await;
        let version =
            |event: &Value| event["metadata"]["resourceVersion"].as_str().unwrap().parse::<u64>().unwrap();
        assert!(version(&team.event(name, "CullingSoon", "will be stopped").await) < version(&culled));
        assert_eq!(team.annotation(name, LAST_ACTIVITY).await, None);
        let labels = [("namespace", "team"), ("name", name)];
        assert_eq!(replica.metric("notebook_culling_total", &labels).await, 1.0);
        let stopped = team.until_stopped(name).await.as_second() as f64;
        assert_eq!(replica.metric("last_notebook_culling_timestamp_seconds", &labels).await, stopped);
    }
    let reason = team.explain("idle-kernel").await["reason"].to_string();
    assert!(reason.contains(&format!("idle since {long_ago}, and the limit is 1h")), "{reason}");

    for (name, _, why) in unknowns.iter().chain([&("lost-terminals", Answer::Hang, "HTTP 500")]) {
        team.event(name, "IdlenessUnknown", why).await;
        servers.checked(name, 2).await;
        assert!(!team.is_stopped(name).await, "{name}");
    }
    assert!(team.explain("forbids").await["culling"].to_string().contains("HTTP 403"));
    assert!(
        replica.metric("dogwatch_idle_probes_total", &[("kind", "Notebook"), ("result", "unknown")]).await
            >= 20.0
    );
    for name in ["spoilt", "postdated"] {
        team.event(name, "InvalidAnnotation", "Counting from now").await;
    }

    // A kernel older than the record does not take it back, and watching costs no writes.
    servers.kernels("computes", Answer::kernel("idle", &long_ago));
    team.settle().await;
    let writes = team.writes().len();
    servers.checked("computes", 6).await;
    assert_eq!(team.writes()[writes..].iter().map(|write| &write.uri).collect::<Vec<_>>(), [""; 0]);
    for name in active {
        let annotations = team.get("Notebook", name).await["metadata"]["annotations"].take();
        assert!(annotations[STOPPED].is_null() && annotations[CHECKED].is_null(), "{name}: {annotations}");
        assert!(
            (just_now.parse().unwrap()..=Timestamp::now()).contains(&time(&annotations[LAST_ACTIVITY])),
            "{name}"
        );
    }
    let forecast = team.explain("types").await;
    assert_eq!(time(&forecast["stopsAt"]), time(&forecast["lastActivity"]) + HOUR + HOUR / 20);
}

#[tokio::test]
async fn wrong_clocks_redirects_and_dead_kernels_are_judged_rightly() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let first = culler(&plane, "first", &servers.url).start().await;
    let serve = async |name, answer| {
        servers.kernels(name, answer);
        team.old_notebook(name, stale()).await;
    };
    let behind = async {
        serve("behind", Answer::Behind).await;
        servers.checked("behind", 6).await;
        assert!(!team.is_stopped("behind").await);
    };
    let stopped = async |name, answer| {
        serve(name, answer).await;
        team.until_stopped(name).await;
    };
    let unknown = async |name, answer, why| {
        serve(name, answer).await;
        team.event(name, "IdlenessUnknown", why).await;
        servers.checked(name, 3).await;
    };
    side_by_side([
        ("behind", behind.boxed_local()),
        ("slash", stopped("slash", Answer::RedirectTo("kernels/")).boxed_local()),
        ("dead", stopped("dead", Answer::kernel("dead", &ago(10 * HOUR))).boxed_local()),
        (
            "odd state",
            unknown("odd", Answer::kernel("unknown", &ago(10 * HOUR)), "a kernel is in a state")
                .boxed_local(),
        ),
        ("login", unknown("login", Answer::RedirectTo("../login?next=api"), "redirected").boxed_local()),
        (
            "neighbour",
            unknown("nosy", Answer::RedirectTo("../../slash/api/kernels/"), "redirected").boxed_local(),
        ),
        ("loop", unknown("loop", Answer::RedirectTo("kernels"), "redirected").boxed_local()),
    ])
    .await;

    // It is used once while no replica looks, for longer than its limit.
    first.stop().await;
    servers.kernels("behind", Answer::kernel("idle", &ago(9 * HOUR)));
    team.patch("Notebook", "behind", stale()).await;
    let _second = culler(&plane, "second", &servers.url).start().await;
    servers.checked("behind", 6).await;
    assert!(!team.is_stopped("behind").await);
}

#[tokio::test]
async fn every_clock_belongs_to_the_present_run() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let first = culler(&plane, "first", &servers.url).start().await;

    // The reported bug: stopped, stale annotation, started, 503 while it boots.
    servers.kernels("lab", Answer::no_kernels());
    team.old_notebook("lab", stale()).await;
    team.until("StatefulSet", "lab", "/spec/replicas", 0).await;
    team.delete("Pod", "lab-0").await;
    servers.kernels("lab", Answer::Status(503));
    team.annotate("lab", STOPPED, Value::Null).await;
    team.until("StatefulSet", "lab", "/spec/replicas", 1).await;
    team.run_pod("lab", Duration::ZERO).await;
    team.patch("Notebook", "lab", stale()).await;
    servers.checked("lab", 3).await;
    servers.kernels("lab", Answer::no_kernels());
    team.patch("Notebook", "lab", stale()).await;
    servers.checked("lab", 4).await;

    // Stopped and started by its user so quickly that the old pod is still there.
    servers.kernels("quick", Answer::Status(403));
    team.old_notebook("quick", stale()).await;
    team.annotate("quick", STOPPED, "now").await;
    team.until("StatefulSet", "quick", "/spec/replicas", 0).await;
    team.annotate("quick", STOPPED, Value::Null).await;
    team.until("StatefulSet", "quick", "/spec/replicas", 1).await;
    team.patch("Notebook", "quick", stale()).await;
    servers.kernels("quick", Answer::kernel("idle", &ago(10 * HOUR)));
    servers.checked("quick", 4).await;
    assert!(!team.is_stopped("lab").await && !team.is_stopped("quick").await);

    // A successor inherits the deadline, and has nothing to write.
    let clock = async || (team.annotation("lab", LAST_ACTIVITY).await, team.annotation("lab", RECORD).await);
    let (before, writes) = (clock().await, team.writes().len());
    assert!(before.1.as_ref().unwrap().contains("stopsAt"));
    first.stop().await;
    let second = culler(&plane, "second", &servers.url).start().await;
    servers.checked("lab", 4).await;
    assert_eq!((clock().await, team.writes().len()), (before, writes));

    // A stop is a compare-and-swap. Here its user is back between each look and its write.
    servers.kernels("raced", Answer::AfterTouching(team.api("Notebook").into()));
    team.old_notebook("raced", stale()).await;
    eventually("its stops are refused", async || {
        let warned = !team.events("raced", "CullingSoon").await.is_empty();
        warned
            && team
                .writes()
                .iter()
                .filter(|write| write.name == "raced" && write.subresource.is_empty() && write.code == 409)
                .count()
                >= 4
    })
    .await;
    assert!(!team.is_stopped("raced").await);

    // With culling off, the forecast that no longer holds is withdrawn.
    second.stop().await;
    let _third = replica(&plane, "third").start().await;
    eventually("the record is removed", async || equal(team.annotation("lab", RECORD).await, None)).await;
}

#[tokio::test]
#[ignore = "slow: makes 500 notebooks"]
async fn full_five_hundred_hanging_notebooks_delay_no_other() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    // No probe times out during the test, so whatever waited for one would never happen.
    let _replica = culler(&plane, "only", &servers.url).args(["--probe-timeout", "1h"]).start().await;
    let names: Vec<_> = (0..500).map(|number| format!("hangs-{number}")).collect();
    for some in names.chunks(20) {
        some.iter().for_each(|name| servers.kernels(name, Answer::Hang));
        futures::future::join_all(some.iter().map(|name| team.old_notebook(name, stale()))).await;
    }
    eventually("every one hangs", async || names.iter().all(|name| servers.probes(name) > 0)).await;

    servers.kernels("idle", Answer::no_kernels());
    team.old_notebook("idle", stale()).await;
    team.until("StatefulSet", "idle", "/spec/replicas", 0).await;
}
