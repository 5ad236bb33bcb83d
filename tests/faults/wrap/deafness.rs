//! An operator that stops listening although its watches work, and one that is only busy.

use dogwatch::testbed::{Fault, Requests};
use jiff::Timestamp;
use rustix::process::Signal;
use serde_json::json;

use super::crew::{
    Crew, FAILED, Operator, STARTED, TEAM, exists, failure, operator_pid, printed, seconds, signal, times,
};
use crate::common::{eventually, report, throughout, within};
use crate::rig::{L, first_hit, secs};

async fn frozen(operator: Operator) {
    let crew = Crew::start(operator, 2, &["--hang-timeout=7s"]).await;
    let victim = crew.settled().await;
    let (pid, since) = (operator_pid(&crew.replicas[victim]).await, Timestamp::now());
    signal(pid, Signal::STOP);
    crew.assert_takeover("frozen", victim, since, secs(15)).await;
    assert!(failure(&crew.replicas[victim]).await.starts_with("it is frozen") && !exists(pid));
    let moved = crew.status().await.shards[0].last_move.clone().unwrap();
    assert!(moved.detail.contains("operator: it is frozen"), "{moved:?}");
    crew.assert_one_writer(1);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_frozen_kopf_is_taken_over() {
    frozen(Operator::Kopf).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_frozen_client_go_is_taken_over() {
    frozen(Operator::ClientGo).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_busy_operator_is_left_alone() {
    let crew = Crew::start(Operator::Kopf, 1, &["--hang-timeout=7s"]).await;
    let replica = &crew.replicas[crew.settled().await];
    let metadata = json!({"namespace": TEAM, "name": "hard"});
    let widget = json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": metadata, "spec": {"busySeconds": 20}});
    crew.plane.apply_object(&widget).await.unwrap();
    crew.served("hard").await;
    crew.served(&crew.submit(TEAM).await).await;
    assert_eq!((times(replica, STARTED).len(), replica.logged("shard unproven").len()), (1, 0));
}

/// Waits until `status` names the suspicion, or until it names none.
async fn assert_suspected(crew: &Crew, suspicion: Option<&str>) {
    within(L, "status follows the suspicion", async || {
        let problems = report(&crew.plane, &["status"]).await["problems"].to_string();
        if suspicion.map_or(problems == "[]", |it| problems.contains(it)) { Ok(()) } else { Err(problems) }
    })
    .await;
}

fn starts(crew: &Crew) -> usize {
    crew.replicas.iter().map(|replica| times(replica, STARTED).len()).sum()
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_handler_that_blocks_for_20_s_is_reported_and_runs_once() {
    let crew = Crew::start(Operator::Kopf, 2, &[]).await;
    let replica = &crew.replicas[crew.settled().await];
    let metadata = json!({"namespace": TEAM, "name": "slow"});
    let widget = json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": metadata, "spec": {"blockSeconds": 20}});
    crew.plane.apply_object(&widget).await.unwrap();
    printed(replica, "effect:").await;
    assert_suspected(&crew, Some("no sign of life")).await;
    assert_eq!(crew.served("slow").await.sender(), Some(replica.identity()));
    assert_suspected(&crew, None).await;
    assert_eq!((starts(&crew), replica.process.log().matches("effect:").count()), (1, 1));
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_start_of_65_s_is_reported_and_runs_once() {
    let mut crew = Crew::new(Operator::Kopf).await;
    let script =
        concat!("sleep 65; exec kopf run -A ", env!("CARGO_MANIFEST_DIR"), "/tests/faults/wrap/widgets.py");
    crew.operator = Operator::Script(script);
    crew.replicas.push(crew.builder(&[]).spawn().await);
    operator_pid(&crew.replicas[0]).await;
    assert_suspected(&crew, Some("no request")).await;
    crew.operator = Operator::Kopf;
    crew.served(&crew.submit(TEAM).await).await;
    assert_suspected(&crew, None).await;
    assert_eq!(starts(&crew), 1);
}

/// In a new ring nothing says that the operator relies on the kind, so the refusal reaches it.
#[tokio::test]
#[ignore = "slow"]
async fn full_a_watcher_that_died_is_found_even_alone() {
    let mut crew = Crew::new(Operator::OldKopf).await;
    let (mut rule, widgets) = (None, Requests::lists().resource("widgets"));
    let replica = crew
        .builder(&["--lease-duration=12s", "--hang-timeout=48s"])
        .spawn_with(|proxy| rule = Some(proxy.inject(widgets, Fault::Forbidden)))
        .await;
    crew.replicas.push(replica);
    first_hit(rule.as_ref().unwrap()).await;
    throughout(secs(3), "kopf lives on", async || times(&crew.replicas[0], FAILED).is_empty()).await;
    rule.unwrap().lift();
    crew.served(&crew.submit(TEAM).await).await;
    assert_eq!(failure(&crew.replicas[0]).await, "it has not watched widgets.example.com for 48 s");
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_kind_that_was_removed_is_not_missed() {
    let crew = Crew::start(Operator::Kopf, 2, &["--lease-duration=12s", "--hang-timeout=7s"]).await;
    let holder = crew.settled().await;
    let crd = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.example.com";
    // kopf has put no finalizer on the objects.
    crew.plane.client().request_text(http::Request::delete(crd).body(Vec::new()).unwrap()).await.unwrap();
    throughout(secs(55), "nothing moves or fails", async || {
        crew.holder().await == holder && times(&crew.replicas[holder], FAILED).is_empty()
    })
    .await;
    let is_published = async || {
        crew.status()
            .await
            .members
            .iter()
            .flat_map(|it| &it.operator)
            .flat_map(|it| &it.watches)
            .any(|it| it.resource.starts_with("widgets"))
    };
    eventually("the kind is forgotten", async || !is_published().await).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_an_operator_that_never_calls_is_restarted() {
    let crew = Crew::start(Operator::Script("exec sleep 600"), 1, &["--hang-timeout=20s"]).await;
    let replica = &crew.replicas[0];
    assert_eq!(failure(replica).await, "it has made no request through KUBECONFIG for 20 s");
    eventually("it is started again", async || times(replica, STARTED).len() == 2).await;
}

#[tokio::test]
async fn an_operator_that_keeps_exiting_is_restarted_ever_later_and_the_tools_say_so() {
    let crew = Crew::start(Operator::Script("exit 3"), 1, &[]).await;
    let replica = &crew.replicas[0];
    assert_eq!(failure(replica).await, "it ended with exit status: 3");
    eventually("it has failed three times", async || times(replica, FAILED).len() >= 3).await;
    let (failed, started) = (times(replica, FAILED), times(replica, STARTED));
    assert!(
        seconds(failed[0], started[1]) >= 0.99 && seconds(failed[1], started[2]) >= 1.99,
        "{failed:?} {started:?}"
    );

    eventually("the probes and tools name it", async || {
        let (ready, status) = (replica.get("/readyz").await.1, report(&crew.plane, &["status"]).await);
        let said = [
            ready,
            status["problems"].to_string(),
            replica.get("/shards").await.1,
            report(&crew.plane, &["doctor"]).await.to_string(),
        ];
        if said.iter().all(|text| text.contains("it ended with exit status: 3")) { Ok(()) } else { Err(said) }
    })
    .await;
    assert!(replica.metric("dogwatch_operator_faults_total", &[("reason", "exited")]).await >= 3.0);
    assert_eq!(replica.metric("dogwatch_operator_state", &[]).await, 1.0);
    assert_eq!(replica.get("/livez").await.0, 200);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_namespace_that_stays_terminating_is_not_missed() {
    let mut crew = Crew::new(Operator::OldKopf).await;
    crew.plane.create_namespaces(["team-old"]).await.unwrap();
    let script =
        concat!("exec old-kopf run -n 'team*' ", env!("CARGO_MANIFEST_DIR"), "/tests/faults/wrap/widgets.py");
    crew.operator = Operator::Script(script);
    crew.replicas.push(crew.builder(&["--lease-duration=12s", "--hang-timeout=7s"]).spawn().await);
    let replica = &crew.replicas[crew.settled().await];
    let watches = || replica.proxy.count_open(Requests::watches().namespace("team-old"));
    eventually("the namespace is watched", async || watches() > 0).await;
    let delete = http::Request::delete("/api/v1/namespaces/team-old").body(Vec::new()).unwrap();
    crew.plane.client().request_text(delete).await.unwrap();
    throughout(secs(55), "kopf is left alone", async || times(replica, FAILED).is_empty()).await;
    assert_eq!(watches(), 0);
}
