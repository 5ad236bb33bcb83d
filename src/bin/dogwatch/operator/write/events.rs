//! Events that are posted once, whichever replica sees their cause and however often it restarts.
//!
//! An Event's name is a digest of its subject and its cause, so the API server itself remembers
//! what has been said. Once it lets the Event expire, a cause that still holds is reported again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

pub use dogwatch::objects::event::Notice;
use k8s_openapi::api::core::v1::{Event, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::children::fingerprint;
use crate::operator::read::namespaces::{self, Namespaces};
use crate::operator::read::resource::Session;
use crate::operator::read::{clock, make_room};

/// The API server drops an Event after an hour by default. One that was posted is assumed to exist for this
/// long, and is then looked up again.
const REMEMBER: Duration = Duration::from_secs(600);
/// How long an Event that could not be posted waits for its next try.
const RETRY: Duration = Duration::from_secs(30);

/// Posts core/v1 Events under one source name.
pub struct Recorder {
    client: Client,
    component: &'static str,
    namespaces: Arc<Namespaces>,
    /// By Event name.
    posted: Mutex<HashMap<String, Attempt>>,
    logged: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy)]
struct Attempt {
    count: i32,
    succeeded: bool,
    /// Until this time, the same Event is neither looked up nor posted again.
    until: Instant,
}

impl Recorder {
    pub fn new(client: Client, component: &'static str, namespaces: Arc<Namespaces>) -> Self {
        Self { client, component, namespaces, posted: Mutex::default(), logged: Mutex::default() }
    }

    /// Posts `note` about `session` unless that Event exists, and says whether this call posted or updated
    /// it. A failure is logged, and gives `None`.
    pub async fn try_post<K: Session>(&self, session: &K, note: &Notice) -> Option<bool> {
        let subject =
            &ObjectReference { api_version: Some(K::REFERENCE_VERSION.into()), ..session.object_ref(&()) };
        let name = event_name(subject, note);
        let known = self.posted.lock().get(&name).copied();
        if let Some(known) = known.filter(|known| known.count >= note.count && Instant::now() < known.until) {
            return known.succeeded.then_some(false);
        }
        let outcome = match self.send(&name, subject, note).await {
            Err(error) if namespaces::is_terminating(&error) => {
                self.namespaces.close(subject.uid.as_deref());
                Ok(false)
            }
            outcome => outcome,
        };
        let (now, succeeded) = (Instant::now(), outcome.is_ok());
        if let Err(error) = &outcome
            && self.may_log(now)
        {
            let (namespace, name) = (subject.namespace.as_deref(), subject.name.as_deref());
            tracing::warn!(namespace, name, reason = note.reason, %error, "cannot post an Event");
        }
        let mut posted = self.posted.lock();
        make_room(&mut posted, |attempt| now < attempt.until);
        let until = now + if succeeded { REMEMBER } else { RETRY };
        posted.insert(name, Attempt { count: note.count, succeeded, until });
        outcome.ok()
    }

    /// Without the right to post Events, every one fails. So that this does not flood the log, one failure is
    /// logged in each [`RETRY`].
    fn may_log(&self, now: Instant) -> bool {
        let mut logged = self.logged.lock();
        let is_time = logged.is_none_or(|last| now - last >= RETRY);
        *logged = if is_time { Some(now) } else { *logged };
        is_time
    }

    async fn send(&self, name: &str, subject: &ObjectReference, note: &Notice) -> kube::Result<bool> {
        let api =
            Api::<Event>::namespaced(self.client.clone(), subject.namespace.as_deref().unwrap_or_default());
        // A restarted replica has forgotten what it posted, and must write nothing at rest. So it looks the
        // Event up first. If that read fails, it creates the Event, and a conflict shows that it was there.
        let posted = api.get_opt(name).await.ok().flatten();
        if posted.as_ref().is_some_and(|posted| posted.count.unwrap_or(1) >= note.count) {
            return Ok(false);
        }
        self.namespaces.admit_event(subject.namespace.as_deref(), subject.uid.as_deref()).await?;
        if let Some(posted) = posted {
            let patch = json!({
                "metadata": {"resourceVersion": posted.metadata.resource_version},
                "count": note.count,
                "message": note.message,
                "lastTimestamp": Time(clock::now()),
            });
            return api.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.map(|_| true);
        }
        let event = note.to_event(name.into(), subject, self.component);
        match api.create(&PostParams::default(), &event).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(false),
            other => other.map(|_| true),
        }
    }
}

/// When `event` last occurred, whichever of the two Event APIs wrote it.
pub fn last_seen(event: &Event) -> Option<Timestamp> {
    let series = event.series.as_ref().and_then(|series| series.last_observed_time.as_ref());
    (series.map(|time| time.0))
        .or(event.last_timestamp.as_ref().map(|time| time.0))
        .or(event.event_time.as_ref().map(|time| time.0))
        .or(event.metadata.creation_timestamp.as_ref().map(|time| time.0))
}

fn event_name(subject: &ObjectReference, note: &Notice) -> String {
    let name = subject.name.as_deref().unwrap_or_default();
    let stem = name[..name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
    format!("{stem}.{}", fingerprint(&json!([subject.uid, note.reason, note.cause])))
}
