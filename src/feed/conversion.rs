//! While a kind's conversion webhook is down, its watch cache stands still for half a minute and its
//! watches go on ending on time. So a kind that is stored at another version than the watched one
//! has one object read from etcd now and then.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sha2::{Digest, Sha256};

use super::FeedDriver;
use crate::client::{Failure, explain};
use crate::protocol::{Cause, Moment, secs};

/// For how long discovery's answer about a kind's storage version is reused.
const RECHECK_STORAGE: Duration = secs(60);

impl FeedDriver {
    pub(super) async fn try_conversion_for_ever(&self) {
        let (ring, resource) = (self.kind.ring(), &self.kind.resource);
        let mut failed_last_time = false;
        // Kubernetes' own API groups have no conversion webhooks. An auxiliary feed pauses nothing when it
        // fails, so it is not worth the requests.
        while self.is_custom() && self.feed.essential && !self.kind.identity.api.group.ends_with(".k8s.io") {
            tokio::time::sleep(if failed_last_time { secs(1) } else { ring.timing().period / 3 }).await;
            let failure = if self.is_converted().await { self.try_conversion().await.err() } else { None };
            // Any request can fail once, so an error is a fault only when it is repeated. A time-out is one
            // at once, because a second would take too long.
            let is_fault = failed_last_time || failure.as_ref().is_some_and(|&(_, is_silence)| is_silence);
            failed_last_time = failure.is_some();
            let cause = failure.filter(|_| is_fault).map(|(text, _)| Cause::new(text).while_listing());
            let before = std::mem::replace(&mut self.feed.state.lock().conversion_failure, cause.clone());
            match (before, cause) {
                (None, Some(cause)) => {
                    tracing::warn!(verb = "list", resource, cause = &*cause.text, "feed failed")
                }
                (Some(_), None) => {
                    tracing::info!(resource, "feed recovered");
                    ring.announce_recovery();
                }
                _ => {}
            }
        }
    }

    /// Lists one object. An error has its text, and whether it was a time-out. Only a 5xx and a time-out
    /// count: the watches meet a refusal or a broken connection too, and report it.
    async fn try_conversion(&self) -> Result<(), (String, bool)> {
        let (pool, timing) = (&self.kind.upstream.pool, self.kind.ring().timing());
        let request = self.request(&[("limit", "1")], Some("PartialObjectMetadataList"));
        match pool.call(request, Moment::now() + timing.period / 2 + timing.read_delay()).await {
            Ok(answer) if answer.status().is_server_error() => {
                Err((explain(answer.status(), answer.body()), false))
            }
            Err(Failure::Deadline) => {
                Err(("no answer in time; its conversion webhook may hang".into(), true))
            }
            _ => Ok(()),
        }
    }

    async fn is_converted(&self) -> bool {
        let mut known = self.kind.is_converted.lock().await;
        let now = Moment::now();
        if known.is_none_or(|(_, at)| now.since(at) >= RECHECK_STORAGE)
            && self.feed.chain.lock().cursor().is_some()
        {
            let api = &self.kind.identity.api;
            let stored = self.discover().await.flatten().and_then(|resource| resource.storage_version_hash);
            let watched = storage_version_hash(&api.group, &api.version, &api.kind);
            let before = known.is_some_and(|(is_converted, _)| is_converted);
            *known = Some((stored.map_or(before, |stored| stored != watched), now));
        }
        known.is_some_and(|(is_converted, _)| is_converted)
    }
}

/// The `storageVersionHash` that discovery shows for a kind that is stored at `version`.
fn storage_version_hash(group: &str, version: &str, kind: &str) -> String {
    BASE64_STANDARD.encode(&Sha256::digest(format!("{group}/{version}/{kind}"))[..8])
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_hash_is_the_api_servers() {
        assert_eq!(super::storage_version_hash("apps", "v1", "Deployment"), "8aSe+NMegvE=");
    }
}
