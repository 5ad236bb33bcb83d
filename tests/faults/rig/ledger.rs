//! Who held which shard and who wrote what, by the API server's record and not the replicas' word.

use std::{collections::BTreeMap, time::Duration};

use dogwatch::{
    shard_of,
    testbed::{AuditEntry, ControlPlane, Requests},
};
use jiff::Timestamp;

use super::{SHARDS, secs};
use crate::common::LEASE_NAMESPACE;

/// One stored version of a shard's Lease.
#[derive(Clone, Debug)]
pub struct Term {
    pub shard: u16,
    /// The user that the holding process runs as, which is its identity unless two share one. Or empty.
    pub holder: String,
    pub from: Timestamp,
    /// By when it was certainly stored.
    stored: Timestamp,
    pub duration: Duration,
    revision: u64,
}

pub struct Ledger {
    /// By shard, oldest first.
    terms: BTreeMap<u16, Vec<Term>>,
    /// Every write that a replica sent to users' namespaces, accepted or not.
    pub writes: Vec<AuditEntry>,
}

/// The identity of the replica that sent a request, if one did.
pub fn sender(entry: &AuditEntry) -> Option<&str> {
    entry.user.strip_prefix("system:serviceaccount:testbed:")
}

/// A deleted Lease ends no term: its holder is good for as long as it last wrote.
fn term(entry: &AuditEntry, users: &BTreeMap<&str, &str>) -> Option<Term> {
    let (holder, lease) = (entry.lease_holder()?, entry.response_object.as_ref()?);
    Some(Term {
        shard: lease["metadata"]["name"].as_str()?.strip_prefix("dogwatch-shard-")?.parse().unwrap(),
        holder: users.get(holder).copied().unwrap_or(holder).to_owned(),
        from: entry.received,
        stored: entry.answered,
        duration: secs(lease["spec"]["leaseDurationSeconds"].as_u64().unwrap_or(0)),
        revision: lease["metadata"]["resourceVersion"].as_str()?.parse().unwrap(),
    })
}

impl Ledger {
    /// `restores` are the times at which etcd's revision went back.
    pub fn read(plane: &ControlPlane, restores: &[Timestamp]) -> Self {
        let mut writes = plane.audit(Requests::writes()).unwrap();
        // A process is the first to write its own name.
        let claims = writes
            .iter()
            .rev()
            .filter_map(|it| it.lease_holder().filter(|it| !it.is_empty()).zip(sender(it)));
        let mut users = BTreeMap::new();
        users.extend(claims);
        let mut terms = BTreeMap::<_, Vec<_>>::new();
        for term in writes.iter().filter_map(|entry| term(entry, &users)) {
            terms.entry(term.shard).or_default().push(term);
        }
        let order = |term: &Term| (restores.partition_point(|at| *at < term.from), term.revision);
        terms.values_mut().for_each(|terms| terms.sort_by_key(order));
        writes.retain(|entry| {
            sender(entry).is_some()
                && entry.namespace != LEASE_NAMESPACE
                && entry.resource != "selfsubjectaccessreviews"
        });
        Self { terms, writes }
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

    /// Every write arrived while its shard's Lease named its sender and had not run out. If it
    /// succeeded, it did so before another replica had the shard.
    pub fn assert_single_writer(&self) {
        assert!(!self.writes.is_empty(), "the audit log shows no write by a replica");
        for write in &self.writes {
            let terms = self.terms.get(&shard_of(&write.namespace, SHARDS)).into_iter().flatten();
            let term = terms.clone().rev().find(|term| term.from <= write.received);
            let is_held =
                |it: &Term| Some(&*it.holder) == sender(write) && write.received < it.from + it.duration;
            assert!(term.is_some_and(is_held), "a write without the shard: {write:?}\nThe Lease: {term:?}");
            let is_rival = |it: &&Term| !it.holder.is_empty() && Some(&*it.holder) != sender(write);
            let successor =
                terms.filter(is_rival).find(|it| write.received < it.from && it.stored < write.answered);
            assert!(
                successor.is_none() || !write.succeeded(),
                "a write that outlasted the shard: {write:?}\nThe Lease: {successor:?}"
            );
        }
    }

    pub fn assert_no_writes_since(&self, time: Timestamp) {
        let writes: Vec<_> = self.writes.iter().filter(|write| write.received >= time).collect();
        assert!(writes.is_empty(), "nothing changed, yet these were sent: {writes:#?}");
    }

    pub fn assert_no_hand_over_since(&self, time: Timestamp) {
        let changes: Vec<_> = self.changes().filter(|term| term.from >= time).collect();
        assert!(changes.is_empty(), "Leases changed hands after {time}: {changes:#?}");
    }

    /// Every Lease was renewed before it ran out.
    pub fn assert_no_lapse_since(&self, time: Timestamp) {
        for (old, new) in self.successions().filter(|(_, new)| new.from >= time) {
            assert!(new.from < old.from + old.duration, "a Lease ran out between {old:?} and {new:?}");
        }
        for last in self.terms.values().filter_map(|terms| terms.last()).filter(|it| !it.holder.is_empty()) {
            assert!(Timestamp::now() < last.from + last.duration, "a Lease has run out: {last:?}");
        }
    }
}
