//! A slow API server, as logs, `/shards` and `status` all put it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::protocol::Timing;

/// How slow the API server is, and what that does to takeovers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Slowness {
    /// How long a read of the Leases takes; zero if under half a second.
    pub read_seconds: f64,
    /// The same for a write.
    pub write_seconds: f64,
    /// It keeps requests waiting: with 429s, in its queues, or for long LISTs.
    pub throttled: bool,
    /// The lease period now in force.
    pub lease_period_seconds: u64,
}

impl Slowness {
    pub(crate) fn of(timing: Timing) -> Self {
        Self {
            read_seconds: timing.latency.read().as_secs_f64(),
            write_seconds: timing.latency.write().as_secs_f64(),
            throttled: timing.latency.held_up,
            lease_period_seconds: timing.period_in_force().as_secs(),
        }
    }
}

impl fmt::Display for Slowness {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let takes = |what, seconds: f64| (seconds > 0.0).then(|| format!("{what} take {seconds} s"));
        let waits = self.throttled.then(|| "requests are kept waiting".to_owned());
        let parts = [takes("reads", self.read_seconds), takes("writes", self.write_seconds), waits];
        let parts = parts.into_iter().flatten().collect::<Vec<_>>().join(", ");
        write!(
            out,
            "the API server is slow: {parts}; the lease period in force is {} s",
            self.lease_period_seconds
        )
    }
}
