//! The wrapped operator as a ring's work. Its checks are that its process runs, and that each of its
//! watches works.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::probe::Probe;
use super::shared::Shared;
use super::status::{WrappedStatus, describe};
use super::watched::Watched;
use crate::feed::chain::SharedChain;
use crate::observe::WorkStatus;
use crate::protocol::{
    CatchUp, Cause, Check, Health, MemberRecord, Moment, Operator, Orders, Profile, Reach, Report, Shard,
};
use crate::ring::Work;

/// The ring is told of this many watches, so that a member's Lease stays small. Others are still
/// relayed and mended, but their failure moves no shard.
const MOST_WATCHES: usize = 128;
const LONGEST_URL: usize = 512;

pub(super) struct Wrapped {
    shared: Arc<Shared>,
    /// The check that the operator's process runs and responds.
    process: Arc<Check>,
    /// Those of the operator's own watches that the ring is told of, as of the last report.
    own: BTreeMap<Watched, Arc<SharedChain>>,
    is_at_work: bool,
    /// What the other members have published of their operators, and the watches parsed from that.
    heard: (Vec<Arc<Operator>>, BTreeSet<Watched>),
    probes: BTreeMap<Watched, Probe>,
    reports: Arc<Mutex<Vec<Report>>>,
}

impl Wrapped {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let process = Arc::new(Check {
            verb: Check::RECONCILE.into(),
            resource: "operator".into(),
            ..Check::default()
        });
        let (own, is_at_work, heard, probes, reports) = Default::default();
        Self { shared, process, own, is_at_work, heard, probes, reports }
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

impl Work for Wrapped {
    fn describe(&self, profile: &mut Profile) {
        profile.controllers = [self.process.resource.clone()].into();
    }

    fn warm(&mut self, orders: &Orders) {
        self.direct_probes(orders, &BTreeMap::new());
        let rechecks = orders.shards.values().map(|order| order.recheck_since);
        self.shared
            .ask_for_recheck(rechecks.chain(orders.probes.values().copied()).max().unwrap_or_default());
    }

    fn catch_up(&mut self, shard: Shard, catch_up: &Arc<CatchUp>) {
        let mut state = self.shared.state.lock();
        state.earlier_writes_end = catch_up.writes_end;
        state.given_up.remove(&shard);
        // A shard can be lost and acquired again between two looks of the supervisor. A process from before
        // must not go on, since another replica may have worked in between.
        state.instance.iter().filter(|it| it.was_given(shard)).for_each(|it| it.ending.cancel());
    }

    fn give_up(&mut self, shard: Shard, is_planned: bool) {
        self.shared.state.lock().given_up.insert(shard, is_planned);
        self.shared.tenures_changed.notify_one();
    }

    fn has_stopped(&self) -> bool {
        self.shared.instance().is_none()
    }

    fn is_finishing(&self, shard: Shard) -> bool {
        let state = self.shared.state.lock();
        state.given_up.get(&shard) == Some(&true)
            && state.instance.as_ref().is_some_and(|instance| instance.tenure(shard).is_some())
    }

    fn serve(&mut self, _: Shard) {
        self.shared.tenures_changed.notify_one();
    }

    fn stop(&mut self, _: Shard) {
        self.shared.tenures_changed.notify_one();
    }

    fn hear(&mut self, others: &mut dyn Iterator<Item = &MemberRecord>) {
        let operators: Vec<_> = others.filter_map(|member| member.operator.clone()).collect();
        if operators != self.heard.0 {
            self.shared.state.lock().has_peers = !operators.is_empty();
            let urls = operators.iter().flat_map(|operator| operator.watches.iter().take(MOST_WATCHES));
            self.heard = (operators.clone(), urls.filter_map(|url| Watched::parse(url)).collect());
        }
    }

    fn report(&mut self, orders: &Orders, health: &mut Health, now: Moment) {
        if self.shared.unwanted_shards().is_some() {
            health.barred = true;
            self.shared.refused_ring.cancel();
        }
        let instance = self.shared.instance();
        let own = instance.iter().flat_map(|instance| instance.watchers.lock().proofs(now));
        let own = own.filter(|(watched, _)| watched.url().len() <= LONGEST_URL).take(MOST_WATCHES).collect();
        let former = std::mem::replace(&mut self.own, own);
        self.is_at_work = instance.as_ref().is_some_and(|instance| instance.tenures.get().is_some());
        // A standby whose operator is finishing stays in the ring for a while, but would serve no shard that it took.
        let is_finishing = instance.as_ref().is_some_and(|it| it.condition.lock().finish_by.is_some());
        health.barred |= is_finishing && !self.is_at_work;
        let published = self.own.keys().filter(|_| self.is_at_work);

        let mut state = self.shared.state.lock();
        let of_the_ring: BTreeSet<_> = self.heard.1.iter().chain(published.clone()).cloned().collect();
        if !of_the_ring.is_empty() {
            state.ring_watches = of_the_ring.into_iter().take(MOST_WATCHES).collect();
        }
        let watches = published.map(|watched| watched.url().to_owned()).collect();
        health.operator = Some(Arc::new(Operator { watches, ..describe(&state, now) }));
        let failure = state.failures.pausing(now).map(Cause::new);
        drop(state);
        self.direct_probes(orders, &former);

        let process = Report { attempted: Some(now), failure, ..Report::new(Arc::clone(&self.process), now) };
        health.add_feed(orders, Reach::default(), &self.process, |_| process.clone());
        let mut reports = vec![process];
        let probes = self.probes.iter().map(|(watched, probe)| (watched, &probe.chain));
        for (watched, chain) in self.own.iter().chain(probes) {
            let report = chain.lock().report(&watched.0, true, now);
            health.add_feed(orders, self.reach(watched), &watched.0, |_| report.clone());
            reports.push(report);
        }
        *self.reports.lock() = reports;

        // A process can act outside Kubernetes for as long as it lives. So no Lease is released while
        // anything is left of the process that worked under it.
        let is_in_use = |shard| instance.as_ref().is_some_and(|instance| instance.was_given(shard));
        health
            .shards
            .iter_mut()
            .filter(|&(&shard, _)| is_in_use(shard))
            .for_each(|(_, it)| it.quiet_from = None);
    }

    fn audit_caches(&mut self) {}

    /// After a restore of etcd the operator's caches may hold what never happened. `wrap` cannot empty
    /// them, so it restarts the operator.
    fn distrust_caches(&mut self) {
        self.shared.instance().iter().for_each(|instance| instance.ending.cancel());
        self.probes.clear();
        self.shared.tenures_changed.notify_one();
    }

    fn status(&self) -> Box<dyn WorkStatus> {
        Box::new(WrappedStatus { shared: Arc::clone(&self.shared), reports: Arc::clone(&self.reports) })
    }
}
