//! One pass over one session: its children, its StatefulSet, its status, then its deadline.

use std::{sync::Arc, time::Duration};

use dogwatch::Action;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::StatefulSet;
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject},
};
use serde_json::{Value, json};

use super::{
    context::Context,
    deferral,
    dependents::Dependents,
    edits::{self, Record},
    expiry,
    problem::{Error, Outlook, Problem, set_aside},
    rebuild, repair,
    resource::{JupyterServer, KOPF_FINALIZER, STATEFULSET},
    status::{self, Progress, Update},
    users,
    workload::{self, Resources},
};
use crate::operator::{
    control::{
        restart::{AFTERWARDS, Restart},
        retry::EAGER,
    },
    text::redact::Redactor,
    write::{children, events::Notice},
};

/// How often children of extra kinds are read, since they are not watched.
const EXTRAS_PERIOD: Duration = Duration::from_secs(60);
/// How old a namespace's annotation may be when it decides only the wording of an Event.
const FOR_WORDING: Duration = Duration::from_secs(60);

pub async fn reconcile(server: Arc<JupyterServer>, context: Arc<Context>) -> Result<Action, Error> {
    context.metrics.expect_deletion_of(&server);
    match converge(&server, &context).await {
        Ok(next) => Ok(next.map_or_else(Action::await_change, Action::requeue)),
        Err(Error::Stale) => Ok(Action::requeue(context.backoff.failed(&*server, EAGER))),
        Err(Error::Terminating) => Ok(Action::requeue(context.writer.close(&server))),
        Err(error) => Err(error),
    }
}

pub fn error_policy(server: Arc<JupyterServer>, error: &Error, context: Arc<Context>) -> Action {
    let problem = if let Error::Problem(problem) = error { Some(problem) } else { None };
    Action::requeue(retry_delay(&server, problem, &context))
}

fn retry_delay(server: &JupyterServer, problem: Option<&Problem>, context: &Context) -> Duration {
    let is_patient = problem.is_some_and(|problem| problem.outlook != Outlook::Forbidden);
    context.backoff.failed(server, if is_patient { context.settings.retry_period } else { EAGER })
}

/// Returns how soon to come back even if nothing changes.
async fn converge(server: &JupyterServer, context: &Context) -> Result<Option<Duration>, Error> {
    let mut dependents = context.dependents(server);
    let mut progress = Progress::default();
    if server.is_deleted() {
        let status = status::next(server, &dependents, &progress, &context.settings, Timestamp::now());
        context.update(server, Update { finalizers: without_kopf(server), ..status }).await?;
        return Ok(None);
    }

    context.first_starts.begin(server, &dependents);
    let has_extras = context.extras.read(server, &mut dependents).await;
    if !dependents.is_whole(server) {
        let repaired = repair::repair(server, &mut dependents, &mut progress, context).await;
        set_aside(repaired, &mut progress.problem)?;
    }
    // A restart that cannot be served holds up nothing else.
    let (mut asked, mut unserved) = (Restart::of(&server.metadata), None);
    if let Some(asked) = asked.take_if(|asked| !asked.is_tied()) {
        let set = dependents.statefulset.as_ref().filter(|_| !server.is_hibernated());
        let tied = asked.tie(&context.writer, server, set.map(|set| &set.metadata)).await;
        match tied.map_err(Error::from) {
            Err(error @ Error::Failed(_)) => unserved = Some(error),
            tied => return tied.map(|()| Some(AFTERWARDS)),
        }
    }
    let record = progress.built_from.clone().or_else(|| Record::stored(server));
    let setting = context.writer.apply_edits(server, Duration::ZERO);
    let decision = deferral::decide(server, &dependents, record.as_ref(), asked.is_some(), setting).await?;
    let generation = |it: &Dependents| it.statefulset.as_ref().and_then(|set| set.metadata.generation);
    let before = generation(&dependents);
    let (edited, may_start) =
        match rebuild::apply(server, &mut dependents, record.as_ref(), &decision, context).await {
            Ok(edited) => (edited, true),
            Err(error) => set_aside(Err(error), &mut progress.problem).map(|()| (None, false))?,
        };
    if edited.is_some() {
        // The status that has just been written is newer than what the repair had to record.
        progress.built_from = None;
        progress.created.iter_mut().for_each(|created| created.extend(dependents.uids()));
    }
    let server = edited.as_ref().unwrap_or(server);
    // Each step's problem is set aside, so that new resources which are refused keep no session from
    // hibernating, and no address from being revoked.
    if decision.defers_resources {
        progress.deferred.push(edits::RESOURCES);
    } else {
        set_aside(resize(server, &mut dependents, context).await, &mut progress.problem)?;
    }
    progress.resized = generation(&dependents) != before;
    let followed = users::follow(server, &mut dependents, context).await;
    let has_new_users = matches!(followed, Ok(true)) || edits::reported(server).contains(&edits::EMAILS);
    progress.deferred.extend((has_new_users && dependents.has_frozen_users()).then_some(edits::EMAILS));
    let may_start = may_start && (followed.is_ok() || !decision.starts);
    set_aside(followed.map(drop), &mut progress.problem)?;
    if may_start {
        set_aside(scale(server, &mut dependents, context).await, &mut progress.problem)?;
    }
    if let Some(asked) = asked.filter(|_| may_start) {
        let is_observed =
            || context.dependents(server).statefulset.is_none_or(|set| !workload::is_unobserved(&set));
        let set = dependents.statefulset.as_ref().map(|set| &set.metadata);
        let served = asked.serve(&context.writer, server, set, is_observed).await;
        match served.map_err(Error::from) {
            Err(error @ Error::Failed(_)) => unserved = Some(error),
            served => return served.map(|()| Some(AFTERWARDS)),
        }
    }
    set_aside(check_pod(server, &dependents, context).await, &mut progress.problem)?;

    progress.created = progress.created.or_else(|| dependents.unrecorded_uids(server));
    let status = status::next(server, &dependents, &progress, &context.settings, Timestamp::now());
    let updated = context.update(server, status).await?;
    let server = updated.as_ref().unwrap_or(server);
    tell(server, &progress, context).await;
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
    // Edits can be told only once the status records what was made. Our own write of it brings no new pass.
    let has_edits = retry.is_none() && progress.created.is_some() && !edits::reported(server).is_empty();
    Ok([deadline, retry, poll, has_edits.then_some(EAGER)].into_iter().flatten().min())
}

/// Posts what the status says, and what is too large to be read at all.
async fn tell(server: &JupyterServer, progress: &Progress, context: &Context) {
    if let Some(problem) = &progress.problem {
        context.writer.post(server, &Notice::warning(problem.reason, &problem.message)).await;
    }
    if let Some(problem) = server.spec.size_problem() {
        context.writer.post(server, &Notice::warning("InvalidSpec", problem)).await;
    }
    let pending = edits::reported(server);
    if !pending.is_empty()
        && let Some(record) = Record::stored(server)
        && let Ok(apply) = context.writer.apply_edits(server, FOR_WORDING).await
    {
        context.writer.post(server, &record.note(server, &pending, apply)).await;
    }
}

/// The finalizers less kopf's, if it is among them. It guards nothing, and stays until the deletion
/// only so that taking over, and going back, write as little as they can.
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
        Resources::Unrecorded => {}
        Resources::Changed => {
            // A merge patch replaces a list whole, and the cache does not hold the containers.
            whole = dependents.read_statefulset(&context.shared.client, server).await?;
            if whole["metadata"]["resourceVersion"] != json!(set.resource_version()) {
                return Err(Error::Stale);
            }
            let mut wanted = whole.clone();
            workload::apply_resources(&mut wanted, server);
            json_patch::merge(&mut patch, &children::merge_patch(&whole, &wanted));
        }
    }
    edit(server, dependents, &set, patch, context).await.map_err(|error| {
        Error::of_write(error, "apply spec.jupyterServer.resources", &Redactor::of([&whole]))
    })
}

async fn scale(server: &JupyterServer, dependents: &mut Dependents, context: &Context) -> Result<(), Error> {
    let Some(set) = dependents.statefulset.clone().filter(|set| workload::needs_scaling(server, set)) else {
        return Ok(());
    };
    let patch = json!({"spec": {"replicas": workload::replicas(server)}});
    let Err(error) = edit(server, dependents, &set, patch, context).await else { return Ok(()) };
    if children::refusal(&error).is_none() {
        return Err(error.into());
    }
    let redactor = Redactor::of(&repair::read_credentials(server, dependents, context).await?);
    Err(Error::of_write(error, &format!("scale StatefulSet {}", set.name_any()), &redactor))
}

async fn edit(
    server: &JupyterServer,
    dependents: &mut Dependents,
    set: &DynamicObject,
    patch: Value,
    context: &Context,
) -> kube::Result<()> {
    let kind = ApiResource::erase::<StatefulSet>(&());
    context.writer.admit(server).await?;
    let edited = children::patch(&context.api(server, &kind), set, patch).await?;
    context.record(dependents, STATEFULSET, &kind, edited);
    Ok(())
}

/// Says why there is no pod, or removes one that stands in the way of its successor.
async fn check_pod(server: &JupyterServer, dependents: &Dependents, context: &Context) -> Result<(), Error> {
    if let Some(event) = status::creation_failure(server, dependents, Timestamp::now()) {
        let redactor = Redactor::of(&repair::read_credentials(server, dependents, context).await?);
        let message = redactor.text(event.message.as_deref().unwrap_or_default());
        return Err(Problem::new("FailedCreate", Outlook::Passing, message).into());
    }
    match dependents.statefulset.as_ref().zip(dependents.pod.as_ref()) {
        Some((set, pod)) if workload::is_stuck(set, &pod.typed) => {
            Ok(context.writer.delete_pod(server, &pod.typed).await?)
        }
        _ => Ok(()),
    }
}
