//! Being a parent: starting a process, ending it with all that descends from it, and reaping orphans.

use std::collections::HashSet;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, kill_process_group, waitpid};

use super::guard::Guard;
use crate::protocol::{Moment, millis, secs};

const LOOK_EVERY: Duration = millis(10);

/// How long to wait after SIGKILL. A process that is still there then is stuck in the kernel, and will run
/// none of its own code again.
const DYING: Duration = secs(1);

const MOST_LOOKS: usize = 8;

pub(super) struct Parent {
    guard: Option<Guard>,
    child: Option<Child>,
    has_told_group: bool,
    pub(super) visitors: Visitors,
}

/// The process groups of the exec probes under way. They are children of `wrap`, and no part of the operator.
#[derive(Clone, Default)]
pub(super) struct Visitors(Arc<Mutex<HashSet<i32>>>);

/// When this is dropped, what is left of its group is killed, and then reaped like any orphan.
pub(super) struct Visit {
    pub(super) child: tokio::process::Child,
    group: i32,
    visitors: Visitors,
}

impl Visitors {
    pub(super) fn start(&self, command: &mut tokio::process::Command) -> io::Result<Visit> {
        // Locked first, or a command that ends at once could be reaped as an orphan, and its exit code lost.
        let mut groups = self.0.lock();
        let child = command.process_group(0).spawn()?;
        let group = child.id().and_then(|id| id.try_into().ok()).unwrap_or_default();
        groups.insert(group);
        Ok(Visit { child, group, visitors: self.clone() })
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        Pid::from_raw(self.group).into_iter().for_each(|group| _ = kill_process_group(group, Signal::KILL));
        self.visitors.0.lock().remove(&self.group);
    }
}

/// A line of Linux's `/proc`.
struct Entry {
    pid: Pid,
    parent: i32,
    group: i32,
    is_zombie: bool,
    /// Processor time, in hundredths of a second.
    ticks: u64,
}

impl Parent {
    pub(super) fn new(temporary_dir: Option<&Path>) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        rustix::process::set_child_subreaper(Some(getpid()))?;
        let guard = Guard::start(temporary_dir)?;
        Ok(Self { guard, child: None, has_told_group: false, visitors: Visitors::default() })
    }

    pub(super) fn start(&mut self, command: &mut Command) -> io::Result<u32> {
        let child = self.child.insert(command.process_group(0).spawn()?);
        self.guard.iter_mut().for_each(|guard| guard.tell(Some(Pid::from_child(child))));
        Ok(child.id())
    }

    fn pid(&self) -> Option<Pid> {
        self.child.as_ref().map(Pid::from_child)
    }

    pub(super) fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.as_mut()?.try_wait().ok()?
    }

    pub(super) fn pass_on(&mut self, signal: Signal) {
        if let Some(pid) = self.pid().filter(|_| self.exit_status().is_none()) {
            let _ = kill_process(pid, signal);
        }
    }

    /// Whether the child has finished since it was passed SIGTERM. A shell that runs the operator
    /// without `exec` just dies of the signal. Its group then gets that, and is waited for.
    pub(super) fn has_finished(&mut self) -> bool {
        let (Some(group), Some(status)) = (self.pid(), self.exit_status()) else { return false };
        if status.signal() != Some(Signal::TERM.as_raw()) {
            return true;
        }
        if !std::mem::replace(&mut self.has_told_group, true) {
            let _ = kill_process_group(group, Signal::TERM);
        }
        self.descendants().iter().all(|it| it.is_zombie || it.group != group.as_raw_pid())
    }

    /// Sends SIGSTOP or SIGCONT to the child's group and to all that descends from the child. One outside the
    /// group may fork just before it gets the signal, so this looks again until it finds none that is new.
    pub(super) fn signal_all(&self, signal: Signal) {
        self.pid().into_iter().for_each(|group| _ = kill_process_group(group, signal));
        let mut reached = HashSet::new();
        for _ in 0..MOST_LOOKS {
            let mut new = self.descendants();
            new.retain(|it| reached.insert(it.pid));
            if new.is_empty() {
                break;
            }
            new.iter().for_each(|it| _ = kill_process(it.pid, signal));
        }
    }

    /// Asks the child's group to end, and at `kill_at` kills whatever is left of it or descends from it.
    /// Returns the child's exit code, as a shell would give it.
    pub(super) async fn end(&mut self, kill_at: Moment) -> u8 {
        let Some(group) = self.pid() else { return 0 };
        // With no time left, another replica may be at work, and a suspended process must not run again.
        if Moment::now() < kill_at {
            let _ = [Signal::TERM, Signal::CONT].map(|signal| kill_process_group(group, signal));
        }
        while Moment::now() < kill_at && self.is_anything_left() {
            tokio::time::sleep(LOOK_EVERY.min(kill_at.since(Moment::now()))).await;
        }
        let given_up_at = Moment::now() + DYING;
        let _ = kill_process_group(group, Signal::KILL);
        while self.is_anything_left() && Moment::now() < given_up_at {
            // An init program such as tini puts the real operator in a process group of its own, so every
            // descendant is killed by its id too.
            self.descendants().iter().for_each(|entry| _ = kill_process(entry.pid, Signal::KILL));
            tokio::time::sleep(LOOK_EVERY).await;
        }
        let code = self.exit_status().and_then(|it| it.code().or(it.signal().map(|signal| 128 + signal)));
        (self.child, self.has_told_group) = (None, false);
        self.guard.iter_mut().for_each(|guard| guard.tell(None));
        code.and_then(|code| code.try_into().ok()).unwrap_or(137)
    }

    fn is_anything_left(&mut self) -> bool {
        self.exit_status().is_none() || self.descendants().iter().any(|entry| !entry.is_zombie)
    }

    pub(super) fn reap_orphans(&self) {
        let is_orphan =
            |it: &&Entry| it.is_zombie && it.parent == getpid().as_raw_pid() && Some(it.pid) != self.pid();
        self.descendants()
            .iter()
            .filter(is_orphan)
            .for_each(|it| _ = waitpid(Some(it.pid), WaitOptions::NOHANG));
    }

    pub(super) fn processor_time(&self) -> Duration {
        millis(10 * self.descendants().iter().map(|entry| entry.ticks).sum::<u64>())
    }

    /// The operator and all that descends from it. The guard, probes and credential plugins are children of `wrap`
    /// too, and are left out. The plugins are told by being in our own process group.
    fn descendants(&self) -> Vec<Entry> {
        let files = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = files.filter_map(|file| file.file_name().to_str()?.parse::<u32>().ok());
        let mut others: Vec<_> =
            pids.filter_map(|pid| parse(&std::fs::read(format!("/proc/{pid}/stat")).ok()?)).collect();
        // Our group is 0 if its leader is outside this PID namespace, which rustix's `getpgrp` cannot return.
        let own_group = others.iter().find(|it| it.pid == getpid()).map_or(0, |it| it.group);
        let guard = self.guard.as_ref().map(Guard::pid);
        let visitors = self.visitors.0.lock().clone();
        others.retain(|it| it.group != own_group && Some(it.pid) != guard && !visitors.contains(&it.group));
        let (mut found, mut parents) = (Vec::new(), vec![getpid()]);
        while let Some(parent) = parents.pop() {
            for child in others.extract_if(.., |it| it.parent == parent.as_raw_pid()) {
                parents.push(child.pid);
                found.push(child);
            }
        }
        found
    }
}

fn parse(stat: &[u8]) -> Option<Entry> {
    let stat = String::from_utf8_lossy(stat);
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let ticks = |index: usize| fields.get(index)?.parse::<u64>().ok();
    Some(Entry {
        pid: Pid::from_raw(stat.split_once(' ')?.0.parse().ok()?)?,
        is_zombie: *fields.first()? == "Z",
        parent: fields.get(1)?.parse().ok()?,
        group: fields.get(2)?.parse().ok()?,
        ticks: ticks(11)? + ticks(12)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_s_name_cannot_pass_for_its_other_fields() {
        let entry = parse(b"42 (a) Z 7 7 \xff) S 1 40 40 0 -1 4194560 100 0 0 0 12 30 0 0 20 0").unwrap();
        let Entry { pid, parent, group, is_zombie, ticks } = entry;
        assert_eq!((pid.as_raw_pid(), parent, group, is_zombie, ticks), (42, 1, 40, false, 42));
    }
}
