//! Amalthea's JupyterServer.
//!
//! [`render`], [`deferral`], [`mend`], [`workload`] and [`status`] decide from plain values. [`reconcile`]
//! sends what they decide, and [`plan`] prints it. [`culling`] and [`usage`] run beside them on timers.

mod clashes;
mod confinement;
mod context;
mod credentials;
mod culling;
mod deferral;
mod dependents;
mod edits;
mod expiry;
mod explain;
mod extras;
mod first_start;
mod hand_back;
mod mend;
mod metrics;
mod orphans;
mod plan;
mod pod_status;
mod problem;
mod rebuild;
mod reconcile;
mod render;
mod repair;
mod resource;
mod rewrite;
mod rights;
mod seal;
mod settings;
mod signals;
mod snapshot;
mod spec;
mod status;
mod usage;
mod users;
mod workload;

use std::sync::Arc;

use dogwatch::Ring;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Event;
use k8s_openapi::api::networking::v1::Ingress;
use kube::ResourceExt;
use kube::api::DynamicObject;
use kube::runtime::reflector::ObjectRef;

use self::context::Context;
use self::culling::ServerRun;
use self::resource::{JupyterServer, KIND, PARENT_NAME};
pub use self::settings::{Flags, Settings};
use self::usage::Meter;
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
            crd_name: "jupyterservers.amalthea.dev",
            crd: include_str!("../../../../../charts/dogwatch/files/jupyterservers.amalthea.dev.yaml"),
            predecessor: Predecessor {
                title: "Amalthea",
                deployment: None,
                runs_as: is_amalthea,
                namespaces: settings::namespaces,
            },
            clashes: Some(|client, namespaces| Box::pin(clashes::find(client, namespaces, &[]))),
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

        let context = Arc::new(Context::new(ring, shared.clone(), *self)?);
        let exported = context.clone();
        shared.export(KIND, move || exported.terminating_pods());

        let mut controller = ring
            .controller::<JupyterServer>(context.servers.watch())
            .named("jupyterserver")
            .watches(context.pods.watch(), |pod: &DynamicObject| {
                Some(ObjectRef::new(pod.labels().get(PARENT_NAME)?).within(&pod.namespace()?))
            })
            .watches(context.events.watch(), |event: &Event| {
                Some(ObjectRef::new(event.involved_object.name.as_ref()?).within(&event.namespace()?))
            })
            .watches(context.routes.watch(), |_: &Ingress| None);
        for (_, children) in &context.children {
            // Also by label, since an orphan has no owner.
            controller = controller.watches(children.watch(), |child: &DynamicObject| {
                let namespace = child.namespace().unwrap_or_default();
                dependents::parent_names(child)
                    .into_iter()
                    .map(|name| ObjectRef::new(name).within(&namespace))
                    .collect::<Vec<_>>()
            });
        }
        controller.reconcile(reconcile::reconcile, reconcile::error_policy, context.clone());

        let period = context.settings.idle_check_period;
        ring.spawn(
            "jupyterserver-culler",
            schedule::run(ring.handle(), period, Culler::<ServerRun>(context.clone())),
        );
        if let Some(period) = context.settings.usage_period {
            ring.spawn("jupyterserver-usage", schedule::run(ring.handle(), period, Meter(context.clone())));
        }
        ring.spawn(
            "jupyterserver-housekeeping",
            schedule::every(schedule::HOUSEKEEPING, context.clone(), Context::prune),
        );
        let look = Context::check_first_starts;
        ring.spawn("jupyterserver-first-starts", schedule::every(first_start::PERIOD, context.clone(), look));
        let count = |it: &Context| it.metrics.count_deletions(&it.servers, &it.shared.handle);
        ring.spawn(
            "jupyterserver-deletions",
            schedule::every(metrics::DELETION_CHECK_PERIOD, context, count),
        );
        Ok(())
    }
}

/// Amalthea's Deployment is named after its Helm release, so it is recognised by a variable that its chart
/// always sets. dogwatch may have been given that variable too, but then has `DOGWATCH_*` ones beside it.
fn is_amalthea(deployment: &Deployment, scope: &[String]) -> bool {
    let pod = deployment.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
    pod.iter().flat_map(|pod| &pod.containers).any(|container| {
        let variables = || container.env.iter().flatten();
        let listed = variables().find(|it| it.name == "NAMESPACES").and_then(|it| it.value.as_deref());
        let listed = listed.filter(|list| !list.is_empty() && !scope.is_empty());
        variables().any(|it| it.name == "AMALTHEA_SELECTOR_LABELS")
            && !variables().any(|it| it.name.starts_with("DOGWATCH_"))
            && listed.is_none_or(|list| list.split(',').any(|name| scope.iter().any(|it| it == name.trim())))
    })
}
