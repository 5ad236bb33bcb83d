//! Feeds: one list-and-watch of one kind, in one namespace or in all, split by shard, with proof
//! that it works.

mod audit;
mod catching_up;
pub(crate) mod chain;
mod conversion;
mod decoders;
mod etcd;
mod kind;
mod life;
mod list;
mod list_pages;
pub(crate) mod pager;
mod partition;
pub(crate) mod short_watch;
mod side_list;
#[cfg(all(test, feature = "testbed"))]
mod tests;
mod upstream;
mod window;
pub(crate) mod wire;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use self::chain::SharedChain;
pub(crate) use self::kind::{Identity, WatchedKind};
pub use self::list_pages::list_pages;
use self::partition::Partition;
pub(crate) use self::partition::{Change, Entry, Key, Object, Origin};
pub(crate) use self::upstream::Upstream;
pub(crate) use self::wire::skim;
use crate::protocol::{CatchUp, Cause, Check, Extent, FeedOrder, Moment, Report, Revision, Shard, shard_of};
pub(crate) use crate::protocol::{Presence, revision};
use crate::runtime::supervisor::{Supervisor, Task};

pub(crate) struct Feed {
    pub(crate) check: Arc<Check>,
    essential: bool,
    state: Mutex<State>,
    /// Whoever needs both locks takes that of `state` first.
    chain: Arc<SharedChain>,
    recheck_since: watch::Sender<Moment>,
    /// Signalled when some partition may be waiting for a LIST.
    has_unloaded: Notify,
    wants_audit: Notify,
    /// How many pages have timed out since a LIST last got through.
    page_timeouts: AtomicU32,
}

#[derive(Default)]
struct State {
    extent: Extent,
    /// The partitions are for a ring of this many shards.
    shard_count: u16,
    /// When the LIST was sent from which the present chain of watches began.
    listed_at: Moment,
    /// etcd has been restored since then. Its revisions are used again, so a cached object may differ from
    /// a listed one of the same version, and every object must be decoded anew.
    is_invalid: bool,
    /// The revision of the last change that this chain has brought. A watch that loses changes can still
    /// bring bookmarks, so those do not show that an earlier holder's writes have arrived.
    last_event: Revision,
    /// Since when every LIST has ended in a 429 or a 410.
    put_off_since: Option<Moment>,
    partitions: BTreeMap<Shard, (PartitionId, Partition)>,
    last_id: u64,
    /// How many LISTs are under way beside the watch.
    side_lists: u8,
    /// The shards that this replica serves or is about to. It caches the others only as their standby.
    needed: Vec<Shard>,
    /// The shards for which the watch has yet to bring the last writes of their earlier holders.
    behind: BTreeMap<Shard, Arc<CatchUp>>,
    /// Why the last LIST for unloaded partitions failed, and when it was sent.
    load_failure: Option<(Cause, Moment)>,
    conversion_failure: Option<Cause>,
    /// Two audits in a row found events missing.
    is_lossy: bool,
}

/// A shard can leave the feed and join it again while a LIST is under way. That LIST is too old for the new
/// partition, so a LIST fills only the partitions whose ids it started with.
type PartitionId = u64;

/// A feed that runs until this is dropped.
pub(crate) struct Running {
    kind: Arc<WatchedKind>,
    pub(crate) feed: Arc<Feed>,
    _task: Task,
}

impl Running {
    /// Starts the feed of `kind` in `namespace`, or in all if that is empty.
    pub(crate) fn start(
        kind: &Arc<WatchedKind>,
        namespace: &str,
        order: &FeedOrder,
        audit_period: Duration,
        supervisor: &Arc<Supervisor>,
    ) -> Self {
        let check = Arc::new(kind.check(namespace));
        let feed = Arc::new(Feed {
            chain: SharedChain::new(&check, kind.ring().timing(), Moment::now()),
            check,
            essential: kind.is_essential(),
            state: Mutex::new(State { extent: kind.extent(), ..State::default() }),
            recheck_since: watch::Sender::default(),
            has_unloaded: Notify::new(),
            wants_audit: Notify::new(),
            page_timeouts: AtomicU32::new(0),
        });
        feed.direct(order);
        kind.feeds.write().insert(namespace.to_owned(), Arc::clone(&feed));
        let driver = FeedDriver { kind: Arc::clone(kind), feed: Arc::clone(&feed) };
        let task = supervisor.spawn(format!("feed of {}", kind.resource), async move {
            tokio::join!(
                driver.watch_for_ever(),
                driver.load_new_partitions(),
                driver.audit_for_ever(audit_period),
                driver.try_conversion_for_ever()
            );
        });
        Self { kind: Arc::clone(kind), feed, _task: task }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.kind.feeds.write().remove(self.feed.namespace());
    }
}

/// The requests of one feed.
#[derive(Clone)]
struct FeedDriver {
    kind: Arc<WatchedKind>,
    feed: Arc<Feed>,
}

impl Feed {
    pub(crate) fn namespace(&self) -> &str {
        self.check.namespace.as_deref().unwrap_or_default()
    }

    /// Keeps the objects of exactly the shards in `order`, and passes on its wish for a fresh watch.
    pub(crate) fn direct(&self, order: &FeedOrder) {
        let FeedOrder { ref shards, ref needed, recheck_since, shard_count } = *order;
        let state = &mut *self.state.lock();
        if state.shard_count != shard_count {
            self.divide_anew(state, shard_count);
        }
        if state.needed != *needed {
            state.needed.clone_from(needed);
            self.has_unloaded.notify_one();
        }
        let dropped: Vec<_> = state.partitions.extract_if(.., |shard, _| !shards.contains(shard)).collect();
        if !dropped.is_empty() {
            state.behind.retain(|shard, _| shards.contains(shard));
            // Freeing a large shard takes long, and the caller is the task that beats. So
            // another thread does it.
            tokio::task::spawn_blocking(move || drop(dropped));
        }
        for &shard in shards {
            state.partitions.entry(shard).or_insert_with(|| {
                state.last_id += 1;
                self.has_unloaded.notify_one();
                (state.last_id, Partition::default())
            });
        }
        self.recheck_since
            .send_if_modified(|since| std::mem::replace(since, recheck_since.max(*since)) < recheck_since);
    }

    /// Sorts the objects into the shards of another count. If a part of the feed's objects was not cached, any of the
    /// new shards may lack some, so they all wait for a LIST.
    fn divide_anew(&self, state: &mut State, count: u16) {
        let parts = match self.check.namespace.as_deref() {
            Some(namespace) => vec![shard_of(namespace, state.shard_count)],
            None => (0..state.shard_count).collect(),
        };
        let listed_at = parts.iter().map(|&shard| state.partition(shard)?.listed_at()).min().flatten();
        let listed_at = listed_at.filter(|_| self.chain.lock().cursor().is_some());
        let former = std::mem::take(&mut state.partitions).into_values().map(|(_, partition)| partition);
        let divided =
            Partition::divide(former, count, listed_at).into_iter().filter(|_| state.shard_count > 0);
        state.partitions = (0..).zip((state.last_id + 1..).zip(divided)).collect();
        (state.shard_count, state.last_id) = (count, state.last_id + u64::from(count));
        state.behind.clear();
        self.has_unloaded.notify_one();
    }

    /// Breaks the chain of watches, and cuts the present one short.
    fn demand_relist(&self) {
        self.chain.lock().resume_from(None);
        self.recheck_since.send_replace(Moment::now());
    }

    /// After a restore of etcd the cache may hold what never happened. This stops it from being served
    /// until everything has been listed and decoded again.
    pub(crate) fn distrust_cache(&self) {
        let mut state = self.state.lock();
        state.is_invalid = true;
        state.partitions.values_mut().for_each(|(_, partition)| partition.invalidate());
        self.chain.lock().restart_after_restore(Moment::now());
        self.recheck_since.send_replace(Moment::now());
    }

    pub(crate) fn audit_soon(&self) {
        self.wants_audit.notify_one();
    }

    /// The feed's health. With a `shard`, the report also says whether that shard's objects are cached.
    pub(crate) fn report(&self, shard: Option<Shard>, now: Moment) -> Report {
        let state = self.state.lock();
        let chain = self.chain.lock();
        let mut report = chain.report(&self.check, self.essential, now);
        if chain.is_absent() {
            return report;
        }
        report.loaded = shard.is_none_or(|shard| state.listed_at_for(shard).is_some());
        if let (false, None, Some((cause, sent))) = (report.loaded, &report.failure, &state.load_failure) {
            (report.failure, report.attempted) = (Some(cause.clone()), Some(*sent));
        }
        report.failure = report.failure.or_else(|| state.conversion_failure.clone());
        if state.is_lossy {
            report.failure.get_or_insert_with(|| Cause::new("the watch leaves out events"));
        }
        report
    }

    /// Takes in the reply to a write.
    fn record(&self, shard: Shard, key: Key, resource_version: &str, object: Object) -> Option<Change> {
        let mut state = self.state.lock();
        let cursor = revision(self.chain.lock().cursor()?);
        state.partition_mut(shard)?.record(key, revision(resource_version), object, cursor)
    }

    fn entries(&self, shard: Shard, namespace: Option<&str>) -> Vec<(Key, Entry)> {
        let state = self.state.lock();
        let entries = state.partition(shard).into_iter().flat_map(|partition| partition.entries(namespace));
        entries.map(|(key, entry)| (key, entry.clone())).collect()
    }
}

impl State {
    fn shard_of(&self, hash: u64) -> Shard {
        (hash % u64::from(self.shard_count.max(1))) as Shard
    }

    fn partition(&self, shard: Shard) -> Option<&Partition> {
        self.partitions.get(&shard).map(|(_, partition)| partition)
    }

    /// The revision of the oldest LIST that work in `shard` relies on, or `None` while one is missing. Work
    /// that may read the whole kind relies on every partition.
    fn listed_at_for(&self, shard: Shard) -> Option<u64> {
        let own = self.partition(shard)?.listed_at();
        if !self.extent.is_whole_for(shard) {
            return own;
        }
        self.partitions.values().map(|(_, partition)| partition.listed_at()).min().flatten()
    }

    fn partition_mut(&mut self, shard: Shard) -> Option<&mut Partition> {
        self.partitions.get_mut(&shard).map(|(_, partition)| partition)
    }

    fn partition_ids(&self, wanted: impl Fn(&Partition) -> bool) -> BTreeMap<Shard, PartitionId> {
        let partitions = self.partitions.iter().filter(|(_, (_, partition))| wanted(partition));
        partitions.map(|(&shard, &(id, _))| (shard, id)).collect()
    }

    fn partition_with_id(&mut self, shard: Shard, id: PartitionId) -> Option<&mut Partition> {
        self.partitions.get_mut(&shard).filter(|(issued, _)| *issued == id).map(|(_, partition)| partition)
    }
}
