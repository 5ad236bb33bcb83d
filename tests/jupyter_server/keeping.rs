//! Faults of the cluster, of a restore and of dogwatch cost no session its files.

use dogwatch::testbed::{Fault, Requests};
use futures::FutureExt;
use serde_json::{Value, json};

use crate::common::*;
use crate::expiry::is_deleted;
use crate::world::*;

fn with_claim(culling: Value) -> Value {
    json!({"spec": {"culling": culling, "storage": {"pvc": {"enabled": true}}}})
}

/// What the StatefulSet's controller posts when the namespace's quota is full.
async fn exceed_quota(world: &World, name: &str) {
    let set = world.until(SETS, name, "/spec/replicas", 1).await;
    let about =
        json!({"kind": "StatefulSet", "namespace": NAMESPACE, "name": name, "uid": set["metadata"]["uid"]});
    let message = "create Pod failed: exceeded quota: cpu";
    let event = json!({"metadata": {"generateName": "quota-"}, "involvedObject": about, "reason": "FailedCreate", "message": message, "lastTimestamp": now()});
    world.create("events", event).await;
}

async fn resume_into_a_full_quota(world: &World, name: &str) {
    world.create_server(name, with_claim(json!({"failedSecondsThreshold": 1}))).await;
    world.run_pod(name, pod_status(true, &now())).await;
    world.until_state(name, "running").await;
    world.hibernate(name, true).await;
    world.until_state(name, "hibernated").await;
    world.delete("pods", &format!("{name}-0")).await;
    world.hibernate(name, false).await;
    world.until_state(name, "starting").await;
    exceed_quota(world, name).await;
}

async fn a_full_quota_sends_it_back_to_hibernation(world: &World) {
    resume_into_a_full_quota(world, "resumed").await;
    assert_contains(&world.event("resumed", "Culled").await["message"], "Hibernated: failed since");
    world.until(SETS, "resumed", "/spec/replicas", 0).await;
    assert!(!is_deleted(world, "resumed").await);

    world.create_server("stillborn", with_claim(json!({"failedSecondsThreshold": 1}))).await;
    exceed_quota(world, "stillborn").await;
    assert_contains(&world.event("stillborn", "Culled").await["message"], "Deleted: failed since");
}

async fn a_lost_node_sends_it_to_hibernation(world: &World) {
    world.create_server("stranded", with_claim(json!({"startingSecondsThreshold": 3600}))).await;
    world.run_pod("stranded", pod_status(true, &now())).await;
    world.until_state("stranded", "running").await;
    world.set_pod_status("stranded", pod_status(false, &now())).await;
    world.until_state("stranded", "starting").await;
    assert_contains(&world.explain("stranded").await["culling"], "due to be hibernated");
    world.patch(SERVERS, "stranded", with_claim(json!({"startingSecondsThreshold": 1}))).await;
    world.until_state("stranded", "hibernated").await;
    assert!(!is_deleted(world, "stranded").await);
}

async fn no_fault_ends_a_pod_with_the_only_copy_of_its_files(world: &World) {
    let limit = |seconds: u64| json!({"spec": {"culling": {"startingSecondsThreshold": seconds}}});
    let to_empty_dir = json!([{"op": "replace", "path": format!("/statefulset{POD_SPEC}/volumes/5"), "value": {"name": "workspace", "emptyDir": {}}}]);
    let unused_claim =
        merged(with_claim(json!({})), json!({"spec": {"patches": [json_patch(to_empty_dir)]}}));
    for (name, spec) in [("scratch", json!({})), ("patched", unused_claim)] {
        world.create_server(name, spec).await;
        world.run_pod(name, pod_status(true, &now())).await;
        world.until_state(name, "running").await;
        world.set_pod_status(name, pod_status(false, &now())).await;
        world.until_state(name, "starting").await;
        world.patch(SERVERS, name, limit(1)).await;
        throughout(A_WHILE, "its pod stays", async || {
            equal(world.get(SETS, name).await["spec"]["replicas"].take(), json!(1))
        })
        .await;
        assert_contains(&world.event(name, "NotCulled").await["message"], "only copy of its files");
        let explained = world.explain(name).await;
        assert_contains(&explained["culling"], "only copy of its files");
        assert_eq!(explained["stopsAt"], Value::Null);
    }

    // With the pod the files have gone, and nothing is left to keep.
    world.delete("pods", "scratch-0").await;
    world.until_state("scratch", "hibernated").await;
}

async fn no_clock_runs_while_it_is_refused(world: &World) {
    let hasty = || with_claim(json!({"startingSecondsThreshold": 1, "failedSecondsThreshold": 1}));
    let theirs = json!([{"apiVersion": "v1", "kind": "Pod", "name": "alive", "uid": "theirs"}]);
    let labels = json!({"amalthea.dev/parent-uid": "old", "amalthea.dev/parent-name": "owned", "amalthea.dev/child-key": "configmap"});
    let foreign = [
        world.create("configmaps", json!({"metadata": {"name": "taken"}})).await,
        world
            .create(
                "configmaps",
                json!({"metadata": {"name": "owned", "labels": labels, "ownerReferences": theirs}}),
            )
            .await,
    ];
    for name in ["taken", "owned"] {
        world.create_server(name, hasty()).await;
        world.event(name, "NameTaken").await;
    }
    let job = merge_patch(json!({"job": {"apiVersion": "batch/v1", "kind": "Job"}}));
    world.create_server("unlisted", merged(hasty(), json!({"spec": {"patches": [job]}}))).await;
    world.event("unlisted", "InvalidSpec").await;
    throughout(A_WHILE, "they stay", async || {
        !(is_deleted(world, "taken").await
            || is_deleted(world, "owned").await
            || is_deleted(world, "unlisted").await)
    })
    .await;
    assert_eq!([world.get("configmaps", "taken").await, world.get("configmaps", "owned").await], foreign);

    // Its time in the way does not count afterwards either.
    let since = world.get(SERVERS, "taken").await["status"]["dogwatch"]["since"].take();
    world.patch(SERVERS, "taken", with_claim(json!({"startingSecondsThreshold": 3600}))).await;
    world.delete("configmaps", "taken").await;
    let freed = world.until(SERVERS, "taken", "/status/error", Value::Null).await;
    assert!(text(&freed["status"]["dogwatch"]["since"]) > text(&since));
}

alone_and_beside_notebooks!(a_threshold_deletes_only_what_never_ran_and_is_not_refused);
async fn a_threshold_deletes_only_what_never_ran_and_is_not_refused(world: World) {
    let replica = world.replica("a").args(["--jupyter-retry-period=1s"]).start().await;
    side_by_side([
        ("quota", a_full_quota_sends_it_back_to_hibernation(&world).boxed_local()),
        ("node", a_lost_node_sends_it_to_hibernation(&world).boxed_local()),
        ("files", no_fault_ends_a_pod_with_the_only_copy_of_its_files(&world).boxed_local()),
        ("refused", no_clock_runs_while_it_is_refused(&world).boxed_local()),
    ])
    .await;
    replica.stop().await;

    let _as_amalthea = world.replica("b").args(["--jupyter-delete-used-sessions"]).start().await;
    resume_into_a_full_quota(&world, "doomed").await;
    assert_contains(&world.event("doomed", "Culled").await["message"], "Deleted: failed since");
}

/// The session's pod runs and is lost, unseen by the replica. Then its threshold passes.
async fn runs_unseen(world: &World, name: &str) {
    world.run_pod(name, pod_status(true, &now())).await;
    world.delete("pods", &format!("{name}-0")).await;
    world.patch(SERVERS, name, with_claim(json!({"startingSecondsThreshold": 1}))).await;
}

alone_and_beside_notebooks!(a_session_that_may_have_run_unseen_is_hibernated);
async fn a_session_that_may_have_run_unseen_is_hibernated(world: World) {
    let mut replica = world.replica("a").start().await;
    let begin = async |name| {
        world.create_server(name, with_claim(json!({}))).await;
        world.until_state(name, "starting").await;
    };
    let is_hibernated = async |name| {
        assert_contains(&world.event(name, "Culled").await["message"], "Hibernated: starting since");
        assert!(!is_deleted(&world, name).await, "{name}");
    };
    begin("away").await;
    replica.stop().await;
    runs_unseen(&world, "away").await;
    replica.respawn();
    is_hibernated("away").await;

    begin("blind").await;
    let fault =
        replica.proxy.inject_now(Requests::verbs(["list", "watch"]).resource("pods"), Fault::Forbidden);
    eventually("the feed is quarantined", async || {
        replica.metric("dogwatch_quarantined_feeds", &[]).await > 0.0
    })
    .await;
    runs_unseen(&world, "blind").await;
    tokio::time::sleep(A_WHILE).await;
    fault.lift();
    is_hibernated("blind").await;
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn a_replica_whose_clock_is_behind_brings_no_deletion_forward() {
    let world = World::start().await;
    let behind = world.replica("behind").clock("-2h").start().await;
    world.create_server("lab", with_claim(json!({"hibernatedSecondsThreshold": 3600}))).await;
    world.until_state("lab", "starting").await;
    world.hibernate("lab", true).await;
    world.until_state("lab", "hibernated").await;
    behind.stop().await;

    let _successor = world.replica("right").start().await;
    world.create_server("later", json!({})).await;
    world.until_state("later", "starting").await;
    throughout(A_WHILE, "it stays", async || !is_deleted(&world, "lab").await).await;
}

/// An object as a backup holds it.
fn saved(mut object: Value, keeps_owner: bool) -> Value {
    let metadata = &object["metadata"];
    let owners = if keeps_owner { &metadata["ownerReferences"] } else { &Value::Null };
    object["metadata"] = json!({"name": metadata["name"], "labels": metadata["labels"], "annotations": metadata["annotations"], "ownerReferences": owners});
    object
}

alone_and_beside_notebooks!(restored_and_orphaned_children_are_adopted_as_they_are);
async fn restored_and_orphaned_children_are_adopted_as_they_are(world: World) {
    let first = world.replica("a").start().await;
    let nameless = merge_patch(json!({"notes": {"apiVersion": "v1", "kind": "ConfigMap"}}));
    let spec = merged(
        with_claim(json!({"hibernatedSecondsThreshold": 3600})),
        json!({"spec": {"patches": [nameless]}}),
    );
    let names = ["stale", "stripped", "orphaned", "asleep", "smaller"];
    for name in names {
        world.create_server(name, spec.clone()).await;
        world.run_pod(name, pod_status(true, LONG_AGO)).await;
        world.until_state(name, "running").await;
    }
    world.hibernate("asleep", true).await;
    world.until_state("asleep", "hibernated").await;
    first.stop().await;

    let mut before = Vec::new();
    for name in names {
        let mut server = saved(world.get(SERVERS, name).await, false);
        world.delete(SERVERS, name).await;
        match name {
            "stale" => {}
            "asleep" => {
                server["metadata"]["annotations"]["renku.io/hibernationDate"] = json!(LONG_AGO);
                server["status"]["dogwatch"]["since"] = json!(LONG_AGO);
            }
            _ => server["status"] = Value::Null,
        }
        server["spec"]["storage"]["pvc"]["enabled"] = json!(name != "smaller");
        world.create(SERVERS, server).await;
        for plural in CHILD_KINDS {
            let is_its = |child: &Value| child["metadata"]["labels"]["amalthea.dev/parent-name"] == name;
            for child in world.list(plural).await.into_iter().filter(is_its) {
                let child_name = text(&child["metadata"]["name"]).to_owned();
                let back = if matches!(name, "orphaned" | "smaller") {
                    world.patch(plural, &child_name, json!({"metadata": {"ownerReferences": null}})).await
                } else {
                    world.delete(plural, &child_name).await;
                    world.create(plural, saved(child, name == "stale")).await
                };
                before.push((name, plural, child_name, back));
            }
        }
        world.adopt_pod(name).await;
    }
    let plan = world.report(&["plan"]).await;

    let mut replica = world.replica("b").start().await;
    for (name, plural, child_name, back) in &before {
        if (*name, *plural) != ("smaller", CLAIMS) {
            let uid = world.get(SERVERS, name).await["metadata"]["uid"].take();
            let child = world.until(plural, child_name, "/metadata/ownerReferences/0/uid", uid).await;
            for field in ["/metadata/uid", "/metadata/generation", "/spec", "/data"] {
                assert_eq!(child.pointer(field), back.pointer(field), "{field} of {plural}/{child_name}");
            }
        }
    }
    for name in ["stale", "stripped", "orphaned"] {
        world.until_state(name, "running").await;
        assert_eq!(world.children_of(name).await.len(), 7, "{name}");
        let changes = planned(&plan, name);
        assert!(changes.len() == 7 && changes.iter().all(|it| it.starts_with("adopt ")), "{changes:?}");
    }
    world.assert_restart_writes_nothing(&mut replica).await;
    let writes = world.writes(&replica);
    assert!(
        writes.iter().all(|it| it.starts_with("patch ") || it.starts_with("create events")),
        "{writes:?}"
    );
    assert!(!is_deleted(&world, "asleep").await, "its clock began before the backup");
    let unused = world.get(CLAIMS, "smaller").await;
    assert_eq!(
        unused["metadata"]["ownerReferences"],
        Value::Null,
        "it would go with a session that never asked for it"
    );
}
