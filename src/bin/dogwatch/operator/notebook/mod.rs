//! Kubeflow's Notebook.
//!
//! [`workload`], [`service`], [`route`] and [`status`] decide what to write, from plain values.
//! [`reconcile`] sends it, and [`preview`] shows it to [`plan`] and [`explain`].
//! [`culling`] runs beside them on its own clock.

mod culling;
mod explain;
mod feeds;
#[cfg(test)]
mod fixtures;
mod incumbent;
mod mark;
mod metrics;
mod orphan;
mod pending;
mod plan;
mod pod;
mod preview;
mod reconcile;
mod relay;
mod resource;
mod rights;
mod rival;
mod route;
mod service;
mod settings;
mod snapshot;
mod status;
mod step;
mod template;
mod workload;

use std::{sync::Arc, time::Duration};

use dogwatch::{Action, Ring};
pub use explain::explain;
pub use incumbent::incumbents;
use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;
pub use plan::plan;
pub use rights::rights;
pub use settings::Args;

use self::{
    feeds::{Caches, Watches, owner_or_namesake},
    metrics::Metrics,
    resource::{Notebook, PackedPod, Service, StatefulSet},
    rival::Rivals,
    settings::Settings,
};
use super::{
    events::{Events, Note},
    retry::Backoff,
    shared::Shared,
};

pub const CRD: &str = include_str!("../../../../../charts/dogwatch/files/notebooks.kubeflow.org.yaml");
const HOUSEKEEPING: Duration = Duration::from_secs(60);

struct Context {
    shared: Arc<Shared>,
    settings: Settings,
    caches: Caches,
    events: Events,
    backoff: Backoff,
    rivals: Rivals,
    metrics: Metrics,
}

pub fn register(ring: &Ring, shared: &Arc<Shared>, settings: Settings) -> anyhow::Result<()> {
    settings.log();
    let watches = Watches::new(&settings);
    let context = Arc::new(Context {
        shared: shared.clone(),
        settings,
        caches: Caches::new(ring, &watches),
        events: Events::new(ring.client(), "notebook-controller", shared.namespaces.clone()),
        backoff: Backoff::default(),
        rivals: Rivals::default(),
        metrics: Metrics::new(&shared.registry)?,
    });

    let caches = context.caches.clone();
    let mut notebooks = ring
        .controller::<Notebook>(watches.notebooks.clone())
        .named("notebook")
        .never_blocks()
        .watches(watches.statefulsets.clone(), |child: &StatefulSet| owner_or_namesake(child))
        .watches(watches.services, |child: &Service| owner_or_namesake(child))
        .watches(watches.pods, move |pod: &PackedPod| {
            caches.notebook_behind(&pod.namespace()?, "Pod", &pod.name_any())
        });
    if let Some(routes) = watches.routes {
        notebooks = notebooks.owns(routes);
    }
    notebooks.reconcile(reconcile::reconcile, reconcile::error_policy, context.clone());

    // It reads StatefulSets, and so waits for their feed, but their changes give it nothing to do.
    let mut relay = ring
        .controller::<Notebook>(watches.notebooks)
        .named("notebook-events")
        .never_blocks()
        .concurrency(4)
        .watches(watches.statefulsets, |_: &StatefulSet| None);
    for (events, _) in watches.events {
        let caches = context.caches.clone();
        relay = relay.watches(events, move |event: &Event| {
            let about = &event.involved_object;
            caches.notebook_behind(&event.namespace()?, about.kind.as_ref()?, about.name.as_ref()?)
        });
    }
    relay.reconcile(relay::reconcile, |_, _, _| Action::await_change(), context.clone());

    if let Some(settings) = context.settings.culling.clone() {
        ring.spawn("notebook-culler", culling::run(context.clone(), settings));
    }
    ring.spawn("notebook-housekeeping", context.clone().keep_house());
    ring.extend_metrics(move || metrics::gauges(&context).unwrap_or_default());
    Ok(())
}

impl Context {
    /// Posts an Event on the Notebook, once. Says whether it was news.
    async fn tell(&self, notebook: &Notebook, note: &Note) -> bool {
        self.events.post(&notebook.event_subject(), note).await
    }

    /// To be asked before each write but an Event's. Fails in a namespace that is being deleted.
    async fn admit(&self, notebook: &Notebook) -> kube::Result<()> {
        self.shared.namespaces.admit(&notebook.metadata, notebook.is_new()).await
    }

    async fn look_for_rival(&self, notebook: &Notebook) {
        let statefulset = self.caches.owned_statefulset(notebook);
        if let Some(note) = self.rivals.look(notebook, statefulset.as_deref())
            && self.tell(notebook, &note).await
        {
            tracing::warn!(
                namespace = notebook.namespace(),
                name = notebook.name(),
                "another controller is managing this Notebook; backing off"
            );
        }
    }

    /// Forgets Notebooks that were deleted or went to another replica.
    async fn keep_house(self: Arc<Self>) {
        loop {
            tokio::time::sleep(HOUSEKEEPING).await;
            self.caches.events.iter().for_each(|(cache, unrelayed)| unrelayed.prune(cache));
            let notebooks = &self.caches.notebooks;
            self.rivals.keep_only(&notebooks.all().iter().filter_map(|notebook| notebook.uid()).collect());
            self.metrics.forget(|namespace, name| {
                self.shared.handle.tenure(namespace).is_some() && notebooks.get(namespace, name).is_none()
            });
        }
    }
}
