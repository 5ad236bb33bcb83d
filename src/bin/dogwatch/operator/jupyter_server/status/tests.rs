use std::sync::Arc;

use super::*;
use crate::operator::jupyter_server::dependents;
use crate::operator::jupyter_server::resource::example;

const LONG_AGO: &str = "2025-01-01T00:00:00+00:00";

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

fn pod(ready: bool) -> Option<Value> {
    let container = json!({"name": "jupyter-server", "ready": ready, "state": {"running": {}}});
    let condition = json!({"type": "Ready", "status": if ready { "True" } else { "False" }});
    Some(json!({"phase": "Running", "conditions": [condition], "containerStatuses": [container]}))
}

/// Applies the next update, and checks that a later pass would write nothing more.
fn settle(server: &mut JupyterServer, dependents: &Dependents, progress: Progress, now: Timestamp) {
    *server = next(server, dependents, &progress, &Settings::example(), now).applied_to(server);
    let again = Progress { has_new_template: false, ..progress };
    assert_eq!(
        next(server, dependents, &again, &Settings::example(), now + Duration::from_secs(3600)),
        Update::default()
    );
}

#[test]
fn each_state_keeps_only_its_own_clock() {
    let mut server = example(json!({"spec": {"culling": {"hibernatedSecondsThreshold": 60}}}));
    settle(&mut server, &dependents::example(1, pod(false)), Progress::default(), at(0));
    assert_eq!(
        (server.state(), &server.status["startingSince"]),
        (Some(State::Starting), &json!(in_seconds(at(0))))
    );
    assert_eq!(server.annotation(HIBERNATION_DATE), Some(""));

    settle(&mut server, &dependents::example(1, pod(true)), Progress::default(), at(1));
    assert_eq!((server.state(), &server.status["startingSince"]), (Some(State::Running), &Value::Null));

    settle(
        &mut server,
        &dependents::example(1, Some(json!({"phase": "Failed"}))),
        Progress::default(),
        at(2),
    );
    assert_eq!(server.status["failedSince"], "2027-01-15T08:00:02.000000+00:00");

    server.spec.jupyter_server.hibernated = true;
    settle(&mut server, &dependents::example(0, pod(true)), Progress::default(), at(3));
    assert_eq!(server.status["containerStates"]["regular"], json!({"jupyter-server": "waiting"}));
    assert_eq!((server.hibernation_date(), &server.status["failedSince"]), (Some(at(3)), &Value::Null));
    assert_eq!(server.annotation(LAST_ACTIVITY), Some(""));

    server.spec.jupyter_server.hibernated = false;
    settle(&mut server, &dependents::example(1, None), Progress::default(), at(4));
    assert_eq!(server.status["containerStates"], json!({"init": {}, "regular": {}}));
    assert_eq!((server.hibernation_date(), server.since(State::Starting)), (None, Some(at(4))));
    assert!(server.status.get("mainPod").is_none());
}

#[test]
fn of_amaltheas_clocks_only_a_hibernation_under_way_is_believed() {
    let inherit = |stored: &str, hibernated: bool| {
        let mut server = example(json!({
            "metadata": {"annotations": {HIBERNATION_DATE: LONG_AGO}},
            "spec": {"jupyterServer": {"hibernated": hibernated}},
            "status": {"state": stored, "startingSince": LONG_AGO, "kopf": {"progress": {}}},
        }));
        settle(&mut server, &dependents::example(1, None), Progress::default(), at(0));
        assert_eq!(server.status["kopf"], json!({"progress": {}}));
        server.since(server.state().unwrap())
    };
    assert_eq!(inherit("starting", false), Some(at(0)));
    assert_eq!(inherit("running", true), Some(at(0)));
    assert_eq!(inherit("hibernated", true), LONG_AGO.parse().ok());
}

#[test]
fn only_a_session_that_was_watched_from_its_creation_is_known_never_to_have_run() {
    let never_ran = |status: Value, families: &[Dependents]| {
        let mut server = example(json!({"status": status}));
        families.iter().for_each(|dependents| settle(&mut server, dependents, Progress::default(), at(0)));
        server.never_ran()
    };
    let starting = || dependents::example(1, pod(false));
    assert!(never_ran(json!({}), &[starting(), starting()]));
    assert!(!never_ran(json!({}), &[starting(), dependents::example(1, pod(true)), starting()]));
    assert!(!never_ran(json!({"state": "starting"}), &[starting()]), "another operator's");
    assert!(
        !never_ran(json!({}), &[Dependents { built: Some(at(-3600)), ..starting() }]),
        "its status was erased"
    );
    assert!(!never_ran(json!({}), &[starting(), Dependents { restored: Some(at(0)), ..starting() }]));
    let unready = json!({"startTime": at(-90), "conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": at(-9)}]});
    assert!(!never_ran(json!({}), &[starting(), dependents::example(1, Some(unready))]), "it ran unseen");
}

#[test]
fn new_resources_start_the_session_afresh() {
    let mut server = example(json!({}));
    settle(&mut server, &dependents::example(1, None), Progress::default(), at(0));
    settle(
        &mut server,
        &dependents::example(1, None),
        Progress { has_new_template: true, ..Progress::default() },
        at(9),
    );
    assert_eq!(server.since(State::Starting), Some(at(9)));
    assert_eq!(server.status["startingSince"], in_seconds(at(9)));
    assert_eq!(server.annotation(LAST_ACTIVITY), Some(in_seconds(at(9)).as_str()));
}

#[test]
fn only_a_current_quota_event_fails_a_session() {
    let after = |server: &mut JupyterServer, pod, reason: &str, second: i64, now: i64| {
        let message = if reason == "FailedCreate" { "forbidden: exceeded quota: cpu" } else { "created" };
        let event = json!({"reason": reason, "message": message, "lastTimestamp": at(second), "involvedObject": {"uid": "set"}});
        let mut dependents = dependents::example(1, pod);
        dependents.read_events([Arc::new(serde_json::from_value(event).unwrap())]);
        settle(server, &dependents, Progress::default(), at(now));
        let shown = server.status["events"]["statefulset"]["message"] == QUOTA_EXCEEDED;
        assert_eq!(shown, server.state() == Some(State::Failed));
        shown
    };
    let mut server = example(json!({}));
    assert!(!after(&mut server, None, "FailedCreate", 0, 100), "from before this attempt");
    assert!(after(&mut server, None, "FailedCreate", 101, 102));
    assert!(!after(&mut server, pod(false), "FailedCreate", 101, 103), "the pod exists");
    assert!(!after(&mut server, None, "FailedCreate", 101, 104), "already counted");
    assert!(after(&mut server, None, "FailedCreate", 105, 105));
    assert!(!after(&mut server, None, "SuccessfulCreate", 106, 106));
}

#[test]
fn a_problem_fails_only_a_session_that_cannot_be_built() {
    for (dependents, class, state) in [
        (Dependents::default(), Class::Permanent, State::Failed),
        (Dependents::default(), Class::Forbidden, State::Starting),
        (dependents::example(1, pod(true)), Class::Permanent, State::Running),
    ] {
        let mut server =
            example(json!({"status": {"state": 7, "events": "x", "containerStates": [], "mainPod": 1}}));
        let problem = Some(Problem::new("Why", class, "because"));
        settle(&mut server, &dependents, Progress { problem, ..Progress::default() }, at(0));
        assert_eq!((server.state(), &server.status["error"]), (Some(state), &json!("because")));
    }
}
