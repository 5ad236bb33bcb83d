//! Culling of real Jupyter servers, with real kernels and terminals.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use axum::Router;
use axum::extract::Path as UrlPath;
use axum::http::{StatusCode, Uri};
use axum::routing::get;
use dogwatch::testbed::Process;
use futures::{SinkExt, StreamExt};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio_tungstenite::connect_async;
use tokio_tungstenite::tungstenite::Message;

use crate::common::{TIMEOUT, eventually, http_get, plane_with_crds, throughout};
use crate::culling::{culler, stale};
use crate::team::*;

const LIMIT: Duration = Duration::from_secs(8);

struct Jupyter {
    process: Process,
    /// `127.0.0.1:port`
    authority: String,
    prefix: String,
}

impl Jupyter {
    /// Starts a server as Kubeflow's images do: under its prefix, with no token.
    async fn start(dir: &Path, name: &str) -> Self {
        let (home, prefix) = (dir.join(format!("jupyter-{name}")), format!("/notebook/team/{name}"));
        std::fs::create_dir(&home).unwrap();
        let mut command = Command::new("jupyter-server");
        command
            .current_dir(&home)
            .env("HOME", &home)
            .env("JUPYTER_RUNTIME_DIR", &home)
            .env("SHELL", "/bin/sh");
        command.args(["--ip=127.0.0.1", "--port=0", "--allow-root", "--IdentityProvider.token="]);
        command.args(["--ServerApp.disable_check_xsrf=True", &format!("--ServerApp.base_url={prefix}")]);
        let process = Process::spawn(command, home.join("log")).unwrap();
        let authority = eventually("Jupyter listens", async || {
            let info = std::fs::read(home.join(format!("jpserver-{}.json", process.pid())))
                .map_err(|_| process.log())?;
            let info: Value = serde_json::from_slice(&info).map_err(|error| error.to_string())?;
            let authority = format!("127.0.0.1:{}", info["port"]);
            http_get(&format!("http://{authority}{prefix}/api"))
                .await
                .map(|_| authority)
                .map_err(|_| process.log())
        })
        .await;
        Self { process, authority, prefix }
    }

    async fn open(&self, endpoint: &str) -> Value {
        let client =
            reqwest::Client::builder().tls_certs_only([]).no_proxy().timeout(TIMEOUT).build().unwrap();
        let reply =
            client.post(format!("http://{}{}/api/{endpoint}", self.authority, self.prefix)).body("{}").send();
        serde_json::from_str(&reply.await.unwrap().error_for_status().unwrap().text().await.unwrap()).unwrap()
    }

    /// Sends one message and hangs up once an answer contains `until`, like a browser that is closed.
    async fn send(&self, path: &str, message: Value, until: &str) {
        let exchange = async {
            let (mut socket, _) =
                connect_async(format!("ws://{}{}/{path}", self.authority, self.prefix)).await.unwrap();
            socket.send(Message::text(message.to_string())).await.unwrap();
            while !socket.next().await.unwrap().unwrap().to_string().contains(until) {}
        };
        tokio::time::timeout(TIMEOUT, exchange).await.unwrap_or_else(|_| panic!("{}", self.process.log()));
    }

    async fn execute(&self, code: &str) {
        let path = format!("api/kernels/{}/channels", self.open("kernels").await["id"].as_str().unwrap());
        let header = json!({"msg_id": "1", "msg_type": "execute_request", "session": "test", "username": "test", "version": "5.3"});
        let content = json!({"code": code, "silent": false});
        let request = json!({"channel": "shell", "header": header, "parent_header": {}, "metadata": {}, "content": content});
        self.send(&path, request, "execute_input").await;
    }

    async fn kernel(&self) -> Value {
        let url = format!("http://{}{}/api/kernels?no_track_activity=1", self.authority, self.prefix);
        serde_json::from_str::<Value>(&http_get(&url).await.unwrap().1).unwrap()[0].take()
    }
}

/// Routes each notebook's prefix to its server, and returns its own URL.
async fn gateway(servers: Vec<(&'static str, String)>) -> String {
    let forward = async move |UrlPath((name, _)): UrlPath<(String, String)>, uri: Uri| {
        let (_, authority) = servers.iter().find(|(known, _)| *known == name).unwrap();
        let (code, body) =
            http_get(&format!("http://{authority}{uri}")).await.unwrap_or((503, String::new()));
        (StatusCode::from_u16(code).unwrap(), body)
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, Router::new().route("/notebook/team/{name}/{*rest}", get(forward)))
            .into_future(),
    );
    url
}

#[tokio::test]
#[ignore = "needs jupyter-server, ipykernel and terminado"]
async fn a_real_jupyter_is_stopped_when_idle_and_never_while_it_works() {
    let plane = plane_with_crds().await;
    let team = Team::new(&plane, "team").await;
    let start = |name| Jupyter::start(plane.dir(), name);
    let (idle, silent, terminal) = tokio::join!(start("idle"), start("silent"), start("terminal"));
    silent.execute("import time; time.sleep(900)").await;
    let path = format!("terminals/websocket/{}", terminal.open("terminals").await["name"].as_str().unwrap());
    terminal
        .send(&path, json!(["stdin", "for i in $(seq 900); do echo tick$i; sleep 1; done\r"]), "tick1")
        .await;

    let servers = [("idle", &idle), ("silent", &silent), ("terminal", &terminal)];
    let url = gateway(servers.map(|(name, server)| (name, server.authority.clone())).to_vec()).await;
    let _replica = culler(&plane, "only", &url).start().await;
    let short = merged(stale(), annotations(json!({IDLE_TIME: format!("{}s", LIMIT.as_secs())})));
    for name in ["silent", "terminal"] {
        team.old_notebook(name, short.clone()).await;
    }
    idle.execute("1 + 1").await;
    eventually("the kernel is done", async || idle.kernel().await["execution_state"] == "idle").await;
    team.old_notebook("idle", short).await;

    // It is probed twice a second all along, which must not count as activity.
    let stopped = team.until_stopped("idle").await;
    let last_activity = time(&idle.kernel().await["last_activity"]);
    let since = team.event("idle", "Culled", "idle since").await["message"].to_string();
    let since: Timestamp = since.split(' ').find_map(|word| word.trim_end_matches(',').parse().ok()).unwrap();
    assert!(
        since.duration_since(last_activity).abs().as_secs() <= 2,
        "counted from {since}, not {last_activity}"
    );
    assert!(
        stopped.as_second() >= (last_activity + LIMIT).as_second(),
        "stopped at {stopped}, active at {last_activity}"
    );

    // Stop, stale annotation, start: the server still reports its old kernel.
    team.until("StatefulSet", "idle", "/spec/replicas", 0).await;
    team.patch("Notebook", "idle", merged(stale(), annotations(json!({IDLE_TIME: "1m"})))).await;
    team.annotate("idle", STOPPED, Value::Null).await;
    team.until("StatefulSet", "idle", "/spec/replicas", 1).await;
    let restarted = Timestamp::now();
    team.patch("Notebook", "idle", stale()).await;
    throughout(LIMIT / 2, "all three run", async || {
        !(team.is_stopped("idle").await
            || team.is_stopped("silent").await
            || team.is_stopped("terminal").await)
    })
    .await;
    let counted_from = eventually("the clock belongs to the new run", async || {
        team.annotation("idle", LAST_ACTIVITY)
            .await?
            .parse::<Timestamp>()
            .ok()
            .filter(|at| *at > last_activity + LIMIT / 2)
    })
    .await;
    assert!(counted_from <= restarted + LIMIT / 2);
    let kernel = silent.kernel().await;
    assert_eq!(kernel["execution_state"], "busy");
    assert!(
        time(&kernel["last_activity"]) + LIMIT < Timestamp::now(),
        "the computation was not silent for long enough"
    );
    for name in ["silent", "terminal"] {
        assert_eq!(team.events(name, "IdlenessUnknown").await, [Value::Null; 0]);
    }

    // Killing a server would orphan its kernel or shell.
    for (_, server) in servers {
        server.process.terminate();
    }
    for (_, server) in servers {
        server.process.wait(TIMEOUT).await.unwrap();
    }
}
