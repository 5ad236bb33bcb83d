//! What every kind's controller does around a write for one of its sessions.

use std::sync::Arc;
use std::time::Duration;

use dogwatch::Cache;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ObjectMeta, PropagationPolicy};
use kube::{Api, Resource, ResourceExt};
use serde_json::json;

use crate::operator::kind::shared::Shared;
use crate::operator::policy::edits::Apply;
use crate::operator::read::resource::Session;
use crate::operator::read::{namespaces, pods};
use crate::operator::write::children;
use crate::operator::write::events::{Notice, Recorder};

pub struct Writer<K: Session> {
    pub shared: Arc<Shared>,
    recorder: Recorder,
    /// The cache of sessions. The reply to a write goes into it, so that the next reconcile does not decide
    /// on the state before that write.
    pub sessions: Cache<K>,
}

impl<K: Session> Writer<K> {
    /// `component` is named as the source of the Events that are posted.
    pub fn new(shared: &Arc<Shared>, component: &'static str, sessions: &Cache<K>) -> Self {
        let recorder = Recorder::new(shared.client.clone(), component, shared.namespaces.clone());
        Self { shared: shared.clone(), recorder, sessions: sessions.clone() }
    }

    /// The objects of any type in the session's namespace.
    pub fn api<T: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self, session: &K) -> Api<T> {
        Api::namespaced(self.shared.client.clone(), session.meta().namespace.as_deref().unwrap_or_default())
    }

    /// Fails if the session's namespace is being deleted. Call it before each write; posting an Event checks
    /// for itself.
    pub async fn admit(&self, session: &K) -> kube::Result<()> {
        self.shared.namespaces.admit(session.meta(), session.is_new()).await
    }

    pub async fn replace_stuck_pod(&self, session: &K, pod: &Pod) -> kube::Result<()> {
        self.admit(session).await?;
        children::delete(&self.api(session), pod, PropagationPolicy::Background).await?;
        self.post(session, &pod_replaced(&pod.name_any(), &pod.metadata, pods::STUCK)).await;
        Ok(())
    }

    /// Records that the session's namespace is being deleted, and returns how long the session is then left
    /// alone.
    pub fn close(&self, session: &K) -> Duration {
        self.shared.namespaces.close(session.meta().uid.as_deref());
        namespaces::RECHECK
    }

    /// Posts an Event on the session unless that Event exists, and says whether it did. An Event that cannot
    /// be posted is logged, and holds up no other work.
    pub async fn post(&self, session: &K, note: &Notice) -> bool {
        self.try_post(session, note).await.unwrap_or(false)
    }

    /// As [`Self::post`], but `None` if posting failed, for a caller that will try again.
    pub async fn try_post(&self, session: &K, note: &Notice) -> Option<bool> {
        self.recorder.try_post(session, note).await
    }

    pub async fn post_adoption(&self, session: &K, kind: &str, name: &str) {
        let message = format!("Adopted {kind} {name}, which had no live owner");
        self.post(session, &Notice::normal("Adopted", message)).await;
    }

    /// When the session's edits apply. Its owner is told of an annotation that cannot be read.
    pub async fn apply_edits(&self, session: &K, max_age: Duration) -> kube::Result<Apply> {
        let Shared { settings, namespaces, .. } = &*self.shared;
        let (apply, complaint) = settings.apply_edits.of(session.meta(), namespaces, max_age).await?;
        if let Some(note) = complaint {
            self.post(session, &note).await;
        }
        Ok(apply)
    }
}

pub fn pod_replaced(name: &str, pod: &ObjectMeta, why: &str) -> Notice {
    Notice::normal("PodReplaced", format!("Deleted pod {name} because {why}")).caused_by(json!(pod.uid))
}
