//! Runs the operator exactly while this replica holds shards, and anew whenever those change.

use std::collections::BTreeMap;
use std::io;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::stream::{self, BoxStream, SelectAll, StreamExt};
use rustix::process::Signal;
use tokio::signal::unix::SignalKind;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::access::Access;
use super::deafness::Deafness;
use super::process::Parent;
use crate::Error;
use crate::gate::Tenure;
use crate::protocol::{Moment, Shard, millis, secs};
use crate::runtime::signals::catch;
use crate::wrap::failures::Kind;
use crate::wrap::instance::{Instance, View};
use crate::wrap::shared::Shared;
use crate::wrap::watchers::Watchers;

const LOOK_EVERY: Duration = millis(200);

/// The time from SIGTERM to SIGKILL. It is short, because the next holder cannot start until the process is
/// gone.
const GRACE: Duration = secs(1);

/// Shards that move together are acquired one by one, and each would restart the operator. So it starts
/// only when the set has stood for this long.
const SETTLING: Duration = millis(400);

const PASSED_ON: [Signal; 5] = [Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2, Signal::WINCH];

type Tenures = BTreeMap<Shard, Tenure>;

pub(in crate::wrap) struct Supervisor {
    shared: Arc<Shared>,
    access: Access,
    parent: Parent,
    signals: SelectAll<BoxStream<'static, Signal>>,
    running: Option<Running>,
    /// The shards that are held, and since when it has been those.
    held: (Vec<Shard>, Moment),
}

struct Running {
    instance: Arc<Instance>,
    deafness: Deafness,
    /// When the first of its tenures ends, as last seen while all were valid.
    valid_until: Option<Moment>,
    /// The span of the operator's start, which ends with its first request.
    starting: Span,
}

impl Supervisor {
    pub(in crate::wrap) fn new(shared: Arc<Shared>, access: Access) -> Result<Self, Error> {
        let mut signals = SelectAll::new();
        for signal in PASSED_ON.into_iter().chain([Signal::CHILD]) {
            let mut caught = catch(SignalKind::from_raw(signal.as_raw()))?;
            signals.push(stream::poll_fn(move |task| caught.poll_recv(task)).map(move |()| signal).boxed());
        }
        let parent = Parent::new(access.temporary_dir())
            .map_err(|error| Error::Process(format!("cannot become the operator's parent: {error}")))?;
        Ok(Self { shared, access, parent, signals, running: None, held: Default::default() })
    }

    /// Starts nothing once `leaving`, and returns once the ring is `left`, with the exit code of the
    /// operator that was ended in between.
    pub(in crate::wrap) async fn run(mut self, leaving: &CancellationToken, left: &CancellationToken) -> u8 {
        let mut code = 0;
        while !left.is_cancelled() {
            let tenures = self.tenures();
            if self.running.is_none() && !leaving.is_cancelled() {
                self.start_if_due(tenures);
            } else if self.must_end(tenures, leaving.is_cancelled()) {
                let ended_with = self.end().await;
                code = if leaving.is_cancelled() { ended_with } else { 0 };
                continue;
            }
            let lapse = self.running.as_ref().and_then(|running| running.valid_until);
            let wake_at = lapse.into_iter().fold(Moment::now() + LOOK_EVERY, Moment::min);
            tokio::select! {
                () = wake_at.reached() => {}
                () = self.shared.tenures_changed.notified() => {}
                () = left.cancelled() => {}
                Some(signal) = self.signals.next() => match signal {
                    Signal::CHILD => self.parent.reap_orphans(),
                    other => self.parent.pass_on(other),
                },
            }
        }
        if self.running.is_some() { self.end().await } else { code }
    }

    fn tenures(&mut self) -> Tenures {
        let gate = &self.shared.replica.gate;
        let tenures: Tenures =
            gate.held().into_iter().filter_map(|it| Some((it, gate.tenure(it)?))).collect();
        if !tenures.keys().eq(&self.held.0) {
            self.held = (tenures.keys().copied().collect(), Moment::now());
        }
        tenures
    }

    /// A write of the operator's last run may still be on its way, and a new run would not see it in its
    /// first LIST. Returns whether all such writes are past their deadlines.
    fn are_quiet(&self, tenures: &Tenures) -> bool {
        tenures.keys().all(|&shard| self.shared.replica.gate.writes_end(shard) <= Moment::now())
    }

    fn start_if_due(&mut self, tenures: Tenures) {
        let (shared, now) = (&self.shared, Moment::now());
        let Some(count) = shared.ring().shard_count() else { return };
        let is_wanted = shared.options.runs_on_standbys || !tenures.is_empty();
        let is_settled = count == 1 || now.since(self.held.1) >= SETTLING;
        let is_barred =
            shared.state.lock().failures.pausing(now).is_some() || shared.unwanted_shards().is_some();
        if !is_wanted || !is_settled || is_barred || !self.are_quiet(&tenures) {
            return;
        }
        let view = if count == 1 {
            View::Whole
        } else {
            View::Sharded { shards: tenures.keys().copied().collect(), count }
        };
        if let Err(error) = self.start(view, tenures) {
            self.fail(Kind::Exited, format!("it cannot be started: {error}"));
        }
        if self.running.is_none() {
            self.shared.state.lock().instance = None;
        }
        self.shared.wake_ring();
    }

    fn start(&mut self, view: View, tenures: Tenures) -> io::Result<()> {
        let mut command = Command::new(&self.shared.options.program);
        let token = self.access.issue(command.args(&self.shared.options.arguments))?;
        let watchers = Watchers::new(self.shared.state.lock().ring_watches.clone());
        let instance = Arc::new(Instance::new(&token, view, watchers));
        if !tenures.is_empty() {
            let _ = instance.tenures.set(tenures.clone());
        }
        // From here on the ring waits for this instance before it releases a Lease.
        self.shared.state.lock().instance = Some(Arc::clone(&instance));
        if !tenures.values().all(Tenure::is_valid) {
            return Ok(());
        }
        let starting = tracing::info_span!("start operator");
        if let Some(traceparent) = tenures.values().find_map(Tenure::take_takeover_trace) {
            crate::observe::adopt(&starting, &traceparent);
        }
        let pid = self.parent.start(&mut command)?;
        tracing::info!(pid, shards = ?self.held.0, "started the operator");
        let valid_until = tenures.values().map(Tenure::valid_until).min();
        self.running = Some(Running { instance, deafness: Deafness::default(), valid_until, starting });
        Ok(())
    }

    fn must_end(&mut self, tenures: Tenures, is_leaving: bool) -> bool {
        let Some(instance) = self.running.as_ref().map(|running| Arc::clone(&running.instance)) else {
            return false;
        };
        let is_due_to_lead = instance.tenures.get().is_none() && !tenures.is_empty();
        if is_due_to_lead && !instance.has_lost_election.load(Ordering::Relaxed) {
            // An operator that held no election has been at work on this standby, and its writes were
            // refused. Given the tenure, it would repeat them from an old view.
            tracing::warn!("the operator has not waited for a leader election, so it is restarted");
            return true;
        }
        if is_due_to_lead && self.may_lead(&instance, &tenures) {
            tracing::info!("the operator may win its leader election");
            let _ = instance.tenures.set(tenures.clone());
        }
        let (Some(running), now) = (&mut self.running, Moment::now()) else { return false };
        let valid_until =
            instance.tenures.get().into_iter().flat_map(Tenures::values).map(Tenure::valid_until).min();
        let has_gained =
            instance.view.is_sharded() && !tenures.keys().all(|&shard| instance.was_given(shard));
        if valid_until.is_some_and(|until| until <= now) || instance.ending.is_cancelled() {
            return true;
        }
        running.valid_until = valid_until;
        if instance.last_call(now).is_some() {
            running.starting = Span::none();
        }
        let exited =
            self.parent.exit_status().map(|status| (Kind::Exited, format!("it ended with {status}")));
        let fault = exited
            .or_else(|| running.deafness.judge(&self.shared, &instance, || self.parent.processor_time()));
        let Some((kind, cause)) = fault else { return has_gained && !is_leaving };
        self.fail(kind, cause);
        true
    }

    /// An operator that has run as a standby must not lead before it has been sent all that the last holder
    /// wrote. Returns whether its watches are proven that far. A watch that fails is not waited for, since
    /// the ring has found no replica that does better.
    fn may_lead(&self, instance: &Instance, tenures: &Tenures) -> bool {
        let (now, timing) = (Moment::now(), self.shared.ring().timing());
        let writes_end = self.shared.state.lock().earlier_writes_end;
        self.shared.ask_for_recheck(self.held.1);
        let proofs = instance.watchers.lock().proofs(now);
        let is_behind = proofs.iter().any(|(watched, chain)| {
            let chain = chain.lock();
            chain.proof().proven_until() < writes_end
                && !chain.report(&watched.0, true, now).is_unproven(now, timing)
        });
        self.are_quiet(tenures) && (!is_behind || now.since(self.held.1) >= timing.stale_after())
    }

    fn fail(&self, kind: Kind, cause: String) {
        let state = &mut *self.shared.state.lock();
        let pause = state.failures.note(kind, cause.clone(), state.has_peers, Moment::now());
        tracing::error!(cause, pause_seconds = pause.as_secs(), "the operator has failed");
        self.shared.wake_ring();
    }

    /// Ends the operator, at the latest when its first tenure runs out, so that it is gone before any of
    /// its Leases can pass to another replica.
    async fn end(&mut self) -> u8 {
        let Some(Running { instance, valid_until, .. }) = self.running.take() else { return 0 };
        tracing::info!("ending the operator");
        instance.ending.cancel();
        let code = self.parent.end(valid_until.into_iter().fold(Moment::now() + GRACE, Moment::min)).await;
        tracing::info!(code, "the operator has ended");
        self.shared.state.lock().instance = None;
        self.shared.wake_ring();
        code
    }
}
