//! One check of one Notebook: probe it, warn its owner, stop it.

use std::sync::Arc;

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{Resource, ResourceExt};
use serde_json::json;
use tracing::Instrument;

use super::{
    judge::{judge, reason, run_started},
    limits::{IDLE_TIME, resolve},
    record::{LAST_ACTIVITY, LastActivity, Record, Stop},
    signals::Signals,
};
use crate::operator::{
    control::schedule::Check,
    idle::{Activity, Cause, History, Limits, Phase, Verdict},
    notebook::{
        context::Context,
        resource::{KIND, Notebook},
        settings::Culling,
    },
    read::namespaces,
    text::{redact, values::stamp},
    write::{children, events::Notice},
};

pub struct Culler {
    pub context: Arc<Context>,
    pub settings: Culling,
}

/// No clock is among it.
#[derive(Default)]
pub struct Memory {
    history: History,
    was_unknown: bool,
    had_failed: bool,
}

impl Check for Culler {
    type Memory = Memory;

    fn sessions(&self) -> Vec<Arc<impl Resource>> {
        self.context.caches.notebooks.all()
    }

    async fn check(&self, namespace: &str, name: &str, memory: &mut Memory) {
        memory.history.begin(Timestamp::now());
        // A conflict means that the Notebook changed while we looked. The next check sees how.
        let checked = self.try_check(namespace, name, memory).await;
        let error =
            checked.err().filter(|error| !children::is_stale(error) && !namespaces::is_terminating(error));
        if let Some(error) = error.as_ref().filter(|_| !memory.had_failed) {
            tracing::warn!(namespace, name, error = redact::for_log(error), "an idleness check failed");
        }
        memory.had_failed = error.is_some();
    }

    fn alarm(&self, namespace: &str, name: &str, memory: &Memory) -> Option<Timestamp> {
        let notebook = self.context.caches.notebooks.get(namespace, name);
        memory.history.alarm(notebook.and_then(|notebook| Record::of(&notebook).stops_at))
    }
}

impl Culler {
    async fn try_check(&self, namespace: &str, name: &str, memory: &mut Memory) -> kube::Result<()> {
        let Context { caches, other_writers, .. } = &*self.context;
        let is_current = caches.notebooks.is_proven(namespace)
            && caches.statefulsets.is_proven(namespace)
            && caches.pods.is_proven(namespace);
        // Every write below is conditional on this version, read before the probe.
        let Some(notebook) = caches.notebooks.get(namespace, name).filter(|notebook| {
            is_current && !notebook.is_deleted() && other_writers.pause(notebook).is_none()
        }) else {
            return Ok(());
        };
        match self.present_run(&notebook) {
            Some((pod, started)) => {
                let span = tracing::info_span!("idleness check", kind = "Notebook", namespace, name);
                self.check_run(&notebook, &pod, started, memory).instrument(span).await
            }
            // After a restore, its StatefulSet or its pod may have yet to be adopted. The run goes on.
            None if !notebook.is_stopped()
                && caches.owned_statefulset(&notebook).is_none_or(|set| {
                    caches.pod(&set).is_none() && caches.pods.get(namespace, &set.pod_name()).is_some()
                }) =>
            {
                Ok(())
            }
            None => {
                let record = Record { stop: Record::stop_in_force(&notebook), ..Record::default() };
                self.store(&notebook, &record, LastActivity::Remove).await
            }
        }
    }

    fn present_run(&self, notebook: &Notebook) -> Option<(Pod, Timestamp)> {
        let statefulset = self.context.caches.owned_statefulset(notebook)?;
        let pod = self.context.caches.pod(&statefulset)?;
        run_started(notebook, &statefulset, &pod).map(|started| (pod, started))
    }

    async fn check_run(
        &self,
        notebook: &Notebook,
        pod: &Pod,
        started: Timestamp,
        memory: &mut Memory,
    ) -> kube::Result<()> {
        let (context, shared) = (&self.context, &self.context.shared);
        let of_namespace =
            shared.namespaces.annotation(notebook.namespace(), IDLE_TIME, self.settings.period).await?;
        let (limits, mut notes) = resolve(&self.settings, notebook, of_namespace.as_deref());
        let service = context.caches.services.get(notebook.namespace(), notebook.name());
        let signals = Signals {
            service: service.as_deref(),
            client: &shared.client,
            prober: &shared.prober,
            cluster_domain: &shared.settings.cluster_domain,
            cpu_millicores: self.settings.cpu_millicores,
        };
        let mut reading = signals.observe(notebook, &pod.name_any(), &mut memory.history.lane).await;
        // What was seen of one pod says nothing about its successor.
        let Some((pod, _)) =
            self.present_run(notebook).filter(|(now, since)| now.uid() == pod.uid() && *since == started)
        else {
            return Ok(());
        };

        let stored = Some(Record::of(notebook)).filter(|record| record.run_started == Some(started));
        let compared =
            memory.history.compare(started, &mut reading.observation, stored.unwrap_or_default().reported);
        let found = reading.observation.activity.clone();

        let now = Timestamp::now();
        let mut judgement = judge(&limits, notebook, &pod, started, reading, now);
        judgement.record.dry_run = shared.settings.dry_run;
        judgement.record.reported = compared.store;
        let unknown = judgement.decision.unknown;
        if let Phase::Running { .. } = judgement.phase {
            shared.count_probe(KIND, &unknown.map_or(found, Activity::Unknown));
        }
        // One lost probe is worth neither a write nor an Event.
        if !std::mem::replace(&mut memory.was_unknown, unknown.is_some()) && unknown.is_some() {
            return Ok(());
        }

        notes.extend(unknown.map(|why| {
            let message = format!("Cannot tell whether it is idle, so it is not stopped for idleness: {why}");
            Notice::warning("IdlenessUnknown", message).caused_by(json!([started, why.to_string()]))
        }));
        if judgement.was_spoilt {
            let message =
                format!("The annotation {LAST_ACTIVITY} was unreadable or in the future. Counting from now");
            notes.push(
                Notice::warning("InvalidAnnotation", message)
                    .caused_by(json!(notebook.annotation(LAST_ACTIVITY))),
            );
        }
        for note in &notes {
            context.writer.post(notebook, note).await;
        }
        let verdict = judgement.decision.verdict;
        // One answer cannot show that the server's times stand still.
        let is_unconfirmed = compared.previous.is_none() && verdict.expired(now) == Some(Cause::Idle);
        if is_unconfirmed {
            memory.history.again_soon(now);
        } else if self.stop_if_due(notebook, &limits, verdict, now).await? {
            return Ok(());
        }
        let activity = judgement.decision.record.map_or(LastActivity::Keep, LastActivity::Set);
        self.store(notebook, &judgement.record, activity).await
    }

    /// Warns of a stop that is near, makes one that is due, and says whether it did.
    async fn stop_if_due(
        &self,
        notebook: &Notebook,
        limits: &Limits,
        verdict: Verdict,
        now: Timestamp,
    ) -> kube::Result<bool> {
        let Verdict::Due { cause, since, at } = verdict else { return Ok(false) };
        let (context, why) = (&self.context, reason(cause, since, limits));
        let (namespace, name) = (notebook.namespace(), notebook.name());
        let is_due = verdict.expired(now).is_some();
        if context.shared.settings.dry_run {
            let note = Notice::normal("WouldCull", format!("Dry run: it would be stopped because {why}"));
            if is_due && context.writer.post(notebook, &note).await {
                tracing::info!(namespace, name, why, "dry run: would stop a Notebook");
            }
            return Ok(false);
        }

        let notice = self.settings.warning.min(at.duration_since(since).unsigned_abs() / 2);
        if !is_due && at.duration_since(now).unsigned_abs() > notice {
            return Ok(false);
        }
        let when = if is_due { "at the next check".into() } else { format!("at {}", stamp(at)) };
        let warning = Notice::warning("CullingSoon", format!("It will be stopped {when} because {why}"))
            .caused_by(&why);
        // A stop never comes in the same check as its warning, so it also rests on a second probe.
        if context.writer.post(notebook, &warning).await || !is_due {
            return Ok(false);
        }
        if let Err(held) = context.shared.stops.permit().await {
            context.writer.post(notebook, &held.notice(&why)).await;
            return Ok(false);
        }

        let note = Notice::normal("Culled", format!("Stopped because {why}"));
        let record = Record { stop: Some(Stop { at: now, why: why.clone() }), ..Record::default() };
        let stopped = self.store(notebook, &record, LastActivity::Remove).await;
        context.shared.stops.record("stop", stopped)?;
        context.metrics.culled.with_label_values(&[namespace, name]).inc();
        tracing::info!(namespace, name, why, "stopped a Notebook");
        context.writer.post(notebook, &note).await;
        Ok(true)
    }

    async fn store(&self, notebook: &Notebook, record: &Record, activity: LastActivity) -> kube::Result<()> {
        let Some(patch) = record.patch(notebook, activity) else { return Ok(()) };
        self.context.writer.admit(notebook).await?;
        // The reply is not put in the cache: its echo is what makes the reconciler act on a stop.
        children::patch(&self.context.writer.api(notebook), notebook, patch).await.map(drop)
    }
}
