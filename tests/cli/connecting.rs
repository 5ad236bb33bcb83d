//! The way to the API server: proxies and credentials.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Instant;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dogwatch::testbed::{ControlPlane, Fault, Requests, Rights};
use serde_json::{Value, json};

use crate::common::{Replica, eventually};
use crate::support::{Ran, command, finish, plane_with_notebooks, serve};
use crate::tunnels::{ENCODED_PASSWORD, Tunnel};

/// A kubeconfig to edit.
#[derive(Clone)]
struct Kubeconfig(Value);

impl Kubeconfig {
    fn read(path: &std::path::Path) -> Self {
        Self(serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap())
    }

    fn cluster(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0["clusters"][0]["cluster"][key] = value.into();
        self
    }

    fn user(mut self, user: Value) -> Self {
        self.0["users"][0]["user"] = user;
        self
    }

    fn plugin(self, script: &str) -> Self {
        let version = "client.authentication.k8s.io/v1";
        let exec = json!({"apiVersion": version, "command": "sh", "args": ["-c", script], "interactiveMode": "Never"});
        self.user(json!({"exec": exec}))
    }

    fn trusting(self, certificate: &str) -> Self {
        let known = self.0["clusters"][0]["cluster"]["certificate-authority-data"].as_str().unwrap();
        let both = [BASE64_STANDARD.decode(known).unwrap(), certificate.into()].concat();
        self.cluster("certificate-authority-data", BASE64_STANDARD.encode(both))
    }

    fn write(&self, plane: &ControlPlane) -> PathBuf {
        let path = plane.dir().join(format!("edited-{}.kubeconfig", fastrand::u64(..)));
        std::fs::write(&path, self.0.to_string()).unwrap();
        path
    }

    async fn run(&self, plane: &ControlPlane, arguments: &str, variables: &[(&str, &str)]) -> Ran {
        let mut command = command(&self.write(plane), arguments);
        command.env("DOGWATCH_KINDS", "notebook").envs(variables.iter().copied());
        let ran = finish(command).await;
        assert!(!format!("{ran:?}").contains("hunter2"), "{ran:?}");
        ran
    }
}

#[tokio::test]
async fn proxies_and_credentials_work_as_for_kubectl() {
    let plane = plane_with_notebooks().await;
    proxies(&plane).await;
    token_files(&plane).await;
    plugins(&plane).await;
}

async fn proxies(plane: &ControlPlane) {
    let address: SocketAddr = plane.config().cluster_url.authority().unwrap().as_str().parse().unwrap();
    let local = Kubeconfig::read(plane.kubeconfig());
    // This reaches the same server, and does not count as loopback.
    let remote = format!("https://0.0.0.0:{}", address.port());
    let remote = local.clone().cluster("server", remote).cluster("tls-server-name", "localhost");

    let tunnel = Tunnel::start("http", address).await;
    let proxy = ("HTTPS_PROXY", tunnel.url.as_str());
    let replica = Replica::builder(plane, "a").env("KUBECONFIG", remote.write(plane)).env(proxy.0, proxy.1);
    let replica = replica.start().await;
    serve(plane, "team-a", "proxied").await;
    assert!(tunnel.take_admitted() > 0 && !replica.process.log().contains("hunter2"));

    let tunnel = Tunnel::start("http", address).await;
    let proxy = ("https_proxy", tunnel.url.as_str());
    for tool in ["status", "explain team-a", "drain a --undo", "doctor", "plan"] {
        let ran = remote.run(plane, tool, &[proxy]).await;
        assert!(tunnel.take_admitted() > 0 && !ran.stderr.contains("error:"), "{tool}: {ran:?}");
    }
    replica.stop().await;

    let named = local.clone().cluster("proxy-url", &*tunnel.url);
    for (kubeconfig, no_proxy, is_proxied) in [
        (&remote, "other", true),
        (&remote, "a.example,0.0.0.0/8", false),
        (&local, "", false),
        (&named, "*", true),
    ] {
        kubeconfig.run(plane, "plan", &[proxy, ("NO_PROXY", no_proxy)]).await.exits(0);
        assert_eq!(tunnel.take_admitted() > 0, is_proxied, "NO_PROXY={no_proxy}");
    }

    for scheme in ["http", "https", "socks5"] {
        let tunnel = Tunnel::start(scheme, address).await;
        let remote = remote.clone().trusting(&tunnel.certificate);
        remote.run(plane, "plan", &[("HTTPS_PROXY", &tunnel.url)]).await.exits(0);
        assert!(tunnel.take_admitted() > 0, "{scheme}");
        let wrong = tunnel.url.replace(ENCODED_PASSWORD, "hunter2");
        remote.run(plane, "plan", &[("HTTPS_PROXY", &wrong)]).await.exits(1).says(&["the proxy 127.0.0.1:"]);
    }
    for bad in ["ftp://me:hunter2@127.0.0.1", "http://me:hunter2 @127.0.0.1"] {
        for arguments in ["plan", "run"] {
            remote.run(plane, arguments, &[("HTTPS_PROXY", bad)]).await.exits(1).says(&["HTTPS_PROXY"]);
        }
    }
}

async fn token_files(plane: &ControlPlane) {
    let (admin, file) = (Kubeconfig::read(plane.kubeconfig()), plane.dir().join("token"));
    let token = format!("{}\n", admin.0["users"][0]["user"]["token"].as_str().unwrap());
    let kubeconfig = admin.user(json!({"tokenFile": file}));
    std::fs::write(&file, "hunter2\nhunter2\n").unwrap();
    kubeconfig.run(plane, "plan", &[]).await.exits(1).says(&["token file", "one line"]);
    std::fs::write(&file, &token).unwrap();
    kubeconfig.run(plane, "plan", &[]).await.exits(0);

    std::fs::write(&file, "refused\n").unwrap();
    let replica = Replica::builder(plane, "b").env("KUBECONFIG", kubeconfig.write(plane)).spawn().await;
    eventually("it is refused", async || replica.process.log().contains("401")).await;
    std::fs::write(&file, &token).unwrap();
    // Sooner than the minute after which the file is read in any case.
    crate::common::within(std::time::Duration::from_secs(45), "it is ready", async || {
        replica.get("/readyz").await.0 == 200
    })
    .await;
    replica.stop().await;
}

async fn plugins(plane: &ControlPlane) {
    let admin = Kubeconfig::read(plane.kubeconfig());
    for (script, cause) in
        [("echo hunter2; exit 3", "sh ended with"), ("echo 'status: hunter2'", "ExecCredential")]
    {
        for arguments in ["plan", "run"] {
            admin.clone().plugin(script).run(plane, arguments, &[]).await.exits(1).says(&[cause]);
        }
    }

    let user = plane.user("plugin").await.unwrap();
    user.grant(Rights::all()).await.unwrap();
    let token = std::fs::read_to_string(user.config().auth_info.token_file.unwrap()).unwrap();
    let [output, runs] = ["plugin-output", "plugin-runs"].map(|name| plane.dir().join(name));
    let issue = |token: &str| {
        let status = json!({"token": token, "expirationTimestamp": "2999-01-01T00:00:00Z"});
        std::fs::write(&output, json!({"kind": "ExecCredential", "status": status}).to_string()).unwrap();
    };
    let proxy = user.proxy().unwrap();
    let script = format!("echo >>'{}'; cat '{}'", runs.display(), output.display());
    let kubeconfig = Kubeconfig::read(proxy.kubeconfig()).plugin(&script).write(plane);
    let runs = || std::fs::read(&runs).unwrap().len() as u64;

    issue("refused");
    let began = Instant::now();
    let replica = Replica::builder(plane, "c").env("KUBECONFIG", kubeconfig).spawn().await;
    eventually("it is refused", async || replica.process.log().contains("401")).await;
    issue(&token);
    replica.wait_ready().await;
    serve(plane, "team-a", "by-plugin").await;

    let refusals = proxy.inject(Requests::all(), Fault::Unauthorized);
    eventually("many requests are refused", async || refusals.hits() >= 30).await;
    assert!(runs() <= 1 + began.elapsed().as_secs() / 5, "{} runs in {:?}", runs(), began.elapsed());
}
