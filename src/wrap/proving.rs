//! Which watches the ring is told of, and their proofs: the operator's own on the holder, and probes of the same
//! collections on a standby.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::probe::Probe;
use super::shared::Shared;
use super::watched::Watched;
use crate::feed::chain::SharedChain;
use crate::protocol::{Check, Health, Moment, Operator, Orders, Reach, Report};

/// The ring is told of this many watches, so that a member's Lease stays small. Others are still
/// relayed and mended, but their failure moves no shard.
const MOST_WATCHES: usize = 128;
const LONGEST_URL: usize = 512;

pub(super) struct Proving {
    shared: Arc<Shared>,
    /// Those of the operator's own watches that the ring is told of, as of the last report.
    own: BTreeMap<Watched, Arc<SharedChain>>,
    is_at_work: bool,
    /// What the other members have published of their operators, and the watches parsed from that.
    heard: (Vec<Arc<Operator>>, BTreeSet<Watched>),
    probes: BTreeMap<Watched, Probe>,
}

impl Proving {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let (own, is_at_work, heard, probes) = Default::default();
        Self { shared, own, is_at_work, heard, probes }
    }

    /// Takes in what the other members have published of their operators.
    pub(super) fn hear(&mut self, operators: &[Arc<Operator>]) {
        if operators != self.heard.0 {
            let urls = operators.iter().flat_map(|operator| operator.watches.iter().take(MOST_WATCHES));
            self.heard = (operators.to_vec(), urls.filter_map(|url| Watched::parse(url)).collect());
        }
    }

    pub(super) fn obey(&mut self, orders: &Orders) {
        self.direct_probes(orders, &BTreeMap::new());
        let rechecks = orders.shards.values().map(|order| order.recheck_since);
        self.shared
            .ask_for_recheck(rechecks.chain(orders.probes.values().copied()).max().unwrap_or_default());
    }

    /// Adds a report on each watch to `health`, and returns those reports. `operator` gets what is to be published
    /// of the watches. The shared state must not be locked.
    pub(super) fn report(
        &mut self,
        orders: &Orders,
        health: &mut Health,
        operator: &mut Operator,
        now: Moment,
    ) -> Vec<Report> {
        let instance = self.shared.instance();
        let own = instance.iter().flat_map(|instance| instance.watchers.lock().proofs(now));
        let own = own.filter(|(watched, _)| watched.url().len() <= LONGEST_URL).take(MOST_WATCHES).collect();
        let former = std::mem::replace(&mut self.own, own);
        self.is_at_work = instance.is_some_and(|instance| instance.tenures.get().is_some());
        let published = self.own.keys().filter(|_| self.is_at_work);
        let of_the_ring: BTreeSet<_> = self.heard.1.iter().chain(published.clone()).cloned().collect();
        if !of_the_ring.is_empty() {
            self.shared.state.lock().ring_watches = of_the_ring.into_iter().take(MOST_WATCHES).collect();
        }
        operator.watches = published.map(|watched| watched.url().to_owned()).collect();
        self.direct_probes(orders, &former);

        let probes = self.probes.iter().map(|(watched, probe)| (watched, &probe.chain));
        let reports = self.own.iter().chain(probes).map(|(watched, chain)| {
            let report = chain.lock().report(&watched.0, true, now);
            health.add_feed(orders, self.reach(watched), &watched.0, |_| report.clone());
            report
        });
        reports.collect()
    }

    /// After a restore of etcd, the probes' cursors may name versions that no longer exist.
    pub(super) fn restart_probes(&mut self) {
        self.probes.clear();
    }

    fn reach(&self, watched: &Watched) -> Reach {
        Reach::sharded(watched.0.namespace.as_deref().and_then(|it| self.shared.ring().shard_of(it)))
    }

    /// Runs a probe for each watch that the ring wants proven and that the operator does not have open
    /// itself. `former` has the watches that the operator had at the last report.
    fn direct_probes(&mut self, orders: &Orders, former: &BTreeMap<Watched, Arc<SharedChain>>) {
        let of_the_ring =
            if self.is_at_work { Vec::new() } else { self.shared.state.lock().ring_watches.clone() };
        let is_ordered = |it: &Watched| orders.shards.keys().any(|&shard| self.reach(it).concerns(shard));
        let asked = orders.probes.keys().filter(|check| check.verb == Check::WATCH);
        let wanted: BTreeSet<_> = (of_the_ring.into_iter().filter(is_ordered))
            .chain(asked.filter_map(|check| Watched::parse(&check.selector)))
            .filter(|watched| !self.own.contains_key(watched))
            .collect();
        self.probes.retain(|watched, _| wanted.contains(watched));
        for watched in wanted {
            self.probes
                .entry(watched)
                .or_insert_with_key(|it| Probe::start(&self.shared, it, former.get(it)));
        }
    }
}
