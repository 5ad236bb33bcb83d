//! What the machine's unit tests build their scenes from.

use std::sync::Arc;

use crate::clock::Moment;
use crate::lease::record::{MemberRecord, Profile, ShardRecord, Standing, Stored, Version};
use crate::lease::slot::Slot;
use crate::shard::Shard;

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
pub(super) fn seen_lease(record: ShardRecord, at: Moment) -> Slot<ShardRecord> {
    let version = Version { uid: "uid".into(), resource_version: "1".into() };
    let mut slot = Slot::absent(at);
    slot.observe(Some(&Stored { version, record: Arc::new(record) }), at, at);
    slot
}
