//! Runs in a scratch project outside the checkout, whose binary is `examples/site`: see `.ci/package`.

use std::time::Duration;

use dogwatch::testbed::{ControlPlane, Fault, Process, Requests, Rights};
use k8s_openapi::api::apps::v1::Deployment;
use kube::Api;

#[tokio::test(flavor = "multi_thread")]
async fn the_operator_serves_and_recovers_from_a_stuck_watch() -> Result<(), Box<dyn std::error::Error>> {
    let plane = ControlPlane::start().await?;
    // Of the two providers, only aws-lc-rs has this key exchange.
    let provider = rustls::crypto::CryptoProvider::get_default().ok_or("no provider is installed")?;
    let is_aws_lc = provider.kx_groups.iter().any(|it| it.name() == rustls::NamedGroup::X25519MLKEM768);
    assert_eq!(is_aws_lc, std::env::var("FEATURES")?.contains("aws-lc-rs"));
    let user = plane.user("site").await?;
    let _grant = user.grant(Rights::all()).await?;
    let proxy = user.proxy()?;
    let mut operator = std::process::Command::new(env!("CARGO_BIN_EXE_site"));
    operator.env("KUBECONFIG", proxy.kubeconfig());
    let operator = Process::spawn(operator, plane.dir().join("site.log"))?;

    let deployments = Api::<Deployment>::namespaced(plane.client(), "default");
    let is_served = async |name: &str| -> Result<bool, Box<dyn std::error::Error>> {
        let metadata = format!("{{name: {name}, namespace: default, labels: {{example.com/site: ''}}}}");
        plane.apply(&format!("{{apiVersion: v1, kind: ConfigMap, metadata: {metadata}}}")).await?;
        for _ in 0..300 {
            if deployments.get_opt(name).await?.is_some() {
                return Ok(true);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(false)
    };
    assert!(is_served("before").await?, "{}", operator.log());
    let stuck = proxy.inject(Requests::watches(), Fault::SilenceOpen);
    assert!(is_served("after").await?, "{}", operator.log());
    assert!(stuck.hits() > 0);
    Ok(())
}
