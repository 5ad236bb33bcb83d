use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use kube::Client;
use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use super::{
    AuditEntry, Port, Process, Progress, Requests, User, audit,
    error::{Context, Result},
    guard::Scratch,
    install::{Binaries, Sources},
    kubeconfig::{Credential, Endpoint, random_token},
    servers,
    wait::PATIENCE,
};

/// A start-up takes all the processor it can get. Several at once would starve running tests.
static ONE_START_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Options for a [`ControlPlane`].
#[must_use]
pub struct ControlPlaneBuilder {
    audit: audit::Policy,
    api_server_args: Vec<String>,
    memory_gib: u32,
    progress: Box<dyn Fn(Progress) + Send + Sync>,
}

impl ControlPlaneBuilder {
    /// Audits gets, lists and watches as well as writes.
    pub fn audit_reads(mut self) -> Self {
        self.audit.reads = true;
        self
    }

    /// Keeps the result of every write to a Lease in the audit log: see [`AuditEntry::lease_holder`].
    pub fn audit_lease_bodies(mut self) -> Self {
        self.audit.lease_bodies = true;
        self
    }

    /// Adds an argument after the testbed's own, such as `--feature-gates=…`.
    pub fn api_server_arg(mut self, arg: impl Into<String>) -> Self {
        self.api_server_args.push(arg.into());
        self
    }

    /// How much memory each server tries to stay within, by collecting garbage more often. The
    /// default, 1 GiB, suits some thousands of objects.
    pub fn memory_gib(mut self, gib: u32) -> Self {
        self.memory_gib = gib;
        self
    }

    /// Reports the steps of installing and starting.
    pub fn on_progress(mut self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.progress = Box::new(report);
        self
    }

    /// Finds or installs the servers, starts them, and waits until the API server is ready.
    pub async fn start(self) -> Result<ControlPlane> {
        let binaries = Sources::from_env().find_or_install(&*self.progress).await?;
        let _turn = ONE_START_AT_A_TIME.lock().await;
        (self.progress)(Progress::Starting);

        let dir = Arc::new(Scratch::new()?);
        let ports = Ports { api: Port::reserve()?, etcd: Port::reserve()?, peer: Port::reserve()? };
        let endpoint = Arc::new(Endpoint::new(ports.api.addr())?);
        let token = random_token()?;
        servers::write_files(&dir, &endpoint, &token, self.audit)?;
        let credential = Credential::Token(token);
        let config = endpoint.config(&credential, "default");

        let mut etcd = servers::etcd(&binaries, &dir, ports.etcd.addr(), ports.peer.addr());
        servers::limit_memory(&mut etcd, self.memory_gib);
        let etcd = Process::spawn(etcd, dir.path().join("etcd.log"))?;
        wait_for(&etcd, || async { TcpStream::connect(ports.etcd.addr()).await.map(drop) }).await?;

        let plane = ControlPlane {
            api_server: Mutex::new(None),
            etcd,
            binaries,
            api_server_args: self.api_server_args,
            memory_gib: self.memory_gib,
            client: Client::try_from(config.clone()).cannot("make a client")?,
            config,
            kubeconfig: dir.write("admin.kubeconfig", endpoint.kubeconfig(&credential, "default"))?,
            audit: Mutex::new(audit::Reader::new(dir.path())),
            ports,
            endpoint,
            dir,
        };
        plane.restart_api_server().await?;
        plane.create_namespaces(["default"]).await?;
        Ok(plane)
    }
}

impl fmt::Debug for ControlPlaneBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ControlPlaneBuilder").field("audit", &self.audit).finish_non_exhaustive()
    }
}

struct Ports {
    api: Port,
    etcd: Port,
    peer: Port,
}

/// A real `etcd` and `kube-apiserver` on loopback.
///
/// No controller, scheduler or kubelet runs: a StatefulSet gets no Pods, owned objects are not
/// collected, and a deleted namespace stays.
///
/// The programs come from the directory in `KUBEBUILDER_ASSETS`, else from `PATH`, else from
/// `dogwatch/` in the user's cache directory. That is filled on first use, from conda-forge if
/// micromamba, mamba or conda is installed, else from the Kubernetes project's envtest archive.
pub struct ControlPlane {
    // The servers are declared first so that they end before their directory is removed.
    api_server: Mutex<Option<Process>>,
    etcd: Process,
    binaries: Binaries,
    api_server_args: Vec<String>,
    memory_gib: u32,
    client: Client,
    config: kube::Config,
    kubeconfig: PathBuf,
    audit: Mutex<audit::Reader>,
    ports: Ports,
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
        ControlPlaneBuilder {
            audit: audit::Policy::default(),
            api_server_args: Vec::new(),
            memory_gib: 1,
            progress: Box::new(drop),
        }
    }

    /// A client for the user `admin`, who may do anything. It passes through no proxy.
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
        User::create(name, self.client(), &self.endpoint, self.dir.clone()).await
    }

    /// The audited requests among `requests`, by every user but the API server, oldest first.
    ///
    /// A watch is entered when it opens, and any other request when it has been answered.
    pub fn audit(&self, requests: Requests) -> Result<Vec<AuditEntry>> {
        self.audit.lock().read(&requests)
    }

    /// The API server's process id, while it runs.
    pub fn api_server_pid(&self) -> Option<u32> {
        self.api_server.lock().as_ref().map(Process::pid)
    }

    /// Kills the API server with SIGKILL. etcd keeps the data.
    pub fn kill_api_server(&self) {
        self.api_server.lock().take();
    }

    /// Kills the API server if it runs, starts another on the same port, and waits until it is ready.
    pub async fn restart_api_server(&self) -> Result<()> {
        self.kill_api_server();
        let mut command =
            servers::api_server(&self.binaries, &self.dir, self.ports.api.addr(), self.ports.etcd.addr());
        servers::limit_memory(command.args(&self.api_server_args), self.memory_gib);
        let server = Process::spawn(command, self.dir().join("kube-apiserver.log"))?;
        let ready = wait_for(&server, || async {
            let request = http::Request::get("/readyz").body(Vec::new()).map_err(kube::Error::HttpError)?;
            self.client.request_text(request).await.map(drop)
        })
        .await;
        self.etcd.ensure_running()?;
        ready?;
        *self.api_server.lock() = Some(server);
        Ok(())
    }
}

impl fmt::Debug for ControlPlane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ControlPlane").field("kubeconfig", &self.kubeconfig).finish_non_exhaustive()
    }
}

/// Repeats `probe` until it succeeds, but gives up at once if the server ends.
async fn wait_for<F, E>(server: &Process, probe: impl Fn() -> F) -> Result<()>
where
    F: Future<Output = std::result::Result<(), E>>,
    E: fmt::Display,
{
    let deadline = Instant::now() + PATIENCE;
    loop {
        server.ensure_running()?;
        let cause = match timeout(Duration::from_secs(10), probe()).await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "no answer".to_owned(),
        };
        if Instant::now() >= deadline {
            return Err(server.failure(&format!("is not ready after {PATIENCE:?} ({cause})")));
        }
        sleep(Duration::from_millis(100)).await;
    }
}
