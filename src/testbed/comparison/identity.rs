//! What an operator might do with its pod's account. The testbed does it in the operator's place, with the
//! operator's own variables and files, so that these events apply to any operator.

use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use k8s_openapi::api::authentication::v1::TokenReview;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::PostParams;
use kube::{Api, Client};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::pod::Pod;
use crate::testbed::ControlPlane;
use crate::testbed::error::{Context, Error, Result};
use crate::testbed::wait::{TIMEOUT, call};

/// Whether another service, which asks the API server, takes the operator's token for that of the pod's account.
pub(super) async fn present_token(plane: &ControlPlane, pod: &Pod) -> Result<()> {
    let token = fs::read_to_string(pod.account_file("token")).cannot("read its token")?;
    let (reviews, params) = (Api::<TokenReview>::all(plane.client()), PostParams::default());
    let review =
        serde_json::from_value(json!({"metadata": {}, "spec": {"token": token}})).cannot("make a review")?;
    let review = json!(call("review its token", reviews.create(&params, &review)).await?);
    let is_the_pods = review["status"]["user"]["username"].as_str().is_some_and(|it| it.ends_with(&pod.name));
    is_the_pods.then_some(()).ok_or_else(|| Error::new("its token fails a TokenReview"))
}

/// Whether the API server's address, copied into an object, is the one that other pods can use. A refusal that
/// names the variable will do too.
pub(super) async fn copy_address(pod: &Pod) -> Result<()> {
    let addr = api_addr(pod)?;
    let data =
        json!({"KUBERNETES_SERVICE_HOST": addr.ip(), "KUBERNETES_SERVICE_PORT": addr.port().to_string()});
    let stored = match write(pod, data).await {
        Err(refusal) if refusal.to_string().contains("KUBERNETES_SERVICE_HOST") => return Ok(()),
        stored => stored?,
    };
    let is_real = stored["KUBERNETES_SERVICE_HOST"] == json!(pod.replica.lock().proxy.addr().ip());
    is_real.then_some(()).ok_or_else(|| Error::new(format!("it has stored {stored}")))
}

/// Opens more connections than the container's soft limit has files, and writes while they are open.
pub(super) async fn crowd(pod: &Pod) -> Result<()> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })
        .cannot("raise the limit on files")?;
    let (addr, mut open) = (api_addr(pod)?, Vec::new());
    for _ in 0..1100 {
        open.push(timeout(TIMEOUT, TcpStream::connect(addr)).await.cannot("connect")?.cannot("connect")?);
    }
    timeout(Duration::from_secs(2), write(pod, json!({}))).await.cannot("write within 2 s")?.map(drop)
}

fn api_addr(pod: &Pod) -> Result<SocketAddr> {
    let action = "read the operator's environment";
    let environment =
        fs::read_to_string(format!("/proc/{}/environ", pod.operator_pid()?.as_raw_pid())).cannot(action)?;
    let variable = |name| environment.split('\0').find_map(|it| it.strip_prefix(name)).unwrap_or_default();
    format!("{}:{}", variable("KUBERNETES_SERVICE_HOST="), variable("KUBERNETES_SERVICE_PORT="))
        .parse()
        .cannot(action)
}

/// Creates a ConfigMap as an in-cluster client would, and returns the data that was stored.
async fn write(pod: &Pod, data: Value) -> Result<Value> {
    let action = "write as the operator";
    let mut config = kube::Config::new(format!("https://{}", api_addr(pod)?).parse().cannot(action)?);
    config.root_cert_file = Some(pod.account_file("ca.crt"));
    config.auth_info.token_file = Some(pod.account_file("token").display().to_string());
    let maps = Api::<ConfigMap>::namespaced(Client::try_from(config).cannot(action)?, "default");
    let map = serde_json::from_value(json!({"metadata": {"generateName": "copy-"}, "data": data}))
        .cannot(action)?;
    Ok(json!(call(action, maps.create(&PostParams::default(), &map)).await?.data))
}
