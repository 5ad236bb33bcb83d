//! Every decision about who holds a shard, and the simulation that tests them. Nothing here does
//! I/O or reads a clock: answers and the time come in as arguments.

pub(crate) mod checks;
mod known_lease;
pub(crate) mod latency;
pub(crate) mod machine;
pub(crate) mod overdue;
mod placement;
pub(crate) mod proof;
pub(crate) mod record;
pub(crate) mod shard;
#[cfg(test)]
mod sim;
pub(crate) mod time;
pub(crate) mod timing;
