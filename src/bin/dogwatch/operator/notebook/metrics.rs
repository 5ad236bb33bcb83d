//! The counters of Kubeflow's controller, under their own names.

use prometheus::{IntCounterVec, Registry, core::Collector};

use crate::operator::kind::shared::counter;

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
