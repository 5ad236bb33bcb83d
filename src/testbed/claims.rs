//! A Lease of a ring, as the audit log has it.

use kube::ResourceExt;
use serde::Deserialize;

use crate::inspect::RingName;
use crate::lease::{format, listing::Listed};
use crate::protocol::secs;

/// What one stored version of a Lease says of its ring. The testbed reads a ring's history from these.
#[derive(Debug)]
pub(crate) struct LeaseClaims {
    pub(crate) ring: RingName,
    pub(crate) revision: u64,
    pub(crate) shard_count: Option<u16>,
    /// Each shard that it decides, with the process that holds it (empty for none) and for how long.
    pub(crate) shards: Vec<(u16, String, std::time::Duration)>,
}

impl LeaseClaims {
    /// `None` for anything but a Lease of a ring.
    pub(crate) fn of(object: &serde_json::Value) -> Option<Self> {
        let Listed { lease, .. } = Listed::deserialize(object).ok()?;
        let ring = RingName { namespace: lease.namespace()?, name: format::ring_of(&lease)?.to_owned() };
        let revision = lease.resource_version()?.parse().ok()?;
        let snapshot = format::decode(&ring.name, &[lease], secs(15));
        let shards = snapshot.shards.iter().map(|(&shard, stored)| {
            (shard, stored.record.holder.as_deref().unwrap_or_default().to_owned(), stored.record.duration)
        });
        let shard_count = snapshot.config.as_ref().and_then(|config| config.record.shards);
        Some(Self { ring, revision, shard_count, shards: shards.collect() })
    }
}
