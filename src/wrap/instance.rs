//! One run of the operator's process. A request or a stray child process can outlive its run. So each run
//! has a token, a view and tenures of its own, and nothing that it began can go on under those of a later
//! run.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::errors::Errors;
use super::watchers::Watchers;
use crate::gate::Tenure;
use crate::protocol::{Moment, Shard, secs, shard_of};

/// All of a resumed operator's timers are due, so its elector has made up its mind after this long.
const DECIDING: Duration = secs(1);

pub(super) type Tenures = BTreeMap<Shard, Tenure>;

pub(super) struct Instance {
    /// It names the run.
    pub(super) token: String,
    pub(super) started: Moment,
    pub(super) view: View,
    /// Unset while the operator runs as a standby, and waits to win its own leader election.
    pub(super) tenures: OnceLock<Mutex<Tenures>>,
    /// Cancelled when a standby's operator is given its tenures.
    pub(super) promoted: CancellationToken,
    /// It was started ahead of its turn, and none of its requests is answered until it is promoted.
    pub(super) began_as_rehearsal: bool,
    pub(super) condition: Mutex<Condition>,
    /// Cancelled when the operator is about to be ended. It may write no more.
    pub(super) ending: CancellationToken,
    pub(super) watchers: Mutex<Watchers>,
    pub(super) errors: Mutex<Errors>,
    /// What the operator last wrote to the Lease of each of its own elections, by the Lease's path.
    pub(super) elections: Mutex<HashMap<String, Response<Bytes>>>,
    /// The operator has asked for the Lease of its election while it had no tenure, and was told that
    /// another holds it. So it is known to be waiting, and to have done no work.
    pub(super) has_lost_election: AtomicBool,
    /// Whether it asked for the Lease of an election before it tried any write.
    pub(super) elects_first: OnceLock<bool>,
    pub(super) has_written: AtomicBool,
    /// It has written a Lease, so it probably holds an election, whether or not `wrap` answers that.
    pub(super) uses_a_lease: AtomicBool,
    /// With `--webhooks`, its last write on a standby would have changed something, and was refused.
    pub(super) was_refused: AtomicBool,
    /// The paths of the objects in which kopf looks for its peers. `true` if kopf has patched that object,
    /// which is not passed on, and still waits for the patch's watch event.
    pub(super) peerings: Mutex<BTreeMap<String, bool>>,
    calls: Mutex<Calls>,
}

/// What the supervisor has done to the process, or thinks of it.
#[derive(Clone, Default)]
pub(super) struct Condition {
    /// It has been sent SIGTERM, and is killed at this time. Until then its writes pass.
    pub(super) finish_by: Option<Moment>,
    /// That is because the pod is being ended.
    pub(super) is_last: bool,
    /// It has been sent SIGSTOP, because a tenure has lapsed.
    pub(super) is_suspended: bool,
    pub(super) resumed_at: Option<Moment>,
    /// When it last renewed the Lease of its election, and for how long. `None` if it has released that.
    pub(super) term: Option<(Moment, Duration)>,
    /// Why it seems to hang.
    pub(super) suspicion: Option<String>,
    /// Its startup probe has not passed yet.
    pub(super) is_in_startup: bool,
    /// What its own probes say against it.
    pub(super) unready: Option<String>,
    /// Why it is not ready, for that or any other reason.
    pub(super) objection: Option<String>,
    /// Those of the Service's ports that it has opened.
    pub(super) open: Vec<SocketAddr>,
    /// It has had more than enough time to start.
    pub(super) is_overdue: bool,
    /// It has been ready for long enough to vouch for its revision.
    pub(super) has_run: bool,
}

impl Condition {
    pub(super) fn end_startup(&mut self, unready: Option<String>) {
        (self.is_in_startup, self.unready) = (false, unready);
    }
}

/// The namespaces that an instance sees.
#[derive(Clone, Debug)]
pub(super) enum View {
    Whole,
    Sharded { shards: BTreeSet<Shard>, count: u16 },
}

#[derive(Default)]
struct Calls {
    last: Option<Moment>,
    unanswered: usize,
}

/// A request that has not been answered yet.
pub(super) struct Call<'a>(&'a Instance);

impl View {
    pub(super) fn is_sharded(&self) -> bool {
        matches!(self, Self::Sharded { .. })
    }

    /// Cluster-scoped objects, whose namespace is empty, are shown to every instance.
    pub(super) fn shows(&self, namespace: &str) -> bool {
        namespace.is_empty() || self.shard_for_write(namespace).is_some()
    }

    /// The shard under whose tenure a write to `namespace` goes. `None` if this instance may not write
    /// there.
    pub(super) fn shard_for_write(&self, namespace: &str) -> Option<Shard> {
        match self {
            Self::Whole => Some(0),
            Self::Sharded { shards, count } => {
                Some(shard_of(namespace, *count)).filter(|it| !namespace.is_empty() && shards.contains(it))
            }
        }
    }
}

impl Instance {
    pub(super) fn new(token: String, view: View, watchers: Watchers) -> Self {
        let (tenures, ending, elections, has_lost_election, peerings, calls) = Default::default();
        Self {
            token,
            started: Moment::now(),
            view,
            tenures,
            condition: Mutex::new(Condition {
                is_in_startup: true,
                unready: Some("its startup probe has not passed yet".into()),
                objection: Some("it is starting".into()),
                ..Condition::default()
            }),
            promoted: CancellationToken::new(),
            began_as_rehearsal: false,
            elects_first: OnceLock::new(),
            has_written: AtomicBool::new(false),
            uses_a_lease: AtomicBool::new(false),
            was_refused: AtomicBool::new(false),
            ending,
            watchers: Mutex::new(watchers),
            errors: Mutex::default(),
            elections,
            has_lost_election,
            peerings,
            calls,
        }
    }

    pub(super) fn condition(&self) -> Condition {
        self.condition.lock().clone()
    }

    /// Where it is ready for calls. That includes the time in which it finishes a step, since no successor can start.
    pub(super) fn listens_on(&self) -> Vec<SocketAddr> {
        let Condition { objection, is_suspended, open, .. } = &*self.condition.lock();
        let is_ready = objection.is_none() && !is_suspended && !self.ending.is_cancelled();
        if is_ready { open.clone() } else { Vec::new() }
    }

    pub(super) fn promote(&self, tenures: &Tenures) {
        let _ = self.tenures.set(tenures.clone().into());
        self.promoted.cancel();
    }

    pub(super) fn is_rehearsing(&self) -> bool {
        self.began_as_rehearsal && !self.promoted.is_cancelled()
    }

    /// With no election to stop it, an operator would act on any object that it saw. Returns whether it may now.
    pub(super) async fn await_turn(&self) -> bool {
        !self.is_rehearsing() || self.ending.run_until_cancelled(self.promoted.cancelled()).await.is_some()
    }

    pub(super) fn was_resumed_within(&self, span: Duration) -> bool {
        self.condition.lock().resumed_at.is_some_and(|at| Moment::now().since(at) < span)
    }

    /// An elector that is resumed may give up at once, and cut a step short that its successor would repeat. So its
    /// operator gets no event until that is decided.
    pub(super) async fn await_waking(&self) {
        let is_suspended = || self.condition.lock().is_suspended;
        while self.uses_a_lease.load(Ordering::Relaxed)
            && (is_suspended() || self.was_resumed_within(DECIDING))
        {
            tokio::time::sleep(DECIDING / 10).await;
        }
    }

    /// An elector sleeps for seconds after each lost election, and would learn of its promotion that much later. So
    /// a standby's request is kept waiting, for as long as its sender will `wait`.
    pub(super) async fn note_election(&self, wait: Duration) {
        let _ = self.elects_first.set(true);
        if self.tenures.get().is_none() && self.has_lost_election.load(Ordering::Relaxed) {
            let _ = tokio::time::timeout(wait, self.promoted.cancelled()).await;
        }
    }

    pub(super) fn note_write(&self) {
        let _ = self.elects_first.set(false);
        self.has_written.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_refused_standby(&self) -> bool {
        self.tenures.get().is_none() && self.was_refused.load(Ordering::Relaxed)
    }

    /// Whether it has been given `shard`, even if that tenure is over.
    pub(super) fn was_given(&self, shard: Shard) -> bool {
        self.tenures.get().is_some_and(|tenures| tenures.lock().contains_key(&shard))
    }

    pub(super) fn tenure(&self, shard: Shard) -> Option<Tenure> {
        let tenure = self.tenures.get()?.lock().get(&shard).cloned();
        tenure.filter(|tenure| tenure.is_valid() && !self.ending.is_cancelled())
    }

    /// When the first of its tenures ends. `None` on a standby.
    pub(super) fn valid_until(&self) -> Option<Moment> {
        self.tenures.get()?.lock().values().map(Tenure::valid_until).min()
    }

    /// Replaces each of its tenures by the one in `held`, if that has one.
    pub(super) fn renew(&self, held: &Tenures) {
        let Some(mut own) = self.tenures.get().map(Mutex::lock) else { return };
        for (shard, tenure) in own.iter_mut() {
            *tenure = held.get(shard).unwrap_or(tenure).clone();
        }
    }

    pub(super) fn begin_call(&self) -> Call<'_> {
        self.calls.lock().unanswered += 1;
        Call(self)
    }

    /// When the operator last made a request; `None` if it never has. While it waits for an answer it
    /// cannot be expected to make another, so that counts as now.
    pub(super) fn last_call(&self, now: Moment) -> Option<Moment> {
        let calls = self.calls.lock();
        if calls.unanswered > 0 { Some(now) } else { calls.last }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let mut calls = self.0.calls.lock();
        *calls = Calls { last: Some(Moment::now()), unanswered: calls.unanswered - 1 };
    }
}
