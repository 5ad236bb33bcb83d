//! The table of events on each operator of tests/operators, bare and wrapped.
//!
//! `EVENTS=Rollout,Kill` runs only the events whose names have one of those words. The pods' logs of a row that is
//! worse are kept in `target/tmp/beside-bare`.

#[path = "../../operators/widgets.rs"]
mod widgets;

use std::fs;
use std::path::Path;
use std::time::Duration;

use dogwatch::testbed::{Comparison, Event, EventRow, EventTable, Trial};
use serde_json::json;

use self::widgets::{Widgets, manifests};
use crate::common::program;

async fn run(name: &str, comparison: &Comparison, events: &[Event]) -> EventTable {
    let table = comparison.run(events, &Widgets).await.unwrap();
    println!("measured: {name}\n{table}");
    for row in table.worse() {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("beside-bare/{name}/{:?}", row.event));
        let _ = fs::remove_dir_all(&dir);
        fs::create_dir_all(&dir).unwrap();
        for (side, outcome) in ["bare", "wrapped"].iter().zip(row.outcomes.iter().flatten()) {
            outcome
                .logs
                .iter()
                .for_each(|(pod, log)| fs::write(dir.join(format!("{side}-{pod}.log")), log).unwrap());
        }
    }
    table
}

/// The measures in which a row is worse. In a long outage a wrapped operator is suspended, for the sake of one writer,
/// and answers no calls. Only one without an election would still answer them bare.
fn faults_of(name: &str, row: &EventRow) -> Vec<&'static str> {
    let is_suspended = matches!(row.event, Event::Fault(Trial::ApiServerDown | Trial::AllLoseRights));
    row.worse_in()
        .into_iter()
        .filter(|it| !(is_suspended && name == "kopf" && *it == "failed calls"))
        .collect()
}

async fn is_never_worse(name: &str, manifests: String, inject_args: &[&str]) {
    let comparison = Comparison::new(program(), manifests).inject_args(inject_args.iter().copied());
    let words = std::env::var("EVENTS").unwrap_or_default();
    let mut events = Event::all();
    events.retain(|event| words.split(',').any(|word| format!("{event:?}").contains(word)));
    assert!(!events.is_empty(), "no event is called {words}");
    let faults = async |events: &[Event]| {
        let rows = run(name, &comparison, events).await.rows.into_iter();
        rows.map(|row| (row.event, faults_of(name, &row)))
            .filter(|(_, it)| !it.is_empty())
            .collect::<Vec<_>>()
    };
    // An elector's retries are 2 to 4.4 s apart, so either side may be the slower one by chance.
    let is_of_time = |measure: &&str| ["wait", "failed calls"].contains(measure);
    let (slower, mut worse): (Vec<_>, Vec<_>) =
        faults(&events).await.into_iter().partition(|(_, measures)| measures.iter().all(is_of_time));
    worse.extend(faults(&slower.into_iter().map(|(event, _)| event).collect::<Vec<_>>()).await);
    assert!(worse.is_empty(), "{worse:?}");
}

/// Bare, the next pod starts at once and takes the same step again. So this also shows that effects are counted.
#[tokio::test]
#[ignore = "needs kubectl and user namespaces"]
async fn a_step_that_outlasts_its_pod_is_repeated_only_bare() {
    let script = r#"trap ending=1 TERM
        until [ "$ending" ]; do
          kubectl get widgets -n team --no-headers -o custom-columns=:metadata.name,:spec.blockSeconds,:status.served |
            grep -v true | (trap '' TERM; while read -r name seconds _; do
              echo "effect: $name"; sleep "$seconds"
              kubectl patch widget -n team "$name" --type=merge -p '{"status": {"served": true}}'
            done)
          sleep 0.3
        done"#;
    let container = json!({"name": "operator", "image": "none", "command": ["sh", "-c", script]});
    let labels = json!({"app": "widgets"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    let deployment =
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "widgets"}, "spec": spec});
    let manifests = format!("{}---\n{deployment}", include_str!("widgets.yaml"));
    let comparison = Comparison::new(program(), manifests).aftermath(Duration::ZERO);

    let table = run("shell", &comparison, &[Event::DeletedInStep(3), Event::Hang]).await;
    let [bare, wrapped] = table.rows[0].outcomes.as_ref().unwrap();
    assert_eq!(
        (bare.repeated_effects, wrapped.repeated_effects, wrapped.lost_writes),
        (Some(1), Some(0), Some(0))
    );
    assert!(wrapped.wait >= Some(Duration::from_secs(3)) && wrapped.foreign_writes.is_empty(), "{table}");
    assert_eq!(table.rows[1].outcomes.as_ref().err(), Some(&"it has no liveness probe"));
}

#[tokio::test]
#[ignore = "slow"]
async fn full_kopf() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/operators/on_kopf.py");
    let command = ["client-kopf", "run", "-A", "--liveness=http://$(HTTP_ADDR)/healthz", file];
    is_never_worse("kopf", manifests(1, &command), &[]).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_python_loop() {
    is_never_worse("python", manifests(1, &["python-operator"]), &[]).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_client_go() {
    is_never_worse("client-go", manifests(2, &["env", "ELECTION=leader", "client-go-operator"]), &[]).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_fabric8() {
    // Its elector's identity is random, so nothing but this flag shows that its Lease is for an election.
    let manifests = manifests(2, &["env", "ELECTION=leader", "fabric8-operator"]);
    is_never_worse("fabric8", manifests, &["--", "--election-lease=leader"]).await;
}
