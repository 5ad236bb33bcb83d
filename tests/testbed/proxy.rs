//! The proxy apart from its faults: what it passes, whom it admits, and how true its refusals are.

use std::process::Command;
use std::sync::mpsc;

use dogwatch::testbed::{ControlPlane, Fault, Port, Proxy, Requests};
use http::Request;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::client::Body;
use kube::config::ExecConfig;
use kube::{Api, Config};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tower::ServiceExt;

use crate::common::{TIMEOUT, start_plane};
use crate::example;
use crate::fixture::{Fixture, assert_silent, client, client_from_file, get, in_time, names, refusal};

#[tokio::test]
async fn the_proxy_stands_in_for_the_api_server() {
    let plane = start_plane().await;
    refusals_equal_the_real_ones(&plane).await;
    websockets_pass_until_silenced(Fixture::new(&plane, "websocket").await).await;
    it_serves_while_the_test_blocks(Fixture::new(&plane, "busy").await);
    it_lends_credentials_only_to_its_own_clients(&plane).await;
    it_listens_where_it_is_told(&plane).await;
    the_example_switches_faults_over_http(Fixture::new(&plane, "example").await).await;
}

async fn answer(config: Config, method: &str, uri: &str) -> (u16, Value) {
    let request = Request::builder().method(method).uri(uri).body(Body::empty()).unwrap();
    let response = client(config).send(request).await.unwrap();
    let code = response.status().as_u16();
    let mut status: Value =
        serde_json::from_slice(&response.into_body().collect_bytes().await.unwrap()).unwrap();
    status.as_object_mut().unwrap().retain(|_, value| *value != json!({}));
    (code, status)
}

fn with_token(mut config: Config, token: &str) -> Config {
    config.auth_info = Default::default();
    config.auth_info.token = Some(token.into());
    config
}

async fn refusals_equal_the_real_ones(plane: &ControlPlane) {
    let powerless = plane.user("powerless").await.unwrap();
    let proxy = powerless.proxy().unwrap();
    let rule = proxy.inject(Requests::all(), Fault::Forbidden);
    let requests = [
        ("GET", "/api/v1/pods?watch=true"),
        ("GET", "/api/v1/namespaces/a"),
        ("GET", "/apis/apps/v1/namespaces/a/statefulsets"),
        ("POST", "/api/v1/namespaces/a/services"),
        ("PATCH", "/apis/apps/v1/namespaces/a/statefulsets/s/status"),
        ("DELETE", "/api/v1/namespaces/a/pods"),
        ("GET", "/metrics"),
    ];
    for (method, uri) in requests {
        let real = answer(powerless.config(), method, uri).await;
        assert_eq!(real.0, 403);
        assert_eq!(answer(proxy.config(), method, uri).await, real);
    }
    assert_eq!(rule.hits(), requests.len() as u64);

    rule.lift();
    // The API server itself judges the client's token.
    let real = answer(with_token(proxy.config(), "wrong"), "GET", "/api").await;
    assert_eq!(real, answer(with_token(plane.config(), "wrong"), "GET", "/api").await);
    proxy.inject(Requests::all(), Fault::Unauthorized);
    assert_eq!(answer(proxy.config(), "GET", "/api").await, real);
}

async fn websockets_pass_until_silenced(fixture: Fixture) {
    let mut request = get(&format!("{}?watch=true&resourceVersion=0", fixture.path()));
    for (name, value) in [
        ("connection", "Upgrade"),
        ("upgrade", "websocket"),
        ("origin", "https://localhost"),
        ("sec-websocket-version", "13"),
        ("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA=="),
    ] {
        request.headers_mut().insert(name, value.parse().unwrap());
    }
    let response = client(fixture.proxy.config()).send(request).await.unwrap();
    assert_eq!(response.status(), 101);
    let mut socket = TokioIo::new(hyper::upgrade::on(response).await.unwrap());

    fixture.add("over-a-websocket").await;
    let mut received = Vec::new();
    while !received.ends_with(b"}\n") {
        assert_ne!(in_time(socket.read_buf(&mut received)).await.unwrap(), 0);
    }
    assert!(String::from_utf8_lossy(&received).contains("over-a-websocket"));

    fixture.proxy.inject(Requests::all(), Fault::SilenceOpen);
    fixture.working_watch("unheard").await;
    assert_silent(socket.read_u8()).await;
}

fn it_serves_while_the_test_blocks(fixture: Fixture) {
    let (config, (send, listed)) = (fixture.proxy.config(), mpsc::channel());
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        send.send(runtime.block_on(async { names(&Api::namespaced(client(config), "busy")).await.is_ok() }))
    });
    assert_eq!(listed.recv_timeout(TIMEOUT), Ok(true));
}

async fn it_lends_credentials_only_to_its_own_clients(plane: &ControlPlane) {
    let admin = serde_json::to_value(plane.config().auth_info).unwrap();
    let api_version = "client.authentication.k8s.io/v1";
    let credential =
        json!({"apiVersion": api_version, "kind": "ExecCredential", "status": {"token": admin["token"]}});
    let plugin = json!({"apiVersion": api_version, "command": "echo", "args": [credential.to_string()]});
    let mut upstream = plane.config();
    upstream.auth_info = Default::default();
    upstream.auth_info.exec = Some(serde_json::from_value::<ExecConfig>(plugin).unwrap());
    let proxy = Proxy::builder(upstream).start().unwrap();

    names(&Api::all(client_from_file(proxy.kubeconfig()).await)).await.unwrap();
    let mut anonymous = proxy.config();
    anonymous.auth_info = Default::default();
    for stranger in [anonymous, with_token(proxy.config(), "wrong")] {
        assert_eq!(refusal(names(&Api::<ConfigMap>::all(client(stranger))).await).code, 401);
    }
}

async fn it_listens_where_it_is_told(plane: &ControlPlane) {
    let port = Port::reserve().unwrap();
    let start = || Proxy::builder(plane.config()).listen(port.addr()).start();
    let proxy = start().unwrap();
    assert_eq!(proxy.addr(), port.addr());
    names(&Api::all(client(proxy.config()))).await.unwrap();
    let error = start().unwrap_err().to_string();
    assert!(error.starts_with(&format!("cannot listen on {}: ", port.addr())), "{error}");
}

async fn the_example_switches_faults_over_http(fixture: Fixture) {
    let routes = example::control_routes(fixture.proxy);
    let call = async |method: &str, uri: &str| {
        let request = Request::builder().method(method).uri(uri).body(axum::body::Body::empty()).unwrap();
        let response = routes.clone().oneshot(request).await.unwrap();
        (response.status().as_u16(), axum::body::to_bytes(response.into_body(), 4096).await.unwrap())
    };
    assert_eq!(call("POST", "/inject/typo").await.0, 404);
    assert_eq!(call("POST", "/inject/forbidden?typo=pods").await.0, 400);
    assert_eq!(call("POST", "/inject/forbidden?resource=pods").await.1, "0");
    assert_eq!(call("POST", "/inject/gone?verb=get,list&namespace=example&except-leases=true").await.1, "1");
    assert_eq!(refusal(names(&fixture.api).await).code, 410);
    assert_eq!(call("GET", "/hits").await.1, "[0,1]");
    assert_eq!(call("POST", "/lift").await.0, 200);
    names(&fixture.api).await.unwrap();
}

#[tokio::test]
#[ignore = "needs kubectl"]
async fn kubectl_accepts_the_kubeconfigs() {
    let plane = start_plane().await;
    let fixture = Fixture::new(&plane, "kubectl").await;
    for (kubeconfig, user) in [
        (plane.kubeconfig(), "admin"),
        (fixture.user.kubeconfig(), fixture.user.name()),
        (fixture.proxy.kubeconfig(), fixture.user.name()),
    ] {
        let output = Command::new("kubectl")
            .args(["auth", "whoami", "--output=jsonpath={.status.userInfo.username}"])
            .env("KUBECONFIG", kubeconfig)
            .env("KUBECACHEDIR", plane.dir().join("kubectl"))
            .output()
            .expect("kubectl is on PATH");
        assert_eq!(String::from_utf8_lossy(&output.stdout), user, "{output:?}");
    }
}
