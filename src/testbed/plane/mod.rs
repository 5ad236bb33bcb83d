//! The servers of a control plane.

mod builder;
mod damage;
mod network;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use builder::ControlPlaneBuilder;
pub use damage::Snapshot;
use futures::future::try_join_all;
use kube::Client;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::timeout;

use self::network::Network;
use super::admin::{Admin, FirstServer};
use super::error::{Context, Result};
use super::guard::Scratch;
use super::install::Binaries;
use super::kubeconfig::Endpoint;
use super::wait::retry;
use super::{AuditEntry, Port, Process, Requests, User, audit, servers};

struct ApiServer {
    process: Mutex<Option<Process>>,
    port: Port,
    etcd: SocketAddr,
    /// The administrator's, straight to this server.
    client: Client,
}

impl ApiServer {
    async fn ready(&self) -> Result<()> {
        let action = "read /readyz";
        let answer = self.client.request_text(http::Request::get("/readyz").body(Vec::new()).cannot(action)?);
        timeout(Duration::from_secs(10), answer).await.cannot(action)?.cannot(action).map(drop)
    }
}

/// A real `etcd` and `kube-apiserver` on loopback.
///
/// No controller, scheduler or kubelet runs: a StatefulSet gets no Pods, owned objects are not
/// collected, and a deleted namespace stays.
///
/// The programs come from the directory in `KUBEBUILDER_ASSETS`, else from `PATH`, else from
/// `dogwatch/` in the user's cache directory. That is filled on first use, from conda-forge if
/// micromamba, mamba or conda is installed, else from the Kubernetes project's envtest archive. conda-forge's
/// etcd is old, and Debian's or the archive's takes its place where one can be had.
pub struct ControlPlane {
    // The servers are declared first so that they end before their directory is removed.
    api_servers: Vec<ApiServer>,
    etcd: Mutex<Option<Process>>,
    network: Option<Network>,
    binaries: Binaries,
    api_server_args: Vec<String>,
    memory_gib: u32,
    client: Client,
    config: kube::Config,
    kubeconfig: PathBuf,
    audit: Mutex<audit::Reader>,
    pub(super) audits_lease_bodies: bool,
    checks_one_writer: AtomicBool,
    /// When etcd was restored from a snapshot.
    pub(super) restores: Mutex<Vec<jiff::Timestamp>>,
    etcd_ports: [Port; 2],
    /// Where users connect.
    endpoint: Arc<Endpoint>,
    dir: Arc<Scratch>,
}

impl ControlPlane {
    /// Starts a control plane with the default options.
    pub async fn start() -> Result<Self> {
        Self::builder().start().await
    }

    /// Begins with the default options: writes are audited and progress is not reported.
    pub fn builder() -> ControlPlaneBuilder {
        ControlPlaneBuilder::new()
    }

    /// A client for the user `admin`, who may do anything. It passes through no proxy, and with two
    /// API servers it talks to the second.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The configuration of [`Self::client`].
    pub fn config(&self) -> kube::Config {
        self.config.clone()
    }

    /// A kubeconfig file for `admin`.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// The directory with the servers' data and logs. A test may keep its own files here.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Creates a user with no rights. `name` must be new, and valid as a ServiceAccount's name.
    pub async fn user(&self, name: &str) -> Result<User> {
        self.create_namespaces([super::user::NAMESPACE]).await?;
        User::create(name, self.admin(), &self.endpoint, self.dir.clone()).await
    }

    /// The audited requests among `requests`, by every user but the API server, oldest first. It
    /// covers every API server, and every run of each.
    ///
    /// A watch is entered when it opens, and any other request when it has been answered.
    pub fn audit(&self, requests: Requests) -> Result<Vec<AuditEntry>> {
        self.audit.lock().read(&requests)
    }

    /// Takes back [`check_one_writer`](ControlPlaneBuilder::check_one_writer), for a test that makes a
    /// foreign write on purpose.
    pub fn allow_foreign_writes(&self) {
        self.checks_one_writer.store(false, Ordering::Relaxed);
    }

    /// Where its etcd answers, in plain HTTP.
    pub fn etcd_addr(&self) -> SocketAddr {
        self.etcd_ports[0].addr()
    }

    /// The first API server's process id, while it runs.
    pub fn api_server_pid(&self) -> Option<u32> {
        self.api_servers[0].process.lock().as_ref().map(Process::pid)
    }

    /// Kills every API server with SIGKILL. etcd keeps the data.
    pub fn kill_api_server(&self) {
        self.api_servers.iter().for_each(|server| drop(server.process.lock().take()));
    }

    /// Kills every API server that runs, starts others on the same ports, and waits until they are ready.
    /// That also ends a [cut](Self::cut_first_api_server).
    pub async fn restart_api_server(&self) -> Result<()> {
        self.kill_api_server();
        if let Some(network) = &self.network {
            network.first.send_replace(FirstServer::InService);
        }
        let starts =
            (1..).zip(&self.api_servers).map(|(number, server)| self.start_api_server(number, server));
        let started = try_join_all(starts).await;
        self.etcd.lock().iter().try_for_each(Process::ensure_running)?;
        started.map(drop)
    }

    async fn start_api_server(&self, number: usize, server: &ApiServer) -> Result<()> {
        let audit_log = self.audit.lock().add_log(number);
        let mut command =
            servers::api_server(&self.binaries, &self.dir, server.port.addr(), server.etcd, &audit_log);
        servers::limit_memory(command.args(&self.api_server_args), self.memory_gib);
        let log = if number == 1 { "kube-apiserver.log" } else { "kube-apiserver-2.log" };
        let process = Process::spawn(command, self.dir().join(log))?;
        retry("it to be ready", &[&process], || server.ready()).await?;
        *server.process.lock() = Some(process);
        Ok(())
    }

    async fn start_etcd(&self) -> Result<()> {
        let [client, peer] = self.etcd_ports.each_ref().map(Port::addr);
        let mut command = servers::etcd(&self.binaries, &self.dir, client, peer);
        servers::limit_memory(&mut command, self.memory_gib);
        let process = Process::spawn(command, self.dir().join("etcd.log"))?;
        retry("it to listen", &[&process], || TcpStream::connect(client)).await?;
        *self.etcd.lock() = Some(process);
        Ok(())
    }

    pub(super) fn admin(&self) -> Admin {
        let clients = self.api_servers.iter().map(|server| server.client.clone()).collect();
        Admin { client: self.client(), clients, first: self.network.as_ref().map(|it| it.first.subscribe()) }
    }
}

debug_fields!(ControlPlane: kubeconfig);

impl Drop for ControlPlane {
    fn drop(&mut self) {
        // A second panic would abort the test, and hide the first one's message.
        if *self.checks_one_writer.get_mut() && !std::thread::panicking() {
            let foreign = self.foreign_writes().unwrap_or_else(|error| vec![error.to_string()]);
            assert!(foreign.is_empty(), "{}", foreign.join("\n"));
        }
    }
}
