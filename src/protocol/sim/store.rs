//! The API server's Leases.

use std::sync::Arc;

use crate::protocol::{Change, LeaseId, Outcome, Snapshot, Stored, Version, Write};

#[derive(Default)]
pub(super) struct Store {
    pub(super) leases: Snapshot,
    revision: u64,
    /// Sabotage: every write wins.
    pub(super) ignores_versions: bool,
}

impl Store {
    pub(super) fn apply(&mut self, write: &Write) -> Outcome {
        let current = match &write.id {
            LeaseId::Config => self.leases.config.as_ref().map(|it| &it.version),
            LeaseId::Shard(shard) => self.leases.shards.get(shard).map(|it| &it.version),
            LeaseId::Member(identity) => self.leases.members.get(identity).map(|it| &it.version),
        };
        if current != write.expected.as_ref() && !self.ignores_versions {
            return Outcome::Conflict;
        }
        self.revision += 1;
        self.leases.revision = self.revision;
        let resource_version: Arc<str> = self.revision.to_string().into();
        let uid = Arc::clone(current.map_or(&resource_version, |current| &current.uid));
        let version = Version { uid, resource_version };
        let written = Outcome::Written(version.clone());
        match (&write.id, write.change.clone()) {
            (_, Change::Config(record)) => self.leases.config = Some(Stored { version, record }),
            (&LeaseId::Shard(shard), Change::Shard(record)) => {
                _ = self.leases.shards.insert(shard, Stored { version, record })
            }
            (LeaseId::Member(identity), Change::Member(record)) => {
                self.leases.members.insert(identity.clone(), Stored { version, record });
            }
            (id, _) => {
                self.delete(id);
                return Outcome::Deleted;
            }
        }
        written
    }

    pub(super) fn delete(&mut self, id: &LeaseId) {
        match id {
            LeaseId::Config => self.leases.config = None,
            LeaseId::Shard(shard) => _ = self.leases.shards.remove(shard),
            LeaseId::Member(identity) => _ = self.leases.members.remove(identity),
        }
    }

    /// What `dogwatch drain` does.
    pub(super) fn set_draining(&mut self, identity: &str, draining: bool) {
        let Some(Stored { version, mut record }) = self.leases.members.get(identity).cloned() else { return };
        Arc::make_mut(&mut record).drain_requested = draining;
        self.apply(&Write {
            id: LeaseId::Member(identity.into()),
            expected: Some(version),
            change: Change::Member(record),
        });
    }
}
