//! Going back to Kubeflow's controller, and taking over from it a second time.

use std::time::Duration;

use dogwatch::testbed::{Requests, Rights};
use serde_json::{Value, json};

use crate::common::{afterwards, eventually, plane_with_crds, tool_as};
use crate::culling::culler;
use crate::predecessor::{rendered_spec, user_spec};
use crate::servers::{Answer, Servers};
use crate::team::*;

#[tokio::test]
async fn kubeflows_controller_finds_nothing_to_restart_and_no_old_activity() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let replica = culler(&plane, "only", &servers.url).args(["--apply-edits=next-start"]).start().await;
    let server =
        |ports| pod_spec(json!({"containers": [{"name": "server", "image": "jupyter:1", "ports": ports}]}));
    let all = [
        ("deferred", pod_spec(user_spec("deferred"))),
        ("new-port", json!({})),
        ("no-ports", server(json!([]))),
        ("locked", json!({})),
        ("stops-late", json!({})),
        ("rstudio", json!({})),
    ];
    for (name, spec) in &all {
        if *name != "locked" {
            servers.kernels(name, Answer::no_kernels());
        }
        team.notebook(name, spec.clone()).await;
        team.run_pod(name, Duration::ZERO).await;
    }
    let edit = pod_spec(json!({"nodeSelector": {"pool": "large"}}));
    team.patch("Notebook", "deferred", edit.clone()).await;
    team.patch("Notebook", "new-port", server(json!([{"containerPort": 8787}]))).await;
    for name in ["deferred", "new-port"] {
        team.event(name, "EditPending", "").await;
    }
    eventually("the culler cannot see one", async || {
        team.annotation("locked", RECORD).await.is_some_and(|record| record.contains("unknown"))
    })
    .await;

    let admin = plane.user("admin").await.unwrap();
    admin.grant(Rights::all()).await.unwrap();
    let writes = || {
        let all = plane.audit(Requests::writes()).unwrap();
        all.iter().filter(|it| it.user == admin.name() && !it.uri.contains("dryRun")).count()
    };
    assert_eq!((tool_as(&admin, &["hand-back", "--apply"]).await.0, writes()), (1, 0));
    replica.stop().await;
    team.annotate("stops-late", STOPPED, "now").await;
    team.annotate("rstudio", RECORD, json!({"cpuWatchedSince": ago(HOUR)}).to_string()).await;
    let (_, other_setting) = tool_as(&admin, &["hand-back", "--add-fsgroup=false"]).await;
    assert_eq!(afterwards(&other_setting, "no-ports"), ["restart"]);

    let (code, done) = team.with_rollouts("deferred", tool_as(&admin, &["hand-back", "--apply"])).await;
    assert_eq!((code, &done["applied"]), (1, &json!(true)), "{done}");
    let foreseen = all.each_ref().map(|(name, _)| afterwards(&done, name).join(" "));
    assert_eq!(foreseen, ["", "restart", "", "risk", "stop", "risk"]);
    for object in team.list("Notebook").await.into_iter().chain(team.list("StatefulSet").await) {
        let left = object["metadata"]["annotations"].to_string();
        assert!(!left.contains("dogwatch") && !left.contains(LAST_ACTIVITY), "{left}");
    }
    let repaired = team.get("Notebook", "no-ports").await;
    assert_eq!(
        repaired["spec"]["template"]["spec"]["containers"],
        json!([{"name": "server", "image": "jupyter:1"}])
    );

    // The old controller's first pass changes nothing, and its culler's annotations are not cleared again.
    let before = team.get("StatefulSet", "deferred").await;
    let after =
        team.patch("StatefulSet", "deferred", merged(pod_spec(rendered_spec(&team, "deferred")), edit)).await;
    assert_eq!(after["metadata"]["generation"], before["metadata"]["generation"]);
    team.annotate("locked", LAST_ACTIVITY, ago(HOUR)).await;
    let written = writes();
    assert_eq!(
        (&tool_as(&admin, &["hand-back", "--apply"]).await.1["applied"], writes()),
        (&json!(true), written)
    );

    // A limit is removed before the old controller starts. The template still has all that is asked for.
    let mut spec = user_spec("deferred");
    spec["containers"][0]["resources"]["limits"] = json!({"cpu": 2});
    team.patch("Notebook", "deferred", pod_spec(spec)).await;
    team.with_rollouts("deferred", tool_as(&admin, &["hand-back", "--apply"])).await;
    let template = team.get("StatefulSet", "deferred").await["spec"]["template"].take();
    assert_eq!(template["spec"]["containers"][0]["resources"]["limits"], json!({"cpu": "2"}));
}

#[tokio::test]
async fn leases_that_an_uninstall_left_behind_are_waited_out() {
    let plane = plane_with_crds().await;
    let admin = plane.user("admin").await.unwrap();
    admin.grant(Rights::all()).await.unwrap();
    replica(&plane, "only").args(["--lease-duration=12s"]).start().await.process.kill();
    let (code, done) = tool_as(&admin, &["hand-back", "--apply"]).await;
    assert_eq!((code, &done["applied"]), (0, &json!(true)), "{done}");
}

#[tokio::test]
async fn a_clock_from_before_kubeflows_turn_starts_again() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let start =
        |identity| culler(&plane, identity, &servers.url).args(["--cull-unreachable-time=1h"]).start();
    let first = start("first").await;
    servers.kernels("lab", Answer::Status(503));
    team.old_notebook("lab", with_claim()).await;
    let mut record = eventually("its silence is recorded", async || {
        let record: Value = serde_json::from_str(&team.annotation("lab", RECORD).await?).ok()?;
        record["unreachableSince"].is_string().then_some(record)
    })
    .await;
    first.stop().await;

    // Hours pass under Kubeflow's controller, which erases the mark and leaves the record.
    record["unreachableSince"] = json!(ago(5 * HOUR));
    team.annotate("lab", RECORD, record.to_string()).await;
    team.patch("StatefulSet", "lab", json!({"metadata": {"annotations": null}})).await;
    let _second = start("second").await;
    team.assert_keeps_running(&servers, "lab").await;
}
