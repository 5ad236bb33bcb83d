//! Who held which shard and who wrote what, by the API server's record and not the replicas' word.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use super::{AuditEntry, ControlPlane, Requests, error::Result, user};
use crate::shard_of;

/// One stored version of a shard's Lease.
///
/// ```
/// use dogwatch::testbed::{Ledger, Term};
///
/// fn latest(ledger: &Ledger, shard: u16) -> Option<&Term> {
///     ledger.terms.get(&shard)?.last()
/// }
/// ```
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
    ///
    /// ```
    /// fn is_from_a(entry: &dogwatch::testbed::AuditEntry) -> bool {
    ///     entry.sender() == Some("a")
    /// }
    /// ```
    pub fn sender(&self) -> Option<&str> {
        self.user.strip_prefix("system:serviceaccount:")?.strip_prefix(user::NAMESPACE)?.strip_prefix(':')
    }

    /// The shard under whose tenure the gate says it was sent.
    fn tenure(&self) -> Option<u16> {
        self.user_agent.rsplit_once(" shard/")?.1.parse().ok()
    }

    fn is_about_a_lease(&self) -> bool {
        self.resource == "leases"
    }
}

impl ControlPlane {
    /// Reads the history of the ring `ring`, of `shards` shards, from the audit log. It needs
    /// [`audit_lease_bodies`](super::ControlPlaneBuilder::audit_lease_bodies).
    ///
    /// ```
    /// # fn check(plane: &dogwatch::testbed::ControlPlane) -> Result<(), dogwatch::testbed::Error> {
    /// assert_eq!(plane.ledger("my-operator", 12)?.foreign_writes(), [""; 0]);
    /// # Ok(()) }
    /// ```
    pub fn ledger(&self, ring: &str, shards: u16) -> Result<Ledger> {
        let mut writes = self.audit(Requests::writes())?;
        // A process is the first to write its own name.
        let claims = writes
            .iter()
            .rev()
            .filter_map(|it| it.lease_holder().filter(|it| !it.is_empty()).zip(it.sender()));
        let mut users = BTreeMap::new();
        users.extend(claims);
        let (mut terms, prefix) = (BTreeMap::<_, Vec<_>>::new(), format!("{ring}-shard-"));
        for term in writes.iter().filter_map(|entry| term(entry, &prefix, &users)) {
            terms.entry(term.shard).or_default().push(term);
        }
        let restores = self.restores.lock();
        let order = |term: &Term| (restores.partition_point(|at| *at < term.from), term.revision);
        terms.values_mut().for_each(|terms| terms.sort_by_key(order));

        let of_the_ring = writes.iter().find(|it| it.is_about_a_lease() && it.name.starts_with(&prefix));
        let lease_namespace = of_the_ring.map(|it| it.namespace.clone());
        let is_the_rings = |it: &AuditEntry| {
            let is_its_event = it.resource == "events" && Some(&it.namespace) == lease_namespace.as_ref();
            it.tenure().is_none()
                && (it.is_about_a_lease() || is_its_event || it.resource.ends_with("reviews"))
        };
        writes.retain(|entry| entry.sender().is_some() && !is_the_rings(entry));
        Ok(Ledger { terms, writes, shards })
    }
}

fn term(entry: &AuditEntry, prefix: &str, users: &BTreeMap<&str, &str>) -> Option<Term> {
    let (holder, lease) = (entry.lease_holder()?, entry.response_object.as_ref()?);
    Some(Term {
        shard: lease["metadata"]["name"].as_str()?.strip_prefix(prefix)?.parse().ok()?,
        holder: users.get(holder).copied().unwrap_or(holder).to_owned(),
        from: entry.received,
        stored: entry.answered,
        duration: Duration::from_secs(lease["spec"]["leaseDurationSeconds"].as_u64().unwrap_or(0)),
        revision: lease["metadata"]["resourceVersion"].as_str()?.parse().ok()?,
    })
}

impl Ledger {
    /// Describes each write that arrived when its shard's Lease did not name its sender or had run out,
    /// or that succeeded after another replica had the shard.
    ///
    /// A write's shard is that of the tenure which the gate names in its `User-Agent`. For a write that
    /// has not passed the gate, it is that of its target.
    pub fn foreign_writes(&self) -> Vec<String> {
        self.writes.iter().filter_map(|write| self.objection(write)).collect()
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
        let mut rivals = terms.filter(|it| write.succeeded() && !it.holder.is_empty() && !is_senders(it));
        let successor = rivals.find(|it| write.received < it.from && it.stored < write.answered)?;
        Some(format!("a write that outlasted the shard: {write:?}\nThe Lease: {successor:?}"))
    }
}
