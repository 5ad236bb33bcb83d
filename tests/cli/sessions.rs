//! `sessions` says what is idle, and what will be stopped tonight.

use serde_json::{Value, json};

use crate::common::{Namespace, Replica, eventually, merged, plane_with_crds};
use crate::support::{notebook, run_pod, serve, tool};

#[tokio::test]
async fn sessions_of_both_kinds_are_listed_with_their_requests_and_next_stop() {
    let plane = plane_with_crds().await;
    let idle_jupyter = axum::Router::new().fallback(async || axum::Json(json!([])));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let via = format!("--probe-via=http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, idle_jupyter).into_future());
    let flags = [&via, "--enable-culling", "--cull-idle-time=48h", "--cull-idle-time-gpu=2h"];
    let _replica =
        Replica::builder(&plane, "a").args(flags).args(["--idleness-check-period=1s"]).start().await;

    let team = Namespace::new(&plane, "team").await;
    let mut trainer = notebook("team", "trainer");
    trainer["spec"]["template"]["spec"]["containers"][0]["resources"] =
        json!({"requests": {"cpu": "1500m", "memory": "4Gi"}, "limits": {"nvidia.com/gpu": "2"}});
    plane.apply_object(&trainer).await.unwrap();
    team.until_exists("StatefulSet", "trainer").await;
    serve(&plane, "default", "lab").await;
    run_pod(&plane, "team", "trainer").await;
    run_pod(&plane, "default", "lab").await;
    let stopped = json!({"metadata": {"annotations": {"kubeflow-resource-stopped": "2026-01-01T00:00:00Z"}}});
    plane.apply_object(&merged(notebook("team", "resting"), stopped)).await.unwrap();
    let server = json!({"hibernated": true, "resources": {"requests": {"cpu": "250m"}}});
    let spec = json!({"routing": {"host": "example.com"}, "jupyterServer": server});
    team.create("JupyterServer", json!({"metadata": {"name": "asleep"}, "spec": spec})).await;
    team.until("JupyterServer", "asleep", "/status/state", "hibernated").await;

    let listed = async |arguments: &str| {
        let mut report = tool(&plane, &format!("sessions -o json {arguments}")).await.exits(0).json();
        serde_json::from_value::<Vec<Value>>(report["sessions"].take()).unwrap()
    };
    let names =
        async |arguments| Value::from_iter(listed(arguments).await.iter().map(|it| it["name"].clone()));
    eventually("both have a next stop", async || listed("-A --stops-within 72h").await.len() == 2).await;
    assert_eq!(names("").await, json!(["lab"]));
    assert_eq!(names("-n team").await, json!(["asleep", "resting", "trainer"]));
    assert_eq!(names("-A --kinds jupyterserver").await, json!(["asleep"]));
    assert_eq!(names("-A --stops-within 72h").await, json!(["trainer", "lab"]));
    assert_eq!(names("-A --stops-within 8h").await, json!(["trainer"]));
    assert_eq!(names("-n team --idle-for 0s").await, json!(["trainer"]));
    assert_eq!(names("-A --idle-for 1h").await, json!([]));

    let trainer = listed("-A --stops-within 8h").await.remove(0);
    assert_eq!(trainer["requests"], json!({"cpu": 1.5, "memory": 4294967296.0, "nvidia.com/gpu": 2.0}));
    assert!(trainer["ageSeconds"].is_u64() && trainer["idleSeconds"].is_u64(), "{trainer}");
    let table = tool(&plane, "sessions -A").await.exits(0);
    println!("{}", table.stdout);
    table
        .says(&["team", "Notebook/trainer", "running", "in 2h", "1.5", "4Gi"])
        .says(&["JupyterServer/asleep", "hibernated", "0.25"])
        .says(&["4 sessions; 2 running with CPU 1.5, memory 4Gi, GPUs 2"]);
}

#[tokio::test]
async fn without_culling_it_does_not_claim_that_nothing_is_idle() {
    let plane = plane_with_crds().await;
    let _replica = Replica::start(&plane, "a").await;
    serve(&plane, "default", "lab").await;
    run_pod(&plane, "default", "lab").await;
    tool(&plane, "sessions").await.exits(0).says(&["1 running"]);
    tool(&plane, "sessions --idle-for 1h").await.exits(1).says(&["no activity", "1 running session"]);
}
