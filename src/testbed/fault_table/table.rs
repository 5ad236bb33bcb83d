//! The trials of a fault table, and what came of them.

use std::fmt;
use std::process::ExitStatus;
use std::time::Duration;

/// One fault. It strikes one replica, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trial {
    /// Its watches are cut, and new ones get 403.
    WatchesForbidden,
    /// Its watches go silent, and so do new ones.
    WatchesSilent,
    /// Its open watches go silent, and new ones work.
    OpenWatchesSilent,
    /// Every request of its gets 401.
    Unauthorized,
    /// Nothing that it sends arrives.
    Partition,
    /// It gets SIGKILL.
    Kill,
    /// It gets SIGSTOP, and SIGCONT once the work is served.
    Pause,
    /// It gets SIGTERM.
    Terminate,
    /// Every request of every replica gets 403 for 20 s. The time counts from the repair.
    AllLoseRights,
    /// The API server is down for 20 s. The time counts from when it is ready again.
    ApiServerDown,
}

impl Trial {
    /// Every trial. A later release may add more.
    pub const ALL: &[Self] = &[
        Self::WatchesForbidden,
        Self::WatchesSilent,
        Self::OpenWatchesSilent,
        Self::Unauthorized,
        Self::Partition,
        Self::Kill,
        Self::Pause,
        Self::Terminate,
        Self::AllLoseRights,
        Self::ApiServerDown,
    ];
}

/// What came of one trial.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// The fault.
    pub trial: Trial,
    /// From the fault until all the work was seen to be served. `None` if it was not within a minute.
    pub served_after: Option<Duration>,
    /// Each replica that ended although the trial sent it no signal to, or that SIGTERM ended with a failure.
    pub exits: Vec<(String, ExitStatus)>,
    /// As [`Ledger::foreign_writes`](crate::testbed::Ledger::foreign_writes) describes them.
    pub foreign_writes: Vec<String>,
}

/// From [`ControlPlane::fault_table`](crate::testbed::ControlPlane::fault_table). It prints as a Markdown table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FaultTable {
    /// One for each trial, in order.
    pub rows: Vec<Row>,
}

impl FaultTable {
    /// Whether all work was served within `limit`, with no exit and no foreign write.
    pub fn passes(&self, limit: Duration) -> bool {
        self.rows.iter().all(|row| {
            row.served_after.is_some_and(|took| took <= limit)
                && row.exits.is_empty()
                && row.foreign_writes.is_empty()
        })
    }
}

impl fmt::Display for FaultTable {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "| Fault | Served after | Exits | Foreign writes |\n|---|---|---|---|")?;
        for Row { trial, served_after, exits, foreign_writes } in &self.rows {
            let served =
                served_after.map_or("not served".into(), |took| format!("{:.1} s", took.as_secs_f64()));
            writeln!(out, "| {trial:?} | {served} | {} | {} |", exits.len(), foreign_writes.len())?;
        }
        for row in &self.rows {
            for (name, status) in &row.exits {
                writeln!(out, "\n{:?}: {name} ended ({status})", row.trial)?;
            }
            if let Some(first) = row.foreign_writes.first() {
                writeln!(out, "\n{:?}: {first}", row.trial)?;
            }
        }
        Ok(())
    }
}
