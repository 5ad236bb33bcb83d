//! Checks every session that this replica serves, once a period and at its deadline, off the reconcile path.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::operator::read::clock;
use dogwatch::Handle;
use k8s_openapi::jiff::Timestamp;
use kube::{Resource, ResourceExt};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{Instant, MissedTickBehavior, interval};

/// How often the list of sessions is read again, if the period is not shorter still.
const SWEEP: Duration = Duration::from_secs(2);
/// How often what was kept about objects that are gone is dropped.
pub const HOUSEKEEPING: Duration = Duration::from_secs(60);

/// One session's task, which ends when the session is no longer listed.
struct Scheduled {
    task: JoinHandle<()>,
    version: Option<String>,
    /// Notified when the session changes, so that its task works out its next deadline again.
    changed: Arc<Notify>,
}

impl Drop for Scheduled {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Something that is done to each session on a schedule. A check gets the session's namespace and name and
/// not the object, so that it reads the present state from the cache.
pub trait Check: Send + Sync + 'static {
    /// What one check of a session leaves for the next. It starts empty each time this replica takes over the
    /// shard.
    type Memory: Default + Send;

    fn sessions(&self) -> Vec<Arc<impl Resource>>;

    fn check(
        &self,
        namespace: &str,
        name: &str,
        memory: &mut Self::Memory,
    ) -> impl Future<Output = ()> + Send;

    /// When to check the session ahead of its next period. A time that has passed causes a check at once, so
    /// it must not be returned again after that check.
    fn alarm(&self, _namespace: &str, _name: &str, _memory: &Self::Memory) -> Option<Timestamp> {
        None
    }
}

/// Runs for ever. Each session gets a task of its own, so a check that hangs or panics touches no other.
pub async fn run(handle: Handle, period: Duration, check: impl Check) {
    let check = Arc::new(check);
    let mut tasks = HashMap::<String, Scheduled>::new();
    let mut sweeps = interval(SWEEP.min(period));
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        sweeps.tick().await;
        let mut previous = std::mem::take(&mut tasks);
        for session in check.sessions() {
            let (Some(uid), Some(namespace)) = (session.uid(), session.namespace()) else { continue };
            let version = session.resource_version();
            if let Some(mut scheduled) =
                previous.remove(&uid).filter(|scheduled| !scheduled.task.is_finished())
            {
                if scheduled.version != version {
                    scheduled.version = version;
                    scheduled.changed.notify_one();
                }
                tasks.insert(uid, scheduled);
            } else if let Some(tenure) = handle.tenure(&namespace) {
                let changed = Arc::<Notify>::default();
                let checks = repeat(period, namespace, session.name_any(), changed.clone(), check.clone());
                let task = tokio::spawn(async move {
                    tenure.token().run_until_cancelled(checks).await;
                });
                tasks.insert(uid, Scheduled { task, version, changed });
            }
        }
    }
}

/// Runs for ever.
pub async fn every<C>(period: Duration, context: Arc<C>, chore: fn(&C)) {
    loop {
        tokio::time::sleep(period).await;
        chore(&context);
    }
}

async fn repeat<C: Check>(
    period: Duration,
    namespace: String,
    name: String,
    changed: Arc<Notify>,
    check: Arc<C>,
) {
    // All of a shard's sessions get their task at the same moment. A random first delay spreads their probes
    // over the period.
    let mut ticks = tokio::time::interval_at(Instant::now() + period.mul_f64(fastrand::f64()), period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let mut memory = C::Memory::default();
    loop {
        let left = check
            .alarm(&namespace, &name, &memory)
            .map(|at| Duration::try_from(at.duration_since(clock::now())).unwrap_or_default());
        tokio::select! {
            _ = ticks.tick() => {}
            () = tokio::time::sleep(left.unwrap_or(period).min(period)), if left.is_some_and(|left| left < period) => {
                ticks.reset();
            }
            () = changed.notified() => continue,
        }
        // Boxed, so that a session waiting for its turn costs a timer and not a whole check.
        Box::pin(check.check(&namespace, &name, &mut memory)).await;
    }
}
