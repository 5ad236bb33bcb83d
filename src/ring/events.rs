//! Kubernetes Events that the library posts. Posting is best effort: it never waits, never queues,
//! and a failure affects nothing else.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Request};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use crate::clock::Moment;
use crate::gate::{GatedClient, Tenure};
use crate::latency::LONGEST_REQUEST;
use crate::transport::{Pool, request};

const MOST_AT_ONCE: usize = 64;

pub(crate) struct Notice {
    pub(crate) about: ObjectReference,
    pub(crate) is_warning: bool,
    pub(crate) reason: &'static str,
    pub(crate) message: String,
}

pub(crate) struct Events {
    ring: String,
    identity: String,
    gated: GatedClient,
    ungated: Arc<Pool>,
    slots: Arc<Semaphore>,
}

impl Events {
    pub(crate) fn new(ring: String, identity: String, gated: GatedClient, ungated: Pool) -> Self {
        Self {
            ring,
            identity,
            gated,
            ungated: Arc::new(ungated),
            slots: Arc::new(Semaphore::new(MOST_AT_ONCE)),
        }
    }

    /// About a user's object. Saying the same thing again, on any replica, makes no second Event.
    pub(crate) fn post_once(&self, tenure: Tenure, notice: &Notice) {
        let (client, request) = (self.gated.clone(), self.request(notice, ""));
        self.detach(async move { _ = client.write(Some(&tenure), request).await });
    }

    /// About one of the ring's own Leases.
    pub(crate) fn post_about_ring(&self, notice: &Notice) {
        let (pool, request) =
            (Arc::clone(&self.ungated), self.request(notice, &Timestamp::now().to_string()));
        self.detach(async move { _ = pool.call(request, Moment::now() + LONGEST_REQUEST).await });
    }

    fn detach(&self, post: impl Future<Output = ()> + Send + 'static) {
        if let Ok(slot) = Arc::clone(&self.slots).try_acquire_owned() {
            tokio::spawn(async move {
                post.await;
                drop(slot);
            });
        }
    }

    fn request(&self, notice: &Notice, occasion: &str) -> Request<Bytes> {
        let Notice { about, is_warning, reason, message } = notice;
        let digest =
            Sha256::digest(json!([about.kind, about.name, about.uid, reason, message, occasion]).to_string());
        let suffix: String = digest.iter().take(10).map(|byte| format!("{byte:02x}")).collect();
        let now = Time(Timestamp::now());
        let event = json!({
            "metadata": {"name": format!("{}.{suffix}", self.ring)},
            "involvedObject": about,
            "type": if *is_warning { "Warning" } else { "Normal" },
            "reason": reason,
            "message": message,
            "source": {"component": self.ring},
            "reportingComponent": self.ring,
            "reportingInstance": self.identity,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        // Kubernetes keeps the Events of cluster-scoped objects in "default".
        let namespace = about.namespace.as_deref().unwrap_or("default");
        request(Method::POST, &format!("/api/v1/namespaces/{namespace}/events"), event.to_string())
    }
}
