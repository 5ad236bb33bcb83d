//! What the scenarios are made of: a ring, work for it, and the audit log's account of both.

mod everyone;
mod fleet;
mod incident;
mod ledger;
mod moments;
mod work;

use std::time::{Duration, Instant};

pub use fleet::{Fleet, SHARDS, Scope, serving_rights};
pub use incident::Incident;
use jiff::Timestamp;
pub use ledger::{Ledger, sender};
pub use moments::*;
pub use work::{Chore, Work, notebook};

/// The lease period.
pub const L: Duration = secs(15);

/// Within this, `run` serves a change that a failed replica has missed. A round of work takes a moment to make.
pub const TAKEOVER: Duration = secs(3);

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// The audit log's time for an instant that has passed.
pub fn timestamp(instant: Instant) -> Timestamp {
    Timestamp::now() - instant.elapsed()
}

pub async fn sleep_until(time: Timestamp) {
    tokio::time::sleep(time.duration_since(Timestamp::now()).try_into().unwrap_or_default()).await;
}
