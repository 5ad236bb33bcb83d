//! The control plane from conda-forge, and a current etcd from Debian.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use super::{Progress, Report, which};
use crate::testbed::Process;
use crate::testbed::error::{Error, Result};
use crate::testbed::guard::Scratch;

pub(super) const CONDA_DIRECTORY: &str = "conda-kubernetes-1.34.3";
pub(super) const CONDA_PACKAGES: [&str; 2] = ["kubernetes-server=1.34.3", "etcd"];
const TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// Creates the environment `prefix`, with the first conda client in `path`.
pub(super) async fn conda(
    path: &[PathBuf],
    prefix: &Path,
    packages: &[&str],
    report: Report<'_>,
) -> Result<()> {
    let client =
        ["micromamba", "mamba", "conda"].into_iter().find_map(|tool| Some((tool, which(path, tool)?)));
    let (tool, program) = client.ok_or_else(|| Error::new("micromamba, mamba and conda are not on PATH"))?;
    let mut command = Command::new(program);
    command.args([
        "create",
        "--yes",
        "--quiet",
        "--override-channels",
        "--channel",
        "conda-forge",
        "--prefix",
    ]);
    command.arg(prefix).args(packages);
    run(tool, command, report).await
}

/// Unpacks Debian 13's etcd as `bin/etcd` in `prefix`.
pub(super) async fn debian_etcd(path: &[PathBuf], prefix: &Path, report: Report<'_>) -> Result<()> {
    which(path, "apt-get").ok_or_else(|| Error::new("apt-get is not on PATH"))?;
    let mut command = Command::new("/bin/sh");
    command.args(["-c", include_str!("debian-etcd.sh"), "sh"]).arg(prefix);
    run("apt-get", command, report).await
}

async fn run(tool: &'static str, command: Command, report: Report<'_>) -> Result<()> {
    let scratch = Scratch::new()?;
    let (installer, started) = (Process::spawn(command, scratch.path().join("install.log"))?, Instant::now());
    while started.elapsed() < TIMEOUT {
        report(Progress::Installing { tool, elapsed: started.elapsed() });
        match installer.wait(Duration::from_secs(5)).await {
            Ok(status) if status.success() => return Ok(()),
            Ok(status) => return Err(installer.failure(&format!("failed ({status})"))),
            Err(_still_running) => {}
        }
    }
    Err(installer.failure(&format!("did not finish within {TIMEOUT:?}")))
}
