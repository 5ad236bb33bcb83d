//! Every decision about who holds a shard, and the simulation that tests them. Nothing here does I/O or reads a
//! clock: answers and the time come in as arguments.
//!
//! [`safety`] keeps each shard to one writer, and [`policy`] decides who that should be. [`machine`] joins them.
//! [`chain`] and [`proof`] tell whether a feed works.

mod beats;
mod catch_up;
#[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "some of it is for `wrap` alone"))]
mod chain;
mod checks;
mod contact;
mod io;
mod latency;
mod machine;
#[cfg_attr(not(feature = "cli"), allow(dead_code, reason = "some of it is for `wrap` alone"))]
mod operator;
mod policy;
mod proof;
mod quiet;
mod reach;
mod record;
mod revision;
mod safety;
mod shard;
#[cfg(test)]
mod sim;
mod time;
mod timing;

pub(crate) use self::beats::Permits;
pub(crate) use self::catch_up::{CatchUp, LastWrites};
pub(crate) use self::chain::{Chain, Conclusion, Next, Presence, Tick, Verdict};
pub(crate) use self::checks::{Cause, Check, FailingWork, Fault, FeedId, Report, Score, Symptom, word_fault};
pub(crate) use self::io::*;
pub(crate) use self::latency::{LONGEST_REQUEST, Latency};
pub(crate) use self::machine::{LEAVE_WITHIN, Machine};
pub(crate) use self::operator::*;
pub(crate) use self::policy::probation::{CRASH_LOOP, CRASHES_FORGOTTEN_AFTER, FORGET_ROUTES_AFTER};
pub(crate) use self::proof::{Attempt, Ending, SECOND_LOOK, is_etcd_read_due};
pub(crate) use self::reach::{Extent, Reach, UNSHARDED};
pub(crate) use self::record::*;
pub(crate) use self::revision::{Revision, revision};
pub(crate) use self::safety::Write;
use self::safety::{Kernel, Role, View};
pub use self::shard::shard_of;
pub(crate) use self::shard::{MOST_SHARDS, Shard, hash_of};
use self::time::Clock;
pub(crate) use self::time::{Moment, millis, secs};
pub(crate) use self::timing::*;
