//! What a ring is told before it starts, and how to read your own settings by the same rules.

pub mod typed;
pub mod typos;
mod variables;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::Error;
use crate::objects::names::{is_label, is_subdomain};
use crate::protocol::{LEASE_PERIODS, Location, MOST_SHARDS, MOST_STANDBYS, Permits, SHORT_PERMIT, secs};

/// How to join a ring. [`Ring::new`](crate::Ring::new) checks the values.
///
/// ```
/// use std::time::Duration;
///
/// let settings = dogwatch::Settings::new("my-operator")
///     .namespaces(["team-a", "team-b"])
///     .lease_duration(Duration::from_secs(30));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Settings {
    pub(crate) ring: String,
    pub(crate) identity: String,
    pub(crate) lease_namespace: Option<String>,
    /// Set if it was asked for, and not merely the default.
    pub(crate) shards: Option<u16>,
    permit: Option<Duration>,
    is_permit_on_demand: bool,
    pub(crate) lease_duration: Duration,
    pub(crate) namespaces: Vec<String>,
    pub(crate) namespace_selector: Option<String>,
    pub(crate) predecessor: Option<(String, String)>,
    pub(crate) audit_period: Duration,
    pub(crate) standbys: u8,
    pub(crate) location: Location,
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) admin_addr: SocketAddr,
}

impl Settings {
    /// The defaults for the ring of this name. The name starts the names of its Leases, and is the
    /// default field manager of its writes.
    pub fn new(ring: impl Into<String>) -> Self {
        Self {
            ring: ring.into(),
            identity: host_name(),
            lease_namespace: None,
            shards: None,
            permit: None,
            is_permit_on_demand: false,
            lease_duration: secs(15),
            namespaces: Vec::new(),
            namespace_selector: None,
            predecessor: None,
            audit_period: secs(300),
            standbys: 1,
            location: Location::default(),
            state_dir: None,
            admin_addr: ([0, 0, 0, 0], 8080).into(),
        }
    }

    /// This replica's name, unique in the ring. Default: the host name, which in a pod is the pod's.
    pub fn identity(self, identity: impl Into<String>) -> Self {
        Self { identity: identity.into(), ..self }
    }

    /// Where the ring's Leases live. Default: the client's default namespace, which in a pod is the
    /// pod's.
    pub fn lease_namespace(self, namespace: impl Into<String>) -> Self {
        Self { lease_namespace: Some(namespace.into()), ..self }
    }

    /// How many shards the ring is to have, from 1 to 256. A ring that exists changes to this count while it serves,
    /// once all its live replicas ask for it. Default: 12 for a new ring, and an existing one keeps its count.
    pub fn shards(self, shards: u16) -> Self {
        Self { shards: Some(shards), ..self }
    }

    /// The lease period: the time within which a failed replica's work is taken over, from 5
    /// seconds to 5 minutes. Default: 15 seconds.
    pub fn lease_duration(self, lease_duration: Duration) -> Self {
        Self { lease_duration, ..self }
    }

    /// For how long a replica may work after each write of its Lease, which is also how long a successor waits after
    /// a crash. From 2 seconds to four fifths of the lease period. A shorter one takes more writes, and a shorter
    /// hiccup of the API server ends the tenures. Default: the longest.
    pub fn permit(self, permit: Duration) -> Self {
        Self { permit: Some(permit), ..self }
    }

    /// For an operator that acts only through [`Ring::client`](crate::Ring::client). It then takes a
    /// [permit](Self::permit), of 2 seconds by default, only when it is about to write. So a crash is taken over in
    /// about that time, at no cost at rest. But a [`Tenure`](crate::Tenure) outlives its permit, and guards nothing
    /// that is done outside Kubernetes.
    pub fn permit_on_demand(self) -> Self {
        Self { is_permit_on_demand: true, ..self }
    }

    /// Serves only these namespaces, with a watch for each, so that Roles are enough. Default, and
    /// if empty: the whole cluster.
    pub fn namespaces(self, namespaces: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut namespaces: Vec<String> = namespaces.into_iter().map(Into::into).collect();
        namespaces.sort();
        namespaces.dedup();
        Self { namespaces, ..self }
    }

    /// Serves only the namespaces whose labels match. It still takes cluster-wide rights, and the
    /// right to list and watch Namespaces.
    pub fn namespace_selector(self, selector: impl Into<String>) -> Self {
        Self { namespace_selector: Some(selector.into()), ..self }
    }

    /// The leader-election Lease of an operator that this ring replaces. The ring waits until that
    /// Lease is free, then keeps it, so the old operator cannot come back beside it.
    pub fn predecessor_lease(self, namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { predecessor: Some((namespace.into(), name.into())), ..self }
    }

    /// How often each cache is compared with a LIST, to find events that a watch left out. At least
    /// a second. Default: 5 minutes.
    pub fn audit_period(self, audit_period: Duration) -> Self {
        Self { audit_period, ..self }
    }

    /// How many other replicas keep each shard cached, so that taking it over needs no LIST: 0, 1 or
    /// 2. Default: 1. A standby costs memory, and saves requests, since it is the witness of the holder's watches.
    pub fn standbys(self, standbys: u8) -> Self {
        Self { standbys, ..self }
    }

    /// The zone that this replica runs in. A shard's standby is in another, if there is one.
    /// Default, and if empty: unknown.
    pub fn zone(mut self, zone: impl Into<String>) -> Self {
        self.location.zone = known(&zone.into());
        self
    }

    /// The node that this replica runs on. A shard's standby is on another, if there is one.
    /// Default, and if empty: unknown.
    pub fn node(mut self, node: impl Into<String>) -> Self {
        self.location.node = known(&node.into());
        self
    }

    /// A directory that outlasts a restart of this replica, such as its pod's `emptyDir`. A lock on a
    /// file there shows a restarted replica that its former process has ended, so that it need not
    /// wait for that one's permit to run out. It works on Linux only. Default: none.
    pub fn state_dir(self, directory: impl Into<PathBuf>) -> Self {
        Self { state_dir: Some(directory.into()), ..self }
    }

    /// Where [`Ring::serve_admin`](crate::Ring::serve_admin) listens. Default: `0.0.0.0:8080`.
    ///
    /// ```
    /// let settings = dogwatch::Settings::new("my-operator").admin_addr(([0, 0, 0, 0], 9090).into());
    /// ```
    pub fn admin_addr(self, admin_addr: SocketAddr) -> Self {
        Self { admin_addr, ..self }
    }

    /// What a new ring gets.
    pub(crate) fn shard_count(&self) -> u16 {
        self.shards.unwrap_or(12)
    }

    pub(crate) fn permits(&self) -> Permits {
        let (on_demand, lasting) = (self.is_permit_on_demand, Permits::lasting(self.lease_duration));
        Permits {
            length: self.permit.unwrap_or(if on_demand { SHORT_PERMIT } else { lasting.length }),
            on_demand,
        }
    }

    /// Checks the values as [`Ring::new`](crate::Ring::new) will, with no need for a cluster.
    ///
    /// # Errors
    /// If a value cannot work.
    pub fn check(&self) -> Result<(), Error> {
        check_label("ring name", &self.ring)?;
        check_name("identity", &self.identity, 180)?;
        self.lease_namespace.iter().try_for_each(|namespace| check_label("lease namespace", namespace))?;
        self.namespaces.iter().try_for_each(|namespace| check_label("namespace", namespace))?;
        if let Some((namespace, name)) = &self.predecessor {
            check_label("namespace of the predecessor Lease", namespace)?;
            check_name("name of the predecessor Lease", name, 253)?;
        }
        let (shards, period) = (self.shard_count(), self.lease_duration);
        require((1..=MOST_SHARDS).contains(&shards), "shard count", || {
            format!("{shards} is not from 1 to {MOST_SHARDS}")
        })?;
        require(LEASE_PERIODS.contains(&period), "lease duration", || {
            format!("{period:?} is not from 5s to 5m")
        })?;
        require(self.audit_period >= secs(1), "audit period", || {
            format!("{:?} is under 1s", self.audit_period)
        })?;
        let (permit, longest) = (self.permits().length, Permits::lasting(period).length);
        require((SHORT_PERMIT..=longest).contains(&permit), "permit", || {
            format!("{permit:?} is not from {SHORT_PERMIT:?} to {longest:?}")
        })?;
        let standbys = self.standbys;
        require(standbys <= MOST_STANDBYS, "standby count", || format!("{standbys} is not 0, 1 or 2"))?;
        for (setting, name) in [("zone", &self.location.zone), ("node", &self.location.node)] {
            let length = name.as_ref().map_or(0, String::len);
            require(length <= 253, setting, || format!("its name has {length} bytes, which is over 253"))?;
        }
        let Some(selector) = &self.namespace_selector else { return Ok(()) };
        require(self.namespaces.is_empty(), "namespace selector", || {
            "it narrows the whole cluster, so it cannot be combined with a list of namespaces".into()
        })?;
        require(crate::objects::selector::is_valid(selector), "namespace selector", || {
            format!("{selector:?} is not a label selector such as team=data or tier in (a,b)")
        })
    }
}

fn known(name: &str) -> Option<String> {
    Some(name.trim().to_owned()).filter(|name| !name.is_empty())
}

fn require(holds: bool, setting: &'static str, problem: impl FnOnce() -> String) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::Setting { setting, problem: problem() }) }
}

fn check_label(setting: &'static str, text: &str) -> Result<(), Error> {
    require(is_label(text), setting, || {
        format!("{text:?} must be 1 to 63 lower-case letters, digits and inner hyphens")
    })
}

fn check_name(setting: &'static str, text: &str, longest: usize) -> Result<(), Error> {
    require(is_subdomain(text, longest), setting, || {
        format!("{text:?} must be 1 to {longest} lower-case letters, digits, and inner hyphens or dots")
    })
}

/// The host name, bent into a name that a Lease can have.
fn host_name() -> String {
    let host = gethostname::gethostname().to_string_lossy().to_lowercase();
    let words: Vec<_> =
        host.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    if is_subdomain(&host, usize::MAX) { host.clone() } else { words.join("-") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_defaults_are_valid() {
        Settings::new("my-operator").check().unwrap();
    }

    #[test]
    fn each_bad_value_is_refused_by_name() {
        let base = || Settings::new("ring").identity("a");
        for (settings, expected) in [
            (Settings::new("My Ring"), "invalid ring name: \"My Ring\""),
            (base().identity("a_b"), "invalid identity: \"a_b\""),
            (base().lease_namespace("../x"), "invalid lease namespace: \"../x\""),
            (base().namespaces(["ok", ""]), "invalid namespace: \"\""),
            (base().shards(0), "invalid shard count: 0"),
            (base().shards(257), "invalid shard count: 257"),
            (base().lease_duration(secs(4)), "invalid lease duration: 4s"),
            (base().permit(secs(1)), "invalid permit: 1s is not from 2s to 12s"),
            (base().permit(secs(13)), "invalid permit: 13s"),
            (base().lease_duration(secs(301)), "invalid lease duration: 301s"),
            (base().standbys(3), "invalid standby count: 3"),
            (base().zone("z".repeat(254)), "invalid zone: its name has 254 bytes"),
            (base().audit_period(Duration::ZERO), "invalid audit period"),
            (base().predecessor_lease("ns", "a?b"), "invalid name of the predecessor Lease"),
            (base().namespace_selector("a b"), "invalid namespace selector: \"a b\""),
            (base().namespace_selector("a=b").namespaces(["c"]), "invalid namespace selector: it narrows"),
        ] {
            let message = settings.check().unwrap_err().to_string();
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
