//! Every decision about who holds a shard, and the simulation that tests them. Nothing here does
//! I/O or reads a clock: answers and the time come in as arguments.

mod activity;
mod catch_up;
#[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "some of it is for `wrap` alone"))]
mod chain;
mod checks;
mod known_lease;
mod latency;
mod machine;
mod placement;
mod proof;
mod quiet;
mod reach;
mod record;
mod revision;
mod shard;
#[cfg(test)]
mod sim;
mod time;
mod timing;

#[cfg(feature = "cli")]
pub(crate) use self::activity::Activity;
pub(crate) use self::catch_up::{CatchUp, LATELY, LastWrite, LastWrites};
pub(crate) use self::chain::{Chain, Conclusion, Next, Presence, Tick, Verdict};
pub(crate) use self::checks::{Cause, Check, FailingWork, Fault, Report, Score, word_fault};
use self::known_lease::KnownLease;
pub(crate) use self::latency::{Gauge, LONGEST_REQUEST, Latency};
pub(crate) use self::machine::{
    CRASH_LOOP, CRASHES_FORGOTTEN_AFTER, FeedOrder, Health, LEAVE_TIMEOUT, LEAVE_WITHIN, Machine, Note,
    Orders, ShardHealth, Summary,
};
pub(crate) use self::proof::{Attempt, Ending, SECOND_LOOK, is_etcd_read_due};
pub(crate) use self::reach::{Extent, Reach, UNSHARDED};
pub(crate) use self::record::{
    Change, ConfigRecord, Experience, Holder, LeaseId, Location, MOST_STANDBYS, MemberRecord, Move, Offer,
    Operator, Outcome, Profile, Reason, RequestError, ShardRecord, Snapshot, StandbyState, Standing, Stored,
    Trial, Trouble, Version, Wait, Warmth, Write, identity_of,
};
pub(crate) use self::revision::{Revision, revision};
pub use self::shard::shard_of;
pub(crate) use self::shard::{MOST_SHARDS, Shard};
pub(crate) use self::time::{Moment, millis, secs};
pub(crate) use self::timing::{LEASE_PERIODS, LONGEST_LAG, SILENCE, Timing, whole_seconds};
