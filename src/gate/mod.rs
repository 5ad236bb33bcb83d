//! The write gate: no write is sent without a tenure and a permit, and no shard is released while a write
//! may still land.

pub(crate) mod call;
pub(crate) mod call_span;
mod client;
mod deadlines;
mod lock_file;
mod pass;
mod queueing;
mod rights;
mod routes;
mod slow_writes;
mod target;
mod tenure;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

pub(crate) use self::client::GatedClient;
pub(crate) use self::lock_file::LockFile;
pub(crate) use self::pass::{MOST_REMEMBERED, Pass, Refused, Written, slow_after};
pub(crate) use self::rights::{PROBE, Rights};
pub(crate) use self::target::Target;
pub use self::tenure::{NotOwner, Tenure};
use crate::protocol::{CatchUp, Moment, Shard, margin};

pub(crate) struct Gate {
    /// No controller is sharded, so a write from outside any reconcile belongs to the one unsharded tenure.
    pub(crate) is_all_unsharded: AtomicBool,
    /// What has been written. A successor waits until its watches have shown that.
    pub(crate) written: Mutex<CatchUp>,
    period: Duration,
    shards: Mutex<BTreeMap<Shard, ShardGate>>,
    /// The spans of the writes that have yet to be sent, which the permit must cover.
    wanted: Mutex<Vec<Duration>>,
    renewed: Notify,
    /// To avoid a deadlock, whoever needs both locks takes `shards` first.
    lock_file: Mutex<Option<LockFile>>,
}

#[derive(Default)]
struct ShardGate {
    tenure: Option<Tenure>,
    /// The deadlines of the writes under way.
    in_flight: Vec<Moment>,
    /// The latest deadline of a write that ended without a clear answer.
    unanswered_until: Option<Moment>,
}

/// From when a write with this deadline cannot be stored any more.
fn end_of(deadline: Moment) -> Moment {
    deadline + margin(deadline.since(Moment::now()))
}

impl ShardGate {
    fn writes_end(&self) -> Moment {
        self.in_flight.iter().copied().max().max(self.unanswered_until).map(end_of).unwrap_or_default()
    }
}

/// A write that needs a permit. Dropping this takes its span out of [`Gate::wanted`].
struct Wanted(Arc<Gate>, Duration);

/// Leave to send one write. Unless it is settled, the write counts as possibly still under way until its deadline.
struct Admission {
    gate: Arc<Gate>,
    shard: Shard,
    resource: String,
    deadline: Moment,
    is_settled: bool,
}

impl Gate {
    pub(crate) fn new(period: Duration) -> Self {
        let (is_all_unsharded, written, shards, wanted, renewed, lock_file) = Default::default();
        Self { is_all_unsharded, written, period, shards, wanted, renewed, lock_file }
    }

    /// From now on every write is noted in `lock_file` before it is sent.
    pub(crate) fn note_writes_in(&self, lock_file: LockFile) {
        *self.lock_file.lock() = Some(lock_file);
    }

    /// Takes the writes that have been answered out of the lock file.
    pub(crate) fn tidy_lock_file(&self, now: Moment) {
        let shards = self.shards.lock();
        if let Some(lock_file) = &mut *self.lock_file.lock() {
            lock_file.shorten(shards.values().map(ShardGate::writes_end).max().unwrap_or_default(), now);
        }
    }

    /// Opens the shard's gate until `valid_until`, or shuts it. Returns whether a tenure began or
    /// ended. `takeover` gives the trace that a new tenure's first reconcile belongs to.
    pub(crate) fn set(
        &self,
        shard: Shard,
        valid_until: Option<Moment>,
        permit_until: Moment,
        takeover: impl FnOnce() -> Option<String>,
    ) -> bool {
        let mut shards = self.shards.lock();
        let (tenure, now) = (&mut shards.entry(shard).or_default().tenure, Moment::now());
        let ended = tenure.take_if(|tenure| !valid_until.is_some_and(|until| tenure.adjust(until)));
        ended.iter().for_each(Tenure::end);
        let begins = valid_until.filter(|&until| tenure.is_none() && now < until);
        if let Some(valid_until) = begins {
            *tenure =
                Some(Tenure::begin(shard, valid_until, takeover().map(|trace| (trace, now + self.period))));
        }
        if let Some(tenure) = tenure.as_ref().filter(|tenure| tenure.permit_until() != permit_until) {
            tenure.set_permit(permit_until);
            self.renewed.notify_waiters();
        }
        ended.is_some() || begins.is_some()
    }

    pub(crate) fn shut_all(&self) {
        self.shards.lock().values_mut().filter_map(|gate| gate.tenure.take()).for_each(|tenure| tenure.end());
    }

    pub(crate) fn tenure(&self, shard: Shard) -> Option<Tenure> {
        self.shards.lock().get(&shard)?.tenure.clone().filter(Tenure::is_valid)
    }

    pub(crate) fn held(&self) -> Vec<Shard> {
        let shards = self.shards.lock();
        let tenures = shards.values().filter_map(|gate| gate.tenure.as_ref());
        tenures.filter(|it| it.is_valid()).map(Tenure::shard).collect()
    }

    /// From when nothing that was sent can land any more. `None` while more may be sent.
    pub(crate) fn quiet_from(&self, shard: Shard) -> Option<Moment> {
        let shards = self.shards.lock();
        let Some(gate) = shards.get(&shard) else { return Some(Moment::default()) };
        gate.tenure.is_none().then(|| gate.writes_end())
    }

    /// From when nothing that has been sent so far can land any more.
    #[cfg(feature = "cli")]
    pub(crate) fn writes_end(&self, shard: Shard) -> Moment {
        self.shards.lock().get(&shard).map(ShardGate::writes_end).unwrap_or_default()
    }

    /// The longest span that a write needs to have covered. `None` if no write is about to be sent.
    pub(crate) fn wanted_span(&self) -> Option<Duration> {
        self.wanted.lock().iter().copied().max()
    }

    fn want(self: &Arc<Self>, span: Duration) -> Wanted {
        self.wanted.lock().push(span);
        Wanted(Arc::clone(self), span)
    }

    /// Waits until the permit of `tenure` reaches as far as `until` says. `ask` wakes the ring, which then beats.
    /// Returns `false` if the tenure ends first.
    async fn covers(&self, tenure: &Tenure, until: impl Fn() -> Moment, ask: impl Fn()) -> bool {
        loop {
            let renewed = self.renewed.notified();
            if tenure.permit_until() >= until() {
                return true;
            }
            ask();
            tokio::select! {
                () = renewed => {}
                () = tenure.ended() => return false,
            }
        }
    }

    /// `None` unless the permit reaches to the write's `deadline`.
    fn admit(self: &Arc<Self>, tenure: &Tenure, resource: String, deadline: Moment) -> Option<Admission> {
        // The ring may be shutting the gate at this moment, to release the shard. Under the lock, a write is
        // either refused, or counted by `quiet_from` before the release.
        let mut shards = self.shards.lock();
        let gate = shards
            .get_mut(&tenure.shard())
            .filter(|_| (Moment::now()..=tenure.permit_until()).contains(&deadline))?;
        if let Some(lock_file) = &mut *self.lock_file.lock() {
            let noted = lock_file.extend(end_of(deadline));
            noted.inspect_err(|error| tracing::error!(%error, "cannot write to the state directory")).ok()?;
        }
        gate.in_flight.push(deadline);
        Some(Admission {
            gate: Arc::clone(self),
            shard: tenure.shard(),
            resource,
            deadline,
            is_settled: false,
        })
    }
}

impl Drop for Wanted {
    fn drop(&mut self) {
        let mut wanted = self.0.wanted.lock();
        wanted.iter().position(|&span| span == self.1).map(|index| wanted.swap_remove(index));
    }
}

impl Admission {
    /// The server has answered. `stored` is the revision if it has taken the write, or zero if the reply does not tell.
    fn settle(mut self, stored: Option<u64>) {
        stored.inspect(|&revision| self.gate.written.lock().note(&self.resource, revision, Moment::now()));
        self.is_settled = true;
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        if !self.is_settled {
            self.gate.written.lock().note(&self.resource, 0, end_of(self.deadline));
        }
        if let Some(gate) = self.gate.shards.lock().get_mut(&self.shard) {
            gate.in_flight
                .iter()
                .position(|&it| it == self.deadline)
                .map(|index| gate.in_flight.swap_remove(index));
            gate.unanswered_until = gate.unanswered_until.max((!self.is_settled).then_some(self.deadline));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Check, secs};

    /// Its permit lasts a minute, and its tenure ten.
    fn open_gate() -> (Arc<Gate>, Tenure) {
        let gate = Arc::new(Gate::new(secs(15)));
        assert!(gate.set(3, Some(Moment::now() + secs(600)), Moment::now() + secs(60), || None));
        let tenure = gate.tenure(3).unwrap();
        (gate, tenure)
    }

    fn admit(gate: &Arc<Gate>, tenure: &Tenure, seconds: u64) -> Option<Admission> {
        gate.admit(tenure, "pods".into(), Moment::now() + secs(seconds))
    }

    #[test]
    fn a_shut_gate_is_quiet_only_once_its_writes_are_answered_or_past_their_deadline() {
        let (gate, tenure) = open_gate();
        let (answered, unanswered) = (admit(&gate, &tenure, 50).unwrap(), admit(&gate, &tenure, 5).unwrap());
        let deadline = unanswered.deadline;
        assert_eq!(gate.quiet_from(3), None);

        gate.set(3, None, Moment::default(), || None);
        assert!(admit(&gate, &tenure, 5).is_none() && tenure.token().is_cancelled());
        assert!(gate.quiet_from(3) > Some(answered.deadline));
        answered.settle(Some(7));
        drop(unanswered);
        assert!((deadline..deadline + secs(1)).contains(&gate.quiet_from(3).unwrap()));

        // A successor needs the write that was answered, and a proof past the one that was not.
        let pods = Check { resource: "pods".into(), ..Check::default() };
        let cases = [(deadline, 7), (deadline + secs(1), 6), (deadline + secs(1), 7)];
        assert_eq!(
            cases.map(|(until, revision)| gate.written.lock().is_met(&pods, until, revision)),
            [false, false, true]
        );
    }

    #[test]
    fn answered_writes_leave_nothing_to_wait_for() {
        let (gate, tenure) = open_gate();
        admit(&gate, &tenure, 5).unwrap().settle(None);
        gate.set(3, None, Moment::default(), || None);
        assert_eq!(gate.quiet_from(3), Some(Moment::default()));
    }

    #[test]
    fn a_deadline_never_outlasts_the_permit() {
        let (gate, tenure) = open_gate();
        assert_eq!([59, 61].map(|seconds| admit(&gate, &tenure, seconds).is_some()), [true, false]);
    }

    #[test]
    fn a_lapsed_tenure_stays_ended_when_the_permit_is_renewed() {
        let ((gate, old), later) = (open_gate(), Moment::now() + secs(600));
        gate.set(3, Some(Moment::now()), Moment::now(), || None);
        gate.set(3, Some(later), later, || None);
        assert!(admit(&gate, &old, 5).is_none() && old.token().is_cancelled());
        assert!(admit(&gate, &gate.tenure(3).unwrap(), 5).is_some());
    }
}
