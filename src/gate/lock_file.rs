//! A file that one process locks for as long as it runs, and in which it notes when its writes run
//! out. Whoever locks it next knows that this process has ended, and how long to wait for its writes.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use crate::protocol::{Holder, Moment, millis};

/// After a reboot, or on another host, the noted time is on another clock and the lock proves nothing. So the
/// file names the boot, and counts only in that one.
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// A line has a boot, a file, a holder and a time. Anything longer is something else.
const LONGEST_LINE: u64 = 1024;

pub(crate) struct LockFile {
    file: File,
    /// The line without its time.
    head: String,
    noted: Moment,
}

/// A process that has ended, and from when no write of it can land.
pub(crate) type Former = (Holder, Moment);

impl LockFile {
    /// `None` if a running process has the lock.
    pub(crate) fn take(path: &Path, holder: &str) -> io::Result<Option<(Self, Option<Former>)>> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            other => other?,
        }
        // Someone may copy the file while its process runs, and the copy is unlocked. So the file names its own inode.
        let (boot, metadata) = (std::fs::read_to_string(BOOT_ID).unwrap_or_default(), file.metadata()?);
        let place = format!("{} {}:{} ", boot.trim(), metadata.dev(), metadata.ino());
        let mut found = Vec::new();
        (&file).take(LONGEST_LINE).read_to_end(&mut found)?;
        let former = read_line(&String::from_utf8_lossy(&found), &place).filter(|_| !boot.is_empty());

        file.set_len(0)?;
        let mut taken = Self { file, head: format!("{place}{holder}"), noted: Moment::default() };
        taken.write(Moment::default())?;
        Ok(Some((taken, former)))
    }

    /// Makes sure that the next process waits until `quiet_from`. If this fails, the caller must not send its write.
    pub(super) fn extend(&mut self, quiet_from: Moment) -> io::Result<()> {
        if quiet_from <= self.noted {
            return Ok(());
        }
        // Writes come in bursts. A slightly later time covers the next ones too, which then need not touch the file.
        self.write(quiet_from + millis(250)).or_else(|_| {
            // The disk may be full. The old time would be too early, so the file is emptied, and the next process
            // waits for the Leases to expire.
            self.head.clear();
            self.file.set_len(0)
        })
    }

    /// Takes back the wait for writes that have been answered.
    pub(super) fn shorten(&mut self, quiet_from: Moment, now: Moment) {
        if self.noted > now && self.noted > quiet_from + millis(250) {
            // If this fails, the longer wait stands.
            let _ = self.write(quiet_from);
        }
    }

    fn write(&mut self, quiet_from: Moment) -> io::Result<()> {
        let line = format!("{} {:020}\n", self.head, quiet_from.0.as_nanos().div_ceil(1_000_000));
        self.file.write_all_at(line.as_bytes(), 0)?;
        self.noted = quiet_from;
        Ok(())
    }
}

fn read_line(line: &str, place: &str) -> Option<Former> {
    let (holder, quiet_from) = line.strip_prefix(place)?.strip_suffix('\n')?.split_once(' ')?;
    Some((holder.into(), Moment(millis(quiet_from.parse().ok()?))))
}

#[cfg(test)]
#[cfg(all(target_os = "linux", feature = "testbed"))]
mod tests {
    use super::*;
    use crate::protocol::secs;

    fn former_in(path: &Path) -> Option<Former> {
        LockFile::take(path, "a_2").unwrap().unwrap().1
    }

    #[test]
    fn only_the_very_file_of_a_process_that_has_ended_names_it() {
        let directory = tempfile::tempdir().unwrap();
        let [path, copy] = ["ring.lock", "copy"].map(|name| directory.path().join(name));
        let (mut first, former) = LockFile::take(&path, "a_1").unwrap().unwrap();
        assert_eq!(former, None);
        first.extend(Moment(secs(100))).unwrap();
        assert!(LockFile::take(&path, "a_2").unwrap().is_none());
        std::fs::copy(&path, &copy).unwrap();
        assert_eq!(former_in(&copy), None);

        first.file.unlock().unwrap();
        assert_eq!(former_in(&path), Some(("a_1".into(), Moment(millis(100_250)))));
    }

    #[test]
    fn an_answered_write_is_not_waited_for() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("ring.lock");
        let (mut first, _) = LockFile::take(&path, "a_1").unwrap().unwrap();
        first.extend(Moment(secs(100))).unwrap();
        first.shorten(Moment(secs(97)), Moment(secs(95)));
        first.file.unlock().unwrap();
        assert_eq!(former_in(&path), Some(("a_1".into(), Moment(secs(97)))));
    }

    #[test]
    fn a_line_of_another_boot_or_a_damaged_one_names_nobody() {
        assert!(read_line("boot 1:2 a_1 7\n", "boot 1:2 ").is_some());
        for line in ["", "other 1:2 a_1 7\n", "boot 1:2 a_1 7", "boot 1:2 a_1\n", "boot 1:2 a_1 -7\n"] {
            assert_eq!(read_line(line, "boot 1:2 "), None, "{line:?}");
        }
    }
}
