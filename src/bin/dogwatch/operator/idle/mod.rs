//! Idleness, for every kind of session: probe ([`Prober`]), compare ([`History`]), decide ([`decide`]).

mod decision;
mod history;
pub mod jupyter;
mod neighbours;
mod observation;
mod outages;
mod prober;
#[cfg(test)]
mod properties;
pub mod usage;

pub use decision::{Cause, Decision, Due, Facts, Limits, Phase, Recorded, decide};
pub use history::{Comparison, History};
pub use observation::{Activity, Observation, Unknown, Witness};
pub use outages::Outages;
pub use prober::{Lane, Prober, Target};
