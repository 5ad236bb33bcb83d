//! The events of a comparison, what came of them, and the verdicts.

use std::fmt;
use std::time::Duration;

use crate::testbed::Trial;

/// By how much a wrapped operator may be slower.
const TOLERANCE: Duration = Duration::from_secs(2);
/// How often each port of a Service is called.
pub(super) const CALL_PERIOD: Duration = Duration::from_millis(200);
pub(super) const JOB_PERIOD: Duration = Duration::from_millis(500);

/// Something that happens to an operator. It strikes the pod that is at work, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Nothing happens, and its Services are called.
    ServiceCalls,
    /// A new version is rolled out.
    Rollout,
    /// The bare operator is replaced by this side's, in a rolling update. Further replicas are added after that.
    FirstRollout,
    /// The same, while the clock of `wrap` is 15 s ahead. It needs Debian's libfaketime.
    FirstRolloutWithClockAhead,
    /// A version is rolled out that has `KUBECONFIG` beside its account. It must keep that, or stall with the reason.
    SecondKubeconfig,
    /// A version that exits at its start is rolled out. The rollout must stall.
    BrokenRollout,
    /// Its pod is deleted during a step of this many seconds.
    DeletedInStep(u64),
    /// A step takes this many seconds.
    LongStep(u64),
    /// Each start takes 65 s. The time counts from when the first could have ended.
    SlowStart,
    /// The operator's own process gets SIGKILL.
    Crash,
    /// The operator's own process gets SIGSTOP, which its liveness probe sees.
    Hang,
    /// Every pod may list, but no longer watch.
    ListOnly,
    /// It presents its token to a service that asks for a TokenReview.
    PresentsToken,
    /// It copies `KUBERNETES_SERVICE_HOST` and `_PORT` into an object.
    CopiesAddress,
    /// It opens a streaming list, and any LIST behind that fails after its first page. It must not be told 410.
    LaterPageFails,
    /// It holds a lock for the life of its pod, and loses its right to watch. A successor must get the lock.
    LockForLife,
    /// It opens 1,100 connections to the API server.
    ManyConnections,
    /// A fault of the [fault table](crate::testbed::ControlPlane::fault_table). `Kill` and `Pause` strike all
    /// the container's processes, and `Terminate` deletes the pod. A fault on one pod is never repaired.
    Fault(Trial),
}

impl Event {
    pub(super) fn is_first_rollout(self) -> bool {
        matches!(self, Self::FirstRollout | Self::FirstRolloutWithClockAhead)
    }

    /// Every event, the slowest first. A later release may add more.
    pub fn all() -> Vec<Self> {
        let slow = [Self::SlowStart, Self::Hang, Self::ListOnly, Self::LockForLife];
        let rollouts = [
            Self::BrokenRollout,
            Self::SecondKubeconfig,
            Self::Rollout,
            Self::FirstRollout,
            Self::FirstRolloutWithClockAhead,
        ];
        let steps = [Self::LongStep(20), Self::DeletedInStep(20), Self::DeletedInStep(4), Self::Crash];
        let quick = [
            Self::ServiceCalls,
            Self::PresentsToken,
            Self::CopiesAddress,
            Self::LaterPageFails,
            Self::ManyConnections,
        ];
        let faults = Trial::ALL.iter().copied().map(Self::Fault);
        slow.into_iter().chain(faults).chain(rollouts).chain(steps).chain(quick).collect()
    }
}

/// What came of one event on one side.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// The longest that a job waited. `None` if one was still not served when the run ended.
    pub wait: Option<Duration>,
    /// How often a job's outside effect happened again. `None` if the workload shows no effects.
    pub repeated_effects: Option<usize>,
    /// Jobs whose effect happened and which were never served. `None` likewise.
    pub lost_writes: Option<usize>,
    /// Calls to its Services that failed, or found no ready pod.
    pub failed_calls: usize,
    /// All calls to its Services.
    pub calls: usize,
    /// What else went wrong, such as a rollout that did not finish.
    pub failure: Option<String>,
    /// As [`Ledger::foreign_writes`](crate::testbed::Ledger::foreign_writes) describes them.
    pub foreign_writes: Vec<String>,
    /// The name of each pod, and what it printed.
    pub logs: Vec<(String, String)>,
}

/// One event, on both sides.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EventRow {
    /// What happened.
    pub event: Event,
    /// Bare and then wrapped, or the reason why the event does not apply to this operator.
    pub outcomes: Result<[Outcome; 2], &'static str>,
}

impl EventRow {
    /// The measures in which wrapped is worse than bare.
    pub fn worse_in(&self) -> Vec<&'static str> {
        let Ok([bare, wrapped]) = &self.outcomes else { return Vec::new() };
        // Where something happens, the number of failed calls is one more measure of time.
        let spare_calls = if self.event == Event::ServiceCalls {
            0
        } else {
            TOLERANCE.div_duration_f32(CALL_PERIOD) as usize
        };
        // A bare pod works beside its successor until that is ready, and both take each job that comes meanwhile.
        let spare_effects =
            if self.event.is_first_rollout() { TOLERANCE.div_duration_f32(JOB_PERIOD) as usize } else { 0 };
        let measures = [
            ("wait", bare.wait.is_some_and(|bare| wrapped.wait.is_none_or(|it| it > bare + TOLERANCE))),
            (
                "repeated effects",
                wrapped.repeated_effects > bare.repeated_effects.map(|it| it + spare_effects),
            ),
            ("lost writes", wrapped.lost_writes > bare.lost_writes),
            // An operator that never works again may well answer every call, from a cache that stands still.
            ("failed calls", bare.wait.is_some() && wrapped.failed_calls > bare.failed_calls + spare_calls),
            ("failure", wrapped.failure.is_some() && bare.failure.is_none()),
            ("foreign writes", !wrapped.foreign_writes.is_empty()),
        ];
        measures.into_iter().filter_map(|(measure, is_worse)| is_worse.then_some(measure)).collect()
    }
}

/// From [`Comparison::run`](super::Comparison::run). It prints as a Markdown table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EventTable {
    /// One for each event, in order.
    pub rows: Vec<EventRow>,
}

impl EventTable {
    /// The rows in which wrapped is worse.
    pub fn worse(&self) -> Vec<&EventRow> {
        self.rows.iter().filter(|row| !row.worse_in().is_empty()).collect()
    }
}

impl fmt::Display for EventTable {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "| Bare / wrapped | Wait, s | Repeated effects | Lost writes | Failed calls | Wrapped is |"
        )?;
        writeln!(out, "|---|---|---|---|---|---|")?;
        let mut notes = String::new();
        for row in &self.rows {
            let sides = match &row.outcomes {
                Ok(sides) => sides,
                Err(reason) => {
                    writeln!(out, "| {:?} | | | | | not applicable: {reason} |", row.event)?;
                    continue;
                }
            };
            let both = |cell: fn(&Outcome) -> String| sides.each_ref().map(cell).join(" / ");
            let cells = [
                both(|it| it.wait.map_or("not served".into(), |it| format!("{:.1}", it.as_secs_f64()))),
                both(|it| it.repeated_effects.map_or("unknown".into(), |it| it.to_string())),
                both(|it| it.lost_writes.map_or("unknown".into(), |it| it.to_string())),
                both(|it| format!("{} of {}", it.failed_calls, it.calls)),
                match row.worse_in().join(", ") {
                    worse if !worse.is_empty() => format!("**worse**: {worse}"),
                    _ if sides.iter().all(|it| it.wait.is_none()) => "undecided: neither serves".into(),
                    _ => "no worse".into(),
                },
            ];
            writeln!(out, "| {:?} | {} |", row.event, cells.join(" | "))?;
            for (side, outcome) in ["bare", "wrapped"].iter().zip(sides) {
                let troubles = outcome.failure.iter().chain(outcome.foreign_writes.first());
                notes.extend(troubles.map(|trouble| format!("\n{:?}, {side}: {trouble}\n", row.event)));
            }
        }
        out.write_str(&notes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_measure_can_make_a_row_worse() {
        let seconds = |count| Some(Duration::from_secs(count));
        let bare = Outcome {
            wait: seconds(1),
            repeated_effects: Some(1),
            lost_writes: Some(0),
            ..Outcome::default()
        };
        let like = || bare.clone();
        for (wrapped, expected) in [
            (Outcome { wait: seconds(3), repeated_effects: Some(0), ..like() }, ""),
            (Outcome { wait: seconds(4), ..like() }, "wait"),
            (Outcome { wait: None, ..like() }, "wait"),
            (Outcome { repeated_effects: Some(2), ..like() }, "repeated effects"),
            (Outcome { lost_writes: Some(1), ..like() }, "lost writes"),
            (Outcome { failed_calls: 10, ..like() }, ""),
            (Outcome { failed_calls: 11, ..like() }, "failed calls"),
            (Outcome { failure: Some("stalled".into()), ..like() }, "failure"),
            (Outcome { foreign_writes: vec!["one".into()], ..like() }, "foreign writes"),
        ] {
            let row = EventRow { event: Event::Crash, outcomes: Ok([like(), wrapped]) };
            assert_eq!(row.worse_in().concat(), expected);
        }
    }

    #[test]
    fn a_row_that_shows_nothing_does_not_read_as_passed() {
        let rows = [Err("it has no probe"), Ok(Default::default())];
        let text = EventTable { rows: rows.map(|outcomes| EventRow { event: Event::Hang, outcomes }).into() }
            .to_string();
        assert!(text.contains("not applicable: it has no probe") && text.contains("undecided"), "{text}");
        assert!(!text.contains("no worse"), "{text}");
    }
}
