//! The write gate: no write is sent without a valid tenure, and no Lease is released while a write
//! may still land.

pub(crate) mod call;
pub(crate) mod call_span;
mod client;
mod lock_file;
mod pass;
mod queueing;
mod rights;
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
pub(crate) use self::rights::Rights;
pub(crate) use self::target::Target;
pub use self::tenure::{NotOwner, Tenure};
use crate::protocol::{LATELY, LastWrite, LastWrites, Moment, Shard, Timing};

/// A Lease names the last writes to at most this many resources.
const MOST_NAMED: usize = 64;

pub(crate) struct Gate {
    /// No controller is sharded, so a write from outside any reconcile belongs to the one unsharded tenure.
    pub(crate) is_all_unsharded: AtomicBool,
    timing: Timing,
    shards: Mutex<BTreeMap<Shard, ShardGate>>,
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
    /// The spans of the writes that wait for a tenure long enough for them.
    wanted: Vec<Duration>,
    /// The latest answered write to each resource. A successor waits until its watches have shown them.
    written: BTreeMap<String, Answered>,
}

#[derive(Default)]
struct Answered {
    revision: u64,
    at: Moment,
    /// When a write was last answered without its revision, as a delete is.
    unknown_at: Option<Moment>,
}

impl ShardGate {
    fn last_deadline(&self) -> Option<Moment> {
        self.in_flight.iter().copied().max().max(self.unanswered_until)
    }

    fn writes_end(&self, margin: Duration) -> Moment {
        self.last_deadline().map(|deadline| deadline + margin).unwrap_or_default()
    }
}

/// A write that waits for a longer tenure. Dropping this takes its span out of [`ShardGate::wanted`].
struct Wanted<'a> {
    gate: &'a Gate,
    shard: Shard,
    span: Duration,
}

/// Leave to send one write. Unless it is [settled](Self::settle), the write counts as possibly
/// still under way until its deadline.
pub(crate) struct Permit {
    gate: Arc<Gate>,
    shard: Shard,
    pub(crate) deadline: Moment,
    is_cut_short: bool,
    is_settled: bool,
}

impl Gate {
    pub(crate) fn new(timing: Timing) -> Self {
        let (is_all_unsharded, shards, renewed, lock_file) = Default::default();
        Self { is_all_unsharded, timing, shards, renewed, lock_file }
    }

    /// From now on every write is noted in `lock_file` before it is sent.
    pub(crate) fn note_writes_in(&self, lock_file: LockFile) {
        *self.lock_file.lock() = Some(lock_file);
    }

    /// Takes the writes that have been answered out of the lock file.
    pub(crate) fn tidy_lock_file(&self, now: Moment) {
        let shards = self.shards.lock();
        if let Some(lock_file) = &mut *self.lock_file.lock() {
            let last_deadline = shards.values().filter_map(ShardGate::last_deadline).max();
            lock_file.shorten(last_deadline.unwrap_or_default() + self.timing.margin, now);
        }
    }

    /// Opens the shard's gate until `valid_until`, or shuts it. Returns whether a tenure began or
    /// ended. `takeover` gives the trace that a new tenure's first reconcile belongs to.
    pub(crate) fn set(
        &self,
        shard: Shard,
        valid_until: Option<Moment>,
        takeover: impl FnOnce() -> Option<String>,
    ) -> bool {
        let mut shards = self.shards.lock();
        let ShardGate { tenure, wanted, .. } = shards.entry(shard).or_default();
        let ended = tenure.take_if(|tenure| !valid_until.is_some_and(|until| tenure.adjust(until)));
        ended.iter().for_each(Tenure::end);
        if !wanted.is_empty() {
            self.renewed.notify_waiters();
        }
        let now = Moment::now();
        let Some(valid_until) = valid_until.filter(|&until| tenure.is_none() && now < until) else {
            return ended.is_some();
        };
        let takeover = takeover().map(|traceparent| (traceparent, now + self.timing.period));
        *tenure = Some(Tenure::begin(shard, valid_until, takeover));
        true
    }

    pub(crate) fn shut_all(&self) {
        self.shards.lock().values_mut().filter_map(|gate| gate.tenure.take()).for_each(|tenure| tenure.end());
    }

    pub(crate) fn tenure(&self, shard: Shard) -> Option<Tenure> {
        self.shards.lock().get(&shard)?.tenure.clone().filter(Tenure::is_valid)
    }

    pub(crate) fn held(&self) -> Vec<Shard> {
        let shards = self.shards.lock();
        shards
            .values()
            .filter_map(|gate| gate.tenure.as_ref())
            .filter(|it| it.is_valid())
            .map(Tenure::shard)
            .collect()
    }

    /// From when nothing that was sent can land any more. `None` while more may be sent.
    pub(crate) fn quiet_from(&self, shard: Shard) -> Option<Moment> {
        let shards = self.shards.lock();
        let Some(gate) = shards.get(&shard) else { return Some(Moment::default()) };
        gate.tenure.is_none().then(|| gate.writes_end(self.timing.margin))
    }

    /// From when nothing that has been sent so far can land any more.
    #[cfg(feature = "cli")]
    pub(crate) fn writes_end(&self, shard: Shard) -> Moment {
        self.shards.lock().get(&shard).map(|gate| gate.writes_end(self.timing.margin)).unwrap_or_default()
    }

    /// The writes that a successor must see in its caches before it reconciles. `None` if the list cannot
    /// be complete: more may still be sent, or a recent write got no answer and may have been stored.
    pub(crate) fn last_writes(&self, shard: Shard, now: Moment) -> Option<LastWrites> {
        let shards = self.shards.lock();
        let Some(gate) = shards.get(&shard) else { return Some(LastWrites::new()) };
        let is_late = |at: Moment| now < at + LATELY + self.timing.margin;
        if gate.tenure.is_some() || gate.last_deadline().is_some_and(is_late) {
            return None;
        }
        let named = gate.written.iter().filter(|(_, last)| is_late(last.at)).map(|(resource, last)| {
            (
                resource.clone(),
                LastWrite { revision: last.revision, unknown: last.unknown_at.is_some_and(is_late) },
            )
        });
        Some(named.collect()).filter(|named: &LastWrites| named.len() <= MOST_NAMED)
    }

    /// The longest span that a write is waiting to have covered.
    pub(crate) fn wanted_cover(&self, shard: Shard) -> Option<Duration> {
        self.shards.lock().get(&shard)?.wanted.iter().copied().max()
    }

    /// Waits until `tenure` has `span` left, or has ended. `ask` wakes the ring, which then lengthens the Lease.
    async fn covered(&self, tenure: &Tenure, span: Duration, ask: impl FnOnce()) {
        let is_settled = || !tenure.is_valid() || tenure.valid_until() >= Moment::now() + span;
        if is_settled() {
            return;
        }
        self.shards.lock().entry(tenure.shard()).or_default().wanted.push(span);
        let _wanted = Wanted { gate: self, shard: tenure.shard(), span };
        ask();
        loop {
            let renewed = self.renewed.notified();
            if is_settled() {
                return;
            }
            renewed.await;
        }
    }

    /// The write gets `span`, or what is left of the tenure.
    fn admit(self: &Arc<Self>, tenure: &Tenure, span: Duration) -> Option<Permit> {
        // The ring may be shutting the gate at this moment, to release the Lease. Under the lock, a write is
        // either refused, or counted by `quiet_from` before the release.
        let mut shards = self.shards.lock();
        let now = Moment::now();
        let deadline = tenure.valid_until().min(now + span);
        let gate = shards.get_mut(&tenure.shard()).filter(|_| now < deadline)?;
        if let Some(lock_file) = &mut *self.lock_file.lock() {
            let noted = lock_file.extend(deadline + self.timing.margin);
            noted.inspect_err(|error| tracing::error!(%error, "cannot write to the state directory")).ok()?;
        }
        gate.in_flight.push(deadline);
        let is_cut_short = deadline < now + span;
        Some(Permit {
            gate: Arc::clone(self),
            shard: tenure.shard(),
            deadline,
            is_cut_short,
            is_settled: false,
        })
    }
}

impl Drop for Wanted<'_> {
    fn drop(&mut self) {
        if let Some(gate) = self.gate.shards.lock().get_mut(&self.shard)
            && let Some(index) = gate.wanted.iter().position(|&span| span == self.span)
        {
            gate.wanted.swap_remove(index);
        }
    }
}

impl Permit {
    fn settle(mut self) {
        self.is_settled = true;
    }

    /// Settles a write that the server has taken. `revision` is zero if the reply does not tell.
    fn settle_written(self, resource: String, revision: u64) {
        if let Some(gate) = self.gate.shards.lock().get_mut(&self.shard) {
            let now = Moment::now();
            // Replies can overtake each other, so the highest revision counts. After a restore of etcd an old
            // write can have a higher one than any new write, so old entries are dropped first.
            gate.written.retain(|_, last| now < last.at + LATELY + self.gate.timing.margin);
            let last = gate.written.entry(resource).or_default();
            (last.revision, last.at) = (last.revision.max(revision), now);
            last.unknown_at = (revision == 0).then_some(now).or(last.unknown_at);
        }
        self.settle();
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(gate) = self.gate.shards.lock().get_mut(&self.shard) {
            if let Some(index) = gate.in_flight.iter().position(|&deadline| deadline == self.deadline) {
                gate.in_flight.swap_remove(index);
            }
            gate.unanswered_until = gate.unanswered_until.max((!self.is_settled).then_some(self.deadline));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::secs;

    fn open_gate(valid_until: Moment) -> (Arc<Gate>, Tenure) {
        let gate = Arc::new(Gate::new(Timing::new(secs(15))));
        assert!(gate.set(3, Some(valid_until), || None));
        let tenure = gate.tenure(3).unwrap();
        (gate, tenure)
    }

    #[test]
    fn a_shut_gate_is_quiet_only_once_its_writes_are_answered_or_past_their_deadline() {
        let (gate, tenure) = open_gate(Moment::now() + secs(600));
        let (answered, unanswered) =
            (gate.admit(&tenure, secs(5)).unwrap(), gate.admit(&tenure, secs(5)).unwrap());
        let last_chance = unanswered.deadline + secs(1);
        assert_eq!(gate.quiet_from(3), None);

        gate.set(3, None, || None);
        assert!(gate.admit(&tenure, secs(5)).is_none() && tenure.token().is_cancelled());
        assert_eq!(gate.quiet_from(3), Some(last_chance));
        answered.settle();
        drop(unanswered);
        assert_eq!(gate.quiet_from(3), Some(last_chance));
    }

    #[test]
    fn answered_writes_leave_nothing_to_wait_for() {
        let (gate, tenure) = open_gate(Moment::now() + secs(600));
        gate.admit(&tenure, secs(5)).unwrap().settle();
        gate.set(3, None, || None);
        assert_eq!(gate.quiet_from(3), Some(Moment::default()));
    }

    #[test]
    fn a_shut_gate_names_its_late_writes_unless_one_went_unanswered() {
        let (gate, tenure) = open_gate(Moment::now() + secs(600));
        for (resource, revision) in [("services", 8), ("services", 7), ("pods", 0), ("pods", 9)] {
            gate.admit(&tenure, secs(5)).unwrap().settle_written(resource.into(), revision);
        }
        let (unanswered, now) = (gate.admit(&tenure, secs(5)).unwrap(), Moment::now());
        gate.set(3, None, || None);
        assert_eq!(gate.last_writes(3, now), None);
        unanswered.settle();
        let named = [("pods", 9, true), ("services", 8, false)]
            .map(|(resource, revision, unknown)| (resource.into(), LastWrite { revision, unknown }));
        assert_eq!(gate.last_writes(3, now), Some(named.into()));
        assert_eq!(gate.last_writes(3, now + secs(11)), Some(LastWrites::new()));
    }

    #[test]
    fn a_deadline_never_outlasts_the_tenure() {
        let valid_until = Moment::now() + secs(4);
        let (gate, tenure) = open_gate(valid_until);
        assert_eq!(gate.admit(&tenure, secs(5)).unwrap().deadline, valid_until);
    }

    #[test]
    fn a_lapsed_tenure_stays_ended_when_the_lease_is_renewed() {
        let (gate, old) = open_gate(Moment::now() + secs(600));
        gate.set(3, Some(Moment::now()), || None);
        gate.set(3, Some(Moment::now() + secs(600)), || None);
        assert!(gate.admit(&old, secs(5)).is_none() && old.token().is_cancelled());
        assert!(gate.admit(&gate.tenure(3).unwrap(), secs(5)).is_some());
    }
}
