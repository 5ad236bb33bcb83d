//! What one run of the operator shows about it: whether it starts, whether it can wait on a standby, and whether
//! it bears its shards.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::FutureExt;
use tokio_util::task::AbortOnDropHandle;

use super::health::Target;
use super::ports::find_open;
use crate::protocol::{Moment, secs};
use crate::wrap::instance::{Instance, View};
use crate::wrap::policy::Waiting;
use crate::wrap::shared::{Shared, State};

/// An operator with a bad setting often gets as far as its first request. So it has run only if it is still up
/// this long after it became ready.
const STAYS_UP: Duration = secs(3);

/// How long after that a sharded operator may need to reach the object that crashes it.
const BEARS_ITS_SHARDS: Duration = secs(10);

pub(super) struct Vetting {
    /// Ends with the cause if a startup or liveness probe fails.
    probing: Option<AbortOnDropHandle<String>>,
    _finding_ports: AbortOnDropHandle<()>,
    /// When its startup probe had passed.
    began: Moment,
    ready_since: Option<Moment>,
    /// It counted as ready only because a port or a request was no longer waited for.
    was_waited_out: bool,
}

impl Vetting {
    pub(super) fn begin(shared: &Arc<Shared>, instance: &Arc<Instance>, target: Target) -> Self {
        let probing = shared.options.probes.clone().watch_over(Arc::clone(instance), target);
        let finding = find_open(Arc::clone(shared), Arc::clone(instance));
        Self {
            probing: Some(AbortOnDropHandle::new(tokio::spawn(probing))),
            _finding_ports: AbortOnDropHandle::new(tokio::spawn(finding)),
            began: instance.started,
            ready_since: None,
            was_waited_out: false,
        }
    }

    /// Passes on what is new. Returns the cause, once, if the operator has failed.
    pub(super) fn review(&mut self, shared: &Shared, instance: &Instance) -> Option<String> {
        if let Some(ended) = self.probing.as_mut().and_then(|it| it.now_or_never()) {
            self.probing = None;
            return ended.ok();
        }
        let (now, period, condition) = (Moment::now(), shared.ring().timing().period, instance.condition());
        if condition.is_in_startup || condition.is_suspended {
            self.began = now;
        }
        let mut state = shared.state.lock();
        let State { rollout, standbys, culprits, calls, .. } = &mut *state;
        let limit = rollout.start_limit(period);
        let is_overdue = now.since(self.began) >= limit;
        let closed = calls.ports.iter().find(|&&port| condition.open.iter().all(|it| it.port() != port));
        let unready = condition.unready.clone().or_else(|| Some(format!("its port {} is not open", closed?)));

        if instance.is_rehearsing() {
            let has_called = instance.last_call(now).is_some();
            if has_called {
                self.began = now;
            }
            // An operator may wait for a call before it makes a request.
            if has_called || (is_overdue && condition.unready.is_none()) {
                // Calls can go to it as soon as the old version has closed its ports, as they would bare.
                instance.condition.lock().objection.clone_from(&unready);
                if rollout.pass_rehearsal() || unready != condition.objection {
                    shared.wake_ring();
                }
            }
            return None;
        }

        let has_lost_election = instance.has_lost_election.load(Ordering::Relaxed);
        let is_standby = instance.tenures.get().is_none() && !shared.options.runs_on_standbys;
        if is_standby {
            let has_written = instance.has_written.load(Ordering::Relaxed);
            standbys.saw_standby(&Waiting {
                has_written,
                has_lost_election,
                is_ready: unready.is_none(),
                is_overdue,
            });
        } else if let Some(&elects_first) = instance.elects_first.get() {
            standbys.saw_holder(elects_first);
        }
        // One that does without that write is ready after about its usual start, and disturbs nothing.
        let is_late = now.since(self.began) >= rollout.start() * 2 + STAYS_UP;
        if instance.is_refused_standby() && unready.is_some() && is_late {
            rollout.note_need_to_write();
        }

        // A new version may have dropped a port, only the leader may open one, and an operator may wait for a call
        // before it makes a request. All would be ready bare.
        let has_begun =
            if is_standby { has_lost_election } else { instance.last_call(now).is_some() || is_overdue };
        if self.ready_since.is_none() {
            self.was_waited_out = unready.is_some() || instance.last_call(now).is_none();
        }
        let unready = if is_overdue { condition.unready } else { unready };
        self.ready_since = (has_begun && unready.is_none()).then(|| self.ready_since.unwrap_or(now));
        let waits = (is_standby && !has_begun).then(|| "it has not asked for its election yet".to_owned());
        let objection = unready.clone().or(waits);
        // Standbys hold calls until they hear that the operator is ready.
        if objection != condition.objection {
            shared.wake_ring();
        }
        instance.condition.lock().objection = objection;
        instance.condition.lock().is_overdue = is_overdue;

        let Some(since) = self.ready_since else {
            let has_failed = is_overdue && rollout.is_on_trial() && instance.tenures.get().is_some();
            return unready
                .filter(|_| has_failed)
                .map(|why| format!("not ready after {} s: {why}", limit.as_secs()));
        };
        if now.since(since) >= STAYS_UP && !std::mem::replace(&mut instance.condition.lock().has_run, true) {
            // What was only waited out says nothing of how long a start takes.
            rollout.pass(if self.was_waited_out { Duration::ZERO } else { since.since(instance.started) });
            shared.wake_ring();
        }
        if let View::Sharded { shards, .. } = &instance.view
            && now.since(since) >= BEARS_ITS_SHARDS
        {
            culprits.survived(shards, now);
        }
        None
    }
}
