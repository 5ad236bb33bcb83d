//! Checks every session that this replica serves, once a period and at its deadline, off the reconcile path.

use std::{collections::HashMap, sync::Arc, time::Duration};

use dogwatch::Handle;
use k8s_openapi::jiff::Timestamp;
use kube::{Resource, ResourceExt};
use tokio::{
    sync::Notify,
    task::JoinHandle,
    time::{Instant, MissedTickBehavior, interval},
};

/// How often the list of sessions is read again, if the period is not shorter still.
const SWEEP: Duration = Duration::from_secs(2);

/// One session's task, which ends when the session is no longer listed.
struct Round {
    task: JoinHandle<()>,
    version: Option<String>,
    /// Has the task ask for its alarm again.
    changed: Arc<Notify>,
}

impl Drop for Round {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Runs for ever. Each session that `sessions` lists gets a task of its own, so a check that hangs
/// or panics touches no other.
///
/// `check` is given the session's namespace and name, to read its present state by, and the memory
/// that its previous check returned. That memory starts afresh with each tenure. `alarm` is given
/// the same, and names the time for a check out of turn. It must not name one twice.
pub async fn patrol<K, M, F>(
    handle: Handle,
    period: Duration,
    sessions: impl Fn() -> Vec<Arc<K>>,
    check: impl Fn(String, String, M) -> F + Clone + Send + 'static,
    alarm: impl Fn(&str, &str, &M) -> Option<Timestamp> + Clone + Send + 'static,
) where
    K: Resource,
    M: Default + Send + 'static,
    F: Future<Output = M> + Send + 'static,
{
    let mut rounds = HashMap::<String, Round>::new();
    let mut sweeps = interval(SWEEP.min(period));
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        sweeps.tick().await;
        let mut previous = std::mem::take(&mut rounds);
        for session in sessions() {
            let (Some(uid), Some(namespace)) = (session.uid(), session.namespace()) else { continue };
            let version = session.resource_version();
            if let Some(mut round) = previous.remove(&uid).filter(|round| !round.task.is_finished()) {
                if round.version != version {
                    round.version = version;
                    round.changed.notify_one();
                }
                rounds.insert(uid, round);
            } else if let Some(tenure) = handle.tenure(&namespace) {
                let changed = Arc::<Notify>::default();
                let checks = repeat(
                    period,
                    namespace,
                    session.name_any(),
                    changed.clone(),
                    check.clone(),
                    alarm.clone(),
                );
                let task = tokio::spawn(async move {
                    tenure.token().run_until_cancelled(checks).await;
                });
                rounds.insert(uid, Round { task, version, changed });
            }
        }
    }
}

async fn repeat<M: Default, F: Future<Output = M>>(
    period: Duration,
    namespace: String,
    name: String,
    changed: Arc<Notify>,
    check: impl Fn(String, String, M) -> F,
    alarm: impl Fn(&str, &str, &M) -> Option<Timestamp>,
) {
    // A random phase spreads a shard's probes over the period.
    let mut ticks = tokio::time::interval_at(Instant::now() + period.mul_f64(fastrand::f64()), period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let mut memory = M::default();
    loop {
        let left = alarm(&namespace, &name, &memory)
            .map(|at| Duration::try_from(at.duration_since(Timestamp::now())).unwrap_or_default());
        tokio::select! {
            _ = ticks.tick() => {}
            () = tokio::time::sleep(left.unwrap_or(period).min(period)), if left.is_some_and(|left| left < period) => {
                ticks.reset();
            }
            () = changed.notified() => continue,
        }
        // Boxed, so that a session waiting for its turn costs a timer and not a whole check.
        memory = Box::pin(check(namespace.clone(), name.clone(), memory)).await;
    }
}
