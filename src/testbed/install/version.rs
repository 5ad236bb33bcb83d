//! Programs of a chosen version.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::slice;

use super::{Binaries, Report, Sources, envtest, packages, which};
use crate::testbed::error::{Error, Result};

/// A version is the start of one: `3.5` stands for any 3.5.x.
#[derive(Clone, Debug, Default)]
pub(in crate::testbed) struct Versions {
    pub(in crate::testbed) kubernetes: Option<String>,
    pub(in crate::testbed) etcd: Option<String>,
}

impl Versions {
    pub(in crate::testbed) fn from_env() -> Self {
        let variable =
            |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(|it| it.display().to_string());
        Self { kubernetes: variable("TESTBED_KUBERNETES_VERSION"), etcd: variable("TESTBED_ETCD_VERSION") }
    }
}

impl Sources {
    /// A program for which no version is named comes from [`Self::find_or_install`].
    pub(in crate::testbed) async fn find_versions(
        &self,
        versions: &Versions,
        report: Report<'_>,
    ) -> Result<Binaries> {
        let api_server = match &versions.kubernetes {
            Some(version) => {
                self.find_version("kube-apiserver", "kubernetes-server", version, report).await?
            }
            None => self.find_or_install(report).await?.api_server,
        };
        let etcd = match &versions.etcd {
            Some(version) => self.find_version("etcd", "etcd", version, report).await?,
            None => self.find_or_install(report).await?.etcd,
        };
        Ok(Binaries { etcd, api_server })
    }

    async fn find_version(
        &self,
        program: &str,
        package: &str,
        version: &str,
        report: Report<'_>,
    ) -> Result<PathBuf> {
        // The version becomes part of a path and of a command line, so it may hold only digits and dots.
        let version = version.strip_prefix('v').unwrap_or(version);
        if !version
            .split('.')
            .all(|number| !number.is_empty() && number.bytes().all(|it| it.is_ascii_digit()))
        {
            return Err(Error::new(format!(
                "{version:?} is no version of {program}; write one like 1.29 or 3.5.16"
            )));
        }
        let find_in =
            |dir: &PathBuf| which(slice::from_ref(dir), program).filter(|path| is_version(path, version));
        if let Some(found) = self.assets.iter().chain(&self.path).find_map(find_in) {
            return Ok(found);
        }
        let installed = async {
            let own = self.slot(&format!("conda-{package}-{version}"))?;
            let [conda, envtest] = [self.slot(packages::CONDA_DIRECTORY)?, self.slot(envtest::DIRECTORY)?];
            let cached = || [&own, &conda, &envtest].into_iter().find_map(|slot| find_in(&slot.programs()?));
            let install = async {
                if program == "kube-apiserver" && version == envtest::VERSION && self.archive.is_some() {
                    return envtest.fill(self.install_archive(&envtest.0, report), cached).await;
                }
                own.fill(
                    packages::conda(&self.path, &own.0, &[&format!("{package}={version}")], report),
                    cached,
                )
                .await
            };
            self.cached_or(cached, install, report).await
        };
        let advice = "put it anywhere on PATH";
        installed
            .await
            .map_err(|cause| Error::new(format!("cannot install {program} {version}; {advice}\n- {cause}")))
    }
}

/// The programs say `Kubernetes v1.34.3` and `etcd Version: 3.4.16`.
pub(super) fn is_version(program: &Path, wanted: &str) -> bool {
    let mut command = Command::new(program);
    let Ok(output) = command.arg("--version").env_clear().env("ETCD_UNSUPPORTED_ARCH", "arm64").output()
    else {
        return false;
    };
    let output = String::from_utf8_lossy(&output.stdout);
    let stated =
        output.lines().find(|line| line.starts_with("Kubernetes") || line.starts_with("etcd Version"));
    let stated = stated.and_then(|line| line.split_whitespace().last()).unwrap_or_default();
    let rest = stated.trim_start_matches('v').strip_prefix(wanted);
    rest.is_some_and(|rest| !rest.starts_with(|next: char| next.is_ascii_digit()))
}
