//! Reading what a feed has stored.

use std::sync::Arc;

use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;

use super::selection::Selection;
use super::{Watch, Watchable};
use crate::feed::{Entry, Key, Presence, WatchedKind, revision};
use crate::gate::{Gate, MOST_REMEMBERED, Pass};
use crate::protocol::Moment;

/// The objects of one [`Watch`], from [`Ring::cache`](crate::Ring::cache).
///
/// A replica has only the objects of the shards that it holds or stands by for. So in a reconcile, a cache is complete for the
/// reconciled object's namespace, and says nothing about any other. It is complete for all of them if its watch is
/// kept [everywhere](Watch::everywhere), or the controller is [unsharded](crate::ControllerBuilder::unsharded).
///
/// ```
/// # use k8s_openapi::api::core::v1::{ConfigMap, Pod};
/// # use kube::ResourceExt;
/// fn pods_beside(config: &ConfigMap, pods: &dogwatch::Cache<Pod>) -> usize {
///     pods.list(&config.namespace().unwrap_or_default()).len()
/// }
/// ```
pub struct Cache<K: Watchable> {
    pub(super) gate: Arc<Gate>,
    pub(super) selection: Arc<Selection>,
    pub(super) kind: Arc<WatchedKind>,
    pub(super) watch: Watch<K>,
}

impl<K: Watchable> Cache<K> {
    /// One object. For a cluster-scoped kind, `namespace` is empty.
    #[must_use]
    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<K>> {
        typed(self.kind.get(namespace, name)?)
    }

    /// The same by reference, as kube's `Store::get`.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::Node;
    /// # use kube::runtime::reflector::ObjectRef;
    /// fn is_known(nodes: &dogwatch::Cache<Node>, name: &str) -> bool {
    ///     nodes.lookup(&ObjectRef::new(name)).is_some()
    /// }
    /// ```
    #[must_use]
    pub fn lookup(&self, reference: &ObjectRef<K>) -> Option<Arc<K>> {
        let namespace = reference.namespace.as_deref().filter(|_| self.watch.is_namespaced);
        self.get(namespace.unwrap_or_default(), &reference.name)
    }

    /// Every object that this replica has, as kube's `Store::state`. In a mapper that is all that it
    /// could be asked to reconcile.
    ///
    /// ```
    /// # use k8s_openapi::api::core::v1::Node;
    /// fn size_of_cluster(nodes: &dogwatch::Cache<Node>) -> usize {
    ///     nodes.state().len()
    /// }
    /// ```
    #[must_use]
    pub fn state(&self) -> Vec<Arc<K>> {
        self.kind.everything().into_iter().filter_map(|(_, entry)| typed(entry)).collect()
    }

    /// The objects of one namespace, by name.
    #[must_use]
    pub fn list(&self, namespace: &str) -> Vec<Arc<K>> {
        self.kind.in_namespace(namespace).into_iter().filter_map(|(_, entry)| typed(entry)).collect()
    }

    /// The objects that this replica serves now. Over all replicas, each object counts once.
    #[must_use]
    pub fn all(&self) -> Vec<Arc<K>> {
        let entries = self.gate.held().into_iter().flat_map(|shard| self.kind.in_shard(shard));
        entries
            .filter(|(key, _)| self.selection.includes(&key.namespace))
            .filter_map(|(_, entry)| typed(entry))
            .collect()
    }

    /// False if the API server has said that it has no such kind. The cache is then empty.
    #[must_use]
    pub fn is_installed(&self) -> bool {
        self.kind.presence() != Presence::Absent
    }

    /// Whether the cache is filled for `namespace` and its watch is known to work. A reconcile starts
    /// only if that is so of every feed of its controller, except auxiliary ones.
    #[must_use]
    pub fn is_proven(&self, namespace: &str) -> bool {
        self.kind.is_proven_in(namespace, Moment::now())
    }

    /// Stores the reply to a write without waiting for the watch to bring it. The next reconcile
    /// then sees the write, and the one that made it is not run again because of it.
    ///
    /// The object must match the watch's selectors. An update should have had a resourceVersion as
    /// its precondition, as those of [`apply`](crate::apply) have: without one, the reply may show
    /// someone else's change, which the reconcile then counts as seen.
    pub fn record(&self, reply: K) {
        let key = Key::new(reply.meta().namespace.as_deref().unwrap_or_default(), &reply.name_any());
        let resource_version = reply.resource_version().unwrap_or_default();
        let cached = self.kind.get(&key.namespace, &key.name);
        let echo =
            cached.filter(|entry| entry.revision != 0 && entry.revision == revision(&resource_version));
        if let Some((Ok(echo), pass)) = echo.map(|entry| entry.decoded).zip(Pass::current()) {
            let mut echoes = pass.echoes.lock();
            echoes.push(echo);
            return echoes.truncate(MOST_REMEMBERED);
        }
        self.kind.record(key, &resource_version, Arc::new(self.watch.trimmed(reply)));
    }
}

fn typed<K: Watchable>(entry: Entry) -> Option<Arc<K>> {
    entry.decoded.ok()?.downcast().ok()
}

impl<K: Watchable> Clone for Cache<K> {
    fn clone(&self) -> Self {
        let Self { gate, selection, kind, watch } = self;
        Self { gate: gate.clone(), selection: selection.clone(), kind: kind.clone(), watch: watch.clone() }
    }
}
