//! Stops Notebooks that have been seen idle for too long.

mod culler;
mod judge;
mod limits;
mod record;
mod signals;

pub use culler::Culler;
pub use judge::{judge, reason, run_started};
pub use limits::{IDLE_TIME, resolve};
pub use record::{LAST_ACTIVITY, RECORD, Record};
pub use signals::{Reading, Signals, is_declared_other_than_jupyter};
