//! Leaving a JupyterServer so that Amalthea carries on with it, and foreseeing what Amalthea then does.
//!
//! kopf, Amalthea's framework, replays every difference between the spec and its own copy of it, and takes a
//! session without a copy for a new one. A replayed resize starts a clock that Amalthea never stops, and that
//! ends in a deletion. So the copy is made to say what is really in effect, and the times that Amalthea would
//! act on leave the status.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::ContainerStatus;
use kube::api::{ApiResource, DynamicObject, ObjectMeta};
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::{Value, json};

use super::dependents::{self, Dependents};
use super::edits::{self, PENDING_EDITS};
use super::pod_status::{self, RestartLimits};
use super::resource::{HIBERNATION_DATE, JupyterServer, KOPF_LAST_HANDLED, STATEFULSET, State};
use super::settings::Settings;
use super::snapshot;
use super::status::{self, IDLENESS_UNKNOWN, OUTAGES, QUOTA_EXCEEDED, REPORTED_ACTIVITY, UNREAD_SIGNALS};
use super::workload::{self, FOUND_ANNOTATION, RESOURCES_ANNOTATION, Resources};
use crate::operator::kind::hand_back::HandBack;
use crate::operator::kind::planner::{Planner, SESSIONS_AT_ONCE, SOON};
use crate::operator::read::{clock, pods};
use crate::operator::text::report::Effect;
use crate::operator::text::values::show;
use crate::operator::write::children::merge_patch;
use crate::operator::write::template;

/// The fields of the status that Amalthea would misread, or never bring up to date. `builtFrom` stays: Amalthea
/// rewrites no child, so it remains true, and tells dogwatch of the waiting edits if it takes over again.
const DROPPED: [&str; 10] = [
    "dogwatch",
    "startingSince",
    "failedSince",
    "error",
    "errorReason",
    PENDING_EDITS,
    IDLENESS_UNKNOWN,
    REPORTED_ACTIVITY,
    UNREAD_SIGNALS,
    OUTAGES,
];
/// dogwatch sees a hibernation a moment after its date, which is no reason to change the date.
const SAME_MOMENT: Duration = Duration::from_secs(60);

pub async fn hand_back(planner: &Planner, settings: &Settings) -> anyhow::Result<Vec<HandBack>> {
    let sessions = snapshot::read(&planner.client, &planner.scope, &dependents::child_kinds()).await?;
    let live = sessions.iter().filter(|(server, _)| !server.is_deleted());
    let each: Vec<_> =
        live.map(|(server, dependents)| session(&planner.client, server, dependents, settings)).collect();
    stream::iter(each).buffered(SESSIONS_AT_ONCE).try_collect().await
}

async fn session(
    client: &Client,
    server: &JupyterServer,
    dependents: &Dependents,
    settings: &Settings,
) -> anyhow::Result<HandBack> {
    let (mut back, mut left, now) = (HandBack::new(server), server.clone(), clock::now());
    let set = dependents.read::<StatefulSet>(STATEFULSET, client, server).await?;
    let set_metadata = ObjectMeta::deserialize(&set["metadata"]).unwrap_or_default();
    // An earlier run may have stopped between the StatefulSet and the session, or an amount is only spelled anew.
    let is_copy_behind = server.annotation(KOPF_LAST_HANDLED).is_some()
        && server.resources_handled_by_kopf().unwrap_or(json!({})) != server.spec.jupyter_server.resources();
    let is_resized = (dependents.statefulset.as_ref()).is_some_and(|set| {
        (is_copy_behind || workload::resources(server, set) == Resources::Changed)
            && !workload::has_resources(server, set)
    });
    if is_resized || template::is_unfinished(&set_metadata) {
        let mut wanted = set.clone();
        workload::apply_resources(&mut wanted, server);
        let mut patch = workload::record(server);
        json_patch::merge(&mut patch, &merge_patch(&set, &wanted));
        if dependents.is_in_use(server) || template::is_unfinished(&set_metadata) {
            back.defer(&set_metadata, patch, edits::RESOURCES);
        } else {
            back.patch::<StatefulSet>(&set_metadata, patch, edits::RESOURCES);
        }
    }

    let lacks_copy = server.created().is_some() && server.annotation(KOPF_LAST_HANDLED).is_none();
    if is_resized || is_copy_behind || lacks_copy || !server.status["dogwatch"].is_null() {
        let mut patch =
            json!({"status": DROPPED.into_iter().map(|field| (field, Value::Null)).collect::<Value>()});
        json_patch::merge(&mut left.status, &patch["status"]);
        if server.created().is_some() {
            let copy = kopfs_copy(client, server, dependents).await?;
            patch["metadata"]["annotations"][KOPF_LAST_HANDLED] = copy.to_string().into();
        }
        if let Some(date) = later_hibernation_date(server, dependents, now).map(status::in_seconds) {
            patch["metadata"]["annotations"][HIBERNATION_DATE] = json!(date);
            left.metadata.annotations.get_or_insert_default().insert(HIBERNATION_DATE.into(), date);
        }
        back.patch_session(
            server,
            patch,
            "kopf is told what is in effect, and dogwatch's clocks are removed",
        );
    }
    let mut recorded = set_metadata;
    if is_resized {
        recorded.annotations.get_or_insert_default().insert(RESOURCES_ANNOTATION.into(), String::new());
    }
    back.forget::<StatefulSet>(&recorded, RESOURCES_ANNOTATION);
    back.forget::<StatefulSet>(&recorded, FOUND_ANNOTATION);

    foresee_work(&left, dependents, &mut back);
    foresee_deletion(&left, dependents, settings.restart_limits, now, &mut back);
    Ok(back)
}

/// The spec as it is stored, with `hibernated` as the StatefulSet has it. So Amalthea carries out a
/// hibernation or a resume that came while no operator ran, and replays nothing else.
async fn kopfs_copy(client: &Client, server: &JupyterServer, dependents: &Dependents) -> kube::Result<Value> {
    let kind = ApiResource::erase::<JupyterServer>(&());
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), server.namespace(), &kind);
    let stored = api.get(server.name()).await?.data;
    // With metrics on, kopf follows the state too, and would count a session without one as newly created.
    let mut copy = json!({"spec": stored["spec"], "status": {"state": server.state()}});
    if let Some(set) = &dependents.statefulset {
        let hibernated = !workload::is_scaled_up(set);
        json_patch::merge(&mut copy, &json!({"spec": {"jupyterServer": {"hibernated": hibernated}}}));
    }
    Ok(copy)
}

/// Amalthea counts a hibernation from its date alone, and dogwatch from no earlier than it saw it, or than a
/// restore. Returns the date that keeps the deletion from coming sooner, if the stored one does not.
fn later_hibernation_date(
    server: &JupyterServer,
    dependents: &Dependents,
    now: Timestamp,
) -> Option<Timestamp> {
    let date =
        server.hibernation_date().filter(|_| server.is_hibernated() && server.spec.culling.hibernated > 0)?;
    let since = server.since(State::Hibernated).or(Some(now)).max(dependents.restored)?;
    (date.checked_add(SAME_MOMENT).ok()? < since).then_some(since)
}

/// Children of extra kinds are not read here, so the status is believed about those.
fn lacks_a_child(server: &JupyterServer, dependents: &Dependents) -> bool {
    let is_extra = |key: &str| {
        let [api_version, kind] =
            ["apiVersion", "kind"].map(|it| server.status["children"][key][it].as_str());
        api_version
            .zip(kind)
            .is_some_and(|(api_version, kind)| dependents::watched_kind(api_version, kind).is_none())
    };
    server.created().is_none_or(|created| {
        created.keys().any(|key| !dependents.children.contains_key(key) && !is_extra(key))
    })
}

fn foresee_work(server: &JupyterServer, dependents: &Dependents, back: &mut HandBack) {
    match &dependents.statefulset {
        _ if server.created().is_none() && dependents.children.is_empty() => {
            back.foresee(Effect::Create, "Amalthea makes its children");
        }
        _ if lacks_a_child(server, dependents) => back.foresee(
            Effect::Blocked,
            "it lacks a child, which Amalthea will not make: let dogwatch serve it first",
        ),
        Some(set) if server.is_hibernated() && workload::is_scaled_up(set) => {
            back.foresee(Effect::Stop, "Amalthea hibernates it, as its spec asks");
        }
        Some(set) if !server.is_hibernated() && !workload::is_scaled_up(set) => {
            back.foresee(Effect::Start, "Amalthea resumes it, as its spec asks");
        }
        _ => {}
    }
    let waiting = edits::current(server);
    if !waiting.is_empty() {
        back.foresee(Effect::Risk, format!("Amalthea never applies the edits of {}", waiting.join(", ")));
    }
}

/// Amalthea's three thresholds, which delete a session with its claim whether or not it has been used.
fn foresee_deletion(
    server: &JupyterServer,
    dependents: &Dependents,
    limits: RestartLimits,
    now: Timestamp,
    back: &mut HandBack,
) {
    let culling = server.spec.culling;
    let limit = |seconds: u64| (seconds > 0).then(|| Duration::from_secs(seconds));
    let mut deletes = |effect, threshold: &str, limit: Duration, when: &str| {
        let rule = format!("{threshold}SecondsThreshold is {}", show(limit));
        back.foresee(effect, format!("Amalthea deletes it with its files {when}: {rule}"));
    };
    if let Some(limit) = limit(culling.starting) {
        if server.created().is_none() || server.status["startingSince"].is_string() {
            deletes(Effect::Delete, "starting", limit, "even if it runs");
        } else {
            deletes(Effect::Risk, "starting", limit, "after its next resize, even if it runs");
        }
    }
    if let Some((limit, why)) = limit(culling.failed).zip(failure(server, dependents, limits)) {
        deletes(Effect::Delete, "failed", limit, &format!("because {why}"));
    }
    if let Some((limit, date)) = limit(culling.hibernated).zip(server.hibernation_date())
        && server.is_hibernated()
        && date.checked_add(limit).is_ok_and(|due| due.duration_since(now) < SOON)
    {
        deletes(Effect::Delete, "hibernated", limit, &format!("as hibernated since {date:.0}"));
    }
}

/// Why Amalthea would call the session failed. It goes by a container's count of restarts, also if the
/// container is healthy by now.
fn failure(server: &JupyterServer, dependents: &Dependents, limits: RestartLimits) -> Option<String> {
    if server.is_hibernated() {
        return None;
    } else if server.status["events"]["statefulset"]["message"] == QUOTA_EXCEEDED {
        return Some("the quota refuses its pod".into());
    }
    let pod = &dependents.pod.as_ref()?.typed;
    if pods::phase(pod) == Some("Failed") || pod_status::is_unschedulable(pod) {
        return Some("its pod has failed, or cannot be scheduled".into());
    }
    let over = |containers: &Option<Vec<ContainerStatus>>, limit: u32| {
        let mut unfinished =
            containers.iter().flatten().filter(|it| !(it.ready && pod_status::has_completed(it)));
        let found = unfinished.find(|it| i64::from(it.restart_count) > i64::from(limit))?;
        Some(format!("container {} has restarted {} times", found.name, found.restart_count))
    };
    let status = pod.status.as_ref()?;
    over(&status.init_container_statuses, limits.init)
        .or_else(|| over(&status.container_statuses, limits.regular))
}
