//! What the Notebook controllers and the culler share.

use std::sync::Arc;

use dogwatch::Ring;
use kube::ResourceExt;

use super::feeds::Caches;
use super::metrics::Metrics;
use super::other_writer::OtherWriters;
use super::resource::{KIND, Notebook};
use super::settings::Settings;
use crate::operator::control::retry::Backoff;
use crate::operator::control::writer::Writer;
use crate::operator::kind::shared::Shared;

pub struct Context {
    pub shared: Arc<Shared>,
    pub settings: Settings,
    pub caches: Caches,
    pub writer: Writer<Notebook>,
    pub backoff: Backoff,
    pub other_writers: OtherWriters,
    pub metrics: Metrics,
}

impl Context {
    pub fn new(ring: &Ring, shared: &Arc<Shared>, settings: Settings) -> anyhow::Result<Self> {
        let caches = Caches::new(ring, &settings);
        Ok(Self {
            shared: shared.clone(),
            metrics: Metrics::new(&shared.registry, settings.metrics_names)?,
            settings,
            writer: Writer::new(shared, "notebook-controller", &caches.notebooks),
            caches,
            backoff: Backoff::default(),
            other_writers: OtherWriters::default(),
        })
    }

    pub async fn check_other_writers(&self, notebook: &Notebook) {
        let statefulset = self.caches.owned_statefulset(notebook);
        let Some(note) = self.other_writers.observe(notebook, statefulset.as_deref()) else { return };
        self.shared.predecessor_writes.with_label_values(&[KIND]).inc();
        if self.writer.post(notebook, &note).await {
            tracing::warn!(
                namespace = notebook.namespace(),
                name = notebook.name(),
                "another controller is managing this Notebook; backing off"
            );
        }
    }

    /// Forgets what was kept about Events and Notebooks that are gone.
    pub fn prune(&self) {
        self.caches.events.iter().for_each(|events| events.prune());
        let notebooks = &self.caches.notebooks;
        self.other_writers.keep_only(&notebooks.all().iter().filter_map(|notebook| notebook.uid()).collect());
        self.metrics.forget(|namespace, name| {
            self.shared.handle.tenure(namespace).is_some() && notebooks.get(namespace, name).is_none()
        });
    }
}
