//! Amalthea's JupyterServer.
//!
//! [`render`], [`edits`], [`workload`] and [`status`] decide from plain values. [`reconcile`] sends what they
//! decide, and [`plan`] prints it. [`culling`] and [`usage`] run beside them on their own clocks.

mod context;
mod credentials;
mod culling;
mod edits;
mod expiry;
mod explain;
mod extras;
mod family;
mod health;
mod incumbent;
mod metrics;
mod orphans;
mod plan;
mod problem;
mod quantity;
mod rebuild;
mod reconcile;
mod redact;
mod render;
mod repair;
mod resource;
mod restart;
mod rights;
mod settings;
mod signals;
mod snapshot;
mod spec;
mod status;
mod usage;
mod workload;

use std::sync::Arc;

use dogwatch::Ring;
pub use explain::explain;
pub use incumbent::incumbents;
use k8s_openapi::api::core::v1::Event;
use kube::{ResourceExt, api::DynamicObject, runtime::reflector::ObjectRef};
pub use plan::plan;
pub use rights::rights;
pub use settings::{Args, namespaces};

use self::{
    context::{Context, Feeds},
    resource::{JupyterServer, PARENT_NAME},
    settings::Settings,
};
use super::{
    idle::{Looks, patrol},
    shared::Shared,
};

pub const CRD: &str = include_str!("../../../../../charts/dogwatch/files/jupyterservers.amalthea.dev.yaml");

pub fn register(ring: &Ring, shared: &Arc<Shared>, settings: Settings) -> anyhow::Result<()> {
    settings.log();
    let feeds = Feeds::new();
    let context = Arc::new(Context::new(ring, &feeds, shared.clone(), settings)?);

    let mut controller = ring
        .controller::<JupyterServer>(feeds.servers)
        .named("jupyterserver")
        .watches(feeds.pods, |pod: &DynamicObject| {
            Some(ObjectRef::new(pod.labels().get(PARENT_NAME)?).within(&pod.namespace()?))
        })
        .watches(feeds.events, |event: &Event| {
            Some(ObjectRef::new(event.involved_object.name.as_ref()?).within(&event.namespace()?))
        });
    for (_, children, _) in feeds.children {
        // Also by label, since an orphan has no owner.
        controller = controller.watches(children, |child: &DynamicObject| {
            let namespace = child.namespace().unwrap_or_default();
            family::parent_names(child)
                .into_iter()
                .map(|name| ObjectRef::new(name).within(&namespace))
                .collect::<Vec<_>>()
        });
    }
    controller.reconcile(reconcile::reconcile, reconcile::error_policy, context.clone());

    let sessions_where = |wanted: fn(&JupyterServer) -> bool| {
        let servers = context.servers.clone();
        move || servers.all().into_iter().filter(|server| wanted(server)).collect()
    };
    let (culler, period) = (context.clone(), context.settings.idle_check_period);
    let check = move |namespace, name, looks| culling::check(culler.clone(), namespace, name, looks);
    let timer = context.clone();
    let alarm =
        move |namespace: &str, name: &str, looks: &Looks| culling::alarm(&timer, namespace, name, looks);
    ring.spawn(
        "jupyterserver-culler",
        patrol(ring.handle(), period, sessions_where(culling::is_patrolled), check, alarm),
    );
    if let Some(period) = context.settings.usage_period {
        let meter = context.clone();
        let check = move |namespace, name, ()| usage::check(meter.clone(), namespace, name);
        ring.spawn(
            "jupyterserver-usage",
            patrol(ring.handle(), period, sessions_where(usage::applies_to), check, |_, _, ()| None),
        );
    }
    ring.spawn("jupyterserver-housekeeping", context.clone().keep_house());
    ring.spawn("jupyterserver-deletions", metrics::count_deletions(context));
    Ok(())
}
