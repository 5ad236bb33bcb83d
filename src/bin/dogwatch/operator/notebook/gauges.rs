//! The gauges of Kubeflow's controller. They are read from the shards served at the moment of the
//! scrape, so a sum over replicas counts each Notebook once.

use std::collections::HashSet;

use prometheus::{IntGauge, IntGaugeVec, Opts, Registry, TextEncoder};

use super::{culling::Record, feeds::Caches, other_writer::OtherWriters};
use crate::operator::kind::shared::registered;

pub fn as_text(caches: &Caches, other_writers: &OtherWriters) -> prometheus::Result<String> {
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
