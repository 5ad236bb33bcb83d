//! The three thresholds that can delete a session, and with it the user's volume.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, PropagationPolicy};

use super::context::Context;
use super::dependents::{self, Dependents};
use super::problem::Error;
use super::resource::{JupyterServer, STATEFULSET, State};
use super::settings::Settings;
use super::status::{self, Progress};
use super::{culling, pod_status, signals, workload};
use crate::operator::control::ending::{Ending, Fate};
use crate::operator::control::restart::AT_ONCE;
use crate::operator::idle::{Due, Facts, Outages, Phase, Recorded, decide};
use crate::operator::read::clock;
use crate::operator::text::values::show;
use crate::operator::write::children;
use crate::operator::write::events::Notice;

/// How soon a threshold that has passed is looked at again, if a pause or the last check has held it back.
const RECHECK: Duration = Duration::from_secs(10);
/// One lost probe may be a blip. So before a silent session is ended, it is asked again after each of these.
const SECOND_THOUGHTS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(4)];
pub const KEPT: &str = "its pod holds the only copy of its files";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expiry {
    pub state: State,
    pub since: Timestamp,
    pub at: Timestamp,
    /// A session that may have run is hibernated. `None` if that would erase its files, for which a fault is
    /// no reason.
    pub fate: Option<Fate>,
}

impl Expiry {
    pub fn describe(&self) -> String {
        let Self { state, since, at, .. } = self;
        let limit = show(at.duration_since(*since).unsigned_abs());
        format!("{state} since {since:.0}, and {state}SecondsThreshold allows {limit}")
    }

    /// What a forecast has to add, since only the replica probes the session.
    pub fn proviso(&self, dependents: &Dependents) -> &'static str {
        if self.state == State::Starting && dependents.pod.is_some() {
            ", unless Jupyter answers"
        } else {
            ""
        }
    }
}

/// When the session is to be ended if it stays as it is. `server` must have its status up to date.
/// `is_watched` says that there is [no gap](super::first_start) in what is known of its past.
pub fn of(
    server: &JupyterServer,
    dependents: &Dependents,
    is_watched: bool,
    now: Timestamp,
) -> Option<Expiry> {
    // A session may stay `starting` or `failed` only because dogwatch cannot or will not make its children.
    // That is no fault of the session, so no threshold counts.
    let state = server.state().filter(|_| !server.is_blocked())?;
    let recorded = |field: &str| server.status[field].as_str()?.parse::<Timestamp>().ok();
    let pod = dependents.pod.as_ref().map(|pod| &pod.typed);
    // The session may have recovered and failed again while no replica looked, and the status would still have
    // the first failure's time. So a clock starts no earlier than the pod says.
    let unready = pod.and_then(pod_status::unready_since);
    let seen = server.since(state)?.max(dependents.restored.unwrap_or(Timestamp::MIN));
    let latest = |times: [Option<Timestamp>; 2]| times.into_iter().flatten().fold(seen, Timestamp::max);
    let (phase, since) = match state {
        State::Hibernated if !dependents.statefulset.as_deref().is_some_and(workload::is_scaled_up) => {
            (Phase::Stopped, latest([server.hibernation_date(), None]))
        }
        // The status may be behind a pod that serves. And if a deleted StatefulSet cannot be made again, the
        // claim may still hold work. Neither session is ended.
        _ if pod.is_some_and(pod_status::is_serving)
            || (dependents.statefulset.is_none() && dependents.has_claim()) =>
        {
            return None;
        }
        State::Starting => (Phase::Starting, latest([recorded("startingSince"), unready])),
        State::Failed => (Phase::Failed, latest([recorded("failedSince"), unready])),
        _ => return None,
    };
    let facts = Facts {
        run_started: seen,
        phase,
        since,
        last_activity: Recorded::Absent,
        unreachable_since: None,
        ready_since: None,
        outages: Outages::default(),
        observation: None,
    };
    let never_ran = is_watched && server.never_ran();
    let fate = if state == State::Hibernated || never_ran || server.status["dogwatch"]["deletesUsed"] == true
    {
        Some(Fate::Deleted)
    } else {
        (!dependents.holds_only_copy()).then_some(Fate::Hibernated)
    };
    decide(&culling::limits(server), &facts, now).due.map(|Due { since, at, .. }| Expiry {
        state,
        since,
        at,
        fate,
    })
}

/// As [`of`], with the status that the next reconcile would write in place of the stored one.
pub fn with_next_status(
    server: &JupyterServer,
    dependents: &Dependents,
    progress: &Progress,
    settings: &Settings,
    is_watched: bool,
    now: Timestamp,
) -> Option<Expiry> {
    of(
        &status::next(server, dependents, progress, settings, now).applied_to(server),
        dependents,
        is_watched,
        now,
    )
}

/// Ends the session if its time has come. Returns when to look again.
pub async fn enforce(
    server: &JupyterServer,
    dependents: &Dependents,
    progress: &Progress,
    context: &Context,
) -> Result<Option<Duration>, Error> {
    let now = clock::now();
    let is_watched = |dependents: &Dependents| context.first_starts.never_ran(server, dependents);
    let Some(expiry) = of(server, dependents, is_watched(dependents), now) else { return Ok(None) };
    if now < expiry.at {
        // A threshold can be centuries long, which would overflow a timer. So the wait is an hour at most.
        return Ok(Some(expiry.at.duration_since(now).unsigned_abs().min(Duration::from_secs(3600))));
    }
    let why = expiry.describe();
    // If only the kubelet hangs, the pod is marked as not ready while its user goes on working in it.
    let (client, prober) = (&context.shared.client, &context.shared.prober);
    let is_starting = expiry.state == State::Starting;
    if is_starting && signals::answers(server, dependents, client, prober, &[Duration::ZERO]).await? {
        let message = format!("Not ended, because Jupyter answers although its pod is not ready: {why}");
        context.writer.post(server, &Notice::warning("NotCulled", message)).await;
        return Ok(Some(context.settings.idle_check_period));
    }
    let Some(fate) = expiry.fate else {
        let message = format!("Not hibernated, because {KEPT}: {why}");
        context.writer.post(server, &Notice::warning("NotCulled", message)).await;
        return Ok(None);
    };
    let why =
        if fate == Fate::Deleted { why } else { format!("{why}. It may have run, so it is not deleted") };
    let ending = Ending { writer: &context.writer, session: server, fate, why: &why };
    // Asked before the reads below too, which a long pause would otherwise repeat without end.
    if !ending.is_allowed().await {
        return Ok(Some(RECHECK));
    }
    context.writer.admit(server).await?;
    if is_starting && signals::answers(server, dependents, client, prober, &SECOND_THOUGHTS).await? {
        return Ok(Some(context.settings.idle_check_period));
    }
    let live = observe(server, dependents, context).await?;
    let confirmed = with_next_status(server, &live, progress, &context.settings, is_watched(&live), now);
    if !confirmed.is_some_and(|it| (it.state, it.fate) == (expiry.state, expiry.fate) && it.at <= now) {
        return Ok(Some(RECHECK));
    }
    if fate == Fate::Hibernated {
        let is_done = ending.carry_out(context.update(server, culling::hibernation(server, now))).await?;
        // The reconciler's own write does not wake it, so it comes back at once to scale the session down.
        return Ok(Some(if is_done { AT_ONCE } else { RECHECK }));
    }
    // The deletion names the version that was judged, so it fails if the user has resumed the session since.
    let api = context.writer.api(server);
    let is_done = ending.carry_out(children::delete(&api, server, PropagationPolicy::Foreground)).await?;
    Ok((!is_done).then_some(RECHECK))
}

/// The pod may have recovered a moment ago, unknown to the caches. So before a session is ended, its
/// StatefulSet and its pod are read from the API server.
async fn observe(
    server: &JupyterServer,
    cached: &Dependents,
    context: &Context,
) -> Result<Dependents, Error> {
    let (sets, pods) = (ApiResource::erase::<StatefulSet>(&()), ApiResource::erase::<Pod>(&()));
    let mut live = Dependents {
        children: cached.children.clone(),
        creation: cached.creation.clone(),
        restored: cached.restored,
        built: cached.built,
        ..Dependents::default()
    };
    let set = context.api(server, &sets).get_opt(cached.name_of(STATEFULSET, server)).await?;
    live.statefulset = set.filter(|set| children::is_owned_by(&set.metadata, &server.metadata)).map(Arc::new);
    let mut pod = context.api(server, &pods).get_opt(&cached.pod_name(server)).await?;
    pod.iter_mut().for_each(dependents::trim);
    live.set_pod(server, pod.as_ref());
    Ok(live)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::operator::jupyter_server::resource::example;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + second).unwrap()
    }

    /// Seconds from `at(0)`, when every clock of the session was started, to its deletion.
    fn deadline(state: &str, dependents: &Dependents) -> Option<i64> {
        let server = example(json!({
            "spec": {"culling": {"startingSecondsThreshold": 10, "failedSecondsThreshold": 20, "hibernatedSecondsThreshold": 30}},
            "status": {"state": state, "startingSince": at(0), "failedSince": at(0), "dogwatch": {"state": state, "since": at(0)}},
        }));
        of(&server, dependents, true, at(1000)).map(|expiry| expiry.at.duration_since(at(0)).as_secs())
    }

    fn ready(status: &str, since: i64) -> Option<Value> {
        let condition = json!({"type": "Ready", "status": status, "lastTransitionTime": at(since)});
        Some(json!({"phase": "Running", "conditions": [condition]}))
    }

    #[test]
    fn each_threshold_counts_only_in_the_state_it_names() {
        let deadlines = ["starting", "failed", "hibernated", "running", "stopping"]
            .map(|state| deadline(state, &dependents::example(0, None)));
        assert_eq!(deadlines, [Some(10), Some(20), Some(30), None, None]);
    }

    #[test]
    fn no_clock_runs_while_it_is_blocked_or_from_before_a_restore() {
        let restored = Dependents { restored: Some(at(500)), ..dependents::example(0, None) };
        assert_eq!(deadline("hibernated", &restored), Some(530));
        for (reason, counts) in [("NameTaken", false), ("InvalidSpec", false), ("FailedCreate", true)] {
            let server = example(json!({
                "spec": {"culling": {"failedSecondsThreshold": 20}},
                "status": {"state": "failed", "dogwatch": {"state": "failed", "since": at(0)}, "error": "x", "errorReason": reason},
            }));
            assert_eq!(
                of(&server, &dependents::example(1, None), true, at(1000)).is_some(),
                counts,
                "{reason}"
            );
        }
    }

    #[test]
    fn what_is_there_outranks_what_was_recorded() {
        assert_eq!(deadline("starting", &dependents::example(1, ready("False", 500))), Some(510));
        assert_eq!(deadline("starting", &dependents::example(1, ready("True", 0))), None);
        assert_eq!(deadline("failed", &dependents::example(1, ready("True", 0))), None);
        assert_eq!(deadline("hibernated", &dependents::example(1, None)), None, "it was never scaled down");

        let mut only_files = Dependents::default();
        assert_eq!(deadline("failed", &only_files), Some(20));
        only_files.children.insert("pvc".into(), json!({"kind": "PersistentVolumeClaim"}));
        assert_eq!(deadline("failed", &only_files), None);
    }
}
