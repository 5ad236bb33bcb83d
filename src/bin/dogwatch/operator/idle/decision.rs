//! The one decision to end a session: facts and the time in, a deadline out.
//!
//! Every time that a limit counts from is among the facts, and is stored in the cluster. None is in a
//! replica's memory, so a hand-over neither resets nor advances a limit.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::{Activity, Observation, Outages, Unknown};

/// An observation older than this proves nothing about the present.
pub(super) const FRESH: Duration = Duration::from_secs(60);
/// How far apart two probes are when the second only confirms the first.
pub(super) const SOON: Duration = Duration::from_secs(5);
/// How far another machine's clock may run ahead of ours before its timestamps are disbelieved.
const SKEW: Duration = Duration::from_secs(120);

/// How long each state may last. `None` is for ever.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limits {
    pub idle: Option<Duration>,
    pub unreachable: Option<Duration>,
    pub max_age: Option<Duration>,
    pub starting: Option<Duration>,
    pub failed: Option<Duration>,
    pub stopped: Option<Duration>,
}

/// One of the [`Limits`]. The kind of session decides whether reaching it stops or deletes the
/// session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Idle,
    Unreachable,
    MaxAge,
    Starting,
    Failed,
    Stopped,
}

/// The state that the session is in right now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Starting,
    Running,
    Failed,
    Stopped,
}

/// A timestamp kept in an annotation, which anybody may have edited.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recorded {
    Absent,
    At(Timestamp),
    /// Unreadable, or in the future.
    Invalid,
}

impl Recorded {
    pub fn read(text: Option<&str>, now: Timestamp) -> Self {
        match text.map(str::trim) {
            None | Some("") => Self::Absent,
            Some(text) => {
                text.parse().ok().filter(|at| *at <= after(now, SKEW)).map_or(Self::Invalid, Self::At)
            }
        }
    }

    pub fn time(self) -> Option<Timestamp> {
        if let Self::At(at) = self { Some(at) } else { None }
    }
}

#[derive(Clone, Debug)]
pub struct Facts {
    /// When the present run began (see `pods::run_started`). No clock starts earlier.
    pub run_started: Timestamp,
    pub phase: Phase,
    /// When the phase began. For a running session, that is when the server's container last started.
    pub since: Timestamp,
    pub last_activity: Recorded,
    /// Since when every probe has gone unanswered.
    pub unreachable_since: Option<Timestamp>,
    pub ready_since: Option<Timestamp>,
    pub outages: Outages,
    pub observation: Option<Observation>,
}

/// A limit that is counting. It has run out once `at` has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Due {
    pub cause: Cause,
    pub since: Timestamp,
    pub at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Decision {
    /// The earliest limit that is counting. Without one, the session keeps running.
    pub due: Option<Due>,
    /// The last activity to record, if the recorded one has fallen a whole step behind.
    pub record: Option<Timestamp>,
    /// Why the observation of a running session told nothing, also when another limit is counting.
    pub unknown: Option<Unknown>,
    /// To be stored for the next decision.
    pub outages: Outages,
}

impl Decision {
    /// The limit that has run out, if one has.
    pub fn expired(self, now: Timestamp) -> Option<Cause> {
        self.due.filter(|due| due.at <= now).map(|due| due.cause)
    }
}

impl Limits {
    /// How coarsely activity is recorded: a twentieth of the idle limit, from 1 s to 5 min.
    ///
    /// A recorded time therefore stands for activity up to one step later, and the deadline allows
    /// for that. A stop can come a step late but never early.
    pub fn step(&self) -> Duration {
        let step = self.idle.map_or(Duration::MAX, |idle| Duration::from_secs(idle.as_secs() / 20));
        step.clamp(Duration::from_secs(1), Duration::from_secs(300))
    }

    /// When a session with this recorded activity, and none since, is stopped.
    pub fn idle_deadline(&self, recorded: Timestamp) -> Option<Timestamp> {
        self.idle.map(|idle| after(after(recorded, self.step()), idle))
    }

    /// When a session that is in use `now` could first be overdue. However short its limit, that is not
    /// at once, or it would be probed without pause.
    pub fn next_look(&self, now: Timestamp) -> Option<Timestamp> {
        self.idle_deadline(now).map(|deadline| deadline.max(after(now, SOON)))
    }
}

pub fn decide(limits: &Limits, facts: &Facts, now: Timestamp) -> Decision {
    let activity = believable_activity(facts, now);
    let unknown = if let Activity::Unknown(why) = activity { Some(why) } else { None };
    let (last_activity, record) = last_activity(limits, facts, &activity, now);
    let outages = match limits.idle.filter(|_| facts.phase == Phase::Running) {
        Some(idle) => facts.outages.next(&activity, (last_activity, idle), facts.ready_since, now),
        None => facts.outages,
    };
    let clock = |cause, limit: Option<Duration>, since: Timestamp| {
        let since = since.max(facts.run_started);
        limit.map(|limit| Due { cause, since, at: after(since, limit) })
    };

    let mut clocks = Vec::new();
    let Facts { phase, since, .. } = *facts;
    match (phase, &activity) {
        (Phase::Stopped, _) => clocks.push(clock(Cause::Stopped, limits.stopped, since)),
        (_, Activity::Busy) => {}
        (Phase::Starting, _) => clocks.push(clock(Cause::Starting, limits.starting, since)),
        (Phase::Failed, _) => clocks.push(clock(Cause::Failed, limits.failed, since)),
        (Phase::Running, Activity::Quiet { .. }) => {
            let since = outages.idle_since(last_activity);
            clocks.push(limits.idle_deadline(since).map(|at| Due { cause: Cause::Idle, since, at }));
        }
        (Phase::Running, Activity::Unknown(why)) => {
            let silent = facts.unreachable_since.filter(|_| why.is_unreachable());
            clocks.push(silent.and_then(|at| clock(Cause::Unreachable, limits.unreachable, at.max(since))));
        }
    }
    if phase == Phase::Running && activity.is_answer() {
        let reported = facts.observation.as_ref().and_then(|seen| seen.server_started);
        clocks.push(clock(Cause::MaxAge, limits.max_age, reported.map_or(since, |at| at.max(since))));
    }

    let unknown = unknown.filter(|_| phase == Phase::Running);
    Decision { due: clocks.into_iter().flatten().min_by_key(|due| due.at), record, unknown, outages }
}

/// What the observation says. It is unknown if the observation is old, is from before this run, or names a
/// time in the future.
fn believable_activity(facts: &Facts, now: Timestamp) -> Activity {
    let is_fresh = |seen: &&Observation| seen.at >= facts.run_started && now <= after(seen.at, FRESH);
    match facts.observation.as_ref().filter(is_fresh).map(|seen| &seen.activity) {
        None => Activity::Unknown(Unknown::Stale),
        Some(Activity::Quiet { last: Some(last) }) if *last > after(now, SKEW) => {
            Activity::Unknown(Unknown::FutureTimestamp)
        }
        Some(activity) => activity.clone(),
    }
}

/// The time of the last activity, as it will be recorded; and `Some` of that time if the record must be
/// written.
fn last_activity(
    limits: &Limits,
    facts: &Facts,
    activity: &Activity,
    now: Timestamp,
) -> (Timestamp, Option<Timestamp>) {
    let began = match facts.phase {
        Phase::Running => facts.since.max(facts.run_started),
        _ => facts.run_started,
    };
    let latest = match (activity, facts.last_activity) {
        // An unreadable record may have replaced a recent time, so it counts as activity now.
        (Activity::Busy, _) | (_, Recorded::Invalid) => now,
        (Activity::Quiet { last: Some(last) }, _) => *last,
        _ => began,
    };
    let latest = latest.max(began).min(now);
    match facts.last_activity {
        Recorded::At(recorded) if latest < after(recorded, limits.step()) => (recorded, None),
        _ => (whole_seconds(latest), Some(whole_seconds(latest))),
    }
}

pub(super) fn after(time: Timestamp, span: Duration) -> Timestamp {
    time.checked_add(span).unwrap_or(Timestamp::MAX)
}

fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
