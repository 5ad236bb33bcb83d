//! Agreeing on the shard count, through the ring's config Lease.

use std::sync::Arc;

use super::io::{Note, Step};
use crate::protocol::{
    Change, ConfigRecord, KnownLease, LONGEST_REQUEST, LeaseId, Moment, Outcome, RequestError, Snapshot,
    Timing, Write,
};

#[derive(Debug)]
pub(super) struct Founding {
    asked_for: u16,
    lease: Option<KnownLease<ConfigRecord>>,
    /// Whether any Lease of this ring has been seen.
    ring_exists: bool,
    agreed: Option<u16>,
    founded_at: Option<Moment>,
    complained: bool,
}

pub(super) enum Count {
    Unknown,
    Agreed(u16),
    /// The stored count is no longer the one that this replica has been working with.
    Changed(u16),
}

impl Founding {
    pub(super) fn new(asked_for: u16) -> Self {
        Self { asked_for, lease: None, ring_exists: false, agreed: None, founded_at: None, complained: false }
    }

    pub(super) fn observe(&mut self, snapshot: &Snapshot, sent: Moment, now: Moment) {
        self.ring_exists |=
            snapshot.config.is_some() || !snapshot.shards.is_empty() || !snapshot.members.is_empty();
        self.lease.get_or_insert(KnownLease::absent(now)).observe(snapshot.config.as_ref(), sent, now);
    }

    pub(super) fn answer(&mut self, sent: Moment, answer: Result<Outcome, RequestError>, now: Moment) {
        let applied = self.lease.as_mut().is_some_and(|lease| lease.answer(sent, answer, now, now));
        if applied && !self.ring_exists {
            self.founded_at = Some(now);
        }
        self.ring_exists |= applied;
    }

    /// When this replica created the ring. Only it knows that a missing shard Lease is not a
    /// deleted one with a holder still at work.
    pub(super) fn founded_at(&self) -> Option<Moment> {
        self.founded_at
    }

    pub(super) fn awaits_poll(&self) -> bool {
        self.lease.as_ref().is_some_and(KnownLease::awaits_poll)
    }

    pub(super) fn step(&mut self, now: Moment, timing: Timing, step: &mut Step) -> Count {
        let Some(lease) = &mut self.lease else { return Count::Unknown };
        match (lease.record().and_then(|record| record.shards), self.agreed) {
            (Some(stored), Some(agreed)) if stored != agreed => return Count::Changed(stored),
            (Some(stored), None) => {
                self.agreed = Some(stored);
                step.notes.push(Note::Joined { shards: stored, asked_for: self.asked_for });
            }
            (Some(_), Some(_)) => {}
            (None, agreed) => {
                // A newcomer leaves a lost count to be restored by those who know it.
                let must_wait =
                    agreed.is_none() && self.ring_exists && now.since(lease.since()) < timing.period;
                if must_wait && !std::mem::replace(&mut self.complained, true) {
                    step.notes.push(Note::ConfigUnreadable);
                }
                if !must_wait && lease.is_writable(now) {
                    let record = Arc::new(ConfigRecord { shards: Some(agreed.unwrap_or(self.asked_for)) });
                    let expected = lease.send(Some(Arc::clone(&record)), now);
                    let write = Write { id: LeaseId::Config, expected, change: Change::Config(record) };
                    step.writes.push((write, lease.wait(timing.write_timeout(), LONGEST_REQUEST)));
                }
            }
        }
        self.agreed.map_or(Count::Unknown, Count::Agreed)
    }
}
