//! The operator's own probes, which `wrap` runs.

use dogwatch::testbed::{Fault, Requests};
use serde_json::{Value, json};

use super::crew::{Crew, FAILED, STARTED, SUSPENDED, failure, operator_pid, times};
use super::puppet::{PUPPET, free_port, is_ready};
use crate::common::{eventually, throughout};
use crate::rig::secs;

fn flag(kind: &str, mut probe: Value) -> String {
    probe["periodSeconds"] = 1.into();
    probe["timeoutSeconds"] = 5.into();
    format!("--{kind}-probe={probe}")
}

#[tokio::test]
async fn an_operator_that_fails_its_liveness_probe_is_unready_and_then_restarted() {
    let (mut crew, port) = (Crew::new(PUPPET).await, free_port());
    let probe = |kind, failures| {
        flag(kind, json!({"httpGet": {"port": port, "path": "/?key=hunter2"}, "failureThreshold": failures}))
    };
    // It starts more slowly than its liveness probe alone would allow.
    let flags = [probe("startup", 60), probe("liveness", 7), probe("readiness", 1)];
    crew.add_puppet(&format!("port={port} starts_in=8"), &flags.each_ref().map(String::as_str)).await;
    let replica = &crew.replicas[0];
    let pid = operator_pid(replica).await;
    eventually("it is starting", async || {
        replica.get("/readyz").await.1.contains("its startup probe has not")
    })
    .await;
    replica.wait_ready().await;

    std::fs::write(crew.plane.dir().join(format!("sick-{pid}")), "").unwrap();
    eventually("it is unready", async || {
        replica.get("/readyz").await.1.contains("readiness probe fails: 500")
    })
    .await;
    assert_eq!(failure(replica).await, "its liveness probe has failed: 500 Internal Server Error");
    eventually("it is restarted", async || operator_pid(replica).await != pid).await;
    assert_eq!(replica.metric("dogwatch_operator_faults_total", &[("reason", "probe")]).await, 1.0);
    assert!(!replica.process.log().contains("hunter2"));
}

#[tokio::test]
async fn each_type_of_probe_can_pass_and_fail() {
    let mut crew = Crew::new(PUPPET).await;
    let (etcd, closed) = (crew.plane.etcd_addr().port(), free_port());
    let https = |path| json!({"httpGet": {"scheme": "HTTPS", "port": crew.plane.config().cluster_url.port_u16(), "path": path}});
    let cases = [
        (json!({"tcpSocket": {"port": etcd}}), "ok"),
        (json!({"tcpSocket": {"port": closed}}), "Connection refused"),
        (json!({"grpc": {"port": etcd}}), "ok"),
        (json!({"grpc": {"port": etcd, "service": "unknown"}}), "not SERVING"),
        (https("/livez"), "ok"),
        (https("/api/v1/secrets"), "403 Forbidden"),
        (json!({"exec": {"command": ["sh", "-c", r#"grep -q dogwatch "$KUBECONFIG""#]}}), "ok"),
        (json!({"exec": {"command": ["sh", "-c", "exit 4"]}}), "exit status: 4"),
        (json!({"exec": {"command": ["sleep", "60"]}}), "no answer in 5 s"),
    ];
    crew.operator = super::proxy::IDLE;
    for (probe, _) in &cases {
        crew.replicas.push(crew.builder(&["--webhooks", &flag("readiness", probe.clone())]).spawn().await);
    }
    for (replica, (probe, words)) in crew.replicas.iter().zip(cases) {
        eventually(&probe.to_string(), async || {
            let (code, text) = replica.get("/readyz").await;
            if (code == 200) == (words == "ok") && text.contains(words) { Ok(()) } else { Err(text) }
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_suspended_operator_is_not_probed() {
    let (mut crew, port) = (Crew::new(PUPPET).await, free_port());
    let probe = json!({"httpGet": {"port": port}, "initialDelaySeconds": 3, "periodSeconds": 1, "failureThreshold": 2});
    crew.add_puppet(&format!("port={port}"), &[&format!("--liveness-probe={probe}")]).await;
    let replica = &crew.replicas[0];
    crew.server().await;
    let cut = replica.proxy.inject(Requests::all(), Fault::Partition);
    eventually("it is suspended", async || !times(replica, SUSPENDED).is_empty()).await;
    throughout(secs(6), "it is not ready", async || !is_ready(replica).await).await;
    cut.lift();
    crew.server().await;
    assert_eq!((times(replica, STARTED).len(), times(replica, FAILED).len()), (1, 0));
}
