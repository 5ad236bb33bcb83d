//! Whether the operator has failed, and what follows from that.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tracing::Span;

use super::Supervisor;
use crate::objects::event::Notice;
use crate::protocol::{Moment, secs};
use crate::wrap::child::deafness::Suspicion;
use crate::wrap::failures::Kind;
use crate::wrap::instance::{Condition, Instance};

/// An elector that is resumed may find its own deadline passed, and exit at its next renewal. An exit this soon is
/// put down to that.
const WAKING: Duration = secs(5);

/// How long a warm standby then has to take the shard. Its own requests may be backing off from the same outage.
const GIVING_WAY: Duration = secs(3);

/// A container is restarted for its operator's sake only after this many lease periods. One that was restarted
/// at every failure would be down too much of the time to report anything.
const YOUNG: u32 = 8;

impl Supervisor {
    /// Whether the operator has exited by itself, or has hung for too long.
    pub(super) fn has_ended(&mut self, instance: &Instance) -> bool {
        let Some((kind, cause)) =
            self.exit().or_else(|| self.lapse(instance)).or_else(|| self.hang(instance))
        else {
            return false;
        };
        let is_standby = instance.tenures.get().is_none() && !self.shared.options.runs_on_standbys;
        let (mut state, now) = (self.shared.state.lock(), Moment::now());
        if is_standby && state.standbys.saw_exit(instance.has_written.load(Ordering::Relaxed)) {
            tracing::warn!(cause, "the operator cannot wait on a standby, so only the holder runs it");
        } else if instance.is_refused_standby() && state.rollout.note_need_to_write() {
            tracing::warn!(
                cause,
                "the operator must write before it is ready, so it is tried with the shard"
            );
        } else if instance.was_resumed_within(WAKING) {
            tracing::warn!(cause, "the operator has not outlasted its suspension");
            // Bare, a standby would win the election now, and would not need to start first.
            if state.has_warm_standby() {
                state.gives_way_until = now + GIVING_WAY;
            }
        } else {
            drop(state);
            self.fail(kind, cause);
        }
        true
    }

    pub(super) fn exit(&mut self) -> Option<(Kind, String)> {
        self.parent.exit_status().map(|it| (Kind::Exited, format!("it ended with {it}")))
    }

    /// Bare, a leader that freezes loses its own election to a standby, long before a probe or a time-out ends it.
    /// So it does here, unless this replica is alone.
    fn lapse(&self, instance: &Instance) -> Option<(Kind, String)> {
        let Condition { term, resumed_at, is_suspended, .. } = instance.condition();
        let (renewed_at, duration) = term.filter(|_| !is_suspended)?;
        let now = Moment::now();
        let has_lapsed = now.since(renewed_at.max(resumed_at.unwrap_or_default())) >= duration;
        // One that does not wait on standbys may have held an election for a single step, and be at work without it.
        let is_silent = instance.last_call(now).is_none_or(|at| now.since(at) >= duration);
        let state = self.shared.state.lock();
        if !has_lapsed || state.peers.is_empty() || !(is_silent || state.has_warm_standby()) {
            return None;
        }
        drop(state);
        // Woken for a SIGTERM, it could begin a step that its successor would repeat. So it gets no time.
        instance.condition.lock().finish_by = Some(now);
        Some((
            Kind::Frozen,
            format!("it has not renewed the Lease of its election for {} s", duration.as_secs()),
        ))
    }

    /// Reports an operator that seems to hang. Returns the failure once that has lasted too long.
    fn hang(&mut self, instance: &Instance) -> Option<(Kind, String)> {
        let (running, now) = (self.running.as_mut()?, Moment::now());
        if instance.last_call(now).is_some() {
            running.starting = Span::none();
        }
        if instance.condition.lock().is_suspended {
            return None;
        }
        let suspicion = running.deafness.judge(&self.shared, instance, || self.parent.processor_time());
        let sign = suspicion.as_ref().map(|it| it.sign.clone());
        if std::mem::replace(&mut instance.condition.lock().suspicion, sign.clone()) != sign {
            match sign {
                Some(sign) => tracing::warn!(sign, "the operator seems to hang"),
                None => tracing::info!("the operator responds again"),
            }
            self.shared.wake_ring();
        }
        let timeout = self.shared.state.lock().failures.timeout(self.shared.options.hang_timeout, now);
        let Suspicion { kind, sign, lasted } = suspicion.filter(|it| it.lasted >= timeout)?;
        Some((kind, format!("{sign} for {} s", lasted.as_secs())))
    }

    pub(super) fn fail(&mut self, kind: Kind, cause: String) {
        let (replica, now) = (&self.shared.replica, Moment::now());
        let mut state = self.shared.state.lock();
        let is_warm = self.shared.is_warm(&state);
        let pause = state.fail(kind, &cause, is_warm, now);
        // A kubelet gives each start the Secrets as they are then, and a clean file system. A restart in place has
        // what this process was given, so after a password has been changed, it could fail for ever.
        self.needs_new_container = self.shared.options.pod_uid.is_some()
            && matches!(kind, Kind::Exited | Kind::Probe)
            && !state.failures.is_first()
            && now.since(self.began) >= self.shared.ring().timing().period * YOUNG
            && state.instance.as_ref().is_some_and(|it| !it.view.is_sharded())
            && !state.rollout.has_disturbed();
        drop(state);
        tracing::error!(cause, pause_seconds = pause.as_secs(), "the operator has failed");
        if self.needs_new_container {
            tracing::warn!("exiting, so that the kubelet starts the operator in a new container");
        }
        // The container is seldom restarted, so nothing else would tell `kubectl describe` why its pod is not ready.
        if let Some(uid) = &self.shared.options.pod_uid {
            let notice = Notice::warning("OperatorFailed", format!("The operator has failed: {cause}"));
            replica.events.post_about_pod(&replica.lease_namespace, uid, &notice);
        }
        self.shared.wake_ring();
    }
}
