//! What the network and the server do to Lease requests.

use std::time::Duration;

use super::process::LeaseWatch;
use super::script::{Harm, Time};
use super::world::{Event, Input, World};
use crate::protocol::{RequestError, Revision, Wait, Write, millis, secs};

pub(super) const RETRY_AFTER: Duration = secs(4);

impl World {
    pub(super) fn latency(&mut self) -> Duration {
        millis(if self.script.has_jitter { self.rng.u64(1..25) } else { 10 })
    }

    /// How long a request of `replica` takes to arrive, and its answer to come back.
    pub(super) fn delays(&mut self, replica: usize, is_write: bool) -> (Duration, Duration) {
        let (mut there, mut back) = (self.latency(), self.latency());
        for harm in self.harms(replica) {
            match *harm {
                Harm::Slow { request, reply } => (there, back) = (there + request, back + reply),
                Harm::Webhook(hang) if is_write => there += hang,
                _ => {}
            }
        }
        (there, back)
    }

    pub(super) fn is_throttled(&mut self, replica: usize) -> bool {
        self.suffers_now(replica, &Harm::Throttled) && (!self.script.has_jitter || self.rng.u8(..10) < 3)
    }

    /// Sends a LIST, or a write.
    pub(super) fn send(&mut self, id: usize, write: Option<Write>, wait: Wait) {
        let (replica, sent) = (self.processes[id].replica, self.processes[id].local(self.now));
        let lease = write.as_ref().map(|write| write.id.clone());
        let report = |world: &mut Self, after: Duration, error: RequestError| {
            let input = match &lease {
                Some(lease) => Input::Written(lease.clone(), sent, Err(error)),
                None => Input::LeasesListed(sent, Err(error)),
            };
            world.schedule(world.now + after, Event::To(id, input));
        };
        let (mut there, mut back) = self.delays(replica, write.is_some());
        if self.suffers_now(replica, &Harm::Outage) {
            return report(self, there.min(wait.deadline), RequestError::Failed);
        }
        if self.is_throttled(replica) {
            return report(self, (there + back).min(wait.deadline), RequestError::Throttled(RETRY_AFTER));
        }
        let mut arrives = there < wait.deadline
            && !self.suffers_now(replica, &Harm::Partition)
            && !self.has_lost_etcd(
                replica,
                if wait.is_second_try { self.now } else { self.processes[id].connected_at },
            );
        if self.suffers_now(replica, &Harm::BadNetwork) {
            match self.rng.u8(..6) {
                0 => arrives = false,
                1 => there = millis(self.rng.u64(..8000)),
                2 => back = millis(self.rng.u64(..4000)),
                _ => {}
            }
        }
        let takes = if arrives { there + back } else { Duration::MAX };
        if takes >= wait.deadline {
            report(self, wait.deadline, RequestError::Failed);
        }
        if arrives {
            if wait.is_second_try {
                self.processes[id].connected_at = self.now;
            }
            let answer_takes = (takes < wait.deadline).then_some(back);
            self.schedule(self.now + there, Event::Arrive { process: id, sent, write, answer_takes });
        }
    }

    pub(super) fn watch_leases(&mut self, id: usize, from: Revision) {
        let (replica, serial) = (self.processes[id].replica, self.next_serial());
        let (there, back) = self.delays(replica, false);
        let is_refused =
            self.suffers_now(replica, &Harm::Outage) || self.suffers_now(replica, &Harm::LeasesUnwatchable);
        let answered = self.now + there + back;
        self.processes[id].lease_watch =
            Some(LeaseWatch { serial, opened: self.now, sent: from, busy_until: answered, is_refused });
        self.schedule(
            answered,
            if is_refused { Event::To(id, Input::LeaseEvent(serial, None)) } else { Event::Look },
        );
        self.tell_watches();
    }

    /// Sends each watch of the Leases the changes that it has not had.
    pub(super) fn tell_watches(&mut self) {
        for id in 0..self.processes.len() {
            let (replica, is_alive) = (self.processes[id].replica, self.processes[id].is_alive);
            let Some(mut watch) = self.processes[id].lease_watch.filter(|it| is_alive && !it.is_refused)
            else {
                continue;
            };
            if self.is_cut(replica, watch.opened, false) || self.has_lost_etcd(replica, watch.opened) {
                continue;
            }
            while let Some((_, lease, stored)) = self.store.log.get(watch.sent as usize).cloned() {
                let (_, back) = self.delays(replica, false);
                (watch.sent, watch.busy_until) =
                    (watch.sent + 1, watch.busy_until.max(self.now + back + self.lag(replica)));
                self.schedule(
                    watch.busy_until,
                    Event::To(id, Input::LeaseEvent(watch.serial, Some((lease, stored, watch.sent)))),
                );
            }
            self.processes[id].lease_watch = Some(watch);
        }
    }

    /// Whether a watch that `replica` opened at `opened` has gone silent.
    pub(super) fn is_cut(&self, replica: usize, opened: Time, is_feed: bool) -> bool {
        let is_kind =
            |harm: &Harm| *harm == Harm::ConnectionsLost || (is_feed && *harm == Harm::OpenWatchesStuck);
        let mut instants = self.script.faults.iter().filter(|fault| is_kind(&fault.harm));
        self.suffers(replica, opened, |harm| *harm == Harm::Partition).is_some()
            || instants.any(|it| {
                it.victim.is_none_or(|victim| victim == replica) && (opened..=self.now).contains(&it.from)
            })
    }
}
