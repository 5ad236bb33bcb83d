//! Taking over sessions that an older operator made, in whatever state it left them.

use dogwatch::testbed::Rights;
use serde_json::{Value, json};

use crate::common::*;
use crate::world::*;

const FINALIZER: &str = "kopf.zalando.org/KopfFinalizerMarker";

/// A session with kopf's leftovers and a StatefulSet of a shape that dogwatch would never render.
/// Its resources were last handled at one CPU, and edited since on the StatefulSet.
async fn inherited(world: &World, name: &str, more: Value) -> Value {
    let spec = json!({"jupyterServer": {"resources": {"requests": {"cpu": 1}}}});
    let annotations = json!({
        "kopf.zalando.org/last-handled-configuration": json!({"spec": spec}).to_string(),
        "kopf.zalando.org/touch-dummy": LONG_AGO,
        "kopf.zalando.org/create_fn": r#"{"retries":7}"#,
    });
    let status = json!({
        "state": "starting",
        "startingSince": LONG_AGO,
        "kopf": {"progress": {"create_fn": {"retries": 7}}, "dummy": LONG_AGO},
        "create_fn": {"fullServerURL": "http://example.com", "createdResources": {"statefulset": "unknown"}},
    });
    let server = json!({"metadata": {"finalizers": [FINALIZER], "annotations": annotations}, "spec": spec, "status": status});
    let server = world.create_server(name, merged(server, more)).await;

    let labels = |role: Value| {
        merged(
            json!({"app": name, "amalthea.dev/parent-name": name, "amalthea.dev/parent-uid": server["metadata"]["uid"]}),
            role,
        )
    };
    let probe = json!({"httpGet": {"port": 8888, "httpHeaders": [{"name": "Authorization", "value": "token from-before"}]}});
    let container = json!({"name": "jupyter-server", "image": "old", "resources": {"requests": {"cpu": 3}}, "readinessProbe": probe});
    let template = json!({"metadata": {"labels": labels(json!({"amalthea.dev/main-pod": "true"}))}, "spec": {"containers": [container]}});
    let set = json!({
        "metadata": {"name": name, "labels": labels(json!({"amalthea.dev/child-key": "statefulset"})), "ownerReferences": owner(&server)},
        "spec": {"replicas": 1, "selector": {"matchLabels": {"app": name}}, "template": template},
    });
    world.create(SETS, set).await
}

/// As the StatefulSet's controller leaves things when its pod is outdated and not ready.
async fn await_update(world: &World, name: &str, generation: u8) {
    let label = json!({"metadata": {"labels": {"controller-revision-hash": "old"}}});
    world.patch("pods", &format!("{name}-0"), label).await;
    let status = json!({"replicas": 1, "observedGeneration": generation, "updateRevision": "new"});
    world.set_status(SETS, name, status).await;
}

#[tokio::test]
async fn the_takeover_does_what_the_plan_said_and_no_more() {
    let world = World::start().await;
    let outdated_patch = json_patch(json!([{"op": "remove", "path": "/of/another/version"}]));
    let healthy = json!({"spec": {"culling": {"startingSecondsThreshold": 1}, "patches": [outdated_patch]}});
    let untouched = inherited(&world, "healthy", healthy).await;
    world.run_pod("healthy", pod_status(true, LONG_AGO)).await;
    inherited(&world, "resumed", json!({"spec": {"culling": {"startingSecondsThreshold": 3600}}})).await;
    inherited(&world, "resized", json!({"spec": {"jupyterServer": {"resources": {"requests": {"cpu": 2}}}}}))
        .await;
    world.run_pod("resized", pod_status(false, LONG_AGO)).await;
    inherited(&world, "hibernated", json!({"spec": {"jupyterServer": {"hibernated": true}}})).await;
    let unfinished = json!({"metadata": {"annotations": {"kopf.zalando.org/last-handled-configuration": null}}, "status": {"create_fn": null}});
    let half_made = inherited(&world, "half", unfinished).await;
    // Its StatefulSet has long been waiting to update the pod, whose sidecar crashes.
    let unrecorded =
        json!({"metadata": {"annotations": {"kopf.zalando.org/last-handled-configuration": "{}"}}});
    inherited(&world, "waiting", unrecorded).await;
    world.run_pod("waiting", pod_status(false, &now())).await;
    await_update(&world, "waiting", 1).await;
    inherited(&world, "leaving", json!({"metadata": {"finalizers": [FINALIZER, "example.com/other"]}})).await;
    world.delete(SERVERS, "leaving").await;

    let reader = world.plane.user("reader").await.unwrap();
    reader.grant(Rights::none().allow(&["get", "list"], &["*.*"])).await.unwrap();
    let plan =
        json_of(dogwatch().env("KUBECONFIG", reader.kubeconfig()).args(["plan", "-ojson"]).output().unwrap());
    assert_eq!([planned(&plan, "healthy"), planned(&plan, "resumed")], [[""; 0]; 2]);
    assert_eq!(planned(&plan, "resized"), ["restart StatefulSet/resized"]);
    assert_eq!(planned(&plan, "waiting"), ["adopt StatefulSet/waiting"]);
    assert_eq!(planned(&plan, "hibernated"), ["stop StatefulSet/hibernated"]);
    assert_eq!(planned(&plan, "leaving"), ["delete JupyterServer/leaving"]);
    let completion =
        ["create Secret", "create ConfigMap", "create Ingress", "create Service", "adopt StatefulSet"];
    assert_eq!(planned(&plan, "half"), completion.map(|change| format!("{change}/half")));

    let mut replica = world.replica("a").start().await;
    world.until_state("healthy", "running").await;
    world.until(SETS, "hibernated", "/spec/replicas", 0).await;
    let left = world.until(SERVERS, "leaving", "/metadata/finalizers", json!(["example.com/other"])).await;
    assert_eq!(left["status"]["state"], "stopping");
    assert_eq!(world.token("half").await, "from-before");

    // This StatefulSet is OrderedReady, so its controller would wait for the broken pod for ever.
    world.until(SETS, "resized", &format!("{POD_SPEC}/containers/0/resources/requests/cpu"), "2").await;
    await_update(&world, "resized", 2).await;
    world.until("pods", "resized-0", "", Value::Null).await;
    world.event("resized", "PodReplaced").await;

    world.assert_restart_writes_nothing(&mut replica).await;
    assert_eq!(world.get(SETS, "healthy").await, untouched);
    assert!(world.get("pods", "waiting-0").await.is_object());
    assert_eq!(world.get(SETS, "half").await["spec"], half_made["spec"]);
    assert_eq!(world.children_of("half").await.len(), 5);
    for name in ["healthy", "resumed"] {
        let server = world.get(SERVERS, name).await;
        assert_eq!(
            [&server["metadata"]["deletionTimestamp"], &server["status"]["error"]],
            [&Value::Null; 2],
            "{name}"
        );
        assert_contains(
            &server["metadata"]["annotations"]["kopf.zalando.org/last-handled-configuration"],
            "resources",
        );
    }
    world.delete(SERVERS, "healthy").await;
    world.until(SERVERS, "healthy", "", Value::Null).await;

    let container = json!({"name": "amalthea", "image": "amalthea", "env": [{"name": "AMALTHEA_SELECTOR_LABELS", "value": "{}"}]});
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [container]}});
    let spec = json!({"selector": {"matchLabels": {"a": "b"}}, "template": template});
    world.plane.apply_object(&json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "renku-amalthea"}, "spec": spec})).await.unwrap();
    let doctor = world.report(&["doctor", "--lease-namespace", LEASE_NAMESPACE]).await.to_string();
    assert!(doctor.contains("kubectl -n default scale deployment renku-amalthea --replicas=0"), "{doctor}");
}
