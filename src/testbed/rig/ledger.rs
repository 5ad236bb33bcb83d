//! Who held which shard and who wrote what, by the API server's record and not the replicas' word.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use crate::inspect::{LeaseClaims, RingName};
use crate::shard_of;
use crate::testbed::error::Result;
use crate::testbed::{AuditEntry, ControlPlane, Requests, user};

/// One stored claim of a shard's holder, or the end of its claims.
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
    /// The shard count that `shard` goes by.
    count: u16,
}

/// A ring's Leases and its replicas' writes, from [`ControlPlane::ledger`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ledger {
    /// By shard, oldest first. A Lease that others delete ends no term: its holder is good for as long as it last wrote.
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

    /// The API server has waited for its body in vain, so there was nothing to store.
    pub fn had_no_body(&self) -> bool {
        let is_read_error = self.message.starts_with("read tcp") || self.message == "unexpected EOF";
        self.code == 500 && is_read_error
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
        let mut versions: Vec<_> = leases_in(&writes).filter(|(_, claims)| is_ring(&claims.ring)).collect();
        let lease_namespace = versions.first().map(|(entry, _)| entry.namespace.clone());
        // After a restore of etcd revisions are used again, so they give the order only between two restores.
        let restores = self.restores.lock();
        versions
            .sort_by_key(|(entry, it)| (restores.partition_point(|at| *at < entry.received), it.revision));
        let is_delete =
            |it: &&AuditEntry| it.resource == "leases" && it.verb.starts_with("delete") && it.succeeded();
        let deletes: Vec<_> = writes.iter().filter(is_delete).collect();
        let mut history = History::default();
        for (entry, claims) in versions {
            let holder = users.get(&*claims.holder).copied().unwrap_or(&claims.holder);
            let is_gone = |name: &str, claim: &Term| {
                let is_between = |at: &Timestamp| (claim.from..entry.answered).contains(at);
                deletes.iter().any(|it| (it.name == name || it.name.is_empty()) && is_between(&it.received))
                    || restores.iter().any(is_between)
            };
            history.take_in(entry, claims, holder, shards, is_gone);
        }
        let terms = history.terms;

        // The ring writes its Leases, its Events and access reviews without holding any shard.
        let is_the_rings = |it: &AuditEntry| {
            let is_its_event = it.resource == "events" && Some(&it.namespace) == lease_namespace.as_ref();
            it.tenure().is_none()
                && (it.resource == "leases" || is_its_event || it.resource.ends_with("reviews"))
        };
        let is_probe = |it: &AuditEntry| it.uri.contains(crate::gate::PROBE);
        writes.retain(|entry| entry.sender().is_some() && !is_the_rings(entry) && !is_probe(entry));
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

/// Works out the holders from the versions of a ring's Leases, in the order in which they were stored.
#[derive(Default)]
struct History {
    /// Each standing claim with the name of its Lease, oldest first. A claim holds if none before it overlaps it.
    claims: Vec<(String, Term)>,
    terms: BTreeMap<u16, Vec<Term>>,
}

impl Term {
    /// One hash gives a namespace's shard under any count, so two of those agree modulo any common divisor.
    fn overlaps(&self, other: &Self) -> bool {
        let mut divisors =
            (1..=self.count).filter(|&it| self.count.is_multiple_of(it) && other.count.is_multiple_of(it));
        divisors.all(|it| self.shard % it == other.shard % it)
    }
}

impl History {
    fn holding(&self) -> Vec<(String, Term)> {
        let holds = |(index, (_, claim)): &(usize, &(String, Term))| {
            self.claims[..*index].iter().all(|(_, it)| it.holder == claim.holder || !it.overlaps(claim))
        };
        self.claims.iter().enumerate().filter(holds).map(|(_, claim)| claim.clone()).collect()
    }

    fn take_in(
        &mut self,
        entry: &AuditEntry,
        version: &LeaseClaims,
        holder: &str,
        count: u16,
        is_gone: impl Fn(&str, &Term) -> bool,
    ) {
        let (before, lease, count) = (self.holding(), &entry.name, version.shard_count.unwrap_or(count));
        let (from, stored, duration) = (entry.received, entry.answered, version.permit);
        let term = |shard| Term { shard, holder: holder.to_owned(), from, stored, duration, count };
        // The claims on a Lease that has been deleted stand for as long as they said.
        self.claims.retain(|(name, it)| from < it.from + it.duration || !is_gone(name, it));
        let mut new = version.shards.clone();
        self.claims.retain_mut(|(name, claim)| {
            let is_renewed = name == lease && claim.holder == holder && new.remove(&claim.shard);
            if is_renewed {
                *claim = term(claim.shard);
            }
            is_renewed || name != lease
        });
        self.claims.extend(new.into_iter().map(|shard| (lease.clone(), term(shard))));

        let after = self.holding();
        let is_in = |all: &[(String, Term)], name: &String, shard| {
            all.iter().any(|(of, it)| of == name && it.shard == shard)
        };
        for (_, ended) in before.iter().filter(|(name, it)| !is_in(&after, name, it.shard)) {
            let end = Term { holder: String::new(), from, stored, ..ended.clone() };
            self.terms.entry(ended.shard).or_default().push(end);
        }
        for (_, held) in after.iter().filter(|(name, it)| name == lease || !is_in(&before, name, it.shard)) {
            let waited = from.duration_since(held.from).try_into().unwrap_or_default();
            let begun = Term { from, stored, duration: held.duration.saturating_sub(waited), ..held.clone() };
            self.terms.entry(held.shard).or_default().push(begun);
        }
    }
}

fn leases_in(writes: &[AuditEntry]) -> impl Iterator<Item = (&AuditEntry, &LeaseClaims)> {
    writes.iter().filter_map(|entry| Some((entry, entry.claims.as_deref()?)))
}

impl Ledger {
    /// Describes each write that arrived when its sender did not hold the shard or its permit had run out,
    /// or that was answered after another replica had the shard. The answer does not matter: the API
    /// server can store a write and still answer with an error. Only a dry run is never foreign, and a
    /// write whose body never came.
    ///
    /// A write's shard is that of the tenure which the gate names in its `User-Agent`. For a write that
    /// has not passed the gate, it is that of its target.
    pub fn foreign_writes(&self) -> Vec<String> {
        let real =
            self.writes.iter().filter(|write| !write.uri.contains("dryRun=All") && !write.had_no_body());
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
        let term = terms.rev().find(|term| term.from <= write.received);
        let is_senders = |it: &Term| Some(&*it.holder) == write.sender();
        let has_time_left = |it: &Term| write.received.duration_since(it.from).unsigned_abs() < it.duration;
        if !term.is_some_and(|it| is_senders(it) && has_time_left(it)) {
            return Some(format!("a write without the shard: {write:?}\nThe Lease: {term:?}"));
        }
        let is_rival =
            |it: &&Term| !it.holder.is_empty() && !is_senders(it) && term.is_some_and(|own| own.overlaps(it));
        let mut rivals = self.terms.values().flatten().filter(is_rival);
        let successor = rivals.find(|it| write.received < it.from && it.stored < write.answered)?;
        Some(format!("a write that outlasted the shard: {write:?}\nThe Lease: {successor:?}"))
    }
}
