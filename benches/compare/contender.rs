//! The operators that are compared, and how to start a replica of each.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use dogwatch::testbed::Process;

use crate::stage::work::Work;
use crate::usage::Usage;

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Dogwatch,
    KubeRs,
    Kopf,
    Floor,
    /// Kubernetes' own Deployment controller. It knows no Notebooks.
    ClientGo,
    /// The same peers with a lease of three seconds, which is the shortest that outlasts one lost renewal.
    QuickKubeRs,
    QuickKopf,
    QuickClientGo,
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Self::Dogwatch => "dogwatch",
            Self::KubeRs => "kube-rs",
            Self::Kopf => "kopf",
            Self::Floor => "floor",
            Self::ClientGo => "client-go",
            Self::QuickKubeRs => "kube-rs, 3 s",
            Self::QuickKopf => "kopf, 3 s",
            Self::QuickClientGo => "client-go, 3 s",
        }
    }

    pub fn work(self) -> Work {
        match self {
            Self::ClientGo | Self::QuickClientGo => Work::Deployments,
            _ => Work::Notebooks,
        }
    }

    pub fn command(self, index: usize, kubeconfig: &Path) -> Command {
        let identity = format!("replica-{index}");
        let with = |mut command: Command, args: &[&str]| {
            command.args(args);
            command
        };
        let quick = |peer: Self| {
            let mut command = peer.command(index, kubeconfig);
            command.env("LEASE_SECONDS", "3");
            command
        };
        let mut command = match self {
            Self::Dogwatch => with(
                Command::new(dogwatch_program()),
                &["run", "--kinds=notebook", "--admin-addr=127.0.0.1:0", "--identity", &identity],
            ),
            Self::KubeRs | Self::Floor => with(peer(self.name()), &[&identity]),
            Self::ClientGo => with(
                Command::new("kube-controller-manager"),
                &[
                    "--controllers=deployment",
                    "--secure-port=0",
                    "--kubeconfig",
                    &kubeconfig.to_string_lossy(),
                ],
            ),
            Self::QuickKubeRs => quick(Self::KubeRs),
            Self::QuickKopf => quick(Self::Kopf),
            Self::QuickClientGo => with(
                Self::ClientGo.command(index, kubeconfig),
                &[
                    "--leader-elect-lease-duration=3s",
                    "--leader-elect-renew-deadline=2s",
                    "--leader-elect-retry-period=500ms",
                ],
            ),
            // Of replicas with the same priority, none works.
            Self::Kopf => {
                let operator = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/kopf_operator.py");
                let priority = format!("--priority={}", 100 - index);
                with(
                    Command::new("kopf"),
                    &["run", "--quiet", "--all-namespaces", "--peering=default", &priority, operator],
                )
            }
        };
        command.env("KUBECONFIG", kubeconfig);
        command
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}

/// `TEST_BINARY` names another build, such as the image's.
pub fn dogwatch_program() -> PathBuf {
    std::env::var_os("TEST_BINARY").map_or_else(|| env!("CARGO_BIN_EXE_dogwatch").into(), PathBuf::from)
}

/// A program of `benches/peers`.
pub fn peer(name: &str) -> Command {
    Command::new(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/peers/target/release/examples").join(name),
    )
}

pub fn usage(process: &Process) -> Usage {
    Usage(process.pid())
}

/// Ends a replica as a rollout would, so that it leaves no Lease behind.
pub async fn stop(process: Process) -> Result<()> {
    process.terminate();
    process.wait(std::time::Duration::from_secs(60)).await?;
    Ok(())
}
