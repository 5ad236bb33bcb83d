//! Lease requests. They have connections of their own, so a renewal never queues behind a LIST.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response, StatusCode};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::format;
use super::listing::{Listed, Listing};
use crate::client::{Failure, Pool, request, retry_after, with_query};
use crate::protocol::{
    Change, LONGEST_REQUEST, LeaseId, Moment, Outcome, RequestError, Snapshot, Wait, Write, secs,
};

/// The Leases of one namespace.
pub(crate) struct Leases {
    pool: Pool,
    path: String,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    /// The Lease is not as the request expected: changed, gone, or there already.
    #[error("the Lease has changed")]
    Conflict,
    #[error("no answer yet")]
    Overdue,
    #[error("429 Too Many Requests")]
    Throttled(Duration),
    #[error("{0}")]
    Failed(String),
}

impl From<Refusal> for RequestError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Overdue => Self::Overdue,
            Refusal::Throttled(retry_after) => Self::Throttled(retry_after),
            Refusal::Conflict | Refusal::Failed(_) => Self::Failed,
        }
    }
}

pub(crate) fn path(namespace: Option<&str>) -> String {
    let within = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    format!("/apis/coordination.k8s.io/v1{within}/leases")
}

/// A consistent read of one small object, which needs no right that polling does not.
pub(crate) fn etcd_read_path(namespace: &str, ring: &str) -> String {
    let selector = format!("metadata.name={}", format::name(ring, &LeaseId::Config));
    with_query(&path(Some(namespace)), [("fieldSelector", selector.as_str())])
}

impl Leases {
    pub(crate) fn new(pool: Pool, namespace: &str) -> Self {
        Self { pool, path: path(Some(namespace)) }
    }

    fn for_second_try(&self) -> Self {
        Self { pool: self.pool.for_second_try(), path: self.path.clone() }
    }

    pub(crate) async fn get(&self, name: &str, deadline: Moment) -> Result<Option<Lease>, Refusal> {
        match self.call(Method::GET, &format!("{}/{name}", self.path), Vec::new(), deadline).await {
            Err(Refusal::Conflict) => Ok(None),
            answer => answer.map(|Listed { lease, .. }| Some(lease)),
        }
    }

    /// Replaces the Lease if it has a version, else creates it.
    pub(crate) async fn put(&self, lease: &Lease, deadline: Moment) -> Result<Lease, Refusal> {
        let (method, path) = match (&lease.metadata.resource_version, &lease.metadata.name) {
            (Some(_), Some(name)) => (Method::PUT, format!("{}/{name}", self.path)),
            _ => (Method::POST, self.path.clone()),
        };
        let body = serde_json::to_vec(lease).unwrap_or_default();
        // The server is told no deadline. A busy one would let the write queue for only a quarter of it, and
        // drop every renewal. A write that lands late is harmless, because it compares versions.
        self.call(method, &path, body, deadline).await.map(|Listed { lease, .. }| lease)
    }

    async fn delete(&self, lease: &ObjectMeta, deadline: Moment) -> Result<(), Refusal> {
        let options = json!({"preconditions": {"uid": lease.uid, "resourceVersion": lease.resource_version}});
        let path = format!("{}/{}", self.path, lease.name.as_deref().unwrap_or_default());
        self.call(Method::DELETE, &path, options.to_string().into(), deadline)
            .await
            .map(|serde::de::IgnoredAny| ())
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
        deadline: Moment,
    ) -> Result<T, Refusal> {
        // On a create, 404 is about the namespace.
        let may_be_gone = method != Method::POST;
        let answer = self.pool.call(request(method, path, body), deadline).await;
        let answer = answer.map_err(|failure| Refusal::Failed(failure.to_string()))?;
        match answer.status() {
            StatusCode::CONFLICT => Err(Refusal::Conflict),
            StatusCode::NOT_FOUND if may_be_gone => Err(Refusal::Conflict),
            StatusCode::TOO_MANY_REQUESTS => {
                Err(Refusal::Throttled(retry_after(answer.headers()).unwrap_or(secs(1))))
            }
            status if status.is_success() => serde_json::from_slice(answer.body())
                .map_err(|_| Refusal::Failed("the answer is not a Lease".into())),
            _ => Err(Refusal::Failed(describe(&answer))),
        }
    }
}

fn describe(answer: &Response<Bytes>) -> String {
    match serde_json::from_slice::<kube::core::Status>(answer.body()) {
        Ok(status) if !status.message.is_empty() => format!("{}: {}", answer.status(), status.message),
        _ => answer.status().to_string(),
    }
}

/// The Leases of one ring.
pub(crate) struct RingLeases {
    leases: Leases,
    ring: String,
    period: Duration,
    /// Each Lease's metadata at the last poll, for the sake of others' labels and annotations.
    metadata: Mutex<BTreeMap<LeaseId, ObjectMeta>>,
    /// A Lease that lost its label is missing from polls, yet cannot be created. For this many more
    /// polls the whole namespace is listed.
    wide_polls: AtomicU8,
    /// The names of the Leases that the last poll could not read whole.
    damaged: Mutex<BTreeSet<String>>,
}

impl RingLeases {
    pub(crate) fn new(leases: Leases, ring: String, period: Duration) -> Self {
        Self {
            leases,
            ring,
            period,
            metadata: Mutex::default(),
            wide_polls: AtomicU8::new(0),
            damaged: Mutex::default(),
        }
    }

    /// A second try goes on a new connection. Only if it is answered were the old ones dead, and not
    /// the server slow.
    pub(crate) async fn poll(self: &Arc<Self>, now: Moment, wait: Wait) -> Result<Snapshot, Refusal> {
        let is_wide =
            self.wide_polls.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_sub(1)).is_ok();
        let selector = if is_wide { String::new() } else { format!("{}={}", format::RING_LABEL, self.ring) };
        let path = with_query(&self.leases.path, [("labelSelector", selector.as_str())]);
        let apart = wait.is_second_try.then(|| self.leases.for_second_try());
        let listing =
            apart.as_ref().unwrap_or(&self.leases).call(Method::GET, &path, Vec::new(), now + wait.deadline);
        let Listing { metadata, items } = listing.await?;
        apart.inspect(|_| self.suspect_connections(now));
        self.see_to_damage(&items);
        let mut items: Vec<_> = items.into_iter().map(|listed| listed.lease).collect();
        items.retain(|lease| format::identify(&self.ring, lease).is_some());
        if items.iter().any(|lease| format::ring_of(lease) != Some(&self.ring)) {
            self.widen();
        }
        let revision = metadata.resource_version.and_then(|version| version.parse().ok()).unwrap_or(0);
        let snapshot = Snapshot { revision, ..format::decode(&self.ring, &items, self.period) };
        let identified = items
            .into_iter()
            .filter_map(|lease| Some((format::identify(&self.ring, &lease)?, lease.metadata)));
        *self.metadata.lock() = identified.collect();
        Ok(snapshot)
    }

    /// Names each damaged Lease once. One that is held is mended by its next renewal or its takeover,
    /// and one of ours that is not is written back without its times.
    fn see_to_damage(self: &Arc<Self>, listed: &[Listed]) {
        let damaged = listed.iter().filter(|it| it.is_damaged).map(|it| &it.lease);
        let known =
            std::mem::replace(&mut *self.damaged.lock(), damaged.clone().map(Lease::name_any).collect());
        for lease in damaged.filter(|lease| !known.contains(&lease.name_any())) {
            tracing::warn!(lease = lease.name_any(), "a Lease has a time that cannot be read");
            if format::holder(lease).is_none() && format::identify(&self.ring, lease).is_some() {
                let (this, lease) = (Arc::clone(self), lease.clone());
                tokio::spawn(async move { this.leases.put(&lease, Moment::now() + LONGEST_REQUEST).await });
            }
        }
    }

    /// Sends later requests on other connections than those that were there at `sent`.
    pub(crate) fn suspect_connections(&self, sent: Moment) {
        self.leases.pool.note_failure(&Failure::Deadline, sent);
    }

    pub(crate) async fn write(&self, write: &Write, deadline: Moment) -> Result<Outcome, Refusal> {
        let mut lease = format::encode(&self.ring, write, Timestamp::now());
        if let Some(earlier) = self.metadata.lock().get(&write.id) {
            keep_foreign(&earlier.labels, &mut lease.metadata.labels);
            keep_foreign(&earlier.annotations, &mut lease.metadata.annotations);
        }
        let answer = match write.change {
            Change::Delete => self.leases.delete(&lease.metadata, deadline).await.map(|()| Outcome::Deleted),
            _ => self
                .leases
                .put(&lease, deadline)
                .await
                .map(|written| Outcome::Written(format::version(&written))),
        };
        match answer {
            Err(Refusal::Conflict) => {
                if write.expected.is_none() {
                    self.widen();
                }
                Ok(Outcome::Conflict)
            }
            answer => answer,
        }
    }

    /// What an Event about the Lease names.
    pub(crate) fn reference(&self, id: &LeaseId, namespace: &str) -> ObjectReference {
        ObjectReference {
            api_version: Some("coordination.k8s.io/v1".into()),
            kind: Some("Lease".into()),
            namespace: Some(namespace.to_owned()),
            name: Some(format::name(&self.ring, id)),
            uid: self.metadata.lock().get(id).and_then(|metadata| metadata.uid.clone()),
            ..ObjectReference::default()
        }
    }

    fn widen(&self) {
        self.wide_polls.store(2, Ordering::Relaxed);
    }
}

fn keep_foreign(earlier: &Option<BTreeMap<String, String>>, ours: &mut Option<BTreeMap<String, String>>) {
    let foreign = earlier.iter().flatten().filter(|(key, _)| !key.starts_with(format::PREFIX));
    ours.get_or_insert_default().extend(foreign.map(|(key, value)| (key.clone(), value.clone())));
}
