//! Questions that the tests ask of the audit log's record of Leases and writes.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use dogwatch::shard_of;
use dogwatch::testbed::{self, AuditEntry, ControlPlane, Term};
use jiff::Timestamp;

use super::SHARDS;

pub struct Ledger(testbed::Ledger);

impl Deref for Ledger {
    type Target = testbed::Ledger;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Ledger {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// The identity of the replica that sent a request, if one did.
pub fn sender(entry: &AuditEntry) -> Option<&str> {
    entry.sender()
}

impl Ledger {
    pub fn read(plane: &ControlPlane) -> Self {
        Self(plane.ledger("dogwatch", SHARDS).unwrap())
    }

    pub fn latest(&self, shard: u16) -> Option<&Term> {
        self.terms.get(&shard)?.last()
    }

    pub fn holder(&self, shard: u16) -> Option<&str> {
        Some(&self.latest(shard)?.holder)
    }

    pub fn shards_of(&self, identity: &str) -> Vec<u16> {
        (0..SHARDS).filter(|&shard| self.holder(shard) == Some(identity)).collect()
    }

    /// Each version of a Lease with the one before it.
    fn successions(&self) -> impl Iterator<Item = (&Term, &Term)> {
        self.terms.values().flat_map(|terms| terms.iter().zip(terms.iter().skip(1)))
    }

    /// Releases and acquisitions.
    fn changes(&self) -> impl Iterator<Item = &Term> {
        self.successions().filter(|(old, new)| old.holder != new.holder).map(|(_, new)| new)
    }

    /// The shards that were acquired since `time`, once for each acquisition.
    pub fn moves_since(&self, time: Timestamp) -> Vec<u16> {
        self.changes().filter(|it| it.from >= time && !it.holder.is_empty()).map(|it| it.shard).collect()
    }

    /// When a shard was first acquired since `time`.
    pub fn acquired_since(&self, shard: u16, time: Timestamp) -> Option<Timestamp> {
        self.changes()
            .find(|it| it.shard == shard && it.from >= time && !it.holder.is_empty())
            .map(|it| it.from)
    }

    /// The longest that the API server took for one of the replicas' writes that came between two times.
    pub fn slowest_write(&self, from: Timestamp, to: Timestamp) -> Duration {
        let writes = self.writes.iter().filter(|it| (from..=to).contains(&it.received));
        writes.map(|it| it.answered.duration_since(it.received).unsigned_abs()).max().unwrap_or_default()
    }

    pub fn history(&self) -> String {
        let mut changes: Vec<_> = self.changes().collect();
        changes.sort_by_key(|term| term.from);
        changes.iter().map(|it| format!("{} shard {} -> {:?}\n", it.from, it.shard, it.holder)).collect()
    }

    /// The replicas' writes between two times and the Leases that they rested on, to tell a late one from a slow server.
    pub fn timeline(&self, from: Timestamp, to: Timestamp) -> String {
        let line = |it: &AuditEntry| {
            let [sent, answered] = [it.received, it.answered].map(|at| at.duration_since(from).as_secs_f64());
            let AuditEntry { verb, resource, namespace, name, code, .. } = it;
            let sender = sender(it).unwrap();
            format!("{sent:.2} to {answered:.2} s: {sender}: {verb} {resource} {namespace}/{name}: {code}\n")
        };
        let renewal = |it: &Term| {
            let [sent, stored] = [it.from, it.stored].map(|at| at.duration_since(from).as_secs_f64());
            format!("{sent:.2} to {stored:.2} s: {}: shard {} for {:?}\n", it.holder, it.shard, it.duration)
        };
        let terms = self.terms.values().flatten().filter(|it| (from - super::L..=to).contains(&it.from));
        let writes = self.writes.iter().filter(|it| (from..=to).contains(&it.received));
        writes.map(line).chain(terms.map(renewal)).collect()
    }

    /// A write is judged by the tenure that it claims, so none may claim that of another namespace's shard.
    pub fn assert_own_tenures(&self) {
        for write in &self.writes {
            let claimed = write.user_agent.rsplit_once(" shard/").map(|(_, shard)| shard.parse().unwrap());
            assert!(claimed.is_none_or(|it: u16| it == shard_of(&write.namespace, SHARDS)), "{write:?}");
        }
    }

    pub fn assert_no_writes_since(&self, time: Timestamp) {
        // A replica that wakes from a pause may still send a head, and then withholds the body.
        let writes: Vec<_> =
            self.writes.iter().filter(|it| it.received >= time && !it.had_no_body()).collect();
        assert!(writes.is_empty(), "nothing changed, yet these were sent: {writes:#?}");
    }

    pub fn assert_no_hand_over_since(&self, time: Timestamp) {
        let changes: Vec<_> = self.changes().filter(|term| term.from >= time).collect();
        assert!(changes.is_empty(), "Leases changed hands after {time}: {changes:#?}");
    }
}
