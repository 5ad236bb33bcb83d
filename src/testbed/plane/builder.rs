//! The options of a control plane, and its start.

use std::sync::Arc;

use kube::Client;
use parking_lot::Mutex;

use super::network::Network;
use super::{ApiServer, ControlPlane};
use crate::testbed::error::{Context, Result};
use crate::testbed::guard::Scratch;
use crate::testbed::install::{Sources, Versions};
use crate::testbed::kubeconfig::{Credential, Endpoint, random_token};
use crate::testbed::{Port, Progress, audit, servers};

/// An API server that starts takes all the processor it can get, and several at once would starve the tests
/// that are running.
static ONE_START_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Options for a [`ControlPlane`].
#[must_use]
pub struct ControlPlaneBuilder {
    audit: audit::Policy,
    api_server_args: Vec<String>,
    memory_gib: u32,
    two_api_servers: bool,
    check_one_writer: bool,
    versions: Versions,
    progress: Box<dyn Fn(Progress) + Send + Sync>,
}

impl ControlPlaneBuilder {
    pub(super) fn new() -> Self {
        Self {
            audit: audit::Policy::default(),
            api_server_args: Vec::new(),
            memory_gib: 1,
            two_api_servers: false,
            check_one_writer: false,
            versions: Versions::from_env(),
            progress: Box::new(drop),
        }
    }

    /// Audits gets, lists and watches as well as writes.
    pub fn audit_reads(mut self) -> Self {
        self.audit.reads = true;
        self
    }

    /// Keeps the result of every write to a Lease in the audit log: see
    /// [`AuditEntry::lease_holder`](crate::testbed::AuditEntry::lease_holder).
    pub fn audit_lease_bodies(mut self) -> Self {
        self.audit.lease_bodies = true;
        self
    }

    /// Makes dropping the control plane panic if any ring on it has made a
    /// [foreign write](crate::testbed::Ledger::foreign_writes), so that no test can forget to look.
    pub fn check_one_writer(mut self) -> Self {
        self.check_one_writer = true;
        self.audit_lease_bodies()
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

    /// Runs two API servers on the one etcd. Every [`User`](crate::testbed::User) connects through a TCP
    /// balancer, which picks the first unless that is down or [cut off](ControlPlane::cut_first_api_server).
    pub fn two_api_servers(mut self) -> Self {
        self.two_api_servers = true;
        self
    }

    /// Runs this version of kube-apiserver, such as `1.29` or `1.29.4`, in place of the one in
    /// `TESTBED_KUBERNETES_VERSION`. If it is nowhere on `PATH`, it is installed into the cache.
    pub fn kubernetes_version(mut self, version: impl Into<String>) -> Self {
        self.versions.kubernetes = Some(version.into());
        self
    }

    /// Likewise for etcd and `TESTBED_ETCD_VERSION`.
    pub fn etcd_version(mut self, version: impl Into<String>) -> Self {
        self.versions.etcd = Some(version.into());
        self
    }

    /// Reports the steps of installing and starting.
    pub fn on_progress(mut self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.progress = Box::new(report);
        self
    }

    /// Finds or installs the servers, starts them, and waits until the API server is ready.
    pub async fn start(self) -> Result<ControlPlane> {
        crate::client::crypto::install_crypto();
        let binaries = Sources::from_env().find_versions(&self.versions, &*self.progress).await?;
        let _turn = ONE_START_AT_A_TIME.lock().await;
        (self.progress)(Progress::Starting);

        let dir = Arc::new(Scratch::new()?);
        let (front, etcd_ports) = (Port::reserve()?, [Port::reserve()?, Port::reserve()?]);
        let endpoint = Arc::new(Endpoint::new(front.addr())?);
        let token = random_token()?;
        servers::write_files(&dir, &endpoint, &token, self.audit)?;
        let credential = Credential::Token(token);

        let api_server = |port: Port, etcd| -> Result<ApiServer> {
            let config = endpoint.moved_to(port.addr())?.config(&credential, "default");
            let client = Client::try_from(config).cannot("make a client")?;
            Ok(ApiServer { process: Mutex::new(None), port, etcd, client })
        };
        let etcd = etcd_ports[0].addr();
        let (mut api_servers, mut network) = (Vec::new(), None);
        let last = if self.two_api_servers {
            let [first, second] = [Port::reserve()?, Port::reserve()?];
            let network = network.insert(Network::start(front.addr(), [first.addr(), second.addr()], etcd)?);
            api_servers.push(api_server(first, network.way_to_etcd.addr)?);
            api_server(second, etcd)?
        } else {
            api_server(front, etcd)?
        };
        let (admin, client) = (endpoint.moved_to(last.port.addr())?, last.client.clone());
        api_servers.push(last);

        let plane = ControlPlane {
            api_servers,
            etcd: Mutex::new(None),
            network,
            binaries,
            api_server_args: self.api_server_args,
            memory_gib: self.memory_gib,
            client,
            config: admin.config(&credential, "default"),
            kubeconfig: dir.write("admin.kubeconfig", admin.kubeconfig(&credential, "default"))?,
            audit: Mutex::new(audit::Reader::new(dir.path())),
            etcd_ports,
            restores: Mutex::default(),
            audits_lease_bodies: self.audit.lease_bodies,
            checks_one_writer: self.check_one_writer.into(),
            endpoint,
            dir,
        };
        plane.start_etcd().await?;
        plane.restart_api_server().await?;
        plane.create_namespaces(["default"]).await?;
        Ok(plane)
    }
}

debug_fields!(ControlPlaneBuilder: audit);
