//! Kubeflow's Notebook.
//!
//! [`workload`], [`service`], [`route`] and [`status`] decide what to write, from plain values.
//! [`reconcile`] sends it, and [`preview`] shows it to [`plan`] and [`explain`].
//! [`culling`] runs beside them on its own clock.

mod context;
mod culling;
mod explain;
mod feeds;
#[cfg(test)]
mod fixtures;
mod hand_back;
mod mark;
mod metrics;
mod orphan;
mod other_writer;
mod pending;
mod plan;
mod pod_status;
mod preview;
mod reconcile;
mod record;
mod relay;
mod resource;
mod rights;
mod route;
mod service;
mod settings;
mod snapshot;
mod status;
mod step;
mod template;
mod workload;

use std::sync::Arc;

use dogwatch::{Action, Ring};
use k8s_openapi::api::core::v1::Event;
use kube::ResourceExt;

use self::context::Context;
use self::culling::NotebookRun;
use self::feeds::owner_or_namesake;
use self::resource::{KIND, Notebook, PackedPod, Service, StatefulSet};
pub use self::settings::{Flags, Settings};
use super::control::culler::Culler;
use super::control::schedule;
use super::kind::hand_back::HandBack;
use super::kind::planner::Planner;
use super::kind::predecessor::Predecessor;
use super::kind::shared::Shared;
use super::kind::{Definition, KindOperator, PerSession};
use super::text::report::{Right, SessionPlan};

impl KindOperator for Settings {
    fn definition() -> Definition {
        Definition {
            name: KIND,
            crd_name: "notebooks.kubeflow.org",
            crd: include_str!("../../../../../charts/dogwatch/files/notebooks.kubeflow.org.yaml"),
            predecessor: Predecessor {
                title: "Kubeflow's notebook controller",
                // Kubeflow and Open Data Hub both install it under this name.
                deployment: Some("notebook-controller-deployment"),
                runs_as: |_, _| true,
                namespaces: || Ok(Vec::new()),
            },
            clashes: None,
            explain: |client, namespaces| Box::pin(explain::explain(client, namespaces)),
        }
    }

    fn rights(&self) -> Vec<Right> {
        rights::rights(self)
    }

    fn plan<'a>(&'a self, planner: &'a Planner) -> PerSession<'a, SessionPlan> {
        Box::pin(plan::plan(planner, self))
    }

    fn hand_back<'a>(&'a self, planner: &'a Planner) -> PerSession<'a, HandBack> {
        Box::pin(hand_back::hand_back(planner, self))
    }

    fn register(self: Box<Self>, ring: &Ring, shared: &Arc<Shared>) -> anyhow::Result<()> {
        self.log();
        let context = Arc::new(Context::new(ring, shared, *self)?);
        let (feeds, exported) = (&context.caches, context.caches.clone());
        shared.export(KIND, move || exported.terminating_pods());

        let caches = context.caches.clone();
        let mut notebooks = ring
            .controller::<Notebook>(feeds.notebooks.watch())
            .named("notebook")
            .never_blocks()
            .watches(feeds.statefulsets.watch(), |child: &StatefulSet| owner_or_namesake(child))
            .watches(feeds.services.watch(), |child: &Service| owner_or_namesake(child))
            .watches(feeds.pods.watch(), move |pod: &PackedPod| {
                caches.notebook_behind(&pod.namespace()?, "Pod", &pod.name_any())
            });
        if let Some(routes) = &feeds.routes {
            notebooks = notebooks.owns(routes.watch());
        }
        notebooks.reconcile(reconcile::reconcile, reconcile::error_policy, context.clone());

        // The relay reads StatefulSets, and so waits for their feed, but their changes give it nothing to
        // do. A pod's do only if an Event has overtaken the pod that it is about.
        let caches = context.caches.clone();
        let mut relay = ring
            .controller::<Notebook>(feeds.notebooks.watch())
            .named("notebook-events")
            .never_blocks()
            .concurrency(4)
            .watches(feeds.statefulsets.watch(), |_: &StatefulSet| None)
            .watches(feeds.pods.watch(), move |pod: &PackedPod| {
                let (namespace, name) = (pod.namespace()?, pod.name_any());
                let is_awaited = caches.has_unrelayed(&namespace, name.strip_suffix("-0")?);
                caches.notebook_behind(&namespace, "Pod", &name).filter(|_| is_awaited)
            });
        for events in &feeds.events {
            let caches = context.caches.clone();
            relay = relay.watches(events.watch(), move |event: &Event| {
                let about = &event.involved_object;
                caches.notebook_behind(&event.namespace()?, about.kind.as_ref()?, about.name.as_ref()?)
            });
        }
        relay.reconcile(relay::reconcile, |_, _, _| Action::await_change(), context.clone());

        if let Some(settings) = &context.settings.culling {
            let culler = Culler::<NotebookRun>(context.clone());
            ring.spawn("notebook-culler", schedule::run(ring.handle(), settings.period, culler));
        }
        ring.spawn(
            "notebook-housekeeping",
            schedule::every(schedule::HOUSEKEEPING, context.clone(), Context::prune),
        );
        ring.extend_metrics(move || {
            context.metrics.gauges(&context.caches, &context.other_writers).unwrap_or_default()
        });
        Ok(())
    }
}
