//! Every edit is acted on or reported, and a restart is served once.

use dogwatch::testbed::{Fault, Requests};
use futures::FutureExt;
use serde_json::{Value, json};

use crate::common::*;
use crate::world::*;

const APPLY: &str = "dogwatch.dev/apply-edits";
pub const RESTART: &str = "dogwatch.dev/restart";
const IMAGE: &str = "/spec/template/spec/containers/0/image";
const PENDING: &str = "/status/pendingEdits";

pub fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

fn image(image: &str) -> Value {
    json!({"spec": {"jupyterServer": {"image": image}}})
}

pub async fn run(world: &World, name: &str, more: Value) {
    world.create_server(name, merged(image("old"), more)).await;
    world.run_pod(name, pod_status(true, &now())).await;
    world.until_state(name, "running").await;
}

pub async fn sleep_and_wake(world: &World, name: &str) -> Value {
    world.hibernate(name, true).await;
    world.until(SETS, name, "/spec/replicas", 0).await;
    world.delete("pods", &format!("{name}-0")).await;
    world.hibernate(name, false).await;
    world.until(SETS, name, "/spec/replicas", 1).await
}

async fn by_default_an_edit_is_only_reported(world: &World) {
    run(world, "told", json!({})).await;
    world.patch(SERVERS, "told", image("new")).await;
    assert_contains(&world.event("told", "EditPending").await["message"], "spec.jupyterServer.image");
    world.until(SERVERS, "told", PENDING, json!(["spec.jupyterServer.image"])).await;
    assert_eq!(world.explain("told").await["pendingEdits"], json!(["spec.jupyterServer.image"]));
    assert_eq!(planned(&world.report(&["plan"]).await, "told"), ["pending JupyterServer/told"]);
    assert_eq!(sleep_and_wake(world, "told").await.pointer(IMAGE).unwrap(), "old");

    // An edit from before there was a record shows too.
    let forgotten = json!({"status": {"builtFrom": null, "pendingEdits": null}});
    world.patch(SERVERS, "told", forgotten).await;
    world.until(SERVERS, "told", PENDING, json!(["spec.jupyterServer.image"])).await;
    world.patch(SERVERS, "told", image("old")).await;
    world.until(SERVERS, "told", PENDING, Value::Null).await;
}

async fn edits_apply_at_the_next_start_with_the_same_token_and_claim(world: &World) {
    let spec = json!({"storage": {"pvc": {"enabled": true}}, "routing": {"ingressAnnotations": {"a": "1"}}});
    run(world, "later", merged(annotated(APPLY, "next-start"), json!({"spec": spec}))).await;
    let (token, claim, set) =
        (world.token("later").await, world.get(CLAIMS, "later").await, world.get(SETS, "later").await);
    let edits = json!({"spec": {
        "jupyterServer": {"image": "new", "resources": {"limits": {"cpu": "2"}}},
        "routing": {"path": "/moved", "ingressAnnotations": {"a": null, "b": "2"}},
        "storage": {"pvc": {"enabled": false}},
        "patches": [merge_patch(json!({"notes": {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "notes"}}}))],
    }});
    world.patch(SERVERS, "later", edits).await;
    world.until(SERVERS, "later", &format!("{PENDING}/5"), "spec.jupyterServer.resources").await;
    assert_eq!(world.get(SETS, "later").await, set);

    let started = sleep_and_wake(world, "later").await;
    let pod = started.pointer(POD_SPEC).unwrap();
    assert_eq!(
        [&pod["containers"][0]["image"], &pod["containers"][0]["resources"]["limits"]["cpu"]],
        ["new", "2"]
    );
    assert_eq!(pod["volumes"][5]["persistentVolumeClaim"]["claimName"], "later");
    assert_eq!((world.token("later").await, world.get(CLAIMS, "later").await), (token, claim));
    assert_contains(&world.get("configmaps", "later").await["data"]["jupyter_server_config.py"], "/moved");
    let ingress = world.get("ingresses", "later").await;
    assert_eq!(ingress["spec"]["rules"][0]["http"]["paths"][0]["path"], "/moved");
    assert_eq!(ingress["metadata"]["annotations"], json!({"b": "2"}));
    let server = world.until(SERVERS, "later", PENDING, json!(["spec.storage.pvc.enabled"])).await;
    assert_eq!(server["status"]["create_fn"]["fullServerURL"], "http://example.com/moved");
    assert_eq!(server["status"]["children"]["notes"]["name"], "notes");
}

async fn a_refused_edit_changes_nothing_and_the_session_starts(world: &World) {
    run(world, "typo", annotated(APPLY, "next-start")).await;
    let config = world.get("configmaps", "typo").await;
    let invalid =
        merge_patch(json!({"statefulset": {"spec": {"template": {"spec": {"restartPolicy": "Never"}}}}}));
    let edits = json!({"spec": {"jupyterServer": {"defaultUrl": "/tree"}, "patches": [invalid]}});
    world.patch(SERVERS, "typo", edits).await;
    sleep_and_wake(world, "typo").await;
    assert_contains(&world.event("typo", "EditRefused").await["message"], "restartPolicy");
    assert_eq!(world.get("configmaps", "typo").await, config);
}

async fn a_restart_applies_edits_and_deletes_one_pod(world: &World, replica: &Replica) {
    run(world, "again", annotated(APPLY, "next-start")).await;
    world.patch(SERVERS, "again", image("new")).await;
    world.until(SERVERS, "again", PENDING, json!(["spec.jupyterServer.image"])).await;
    // The deletion is carried out, and the replica never hears so.
    let lost =
        replica.proxy.inject(Requests::verb("delete").name("again-0").times(1), Fault::ResetAfterForward);
    world.patch(SERVERS, "again", annotated(RESTART, "true")).await;
    world.until("pods", "again-0", "", Value::Null).await;
    assert_eq!(world.get(SETS, "again").await.pointer(IMAGE).unwrap(), "new");
    world.run_pod("again", pod_status(true, &now())).await;
    world.until(SERVERS, "again", "/metadata/annotations/dogwatch.dev~1restart", Value::Null).await;
    world.until(SERVERS, "again", PENDING, Value::Null).await;
    let deletions = world.writes(replica).iter().filter(|it| *it == "delete pods/again-0").count();
    assert_eq!((lost.hits(), deletions), (1, 1));
}

async fn an_oversized_spec_gets_an_event(world: &World) {
    let junk = merge_patch(json!({"configmap": {"junk": vec![json!({"a": 1}); 12_000]}}));
    let resources = json!({"junk": vec![0; 20_000]});
    for (name, field, spec) in [
        ("huge", "spec.patches", json!({"patches": [junk]})),
        ("greedy", "spec.jupyterServer.resources", json!({"jupyterServer": {"resources": resources}})),
    ] {
        world.create_server(name, json!({"spec": spec})).await;
        let message = world.event(name, "InvalidSpec").await["message"].take();
        assert_contains(&message, field);
        assert_contains(&message, "the limit is 20000");
        assert_eq!(world.get(SETS, name).await, Value::Null);
        world.delete(SERVERS, name).await;
    }
}

#[tokio::test]
async fn edits_are_reported_and_apply_at_the_next_start_if_asked() {
    let world = World::start().await;
    let replica = world.replica("a").start().await;
    side_by_side([
        ("reported", by_default_an_edit_is_only_reported(&world).boxed_local()),
        ("applied", edits_apply_at_the_next_start_with_the_same_token_and_claim(&world).boxed_local()),
        ("refused", a_refused_edit_changes_nothing_and_the_session_starts(&world).boxed_local()),
        ("restart", a_restart_applies_edits_and_deletes_one_pod(&world, &replica).boxed_local()),
        ("oversized", an_oversized_spec_gets_an_event(&world).boxed_local()),
    ])
    .await;
    world.until_at_rest(&replica).await;
}

#[tokio::test]
async fn in_a_terminating_namespace_only_kopfs_finalizer_is_written() {
    let world = World::start().await;
    let in_scope = rights().allow(&["get"], &["namespaces"]).in_namespace(NAMESPACE);
    let replica =
        world.replica("a").rights([in_scope, ring_rights()]).args(["--namespace", NAMESPACE]).start().await;
    run(&world, "lab", json!({})).await;
    run(&world, "old", json!({"metadata": {"finalizers": ["kopf.zalando.org/KopfFinalizerMarker"]}})).await;
    let before = world.until_at_rest(&replica).await.len();

    let namespaces = kube::Api::<k8s_openapi::api::core::v1::Namespace>::all(world.plane.client());
    namespaces.delete(NAMESPACE, &Default::default()).await.unwrap();
    for (plural, name) in [("pods", "lab-0"), ("secrets", "lab"), (SETS, "lab"), (SERVERS, "old")] {
        world.delete(plural, name).await;
    }
    world.until(SERVERS, "old", "", Value::Null).await;
    assert_eq!(world.until_at_rest(&replica).await[before..], ["patch jupyterservers/old"]);
    assert_eq!(replica.metric("controller_runtime_reconcile_errors_total", &[]).await, 0.0);
    assert_contains(&world.explain("lab").await["problems"][0], "namespace is being deleted");
    assert_eq!(planned(&world.report(&["plan"]).await, "lab"), ["blocked JupyterServer/lab"]);
}
