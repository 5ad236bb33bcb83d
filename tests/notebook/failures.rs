//! Failures reach the Notebook as Warning Events, once.

use std::time::Duration;

use serde_json::{Value, json};

use crate::common::{equal, eventually, plane_with_crds};
use crate::team::*;

#[tokio::test]
async fn each_failure_is_told_once_and_retried() {
    let plane = plane_with_crds().await;
    let (team, poor) = (Team::new(&plane, "team").await, Team::new(&plane, "poor").await);
    let mut replica = replica(&plane, "only").args(["--notebook-metrics-names"]).start().await;

    let (longest, too_long) = ("n".repeat(52), "n".repeat(53));
    for (name, problem) in
        [(too_long.as_str(), "53 characters"), ("my.lab", "dot"), ("1lab", "start with a letter")]
    {
        team.notebook(name, json!({})).await;
        let event = team.event(name, "InvalidName", problem).await;
        assert_eq!(
            (&event["type"], &event["source"]["component"]),
            (&json!("Warning"), &json!("notebook-controller"))
        );
        team.until("Notebook", name, "/status/readyReplicas", 0).await;
        assert_eq!(team.get("StatefulSet", name).await, Value::Null);
    }
    team.notebook(&longest, json!({})).await;
    team.until_exists("Service", &longest).await;
    assert_eq!(team.explain("1lab").await["state"], "failed");

    // An edit that the server refuses must not keep the Notebook from stopping.
    team.notebook("typo", json!({})).await;
    team.until_exists("Service", "typo").await;
    team.patch("Notebook", "typo", pod_spec(json!({"restartPolicy": "Never"}))).await;
    team.event("typo", "FailedUpdate", "restartPolicy").await;
    team.annotate("typo", STOPPED, "now").await;
    team.until("StatefulSet", "typo", "/spec/replicas", 0).await;

    // The StatefulSet controller's and the kubelet's Events, and a kill that has none.
    team.old_notebook("lab", json!({})).await;
    team.post("other", ("Pod", "database-0"), "Warning", "BackOff").await;
    team.post("quota", ("StatefulSet", "lab"), "Warning", "FailedCreate").await;
    team.post("pull", ("Pod", "lab-0"), "Normal", "Pulled").await;
    assert_eq!(
        team.event("lab", "FailedCreate", "Reissued from statefulset/lab: as it was said").await["type"],
        "Warning"
    );
    assert_eq!(
        team.event("lab", "Pulled", "Reissued from pod/lab-0: as it was said").await["type"],
        "Normal"
    );
    team.patch("Event", "quota", json!({"count": 7})).await;
    eventually("a repeat raises the count", async || {
        equal(
            team.events("lab", "FailedCreate")
                .await
                .iter()
                .map(|event| event["count"].clone())
                .collect::<Vec<_>>(),
            [7],
        )
    })
    .await;
    assert!(team.events("lab", "BackOff").await.is_empty());
    let mut killed = container("server", json!({"waiting": {"reason": "CrashLoopBackOff"}}));
    killed["lastState"] =
        json!({"terminated": {"reason": "OOMKilled", "exitCode": 137, "finishedAt": ago(Duration::ZERO)}});
    team.set_status("Pod", "lab-0", json!({"containerStatuses": [killed]})).await;
    team.event("lab", "OOMKilled", "server ran out of memory").await;

    // Nothing that we watch changes when the quota is lifted, so only a retry can notice.
    let none = json!({"count/statefulsets.apps": "0"});
    poor.create("ResourceQuota", "quota", json!({"spec": {"hard": none}})).await;
    poor.set_status("ResourceQuota", "quota", json!({"hard": none, "used": none})).await;
    eventually("the quota is enforced", async || {
        let probe = serde_json::from_value(merged(
            json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "probe"}}),
            json!({"spec": team.get("StatefulSet", "lab").await["spec"]}),
        ));
        let dry_run = kube::api::PostParams { dry_run: true, ..Default::default() };
        poor.api("StatefulSet").create(&dry_run, &probe.unwrap()).await.is_err()
    })
    .await;
    poor.notebook("lab", json!({})).await;
    poor.event("lab", "FailedCreate", "exceeded quota").await;
    let refused = eventually("the create is tried four times", async || {
        Some(poor.writes().into_iter().filter(|write| write.code == 403).collect::<Vec<_>>())
            .filter(|all| all.len() >= 4)
    })
    .await;
    assert!(refused[3].received.duration_since(refused[0].received).as_secs_f64() >= 1.5, "{refused:?}");
    assert!(replica.metric("notebook_create_failed_total", &[("namespace", "poor")]).await >= 3.0);

    let event_writes =
        || [&team, &poor].map(|team| team.writes().iter().filter(|write| write.resource == "events").count());
    team.settle().await;
    let before = event_writes();
    replica.stop().await;
    replica.respawn();
    team.settle().await;
    let refusals = || poor.writes().iter().filter(|write| write.code == 403).count();
    let refused = refusals();
    eventually("the successor is refused twice", async || refusals() >= refused + 2).await;
    poor.delete("ResourceQuota", "quota").await;
    poor.until_exists("StatefulSet", "lab").await;
    assert_eq!(event_writes(), before);
    assert_eq!(poor.events("lab", "FailedCreate").await.len(), 1);
}

#[tokio::test]
async fn what_a_policy_quotes_of_a_notebook_is_never_logged() {
    let plane = plane_with_crds().await;
    let (team, replica) = (Team::new(&plane, "team").await, replica(&plane, "only").start().await);
    plane.apply(QUOTING_POLICY).await.unwrap();
    let env =
        [json!({"name": "LONG", "value": "planted-variable"}), json!({"name": "SHORT", "value": "hush!"})];
    let container = json!({"name": "server", "image": "jupyter:1", "args": ["--token=planted"], "env": env});
    let name = eventually("the policy is in force", async || {
        let name = format!("lab-{}", fastrand::u32(..));
        team.notebook(&name, pod_spec(json!({"containers": [container]}))).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        (!team.events(&name, "FailedCreate").await.is_empty()).then_some(name)
    })
    .await;

    let event = team.event(&name, "FailedCreate", "saw [redacted] [redacted] hush!").await;
    assert!(!event.to_string().contains("planted"), "{event}");
    eventually("the refused status is logged", async || {
        json!(replica.logged("reconcile failed")).to_string().contains("cannot write the status")
    })
    .await;
    let log = replica.process.log();
    assert!(!log.contains("planted") && !log.contains("hush!"), "{log}");
}

const QUOTING_POLICY: &str = r#"
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: quoting}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE], resources: [statefulsets]}
      - {apiGroups: [kubeflow.org], apiVersions: [v1], operations: [UPDATE], resources: [notebooks/status]}
  variables: [{name: it, expression: "object.spec.template.spec.containers[0]"}]
  validations:
    - expression: "false"
      reason: Forbidden
      messageExpression: "'saw ' + variables.it.args[0] + ' ' + variables.it.env[0].value + ' ' + variables.it.env[1].value"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: quoting}
spec: {policyName: quoting, validationActions: [Deny]}
"#;
