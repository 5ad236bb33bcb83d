//! Idleness, for every kind of session: probe ([`Prober`]), decide ([`decide`]), pace ([`StopBudget`]).

mod budget;
mod decision;
mod history;
pub mod jupyter;
mod observation;
mod prober;
#[cfg(test)]
mod properties;
pub mod usage;

pub use budget::StopBudget;
pub use decision::{Cause, Decision, Facts, Limits, Phase, Recorded, Verdict, decide};
pub use history::{Comparison, History};
pub use observation::{Activity, Observation, Unknown};
pub use prober::{Lane, Prober, Target};
