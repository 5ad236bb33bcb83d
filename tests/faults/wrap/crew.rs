//! Wrapped replicas of one operator, each behind a fault proxy, and work for them.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use dogwatch::inspect::{Member, RingStatus};
use dogwatch::testbed::{AuditEntry, ControlPlane, ControlPlaneBuilder, Requests, Rig};
use jiff::Timestamp;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::common::{
    LEASE_NAMESPACE, Replica, ReplicaBuilder, eventually, field, start_when_calm, with_leeway,
};

pub const RING: &str = "wrap";
pub const TEAM: &str = "team";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operator {
    /// 1.45.
    Kopf,
    /// 1.36.
    OldKopf,
    /// kube-controller-manager's Deployment and ReplicaSet controllers, with their leader election.
    ClientGo,
    /// A shell script.
    Script(&'static str),
}

impl Operator {
    fn command(self) -> Vec<&'static str> {
        let widgets = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/faults/wrap/widgets.py");
        let manager = r#"exec kube-controller-manager --controllers=deployment,replicaset --secure-port=0 --kubeconfig "$KUBECONFIG""#;
        match self {
            Self::Kopf => vec!["kopf", "run", "-A", widgets],
            Self::OldKopf => vec!["old-kopf", "run", "-A", widgets],
            Self::ClientGo => vec!["sh", "-c", manager],
            Self::Script(script) => vec!["sh", "-c", script],
        }
    }

    pub fn watches(self) -> &'static str {
        if self == Self::ClientGo { "deployments.apps" } else { "widgets.example.com" }
    }
}

pub struct Crew {
    pub replicas: Vec<Replica>,
    pub plane: ControlPlane,
    pub operator: Operator,
    jobs: AtomicUsize,
}

impl Crew {
    /// With no replica yet. kopf finds a peering object, so it holds an election too.
    pub async fn new(operator: Operator) -> Self {
        Self::on(ControlPlane::builder(), operator).await
    }

    pub async fn on(plane: ControlPlaneBuilder, operator: Operator) -> Self {
        let plane = start_when_calm(plane).await;
        plane.create_namespaces([TEAM, LEASE_NAMESPACE]).await.unwrap();
        if matches!(operator, Operator::Kopf | Operator::OldKopf) {
            plane.apply(include_str!("widgets.yaml")).await.unwrap();
            plane.apply(include_str!("../../../benches/compare/stage/peering.yaml")).await.unwrap();
        }
        Self { replicas: Vec::new(), plane, operator, jobs: AtomicUsize::new(0) }
    }

    pub async fn start(operator: Operator, replicas: usize, flags: &[&str]) -> Self {
        let mut crew = Self::new(operator).await;
        for _ in 0..replicas {
            crew.replicas.push(crew.builder(flags).spawn().await);
        }
        crew
    }

    /// The next replica.
    pub fn builder(&self, flags: &[&str]) -> ReplicaBuilder<'_> {
        let builder = Replica::builder(&self.plane, &format!("r{}", self.replicas.len())).command("wrap");
        let builder = builder.env("DOGWATCH_RING", RING);
        builder.env("TMPDIR", self.plane.dir()).args(flags).args(["--"]).args(self.operator.command())
    }

    fn rig(&self) -> Rig<'_> {
        self.plane.rig(LEASE_NAMESPACE, RING)
    }

    pub async fn status(&self) -> RingStatus {
        self.rig().status().await.unwrap()
    }

    fn index_of(&self, identity: &str) -> usize {
        self.replicas.iter().position(|it| it.identity() == identity).unwrap()
    }

    /// The replica that holds shard 0.
    pub async fn holder(&self) -> usize {
        let holder = async || self.status().await.shards.first()?.holder.clone();
        self.index_of(&eventually("shard 0 is held", holder).await)
    }

    /// Waits until every replica is sound, the operator is watching, and a standby proves the same.
    pub async fn settled(&self) -> usize {
        eventually("the ring has settled", async || {
            let ring = self.rig().settled(self.replicas.len()).await.map_err(|error| error.to_string())?;
            let works_if_it_holds = |member: &Member| {
                let mut watches = member.operator.iter().flat_map(|it| &it.watches);
                member.shards.is_empty() != watches.any(|it| it.resource == self.operator.watches())
            };
            let has_standbys =
                self.replicas.len() == 1 || ring.shards.iter().all(|it| !it.standbys.is_empty());
            if has_standbys && ring.members.iter().all(works_if_it_holds) {
                Ok(())
            } else {
                Err(format!("{ring:?}"))
            }
        })
        .await;
        self.served(&self.submit(TEAM).await).await;
        self.holder().await
    }

    /// Creates an object for the operator, and returns its name.
    pub async fn submit(&self, namespace: &str) -> String {
        let name = format!("job{}x", self.jobs.fetch_add(1, Ordering::Relaxed));
        let (metadata, labels) = (json!({"namespace": namespace, "name": name}), json!({"app": name}));
        let template =
            json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "c", "image": "i"}]}});
        let spec = json!({"selector": {"matchLabels": labels}, "template": template});
        let (api_version, kind) = if self.operator == Operator::ClientGo {
            ("apps/v1", "Deployment")
        } else {
            ("example.com/v1", "Widget")
        };
        self.plane
            .apply_object(
                &json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}),
            )
            .await
            .unwrap();
        name
    }

    /// The operator's first write for that job.
    pub async fn served(&self, job: &str) -> AuditEntry {
        let resource = if self.operator == Operator::ClientGo { "replicasets" } else { "widgets" };
        eventually(&format!("{job} is served"), async || {
            let writes = self.plane.audit(Requests::writes().resource(resource)).unwrap();
            writes.into_iter().find(|it| it.sender().is_some() && it.succeeded() && it.name.starts_with(job))
        })
        .await
    }

    /// Submits a job, and asserts that another replica than `victim` serves it, with an operator that was
    /// let work within `bound` of `since`.
    pub async fn assert_takeover(&self, what: &str, victim: usize, since: Timestamp, bound: Duration) {
        let write = self.served(&self.submit(TEAM).await).await;
        let successor = self.index_of(write.sender().unwrap());
        assert_ne!(successor, victim, "{what}");
        let started = let_work(&self.replicas[successor]);
        println!(
            "measured: {:?}, {what}: its own start took {:.1} s",
            self.operator,
            seconds(started, write.answered)
        );
        self.assert_within(what, since, started, bound);
    }

    pub fn assert_within(&self, what: &str, from: Timestamp, to: Timestamp, bound: Duration) {
        let took = seconds(from, to);
        println!("measured: {:?}, {what}: {took:.1} s (bound {bound:?})", self.operator);
        assert!((0.0..=with_leeway(bound).as_secs_f64()).contains(&took), "{what} took {took:.1} s");
    }

    /// Every test ends with the control plane's check for foreign writes. This adds that the operator did
    /// write, that each write passed the gate, and that none went to the operator's own election.
    pub fn assert_one_writer(&self, shards: u16) {
        let ledger = self.plane.ledger(RING, shards).unwrap();
        ledger.assert_single_writer();
        let unmarked = ledger.writes.iter().find(|write| !write.user_agent.contains(" shard/"));
        assert!(unmarked.is_none(), "a write has not passed the gate: {unmarked:?}");
        let mut elections =
            ledger.writes.iter().filter(|it| ["leases", "clusterkopfpeerings"].contains(&&*it.resource));
        assert!(elections.next().is_none(), "the operator's own election reached the API server");
    }
}

pub const STARTED: &str = "started the operator";
pub const ASKED: &str = "asking the operator to finish";
pub const ENDED: &str = "the operator has ended";
pub const SUSPENDED: &str = "suspended the operator";
pub const FAILED: &str = "the operator has failed";

/// When the replica logged `message`.
pub fn times(replica: &Replica, message: &str) -> Vec<Timestamp> {
    replica.logged(message).iter().map(|line| field(line, "timestamp").unwrap().parse().unwrap()).collect()
}

/// When the replica last started its operator, or let that of a warm standby win its election.
pub fn let_work(replica: &Replica) -> Timestamp {
    [STARTED, "may win its leader election"].into_iter().flat_map(|it| times(replica, it)).max().unwrap()
}

/// Waits for the operator's first failure, and returns its cause.
pub async fn failure(replica: &Replica) -> String {
    eventually("the operator fails", async || {
        Some(field(replica.logged(FAILED).first()?, "cause")?.to_owned())
    })
    .await
}

/// The process id of the replica's latest operator.
pub async fn operator_pid(replica: &Replica) -> i32 {
    eventually("the operator starts", async || replica.logged(STARTED).last()?["pid"].as_i64()).await as i32
}

pub fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

/// Also while it is a zombie.
pub fn exists(pid: i32) -> bool {
    Path::new(&format!("/proc/{pid}")).exists()
}

/// As `ps` shows it: `T` if it is stopped, `Z` for a zombie.
pub fn state_of(pid: i32) -> Option<char> {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

/// Whether a write with an operator's credentials is stored.
pub async fn can_write(client: &kube::Client) -> bool {
    let map = json!({"metadata": {"generateName": "step-"}}).to_string().into_bytes();
    let request = http::Request::post(format!("/api/v1/namespaces/{TEAM}/configmaps")).body(map).unwrap();
    client.request_text(request).await.is_ok()
}

pub fn seconds(from: Timestamp, to: Timestamp) -> f64 {
    to.duration_since(from).as_secs_f64()
}

/// What a script has printed after `label`, last.
pub async fn printed(replica: &Replica, label: &str) -> String {
    let find = async || {
        replica.process.log().lines().rev().find_map(|line| Some(line.strip_prefix(label)?.trim().to_owned()))
    };
    eventually(&format!("the script prints {label}"), find).await
}
