//! One contender's replicas, and how long their work waits.

use std::cell::RefCell;
use std::collections::HashMap;
use std::slice;
use std::time::Duration;

use anyhow::Result;
use dogwatch::testbed::{Proxy, Replica, Requests, User};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;

use crate::contender::Contender::{self, ClientGo};
use crate::stage::objects::Name;
use crate::stage::{Stage, restart_if_crashed, seconds, until};

pub const CHILDREN: [&str; 2] = ["statefulsets", "replicasets"];
pub const POLL: Duration = Duration::from_millis(500);

pub struct Team<'a> {
    stage: &'a Stage,
    contender: Contender,
    pub replicas: RefCell<Vec<Replica>>,
}

impl<'a> Team<'a> {
    /// One replica for each user.
    pub fn start(stage: &'a Stage, contender: Contender, users: &[User]) -> Result<Self> {
        let replicas = users.iter().enumerate().map(|(index, user)| stage.replica(contender, index, user));
        Ok(Self { stage, contender, replicas: RefCell::new(replicas.collect::<Result<_>>()?) })
    }

    /// client-go exits when it loses its Lease.
    pub fn restart_crashed(&self) -> Result<()> {
        self.replicas.borrow_mut().iter_mut().try_for_each(restart_if_crashed)
    }

    pub async fn create(&self, name: &Name) -> Result<()> {
        self.contender.work().create(self.stage, name).await
    }

    /// Creates an object and waits for its child.
    pub async fn serve(&self, name: &str) -> Result<()> {
        let name = Name::new(0, name);
        self.create(&name).await?;
        let what = format!("{} to serve an object", self.contender);
        until(&what, POLL, async || Ok(self.waits(slice::from_ref(&name))?[0])).await.map(drop)
    }

    /// Seconds from when each object was stored until its child was. No two may share a namespace.
    pub fn waits(&self, names: &[Name]) -> Result<Vec<Option<f64>>> {
        let stored = |resource| -> Result<HashMap<String, Timestamp>> {
            let mut creates = self.stage.plane.audit(Requests::writes().resource(resource))?;
            // A ReplicaSet's name has a suffix.
            let is_for = |name: &Name, namespace: &str, object: &str| {
                name.namespace == namespace && object.starts_with(&name.name)
            };
            creates.retain(|it| {
                it.code == 201 && names.iter().any(|name| is_for(name, &it.namespace, &it.name))
            });
            // Reversed, so that the first create stays.
            Ok(creates.into_iter().rev().map(|it| (it.namespace, it.answered)).collect())
        };
        let work = self.contender.work();
        let (parents, children) = (stored(work.parents())?, stored(work.children())?);
        let wait =
            |name: &Name| Some(seconds(*parents.get(&name.namespace)?, *children.get(&name.namespace)?));
        Ok(names.iter().map(wait).collect())
    }

    /// How often a shard, or the one leader's Lease, has been acquired.
    pub async fn acquisitions(&self) -> Result<i32> {
        let client = self.stage.plane.client();
        if self.contender != ClientGo {
            let ring = self.stage.rig().status().await?;
            return Ok(ring.shards.iter().map(|it| it.transitions).sum());
        }
        let lease = Api::<Lease>::namespaced(client, "kube-system").get("kube-controller-manager").await?;
        Ok(lease.spec.and_then(|spec| spec.lease_transitions).unwrap_or_default())
    }

    /// The requests and the connections of all replicas so far.
    pub fn traffic(&self) -> [u64; 2] {
        let replicas = self.replicas.borrow();
        let proxies = || replicas.iter().map(|replica| &replica.proxy);
        [proxies().map(|it| it.count(Requests::all())).sum(), proxies().map(Proxy::connections).sum()]
    }
}
