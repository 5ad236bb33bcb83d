//! One trial: replicas start, one fault strikes, and the API server's audit log says what it cost.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dogwatch::testbed::{Fault, Replica, Requests};
use http::Method;
use jiff::Timestamp;
use serde_json::json;
use tokio::time::sleep;

use crate::contender::Contender::{self, Dogwatch};
use crate::stage::objects::{Name, namespace};
use crate::stage::work::Work;
use crate::stage::{Stage, for_all, restart_if_crashed, seconds, until};

pub const REPLICAS: usize = 3;
pub const CUT_OFF: f64 = 40.0;
pub const OUTAGE: Duration = Duration::from_secs(20);
const NAMESPACES: usize = 6;
const POLL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub enum Trouble {
    Forbidden,
    Silent,
    OneSilent,
    OpenSilent,
    Partition,
    Killed,
    Paused,
    Unauthorized,
    Terminated,
    AllForbidden,
    ServerDown,
}

struct Replicas<'a> {
    stage: &'a Stage,
    work: Work,
    all: Vec<Replica>,
    /// The one that was told to end.
    ended: Option<usize>,
}

impl Replicas<'_> {
    /// The control plane's files go with it, so an error quotes them.
    fn evidence(&self, since: Timestamp) -> String {
        let writes = self.stage.writes(since).unwrap_or_default().into_iter();
        let writes =
            writes.map(|it| format!("{} {} {} {}: {}\n", it.received, it.user, it.verb, it.uri, it.code));
        writes.chain(self.all.iter().map(|it| it.process.log())).collect()
    }

    async fn served(&self, names: &[Name], since: Timestamp) -> Result<()> {
        let done = async || self.stage.done_at(self.work.children(), names, since);
        until("the children", POLL, done).await.map(drop).with_context(|| self.evidence(since))
    }

    fn restart_crashed(&mut self) -> Result<()> {
        let mut others = self.all.iter_mut().enumerate().filter(|(index, _)| Some(*index) != self.ended);
        others.try_for_each(|(_, replica)| restart_if_crashed(replica))
    }

    async fn endure_outage(&mut self) -> Result<()> {
        for _ in 0..OUTAGE.as_secs() {
            sleep(Duration::from_secs(1)).await;
            self.restart_crashed()?;
        }
        Ok(())
    }

    /// Returns after the repair of a fault that all replicas share, and otherwise at once.
    async fn suffer(&mut self, trouble: Trouble, victim: usize) -> Result<()> {
        let Replica { proxy, process, .. } = &self.all[victim];
        // Not kopf's watch of its peers, which stands where the others' Lease does.
        let on_watches = |fault| {
            for resource in
                ["notebooks", "statefulsets", "services", "pods", "events", "deployments", "replicasets"]
            {
                proxy.inject(Requests::watches().resource(resource), fault);
            }
        };
        match trouble {
            Trouble::Forbidden => {
                on_watches(Fault::Forbidden);
                proxy.reset_watches();
            }
            Trouble::Silent => on_watches(Fault::Silence),
            Trouble::OneSilent => {
                _ = proxy.inject(Requests::watches().resource(self.work.followed()), Fault::Silence)
            }
            Trouble::OpenSilent => on_watches(Fault::SilenceOpen),
            Trouble::Partition => _ = proxy.inject(Requests::all(), Fault::Partition),
            Trouble::Unauthorized => _ = proxy.inject(Requests::all(), Fault::Unauthorized),
            Trouble::Killed => process.kill(),
            Trouble::Paused => process.pause(),
            Trouble::Terminated => process.terminate(),
            Trouble::AllForbidden => {
                for Replica { proxy, .. } in &self.all {
                    proxy.inject(Requests::all(), Fault::Forbidden);
                    proxy.reset_watches();
                }
                self.endure_outage().await?;
                self.all.iter().for_each(|it| it.proxy.lift_all());
            }
            Trouble::ServerDown => {
                self.stage.plane.kill_api_server();
                self.endure_outage().await?;
                self.stage.plane.restart_api_server().await?;
            }
        }
        self.ended = matches!(trouble, Trouble::Killed | Trouble::Terminated).then_some(victim);
        Ok(())
    }
}

/// The seconds that the trouble costs, unless that is more than `cut_off`.
pub async fn trial(
    stage: &Stage,
    contender: Contender,
    trouble: Trouble,
    cut_off: f64,
) -> Result<Option<f64>> {
    let old = in_each_namespace("old");
    stage.add_namespaces(&old).await?;
    let work = contender.work();
    let mut replicas = Replicas { stage, work, all: Vec::new(), ended: None };
    for (index, user) in stage.users.iter().enumerate() {
        replicas.all.push(stage.replica(contender, index, user)?);
        // kube-leader-election can give a new Lease to two at once.
        sleep(Duration::from_secs((contender != Dogwatch).into()) * 2).await;
    }
    if contender == Dogwatch {
        stage.balanced(REPLICAS).await?;
    }
    let began = Timestamp::now();
    for_all(&old, async |name| work.create(stage, name).await).await?;
    replicas.served(&old, began).await?;
    work.start(stage, &old).await?;
    let write = stage.first_writes(work.children(), &old[..1], began)?.pop().flatten();
    let writer = write.context("no child")?.user;
    let victim = stage.users.iter().position(|user| user.name() == writer).context("an unknown writer")?;
    // The first second lets the operator report the pods. Then the fault comes at any point between two renewals.
    sleep(Duration::from_millis(fastrand::u64(1000..5000))).await;

    replicas.suffer(trouble, victim).await?;
    let took = if trouble == Trouble::Terminated {
        Some(longest_wait(&replicas, victim).await?)
    } else {
        time_to_serve(&mut replicas, &old, cut_off).await?
    };
    drop(replicas);
    clear(stage).await?;
    Ok(took)
}

/// Seconds until each namespace has a new object's child, and an old one's changed status.
async fn time_to_serve(replicas: &mut Replicas<'_>, old: &[Name], cut_off: f64) -> Result<Option<f64>> {
    let (stage, work) = (replicas.stage, replicas.work);
    let (new, struck) = (in_each_namespace("new"), Timestamp::now());
    for (old, new) in old.iter().zip(&new) {
        // A server that has just started may not serve its custom resources yet.
        until("a create", Duration::from_millis(50), async || Ok(work.create(stage, new).await.ok())).await?;
        work.report(stage, old, false).await?;
    }
    until("the cut-off", POLL, async || {
        replicas.restart_crashed()?;
        let done =
            stage.done_at(work.children(), &new, struck)?.zip(stage.done_at(work.parents(), old, struck)?);
        let took = done.map(|(created, reported)| seconds(struck, created.max(reported)));
        Ok((took.is_some() || seconds(struck, Timestamp::now()) > cut_off).then_some(took))
    })
    .await
}

/// A replica may go on serving after SIGTERM, so the gap can come at any time until it has exited.
/// Objects keep arriving in its namespace, and the one that waits longest shows the gap.
async fn longest_wait(replicas: &Replicas<'_>, victim: usize) -> Result<f64> {
    let (stage, began) = (replicas.stage, Timestamp::now());
    let (mut names, mut has_exited) = (Vec::new(), false);
    while !has_exited {
        ensure!(seconds(began, Timestamp::now()) < CUT_OFF, "the replica did not exit");
        has_exited = replicas.all[victim].process.exit_status().is_some();
        let name = Name::new(0, format!("new-{}", names.len()));
        replicas.work.create(stage, &name).await?;
        names.push(name);
        sleep(Duration::from_millis(50)).await;
    }
    replicas.served(&names, began).await?;
    Ok(stage.latencies(replicas.work, &names, began)?.into_iter().flatten().fold(0.0, f64::max))
}

fn in_each_namespace(name: &str) -> Vec<Name> {
    (0..NAMESPACES).map(|team| Name::new(team, name)).collect()
}

async fn clear(stage: &Stage) -> Result<()> {
    let collections = [
        ("apis/kubeflow.org", "notebooks"),
        ("apis/apps", "statefulsets"),
        ("apis/apps", "deployments"),
        ("apis/apps", "replicasets"),
        ("api", "services"),
        ("api", "pods"),
    ];
    for team in 0..NAMESPACES {
        for (group, plural) in collections {
            let path = format!("/{group}/v1/namespaces/{}/{plural}", namespace(team));
            stage.send(Method::DELETE, &path, &json!({})).await?;
        }
    }
    stage.forget_leaders().await
}
