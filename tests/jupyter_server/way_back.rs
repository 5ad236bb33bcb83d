//! Going back to Amalthea, and taking over from it a second time.

use std::time::Duration;

use dogwatch::testbed::{Requests, Rights};
use serde_json::{Value, json};

use crate::common::*;
use crate::expiry::limited;
use crate::world::*;

const HANDLED: &str = "kopf.zalando.org/last-handled-configuration";
const APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const CPU: &str = "/spec/template/spec/containers/0/resources/requests/cpu";

fn cpu(amount: &str) -> Value {
    json!({"spec": {"jupyterServer": {"resources": {"requests": {"cpu": amount}}}}})
}

fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

/// Does what kopf does once its handlers have run.
async fn mark_handled(world: &World, name: &str) {
    let copy = json!({"spec": world.get(SERVERS, name).await["spec"]});
    world.patch(SERVERS, name, annotated(json!({HANDLED: copy.to_string()}))).await;
}

async fn run(world: &World, name: &str, more: Value) {
    world.create_server(name, merged(cpu("1"), more)).await;
    world.run_pod(name, pod_status(true, &now())).await;
    world.until_state(name, "running").await;
}

/// The fields whose handlers kopf would run, or `new` if it would create the session again.
async fn replayed(world: &World, name: &str) -> Vec<&'static str> {
    let server = world.get(SERVERS, name).await;
    let Ok(copy) = serde_json::from_str::<Value>(text(&server["metadata"]["annotations"][HANDLED])) else {
        return vec!["new"];
    };
    let differs =
        |field: &&str| copy["spec"]["jupyterServer"][field] != server["spec"]["jupyterServer"][field];
    ["hibernated", "resources"].into_iter().filter(differs).collect()
}

#[tokio::test]
async fn amalthea_finds_nothing_to_replay_and_no_old_clock() {
    let world = World::start().await;
    let replica = world
        .replica("a")
        .rights([rights().allow(&["get", "create"], &["serviceaccounts"]), ring_rights()])
        .env("EXTRA_CHILD_RESOURCES", r#"[{"name": "serviceaccounts", "group": ""}]"#)
        .args(["--cull-dry-run"])
        .start()
        .await;
    let account = json!({"account": {"apiVersion": "v1", "kind": "ServiceAccount"}});
    let extra = json!({"spec": {"patches": [merge_patch(account)]}});
    let deferring = annotated(json!({"dogwatch.dev/apply-edits": "next-start"}));
    let asleep = |date| {
        let dated = annotated(json!({"renku.io/hibernationDate": date}));
        merged(dated, json!({"spec": {"jupyterServer": {"hibernated": true}}}))
    };
    for (name, more) in [
        ("resized", limited("starting", 3600)),
        ("deferred", deferring),
        ("resumed", extra),
        ("sleeps-late", json!({})),
        ("wakes-late", json!({})),
        ("restarted", limited("failed", 3600)),
        ("napping", limited("hibernated", 7200)),
    ] {
        run(&world, name, more).await;
        world.hibernate(name, name == "resumed").await;
        mark_handled(&world, name).await;
    }
    run(&world, "applied", annotated(json!({APPLIED: "as kubectl wrote it"}))).await;
    world.create_server("failed", limited("failed", 1)).await;
    world.run_pod("failed", json!({"phase": "Failed"})).await;
    world.create_server("overdue", merged(limited("hibernated", 1), asleep(LONG_AGO))).await;
    world.until(SETS, "resumed", "/spec/replicas", 0).await;
    world.hibernate("resumed", false).await;
    world.hibernate("wakes-late", true).await;
    world.patch(SERVERS, "napping", asleep(LONG_AGO)).await;
    let crashed =
        json!({"name": "jupyter-server", "ready": true, "restartCount": 4, "state": {"running": {}}});
    world.set_pod_status("restarted", json!({"containerStatuses": [crashed]})).await;
    for name in ["resized", "deferred"] {
        world.patch(SERVERS, name, cpu("2")).await;
    }
    world.until(SETS, "resized", CPU, "2").await;
    world.event("deferred", "EditPending").await;
    world.event("failed", "WouldCull").await;
    for (name, state) in [("resumed", "running"), ("wakes-late", "hibernated"), ("napping", "hibernated")] {
        world.until_state(name, state).await;
    }

    let admin = world.plane.user("admin").await.unwrap();
    admin.grant(Rights::all()).await.unwrap();
    let writes =
        || world.plane.audit(Requests::writes()).unwrap().iter().filter(|it| it.user == admin.name()).count();
    let (code, refused) = tool_as(&admin, &["hand-back", "--apply"]).await;
    assert_eq!((code, &refused["applied"], writes()), (1, &json!(false), 0));
    assert_contains(&refused["problems"][0], "still serves");

    replica.stop().await;
    world.hibernate("sleeps-late", true).await;
    world.hibernate("wakes-late", false).await;
    let (code, shown) = tool_as(&admin, &["hand-back"]).await;
    assert_eq!((code, writes()), (1, 0), "{shown}");
    let foreseen = [
        ("resized", &["risk"][..]),
        ("sleeps-late", &["stop"]),
        ("wakes-late", &["start"]),
        ("restarted", &["delete"]),
        ("failed", &["delete"]),
        ("overdue", &["delete"]),
        ("napping", &[]),
        ("deferred", &[]),
        ("resumed", &[]),
        ("applied", &[]),
    ];
    let check_forecast = |report: &Value| {
        for (name, effects) in foreseen {
            assert_eq!(afterwards(report, name), effects, "{name}: {report}");
        }
    };
    check_forecast(&shown);

    let strategy = world.get(SETS, "deferred").await["spec"]["updateStrategy"].take();
    let (_, done) = world.with_rollouts("deferred", tool_as(&admin, &["hand-back", "--apply"])).await;
    assert_eq!((&done["applied"], &done["sessions"]), (&json!(true), &shown["sessions"]), "{done}");
    let set = world.get(SETS, "deferred").await;
    assert_eq!((set.pointer(CPU), &set["spec"]["updateStrategy"]), (Some(&json!("2")), &strategy));
    assert!(
        world
            .list(SETS)
            .await
            .iter()
            .all(|set| !set["metadata"]["annotations"].to_string().contains("dogwatch"))
    );
    for (name, _) in foreseen {
        let expected = if name.ends_with("-late") { &["hibernated"][..] } else { &[] };
        assert_eq!(replayed(&world, name).await, expected, "{name}");
        let status = world.get(SERVERS, name).await["status"].take();
        assert!(
            ["dogwatch", "startingSince", "failedSince"].iter().all(|it| status[it].is_null()),
            "{status}"
        );
    }
    assert_eq!(
        world.get(SERVERS, "applied").await["metadata"]["annotations"][APPLIED],
        "as kubectl wrote it"
    );
    assert!(!done.to_string().contains(&world.token("applied").await));

    let before = writes();
    let (_, again) = tool_as(&admin, &["hand-back", "--apply"]).await;
    assert_eq!((&again["applied"], writes()), (&json!(true), before), "{again}");
    check_forecast(&again);

    // The StatefulSet has these amounts already, but kopf would take their spelling for a resize.
    world.patch(SERVERS, "resized", cpu("2000m")).await;
    tool_as(&admin, &["hand-back", "--apply"]).await;
    assert_eq!(replayed(&world, "resized").await, [""; 0]);
}

#[tokio::test]
async fn what_was_recorded_before_amalthea_had_a_turn_is_not_believed() {
    let world = World::start().await;
    let first = world.replica("a").start().await;
    run(&world, "resized", json!({})).await;
    world.create_server("used", limited("starting", 3600)).await;
    let old = world.until_state("used", "starting").await["status"]["dogwatch"].take();
    assert_eq!(old["neverRan"], true);
    first.stop().await;

    // Amalthea resizes one session, and its user undoes that just after Amalthea has been stopped.
    world.patch(SERVERS, "resized", cpu("2")).await;
    let mut containers = world.get(SETS, "resized").await["spec"]["template"]["spec"]["containers"].take();
    containers[0]["resources"]["requests"]["cpu"] = json!("2");
    world.patch(SETS, "resized", json!({"spec": {"template": {"spec": {"containers": containers}}}})).await;
    mark_handled(&world, "resized").await;
    world.patch(SERVERS, "resized", cpu("1")).await;
    // The other runs under Amalthea, and years later is between two pods.
    let turn = json!({"dogwatch": {"since": LONG_AGO}, "startingSince": LONG_AGO, "containerStates": {"regular": {"jupyter-server": "ready"}}});
    world.patch(SERVERS, "used", json!({"status": turn})).await;

    let plan = world.report(&["plan", "--jupyter-delete-used-sessions"]).await;
    assert_eq!(planned(&plan, "used"), [""; 0]);
    assert_eq!(planned(&plan, "resized"), ["restart StatefulSet/resized"]);
    let second = world.replica("b").args(["--jupyter-delete-used-sessions"]).start().await;
    world.until(SETS, "resized", CPU, "1").await;
    let used = world.until(SERVERS, "used", "/status/dogwatch/neverRan", Value::Null).await;
    assert!(text(&used["status"]["dogwatch"]["since"]) >= text(&old["since"]), "{used}");
    world.until_at_rest(&second).await;
    assert_eq!(world.get(SERVERS, "used").await["metadata"]["deletionTimestamp"], Value::Null);
    assert_eq!(second.metric("dogwatch_predecessor_writes_total", &[]).await, 0.0, "a takeover is no fight");
}

#[tokio::test]
async fn an_amalthea_that_runs_again_is_reported() {
    let world = World::start().await;
    let replica = world.replica("a").env("NAMESPACES", NAMESPACE).start().await;
    run(&world, "lab", json!({})).await;
    let problems = async |place: &str, serves: &str, replicas: u8| {
        let env = json!([{"name": "AMALTHEA_SELECTOR_LABELS", "value": "{}"}, {"name": "NAMESPACES", "value": serves}]);
        let pod = json!({"containers": [{"name": "amalthea", "image": "amalthea", "env": env}]});
        let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": pod});
        let spec =
            json!({"replicas": replicas, "selector": {"matchLabels": {"a": "b"}}, "template": template});
        let metadata = json!({"name": "amalthea", "namespace": place});
        let deployment =
            json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec});
        world.plane.apply_object(&deployment).await.unwrap();
        world.report(&["status"]).await["problems"].take()
    };
    assert_eq!(problems("default", NAMESPACE, 0).await, json!([]));
    assert_eq!(problems("default", "others", 1).await, json!([]));
    let found = problems("default", NAMESPACE, 1).await;
    assert_contains(&found[0], "Amalthea is running as Deployment default/amalthea");

    // A namespace's administrator cannot list the cluster, and still learns of an Amalthea in that namespace.
    problems(NAMESPACE, NAMESPACE, 1).await;
    let tenant = world.plane.user("tenant").await.unwrap();
    for rights in [ring_rights(), Rights::all().in_namespace(NAMESPACE)] {
        tenant.grant(rights).await.unwrap();
    }
    let (code, seen) = tool_as(&tenant, &["status", "--lease-namespace", LEASE_NAMESPACE]).await;
    assert_eq!(code, 1, "{seen}");
    assert_contains(&seen["problems"][0], "Amalthea is running as Deployment team/amalthea");

    for count in 1..=2 {
        world
            .patch(SERVERS, "lab", json!({"status": {"mainPod": {"resourceUsage": {"memoryBytes": count}}}}))
            .await;
        eventually("the write is counted", async || {
            let counted =
                replica.metric("dogwatch_predecessor_writes_total", &[("kind", "JupyterServer")]).await;
            equal(counted, f64::from(count))
        })
        .await;
    }
    world.event("lab", "PredecessorActive").await;
}

#[tokio::test]
async fn the_plan_counts_what_ends_soon_and_what_is_being_deleted() {
    let world = World::start().await;
    let replica = world.replica("a").start().await;
    let date = format!("{:.0}", jiff::Timestamp::now() - Duration::from_secs(86_000));
    let asleep = json!({"metadata": {"annotations": {"renku.io/hibernationDate": date}}, "spec": {"jupyterServer": {"hibernated": true}}});
    world.create_server("expiring", merged(limited("hibernated", 86_400), asleep)).await;
    world.create_server("stuck", limited("starting", 600)).await;
    world.create_server("patient", limited("starting", 86_400)).await;
    world
        .create_server(
            "leaving",
            json!({"metadata": {"finalizers": ["kopf.zalando.org/KopfFinalizerMarker"]}}),
        )
        .await;
    for name in ["expiring", "stuck", "patient", "leaving"] {
        world.until(SERVERS, name, "/status/children/statefulset/name", name).await;
    }
    run(&world, "unused", limited("idle", 1800)).await;
    run(&world, "unused-for-days", limited("idle", 86_400)).await;
    replica.stop().await;
    world.delete(SERVERS, "leaving").await;

    let args = ["plan", "--jupyter-cpu-threshold=off"];
    let output = dogwatch().env("KUBECONFIG", world.plane.kubeconfig()).args(args).output().unwrap();
    let printed = json!(String::from_utf8(output.stdout).unwrap());
    assert_contains(&printed, "1 session would be restarted, stopped or deleted");
    assert_contains(&printed, "A limit would end 3 sessions within the hour");
    let plan = world.report(&args).await;
    assert_contains(&plan["sessions"][0]["endsSoon"], "deleted at");
    assert_contains(&plan["sessions"][3]["endsSoon"], "hibernated at");
    assert_contains(&plan["sessions"][4]["endsSoon"], "idle");
}

#[test]
fn the_migration_page_carries_every_variable_over() {
    let help = String::from_utf8(dogwatch().args(["run", "--help"]).output().unwrap().stdout).unwrap();
    let words =
        help.split_once("JupyterServers:").unwrap().1.split("\n\nCluster").next().unwrap().split('$').skip(1);
    let names =
        words.map(|rest| rest.split(|it: char| !it.is_ascii_uppercase() && it != '_').next().unwrap());
    let names: Vec<_> = names.filter(|name| *name != "KUBECONFIG").collect();
    let page = include_str!("../../docs/migrate-amalthea.md");
    assert!(names.len() >= 10, "{names:?}");
    assert_eq!(names.into_iter().filter(|name| !page.contains(name)).collect::<Vec<_>>(), [""; 0]);
}
