//! Controllers as a ring's work: its orders become feeds and queued objects.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::{CancellationToken, DropGuard};

use super::Controller;
use super::status::ControllersStatus;
use super::tenures::Tenures;
use crate::feed::{Feed, Presence, Running, WatchedKind};
use crate::observe::WorkStatus;
use crate::protocol::{
    CatchUp, Extent, FailingWork, Health, Moment, Orders, Profile, Reach, Shard, millis, shard_of,
};
use crate::ring::{Replica, Work};

pub(crate) struct Controllers {
    pub(super) replica: Arc<Replica>,
    pub(super) controllers: Vec<Arc<Controller>>,
    pub(super) kinds: Vec<Feeds>,
    /// Empty in cluster scope.
    pub(super) listed: Vec<String>,
    pub(super) audit_period: Duration,
    pub(super) has_singleton: bool,
    pub(super) tenures: Arc<Tenures>,
    pub(super) stopping: CancellationToken,
    pub(super) _ended: DropGuard,
}

pub(super) struct Feeds {
    kind: Arc<WatchedKind>,
    was_absent: bool,
    /// Where they may run: a namespace, or the empty name for all. Known once the shard count is.
    places: Vec<(String, Reach)>,
    /// By index into `places`.
    running: HashMap<usize, Running>,
}

impl Feeds {
    pub(super) fn new(kind: Arc<WatchedKind>) -> Self {
        Self { kind, was_absent: false, places: Vec::new(), running: HashMap::new() }
    }
}

impl Controllers {
    /// Completes when a graceful shutdown has been asked for, and no reconcile runs any more. One that
    /// blocks its thread is not waited for past its time-out, since the shards are held meanwhile.
    pub(crate) fn finished(&self) -> impl Future<Output = ()> + use<> {
        let (stopping, controllers) = (self.stopping.clone(), self.controllers.clone());
        async move {
            stopping.cancelled().await;
            let is_busy = |it: &Arc<Controller>| {
                it.queue.lock().running_since().any(|since| Moment::now().since(since) < it.spec.timeout)
            };
            while controllers.iter().any(is_busy) {
                tokio::time::sleep(millis(100)).await;
            }
        }
    }

    fn feeds(&self) -> impl Iterator<Item = &Feed> {
        self.kinds.iter().flat_map(|feeds| feeds.running.values()).map(|running| &*running.feed)
    }

    fn review(&self, shard: Shard) {
        self.controllers.iter().for_each(|controller| controller.review(shard));
        self.tenures.changed.send_replace(());
    }
}

impl Work for Controllers {
    fn describe(&self, profile: &mut Profile) {
        let specs = self.controllers.iter().map(|controller| &controller.spec);
        profile.controllers = specs.clone().map(|spec| spec.name.to_string()).collect();
        profile.unsharded =
            specs.filter(|spec| spec.is_unsharded()).map(|spec| spec.name.to_string()).collect();
        profile.has_singleton = self.has_singleton;
    }

    fn warm(&mut self, orders: &Orders) {
        let Self { replica, controllers, listed, audit_period, .. } = self;
        let Some(shard_count) = replica.ring.shard_count() else { return };
        for Feeds { kind, was_absent, places, running } in &mut self.kinds {
            places.retain(|(_, reach)| reach.shard_count == shard_count);
            if places.is_empty() {
                places.extend(kind.identity.places(listed).into_iter().map(|namespace| {
                    let only = (!namespace.is_empty()).then(|| shard_of(namespace, shard_count));
                    (namespace.to_owned(), Reach { only, extent: kind.extent(), shard_count })
                }));
            }
            // When a CRD is installed or removed, a reconciler may have children to make or to skip. No event
            // says so, so every object is reconciled.
            let is_absent = kind.presence() == Presence::Absent;
            if std::mem::replace(was_absent, is_absent) != is_absent {
                for controller in controllers.iter().filter(|controller| controller.needs(kind)) {
                    replica.gate.held().into_iter().for_each(|shard| controller.review(shard));
                }
            }
            if !is_needed(kind, controllers) {
                running.clear();
                continue;
            }
            for (index, (namespace, reach)) in places.iter().enumerate() {
                let Some(order) = orders.for_feed(*reach, || kind.check(namespace)) else {
                    running.remove(&index);
                    continue;
                };
                let running = running.entry(index).or_insert_with(|| {
                    Running::start(kind, namespace, &order, *audit_period, &replica.supervisor)
                });
                running.feed.direct(&order);
            }
        }
    }

    fn catch_up(&mut self, shard: Shard, catch_up: &Arc<CatchUp>) {
        self.feeds().for_each(|feed| feed.catch_up(shard, catch_up));
    }

    fn serve(&mut self, shard: Shard) {
        self.review(shard);
    }

    fn stop(&mut self, shard: Shard) {
        self.review(shard);
    }

    fn report(&mut self, orders: &Orders, health: &mut Health, now: Moment) {
        // A controller's CRD may have been installed since the last orders. Its related feeds start now, or the
        // shards would count as proven without them.
        if self
            .kinds
            .iter()
            .any(|feeds| feeds.running.is_empty() && is_needed(&feeds.kind, &self.controllers))
        {
            self.warm(orders);
        }
        for shard in health.shards.values_mut() {
            shard.reports.extend(self.controllers.iter().map(|controller| controller.report(now)));
        }
        for Feeds { places, running, .. } in &self.kinds {
            for (&index, Running { feed, .. }) in running {
                let reach = places.get(index).map(|&(_, reach)| reach).unwrap_or_default();
                health.add_feed(orders, reach, &feed.check, |shard| feed.report(shard, now));
            }
        }
        let failing = self.controllers.iter().map(|controller| controller.failing());
        health.failing = failing.reduce(FailingWork::and).unwrap_or_default();
    }

    fn audit_caches(&mut self) {
        self.feeds().for_each(Feed::audit_soon);
    }

    fn distrust_caches(&mut self) {
        self.feeds().for_each(Feed::distrust_cache);
    }

    fn status(&self) -> Box<dyn WorkStatus> {
        let kinds = self.kinds.iter().map(|feeds| Arc::clone(&feeds.kind)).collect();
        Box::new(ControllersStatus { controllers: self.controllers.clone(), kinds })
    }
}

/// A kind that is kept everywhere may be read by a singleton or a hook, so it runs even if no controller needs it.
fn is_needed(kind: &Arc<WatchedKind>, controllers: &[Arc<Controller>]) -> bool {
    kind.extent() == Extent::Everywhere || controllers.iter().any(|controller| controller.needs(kind))
}
