//! The answers of the admin routes.
//!
//! Anyone who can reach the port can read them, so they name no namespace and no object. The log and the
//! Leases, which RBAC guards, have the names.

use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use serde_json::{Value, json};

use super::metrics::{Metrics, UNLABELLED};
use super::slowness::Slowness;
use crate::Settings;
use crate::protocol::{
    Check, Fault, Health, Moment, Operator, Report, Shard, StandbyState, Summary, Timing, identity_of,
};

/// The name of each part of a probe, and its problem if it has one.
pub(crate) type Probes = Vec<(&'static str, Option<String>)>;

type Render = Box<dyn Fn() -> String + Send + Sync>;
type ReadState = Box<dyn Fn() -> ReplicaState + Send + Sync>;

pub(crate) struct Status {
    ring: String,
    identity: String,
    metrics: Arc<Metrics>,
    state: ReadState,
    work: OnceLock<Box<dyn WorkStatus>>,
    last_step: Mutex<Arc<LastStep>>,
    extra_metrics: RwLock<Vec<Render>>,
}

/// What is read afresh for each answer, since the ring's driver may be the task that hangs.
pub(crate) struct ReplicaState {
    pub(crate) timing: Timing,
    pub(crate) shard_count: Option<u16>,
    pub(crate) held: Vec<Shard>,
    pub(crate) broken_task: Option<String>,
    pub(crate) stale_credentials: Option<&'static str>,
}

/// What the driver knew at its last step.
#[derive(Default)]
pub(crate) struct LastStep {
    pub(crate) health: Health,
    pub(crate) summary: Summary,
}

/// The side of a ring's work that is only read.
pub(crate) trait WorkStatus: Send + Sync {
    /// One of the faults, if they leave nothing that could be served.
    fn total_stoppage(&self, now: Moment, timing: Timing) -> Option<Fault>;

    /// Has the last word on the parts of `/readyz`.
    fn amend_readiness(&self, _checks: &mut Probes) {}

    /// Called before each scrape.
    fn update_gauges(&self, metrics: &Metrics, now: Moment);
}

impl Status {
    pub(crate) fn new(settings: &Settings, metrics: Arc<Metrics>, state: ReadState) -> Self {
        let (work, last_step, extra_metrics) = Default::default();
        let (ring, identity) = (settings.ring.clone(), settings.identity.clone());
        Self { ring, identity, metrics, state, work, last_step, extra_metrics }
    }

    pub(crate) fn show(&self, work: Box<dyn WorkStatus>) {
        let _ = self.work.set(work);
    }

    pub(crate) fn publish(&self, step: LastStep) {
        *self.last_step.lock() = Arc::new(step);
    }

    pub(crate) fn extend_metrics(&self, render: Render) {
        self.extra_metrics.write().push(render);
    }

    fn last_step(&self) -> Arc<LastStep> {
        Arc::clone(&self.last_step.lock())
    }

    /// Whether the check fails on this replica, and no other does better.
    #[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "it is for `wrap` alone"))]
    pub(crate) fn is_quarantined(&self, check: &Check) -> bool {
        self.last_step().summary.quarantined.contains(check)
    }

    /// Whether it can read the ring's Leases and renew its own.
    #[cfg(feature = "cli")]
    pub(crate) fn is_in_touch(&self) -> bool {
        self.last_step().summary.in_touch
    }

    /// Fails only for what a restart would mend.
    pub(crate) fn liveness(&self) -> Probes {
        let ReplicaState { broken_task, stale_credentials, .. } = (self.state)();
        let credentials = stale_credentials.map(|reason| ("credentials", Some(reason.to_owned())));
        [("tasks", broken_task)].into_iter().chain(credentials).collect()
    }

    /// Fails when this replica could serve nothing. A new one also waits for the ring's standbys,
    /// which paces a rolling update.
    pub(crate) fn readiness(&self) -> Probes {
        let mut checks = self.ability();
        let is_arriving = self.last_step().summary.arriving;
        checks.push(("standbys", is_arriving.then(|| "the ring's standbys are still being filled".into())));
        self.work.get().inspect(|work| work.amend_readiness(&mut checks));
        checks
    }

    fn ability(&self) -> Probes {
        let summary = &self.last_step().summary;
        let mut checks = self.liveness();
        checks.extend([
            ("running", summary.leaving.then(|| "leaving the ring".into())),
            ("leases", (!summary.in_touch).then(|| "the ring's Leases cannot be read or written".into())),
            ("feeds", self.total_stoppage()),
        ]);
        checks
    }

    fn total_stoppage(&self) -> Option<String> {
        Some(without_names(&self.work.get()?.total_stoppage(Moment::now(), (self.state)().timing)?))
    }

    pub(crate) fn metrics(&self) -> String {
        let (metrics, LastStep { health, summary }) = (&self.metrics, &*self.last_step());
        let ReplicaState { timing, held, .. } = (self.state)();
        // The shard count can shrink.
        metrics.shard_held.reset();
        metrics.shard_standby.reset();
        for shard in &summary.profile.shards {
            metrics.shard_held.with_label_values(&[shard.to_string()]).set(f64::from(held.contains(shard)));
            let is_standby = summary.standby.get(shard) == Some(&StandbyState::Ready);
            metrics.shard_standby.with_label_values(&[shard.to_string()]).set(is_standby.into());
        }
        let without_standby =
            summary.standbys_of_held.values().filter(|standbys| standbys.is_empty()).count();
        metrics.without_standby.with_label_values(UNLABELLED).set(without_standby as f64);
        metrics.shards_held.with_label_values(UNLABELLED).set(held.len() as f64);
        let is_able = self.ability().iter().all(|(_, problem)| problem.is_none());
        let is_healthy = is_able && summary.eligible && !health.barred && !summary.awaits_rival;
        metrics.healthy.with_label_values(UNLABELLED).set(f64::from(is_healthy));
        metrics.quarantined.with_label_values(UNLABELLED).set(summary.quarantined.len() as f64);
        for (verb, latency) in [("read", timing.latency.read()), ("write", timing.latency.write())] {
            metrics.api_latency.with_label_values(&[verb]).set(latency.as_secs_f64());
        }
        let in_force = summary.slowness.map_or(timing.period, Timing::period_in_force);
        metrics.lease_period.with_label_values(UNLABELLED).set(in_force.as_secs_f64());
        metrics.api_slow.with_label_values(UNLABELLED).set(f64::from(summary.slowness.is_some()));
        metrics.operator_problem.reset();
        for reason in health.operator.iter().flat_map(|it| it.activity.problems.keys()) {
            metrics.operator_problem.with_label_values(&[reason]).set(1.0);
        }
        self.work.get().inspect(|work| work.update_gauges(metrics, Moment::now()));
        self.extra_metrics.read().iter().fold(metrics.render(), |text, render| text + &render())
    }

    pub(crate) fn shards(&self) -> Value {
        let (now, LastStep { health, summary }) = (Moment::now(), &*self.last_step());
        let ReplicaState { timing, held, shard_count, .. } = (self.state)();
        let check = |report: &Report| {
            json!({
                "verb": report.check.verb,
                "resource": report.check.resource,
                "essential": report.essential,
                "proofAgeSeconds": now.since(report.proven_until).as_millis() as f64 / 1000.0,
                "fault": report.is_unproven(now, timing).then(|| without_names(&report.fault())),
                "quarantined": summary.quarantined.contains(&report.check),
            })
        };
        let checks = |shard| {
            health.shards.get(shard).into_iter().flat_map(|it| &it.reports).map(check).collect::<Vec<_>>()
        };
        let is_only_standby = |shard: &Shard| summary.standby.contains_key(shard);
        let shards = health.shards.keys().filter(|shard| !is_only_standby(shard)).map(|shard| {
            let standbys = summary.standbys_of_held.get(shard).into_iter().flatten();
            let standbys: Vec<_> = standbys.map(|holder| identity_of(holder)).collect();
            json!({"index": shard, "held": held.contains(shard), "standbys": standbys, "checks": checks(shard)})
        });
        let standby_for = (summary.standby.iter())
            .map(|(shard, state)| json!({"index": shard, "state": state.as_str(), "checks": checks(shard)}));
        json!({
            "ring": self.ring,
            "identity": self.identity,
            "shardCount": shard_count,
            "eligible": summary.eligible,
            "waitingForPredecessor": health.barred,
            "waitingForOtherSharding": summary.awaits_rival,
            "slowness": summary.slowness.map(Slowness::of).map(|slowness| {
                let mut described = json!(slowness);
                described["message"] = slowness.to_string().into();
                described
            }),
            "failingObjects": health.failing.objects,
            "oldestWaitSeconds": health.failing.oldest_wait.unwrap_or(0),
            // The paths that a wrapped operator watches name namespaces and objects.
            "operator": health.operator.as_deref().map(|it| {
                Operator { watches: Vec::new(), activity: it.activity.without_names(), ..it.clone() }
            }),
            "droppedRelation": health.failing.dropped_relation.is_some(),
            "shards": shards.collect::<Vec<_>>(),
            "standbyFor": standby_for.collect::<Vec<_>>(),
            "probes": health.probes.values().map(check).collect::<Vec<_>>(),
        })
    }
}

/// The fault without its namespace. A cause that begins with an HTTP status goes on with the API server's
/// own message, which can name the object that it failed to convert or decode, so only the status is kept.
fn without_names(fault: &Fault) -> String {
    let status =
        fault.cause.split(':').next().filter(|it| it.starts_with(|first: char| first.is_ascii_digit()));
    format!("{} {}: {}", fault.verb(), fault.check.resource, status.unwrap_or(&fault.cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_api_servers_own_words_are_left_out_of_a_fault() {
        let check = Arc::new(Check { verb: "watch".into(), resource: "pods".into(), ..Check::default() });
        let said = |cause: &str| {
            without_names(&Fault { check: check.clone(), cause: cause.into(), ..Fault::default() })
        };
        assert_eq!(
            said("500 Internal Server Error: cannot decode a/b"),
            "watch pods: 500 Internal Server Error"
        );
        assert_eq!(said("cannot connect: refused"), "watch pods: cannot connect: refused");
    }
}
