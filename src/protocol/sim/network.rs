//! What the network and the server do to Lease requests.

use std::time::Duration;

use super::script::Harm;
use super::world::{Event, Input, World};
use crate::protocol::{RequestError, Wait, Write, millis, secs};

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

    /// Sends a poll, or a write.
    pub(super) fn send(&mut self, id: usize, write: Option<Write>, wait: Wait) {
        let (replica, sent) = (self.processes[id].replica, self.processes[id].local(self.now));
        let lease = write.as_ref().map(|write| write.id.clone());
        let report = |world: &mut Self, after: Duration, error: RequestError| {
            let input = match &lease {
                Some(lease) => Input::Written(lease.clone(), sent, Err(error)),
                None => Input::Polled(sent, Err(error)),
            };
            world.schedule(world.now + after, Event::To(id, input));
        };
        let (mut there, mut back) = self.delays(replica, write.is_some());
        if self.suffers_now(replica, &Harm::Outage) {
            return report(self, there.min(wait.timeout), RequestError::Failed);
        }
        if self.is_throttled(replica) {
            return report(self, (there + back).min(wait.timeout), RequestError::Throttled(RETRY_AFTER));
        }
        // The server stops working on a request when its time is up.
        let mut arrives = there < wait.deadline
            && !self.suffers_now(replica, &Harm::Partition)
            && !self.has_lost_etcd(replica, self.processes[id].connected_at);
        if self.suffers_now(replica, &Harm::BadNetwork) {
            match self.rng.u8(..6) {
                0 => arrives = false,
                1 => there = millis(self.rng.u64(..8000)),
                2 => back = millis(self.rng.u64(..4000)),
                _ => {}
            }
        }
        let takes = if arrives { there + back } else { Duration::MAX };
        if takes >= wait.timeout && wait.deadline > wait.timeout {
            report(self, wait.timeout, RequestError::Overdue);
        }
        if takes >= wait.deadline {
            report(self, wait.deadline, RequestError::Failed);
        }
        if arrives {
            let answer_takes = (takes < wait.deadline).then_some(back);
            self.schedule(self.now + there, Event::Arrive { process: id, sent, write, answer_takes });
        }
    }
}
