//! What the Leases and the admin routes show of the wrapped operator.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::failures::Kind;
use super::readiness::objection;
use super::shared::{Shared, State, WAITING};
use crate::observe::{Metrics, Probes, WorkStatus};
use crate::protocol::{Check, Fault, Moment, Operator, Report, Timing};

const STATES: [&str; 8] =
    ["stopped", "starting", "running", WAITING, "unresponsive", "suspended", "stopping", "failed"];

/// The operator's state and faults. Its watches are left for the caller to fill in.
pub(super) fn describe(State { instance, failures, rollout, culprits, .. }: &State, now: Moment) -> Operator {
    let condition = instance.as_ref().map(|it| it.condition()).unwrap_or_default();
    let state = match instance {
        _ if failures.pausing(now).is_some() => "failed",
        None => "stopped",
        Some(instance) if instance.ending.is_cancelled() => "stopping",
        Some(_) if condition.is_suspended => "suspended",
        Some(_) if condition.finish_by.is_some() => "stopping",
        Some(_) if condition.suspicion.is_some() => "unresponsive",
        Some(instance) if instance.last_call(now).is_none() => "starting",
        Some(instance) if instance.tenures.get().is_none() => WAITING,
        Some(_) => "running",
    };
    Operator {
        state: state.into(),
        faults: failures.counts.into_iter().fold(0, u32::saturating_add),
        fault: (condition.suspicion.filter(|_| state == "unresponsive"))
            .or_else(|| rollout.failure())
            .or(condition
                .unready
                .filter(|_| state == "running" && (condition.has_run || condition.is_overdue)))
            .or_else(|| culprits.fault())
            .or_else(|| failures.recent(now).map(str::to_owned)),
        ..Operator::default()
    }
}

pub(super) struct WrappedStatus {
    pub(super) shared: Arc<Shared>,
    /// The reports of the ring's last step.
    pub(super) reports: Arc<Mutex<Vec<Report>>>,
}

impl WorkStatus for WrappedStatus {
    fn total_stoppage(&self, now: Moment, timing: Timing) -> Option<Fault> {
        let reports = self.reports.lock();
        let (watches, process): (Vec<_>, Vec<_>) =
            reports.iter().partition(|it| it.check.verb == Check::WATCH);
        let all_fail = |reports: &Vec<&Report>| reports.iter().all(|it| it.is_unproven(now, timing));
        [process, watches].into_iter().filter(all_fail).flatten().next().map(Report::fault)
    }

    fn amend_readiness(&self, checks: &mut Probes) {
        let (options, state) = (&self.shared.options, self.shared.state.lock());
        let is_in_touch = !checks.iter().any(|(name, problem)| *name == "leases" && problem.is_some());
        // The Leases may be out of reach for want of this very webhook. So only the operator says whether it can
        // take calls.
        if options.runs_on_standbys || !options.service_ports.is_empty() {
            checks.retain(|(name, _)| ["tasks", "running"].contains(name));
        }
        let is_wanted = self.shared.is_warm(&state);
        checks.push(("operator", objection(&state, options, is_wanted, is_in_touch, Moment::now())));
    }

    fn update_gauges(&self, metrics: &Metrics, now: Moment) {
        let mut oldest = BTreeMap::new();
        for report in self.reports.lock().iter().filter(|it| it.check.verb == Check::WATCH) {
            let proof = oldest.entry(report.check.resource.clone()).or_insert(report.proven_until);
            *proof = report.proven_until.min(*proof);
        }
        metrics.proof_age.reset();
        for (resource, proof) in oldest {
            metrics.proof_age.with_label_values(&[resource]).set(now.since(proof).as_secs_f64());
        }
        let state = self.shared.state.lock();
        let current = describe(&state, now).state;
        STATES
            .iter()
            .for_each(|&it| metrics.operator_state.with_label_values(&[it]).set((it == current).into()));
        for (kind, count) in Kind::LABELS.into_iter().zip(state.failures.counts) {
            let counter = metrics.operator_faults.with_label_values(&[kind]);
            counter.inc_by(u64::from(count).saturating_sub(counter.get()));
        }
    }
}
