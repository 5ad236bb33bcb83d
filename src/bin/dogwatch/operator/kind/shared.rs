//! The client, settings, prober and metrics that a replica shares between the kinds.

use std::sync::Arc;

use dogwatch::{Handle, Ring};
use kube::Client;
use prometheus::{IntCounterVec, Opts, Registry, TextEncoder, core::Collector};

use super::settings::Common;
use crate::operator::{
    idle::{Activity, Prober},
    policy::{account::OwnAccount, pause::PauseSwitch, stops::Stops},
    read::{clock, namespaces::Namespaces},
    text::values::show,
};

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
    probes: IntCounterVec,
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
        ring.spawn("clock", clock::follow(ring.client()));
        let exported = registry.clone();
        ring.extend_metrics(move || {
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
            probes,
        }))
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
