//! Kubernetes Events that the library posts. Posting is best effort: it never waits, never queues,
//! and a failure affects nothing else.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Request};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use serde_json::json;
use tokio::sync::Semaphore;

use crate::Settings;
use crate::client::{Pool, request};
use crate::gate::{GatedClient, Tenure};
use crate::objects::event::Notice;
use crate::objects::names::digest;
use crate::protocol::{LONGEST_REQUEST, Moment};

const MOST_AT_ONCE: usize = 64;

pub(crate) struct EventPoster {
    ring: String,
    identity: String,
    gated: GatedClient,
    ungated: Arc<Pool>,
    slots: Arc<Semaphore>,
}

impl EventPoster {
    pub(crate) fn new(settings: &Settings, gated: GatedClient, ungated: Pool) -> Self {
        Self {
            ring: settings.ring.clone(),
            identity: settings.identity.clone(),
            gated,
            ungated: Arc::new(ungated),
            slots: Arc::new(Semaphore::new(MOST_AT_ONCE)),
        }
    }

    /// About a user's object. Saying the same thing again, on any replica, makes no second Event.
    pub(crate) fn post_once(&self, tenure: Tenure, about: &ObjectReference, notice: &Notice) {
        let (client, request) = (self.gated.clone(), self.request(about, notice, ""));
        self.detach(async move { _ = client.write(&tenure, request).await });
    }

    /// About one of the ring's own Leases.
    pub(crate) fn post_about_ring(&self, about: &ObjectReference, notice: &Notice) {
        let (pool, request) =
            (Arc::clone(&self.ungated), self.request(about, notice, &Timestamp::now().to_string()));
        self.detach(async move { _ = pool.call(request, Moment::now() + LONGEST_REQUEST).await });
    }

    /// About this replica's pod, which has its identity for a name.
    #[cfg(feature = "cli")]
    pub(crate) fn post_about_pod(&self, namespace: &str, uid: &str, notice: &Notice) {
        let [api_version, kind, namespace, name, uid] =
            ["v1", "Pod", namespace, &self.identity, uid].map(|it| Some(it.to_owned()));
        self.post_about_ring(
            &ObjectReference { api_version, kind, namespace, name, uid, ..Default::default() },
            notice,
        );
    }

    fn detach(&self, post: impl Future<Output = ()> + Send + 'static) {
        if let Ok(slot) = Arc::clone(&self.slots).try_acquire_owned() {
            tokio::spawn(async move {
                post.await;
                drop(slot);
            });
        }
    }

    fn request(&self, about: &ObjectReference, notice: &Notice, occasion: &str) -> Request<Bytes> {
        let Notice { reason, message, .. } = notice;
        let suffix =
            digest(&json!([about.kind, about.name, about.uid, reason, message, occasion]).to_string(), 10);
        let mut event = notice.to_event(format!("{}.{suffix}", self.ring), about, &self.ring);
        event.reporting_instance = Some(self.identity.clone());
        // Kubernetes keeps the Events of cluster-scoped objects in "default".
        let namespace = about.namespace.as_deref().unwrap_or("default");
        request(Method::POST, &format!("/api/v1/namespaces/{namespace}/events"), json!(event).to_string())
    }
}
