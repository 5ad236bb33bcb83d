//! kopf stops a watcher on purpose when its kind or namespace is gone, or while it pauses for a peer.
//! Before a watcher that stays away is taken for dead, this looks for such a reason.

use std::sync::Arc;

use http::StatusCode;
use jiff::Timestamp;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use crate::client::{get, with_query};
use crate::protocol::{LONGEST_REQUEST, Moment};
use crate::wrap::instance::Instance;
use crate::wrap::probe::current_version;
use crate::wrap::shared::Shared;
use crate::wrap::watched::Watched;

/// In seconds: how long kopf takes a peer to live if the peer does not say, and how long kopf gets to
/// resume after that.
const USUAL_LIFETIME: i64 = 60;
const RESUMING: i64 = 10;

pub(in crate::wrap) enum Finding {
    Watchable,
    /// The kind or the namespace is gone.
    Removed,
    /// kopf is paused, or the collection cannot be listed, or a request has failed.
    Unknown,
}

pub(in crate::wrap) fn inquire(
    shared: &Arc<Shared>,
    instance: &Instance,
    watched: &Watched,
) -> AbortOnDropHandle<Finding> {
    let peerings = instance.peerings.lock().keys().cloned().collect();
    AbortOnDropHandle::new(tokio::spawn(find(Arc::clone(shared), watched.clone(), peerings)))
}

async fn find(shared: Arc<Shared>, watched: Watched, peerings: Vec<String>) -> Finding {
    // A Role is deleted with its namespace, so a LIST there gets 403 and not 404. That is why the namespace
    // is looked up first.
    if let Some(namespace) = &watched.0.namespace {
        let named = format!("metadata.name={namespace}");
        let Some(list) = read(&shared, &with_query("/api/v1/namespaces", [("fieldSelector", &*named)])).await
        else {
            return Finding::Unknown;
        };
        let is_deleted = |namespace: &Value| !namespace["metadata"]["deletionTimestamp"].is_null();
        if list["items"].as_array().is_some_and(|found| found.iter().all(is_deleted)) {
            return Finding::Removed;
        }
    }
    for path in peerings {
        if read(&shared, &path).await.is_none_or(|peering| has_live_peer(&peering, Timestamp::now())) {
            return Finding::Unknown;
        }
    }
    match current_version(&shared, &watched).await {
        Ok(_) => Finding::Watchable,
        Err(refusal) if refusal.code() == StatusCode::NOT_FOUND => Finding::Removed,
        Err(_) => Finding::Unknown,
    }
}

/// `None` if the request fails. Null if the object is forbidden or missing: kopf cannot read it either, so
/// it was not kopf's reason.
async fn read(shared: &Shared, path: &str) -> Option<Value> {
    let answer = shared.pool.call(get(path), Moment::now() + LONGEST_REQUEST).await.ok()?;
    match answer.status() {
        StatusCode::OK => serde_json::from_slice(answer.body()).ok(),
        StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => Some(Value::Null),
        _ => None,
    }
}

/// Wrapped replicas store nothing in the peering. A peer there is a replica that is not wrapped, or a `kopf
/// freeze`.
fn has_live_peer(peering: &Value, now: Timestamp) -> bool {
    let is_live = |peer: &Value| {
        // Older releases of kopf write the time in UTC, but without a zone.
        let seen =
            peer["lastseen"].as_str().and_then(|it| it.parse().or_else(|_| format!("{it}Z").parse()).ok());
        let lifetime = peer["lifetime"].as_i64().unwrap_or(USUAL_LIFETIME).saturating_add(RESUMING);
        now.duration_since(seen.unwrap_or(now)).as_secs() < lifetime
    };
    peering["status"].as_object().is_some_and(|peers| peers.values().any(is_live))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_peer_counts_for_its_lifetime_and_a_little_more() {
        let now = "2026-01-01T00:01:00Z".parse().unwrap();
        for seen in ["2026-01-01T00:00:00.000001+00:00", "2026-01-01T00:00:00.000001"] {
            let is_live = |lifetime| {
                has_live_peer(&json!({"status": {"a": {"lastseen": seen, "lifetime": lifetime}}}), now)
            };
            assert_eq!([49, 50].map(is_live), [false, true]);
        }
        assert!(!has_live_peer(&json!({"status": {}}), now) && !has_live_peer(&Value::Null, now));
    }
}
