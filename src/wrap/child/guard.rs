//! If `wrap` gets SIGKILL, the operator would run on without a Lease. So a second, idle process waits on a
//! pipe from `wrap`. The kernel closes that pipe however `wrap` ends, and the guard then kills the
//! operator.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

/// The command of this program that must call [`guard`], with its argument if it has one.
pub const GUARD_COMMAND: &str = "wrap-guard";

/// Reads the id of the operator's process group from stdin, one line each time it changes. At the end of
/// the input it kills the last group, and removes the credentials in `dir`.
pub fn guard(dir: Option<&Path>) {
    let last = io::stdin().lines().map_while(Result::ok).last();
    if let Some(group) = last.and_then(|line| line.parse().ok()).filter(|&it| it > 1).and_then(Pid::from_raw)
    {
        let _ = kill_process_group(group, Signal::KILL);
    }
    if let Some(dir) = dir {
        let _ = ["kubeconfig", "ca.crt", "namespace"].map(|name| std::fs::remove_file(dir.join(name)));
        let _ = std::fs::remove_dir(dir);
    }
}

pub(super) struct Guard(Child);

impl Guard {
    /// `None` if `wrap` is the first process of a container. The kernel then kills all the others when it
    /// ends.
    pub(super) fn start(temporary_dir: Option<&Path>) -> io::Result<Option<Self>> {
        if std::process::id() == 1 {
            return Ok(None);
        }
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(GUARD_COMMAND).args(temporary_dir).process_group(0);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map(|it| Some(Self(it)))
    }

    pub(super) fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    pub(super) fn tell(&mut self, group: Option<Pid>) {
        let line = format!("{}\n", Pid::as_raw(group));
        if let Some(Err(error)) = self.0.stdin.as_mut().map(|pipe| pipe.write_all(line.as_bytes())) {
            tracing::warn!(%error, "the guard process has ended: the operator would outlive a SIGKILL of this one");
            self.0.stdin = None;
        }
    }
}
