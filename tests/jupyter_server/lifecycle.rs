//! A session from its creation to its deletion.

use dogwatch::testbed::{Fault, Requests};
use serde_json::{Value, json};

use crate::common::*;
use crate::world::*;

const RBAC: &str = "rbac.authorization.k8s.io";

#[tokio::test]
async fn a_session_runs_hibernates_resumes_is_resized_and_is_counted() {
    let world = World::start().await;
    world.install_metrics_api().await;
    let mut replica = world
        .replica("a")
        .env(
            "AMALTHEA_SELECTOR_LABELS",
            "app.kubernetes.io/name: amalthea\napp.kubernetes.io/instance: renku",
        )
        .env("SERVER_SCHEDULER_NAME", "packing")
        .env("METRICS_EXTRA_LABELS", r#"["renku.io/user"]"#)
        .env("JUPYTER_SERVER_RESOURCE_CHECK_ENABLED", "True")
        .env("JUPYTER_SERVER_RESOURCE_CHECK_INTERVAL_SECONDS", "1")
        .args(["--jupyter-proxy-image=registry.example.com/proxy:1"])
        .start()
        .await;
    let spec = json!({"jupyterServer": {"resources": {"requests": {"cpu": 0.5}}}, "storage": {"pvc": {"enabled": true}}});
    world
        .create_server("lab", json!({"metadata": {"annotations": {"renku.io/user": "jane"}}, "spec": spec}))
        .await;

    let server = world.until_state("lab", "starting").await;
    let (status, set) = (&server["status"], world.get(SETS, "lab").await);
    assert_eq!(status["create_fn"]["fullServerURL"], "http://example.com/lab");
    assert_eq!(status["create_fn"]["createdResources"]["statefulset"], set["metadata"]["uid"]);
    assert_eq!((status["children"].as_object().unwrap().len(), world.children_of("lab").await.len()), (6, 6));
    assert_eq!(status["children"]["secret"].get("status"), Some(&Value::Null));
    let template = &set["spec"]["template"];
    assert_eq!(template["metadata"]["labels"]["app.kubernetes.io/instance"], "renku");
    assert_eq!(template["spec"]["schedulerName"], "packing");
    assert_eq!(template["spec"]["containers"][1]["image"], "registry.example.com/proxy:1");

    let restarted = |state, ready| json!({"containerStatuses": [{"name": "jupyter-server", "restartCount": 4, "state": state, "ready": ready}]});
    let crashing = restarted(json!({"waiting": {"reason": "CrashLoopBackOff"}}), false);
    world.run_pod("lab", merged(pod_status(false, &now()), crashing)).await;
    assert_eq!(
        world.until_state("lab", "failed").await["status"]["containerStates"]["regular"]["jupyter-server"],
        "failed"
    );
    assert_contains(&world.explain("lab").await["problems"][0], "jupyter-server is in CrashLoopBackOff");
    world
        .set_pod_status("lab", merged(pod_status(true, &now()), restarted(json!({"running": {}}), true)))
        .await;
    let status = world.until_state("lab", "running").await["status"].take();
    assert_eq!((&status["mainPod"]["name"], &status["failedSince"]), (&json!("lab-0"), &Value::Null));
    world.set_cpu("lab", "12000000n").await;
    world
        .until(
            SERVERS,
            "lab",
            "/status/mainPod/resourceUsage",
            json!({"cpuMillicores": 12, "memoryBytes": 2 << 20}),
        )
        .await;

    // Renku edits the StatefulSet itself, and other edits of the spec count for nothing.
    let edited = world
        .patch(
            SETS,
            "lab",
            json!({"spec": {"template": {"spec": {"imagePullSecrets": [{"name": "renewed"}]}}}}),
        )
        .await;
    let ignored = json!({"jupyterServer": {"image": "other"}, "routing": {"path": "/moved"}});
    world
        .patch(
            SERVERS,
            "lab",
            json!({"spec": ignored, "metadata": {"annotations": {"renku.io/hibernationBranch": "main"}}}),
        )
        .await;
    world.hibernate("lab", true).await;
    world.until_state("lab", "hibernated").await;
    assert_eq!(world.get(SETS, "lab").await["spec"]["replicas"], 0);
    world.delete("pods", "lab-0").await;
    world.until(SERVERS, "lab", "/status/mainPod", Value::Null).await;
    world.hibernate("lab", false).await;
    let server = world.until_state("lab", "starting").await;
    assert_eq!(server["metadata"]["annotations"]["renku.io/hibernationBranch"], "");
    assert_eq!(server["status"]["create_fn"]["fullServerURL"], "http://example.com/lab");
    assert_eq!(world.get(SETS, "lab").await["spec"], edited["spec"]);
    world.run_pod("lab", pod_status(true, &now())).await;
    world.until_state("lab", "running").await;

    world.set_status(SETS, "lab", json!({"observedGeneration": 4, "replicas": 1})).await;
    world.until(SERVERS, "lab", "/status/children/statefulset/status/observedGeneration", 4).await;
    let resources = json!({"requests": null, "limits": {"memory": "1Gi"}});
    world.patch(SERVERS, "lab", json!({"spec": {"jupyterServer": {"resources": resources}}})).await;
    world.until_state("lab", "starting").await;
    let mut expected = edited.pointer(POD_SPEC).unwrap().clone();
    expected["containers"][0]["resources"] = json!({"limits": {"memory": "1Gi"}});
    assert_eq!(world.get(SETS, "lab").await.pointer(POD_SPEC), Some(&expected));

    let jane = ("renku_io_user", "jane");
    assert_eq!(replica.metric("sessions_total_created_total", &[jane]).await, 1.0);
    assert_eq!(replica.metric("sessions_cpu_request_millicores_m_sum", &[jane]).await, 500.0);
    assert_eq!(replica.metric("sessions_disk_request_bytes_byte_sum", &[jane]).await, f64::from(100 << 20));
    assert_eq!(replica.metric("sessions_launch_duration_seconds_count", &[jane]).await, 1.0);
    let resumes = [("status_from", "hibernated"), ("status_to", "starting")];
    assert_eq!(replica.metric("sessions_status_changes_total", &resumes).await, 1.0);

    world.assert_restart_writes_nothing(&mut replica).await;
    world.delete(SERVERS, "lab").await;
    eventually("the deletion is counted", async || {
        replica.metric("sessions_total_deleted_total", &[jane]).await == 1.0
    })
    .await;
    assert_eq!(replica.metric("sessions_total_created_total", &[]).await, 0.0);
}

#[tokio::test]
async fn missing_children_come_back_and_the_token_lasts_as_long_as_its_secret() {
    let world = World::start().await;
    let accounts = rights().allow(
        &["get", "create"],
        &["roles.rbac.authorization.k8s.io", "rolebindings.rbac.authorization.k8s.io", "serviceaccounts"],
    );
    let replica = world
        .replica("a")
        .rights([accounts, ring_rights()])
        .env("EXTRA_CHILD_RESOURCES", json!([{"name": "serviceaccounts", "group": ""}, {"name": "roles", "group": RBAC}, {"name": "rolebindings", "group": RBAC}]).to_string())
        .env("KOPF_CREATE_BACKOFF", "0.5")
        .start()
        .await;
    // The creation is broken off twice, with children made and none recorded.
    let lost = replica.proxy.inject(Requests::verb("patch").resource(SERVERS).times(2), Fault::InternalError);
    let extras = json!({
        "account": {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "lab"}},
        // Created in the order of their keys, which is the wrong one.
        "binding": {"apiVersion": format!("{RBAC}/v1"), "kind": "RoleBinding", "roleRef": {"kind": "Role", "name": "lab"}},
        "role": {"apiVersion": format!("{RBAC}/v1"), "kind": "Role", "metadata": {"name": "lab"}},
        "nameless": {"apiVersion": "v1", "kind": "ConfigMap"},
    });
    let extras = json!({"spec": {"patches": [json_patch(json!([{"op": "remove", "path": "/ingress"}])), merge_patch(extras)]}});
    world.create_server("lab", extras).await;
    let server = world.until(SERVERS, "lab", "/status/children/statefulset/name", "lab").await;
    assert_eq!(server["status"]["children"]["binding"]["kind"], "RoleBinding");
    assert_eq!((lost.hits(), world.children_of("lab").await.len()), (2, 5));
    let token = world.token("lab").await;

    // A claim that the session never had is not "missing".
    world.patch(SERVERS, "lab", json!({"spec": {"storage": {"pvc": {"enabled": true}}}})).await;
    for (key, plural) in [
        ("statefulset", SETS),
        ("nameless", "configmaps"),
        ("account", "serviceaccounts"),
        ("secret", "secrets"),
    ] {
        let name = text(&server["status"]["children"][key]["name"]);
        world.delete(plural, name).await;
        let uid = world.until_exists(plural, name).await["metadata"]["uid"].take();
        world.until(SERVERS, "lab", &format!("/status/create_fn/createdResources/{key}"), uid).await;
        assert_eq!(world.token("lab").await == token, key != "secret", "{key}");
    }
    assert_contains(&world.event("lab", "Recreated").await["message"], "was missing");
    assert!(world.list(CLAIMS).await.is_empty());

    let hidden = world.patch("services", "lab", json!({"metadata": {"labels": null}})).await;
    let found = world.until("services", "lab", "/metadata/labels/amalthea.dev~1child-key", "service").await;
    assert_eq!(found["metadata"]["uid"], hidden["metadata"]["uid"]);
    world.until_at_rest(&replica).await;

    // The write that records a new child is lost.
    let lost = replica.proxy.inject(Requests::verb("patch").resource(SERVERS).times(1), Fault::InternalError);
    world.delete("services", "lab").await;
    let uid = world.until_exists("services", "lab").await["metadata"]["uid"].take();
    world.until(SERVERS, "lab", "/status/create_fn/createdResources/service", uid).await;
    assert_eq!(lost.hits(), 1);
}
