//! Elections that go to the API server: those on a ConfigMap or on Endpoints, those on a Lease that `wrap` is not
//! told of, and locks for the life of a pod.
//!
//! When the shard moves, such a lock still names the last run of the operator. The new run would wait for it to
//! expire, or for a pod to end that is now a standby. So a write that claims a lock gets a field manager which
//! names the ring and the run. A later run is shown such a lock as free, since the gate has already stopped the
//! run that took it. The locks of replicas that are not wrapped have no such manager, and are respected.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderValue, Method, Response, StatusCode, header};
use memchr::memmem;
use prost::Message;
use serde::Deserialize;
use serde_json::Value;

use super::forward;
use super::request::Asked;
use crate::client::{PAGE_LIMIT, get, read_body, with_query};
use crate::objects::names::digest;
use crate::wrap::instance::Instance;
use crate::wrap::refusal::{Refusal, json_answer, status};
use crate::wrap::shared::Shared;

/// The annotation in which a ConfigMap or Endpoints have the fields of a Lease, as JSON.
const RECORD: &str = "control-plane.alpha.kubernetes.io/leader";

/// A lock for life has only a name and an owner. Larger bodies are not decoded to find out.
const LARGEST_LOCK: usize = 4 << 10;

/// The names under which one run claims locks.
pub(super) struct Claimant {
    /// The start of the field manager of each of the ring's runs.
    ring: String,
    manager: String,
    /// This replica's identity and its host's name. Electors make their identity from the pod's name.
    pod_names: [String; 2],
}

impl Claimant {
    pub(super) fn new(ring: &str, identity: &str, run: &str) -> Self {
        let ring = format!("dogwatch-{}-", digest(ring, 6));
        let pod_names = [identity.to_owned(), gethostname::gethostname().display().to_string()];
        Self { manager: format!("{ring}{}", digest(run, 4)), ring, pod_names }
    }

    fn is_claim(&self, shared: &Shared, asked: &Asked) -> bool {
        let has =
            |text: &str| !text.is_empty() && memmem::find(asked.request.body(), text.as_bytes()).is_some();
        may_be_lock(asked)
            && (asked.target.plural == "leases" || has(RECORD))
            && (asked.is_for_election(shared.options.election_lease.as_deref())
                || self.pod_names.iter().any(|name| has(name)))
    }

    /// The name of the lock for life that `asked` creates, if it does. That is an empty ConfigMap which this
    /// pod owns, as operator-lib makes it.
    fn lock_for_life(&self, asked: &Asked) -> Option<String> {
        let (request, body) = (&asked.request, asked.request.body());
        if request.method() != Method::POST
            || asked.target.resource() != "configmaps"
            || body.len() > LARGEST_LOCK
        {
            return None;
        }
        let ConfigMap { metadata, data, binary_data } = match body.strip_prefix(b"k8s\0") {
            Some(envelope) => Envelope::decode(envelope).ok()?.object?,
            None => serde_json::from_slice(body).ok()?,
        };
        let Metadata { name, owner_references } = metadata?;
        let is_ours =
            matches!(&*owner_references, [it] if it.kind == "Pod" && self.pod_names.contains(&it.name));
        (is_ours && data.is_empty() && binary_data.is_empty()).then_some(name)
    }

    /// Whether an earlier run was the last to write the field of `object` that `pointer` names.
    fn is_left_over(&self, object: &Value, pointer: &str) -> bool {
        object["metadata"]["managedFields"].as_array().into_iter().flatten().any(|entry| {
            let manager = entry["manager"].as_str().unwrap_or_default();
            manager.starts_with(&self.ring)
                && manager != self.manager
                && entry["fieldsV1"].pointer(pointer).is_some()
        })
    }

    pub(super) fn is_left_over_lease(&self, lease: &Value) -> bool {
        self.is_left_over(lease, "/f:spec/f:renewTime")
    }

    /// `lock` as its holder would have left it on giving it up. `None` unless that holder was an earlier run.
    fn released(&self, mut lock: Value) -> Option<Value> {
        let release = |record: &mut Value| {
            // A lock under the pod's bare name is the new run's own already. It may be a heartbeat, which is renewed
            // as it is read.
            record["holderIdentity"]
                .as_str()
                .filter(|holder| self.pod_names.iter().all(|it| it != holder))?;
            record["holderIdentity"] = "".into();
            // fabric8's record has no such field, and it cannot read one that has.
            record.get_mut("leaseDurationSeconds").into_iter().for_each(|seconds| *seconds = 1.into());
            Some(())
        };
        if self.is_left_over_lease(&lock) {
            release(lock.get_mut("spec")?)?;
            return Some(lock);
        }
        let pointer = format!("/f:metadata/f:annotations/f:{}", RECORD.replace('/', "~1"));
        let mut record = serde_json::from_str(lock["metadata"]["annotations"][RECORD].as_str()?).ok()?;
        release(&mut record).filter(|()| self.is_left_over(&lock, &pointer))?;
        lock["metadata"]["annotations"][RECORD] = record.to_string().into();
        Some(lock)
    }
}

fn may_be_lock(asked: &Asked) -> bool {
    matches!(
        (&*asked.target.group, &*asked.target.plural),
        ("coordination.k8s.io", "leases") | ("", "configmaps" | "endpoints")
    )
}

pub(super) async fn write(
    shared: &Shared,
    instance: &Instance,
    claimant: &Claimant,
    mut asked: Asked,
) -> Result<Response<Body>, Refusal> {
    let lock_for_life = claimant.lock_for_life(&asked);
    let is_claim = lock_for_life.is_some() || claimant.is_claim(shared, &asked);
    if is_claim && asked.parameter("fieldManager").is_empty() {
        let uri = asked.request.uri();
        let own = with_query(uri.path(), [("fieldManager", &*claimant.manager)]);
        if let Ok(uri) = format!("{own}&{}", uri.query().unwrap_or_default()).parse() {
            *asked.request.uri_mut() = uri;
        }
    }
    let Some(name) = lock_for_life.filter(|it| crate::objects::names::is_subdomain(it, 253)) else {
        return forward::write(shared, instance, asked).await;
    };
    // A standby's operator waits if it is told that the lock exists. It exits on any other error.
    if instance.tenures.get().is_none() {
        instance.has_lost_election.store(true, Ordering::Relaxed);
        let mut exists = status(StatusCode::CONFLICT, "another replica is at work");
        exists["reason"] = "AlreadyExists".into();
        return Err(json_answer(StatusCode::CONFLICT, &exists).into());
    }
    let read = as_json(&asked, &format!("{}/{name}", asked.target.collection_path()));
    let answer = forward::write(shared, instance, asked).await?;
    if answer.status() != StatusCode::CONFLICT {
        return Ok(answer);
    }
    let lock =
        fetch(shared, read).await.filter(|it| claimant.is_left_over(it, "/f:metadata/f:ownerReferences"));
    Ok(lock.map_or(answer, |lock| json_answer(StatusCode::CREATED, &lock).map(Body::from)))
}

pub(super) async fn read(
    shared: &Shared,
    instance: &Instance,
    claimant: &Claimant,
    asked: Asked,
) -> Result<Response<Body>, Refusal> {
    // With shards, the run that took a lock may still be at work on another replica.
    let is_only_writer = !instance.view.is_sharded() && instance.tenure(0).is_some();
    let is_plain = asked.request.method() == Method::GET && !asked.header(header::ACCEPT).contains("as=");
    if !is_only_writer || !is_plain || !may_be_lock(&asked) {
        return forward::read(shared, instance, asked).await;
    }
    let again = as_json(&asked, asked.request.uri().path());
    let (head, body) = forward::read(shared, instance, asked).await?.into_parts();
    let body = read_body(body, PAGE_LIMIT, forward::read_deadline(shared)).await;
    let body =
        body.map_err(|_| Refusal::new(StatusCode::BAD_GATEWAY, "the API server's answer broke off"))?;
    // The answer may be protobuf. It is searched undecoded, and only a lock of the ring's is read again as JSON.
    let has = |text: &str| memmem::find(&body, text.as_bytes()).is_some();
    if has(&claimant.ring)
        && !has(&claimant.manager)
        && let Some(released) = fetch(shared, again).await.and_then(|lock| claimant.released(lock))
    {
        return Ok(json_answer(StatusCode::OK, &released).map(Body::from));
    }
    Ok(Response::from_parts(head, body.into()))
}

/// A GET of `path`, with the credentials of `asked`.
fn as_json(asked: &Asked, path: &str) -> http::Request<Bytes> {
    let mut request = get(path);
    let headers = request.headers_mut();
    headers.clone_from(asked.request.headers());
    for name in [header::ACCEPT_ENCODING, header::CONTENT_LENGTH, header::CONTENT_TYPE] {
        headers.remove(name);
    }
    headers.insert(header::ACCEPT, HeaderValue::from_static("application/json"));
    request
}

/// If this fails, the operator gets the lock as it is, and tries again as any candidate does.
async fn fetch(shared: &Shared, request: http::Request<Bytes>) -> Option<Value> {
    serde_json::from_slice(shared.pool.call(request, forward::read_deadline(shared)).await.ok()?.body()).ok()
}

#[derive(Message)]
struct Envelope {
    #[prost(message, optional, tag = 2)]
    object: Option<ConfigMap>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConfigMap {
    #[prost(message, optional, tag = 1)]
    metadata: Option<Metadata>,
    #[prost(btree_map = "string, string", tag = 2)]
    data: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = 3)]
    binary_data: BTreeMap<String, String>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(message, repeated, tag = 13)]
    owner_references: Vec<Owner>,
}

#[derive(Message, Deserialize)]
struct Owner {
    #[prost(string, tag = 1)]
    kind: String,
    #[prost(string, tag = 3)]
    name: String,
}
