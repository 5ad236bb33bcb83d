//! The seam between a ring and what it shares out.

use std::sync::Arc;

use crate::observe::WorkStatus;
use crate::protocol::{CatchUp, Health, MemberRecord, Moment, Orders, Profile, Shard};

/// What a replica does for its shards. Every call is made on the task that beats, so
/// none may wait, or do anything that grows with a shard. Dropping it ends its watches.
pub(crate) trait Work: Send {
    /// Fills in what it is made of. Where members differ, a shard goes to one that has it all.
    fn describe(&self, profile: &mut Profile);

    /// Keeps exactly the shards of `orders` ready to be served, and tries its probes. The ring's shard count may have
    /// changed since the last call, but only while no shard was held.
    fn warm(&mut self, orders: &Orders);

    /// The shard has been acquired, and its gate is about to open. Nothing is to be done there on a
    /// view that does not meet `catch_up`.
    fn catch_up(&mut self, shard: Shard, catch_up: &Arc<CatchUp>);

    /// A tenure has begun.
    fn serve(&mut self, shard: Shard);

    /// A tenure has ended. The gate is shut already.
    fn stop(&mut self, shard: Shard);

    /// The shard is being handed over, or has gone to another holder. A tenure that ends without this has
    /// only lapsed, and if the next one begins without [`catch_up`](Self::catch_up), nobody else has held the shard.
    fn give_up(&mut self, _: Shard, _is_planned: bool) {}

    /// Whether nothing is served any more, so that a replica which leaves gains nothing by keeping its shards.
    fn has_stopped(&self) -> bool {
        false
    }

    /// What the other live members have published. It comes before each [`report`](Self::report).
    fn hear(&mut self, _others: &[Arc<MemberRecord>]) {}

    /// Adds its reports to each shard in `health`, and those on the probes that it can run.
    fn report(&mut self, orders: &Orders, health: &mut Health, now: Moment);

    /// The API server is back after an outage, in which a watch may have missed something.
    fn audit_caches(&mut self);

    /// etcd has been restored: whatever was read before may never have happened.
    fn distrust_caches(&mut self);

    /// What the admin routes may ask of it meanwhile.
    fn status(&self) -> Box<dyn WorkStatus>;
}
