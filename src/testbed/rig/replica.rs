//! One process of an operator, behind a fault proxy of its own.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::testbed::error::Result;
use crate::testbed::{ControlPlane, Process, Proxy, Rights};

/// A Pod's default `terminationGracePeriodSeconds`.
const GRACE_PERIOD: Duration = Duration::from_secs(30);

/// A replica of an operator, which can be given faults and started again.
#[derive(Debug)]
#[non_exhaustive]
pub struct Replica {
    /// What the test calls it.
    pub name: String,
    /// Its present process. Each has a log of its own, in the control plane's directory.
    pub process: Process,
    /// Its way to the API server.
    pub proxy: Proxy,
    /// What starts its next process.
    pub command: Command,
    dir: PathBuf,
}

impl ControlPlane {
    /// Starts `command` as a new user `name` with all rights, behind a proxy. It gets `KUBECONFIG`,
    /// `DOGWATCH_IDENTITY`, and a `DOGWATCH_ADMIN_ADDR` that takes any free port on loopback.
    pub async fn replica(&self, name: &str, mut command: Command) -> Result<Replica> {
        let user = self.user(name).await?;
        user.grant(Rights::all()).await?;
        let proxy = user.proxy()?;
        command.env("KUBECONFIG", proxy.kubeconfig()).env("DOGWATCH_IDENTITY", name);
        command.env("DOGWATCH_ADMIN_ADDR", "127.0.0.1:0");
        self.replica_behind(proxy, name, command)
    }

    /// Starts `command` as it is, for a replica with other rights or settings. The command must lead it to `proxy`.
    pub fn replica_behind(&self, proxy: Proxy, name: &str, mut command: Command) -> Result<Replica> {
        let process = Process::start(&mut command, self.dir().join(new_log(name)))?;
        Ok(Replica { name: name.into(), process, proxy, command, dir: self.dir().into() })
    }
}

impl Replica {
    /// Kills its process if that still runs, and starts another.
    pub fn respawn(&mut self) -> Result<()> {
        self.process.kill();
        self.process = Process::start(&mut self.command, self.dir.join(new_log(&self.name)))?;
        Ok(())
    }

    /// Lifts its faults, ends its process as a kubelet would, and starts another. After a fault the old
    /// process would be on probation for half a minute, which a new one is spared.
    pub async fn replace(&mut self) -> Result<()> {
        self.proxy.lift_all();
        self.process.terminate();
        self.process.wait(GRACE_PERIOD).await?;
        self.respawn()
    }
}

fn new_log(name: &str) -> String {
    static SERIAL: AtomicUsize = AtomicUsize::new(0);
    format!("{name}-{}.log", SERIAL.fetch_add(1, Ordering::Relaxed))
}
