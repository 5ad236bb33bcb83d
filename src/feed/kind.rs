//! One kind with one pair of selectors: how to ask for it, its running feeds, and who listens.

use std::any::TypeId;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kube::core::{ApiResource, ObjectMeta};
use parking_lot::{Mutex, RwLock};

use super::Feed;
use super::partition::{Change, Decoded, Entry, Key, Object, home};
use super::upstream::Upstream;
use crate::observe::Metrics;
use crate::protocol::{Check, Extent, Moment, Presence, Shard};
use crate::runtime::ring_link::RingLink;

/// Watches with equal identities share their feeds.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) rust_type: TypeId,
    /// The type of its `trim`, and the address of what that has captured, if anything.
    pub(crate) trim: Option<(TypeId, usize)>,
    pub(crate) api: ApiResource,
    pub(crate) is_namespaced: bool,
    pub(crate) metadata_only: bool,
    pub(crate) label_selector: String,
    pub(crate) field_selector: String,
    /// The one namespace that is watched, if there is only one.
    pub(crate) within: Option<String>,
}

impl Identity {
    /// The namespaces of its feeds in a ring that lists `listed`. The empty name stands for the whole cluster.
    pub(crate) fn places<'a>(&'a self, listed: &'a [String]) -> Vec<&'a str> {
        match &self.within {
            Some(namespace) => vec![namespace],
            None if listed.is_empty() || !self.is_namespaced => vec![""],
            None => listed.iter().map(String::as_str).collect(),
        }
    }
}

pub(crate) type Decode = Box<dyn Fn(&str) -> Decoded + Send + Sync>;
pub(crate) type Listener = Box<dyn Fn(Shard, &Change) + Send + Sync>;

pub(crate) struct WatchedKind {
    pub(crate) identity: Identity,
    /// As RBAC's messages spell it.
    pub(crate) resource: String,
    pub(super) page_size: u32,
    pub(super) decode: Decode,
    pub(crate) meta: fn(&Object) -> Option<&ObjectMeta>,
    pub(super) upstream: Arc<Upstream>,
    pub(super) metrics: Arc<Metrics>,
    essential: AtomicBool,
    extent: Mutex<Extent>,
    /// A kind is absent only if the server says so. If asking has failed, it counts as present.
    presence: Mutex<Presence>,
    /// Whether the kind is stored at another version than the watched one, and when discovery was asked.
    pub(super) is_converted: tokio::sync::Mutex<Option<(bool, Moment)>>,
    listeners: RwLock<Vec<Listener>>,
    /// By namespace; the one feed of cluster scope is under the empty name.
    pub(super) feeds: RwLock<HashMap<String, Arc<Feed>>>,
}

impl WatchedKind {
    pub(crate) fn new(
        identity: Identity,
        page_size: u32,
        decode: Decode,
        meta: fn(&Object) -> Option<&ObjectMeta>,
        upstream: Arc<Upstream>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let ApiResource { plural, group, .. } = &identity.api;
        Self {
            resource: if group.is_empty() { plural.clone() } else { format!("{plural}.{group}") },
            identity,
            page_size,
            decode,
            meta,
            upstream,
            metrics,
            essential: AtomicBool::new(false),
            extent: Mutex::default(),
            presence: Mutex::new(Presence::Unknown),
            is_converted: Default::default(),
            listeners: RwLock::default(),
            feeds: RwLock::default(),
        }
    }

    pub(super) fn ring(&self) -> &RingLink {
        &self.upstream.ring
    }

    pub(crate) fn make_essential(&self) {
        self.essential.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_essential(&self) -> bool {
        self.essential.load(Ordering::Relaxed)
    }

    /// Several controllers can share this kind, and want different parts of it. The widest extent wins.
    pub(crate) fn extend(&self, wanted: Extent) {
        let extent = &mut *self.extent.lock();
        *extent = wanted.max(*extent);
    }

    pub(crate) fn extent(&self) -> Extent {
        *self.extent.lock()
    }

    pub(crate) fn presence(&self) -> Presence {
        *self.presence.lock()
    }

    /// Returns the presence before.
    pub(super) fn set_presence(&self, presence: Presence) -> Presence {
        std::mem::replace(&mut self.presence.lock(), presence)
    }

    pub(crate) fn listen(&self, listener: Listener) {
        self.listeners.write().push(listener);
    }

    /// Listeners run users' code, which may read the cache. So the caller must hold no lock of a feed.
    pub(super) fn announce(&self, shard: Shard, change: &Change) {
        self.listeners.read_recursive().iter().for_each(|listener| listener(shard, change));
    }

    /// The name of the feed for `namespace`, which is empty in cluster scope.
    pub(crate) fn check(&self, namespace: &str) -> Check {
        let selectors = [self.identity.label_selector.as_str(), &self.identity.field_selector];
        Check {
            verb: Check::WATCH.into(),
            resource: self.resource.clone(),
            namespace: (!namespace.is_empty()).then(|| namespace.to_owned()),
            selector: selectors.into_iter().filter(|it| !it.is_empty()).collect::<Vec<_>>().join(";"),
            ..Check::default()
        }
    }

    pub(super) fn group_path(&self) -> String {
        let ApiResource { group, api_version, .. } = &self.identity.api;
        format!("/{}/{api_version}", if group.is_empty() { "api" } else { "apis" })
    }

    /// The path of the collection in `namespace`, or in all if that is empty.
    pub(crate) fn path(&self, namespace: &str) -> String {
        let within = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
        format!("{}{within}/{}", self.group_path(), self.identity.api.plural)
    }

    pub(crate) fn running_feeds(&self) -> Vec<Arc<Feed>> {
        self.feeds.read().values().cloned().collect()
    }

    /// The running feed and the shard of an object's [`home`].
    fn locate(&self, home: &str) -> Option<(Arc<Feed>, Shard)> {
        let feeds = self.feeds.read();
        Some((Arc::clone(feeds.get("").or_else(|| feeds.get(home))?), self.ring().shard_of(home)?))
    }

    pub(crate) fn get(&self, namespace: &str, name: &str) -> Option<Entry> {
        let (feed, shard) = self.locate(home(namespace, name))?;
        feed.state.lock().partition(shard)?.get(namespace, name).cloned()
    }

    pub(crate) fn in_namespace(&self, namespace: &str) -> Vec<(Key, Entry)> {
        self.locate(namespace).map(|(feed, shard)| feed.entries(shard, Some(namespace))).unwrap_or_default()
    }

    pub(crate) fn in_shard(&self, shard: Shard) -> Vec<(Key, Entry)> {
        self.running_feeds().iter().flat_map(|feed| feed.entries(shard, None)).collect()
    }

    /// Every object that this replica has.
    pub(crate) fn everything(&self) -> Vec<(Key, Entry)> {
        let shards = 0..self.ring().shard_count().unwrap_or(0);
        shards.flat_map(|shard| self.in_shard(shard)).collect()
    }

    /// Whether a reconcile in `home`, under the tenure of `shard`, can rely on this kind. All that it may
    /// read must be cached and have the last holder's writes, and the watches must be proven.
    pub(crate) fn serves(&self, home: &str, shard: Shard, now: Moment) -> bool {
        let serves = |feed: &Arc<Feed>| {
            !feed.is_behind(shard)
                && feed.report(Some(shard), now).is_proven_since(Moment::default(), now, self.ring().timing())
        };
        if self.extent().is_whole_for(shard) {
            let feeds = self.running_feeds();
            return !feeds.is_empty() && feeds.iter().all(serves);
        }
        self.identity.within.as_ref().is_some_and(|within| within != home)
            || self.locate(home).is_some_and(|(feed, _)| serves(&feed))
    }

    /// As [`Self::serves`], under the tenure of the shard that `home` belongs to.
    pub(crate) fn is_proven_in(&self, home: &str, now: Moment) -> bool {
        self.ring().shard_of(home).is_some_and(|shard| self.serves(home, shard, now))
    }

    pub(crate) fn record(&self, key: Key, resource_version: &str, object: Object) {
        let Some((feed, shard)) = self.locate(key.home()) else { return };
        let change = feed.record(shard, key, resource_version, object);
        change.into_iter().for_each(|change| self.announce(shard, &change));
    }
}
