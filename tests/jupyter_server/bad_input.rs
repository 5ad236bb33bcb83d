//! What cannot be created is reported, creates nothing, and gives no secret away.

use serde_json::{Value, json};

use crate::common::*;
use crate::world::*;

/// Every secret in this test contains it.
const HUSH: &str = "hush-hush";

/// Refuses Secrets named `audited`, quoting their token as a careless policy might.
const POLICY: &str = r#"
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: careless}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [secrets]}]
  validations:
    - expression: object.metadata.name != 'audited'
      reason: Forbidden
      messageExpression: "'no token ' + object.data.jupyterServerAppToken"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: careless}
spec: {policyName: careless, validationActions: [Deny]}
"#;

#[tokio::test]
async fn each_refusal_is_explained_without_secrets_and_leaves_nothing_behind() {
    let world = World::start().await;
    world.plane.apply(POLICY).await.unwrap();
    // With every right, so that only dogwatch's own checks stand between a patch and the cluster.
    let replica = Replica::builder(&world.plane, "a")
        .args([
            "--kinds=jupyterserver",
            "--shards=1",
            "--log-level=trace,kube_client=trace",
            "--jupyter-retry-period=2s",
        ])
        .env("EXTRA_CHILD_RESOURCES", r#"[{"name": "clusterroles", "group": "rbac.authorization.k8s.io"}]"#)
        .start()
        .await;
    let env = format!("/statefulset{POD_SPEC}/containers/0/env/-");
    let extra = |api_version, kind, metadata| {
        merge_patch(json!({"x": {"apiVersion": api_version, "kind": kind, "metadata": metadata}}))
    };
    let rbac = "rbac.authorization.k8s.io/v1";
    let long_name = "n".repeat(53);
    let cases = [
        (
            "failed-test",
            json_patch(json!([
                {"op": "add", "path": env, "value": {"name": "GIT_TOKEN", "value": HUSH}},
                {"op": "test", "path": "/secret/data/jupyterServerAppToken", "value": HUSH},
            ])),
            "spec.patches[0].patch[1] (test /secret/data/jupyterServerAppToken) failed: value did not match",
        ),
        ("as-string", json_patch(json!(format!("- value: {HUSH}"))), "spec.patches[0].patch must be a list"),
        (
            "role",
            extra(rbac, "Role", json!({})),
            "/x is a rbac.authorization.k8s.io/v1 Role, which is not allowed",
        ),
        ("cluster-wide", extra(rbac, "ClusterRole", json!({})), "ClusterRole, which is not allowed"),
        (
            "elsewhere",
            extra("v1", "Secret", json!({"namespace": "default"})),
            "/x must stay in namespace team",
        ),
        (
            "invalid",
            merge_patch(json!({"service": {"spec": {"ports": [{"name": HUSH.to_uppercase(), "port": 80}]}}})),
            "cannot create Service invalid: spec.ports[0].name: Invalid value: a lowercase RFC 1123 label",
        ),
        ("audited", merge_patch(json!({})), "no token [redacted]"),
        (&long_name, merge_patch(json!({})), "53 characters"),
    ];
    for (name, patch, _) in &cases {
        world
            .create_server(
                name,
                json!({"spec": {"auth": {"token": format!("{HUSH}\"token")}, "patches": [patch]}}),
            )
            .await;
    }
    for (name, _, expected) in &cases {
        let error = world.until_state(name, "failed").await["status"]["error"].take();
        assert_contains(&error, expected);
        let event = world
            .event(name, if matches!(*name, "invalid" | "audited") { "ChildRefused" } else { "InvalidSpec" })
            .await;
        assert_eq!((&event["type"], &event["message"]), (&json!("Warning"), &error));
        assert_eq!(world.children_of(name).await, [] as [Value; 0], "{name}");
    }
    assert_contains(&world.explain("failed-test").await["problems"][0], cases[0].2);
    let plan = world.report(&["plan", "--kinds=jupyterserver"]).await;
    assert_eq!(planned(&plan, "role"), ["blocked JupyterServer/role"]);

    // A corrected spec is taken whole, since nothing was made from the wrong one.
    world
        .patch(SERVERS, "invalid", json!({"spec": {"patches": [], "routing": {"host": "fixed.example.com"}}}))
        .await;
    assert_eq!(world.until_state("invalid", "starting").await["status"]["error"], Value::Null);
    assert_contains(
        &world.get("configmaps", "invalid").await["data"]["jupyter_server_config.py"],
        "fixed.example.com",
    );

    // A pod that cannot be created shows only in an Event on the StatefulSet.
    let set = world.get(SETS, "invalid").await;
    let about = json!({"kind": "StatefulSet", "namespace": NAMESPACE, "name": "invalid", "uid": set["metadata"]["uid"]});
    let message = format!("create Pod failed: exceeded quota: cpu; token {HUSH}\"token");
    let event = json!({"metadata": {"name": "quota"}, "involvedObject": about, "reason": "FailedCreate", "message": message, "lastTimestamp": now()});
    world.create("events", event).await;
    let status = world.until_state("invalid", "failed").await["status"].take();
    assert_eq!(status["events"]["statefulset"]["message"], "The resource quota has been exceeded.");
    assert_contains(&world.event("invalid", "FailedCreate").await["message"], "exceeded quota: cpu");

    let foreign =
        world.create("configmaps", json!({"metadata": {"name": "taken"}, "data": {"a": "b"}})).await;
    world.create_server("taken", json!({})).await;
    assert_contains(&world.event("taken", "NameTaken").await["message"], "ConfigMap taken exists");
    assert_eq!(world.get("configmaps", "taken").await, foreign);
    world.delete("configmaps", "taken").await;
    world.until_exists(SETS, "taken").await;

    let statuses = world.list(SERVERS).await.into_iter().map(|mut server| server["status"].take());
    let events = world.list("events").await.into_iter().filter(|event| event["metadata"]["name"] != "quota");
    let published =
        format!("{}{plan}{}", Value::from_iter(statuses.chain(events)), replica.process.log()).to_lowercase();
    for secret in [HUSH, "ahvzac1odxno", &world.token("taken").await] {
        assert_eq!(published.lines().find(|line| line.contains(secret)), None);
    }
}

#[test]
fn amaltheas_variables_are_refused_by_name() {
    for (variable, value) in [
        ("JUPYTER_SERVER_IDLE_CHECK_INTERVAL_SECONDS", "0"),
        ("CPU_USAGE_MILLICORES_IDLE_THRESHOLD", "lots"),
        ("EXTRA_CHILD_RESOURCES", "jobs"),
        ("METRICS_EXTRA_LABELS", r#"["a.b", "a/b"]"#),
        ("CRD_API_GROUP", "example.com"),
        ("NAMESPACES", "a,Not A Name"),
    ] {
        let output = dogwatch().arg("run").env(variable, value).output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && complaint.contains(variable), "{variable}: {complaint}");
    }
}
