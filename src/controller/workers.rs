//! Who may have a controller's workers. Pure.
//!
//! A webhook can hang in some namespaces. Each reconcile there keeps a worker for many seconds, fails, and
//! is retried, and all other namespaces would wait behind those. More workers would not help: each hanging
//! write also keeps one of the few dozen seats that the API server has for ServiceAccounts.
//!
//! So a namespace whose reconcile has failed slowly is *troubled*. Troubled namespaces, and objects that keep
//! failing, together get three quarters of the workers at most. When a hang begins, no namespace is known to
//! be troubled yet. If all workers are then stuck while another namespace waits, their writes are *preempted*:
//! given up, so that they fail now and not at their deadline. No write of a troubled namespace is preempted,
//! so one that is merely slow gets through at its next try.

use std::collections::HashMap;
use std::time::Duration;

use crate::feed::Key;
use crate::protocol::{Moment, millis, secs};

/// While the API server works, some worker becomes free within this time unless all are stuck.
const STUCK_AFTER: Duration = millis(250);

/// A namespace with no further slow failure is troubled for this long, unless a quick write shows sooner
/// that the hang is over.
const TROUBLED_FOR: Duration = secs(300);

#[derive(Default)]
pub(super) struct Workers {
    concurrency: usize,
    /// Whether each counts against the share of troubled work.
    running: HashMap<Key, bool>,
    running_troubled: usize,
    /// The troubled namespaces, each with the time of its last slow failure.
    troubled: HashMap<String, Moment>,
    /// When a reconcile last started, or writes were last preempted.
    moved_at: Moment,
}

/// How a reconcile went.
pub(super) struct Ending {
    pub(super) has_succeeded: bool,
    pub(super) has_written: bool,
    pub(super) was_slow: bool,
}

impl Workers {
    pub(super) fn new(concurrency: usize) -> Self {
        Self { concurrency, ..Self::default() }
    }

    pub(super) fn has_room(&self) -> bool {
        self.running.len() < self.concurrency
    }

    pub(super) fn has_room_for_troubled(&self) -> bool {
        self.running_troubled < (self.concurrency * 3 / 4).max(1)
    }

    pub(super) fn must_wait(&self, home: &str) -> bool {
        !self.has_room_for_troubled() && self.troubled.contains_key(home)
    }

    /// Whether nothing is known against `home`: it is not troubled, and has none of the stuck workers.
    pub(super) fn is_bystander(&self, home: &str) -> bool {
        !self.troubled.contains_key(home) && self.running.keys().all(|key| key.home() != home)
    }

    pub(super) fn start(&mut self, key: Key, keeps_failing: bool, now: Moment) {
        let is_troubled = keeps_failing || self.troubled.contains_key(key.home());
        self.running_troubled += usize::from(is_troubled);
        self.running.insert(key, is_troubled);
        self.moved_at = now;
    }

    /// Returns whether troubled namespaces that had to wait may now have a turn.
    pub(super) fn finish(&mut self, key: &Key, ending: &Ending, now: Moment) -> bool {
        let had_room = self.has_room_for_troubled();
        self.running_troubled -= usize::from(self.running.remove(key) == Some(true));
        match ending {
            Ending { has_succeeded: false, was_slow: true, .. } => {
                _ = self.troubled.insert(key.home().into(), now)
            }
            Ending { has_succeeded: true, has_written: true, was_slow: false } => {
                _ = self.troubled.remove(key.home())
            }
            _ => {}
        }
        !had_room
    }

    pub(super) fn forget_old_trouble(&mut self, now: Moment) {
        self.troubled.retain(|_, at| now.since(*at) < TROUBLED_FOR);
    }

    /// When the workers count as stuck, unless one is free before. With a single worker none could be kept
    /// free for other namespaces, so preempting would gain nothing.
    pub(super) fn stuck_at(&self) -> Option<Moment> {
        (!self.has_room() && self.concurrency > 1).then(|| self.moved_at + STUCK_AFTER)
    }

    /// The reconciles whose writes may be preempted. The workers count as stuck again only after a while.
    pub(super) fn preemptible(&mut self, now: Moment) -> Vec<Key> {
        self.moved_at = now;
        self.running.iter().filter(|&(_, &is_troubled)| !is_troubled).map(|(key, _)| key.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Moment = Moment(secs(100));

    #[test]
    fn namespaces_that_fail_slowly_leave_a_quarter_of_the_workers_and_are_not_preempted_again() {
        let (mut workers, keys) = (Workers::new(4), ["a", "b", "c", "d"].map(|home| Key::new(home, "x")));
        keys.iter().for_each(|key| workers.start(key.clone(), false, NOW));
        assert_eq!((workers.stuck_at(), workers.preemptible(NOW).len()), (Some(NOW + STUCK_AFTER), 4));
        assert!(workers.is_bystander("other") && !workers.is_bystander("a"));

        let failed_slowly = Ending { has_succeeded: false, has_written: false, was_slow: true };
        keys.iter().for_each(|key| _ = workers.finish(key, &failed_slowly, NOW));
        keys[..3].iter().for_each(|key| workers.start(key.clone(), false, NOW));
        assert!(workers.must_wait("d") && !workers.must_wait("other") && workers.has_room());
        assert_eq!(workers.preemptible(NOW), []);

        let wrote_quickly = Ending { has_succeeded: true, has_written: true, was_slow: false };
        assert!(workers.finish(&keys[0], &wrote_quickly, NOW));
        assert!(workers.is_bystander("a") && !workers.is_bystander("d"));
        workers.forget_old_trouble(NOW + TROUBLED_FOR);
        assert!(workers.is_bystander("d"));
    }
}
