//! Notebooks on a node that is lost, drained or comes back. The tests set what the node controller and a
//! kubelet would.

use std::time::Duration;

use dogwatch::testbed::Requests;
use serde_json::{Value, json};

use crate::common::{assert_names_the_lost_node, eventually, plane_with_crds, terminate_pod};
use crate::culling::culler;
use crate::servers::{Answer, Servers};
use crate::team::*;

async fn record(team: &Team<'_>, name: &str) -> Value {
    serde_json::from_str(&team.annotation(name, RECORD).await.unwrap_or_default()).unwrap_or_default()
}

#[tokio::test]
async fn a_user_who_was_locked_out_gets_time_back_and_a_flapping_pod_is_stopped() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let _replica = culler(&plane, "only", &servers.url).start().await;
    let outage = async |name: &str| {
        servers.kernels(name, Answer::Status(503));
        eventually("the outage is seen", async || {
            record(&team, name).await["unreachableSince"].is_string() || team.is_stopped(name).await
        })
        .await;
        servers.kernels(name, Answer::no_kernels());
        eventually("the return is seen", async || record(&team, name).await["unreachableSince"].is_null())
            .await;
    };
    let returns = async {
        servers.kernels("away", Answer::Status(503));
        team.old_notebook("away", annotations(json!({LAST_ACTIVITY: ago(2 * HOUR)}))).await;
        outage("away").await;
        team.assert_keeps_running(&servers, "away").await;
        let left = time(&team.explain("away").await["stopsAt"]).duration_since(jiff::Timestamp::now());
        assert!((1800..3900).contains(&left.as_secs()), "{left}");
    };
    let flaps = async {
        servers.kernels("flaps", Answer::Status(503));
        team.old_notebook("flaps", annotations(json!({IDLE_TIME: "1s"}))).await;
        for _ in 0..12 {
            outage("flaps").await;
        }
        assert!(team.is_stopped("flaps").await, "{}", record(&team, "flaps").await);
    };
    tokio::join!(returns, flaps);
}

#[tokio::test]
async fn a_pod_that_is_stuck_on_a_lost_node_is_reported_and_never_forced() {
    let plane = plane_with_crds().await;
    let (team, replica) = (Team::new(&plane, "team").await, replica(&plane, "only").start().await);
    team.notebook("lab", json!({})).await;
    team.run_pod("lab", Duration::ZERO).await;
    team.set_status("Pod", "lab-0", json!({"conditions": [{"type": "Ready", "status": "False"}]})).await;
    terminate_pod(&plane, "team", "lab-0", "w2", Duration::from_secs(57)).await;

    let notebook = team.until("Notebook", "lab", "/status/conditions/0/reason", "PodStuck").await;
    assert!(notebook["status"]["conditions"][0]["message"].to_string().contains("node w2"), "{notebook}");
    team.event("lab", "PodStuck", "node w2").await;
    assert_eq!(replica.metric("dogwatch_stuck_pods", &[("node", "w2")]).await, 1.0);
    team.annotate("lab", "dogwatch.dev/restart", "true").await;
    team.event("lab", "RestartDelayed", "lab-0").await;
    assert_names_the_lost_node(&plane, "team", "lab", "w2").await;
    team.annotate("lab", STOPPED, "now").await;
    team.until("StatefulSet", "lab", "/spec/replicas", 0).await;
    assert_names_the_lost_node(&plane, "team", "lab", "w2").await;
    assert_eq!(replica.proxy.count(Requests::verb("delete").resource("pods")), 0);
}

#[tokio::test]
async fn a_drain_is_no_failure() {
    let plane = plane_with_crds().await;
    let (team, _replica) = (Team::new(&plane, "team").await, replica(&plane, "only").start().await);
    team.notebook("lab", json!({})).await;
    team.run_pod("lab", Duration::ZERO).await;
    let killed = json!({
        "phase": "Failed",
        "conditions": [{"type": "Ready", "status": "False"}],
        "containerStatuses": [container("server", json!({"terminated": {"exitCode": 143}}))],
    });
    team.set_status("Pod", "lab-0", killed).await;
    assert_eq!(team.explain("lab").await["state"], "failed");
    terminate_pod(&plane, "team", "lab-0", "w1", Duration::ZERO).await;
    let is_starting = async || {
        let explained = team.explain("lab").await;
        assert_eq!((&explained["state"], &explained["problems"]), (&json!("starting"), &json!([])));
    };
    is_starting().await;

    team.post("recreating", ("StatefulSet", "lab"), "Warning", "RecreatingFailedPod").await;
    team.event("lab", "RecreatingFailedPod", "").await;
    team.api("Pod").delete("lab-0", &kube::api::DeleteParams::default().grace_period(0)).await.unwrap();
    is_starting().await;
}

#[tokio::test]
async fn a_replica_that_may_be_cut_off_from_a_node_stops_nothing_there_as_unreachable() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let flags = ["--cull-unreachable-time=1s", "--probe-timeout=1s"];
    let _replica = culler(&plane, "only", &servers.url).args(flags).start().await;
    let in_use = || Answer::kernel("busy", &ago(Duration::ZERO));
    for (name, node, answer) in
        [("near", "own", in_use()), ("far", "other", Answer::Hang), ("beside", "other", Answer::Hang)]
    {
        servers.kernels(name, answer);
        team.pod(name, merged(pod_template(name), json!({"spec": {"nodeName": node}})), HOUR).await;
        team.notebook(name, with_claim()).await;
        team.adopt_pod(name).await;
    }
    team.assert_keeps_running(&servers, "far").await;
    team.event("far", "NotCulled", "cut off").await;

    servers.kernels("beside", in_use());
    team.until_stopped("far").await;
    team.event("far", "Culled", "unreachable since").await;
}
