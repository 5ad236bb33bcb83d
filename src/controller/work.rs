//! Controllers as a ring's work: its orders become feeds and queued objects.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::Controller;
use super::status::ControllersStatus;
use crate::client::Context;
use crate::feed::{Feed, Presence, Running, WatchedKind};
use crate::gate::Gate;
use crate::observe::WorkStatus;
use crate::protocol::{CatchUp, FailingWork, Health, Moment, Orders, Shard};
use crate::ring::{Replica, Work};

pub(crate) struct Controllers {
    context: Arc<Context>,
    gate: Arc<Gate>,
    controllers: Vec<Arc<Controller>>,
    kinds: Vec<Feeds>,
    /// Empty in cluster scope.
    namespaces: Vec<String>,
    /// Where feeds run: each listed namespace with its shard, or the empty name with all shards.
    places: Vec<(String, Option<Shard>)>,
}

struct Feeds {
    kind: Arc<WatchedKind>,
    was_absent: bool,
    /// By index into `places`.
    running: HashMap<usize, Running>,
}

impl Controllers {
    pub(super) fn new(
        replica: &Replica,
        controllers: Vec<Arc<Controller>>,
        kinds: Vec<Arc<WatchedKind>>,
        namespaces: Vec<String>,
    ) -> Self {
        let kinds = kinds.into_iter().map(|kind| Feeds { kind, was_absent: false, running: HashMap::new() });
        let (context, gate) = (Arc::clone(&replica.context), Arc::clone(&replica.gate));
        Self { context, gate, controllers, kinds: kinds.collect(), namespaces, places: Vec::new() }
    }

    fn feeds(&self) -> impl Iterator<Item = &Feed> {
        self.kinds.iter().flat_map(|feeds| feeds.running.values()).map(|running| &*running.feed)
    }
}

impl Work for Controllers {
    fn names(&self) -> BTreeSet<String> {
        self.controllers.iter().map(|controller| controller.name().to_owned()).collect()
    }

    fn warm(&mut self, orders: &Orders) {
        let Self { context, gate, controllers, namespaces, places, .. } = self;
        if places.is_empty() && context.shard_count.get().is_some() {
            places
                .extend(namespaces.iter().map(|namespace| (namespace.clone(), context.shard_of(namespace))));
            places.extend(namespaces.is_empty().then(|| (String::new(), None)));
        }
        for Feeds { kind, was_absent, running } in &mut self.kinds {
            // A reconciler may do more, or less, now that a kind has come or gone.
            let is_absent = kind.presence() == Presence::Absent;
            if std::mem::replace(was_absent, is_absent) != is_absent {
                for controller in controllers.iter().filter(|controller| controller.needs(kind)) {
                    gate.held().into_iter().for_each(|shard| controller.review(shard));
                }
            }
            if !controllers.iter().any(|controller| controller.needs(kind)) {
                running.clear();
                continue;
            }
            for (index, (namespace, only)) in places.iter().enumerate() {
                let Some(order) = orders.for_feed(*only, || kind.check(namespace)) else {
                    running.remove(&index);
                    continue;
                };
                let running = running.entry(index).or_insert_with(|| Running::start(kind, namespace, &order));
                running.feed.direct(&order);
            }
        }
    }

    fn catch_up(&mut self, shard: Shard, catch_up: &Arc<CatchUp>) {
        self.feeds().for_each(|feed| feed.catch_up(shard, catch_up));
    }

    fn serve(&mut self, shard: Shard) {
        self.controllers.iter().for_each(|controller| controller.review(shard));
    }

    fn stop(&mut self, shard: Shard) {
        self.controllers.iter().for_each(|controller| controller.review(shard));
    }

    fn report(&mut self, orders: &Orders, health: &mut Health, now: Moment) {
        // A kind may have been installed since the last orders; its feeds must count from now.
        let is_needed = |kind| self.controllers.iter().any(|controller| controller.needs(kind));
        if self.kinds.iter().any(|feeds| feeds.running.is_empty() && is_needed(&feeds.kind)) {
            self.warm(orders);
        }
        for shard in health.shards.values_mut() {
            shard.reports.extend(self.controllers.iter().map(|controller| controller.report(now)));
        }
        for (&index, Running { feed, .. }) in self.kinds.iter().flat_map(|feeds| &feeds.running) {
            let only = self.places.get(index).and_then(|&(_, only)| only);
            health.add_feed(orders, only, &feed.check, |shard| feed.report(shard, now));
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
