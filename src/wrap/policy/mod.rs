//! Where the operator runs, and with which shards, by what the ring has learnt about it. Pure.

mod culprits;
mod rollout;
mod standby;

pub(super) use self::culprits::Culprits;
pub(super) use self::rollout::Rollout;
pub(super) use self::standby::{Standbys, Waiting};
