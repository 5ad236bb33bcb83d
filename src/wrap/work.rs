//! The wrapped operator as a ring's work. Its checks are that its process runs, and that each of its
//! watches works.

use std::sync::Arc;

use parking_lot::Mutex;

use super::experience::compare_notes;
use super::proving::Proving;
use super::shared::Shared;
use super::status::{WrappedStatus, describe};
use crate::observe::WorkStatus;
use crate::protocol::{
    CatchUp, Cause, Check, Health, MemberRecord, Moment, Orders, Profile, Reach, Report, Shard,
};
use crate::ring::Work;

pub(super) struct Wrapped {
    shared: Arc<Shared>,
    /// The check that the operator's process runs and responds.
    process: Arc<Check>,
    watches: Proving,
    reports: Arc<Mutex<Vec<Report>>>,
}

impl Wrapped {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let process = Arc::new(Check {
            verb: Check::RECONCILE.into(),
            resource: "operator".into(),
            ..Check::default()
        });
        Self { watches: Proving::new(Arc::clone(&shared)), shared, process, reports: Arc::default() }
    }
}

impl Work for Wrapped {
    fn describe(&self, profile: &mut Profile) {
        profile.controllers = [self.process.resource.clone()].into();
    }

    fn warm(&mut self, orders: &Orders) {
        self.watches.obey(orders);
    }

    fn catch_up(&mut self, shard: Shard, catch_up: &Arc<CatchUp>) {
        let mut state = self.shared.state.lock();
        (state.earlier_writes, state.acquired_at) = (Arc::clone(catch_up), Moment::now());
        state.given_up.remove(&shard);
        // A shard can be lost and acquired again between two looks of the supervisor. A process from before
        // must not go on, since another replica may have worked in between.
        state.instance.iter().filter(|it| it.was_given(shard)).for_each(|it| it.ending.cancel());
    }

    fn give_up(&mut self, shard: Shard, is_planned: bool) {
        let mut state = self.shared.state.lock();
        state.given_up.insert(shard, is_planned);
        state.culprits.forget(shard);
        self.shared.tenures_changed.notify_one();
    }

    fn has_stopped(&self) -> bool {
        self.shared.instance().is_none()
    }

    fn serve(&mut self, _: Shard) {
        self.shared.tenures_changed.notify_one();
    }

    fn stop(&mut self, _: Shard) {
        self.shared.tenures_changed.notify_one();
    }

    fn hear(&mut self, others: &[Arc<MemberRecord>]) {
        let operators: Vec<_> = others.iter().filter_map(|member| member.operator.clone()).collect();
        self.watches.hear(&operators);
        self.shared.state.lock().peers = operators;
    }

    fn report(&mut self, orders: &Orders, health: &mut Health, now: Moment) {
        if self.shared.unwanted_shards().is_some() || self.shared.is_in_another_s_ring() {
            health.barred = true;
            self.shared.refused_ring.cancel();
        }
        let instance = self.shared.instance();
        let is_at_work = instance.as_ref().is_some_and(|instance| instance.tenures.get().is_some());
        // A standby whose operator is finishing stays in the ring for a while, but would serve no shard that it took.
        let is_finishing = instance.as_ref().is_some_and(|it| it.condition.lock().finish_by.is_some());
        health.barred |= is_finishing && !is_at_work;

        let state = self.shared.state.lock();
        health.barred |= now < state.gives_way_until;
        let (mut operator, failure) = (describe(&state, now), state.failures.pausing(now).map(Cause::new));
        drop(state);

        let process = Report { attempted: Some(now), failure, ..Report::new(Arc::clone(&self.process), now) };
        health.add_feed(orders, Reach::default(), &self.process, |_| process.clone());
        let mut reports = vec![process];
        reports.extend(self.watches.report(orders, health, &mut operator, now));
        let is_stale = reports[1..].iter().any(|it| it.is_unproven(now, self.shared.ring().timing()));
        (operator.experience, health.steps_aside) = compare_notes(&self.shared, orders, is_stale, now);
        health.operator = Some(Arc::new(operator));
        *self.reports.lock() = reports;

        // A process can act outside Kubernetes for as long as it lives. So no Lease is released while
        // anything is left of the process that worked under it.
        for (&shard, health) in &mut health.shards {
            if let Some(instance) = instance.as_ref().filter(|instance| instance.was_given(shard)) {
                (health.quiet_from, health.needs_to_finish) = (None, instance.tenure(shard).is_some());
            }
        }
    }

    fn audit_caches(&mut self) {}

    /// After a restore of etcd the operator's caches may hold what never happened. `wrap` cannot empty
    /// them, so it restarts the operator.
    fn distrust_caches(&mut self) {
        self.shared.instance().iter().for_each(|instance| instance.ending.cancel());
        self.watches.restart_probes();
        self.shared.tenures_changed.notify_one();
    }

    fn status(&self) -> Box<dyn WorkStatus> {
        Box::new(WrappedStatus { shared: Arc::clone(&self.shared), reports: Arc::clone(&self.reports) })
    }
}
