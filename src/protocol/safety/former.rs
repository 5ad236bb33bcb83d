//! The hand-over from and to replicas of format 1, which know nothing of claims. They hold a Lease for each shard.
//!
//! While any Lease of theirs exists, nothing is held here. So they serve for as long as one of them lives, and once
//! they are gone their Leases are deleted. One that comes later finds no shard's Lease, and waits a lease period
//! before it makes one. Its member Lease appears at once, so every permit here has ended by then.

use super::{Kernel, Write};
use crate::protocol::{Clock, FormerShard, LeaseId, Record};

impl Kernel {
    /// Deletes their Leases once they are gone. If one has come back, opens the shards for it, to spare it the wait.
    pub(crate) fn see_to_former_ring(&self, clock: &Clock) -> Vec<Write> {
        let leases = self.view.former_leases();
        if leases.clone().next().is_none() {
            return Vec::new();
        }
        let shards = (0..self.profile.count).map(LeaseId::FormerShard);
        let missing: Vec<_> = shards.filter(|id| self.view.version(id).is_none()).collect();
        let is_over = leases.clone().all(|(_, known)| match &known.stored.record {
            Record::FormerShard(shard) => clock.has_come(known.since + shard.duration),
            // The shards' Leases say how long it may work, and deleting them stops it. If someone else has deleted
            // one, only the member's own Lease says that.
            Record::Member(member) if missing.is_empty() => {
                clock.has_come(known.since + member.duration * 2 / 3)
            }
            Record::Member(member) => clock.has_come(known.since + member.duration),
            _ => true,
        });
        if is_over {
            return leases.map(|(id, _)| self.write(id.clone(), None)).collect();
        }

        let has_claims = self.view.members().any(|(_, member, _)| member.claims().next().is_some());
        let may_open = self.view.is_former_idle && !has_claims && !self.view.is_haunted(clock);
        let opened = missing.into_iter().filter(|_| may_open);
        opened.map(|id| self.write(id, Some(Record::FormerShard(FormerShard::default())))).collect()
    }
}
