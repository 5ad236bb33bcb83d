//! Answers the operator's own leader election, without the API server. The ring has already chosen which
//! replica works. In a real election, each new process would also wait for the Lease of the last one to run
//! out.

use std::sync::atomic::Ordering;

use bytes::Bytes;
use http::{Method, Response, StatusCode, header};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::{Value, json};

use super::request::Asked;
use crate::client::get;
use crate::lease::format;
use crate::protocol::{LONGEST_REQUEST, Moment};
use crate::wrap::instance::Instance;
use crate::wrap::refusal::{Refusal, json_answer};
use crate::wrap::shared::Shared;
use crate::wrap::watchers::Client;

const MOST_ELECTIONS: usize = 64;
/// kopf can have one in each namespace.
const MOST_PEERINGS: usize = 4096;

pub(super) async fn lease(
    shared: &Shared,
    instance: &Instance,
    asked: Asked,
) -> Result<Response<Bytes>, Refusal> {
    let (method, path) = (asked.request.method(), asked.request.uri().path());
    let with_spec = |spec: Value| {
        let metadata =
            json!({"namespace": asked.target.namespace, "name": asked.target.name, "resourceVersion": "1"});
        json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec})
    };
    if instance.tenures.get().is_none() {
        instance.has_lost_election.store(true, Ordering::Relaxed);
        let now = MicroTime(Timestamp::now());
        let held = json!({"holderIdentity": "dogwatch", "leaseDurationSeconds": 3600, "acquireTime": now, "renewTime": now});
        return match *method {
            Method::GET => Ok(json_answer(StatusCode::OK, &with_spec(held))),
            _ => Err(Refusal::new(StatusCode::CONFLICT, "another replica is at work")),
        };
    }

    let stored = instance.elections.lock().get(path).cloned();
    let written = match (method, stored) {
        (&Method::GET, Some(stored)) => return Ok(stored),
        (&Method::GET, None) => {
            let unheld = || json_answer(StatusCode::OK, &with_spec(json!({})));
            return Ok(held_by_unwrapped(shared, path).await?.unwrap_or_else(unheld));
        }
        // The body may be protobuf. Only its sender reads it again, so it is echoed undecoded.
        (&Method::PUT, _) => {
            let mut echo = Response::new(asked.request.body().clone());
            let own_type = asked.request.headers().get(header::CONTENT_TYPE).cloned();
            echo.headers_mut().insert(
                header::CONTENT_TYPE,
                own_type.unwrap_or(header::HeaderValue::from_static("application/json")),
            );
            echo
        }
        (&Method::PATCH, stored) => {
            let stored = stored.and_then(|it| serde_json::from_slice(it.body()).ok());
            let lease = patched(stored.unwrap_or_else(|| with_spec(json!({}))), asked.request.body());
            json_answer(
                StatusCode::OK,
                &lease.ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, "the patch does not apply"))?,
            )
        }
        _ => json_answer(StatusCode::OK, &with_spec(json!({}))),
    };
    let mut elections = instance.elections.lock();
    if elections.len() < MOST_ELECTIONS || elections.contains_key(path) {
        elections.insert(path.to_owned(), written.clone());
    }
    Ok(written)
}

/// During a migration, a replica that is not wrapped yet may still lead. This returns the real Lease while
/// such a replica renews it, so that the operator waits.
async fn held_by_unwrapped(shared: &Shared, path: &str) -> Result<Option<Response<Bytes>>, Refusal> {
    let answer = shared.pool.call(get(path), Moment::now() + LONGEST_REQUEST).await?;
    if answer.status().is_server_error() || answer.status() == StatusCode::TOO_MANY_REQUESTS {
        return Err(answer.into());
    }
    let is_held = |lease: Lease| {
        // With --predecessor-lease the ring itself holds the real Lease, and the operator must not wait for
        // that.
        format::holder(&lease).filter(|holder| !holder.starts_with("dogwatch/"))?;
        let end = lease.spec.as_ref()?.renew_time.as_ref()?.0.checked_add(format::duration(&lease)?).ok()?;
        Some(Timestamp::now() < end)
    };
    let is_held = answer.status().is_success()
        && serde_json::from_slice(answer.body()).ok().and_then(is_held) == Some(true);
    Ok(is_held.then_some(answer))
}

fn patched(mut object: Value, patch: &[u8]) -> Option<Value> {
    match serde_json::from_slice(patch).ok()? {
        steps @ Value::Array(_) => {
            json_patch::patch(&mut object, &serde_json::from_value::<json_patch::Patch>(steps).ok()?).ok()?
        }
        fields => json_patch::merge(&mut object, &fields),
    }
    Some(object)
}

/// kopf pauses while it reads of a live peer in its peering object. Wrapped replicas must not pause each
/// other, so kopf's patch about itself is answered here and never stored.
pub(super) fn peering(instance: &Instance, asked: &Asked) -> Response<Bytes> {
    let target = &asked.target;
    let api_version = format!("{}/{}", target.group, target.version);
    let object = json!({"apiVersion": api_version, "metadata": {"name": target.name}, "status": {}});
    let object = patched(object.clone(), asked.request.body()).unwrap_or(object);
    // A patch that only removes a dead peer gets no event. The peer is still in the real object, so each
    // event would make kopf send that patch again.
    let expects_event = object["status"].as_object().is_some_and(|peers| !peers.is_empty());
    let (path, mut peerings) =
        (format!("{}/{}", target.collection_path(), target.name), instance.peerings.lock());
    if peerings.len() < MOST_PEERINGS || peerings.contains_key(&path) {
        *peerings.entry(path).or_default() |= expects_event;
    }
    json_answer(StatusCode::OK, &object)
}

/// A paused kopf patches its peering only for the watch event, on which it checks again whether its peers
/// live. That patch is not stored, so no event comes. A new LIST has the same effect. Returns whether this
/// watch is to get a 410, which causes one.
pub(super) fn take_expected_event(instance: &Instance, asked: &Asked) -> bool {
    let (within, mut peerings) = (asked.target.collection_path() + "/", instance.peerings.lock());
    let watched =
        peerings.iter_mut().filter(|(path, _)| path.starts_with(&within) && asked.client() == Client::Kopf);
    watched.fold(false, |any, (_, expects_event)| std::mem::take(expects_event) | any)
}
