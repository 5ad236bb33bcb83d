//! One pass over one Notebook: its children, its pod, then its status.

mod error;

use std::sync::Arc;
use std::time::Duration;

use dogwatch::Cache;
use kube::runtime::controller::Action;
use kube::{Api, Resource, ResourceExt};
use serde_json::{Value, json};

use self::error::Error;
use super::context::Context;
use super::record::RECORD;
use super::resource::{Notebook, StatefulSet};
use super::step::Step;
use super::workload::{self, Workload};
use super::{orphan, pending, pod_status, route, service, status};
use crate::operator::control::restart::{AT_ONCE, Restart};
use crate::operator::control::retry;
use crate::operator::policy::account::NOT_ALLOWED;
use crate::operator::policy::edits::Apply;
use crate::operator::read::resource::Object;
use crate::operator::read::stuck::{POD_STUCK, StuckPod};
use crate::operator::read::{clock, namespaces};
use crate::operator::text::redact::Redactor;
use crate::operator::text::report::Effect;
use crate::operator::write::children::{self, Ownership};
use crate::operator::write::events::Notice;

/// How often a Notebook looks whether its route's CRD or watch has come back.
const ROUTE_RECHECK: Duration = Duration::from_secs(5);
/// How soon it looks again at a child that is changing hands.
const CHILD_RECHECK: Duration = Duration::from_secs(2);

pub async fn reconcile(notebook: Arc<Notebook>, context: Arc<Context>) -> Result<Action, Error> {
    // Kubeflow's web app deletes in the foreground, so the Notebook stays until its children are gone. If
    // they were made again, the deletion would never end.
    if notebook.is_deleted() {
        return Ok(Action::await_change());
    }
    let delay = match converge(&notebook, &context).await {
        Ok(next) => {
            context.backoff.succeeded(&*notebook);
            return Ok(next.map_or(Action::await_change(), Action::requeue));
        }
        Err(Error::Request { cause, .. }) if namespaces::is_terminating(&cause) => {
            context.writer.close(&notebook)
        }
        Err(Error::Stale) => context.backoff.failed(&*notebook, retry::SHORT_BACKOFF),
        Err(Error::Leaving) => context.backoff.failed(&*notebook, CHILD_RECHECK),
        Err(Error::Mistake(_)) => context.backoff.failed(&*notebook, retry::LONG_BACKOFF),
        Err(error) => return Err(error),
    };
    Ok(Action::requeue(delay))
}

pub fn error_policy(notebook: Arc<Notebook>, error: &Error, context: Arc<Context>) -> Action {
    let longest = if matches!(error, Error::Refused(_)) { retry::LONG_BACKOFF } else { retry::SHORT_BACKOFF };
    Action::requeue(context.backoff.failed(&*notebook, longest))
}

/// Returns how soon to come back even if nothing changes.
async fn converge(notebook: &Notebook, context: &Context) -> Result<Option<Duration>, Error> {
    clock::ensure_read(&context.shared.client).await.map_err(Error::trying("read the API server's time"))?;
    context.check_other_writers(notebook).await;
    let pause = context.other_writers.pause(notebook);
    let restart = Restart::of(&notebook.metadata).filter(|_| pause.is_none());
    let mut pass = Pass { spec: notebook.pod_spec(), notebook, context, paused: pause.is_some(), restart };
    // If a step of the restart fails, its error waits until the end, so that the children and the status are
    // still served.
    let mut restarted = pass.tie_restart().await;
    if matches!(restarted, Ok(true) | Err(Error::Stale)) {
        return restarted.map(|_| Some(AT_ONCE));
    }

    let children = pass.children().await;
    match &children {
        Err(Error::Mistake(note) | Error::Refused(note)) => drop(context.writer.post(notebook, note).await),
        Err(Error::Request { cause, .. }) if namespaces::is_terminating(cause) => return children,
        _ => {}
    }
    // A restart waits until the edits that it applies have been written, or refused.
    if restarted.is_ok() && !matches!(children, Err(Error::Request { .. } | Error::Stale)) {
        restarted = pass.serve_restart().await;
    }
    if let Ok(true) = restarted {
        return Ok(Some(AT_ONCE));
    }
    // The status is written whatever became of the children: it is where users look.
    let stuck = if pass.paused { None } else { pass.pod_and_status().await? };
    restarted?;
    Ok(children?.or(pause).or(stuck))
}

struct Pass<'a> {
    notebook: &'a Notebook,
    spec: Value,
    context: &'a Context,
    /// Another controller is at work on the Notebook. Only what the two agree on is written: creating,
    /// starting and stopping.
    paused: bool,
    restart: Option<Restart>,
}

impl Pass<'_> {
    fn api<K: Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        self.context.writer.api(self.notebook)
    }

    async fn admit(&self) -> Result<(), Error> {
        self.context.writer.admit(self.notebook).await.map_err(Error::trying("write"))
    }

    /// Ties a new request for a restart to the pod that runs now, and says whether there was one.
    async fn tie_restart(&mut self) -> Result<bool, Error> {
        let Some(restart) = self.restart.take_if(|restart| !restart.is_tied()) else { return Ok(false) };
        let (notebook, Context { caches, writer, .. }) = (self.notebook, self.context);
        let set =
            caches.statefulset(notebook).filter(|it| orphan::is_own(notebook, it) && !notebook.is_stopped());
        let tied = restart.tie(writer, notebook, set.as_ref().map(|set| &set.metadata));
        tied.await.map(|()| true).map_err(Error::trying("begin a restart"))
    }

    /// Says whether there was a restart to serve.
    async fn serve_restart(&self) -> Result<bool, Error> {
        let Some(restart) = &self.restart else { return Ok(false) };
        let statefulset = || self.context.caches.owned_statefulset(self.notebook);
        let is_observed = || {
            statefulset().is_none_or(|it| {
                it.progress().observed_generation.is_none_or(|seen| Some(seen) >= it.metadata.generation)
            })
        };
        let set = statefulset().map(|it| it.metadata.clone());
        let served = restart.serve(&self.context.writer, self.notebook, set.as_ref(), is_observed).await;
        served.map(|()| true).map_err(Error::trying("restart the pod"))
    }

    /// Returns when to look again, if no watch would say.
    async fn children(&self) -> Result<Option<Duration>, Error> {
        let (notebook, caches) = (self.notebook, &self.context.caches);
        let Some((statefulset, is_deferred)) = self.statefulset().await? else { return Ok(None) };
        if is_deferred {
            let fields = pending::fields(notebook, &self.spec, &statefulset);
            self.context.writer.post(notebook, &pending::note(notebook, &fields)).await;
        }

        let live = caches.services.get(notebook.namespace(), notebook.name());
        let step = service::next(notebook, &self.spec, &statefulset.selector(), live.as_deref(), is_deferred);
        self.take(&step, "Service", &self.api(), &caches.services, live.as_deref()).await?;
        let recheck = self.route().await?;
        // Adopting a Service changes only its owner. Its port may still be wrong, so it is looked at again
        // soon.
        Ok(if matches!(step, Step::Adopt(_)) { Some(CHILD_RECHECK) } else { recheck })
    }

    /// Whether an edit is to wait for the next start.
    async fn defers(
        &self,
        workload: &Workload<'_>,
        ownership: &Ownership<'_, StatefulSet>,
    ) -> Result<bool, Error> {
        let (Ownership::Ours(live), None) = (ownership, &self.restart) else { return Ok(false) };

        if !workload.may_defer(ownership, self.context.caches.pod(live).as_ref()) {
            return Ok(false);
        }
        if workload.is_deferred(live) {
            return Ok(true);
        }
        let apply = self.context.writer.apply_edits(self.notebook, Duration::ZERO).await;
        Ok(apply.map_err(Error::trying("read the namespace"))? == Apply::NextStart)
    }

    /// Returns the Notebook's StatefulSet as it now is, and whether an edit waits for its next start.
    async fn statefulset(&self) -> Result<Option<(Arc<StatefulSet>, bool)>, Error> {
        let (notebook, context, api) = (self.notebook, self.context, self.api());
        let add_fs_group = context.settings.add_fs_group;
        let mut workload =
            Workload { notebook, spec: &self.spec, add_fs_group, defers: false, now: clock::now() };
        let cache = &context.caches.statefulsets;
        let mut live = context.caches.statefulset(notebook);
        loop {
            let ownership = orphan::ownership(notebook, live.as_deref());
            workload.defers = self.defers(&workload, &ownership).await?;
            let step = self.unless_forbidden(workload.next(&ownership)).await?;
            let reply = self.take(&step, "StatefulSet", &api, cache, live.as_deref()).await;
            let is_closed =
                matches!(&reply, Err(Error::Request { cause, .. }) if namespaces::is_terminating(cause));
            if matches!(step, Step::Create(_)) && !is_closed {
                context.metrics.count_creation(notebook, reply.is_err());
            }
            let Some(reply) = reply? else { return Ok(live.map(|live| (live, workload.defers))) };
            context.other_writers.wrote(notebook, &reply);
            if let Step::Patch { patch, .. } = &step
                && let Some(patch) = workload::correction(patch, &reply)
            {
                let corrected = children::patch(&api, &reply, patch).await;
                cache.record(corrected.map_err(Error::trying("write the StatefulSet"))?);
            }
            // An adoption or a scale-down is a write of its own, and the template may still need one. So
            // after either, the loop decides again on the reply.
            let scaled_down = live.is_some_and(|before| reply.replicas() < before.replicas());
            if !scaled_down && !matches!(step, Step::Adopt(_)) {
                return Ok(Some((reply.into(), workload.defers)));
            }
            live = Some(reply.into());
        }
    }

    /// Blocks a step that would write or start a pod template with dogwatch's own ServiceAccount.
    async fn unless_forbidden(&self, step: Step) -> Result<Step, Error> {
        let (Step::Create(_) | Step::Patch { effect: Effect::Start | Effect::Restart | Effect::Change, .. }) =
            step
        else {
            return Ok(step);
        };
        let pod = json!({"kind": "Pod", "spec": self.spec});
        let refusal = self.context.shared.account.refusal(self.notebook.namespace(), &pod).await;
        Ok(match refusal.map_err(Error::trying("learn dogwatch's own ServiceAccount"))? {
            Some(why) => Step::Blocked(Notice::warning(NOT_ALLOWED, why)),
            None => step,
        })
    }

    async fn route(&self) -> Result<Option<Duration>, Error> {
        let (notebook, context) = (self.notebook, self.context);
        let Some((routing, cache)) = context.settings.routing.as_ref().zip(context.caches.routes.as_ref())
        else {
            return Ok(None);
        };
        if !cache.is_installed() {
            context.writer.post(notebook, &route::not_installed(routing.api)).await;
        }
        if !cache.is_installed() || !cache.is_proven(notebook.namespace()) {
            return Ok(Some(ROUTE_RECHECK));
        }
        if let Some(note) = route::bad_headers(notebook) {
            context.writer.post(notebook, &note).await;
        }
        let (resource, live) =
            (route::resource(routing.api), cache.get(notebook.namespace(), &route::name(notebook)));
        let step = route::next(notebook, routing, &context.shared.settings.cluster_domain, live.as_deref());
        let api = Api::namespaced_with(context.shared.client.clone(), notebook.namespace(), &resource);
        self.take(&step, &resource.kind, &api, cache, live.as_deref()).await?;
        Ok(matches!(step, Step::Adopt(_)).then_some(CHILD_RECHECK))
    }

    /// Sends the write that `step` asks for, and returns the reply.
    async fn take<K: Object>(
        &self,
        step: &Step,
        kind: &str,
        api: &Api<K>,
        cache: &Cache<K>,
        live: Option<&K>,
    ) -> Result<Option<K>, Error> {
        let (reason, reply) = match (step, live) {
            (Step::Blocked(note), _) => return Err(Error::Mistake(note.clone())),
            (Step::Wait, _) => return Err(Error::Leaving),
            (Step::Create(child), _) => {
                self.admit().await?;
                ("FailedCreate", children::create(api, child, false).await)
            }
            (Step::Adopt(patch), Some(live)) => {
                self.admit().await?;
                let is_alive = children::is_alive(&self.api(), self.notebook).await;
                if !is_alive.map_err(Error::trying("read the Notebook"))? {
                    return Err(Error::Stale);
                }
                ("FailedUpdate", children::patch(api, live, patch.clone()).await)
            }
            (Step::Patch { patch, effect, why }, Some(live))
                if !self.paused || matches!(effect, Effect::Start | Effect::Stop) =>
            {
                self.admit().await?;
                tracing::debug!(kind, %effect, why, "updating a child");
                ("FailedUpdate", children::patch(api, live, patch.clone()).await)
            }
            _ => return Ok(None),
        };
        let reply = reply.map_err(|error| {
            let Some(why) = children::refusal(&error) else {
                return Error::trying(&format!("write the {kind}"))(error);
            };
            let why = Redactor::of([&self.spec]).text(why);
            // A quota's refusal quotes the namespace's usage, which changes with every other object in it.
            // The digits are left out of the cause, or each retry would post a new Event.
            let cause = json!([kind, self.notebook.metadata.generation, why.replace(char::is_numeric, "")]);
            let note = Notice::warning(reason, step.refusal_prefix(kind) + &why).caused_by(cause);
            if children::is_invalid(&error) { Error::Mistake(note) } else { Error::Refused(note) }
        })?;
        if let Step::Adopt(_) = step {
            self.context.writer.post_adoption(self.notebook, kind, &reply.name_any()).await;
        }
        cache.record(reply.clone());
        Ok(Some(reply))
    }

    /// Returns when to look whether a pod that is terminating has got stuck.
    async fn pod_and_status(&self) -> Result<Option<Duration>, Error> {
        let (notebook, context, now) = (self.notebook, self.context, clock::now());
        let statefulset = context.caches.owned_statefulset(notebook);
        let pod = statefulset.as_ref().and_then(|statefulset| context.caches.pod(statefulset));

        let mut written = None;
        if let Some(patch) = status::patch(notebook, &self.spec, statefulset.as_deref(), pod.as_ref(), now) {
            self.admit().await?;
            let reply = children::patch_status(&self.api(), notebook, patch).await;
            let reply = written.insert(reply.map_err(Error::trying("write the status"))?);
            context.caches.notebooks.record(reply.clone());
        }
        let recheck = pod.as_ref().and_then(|pod| StuckPod::due_in(pod, now));
        if let Some((statefulset, pod)) = statefulset.zip(pod) {
            let stuck = StuckPod::of(&pod, now).map(|stuck| Notice::warning(POD_STUCK, stuck.to_string()));
            for note in pod_status::oom_kills(&pod, now).into_iter().chain(stuck) {
                context.writer.post(notebook, &note).await;
            }
            if pod_status::must_be_replaced(notebook, &self.spec, &statefulset, &pod) {
                context
                    .writer
                    .replace_stuck_pod(notebook, &pod)
                    .await
                    .map_err(Error::trying("delete the pod"))?;
            }
        }
        self.drop_forecast(written.as_ref().unwrap_or(notebook)).await.map(|()| recheck)
    }

    /// After culling is switched off, the stored forecast would make `explain` announce a stop that never
    /// comes. So it is removed.
    async fn drop_forecast(&self, notebook: &Notebook) -> Result<(), Error> {
        if self.context.settings.culling.is_none()
            && notebook.annotation(RECORD).is_some()
            && !notebook.is_stopped()
        {
            self.admit().await?;
            let patch = json!({"metadata": {"annotations": {RECORD: null}}});
            let reply = children::patch(&self.api(), notebook, patch).await;
            self.context.caches.notebooks.record(reply.map_err(Error::trying("write the Notebook"))?);
        }
        Ok(())
    }
}
