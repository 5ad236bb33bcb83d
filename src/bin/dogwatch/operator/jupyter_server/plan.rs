//! What the reconciler and the culler would do to each JupyterServer, from reads alone.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};
use kube::api::DynamicObject;
use kube::{Api, ResourceExt};

use super::credentials::Credentials;
use super::culling::ServerRun;
use super::dependents::{self, Dependents};
use super::edits::{self, Record};
use super::extras::Extras;
use super::problem::{Class, Error, Problem, set_aside};
use super::resource::{CONFIGMAP, JupyterServer, KIND, KOPF_FINALIZER};
use super::settings::Settings;
use super::status::Progress;
use super::workload::{self, Resources};
use super::{clashes, confinement, deferral, expiry, orphans, repair, snapshot, users};
use crate::operator::control::culler;
use crate::operator::control::ending::Fate;
use crate::operator::control::restart::{self, Restart};
use crate::operator::kind::planner::{Planner, SESSIONS_AT_ONCE, SOON};
use crate::operator::policy::account::NOT_ALLOWED;
use crate::operator::read::namespaces::TERMINATING;
use crate::operator::read::stuck::POD_STUCK;
use crate::operator::read::{clock, pods};
use crate::operator::text::report::{Change, Clash, Effect, SessionPlan};

struct Planning<'a> {
    planner: &'a Planner,
    settings: &'a Settings,
    extras: Extras,
    terminating: HashSet<String>,
}

pub async fn plan(planner: &Planner, settings: &Settings) -> anyhow::Result<Vec<SessionPlan>> {
    let sessions = snapshot::read(&planner.client, &planner.scope, &dependents::child_kinds()).await?;
    if sessions.is_empty() {
        return Ok(Vec::new());
    }
    let terminating = planner.namespaces.terminating(sessions.iter().map(|(it, _)| it.namespace())).await;
    let planning =
        Planning { planner, settings, extras: Extras::new(planner.client.clone(), settings), terminating };
    let servers = sessions.iter().map(|(server, _)| server);
    let unbuilt: Vec<_> = servers.filter(|it| it.created().is_none() && !it.is_deleted()).collect();
    let clashes = clashes::find(&planner.client, &planner.scope, &unbuilt).await?;
    let plans: Vec<_> =
        sessions.into_iter().map(|(server, dependents)| planning.session(server, dependents)).collect();
    let mut plans: Vec<_> = stream::iter(plans).buffered(SESSIONS_AT_ONCE).try_collect().await?;
    for plan in &mut plans {
        let order = |clash: &Clash| (&clash.namespace, &clash.name).cmp(&(&plan.namespace, &plan.name));
        let first = clashes.partition_point(|clash| order(clash).is_lt());
        let own: Vec<_> = clashes[first..].iter().take_while(|clash| order(clash).is_eq()).collect();
        for clash in own {
            // A replica creates none of its children.
            plan.changes.retain(|change| change.effect != Effect::Create);
            plan.changes.push(Change::new(Effect::Clash, KIND, &clash.name, format!("it {}", clash.detail)));
        }
    }
    Ok(plans)
}

impl Planning<'_> {
    async fn session(&self, server: JupyterServer, mut dependents: Dependents) -> Result<SessionPlan, Error> {
        let name = server.name();
        let mut plan = SessionPlan::new(KIND, server.namespace(), name);
        if server.is_deleted() {
            if server.finalizers().iter().any(|finalizer| finalizer == KOPF_FINALIZER) {
                let why = "kopf's finalizer is removed, and its deletion goes on";
                plan.changes.push(Change::new(Effect::Delete, KIND, name, why));
            }
            return Ok(plan);
        }

        if self.terminating.contains(server.namespace()) {
            plan.changes.push(Change::new(Effect::Blocked, KIND, name, TERMINATING));
            return Ok(plan);
        }

        let mut progress = Progress::default();
        self.extras.read(&server, &mut dependents).await;
        if !dependents.has_all_children(&server) {
            for found in orphans::wanted(&server, &dependents, self.settings) {
                let why = "it was made for this JupyterServer and has no live owner";
                let name = found.object.name_any();
                plan.changes.push(Change::new(Effect::Adopt, &found.kind.kind, &name, why));
                dependents.insert(&found.key, &found.kind, &found.object);
                dependents.restored = Some(clock::now());
            }
        }
        if !dependents.has_all_children(&server) {
            set_aside(
                self.creations(&server, &dependents).await.map(|new| plan.changes.extend(new)),
                &mut progress.problem,
            )?;
        }
        // Only a write shows what the API server refuses, and `plan` sends none. So it repeats the refusal that
        // a replica last recorded.
        progress.problem = progress.problem.or_else(|| {
            let reasons = ["ChildRefused", "FailedCreate", NOT_ALLOWED, POD_STUCK];
            let reason = reasons.into_iter().find(|reason| server.status["errorReason"] == *reason)?;
            Some(Problem::new(reason, Class::Transient, server.status["error"].as_str()?))
        });
        plan.changes
            .extend(progress.problem.iter().map(|it| Change::new(Effect::Blocked, KIND, name, &it.message)));
        plan.changes.extend(self.edits(&server, &dependents).await?);

        let now = clock::now();
        // A replica that takes over has not watched the session's past.
        let expiry = expiry::with_next_status(&server, &dependents, &progress, self.settings, false, now);
        if let Some(due) =
            expiry.filter(|it| it.at.duration_since(now) < SOON && !self.planner.common.dry_run)
            && let Some(fate) = due.fate
        {
            let effect = if fate == Fate::Deleted { Effect::Delete } else { Effect::Stop };
            let (proviso, why) = (due.proviso(&dependents), due.describe());
            if due.at <= now {
                plan.changes.push(Change::new(effect, KIND, name, format!("{why}{proviso}")));
            } else {
                plan.ends_soon = Some(format!("{fate} at {:.0}{proviso}: {why}", due.at));
            }
        }
        if let Some(run) = ServerRun::new(server.into(), dependents, self.settings) {
            culler::plan(&run, self.planner, &mut plan).await?;
        }
        Ok(plan)
    }

    async fn edits(&self, server: &JupyterServer, dependents: &Dependents) -> Result<Vec<Change>, Error> {
        let Some(set) = &dependents.statefulset else { return Ok(Vec::new()) };
        let restarts = Restart::of(&server.metadata).is_some() && !server.is_hibernated();
        let (record, setting) = (Record::stored(server), self.planner.apply_edits(&server.metadata));
        let decision = deferral::decide(server, dependents, record.as_ref(), restarts, setting).await?;
        let edit = |effect| move |field: &&str| Change::new(effect, KIND, server.name(), *field);
        let mut changes: Vec<_> = decision.applies.iter().map(edit(Effect::Change)).collect();
        changes.extend(decision.waits.iter().map(edit(Effect::Pending)));
        if users::correction(server, dependents, self.settings).is_some() {
            let name = dependents.name_of(CONFIGMAP, server);
            changes.push(Change::new(Effect::Change, "ConfigMap", name, edits::EMAILS));
        }
        changes.extend(workload_changes(server, set, dependents, decision.defers_resources));
        if restarts && dependents.pod.is_some() {
            changes.push(Change::new(Effect::Restart, "Pod", &dependents.pod_name(server), restart::WHY));
        }
        Ok(changes)
    }

    async fn creations(&self, server: &JupyterServer, dependents: &Dependents) -> Result<Vec<Change>, Error> {
        let credentials = Credentials::generate(&server.spec.auth)?;
        let mut changes = Vec::new();
        for manifest in repair::missing(server, dependents, &credentials, self.settings)? {
            confinement::check_network(&manifest.body, self.settings)?;
            let kind = self.extras.allowed(&manifest).await?;
            let api =
                Api::<DynamicObject>::namespaced_with(self.planner.client.clone(), server.namespace(), &kind);
            let (effect, why) = match repair::own(server, &manifest, api.get_opt(manifest.name()).await?)? {
                Some(_) => (Effect::Adopt, "it exists, unlabelled or unrecorded"),
                None => (Effect::Create, "it is missing"),
            };
            changes.push(Change::new(effect, &kind.kind, manifest.name(), why));
        }
        Ok(changes)
    }
}

fn workload_changes(
    server: &JupyterServer,
    set: &DynamicObject,
    dependents: &Dependents,
    defers: bool,
) -> Vec<Change> {
    let is_up = workload::is_scaled_up(set);
    let resources = match workload::resources(server, set) {
        Resources::Unchanged => None,
        Resources::Changed if defers => Some((Effect::Pending, edits::RESOURCES)),
        Resources::Changed if !workload::has_resources(server, set) => {
            let effect = if is_up && !server.is_hibernated() { Effect::Restart } else { Effect::Change };
            Some((effect, "spec.jupyterServer.resources has changed since it was last acted on"))
        }
        _ => Some((Effect::Adopt, "an annotation records its resources")),
    };
    let replicas = workload::needs_scaling(server, set).then(|| match (server.is_hibernated(), is_up) {
        (true, _) => (Effect::Stop, "the session is hibernated"),
        (false, false) => (Effect::Start, "the session is not hibernated"),
        (false, true) => (Effect::Stop, "it has more than one replica"),
    });
    let edits = resources
        .into_iter()
        .chain(replicas)
        .map(|(effect, why)| Change::new(effect, "StatefulSet", &set.name_any(), why));
    let stuck = dependents.pod.iter().map(|pod| &pod.typed).filter(|pod| workload::is_stuck(set, pod));
    edits.chain(stuck.map(|pod| Change::new(Effect::Restart, "Pod", &pod.name_any(), pods::STUCK))).collect()
}
