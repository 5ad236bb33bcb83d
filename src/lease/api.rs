//! Lease requests. They have connections of their own, so a beat never queues behind a LIST.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response, StatusCode};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::format;
use super::listing::Listed;
use crate::client::{Failure, Pool, request, retry_after, with_query};
use crate::protocol::{LeaseId, Moment, RequestError, secs};

/// The Leases of one namespace.
pub(crate) struct Leases {
    pub(super) pool: Pool,
    pub(super) path: String,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    /// The Lease is not as the request expected: changed, gone, or there already.
    #[error("the Lease has changed")]
    Conflict,
    #[error("429 Too Many Requests")]
    Throttled(Duration),
    #[error("{0}")]
    Failed(String),
}

impl From<Refusal> for RequestError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Conflict => Self::Conflict,
            Refusal::Throttled(retry_after) => Self::Throttled(retry_after),
            Refusal::Failed(_) => Self::Failed,
        }
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure.to_string())
    }
}

pub(crate) fn path(namespace: Option<&str>) -> String {
    let within = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
    format!("/apis/coordination.k8s.io/v1{within}/leases")
}

/// A consistent read of one small object, which needs no right that a LIST of the ring's Leases does not.
pub(crate) fn etcd_read_path(namespace: &str, ring: &str) -> String {
    let selector = format!("metadata.name={}", format::name(ring, &LeaseId::Config));
    with_query(&path(Some(namespace)), [("fieldSelector", selector.as_str())])
}

impl Leases {
    pub(crate) fn new(pool: Pool, namespace: &str) -> Self {
        Self { pool, path: path(Some(namespace)) }
    }

    pub(super) fn for_second_try(&self) -> Self {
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
        // drop every beat. A write that lands late is harmless, because it compares versions.
        self.call(method, &path, body, deadline).await.map(|Listed { lease, .. }| lease)
    }

    pub(super) async fn delete(&self, lease: &ObjectMeta, deadline: Moment) -> Result<(), Refusal> {
        let options = json!({"preconditions": {"uid": lease.uid, "resourceVersion": lease.resource_version}});
        let path = format!("{}/{}", self.path, lease.name.as_deref().unwrap_or_default());
        self.call(Method::DELETE, &path, options.to_string().into(), deadline)
            .await
            .map(|serde::de::IgnoredAny| ())
    }

    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
        deadline: Moment,
    ) -> Result<T, Refusal> {
        // On a create, 404 is about the namespace.
        let may_be_gone = method != Method::POST;
        let answer = self.pool.call(request(method, path, body), deadline).await?;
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
