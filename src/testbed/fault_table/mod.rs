//! One fault after another against three replicas of anyone's operator.

mod table;

use std::fmt::Display;
use std::process::Command;
use std::time::Duration;

use futures::future::try_join_all;
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout, timeout_at};

pub use self::table::{FaultTable, Row, Trial};
use super::error::{Context, Error, Result};
use super::wait::{POLL, TIMEOUT};
use super::{ControlPlane, Fault, Ledger, Replica, Requests, name_in_shard};
use crate::inspect::RingStatus;
use crate::protocol::UNSHARDED;
use crate::shard_of;

const REPLICAS: usize = 3;
/// An operator that has founded no ring by then is taken to have none.
const FOUNDING: Duration = Duration::from_secs(15);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const OUTAGE: Duration = Duration::from_secs(20);

/// How long a replica whose fault has ended is given to make a write that it must not.
const AFTERMATH: Duration = Duration::from_secs(2);

/// One piece of work, such as an object to create.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// A new name. A cluster-scoped object of this name is in the shard of `namespace`.
    pub name: String,
    /// A namespace that exists.
    pub namespace: String,
    /// How long the operator's step for it is to take. Only a [`Comparison`](super::Comparison) asks for
    /// more than zero.
    pub step: Duration,
}

impl Job {
    /// A job of your own, to try `submit` and `is_served` without a table.
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { name: name.into(), namespace: namespace.into(), step: Duration::ZERO }
    }
}

impl ControlPlane {
    /// Starts three replicas with `command`, and runs `trials` against them. After each fault it calls `submit`
    /// with a [`Job`] in every shard, and then `is_served` until that is true of all. A trial takes about
    /// 25 seconds.
    ///
    /// A replica gets all rights, `KUBECONFIG`, `DOGWATCH_IDENTITY` and `DOGWATCH_ADMIN_ADDR`. The fault strikes
    /// the holder of shard 0, which runs any unsharded controllers. Of an operator without a ring it
    /// strikes the replica that wrote last, and all its writes count as foreign.
    ///
    /// ```no_run
    /// # use std::{process::Command, time::Duration};
    /// # use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
    /// # use kube::Api;
    /// use dogwatch::testbed::{ControlPlane, Job, Trial};
    ///
    /// # async fn test() -> Result<(), dogwatch::testbed::Error> {
    /// let plane = ControlPlane::builder().audit_lease_bodies().start().await?;
    /// let submit = async |job: &Job| {
    ///     let metadata = serde_json::json!({"name": job.name, "namespace": job.namespace});
    ///     let site = serde_json::json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
    ///     plane.apply_object(&site).await
    /// };
    /// let is_served = async |job: &Job| {
    ///     Api::<Deployment>::namespaced(plane.client(), &job.namespace).get(&job.name).await.is_ok()
    /// };
    /// let table = plane.fault_table(Trial::ALL, || Command::new("my-operator"), submit, is_served).await?;
    /// assert!(table.passes(Duration::from_secs(15)), "{table}");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If the control plane does not [audit Lease bodies](super::ControlPlaneBuilder::audit_lease_bodies), if
    /// `submit` fails, or if the replicas do not serve work with no fault.
    pub async fn fault_table<T, E: Display>(
        &self,
        trials: &[Trial],
        command: impl Fn() -> Command,
        submit: impl AsyncFn(&Job) -> std::result::Result<T, E>,
        is_served: impl AsyncFn(&Job) -> bool,
    ) -> Result<FaultTable> {
        if !self.audits_lease_bodies {
            return Err(Error::new("a fault table needs `ControlPlane::builder().audit_lease_bodies()`"));
        }
        let mut judged_until = Timestamp::now();
        let run = fastrand::u16(..);
        let start = async |number| self.replica(&format!("replica-{run:04x}-{number}"), command()).await;
        let mut replicas = try_join_all((0..REPLICAS).map(start)).await?;
        let ring = self.ring_of(&replicas).await?;
        let namespaces = namespaces_for(ring.as_ref());
        self.create_namespaces(&namespaces).await?;
        let (ring_name, shards) = ring.as_ref().map_or(("", 1), |ring| (&ring.ring, ring.shard_count));
        let serve_round = async |since: Instant| {
            let jobs: Vec<_> = namespaces.iter().map(|namespace| job_in(namespace, shards)).collect();
            for job in &jobs {
                let submitted = timeout(TIMEOUT, submit(job)).await.cannot("submit work")?;
                submitted.map_err(|error| Error::new(format!("cannot submit {job:?}: {error}")))?;
            }
            let served = async {
                for job in &jobs {
                    while !is_served(job).await {
                        sleep(POLL).await;
                    }
                }
                since.elapsed()
            };
            Result::Ok(timeout_at(since + LONGEST_WAIT, served).await.ok())
        };
        if serve_round(Instant::now()).await?.is_none() {
            let problem = format!("has not served its work within {LONGEST_WAIT:?}, with no fault");
            return Err(replicas[0].process.failure(&problem));
        }

        let mut rows = Vec::new();
        for (done, &trial) in (1..).zip(trials) {
            let victim = victim(&self.ledger(ring_name, shards)?, &replicas);
            let struck =
                self.strike(trial, |act| act(&replicas[victim]), |act| replicas.iter().for_each(act)).await?;
            let served_after = serve_round(struck).await?;
            replicas.iter().for_each(|it| it.proxy.lift_all());
            replicas[victim].process.resume();
            sleep(AFTERMATH).await;

            let ended = replicas.iter().enumerate().filter_map(|(index, replica)| {
                let status = replica.process.exit_status()?;
                let is_meant = trial == Trial::Kill || (trial == Trial::Terminate && status.success());
                (index != victim || !is_meant).then(|| (replica.name.clone(), status))
            });
            let exits = ended.collect();
            if done < trials.len() {
                self.repair(ring.as_ref(), &mut replicas, victim).await?;
            }
            let (from, until) = (judged_until, Timestamp::now());
            let mut ledger = self.ledger(ring_name, shards)?;
            ledger.writes.retain(|write| {
                (from..until).contains(&write.answered) && index_of(&replicas, write.sender()).is_some()
            });
            judged_until = until;
            rows.push(Row { trial, served_after, exits, foreign_writes: ledger.foreign_writes() });
        }
        Ok(FaultTable { rows })
    }

    /// Waits until the replicas' ring has settled. `None` if they found no ring.
    async fn ring_of(&self, replicas: &[Replica]) -> Result<Option<RingStatus>> {
        let began = Instant::now();
        while began.elapsed() < FOUNDING {
            replicas.iter().try_for_each(|replica| replica.process.ensure_running())?;
            // The ring of an earlier table may be here too.
            for (name, ring) in self.rings()? {
                if replicas.iter().any(|replica| ring.users.contains(&replica.name)) {
                    return self.rig(&name.namespace, &name.name).settle(replicas).await.map(Some);
                }
            }
            sleep(POLL).await;
        }
        Ok(None)
    }

    /// Gives the victim, and any replica that has ended, a new process, as a Deployment would.
    async fn repair(&self, ring: Option<&RingStatus>, replicas: &mut [Replica], victim: usize) -> Result<()> {
        for (index, replica) in replicas.iter_mut().enumerate() {
            if index == victim || replica.process.exit_status().is_some() {
                // An operator that ignores SIGTERM is killed.
                replica.replace().await.or_else(|_| replica.respawn())?;
            }
        }
        let Some(ring) = ring else { return Ok(()) };
        self.rig(&ring.namespace, &ring.ring).settle(replicas).await.map(drop)
    }

    /// Returns the moment that the time counts from. `victim` and `all` apply an action to those replicas.
    pub(super) async fn strike(
        &self,
        trial: Trial,
        victim: impl Fn(&dyn Fn(&Replica)),
        all: impl Fn(&dyn Fn(&Replica)),
    ) -> Result<Instant> {
        match trial {
            Trial::WatchesForbidden => victim(&|it| refuse(it, Requests::watches(), Fault::Forbidden)),
            Trial::WatchesSilent => victim(&|it| _ = it.proxy.inject(Requests::watches(), Fault::Silence)),
            Trial::OpenWatchesSilent => {
                victim(&|it| _ = it.proxy.inject(Requests::watches().except_leases(), Fault::SilenceOpen))
            }
            Trial::Unauthorized => victim(&|it| refuse(it, Requests::all(), Fault::Unauthorized)),
            Trial::Partition => victim(&|it| _ = it.proxy.inject(Requests::all(), Fault::Partition)),
            Trial::Kill => victim(&|it| it.process.kill()),
            Trial::Pause => victim(&|it| it.process.pause()),
            Trial::Terminate => victim(&|it| it.process.terminate()),
            Trial::AllLoseRights => {
                all(&|it| refuse(it, Requests::all(), Fault::Forbidden));
                sleep(OUTAGE).await;
                all(&|it| it.proxy.lift_all());
            }
            Trial::ApiServerDown => {
                self.kill_api_server();
                sleep(OUTAGE).await;
                self.restart_api_server().await?;
            }
        }
        Ok(Instant::now())
    }
}

pub(super) fn refuse(replica: &Replica, requests: Requests, fault: Fault) {
    replica.proxy.inject_now(requests, fault);
    // The API server authorises a watch only when it opens, so one that is open would go on working.
    replica.proxy.reset_watches();
}

fn job_in(namespace: &str, shards: u16) -> Job {
    let prefix = format!("job-{:08x}", fastrand::u32(..));
    Job::new(namespace, name_in_shard(&prefix, shard_of(namespace, shards), shards))
}

/// Those that the ring lists, or else one in each shard.
fn namespaces_for(ring: Option<&RingStatus>) -> Vec<String> {
    match ring {
        Some(ring) if !ring.namespaces.is_empty() => ring.namespaces.clone(),
        Some(ring) => {
            (0..ring.shard_count).map(|shard| name_in_shard("team", shard, ring.shard_count)).collect()
        }
        None => vec!["team-0".into()],
    }
}

/// The holder of shard 0, or of the first shard in use. Without a ring, the replica that wrote last.
fn victim(ledger: &Ledger, replicas: &[Replica]) -> usize {
    let holders = ledger.terms.range(UNSHARDED..).map(|(_, terms)| Some(&*terms.last()?.holder));
    let writers = ledger.writes.iter().rev().map(|write| write.sender());
    holders.chain(writers).find_map(|name| index_of(replicas, name)).unwrap_or(0)
}

fn index_of(replicas: &[Replica], name: Option<&str>) -> Option<usize> {
    replicas.iter().position(|replica| Some(&*replica.name) == name)
}
