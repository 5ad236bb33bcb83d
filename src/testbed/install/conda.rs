//! The control plane from conda-forge.

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use super::{Progress, Report, which};
use crate::testbed::{Process, error::Result, guard::Scratch};

pub(super) const DIRECTORY: &str = "conda-1.34.3";
pub(super) const PACKAGES: [&str; 2] = ["kubernetes-server=1.34.3", "etcd"];
const LIMIT: Duration = Duration::from_secs(30 * 60);

pub(super) struct Client {
    tool: &'static str,
    program: PathBuf,
}

impl Client {
    pub(super) fn find(path: &[PathBuf]) -> Option<Self> {
        ["micromamba", "mamba", "conda"]
            .into_iter()
            .find_map(|tool| Some(Self { tool, program: which(path, tool)? }))
    }

    pub(super) async fn install(&self, prefix: &Path, packages: &[&str], report: Report<'_>) -> Result<()> {
        let scratch = Scratch::new()?;
        let mut command = Command::new(&self.program);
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
        let installer = Process::spawn(command, scratch.path().join("install.log"))?;

        let started = Instant::now();
        while started.elapsed() < LIMIT {
            report(Progress::Installing { tool: self.tool, elapsed: started.elapsed() });
            match installer.wait(Duration::from_secs(5)).await {
                Ok(status) if status.success() => return Ok(()),
                Ok(status) => return Err(installer.failure(&format!("failed ({status})"))),
                Err(_still_running) => {}
            }
        }
        Err(installer.failure(&format!("did not finish within {LIMIT:?}")))
    }
}
