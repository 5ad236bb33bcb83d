//! A controller's loop: take objects from the queue, run them, and act on how that went.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::core::ObjectMeta;
use tokio::task::JoinHandle;

use super::Controller;
use super::failures::{Failures, PassTimes};
use super::loops::{Fingerprint, LoopGuard, LoopWrite};
use super::pass::Verdict;
use super::queue::{Cause, Queue};
use super::workers::{Ending, Workers};
use crate::feed::{Key, Object, revision};
use crate::gate::{Pass, Refused, Target, Tenure, Written, slow_after};
use crate::objects::event::Notice;
use crate::objects::metadata;
use crate::protocol::{FailingWork, Moment, Shard, secs};

/// A reconcile that has not come back this long after its time-out is blocking its thread.
const BLOCKED_AFTER: Duration = secs(1);

struct Running {
    pass: Arc<Pass>,
    object: Object,
    times: PassTimes,
    thread: JoinHandle<Verdict>,
}

struct Dispatcher {
    controller: Arc<Controller>,
    /// Each yields no verdict if its thread is blocked.
    running: FuturesUnordered<BoxFuture<'static, (Running, Option<Verdict>)>>,
    /// Threads that cannot be stopped. They keep their object, but not their place among the workers.
    blocked: FuturesUnordered<BoxFuture<'static, (Key, PassTimes)>>,
    workers: Workers,
    passes: HashMap<Key, Arc<Pass>>,
    loops: LoopGuard,
    failures: Failures,
    /// When each shard's objects were last queued all together.
    swept_at: BTreeMap<Shard, Moment>,
}

impl Controller {
    pub(super) async fn dispatch_for_ever(self: Arc<Self>) {
        let ring = Arc::clone(&self.replica.ring);
        let (mut news, mut recoveries_seen) = (ring.wakes(), 0);
        let mut tick = tokio::time::interval(secs(1));
        tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (running, blocked) = (FuturesUnordered::new(), FuturesUnordered::new());
        let mut this = Dispatcher {
            controller: Arc::clone(&self),
            running,
            blocked,
            workers: Workers::new(self.spec.concurrency),
            passes: HashMap::new(),
            loops: LoopGuard::default(),
            failures: Failures::default(),
            swept_at: BTreeMap::new(),
        };
        loop {
            this.review_shards();
            this.preempt_if_stuck();
            let more_to_start = this.start_passes();
            let next_timer = self.queue.lock().next_timer().filter(|_| this.has_room());
            let next_timer = next_timer.into_iter().chain(this.workers.stuck_at()).min();
            tokio::select! {
                Some((running, verdict)) = this.running.next() => this.finish(running, verdict),
                Some((key, times)) = this.blocked.next() => this.retry(key, None, times, None),
                () = self.has_work.notified() => {}
                () = tokio::task::yield_now(), if more_to_start => {}
                () = next_timer.unwrap_or_default().reached(), if next_timer.is_some() => {}
                _ = news.changed() => {
                    self.queue.lock().resume();
                    // What failed during a fault should not wait for its error policy's delay.
                    let recoveries = ring.recoveries();
                    if std::mem::replace(&mut recoveries_seen, recoveries) != recoveries {
                        this.failures.keys().for_each(|key| self.enqueue_change(key.clone(), None));
                    }
                }
                _ = tick.tick() => this.tick(),
            }
        }
    }
}

impl Dispatcher {
    fn has_room(&self) -> bool {
        self.workers.has_room() && !self.is_jammed() && !self.controller.stopping.is_cancelled()
    }

    /// A blocked thread cannot be stopped. Once this many are lost, no reconcile starts and `/livez` fails.
    fn is_jammed(&self) -> bool {
        self.blocked.len() >= self.controller.spec.concurrency.max(16)
    }

    fn preempt_if_stuck(&mut self) {
        let now = Moment::now();
        if self.workers.stuck_at().is_some_and(|stuck_at| stuck_at <= now) {
            let is_in_the_way =
                self.controller.queue.lock().changes().homes().any(|it| self.workers.is_bystander(it));
            let passes = self.workers.preemptible(now).into_iter().filter_map(|key| self.passes.get(&key));
            passes.filter(|_| is_in_the_way).for_each(|pass| pass.preempt.notify_waiters());
        }
    }

    fn tick(&mut self) {
        let (controller, now) = (&self.controller, Moment::now());
        let replica = &controller.replica;
        self.workers.forget_old_trouble(now);
        controller.queue.lock().resume();
        // A holder that fails is replaced within a lease period, so it has served any change that is older than two.
        let remembered = replica.ring.timing().period_in_force() * 2;
        controller.changed_elsewhere.lock().retain(|_, (_, at)| now.since(*at) < remembered);
        replica
            .metrics
            .write_loops
            .with_label_values(&[&*controller.spec.name])
            .set(self.loops.sweep(now) as f64);
        let (name, lasting) = (&*controller.spec.name, replica.ring.timing().period / 3);
        let oldest = controller.queue.lock().oldest().into_iter().chain(self.failures.oldest()).min();
        let wait = now.since(oldest.unwrap_or(now));
        replica.metrics.oldest_wait.with_label_values(&[name]).set(wait.as_secs_f64());
        let oldest_wait = (wait >= lasting).then_some(wait.as_secs());
        let dropped_relation = controller.dropped_relation(now);
        *controller.failing.lock() =
            FailingWork { oldest_wait, dropped_relation, ..self.failures.summary(name, lasting, now) };
        if self.is_jammed() {
            replica.supervisor.fail(format!(
                "{} reconciles of controller {} block their threads",
                self.blocked.len(),
                controller.spec.name
            ));
        } else {
            *controller.turned_at.lock() = now;
        }
    }

    /// Queues the objects of shards that were gained, the latest to have changed first. Also queues
    /// those with a timer or a failure in shards that were lost, which clears both.
    fn review_shards(&mut self) {
        let Controller { spec, replica, to_review, queue, changed_elsewhere, .. } = &*self.controller;
        let shards = std::mem::take(&mut *to_review.lock());
        let (held, lost): (Vec<_>, Vec<_>) =
            shards.into_iter().partition(|&it| replica.gate.tenure(it).is_some());
        let now = Moment::now();
        if !held.is_empty() {
            let mut changed: Vec<_> =
                changed_elsewhere.lock().extract_if(|_, (shard, _)| held.contains(shard)).collect();
            changed.sort_unstable_by_key(|&(_, (_, at))| Reverse(at));
            self.controller.add(changed.into_iter().map(|(key, _)| key), Queue::add, now);

            let mut all = if spec.is_unsharded() {
                spec.primary.everything()
            } else {
                held.iter().flat_map(|&shard| spec.primary.in_shard(shard)).collect()
            };
            all.sort_unstable_by_key(|(_, entry)| Reverse(entry.revision));
            self.controller.add(all.into_iter().map(|(key, _)| key), Queue::add_to_sweep, now);
            self.swept_at.extend(held.iter().map(|&shard| (shard, now)));
        }
        if !lost.is_empty() {
            let mut keys: Vec<_> = queue.lock().sleeping().chain(self.failures.keys()).cloned().collect();
            keys.retain(|key| {
                self.controller.shard_of(key.home()).is_some_and(|shard| lost.contains(&shard))
            });
            self.controller.add(keys, Queue::add, now);
        }
    }

    /// Returns whether it stopped only to let other tasks run.
    fn start_passes(&mut self) -> bool {
        let controller = Arc::clone(&self.controller);
        for _ in 0..256 {
            let now = Moment::now();
            // A namespace whose shard has gone is not paused. Its objects are taken, and `start` drops them.
            let is_paused = |home: &str| self.workers.must_wait(home) || controller.is_paused(home, now);
            let next = self.has_room().then(|| {
                let mut queue = controller.queue.lock();
                queue.wake(|key| self.failures.keeps_failing(key), now);
                queue.start(is_paused, self.workers.has_room_for_troubled(), now)
            });
            let Some((key, queued_at, cause)) = next.flatten() else { return false };
            match self.start(&key, queued_at, now) {
                Ok(()) => self.workers.start(key, cause == Cause::Retry, now),
                Err(wake_at) => {
                    if wake_at.is_none() {
                        self.failures.remove(&key);
                    }
                    controller.finish(key, wake_at, now);
                }
            }
        }
        true
    }

    /// Starts a pass, or says when to try again, if ever.
    fn start(&mut self, key: &Key, queued_at: Moment, now: Moment) -> Result<(), Option<Moment>> {
        let Controller { spec, replica, selection, .. } = &*self.controller;
        let tenure =
            self.controller.tenure(key.home()).filter(|_| selection.includes(&key.namespace)).ok_or(None)?;
        let object = spec.primary.get(&key.namespace, &key.name).ok_or(None)?.decoded.map_err(|problem| {
            self.warn(
                &tenure,
                key,
                None,
                "Undecodable",
                format!("The controller cannot read this object: {problem}."),
            );
            None
        })?;
        if let Some(until) = self.loops.hold(key, || self.controller.fingerprint(&object), now) {
            return Err(Some(until));
        }

        replica
            .metrics
            .queue_time
            .with_label_values(&[&*spec.name; 2])
            .observe(now.since(queued_at).as_secs_f64());
        let pass = Pass::new(tenure, Arc::clone(&spec.name), key.clone());
        self.passes.insert(key.clone(), Arc::clone(&pass));
        let thread = self.controller.spawn_pass(Arc::clone(&pass), Arc::clone(&object));
        let mut running = Running { pass, object, times: PassTimes { queued_at, started: now }, thread };
        let blocked_after = spec.timeout.saturating_add(BLOCKED_AFTER);
        self.running.push(Box::pin(async move {
            let verdict = tokio::time::timeout(blocked_after, &mut running.thread).await.ok();
            (running, verdict.map(|verdict| verdict.unwrap_or(Verdict::Panicked)))
        }));
        Ok(())
    }

    fn finish(&mut self, running: Running, verdict: Option<Verdict>) {
        let Running { pass, object, times, thread } = running;
        let (controller, key, now) = (Arc::clone(&self.controller), pass.key.clone(), Moment::now());
        controller.count(verdict.as_ref().unwrap_or(&Verdict::TimedOut), now.since(times.started));
        let (has_written, has_succeeded) =
            (!pass.writes.lock().is_empty(), matches!(verdict, Some(Verdict::Done(_))));
        let was_slow = now.since(times.started) >= slow_after(controller.replica.ring.timing());
        self.passes.remove(&key);
        if self.workers.finish(&key, &Ending { has_succeeded, has_written, was_slow }, now) {
            controller.queue.lock().resume();
        }
        // A write with no precondition that changes nothing is answered with whatever someone else has just
        // written. That change would pass for the run's own and be lost, so after such a write none is dropped.
        if pass.writes.lock().iter().all(|written| written.is_guarded) {
            controller.queue.lock().drop_echoes(&key, &pass.echoes.lock());
        }
        self.look_for_loops(&pass, &object, now);

        let timeout = controller.spec.timeout;
        let report = |reason, what: String| {
            tracing::error!(controller = &*controller.spec.name, object = %key, "{what}");
            self.warn(
                &pass.tenure,
                &key,
                Some(&object),
                reason,
                format!("The controller failed on this object: {what}."),
            );
        };
        match &verdict {
            Some(Verdict::Panicked) => report("ReconcilePanicked", "the reconcile panicked".into()),
            Some(Verdict::TimedOut) => {
                report("ReconcileTimedOut", format!("the reconcile took over {timeout:?}"))
            }
            None => report(
                "ReconcileTimedOut",
                format!("the reconcile has blocked its thread for over {timeout:?}"),
            ),
            Some(_) => {}
        }
        let refusal = pass.refusal.lock().take();
        match verdict {
            None => self.blocked.push(Box::pin(async move {
                let _ = thread.await;
                (key, times)
            })),
            Some(verdict @ (Verdict::Done(_) | Verdict::Cancelled)) => {
                let queued_at = self.failures.remove(&key).unwrap_or(times.queued_at);
                if has_written && matches!(verdict, Verdict::Done(_)) {
                    self.count_wait(pass.tenure.shard(), &object, queued_at, now);
                }
                controller.finish(key, verdict.requeue_after().map(|delay| now + delay), now);
            }
            // An error policy may wait for minutes, and this error was our own doing.
            Some(Verdict::Failed(..)) if refusal.as_ref().is_some_and(|it| it.was_preempted) => {
                // Namespaces that came with this one probably hang too, so the latest arrival gets the worker.
                controller.queue.lock().changes().promote(|home| self.workers.is_bystander(home));
                self.retry(key, Some(Some(Duration::ZERO)), times, refusal)
            }
            Some(verdict @ Verdict::Failed(..)) => {
                self.retry(key, Some(verdict.requeue_after()), times, refusal)
            }
            Some(Verdict::Panicked | Verdict::TimedOut) => self.retry(key, None, times, refusal),
        }
    }

    /// Records how long a change waited to be served. An object that was created while its shard's holder was
    /// failing has waited since its creation, although this replica queued it only at the takeover.
    fn count_wait(&self, shard: Shard, object: &Object, queued_at: Moment, now: Moment) {
        let Controller { spec, replica, .. } = &*self.controller;
        let seen_for = now.since(queued_at);
        let created = (spec.primary.meta)(object).and_then(|meta| meta.creation_timestamp.as_ref());
        let age = created
            .filter(|_| self.swept_at.get(&shard) == Some(&queued_at))
            .and_then(|created| Duration::try_from(jiff::Timestamp::now().duration_since(created.0)).ok())
            .filter(|&age| age < seen_for + 2 * replica.ring.timing().period_in_force());
        let wait = seen_for.max(age.unwrap_or_default());
        replica.metrics.service_wait.with_label_values(&[&*spec.name]).observe(wait.as_secs_f64());
    }

    /// Schedules a failed object as its error policy chose or, with no such choice, with back-off.
    fn retry(
        &mut self,
        key: Key,
        chosen: Option<Option<Duration>>,
        times: PassTimes,
        refusal: Option<Refused>,
    ) {
        let not_before = refusal.as_ref().and_then(|refusal| refusal.retry_at).unwrap_or_default();
        let in_a_row = self.failures.add(key.clone(), times, refusal.map(|refusal| refusal.text));
        let delay = chosen.unwrap_or(Some(secs(1 << in_a_row.min(8))));
        let (Controller { spec, replica, .. }, now) = (&*self.controller, Moment::now());
        replica.metrics.queue_retries.with_label_values(&[&*spec.name; 2]).inc_by(u64::from(delay.is_some()));
        self.controller.finish(key, delay.map(|delay| not_before.max(now + delay)), now);
    }

    fn look_for_loops(&mut self, pass: &Pass, object: &Object, now: Moment) {
        let controller = &self.controller;
        let writes = std::mem::take(&mut *pass.writes.lock());
        let loop_write = |written: &Written| {
            let reply = metadata::brief_of(&written.reply);
            let name = if written.target.name.is_empty() {
                reply.name.clone().unwrap_or_default()
            } else {
                written.target.name.clone()
            };
            let target = Target { name, ..written.target.clone() };
            let api = &controller.spec.primary.identity.api;
            let is_own = (&target.group, &target.plural, &*target.namespace, &*target.name)
                == (&api.group, &api.plural, &*pass.key.namespace, &*pass.key.name);
            LoopWrite {
                target,
                revision: reply.resource_version.as_deref().map_or(0, revision),
                own: is_own.then(|| Fingerprint::of(&reply)),
            }
        };
        let loop_writes: Vec<_> = writes.iter().map(loop_write).collect();
        for index in self.loops.record(&pass.key, controller.fingerprint(object), &loop_writes, now) {
            controller.replica.metrics.write_loops_found.with_label_values(&[&*controller.spec.name]).inc();
            let about = self.reference(&pass.key, Some(object));
            let (target, ours) =
                (loop_writes[index].target.clone(), metadata::whole_of(&writes[index].reply));
            tokio::spawn(Arc::clone(controller).report_loop(pass.tenure.clone(), about, target, ours));
        }
    }

    fn warn(
        &self,
        tenure: &Tenure,
        key: &Key,
        object: Option<&Object>,
        reason: &'static str,
        message: String,
    ) {
        let notice = Notice::warning(reason, message);
        self.controller.replica.events.post_once(tenure.clone(), &self.reference(key, object), &notice);
    }

    fn reference(&self, key: &Key, object: Option<&Object>) -> ObjectReference {
        let primary = &self.controller.spec.primary;
        ObjectReference {
            api_version: Some(primary.identity.api.api_version.clone()),
            kind: Some(primary.identity.api.kind.clone()),
            namespace: (!key.namespace.is_empty()).then(|| key.namespace.to_string()),
            name: Some(key.name.to_string()),
            uid: object.and_then(primary.meta).and_then(|meta: &ObjectMeta| meta.uid.clone()),
            ..ObjectReference::default()
        }
    }
}
