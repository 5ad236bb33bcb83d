//! Finds the present run of a Notebook for the culler, stores what it learns, and stops the Notebook.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;

use super::signals::Signals;
use super::{judge, limits};
use crate::operator::control::culler::{Cullable, Judgement, Probe, Run};
use crate::operator::control::ending::Fate;
use crate::operator::control::writer::Writer;
use crate::operator::idle::{Cause, Comparison, Limits, Observation};
use crate::operator::kind::settings::Common;
use crate::operator::notebook::context::Context;
use crate::operator::notebook::mark::Mark;
use crate::operator::notebook::record::{LastActivity, Record, Stop};
use crate::operator::notebook::resource::{Notebook, Service, StatefulSet};
use crate::operator::notebook::settings::Culling;
use crate::operator::read::namespaces::Namespaces;
use crate::operator::read::{clock, pods, storage};
use crate::operator::text::report::LOSES_FILES;
use crate::operator::write::children;
use crate::operator::write::events::Notice;

pub struct NotebookRun {
    run: Run<Notebook>,
    signals: Signals,
    dry_run: bool,
    /// When dogwatch last took the Notebook over from another controller, if it did.
    taken_over: Option<Timestamp>,
    /// About annotations that were not followed.
    notices: Vec<Notice>,
    /// The limits for an unreachable or a failing Notebook, where they are waived to save its files.
    waived: Limits,
}

impl NotebookRun {
    /// `None` if the Notebook or its pod is on its way out. The namespace's annotation may be `max_age` old.
    pub async fn new(
        notebook: Arc<Notebook>,
        (statefulset, pod, service): (&StatefulSet, Pod, Option<&Service>),
        (settings, common): (&Culling, &Common),
        (namespaces, max_age): (&Namespaces, Duration),
    ) -> kube::Result<Option<Self>> {
        let mark = Mark::of(statefulset);
        let started = pods::run_started(&pod, mark.as_ref().and_then(|mark| mark.started));
        let Some(started) = started.filter(|_| !notebook.is_stopped() && statefulset.replicas() > 0) else {
            return Ok(None);
        };
        let (mut limits, notices) = limits::of(settings, &notebook, namespaces, max_age).await?;
        let (loses_files, mut waived) =
            (storage::holds_only_copy(&pod, statefulset.is_ephemeral()), Limits::default());
        if loses_files {
            (waived.unreachable, waived.failed) = (limits.unreachable.take(), limits.failed.take());
        }
        let signals = Signals::new(&notebook, service, settings, &common.cluster_domain);
        let reported = Record::of_run(&notebook, started).reported;
        let run = Run { session: notebook, pod, started, limits, reported, loses_files };
        let taken_over = mark.map_or(Some(clock::now()), |mark| mark.found);
        Ok(Some(Self { run, signals, dry_run: common.dry_run, taken_over, notices, waived }))
    }
}

impl Cullable for NotebookRun {
    type Session = Notebook;
    type Context = Context;
    type Record = (Record, LastActivity);
    const FATE: Fate = Fate::Stopped;

    fn writer(context: &Context) -> &Writer<Notebook> {
        &context.writer
    }

    fn has_limits(_: &Notebook) -> bool {
        true
    }

    fn stops_at(_: &Context, notebook: &Notebook) -> Option<Timestamp> {
        Record::of(notebook).stops_at
    }

    /// Clears the timers of a Notebook whose run is over.
    async fn find(context: &Context, notebook: Arc<Notebook>) -> kube::Result<Option<Self>> {
        let (Context { caches, shared, .. }, namespace) = (context, notebook.namespace());
        let is_current = caches.notebooks.is_proven(namespace)
            && caches.statefulsets.is_proven(namespace)
            && caches.pods.is_proven(namespace);
        let is_ours = !notebook.is_deleted() && context.other_writers.pause(&notebook).is_none();
        let Some(settings) = context.settings.culling.as_ref().filter(|_| is_current && is_ours) else {
            return Ok(None);
        };
        let statefulset = caches.owned_statefulset(&notebook);
        if let Some(statefulset) = &statefulset
            && let Some(pod) = caches.pod(statefulset)
        {
            let service = caches.services.get(namespace, notebook.name());
            let (children, namespaces) =
                ((&**statefulset, pod, service.as_deref()), (&*shared.namespaces, settings.period));
            if let found @ Some(_) =
                Self::new(notebook.clone(), children, (settings, &shared.settings), namespaces).await?
            {
                return Ok(found);
            }
        } else if !notebook.is_stopped()
            && statefulset.is_none_or(|set| caches.pods.get(namespace, &set.pod_name()).is_some())
        {
            // After a restore, the StatefulSet or the pod may have yet to be adopted. The run goes on.
            return Ok(None);
        }
        let record = Record { stop: Record::stop_in_force(&notebook), ..Record::default() };
        store(context, &notebook, &record, LastActivity::Remove).await.map(|()| None)
    }

    fn run(&self) -> &Run<Notebook> {
        &self.run
    }

    async fn observe(&self, probe: Probe<'_>) -> kube::Result<Observation> {
        Ok(self.signals.observe(&self.run, probe).await)
    }

    fn judge(&self, seen: Observation, compared: Comparison, now: Timestamp) -> Judgement<Self::Record> {
        let Judgement { decision, record, mut notices } = judge::judge(&self.run, self.taken_over, seen, now);
        notices.extend(self.notices.iter().cloned());
        let Limits { unreachable, failed, .. } = self.waived;
        if record.unreachable_since.and(unreachable).or(record.failed_since.and(failed)).is_some() {
            let message = format!("It is failing or unreachable, but is not stopped for that: {LOSES_FILES}");
            notices.push(Notice::warning("NotCulled", message).caused_by(self.run.started));
        }
        let record = Record { dry_run: self.dry_run, reported: compared.store, ..record };
        Judgement {
            decision,
            record: (record, decision.record.map_or(LastActivity::Keep, LastActivity::Set)),
            notices,
        }
    }

    fn reason(&self, cause: Cause, since: Timestamp) -> String {
        judge::reason(cause, since, &self.run.limits)
    }

    async fn store(&self, context: &Context, (record, activity): Self::Record) -> kube::Result<()> {
        store(context, &self.run.session, &record, activity).await
    }

    async fn stop(&self, context: &Context, reason: &str) -> kube::Result<()> {
        let record =
            Record { stop: Some(Stop { at: clock::now(), why: reason.into() }), ..Record::default() };
        store(context, &self.run.session, &record, LastActivity::Remove).await?;
        context.metrics.count_stop(&self.run.session);
        Ok(())
    }
}

async fn store(
    context: &Context,
    notebook: &Notebook,
    record: &Record,
    activity: LastActivity,
) -> kube::Result<()> {
    let Some(patch) = record.patch(notebook, activity) else { return Ok(()) };
    context.writer.admit(notebook).await?;
    children::patch(&context.writer.api(notebook), notebook, patch).await.map(drop)
}
