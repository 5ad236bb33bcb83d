//! What the reconciler and the culler would do to each Notebook, from reads alone.

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::jiff::Timestamp;
use kube::{
    Client, ResourceExt,
    api::{DynamicObject, ListParams},
};

use super::{
    culling::{self, Namespaces, Sighting, Signals},
    pod,
    resource::{KIND, Notebook, Service},
    route, service,
    settings::{Culling, Settings},
    snapshot::{Index, Snapshot},
    step::Step,
    template,
    workload::Workload,
};
use crate::operator::{
    Kind,
    args::Common,
    children::Claim,
    idle::{Lane, Observation, Prober, Verdict},
    report::{Change, Effect, SessionPlan},
};

const PROBES_AT_ONCE: usize = 64;

struct Planner<'a> {
    client: &'a Client,
    common: &'a Common,
    settings: &'a Settings,
    snapshot: Snapshot,
    services: Index<Service>,
    /// `None` if there is no routing, or no CRD for it.
    routes: Option<Index<DynamicObject>>,
    prober: Option<Prober>,
    namespaces: Namespaces,
}

pub async fn plan(
    client: &Client,
    common: &Common,
    settings: &Settings,
    namespaces: &[String],
) -> anyhow::Result<Vec<SessionPlan>> {
    let all = ListParams::default();
    let snapshot = Snapshot::read(client, namespaces).await?;
    if snapshot.notebooks.is_empty() {
        return Ok(Vec::new());
    }
    let planner = Planner {
        client,
        common,
        settings,
        snapshot,
        services: Index::read(client, &(), namespaces, &all).await?.unwrap_or_default(),
        routes: match &settings.routing {
            Some(routing) => Index::read(client, &route::resource(routing.api), namespaces, &all).await?,
            None => None,
        },
        prober: common.prober_from_outside()?,
        namespaces: Namespaces::new(client.clone(), std::time::Duration::from_secs(3600)),
    };
    let sessions: Vec<_> =
        planner.snapshot.notebooks.iter().map(|notebook| planner.session(notebook)).collect();
    stream::iter(sessions).buffered(PROBES_AT_ONCE).try_collect().await
}

impl Planner<'_> {
    async fn session(&self, notebook: &Notebook) -> anyhow::Result<SessionPlan> {
        let mut plan = SessionPlan::new(Kind::Notebook, notebook.namespace(), notebook.name());
        if notebook.metadata.deletion_timestamp.is_none() {
            plan.changes = self.changes(notebook);
            if let Some(settings) = &self.settings.culling {
                self.add_culling(settings, notebook, &mut plan).await?;
            }
        }
        Ok(plan)
    }

    fn changes(&self, notebook: &Notebook) -> Vec<Change> {
        let (namespace, name, owner) = (notebook.namespace(), notebook.name(), &notebook.metadata);
        let (spec, live) = (notebook.pod_spec(), self.snapshot.statefulset(notebook));
        let workload = Workload {
            notebook,
            spec: &spec,
            add_fs_group: self.settings.add_fs_group,
            now: Timestamp::now(),
        };
        let selector = live.map_or_else(|| template::default_selector(notebook), |live| live.selector());
        let service = Claim::of(owner, self.services.get(namespace, name));
        let mut steps = vec![
            (
                "StatefulSet".to_owned(),
                live.map_or(name, |live| live.name()).to_owned(),
                workload.next(&Claim::of(owner, live)),
            ),
            ("Service".to_owned(), name.to_owned(), service::next(notebook, &spec, &selector, &service)),
        ];
        if let Some(routing) = &self.settings.routing {
            let name = route::name(notebook);
            let step = match &self.routes {
                Some(routes) => route::next(
                    notebook,
                    routing,
                    &self.common.cluster_domain,
                    &Claim::of(owner, routes.get(namespace, &name)),
                ),
                None => Step::Blocked(route::not_installed(routing.api)),
            };
            steps.push((route::resource(routing.api).kind, name, step));
        }

        let mut changes = Vec::new();
        for (kind, name, step) in steps {
            match step {
                Step::Keep => {}
                Step::Create(_) => changes.push(Change::new(Effect::Create, &kind, &name, "it is missing")),
                Step::Patch { effect, why, .. } => changes.push(Change::new(effect, &kind, &name, why)),
                Step::Blocked(note) => {
                    changes.push(Change::new(Effect::Blocked, &kind, &name, note.message));
                    break;
                }
            }
        }
        if let Some((statefulset, Some(pod))) = self.snapshot.workload(notebook)
            && let Some(why) = pod::replacement(notebook, &spec, statefulset, pod)
        {
            changes.push(Change::new(Effect::Restart, "Pod", &pod.name_any(), why));
        }
        changes
    }

    async fn add_culling(
        &self,
        settings: &Culling,
        notebook: &Notebook,
        plan: &mut SessionPlan,
    ) -> anyhow::Result<()> {
        let Some((statefulset, Some(pod))) = self.snapshot.workload(notebook) else { return Ok(()) };
        let Some(started) = culling::run_started(notebook, statefulset, pod) else { return Ok(()) };
        let of_namespace = self.namespaces.idle_time(notebook.namespace()).await?;
        let (limits, _) = culling::resolve(settings, notebook, of_namespace.as_deref());

        let (sighting, proviso) = match &self.prober {
            Some(prober) => {
                let cluster_domain = &self.common.cluster_domain;
                let signals = Signals {
                    client: self.client,
                    prober,
                    cluster_domain,
                    cpu_millicores: settings.cpu_millicores,
                };
                (signals.look(notebook, &pod.name_any(), &mut Lane::default()).await, "")
            }
            None => {
                let by_cpu_alone = culling::is_declared_other_than_jupyter(notebook);
                if by_cpu_alone && settings.cpu_millicores.is_none() {
                    plan.cannot_cull = Some(
                        "it is not Jupyter: its image must serve /api/kernels, or set --cull-cpu-threshold"
                            .into(),
                    );
                    return Ok(());
                }
                let observation = Observation::quiet(Timestamp::now());
                (Sighting { observation, by_cpu_alone }, "if a probe finds no later activity: ")
            }
        };
        let now = Timestamp::now();
        let judgement = culling::judge(&limits, notebook, pod, started, sighting, now);
        plan.cannot_cull = judgement.record.unknown;
        if let Verdict::Due { cause, since, at } = judgement.decision.verdict
            && at <= now
            && !self.common.dry_run
        {
            let detail = format!("{proviso}{}", culling::reason(cause, since, &limits));
            plan.changes.push(Change::new(Effect::Stop, KIND, notebook.name(), detail));
        }
        Ok(())
    }
}
