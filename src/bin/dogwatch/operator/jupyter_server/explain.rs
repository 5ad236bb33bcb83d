//! Why a JupyterServer is in the state it is in, from what is stored in the cluster. It reads no
//! Secret and none of the operator's flags.

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::StatefulSet;
use kube::Client;
use kube::api::ApiResource;
use serde_json::Value;

use super::dependents::Dependents;
use super::resource::{JupyterServer, KIND, LAST_ACTIVITY, State};
use super::status::{IDLENESS_UNKNOWN, UNREAD_SIGNALS};
use super::{culling, edits, expiry, pod_status, snapshot};
use crate::operator::control::ending::Fate;
use crate::operator::idle::Recorded;
use crate::operator::read::namespaces::{Namespaces, TERMINATING};
use crate::operator::read::stuck::{POD_STUCK, StuckPod};
use crate::operator::read::{clock, requests};
use crate::operator::text::report::Explanation;
use crate::operator::text::values::show;

pub async fn explain(client: &Client, namespaces: &[String]) -> anyhow::Result<Vec<Explanation>> {
    let sessions = snapshot::read(client, namespaces, &[ApiResource::erase::<StatefulSet>(&())]).await?;
    let occupied = sessions.iter().map(|(server, _)| server.namespace());
    let terminating = Namespaces::new(client.clone()).terminating(occupied).await;
    let explained = sessions.into_iter().map(|(server, dependents)| {
        let mut session = session(&server, dependents, clock::now());
        let is_terminating = terminating.contains(server.namespace());
        session.problems.extend((is_terminating && !server.is_deleted()).then(|| TERMINATING.to_owned()));
        session
    });
    Ok(explained.collect())
}

fn session(server: &JupyterServer, mut dependents: Dependents, now: Timestamp) -> Explanation {
    dependents.children.extend(server.status["children"].as_object().cloned().unwrap_or_default());
    let text = |field: &Value| field.as_str().map(str::to_owned);
    let (error, unknown) = (text(&server.status["error"]), text(&server.status[IDLENESS_UNKNOWN]));
    let error = error.filter(|_| server.status["errorReason"] != POD_STUCK);
    let stuck = dependents.pod.as_ref().and_then(|pod| StuckPod::of(&pod.typed, now));
    let state = server.state().unwrap_or(State::Starting);
    let reason = match state {
        _ if stuck.is_some() => stuck.as_ref().map(StuckPod::to_string),
        _ if server.state().is_none() => Some("no operator has acted on it yet".into()),
        State::Running | State::Stopping => None,
        State::Hibernated => Some(match server.hibernation_date().or(server.since(state)) {
            Some(date) => format!("spec.jupyterServer.hibernated has been true since {date:.0}"),
            None => "spec.jupyterServer.hibernated is true".into(),
        }),
        State::Starting | State::Failed => match &dependents.pod {
            Some(pod) => pod_status::why_not_ready(&pod.typed),
            None => error
                .clone()
                .or(text(&server.status["events"]["statefulset"]["message"]))
                .or(Some("it has no pod yet".into())),
        },
    };
    let mut problems: Vec<_> =
        reason.iter().filter(|_| state == State::Failed).chain(&error).cloned().collect();
    problems.dedup();
    problems.extend(stuck.as_ref().map(StuckPod::with_remedy));
    problems.extend(unknown.iter().map(|why| format!("its idleness is unknown: {why}")));

    // The date is kept up only while the culler judges idleness. Otherwise it stays at the session's creation.
    let last_activity = match Recorded::read(server.annotation(LAST_ACTIVITY), now) {
        _ if server.spec.culling.idle == 0 || unknown.is_some() => None,
        Recorded::Absent if state == State::Running => Some(now),
        recorded => recorded.time(),
    };
    let (stops_at, culling) = forecast(server, &dependents, unknown, now);
    // An edit of the resources may be waiting, so the StatefulSet's are shown and not the spec's.
    let built = (dependents.statefulset.as_ref())
        .and_then(|set| set.data.pointer("/spec/template/spec/containers/0/resources"));
    Explanation {
        kind: KIND,
        namespace: server.namespace().into(),
        name: server.name().into(),
        state: if server.is_deleted() { "deleting".into() } else { state.to_string() },
        reason,
        created: server.metadata.creation_timestamp.as_ref().map(|time| time.0),
        requests: requests::total([built.unwrap_or(&server.spec.jupyter_server.resources())]),
        last_activity,
        stops_at,
        loses_files: dependents.loses_files(),
        unread_signals: serde_json::from_value(server.status[UNREAD_SIGNALS].clone()).unwrap_or_default(),
        culling,
        pending_edits: edits::current(server).into_iter().map(str::to_owned).collect(),
        problems,
    }
}

fn forecast(
    server: &JupyterServer,
    dependents: &Dependents,
    unknown: Option<String>,
    now: Timestamp,
) -> (Option<Timestamp>, String) {
    if server.state().and_then(|state| server.since(state)).is_none() {
        return (None, "dogwatch has not looked at it yet".into());
    }
    if let Some(expiry) = expiry::of(server, dependents, true, now) {
        let (at, why) = (expiry.at, expiry.describe());
        // Only the replica knows whether it has watched the session without a gap.
        let needs_evidence = expiry::of(server, dependents, false, now) != Some(expiry);
        let proviso =
            if needs_evidence { ", unless it may have run unseen" } else { expiry.proviso(dependents) };
        return match expiry.fate {
            Some(Fate::Deleted) => {
                (Some(at), format!("it is due to be deleted, with its files, at {at:.0}{proviso}: {why}"))
            }
            Some(fate) => (Some(at), format!("it is due to be {fate} at {at:.0}{proviso}: {why}")),
            None => (None, format!("it is not hibernated, because {}: {why}", expiry::KEPT)),
        };
    }
    if server.is_blocked() && server.state() != Some(State::Running) {
        return (None, "no threshold counts while it is blocked".into());
    }
    let Some(started) = culling::running_since(server, dependents) else {
        return (None, "no threshold applies in this state".into());
    };
    let [idle, old] = culling::deadlines(server, started, now);
    let idle = idle.filter(|_| unknown.is_none());
    match (idle.into_iter().chain(old).min(), unknown) {
        (Some(at), _) if Some(at) == old => {
            (old, format!("it is due to be hibernated at {at:.0} for its age, even if in use"))
        }
        (Some(at), _) => (idle, format!("it is due to be hibernated at {at:.0} if it stays idle")),
        (None, Some(why)) => (None, format!("it is not hibernated while its idleness is unknown: {why}")),
        (None, None) => (
            None,
            format!(
                "it is in use, and may be idle for {}",
                show(culling::limits(server).idle.unwrap_or_default())
            ),
        ),
    }
}
