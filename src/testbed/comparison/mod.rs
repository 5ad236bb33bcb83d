//! The same events on anyone's operator twice, bare and under `dogwatch wrap`.

mod deployment;
mod identity;
mod pod;
mod probe;
mod run;
mod table;

use std::fmt::Display;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use futures::future::{try_join, try_join_all};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::timeout;

use self::deployment::Version;
use self::run::Run;
pub use self::table::{Event, EventRow, EventTable, Outcome};
use super::error::{Context, Error, Result};
use super::guard::Scratch;
use super::objects::documents;
use super::{ControlPlane, Job};

/// A control plane and its pods take a core while they start. Runs start one at a time, so that those which are
/// being timed have the others.
static STARTING: Mutex<()> = Mutex::const_new(());
/// A start that takes longer than this is waiting, not computing.
const LONGEST_TURN: Duration = Duration::from_secs(5);

/// Work for an operator, and how to see it done.
pub trait Workload {
    /// Gives the operator a job. After an error it is called again with the same one.
    fn submit(
        &self,
        plane: &ControlPlane,
        job: &Job,
    ) -> impl Future<Output = std::result::Result<(), impl Display>>;

    /// Whether the operator has made all its writes for the job.
    fn is_served(&self, plane: &ControlPlane, job: &Job) -> impl Future<Output = bool>;

    /// What the operator prints as it begins a job's step, which stands for an effect outside Kubernetes. If there
    /// is such a text, `submit` must make that step last for [`Job::step`]. Without one, effects and lost
    /// writes are not counted, and the events with a step do not apply.
    fn effect(&self, _job: &Job) -> Option<String> {
        None
    }

    /// One call to a port of a Service, at a ready pod. By default, any answer to `GET /` will do.
    fn call(&self, pod: SocketAddr) -> impl Future<Output = bool> {
        async move { probe::get(&format!("http://{pod}/")).await.is_some() }
    }
}

/// Runs events against an operator's manifests as they are, and as `dogwatch inject` leaves them.
///
/// The testbed plays the Deployment's controller and the kubelet. The container's `command` runs on this machine,
/// with an in-cluster account that has all rights. It needs Linux, `unshare` and user namespaces. Pods share the
/// network, so the operator must listen on its `status.podIP` alone.
///
/// ```no_run
/// use dogwatch::testbed::{Comparison, Error, Event, Workload};
///
/// # async fn test(manifests: &str, widgets: impl Workload) -> Result<(), Error> {
/// let table = Comparison::new("dogwatch", manifests).run(&Event::all(), &widgets).await?;
/// assert!(table.worse().is_empty(), "{table}");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Comparison {
    dogwatch: PathBuf,
    manifests: String,
    inject_args: Vec<String>,
    aftermath: Duration,
}

impl Comparison {
    /// `dogwatch` is the program. `manifests` has one Deployment with one container, the Services that select its
    /// pods, and whatever else the operator needs, such as CRDs.
    pub fn new(dogwatch: impl Into<PathBuf>, manifests: impl Into<String>) -> Self {
        Self {
            dogwatch: dogwatch.into(),
            manifests: manifests.into(),
            inject_args: Vec::new(),
            aftermath: Duration::from_secs(20),
        }
    }

    /// Adds arguments for `dogwatch inject`.
    pub fn inject_args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.inject_args.extend(args.into_iter().map(Into::into));
        self
    }

    /// How long jobs go on arriving after each event, in place of 20 s. The last consequence of an event may come
    /// a lease period later, so a shorter time can miss it. Half as long passes between the first job and the event.
    pub fn aftermath(mut self, aftermath: Duration) -> Self {
        self.aftermath = aftermath;
        self
    }

    /// Runs each event on each side, on a control plane of its own. As many events run at once as the machine has
    /// cores, and one more.
    ///
    /// # Errors
    /// If the manifests cannot be injected or applied, or if the operator does not serve work with no fault.
    pub async fn run(&self, events: &[Event], workload: &impl Workload) -> Result<EventTable> {
        let mut bare = documents(&self.manifests)?;
        let container = container_in(&mut bare)?;
        let has_liveness_probe = container.get("livenessProbe").is_some();
        let command =
            container["command"].as_array_mut().ok_or(Error::new("the container needs a `command`"))?;
        command.splice(..0, pod::PROLOGUE.map(Value::from));
        let wrapped = self.inject(&bare).await?;

        let places = Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from) + 1);
        let row = async |&event| {
            let _place = places.acquire().await;
            let obstacle = match event {
                Event::Hang if !has_liveness_probe => Some("it has no liveness probe"),
                Event::FirstRolloutWithClockAhead if !run::faketime().exists() => {
                    Some("libfaketime is missing")
                }
                Event::ServiceCalls if bare.iter().all(|it| it["kind"] != "Service") => {
                    Some("it has no Service")
                }
                Event::LongStep(_) | Event::DeletedInStep(_)
                    if workload.effect(&Job::new("", "")).is_none() =>
                {
                    Some("the workload has no step whose length can be set")
                }
                _ => None,
            };
            let side = async |name, manifests| {
                let outcome = one_side(event, self.aftermath, &bare, manifests, workload).await;
                outcome.map_err(|error| Error::new(format!("{event:?}, {name}: {error}")))
            };
            let outcomes = match obstacle {
                Some(reason) => Err(reason),
                None => Ok(try_join(side("bare", &bare), side("wrapped", &wrapped)).await?.into()),
            };
            Result::Ok(EventRow { event, outcomes })
        };
        Ok(EventTable { rows: try_join_all(events.iter().map(row)).await? })
    }

    async fn inject(&self, bare: &[Value]) -> Result<Vec<Value>> {
        let scratch = Scratch::new()?;
        let input =
            scratch.write("bare.yaml", bare.iter().map(|it| format!("---\n{it}\n")).collect::<String>())?;
        let output =
            Command::new(&self.dogwatch).arg("inject").arg(input).args(&self.inject_args).output().await;
        let output = output.cannot(format!("run {}", self.dogwatch.display()))?;
        if !output.status.success() {
            return Err(Error::new(format!("cannot inject: {}", String::from_utf8_lossy(&output.stderr))));
        }
        let mut wrapped = documents(&String::from_utf8_lossy(&output.stdout))?;
        // No init container runs to copy the program.
        container_in(&mut wrapped)?["command"][0] = json!(self.dogwatch);
        Ok(wrapped)
    }
}

fn container_in(manifests: &mut [Value]) -> Result<&mut Value> {
    let deployment = manifests.iter_mut().find(|it| it["kind"] == "Deployment");
    let container = deployment.and_then(|it| it.pointer_mut("/spec/template/spec/containers/0"));
    container
        .filter(|it| it.is_object())
        .ok_or_else(|| Error::new("the manifests have no Deployment with a container"))
}

async fn one_side(
    event: Event,
    aftermath: Duration,
    bare: &[Value],
    own: &[Value],
    workload: &impl Workload,
) -> Result<Outcome> {
    let turn = STARTING.lock().await;
    let plane = ControlPlane::builder().audit_lease_bodies().start().await?;
    plane.create_namespaces([run::NAMESPACE]).await?;
    let apply = async |manifests: &[Value]| {
        let mut stored = Vec::new();
        for object in manifests {
            stored.push(plane.apply_object(object).await?);
        }
        Version::of(&stored)
    };
    let run = Run::new(&plane, workload, event, apply(bare).await?, apply(own).await?);
    let measure = async {
        let mut warm_up = pin!(run.warm_up());
        let early = timeout(LONGEST_TURN, &mut warm_up).await;
        drop(turn);
        match early {
            Ok(warm) => warm?,
            Err(_still_starting) => warm_up.await?,
        }
        run.measure(aftermath).await
    };
    tokio::select! {
        outcome = measure => outcome,
        error = run.deployment.run() => Err(error),
    }
}
