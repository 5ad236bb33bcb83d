//! Controllers: what they watch, and the loops that reconcile the shards this replica holds.

mod apply;
mod builder;
mod cache;
mod compare;
mod dispatch;
mod failures;
mod lane;
mod loops;
mod other_writer;
mod pass;
mod queue;
mod registry;
mod selection;
mod status;
mod watch;
mod work;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Once, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use kube::core::ObjectMeta;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use self::apply::apply;
pub use self::builder::ControllerBuilder;
pub use self::cache::Cache;
pub use self::compare::covers;
use self::loops::Fingerprint;
use self::pass::{FailureLog, Verdict};
use self::queue::Queue;
pub(crate) use self::registry::Registry;
use self::selection::Selection;
pub use self::watch::{Watch, Watchable};
use crate::feed::{Change, Key, Object, Presence, WatchedKind};
use crate::gate::Pass;
use crate::protocol::{Check, FailingWork, Moment, Report, Shard};
use crate::ring::Replica;

type Reconciler = Box<dyn Fn(Object) -> BoxFuture<'static, Verdict> + Send + Sync>;

struct Spec {
    name: Arc<str>,
    primary: Arc<WatchedKind>,
    related: Vec<Arc<WatchedKind>>,
    /// The primary kind, and the related ones that are not auxiliary.
    essential: Vec<Arc<WatchedKind>>,
    concurrency: usize,
    timeout: Duration,
    may_block: bool,
}

impl Spec {
    fn uses(&self, kind: &Arc<WatchedKind>) -> bool {
        self.related.iter().chain([&self.primary]).any(|used| Arc::ptr_eq(used, kind))
    }
}

struct Controller {
    spec: Spec,
    /// The kinds that no controller names: the selected Namespaces, and those only read from a cache.
    shared: OnceLock<Vec<Arc<WatchedKind>>>,
    reconciler: Reconciler,
    replica: Arc<Replica>,
    selection: Arc<Selection>,
    queue: Mutex<Queue>,
    /// The shards whose objects are all to be queued.
    to_review: Mutex<BTreeSet<Shard>>,
    /// The objects that have lately changed in shards which this replica stands by for, and when.
    changed_elsewhere: Mutex<HashMap<Key, (Shard, Moment)>>,
    failing: Mutex<FailingWork>,
    has_work: Notify,
    check: Arc<Check>,
    turned_at: Mutex<Moment>,
    failure_log: Arc<FailureLog>,
    warned_of_crossing: Once,
}

impl Controller {
    fn new(spec: Spec, reconciler: Reconciler, replica: Arc<Replica>, selection: Arc<Selection>) -> Self {
        let (metrics, name) = (&replica.context.metrics, &*spec.name);
        // A counter that starts to exist at 1 is invisible to `increase()`.
        for result in ["success", "error", "requeue", "requeue_after"] {
            metrics.reconciles.with_label_values(&[name, result]);
        }
        for counter in [
            &metrics.reconcile_errors,
            &metrics.reconcile_panics,
            &metrics.reconcile_timeouts,
            &metrics.write_loops_found,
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
            spec,
            shared: OnceLock::new(),
            reconciler,
            replica,
            selection,
            queue: Mutex::default(),
            to_review: Mutex::default(),
            changed_elsewhere: Mutex::default(),
            failing: Mutex::default(),
            has_work: Notify::new(),
            turned_at: Mutex::new(Moment::now()),
            failure_log: Arc::default(),
            warned_of_crossing: Once::new(),
        }
    }

    fn share(&self, kinds: &[Arc<WatchedKind>]) {
        let _ = self.shared.set(kinds.to_vec());
    }

    fn shared(&self) -> impl Iterator<Item = &Arc<WatchedKind>> {
        self.shared.get().into_iter().flatten()
    }

    /// Whether its kind is installed. Until it is, only that kind is asked after.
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

    fn serves(&self, home: &str, now: Moment) -> bool {
        self.essential_kinds().all(|kind| kind.serves(home, now))
    }

    /// The loop is part of each shard's proof: working feeds are no use if nothing acts on them.
    fn report(&self, now: Moment) -> Report {
        Report { attempted: Some(now), ..Report::new(Arc::clone(&self.check), *self.turned_at.lock()) }
    }

    fn name(&self) -> &str {
        &self.spec.name
    }

    fn failing(&self) -> FailingWork {
        self.failing.lock().clone()
    }

    /// Has the loop queue every object of a shard. The caller renews the Leases, so it does no work
    /// that grows with the shard.
    fn review(&self, shard: Shard) {
        self.to_review.lock().insert(shard);
        self.has_work.notify_one();
    }

    fn enqueue(&self, key: Key) {
        if let Some(shard) = self.replica.context.shard_of(key.home()) {
            self.enqueue_in(shard, key, None);
        }
    }

    /// Takes in a change in a cache, which concerns the objects that `keys` finds.
    fn take_change<Keys: IntoIterator<Item = Key>>(
        &self,
        shard: Shard,
        change: &Change,
        keys: impl FnOnce() -> Keys,
    ) {
        if !change.is_initial {
            keys().into_iter().for_each(|key| self.enqueue_in(shard, key, change.new.as_ref()));
        } else if self.replica.gate.tenure(shard).is_some() {
            // What a first LIST finds is left to the sweep, but this came too late for it.
            let found =
                keys().into_iter().filter(|it| self.spec.primary.get(&it.namespace, &it.name).is_some());
            self.add(Vec::from_iter(found), Queue::add_to_sweep, Moment::now());
        }
    }

    /// `changed` is the new version of the object whose change is the cause, if there is one.
    fn enqueue_in(&self, shard: Shard, key: Key, changed: Option<&Object>) {
        // A reconcile that records its own write knows of it already.
        let is_own_write =
            Pass::current().is_some_and(|pass| pass.controller == self.spec.name && pass.key == key);
        // The watch often brings that write before its reply does, and then only the run's end tells.
        let may_be_echo = || changed.is_some_and(|changed| self.queue.lock().suspect(&key, changed));
        if is_own_write || may_be_echo() {
            return;
        }
        let exists = self.spec.primary.get(&key.namespace, &key.name).is_some();
        if self.replica.gate.tenure(shard).is_none() {
            self.changed_elsewhere.lock().extend(exists.then(|| (key, (shard, Moment::now()))));
        } else if exists || self.queue.lock().depth() < 10_000 {
            // A key that names nothing is kept only to clear what its object left behind.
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
        self.replica.context.metrics.queue_adds.with_label_values(&[&*self.spec.name; 2]).inc_by(added);
        self.has_work.notify_one();
    }

    fn finish(&self, key: Key, wake_at: Option<Moment>, now: Moment) {
        if self.queue.lock().finish(key, wake_at, now) {
            self.replica.context.metrics.queue_adds.with_label_values(&[&*self.spec.name; 2]).inc();
        }
    }

    fn fingerprint(&self, object: &Object) -> Fingerprint {
        Fingerprint::of((self.spec.primary.meta)(object).unwrap_or(&ObjectMeta::default()))
    }

    fn count(&self, verdict: &Verdict, took: Duration) {
        let (metrics, name) = (&self.replica.context.metrics, &*self.spec.name);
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
