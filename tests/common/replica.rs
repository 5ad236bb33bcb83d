//! Real `dogwatch` processes.

use std::ffi::{OsStr, OsString};
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use dogwatch::testbed::{self, ControlPlane, Grant, Proxy, Rights, User};
use serde_json::Value;

use super::plane::start_plane;
use super::wait::{TIMEOUT, eventually};

/// Where replicas keep their Leases, unless `--lease-namespace` says otherwise.
pub const LEASE_NAMESPACE: &str = "dogwatch-system";

/// For [`ReplicaBuilder::limits`]: 512 MiB of heap and stacks.
pub const MEMORY_CAP: &str = "--data=536870912";

/// The binary under test. `TEST_BINARY` names another, to see a test fail on an earlier build.
pub fn program() -> PathBuf {
    std::env::var_os("TEST_BINARY").map_or_else(|| env!("CARGO_BIN_EXE_dogwatch").into(), PathBuf::from)
}

/// The binary under test, without the variables of whoever runs the tests.
pub fn dogwatch() -> Command {
    isolated(Command::new(program()))
}

fn isolated(mut command: Command) -> Command {
    let settings = ["DOGWATCH_", "OTEL_", "DD_", "KUBE", "RUST_LOG"];
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if settings.iter().any(|prefix| text.starts_with(prefix)) || text.to_uppercase().ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    // A test that names no cluster must not find the developer's own.
    command.env("KUBECONFIG", "/nonexistent/kubeconfig");
    command
}

/// Runs a tool as the administrator, and returns its JSON.
pub async fn report(plane: &ControlPlane, args: &[&str]) -> Value {
    let mut command = dogwatch();
    command.env("KUBECONFIG", plane.kubeconfig()).args(args).arg("-ojson");
    json_of(tokio::process::Command::from(command).output().await.unwrap())
}

pub fn json_of(output: Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

/// What a plan would do to the session `name`, as `effect Kind/name`.
pub fn planned(plan: &Value, name: &str) -> Vec<String> {
    let session = plan["sessions"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
    let text = |change: &Value, field: &str| change[field].as_str().unwrap().to_owned();
    let changes = session["changes"].as_array().unwrap().iter();
    changes.map(|change| format!("{} {}", text(change, "effect"), text(change, "object"))).collect()
}

/// Installs what `dogwatch crds` prints.
pub async fn install_crds(plane: &ControlPlane) {
    let output = dogwatch().arg("crds").output().unwrap();
    assert!(output.status.success(), "dogwatch crds: {}", String::from_utf8_lossy(&output.stderr));
    plane.apply(&String::from_utf8(output.stdout).unwrap()).await.unwrap();
}

/// A control plane with our own CRDs.
pub async fn plane_with_crds() -> ControlPlane {
    let plane = start_plane().await;
    install_crds(&plane).await;
    plane
}

/// GETs a plain HTTP URL on loopback, and returns the status and the body.
pub async fn http_get(url: &str) -> reqwest::Result<(u16, String)> {
    dogwatch::install_crypto();
    // Loading the system's certificates for each call would cost more than the call.
    let client = reqwest::Client::builder().tls_certs_only([]).no_proxy().timeout(TIMEOUT).build()?;
    let response = client.get(url).send().await?;
    Ok((response.status().as_u16(), response.text().await?))
}

#[must_use]
pub struct ReplicaBuilder<'a> {
    plane: &'a ControlPlane,
    launch: Launch,
    rights: Vec<Rights>,
    is_http1_only: bool,
}

impl ReplicaBuilder<'_> {
    /// In place of `run`.
    pub fn command(mut self, command: &'static str) -> Self {
        self.launch.command = command;
        self
    }

    /// Arguments after `dogwatch run`.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.launch.args.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.launch.env.push((name.to_owned(), value.as_ref().to_owned()));
        self
    }

    /// Moves its wall clock by `offset`, such as `-2h`. Needs libfaketime.
    pub fn clock(self, offset: &str) -> Self {
        let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
        self.env("LD_PRELOAD", library).env("FAKETIME", offset).env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
    }

    /// Its proxy offers no HTTP/2.
    pub fn http1_only(mut self) -> Self {
        self.is_http1_only = true;
        self
    }

    /// Runs another build.
    pub fn program(mut self, path: impl Into<PathBuf>) -> Self {
        self.launch.program = path.into();
        self
    }

    /// Options of `prlimit`, such as `--nofile=1024`.
    pub fn limits(mut self, limits: &[&str]) -> Self {
        self.launch.limits = limits.iter().map(ToString::to_string).collect();
        // Each thread's stack counts against a cap on memory.
        self.env("TOKIO_WORKER_THREADS", "2")
    }

    /// Replaces the default, which is every right.
    pub fn rights(mut self, rights: impl IntoIterator<Item = Rights>) -> Self {
        self.rights = rights.into_iter().collect();
        self
    }

    /// Starts the process and waits for nothing.
    pub async fn spawn(self) -> Replica {
        self.spawn_with(|_| {}).await
    }

    /// As [`Self::spawn`], with faults that are there from the first request.
    pub async fn spawn_with(self, inject: impl FnOnce(&Proxy)) -> Replica {
        self.plane.create_namespaces([LEASE_NAMESPACE]).await.unwrap();
        let user = self.plane.user(&self.launch.identity).await.unwrap();
        let mut grants = Vec::new();
        for rights in self.rights {
            grants.push(user.grant(rights).await.unwrap());
        }
        let proxy = user.proxy_builder();
        let proxy = if self.is_http1_only { proxy.http1_only() } else { proxy }.start().unwrap();
        inject(&proxy);
        let command = self.launch.to_command(proxy.kubeconfig());
        let running = self.plane.replica_behind(proxy, &self.launch.identity, command).unwrap();
        Replica { running, user, grants, launch: self.launch, earlier_logs: Vec::new() }
    }

    /// Starts the process and waits for `/readyz`.
    pub async fn start(self) -> Replica {
        let replica = self.spawn().await;
        replica.wait_ready().await;
        replica
    }
}

struct Launch {
    identity: String,
    program: PathBuf,
    command: &'static str,
    limits: Vec<String>,
    args: Vec<OsString>,
    env: Vec<(String, OsString)>,
}

impl Launch {
    fn to_command(&self, kubeconfig: &Path) -> Command {
        let mut command = isolated(Command::new(&self.program));
        if !self.limits.is_empty() {
            command = isolated(Command::new("prlimit"));
            command.args(&self.limits).arg(&self.program);
        }
        // The defaults are variables, so that a test's own flags and variables both override them.
        command
            .env("KUBECONFIG", kubeconfig)
            .env("DOGWATCH_IDENTITY", &self.identity)
            .env("DOGWATCH_LEASE_NAMESPACE", LEASE_NAMESPACE)
            .env("DOGWATCH_ADMIN_ADDR", "127.0.0.1:0")
            .env("DOGWATCH_LOG_FORMAT", "json")
            .envs(self.env.iter().cloned())
            .arg(self.command)
            .args(&self.args);
        command
    }
}

/// One `dogwatch run`, with a user and a fault proxy of its own. A failing test prints its log.
pub struct Replica {
    running: testbed::Replica,
    pub user: User,
    /// One for each of [`ReplicaBuilder::rights`].
    pub grants: Vec<Grant>,
    launch: Launch,
    earlier_logs: Vec<String>,
}

impl Deref for Replica {
    type Target = testbed::Replica;

    fn deref(&self) -> &Self::Target {
        &self.running
    }
}

impl Replica {
    pub fn builder<'a>(plane: &'a ControlPlane, identity: &str) -> ReplicaBuilder<'a> {
        let launch = Launch {
            identity: identity.to_owned(),
            program: program(),
            command: "run",
            limits: Vec::new(),
            args: Vec::new(),
            env: Vec::new(),
        };
        ReplicaBuilder { plane, launch, rights: vec![Rights::all()], is_http1_only: false }
    }

    /// A ready replica with every right and the default settings.
    pub async fn start(plane: &ControlPlane, identity: &str) -> Self {
        Self::builder(plane, identity).start().await
    }

    pub fn identity(&self) -> &str {
        &self.launch.identity
    }

    /// Sends SIGTERM and expects a clean exit.
    pub async fn stop(&self) {
        self.process.terminate();
        let status = self.process.wait(TIMEOUT).await.unwrap();
        assert!(status.success(), "{} ended with {status}", self.identity());
    }

    /// Kills the process if it still runs and starts another like it, with a fresh log. Waits for nothing.
    pub fn respawn(&mut self) {
        self.process.kill();
        self.earlier_logs.push(self.process.log());
        self.running.respawn().unwrap();
    }

    /// Lifts its faults, sends SIGTERM, and starts another process once this one has ended.
    pub async fn replace(&mut self) {
        self.earlier_logs.push(self.process.log());
        self.running.replace().await.unwrap();
    }

    /// As [`Self::respawn`], with another build from now on.
    pub fn respawn_as(&mut self, program: &Path) {
        self.launch.program = program.to_owned();
        self.running.command = self.launch.to_command(self.proxy.kubeconfig());
        self.respawn();
    }

    /// The JSON lines logged so far.
    pub fn logs(&self) -> Vec<Value> {
        self.process.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// The lines whose message contains `text`.
    pub fn logged(&self, text: &str) -> Vec<Value> {
        // Tests poll this, and decoding every line would be most of their work.
        let (log, quoted) = (self.process.log(), Value::from(text).to_string());
        let lines = log
            .lines()
            .filter(|line| line.contains(&quoted[1..quoted.len() - 1]))
            .filter_map(|line| serde_json::from_str(line).ok());
        lines.filter(|line| field(line, "message").is_some_and(|message| message.contains(text))).collect()
    }

    /// Waits for the replica to announce its admin address, which needs the JSON log format.
    pub async fn admin_addr(&self) -> SocketAddr {
        eventually(&format!("{} announces its admin address", self.identity()), async || {
            self.assert_running();
            field(self.logged("admin server listening").first()?, "addr")?.parse().ok()
        })
        .await
    }

    /// The status and the body of an admin route, such as `/readyz?verbose`.
    pub async fn get(&self, route: &str) -> (u16, String) {
        let url = format!("http://{}{route}", self.admin_addr().await);
        http_get(&url).await.unwrap_or_else(|error| panic!("GET {route} of {}: {error:?}", self.identity()))
    }

    /// The sum of the samples in `/metrics` that have this name and each of these labels.
    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let (_, text) = self.get("/metrics").await;
        let samples = text.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
        samples
            .filter(|(series, _)| series.is_empty() || series.starts_with('{'))
            .filter(|(series, _)| {
                let has =
                    |label: String| ['{', ','].iter().any(|lead| series.contains(&format!("{lead}{label}")));
                labels.iter().all(|(key, value)| has(format!("{key}={value:?}")))
            })
            .map(|(_, value)| value.parse::<f64>().unwrap())
            .sum()
    }

    pub async fn wait_ready(&self) {
        eventually(&format!("{} is ready", self.identity()), async || {
            match self.get("/readyz?verbose").await {
                (200, _) => Ok(()),
                (_, checks) => Err(checks),
            }
        })
        .await;
    }

    pub fn footprint(&self) -> Footprint {
        self.assert_running();
        let dir = format!("/proc/{}", self.process.pid());
        let status = std::fs::read_to_string(format!("{dir}/status")).unwrap();
        let kib = |key| {
            let value = status.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"));
            value.unwrap().trim().parse().unwrap()
        };
        let files = std::fs::read_dir(format!("{dir}/fd")).unwrap().count();
        Footprint { heap_kib: kib("RssAnon:"), peak_kib: kib("VmHWM:"), files }
    }

    pub fn assert_running(&self) {
        assert_eq!(self.process.exit_status(), None, "{} has ended", self.identity());
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// Resident memory that is not the program's own file.
    pub heap_kib: u64,
    /// The most that was ever resident.
    pub peak_kib: u64,
    pub files: usize,
}

/// A text field of a JSON log line, whether or not the format nests it.
pub fn field<'a>(line: &'a Value, name: &str) -> Option<&'a str> {
    line[name].as_str().or_else(|| line["fields"][name].as_str())
}

impl Drop for Replica {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        for log in self.earlier_logs.iter().chain([&self.process.log()]) {
            let lines: Vec<&str> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(200)..];
            eprintln!(
                "--- {}: last {} of {} lines\n{}",
                self.identity(),
                tail.len(),
                lines.len(),
                tail.join("\n")
            );
        }
    }
}
