//! Carries out the machine's orders on feeds, gates and queues, and reports their health back.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::machine::{Health, Orders, ShardHealth};
use crate::clock::Moment;
use crate::controller::{Controller, Estate};
use crate::feed::{Feed, Kind, Presence, Running};
use crate::gate::Rights;
use crate::health::FailingWork;
use crate::shard::Shard;

pub(super) struct Watchers {
    estate: Arc<Estate>,
    rights: Arc<Rights>,
    controllers: Vec<Arc<Controller>>,
    kinds: Vec<Watched>,
    /// Empty in cluster scope.
    namespaces: Vec<String>,
    /// Where feeds run: each listed namespace with its shard, or the empty name with all shards.
    places: Vec<(String, Option<Shard>)>,
    orders: Orders,
}

struct Watched {
    kind: Arc<Kind>,
    was_absent: bool,
    /// By index into `places`.
    feeds: HashMap<usize, Running>,
}

impl Watchers {
    pub(super) fn new(
        estate: Arc<Estate>,
        rights: Arc<Rights>,
        controllers: Vec<Arc<Controller>>,
        kinds: Vec<Arc<Kind>>,
        namespaces: Vec<String>,
    ) -> Self {
        let kinds = kinds
            .into_iter()
            .map(|kind| Watched { kind, was_absent: false, feeds: HashMap::new() })
            .collect();
        Self { estate, rights, controllers, kinds, namespaces, places: Vec::new(), orders: Orders::default() }
    }

    /// `takeover` gives the trace of a shard's acquisition.
    pub(super) fn obey(&mut self, orders: Orders, mut takeover: impl FnMut(Shard) -> Option<String>) {
        let earlier = std::mem::replace(&mut self.orders, orders);
        let dropped = earlier.shards.keys().filter(|shard| !self.orders.shards.contains_key(shard));
        for &shard in self.orders.shards.keys().chain(dropped) {
            let valid_until = self.orders.shards.get(&shard).and_then(|order| order.valid_until);
            if self.estate.gate.set(shard, valid_until, || takeover(shard)) {
                self.controllers.iter().for_each(|controller| controller.review(shard));
            }
        }
        self.rights.probe(&self.orders.probes);
        self.direct_feeds();
    }

    fn direct_feeds(&mut self) {
        let Self { estate, controllers, namespaces, places, orders, .. } = self;
        if places.is_empty() && estate.site.shard_count.get().is_some() {
            places.extend(
                namespaces.iter().map(|namespace| (namespace.clone(), estate.site.shard_of(namespace))),
            );
            places.extend(namespaces.is_empty().then(|| (String::new(), None)));
        }
        for Watched { kind, was_absent, feeds } in &mut self.kinds {
            // A reconciler may do more, or less, now that a kind has come or gone.
            let is_absent = kind.presence() == Presence::Absent;
            if std::mem::replace(was_absent, is_absent) != is_absent {
                for controller in controllers.iter().filter(|controller| controller.needs(kind)) {
                    estate.gate.held().into_iter().for_each(|shard| controller.review(shard));
                }
            }
            if !controllers.iter().any(|controller| controller.needs(kind)) {
                feeds.clear();
                continue;
            }
            for (index, (namespace, only)) in places.iter().enumerate() {
                let wanted =
                    orders.shards.iter().filter(|&(&shard, _)| only.is_none_or(|only| only == shard));
                let shards: Vec<_> = wanted.clone().map(|(&shard, _)| shard).collect();
                let probe = (!orders.probes.is_empty())
                    .then(|| orders.probes.get(&kind.check(namespace)).copied())
                    .flatten();
                // In cluster scope a standby watches too, so it knows its health before it is needed.
                if shards.is_empty() && probe.is_none() && only.is_some() {
                    feeds.remove(&index);
                    continue;
                }
                let recheck_since =
                    wanted.map(|(_, order)| order.recheck_since).max().max(probe).unwrap_or_default();
                let running = feeds.entry(index).or_insert_with(|| Running::start(kind, namespace, &shards));
                running.feed.direct(&shards, recheck_since);
            }
        }
    }

    pub(super) fn health(&mut self, now: Moment) -> Health {
        // A kind may have been installed since the last orders; its feeds must count from now.
        if self
            .kinds
            .iter()
            .any(|it| it.feeds.is_empty() && self.controllers.iter().any(|c| c.needs(&it.kind)))
        {
            self.direct_feeds();
        }
        let lacking = self.rights.lacking();
        let mut shards = BTreeMap::new();
        for &shard in self.orders.shards.keys() {
            let is_concerned = |namespace: &String| self.estate.site.shard_of(namespace) == Some(shard);
            let loops = self.controllers.iter().map(|controller| controller.report(now));
            let rights =
                lacking.iter().filter(|report| report.check.namespace.as_ref().is_none_or(is_concerned));
            let reports = loops.chain(rights.cloned()).collect();
            let gate = &self.estate.gate;
            let (quiet_from, wanted_cover) = (gate.quiet_from(shard), gate.wanted_cover(shard));
            shards.insert(shard, ShardHealth { reports, quiet_from, wanted_cover });
        }
        let writes = self
            .orders
            .probes
            .keys()
            .filter_map(|check| Some((Arc::clone(check), self.rights.report(check)?)));
        let mut probes: BTreeMap<_, _> = writes.collect();
        for (&index, Running { feed, .. }) in self.kinds.iter().flat_map(|watched| &watched.feeds) {
            let only = self.places.get(index).and_then(|&(_, only)| only);
            for (&shard, health) in
                shards.iter_mut().filter(|&(&shard, _)| only.is_none_or(|only| only == shard))
            {
                health.reports.push(feed.report(Some(shard), now));
            }
            if self.orders.probes.contains_key(&feed.check) {
                probes.insert(Arc::clone(&feed.check), feed.report(None, now));
            }
        }
        let failing = self.controllers.iter().map(|controller| controller.failing()).reduce(FailingWork::and);
        Health { shards, probes, barred: false, failing: failing.unwrap_or_default() }
    }

    pub(super) fn feeds(&self) -> impl Iterator<Item = &Feed> {
        self.kinds.iter().flat_map(|watched| watched.feeds.values()).map(|running| &*running.feed)
    }
}

/// However the driver ends, nothing is written afterwards.
impl Drop for Watchers {
    fn drop(&mut self) {
        self.estate.gate.shut_all();
    }
}
