//! The JupyterServer's side of the culler: the two thresholds that hibernate a running session, idleness and age.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use serde::Deserialize;
use serde_json::json;

use super::context::Context;
use super::dependents::Dependents;
use super::resource::{
    HIBERNATION, HIBERNATION_DATE, HIBERNATION_NOTES, JUPYTER_CONTAINER, JupyterServer, LAST_ACTIVITY,
};
use super::settings::Settings;
use super::status::{self, IDLENESS_UNKNOWN, OUTAGES, REPORTED_ACTIVITY, UNREAD_SIGNALS, Update, in_seconds};
use super::{pod_status, signals};
use crate::operator::control::culler::{Cullable, Judgement, Probe, Run};
use crate::operator::control::ending::Fate;
use crate::operator::control::writer::Writer;
use crate::operator::idle::{
    Activity, Cause, Comparison, Decision, Facts, Limits, Observation, Phase, Recorded, decide,
};
use crate::operator::read::{clock, pods};
use crate::operator::text::values::{self, show_limit};

pub fn limits(server: &JupyterServer) -> Limits {
    let limit = |seconds| values::zero_is_off(Duration::from_secs(seconds));
    let culling = server.spec.culling;
    Limits {
        idle: limit(culling.idle),
        max_age: limit(culling.max_age),
        starting: limit(culling.starting),
        failed: limit(culling.failed),
        stopped: limit(culling.hibernated),
        unreachable: None,
    }
}

/// Since when Jupyter has been running in a pod that serves, if a threshold applies to that.
pub fn running_since(server: &JupyterServer, dependents: &Dependents) -> Option<Timestamp> {
    let pod = dependents.current_pod().filter(|pod| server.is_cullable() && pod_status::is_serving(pod))?;
    let container = pods::container(pod, JUPYTER_CONTAINER).and_then(pods::running_since);
    pods::run_started(pod, container.map(|since| pods::by_cluster_clock(pod, since)))
}

/// When a run that began at `started` is over its idle threshold, going by the stored activity, and when
/// it is over its age threshold.
pub fn deadlines(server: &JupyterServer, started: Timestamp, now: Timestamp) -> [Option<Timestamp>; 2] {
    let (limits, last_activity) =
        (limits(server), Recorded::read(server.annotation(LAST_ACTIVITY), now).time());
    let idle = last_activity
        .and_then(|last| limits.idle_deadline(status::outages(server).idle_since(last.max(started))));
    [idle, limits.max_age.and_then(|age| started.checked_add(age).ok())]
}

pub struct ServerRun {
    run: Run<JupyterServer>,
    dependents: Dependents,
    cpu_millicores: Option<f64>,
    period: Duration,
}

impl ServerRun {
    pub fn new(server: Arc<JupyterServer>, dependents: Dependents, settings: &Settings) -> Option<Self> {
        let run = Run {
            started: running_since(&server, &dependents)?,
            pod: dependents.current_pod()?.clone(),
            limits: limits(&server),
            reported: Vec::deserialize(&server.status[REPORTED_ACTIVITY]).unwrap_or_default(),
            loses_files: dependents.loses_files(),
            session: server,
        };
        Some(Self {
            run,
            dependents,
            cpu_millicores: settings.cpu_millicores,
            period: settings.idle_check_period,
        })
    }
}

impl Cullable for ServerRun {
    type Session = JupyterServer;
    type Context = Context;
    type Record = Update;
    const FATE: Fate = Fate::Hibernated;

    fn writer(context: &Context) -> &Writer<JupyterServer> {
        &context.writer
    }

    fn has_limits(server: &JupyterServer) -> bool {
        server.has_running_limit()
    }

    fn stops_at(context: &Context, server: &JupyterServer) -> Option<Timestamp> {
        let started = running_since(server, &context.dependents(server))?;
        deadlines(server, started, clock::now()).into_iter().flatten().min()
    }

    async fn find(context: &Context, server: Arc<JupyterServer>) -> kube::Result<Option<Self>> {
        let dependents = context.is_proven(server.namespace()).then(|| context.dependents(&server));
        Ok(dependents.and_then(|dependents| Self::new(server, dependents, &context.settings)))
    }

    fn run(&self) -> &Run<JupyterServer> {
        &self.run
    }

    async fn observe(&self, probe: Probe<'_>) -> kube::Result<Observation> {
        signals::observe((&self.run, &self.dependents), self.cpu_millicores, probe).await
    }

    fn judge(&self, seen: Observation, compared: Comparison, now: Timestamp) -> Judgement<Update> {
        let (server, unread) = (&self.run.session, json!(Some(&seen.unread).filter(|it| !it.is_empty())));
        let (decision, date) = judge(
            server,
            (self.run.started, pods::ready_since(&self.run.pod)),
            seen,
            (compared.previous, self.period),
            now,
        );
        let mut status = server.status.clone();
        let (unknown, reported) =
            (decision.unknown.map(|why| why.to_string()), Some(compared.store).filter(|it| !it.is_empty()));
        // A merge would keep the fields that the new outages lack.
        json_patch::merge(&mut status, &json!({OUTAGES: null}));
        json_patch::merge(
            &mut status,
            &json!({IDLENESS_UNKNOWN: unknown, REPORTED_ACTIVITY: reported, UNREAD_SIGNALS: unread, OUTAGES: decision.outages.stored()}),
        );
        let mut record = Update::of_status(server, status);
        if let Some(date) = date {
            record.annotate(server, LAST_ACTIVITY, date);
        }
        Judgement { decision, record, notices: Vec::new() }
    }

    fn reason(&self, cause: Cause, since: Timestamp) -> String {
        let (state, threshold, limit) = match cause {
            Cause::Idle => ("idle", "idle", self.run.limits.idle),
            _ => ("running", "maxAge", self.run.limits.max_age),
        };
        format!("{state} since {since:.0}, and {threshold}SecondsThreshold allows {}", show_limit(limit))
    }

    async fn store(&self, context: &Context, update: Update) -> kube::Result<()> {
        context.update(&self.run.session, update).await.map(drop)
    }

    async fn stop(&self, context: &Context, _reason: &str) -> kube::Result<()> {
        self.store(context, hibernation(&self.run.session, clock::now())).await
    }
}

/// The decision, and the new `lastActivityDate`, which is blank while the session is in use.
///
/// `previous` is when the session last answered, if that is known. Probes are at most `period` apart.
fn judge(
    server: &JupyterServer,
    (started, ready_since): (Timestamp, Option<Timestamp>),
    mut seen: Observation,
    (previous, period): (Option<Timestamp>, Duration),
    now: Timestamp,
) -> (Decision, Option<String>) {
    let recorded = Recorded::read(server.annotation(LAST_ACTIVITY), now);
    // A blank date means that the session was in use at the previous probe. Jupyter may not remember that
    // use, such as a silent computation, so idleness counts from that probe at the earliest.
    let was_in_use = recorded == Recorded::Absent;
    let in_use_after = previous.or(now.checked_sub(period).ok().filter(|_| was_in_use));
    seen.activity = match seen.activity {
        Activity::Quiet { last: Some(last) } if in_use_after.is_some_and(|at| at < last && last <= now) => {
            Activity::Busy
        }
        Activity::Quiet { last } if was_in_use => Activity::Quiet { last: last.max(previous.or(Some(now))) },
        activity => activity,
    };
    let is_in_use = seen.activity == Activity::Busy;
    let facts = Facts {
        run_started: started,
        phase: Phase::Running,
        since: started,
        last_activity: recorded,
        unreachable_since: None,
        ready_since,
        outages: status::outages(server),
        observation: Some(seen),
    };
    let decision = decide(&limits(server), &facts, now);
    let date = decision.record.filter(|_| decision.unknown.is_none()).map(in_seconds);
    (decision, if is_in_use { Some(String::new()) } else { date })
}

/// The write that hibernates a session, with the annotations that Renku expects.
pub fn hibernation(server: &JupyterServer, now: Timestamp) -> Update {
    let date = in_seconds(now);
    let mut update = Update { hibernate: true, ..Update::default() };
    for key in HIBERNATION_NOTES.into_iter().chain([LAST_ACTIVITY]) {
        let value = match key {
            HIBERNATION => {
                json!({"branch": "", "commit": "", "dirty": "", "synchronized": "", "date": date}).to_string()
            }
            HIBERNATION_DATE => date.clone(),
            _ => String::new(),
        };
        update.annotate(server, key, value);
    }
    update
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::idle::Unknown;
    use crate::operator::jupyter_server::resource::example;

    const QUIET: Activity = Activity::Quiet { last: None };

    fn ago(seconds: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 - seconds).unwrap()
    }

    #[derive(Debug, Default, PartialEq)]
    struct Outcome {
        last_activity: Option<String>,
        hibernate: Option<Cause>,
        unknown: Option<Unknown>,
    }

    /// With an idle limit of 1,000 s, an age limit of 9,000 s and a probe every 100 s.
    fn judged(recorded: Option<i64>, age: i64, jupyter: Activity, cpu: Activity) -> Outcome {
        let server = example(json!({
            "metadata": {"annotations": {LAST_ACTIVITY: recorded.map(ago).map(in_seconds).unwrap_or_default()}},
            "spec": {"culling": {"idleSecondsThreshold": 1000, "maxAgeSecondsThreshold": 9000}},
        }));
        let seen = Observation { activity: jupyter.and(cpu), ..Observation::quiet(ago(0)) };
        let (decision, last_activity) =
            judge(&server, (ago(age), None), seen, (Some(ago(100)), Duration::from_secs(100)), ago(0));
        Outcome { last_activity, hibernate: decision.expired(ago(0)), unknown: decision.unknown }
    }

    fn quiet_for(seconds: i64) -> Activity {
        Activity::Quiet { last: Some(ago(seconds)) }
    }

    fn recording(date: impl Into<String>) -> Outcome {
        Outcome { last_activity: Some(date.into()), ..Outcome::default() }
    }

    #[test]
    fn the_annotation_is_blank_in_use_and_the_last_activity_otherwise() {
        assert_eq!(judged(Some(2000), 5000, quiet_for(50), QUIET), recording(""));
        assert_eq!(judged(Some(2000), 5000, quiet_for(2000), Activity::Busy), recording(""));
        assert_eq!(judged(Some(2000), 5000, quiet_for(500), QUIET), recording(in_seconds(ago(500))));
        assert_eq!(judged(Some(500), 5000, quiet_for(500), QUIET), Outcome::default());
        assert_eq!(judged(Some(2000), 5000, quiet_for(2000), QUIET).hibernate, Some(Cause::Idle));
    }

    #[test]
    fn idleness_counts_from_the_end_of_silent_work_and_from_this_run() {
        assert_eq!(judged(None, 5000, quiet_for(4000), QUIET), recording(in_seconds(ago(100))));
        assert_eq!(judged(Some(4000), 300, quiet_for(4000), QUIET), recording(in_seconds(ago(300))));
    }

    #[test]
    fn missing_metrics_hold_up_idleness_but_not_age() {
        let missing = || Activity::Unknown(Unknown::NoMetrics(""));
        let unknown = |why| Outcome { unknown: Some(why), ..Outcome::default() };
        assert_eq!(judged(None, 5000, quiet_for(4000), missing()), unknown(Unknown::NoMetrics("")));
        assert_eq!(judged(None, 9000, quiet_for(4000), missing()).hibernate, Some(Cause::MaxAge));
        assert!(judged(None, 9000, Activity::Busy, QUIET).hibernate.is_some());
        assert_eq!(judged(None, 9000, Activity::Unknown(Unknown::Timeout), QUIET), unknown(Unknown::Timeout));
    }
}
