//! The culler: it probes each running session, warns the owner when a limit is near, and ends the session
//! when the limit has passed. Where to probe, what to store and how to stop are left to the kind.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, Resource, ResourceExt};
use serde_json::json;
use tracing::Instrument;

use super::ending::{Ending, Fate};
use super::schedule::Check;
use super::writer::Writer;
use crate::operator::idle::{
    Activity, Cause, Comparison, Decision, Due, History, Lane, Limits, Observation, Prober,
};
use crate::operator::kind::planner::{Planner, SOON};
use crate::operator::read::resource::Session;
use crate::operator::read::{clock, namespaces, pods};
use crate::operator::text::redact;
use crate::operator::text::report::{Change, Effect, LOSES_FILES, SessionPlan};
use crate::operator::text::values::stamp;
use crate::operator::write::children;
use crate::operator::write::events::Notice;

/// One run of a session: the time from one start of it to the next stop.
pub struct Run<K> {
    /// As it was before the probe. Every write is conditional on this version, so a session whose user
    /// comes back and edits it during the probe is not stopped.
    pub session: Arc<K>,
    pub pod: Pod,
    pub started: Timestamp,
    pub limits: Limits,
    /// The [`Comparison::store`] that is stored on the session.
    pub reported: Vec<Timestamp>,
    /// Ending the pod erases the user's files.
    pub loses_files: bool,
}

/// The means by which a session's signals are read.
pub struct Probe<'a> {
    pub client: &'a Client,
    /// Without one, a Jupyter server is taken to have nothing to report.
    pub prober: Option<&'a Prober>,
    pub lane: &'a mut Lane,
}

pub struct Judgement<R> {
    pub decision: Decision,
    /// What to store on the session, if it keeps running.
    pub record: R,
    /// What else to tell its owner.
    pub notices: Vec<Notice>,
}

/// A [`Run`], with whatever else its kind needs to probe and judge it.
pub trait Cullable: Sized + Send + Sync + 'static {
    type Session: Session;
    /// The kind's caches and settings.
    type Context: Send + Sync;
    type Record: Send;
    const FATE: Fate;

    fn writer(context: &Self::Context) -> &Writer<Self::Session>;

    /// Whether `session` is to be checked at all.
    fn has_limits(session: &Self::Session) -> bool;

    /// When `session` is due to be stopped, going only by what is stored.
    fn stops_at(context: &Self::Context, session: &Self::Session) -> Option<Timestamp>;

    /// The present run of `session`. `None` if it does not run, or if the caches may be behind.
    fn find(
        context: &Self::Context,
        session: Arc<Self::Session>,
    ) -> impl Future<Output = kube::Result<Option<Self>>> + Send;

    fn run(&self) -> &Run<Self::Session>;

    /// Reads the kind's signals.
    fn observe(&self, probe: Probe<'_>) -> impl Future<Output = kube::Result<Observation>> + Send;

    fn judge(&self, seen: Observation, compared: Comparison, now: Timestamp) -> Judgement<Self::Record>;

    /// Which limit ends the run, in the words of the kind's settings.
    fn reason(&self, cause: Cause, since: Timestamp) -> String;

    fn store(
        &self,
        context: &Self::Context,
        record: Self::Record,
    ) -> impl Future<Output = kube::Result<()>> + Send;

    fn stop(&self, context: &Self::Context, reason: &str) -> impl Future<Output = kube::Result<()>> + Send;
}

pub struct Culler<C: Cullable>(pub Arc<C::Context>);

/// What one check of a session leaves for the next. A hand-over loses it, so no limit counts from it.
#[derive(Default)]
pub struct Memory {
    history: History,
    /// When the last judgement calls for another check.
    alarms: Vec<Timestamp>,
    was_unknown: bool,
    had_failed: bool,
}

impl<C: Cullable> Check for Culler<C> {
    type Memory = Memory;

    /// Stopped sessions are listed too. The task of a session that leaves the list is aborted, and the
    /// check that has just stopped a session still has its Event to post.
    fn sessions(&self) -> Vec<Arc<impl Resource>> {
        C::writer(&self.0).sessions.all().into_iter().filter(|session| C::has_limits(session)).collect()
    }

    async fn check(&self, namespace: &str, name: &str, memory: &mut Memory) {
        memory.history.begin(clock::now());
        memory.alarms.clear();
        let checked = async {
            clock::ensure_read(&C::writer(&self.0).shared.client).await?;
            let Some(found) = self.find(namespace, name).await? else { return Ok(()) };
            let span = tracing::info_span!("idleness check", kind = &*C::Session::kind(&()), namespace, name);
            self.check_run(&found, memory).instrument(span).await
        };
        let error = checked.await.err().filter(|error| !namespaces::is_terminating(error));
        let is_conflict = error.as_ref().is_some_and(children::is_stale);
        if is_conflict {
            memory.history.again_soon(clock::now());
        } else if let Some(error) = error.as_ref().filter(|_| !memory.had_failed) {
            tracing::warn!(namespace, name, error = redact::for_log(error), "an idleness check failed");
        }
        memory.had_failed = error.is_some() && !is_conflict;
    }

    fn alarm(&self, namespace: &str, name: &str, memory: &Memory) -> Option<Timestamp> {
        let stored = C::stops_at(&self.0, &*C::writer(&self.0).sessions.get(namespace, name)?);
        memory.history.alarm(memory.alarms.iter().copied().chain(stored))
    }
}

impl<C: Cullable> Culler<C> {
    async fn find(&self, namespace: &str, name: &str) -> kube::Result<Option<C>> {
        let Some(session) = C::writer(&self.0).sessions.get(namespace, name) else { return Ok(None) };
        C::find(&self.0, session).await
    }

    async fn check_run(&self, found: &C, memory: &mut Memory) -> kube::Result<()> {
        let (writer, run) = (C::writer(&self.0), found.run());
        let (shared, session) = (&writer.shared, &*run.session);
        let probe =
            Probe { client: &shared.client, prober: Some(&shared.prober), lane: &mut memory.history.lane };
        let mut seen = observe(found, probe).await?;
        // The session may have restarted during the probe, and then the answer is about a run that is over.
        let after = self.find(&session.namespace().unwrap_or_default(), &session.name_any()).await?;
        if after.is_none_or(|it| it.run().pod.uid() != run.pod.uid() || it.run().started != run.started) {
            return Ok(());
        }

        // Only a ready pod's silence can mean that this replica is cut off from it.
        if let Some(address) = seen.silent_address.as_ref().filter(|_| pods::is_ready(&run.pod)) {
            shared.handle.report_unreachable(
                &session.namespace().unwrap_or_default(),
                address,
                pods::node(&run.pod),
            );
        }

        let now = clock::now();
        let compared = memory.history.compare(run.started, &mut seen, run.reported.clone());
        let is_first_answer = compared.previous.is_none();
        let Judgement { decision, record, mut notices } = found.judge(seen.clone(), compared, now);
        // A pod that is still starting cannot answer, so its silence is not counted as unknown.
        if decision.unknown.is_some() || !matches!(seen.activity, Activity::Unknown(_)) {
            shared.count_probe(
                &C::Session::kind(&()),
                &decision.unknown.map_or(seen.activity, Activity::Unknown),
            );
        }
        let is_first_unknown = decision.unknown.is_some() && !memory.was_unknown;
        memory.was_unknown = decision.unknown.is_some();
        // A first answer cannot show that the server's timestamps have stopped changing, and one lost probe may
        // be a blip. So neither is acted on until another probe has confirmed it.
        let expired = decision.expired(now);
        let is_unconfirmed = is_first_unknown || (is_first_answer && expired == Some(Cause::Idle));
        if is_unconfirmed && expired.is_some() {
            memory.history.again_soon(now);
        }
        if is_first_unknown {
            return Ok(());
        }

        notices.extend(decision.unknown.map(|why| {
            let message =
                format!("Cannot tell whether it is idle, so it is not {} for idleness: {why}", C::FATE);
            Notice::warning("IdlenessUnknown", message).caused_by(json!([run.started, why.to_string()]))
        }));
        for notice in &notices {
            writer.post(session, notice).await;
        }
        // A session that is in use now can be overdue before its next turn, if its limit is shorter than the period.
        memory.alarms.extend(run.limits.next_look(now).filter(|_| decision.unknown.is_none()));
        if let Some(due) = decision.due.filter(|_| !is_unconfirmed)
            && self.warn_or_stop(found, due, &seen.unread, memory, now).await?
        {
            return Ok(());
        }
        found.store(&self.0, record).await
    }

    /// Warns of a stop that is near, makes one that is due, and says whether it made one.
    async fn warn_or_stop(
        &self,
        found: &C,
        Due { cause, since, at }: Due,
        unread: &[String],
        memory: &mut Memory,
        now: Timestamp,
    ) -> kube::Result<bool> {
        let (writer, run, fate) = (C::writer(&self.0), found.run(), C::FATE);
        let (settings, session) = (&writer.shared.settings, &*run.session);
        let reason = found.reason(cause, since);
        let why = with_remarks(&reason, run.loses_files, if cause == Cause::Idle { unread } else { &[] });

        let lead = settings.warning.min(at.duration_since(since).unsigned_abs() / 2);
        let warns_at = at.checked_sub(lead).unwrap_or(at);
        memory.alarms.extend([warns_at, at]);
        if warns_at <= now && !settings.dry_run {
            let when = if at <= now { "at the next check".into() } else { format!("at {}", stamp(at)) };
            let warning = Notice::warning("CullingSoon", format!("It will be {fate} {when}: {why}"));
            // A stop never comes in the same check as its warning, so it also rests on a second probe.
            if writer.post(session, &warning.caused_by(&reason)).await && at <= now {
                memory.history.again_soon(now);
                return Ok(false);
            }
        }
        if now < at {
            return Ok(false);
        }
        Ending { writer, session, fate, why: &why }.carry_out(found.stop(&self.0, &reason)).await
    }
}

/// Adds to `plan` what the culler's first checks of this run would come to.
pub async fn plan<C: Cullable>(found: &C, planner: &Planner, plan: &mut SessionPlan) -> kube::Result<()> {
    let probe =
        Probe { client: &planner.client, prober: planner.prober.as_ref(), lane: &mut Lane::default() };
    let seen = observe(found, probe).await?;
    let now = clock::now();
    let decision = found.judge(seen, Comparison::default(), now).decision;
    plan.cannot_cull = decision.unknown.map(|why| why.to_string());
    if let Some(Due { cause, since, at }) = decision.due
        && at.duration_since(now) < SOON
        && !planner.common.dry_run
    {
        let proviso = if planner.prober.is_none() { "if a probe confirms it: " } else { "" };
        let why = with_remarks(&found.reason(cause, since), found.run().loses_files, &[]);
        if at <= now {
            plan.changes.push(Change::new(Effect::Stop, plan.kind, &plan.name, format!("{proviso}{why}")));
        } else {
            plan.ends_soon = Some(format!("{} at {at:.0}: {why}", C::FATE));
        }
    }
    Ok(())
}

/// A server on a node whose clock is behind dates its last activity too early, and would be stopped too
/// early. So the activity is moved forward by as much as the node is known to lag.
async fn observe<C: Cullable>(found: &C, probe: Probe<'_>) -> kube::Result<Observation> {
    let mut seen = found.observe(probe).await?;
    if let Activity::Quiet { last: Some(last) } = &mut seen.activity {
        *last = pods::by_cluster_clock(&found.run().pod, *last).min(seen.at).max(*last);
    }
    Ok(seen)
}

/// `reason`, and what a user must also know to decide whether to act on it.
fn with_remarks(reason: &str, loses_files: bool, unread: &[String]) -> String {
    let files = loses_files.then(|| format!("; {LOSES_FILES}"));
    let signals = (!unread.is_empty())
        .then(|| format!("; work that shows only in {} is not seen", unread.join(" or ")));
    format!("{reason}{}{}", files.unwrap_or_default(), signals.unwrap_or_default())
}
