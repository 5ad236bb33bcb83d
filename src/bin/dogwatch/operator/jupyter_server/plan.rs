//! What the reconciler and the culler would do to each JupyterServer, from reads alone.

use std::{collections::HashSet, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use kube::{Api, Client, ResourceExt, api::DynamicObject};
use serde_json::Value;

use super::{
    credentials::Credentials,
    culling,
    edits::{self, Record},
    expiry,
    extras::Extras,
    family::{self, Family},
    orphans,
    problem::{Error, Outlook, Problem, set_aside},
    repair,
    resource::{JupyterServer, KIND, KOPF_FINALIZER},
    settings::Settings,
    signals::Signals,
    snapshot,
    status::Progress,
    workload::{self, Resources},
};
use crate::operator::{
    Kind,
    args::Common,
    edits::Apply,
    idle::{Lane, Observation, Prober},
    namespaces::{Namespaces, TERMINATING},
    report::{Change, Effect, SessionPlan},
    restart::{self, Restart},
};

const SESSIONS_AT_ONCE: usize = 32;

struct Planner<'a> {
    client: &'a Client,
    common: &'a Common,
    settings: &'a Settings,
    extras: Extras,
    prober: Option<Prober>,
    namespaces: Namespaces,
    terminating: HashSet<String>,
}

pub async fn plan(
    client: &Client,
    common: &Common,
    settings: &Settings,
    namespaces: &[String],
) -> anyhow::Result<Vec<SessionPlan>> {
    let sessions = snapshot::read(client, namespaces, &family::child_kinds()).await?;
    let namespaces = Namespaces::new(client.clone());
    let planner = Planner {
        client,
        common,
        settings,
        extras: Extras::new(client.clone(), settings),
        prober: common.prober_from_outside()?,
        terminating: namespaces.terminating(sessions.iter().map(|(server, _)| server.ns())).await,
        namespaces,
    };
    let plans: Vec<_> =
        sessions.into_iter().map(|(server, family)| planner.session(server, family)).collect();
    Ok(stream::iter(plans).buffered(SESSIONS_AT_ONCE).try_collect().await?)
}

impl Planner<'_> {
    async fn session(&self, server: JupyterServer, mut family: Family) -> Result<SessionPlan, Error> {
        let name = server.name();
        let mut plan = SessionPlan::new(Kind::JupyterServer, server.ns(), name);
        if server.is_deleted() {
            if server.finalizers().iter().any(|finalizer| finalizer == KOPF_FINALIZER) {
                plan.changes.push(Change::new(
                    Effect::Change,
                    KIND,
                    name,
                    "kopf's finalizer is removed, and its deletion goes on",
                ));
            }
            return Ok(plan);
        }

        if self.terminating.contains(server.ns()) {
            plan.changes.push(Change::new(Effect::Blocked, KIND, name, TERMINATING));
            return Ok(plan);
        }

        let mut progress = Progress::default();
        self.extras.read(&server, &mut family).await;
        if !family.is_whole(&server) {
            for stray in orphans::wanted(&server, &family, self.settings)? {
                let why = "it was made for this JupyterServer and has no live owner";
                plan.changes.push(Change::new(
                    Effect::Adopt,
                    &stray.kind.kind,
                    &stray.object.name_any(),
                    why,
                ));
                family.insert(&stray.key, &stray.kind, &stray.object);
                family.restored = Some(Timestamp::now());
            }
        }
        if !family.is_whole(&server) {
            set_aside(
                self.creations(&server, &family).await.map(|new| plan.changes.extend(new)),
                &mut progress.problem,
            )?;
        }
        // Only a write finds out what the API server refuses, so that is known from the last one.
        let refusal = server.status["error"].as_str().zip(server.status["errorReason"].as_str());
        progress.problem = progress.problem.or_else(|| match refusal? {
            (why, "ChildRefused") => Some(Problem::new("ChildRefused", Outlook::Passing, why)),
            (why, "FailedCreate") => Some(Problem::new("FailedCreate", Outlook::Passing, why)),
            _ => None,
        });
        plan.changes
            .extend(progress.problem.iter().map(|it| Change::new(Effect::Blocked, KIND, name, &it.message)));
        plan.changes.extend(self.edits(&server, &family).await?);

        let now = Timestamp::now();
        let expiry =
            expiry::afresh(&server, &family, &progress, self.settings, now).filter(|it| it.at <= now);
        let mut ending =
            expiry.map(|it| (if it.deletes { Effect::Delete } else { Effect::Stop }, it.describe()));
        if let Some(started) = culling::running_since(&family).filter(|_| culling::applies_to(&server)) {
            let signals = Signals {
                client: self.client,
                server: &server,
                family: &family,
                cpu_millicores: self.settings.cpu_millicores,
            };
            let (seen, proviso) = match &self.prober {
                Some(prober) => (signals.jupyter(prober, &mut Lane::default()).await?, ""),
                None => (Observation::quiet(now), "if a probe confirms it: "),
            };
            let cpu = signals.cpu(&seen).await;
            let judgement = culling::judge(
                &server,
                started,
                &seen,
                cpu,
                (None, self.settings.idle_check_period),
                Timestamp::now(),
            );
            plan.cannot_cull = judgement.unknown.map(culling::describe_unknown);
            ending = judgement.hibernate.map(|why| (Effect::Stop, format!("{proviso}{why}")));
        }
        let ending = ending.filter(|_| !self.common.dry_run);
        plan.changes.extend(ending.map(|(effect, why)| Change::new(effect, KIND, name, why)));
        Ok(plan)
    }

    async fn edits(&self, server: &JupyterServer, family: &Family) -> Result<Vec<Change>, Error> {
        let Some(set) = &family.statefulset else { return Ok(Vec::new()) };
        let apply = self.common.apply_edits.of(&server.metadata, &self.namespaces, Duration::MAX).await?.0;
        let restarts = Restart::of(&server.metadata).is_some() && !server.is_hibernated();
        let is_in_use = family.is_in_use(server) && !restarts;
        let applies = apply == Apply::NextStart && !is_in_use && !server.is_hibernated();

        let mut changes = Vec::new();
        if let Some(record) = Record::stored(server) {
            changes.extend(record.pending(&server.spec).into_iter().map(|field| {
                let effect =
                    if applies && !record.is_fixed(field) { Effect::Change } else { Effect::Pending };
                Change::new(effect, KIND, server.name(), field)
            }));
        }
        let defers =
            is_in_use && (apply == Apply::NextStart || edits::reported(server).contains(&edits::RESOURCES));
        changes.extend(workload_changes(server, set, family, defers));
        if restarts && family.pod.is_some() {
            changes.push(Change::new(Effect::Restart, "Pod", &family.pod_name(server), restart::WHY));
        }
        Ok(changes)
    }

    async fn creations(&self, server: &JupyterServer, family: &Family) -> Result<Vec<Change>, Error> {
        let credentials = Credentials::recover(&server.spec.auth, &Value::Null, &Value::Null)?;
        let mut changes = Vec::new();
        for manifest in repair::missing(server, family, &credentials, self.settings)? {
            let kind = self.extras.allowed(&manifest).await?;
            let api = Api::<DynamicObject>::namespaced_with(self.client.clone(), server.ns(), &kind);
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
    family: &Family,
    defers: bool,
) -> Vec<Change> {
    let is_up = set.data["spec"]["replicas"] != 0;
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
    let stuck = family.pod.iter().map(|pod| &pod.typed).filter(|pod| workload::is_stuck(set, pod));
    edits
        .chain(stuck.map(|pod| {
            Change::new(Effect::Restart, "Pod", &pod.name_any(), "it is not ready and runs an outdated spec")
        }))
        .collect()
}
