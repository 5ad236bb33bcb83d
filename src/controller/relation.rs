//! From a change in a cache to the objects that are to be reconciled.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::Controller;
use super::watch::Filter;
use crate::feed::{Change, Key, Object, Origin, WatchedKind};
use crate::protocol::{Extent, Moment, Shard, secs};

/// How long a dropped relation is shown for.
const SHOWN_FOR: Duration = secs(600);

/// The objects to reconcile because of one object of a related kind.
pub(super) type Mapper = Box<dyn Fn(&Object) -> Vec<Key> + Send + Sync>;

pub(super) struct Relation {
    pub(super) filter: Filter,
    /// `None` for the controller's own kind.
    pub(super) mapper: Option<Mapper>,
}

impl Controller {
    pub(super) fn follow(self: &Arc<Self>, kind: &Arc<WatchedKind>, relation: Relation) {
        let (weak, weak_kind) = (Arc::downgrade(self), Arc::downgrade(kind));
        kind.listen(Box::new(move |shard, change| {
            let Some((this, kind)) = weak.upgrade().zip(weak_kind.upgrade()) else { return };
            if (relation.filter)(change) {
                this.take_change(&kind, shard, change, || match &relation.mapper {
                    Some(mapper) => this.related_keys(&kind, mapper, change),
                    None => vec![change.key.clone()],
                });
            }
        }));
    }

    /// Takes in a change to an object of `kind` in `shard`, which concerns the objects that `keys` finds.
    pub(super) fn take_change(
        &self,
        kind: &WatchedKind,
        shard: Shard,
        change: &Change,
        keys: impl FnOnce() -> Vec<Key>,
    ) {
        if change.origin != Origin::FirstList {
            return keys().into_iter().for_each(|key| self.enqueue_change(key, change.new.as_ref()));
        }
        // A first LIST announces every object. When a shard is gained, all of its objects are queued anyway. But
        // this LIST may end after that, as an auxiliary feed's can, so for a shard that is held they are queued again.
        let held = self.replica.gate.held();
        if held.iter().any(|&held| held == shard || kind.extent().is_whole_for(held)) {
            let mut found = keys();
            found.retain(|it| self.tenure(it.home()).is_some() && self.exists(it));
            self.add(found, super::Queue::add_to_sweep, Moment::now());
        }
    }

    fn related_keys(&self, kind: &WatchedKind, mapper: &Mapper, change: &Change) -> Vec<Key> {
        let mut keys = Vec::new();
        for object in change.old.iter().chain(&change.new) {
            match catch_unwind(AssertUnwindSafe(|| mapper(object))) {
                Ok(found) => keys.extend(found),
                Err(_) => self.note_dropped(kind, change, "its mapper panicked"),
            }
        }
        if self.spec.primary.identity.is_namespaced
            && keys.extract_if(.., |key| key.namespace.is_empty()).last().is_some()
        {
            let why = "it names an object without its namespace; use `watches`, and `within` in its mapper";
            self.note_dropped(kind, change, why);
        }
        let may_cross = self.spec.is_unsharded()
            || kind.extent() == Extent::Everywhere
            || self.replica.ring.shard_count() == Some(1);
        // A mapper may name an object in another namespace, which another replica may hold. The trigger is dropped
        // even if the two happen to share a shard, or the operator would work in tests and fail with other names.
        let crossing = keys.extract_if(.., |key| !may_cross && key.home() != change.key.home()).last();
        if let Some(key) = crossing {
            // A mapper can take a name from anywhere in a user's object, and this text goes on a Lease. So it is
            // cut short, and loses its control characters.
            let named: String = key.to_string().chars().filter(|it| !it.is_control()).take(100).collect();
            let why =
                format!("it names {named}, in another namespace; use `Watch::everywhere` or `unsharded`");
            self.note_dropped(kind, change, &why);
        }
        keys
    }

    fn note_dropped(&self, kind: &WatchedKind, change: &Change, why: &str) {
        // A shard's standby maps the same change as its holder, so only the holder reports it. A kind that is
        // kept everywhere has no one holder, and each replica reports its own.
        if kind.extent() != Extent::Everywhere && self.tenure(change.key.home()).is_none() {
            return;
        }
        let (name, now) = (self.name(), Moment::now());
        self.replica.metrics.dropped_relations.with_label_values(&[name]).inc();
        let text = format!("controller {name} ignores {} {}: {why}", kind.identity.api.kind, change.key);
        if self.dropped_relation(now).is_none() {
            tracing::error!(controller = name, "{text}");
        }
        *self.last_dropped.lock() = Some((text, now));
    }

    pub(super) fn dropped_relation(&self, now: Moment) -> Option<String> {
        self.last_dropped.lock().clone().filter(|&(_, at)| now.since(at) < SHOWN_FOR).map(|(text, _)| text)
    }
}
