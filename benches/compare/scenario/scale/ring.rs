//! Three replicas on a large cluster, and what a fault or a rolling update costs new Notebooks there.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dogwatch::shard_of;
use dogwatch::testbed::{Fault, Replica, Requests};
use futures::future::try_join_all;
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::sleep;

use crate::contender::Contender::Dogwatch;
use crate::contender::{stop, usage};
use crate::samples::Spread;
use crate::scenario::SHARDS;
use crate::stage::objects::{Name, namespace};
use crate::stage::work::Work;
use crate::stage::{Stage, seconds, until};
use crate::usage::Usage;

pub const REPLICAS: usize = 3;
const PROMPTLY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub enum Trouble {
    Forbidden,
    Silent,
    Killed,
    Terminated,
}

pub struct Ring<'a> {
    stage: &'a Stage,
    /// Oldest first. That one is the victim.
    replicas: Vec<Replica>,
    started: usize,
}

/// The names of a Notebook in each shard.
pub fn in_each_shard(prefix: &str) -> Vec<Name> {
    let name = format!("{prefix}-{}", Timestamp::now().as_millisecond());
    let team_in = |shard| (0..).find(|&team| shard_of(&namespace(team), SHARDS) == shard);
    (0..SHARDS).filter_map(team_in).map(|team| Name::new(team, &name)).collect()
}

async fn ready(replica: &Replica) -> Result<()> {
    let address = |line: &str| {
        let line: Value = serde_json::from_str(line).ok()?;
        Some(line.get("fields").unwrap_or(&line).get("addr")?.as_str()?.to_owned())
    };
    dogwatch::install_crypto();
    let client =
        reqwest::Client::builder().tls_certs_only([]).no_proxy().timeout(Duration::from_secs(10)).build()?;
    until("a ready replica", Duration::from_secs(1), async || {
        let Some(address) = replica.process.log().lines().find_map(address) else { return Ok(None) };
        let answer = client.get(format!("http://{address}/readyz")).send().await?;
        Ok(answer.status().is_success().then_some(()))
    })
    .await
}

async fn next(replica: &Replica, requests: Requests) -> Result<Timestamp> {
    let before = replica.proxy.count(requests.clone());
    until("a request", PROMPTLY, async || {
        Ok((replica.proxy.count(requests.clone()) > before).then(Timestamp::now))
    })
    .await
}

/// Returns as the replica's Lease has just been written.
async fn renewed(replica: &Replica) -> Result<()> {
    next(replica, Requests::verb("update").resource("leases")).await?;
    sleep(PROMPTLY * 10).await;
    Ok(())
}

impl<'a> Ring<'a> {
    /// Starts all replicas at the same moment.
    pub async fn start(stage: &'a Stage) -> Result<Self> {
        let mut ring = Self { stage, replicas: Vec::new(), started: 0 };
        (0..REPLICAS).try_for_each(|_| ring.add())?;
        ring.settle().await.map(|()| ring)
    }

    fn add(&mut self) -> Result<()> {
        let proxy = self.stage.users[self.started % self.stage.users.len()].proxy()?;
        let mut command = Dogwatch.command(self.started, proxy.kubeconfig());
        command.arg("--log-format=json");
        self.replicas.push(self.stage.plane.replica_behind(proxy, Dogwatch.name(), command)?);
        self.started += 1;
        Ok(())
    }

    async fn settle(&self) -> Result<()> {
        try_join_all(self.replicas.iter().map(ready)).await?;
        self.stage.balanced(REPLICAS).await?;
        try_join_all(self.replicas.iter().map(|it| usage(&it.process).quiet())).await.map(drop)
    }

    /// Over the replicas that run.
    pub fn memory(&self, read: fn(Usage) -> Result<f64>) -> Result<Spread> {
        let values: Vec<_> =
            self.replicas.iter().map(|it| read(usage(&it.process))).collect::<Result<_>>()?;
        Spread::of(&values).context("no replica")
    }

    pub fn reset_peaks(&self) -> Result<()> {
        self.replicas.iter().try_for_each(|replica| usage(&replica.process).reset_peak())
    }

    pub fn delay_lists(&self, delay: Duration) {
        for Replica { proxy, .. } in &self.replicas {
            proxy.inject(Requests::lists().except_leases(), Fault::SlowRequest(delay));
        }
    }

    /// Seconds from the fault, at its worst moment, until a new Notebook in each shard has its StatefulSet.
    /// A 403 counts from the first refusal. For SIGTERM it is the longest wait of Notebooks that keep arriving.
    pub async fn suffer(&self, trouble: Trouble) -> Result<f64> {
        let victim @ Replica { process, proxy, .. } = &self.replicas[0];
        match trouble {
            Trouble::Forbidden => {
                proxy.inject_now(Requests::watches(), Fault::Forbidden);
            }
            Trouble::Silent => _ = proxy.inject(Requests::watches(), Fault::Silence),
            Trouble::Killed => renewed(victim).await.map(|()| process.kill())?,
            Trouble::Terminated => {
                let exit = async {
                    process.terminate();
                    Ok(process.wait(Duration::from_secs(60)).await.map(drop)?)
                };
                return longest_wait(self.stage, PROMPTLY * 2, exit).await;
            }
        }
        let (struck, probes) = (Timestamp::now(), in_each_shard("probe"));
        self.stage.add_notebooks(&probes).await?;
        // Reading the log takes processor time.
        sleep(Duration::from_secs(14)).await;
        let done = async || self.stage.done_at("statefulsets", &probes, struck);
        Ok(seconds(struck, until("a takeover", Duration::from_secs(2), done).await?))
    }

    /// Ends the faults, and puts a new replica in the victim's place.
    pub async fn repair(&mut self) -> Result<()> {
        self.replicas.iter().for_each(|replica| replica.proxy.lift_all());
        let Replica { process, proxy: _proxy, .. } = self.replicas.remove(0);
        if process.exit_status().is_none() {
            stop(process).await?;
        }
        self.add()?;
        self.settle().await
    }

    /// Replaces every replica as a Deployment with one surge pod does. Returns the longest wait meanwhile.
    pub async fn roll(&mut self) -> Result<f64> {
        let stage = self.stage;
        let rollout = async {
            let mut ended = Vec::new();
            for _ in 0..REPLICAS {
                self.add()?;
                ready(&self.replicas[REPLICAS]).await?;
                self.replicas[0].process.terminate();
                ended.push(self.replicas.remove(0));
            }
            for Replica { process, .. } in &ended {
                ensure!(process.wait(Duration::from_secs(60)).await?.success(), "a replica failed");
            }
            Ok(())
        };
        let longest = longest_wait(stage, PROMPTLY * 10, rollout).await?;
        self.settle().await.map(|()| longest)
    }

    pub async fn end(self) -> Result<()> {
        drop(self.replicas);
        self.stage.forget_leaders().await
    }
}

/// Creates Notebooks in one shard after another while `upheaval` lasts, and says how long the unluckiest waited.
async fn longest_wait(
    stage: &Stage,
    gap: Duration,
    upheaval: impl Future<Output = Result<()>>,
) -> Result<f64> {
    let (began, is_over, mut names) = (Timestamp::now(), Cell::new(false), Vec::new());
    let arrivals = async {
        while !is_over.get() {
            for name in in_each_shard("arrival") {
                tokio::join!(stage.add_notebook(&name), sleep(gap)).0?;
                names.push(name);
            }
        }
        Ok(())
    };
    tokio::try_join!(arrivals, async { upheaval.await.map(|()| is_over.set(true)) })?;
    stage.served(&names, began).await?;
    Ok(stage.latencies(Work::Notebooks, &names, began)?.into_iter().flatten().fold(0.0, f64::max))
}
