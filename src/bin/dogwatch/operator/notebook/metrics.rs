//! The metrics of Kubeflow's controller, under their own names.
//!
//! Gauges are read from the shards served at the moment of the scrape, so a sum over replicas counts
//! each Notebook once.

use std::collections::HashSet;

use prometheus::{IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder, core::Collector};

use super::{culling::Record, feeds::Caches, other_writer::OtherWriters};
use crate::operator::shared::{counter, registered};

pub struct Metrics {
    pub created: IntCounterVec,
    pub create_failed: IntCounterVec,
    pub culled: IntCounterVec,
}

impl Metrics {
    pub fn new(registry: &Registry) -> prometheus::Result<Self> {
        let counter = |name, help, labels| counter(registry, name, help, labels);
        Ok(Self {
            created: counter(
                "notebook_create_total",
                "Attempts to create a Notebook's StatefulSet.",
                &["namespace"],
            )?,
            create_failed: counter(
                "notebook_create_failed_total",
                "Such attempts that failed.",
                &["namespace"],
            )?,
            culled: counter("notebook_culling_total", "Stops by the culler.", &["namespace", "name"])?,
        })
    }

    /// Drops the series of Notebooks that no longer exist, so that their number stays bounded.
    pub fn forget(&self, is_gone: impl Fn(&str, &str) -> bool) {
        for family in self.culled.collect() {
            for series in family.get_metric() {
                let label = |name| {
                    series.get_label().iter().find(|pair| pair.name() == name).map_or("", |pair| pair.value())
                };
                if is_gone(label("namespace"), label("name")) {
                    // It fails only if the series is gone already.
                    let _ = self.culled.remove_label_values(&[label("namespace"), label("name")]);
                }
            }
        }
    }
}

/// The gauges, as Prometheus text.
pub fn gauges(caches: &Caches, other_writers: &OtherWriters) -> prometheus::Result<String> {
    let registry = Registry::new();
    let gauge = |name, help, labels| registered(&registry, IntGaugeVec::new(Opts::new(name, help), labels));
    let running = gauge("notebook_running", "Notebooks that are ready and not stopped.", &["namespace"])?;
    let culled_at = gauge(
        "last_notebook_culling_timestamp_seconds",
        "When the culler stopped a Notebook that is still stopped.",
        &["namespace", "name"],
    )?;
    let contested =
        IntGauge::new("dogwatch_contested_notebooks", "Notebooks left to another active controller.");
    registered(&registry, contested)?.set(other_writers.paused().try_into().unwrap_or(i64::MAX));

    let statefulsets = caches.statefulsets.all();
    let ready = statefulsets.iter().filter(|child| child.progress().ready_replicas > 0);
    let owners = ready.flat_map(|child| child.metadata.owner_references.iter().flatten());
    let ready: HashSet<_> = owners.map(|owner| &owner.uid).collect();
    for notebook in caches.notebooks.all() {
        let is_ready = notebook.metadata.uid.as_ref().is_some_and(|uid| ready.contains(uid));
        running.with_label_values(&[notebook.namespace()]).add((is_ready && !notebook.is_stopped()).into());
        if let Some(stop) = Record::stop_in_force(&notebook) {
            culled_at.with_label_values(&[notebook.namespace(), notebook.name()]).set(stop.at.as_second());
        }
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
