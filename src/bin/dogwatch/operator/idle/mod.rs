//! Idleness, for every kind of session: look ([`Prober`]), decide ([`decide`]), pace ([`StopBudget`]).

mod budget;
mod decision;
pub mod jupyter;
mod looks;
mod observation;
mod patrol;
mod prober;
#[cfg(test)]
mod properties;
pub mod run;
pub mod usage;

pub use budget::StopBudget;
pub use decision::{Cause, Decision, Facts, Limits, Phase, Recorded, Verdict, decide};
pub use looks::{Looks, SOON};
pub use observation::{Activity, Observation, Unknown};
pub use patrol::patrol;
pub use prober::{Lane, Prober, Target};
