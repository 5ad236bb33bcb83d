//! The two thresholds that hibernate a running session: idleness and age.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::Resource;
use serde::Deserialize;
use serde_json::json;
use tracing::Instrument;

use super::{
    context::Context,
    dependents::Dependents,
    pod_status,
    problem::Error,
    resource::{
        HIBERNATION, HIBERNATION_DATE, HIBERNATION_NOTES, JUPYTER_CONTAINER, JupyterServer, KIND,
        LAST_ACTIVITY,
    },
    signals::Signals,
    status::{IDLENESS_UNKNOWN, REPORTED_ACTIVITY, Update, in_seconds},
};
use crate::operator::{
    control::schedule::Check,
    idle::{
        Activity, Cause, Facts, History, Limits, Observation, Phase, Recorded, SOON, Unknown, Verdict, decide,
    },
    read::pods,
    text::values::{self, show_limit},
    write::events::Notice,
};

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

/// Since when Jupyter has been running in a pod that serves.
pub fn running_since(dependents: &Dependents) -> Option<Timestamp> {
    let pod = dependents.current_pod().filter(|pod| pod_status::is_serving(pod))?;
    pods::run_started(pod, pods::container(pod, JUPYTER_CONTAINER).and_then(pods::running_since))
}

#[derive(Debug, Default, PartialEq)]
pub struct Judgement {
    /// The new `lastActivityDate`: blank while the session is in use.
    pub last_activity: Option<String>,
    /// Why to hibernate it now.
    pub hibernate: Option<String>,
    /// Idleness is the reason, rather than age.
    pub is_idle: bool,
    pub unknown: Option<Unknown>,
}

/// `seen` is Jupyter's word and `cpu` the metrics API's. `previous` is when it was last seen, if
/// that is known. Probes are at most `period` apart.
pub fn judge(
    server: &JupyterServer,
    started: Timestamp,
    seen: &Observation,
    cpu: Activity,
    (previous, period): (Option<Timestamp>, Duration),
    now: Timestamp,
) -> Judgement {
    let limits = limits(server);
    let recorded = Recorded::read(server.annotation(LAST_ACTIVITY), now);
    // Blank means in use at the previous probe, perhaps in a way that Jupyter does not remember.
    let was_in_use = recorded == Recorded::Absent;
    let in_use_after = previous.or(now.checked_sub(period).ok().filter(|_| was_in_use));
    let activity = match seen.activity.clone().and(cpu) {
        Activity::Quiet { last: Some(last) } if in_use_after.is_some_and(|at| at < last && last <= now) => {
            Activity::Busy
        }
        Activity::Quiet { last } if was_in_use => Activity::Quiet { last: last.max(previous.or(Some(now))) },
        activity => activity,
    };
    let decide_on = |limits: Limits, activity| {
        let observation = Some(Observation { activity, ..seen.clone() });
        let phase = Phase::Running { since: started };
        let facts = Facts {
            run_started: started,
            phase,
            last_activity: recorded,
            unreachable_since: None,
            observation,
        };
        decide(&limits, &facts, now)
    };
    let idleness = decide_on(Limits { max_age: None, ..limits }, activity.clone());
    // Age needs an answer from Jupyter, but no metrics.
    let age = decide_on(Limits { idle: None, ..limits }, seen.activity.clone());
    let hibernate = [idleness.verdict, age.verdict].into_iter().find_map(|verdict| match verdict {
        Verdict::Due { at, .. } if now < at => None,
        Verdict::Due { cause: Cause::Idle, since, .. } => Some(format!(
            "idle since {since:.0}, and idleSecondsThreshold allows {}",
            show_limit(limits.idle)
        )),
        Verdict::Due { since, .. } => Some(format!(
            "running since {since:.0}, and maxAgeSecondsThreshold allows {}",
            show_limit(limits.max_age)
        )),
        Verdict::Keep | Verdict::Unknown(_) => None,
    });
    let last_activity = match activity {
        Activity::Busy => Some(String::new()),
        _ => idleness.record.filter(|_| idleness.unknown.is_none()).map(in_seconds),
    };
    let is_idle = idleness.verdict.expired(now).is_some();
    Judgement { last_activity, hibernate, is_idle, unknown: idleness.unknown }
}

pub struct Culler(pub Arc<Context>);

impl Check for Culler {
    type Memory = History;

    /// Also while hibernated: the task of a session that is no longer listed is ended, and the check that
    /// hibernates one has its Event still to post.
    fn sessions(&self) -> Vec<Arc<impl Resource>> {
        self.0.servers.all().into_iter().filter(|server| server.has_running_limit()).collect()
    }

    async fn check(&self, namespace: &str, name: &str, history: &mut History) {
        history.begin(Timestamp::now());
        if !self.0.servers.get(namespace, name).is_some_and(|server| server.is_cullable()) {
            return;
        }
        let span = tracing::info_span!("idleness check", kind = KIND, namespace, name);
        match probe_and_act(&self.0, namespace, name, history).instrument(span).await {
            Ok(()) | Err(Error::Terminating) => {}
            Err(Error::Stale) => history.again_soon(Timestamp::now()),
            Err(error) => {
                tracing::warn!(namespace, name, %error, "cannot check whether a JupyterServer is idle")
            }
        }
    }

    /// When a limit passes.
    fn alarm(&self, namespace: &str, name: &str, history: &History) -> Option<Timestamp> {
        let server = self.0.servers.get(namespace, name).filter(|server| server.is_cullable())?;
        let (limits, started) = (limits(&server), running_since(&self.0.dependents(&server))?);
        let idle = match Recorded::read(server.annotation(LAST_ACTIVITY), Timestamp::now()).time() {
            Some(recorded) => limits.idle_deadline(recorded.max(started)),
            // However short the limit, a session in use is not probed without pause.
            None => history
                .answered()
                .and_then(|at| Some(limits.idle_deadline(at)?.max(at.checked_add(SOON).ok()?))),
        };
        let began = history.server_started().map_or(started, |reported| reported.max(started));
        history.alarm(idle.into_iter().chain(limits.max_age.and_then(|age| began.checked_add(age).ok())))
    }
}

async fn probe_and_act(
    context: &Context,
    namespace: &str,
    name: &str,
    history: &mut History,
) -> Result<(), Error> {
    let running = || {
        let server = context
            .servers
            .get(namespace, name)
            .filter(|server| server.is_cullable() && context.is_proven(namespace))?;
        let dependents = context.dependents(&server);
        Some((running_since(&dependents)?, server, dependents))
    };
    let Some((started, probed, dependents)) = running() else { return Ok(()) };
    let signals = Signals {
        client: &context.shared.client,
        server: &probed,
        dependents: &dependents,
        cpu_millicores: context.settings.cpu_millicores,
    };
    let mut seen = signals.jupyter(&context.shared.prober, &mut history.lane).await?;
    let cpu = signals.cpu(&seen).await;
    // A probe takes time, in which the session may have been edited or have started again.
    let Some((_, server, _)) =
        running().filter(|(since, server, _)| *since == started && server.id() == probed.id())
    else {
        return Ok(());
    };

    let now = Timestamp::now();
    let stored = Vec::deserialize(&server.status[REPORTED_ACTIVITY]).unwrap_or_default();
    let compared = history.compare(started, &mut seen, stored);
    let pace = (compared.previous, context.settings.idle_check_period);
    let judgement = judge(&server, started, &seen, cpu.clone(), pace, now);
    context.shared.count_probe(KIND, &judgement.unknown.map_or(seen.activity.and(cpu), Activity::Unknown));
    let unknown = judgement.unknown.map(describe_unknown);
    if let Some(why) = &unknown {
        let message = format!("Cannot tell whether the session is idle, so it is left running: {why}");
        context.writer.post(&server, &Notice::warning("IdlenessUnknown", message)).await;
    }
    match judgement.hibernate {
        // One answer cannot show that the server's times stand still.
        Some(_) if judgement.is_idle && compared.previous.is_none() => history.again_soon(now),
        Some(why) if context.shared.settings.dry_run => {
            let notice = Notice::normal("CullDryRun", format!("Would be hibernated: {why}"));
            context.writer.post(&server, &notice).await;
        }
        Some(why) => match context.shared.stops.permit().await {
            Ok(()) => return hibernate(&server, &why, context).await,
            Err(held) => _ = context.writer.post(&server, &held.notice(&why)).await,
        },
        None => {}
    }
    let mut status = server.status.clone();
    json_patch::merge(
        &mut status,
        &json!({IDLENESS_UNKNOWN: unknown, REPORTED_ACTIVITY: Some(compared.store).filter(|it| !it.is_empty())}),
    );
    let mut update = Update::of_status(&server, status);
    if let Some(date) = judgement.last_activity {
        update.annotate(&server, LAST_ACTIVITY, date);
    }
    context.update(&server, update).await?;
    Ok(())
}

/// Hibernates the session, whose stop has been permitted.
pub async fn hibernate(server: &JupyterServer, why: &str, context: &Context) -> Result<(), Error> {
    let hibernated = context.update(server, hibernation(server, Timestamp::now())).await;
    context.shared.stops.record("stop", hibernated)?;
    tracing::info!(namespace = server.namespace(), name = server.name(), why, "hibernated a JupyterServer");
    context.writer.post(server, &Notice::normal("Culled", format!("Hibernated: {why}"))).await;
    Ok(())
}

pub fn describe_unknown(why: Unknown) -> String {
    let advice = if why == Unknown::NoMetrics {
        " (without a metrics API, set --jupyter-cpu-threshold off)"
    } else {
        ""
    };
    format!("{why}{advice}")
}

fn hibernation(server: &JupyterServer, now: Timestamp) -> Update {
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
    use crate::operator::jupyter_server::resource::example;

    const QUIET: Activity = Activity::Quiet { last: None };

    fn ago(seconds: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 - seconds).unwrap()
    }

    /// With an idle limit of 1,000 s, an age limit of 9,000 s and a probe every 100 s.
    fn judged(recorded: Option<i64>, age: i64, jupyter: Activity, cpu: Activity) -> Judgement {
        let server = example(json!({
            "metadata": {"annotations": {LAST_ACTIVITY: recorded.map(ago).map(in_seconds).unwrap_or_default()}},
            "spec": {"culling": {"idleSecondsThreshold": 1000, "maxAgeSecondsThreshold": 9000}},
        }));
        let seen = Observation { activity: jupyter, ..Observation::quiet(ago(0)) };
        judge(&server, ago(age), &seen, cpu, (Some(ago(100)), Duration::from_secs(100)), ago(0))
    }

    fn quiet_for(seconds: i64) -> Activity {
        Activity::Quiet { last: Some(ago(seconds)) }
    }

    fn recording(date: impl Into<String>) -> Judgement {
        Judgement { last_activity: Some(date.into()), ..Judgement::default() }
    }

    #[test]
    fn the_annotation_is_blank_in_use_and_the_last_activity_otherwise() {
        assert_eq!(judged(Some(2000), 5000, quiet_for(50), QUIET), recording(""));
        assert_eq!(judged(Some(2000), 5000, quiet_for(2000), Activity::Busy), recording(""));
        assert_eq!(judged(Some(2000), 5000, quiet_for(500), QUIET), recording(in_seconds(ago(500))));
        assert_eq!(judged(Some(500), 5000, quiet_for(500), QUIET), Judgement::default());
        assert!(
            judged(Some(2000), 5000, quiet_for(2000), QUIET).hibernate.unwrap().starts_with("idle since")
        );
    }

    #[test]
    fn idleness_counts_from_the_end_of_silent_work_and_from_this_run() {
        assert_eq!(judged(None, 5000, quiet_for(4000), QUIET), recording(in_seconds(ago(100))));
        assert_eq!(judged(Some(4000), 300, quiet_for(4000), QUIET), recording(in_seconds(ago(300))));
    }

    #[test]
    fn missing_metrics_hold_up_idleness_but_not_age() {
        let missing = || Activity::Unknown(Unknown::NoMetrics);
        let unknown = |why| Judgement { unknown: Some(why), ..Judgement::default() };
        assert_eq!(judged(None, 5000, quiet_for(4000), missing()), unknown(Unknown::NoMetrics));
        assert!(
            judged(None, 9000, quiet_for(4000), missing()).hibernate.unwrap().starts_with("running since")
        );
        assert!(judged(None, 9000, Activity::Busy, QUIET).hibernate.is_some());
        assert_eq!(judged(None, 9000, Activity::Unknown(Unknown::Timeout), QUIET), unknown(Unknown::Timeout));
    }
}
