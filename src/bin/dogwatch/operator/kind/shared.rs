//! The client, settings, prober and metrics that a replica shares between the kinds.

use std::sync::Arc;

use dogwatch::{Handle, Ring};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};

use super::settings::Common;
use crate::operator::idle::{Activity, Prober};
use crate::operator::policy::account::OwnAccount;
use crate::operator::policy::pause::PauseSwitch;
use crate::operator::policy::stops::Stops;
use crate::operator::read::clock;
use crate::operator::read::namespaces::Namespaces;
use crate::operator::read::stuck::StuckPod;
use crate::operator::text::values::show;

/// Returns the pods of one kind's sessions that are terminating.
type TerminatingPods = Box<dyn Fn() -> Vec<Pod> + Send>;

pub struct Shared {
    /// The ring's client: its writes are gated.
    pub client: Client,
    pub handle: Handle,
    pub settings: Common,
    pub account: OwnAccount,
    pub namespaces: Arc<Namespaces>,
    pub prober: Prober,
    pub stops: Stops,
    /// Whatever is registered here appears in `/metrics`.
    pub registry: Registry,
    /// By kind.
    pub predecessor_writes: IntCounterVec,
    probes: IntCounterVec,
    terminating: Arc<Mutex<Vec<TerminatingPods>>>,
}

impl Shared {
    pub fn new(ring: &Ring, settings: Common, pause: PauseSwitch) -> anyhow::Result<Arc<Self>> {
        tracing::info!(
            cluster_domain = settings.cluster_domain,
            apply_edits = ?settings.apply_edits,
            cull_dry_run = settings.dry_run,
            cull_warning_time = show(settings.warning),
            cull_max_stops_per_minute = settings.max_stops_per_minute,
            probe_via = settings.probe_via.as_ref().map(|url| url.origin().ascii_serialization()),
            probe_timeout = show(settings.probe_timeout),
            "session settings"
        );
        let registry = Registry::new();
        let help = "Idleness checks, by what they found.";
        let probes = counter(&registry, "dogwatch_idle_probes_total", help, &["kind", "result"])?;
        let help = "Sessions that a limit has stopped or deleted.";
        let made = counter(&registry, "dogwatch_stops_total", help, &["action"])?;
        let help = "Times that a stop which was due was held back.";
        let held = counter(&registry, "dogwatch_stops_held_total", help, &["reason"])?;
        let help = "Signs that another operator is at work on a session.";
        let predecessor_writes = counter(&registry, "dogwatch_predecessor_writes_total", help, &["kind"])?;
        let help = "Pods of sessions that are still terminating a minute after their grace period.";
        let stuck =
            registered(&registry, IntGaugeVec::new(Opts::new("dogwatch_stuck_pods", help), &["node"]))?;
        ring.spawn("clock", clock::follow(ring.client()));
        let terminating = Arc::<Mutex<Vec<TerminatingPods>>>::default();
        let (exported, kinds) = (registry.clone(), terminating.clone());
        ring.extend_metrics(move || {
            // Held until the end, so that another scrape does not see the gauge half filled.
            let kinds = kinds.lock();
            stuck.reset();
            stuck.with_label_values(&[""]);
            for pod in kinds.iter().flat_map(|pods| pods()).filter_map(|pod| StuckPod::of(&pod, clock::now()))
            {
                stuck.with_label_values(&[pod.node]).inc();
            }
            TextEncoder::new().encode_to_string(&exported.gather()).unwrap_or_default()
        });
        Ok(Arc::new(Self {
            client: ring.client(),
            handle: ring.handle(),
            account: OwnAccount::new(ring.client()),
            namespaces: Arc::new(Namespaces::new(ring.client())),
            prober: Prober::new(settings.probe_via.clone(), settings.probe_timeout)?,
            stops: Stops::new(ring.client(), pause, settings.max_stops_per_minute, made, held),
            settings,
            registry,
            predecessor_writes,
            probes,
            terminating,
        }))
    }

    /// Adds a kind to the metrics that all kinds share.
    pub fn export(&self, kind: &str, terminating_pods: impl Fn() -> Vec<Pod> + Send + 'static) {
        // A counter that starts to exist above 0 is invisible to `increase()`.
        self.predecessor_writes.with_label_values(&[kind]);
        self.terminating.lock().push(Box::new(terminating_pods));
    }

    pub fn count_probe(&self, kind: &str, found: &Activity) {
        self.probes.with_label_values(&[kind, found.label()]).inc();
    }
}

pub fn counter(
    registry: &Registry,
    name: &str,
    help: &str,
    labels: &[&str],
) -> prometheus::Result<IntCounterVec> {
    registered(registry, IntCounterVec::new(Opts::new(name, help), labels))
}

pub fn registered<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<M>,
) -> prometheus::Result<M> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}
