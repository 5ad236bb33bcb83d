//! What a replica shows of itself.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use serde_json::{Value, json};

use super::machine::{Health, Summary};
use crate::Settings;
use crate::clock::Moment;
use crate::controller::{Controller, Estate};
use crate::feed::Kind;
use crate::health::{Fault, Report};
use crate::inspect::Slowness;
use crate::metrics::UNLABELLED;
use crate::timing::Timing;

/// Each check's name, and its problem if it has one.
pub(crate) type Checks = Vec<(&'static str, Option<String>)>;

type Render = Box<dyn Fn() -> String + Send + Sync>;

pub(crate) struct Board {
    pub(crate) estate: Arc<Estate>,
    ring: String,
    identity: String,
    controllers: OnceLock<Vec<Arc<Controller>>>,
    kinds: OnceLock<Vec<Arc<Kind>>>,
    posture: Mutex<Arc<Posture>>,
    extra_metrics: RwLock<Vec<Render>>,
}

/// What the driver knew at its last step.
#[derive(Default)]
pub(crate) struct Posture {
    pub(crate) health: Health,
    pub(crate) summary: Summary,
}

impl Board {
    pub(crate) fn new(estate: Arc<Estate>, settings: &Settings) -> Self {
        Self {
            estate,
            ring: settings.ring.clone(),
            identity: settings.identity.clone(),
            controllers: OnceLock::new(),
            kinds: OnceLock::new(),
            posture: Mutex::default(),
            extra_metrics: RwLock::default(),
        }
    }

    pub(crate) fn show(&self, controllers: Vec<Arc<Controller>>, kinds: Vec<Arc<Kind>>) {
        let _ = (self.controllers.set(controllers), self.kinds.set(kinds));
    }

    pub(crate) fn post(&self, posture: Posture) {
        *self.posture.lock() = Arc::new(posture);
    }

    pub(crate) fn extend_metrics(&self, render: Render) {
        self.extra_metrics.write().push(render);
    }

    fn posture(&self) -> Arc<Posture> {
        Arc::clone(&self.posture.lock())
    }

    /// Fails only for what a restart would mend.
    pub(crate) fn liveness(&self) -> Checks {
        vec![("tasks", self.estate.site.supervisor.fault().map(str::to_owned))]
    }

    /// Fails when this replica could serve nothing. A standby is ready.
    pub(crate) fn readiness(&self) -> Checks {
        let summary = &self.posture().summary;
        let mut checks = self.liveness();
        checks.extend([
            ("running", summary.leaving.then(|| "leaving the ring".into())),
            ("leases", (!summary.in_touch).then(|| "the ring's Leases cannot be read or written".into())),
            ("feeds", self.total_stoppage()),
        ]);
        checks
    }

    /// One of the faults, if they pause every controller in every namespace that is being watched.
    fn total_stoppage(&self) -> Option<String> {
        let (now, timing) = (Moment::now(), self.estate.site.timing());
        let mut example = None;
        for controller in self.controllers.get()?.iter().filter(|controller| controller.is_active()) {
            let feeds: Vec<_> = controller.essential_kinds().flat_map(|kind| kind.running_feeds()).collect();
            let failing: Vec<_> = feeds
                .iter()
                .map(|feed| feed.report(None, now))
                .filter(|it| it.is_unproven(now, timing))
                .collect();
            let paused: BTreeSet<_> = failing.iter().map(|report| &report.check.namespace).collect();
            if feeds.is_empty() || feeds.iter().any(|feed| !paused.contains(&feed.check.namespace)) {
                return None;
            }
            example = example.or(Fault::summarise(&failing).first().map(Fault::to_string));
        }
        example
    }

    pub(crate) fn metrics(&self) -> String {
        let (metrics, now) = (&self.estate.site.metrics, Moment::now());
        let (summary, held) = (&self.posture().summary, self.estate.gate.held());
        for shard in &summary.profile.shards {
            metrics.shard_held.with_label_values(&[shard.to_string()]).set(f64::from(held.contains(shard)));
        }
        metrics.shards_held.with_label_values(UNLABELLED).set(held.len() as f64);
        metrics.quarantined.with_label_values(UNLABELLED).set(summary.quarantined.len() as f64);
        let timing = self.estate.site.timing();
        for (verb, latency) in [("read", timing.latency.read()), ("write", timing.latency.write())] {
            metrics.api_latency.with_label_values(&[verb]).set(latency.as_secs_f64());
        }
        let in_force = summary.slowness.map_or(timing.period, Timing::period_in_force);
        metrics.lease_period.with_label_values(UNLABELLED).set(in_force.as_secs_f64());
        metrics.api_slow.with_label_values(UNLABELLED).set(f64::from(summary.slowness.is_some()));
        for controller in self.controllers.get().into_iter().flatten() {
            metrics.failing.with_label_values(&[controller.name()]).set(controller.failing().objects.into());
        }
        let kinds = self.kinds.get().map_or(&[][..], Vec::as_slice);
        for resource in kinds.iter().map(|kind| &kind.resource) {
            let feeds =
                kinds.iter().filter(|kind| kind.resource == *resource).flat_map(|kind| kind.running_feeds());
            match feeds.map(|feed| feed.report(None, now).proven_until).min() {
                Some(oldest) => {
                    metrics.proof_age.with_label_values(&[resource]).set(now.since(oldest).as_secs_f64())
                }
                None => _ = metrics.proof_age.remove_label_values(&[resource]),
            }
        }
        self.controllers.get().into_iter().flatten().for_each(|controller| controller.measure(now));
        self.extra_metrics.read().iter().fold(metrics.render(), |text, render| text + &render())
    }

    pub(crate) fn shards(&self) -> Value {
        let (now, timing) = (Moment::now(), self.estate.site.timing());
        let (Posture { health, summary }, held) = (&*self.posture(), self.estate.gate.held());
        let check = |report: &Report| {
            json!({
                "verb": report.check.verb,
                "resource": report.check.resource,
                "namespace": report.check.namespace,
                "essential": report.essential,
                "proofAgeSeconds": now.since(report.proven_until).as_millis() as f64 / 1000.0,
                "fault": report.is_unproven(now, timing).then(|| report.fault().to_string()),
                "quarantined": summary.quarantined.contains(&report.check),
            })
        };
        let shards = health.shards.iter().map(|(shard, health)| {
            let checks: Vec<_> = health.reports.iter().map(check).collect();
            json!({"index": shard, "held": held.contains(shard), "checks": checks})
        });
        json!({
            "ring": self.ring,
            "identity": self.identity,
            "shardCount": self.estate.site.shard_count.get(),
            "eligible": summary.eligible,
            "waitingForPredecessor": health.barred,
            "slowness": summary.slowness.map(Slowness::of).map(|slowness| {
                let mut described = json!(slowness);
                described["message"] = slowness.to_string().into();
                described
            }),
            "failingObjects": health.failing.objects,
            "shards": shards.collect::<Vec<_>>(),
            "probes": health.probes.values().map(check).collect::<Vec<_>>(),
        })
    }
}
