//! One kind with one pair of selectors: how to ask for it, its running feeds, and who listens.

use std::any::TypeId;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kube::core::{ApiResource, ObjectMeta};
use parking_lot::{Mutex, RwLock};

use super::Feed;
use super::partition::{Change, Decoded, Entry, Key, Object, home};
use crate::client::Context;
use crate::protocol::{Check, Moment, Shard};

/// Watches with equal identities share their feeds.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) rust_type: TypeId,
    pub(crate) api: ApiResource,
    pub(crate) is_namespaced: bool,
    pub(crate) metadata_only: bool,
    pub(crate) label_selector: String,
    pub(crate) field_selector: String,
}

pub(crate) type Decode = Box<dyn Fn(&str) -> Decoded + Send + Sync>;
pub(crate) type Listener = Box<dyn Fn(Shard, &Change) + Send + Sync>;

/// Whether the API server knows the kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Unknown,
    Absent,
    /// Also when asking failed: a kind is missing only if the server says so.
    Present,
}

pub(crate) struct WatchedKind {
    pub(crate) identity: Identity,
    /// As RBAC's messages spell it.
    pub(crate) resource: String,
    pub(super) page_size: u32,
    pub(super) decode: Decode,
    pub(crate) meta: fn(&Object) -> Option<&ObjectMeta>,
    pub(super) context: Arc<Context>,
    essential: AtomicBool,
    presence: Mutex<Presence>,
    /// Whether it is stored at another version than the watched one, and when that was asked.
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
        context: Arc<Context>,
    ) -> Self {
        let ApiResource { plural, group, .. } = &identity.api;
        Self {
            resource: if group.is_empty() { plural.clone() } else { format!("{plural}.{group}") },
            identity,
            page_size,
            decode,
            meta,
            context,
            essential: AtomicBool::new(false),
            presence: Mutex::new(Presence::Unknown),
            is_converted: Default::default(),
            listeners: RwLock::default(),
            feeds: RwLock::default(),
        }
    }

    pub(crate) fn make_essential(&self) {
        self.essential.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_essential(&self) -> bool {
        self.essential.load(Ordering::Relaxed)
    }

    pub(crate) fn presence(&self) -> Presence {
        *self.presence.lock()
    }

    /// Returns what it was.
    pub(super) fn set_presence(&self, presence: Presence) -> Presence {
        std::mem::replace(&mut self.presence.lock(), presence)
    }

    pub(crate) fn listen(&self, listener: Listener) {
        self.listeners.write().push(listener);
    }

    /// Listeners run users' code, so no lock of a feed may be held.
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
        Some((Arc::clone(feeds.get("").or_else(|| feeds.get(home))?), self.context.shard_of(home)?))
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

    /// Whether the cache for `home` is filled and caught up, and its watch known to work.
    pub(crate) fn serves(&self, home: &str, now: Moment) -> bool {
        let caught_up = self.locate(home).filter(|(feed, shard)| !feed.is_behind(*shard));
        let report = caught_up.map(|(feed, shard)| feed.report(Some(shard), now));
        report.is_some_and(|report| report.is_proven_since(Moment::default(), now, self.context.timing()))
    }

    pub(crate) fn record(&self, key: Key, resource_version: &str, object: Object) {
        let Some((feed, shard)) = self.locate(key.home()) else { return };
        let change = feed.state.lock().record(shard, key, resource_version, object);
        change.into_iter().for_each(|change| self.announce(shard, &change));
    }
}
