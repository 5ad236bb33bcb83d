//! Writes, as checks. A holder that alone cannot write is as useless as one whose watch is stuck, and a successor
//! must show that it would do better without writing anything.
//!
//! For a write that RBAC has refused, both ask with a `SelfSubjectAccessReview`. For one that has hung or got a 5xx,
//! both send the same verb to the same resource in a form that the API server refuses before admission. So a
//! webhook, or a fault of one object, fails no check. The [way to a pod](super::routes) is checked in the same rounds.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::OptionFuture;
use http::{HeaderValue, Method, header};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::{Target, routes};
use crate::client::{Pool, Transport, request};
use crate::objects::names::is_subdomain;
use crate::protocol::{Cause, Check, FORGET_ROUTES_AFTER, Moment, Report, Shard, millis, secs};
use crate::runtime::ring_link::RingLink;

/// How many refused writes count against one shard. Its Lease has room for only a few faults, and a
/// successor tries only those. If the holder counted more, a successor with the same rights would seem better.
const MOST_FOR_A_SHARD: usize = 2;

/// A right that no write has needed for this long no longer counts against this replica.
const FORGET_AFTER: Duration = secs(1800);

pub(super) const REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";

/// The name of the object that a probe is aimed at, and its field manager.
pub(crate) const PROBE: &str = "dogwatch-probe";

pub(crate) struct Rights {
    transport: Arc<Transport>,
    ring: Arc<RingLink>,
    node: Option<String>,
    checks: Mutex<BTreeMap<Arc<Check>, Right>>,
    /// By shard, when a pod was last found that no replica reaches.
    excused_at: Mutex<BTreeMap<Shard, Moment>>,
    has_news: Notify,
}

struct Right {
    report: Report,
    /// When a write of our own was last refused.
    refused_at: Option<Moment>,
    /// Set if only this shard has needed the right, so that its lack moves no other shard.
    shard: Option<Shard>,
    /// Set while another replica lacks this right, and the ring wants to know whether we have it. Only a
    /// review that is sent at this time or later counts.
    probed_since: Option<Moment>,
}

impl Rights {
    pub(crate) fn new(transport: Arc<Transport>, ring: Arc<RingLink>, node: Option<String>) -> Self {
        let (checks, excused_at, has_news) = Default::default();
        Self { transport, ring, node, checks, excused_at, has_news }
    }

    /// Notes that a pod of `shard` has not answered. It becomes a fault if no connection can be made either.
    pub(crate) fn suspect_route(&self, shard: Shard, namespace: &str, address: &str, node: &str) {
        let check = routes::check(namespace, address, node);
        let excused_at = self.excused_at.lock().get(&shard).copied();
        if routes::is_telling(&check, self.node.as_deref())
            && excused_at.is_none_or(|at| Moment::now().since(at) > FORGET_ROUTES_AFTER)
        {
            self.suspect(check, shard);
        }
    }

    /// Takes in that no replica does better in `shard`. A pod that none reaches is on a lost node or behind a network
    /// policy, and that is no fault of the ring. It will be reported again and again, so the shard is left alone for
    /// a while.
    pub(crate) fn excuse_routes(&self, shard: Shard) {
        let mut checks = self.checks.lock();
        for (check, right) in checks.iter_mut().filter(|(_, right)| right.shard == Some(shard)) {
            if check.is_route() && right.refused_at.take().is_some() {
                self.excused_at.lock().insert(shard, Moment::now());
            }
        }
    }

    /// Notes that a write made for the shard `writer` has failed. It becomes a fault once a review agrees. The
    /// check's selector is empty after a refusal by RBAC, and otherwise it is the version of the API.
    pub(crate) fn suspect(&self, check: Check, writer: Shard) {
        // If the write was aimed outside the writer's own namespaces, any shard may be the next to make it. The
        // refusal then counts against all of them.
        let shard =
            check.namespace.as_deref().and_then(|it| self.ring.shard_of(it)).filter(|&it| it == writer);
        let mut checks = self.checks.lock();
        let refused = checks.iter().filter(|(_, right)| right.refused_at.is_some() && right.shard == shard);
        let in_shard: Vec<_> = refused.map(|(known, _)| Arc::clone(known)).collect();
        // A missing right refuses every object of the resource. One of them is reviewed, and stands for the rest.
        let like =
            in_shard.iter().find(|known| Check { name: check.name.clone(), ..Check::clone(known) } == check);
        if like.is_some() || in_shard.len() < MOST_FOR_A_SHARD {
            let check = like.cloned().unwrap_or_else(|| Arc::new(check));
            self.update(&mut checks, &check, |right| {
                right.shard = shard.filter(|_| right.refused_at.is_none() || right.shard.is_some());
                right.refused_at = Some(Moment::now());
            });
        }
    }

    pub(crate) fn probe(&self, probes: &BTreeMap<Arc<Check>, Moment>) {
        let mut checks = self.checks.lock();
        checks.iter_mut().for_each(|(check, right)| right.probed_since = probes.get(check).copied());
        for (check, &since) in probes.iter().filter(|(check, _)| check.is_outgoing()) {
            self.update(&mut checks, check, |right| right.probed_since = Some(since));
        }
    }

    fn update(
        &self,
        checks: &mut BTreeMap<Arc<Check>, Right>,
        check: &Arc<Check>,
        change: impl FnOnce(&mut Right),
    ) {
        if !checks.contains_key(check) {
            let report =
                Report { essential: !check.is_route(), ..Report::new(Arc::clone(check), Moment::now()) };
            checks.insert(
                Arc::clone(&report.check),
                Right { report, refused_at: None, shard: None, probed_since: None },
            );
            self.has_news.notify_one();
        }
        checks.get_mut(check).map(change);
    }

    /// The rights that this replica needed and lacks, each with its shard if it has one.
    pub(crate) fn lacking(&self) -> Vec<(Report, Option<Shard>)> {
        let checks = self.checks.lock();
        let needed = checks.values().filter(|right| right.refused_at.is_some());
        needed
            .filter(|right| right.report.failure.as_ref().is_some_and(|it| it.refused))
            .map(|it| (it.report.clone(), it.shard))
            .collect()
    }

    pub(crate) fn report(&self, check: &Check) -> Option<Report> {
        self.checks.lock().get(check).map(|right| right.report.clone())
    }

    pub(crate) async fn review_for_ever(self: Arc<Self>) {
        let pool = self.transport.pool();
        loop {
            let checks: Vec<_> = {
                let mut checks = self.checks.lock();
                let now = Moment::now();
                for (check, right) in checks.iter_mut() {
                    let memory = if check.is_route() { FORGET_ROUTES_AFTER } else { FORGET_AFTER };
                    right.refused_at.take_if(|at| now.since(*at) > memory);
                }
                checks.retain(|_, right| right.refused_at.or(right.probed_since).is_some());
                checks.keys().cloned().collect()
            };
            if checks.is_empty() {
                self.has_news.notified().await;
                continue;
            }
            futures::stream::iter(checks).for_each_concurrent(8, |check| self.review(&pool, check)).await;
            self.ring.wake();
            tokio::time::sleep(millis(900)).await;
        }
    }

    async fn review(&self, pool: &Pool, check: Arc<Check>) {
        let sent = Moment::now();
        let deadline = sent + self.ring.timing().write_timeout() + self.ring.timing().read_delay();
        let (verdict, complaint) = if check.is_route() {
            let connects =
                routes::is_telling(&check, self.node.as_deref()).then(|| routes::connects(&check, deadline));
            (OptionFuture::from(connects).await, "this replica cannot reach a pod")
        } else if check.selector.is_empty() {
            (is_allowed(pool, &check, deadline).await, "RBAC refuses this replica's writes")
        } else {
            (gets_through(pool, &check, deadline).await, "this replica's writes do not get through")
        };
        let mut checks = self.checks.lock();
        let Some(right) = checks.get_mut(&check) else { return };
        let Check { verb, resource, namespace, .. } = &*check;
        let was_denied = right.report.failure.as_ref().is_some_and(|cause| cause.refused);
        right.report.attempted = Some(sent);
        match verdict {
            Some(Ok(())) => {
                if right.refused_at.take().is_some() && was_denied {
                    let what = if check.is_route() { "connections" } else { "writes" };
                    tracing::info!(verb, resource, namespace, "{what} work again");
                    self.ring.announce_recovery();
                }
                (right.report.failure, right.report.proven_until) = (None, sent);
            }
            Some(Err(cause)) => {
                if right.refused_at.is_some() && !was_denied {
                    tracing::warn!(verb, resource, namespace, cause, "{complaint}");
                }
                right.report.failure = Some(Cause::refusal(cause));
            }
            None => _ = right.report.failure.get_or_insert_with(|| Cause::new("it could not be checked")),
        }
    }
}

/// Why a check fails, if it does. `None` if that could not be told.
type Verdict = Option<Result<(), String>>;

fn target_of(check: &Check) -> Target {
    let (resource, subresource) = check.resource.split_once('/').unwrap_or((&check.resource, ""));
    let (plural, group) = resource.split_once('.').unwrap_or((resource, ""));
    let [group, plural, subresource, version] =
        [group, plural, subresource, &check.selector].map(str::to_owned);
    let (namespace, name) = (check.namespace.clone().unwrap_or_default(), check.name.clone());
    Target { group, version, namespace, plural, name, subresource }
}

async fn is_allowed(pool: &Pool, check: &Check, deadline: Moment) -> Verdict {
    let Target { group, plural, subresource, .. } = target_of(check);
    let attributes = json!({
        "verb": check.verb, "group": group, "resource": plural, "subresource": subresource,
        "namespace": check.namespace, "name": check.name,
    });
    let review = json!({"spec": {"resourceAttributes": attributes}}).to_string();
    let answer = pool.call(request(Method::POST, REVIEWS, review), deadline).await.ok()?;
    let is_allowed =
        serde_json::from_slice::<Value>(answer.body()).ok()?.pointer("/status/allowed")?.as_bool()?;
    Some(is_allowed.then_some(()).ok_or_else(|| "403 Forbidden".into()))
}

/// A write that the API server refuses with 415, for its content type, and before it asks for the body.
pub(super) fn unreadable(method: Method, path: &str) -> http::Request<bytes::Bytes> {
    let mut probe = request(method, path, "?");
    probe
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/x-dogwatch-probe"));
    probe
}

/// The check may come from another's Lease. Whatever it says, the request is a dry run with an unknown content type,
/// for an object that does not exist.
async fn gets_through(pool: &Pool, check: &Check, deadline: Moment) -> Verdict {
    let target = target_of(check);
    let Target { group, version, namespace, plural, subresource, .. } = &target;
    [group, version, namespace, plural, subresource]
        .iter()
        .all(|it| it.is_empty() || is_subdomain(it, 253))
        .then_some(())?;
    let (method, object) = match (&*check.verb, &**subresource) {
        ("create", "") => (Method::POST, String::new()),
        ("create", _) => (Method::POST, format!("/{PROBE}/{subresource}")),
        ("update", _) => (Method::PUT, format!("/{PROBE}/{subresource}")),
        ("patch", _) => (Method::PATCH, format!("/{PROBE}/{subresource}")),
        _ => (Method::DELETE, format!("/{PROBE}")),
    };
    let path = format!(
        "{}{}?dryRun=All&fieldManager={PROBE}",
        target.collection_path(),
        object.trim_end_matches('/')
    );
    Some(match pool.call(unreadable(method, &path), deadline).await {
        Ok(answer) if answer.status().is_server_error() => Err(answer.status().to_string()),
        Ok(_) => Ok(()),
        Err(failure) => Err(failure.to_string()),
    })
}
