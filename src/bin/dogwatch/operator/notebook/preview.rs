//! The reconciler's own decisions, taken on a snapshot, for `plan` and `explain`.

use kube::api::DynamicObject;
use serde_json::json;

use super::resource::{KIND, Notebook, StatefulSet};
use super::settings::Routing;
use super::snapshot::{ByName, Snapshot};
use super::step::Step;
use super::workload::Workload;
use super::{orphan, pending, route, service, template};
use crate::operator::control::restart::Restart;
use crate::operator::read::clock;
use crate::operator::read::namespaces::TERMINATING;
use crate::operator::text::report::{Change, Effect};

pub struct Preview<'a> {
    pub snapshot: &'a Snapshot,
    pub add_fs_group: bool,
    pub cluster_domain: &'a str,
    /// The routes are `None` if their CRD is not installed.
    pub routing: Option<(&'a Routing, Option<&'a ByName<DynamicObject>>)>,
}

impl Preview<'_> {
    /// What is written for the Notebook's children, up to the first thing that blocks it. `defers` says
    /// that edits wait for the next start.
    pub fn changes(&self, notebook: &Notebook, defers: bool) -> Vec<Change> {
        let (snapshot, namespace, name) = (self.snapshot, notebook.namespace(), notebook.name());
        if snapshot.terminating.contains(namespace) {
            return vec![Change::new(Effect::Blocked, KIND, name, TERMINATING)];
        }
        let (spec, live) = (notebook.pod_spec(), snapshot.statefulset(notebook));
        let mut workload = Workload {
            notebook,
            spec: &spec,
            add_fs_group: self.add_fs_group,
            defers: false,
            now: clock::now(),
        };
        let mut steps = Vec::new();
        let mut add = |kind: &str, name: &str, step| steps.push((kind.to_owned(), name.to_owned(), step));

        let (set_name, mut adopted) = (live.map_or(name, StatefulSet::name), None);
        if let Step::Adopt(patch) = workload.next(&orphan::ownership(notebook, live)) {
            let mut object = json!(live);
            json_patch::merge(&mut object, &patch);
            adopted = serde_json::from_value::<StatefulSet>(object).ok();
            add("StatefulSet", set_name, Step::Adopt(patch));
        }
        let live = adopted.as_ref().or(live);
        let ownership = orphan::ownership(notebook, live);
        let waiting = live.filter(|live| {
            workload.may_defer(&ownership, snapshot.pod(live))
                && Restart::of(&notebook.metadata).is_none()
                && (defers || workload.is_deferred(live))
        });
        workload.defers = waiting.is_some();
        add("StatefulSet", set_name, workload.next(&ownership));

        let selector = live.map_or_else(|| template::default_selector(notebook), StatefulSet::selector);
        if let Some(services) = &snapshot.services {
            let step =
                service::next(notebook, &spec, &selector, services.get(namespace, name), workload.defers);
            add("Service", name, step);
        } else if let taken @ Step::Blocked(note) = &Step::foreign("Service", name)
            && snapshot.last_warning(notebook, &note.message).is_some()
        {
            add("Service", name, taken.clone());
        }
        if let Some((routing, routes)) = self.routing {
            let name = route::name(notebook);
            let step = match routes {
                Some(routes) => {
                    route::next(notebook, routing, self.cluster_domain, routes.get(namespace, &name))
                }
                None => Step::Blocked(route::not_installed(routing.api)),
            };
            add(&route::resource(routing.api).kind, &name, step);
        }

        let pending = waiting.map(|live| pending::fields(notebook, &spec, live)).unwrap_or_default();
        let mut changes: Vec<_> =
            pending.iter().map(|field| Change::new(Effect::Pending, KIND, name, field)).collect();
        for (kind, name, step) in steps {
            let (effect, why) = match &step {
                Step::Keep => continue,
                Step::Wait => (Effect::Blocked, format!("{kind} {name} is still being deleted")),
                Step::Blocked(note) => (Effect::Blocked, note.message.clone()),
                Step::Create(_) => (Effect::Create, "it is missing".into()),
                Step::Adopt(_) => {
                    (Effect::Adopt, "it was made for this Notebook and has no live owner".into())
                }
                Step::Patch { effect, why, .. } => (*effect, (*why).into()),
            };
            changes.push(Change::new(effect, &kind, &name, why));
            if effect == Effect::Blocked {
                return changes;
            }
            // A preview writes nothing, so it cannot find out what the API server would refuse. It goes by
            // the Warning that the reconciler posted when it was last refused.
            if let Some(refusal) = snapshot.last_warning(notebook, &step.refusal_prefix(&kind)) {
                changes.push(Change::new(Effect::Blocked, &kind, &name, refusal));
                return changes;
            }
        }
        changes
    }
}
