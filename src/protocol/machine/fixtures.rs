//! What the machine's unit tests build their rings from.

use std::sync::Arc;

use crate::protocol::{
    KnownLease, MemberRecord, Moment, Profile, Shard, ShardRecord, Standing, Stored, Version,
};

/// A member that can serve the first `shards` shards.
pub(super) fn eligible_member(holder: &str, shards: Shard) -> MemberRecord {
    MemberRecord {
        holder: holder.into(),
        profile: Arc::new(Profile { shards: (0..shards).collect(), ..Profile::default() }),
        standing: Standing { eligible: true, ..Standing::default() },
        ..MemberRecord::default()
    }
}

/// A shard's Lease, first seen `at`.
pub(super) fn seen_lease(record: ShardRecord, at: Moment) -> KnownLease<ShardRecord> {
    let version = Version { uid: "uid".into(), resource_version: "1".into() };
    let mut lease = KnownLease::absent(at);
    lease.observe(Some(&Stored { version, record: Arc::new(record) }), at, at);
    lease
}
