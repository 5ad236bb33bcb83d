//! Runs the machine against the real clock and the real API server.

use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::replica::Replica;
use super::work::Work;
use crate::lease::api::Refusal;
use crate::lease::ring::{RingLeases, Watched};
use crate::observe::{LastStep, Reporter, Traces};
use crate::protocol::{
    Health, LeaseId, Machine, Moment, Note, Orders, Reach, Reason, RequestError, Revision, ShardHealth,
    Snapshot, millis,
};
use crate::runtime::witness::GATHER_EVENTS;

pub(super) struct Driver {
    pub(super) machine: Machine,
    pub(super) leases: Arc<RingLeases>,
    pub(super) replica: Arc<Replica>,
    pub(super) work: Box<dyn Work>,
    pub(super) reporter: Reporter,
    /// Those of the last step.
    pub(super) orders: Orders,
    /// From when a predecessor may be at work, if the ring has one.
    pub(super) barred_from: Option<Arc<Mutex<Moment>>>,
}

enum Answer {
    List { sent: Moment, snapshot: Result<Snapshot, Refusal> },
    Write { sent: Moment, id: LeaseId, outcome: Result<Revision, Refusal> },
    Watch(Watched),
}

/// The machine has a few requests under way for each Lease, and one watch.
struct Requests {
    calls: FuturesUnordered<BoxFuture<'static, Answer>>,
    watch: BoxStream<'static, Watched>,
}

impl Requests {
    /// A watch can show a write before its answer comes, so events go first.
    async fn next(&mut self) -> Answer {
        tokio::select! {
            biased;
            Some(event) = self.watch.next() => Answer::Watch(event),
            Some(answer) = self.calls.next() => answer,
            else => std::future::pending().await,
        }
    }
}

impl Driver {
    /// Takes part in the ring until `leave` is cancelled and the shards are handed over.
    pub(super) async fn run(mut self, leave: CancellationToken) {
        let mut requests = Requests { calls: FuturesUnordered::new(), watch: stream::empty().boxed() };
        let (mut traces, mut news) = (Traces::default(), self.replica.ring.wakes());
        loop {
            let is_leaving = leave.is_cancelled();
            if is_leaving {
                self.machine.leave(Moment::now());
            }
            news.mark_unchanged();
            let stepped_at = Moment::now();
            let wake_at = self.step(&mut requests, &mut traces);
            if self.machine.has_left {
                return;
            }
            // Hundreds of feeds may have news within moments of each other.
            let gathered_news = async {
                let _ = news.changed().await;
                if Moment::now() < stepped_at + millis(5) {
                    (stepped_at + millis(5)).reached().await;
                }
            };
            tokio::select! {
                answer = requests.next() => self.take(answer),
                () = gathered_news => {}
                () = wake_at.reached() => {}
                () = leave.cancelled(), if !is_leaving => {}
            }
            while let Some(answer) = requests.next().now_or_never() {
                self.take(answer);
            }
        }
    }

    fn step(&mut self, requests: &mut Requests, traces: &mut Traces) -> Moment {
        let now = Moment::now();
        self.work.hear(&self.machine.others());
        let health = self.health(now);
        let mut step = self.machine.step(&health, now);
        step.notes.extend(self.replica.upstream.take_restore().then_some(Note::Restored));
        self.replica.ring.set_timing(self.machine.timing());
        self.replica.ring.witness.publish(step.testimony);
        for note in &step.notes {
            let _in_step = traces.follow(note).entered();
            self.act_on(note, now);
        }

        let summary = self.machine.summary(&health, now);
        // The events that follow this one closely wake nobody.
        let is_busy = health.sightings.iter().any(|it| it.is_urgent && now < it.at + GATHER_EVENTS);
        let wake_at = if is_busy { step.wake_at.min(now + GATHER_EVENTS) } else { step.wake_at };
        self.obey(step.orders, traces);
        self.reporter.slowness(summary.slowness, now);
        self.replica.status.publish(LastStep { health, summary });

        if let Some(from) = step.watch {
            requests.watch = Arc::clone(&self.leases).watch(from).fuse().boxed();
        }
        if let Some(wait) = step.list {
            let leases = Arc::clone(&self.leases);
            requests.calls.push(
                async move { Answer::List { sent: now, snapshot: leases.list(now, wait).await } }.boxed(),
            );
        }
        for (mut write, wait) in step.writes {
            write.record.iter_mut().for_each(|record| traces.stamp(record));
            let leases = Arc::clone(&self.leases);
            let call = async move {
                Answer::Write { sent: now, outcome: leases.write(&write, now, wait).await, id: write.id }
            };
            requests.calls.push(call.boxed());
        }
        wake_at
    }

    fn health(&mut self, now: Moment) -> Health {
        let Replica { gate, rights, client, ring, .. } = &*self.replica;
        let shard_health =
            |shard| ShardHealth { quiet_from: gate.quiet_from(shard), ..ShardHealth::default() };
        let writes =
            self.orders.probes.keys().filter_map(|check| Some((Arc::clone(check), rights.report(check)?)));
        let wanted = gate.wanted_span();
        let mut health = Health {
            shards: self.orders.shards.keys().map(|&shard| (shard, shard_health(shard))).collect(),
            probes: writes.collect(),
            barred: self.barred_from.as_ref().is_some_and(|from| now >= *from.lock()),
            has_stopped: self.work.has_stopped(),
            write_span: client.usual_span().max(wanted.unwrap_or_default()),
            is_writing: wanted.is_some(),
            deadlines_void: client.deadlines.are_void(),
            written: gate.written.lock().told(now),
            sightings: ring.witness.sightings(now - ring.timing().period),
            ..Health::default()
        };
        self.work.report(&self.orders, &mut health, now);
        for (lacking, only) in rights.lacking() {
            health.add_to_shards(Reach::sharded(only), |_| lacking.clone());
        }
        health
    }

    fn act_on(&mut self, note: &Note, now: Moment) {
        let Replica { ring, gate, rights, upstream, events, lease_namespace, .. } = &*self.replica;
        match *note {
            Note::Counted { shards, .. } => ring.set_shard_count(shards),
            Note::Acquired { shard, ref catch_up, .. } => self.work.catch_up(shard, catch_up),
            Note::Yielding { shard, reason, .. } => {
                self.work.give_up(shard, !matches!(reason, Reason::Fault | Reason::Expired));
            }
            Note::Released { shard, .. } | Note::Lost { shard, .. } => self.work.give_up(shard, false),
            Note::Quarantined { shard, .. } => rights.excuse_routes(shard),
            Note::Silence => {
                self.leases.suspect_connections(now);
                upstream.pool.retire_older_than(now);
            }
            Note::OutageEnded => self.work.audit_caches(),
            Note::Restored => {
                // Revisions are used again, so those from before would be waited for in vain.
                (*gate.written.lock(), _) = (Default::default(), ring.witness.sightings(now));
                self.work.distrust_caches();
            }
            _ => {}
        }
        self.reporter
            .report(note, |notice| events.post_about_ring(&self.leases.reference(lease_namespace), &notice));
    }

    fn obey(&mut self, orders: Orders, traces: &mut Traces) {
        let Replica { gate, rights, .. } = &*self.replica;
        let dropped = self.orders.shards.keys().filter(|shard| !orders.shards.contains_key(shard));
        for &shard in orders.shards.keys().chain(dropped) {
            let order = orders.shards.get(&shard).copied().unwrap_or_default();
            if gate.set(shard, order.valid_until, order.permit_until, || traces.take_acquisition(shard)) {
                if gate.tenure(shard).is_some() { self.work.serve(shard) } else { self.work.stop(shard) }
            }
        }
        gate.tidy_lock_file(Moment::now());
        rights.probe(&orders.probes);
        self.work.warm(&orders);
        self.orders = orders;
    }

    fn take(&mut self, answer: Answer) {
        let (now, upstream) = (Moment::now(), &self.replica.upstream);
        let is_failure = |refusal: &&Refusal| matches!(refusal, Refusal::Failed(_));
        match answer {
            Answer::List { sent, snapshot } => {
                self.reporter.lease_request("read", sent, snapshot.as_ref().err().filter(is_failure));
                snapshot.iter().for_each(|snapshot| upstream.set_polled(snapshot.revision, sent));
                self.machine.listed(sent, snapshot.map_err(RequestError::from), now);
            }
            Answer::Write { sent, id, outcome } => {
                self.reporter.lease_request("write", sent, outcome.as_ref().err().filter(is_failure));
                outcome
                    .iter()
                    .filter(|&&it| it > 0)
                    .for_each(|&revision| upstream.set_polled(revision, sent));
                self.machine.written(&id, sent, outcome.map_err(RequestError::from), now);
            }
            Answer::Watch(Watched::Changed(id, stored, revision)) => {
                upstream.saw_lease_at(revision);
                self.machine.changed(id, stored, revision, now);
            }
            Answer::Watch(Watched::Ended(ending)) => {
                ending
                    .as_ref()
                    .err()
                    .inspect(|error| tracing::debug!(%error, "cannot watch Leases; polling"));
                self.machine.watch_ended(ending.is_ok(), now);
            }
        }
    }
}

/// However the driver ends, nothing is written afterwards.
impl Drop for Driver {
    fn drop(&mut self) {
        self.replica.gate.shut_all();
    }
}
