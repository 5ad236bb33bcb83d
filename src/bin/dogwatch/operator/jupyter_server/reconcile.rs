//! One pass over one session: its children, its StatefulSet, its status, then its deadline.

use std::sync::Arc;
use std::time::Duration;

use dogwatch::Action;
use k8s_openapi::api::apps::v1::StatefulSet;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::context::Context;
use super::dependents::Dependents;
use super::edits::{self, Record};
use super::problem::{Class, Error, Problem, set_aside};
use super::resource::{JupyterServer, KIND, KOPF_FINALIZER, STATEFULSET};
use super::status::{self, Progress, Update};
use super::workload::{self, Resources};
use super::{deferral, expiry, rebuild, repair, users};
use crate::operator::control::restart::{AT_ONCE, Restart};
use crate::operator::control::retry::SHORT_BACKOFF;
use crate::operator::read::clock;
use crate::operator::read::stuck::{POD_STUCK, StuckPod};
use crate::operator::text::redact::Redactor;
use crate::operator::write::children;
use crate::operator::write::events::Notice;

/// How often children of extra kinds are read, since they are not watched.
const EXTRAS_PERIOD: Duration = Duration::from_secs(60);
/// How old a reading of the namespace's annotation may be when it decides only the wording of an Event.
const MAX_ANNOTATION_AGE: Duration = Duration::from_secs(60);

pub async fn reconcile(server: Arc<JupyterServer>, context: Arc<Context>) -> Result<Action, Error> {
    context.metrics.expect_deletion_of(&server);
    match converge(&server, &context).await {
        Ok(next) => Ok(next.map_or_else(Action::await_change, Action::requeue)),
        Err(Error::Stale) => Ok(Action::requeue(context.backoff.failed(&*server, SHORT_BACKOFF))),
        Err(Error::Terminating) => Ok(Action::requeue(context.writer.close(&server))),
        Err(error) => Err(error),
    }
}

pub fn error_policy(server: Arc<JupyterServer>, error: &Error, context: Arc<Context>) -> Action {
    let problem = if let Error::Problem(problem) = error { Some(problem) } else { None };
    Action::requeue(retry_delay(&server, problem, &context))
}

/// A refused write may be refused for hours, so its backoff grows long. A missing right is the exception: once
/// it is granted again, work must resume within seconds.
fn retry_delay(server: &JupyterServer, problem: Option<&Problem>, context: &Context) -> Duration {
    let may_wait = problem.is_some_and(|problem| problem.class != Class::Forbidden);
    context.backoff.failed(server, if may_wait { context.settings.retry_period } else { SHORT_BACKOFF })
}

/// Returns how soon to come back even if nothing changes.
async fn converge(server: &JupyterServer, context: &Context) -> Result<Option<Duration>, Error> {
    clock::ensure_read(&context.shared.client).await?;
    let mut dependents = context.dependents(server);
    let mut progress = Progress::default();
    if server.is_deleted() {
        let status = status::next(server, &dependents, &progress, &context.settings, clock::now());
        context.update(server, Update { finalizers: without_kopf(server), ..status }).await?;
        return Ok(None);
    }

    context.first_starts.begin(server, &dependents);
    let has_extras = context.extras.read(server, &mut dependents).await;
    if !dependents.has_all_children(server) {
        let repaired = repair::repair(server, &mut dependents, &mut progress, context).await;
        set_aside(repaired, &mut progress.problem)?;
    }
    // A restart can fail again and again, as when a policy forbids deleting the pod. Its error is kept for
    // the end of the pass, so that hibernation and the status do not wait for it.
    let (mut asked, mut unserved) = (Restart::of(&server.metadata), None);
    if let Some(asked) = asked.take_if(|asked| !asked.is_tied()) {
        let set = dependents.statefulset.as_ref().filter(|_| !server.is_hibernated());
        let tied = asked.tie(&context.writer, server, set.map(|set| &set.metadata)).await;
        match tied.map_err(Error::from) {
            Err(error @ Error::Failed(_)) => unserved = Some(error),
            tied => return tied.map(|()| Some(AT_ONCE)),
        }
    }
    let (edited, may_start) =
        apply_spec(server, &mut dependents, asked.is_some(), &mut progress, context).await?;
    let server = edited.as_ref().unwrap_or(server);
    if let Some(asked) = asked.filter(|_| may_start) {
        let is_observed =
            || context.dependents(server).statefulset.is_none_or(|set| !workload::is_unobserved(&set));
        let set = dependents.statefulset.as_ref().map(|set| &set.metadata);
        let served = asked.serve(&context.writer, server, set, is_observed).await;
        match served.map_err(Error::from) {
            Err(error @ Error::Failed(_)) => unserved = Some(error),
            served => return served.map(|()| Some(AT_ONCE)),
        }
    }
    set_aside(check_pod(server, &dependents, context).await, &mut progress.problem)?;

    progress.created = progress.created.or_else(|| dependents.unrecorded_uids(server));
    let status = status::next(server, &dependents, &progress, &context.settings, clock::now());
    let updated = context.update(server, status).await?;
    if context.metrics.was_overwritten(server) {
        context.shared.predecessor_writes.with_label_values(&[KIND]).inc();
        let message = "Another operator has written its status. If Amalthea runs, scale it to zero";
        context.writer.post(server, &Notice::warning("PredecessorActive", message)).await;
    }
    let server = updated.as_ref().unwrap_or(server);
    post_events(server, &progress, context).await;
    let deadline = expiry::enforce(server, &dependents, &progress, context).await?;
    unserved.map_or(Ok(()), Err)?;
    let retry = match progress.problem {
        Some(problem) if problem.is_refusal => return Err(problem.into()),
        Some(problem) => Some(retry_delay(server, Some(&problem), context)),
        None => {
            context.backoff.succeeded(server);
            None
        }
    };
    let has_extras =
        has_extras || (progress.created.is_some() && !context.settings.extra_resources.is_empty());
    let poll = has_extras.then(|| EXTRAS_PERIOD.min(context.settings.retry_period));
    // Edits cannot be applied before the status records what the children were made from. If this pass has just
    // written that record, no watch event brings the next one, so it is asked for.
    let has_edits = retry.is_none() && progress.created.is_some() && !edits::reported(server).is_empty();
    let stuck = dependents.pod.as_ref().and_then(|pod| StuckPod::due_in(&pod.typed, clock::now()));
    Ok([deadline, retry, poll, stuck, has_edits.then_some(SHORT_BACKOFF)].into_iter().flatten().min())
}

/// Brings the children in line with the spec, as far as [`deferral`] allows. Returns the session if its status
/// was written, and whether a pod may be started.
///
/// Each step's problem is set aside. Otherwise new resources that the API server refuses would keep a session
/// from hibernating.
async fn apply_spec(
    server: &JupyterServer,
    dependents: &mut Dependents,
    restarts: bool,
    progress: &mut Progress,
    context: &Context,
) -> Result<(Option<JupyterServer>, bool), Error> {
    let has_users =
        set_aside(users::follow(server, dependents, context).await, &mut progress.problem)?.is_some();
    let record = progress.built_from.clone().or_else(|| Record::stored(server));
    let setting = context.writer.apply_edits(server, Duration::ZERO);
    let decision = deferral::decide(server, dependents, record.as_ref(), restarts, setting).await?;
    let generation = |it: &Dependents| it.statefulset.as_ref().and_then(|set| set.metadata.generation);
    let before = generation(dependents);
    let applied = rebuild::apply(server, dependents, record.as_ref(), &decision, context).await;
    let applied = set_aside(applied, &mut progress.problem)?;
    // A pod that started now would admit someone whom the spec has shut out.
    let may_start = applied.is_some() && (has_users || !decision.starts);
    let edited = applied.flatten();
    if edited.is_some() {
        // The status that has just been written is newer than what the repair had to record.
        progress.built_from = None;
        progress.created.iter_mut().for_each(|created| created.extend(dependents.uids()));
    }

    let server = edited.as_ref().unwrap_or(server);
    if decision.defers_resources {
        progress.deferred.push(edits::RESOURCES);
    } else if may_start {
        set_aside(resize(server, dependents, context).await, &mut progress.problem)?;
    }
    progress.has_new_template = generation(dependents) != before;
    progress.deferred.extend(dependents.pod_has_old_users().then_some(edits::EMAILS));
    if may_start {
        set_aside(scale(server, dependents, context).await, &mut progress.problem)?;
    }
    Ok((edited, may_start))
}

/// Tells the session's owner of its problem, of a spec that is too large to read, and of edits that wait.
async fn post_events(server: &JupyterServer, progress: &Progress, context: &Context) {
    if let Some(problem) = &progress.problem {
        context.writer.post(server, &Notice::warning(problem.reason, &problem.message)).await;
    }
    if let Some(problem) = server.spec.size_problem() {
        context.writer.post(server, &Notice::warning("InvalidSpec", problem)).await;
    }
    let pending = edits::reported(server);
    if !pending.is_empty()
        && let Some(record) = Record::stored(server)
        && let Ok(apply) = context.writer.apply_edits(server, MAX_ANNOTATION_AGE).await
    {
        context.writer.post(server, &record.note(server, &pending, apply)).await;
    }
}

/// The finalizers without kopf's, or `None` if that is not among them. Amalthea put it on every session, and
/// with Amalthea gone it would block the deletion for ever. It is removed no sooner, so that taking over from
/// Amalthea, and going back, write as little as they can.
fn without_kopf(server: &JupyterServer) -> Option<Vec<String>> {
    let kept: Vec<_> = server.finalizers().iter().filter(|name| *name != KOPF_FINALIZER).cloned().collect();
    (kept.len() < server.finalizers().len()).then_some(kept)
}

async fn resize(server: &JupyterServer, dependents: &mut Dependents, context: &Context) -> Result<(), Error> {
    let Some(set) = dependents.statefulset.clone() else { return Ok(()) };
    let mut patch = workload::record(server);
    let mut whole = Value::Null;
    match workload::resources(server, &set) {
        Resources::Unchanged => return Ok(()),
        Resources::Unrecorded => patch = workload::record_as_found(server, &set),
        Resources::Changed => {
            // A merge patch replaces a list whole, and the cache does not hold the containers.
            whole = dependents.read::<StatefulSet>(STATEFULSET, &context.shared.client, server).await?;
            if whole["metadata"]["resourceVersion"] != json!(set.resource_version()) {
                return Err(Error::Stale);
            }
            let mut wanted = whole.clone();
            workload::apply_resources(&mut wanted, server);
            json_patch::merge(&mut patch, &children::merge_patch(&whole, &wanted));
        }
    }
    context.patch_child::<StatefulSet>(server, dependents, STATEFULSET, &set, patch).await.map_err(|error| {
        Error::of_write(error, "apply spec.jupyterServer.resources", &Redactor::of([&whole]))
    })
}

async fn scale(server: &JupyterServer, dependents: &mut Dependents, context: &Context) -> Result<(), Error> {
    let Some(set) = dependents.statefulset.clone().filter(|set| workload::needs_scaling(server, set)) else {
        return Ok(());
    };
    let patch = json!({"spec": {"replicas": workload::replicas(server)}});
    let scaled = context.patch_child::<StatefulSet>(server, dependents, STATEFULSET, &set, patch).await;
    let Err(error) = scaled else { return Ok(()) };
    if children::refusal(&error).is_none() {
        return Err(error.into());
    }
    let redactor = Redactor::of(&repair::read_credentials(server, dependents, context).await?);
    Err(Error::of_write(error, &format!("scale StatefulSet {}", set.name_any()), &redactor))
}

/// Reports why the StatefulSet's controller cannot create or end the pod, or deletes a pod that it is [stuck](workload::is_stuck) on.
async fn check_pod(server: &JupyterServer, dependents: &Dependents, context: &Context) -> Result<(), Error> {
    if let Some(stuck) = dependents.pod.as_ref().and_then(|pod| StuckPod::of(&pod.typed, clock::now())) {
        return Err(Problem::new(POD_STUCK, Class::Transient, stuck.to_string()).into());
    }
    if let Some(event) = status::creation_failure(server, dependents, clock::now()) {
        let redactor = Redactor::of(&repair::read_credentials(server, dependents, context).await?);
        let message = redactor.text(event.message.as_deref().unwrap_or_default());
        return Err(Problem::new("FailedCreate", Class::Transient, message).into());
    }
    match dependents.statefulset.as_ref().zip(dependents.pod.as_ref()) {
        Some((set, pod)) if workload::is_stuck(set, &pod.typed) => {
            Ok(context.writer.replace_stuck_pod(server, &pod.typed).await?)
        }
        _ => Ok(()),
    }
}
