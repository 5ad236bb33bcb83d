//! Counts a replica's crashes in its state directory.
//!
//! The kubelet waits up to five minutes before it restarts a container. The member Lease of the last
//! process is long gone by then, so only a file can tell the next one that it is in a crash loop. The file
//! holds the count that applies if the running process crashes too, and a clean exit removes it.

use std::path::PathBuf;

use crate::protocol::CRASHES_FORGOTTEN_AFTER;

pub(super) struct CrashFile(PathBuf);

impl CrashFile {
    /// Also returns how many processes have crashed in a row before this one.
    pub(super) fn open(path: PathBuf) -> std::io::Result<(Self, u8)> {
        let crashes = std::fs::read_to_string(&path).ok().and_then(|text| text.parse().ok()).unwrap_or(0_u8);
        std::fs::write(&path, crashes.saturating_add(1).to_string())?;
        Ok((Self(path), crashes))
    }

    /// Never ends. A process that has run for a long time is no part of a loop, so its crash would be the first.
    pub(super) async fn forget_in_time(&self) {
        tokio::time::sleep(CRASHES_FORGOTTEN_AFTER).await;
        let _ = std::fs::write(&self.0, "1");
        std::future::pending().await
    }

    pub(super) fn note_clean_exit(self) {
        let _ = std::fs::remove_file(self.0);
    }
}
