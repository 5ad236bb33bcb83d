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
use crate::testbed::error::{Context, Error, Result};
use crate::testbed::wait::{TIMEOUT, call};
use crate::testbed::{ControlPlane, Fault, Requests};

const MORE_THAN_A_PAGE: usize = 40;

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

/// Whether the operator still has the kubeconfig that it was given. A pod that has not started must say why.
pub(super) fn keep_kubeconfig(plane: &ControlPlane, pod: &Pod, has_started: bool) -> Result<()> {
    let is_well = match has_started {
        true => *plane.kubeconfig() == variable(pod, "KUBECONFIG")?,
        false => pod.output().contains("KUBECONFIG"),
    };
    is_well.then_some(()).ok_or_else(|| Error::new("it has lost its kubeconfig, or stalls with no reason"))
}

/// Creates the empty ConfigMap by which operator-lib makes a pod the leader for its life.
pub(super) async fn lock_for_life(pod: &Pod) -> Result<()> {
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.name});
    create(pod, json!({"metadata": {"name": "lock-for-life", "ownerReferences": [owner]}})).await.map(drop)
}

/// A 410 would make a client list again at once, with no word in its log.
pub(super) async fn stream_list(pod: &Pod) -> Result<()> {
    for _ in 0..MORE_THAN_A_PAGE {
        write(pod, json!({})).await?;
    }
    // A request gets the first fault that fits it, and this one changes nothing.
    let pages = || Requests::lists().resource("configmaps");
    let rules = [(pages().times(1), Fault::OldRevision(0)), (pages(), Fault::InternalError)]
        .map(|(requests, fault)| pod.replica.lock().proxy.inject(requests, fault));
    let query = "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
    let request = http::Request::get(format!("/api/v1/configmaps?{query}&timeoutSeconds=2")).body(Vec::new());
    let events = call("stream a list", client(pod)?.request_text(request.cannot("make a request")?)).await;
    rules.iter().for_each(|rule| rule.lift());
    (!events?.contains(r#""code":410"#)).then_some(()).ok_or_else(|| Error::new("it was told 410"))
}

fn variable(pod: &Pod, name: &str) -> Result<String> {
    let file = format!("/proc/{}/environ", pod.operator_pid()?.as_raw_pid());
    let environment = fs::read_to_string(file).cannot("read the operator's environment")?;
    let value = environment.split('\0').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
    Ok(value.unwrap_or_default().to_owned())
}

fn api_addr(pod: &Pod) -> Result<SocketAddr> {
    let (host, port) = (variable(pod, "KUBERNETES_SERVICE_HOST")?, variable(pod, "KUBERNETES_SERVICE_PORT")?);
    format!("{host}:{port}").parse().cannot("read the operator's API server")
}

/// As an in-cluster client would be set up.
fn client(pod: &Pod) -> Result<Client> {
    let action = "act as the operator";
    let mut config = kube::Config::new(format!("https://{}", api_addr(pod)?).parse().cannot(action)?);
    config.root_cert_file = Some(pod.account_file("ca.crt"));
    config.auth_info.token_file = Some(pod.account_file("token").display().to_string());
    Client::try_from(config).cannot(action)
}

/// Creates a ConfigMap, and returns the data that was stored.
async fn write(pod: &Pod, data: Value) -> Result<Value> {
    Ok(json!(create(pod, json!({"metadata": {"generateName": "copy-"}, "data": data})).await?.data))
}

async fn create(pod: &Pod, map: Value) -> Result<ConfigMap> {
    let (action, maps) = ("write as the operator", Api::namespaced(client(pod)?, "default"));
    call(action, maps.create(&PostParams::default(), &serde_json::from_value(map).cannot(action)?)).await
}
