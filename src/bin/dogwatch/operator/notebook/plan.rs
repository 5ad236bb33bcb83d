//! What the reconciler and the culler would do to each Notebook, from reads alone.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{DynamicObject, ListParams};

use super::culling::NotebookRun;
use super::preview::Preview;
use super::resource::{KIND, Notebook};
use super::settings::Settings;
use super::snapshot::{ByName, Snapshot};
use super::{pod_status, route};
use crate::operator::control::culler;
use crate::operator::control::restart::{self, Restart};
use crate::operator::kind::planner::Planner;
use crate::operator::policy::edits::Apply;
use crate::operator::read::pods;
use crate::operator::text::report::{Change, Effect, SessionPlan};

const PROBES_AT_ONCE: usize = 64;

struct Planning<'a> {
    planner: &'a Planner,
    settings: &'a Settings,
    snapshot: Snapshot,
    /// `None` if there is no routing, or no CRD for it.
    routes: Option<ByName<DynamicObject>>,
}

pub async fn plan(planner: &Planner, settings: &Settings) -> anyhow::Result<Vec<SessionPlan>> {
    let (client, namespaces, all) = (&planner.client, &planner.scope, ListParams::default());
    let mut snapshot = Snapshot::read(client, namespaces).await?;
    if snapshot.notebooks.is_empty() {
        return Ok(Vec::new());
    }
    if snapshot.services.is_none() {
        // A plan that left Services out would mislead, so this time the failure counts.
        snapshot.services = ByName::read(client, &(), namespaces, &all).await?;
    }
    let routes = match &settings.routing {
        Some(routing) => ByName::read(client, &route::resource(routing.api), namespaces, &all).await?,
        None => None,
    };
    let planning = Planning { planner, settings, snapshot, routes };
    let sessions: Vec<_> =
        planning.snapshot.notebooks.iter().map(|notebook| planning.session(notebook)).collect();
    stream::iter(sessions).buffered(PROBES_AT_ONCE).try_collect().await
}

impl Planning<'_> {
    async fn session(&self, notebook: &Notebook) -> anyhow::Result<SessionPlan> {
        let mut plan = SessionPlan::new(KIND, notebook.namespace(), notebook.name());
        if !notebook.is_deleted() {
            let apply = self.planner.apply_edits(&notebook.metadata).await?;
            let preview = Preview {
                snapshot: &self.snapshot,
                add_fs_group: self.settings.add_fs_group,
                cluster_domain: &self.planner.common.cluster_domain,
                routing: self.settings.routing.as_ref().map(|routing| (routing, self.routes.as_ref())),
            };
            plan.changes = preview.changes(notebook, apply == Apply::NextStart);
            if self.snapshot.terminating.contains(notebook.namespace()) {
                return Ok(plan);
            }
            plan.changes.extend(self.pod_change(notebook));
            if let Some(settings) = &self.settings.culling
                && let Some((statefulset, Some(pod))) = self.snapshot.workload(notebook)
            {
                let Planner { common, namespaces, .. } = self.planner;
                let service = self
                    .snapshot
                    .services
                    .as_ref()
                    .and_then(|all| all.get(notebook.namespace(), notebook.name()));
                let (notebook, children) = (notebook.clone().into(), (statefulset, pod.clone(), service));
                if let Some(run) =
                    NotebookRun::new(notebook, children, (settings, common), (namespaces, Duration::MAX))
                        .await?
                {
                    culler::plan(&run, self.planner, &mut plan).await?;
                }
            }
        }
        Ok(plan)
    }

    fn pod_change(&self, notebook: &Notebook) -> Option<Change> {
        let (statefulset, pod) = self.snapshot.workload(notebook)?;
        let (effect, why) = match pod {
            None => (Effect::Blocked, self.snapshot.pod_refusal(notebook)?),
            Some(_) if Restart::of(&notebook.metadata).is_some() && !notebook.is_stopped() => {
                (Effect::Restart, restart::WHY)
            }
            Some(pod) if pod_status::must_be_replaced(notebook, &notebook.pod_spec(), statefulset, pod) => {
                (Effect::Restart, pods::STUCK)
            }
            Some(_) => return None,
        };
        Some(Change::new(effect, "Pod", &statefulset.pod_name(), why))
    }
}
