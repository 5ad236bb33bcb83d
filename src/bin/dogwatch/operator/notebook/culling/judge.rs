//! Turns a Notebook, its pod and a probe of it into the facts for the idle decision, and the decision
//! into the next record.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use crate::operator::control::culler::{Judgement, Run};
use crate::operator::idle::{Activity, Cause, Facts, Limits, Observation, Phase, Recorded, Witness, decide};
use crate::operator::notebook::pod_status;
use crate::operator::notebook::record::{LAST_ACTIVITY, Record};
use crate::operator::notebook::resource::Notebook;
use crate::operator::read::pods;
use crate::operator::text::values::{show, show_limit, stamp};
use crate::operator::write::events::Notice;

/// A container that crashes sooner than this after each start has not recovered.
const RECOVERED: Duration = Duration::from_secs(60);

pub fn judge(
    run: &Run<Notebook>,
    taken_over: Option<Timestamp>,
    mut observation: Observation,
    now: Timestamp,
) -> Judgement<Record> {
    let (Run { session: notebook, pod, limits, .. }, run_started) = (run, run.started);
    // A user can start the Notebook again so soon after the culler's stop that the pod never goes. The
    // stop is then still on record, and idleness counts from now.
    let was_resumed = Record::of(notebook).stop.is_some();
    let before = Record::of_run(notebook, run_started);
    // While another controller had the Notebook, it may have recovered or been used unseen. So a clock that was
    // started before the takeover starts again.
    let since = |earlier: Option<Timestamp>| {
        Some(earlier.filter(|at| taken_over <= Some(*at) && *at <= now).unwrap_or(now))
    };
    let mut record =
        Record { run_started: Some(run_started), unread: observation.unread.clone(), ..Record::default() };

    let server = pod_status::server(notebook, &notebook.pod_spec(), pod);
    let running_since = server.and_then(pods::running_since).map(|at| pods::by_cluster_clock(pod, at));
    let silence = if let Activity::Unknown(why) = observation.activity { Some(why) } else { None };
    let is_down = silence.is_some_and(|why| why.is_unreachable());
    let is_failing = silence.is_some() && pod_status::failure(pod, server).is_some();
    let is_new = |started| now.duration_since(started).unsigned_abs() < RECOVERED;
    // A container in a crash loop runs for a moment between crashes. The time since it began to fail keeps
    // counting through those moments, but the Notebook is stopped only while it is seen to be failing.
    let is_between_crashes = is_down && before.failed_since.is_some() && running_since.is_none_or(is_new);
    if is_failing || is_between_crashes {
        record.failed_since = since(before.failed_since);
    }
    let is_starting = silence.is_some() && running_since.is_none() && !pods::is_ready(pod);
    let (phase, began) = match record.failed_since {
        Some(since) if is_failing => (Phase::Failed, since),
        None if !is_starting => (Phase::Running, running_since.unwrap_or(run_started)),
        _ => (Phase::Starting, run_started),
    };
    let witness = if pods::is_ready(pod) { observation.witness } else { Witness::ThirdParty };
    let mut notices = Vec::new();
    if is_down && phase == Phase::Running {
        if witness != Witness::Nobody {
            record.unreachable_since = since(before.unreachable_since);
        } else if limits.unreachable.is_some() {
            let message = "It does not answer, but is not stopped for that: its pod is ready, and no other \
                           notebook on its node answers, so dogwatch's replica may itself be cut off";
            notices.push(Notice::warning("NotCulled", message).caused_by(run_started));
        }
    }
    if observation.by_cpu_alone && silence.is_none() {
        record.cpu_watched_since = since(before.cpu_watched_since);
        observation.activity = observation.activity.and(Activity::Quiet { last: record.cpu_watched_since });
    }

    let recorded = Recorded::read(notebook.annotation(LAST_ACTIVITY), now);
    let facts = Facts {
        run_started,
        phase,
        since: began,
        last_activity: if was_resumed { Recorded::Invalid } else { recorded },
        unreachable_since: record.unreachable_since.filter(|since| witness.confirms(*since)),
        ready_since: pods::ready_since(pod),
        outages: before.outages.unwrap_or_default(),
        observation: Some(observation),
    };
    let decision = decide(limits, &facts, now);
    record.outages = decision.outages.stored();
    record.idle_limit = Some(show_limit(limits.idle));
    record.unknown = decision.unknown.map(|why| why.to_string());
    record.stops_at = match decision.due {
        Some(due) => Some(due.at),
        // A busy session has no limit counting, but gets the forecast that it would have if it were quiet.
        // Otherwise the record would be rewritten each time a kernel starts or stops work.
        None if silence.is_none() && decision.unknown.is_none() => {
            decision.record.or(recorded.time()).and_then(|at| limits.idle_deadline(at))
        }
        _ => None,
    };
    let unreadable =
        notebook.annotation(LAST_ACTIVITY).filter(|_| recorded == Recorded::Invalid).map(|text| {
            let message =
                format!("The annotation {LAST_ACTIVITY} was unreadable or in the future. Counting from now");
            Notice::warning("InvalidAnnotation", message).caused_by(text)
        });
    notices.extend(unreadable);
    Judgement { decision, record, notices }
}

/// Why a Notebook is stopped, to follow the word "because".
pub fn reason(cause: Cause, since: Timestamp, limits: &Limits) -> String {
    let (state, limit) = match cause {
        Cause::Unreachable => ("unreachable", limits.unreachable),
        Cause::Failed => ("failing", limits.failed),
        _ => ("idle", limits.idle),
    };
    format!(
        "it has been {state} since {}, and the limit is {}",
        stamp(since),
        limit.map(show).unwrap_or_default()
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::operator::idle::Unknown;
    use crate::operator::notebook::fixtures::{NOW, notebook, pod};
    use crate::operator::notebook::record::RECORD;

    const HOUR: Duration = Duration::from_secs(3600);
    const QUIET: Activity = Activity::Quiet { last: None };
    const DOWN: Activity = Activity::Unknown(Unknown::NoConnection);

    /// Judges a run that began five hours ago, where every limit is one hour.
    fn judged(record: Value, state: Value, activity: Activity, by_cpu_alone: bool) -> Judgement<Record> {
        let limits =
            Limits { idle: Some(HOUR), unreachable: Some(HOUR), failed: Some(HOUR), ..Limits::default() };
        let annotations = json!({RECORD: record.to_string(), LAST_ACTIVITY: NOW - 4 * HOUR});
        let server = json!({"name": "server", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state});
        let run = Run {
            session: notebook(json!({"metadata": {"annotations": annotations}})).into(),
            pod: pod(json!({"containerStatuses": [server]})),
            started: NOW - 5 * HOUR,
            limits,
            reported: Vec::new(),
            loses_files: false,
        };
        judge(&run, None, Observation { activity, by_cpu_alone, ..Observation::quiet(NOW) }, NOW)
    }

    fn running(span: Duration) -> Value {
        json!({"running": {"startedAt": NOW - span}})
    }

    fn clock(name: &str) -> Value {
        json!({"runStarted": NOW - 5 * HOUR, name: NOW - 2 * HOUR})
    }

    #[test]
    fn a_limit_counts_only_what_happened_in_this_run() {
        let waiting = |reason| json!({"waiting": {"reason": reason}});
        let (old, refused) = (running(5 * HOUR), Activity::Unknown(Unknown::Status(403)));
        let (silent, failing) = (clock("unreachableSince"), clock("failedSince"));
        let earlier_run = json!({"runStarted": NOW - 9 * HOUR, "unreachableSince": NOW - 8 * HOUR});
        for (case, record, state, activity, expected) in [
            ("idle", &json!({}), &old, QUIET, Some(Cause::Idle)),
            ("its container restarted", &json!({}), &running(HOUR / 2), QUIET, None),
            ("started after our stop", &json!({"stop": {"at": NOW, "why": ""}}), &old, QUIET, None),
            ("silent", &silent, &old, DOWN, Some(Cause::Unreachable)),
            ("a refusal is an answer", &silent, &old, refused, None),
            ("still starting", &silent, &waiting("ContainerCreating"), DOWN, None),
            ("silent in an earlier run", &earlier_run, &old, DOWN, None),
            ("its first crash", &json!({}), &waiting("CrashLoopBackOff"), DOWN, None),
            ("a crash loop", &failing, &waiting("CrashLoopBackOff"), DOWN, Some(Cause::Failed)),
        ] {
            let decision = judged(record.clone(), state.clone(), activity, false).decision;
            assert_eq!(decision.expired(NOW), expected, "{case}");
        }
    }

    #[test]
    fn a_crash_loop_keeps_its_clock_until_the_server_answers() {
        let between = |activity| judged(clock("failedSince"), running(RECOVERED / 2), activity, false);
        let Judgement { decision, record, .. } = between(DOWN);
        assert_eq!((decision.due, decision.unknown, record.failed_since), (None, None, Some(NOW - 2 * HOUR)));
        assert_eq!(between(QUIET).record.failed_since, None);
    }

    #[test]
    fn cpu_alone_vouches_only_for_the_time_it_was_watched() {
        let expiry = |record| judged(record, running(5 * HOUR), QUIET, true).decision.expired(NOW);
        assert_eq!(expiry(json!({})), None);
        assert_eq!(expiry(clock("cpuWatchedSince")), Some(Cause::Idle));
    }
}
