//! One pass over one Notebook: its children, its pod, then its status.

use std::{fmt::Debug, sync::Arc, time::Duration};

use dogwatch::{Cache, Watchable};
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{Api, Resource, ResourceExt, api::PropagationPolicy, runtime::controller::Action};
use serde_json::{Value, json};

use super::{
    Context, culling, pod,
    resource::{Notebook, StatefulSet},
    route, service, status,
    step::Step,
    workload::{self, Workload},
};
use crate::operator::{
    children::{self, Claim},
    events::Note,
    report::Effect,
    retry,
};

/// How often a Notebook looks whether its route's CRD or watch has come back.
const ROUTE_RECHECK: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Something that only a person can put right. An Event has told the Notebook's owner.
    #[error("{}", .0.message)]
    Reported(Note),
    #[error("cannot write {what}: {source}")]
    Write { what: String, source: kube::Error },
}

pub async fn reconcile(notebook: Arc<Notebook>, context: Arc<Context>) -> Result<Action, Error> {
    // The web app deletes in the foreground, where making children again would never end.
    if notebook.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    context.look_for_rival(&notebook).await;
    let pause = context.rivals.pause(&notebook);
    let pass =
        Pass { spec: notebook.pod_spec(), notebook: &notebook, context: &context, paused: pause.is_some() };

    // The status is written whatever became of the children: it is where users look.
    let children = pass.children().await;
    if let Err(Error::Reported(note)) = &children {
        context.tell(&notebook, note).await;
    }
    let rest = if pass.paused { Ok(()) } else { pass.pod_and_status().await };
    match (children, rest) {
        (_, Err(error)) | (Err(error), _) if error.is_stale() => {
            Ok(Action::requeue(context.backoff.failed(&*notebook, retry::EAGER)))
        }
        (_, Err(error)) | (Err(error), _) => Err(error),
        (Ok(recheck), Ok(())) => {
            context.backoff.succeeded(&*notebook);
            Ok(recheck.or(pause).map_or(Action::await_change(), Action::requeue))
        }
    }
}

pub fn error_policy(notebook: Arc<Notebook>, error: &Error, context: Arc<Context>) -> Action {
    let longest = if matches!(error, Error::Reported(_)) { retry::PATIENT } else { retry::EAGER };
    Action::requeue(context.backoff.failed(&*notebook, longest))
}

impl Error {
    fn is_stale(&self) -> bool {
        matches!(self, Self::Write { source, .. } if children::is_stale(source))
    }

    fn writing(what: &str) -> impl FnOnce(kube::Error) -> Self {
        move |source| Self::Write { what: what.into(), source }
    }
}

struct Pass<'a> {
    notebook: &'a Notebook,
    spec: Value,
    context: &'a Context,
    /// Another controller is at work, so only what the two agree on is written.
    paused: bool,
}

impl Pass<'_> {
    fn api<K: Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.context.shared.client.clone(), self.notebook.namespace())
    }

    /// Returns when to look again, if no watch would say.
    async fn children(&self) -> Result<Option<Duration>, Error> {
        let (notebook, caches) = (self.notebook, &self.context.caches);
        let Some(statefulset) = self.statefulset().await? else { return Ok(None) };

        let live = caches.services.get(notebook.namespace(), notebook.name());
        let claim = Claim::of(&notebook.metadata, live.as_deref());
        let step = service::next(notebook, &self.spec, &statefulset.selector(), &claim);
        self.take(&step, "Service", &self.api(), &caches.services, live.as_deref()).await?;
        self.route().await
    }

    /// Returns the Notebook's StatefulSet as it now is.
    async fn statefulset(&self) -> Result<Option<Arc<StatefulSet>>, Error> {
        let (notebook, context, api) = (self.notebook, self.context, self.api());
        let add_fs_group = context.settings.add_fs_group;
        let workload = Workload { notebook, spec: &self.spec, add_fs_group, now: Timestamp::now() };
        let cache = &context.caches.statefulsets;
        let mut live = context.caches.statefulset(notebook);
        loop {
            let step = workload.next(&Claim::of(&notebook.metadata, live.as_deref()));
            let reply = self.take(&step, "StatefulSet", &api, cache, live.as_deref()).await;
            if let Step::Create(_) = step {
                context.metrics.created.with_label_values(&[notebook.namespace()]).inc();
                context
                    .metrics
                    .create_failed
                    .with_label_values(&[notebook.namespace()])
                    .inc_by(reply.is_err().into());
            }
            let Some(reply) = reply? else { return Ok(live) };
            context.rivals.wrote(notebook, &reply);
            let Step::Patch { patch, .. } = &step else { return Ok(Some(reply.into())) };
            if let Some(patch) = workload::correction(patch, &reply) {
                cache.record(
                    children::patch(&api, &reply, patch).await.map_err(Error::writing("StatefulSet"))?,
                );
            }
            // Scaling down goes alone, and may leave the template still to be seen to.
            let scaled_down = live.is_some_and(|before| reply.replicas() < before.replicas());
            live = Some(reply.into());
            if !scaled_down {
                return Ok(live);
            }
        }
    }

    async fn route(&self) -> Result<Option<Duration>, Error> {
        let (notebook, context) = (self.notebook, self.context);
        let Some((routing, cache)) = context.settings.routing.as_ref().zip(context.caches.routes.as_ref())
        else {
            return Ok(None);
        };
        if !cache.is_installed() {
            context.tell(notebook, &route::not_installed(routing.api)).await;
        }
        if !cache.is_installed() || !cache.is_proven(notebook.namespace()) {
            return Ok(Some(ROUTE_RECHECK));
        }
        if let Some(note) = route::bad_headers(notebook) {
            context.tell(notebook, &note).await;
        }
        let (resource, live) =
            (route::resource(routing.api), cache.get(notebook.namespace(), &route::name(notebook)));
        let claim = Claim::of(&notebook.metadata, live.as_deref());
        let step = route::next(notebook, routing, &context.shared.settings.cluster_domain, &claim);
        let api = Api::namespaced_with(context.shared.client.clone(), notebook.namespace(), &resource);
        self.take(&step, &resource.kind, &api, cache, live.as_deref()).await.map(|_| None)
    }

    /// Sends the write that `step` asks for, and returns the reply.
    async fn take<K>(
        &self,
        step: &Step,
        kind: &str,
        api: &Api<K>,
        cache: &Cache<K>,
        live: Option<&K>,
    ) -> Result<Option<K>, Error>
    where
        K: Watchable + Clone + Debug,
    {
        let (verb, reason, reply) = match (step, live) {
            (Step::Blocked(note), _) => return Err(Error::Reported(note.clone())),
            (Step::Create(child), _) => ("create", "FailedCreate", children::create(api, child).await),
            (Step::Patch { patch, effect, why }, Some(live))
                if !self.paused || matches!(effect, Effect::Start | Effect::Stop) =>
            {
                tracing::debug!(kind, %effect, why, "updating a child");
                ("update", "FailedUpdate", children::patch(api, live, patch.clone()).await)
            }
            _ => return Ok(None),
        };
        let reply = reply.map_err(|error| match children::refusal(&error) {
            // Keyed without its figures, which for a quota change with everything else in the namespace.
            Some(why) => {
                Error::Reported(Note::warning(reason, format!("Cannot {verb} the {kind}: {why}")).caused_by(
                    json!([kind, self.notebook.metadata.generation, why.replace(char::is_numeric, "")]),
                ))
            }
            None => Error::writing(kind)(error),
        })?;
        cache.record(reply.clone());
        Ok(Some(reply))
    }

    async fn pod_and_status(&self) -> Result<(), Error> {
        let (notebook, context, now) = (self.notebook, self.context, Timestamp::now());
        let statefulset = context.caches.owned_statefulset(notebook);
        let pod = statefulset.as_ref().and_then(|statefulset| context.caches.pod(statefulset));

        let mut written = None;
        if let Some(patch) = status::patch(notebook, &self.spec, statefulset.as_deref(), pod.as_ref(), now) {
            let reply = children::patch_status(&self.api(), notebook, patch).await;
            context
                .caches
                .notebooks
                .record(written.insert(reply.map_err(Error::writing("the status"))?).clone());
        }
        if let Some((statefulset, pod)) = statefulset.zip(pod) {
            for note in pod::oom_kills(&pod, now) {
                context.tell(notebook, &note).await;
            }
            if let Some(why) = pod::replacement(notebook, &self.spec, &statefulset, &pod) {
                self.replace(&pod, why).await?;
            }
        }
        self.drop_spent_annotations(written.as_ref().unwrap_or(notebook)).await
    }

    async fn replace(&self, pod: &Pod, why: &str) -> Result<(), Error> {
        children::delete(&self.api(), pod, PropagationPolicy::Background)
            .await
            .map_err(Error::writing("the pod"))?;
        let note = Note::normal("PodReplaced", format!("Deleted pod {} because {why}", pod.name_any()));
        self.context.tell(self.notebook, &note.caused_by(json!(pod.uid()))).await;
        Ok(())
    }

    /// A restart request that has been served, and the forecast of a culler that has been switched off.
    async fn drop_spent_annotations(&self, notebook: &Notebook) -> Result<(), Error> {
        let is_outdated = self.context.settings.culling.is_none()
            && notebook.annotation(culling::RECORD).is_some()
            && !notebook.is_stopped();
        let spent = [(pod::RESTART, pod::wants_restart(notebook)), (culling::RECORD, is_outdated)];
        let spent: Value =
            spent.into_iter().filter(|(_, is_spent)| *is_spent).map(|(key, _)| (key, ())).collect();
        if spent != json!({}) {
            let reply =
                children::patch(&self.api(), notebook, json!({"metadata": {"annotations": spent}})).await;
            self.context.caches.notebooks.record(reply.map_err(Error::writing("the Notebook"))?);
        }
        Ok(())
    }
}
