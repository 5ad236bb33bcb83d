//! `doctor` finds what is missing, and its fixes work.

use dogwatch::testbed::{ControlPlane, Requests, Rights};
use k8s_openapi::api::rbac::v1::PolicyRule;
use serde_json::json;

use crate::common::{Replica, start_when_calm};
use crate::support::{command, finish, install_notebook_crd, serve, tool};

/// The testbed's users are ServiceAccounts in this namespace.
const HOME: &str = "testbed";

#[tokio::test]
async fn a_ring_runs_on_exactly_the_rights_that_doctor_prescribes() {
    let plane = start_when_calm(ControlPlane::builder().audit_reads()).await;
    let account = plane.user("operator").await.unwrap();
    let flags = format!("--lease-namespace {HOME} --namespace team-a --kinds notebook");
    let check = format!("doctor --service-account {HOME}/operator");

    let bare = tool(&plane, &format!("{check} -- {flags}")).await.exits(1);
    let bare =
        bare.says(&["warning", "no ring"]).says(&["problem", "notebooks.kubeflow.org is not installed"]);
    bare.says(&["fix:", "dogwatch crds --kinds notebook"]).says(&["fix:", "kubectl create namespace team-a"]);
    install_notebook_crd(&plane).await;
    plane.create_namespaces(["team-a"]).await.unwrap();
    tool(&plane, &format!("{check} -- {flags} --routing istio"))
        .await
        .says(&["problem", "not serve virtualservices"]);
    tool(&plane, "doctor -- --lease-duration 1s").await.exits(1).says(&["problem", "settings", "lease"]);
    tool(&plane, "doctor -- --oops").await.exits(1).says(&["would refuse", "--oops"]);

    // Each fix is a rule to paste into a Role.
    let report = tool(&plane, &format!("{check} -o json -- {flags}")).await.exits(1).json();
    let mut rights = Vec::new();
    for finding in report["findings"].as_array().unwrap().iter().filter(|it| it["topic"] == "rights") {
        let rule = finding["fix"].as_str().unwrap().split_once("there: ").unwrap().1;
        let namespace =
            if finding["message"].as_str().unwrap().contains("in team-a") { "team-a" } else { HOME };
        let rule: PolicyRule = serde_saphyr::from_str(rule).unwrap();
        rights.push(Rights::from(vec![rule]).in_namespace(namespace));
    }
    let mut grants = Vec::new();
    for rule in &rights {
        grants.push(account.grant(rule.clone()).await.unwrap());
    }
    tool(&plane, &format!("{check} -- {flags}")).await.exits(0).says(&["ok", "has every right"]);
    finish(command(account.kubeconfig(), &format!("doctor -- {flags}"))).await.says(&["ok", "your own user"]);

    let replica = Replica::builder(&plane, "pod-0").rights(rights).args(flags.split(' ')).start().await;
    serve(&plane, "team-a", "first").await;
    let audit = plane.audit(Requests::all()).unwrap();
    let refused: Vec<_> =
        audit.iter().filter(|it| it.user == replica.user.name() && it.code == 403).collect();
    assert!(refused.is_empty(), "{refused:#?}");

    // With a pod to read, it needs to be told nothing.
    let arguments: Vec<_> = ["run", "--shards=5"].into_iter().chain(flags.split(' ')).collect();
    let pod = json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": HOME, "name": "pod-0"},
        "spec": {"serviceAccountName": "operator", "containers": [{"name": "a", "image": "a", "args": arguments}]},
    });
    plane.apply_object(&pod).await.unwrap();
    let told_nothing = tool(&plane, "doctor").await.exits(0).says(&["ok", "pod-0", "team-a"]);
    tool(&plane, "doctor -- --ring=other").await.says(&["warning", "no ring named `other`"]);
    told_nothing.says(&["warning", "one replica"]).says(&["warning", "--shards is 5"]);
    grants[0].revoke().await.unwrap();
    tool(&plane, "doctor").await.exits(1).says(&["problem", "testbed/operator may not", "leases"]);
    grants[0].restore().await.unwrap();

    plane.create_namespaces(["kubeflow"]).await.unwrap();
    let labels = json!({"app": "notebook-controller"});
    let container =
        json!({"name": "manager", "image": "ghcr.io/kubeflow/kubeflow/notebook-controller:v1.10.0"});
    let predecessor = json!({
        "apiVersion": "apps/v1", "kind": "Deployment",
        "metadata": {"namespace": "kubeflow", "name": "notebook-controller-deployment", "labels": labels},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": [container]}},
        },
    });
    plane.apply_object(&predecessor).await.unwrap();
    let beside_it = tool(&plane, "doctor").await.exits(1);
    beside_it.says(&["problem", "predecessor", "notebook-controller-deployment"]).says(&["fix:", "scale"]);
}
