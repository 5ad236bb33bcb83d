//! Edits that wait for the next start, restarts on request, and what blocks a Notebook.

use std::time::Duration;

use dogwatch::testbed::{ControlPlane, Fault, Requests, Rights};
use futures::FutureExt;
use k8s_openapi::api::core::v1::Namespace;
use serde_json::{Value, json};

use crate::common::{Replica, equal, eventually, plane_with_crds, side_by_side, throughout};
use crate::team::*;

const APPLY: &str = "dogwatch.dev/apply-edits";
const RESTART: &str = "notebooks.opendatahub.io/notebook-restart";
const IMAGE: &str = "/spec/template/spec/containers/0/image";

fn image(image: &str) -> Value {
    pod_spec(json!({"containers": [{"name": "server", "image": image}]}))
}

async fn run(team: &Team<'_>, name: &str, more: Value) {
    team.old_notebook(name, more).await;
    team.until("Notebook", name, "/status/conditions/0/status", "True").await;
}

async fn edit_and_see_it_wait(team: &Team<'_>, name: &str) {
    let server = json!({"name": "server", "image": "jupyter:2", "ports": [{"containerPort": 9999}]});
    team.patch("Notebook", name, pod_spec(json!({"containers": [server]}))).await;
    team.event(name, "EditPending", "containers[0].image").await;
    team.settle().await;
    assert_eq!(team.get("StatefulSet", name).await.pointer(IMAGE).unwrap(), "jupyter:1");
    assert_eq!(team.get("Service", name).await["spec"]["ports"][0]["targetPort"], 8888);
}

async fn until_served(team: &Team<'_>, name: &str) {
    eventually("the request is removed", async || equal(team.annotation(name, RESTART).await, None)).await;
}

async fn by_its_own_annotation_until_a_restart(team: &Team<'_>) {
    run(team, "own", annotations(json!({APPLY: "next-start"}))).await;
    edit_and_see_it_wait(team, "own").await;
    let fields = ["image", "ports"].map(|field| format!("spec.template.spec.containers[0].{field}"));
    assert_eq!(team.explain("own").await["pendingEdits"], json!(fields));
    assert_eq!(team.planned("own").await, ["pending Notebook/own"; 2]);

    // Neither a withdrawn setting nor an edit that leaves the pod alone lets it through.
    team.annotate("own", APPLY, Value::Null).await;
    team.patch("StatefulSet", "own", json!({"spec": {"revisionHistoryLimit": 1}})).await;
    team.settle().await;
    assert_eq!(team.get("StatefulSet", "own").await.pointer(IMAGE).unwrap(), "jupyter:1");

    team.annotate("own", RESTART, "true").await;
    until_served(team, "own").await;
    assert_eq!(team.get("StatefulSet", "own").await.pointer(IMAGE).unwrap(), "jupyter:2");
    assert_eq!(team.get("Service", "own").await["spec"]["ports"][0]["targetPort"], 9999);
    assert_eq!(team.writes_to("own-0"), ["delete pods"]);
    assert_eq!(team.explain("own").await["pendingEdits"], json!([]));
}

async fn by_its_namespace_until_a_start(plane: &ControlPlane) {
    let team = Team::new(plane, "careful").await;
    let metadata = json!({"name": "careful", "annotations": {APPLY: "next-start"}});
    plane
        .apply_object(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))
        .await
        .unwrap();
    run(&team, "lab", json!({})).await;
    edit_and_see_it_wait(&team, "lab").await;
    team.annotate("lab", STOPPED, "now").await;
    team.until("StatefulSet", "lab", "/spec/replicas", 0).await;
    team.annotate("lab", STOPPED, Value::Null).await;
    assert_eq!(
        team.until("StatefulSet", "lab", "/spec/replicas", 1).await.pointer(IMAGE).unwrap(),
        "jupyter:2"
    );

    // A Notebook may opt out, and one that never started has nothing to lose.
    run(&team, "hasty", annotations(json!({APPLY: "default"}))).await;
    team.notebook("unborn", json!({})).await;
    team.until_exists("StatefulSet", "unborn").await;
    for name in ["hasty", "unborn"] {
        team.patch("Notebook", name, image("jupyter:2")).await;
        team.until("StatefulSet", name, IMAGE, "jupyter:2").await;
    }
}

async fn each_of_ten_requests_deletes_one_pod(plane: &ControlPlane) {
    let team = Team::new(plane, "busy").await;
    run(&team, "lab", json!({})).await;
    let owners = team.get("Pod", "lab-0").await["metadata"]["ownerReferences"].take();
    let template = team.get("StatefulSet", "lab").await["spec"]["template"].take();
    let template = merged(template, json!({"metadata": {"ownerReferences": owners}}));
    let other_writer = async {
        for count in 0_u64.. {
            team.annotate("lab", "example.com/heartbeat", count.to_string()).await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let statefulset_controller = async {
        loop {
            if team.get("Pod", "lab-0").await.is_null() {
                team.create("Pod", "lab-0", template.clone()).await;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let user = async {
        for _ in 0..10 {
            let old = team.until_exists("Pod", "lab-0").await["metadata"]["uid"].take();
            team.annotate("lab", RESTART, "true").await;
            until_served(&team, "lab").await;
            assert_ne!(team.until_exists("Pod", "lab-0").await["metadata"]["uid"], old);
        }
    };
    tokio::select! {
        () = user => {}
        _ = futures::future::join(other_writer, statefulset_controller) => unreachable!(),
    }
    team.settle().await;
    assert_eq!(team.writes_to("lab-0"), ["delete pods"; 10]);
}

async fn a_foreign_service_is_explained_without_its_event(team: &Team<'_>) {
    let foreign = team.create("Service", "shadowed", json!({"spec": {"ports": [{"port": 80}]}})).await;
    run(team, "shadowed", json!({})).await;
    let event = team.event("shadowed", "NameTaken", "Service shadowed").await;
    team.delete("Event", event["metadata"]["name"].as_str().unwrap()).await;
    let session = team.explain("shadowed").await;
    assert_eq!((&session["state"], &session["problems"]), (&json!("running"), &json!([event["message"]])));
    assert_eq!(team.planned("shadowed").await, ["blocked Service/shadowed"]);
    assert_eq!(team.get("Service", "shadowed").await, foreign);
}

async fn a_refused_edit_of_a_running_notebook_is_explained(team: &Team<'_>) {
    run(team, "typo", json!({})).await;
    team.patch("Notebook", "typo", pod_spec(json!({"restartPolicy": "Never"}))).await;
    let event = team.event("typo", "FailedUpdate", "restartPolicy").await;
    assert_eq!(team.explain("typo").await["problems"], json!([event["message"]]));
    assert!(team.planned("typo").await.contains(&"blocked StatefulSet/typo".into()));
}

async fn an_oversized_spec_gets_an_event_and_can_be_stopped(team: &Team<'_>) {
    run(team, "huge", json!({})).await;
    team.patch("Notebook", "huge", pod_spec(json!({"junk": vec![0; 20_000]}))).await;
    team.event("huge", "InvalidSpec", "the limit is 20000").await;
    team.annotate("huge", STOPPED, "now").await;
    team.until("StatefulSet", "huge", "/spec/replicas", 0).await;
}

#[tokio::test]
async fn edits_can_wait_restarts_happen_once_and_blockers_are_explained() {
    let plane = plane_with_crds().await;
    let team = Team::new(&plane, "team").await;
    let mut first = replica(&plane, "first").args(["--shards=1"]).start().await;
    side_by_side([
        ("own annotation", by_its_own_annotation_until_a_restart(&team).boxed_local()),
        ("namespace", by_its_namespace_until_a_start(&plane).boxed_local()),
        ("ten restarts", each_of_ten_requests_deletes_one_pod(&plane).boxed_local()),
        ("foreign service", a_foreign_service_is_explained_without_its_event(&team).boxed_local()),
        ("refused edit", a_refused_edit_of_a_running_notebook_is_explained(&team).boxed_local()),
        ("oversized", an_oversized_spec_gets_an_event_and_can_be_stopped(&team).boxed_local()),
    ])
    .await;
    let failures = json!(first.logged("reconcile failed")).to_string();
    for mistake in ["does not belong", "restartPolicy", "the limit is"] {
        assert!(!failures.contains(mistake), "a user's mistake is no error of the ring: {failures}");
    }

    // One replica after another ends in the middle of a restart: before the deletion, and just after it.
    run(&team, "relay", json!({})).await;
    let held = first.proxy.inject(Requests::verb("delete").name("relay-0"), Fault::InternalError);
    team.annotate("relay", RESTART, "true").await;
    eventually("the deletion is tried", async || held.hits() > 0).await;
    first.stop().await;
    held.lift();
    let closing =
        first.proxy.inject(Requests::verb("patch").resource("notebooks").name("relay"), Fault::InternalError);
    first.respawn();
    team.until("Pod", "relay-0", "", Value::Null).await;
    eventually("the request is to be removed", async || closing.hits() > 0).await;
    first.stop().await;
    team.run_pod("relay", Duration::ZERO).await;
    let _second = replica(&plane, "second").args(["--apply-edits=next-start"]).start().await;
    until_served(&team, "relay").await;
    assert_eq!(team.writes_to("relay-0"), ["delete pods"]);

    edit_and_see_it_wait(&team, "relay").await;
}

/// Returns what is written after the namespace's deletion, as `verb resource code`.
async fn writes_while_terminating(team: &Team<'_>, replica: &Replica) -> Vec<String> {
    run(team, "lab", json!({})).await;
    team.until_exists("Service", "lab").await;
    team.settle().await;
    let before = team.writes().len();
    kube::Api::<Namespace>::all(team.plane.client()).delete(&team.name, &Default::default()).await.unwrap();
    // The API server's admission learns of it from a watch.
    eventually("creates are refused", async || {
        let probe = serde_json::from_value(json!({"metadata": {"name": "probe"}})).unwrap();
        let dry_run = kube::api::PostParams { dry_run: true, ..Default::default() };
        team.api("ConfigMap").create(&dry_run, &probe).await.is_err()
    })
    .await;
    let passes =
        async || replica.metric("controller_runtime_reconcile_total", &[("controller", "notebook")]).await;
    for (kind, name) in [("StatefulSet", "lab"), ("Service", "lab"), ("Pod", "lab-0")] {
        let passed = passes().await;
        team.delete(kind, name).await;
        eventually("the deletion is seen", async || passes().await > passed).await;
    }
    throughout(Duration::from_secs(3), "nothing counts as a fault", async || {
        let errors = replica.metric("controller_runtime_reconcile_errors_total", &[]).await;
        equal((errors, replica.metric("notebook_create_failed_total", &[]).await), (0.0, 0.0))
    })
    .await;
    team.writes()[before..].iter().map(|it| format!("{} {} {}", it.verb, it.resource, it.code)).collect()
}

#[tokio::test]
async fn nothing_is_written_in_a_terminating_namespace() {
    let plane = plane_with_crds().await;
    let (seen, unseen) = (Team::new(&plane, "seen").await, Team::new(&plane, "unseen").await);
    let own_namespace = Rights::none().allow(&["get"], &["namespaces"]).in_namespace("seen");
    let listed =
        replica(&plane, "only").rights([required_rights(), own_namespace]).args(["--namespace=seen,unseen"]);
    let replica = listed.start().await;

    assert_eq!(writes_while_terminating(&seen, &replica).await, [""; 0]);
    assert!(seen.explain("lab").await["problems"].to_string().contains("namespace is being deleted"));
    assert_eq!(seen.planned("lab").await, ["blocked Notebook/lab"]);
    // Without the right to get the namespace, one refusal tells.
    assert_eq!(writes_while_terminating(&unseen, &replica).await, ["create statefulsets 403"]);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_cold_start_does_not_read_the_namespace_for_each_notebook() {
    let plane = plane_with_crds().await;
    // Workers take namespaces in turn, and at this latency a round lasts for seconds.
    for index in 0..48 {
        let team = Team::new(&plane, &format!("team-{index}")).await;
        futures::future::join_all(["a", "b", "c"].map(|name| team.notebook(name, json!({})))).await;
    }
    let slow = Fault::Latency(Duration::from_millis(300));
    let replica = replica(&plane, "only")
        .spawn_with(|proxy| _ = proxy.inject(Requests::writes().except_leases(), slow))
        .await;
    let statuses = || replica.proxy.count(Requests::writes().resource("notebooks/status"));
    eventually("all are served", async || statuses() >= 144).await;
    let reads = replica.proxy.count(Requests::verb("get").resource("namespaces"));
    assert!((48..=64).contains(&reads), "{reads} reads of 48 namespaces, by 16 workers");
}
