//! The status and annotations that a session should have now. Pure.
//!
//! The CRD has no status subresource, so a status write looks like any edit and can bring another reconcile.
//! Given its own result, [`next`] must therefore change nothing, or the writes would never end.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::dependents::Dependents;
use super::edits::{BUILT_FROM, PENDING_EDITS, Record};
use super::problem::{Class, Problem};
use super::resource::{HIBERNATION_DATE, HIBERNATION_NOTES, JupyterServer, LAST_ACTIVITY, State};
use super::settings::Settings;
use super::{pod_status, seal};
use crate::operator::idle::Outages;
use crate::operator::write::events;

/// Renku matches this text.
pub const QUOTA_EXCEEDED: &str = "The resource quota has been exceeded.";
/// The field in which the culler says why it cannot judge a running session.
pub const IDLENESS_UNKNOWN: &str = "idlenessUnknown";
/// The field in which the culler keeps the times that a server with a wrong clock last named.
pub const REPORTED_ACTIVITY: &str = "reportedActivity";
/// The field in which the culler names the endpoints that refuse its probes.
pub const UNREAD_SIGNALS: &str = "unreadSignals";
/// The field in which the culler keeps the session's [`Outages`].
pub const OUTAGES: &str = "outages";
/// A session can have children and no status, because the first status write failed or someone erased it.
/// Children older than this may have been used, so the session does not count as new.
const MAX_AGE_OF_NEW: Duration = Duration::from_secs(60);
/// The StatefulSet's controller can post its failure before dogwatch has written `starting`. An Event that
/// much older than the state still counts for it.
const EVENT_LEAD: Duration = Duration::from_secs(5);

/// What a reconcile has done so far.
#[derive(Default)]
pub struct Progress {
    /// Child key to uid, if the status has to record other children than it does.
    pub created: Option<Map<String, Value>>,
    /// The pod template has changed, so the pod that exists is about to be replaced.
    pub has_new_template: bool,
    /// Fields that wait for the next start, beyond those that the [`Record`] shows.
    pub deferred: Vec<&'static str>,
    /// What the children were made from, if that differs from what the status records.
    pub built_from: Option<Record>,
    pub problem: Option<Problem>,
}

/// A change to the session's own object.
#[derive(Debug, Default, PartialEq)]
pub struct Update {
    pub status: Option<Value>,
    pub annotations: BTreeMap<&'static str, String>,
    pub hibernate: bool,
    pub finalizers: Option<Vec<String>>,
}

impl Update {
    /// Sets the status unless `server` has it already.
    pub fn of_status(server: &JupyterServer, mut status: Value) -> Self {
        seal::apply(&mut status);
        Self { status: Some(status).filter(|status| *status != server.status), ..Self::default() }
    }

    /// `server` with this status and these annotations.
    pub fn applied_to(self, server: &JupyterServer) -> JupyterServer {
        let mut server = server.clone();
        server.status = self.status.unwrap_or(server.status);
        let annotations = self.annotations.into_iter().map(|(key, value)| (key.to_owned(), value));
        server.metadata.annotations.get_or_insert_default().extend(annotations);
        server
    }

    /// Sets an annotation unless it has that value.
    pub fn annotate(&mut self, server: &JupyterServer, key: &'static str, value: impl Into<String>) {
        let value = value.into();
        if server.annotation(key) != Some(&value) {
            self.annotations.insert(key, value);
        }
    }
}

pub fn next(
    server: &JupyterServer,
    dependents: &Dependents,
    progress: &Progress,
    settings: &Settings,
    now: Timestamp,
) -> Update {
    let old = &server.status;
    let resumed = server.state() == Some(State::Hibernated) && !server.is_hibernated();
    let pod = dependents.current_pod().filter(|_| !server.is_hibernated() && !progress.has_new_template);
    let containers = pod_status::container_states(
        pod,
        if resumed { &Value::Null } else { &old["containerStates"] },
        settings.restart_limits,
    );
    let quota = quota(server, dependents, now);
    let unbuildable = dependents.statefulset.is_none()
        && progress.problem.as_ref().is_some_and(|it| it.class == Class::Permanent);
    let state = match pod {
        _ if server.is_hibernated() => State::Hibernated,
        _ if server.is_deleted() => State::Stopping,
        Some(pod) if pod_status::is_serving(pod) => State::Running,
        Some(pod) if pod_status::has_failed(pod, &containers) => State::Failed,
        None if unbuildable || quota["message"] == QUOTA_EXCEEDED => State::Failed,
        _ => State::Starting,
    };

    // A session that was blocked for an hour would pass its starting threshold the moment it is freed. So the
    // clock starts again then, and also when a child has been made again or adopted.
    let is_blocked = progress.problem.as_ref().is_some_and(|problem| problem.reason != "FailedCreate");
    let is_repaired = progress.created.as_ref().zip(server.created()).is_some_and(|(new, old)| new != old);
    let resets_clock = (server.is_blocked() && !is_blocked) || is_repaired;
    let since = entered(server, state, now)
        .filter(|_| !(resets_clock || progress.has_new_template && state == State::Starting));
    let mut seen = json!({"state": state, "since": in_seconds(since.unwrap_or(now))});
    if never_ran(server, dependents, state, now) {
        seen["neverRan"] = json!(true);
    }
    if settings.deletes_used {
        // `explain` does not know the replicas' flags, and has to forecast the deletion all the same.
        seen["deletesUsed"] = json!(true);
    }
    let built_from = (progress.built_from.clone().or_else(|| Record::stored(server))).or_else(|| {
        let is_built =
            dependents.statefulset.is_some() && (server.created().is_some() || progress.created.is_some());
        is_built.then(|| Record::guessed(server, dependents, settings))
    });
    let mut pending = built_from.as_ref().map(|record| record.pending(&server.spec)).unwrap_or_default();
    pending.extend(&progress.deferred);
    let of_culler = |field: &str| {
        if state == State::Running && server.is_cullable() { old[field].clone() } else { Value::Null }
    };
    // The culler does not probe a pod that is not ready, so it learns of that outage from here.
    let mut outages = outages(server);
    outages.is_away |= server.state() == Some(State::Running) && state != State::Running;
    let outages = outages.stored().filter(|_| pod.is_some() && server.spec.culling.idle > 0);
    let clock = |field: &str, running: bool, restarted: bool, now: String| match &old[field] {
        _ if !running => Value::Null,
        kept if kept.is_string() && !restarted && server.state() == Some(state) => kept.clone(),
        _ => json!(now),
    };
    let mut status = old.as_object().cloned().unwrap_or_default();
    for (field, value) in [
        ("state", json!(state)),
        ("dogwatch", seen),
        (
            "startingSince",
            clock("startingSince", state == State::Starting, progress.has_new_template, in_seconds(now)),
        ),
        (
            "failedSince",
            clock(
                "failedSince",
                state == State::Failed,
                containers != old["containerStates"],
                in_micros(now),
            ),
        ),
        ("containerStates", containers),
        ("children", json!(dependents.children)),
        ("mainPod", main_pod(dependents, &old["mainPod"])),
        ("events", if quota.is_null() { Value::Null } else { json!({"statefulset": quota}) }),
        ("error", json!(progress.problem.as_ref().map(|problem| &problem.message))),
        ("errorReason", json!(progress.problem.as_ref().map(|problem| problem.reason))),
        (BUILT_FROM, json!(built_from.as_ref().map(Record::text))),
        (PENDING_EDITS, json!(Some(pending).filter(|fields| !fields.is_empty()))),
        (IDLENESS_UNKNOWN, of_culler(IDLENESS_UNKNOWN)),
        (REPORTED_ACTIVITY, of_culler(REPORTED_ACTIVITY)),
        (UNREAD_SIGNALS, of_culler(UNREAD_SIGNALS)),
        (OUTAGES, json!(outages)),
        ("create_fn", create_fn(server, progress)),
    ] {
        if value.is_null() {
            status.remove(field)
        } else {
            status.insert(field.into(), value)
        };
    }

    let mut update = Update::of_status(server, Value::Object(status));
    let is_new = server.state().is_none();
    if state == State::Hibernated {
        if server.annotation(LAST_ACTIVITY).is_some() {
            update.annotate(server, LAST_ACTIVITY, "");
        }
        if server.spec.culling.hibernated > 0 && server.hibernation_date().is_none() {
            update.annotate(server, HIBERNATION_DATE, in_micros(now));
        }
    } else {
        if is_new || resumed {
            HIBERNATION_NOTES.into_iter().for_each(|key| update.annotate(server, key, ""));
        }
        if is_new || progress.has_new_template {
            update.annotate(server, LAST_ACTIVITY, in_seconds(now));
        }
    }
    update
}

pub fn outages(server: &JupyterServer) -> Outages {
    Outages::deserialize(&server.status[OUTAGES]).unwrap_or_default()
}

/// Whether dogwatch made the session's children, and has seen no sign since that it ran. A deletion needs
/// [more evidence](super::first_start) than that.
fn never_ran(server: &JupyterServer, dependents: &Dependents, state: State, now: Timestamp) -> bool {
    let is_new = server.state().is_none()
        && dependents.built.is_none_or(|built| now.duration_since(built).unsigned_abs() < MAX_AGE_OF_NEW);
    (is_new || server.never_ran())
        && matches!(state, State::Starting | State::Failed)
        && dependents.restored.is_none()
        && !dependents.pod.as_ref().is_some_and(|pod| pod_status::has_served(&pod.typed))
}

/// Since when the session is known to have been in `state`, if that is not just now.
///
/// Amalthea leaves `startingSince` in place through healthy runs and resumes, and a threshold counted from it
/// would end a session at once. So only a time that dogwatch wrote is believed. The exception is the
/// `hibernationDate` of a session that dogwatch finds already hibernated.
fn entered(server: &JupyterServer, state: State, now: Timestamp) -> Option<Timestamp> {
    if server.state().is_some_and(|stored| stored != state) || seal::is_broken(&server.status) {
        return None;
    }
    let inherited = || server.hibernation_date().filter(|date| state == State::Hibernated && *date < now);
    server.since(state).or_else(inherited)
}

/// The reason why the pod cannot be created, if the StatefulSet controller gave one in this attempt.
pub fn creation_failure<'a>(
    server: &JupyterServer,
    dependents: &'a Dependents,
    now: Timestamp,
) -> Option<&'a Event> {
    let event =
        dependents.creation.as_deref().filter(|event| event.reason.as_deref() == Some("FailedCreate"))?;
    let began = match server.state() {
        Some(state @ (State::Starting | State::Failed)) => server.since(state),
        _ => None,
    };
    let is_current = events::last_seen(event)? >= began.unwrap_or(now).checked_sub(EVENT_LEAD).ok()?;
    (is_current && dependents.pod.is_none() && !server.is_hibernated()).then_some(event)
}

/// `status.events.statefulset`. An Event about the quota stays for an hour, and would fail the session again
/// when a later pod goes. So the Event's timestamp is kept after its message has been removed.
fn quota(server: &JupyterServer, dependents: &Dependents, now: Timestamp) -> Value {
    let mut entry = server.status["events"]["statefulset"].clone();
    let recorded: Option<Timestamp> = entry["timestamp"].as_str().and_then(|time| time.parse().ok());
    let latest = dependents.creation.as_deref().and_then(events::last_seen).map(|time| time.as_second());
    let is_news = latest > recorded.map(|time| time.as_second());
    let is_quota = |event: &Event| event.message.as_ref().is_some_and(|text| text.contains("exceeded quota"));
    if let Some(event) = creation_failure(server, dependents, now).filter(|event| is_news && is_quota(event))
    {
        return json!({"message": QUOTA_EXCEEDED, "timestamp": events::last_seen(event).map(in_seconds)});
    }
    let superseded = is_news && !dependents.creation.as_deref().is_some_and(is_quota);
    if let Some(entry) =
        entry.as_object_mut().filter(|_| superseded || dependents.pod.is_some() || server.is_hibernated())
    {
        entry.remove("message");
    }
    entry
}

fn main_pod(dependents: &Dependents, old: &Value) -> Value {
    let Some(pod) = &dependents.pod else { return Value::Null };
    let mut entry = pod.entry.clone();
    if old["uid"] == entry["uid"] && old["resourceUsage"].is_object() {
        entry["resourceUsage"] = old["resourceUsage"].clone();
    }
    entry
}

fn create_fn(server: &JupyterServer, progress: &Progress) -> Value {
    let old = &server.status["create_fn"];
    let Some(created) = &progress.created else { return old.clone() };
    let url = old["fullServerURL"].as_str().map_or_else(|| server.spec.routing.url(), str::to_owned);
    json!({"createdResources": created, "fullServerURL": url})
}

/// The format that Amalthea writes. Its clients use Python, which before 3.11 cannot parse a `Z`.
pub fn in_seconds(time: Timestamp) -> String {
    time.strftime("%Y-%m-%dT%H:%M:%S+00:00").to_string()
}

fn in_micros(time: Timestamp) -> String {
    time.strftime("%Y-%m-%dT%H:%M:%S%.6f+00:00").to_string()
}

#[cfg(test)]
mod tests;
