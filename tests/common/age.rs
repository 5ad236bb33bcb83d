//! Pods that are older than the test, or have been terminating for longer.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dogwatch::testbed::ControlPlane;
use serde_json::{Value, json};

use super::{Namespace, TIMEOUT, dogwatch, merged, report};

pub async fn backdate_pod(plane: &ControlPlane, namespace: &str, name: &str, created: &str) {
    let created = json!(created.parse::<jiff::Timestamp>().unwrap());
    rewrite_pod(
        plane,
        namespace,
        name,
        "creationTimestamp",
        json!({"metadata": {"creationTimestamp": created}}),
    )
    .await;
}

/// Puts a pod on `node`, deleted, with a grace period that ended `overdue` ago. No kubelet removes it.
pub async fn terminate_pod(plane: &ControlPlane, namespace: &str, name: &str, node: &str, overdue: Duration) {
    let due = format!("{:.0}", jiff::Timestamp::now() - overdue);
    let patch = json!({"metadata": {"deletionTimestamp": due, "deletionGracePeriodSeconds": 30}, "spec": {"nodeName": node}});
    rewrite_pod(plane, namespace, name, "deletionTimestamp", patch).await;
}

/// Checks what `explain` and `sessions` say of a session whose pod is stuck on `node`.
pub async fn assert_names_the_lost_node(plane: &ControlPlane, namespace: &str, name: &str, node: &str) {
    let mut explain = tokio::process::Command::from(dogwatch());
    let output =
        explain.env("KUBECONFIG", plane.kubeconfig()).args(["explain", &format!("{namespace}/{name}")]);
    let output = output.output().await.unwrap();
    let remedy = format!("kubectl taint node {node} node.kubernetes.io/out-of-service");
    assert!(
        output.status.code() == Some(1) && String::from_utf8_lossy(&output.stdout).contains(&remedy),
        "{output:?}"
    );
    let listed = report(plane, &["sessions", "-n", namespace]).await;
    assert!(listed["sessions"][0]["reason"].to_string().contains(&format!("node {node}")), "{listed}");
}

/// The API server lets nobody set the metadata's `time`, so the pod is written to the test's own etcd, as JSON,
/// which the API server reads as well as protobuf.
async fn rewrite_pod(plane: &ControlPlane, namespace: &str, name: &str, time: &str, patch: Value) {
    let home = Namespace::existing(plane, namespace);
    let pod = merged(home.get("Pod", name).await, patch);
    let [key, value] =
        [format!("/registry/pods/{namespace}/{name}"), pod.to_string()].map(|it| BASE64_STANDARD.encode(it));
    let client = reqwest::Client::builder().tls_certs_only([]).no_proxy().timeout(TIMEOUT).build().unwrap();
    let put = client
        .post(format!("http://{}/v3/kv/put", plane.etcd_addr()))
        .body(json!({"key": key, "value": value}).to_string());
    put.send().await.unwrap().error_for_status().unwrap();
    home.until("Pod", name, &format!("/metadata/{time}"), pod["metadata"][time].clone()).await;
}
