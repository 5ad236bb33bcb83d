//! Feeds: one list-and-watch of one kind, in one namespace or in all, split by shard, with proof
//! that it works.

mod audit;
mod catching_up;
mod chain;
mod conversion;
mod decoders;
mod etcd;
mod kind;
mod list;
mod partition;
mod quiet;
pub(crate) mod short_watch;
mod side_list;
#[cfg(all(test, feature = "testbed"))]
mod tests;
mod window;
pub(crate) mod wire;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

pub(crate) use self::kind::{Identity, Presence, WatchedKind};
use self::partition::Partition;
pub(crate) use self::partition::{Change, Entry, Key, Object, Origin, revision};
use self::quiet::QuietCursor;
pub(crate) use self::wire::skim;
use crate::protocol::{CatchUp, Cause, Check, Extent, FeedOrder, Moment, Proof, Report, Shard};
use crate::runtime::supervisor::Task;

pub(crate) struct Feed {
    pub(crate) check: Arc<Check>,
    essential: bool,
    state: Mutex<State>,
    recheck_since: watch::Sender<Moment>,
    has_unloaded: Notify,
    wants_audit: Notify,
    /// Held by the one watch that has been given up and whose answer is still awaited.
    late_answer: Arc<tokio::sync::Mutex<()>>,
    /// Held by the one watch whose events are being read.
    reading: tokio::sync::Mutex<()>,
}

struct State {
    extent: Extent,
    proof: Proof,
    /// Where the next watch resumes. `None` until a LIST has said.
    cursor: Option<String>,
    quiet: QuietCursor,
    /// When the LIST was sent that the chain began with.
    listed_at: Moment,
    /// etcd was restored, so a cached object may differ from a listed one of the same version.
    is_void: bool,
    /// Since when the server has denied knowing the kind.
    missing_since: Option<Moment>,
    /// Changes whenever the chain of watches breaks. A LIST made beside another chain may have a
    /// gap between it and this one.
    chain: u64,
    partitions: BTreeMap<Shard, (Ticket, Partition)>,
    tickets_issued: u64,
    /// How many LISTs are under way beside the watch.
    side_lists: u8,
    /// The shards that are served or about to be. It stands by for the rest.
    needed: Vec<Shard>,
    /// The shards whose earlier holders' writes have yet to come.
    behind: BTreeMap<Shard, Arc<CatchUp>>,
    load_failure: Option<(Cause, Moment)>,
    conversion_failure: Option<Cause>,
    /// Two audits in a row found events missing.
    is_lossy: bool,
    is_absent: bool,
}

/// Tells a partition from an earlier one of the same shard.
type Ticket = u64;

/// A feed that runs until this is dropped.
pub(crate) struct Running {
    kind: Arc<WatchedKind>,
    pub(crate) feed: Arc<Feed>,
    _task: Task,
}

impl Running {
    /// Starts the feed of `kind` in `namespace`, or in all if that is empty.
    pub(crate) fn start(kind: &Arc<WatchedKind>, namespace: &str, order: &FeedOrder) -> Self {
        let state = State {
            extent: kind.extent(),
            proof: Proof::new(kind.context.timing(), Moment::now()),
            cursor: None,
            quiet: QuietCursor::new(matches!(kind.resource.as_str(), "events" | "events.events.k8s.io")),
            listed_at: Moment::default(),
            is_void: false,
            missing_since: None,
            chain: 0,
            partitions: BTreeMap::new(),
            tickets_issued: 0,
            side_lists: 0,
            needed: Vec::new(),
            behind: BTreeMap::new(),
            load_failure: None,
            conversion_failure: None,
            is_lossy: false,
            is_absent: false,
        };
        let feed = Arc::new(Feed {
            check: Arc::new(kind.check(namespace)),
            essential: kind.is_essential(),
            state: Mutex::new(state),
            recheck_since: watch::Sender::default(),
            has_unloaded: Notify::new(),
            wants_audit: Notify::new(),
            late_answer: Arc::default(),
            reading: Default::default(),
        });
        feed.direct(order);
        kind.feeds.write().insert(namespace.to_owned(), Arc::clone(&feed));
        let driver = FeedDriver { kind: Arc::clone(kind), feed: Arc::clone(&feed) };
        let task = kind.context.supervisor.spawn(format!("feed of {}", kind.resource), async move {
            tokio::join!(
                driver.watch_for_ever(),
                driver.load_new_partitions(),
                driver.audit_for_ever(),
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

    /// Keeps the objects of exactly the order's shards, and asks for as fresh an attempt as it does.
    pub(crate) fn direct(&self, order: &FeedOrder) {
        let FeedOrder { ref shards, ref needed, recheck_since } = *order;
        let state = &mut *self.state.lock();
        if state.needed != *needed {
            state.needed.clone_from(needed);
            self.has_unloaded.notify_one();
        }
        let dropped: Vec<_> = state.partitions.extract_if(.., |shard, _| !shards.contains(shard)).collect();
        if !dropped.is_empty() {
            state.behind.retain(|shard, _| shards.contains(shard));
            // The caller renews the Leases, and freeing a shard takes as long as it is large.
            tokio::task::spawn_blocking(move || drop(dropped));
        }
        for &shard in shards {
            state.partitions.entry(shard).or_insert_with(|| {
                state.tickets_issued += 1;
                self.has_unloaded.notify_one();
                (state.tickets_issued, Partition::default())
            });
        }
        self.recheck_since
            .send_if_modified(|since| std::mem::replace(since, recheck_since.max(*since)) < recheck_since);
    }

    /// Breaks the chain of watches, and cuts the present one short.
    fn demand_relist(&self) {
        self.state.lock().restart_chain(None);
        self.recheck_since.send_replace(Moment::now());
    }

    /// Serves nothing until everything has been listed and decoded again.
    pub(crate) fn distrust_cache(&self) {
        let mut state = self.state.lock();
        state.is_void = true;
        state.partitions.values_mut().for_each(|(_, partition)| partition.void());
        state.proof.wait(Moment::now());
        drop(state);
        self.demand_relist();
    }

    pub(crate) fn audit_soon(&self) {
        self.wants_audit.notify_one();
    }

    /// The feed's health, for one shard or by itself.
    pub(crate) fn report(&self, shard: Option<Shard>, now: Moment) -> Report {
        let state = self.state.lock();
        let mut report = state.proof.report(&self.check, self.essential);
        if state.is_absent {
            // There is nothing to watch, for any replica.
            return Report { proven_until: now, attempted: Some(now), failure: None, ..report };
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

    fn entries(&self, shard: Shard, namespace: Option<&str>) -> Vec<(Key, Entry)> {
        let state = self.state.lock();
        let entries = state.partition(shard).into_iter().flat_map(|partition| partition.entries(namespace));
        entries.map(|(key, entry)| (key, entry.clone())).collect()
    }
}

impl State {
    fn partition(&self, shard: Shard) -> Option<&Partition> {
        self.partitions.get(&shard).map(|(_, partition)| partition)
    }

    /// The revision of the oldest LIST that `shard` rests on. `None` while one is missing.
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

    fn tickets(&self, wanted: impl Fn(&Partition) -> bool) -> BTreeMap<Shard, Ticket> {
        let partitions = self.partitions.iter().filter(|(_, (_, partition))| wanted(partition));
        partitions.map(|(&shard, &(ticket, _))| (shard, ticket)).collect()
    }

    fn redeem(&mut self, shard: Shard, ticket: Ticket) -> Option<&mut Partition> {
        self.partitions
            .get_mut(&shard)
            .filter(|(issued, _)| *issued == ticket)
            .map(|(_, partition)| partition)
    }

    /// Starts a new chain of watches at `cursor`, or with a LIST.
    fn restart_chain(&mut self, cursor: Option<String>) {
        self.cursor = cursor;
        self.chain += 1;
    }

    fn record(&mut self, shard: Shard, key: Key, resource_version: &str, object: Object) -> Option<Change> {
        let cursor = revision(self.cursor.as_deref()?);
        self.partition_mut(shard)?.record(key, revision(resource_version), object, cursor)
    }
}
