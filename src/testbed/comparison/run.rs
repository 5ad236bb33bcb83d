//! One event on one side: a steady stream of jobs and calls, the event in its midst, and what came of it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rustix::process::Signal;
use tokio::time::{Instant, interval, sleep, timeout};

use super::deployment::{Deployment, Version};
use super::pod::Pod;
use super::table::{CALL_PERIOD, JOB_PERIOD};
use super::{Event, Outcome, Workload, identity};
use crate::testbed::error::{Context, Error, Result};
use crate::testbed::fault_table::refuse;
use crate::testbed::wait::{POLL, TIMEOUT, retry};
use crate::testbed::{ControlPlane, Fault, Job, Replica, Requests, Trial};

pub(super) const NAMESPACE: &str = "team";
/// How long a broken version is given to replace the working one.
const STALL: Duration = Duration::from_secs(20);
/// How long the last jobs are waited for. With the default aftermath, that outlasts a default liveness
/// probe and grace period.
const PATIENCE: Duration = Duration::from_secs(55);
const SLOW_START: Duration = Duration::from_secs(65);

pub(super) struct Run<'a, W> {
    pub(super) deployment: Deployment<'a>,
    workload: &'a W,
    event: Event,
    version: Version,
    jobs: RefCell<Vec<Job>>,
    /// The jobs that have not been seen served, oldest first, and when each was submitted.
    waiting: RefCell<VecDeque<(Job, Instant)>>,
    longest_wait: Cell<Duration>,
    outcome: RefCell<Outcome>,
}

impl<'a, W: Workload> Run<'a, W> {
    pub(super) fn new(
        plane: &'a ControlPlane,
        workload: &'a W,
        event: Event,
        bare: Version,
        version: Version,
    ) -> Self {
        let first = match event {
            _ if event.is_first_rollout() => bare,
            Event::SlowStart => version.clone().beginning_with("sleep 65"),
            _ => version.clone(),
        };
        let deployment = Deployment::new(plane, first);
        let (jobs, waiting, longest_wait, outcome) = Default::default();
        Self { deployment, workload, event, version, jobs, waiting, longest_wait, outcome }
    }

    /// Waits until the pods are ready and serve a job.
    pub(super) async fn warm_up(&self) -> Result<()> {
        if self.event == Event::SlowStart {
            return Ok(());
        }
        self.submit(Duration::ZERO).await?;
        let serves = async {
            until(|| self.deployment.is_rolled_out()).await;
            self.drain().await;
        };
        timeout(TIMEOUT, serves).await.map_err(|_| {
            let problem = format!("is not ready or serves nothing after {TIMEOUT:?}, with no fault");
            let pod = self.deployment.pods().pop();
            pod.map_or_else(
                || Error::new("no pod was started"),
                |it| it.replica.lock().process.failure(&problem),
            )
        })
    }

    pub(super) async fn measure(&self, aftermath: Duration) -> Result<Outcome> {
        // Standbys of either kind get time to take their places.
        sleep(if self.event == Event::SlowStart { SLOW_START } else { aftermath / 2 }).await;
        self.longest_wait.take();
        let happen = async {
            // The blow falls while no job is in hand. One that it cut in two by chance would be repeated
            // on that side alone.
            let victim = self.strike().await?;
            let follow = async {
                let failure = self.follow(victim.as_deref()).await.err();
                self.outcome.borrow_mut().failure = failure.map(|it| it.to_string());
                sleep(aftermath).await;
            };
            tokio::select! {
                () = follow => {}
                error = self.submit_steadily() => return Err(error),
                () = self.observe() => {}
            }
            Ok(())
        };
        tokio::select! {
            happened = happen => happened?,
            () = self.call_steadily() => {}
        }
        let is_served = timeout(PATIENCE, self.drain()).await.is_ok();
        self.conclude(is_served).await
    }

    /// What happens at once, or while no job could be served anyway. Returns the pod that was at work.
    async fn strike(&self) -> Result<Option<Rc<Pod>>> {
        if self.event == Event::SlowStart {
            return Ok(None);
        }
        let (victim, pods) = (self.pod_at_work()?, self.deployment.pods());
        match self.event {
            Event::Rollout | Event::FirstRollout => {
                self.deployment.roll_out(self.version.clone().counted_as(&self.deployment.version()));
            }
            // Go and Java do not get on with libfaketime, so the operator keeps the true time.
            Event::FirstRolloutWithClockAhead => self.deployment.roll_out(
                (self.version.clone().counted_as(&self.deployment.version()))
                    .with_variable("LD_PRELOAD", faketime().display())
                    .with_variable("FAKETIME", "+15s")
                    .with_variable("FAKETIME_DONT_FAKE_MONOTONIC", 1)
                    .beginning_with("unset LD_PRELOAD"),
            ),
            Event::SecondKubeconfig => {
                let kubeconfig = self.deployment.plane.kubeconfig().display();
                self.deployment.roll_out(self.version.clone().with_variable("KUBECONFIG", kubeconfig));
            }
            Event::LockForLife => {
                identity::lock_for_life(&victim).await?;
                refuse(&victim.replica.lock(), Requests::watches().except_leases(), Fault::Forbidden);
            }
            Event::BrokenRollout => self.deployment.roll_out(self.version.clone().beginning_with("exit 1")),
            Event::LongStep(seconds) | Event::DeletedInStep(seconds) => {
                let job = self.submit(Duration::from_secs(seconds)).await?;
                let begun = until(|| self.effects(&job, &victim.output()) > Some(0));
                timeout(TIMEOUT, begun).await.cannot("see the step begin")?;
                if self.event == Event::DeletedInStep(seconds) {
                    victim.deleted.cancel();
                }
            }
            Event::Crash => victim.signal_operator(Signal::KILL)?,
            Event::Hang => victim.signal_operator(Signal::STOP)?,
            Event::ListOnly => {
                for pod in pods {
                    refuse(&pod.replica.lock(), Requests::watches().except_leases(), Fault::Forbidden);
                }
            }
            Event::Fault(Trial::Terminate) => victim.deleted.cancel(),
            Event::Fault(trial) => {
                if trial == Trial::Pause {
                    victim.signal_operator(Signal::STOP)?;
                }
                let each = |act: &dyn Fn(&Replica)| pods.iter().for_each(|pod| act(&pod.replica.lock()));
                let on_victim = |act: &dyn Fn(&Replica)| act(&victim.replica.lock());
                self.deployment.plane.strike(trial, on_victim, each).await?;
            }
            _ => {}
        }
        Ok(Some(victim))
    }

    /// The part of the event that takes time while jobs arrive. An error here is the operator's failure.
    async fn follow(&self, victim: Option<&Pod>) -> Result<()> {
        let rolled_out =
            async |limit| timeout(limit, until(|| self.deployment.is_rolled_out())).await.is_ok();
        match (self.event, victim) {
            (event, _)
                if (event == Event::Rollout || event.is_first_rollout()) && !rolled_out(TIMEOUT).await =>
            {
                Err(Error::new("the rollout did not finish"))
            }
            (event, _) if event.is_first_rollout() => {
                self.deployment.scale(self.version.clone());
                Ok(())
            }
            (Event::BrokenRollout, _) if rolled_out(STALL).await => {
                Err(Error::new("the rollout went through"))
            }
            (Event::SecondKubeconfig, _) => {
                let has_started = rolled_out(STALL).await;
                let newest = self.deployment.pods().pop().ok_or_else(|| Error::new("no pod was started"))?;
                identity::keep_kubeconfig(self.deployment.plane, &newest, has_started)
            }
            (Event::LockForLife, Some(first)) => {
                let has_moved = || self.pod_at_work().is_ok_and(|it| it.name != first.name);
                match timeout(STALL, until(has_moved)).await {
                    Ok(()) => identity::lock_for_life(&*self.pod_at_work()?).await,
                    Err(_no_successor) => Ok(()),
                }
            }
            (Event::LaterPageFails, Some(pod)) => identity::stream_list(pod).await,
            (Event::PresentsToken, Some(pod)) => identity::present_token(self.deployment.plane, pod).await,
            (Event::CopiesAddress, Some(pod)) => identity::copy_address(pod).await,
            (Event::ManyConnections, Some(pod)) => identity::crowd(pod).await,
            _ => Ok(()),
        }
    }

    /// The one that last wrote something for a job.
    fn pod_at_work(&self) -> Result<Rc<Pod>> {
        let (writes, pods) = (self.deployment.plane.audit(Requests::writes())?, self.deployment.pods());
        let mut for_jobs =
            writes.iter().rev().filter(|it| it.namespace == NAMESPACE || it.name.contains("job-"));
        let pod = for_jobs.find_map(|write| pods.iter().find(|pod| write.sender() == Some(&pod.name)));
        pod.cloned().ok_or_else(|| Error::new("no pod has written in a job's namespace, or under its name"))
    }

    async fn submit(&self, step: Duration) -> Result<Job> {
        let job = Job { step, ..Job::new(NAMESPACE, format!("job-{:08x}", fastrand::u32(..))) };
        // An API server that has just started refuses some requests, and so does a webhook that is down.
        let submit = || self.workload.submit(self.deployment.plane, &job);
        let began = Instant::now();
        retry("a job to be accepted", &[], submit).await?;
        self.jobs.borrow_mut().push(job.clone());
        self.waiting.borrow_mut().push_back((job.clone(), began));
        Ok(job)
    }

    async fn submit_steadily(&self) -> Error {
        loop {
            if let Err(error) = self.submit(Duration::ZERO).await {
                return error;
            }
            sleep(JOB_PERIOD).await;
        }
    }

    async fn observe(&self) {
        loop {
            self.drain().await;
            sleep(POLL).await;
        }
    }

    /// Waits for each job in turn. A later one that is served first has waited less, so the longest wait is right.
    async fn drain(&self) {
        let oldest = || self.waiting.borrow().front().cloned();
        while let Some((job, submitted)) = oldest() {
            while !self.workload.is_served(self.deployment.plane, &job).await {
                sleep(POLL * 3).await;
            }
            self.longest_wait.set(self.longest_wait.get().max(submitted.elapsed()));
            self.waiting.borrow_mut().pop_front();
        }
    }

    async fn call_steadily(&self) {
        let call = async |endpoint| match endpoint {
            Some(addr) => timeout(Duration::from_secs(2), self.workload.call(addr)).await.unwrap_or(false),
            None => false,
        };
        let (mut ticks, mut open, mut turn) = (interval(CALL_PERIOD), FuturesUnordered::new(), 0);
        loop {
            tokio::select! {
                _ = ticks.tick() => {
                    turn += 1;
                    open.extend(self.version.ports.iter().map(|port| call(self.deployment.endpoint(port, turn))));
                }
                Some(is_answered) = open.next() => {
                    let mut outcome = self.outcome.borrow_mut();
                    outcome.calls += 1;
                    outcome.failed_calls += usize::from(!is_answered);
                }
            }
        }
    }

    fn effects(&self, job: &Job, output: &str) -> Option<usize> {
        Some(output.matches(&self.workload.effect(job)?).count())
    }

    async fn conclude(&self, is_served: bool) -> Result<Outcome> {
        let logs: Vec<_> =
            self.deployment.pods().iter().map(|pod| (pod.name.clone(), pod.output())).collect();
        let output: String = logs.iter().map(|(_, log)| &**log).collect();
        let jobs = self.jobs.take();
        let repeated_effects: Option<usize> =
            jobs.iter().map(|job| Some(self.effects(job, &output)?.saturating_sub(1))).sum();
        let mut lost = 0;
        for (job, _) in self.waiting.take() {
            let has_begun = self.effects(&job, &output) > Some(0);
            lost += usize::from(has_begun && !self.workload.is_served(self.deployment.plane, &job).await);
        }
        Ok(Outcome {
            wait: is_served.then(|| self.longest_wait.get()),
            repeated_effects,
            lost_writes: repeated_effects.map(|_| lost),
            foreign_writes: self.deployment.plane.foreign_writes()?,
            logs,
            ..self.outcome.take()
        })
    }
}

pub(super) fn faketime() -> PathBuf {
    format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH).into()
}

async fn until(is_so: impl Fn() -> bool) {
    while !is_so() {
        sleep(POLL).await;
    }
}
