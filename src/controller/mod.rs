//! Controllers: what they watch, and the loops that reconcile the shards this replica holds.

mod apply;
mod builder;
mod cache;
mod compare;
mod dispatch;
mod failures;
mod lane;
mod loops;
mod objections;
mod other_writer;
mod pass;
mod queue;
mod registry;
mod relation;
mod rules;
mod selection;
mod status;
mod tenures;
mod watch;
mod work;
mod workers;

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use kube::core::ObjectMeta;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

pub use self::apply::apply;
pub use self::builder::ControllerBuilder;
pub use self::cache::Cache;
pub use self::compare::covers;
use self::loops::Fingerprint;
use self::pass::{FailureLog, Verdict};
use self::queue::Queue;
pub(crate) use self::registry::Registry;
pub use self::rules::Rules;
use self::selection::Selection;
pub(crate) use self::tenures::Hook;
use self::tenures::Tenures;
pub use self::watch::{Watch, Watchable};
use crate::feed::{Key, Object, Presence, WatchedKind};
use crate::gate::{Pass, Tenure};
use crate::protocol::{Check, FailingWork, Moment, Report, Shard, UNSHARDED};
use crate::ring::Replica;
use crate::runtime::threads::Threads;

type Reconciler = Box<dyn Fn(Object) -> BoxFuture<'static, Verdict> + Send + Sync>;

struct Spec {
    name: Arc<str>,
    primary: Arc<WatchedKind>,
    related: Vec<Arc<WatchedKind>>,
    /// The primary kind, and the related ones that are not auxiliary.
    essential: Vec<Arc<WatchedKind>>,
    concurrency: usize,
    timeout: Duration,
    debounce: Duration,
    may_block: bool,
    /// The registry may set this too, but not once the ring runs.
    unsharded: AtomicBool,
}

impl Spec {
    fn unshard(&self) {
        self.unsharded.store(true, Ordering::Relaxed);
    }

    fn is_unsharded(&self) -> bool {
        self.unsharded.load(Ordering::Relaxed)
    }

    fn uses(&self, kind: &Arc<WatchedKind>) -> bool {
        self.related.iter().chain([&self.primary]).any(|used| Arc::ptr_eq(used, kind))
    }
}

struct Controller {
    spec: Spec,
    /// Kinds that its reconciler may read although the controller does not watch them, so it waits for their
    /// feeds too: the selected Namespaces, and caches that no controller names. If it is unsharded, every cache.
    shared: OnceLock<Vec<Arc<WatchedKind>>>,
    reconciler: Reconciler,
    replica: Arc<Replica>,
    selection: Arc<Selection>,
    tenures: Arc<Tenures>,
    stopping: CancellationToken,
    threads: Arc<Threads>,
    queue: Mutex<Queue>,
    /// The shards whose objects are all to be queued.
    to_review: Mutex<BTreeSet<Shard>>,
    /// The objects that have lately changed in shards which this replica stands by for, and when. A failing
    /// holder may not have served them, so after a takeover they go first.
    changed_elsewhere: Mutex<HashMap<Key, (Shard, Moment)>>,
    failing: Mutex<FailingWork>,
    has_work: Notify,
    check: Arc<Check>,
    turned_at: Mutex<Moment>,
    failure_log: Arc<FailureLog>,
    last_dropped: Mutex<Option<(String, Moment)>>,
}

impl Controller {
    fn new(
        spec: Spec,
        reconciler: Reconciler,
        replica: Arc<Replica>,
        selection: Arc<Selection>,
        tenures: Arc<Tenures>,
        stopping: CancellationToken,
        threads: Arc<Threads>,
    ) -> Self {
        let (metrics, name) = (&replica.metrics, &*spec.name);
        // A counter that starts to exist at 1 is invisible to `increase()`.
        for result in ["success", "error", "requeue", "requeue_after"] {
            metrics.reconciles.with_label_values(&[name, result]);
        }
        for counter in [
            &metrics.reconcile_errors,
            &metrics.reconcile_panics,
            &metrics.reconcile_timeouts,
            &metrics.write_loops_found,
            &metrics.dropped_relations,
        ] {
            counter.with_label_values(&[name]);
        }
        for counter in [&metrics.queue_adds, &metrics.queue_retries] {
            counter.with_label_values(&[name; 2]);
        }
        metrics.service_wait.with_label_values(&[name]);
        metrics.work_time.with_label_values(&[name; 2]);
        metrics.most_workers.with_label_values(&[name]).set(spec.concurrency as f64);
        Self {
            check: Arc::new(Check {
                verb: Check::RECONCILE.into(),
                resource: name.into(),
                ..Check::default()
            }),
            queue: Mutex::new(Queue::new(spec.debounce)),
            spec,
            shared: OnceLock::new(),
            reconciler,
            replica,
            selection,
            tenures,
            stopping,
            threads,
            to_review: Mutex::default(),
            changed_elsewhere: Mutex::default(),
            failing: Mutex::default(),
            has_work: Notify::new(),
            turned_at: Mutex::new(Moment::now()),
            failure_log: Arc::default(),
            last_dropped: Mutex::default(),
        }
    }

    fn share(&self, kinds: &[Arc<WatchedKind>]) {
        let _ = self.shared.set(kinds.to_vec());
    }

    fn shared(&self) -> impl Iterator<Item = &Arc<WatchedKind>> {
        self.shared.get().into_iter().flatten()
    }

    /// Whether its kind is installed. Until it is, the controller opens no watch of a related kind.
    fn is_active(&self) -> bool {
        self.spec.primary.presence() == Presence::Present
    }

    fn needs(&self, kind: &Arc<WatchedKind>) -> bool {
        let is_used = self.spec.uses(kind) || self.shared().any(|shared| Arc::ptr_eq(shared, kind));
        Arc::ptr_eq(&self.spec.primary, kind) || (is_used && self.is_active())
    }

    fn essential_kinds(&self) -> impl Iterator<Item = &Arc<WatchedKind>> {
        self.spec.essential.iter().chain(self.shared().filter(|kind| kind.is_essential()))
    }

    /// The shard under whose tenure the objects of `home` are reconciled.
    fn shard_of(&self, home: &str) -> Option<Shard> {
        if self.spec.is_unsharded() { Some(UNSHARDED) } else { self.replica.ring.shard_of(home) }
    }

    fn tenure(&self, home: &str) -> Option<Tenure> {
        self.replica.gate.tenure(self.shard_of(home)?)
    }

    /// Whether work in `home` is held here, and must wait for a feed or a hook.
    fn is_paused(&self, home: &str, now: Moment) -> bool {
        self.tenure(home).map(|tenure| tenure.shard()).is_some_and(|shard| {
            !self.tenures.is_announced(shard)
                || !self.essential_kinds().all(|kind| kind.serves(home, shard, now))
        })
    }

    fn exists(&self, key: &Key) -> bool {
        self.spec.primary.get(&key.namespace, &key.name).is_some()
    }

    /// Watches can work while the loop that acts on them is stuck. So the loop's last turn is part of each
    /// shard's proof, and a stuck loop loses the shards as a stuck watch does.
    fn report(&self, now: Moment) -> Report {
        Report { attempted: Some(now), ..Report::new(Arc::clone(&self.check), *self.turned_at.lock()) }
    }

    fn name(&self) -> &str {
        &self.spec.name
    }

    fn failing(&self) -> FailingWork {
        self.failing.lock().clone()
    }

    /// Asks the controller's loop to queue every object of a shard. Doing it here would delay the caller,
    /// which is the task that renews the Leases, by a time that grows with the shard.
    fn review(&self, shard: Shard) {
        if shard == UNSHARDED || !self.spec.is_unsharded() {
            self.to_review.lock().insert(shard);
            self.has_work.notify_one();
        }
    }

    /// Queues one object, or with `None` all that this replica serves.
    fn trigger(&self, key: Option<Key>) {
        match key {
            Some(key) => self.enqueue_change(key, None),
            None => self.replica.gate.held().into_iter().for_each(|shard| self.review(shard)),
        }
    }

    /// `changed` is the new version of the object whose change is the cause, if there is one.
    fn enqueue_change(&self, key: Key, changed: Option<&Object>) {
        let Some(shard) = self.shard_of(key.home()) else { return };
        // `Cache::record` announces a reconcile's own write as a change. That is no reason to run it again.
        let is_own_write =
            Pass::current().is_some_and(|pass| pass.controller == self.spec.name && pass.key == key);
        // The watch often brings such a write before its reply arrives, when it looks like anyone's change.
        // So a change during a run is held back until the run's end shows whose it was.
        let may_be_echo = || changed.is_some_and(|changed| self.queue.lock().hold_back(&key, changed));
        if is_own_write || may_be_echo() {
            return;
        }
        let exists = self.exists(&key);
        if self.replica.gate.tenure(shard).is_none() {
            self.changed_elsewhere.lock().extend(exists.then(|| (key, (shard, Moment::now()))));
        } else if exists {
            self.add([key], Queue::add_change, Moment::now());
        } else if self.queue.lock().depth() < 10_000 {
            // The object is gone, and is queued only to clear its timer and its failures. A mapper can name any
            // number of objects that never existed, so a long queue takes no more of these.
            self.add([key], Queue::add, Moment::now());
        }
    }

    fn add(
        &self,
        keys: impl IntoIterator<Item = Key>,
        to_lane: fn(&mut Queue, Key, Moment) -> bool,
        now: Moment,
    ) {
        let mut queue = self.queue.lock();
        let added = keys.into_iter().map(|key| u64::from(to_lane(&mut queue, key, now))).sum();
        drop(queue);
        self.replica.metrics.queue_adds.with_label_values(&[&*self.spec.name; 2]).inc_by(added);
        self.has_work.notify_one();
    }

    fn finish(&self, key: Key, wake_at: Option<Moment>, now: Moment) {
        if self.queue.lock().finish(key, wake_at, now) {
            self.replica.metrics.queue_adds.with_label_values(&[&*self.spec.name; 2]).inc();
        }
    }

    fn fingerprint(&self, object: &Object) -> Fingerprint {
        Fingerprint::of((self.spec.primary.meta)(object).unwrap_or(&ObjectMeta::default()))
    }

    fn count(&self, verdict: &Verdict, took: Duration) {
        let (metrics, name) = (&self.replica.metrics, &*self.spec.name);
        let result = match verdict {
            Verdict::Cancelled => return,
            Verdict::Done(_) => verdict.outcome(),
            Verdict::Failed(..) | Verdict::Panicked | Verdict::TimedOut => "error",
        };
        metrics.reconciles.with_label_values(&[name, result]).inc();
        metrics.reconcile_errors.with_label_values(&[name]).inc_by(u64::from(result == "error"));
        metrics
            .reconcile_panics
            .with_label_values(&[name])
            .inc_by(u64::from(matches!(verdict, Verdict::Panicked)));
        metrics
            .reconcile_timeouts
            .with_label_values(&[name])
            .inc_by(u64::from(matches!(verdict, Verdict::TimedOut)));
        metrics.reconcile_time.with_label_values(&[name]).observe(took.as_secs_f64());
        metrics.work_time.with_label_values(&[name; 2]).observe(took.as_secs_f64());
    }
}
