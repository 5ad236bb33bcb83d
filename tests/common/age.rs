//! Pods that are older than the test.

use base64::{Engine, prelude::BASE64_STANDARD};
use dogwatch::testbed::ControlPlane;
use serde_json::json;

use super::{Namespace, TIMEOUT};

/// Sets a pod's `creationTimestamp`. The API server lets nobody do that, so the pod is written to the test's
/// own etcd, as JSON, which the API server reads as well as protobuf.
pub async fn backdate_pod(plane: &ControlPlane, namespace: &str, name: &str, created: &str) {
    let home = Namespace::existing(plane, namespace);
    let mut pod = home.get("Pod", name).await;
    let created = json!(created.parse::<jiff::Timestamp>().unwrap());
    pod["metadata"]["creationTimestamp"] = created.clone();
    let [key, value] =
        [format!("/registry/pods/{namespace}/{name}"), pod.to_string()].map(|it| BASE64_STANDARD.encode(it));
    let client = reqwest::Client::builder().tls_certs_only([]).no_proxy().timeout(TIMEOUT).build().unwrap();
    let put = client
        .post(format!("http://{}/v3/kv/put", plane.etcd_addr()))
        .body(json!({"key": key, "value": value}).to_string());
    put.send().await.unwrap().error_for_status().unwrap();
    home.until("Pod", name, "/metadata/creationTimestamp", created).await;
}
