//! Clean-up that does not depend on destructors running.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

use super::error::{Context, Result};

/// A shell that leads a process group of its own and blocks on a pipe from this process. The kernel
/// closes the pipe however this process dies, and the shell then runs its script.
///
/// Dropping the guardian kills its whole group instead.
#[derive(Debug)]
pub(super) struct Guardian(Child);

impl Guardian {
    /// `script` finds `argument` in `$1`, so that the shell never parses it.
    pub(super) fn spawn(script: &str, argument: impl AsRef<OsStr>) -> Result<Self> {
        // If this process dies while a member of the group is paused, the kernel sends the group SIGHUP. The
        // guardian is needed just then, so it ignores that signal.
        Command::new("/bin/sh")
            .args(["-c", &format!("trap '' HUP INT TERM; read -r _; {script}"), "dogwatch-guardian"])
            .arg(argument)
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map(Self)
            .cannot("start /bin/sh")
    }

    /// The id of the group. It cannot be reused before the guardian is dropped.
    pub(super) fn group(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    pub(super) fn kill_group(&self) {
        // The only possible failure is that the group is already dead.
        let _ = kill_process_group(self.group(), Signal::KILL);
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        self.kill_group();
        let _ = self.0.wait();
    }
}

/// A private temporary directory that does not outlive this process.
#[derive(Debug)]
pub(super) struct Scratch {
    dir: tempfile::TempDir,
    _guardian: Guardian,
}

impl Scratch {
    pub(super) fn new() -> Result<Self> {
        let dir = tempfile::Builder::new()
            .prefix("dogwatch-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir()
            .cannot("create a temporary directory")?;
        // Twice, because a server that is being killed at the same moment may still create a file.
        let guardian = Guardian::spawn(r#"rm -rf -- "$1"; sleep 1; rm -rf -- "$1""#, dir.path())?;
        Ok(Self { dir, _guardian: guardian })
    }

    pub(super) fn path(&self) -> &Path {
        self.dir.path()
    }

    /// Creates or replaces a file in one step, so that no reader sees half of it.
    pub(super) fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let (draft, path) = (self.path().join(format!("{name}.new")), self.path().join(name));
        fs::write(&draft, contents)
            .and_then(|()| fs::rename(&draft, &path))
            .cannot(format!("write {}", path.display()))?;
        Ok(path)
    }
}
