//! The control plane from the Kubernetes project's envtest archive.

use std::env::consts::{ARCH, OS};
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use sha2::{Digest, Sha512};

use super::{Progress, Report};
use crate::testbed::error::{Context, Error, Result};

pub(super) const DIRECTORY: &str = "envtest-1.34.1";
pub(super) const VERSION: &str = "1.34.1";
const RELEASE: &str = "https://github.com/kubernetes-sigs/controller-tools/releases/download/envtest-v1.34.1";
const PROGRAMS: [&str; 3] = ["etcd", "kube-apiserver", "kubectl"];
const REPORT_EVERY: u64 = 5_000_000;
/// Many times the real size. It keeps a broken server from filling the disk.
const MAX_SIZE: u64 = 1 << 30;

pub(super) struct Archive {
    pub(super) url: String,
    pub(super) sha512: String,
}

impl Archive {
    /// The checksums are those of envtest-releases.yaml in kubernetes-sigs/controller-tools.
    pub(super) fn for_this_platform() -> Option<Self> {
        let (platform, sha512) = match (OS, ARCH) {
            ("linux", "x86_64") => (
                "linux-amd64",
                "c5e7c237ae18a8c65d0df1214b864ecd19aa9ff4f1383dbd477c202546d778c0f74efe15750ec38f57d8de26ba17cd62f404446cdd3c975399a5d4589de35cdd",
            ),
            ("linux", "aarch64") => (
                "linux-arm64",
                "bf13d2456183e66d084e28e1c9eed6a408fb77a06d8d1fd0461a7d9bc0c90b63d29ea67870b28f80d1f992acb026007d6f43987753c859c81d6a78bc1ca2c903",
            ),
            ("macos", "x86_64") => (
                "darwin-amd64",
                "d9e0464dc1708c36ab41147b5e364c8b8e201eafc14c299dcbe58ebeaa82c651b8e834647167a951ded8c6d08c616aadbae1673a54743f9c8fa15a278c78c0c0",
            ),
            ("macos", "aarch64") => (
                "darwin-arm64",
                "43d7c10b74100d20044df7c73be03e26f8243a9cb7c1d3035e581ee7bb0c7ffcaf759b9e182186b5bb2f47d1608835414ca443181a02d9ecb6c9cf04b43e3809",
            ),
            _ => return None,
        };
        Some(Self { url: format!("{RELEASE}/envtest-v1.34.1-{platform}.tar.gz"), sha512: sha512.to_owned() })
    }

    pub(super) async fn install(&self, prefix: &Path, report: Report<'_>) -> Result<()> {
        let bin = prefix.join("bin");
        let action = format!("unpack {} into {}", self.url, bin.display());
        // The download may be interrupted. Its file has no name, so nothing is then left behind.
        let mut file =
            fs::create_dir_all(&bin).and_then(|()| tempfile::tempfile_in(prefix)).cannot(&action)?;
        self.download(&mut file, report).await?;
        tokio::task::spawn_blocking(move || unpack(file, &bin)).await.cannot(&action)?.cannot(&action)
    }

    async fn download(&self, file: &mut File, report: Report<'_>) -> Result<()> {
        let action = format!("download {}", self.url);
        crate::client::crypto::install_crypto();
        let client = reqwest::Client::builder();
        #[cfg(test)]
        let client = client.no_proxy();
        let client = client
            .connect_timeout(Duration::from_secs(30))
            .read_timeout(Duration::from_secs(60))
            .timeout(Duration::from_secs(30 * 60))
            .build()
            .cannot(&action)?;
        report(Progress::Downloading { received: 0, total: None });
        let response = client.get(&self.url).send().await;
        let mut response = response.and_then(reqwest::Response::error_for_status).cannot(&action)?;

        let (total, mut received, mut digest) = (response.content_length(), 0, Sha512::new());
        while let Some(chunk) = response.chunk().await.cannot(&action)? {
            let before = received;
            received += chunk.len() as u64;
            if received > MAX_SIZE {
                return Err(Error::new(format!("cannot {action}: it is larger than {MAX_SIZE} bytes")));
            }
            digest.update(&chunk);
            file.write_all(&chunk).cannot(&action)?;
            if before / REPORT_EVERY != received / REPORT_EVERY || Some(received) == total {
                report(Progress::Downloading { received, total });
            }
        }
        let actual = crate::objects::names::hex(digest.finalize());
        if actual != self.sha512 {
            return Err(Error::new(format!("{} has the SHA-512 {actual}, not {}", self.url, self.sha512)));
        }
        Ok(())
    }
}

/// Copies the known programs out. No path from the archive is ever used as a destination.
fn unpack(mut file: File, bin: &Path) -> io::Result<()> {
    file.rewind()?;
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(file)).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        if let Some(program) = PROGRAMS.into_iter().find(|program| path.ends_with(program)) {
            let mut target =
                File::options().write(true).create_new(true).mode(0o755).open(bin.join(program))?;
            io::copy(&mut entry, &mut target)?;
        }
    }
    Ok(())
}
