//! The predecessor's variables keep their meaning, or are refused by name.

use dogwatch::testbed::Process;
use serde_json::{Value, json};

use crate::common::{dogwatch, eventually, field};

#[test]
fn a_bad_value_is_refused_by_name() {
    let variables = [
        ("ENABLE_CULLING", "maybe"),
        ("CULL_IDLE_TIME", "6h"),
        ("IDLE_TIME", "-5"),
        ("IDLENESS_CHECK_PERIOD", "0"),
        ("USE_ISTIO", "istio"),
        ("ISTIO_GATEWAY", "a/b/c"),
        ("CLUSTER_DOMAIN", "cluster local"),
        ("DOGWATCH_CULL_IDLE_TIME", "360"),
        ("DOGWATCH_CULL_CPU_THRESHOLD", "100"),
        ("DOGWATCH_PROBE_VIA", "gateway:80"),
    ];
    for (name, value) in variables {
        let output = dogwatch().arg("run").env(name, value).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(name), "{name}={value}: {message}");
    }
}

#[tokio::test]
async fn values_work_as_typed_and_the_effective_ones_are_logged_once() {
    // Settings are logged before the API server answers, so one that never does is enough.
    let (dir, silent) = (tempfile::tempdir().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let kubeconfig = json!({
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", silent.local_addr().unwrap())}}],
    });
    std::fs::write(dir.path().join("kubeconfig"), kubeconfig.to_string()).unwrap();
    let as_typed = [
        ("ENABLE_CULLING", " True "),
        ("CULL_IDLE_TIME", ""),
        ("IDLE_TIME", "\"360\""),
        ("CULLING_CHECK_PERIOD", "5"),
        ("USE_ISTIO", "TRUE"),
        ("ISTIO_HOST", "lab.example.com"),
        ("DOGWATCH_GATEWAY", ""),
    ];
    let overridden =
        [("CULL_IDLE_TIME", "0"), ("IDLENESS_CHECK_PERIOD", "5"), ("DOGWATCH_IDLENESS_CHECK_PERIOD", "30s")];
    let cases = [
        (&as_typed[..], ["6h", "5m", "istio"]),
        (&[&as_typed[..], &overridden].concat(), ["off", "30s", "istio"]),
    ];
    for (number, (variables, expected)) in cases.into_iter().enumerate() {
        let mut command = dogwatch();
        command.args(["run", "--admin-addr=127.0.0.1:0", "--log-format=json", "--lease-namespace=test"]);
        command.env("KUBECONFIG", dir.path().join("kubeconfig")).envs(variables.iter().copied());
        let replica = Process::spawn(command, dir.path().join(format!("{number}.log"))).unwrap();
        let log = eventually("it has started", async || {
            let log = replica.log();
            if log.contains("admin server listening") { Ok(log) } else { Err(log) }
        })
        .await;
        let lines: Vec<_> = log.lines().filter(|line| line.contains("Notebook settings")).collect();
        let [line] = lines[..] else { panic!("not logged once: {log}") };
        let line = &serde_json::from_str::<Value>(line).unwrap();
        assert_eq!(
            ["cull_idle_time", "idleness_check_period", "routing"].map(|name| field(line, name).unwrap()),
            expected
        );
        assert_eq!(field(line, "gateway"), Some("kubeflow/kubeflow-gateway"));
    }
}
