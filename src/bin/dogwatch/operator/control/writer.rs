//! What every kind's controller does around a write for one of its sessions.

use std::{sync::Arc, time::Duration};

use dogwatch::Cache;
use k8s_openapi::{NamespaceResourceScope, api::core::v1::Pod};
use kube::{Api, Resource, api::PropagationPolicy};

use crate::operator::{
    kind::shared::Shared,
    policy::edits::Apply,
    read::{namespaces, resource::Session},
    write::{
        children,
        events::{self, Notice, Recorder},
    },
};

pub struct Writer<K: Session> {
    pub shared: Arc<Shared>,
    recorder: Recorder,
    /// Where replies go, so that nothing is decided on the state before a write.
    pub sessions: Cache<K>,
}

impl<K: Session> Writer<K> {
    /// `component` is the source of its Events.
    pub fn new(shared: &Arc<Shared>, component: &'static str, sessions: Cache<K>) -> Self {
        let recorder = Recorder::new(shared.client.clone(), component, shared.namespaces.clone());
        Self { shared: shared.clone(), recorder, sessions }
    }

    /// The objects of any type in the session's namespace.
    pub fn api<T: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self, session: &K) -> Api<T> {
        Api::namespaced(self.shared.client.clone(), session.meta().namespace.as_deref().unwrap_or_default())
    }

    /// To be asked before each write but an Event's. Fails in a namespace that is being deleted.
    pub async fn admit(&self, session: &K) -> kube::Result<()> {
        self.shared.namespaces.admit(session.meta(), session.is_new()).await
    }

    pub async fn delete_pod(&self, session: &K, pod: &Pod) -> kube::Result<()> {
        self.admit(session).await?;
        children::delete(&self.api(session), pod, PropagationPolicy::Background).await
    }

    /// Leaves alone a session whose namespace is being deleted, and says for how long.
    pub fn close(&self, session: &K) -> Duration {
        self.shared.namespaces.close(session.meta().uid.as_deref());
        namespaces::RECHECK
    }

    /// Posts an Event on the session, once, and says whether it was news. A failure holds nothing up.
    pub async fn post(&self, session: &K, note: &Notice) -> bool {
        self.try_post(session, note).await.unwrap_or(false)
    }

    /// As [`Self::post`], but `None` if it is still to be posted.
    pub async fn try_post(&self, session: &K, note: &Notice) -> Option<bool> {
        self.recorder.try_post(&events::subject(session), note).await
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
