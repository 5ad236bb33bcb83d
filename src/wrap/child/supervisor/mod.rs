//! Runs the operator while this replica holds shards or is a warm standby, and anew whenever its shards change.

mod failing;

use std::io;
use std::net::Ipv4Addr;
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
use super::health::Target;
use super::ports::Ports;
use super::process::Parent;
use super::vetting::Vetting;
use crate::Error;
use crate::gate::Tenure;
use crate::protocol::{Moment, Shard, millis, secs};
use crate::runtime::signals::catch;
use crate::wrap::failures::Kind;
use crate::wrap::instance::{Instance, Tenures, View};
use crate::wrap::shared::Shared;
use crate::wrap::watchers::Watchers;

const LOOK_EVERY: Duration = millis(200);

/// A finishing operator closes its ports, and calls are refused until `wrap` has opened them.
const LOOK_AT_PORTS_EVERY: Duration = millis(2);

/// The time from SIGTERM to SIGKILL for an operator that can write no more. It is short, because the next holder
/// cannot start until the process is gone.
const GRACE: Duration = secs(1);

/// The end of the pod's grace period, which is kept for handing the Leases over.
const HAND_OVER: Duration = secs(2);

/// After an outage a replica's Leases are renewed together. If one has not followed the others in this time,
/// the operator is started anew without that shard.
const RENEWING: Duration = secs(5);

/// Shards that move together are acquired one by one, and each would restart the operator. So it starts
/// only when the set has stood for this long.
const SETTLING: Duration = millis(400);

const PASSED_ON: [Signal; 5] = [Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2, Signal::WINCH];

pub(in crate::wrap) struct Supervisor {
    shared: Arc<Shared>,
    access: Access,
    parent: Parent,
    ports: Ports,
    signals: SelectAll<BoxStream<'static, Signal>>,
    running: Option<Running>,
    /// The shards that are held, and since when it has been those.
    held: (Vec<Shard>, Moment),
    began: Moment,
    /// The operator is not to be started again in this container.
    needs_new_container: bool,
}

struct Running {
    instance: Arc<Instance>,
    deafness: Deafness,
    vetting: Vetting,
    /// When the first of its tenures ends, as last seen before any was given up.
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
        let ports = Ports::new(Arc::clone(&shared));
        let (running, held, needs_new_container) = Default::default();
        Ok(Self {
            shared,
            access,
            parent,
            ports,
            signals,
            running,
            held,
            began: Moment::now(),
            needs_new_container,
        })
    }

    /// Once `leaving`, it lets the operator finish and returns its exit code. Once the ring is `left`, it ends
    /// the operator at once. It also returns when the operator needs a new container.
    pub(in crate::wrap) async fn run(&mut self, leaving: &CancellationToken, left: &CancellationToken) -> u8 {
        while !left.is_cancelled() {
            let (tenures, is_leaving) = (self.tenures(), leaving.is_cancelled());
            if !tenures.is_empty()
                && self.running.as_ref().is_some_and(|it| it.instance.tenures.get().is_none())
            {
                self.ports.free().await;
            }
            match self.running.as_ref().map(|running| Arc::clone(&running.instance)) {
                None if is_leaving || self.needs_new_container => break,
                None => self.start_if_due(tenures).await,
                Some(instance) if !self.must_end(&instance, &tenures, is_leaving) => {}
                Some(_) => match self.end().await {
                    code if leaving.is_cancelled() || self.needs_new_container => return code,
                    _ => continue,
                },
            }
            let running = self.running.as_ref().filter(|it| !it.instance.condition.lock().is_suspended);
            let lapse = running.and_then(|running| running.valid_until);
            let pause = if self.stand_in_if_due() { LOOK_AT_PORTS_EVERY } else { LOOK_EVERY };
            let wake_at = lapse.into_iter().fold(Moment::now() + pause, Moment::min);
            tokio::select! {
                () = wake_at.reached() => {}
                () = self.shared.tenures_changed.notified() => {}
                () = leaving.cancelled(), if !is_leaving => {}
                () = left.cancelled() => {}
                Some(signal) = self.signals.next() => match signal {
                    Signal::CHILD => self.parent.reap_orphans(),
                    other => self.parent.pass_on(other),
                },
            }
        }
        self.end().await
    }

    /// Takes the ports that the operator will not open: any while it does not run or is finishing, and on a standby
    /// those that it serves only as the leader. Returns whether a finishing operator has yet to close one.
    fn stand_in_if_due(&mut self) -> bool {
        let condition = self.running.as_ref().map(|running| running.instance.condition());
        let is_finishing = condition.as_ref().is_some_and(|it| it.finish_by.is_some());
        // One whose readiness probe fails gets no calls, and may be a slow starter that will want its port.
        let is_idle = condition.is_none_or(|it| {
            it.is_overdue && it.unready.is_none() && !it.is_suspended && self.held.0.is_empty()
        });
        let is_taken = (is_finishing || is_idle) && self.ports.stand_in();
        is_taken && is_finishing
    }

    /// Passes on the last calls to the operator's ports.
    pub(in crate::wrap) async fn linger(self) {
        self.ports.linger().await;
    }

    /// Those of the shards that this replica holds, is not handing over, and does not hide from the operator.
    fn tenures(&mut self) -> Tenures {
        let gate = &self.shared.replica.gate;
        let mut tenures: Tenures =
            gate.held().into_iter().filter_map(|it| Some((it, gate.tenure(it)?))).collect();
        let mut state = self.shared.state.lock();
        state.culprits.retry(Moment::now());
        tenures.retain(|&shard, _| !state.given_up.contains_key(&shard) && !state.culprits.hides(shard));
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

    async fn start_if_due(&mut self, tenures: Tenures) {
        let (shared, now) = (&self.shared, Moment::now());
        // Joining the ring may take a webhook of this very operator.
        let count = shared.ring().shard_count().or(shared.options.runs_on_standbys.then_some(1));
        let Some(count) = count else { return };
        let is_wanted = !tenures.is_empty() || shared.is_warm(&shared.state.lock());
        let is_rehearsal = !is_wanted && shared.state.lock().rollout.needs_rehearsal(now);
        let is_settled = count == 1 || now.since(self.held.1) >= SETTLING;
        let is_barred = shared.state.lock().is_pausing(now) || shared.unwanted_shards().is_some();
        if !(is_wanted || is_rehearsal) || !is_settled || is_barred || !self.are_quiet(&tenures) {
            return;
        }
        let view = if count == 1 {
            View::Whole
        } else {
            View::Sharded { shards: tenures.keys().copied().collect(), count }
        };
        self.ports.free().await;
        if let Err(error) = self.start(view, tenures, is_rehearsal) {
            self.fail(Kind::Exited, format!("it cannot be started: {error}"));
        }
        if self.running.is_none() {
            self.shared.state.lock().instance = None;
        }
        self.shared.wake_ring();
    }

    fn start(&mut self, view: View, tenures: Tenures, is_rehearsal: bool) -> io::Result<()> {
        let mut command = Command::new(&self.shared.options.program);
        let token = self.access.issue(command.args(&self.shared.options.arguments))?;
        let watchers = Watchers::new(self.shared.state.lock().ring_watches.clone());
        let mut instance = Instance::new(token, view, watchers);
        instance.began_as_rehearsal = is_rehearsal;
        let instance = Arc::new(instance);
        if !tenures.is_empty() {
            let _ = instance.tenures.set(tenures.clone().into());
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
        let variables = command.get_envs().filter_map(|(name, value)| Some((name.into(), value?.into())));
        let ip = self.shared.options.pod_ips.first().copied().unwrap_or(Ipv4Addr::LOCALHOST.into());
        let target = Target { ip, variables: variables.collect(), visitors: self.parent.visitors.clone() };
        let (deafness, vetting) =
            (Deafness::new(instance.started), Vetting::begin(&self.shared, &instance, target));
        self.running = Some(Running { instance, deafness, vetting, valid_until, starting });
        Ok(())
    }

    fn must_end(&mut self, instance: &Instance, tenures: &Tenures, is_leaving: bool) -> bool {
        if instance.is_rehearsing() {
            return is_leaving || instance.ending.is_cancelled() || !self.rehearse(instance, tenures);
        }
        if instance.tenures.get().is_none() && !is_leaving && !self.promote_if_due(instance, tenures) {
            return true;
        }
        let given_up = self.shared.state.lock().given_up.clone();
        let losses: Vec<_> = given_up.into_iter().filter(|&(shard, _)| instance.was_given(shard)).collect();
        if instance.ending.is_cancelled() || !self.follow_tenures(instance, tenures, !losses.is_empty()) {
            return true;
        }
        if instance.condition.lock().finish_by.is_none() {
            if self.has_ended(instance) {
                return true;
            }
            let failed = self.running.as_mut().and_then(|it| it.vetting.review(&self.shared, instance));
            failed.clone().into_iter().for_each(|cause| self.fail(Kind::Probe, cause));
            let has_gained = instance.view.is_sharded() && !tenures.keys().all(|&it| instance.was_given(it));
            if is_leaving || has_gained || failed.is_some() || !losses.is_empty() {
                instance.condition.lock().is_last = is_leaving;
                self.ask_to_finish(instance);
            }
        }
        // After a fault the next holder must start within the lease period, so the operator has only what is left.
        let limit = instance.valid_until().filter(|_| losses.iter().any(|(_, is_planned)| !is_planned));
        let finish_by = instance.condition.lock().finish_by.map(|by| limit.into_iter().fold(by, Moment::min));
        instance.condition.lock().finish_by = finish_by;
        finish_by.is_some_and(|by| self.parent.has_finished() || Moment::now() >= by)
    }

    /// Lets an operator that was started ahead of its turn go on once the shard is held. Returns `false` if it must
    /// be ended.
    fn rehearse(&mut self, instance: &Instance, tenures: &Tenures) -> bool {
        let probed = self.running.as_mut().and_then(|it| it.vetting.review(&self.shared, instance));
        if let Some((kind, cause)) = self.exit().or(probed.map(|cause| (Kind::Probe, cause))) {
            // It may only have tired of waiting for its answer. Then it is tried again with the shard.
            match instance.last_call(Moment::now()) {
                Some(_) => _ = self.shared.state.lock().rollout.pass_rehearsal(),
                None => self.fail(kind, cause),
            }
            return false;
        }
        if !tenures.is_empty() && self.are_quiet(tenures) {
            tracing::info!("the operator may begin its work");
            instance.promote(tenures);
        }
        let state = self.shared.state.lock();
        let is_due = state.rollout.is_in_rehearsal(Moment::now()) && !self.shared.is_warm(&state);
        drop(state);
        is_due || !self.shared.replica.gate.held().is_empty()
    }

    /// Lets a standby's operator win its election once the shard is held. Returns `false` if it must be ended.
    fn promote_if_due(&self, instance: &Instance, tenures: &Tenures) -> bool {
        if tenures.is_empty() {
            let is_warm = self.shared.is_warm(&self.shared.state.lock());
            if !is_warm {
                tracing::warn!("the operator cannot wait on a standby, so only the holder runs it");
            }
            return is_warm;
        }
        // An operator that holds no election has been at work on this standby, and its writes were refused. Given
        // the tenure, it would repeat them from an old view.
        if !instance.has_lost_election.load(Ordering::Relaxed) && instance.last_call(Moment::now()).is_some()
        {
            tracing::warn!("the operator has not waited for a leader election, so it is restarted");
            return false;
        }
        if self.may_lead(instance, tenures) {
            tracing::info!("the operator may win its leader election");
            instance.promote(tenures);
        }
        true
    }

    /// Lets the operator run exactly while all its tenures are valid. When one lapses, as in an outage of the API
    /// server, another replica may take the shard, so the operator is suspended. It is resumed if this replica
    /// renews that same Lease, which shows that none has. Returns `false` if the operator can never go on.
    fn follow_tenures(&mut self, instance: &Instance, held: &Tenures, is_losing: bool) -> bool {
        let Some(running) = &mut self.running else { return true };
        let was_suspended = instance.condition.lock().is_suspended;
        if was_suspended {
            instance.renew(held);
        }
        let valid_until = instance.valid_until();
        let may_run = valid_until.is_none_or(|until| Moment::now() < until);
        // A suspended operator would leave calls to its webhooks hanging, and renewing the Lease may take one.
        if !may_run && (is_losing || self.shared.options.runs_on_standbys) {
            return false;
        }
        running.valid_until = valid_until;
        if may_run == was_suspended {
            self.parent.signal_all(if may_run { Signal::CONT } else { Signal::STOP });
            running.deafness = Deafness::new(Moment::now());
            instance.condition.lock().resumed_at = may_run.then(Moment::now);
            instance.condition.lock().is_suspended = !may_run;
            match may_run {
                true => tracing::info!("resumed the operator: no other replica has held its Lease"),
                false => tracing::warn!("suspended the operator: its Lease was not renewed in time"),
            }
        }
        may_run || held.is_empty() || Moment::now().since(self.held.1) < RENEWING
    }

    /// Sends SIGTERM to the operator alone, as the kubelet would, so a program that it runs for a step goes on.
    fn ask_to_finish(&mut self, instance: &Instance) {
        let period = self.shared.options.grace_period;
        let span = period - HAND_OVER.min(period / 2);
        tracing::info!(seconds = span.as_secs(), "asking the operator to finish");
        instance.condition.lock().finish_by = Some(Moment::now() + span);
        self.parent.pass_on(Signal::TERM);
        self.shared.wake_ring();
    }

    /// An operator that has run as a standby must not lead before it has been sent all that the last holder
    /// wrote. Returns whether its watches are proven that far. A watch that fails is not waited for, since
    /// the ring has found no replica that does better.
    fn may_lead(&self, instance: &Instance, tenures: &Tenures) -> bool {
        let (now, timing) = (Moment::now(), self.shared.ring().timing());
        let earlier_writes = Arc::clone(&self.shared.state.lock().earlier_writes);
        let proofs = instance.watchers.lock().proofs(now);
        proofs.iter().for_each(|(watched, chain)| chain.prove_until(earlier_writes.writes_end(&watched.0)));
        let is_behind = proofs.iter().any(|(watched, chain)| {
            let (chain, writes_end) = (chain.lock(), earlier_writes.writes_end(&watched.0));
            chain.proof().proven_until() < writes_end
                && !chain.report(&watched.0, true, now).is_unproven(now, timing)
        });
        self.are_quiet(tenures) && (!is_behind || now.since(self.held.1) >= timing.stale_after())
    }

    /// Ends the operator, at the latest when its first tenure runs out, so that it is gone before any of
    /// its Leases can pass to another replica.
    async fn end(&mut self) -> u8 {
        let running = self.running.take().map(|running| (running.instance, running.valid_until));
        let Some((instance, valid_until)) = running else { return 0 };
        tracing::info!("ending the operator");
        instance.ending.cancel();
        let limits = valid_until.into_iter().chain(instance.condition.lock().finish_by);
        let code = self.parent.end(limits.fold(Moment::now() + GRACE, Moment::min)).await;
        tracing::info!(code, "the operator has ended");
        self.shared.state.lock().instance = None;
        self.shared.wake_ring();
        code
    }
}
