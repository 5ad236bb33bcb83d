//! Finding etcd and kube-apiserver, and installing them when they are missing.

mod envtest;
mod packages;
#[cfg(test)]
mod tests;
mod version;

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fmt, io};

pub(super) use version::Versions;

use self::version::is_version;
use super::error::{Context, Error, Result};

/// A step of [starting a control plane](super::ControlPlaneBuilder::on_progress). It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// Another process or test is filling the cache.
    WaitingForInstaller,
    /// A package manager is at work. Repeated every few seconds.
    #[non_exhaustive]
    Installing {
        /// `micromamba`, `mamba`, `conda` or `apt-get`.
        tool: &'static str,
        /// How long it has run.
        elapsed: Duration,
    },
    /// The envtest archive is arriving. Repeated every few megabytes.
    #[non_exhaustive]
    Downloading {
        /// Bytes so far.
        received: u64,
        /// Bytes in all, if the server said.
        total: Option<u64>,
    },
    /// The programs are there and are being started.
    Starting,
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WaitingForInstaller => write!(f, "waiting for another installation of the control plane"),
            Self::Installing { tool, elapsed } => {
                write!(f, "installing etcd and kube-apiserver with {tool}, once ({} s)", elapsed.as_secs())
            }
            Self::Downloading { received, total } => {
                let total = total.map(|total| format!(" of {}", total / 1_000_000)).unwrap_or_default();
                write!(f, "downloading etcd and kube-apiserver, once ({}{total} MB)", received / 1_000_000)
            }
            Self::Starting => write!(f, "starting etcd and kube-apiserver"),
        }
    }
}

type Report<'a> = &'a (dyn Fn(Progress) + Send + Sync);

#[derive(Debug, PartialEq)]
pub(super) struct Binaries {
    pub(super) etcd: PathBuf,
    pub(super) api_server: PathBuf,
}

impl Binaries {
    fn find(dirs: &[PathBuf]) -> Option<Self> {
        Some(Self { etcd: which(dirs, "etcd")?, api_server: which(dirs, "kube-apiserver")? })
    }
}

/// The path is absolute, because the servers run in another directory.
fn which(dirs: &[PathBuf], program: &str) -> Option<PathBuf> {
    let is_executable = |file: fs::Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
    let found =
        dirs.iter().map(|dir| dir.join(program)).find(|path| path.metadata().is_ok_and(is_executable));
    std::path::absolute(found?).ok()
}

/// The places that the programs can come from, in order of preference.
pub(super) struct Sources {
    assets: Option<PathBuf>,
    path: Vec<PathBuf>,
    cache: Option<PathBuf>,
    archive: Option<envtest::Archive>,
}

impl Sources {
    pub(super) fn from_env() -> Self {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let cache = variable("XDG_CACHE_HOME")
            .filter(|dir| dir.is_absolute())
            .or_else(|| Some(env::home_dir()?.join(".cache")));
        Self {
            assets: variable("KUBEBUILDER_ASSETS"),
            path: variable("PATH").map(|path| env::split_paths(&path).collect()).unwrap_or_default(),
            cache: cache.map(|dir| dir.join("dogwatch")),
            archive: envtest::Archive::for_this_platform(),
        }
    }

    pub(super) async fn find_or_install(&self, report: Report<'_>) -> Result<Binaries> {
        if let Some(assets) = &self.assets {
            return Binaries::find(std::slice::from_ref(assets)).ok_or_else(|| {
                let dir = assets.display();
                Error::new(format!(
                    "KUBEBUILDER_ASSETS is {dir}, which does not hold both etcd and kube-apiserver"
                ))
            });
        }
        if let Some(binaries) = Binaries::find(&self.path) {
            return Ok(binaries);
        }
        let installed = async {
            let [conda, envtest] = [self.slot(packages::CONDA_DIRECTORY)?, self.slot(envtest::DIRECTORY)?];
            let cached =
                || [&conda, &envtest].into_iter().find_map(|slot| Binaries::find(&[slot.programs()?]));
            let install = async {
                // conda-forge lacks these packages for some platforms, so a failure there is not the end.
                let first = match conda.fill(self.install_from_conda(&conda.0, report), cached).await {
                    Ok(binaries) => return Ok(binaries),
                    Err(error) => error,
                };
                let second = envtest.fill(self.install_archive(&envtest.0, report), cached).await;
                second.map_err(|second| Error::new(format!("{first}\n- {second}")))
            };
            self.cached_or(cached, install, report).await
        };
        let advice = "put them on PATH, or name their directory in KUBEBUILDER_ASSETS";
        let explain =
            |cause| Error::new(format!("cannot install etcd and kube-apiserver; {advice}\n- {cause}"));
        installed.await.map_err(explain)
    }

    /// conda-forge's etcd ends at 3.4.16. On that the API server serves no streaming lists, and no
    /// consistent reads from its cache, unlike any current cluster. So a later one takes its place, if
    /// Debian or the envtest archive has one for this system.
    async fn install_from_conda(&self, prefix: &Path, report: Report<'_>) -> Result<()> {
        packages::conda(&self.path, prefix, &packages::CONDA_PACKAGES, report).await?;
        let (etcd, later) = (prefix.join("bin/etcd"), prefix.join("later"));
        if is_version(&etcd, "3.4")
            && (packages::debian_etcd(&self.path, &later, report).await.is_ok()
                || self.install_archive(&later, report).await.is_ok())
        {
            fs::rename(later.join("bin/etcd"), &etcd).cannot(format!("replace {}", etcd.display()))?;
        }
        Slot(later).clear()
    }

    async fn install_archive(&self, prefix: &Path, report: Report<'_>) -> Result<()> {
        let archive =
            self.archive.as_ref().ok_or_else(|| Error::new("there is no envtest archive for this platform"));
        archive?.install(prefix, report).await
    }

    fn slot(&self, name: &str) -> Result<Slot> {
        let cache =
            self.cache.as_ref().ok_or_else(|| Error::new("neither XDG_CACHE_HOME nor HOME is set"))?;
        Ok(Slot(cache.join(name)))
    }

    /// Tests that start together all find the cache empty. One installs, and the others wait and look again.
    async fn cached_or<T>(
        &self,
        cached: impl Fn() -> Option<T>,
        install: impl Future<Output = Result<T>>,
        report: Report<'_>,
    ) -> Result<T> {
        if let Some(found) = cached() {
            return Ok(found);
        }
        let _lock = lock(&self.slot("")?.0, report).await?;
        match cached() {
            Some(installed_meanwhile) => Ok(installed_meanwhile),
            None => install.await,
        }
    }
}

/// A directory in the cache. A conda environment cannot be moved into place, so a marker tells a
/// finished installation from an interrupted one.
struct Slot(PathBuf);

impl Slot {
    const MARKER: &str = ".complete";

    fn programs(&self) -> Option<PathBuf> {
        self.0.join(Self::MARKER).exists().then(|| self.0.join("bin"))
    }

    async fn fill<T>(
        &self,
        install: impl Future<Output = Result<()>>,
        find: impl Fn() -> Option<T>,
    ) -> Result<T> {
        self.clear()?;
        let filled = install.await.and_then(|()| {
            fs::write(self.0.join(Self::MARKER), "").cannot(format!("write to {}", self.0.display()))?;
            find().ok_or_else(|| Error::new("the installation lacks etcd or kube-apiserver"))
        });
        if filled.is_err() {
            self.clear()?;
        }
        filled
    }

    fn clear(&self) -> Result<()> {
        match fs::remove_dir_all(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other.cannot(format!("remove {}", self.0.display())),
        }
    }
}

/// Waits for the right to install. The holder's steps have deadlines, and its death frees the lock.
async fn lock(cache: &Path, report: Report<'_>) -> Result<File> {
    let path = cache.join("install.lock");
    let action = format!("lock {}", path.display());
    let file = fs::create_dir_all(cache).and_then(|()| File::create(&path)).cannot(&action)?;
    let mut reported = false;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error).cannot(&action),
            Err(TryLockError::WouldBlock) if reported => tokio::time::sleep(Duration::from_millis(200)).await,
            Err(TryLockError::WouldBlock) => {
                report(Progress::WaitingForInstaller);
                reported = true;
            }
        }
    }
}
