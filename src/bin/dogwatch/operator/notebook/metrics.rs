//! The metrics of Kubeflow's controller, under their own names.
//!
//! Anyone who can reach the admin port can read them, and in Kubeflow a namespace is named after its user.
//! So they have the labels `namespace` and `name` only if the administrator asks for those.

use std::collections::HashSet;

use prometheus::core::Collector;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};

use super::feeds::Caches;
use super::other_writer::OtherWriters;
use super::record::Record;
use super::resource::Notebook;
use crate::operator::kind::shared::{counter, registered};

const BY_NAMESPACE: &[&str] = &["namespace"];
const BY_NAME: &[&str] = &["namespace", "name"];

pub struct Metrics {
    has_names: bool,
    created: IntCounterVec,
    create_failed: IntCounterVec,
    culled: IntCounterVec,
}

impl Metrics {
    pub fn new(registry: &Registry, has_names: bool) -> prometheus::Result<Self> {
        let counter = |name, labels, help| {
            let counter = counter(registry, name, help, if has_names { labels } else { &[] })?;
            // A counter that starts to exist above 0 is invisible to `increase()`.
            if !has_names {
                counter.with_label_values::<&str>(&[]);
            }
            prometheus::Result::Ok(counter)
        };
        Ok(Self {
            has_names,
            created: counter(
                "notebook_create_total",
                BY_NAMESPACE,
                "Attempts to create a Notebook's StatefulSet.",
            )?,
            create_failed: counter(
                "notebook_create_failed_total",
                BY_NAMESPACE,
                "Such attempts that failed.",
            )?,
            culled: counter("notebook_culling_total", BY_NAME, "Stops by the culler.")?,
        })
    }

    pub fn count_creation(&self, notebook: &Notebook, has_failed: bool) {
        self.created.with_label_values(self.shown(&[notebook.namespace()])).inc();
        self.create_failed.with_label_values(self.shown(&[notebook.namespace()])).inc_by(has_failed.into());
    }

    pub fn count_stop(&self, notebook: &Notebook) {
        self.culled.with_label_values(self.shown(&[notebook.namespace(), notebook.name()])).inc();
    }

    /// Drops the series of Notebooks that no longer exist, so that their number stays bounded.
    pub fn forget(&self, is_gone: impl Fn(&str, &str) -> bool) {
        for series in self.culled.collect().iter().flat_map(|family| family.get_metric()) {
            let label = |name| Some(series.get_label().iter().find(|pair| pair.name() == name)?.value());
            if let Some((namespace, name)) = label("namespace").zip(label("name"))
                && is_gone(namespace, name)
            {
                // It fails only if the series is gone already.
                let _ = self.culled.remove_label_values(&[namespace, name]);
            }
        }
    }

    /// The gauges, as text. They are read from the shards that are served at the moment of the scrape, so a
    /// sum over replicas counts each Notebook once.
    pub fn gauges(&self, caches: &Caches, other_writers: &OtherWriters) -> prometheus::Result<String> {
        let registry = Registry::new();
        let gauge = |name, labels, help| {
            registered(&registry, IntGaugeVec::new(Opts::new(name, help), self.shown(labels)))
        };
        let running = gauge("notebook_running", BY_NAMESPACE, "Notebooks that are ready and not stopped.")?;
        let help = "When the culler last stopped a Notebook that is still stopped.";
        let culled_at = gauge("last_notebook_culling_timestamp_seconds", BY_NAME, help)?;
        let contested =
            gauge("dogwatch_contested_notebooks", &[], "Notebooks left to another active controller.")?;
        contested.with_label_values::<&str>(&[]).set(other_writers.paused().try_into().unwrap_or(i64::MAX));

        let statefulsets = caches.statefulsets.all();
        let ready = statefulsets.iter().filter(|child| child.progress().ready_replicas > 0);
        let owners = ready.flat_map(|child| child.metadata.owner_references.iter().flatten());
        let ready: HashSet<_> = owners.map(|owner| &owner.uid).collect();
        for notebook in caches.notebooks.all() {
            let is_ready = notebook.metadata.uid.as_ref().is_some_and(|uid| ready.contains(uid));
            running
                .with_label_values(self.shown(&[notebook.namespace()]))
                .add((is_ready && !notebook.is_stopped()).into());
            if let Some(stop) = Record::stop_in_force(&notebook) {
                let latest =
                    culled_at.with_label_values(self.shown(&[notebook.namespace(), notebook.name()]));
                latest.set(latest.get().max(stop.at.as_second()));
            }
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    }

    fn shown<'a>(&self, labels: &'a [&'a str]) -> &'a [&'a str] {
        if self.has_names { labels } else { &[] }
    }
}
