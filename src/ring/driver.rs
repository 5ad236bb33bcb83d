//! Runs the machine against the real clock and the real API server.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::stream::{self, BoxStream, SelectAll};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::replica::Replica;
use super::work::Work;
use crate::client::within;
use crate::lease::api::{Refusal, RingLeases};
use crate::observe::{LastStep, Reporter, Traces};
use crate::protocol::{
    Change, Health, Holder, LEAVE_TIMEOUT, LeaseId, Machine, Moment, Note, Orders, Outcome, Reach, Reason,
    RequestError, Shard, ShardHealth, Snapshot, Wait, Write, millis,
};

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
    /// Set once it leaves: the standbys to which shards are released without an offer.
    pub(super) successors: Option<BTreeMap<Shard, Holder>>,
}

enum Answer {
    Poll { sent: Moment, snapshot: Result<Snapshot, Refusal> },
    Write { sent: Moment, id: LeaseId, outcome: Result<Outcome, Refusal> },
}

/// The machine has at most one request per Lease under way and one overdue, and a few polls.
type Requests = SelectAll<BoxStream<'static, Answer>>;

/// The answer to `request`, after word that it is overdue if the machine wants to wait on.
fn awaited<T: Send + 'static>(
    request: impl Future<Output = Result<T, Refusal>> + Send + 'static,
    sent: Moment,
    wait: Wait,
) -> BoxStream<'static, Result<T, Refusal>> {
    let first = async move {
        let mut request = request.boxed();
        if wait.deadline <= wait.timeout {
            return stream::once(request).boxed();
        }
        match within(sent + wait.timeout, &mut request).await {
            Ok(answer) => stream::iter([answer]).boxed(),
            Err(_) => stream::iter([Err(Refusal::Overdue)]).chain(stream::once(request)).boxed(),
        }
    };
    first.flatten_stream().boxed()
}

impl Driver {
    /// Takes part in the ring until `leave` is cancelled and the shards are handed over.
    pub(super) async fn run(mut self, leave: CancellationToken) {
        let (mut requests, mut traces) = (Requests::new(), Traces::default());
        let mut news = self.replica.ring.wakes();
        loop {
            let is_leaving = leave.is_cancelled();
            if is_leaving && self.successors.is_none() {
                self.leave(Moment::now());
            }
            news.mark_unchanged();
            let stepped_at = Moment::now();
            let wake_at = self.step(&mut requests, &mut traces);
            if self.machine.has_left() {
                return;
            }
            // Hundreds of feeds may have news within moments of each other.
            let gathered_news = async {
                let _ = news.changed().await;
                (stepped_at + millis(10)).reached().await;
            };
            tokio::select! {
                Some(answer) = requests.next() => self.take(answer),
                () = gathered_news => {}
                () = wake_at.reached() => {}
                () = leave.cancelled(), if !is_leaving => {}
            }
            while let Some(Some(answer)) = requests.next().now_or_never() {
                self.take(answer);
            }
        }
    }

    /// A leaving replica serves on while a successor proves its watches afresh and makes an offer. If the work
    /// has stopped already, nobody would serve in that time. So if each shard has a ready standby, the wait counts
    /// as over, and the shard is released to that standby.
    fn leave(&mut self, now: Moment) {
        let standbys = self.machine.summary(now).standbys_of_held.into_iter();
        let successors: Option<BTreeMap<_, _>> =
            standbys.map(|(shard, mut it)| Some((shard, it.pop()?))).collect();
        let may_hurry = self.work.has_stopped() && !self.machine.timing().latency.is_slow();
        let successors = self.successors.insert(successors.filter(|_| may_hurry).unwrap_or_default());
        self.machine.leave(if successors.is_empty() { now } else { now - LEAVE_TIMEOUT });
    }

    fn name_successor(&self, write: &mut Write) {
        if let (LeaseId::Shard(shard), Change::Shard(record)) = (&write.id, &mut write.change)
            && let Some(successor) = self.successors.as_ref().and_then(|it| it.get(shard))
            && record.holder.is_none()
        {
            Arc::make_mut(record).successor.get_or_insert_with(|| Arc::clone(successor));
        }
    }

    fn step(&mut self, requests: &mut Requests, traces: &mut Traces) -> Moment {
        let now = Moment::now();
        self.work.hear(&self.machine.others(now));
        let health = self.health(now);
        let mut step = self.machine.step(&health, now);
        step.notes.extend(self.replica.upstream.take_restore().then_some(Note::Restored));
        self.replica.ring.set_timing(self.machine.timing());
        for note in &step.notes {
            let _in_step = traces.follow(note).entered();
            self.act_on(note);
        }

        let summary = self.machine.summary(now);
        // A tenure that lapses must cancel its reconciles then, not at the next step.
        let lapses =
            step.orders.shards.values().filter_map(|order| order.valid_until).filter(|&until| until > now);
        let wake_at = lapses.fold(step.wake_at, Moment::min);
        self.obey(step.orders, traces);
        self.reporter.slowness(summary.slowness, now);
        self.replica.status.publish(LastStep { health, summary });

        if let Some(wait) = step.poll {
            let leases = Arc::clone(&self.leases);
            let answers = awaited(async move { leases.poll(now, wait).await }, now, wait);
            requests.push(answers.map(move |snapshot| Answer::Poll { sent: now, snapshot }).boxed());
        }
        for (mut write, wait) in step.writes {
            self.name_successor(&mut write);
            traces.stamp(&mut write);
            if wait.is_second_try {
                self.leases.suspect_connections(now - wait.timeout);
            }
            let (leases, id) = (Arc::clone(&self.leases), write.id.clone());
            let answers = awaited(async move { leases.write(&write, now + wait.deadline).await }, now, wait);
            requests.push(
                answers.map(move |outcome| Answer::Write { sent: now, id: id.clone(), outcome }).boxed(),
            );
        }
        wake_at
    }

    fn health(&mut self, now: Moment) -> Health {
        let Replica { gate, rights, client, .. } = &*self.replica;
        let queueing = client.queueing_span();
        let shard_health = |shard| ShardHealth {
            reports: Vec::new(),
            quiet_from: gate.quiet_from(shard),
            wanted_cover: gate.wanted_cover(shard).max(queueing),
            last_writes: gate.last_writes(shard, now),
            needs_to_finish: false,
        };
        let writes =
            self.orders.probes.keys().filter_map(|check| Some((Arc::clone(check), rights.report(check)?)));
        let mut health = Health {
            shards: self.orders.shards.keys().map(|&shard| (shard, shard_health(shard))).collect(),
            probes: writes.collect(),
            barred: self.barred_from.as_ref().is_some_and(|from| now >= *from.lock()),
            ..Health::default()
        };
        self.work.report(&self.orders, &mut health, now);
        for (lacking, only) in rights.lacking() {
            health.add_to_shards(Reach::sharded(only), |_| lacking.clone());
        }
        health
    }

    fn act_on(&mut self, note: &Note) {
        let Replica { ring, supervisor, events, lease_namespace, .. } = &*self.replica;
        match *note {
            Note::Joined { shards, .. } => ring.set_shard_count(shards),
            Note::Acquired { shard, ref catch_up, .. } => self.work.catch_up(shard, catch_up),
            Note::Yielding { shard, reason, .. } => self.work.give_up(shard, reason != Reason::Fault),
            Note::Released { shard, .. } | Note::Lost { shard, .. } => self.work.give_up(shard, false),
            Note::OutageEnded => self.work.audit_caches(),
            Note::Restored => self.work.distrust_caches(),
            Note::ShardCountChanged { shards } => {
                supervisor.fail(format!("the ring was founded again, with {shards} shards"))
            }
            _ => {}
        }
        self.reporter.report(note, |shard, notice| {
            events.post_about_ring(&self.leases.reference(&LeaseId::Shard(shard), lease_namespace), &notice);
        });
    }

    fn obey(&mut self, orders: Orders, traces: &mut Traces) {
        let Replica { gate, rights, .. } = &*self.replica;
        let dropped = self.orders.shards.keys().filter(|shard| !orders.shards.contains_key(shard));
        for &shard in orders.shards.keys().chain(dropped) {
            let valid_until = orders.shards.get(&shard).and_then(|order| order.valid_until);
            if gate.set(shard, valid_until, || traces.take_acquisition(shard)) {
                if gate.tenure(shard).is_some() { self.work.serve(shard) } else { self.work.stop(shard) }
            }
        }
        gate.tidy_lock_file(Moment::now());
        rights.probe(&orders.probes);
        self.work.warm(&orders);
        self.orders = orders;
    }

    fn take(&mut self, answer: Answer) {
        let (action, sent, refusal) = match &answer {
            Answer::Poll { sent, snapshot } => ("read", *sent, snapshot.as_ref().err()),
            Answer::Write { sent, outcome, .. } => ("write", *sent, outcome.as_ref().err()),
        };
        if !matches!(refusal, Some(Refusal::Overdue | Refusal::Throttled(_))) {
            self.reporter.lease_request(action, sent, refusal);
        }
        match answer {
            Answer::Poll { sent, snapshot } => {
                if let Ok(snapshot) = &snapshot {
                    self.replica.upstream.set_polled(snapshot.revision, sent);
                }
                self.machine.polled(sent, snapshot.map_err(RequestError::from), Moment::now());
            }
            Answer::Write { sent, id, outcome } => {
                self.machine.written(&id, sent, outcome.map_err(RequestError::from), Moment::now());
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
