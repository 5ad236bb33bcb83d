//! Child processes that a test starts, signals and leaves nothing of.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::{Instant, sleep};

use super::error::{Context, Error, Result};
use super::guard::Guardian;

/// A child process that cannot be left behind.
///
/// It is killed, with every descendant that stayed in its process group, when this value is dropped
/// or when the present process dies. Signals to a process that has exited do nothing.
#[derive(Debug)]
pub struct Process {
    program: String,
    child: Mutex<Child>,
    log: PathBuf,
    guardian: Guardian,
}

impl Process {
    /// Starts `command` with no input, appending its output and its errors to the file `log`.
    pub fn spawn(mut command: Command, log: impl Into<PathBuf>) -> Result<Self> {
        Self::start(&mut command, log.into())
    }

    /// Leaves `command` with the caller, to be started again.
    pub(super) fn start(command: &mut Command, log: PathBuf) -> Result<Self> {
        let program = command.get_program().display().to_string();
        let open_log = || {
            fs::File::options().create(true).append(true).open(&log).cannot(format!("open {}", log.display()))
        };
        // The guardian comes first, so that there is no moment at which the child is unguarded.
        let guardian = Guardian::spawn("kill -s KILL 0", &program)?;
        let child = command
            .stdin(Stdio::null())
            .stdout(open_log()?)
            .stderr(open_log()?)
            .process_group(guardian.group().as_raw_pid())
            .spawn()
            .cannot(format!("start {program}"))?;
        Ok(Self { program, child: Mutex::new(child), log, guardian })
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.child.lock().id()
    }

    /// Sends SIGKILL to the process and its group, and returns once the process is dead.
    pub fn kill(&self) {
        self.guardian.kill_group();
        let mut child = self.child.lock();
        // The process may have moved to a group of its own, where the signal above missed it.
        let _ = child.kill();
        let _ = child.wait();
    }

    /// Sends SIGTERM.
    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    /// Sends SIGINT, as Ctrl-C would.
    pub fn interrupt(&self) {
        self.signal(Signal::INT);
    }

    /// Sends SIGSTOP.
    pub fn pause(&self) {
        self.signal(Signal::STOP);
    }

    /// Sends SIGCONT.
    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    fn signal(&self, signal: Signal) {
        // The lock keeps the child unreaped, and so its id cannot have passed to another process.
        let mut child = self.child.lock();
        if let Ok(None) = child.try_wait() {
            let _ = kill_process(Pid::from_child(&child), signal);
        }
    }

    /// How the process ended, or `None` while it runs or is paused.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().ok().flatten()
    }

    /// Waits for the process to end. If it outlasts `limit`, the error quotes the end of its log.
    pub async fn wait(&self, limit: Duration) -> Result<ExitStatus> {
        let started = Instant::now();
        loop {
            if let Some(status) = self.exit_status() {
                return Ok(status);
            }
            if started.elapsed() >= limit {
                return Err(self.failure(&format!("is still running after {limit:?}")));
            }
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// The file that receives the output.
    pub fn log_path(&self) -> &Path {
        &self.log
    }

    /// The output so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Fails if the process has ended. The error quotes the end of its log.
    pub fn ensure_running(&self) -> Result<()> {
        self.exit_status().map_or(Ok(()), |status| Err(self.failure(&format!("ended ({status})"))))
    }

    /// An error that quotes the end of the log, which is about to be removed with its directory.
    pub(super) fn failure(&self, what_happened: &str) -> Error {
        let log = self.log();
        let lines: Vec<&str> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(20)..].join("\n");
        Error::new(format!("{} {what_happened}. Its last output:\n{tail}", self.program))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
