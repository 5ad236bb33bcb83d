//! Answers the operator's own leader election, without the API server. The ring has already chosen which
//! replica works. In a real election, each new process would also wait for the Lease of the last one to run
//! out.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response, StatusCode, header};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::claims::Claimant;
use super::forward;
use super::request::Asked;
use crate::client::{get, request};
use crate::lease::format;
use crate::protocol::{LONGEST_REQUEST, Moment, Version, millis, secs};
use crate::wrap::instance::Instance;
use crate::wrap::protobuf;
use crate::wrap::refusal::{Refusal, json_answer};
use crate::wrap::shared::Shared;
use crate::wrap::watchers::Client;

const MOST_ELECTIONS: usize = 64;
/// kopf can have one in each namespace.
const MOST_PEERINGS: usize = 4096;

/// In the first rollout an old standby outlives the old leader, and would win a real Lease that nobody renews. So
/// the ring renews it for as long as a Deployment's default deadline for progress.
const FIRST_ROLLOUT: Duration = secs(600);
const RENEW_EVERY: Duration = secs(3);
const REAL_LEASE_SECONDS: i32 = 15;
const LOOK_EVERY: Duration = millis(250);

/// Clients that state no time-out have one of 10 s or more.
const LONGEST_WAIT: Duration = secs(8);

/// For how long an elector's request may be kept waiting.
pub(super) fn longest_wait(asked: &Asked) -> Duration {
    let timeout = humantime::parse_duration(&asked.parameter("timeout"));
    timeout.map_or(LONGEST_WAIT, |it| LONGEST_WAIT.min(it - it / 10))
}

pub(super) async fn lease(
    shared: &Arc<Shared>,
    instance: &Arc<Instance>,
    unwrapped: &Unwrapped,
    claimant: &Claimant,
    asked: Asked,
) -> Result<Response<Bytes>, Refusal> {
    let (method, path) = (asked.request.method(), asked.request.uri().path());
    // fabric8's elector throws on a Lease that lacks any of these fields, even if nobody holds it.
    let held_by = |holder: &str, seconds: u32| {
        let metadata =
            json!({"namespace": asked.target.namespace, "name": asked.target.name, "resourceVersion": "1"});
        let now = MicroTime(Timestamp::now());
        let spec = json!({
            "holderIdentity": holder, "leaseDurationSeconds": seconds, "leaseTransitions": 0,
            "acquireTime": now, "renewTime": now,
        });
        json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec})
    };
    let answer_with = |held: Response<Bytes>| match *method {
        Method::GET => Ok(held),
        _ => Err(Refusal::new(StatusCode::CONFLICT, "another replica is at work")),
    };
    if instance.tenures.get().is_none() {
        instance.has_lost_election.store(true, Ordering::Relaxed);
        return answer_with(json_answer(StatusCode::OK, &held_by("dogwatch", 3600)));
    }

    let stored = instance.elections.lock().get(path).cloned();
    // An elector that judges the Lease by its own wall clock may try to take it too soon, so writes are checked too.
    // Bare, each new pod would be a candidate, and here only the holder is. So its read waits for the Lease to be free.
    let until = Moment::now() + if method == Method::GET { longest_wait(&asked) } else { Duration::ZERO };
    while stored.is_none()
        && let Some(held) = unwrapped.leader(shared, instance, claimant, &asked).await?
    {
        if Moment::now() + LOOK_EVERY >= until {
            return answer_with(held);
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
    if stored.is_none() && method != Method::GET {
        let renewing =
            keep_renewed(Arc::clone(shared), Arc::clone(instance), unwrapped.ring.clone(), path.into());
        tokio::spawn(instance.ending.clone().run_until_cancelled_owned(renewing));
    }
    let written = match (method, stored) {
        (&Method::GET, stored) => {
            return Ok(stored.unwrap_or_else(|| json_answer(StatusCode::OK, &held_by("", 1))));
        }
        // The body may be protobuf. Only its sender reads it again, so it is echoed as it is.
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
            let lease = patched(stored.unwrap_or_else(|| held_by("", 1)), asked.request.body());
            json_answer(
                StatusCode::OK,
                &lease.ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, "the patch does not apply"))?,
            )
        }
        _ => json_answer(StatusCode::OK, &held_by("", 1)),
    };
    instance.condition.lock().term = term_of(written.body()).map(|span| (Moment::now(), span));
    let mut elections = instance.elections.lock();
    if elections.len() < MOST_ELECTIONS || elections.contains_key(path) {
        elections.insert(path.to_owned(), written.clone());
    }
    Ok(written)
}

/// For how long a Lease is held, if it is.
fn term_of(lease: &Bytes) -> Option<Duration> {
    let of_json = || {
        let spec = serde_json::from_slice::<Lease>(lease).ok()?.spec?;
        spec.holder_identity.zip(spec.lease_duration_seconds)
    };
    let (holder, seconds) = protobuf::term_of(lease).or_else(of_json)?;
    (!holder.is_empty() && seconds > 0).then(|| secs(seconds.unsigned_abs().into()))
}

/// During a migration, a replica that is not wrapped yet may still lead. This follows the real Leases.
pub(super) struct Unwrapped {
    /// The name under which the ring holds a real Lease.
    ring: String,
    /// The version that each Lease had last, and when that was first seen.
    seen: Mutex<HashMap<String, (Version, Moment)>>,
}

impl Unwrapped {
    pub(super) fn new(ring: String) -> Self {
        Self { ring, seen: Mutex::default() }
    }

    /// Returns the real Lease while such a replica renews it, so that the operator waits. The times in a Lease
    /// are from another node's clock, so it counts as renewed until it has stayed the same for its duration.
    async fn leader(
        &self,
        shared: &Shared,
        instance: &Instance,
        claimant: &Claimant,
        asked: &Asked,
    ) -> Result<Option<Response<Bytes>>, Refusal> {
        let path = asked.request.uri().path();
        let answer = shared.pool.call(get(path), Moment::now() + LONGEST_REQUEST).await?;
        if may_pass(answer.status()) {
            return Err(answer.into());
        }
        let Some(mut lease) = not_the_ring_s(&answer, claimant) else { return Ok(None) };
        let duration = format::holder(&lease).and(format::duration(&lease)).unwrap_or_default();
        if self.unchanged_for(path, format::version(&lease)) < duration {
            return Ok(Some(answer));
        }
        // The ring takes it, as the operator would have, so that no old standby wins it and no later run has to wait
        // it out again. That fails if another has been quicker.
        if instance.view.shard_for_write(&asked.target.namespace).is_none() {
            return Ok(None);
        }
        let spec = lease.spec.get_or_insert_default();
        (spec.holder_identity, spec.acquire_time) =
            (Some(self.ring.clone()), Some(MicroTime(Timestamp::now())));
        spec.lease_duration_seconds = Some(REAL_LEASE_SECONDS);
        match renew(shared, instance, path, lease).await? {
            code if may_pass(code) => Err(Refusal::new(code, "the Lease of the election could not be taken")),
            code => Ok((code == StatusCode::CONFLICT).then_some(answer)),
        }
    }

    fn unchanged_for(&self, path: &str, version: Version) -> Duration {
        let (mut seen, now) = (self.seen.lock(), Moment::now());
        let since = seen.remove(path).filter(|(last, _)| *last == version).map_or(now, |(_, since)| since);
        if seen.len() < MOST_ELECTIONS {
            seen.insert(path.to_owned(), (version, since));
        }
        now.since(since)
    }
}

/// An operator that led after such an answer might do so beside one that is not wrapped. So it gets the error, and
/// tries again.
fn may_pass(code: StatusCode) -> bool {
    code.is_server_error() || matches!(code, StatusCode::TOO_MANY_REQUESTS | StatusCode::UNAUTHORIZED)
}

/// The Lease in `answer`, unless it is the ring's or left by an earlier run.
fn not_the_ring_s(answer: &Response<Bytes>, claimant: &Claimant) -> Option<Lease> {
    let object: Value =
        serde_json::from_slice(answer.body()).ok().filter(|it| !claimant.is_left_over_lease(it))?;
    let lease: Lease = serde_json::from_value(object).ok().filter(|_| answer.status().is_success())?;
    format::holder(&lease).is_none_or(|holder| !holder.starts_with("dogwatch/")).then_some(lease)
}

async fn renew(
    shared: &Shared,
    instance: &Instance,
    path: &str,
    mut lease: Lease,
) -> Result<StatusCode, Refusal> {
    lease.spec.get_or_insert_default().renew_time = Some(MicroTime(Timestamp::now()));
    let put = Asked::new(request(Method::PUT, path, json!(lease).to_string()));
    Ok(forward::write(shared, instance, put).await?.status())
}

/// Renews the real Lease while the ring has taken it lately. A wrong clock only makes that time shorter or longer.
async fn keep_renewed(shared: Arc<Shared>, instance: Arc<Instance>, ring: String, path: String) {
    let is_taken_lately = |lease: &Lease| {
        let taken = lease.spec.as_ref().and_then(|it| it.acquire_time.as_ref());
        format::holder(lease) == Some(&ring)
            && taken.is_some_and(|at| Timestamp::now().duration_since(at.0).unsigned_abs() < FIRST_ROLLOUT)
    };
    let until = Moment::now() + FIRST_ROLLOUT;
    while Moment::now() < until {
        let answer =
            shared.pool.call(get(&path), Moment::now() + shared.ring().timing().read_timeout()).await;
        let is_telling = |code: StatusCode| code.is_success() || code == StatusCode::NOT_FOUND;
        if let Some(answer) = answer.ok().filter(|it| is_telling(it.status())) {
            let Some(lease) = serde_json::from_slice(answer.body()).ok().filter(is_taken_lately) else {
                return;
            };
            let _ = renew(&shared, &instance, &path, lease).await;
        }
        tokio::time::sleep(RENEW_EVERY).await;
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_that_is_released_has_no_term() {
        let term = |holder| {
            let lease =
                json!({"metadata": {}, "spec": {"holderIdentity": holder, "leaseDurationSeconds": 137}});
            term_of(&lease.to_string().into())
        };
        assert_eq!([term("pod"), term("")], [Some(secs(137)), None]);
    }
}
