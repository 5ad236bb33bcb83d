//! A control plane with Notebooks in it, and its audit log as the one clock for every contender.

pub mod objects;
pub mod work;

use std::collections::HashMap;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use dogwatch::testbed::{
    AuditEntry, ControlPlane, ControlPlaneBuilder, Process, Replica, Requests, Rig, Rights, User,
};
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use jiff::Timestamp;
use serde_json::{Value, json};

use self::objects::Name;
use self::work::Work;
use crate::contender::Contender;
use crate::usage::Usage;

/// What an operator owes each Notebook, as the audit log calls it.
pub const OWED: [&str; 3] = ["statefulsets", "services", "notebooks"];
const AT_ONCE: usize = 16;

pub struct Stage {
    pub plane: ControlPlane,
    /// One for each replica.
    pub users: Vec<User>,
    processes: AtomicUsize,
}

impl Stage {
    pub async fn new(builder: ControlPlaneBuilder, replicas: usize) -> Result<Self> {
        let plane = builder.start().await?;
        let crds = Command::new(env!("CARGO_BIN_EXE_dogwatch")).arg("crds").output()?;
        plane.apply(&String::from_utf8(crds.stdout)?).await?;
        plane.apply(include_str!("peering.yaml")).await?;
        let mut users = Vec::new();
        for index in 0..replicas {
            let user = plane.user(&format!("replica-{index}")).await?;
            user.grant(Rights::all()).await?;
            users.push(user);
        }
        Ok(Self { plane, users, processes: AtomicUsize::new(0) })
    }

    pub fn api_server(&self) -> Result<Usage> {
        self.plane.api_server_pid().map(Usage).context("the API server has ended")
    }

    pub fn spawn(&self, command: Command) -> Result<Process> {
        let log = format!("process-{}.log", self.processes.fetch_add(1, Ordering::Relaxed));
        Ok(Process::spawn(command, self.plane.dir().join(log))?)
    }

    /// Starts a replica that reaches the API server directly.
    pub fn start(&self, contender: Contender, index: usize) -> Result<Process> {
        self.spawn(contender.command(index, self.users[index].kubeconfig()))
    }

    /// Starts a replica as `user`, behind a fault proxy.
    pub fn replica(&self, contender: Contender, index: usize, user: &User) -> Result<Replica> {
        let proxy = user.proxy()?;
        let command = contender.command(index, proxy.kubeconfig());
        Ok(self.plane.replica_behind(proxy, contender.name(), command)?)
    }

    /// A request by the administrator. A PATCH is a merge patch.
    pub async fn send(&self, method: Method, path: &str, body: &Value) -> Result<String> {
        let media = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(method).uri(path).header("content-type", media);
        let (client, request) = (self.plane.client(), request.body(body.to_string().into_bytes())?);
        let answer = tokio::time::timeout(Duration::from_secs(60), client.request_text(request)).await;
        answer.with_context(|| format!("no answer for {path}"))?.with_context(|| format!("refused: {path}"))
    }

    pub async fn add_namespaces(&self, names: &[Name]) -> Result<()> {
        let namespaces: std::collections::BTreeSet<_> = names.iter().map(|name| &name.namespace).collect();
        Ok(self.plane.create_namespaces(namespaces).await?)
    }

    pub async fn add_notebook(&self, name: &Name) -> Result<()> {
        let path = format!("/apis/kubeflow.org/v1/namespaces/{}/notebooks", name.namespace);
        self.send(Method::POST, &path, &objects::notebook(name)).await.map(drop)
    }

    pub async fn add_notebooks(&self, names: &[Name]) -> Result<()> {
        for_all(names, async |name| self.add_notebook(name).await).await
    }

    /// A reference to the StatefulSet that an operator has made for `name`.
    pub async fn statefulset(&self, name: &Name) -> Result<Value> {
        let path = format!("/apis/apps/v1/namespaces/{}/statefulsets/{}", name.namespace, name.name);
        let stored: Value = serde_json::from_str(&self.send(Method::GET, &path, &Value::Null).await?)?;
        let uid = &stored["metadata"]["uid"];
        Ok(json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": name.name, "uid": uid}))
    }

    pub async fn add_pods(&self, names: &[Name]) -> Result<()> {
        for_all(names, async |name| self.add_pod(name, objects::pod(name)).await).await
    }

    /// No controller or kubelet runs, so the benchmark makes the pod and says that it runs. dogwatch heeds
    /// only a pod that the session's StatefulSet owns, so that must exist first.
    pub async fn add_pod(&self, name: &Name, mut pod: Value) -> Result<()> {
        pod["metadata"]["ownerReferences"] = json!([self.statefulset(name).await?]);
        self.send(Method::POST, &format!("/api/v1/namespaces/{}/pods", name.namespace), &pod).await?;
        self.report_pod(name, true).await
    }

    pub async fn report_pod(&self, name: &Name, is_ready: bool) -> Result<()> {
        let path = format!("/api/v1/namespaces/{}/pods/{}-0/status", name.namespace, name.name);
        self.send(Method::PATCH, &path, &objects::pod_status(name, is_ready)).await.map(drop)
    }

    /// What operators have written to Notebooks and their children since then, refused or not.
    pub fn writes(&self, since: Timestamp) -> Result<Vec<AuditEntry>> {
        let mut writes = self.plane.audit(Requests::writes().except_leases())?;
        writes.retain(|it| it.received >= since && it.user != "admin" && OWED.contains(&&*it.resource));
        Ok(writes)
    }

    /// For each of `names`, the first write to `resource` since then, if there has been one. For a
    /// Notebook or a Deployment, only its status counts.
    pub fn first_writes(
        &self,
        resource: &str,
        names: &[Name],
        since: Timestamp,
    ) -> Result<Vec<Option<AuditEntry>>> {
        let is_parent = matches!(resource, "notebooks" | "deployments");
        let audited = if is_parent { format!("{resource}/status") } else { resource.to_owned() };
        let mut first = HashMap::new();
        for write in self.plane.audit(Requests::writes().resource(&audited))? {
            if write.received >= since && write.user != "admin" && write.succeeded() {
                // A ReplicaSet has its Deployment's name, and a hash.
                let unhashed = write.name.rsplit_once('-').filter(|_| resource == "replicasets");
                let name = unhashed.map_or(&*write.name, |(name, _)| name).to_owned();
                first.entry(Name { namespace: write.namespace.clone(), name }).or_insert(write);
            }
        }
        Ok(names.iter().map(|name| first.remove(name)).collect())
    }

    /// When the last of those first writes was answered, if all have been.
    pub fn done_at(&self, resource: &str, names: &[Name], since: Timestamp) -> Result<Option<Timestamp>> {
        let writes: Option<Vec<_>> = self.first_writes(resource, names, since)?.into_iter().collect();
        Ok(writes.and_then(|writes| writes.iter().map(|write| write.answered).max()))
    }

    /// Waits until each of `names` has had all that it is owed since then, and says when that was.
    pub async fn served(&self, names: &[Name], since: Timestamp) -> Result<Timestamp> {
        // Reading the log takes processor time from the contenders.
        let pause = Duration::from_millis(250 + names.len() as u64 / 2);
        let mut last = since;
        for resource in OWED.into_iter().rev() {
            let what = format!("{resource} of {} Notebooks", names.len());
            last = last.max(until(&what, pause, async || self.done_at(resource, names, since)).await?);
        }
        Ok(last)
    }

    /// Seconds from each object's create to its child's, as the API server saw them.
    pub fn latencies(&self, work: Work, names: &[Name], since: Timestamp) -> Result<Vec<Option<f64>>> {
        let creates = self.plane.audit(Requests::verb("create").resource(work.parents()))?.into_iter();
        let created: HashMap<_, _> =
            creates.map(|it| (Name { namespace: it.namespace, name: it.name }, it.received)).collect();
        let served = names.iter().zip(self.first_writes(work.children(), names, since)?);
        Ok(served.map(|(name, write)| Some(seconds(*created.get(name)?, write?.answered))).collect())
    }

    /// Waits until the ring's shards are shared evenly among that many replicas, and have their standbys.
    pub async fn balanced(&self, replicas: usize) -> Result<()> {
        // A large ring takes longer than the rig's own wait allows.
        let settled = async || Ok(self.rig().settled(replicas).await.ok());
        until("a balanced ring", Duration::from_millis(500), settled).await.map(drop)
    }

    pub fn rig(&self) -> Rig<'_> {
        self.plane.rig("default", "dogwatch")
    }

    /// Removes what replicas that were killed have left, so that the next ones need not wait it out.
    pub async fn forget_leaders(&self) -> Result<()> {
        for leases in
            ["default/leases", "kube-system/leases?fieldSelector=metadata.name%3Dkube-controller-manager"]
        {
            let path = format!("/apis/coordination.k8s.io/v1/namespaces/{leases}");
            self.send(Method::DELETE, &path, &json!({})).await?;
        }
        let peering = "/apis/kopf.dev/v1/clusterkopfpeerings/default";
        self.send(Method::PATCH, peering, &json!({"status": null})).await.map(drop)
    }
}

/// Does a kubelet's job, without its back-off.
pub fn restart_if_crashed(replica: &mut Replica) -> Result<()> {
    if replica.process.exit_status().is_some() {
        replica.respawn()?;
    }
    Ok(())
}

pub fn seconds(from: Timestamp, to: Timestamp) -> f64 {
    to.duration_since(from).as_secs_f64()
}

/// Asks until there is an answer.
pub async fn until<T>(
    what: &str,
    pause: Duration,
    mut ask: impl AsyncFnMut() -> Result<Option<T>>,
) -> Result<T> {
    let started = Instant::now();
    loop {
        if let Some(answer) = ask().await? {
            return Ok(answer);
        }
        ensure!(started.elapsed() < Duration::from_secs(180) + pause * 200, "gave up waiting for {what}");
        tokio::time::sleep(pause).await;
    }
}

pub async fn for_all<T>(items: &[T], work: impl AsyncFn(&T) -> Result<()>) -> Result<()> {
    stream::iter(items).map(Ok).try_for_each_concurrent(AT_ONCE, |item| work(item)).await
}
