//! Three replicas of an operator, each with a user and a fault proxy of its own.

use std::{process::Command, time::Duration};

use tokio::time::{Instant, sleep};

use crate::inspect::{self, RingStatus};
use crate::testbed::{
    ControlPlane, Port, Process, Proxy, Requests, Rights, User,
    error::{Error, Result},
    wait::{PATIENCE, call},
};

const COUNT: usize = 3;

/// An operator that has founded no ring by then is taken to have none.
const FOUNDING: Duration = Duration::from_secs(15);

pub(super) struct Replica {
    pub(super) name: String,
    pub(super) process: Process,
    pub(super) proxy: Proxy,
    admin: Port,
    _user: User,
}

pub(super) struct Replicas<'a> {
    plane: &'a ControlPlane,
    command: &'a dyn Fn() -> Command,
    pub(super) all: Vec<Replica>,
    /// As of when they last settled.
    pub(super) ring: Option<RingStatus>,
}

impl<'a> Replicas<'a> {
    pub(super) async fn start(plane: &'a ControlPlane, command: &'a dyn Fn() -> Command) -> Result<Self> {
        let (mut users, mut this) = (Vec::new(), Self { plane, command, all: Vec::new(), ring: None });
        let run = fastrand::u16(..);
        for number in 0..COUNT {
            let name = format!("replica-{run:04x}-{number}");
            let user = plane.user(&name).await?;
            user.grant(Rights::all()).await?;
            users.push((name, user));
        }
        for (name, user) in users {
            let (proxy, admin) = (user.proxy()?, Port::reserve()?);
            let process = this.spawn(&name, &proxy, &admin)?;
            this.all.push(Replica { name, process, proxy, admin, _user: user });
        }
        let began = Instant::now();
        while this.ring.is_none() && began.elapsed() < FOUNDING {
            sleep(Duration::from_millis(200)).await;
            this.all.iter().try_for_each(|it| it.process.ensure_running())?;
            for ring in call("list the rings", inspect::rings(&plane.client(), None)).await? {
                let status = this.status(&ring.namespace, &ring.name).await?;
                this.ring = this.ring.take().or(Some(status).filter(|it| this.has_joined(it)));
            }
        }
        this.settle().await.map(|()| this)
    }

    fn spawn(&self, name: &str, proxy: &Proxy, admin: &Port) -> Result<Process> {
        let mut command = (self.command)();
        command.env("KUBECONFIG", proxy.kubeconfig()).env("DOGWATCH_IDENTITY", name);
        command.env("DOGWATCH_ADMIN_ADDR", admin.addr().to_string());
        Process::spawn(command, self.plane.dir().join(format!("{name}.log")))
    }

    async fn status(&self, namespace: &str, ring: &str) -> Result<RingStatus> {
        call("read the ring's Leases", inspect::status(&self.plane.client(), namespace, ring)).await
    }

    /// Whether it is these replicas' ring, and not one that ran here earlier.
    fn has_joined(&self, ring: &RingStatus) -> bool {
        let writes = self.plane.audit(Requests::writes().resource("leases")).unwrap_or_default();
        let prefix = format!("{}-", ring.ring);
        ring.shard_count > 0
            && writes.iter().any(|it| it.name.starts_with(&prefix) && self.index_of(it.sender()).is_some())
    }

    pub(super) fn index_of(&self, name: Option<&str>) -> Option<usize> {
        self.all.iter().position(|replica| Some(&*replica.name) == name)
    }

    /// Ends the faults, and gives each of `worn` and any that has ended a new process, as a Deployment would.
    pub(super) async fn renew(&mut self, worn: impl Fn(usize) -> bool) -> Result<()> {
        for index in 0..COUNT {
            let Replica { name, process, proxy, admin, .. } = &self.all[index];
            proxy.lift_all();
            if worn(index) || process.exit_status().is_some() {
                process.terminate();
                let _ = process.wait(Duration::from_secs(10)).await;
                process.kill();
                self.all[index].process = self.spawn(name, proxy, admin)?;
            }
        }
        self.settle().await
    }

    async fn settle(&mut self) -> Result<()> {
        let began = Instant::now();
        while let Some(ring) = &self.ring {
            sleep(Duration::from_millis(500)).await;
            self.all.iter().try_for_each(|it| it.process.ensure_running())?;
            let status = self.status(&ring.namespace, &ring.ring).await?;
            if is_settled(&status) {
                self.ring = Some(status);
                break;
            }
            if began.elapsed() > PATIENCE {
                return Err(Error::new(format!("the ring has not settled after {PATIENCE:?}: {status:?}")));
            }
        }
        Ok(())
    }
}

/// All are healthy and have even shares, and the standbys are filled.
fn is_settled(ring: &RingStatus) -> bool {
    let shares = ring.members.iter().map(|member| member.shards.len());
    let mut shards = ring.shards.iter().filter(|shard| shard.in_scope);
    let wanted = ring.members.iter().map(|member| usize::from(member.standbys_wanted)).min().unwrap_or(0);
    ring.members.len() == COUNT
        && ring.members.iter().all(|member| member.live && member.eligible && !member.draining)
        && shares.clone().sum::<usize>() == shards.clone().count()
        && shares.clone().max() <= shares.min().map(|least| least + 1)
        && shards.all(|it| it.faults.is_empty() && it.standbys.iter().filter(|it| it.ready).count() >= wanted)
}
