//! Who held which shard and who wrote what, by the API server's record and not the replicas' word.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use crate::inspect::{LeaseClaims, RingName};
use crate::shard_of;
use crate::testbed::{AuditEntry, ControlPlane, Requests, error::Result, user};

/// One stored version of a shard's Lease.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Term {
    /// The shard.
    pub shard: u16,
    /// The [user](ControlPlane::user) that the holding process runs as. Empty if there is no holder.
    pub holder: String,
    /// When the API server received it.
    pub from: Timestamp,
    /// By when it was certainly stored.
    pub stored: Timestamp,
    /// How long it is good for.
    pub duration: Duration,
    revision: u64,
}

/// A ring's Leases and its replicas' writes, from [`ControlPlane::ledger`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ledger {
    /// By shard, oldest first. A deleted Lease ends no term: its holder is good for as long as it last wrote.
    pub terms: BTreeMap<u16, Vec<Term>>,
    /// Every write that a [user](ControlPlane::user) sent, accepted or not, apart from the ring's own.
    pub writes: Vec<AuditEntry>,
    shards: u16,
}

impl AuditEntry {
    /// The name of the [user](ControlPlane::user) that sent it, if one did.
    pub fn sender(&self) -> Option<&str> {
        self.user.strip_prefix("system:serviceaccount:")?.strip_prefix(user::NAMESPACE)?.strip_prefix(':')
    }

    /// The shard under whose tenure the gate says it was sent.
    fn tenure(&self) -> Option<u16> {
        self.user_agent.rsplit_once(" shard/")?.1.parse().ok()
    }
}

impl ControlPlane {
    /// Reads the history of the ring `ring`, of `shards` shards, from the audit log. It needs
    /// [`audit_lease_bodies`](crate::testbed::ControlPlaneBuilder::audit_lease_bodies).
    pub fn ledger(&self, ring: &str, shards: u16) -> Result<Ledger> {
        Ok(self.ledger_of(self.audit(Requests::writes())?, |it| it.name == ring, shards))
    }

    fn ledger_of(
        &self,
        mut writes: Vec<AuditEntry>,
        is_ring: impl Fn(&RingName) -> bool,
        shards: u16,
    ) -> Ledger {
        // A Lease names a process, and the audit log names users. A process is the first to write its own name.
        let mut users = BTreeMap::new();
        for (holder, user) in writes.iter().filter_map(|it| it.lease_holder().zip(it.sender())) {
            users.entry(holder).or_insert(if holder.is_empty() { "" } else { user });
        }
        let (mut terms, mut lease_namespace) = (BTreeMap::<_, Vec<_>>::new(), None);
        for (entry, claims) in leases_in(&writes).filter(|(_, claims)| is_ring(&claims.ring)) {
            lease_namespace = Some(entry.namespace.clone());
            for (shard, holder, duration) in claims.shards.iter().cloned() {
                let holder = users.get(&*holder).map_or(holder.clone(), |&user| user.to_owned());
                let (from, stored, revision) = (entry.received, entry.answered, claims.revision);
                terms.entry(shard).or_default().push(Term {
                    shard,
                    holder,
                    from,
                    stored,
                    duration,
                    revision,
                });
            }
        }
        // After a restore of etcd revisions are used again, so they give the order only between two restores.
        let restores = self.restores.lock();
        let order = |term: &Term| (restores.partition_point(|at| *at < term.from), term.revision);
        terms.values_mut().for_each(|terms| terms.sort_by_key(order));

        // The ring writes its Leases, its Events and access reviews without holding any shard.
        let is_the_rings = |it: &AuditEntry| {
            let is_its_event = it.resource == "events" && Some(&it.namespace) == lease_namespace.as_ref();
            it.tenure().is_none()
                && (it.resource == "leases" || is_its_event || it.resource.ends_with("reviews"))
        };
        writes.retain(|entry| entry.sender().is_some() && !is_the_rings(entry));
        Ledger { terms, writes, shards }
    }

    /// Each ring that has been founded here.
    pub(in crate::testbed) fn rings(&self) -> Result<BTreeMap<RingName, SeenRing>> {
        let mut rings = BTreeMap::<_, SeenRing>::new();
        for (entry, claims) in leases_in(&self.audit(Requests::writes().resource("leases"))?) {
            let ring = rings.entry(claims.ring.clone()).or_default();
            ring.shards = claims.shard_count.unwrap_or(ring.shards);
            ring.users.extend(entry.sender().map(str::to_owned));
        }
        rings.retain(|_, ring| ring.shards > 0);
        Ok(rings)
    }

    /// The foreign writes of every ring here. A user that has joined no ring, such as an operator that a
    /// ring replaces, is judged only by the writes that it has sent through a gate.
    pub(in crate::testbed) fn foreign_writes(&self) -> Result<Vec<String>> {
        let (rings, mut foreign) = (self.rings()?, Vec::new());
        for (name, ring) in &rings {
            let mut ledger = self.ledger_of(self.audit(Requests::writes())?, |it| it == name, ring.shards);
            ledger.writes.retain(|write| {
                let is_in = |ring: &SeenRing| write.sender().is_some_and(|user| ring.users.contains(user));
                is_in(ring) || (write.tenure().is_some() && !rings.values().any(is_in))
            });
            foreign.extend(ledger.foreign_writes());
        }
        Ok(foreign)
    }
}

/// A ring as the audit log shows it.
#[derive(Default)]
pub(in crate::testbed) struct SeenRing {
    shards: u16,
    /// Those who have written its Leases.
    pub(in crate::testbed) users: BTreeSet<String>,
}

fn leases_in(writes: &[AuditEntry]) -> impl Iterator<Item = (&AuditEntry, &LeaseClaims)> {
    writes.iter().filter_map(|entry| Some((entry, entry.claims.as_deref()?)))
}

impl Ledger {
    /// Describes each write that arrived when its shard's Lease did not name its sender or had run out,
    /// or that was answered after another replica had the shard. The answer does not matter: the API
    /// server can store a write and still answer with an error. Only a dry run is never foreign.
    ///
    /// A write's shard is that of the tenure which the gate names in its `User-Agent`. For a write that
    /// has not passed the gate, it is that of its target.
    pub fn foreign_writes(&self) -> Vec<String> {
        let real = self.writes.iter().filter(|write| !write.uri.contains("dryRun=All"));
        real.filter_map(|write| self.objection(write)).collect()
    }

    /// Panics if a write is [foreign](Self::foreign_writes), or if there is no write to judge.
    #[track_caller]
    pub fn assert_single_writer(&self) {
        assert!(!self.writes.is_empty(), "the audit log shows no write by a replica");
        let foreign = self.foreign_writes();
        assert!(foreign.is_empty(), "{}", foreign.join("\n"));
    }

    fn objection(&self, write: &AuditEntry) -> Option<String> {
        let home = if write.namespace.is_empty() { &write.name } else { &write.namespace };
        let shard = write.tenure().unwrap_or_else(|| shard_of(home, self.shards));
        let terms = self.terms.get(&shard).into_iter().flatten();
        let term = terms.clone().rev().find(|term| term.from <= write.received);
        let is_senders = |it: &Term| Some(&*it.holder) == write.sender();
        let has_time_left = |it: &Term| write.received.duration_since(it.from).unsigned_abs() < it.duration;
        if !term.is_some_and(|it| is_senders(it) && has_time_left(it)) {
            return Some(format!("a write without the shard: {write:?}\nThe Lease: {term:?}"));
        }
        let mut rivals = terms.filter(|it| !it.holder.is_empty() && !is_senders(it));
        let successor = rivals.find(|it| write.received < it.from && it.stored < write.answered)?;
        Some(format!("a write that outlasted the shard: {write:?}\nThe Lease: {successor:?}"))
    }
}
