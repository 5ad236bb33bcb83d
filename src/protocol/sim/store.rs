//! The API server's Leases.

use std::sync::Arc;

use super::script::Time;
use crate::protocol::{
    LeaseId, Map, MemberRecord, Record, RequestError, Revision, Snapshot, Stored, Version, Write, identity_of,
};

#[derive(Default)]
pub(super) struct Store {
    pub(super) leases: Snapshot,
    /// Every change, and when it was made. The first has revision 1.
    pub(super) log: Vec<(Time, LeaseId, Option<Stored>)>,
}

impl Store {
    pub(super) fn apply(&mut self, write: &Write, now: Time) -> Result<Revision, RequestError> {
        if self.leases.leases.get(&write.id).map(|it| &it.version) != write.expected.as_ref() {
            return Err(RequestError::Conflict);
        }
        self.set(&write.id, write.record.clone(), now);
        Ok(if write.record.is_some() { self.leases.revision } else { 0 })
    }

    pub(super) fn set(&mut self, id: &LeaseId, record: Option<Record>, now: Time) {
        let Some(uid) = (self.leases.leases.remove(id).map(|it| it.version.uid))
            .or(record.as_ref().map(|_| format!("{now:?}").into()))
        else {
            return;
        };
        self.leases.revision += 1;
        let stored =
            record.map(|record| Stored { version: Version { uid, revision: self.leases.revision }, record });
        self.leases.leases.extend(stored.clone().map(|it| (id.clone(), it)));
        self.log.push((now, id.clone(), stored));
    }

    pub(super) fn as_of(&self, time: Time) -> Snapshot {
        let mut snapshot = Snapshot::default();
        for (_, id, stored) in self.log.iter().take_while(|(at, ..)| *at <= time) {
            snapshot.revision += 1;
            snapshot.leases.remove(id);
            snapshot.leases.extend(stored.clone().map(|it| (id.clone(), it)));
        }
        snapshot
    }

    pub(super) fn restore(&mut self, time: Time) {
        self.leases = self.as_of(time);
        self.log.truncate(self.leases.revision as usize);
    }

    pub(super) fn members(&self) -> impl Iterator<Item = &Arc<MemberRecord>> + Clone {
        self.leases
            .leases
            .values()
            .filter_map(|it| if let Record::Member(it) = &it.record { Some(it) } else { None })
    }

    pub(super) fn map(&self) -> Option<&Map> {
        let Record::Config(config) = &self.leases.leases.get(&LeaseId::Config)?.record else { return None };
        config.map.as_deref()
    }

    /// What `dogwatch drain` does.
    pub(super) fn set_draining(&mut self, identity: &str, draining: bool, now: Time) {
        for (id, Stored { record, .. }) in self.leases.leases.clone() {
            if let Record::Member(mut member) = record
                && identity_of(&member.holder) == identity
            {
                Arc::make_mut(&mut member).drain_requested = draining;
                self.set(&id, Some(Record::Member(member)), now);
            }
        }
    }
}
