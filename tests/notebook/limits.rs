//! Which limit applies, and the brakes on stopping.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use crate::common::{eventually, metrics_api, plane_with_crds};
use crate::culling::{culler, stale};
use crate::servers::{Answer, Servers};
use crate::team::*;

#[tokio::test]
async fn limits_come_from_annotations_gpus_and_opt_in_flags() {
    let plane = plane_with_crds().await;
    let (team, strict) = (Team::new(&plane, "team").await, Team::new(&plane, "strict").await);
    let servers = Servers::start().await;
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "strict", "annotations": {IDLE_TIME: "10m"}}});
    plane.apply_object(&namespace).await.unwrap();
    let flags = [
        "--cull-idle-time-gpu=10m",
        "--cull-idle-time-max=4h",
        "--cull-unreachable-time=3s",
        "--cull-failed-time=3s",
    ];
    let _replica = culler(&plane, "only", &servers.url).args(flags).start().await;

    let limit = |limit| annotations(json!({IDLE_TIME: limit}));
    let gpu = pod_spec(
        json!({"containers": [{"name": "server", "image": "cuda", "resources": {"limits": {"nvidia.com/gpu": 1}}}]}),
    );
    let cases = [
        (&team, "default", json!({}), HOUR / 2, false),
        (&team, "shortened", limit("10m"), HOUR / 2, true),
        (&team, "extended", limit("3h"), 2 * HOUR, false),
        (&team, "greedy", limit("never"), 5 * HOUR, true),
        (&team, "gpu", gpu, HOUR / 2, true),
        (&strict, "inherits", json!({}), HOUR / 2, true),
    ];
    for (team, name, patch, idle_for, _) in &cases {
        servers.kernels(name, Answer::kernel("idle", &ago(*idle_for)));
        team.old_notebook(name, patch.clone()).await;
    }
    let began = Timestamp::now();
    for (name, code) in [("down", 503), ("crashes", 503), ("refuses", 403)] {
        servers.kernels(name, Answer::Status(code));
        team.old_notebook(name, merged(stale(), with_claim())).await;
    }
    let crashing = container("server", json!({"waiting": {"reason": "CrashLoopBackOff"}}));
    team.set_status("Pod", "crashes-0", json!({"containerStatuses": [crashing]})).await;

    for (name, state) in [("down", "unreachable since"), ("crashes", "failing since")] {
        assert!(team.until_stopped(name).await >= began + Duration::from_secs(2), "{name} was stopped early");
        team.event(name, "Culled", state).await;
    }
    servers.checked("refuses", 4).await;
    team.event("greedy", "InvalidAnnotation", "Using 4h").await;
    for (team, name, _, _, is_due) in cases {
        if is_due {
            team.until_stopped(name).await;
        } else {
            servers.checked(name, 3).await;
        }
    }
}

#[tokio::test]
async fn cpu_a_dry_run_and_the_cap_decide_how_much_is_stopped() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    plane.apply_object(&metrics_api()).await.unwrap();

    let by_cpu = culler(&plane, "cpu", &servers.url).args(["--cull-cpu-threshold", "100m"]).start().await;
    let cases = [
        ("rstudio-idle", "group-two", Answer::Status(404), Some("2000000n")),
        ("rstudio-busy", "group-two", Answer::Status(404), Some("900m")),
        ("no-metrics", "group-two", Answer::Status(404), None),
        ("with-token", "jupyter", Answer::Status(403), Some("2m")),
        ("background-job", "jupyter", Answer::no_kernels(), Some("900m")),
    ];
    let began = Timestamp::now();
    for (name, kind, answer, cpu) in &cases {
        servers.kernels(name, answer.clone());
        if let Some(cpu) = cpu {
            let usage = json!({
                "apiVersion": "metrics.k8s.io/v1beta1", "kind": "PodMetrics",
                "metadata": {"namespace": "team", "name": format!("{name}-0")},
                "containers": [{"name": "server", "usage": {"cpu": cpu}}],
            });
            plane.apply_object(&usage).await.unwrap();
        }
        let own = annotations(json!({"notebooks.kubeflow.org/server-type": kind, IDLE_TIME: "3s"}));
        team.old_notebook(name, merged(stale(), own)).await;
    }
    assert!(
        team.until_stopped("rstudio-idle").await >= began + Duration::from_secs(2),
        "one sample was taken for the past"
    );
    team.event("no-metrics", "IdlenessUnknown", "metrics API").await;
    for (name, ..) in &cases[1..] {
        servers.checked(name, 4).await;
        team.delete("Notebook", name).await;
    }
    by_cpu.stop().await;

    let dry = culler(&plane, "dry", &servers.url).args(["--cull-dry-run"]).start().await;
    let idle = ["one", "two", "three"];
    for name in idle {
        servers.kernels(name, Answer::no_kernels());
        team.old_notebook(name, stale()).await;
    }
    for name in idle {
        team.event(name, "WouldCull", "idle since").await;
        servers.checked(name, 3).await;
    }
    dry.stop().await;

    let _capped =
        culler(&plane, "capped", &servers.url).args(["--cull-max-stops-per-minute", "2"]).start().await;
    eventually("two are stopped and the third is told to wait", async || {
        let (mut stopped, mut delayed) = (0, 0);
        for name in idle {
            stopped += usize::from(team.is_stopped(name).await);
            delayed += team.events(name, "CullingDelayed").await.len();
        }
        crate::common::equal((stopped, delayed), (2, 1))
    })
    .await;
}

#[tokio::test]
async fn a_node_whose_clock_is_behind_brings_no_stop_forward() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let _replica = culler(&plane, "only", &servers.url).start().await;
    let lag = 10 * HOUR;
    let cases = [
        ("just-started", Duration::ZERO, Answer::no_kernels()),
        ("just-used", 24 * HOUR, Answer::kernel("idle", &ago(lag))),
        ("idle", 24 * HOUR, Answer::kernel("idle", &ago(lag + 2 * HOUR))),
    ];
    for (name, age, answer) in cases {
        servers.kernels(name, answer);
        team.pod_on_slow_node(name, pod_template(name), age, lag).await;
        team.notebook(name, stale()).await;
        team.adopt_pod(name).await;
    }
    team.until_stopped("idle").await;
    for name in ["just-started", "just-used"] {
        team.assert_keeps_running(&servers, name).await;
    }
}

#[tokio::test]
async fn a_namespace_that_cannot_be_read_may_have_the_longest_limit() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "team", "annotations": {IDLE_TIME: "3h"}}});
    plane.apply_object(&namespace).await.unwrap();
    let replica = culler(&plane, "only", &servers.url).rights([required_rights()]);
    let _replica = replica.args(["--cull-idle-time-max=4h"]).start().await;
    for (name, idle_for) in [("within", 2 * HOUR), ("beyond", 5 * HOUR)] {
        servers.kernels(name, Answer::kernel("idle", &ago(idle_for)));
        team.old_notebook(name, stale()).await;
    }
    team.until_stopped("beyond").await;
    team.assert_keeps_running(&servers, "within").await;
    team.event("within", "NamespaceUnreadable", "4h").await;
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn a_replica_whose_clock_is_ahead_stops_nothing() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let _replica = culler(&plane, "only", &servers.url).clock("+2h").start().await;
    servers.kernels("lab", Answer::kernel("idle", &ago(Duration::ZERO)));
    team.old_notebook("lab", stale()).await;
    team.assert_keeps_running(&servers, "lab").await;
    team.event("lab", "CullingDelayed", "clock is ahead").await;
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn a_replica_whose_clock_is_behind_leaves_no_early_time_for_its_successor() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let behind = culler(&plane, "behind", &servers.url).clock("-2h").start().await;
    servers.kernels("lab", Answer::kernel("busy", &ago(5 * HOUR)));
    servers.kernels("idle", Answer::no_kernels());
    team.old_notebook("lab", stale()).await;
    team.assert_keeps_running(&servers, "lab").await;
    // The replica cannot tell which of the two clocks is the wrong one.
    team.old_notebook("idle", stale()).await;
    team.assert_keeps_running(&servers, "idle").await;
    team.event("idle", "CullingDelayed", "clock is behind").await;
    behind.stop().await;

    // The kernel has been shut down, so only what is stored tells of its work.
    servers.kernels("lab", Answer::no_kernels());
    let _successor = culler(&plane, "right", &servers.url).start().await;
    team.until_stopped("idle").await;
    team.assert_keeps_running(&servers, "lab").await;
}
