//! A control plane, its namespaces and the replicas that serve them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use dogwatch::inspect::RingStatus;
use dogwatch::shard_of;
use dogwatch::testbed::{ControlPlane, ControlPlaneBuilder, Fault, Proxy, Requests, Rig, Rights};
use futures::future::join_all;
use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::{RwLock, RwLockReadGuard};

use super::{Ledger, Work};
use crate::common::{
    LEASE_NAMESPACE, Replica, ReplicaBuilder, equal, eventually, install_crds, start_when_calm, with_leeway,
};

pub const SHARDS: u16 = 6;

/// A test that saturates the processors would break other tests' deadlines. So each fleet holds this for
/// reading, and such a test for writing.
static PROCESSOR: RwLock<()> = RwLock::const_new(());

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Cluster,
    /// `--namespace` for each, and Roles only.
    Listed,
}

pub struct Fleet {
    pub replicas: Vec<Replica>,
    pub plane: ControlPlane,
    pub scope: Scope,
    pub namespaces: Vec<String>,
    /// How many rounds of [`Work`] have been made.
    pub(super) rounds: Cell<usize>,
    overruns: RefCell<Vec<String>>,
    share: Option<RwLockReadGuard<'static, ()>>,
}

/// What serving Notebooks takes, with or without the writes.
pub fn serving_rights(may_write: bool) -> Rights {
    let watched = ["notebooks.kubeflow.org", "statefulsets.apps", "services", "pods", "events"];
    let reads = Rights::none().allow(&["list", "watch"], &watched).allow(&["get"], &["events"]);
    if !may_write {
        return reads;
    }
    reads
        .allow(&["create", "patch"], &["statefulsets.apps", "services", "events"])
        .allow(&["patch"], &["notebooks.kubeflow.org", "notebooks.kubeflow.org/status"])
        .allow(&["delete"], &["pods"])
}

impl Fleet {
    /// Three settled replicas, with two shards each and a namespace in every shard.
    pub async fn start(scope: Scope) -> Self {
        Self::prepare(scope, 0..SHARDS).await.serve(3, &[]).await
    }

    /// A control plane with one namespace in each of `shards`, and no CRD or replica yet.
    pub async fn prepare(scope: Scope, shards: impl IntoIterator<Item = u16>) -> Self {
        Self::prepare_on(ControlPlane::builder(), scope, shards).await
    }

    pub async fn prepare_on(
        plane: ControlPlaneBuilder,
        scope: Scope,
        shards: impl IntoIterator<Item = u16>,
    ) -> Self {
        let share = Some(PROCESSOR.read().await);
        let plane = start_when_calm(plane).await;
        let mut names = (0..).map(|number| format!("team-{number}"));
        let in_shard = |shard| names.find(|name| shard_of(name, SHARDS) == shard).unwrap();
        let namespaces: Vec<_> = shards.into_iter().map(in_shard).collect();
        plane.create_namespaces(&namespaces).await.unwrap();
        Self {
            replicas: Vec::new(),
            plane,
            scope,
            namespaces,
            rounds: Cell::new(0),
            overruns: RefCell::default(),
            share,
        }
    }

    /// Starts the replicas, and waits until they have settled and served the first work.
    pub async fn serve(self, replicas: usize, args: &[&str]) -> Self {
        self.serve_with(replicas, |replica| replica.args(args)).await
    }

    pub async fn serve_with(
        self,
        replicas: usize,
        adjust: impl Fn(ReplicaBuilder) -> ReplicaBuilder,
    ) -> Self {
        install_crds(&self.plane).await;
        self.serve_installed(replicas, adjust).await
    }

    /// As [`Self::serve_with`], with the CRDs that are there.
    pub async fn serve_installed(
        mut self,
        replicas: usize,
        adjust: impl Fn(ReplicaBuilder) -> ReplicaBuilder,
    ) -> Self {
        let rights = self.rights();
        self.launch_with(replicas, |replica| adjust(replica.rights(rights.clone())), |_| {}).await;
        self.settle().await;
        Work::first(&self).await.served(&self).await;
        self
    }

    /// Waits for the other tests' fleets to end, and keeps new ones from starting.
    pub async fn monopolise_processor(&mut self) -> impl Sized + use<> {
        self.share = None;
        PROCESSOR.write().await
    }

    /// The rights to Leases, and then those to serve: one grant, or one for each listed namespace.
    pub fn rights(&self) -> Vec<Rights> {
        let leases = Rights::none()
            .allow(&["get", "list", "watch", "create", "update", "delete"], &["leases.coordination.k8s.io"])
            .allow(&["create"], &["events"]);
        let mut rights = vec![leases.in_namespace(LEASE_NAMESPACE)];
        rights.extend(self.in_scope(&serving_rights(true)));
        rights
    }

    pub fn in_scope(&self, rights: &Rights) -> Vec<Rights> {
        match self.scope {
            Scope::Cluster => vec![rights.clone()],
            Scope::Listed => self.namespaces.iter().map(|name| rights.clone().in_namespace(name)).collect(),
        }
    }

    /// Adds replicas, named `a`, `b` and so on, and waits for nothing.
    pub async fn launch(&mut self, count: usize, args: &[&str], rights: Vec<Rights>) {
        self.launch_with(count, |replica| replica.args(args).rights(rights.clone()), |_| {}).await;
    }

    /// As [`Self::launch`], with `requests` meeting `fault` from the first one on.
    pub async fn launch_faulty(
        &mut self,
        count: usize,
        requests: &Requests,
        fault: Fault,
        rights: Vec<Rights>,
    ) {
        let harm = |proxy: &Proxy| _ = proxy.inject(requests.clone(), fault);
        self.launch_with(count, |replica| replica.rights(rights.clone()), harm).await;
    }

    async fn launch_with(
        &mut self,
        count: usize,
        adjust: impl Fn(ReplicaBuilder) -> ReplicaBuilder,
        inject: impl Fn(&Proxy),
    ) {
        let listed = self.namespaces.iter().filter(|_| self.scope == Scope::Listed);
        let listed: Vec<_> = listed.map(|name| format!("--namespace={name}")).collect();
        let spawn = |identity: char| {
            let replica = Replica::builder(&self.plane, &identity.to_string())
                .env("DOGWATCH_KINDS", "notebook")
                .env("DOGWATCH_SHARDS", SHARDS.to_string())
                .args(&listed);
            adjust(replica).spawn_with(&inject)
        };
        let launched = join_all(('a'..).skip(self.replicas.len()).take(count).map(spawn)).await;
        self.replicas.extend(launched);
    }

    /// Waits until every replica is healthy and has an even share, no hand-over is under way, and the
    /// standbys are filled.
    pub async fn settle(&self) {
        let wanted: BTreeSet<u16> = match self.scope {
            Scope::Cluster => (0..SHARDS).collect(),
            Scope::Listed => self.namespaces.iter().map(|name| shard_of(name, SHARDS)).collect(),
        };
        eventually("the ring settles on even shares", async || {
            self.replicas.iter().for_each(Replica::assert_running);
            let status = self.rig().settled(self.replicas.len()).await.map_err(|error| error.to_string())?;
            let held = status.members.iter().flat_map(|member| member.shards.iter().copied());
            equal(&held.collect::<BTreeSet<_>>(), &wanted)?;
            // After a restart the Leases may still name the earlier process of an identity, so each is asked too.
            for (replica, member) in self.replicas.iter().zip(&status.members) {
                let view: Value = serde_json::from_str(&replica.get("/shards").await.1).unwrap();
                let shards = view["shards"].as_array().unwrap();
                let is_proven =
                    |it: &Value| it["checks"].as_array().unwrap().iter().all(|it| it["fault"].is_null());
                equal(shards.len(), member.shards.len())?;
                if !shards.iter().all(|shard| shard["held"] == true && is_proven(shard)) {
                    return Err(view.to_string());
                }
                equal(replica.get("/readyz").await.0, 200)?;
            }
            Ok(())
        })
        .await;
    }

    /// Replaces replicas with new processes, which saves waiting out their probation.
    /// Neither that nor the hand-overs that follow may write to users' objects.
    pub async fn restart(&mut self, indices: impl IntoIterator<Item = usize>) {
        let began = Timestamp::now();
        for index in indices {
            let replica = &mut self.replicas[index];
            if replica.process.exit_status().is_none() {
                replica.stop().await;
            }
            replica.replace().await;
        }
        self.settle().await;
        self.ledger().assert_no_writes_since(began);
    }

    fn rig(&self) -> Rig<'_> {
        self.plane.rig(LEASE_NAMESPACE, "dogwatch")
    }

    pub async fn status(&self) -> RingStatus {
        self.rig().status().await.unwrap()
    }

    pub fn ledger(&self) -> Ledger {
        Ledger::read(&self.plane)
    }

    /// Those of `requests` that concern `namespace`, as far as this scope's feeds tell them apart.
    pub fn feeds_of(&self, namespace: &str, requests: Requests) -> Requests {
        if self.scope == Scope::Listed { requests.namespace(namespace) } else { requests }
    }

    pub fn holder_of(&self, namespace: &str) -> usize {
        let ledger = self.ledger();
        let holder = ledger.holder(shard_of(namespace, SHARDS));
        self.replicas.iter().position(|replica| Some(replica.identity()) == holder).expect("a holder")
    }

    /// Prints a time. One over its bound fails the test at the end, when the rest have been taken too.
    pub fn measure(&self, what: &str, from: Timestamp, to: Timestamp, bound: Duration) {
        let (took, scope) = (to.duration_since(from).as_secs_f64(), self.scope);
        let bound = with_leeway(bound);
        println!("measured: {what}, {scope:?} scope: {took:.2} s (bound {bound:?})");
        if took > bound.as_secs_f64() {
            eprintln!("--- writes after {from}\n{}", self.ledger().timeline(from, to));
            self.overruns.borrow_mut().push(format!("{what}: {took:.2} s from {from} is over {bound:?}"));
        }
    }

    /// Expects `work` to be served within `bound` of `from`.
    pub async fn expect_served(&self, what: &str, work: &Work, from: Timestamp, bound: Duration) {
        let served = work.served(self).await;
        assert!(served > from, "{what}: the work was served at {served}, before {from}");
        self.measure(what, from, served, bound);
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        let (overruns, has_failed) = (self.overruns.take(), std::thread::panicking());
        if has_failed || !overruns.is_empty() {
            eprintln!("--- changes of holder\n{}", self.ledger().history());
        }
        assert!(has_failed || overruns.is_empty(), "{}", overruns.join("; "));
        // The control plane, which is dropped next, checks that each write came from its shard's holder.
        if !has_failed && self.ledger().terms.len() <= SHARDS.into() {
            self.ledger().assert_own_tenures();
        }
    }
}
