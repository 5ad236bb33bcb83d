//! Runs the machine against the real clock and the real API server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::stream::{self, BoxStream, SelectAll};
use futures::{FutureExt, StreamExt};
use tokio_util::sync::CancellationToken;

use super::board::{Board, Posture};
use super::machine::{Machine, Note};
use super::narrator::Narrator;
use super::traces::Traces;
use super::watchers::Watchers;
use crate::clock::{Moment, millis};
use crate::feed::Feed;
use crate::lease::api::{Refusal, RingLeases};
use crate::lease::record::{LeaseId, Outcome, Setback, Snapshot, Wait};
use crate::site::Site;
use crate::transport::within;

pub(super) struct Driver {
    pub(super) machine: Machine,
    pub(super) leases: Arc<RingLeases>,
    pub(super) watchers: Watchers,
    pub(super) narrator: Narrator,
    pub(super) site: Arc<Site>,
    pub(super) board: Arc<Board>,
    /// Set while a predecessor may be at work.
    pub(super) barred: Arc<AtomicBool>,
}

enum Answer {
    Poll { sent: Moment, snapshot: Result<Snapshot, Refusal> },
    Write { sent: Moment, id: LeaseId, outcome: Result<Outcome, Refusal> },
}

/// The machine has at most one request per Lease, and one poll, under way, and one overdue.
type Requests = SelectAll<BoxStream<'static, Answer>>;

/// The answer to `request`, after word that it is overdue if the machine wants to wait on.
fn awaited<T: Send + 'static>(
    request: impl Future<Output = Result<T, Refusal>> + Send + 'static,
    sent: Moment,
    wait: Wait,
) -> BoxStream<'static, Result<T, Refusal>> {
    let first = async move {
        let mut request = request.boxed();
        if wait.deadline <= wait.patience {
            return stream::once(request).boxed();
        }
        match within(sent + wait.patience, &mut request).await {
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
        let mut news = self.site.news.subscribe();
        loop {
            let is_leaving = leave.is_cancelled();
            if is_leaving {
                self.machine.leave(Moment::now());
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

    fn step(&mut self, requests: &mut Requests, traces: &mut Traces) -> Moment {
        let now = Moment::now();
        let mut health = self.watchers.health(now);
        health.barred = self.barred.load(Ordering::Relaxed);
        let mut step = self.machine.step(&health, now);
        step.notes
            .extend(self.site.is_restore_suspected.swap(false, Ordering::Relaxed).then_some(Note::Restored));
        *self.site.timing.write() = self.machine.timing();
        for note in &step.notes {
            match *note {
                Note::Joined { shards, .. } => _ = self.site.shard_count.set(shards),
                Note::OutageEnded => self.watchers.feeds().for_each(Feed::audit_soon),
                Note::Restored => self.watchers.feeds().for_each(Feed::distrust_cache),
                _ => {}
            }
            let _in_step = traces.follow(note).entered();
            self.narrator.tell(note, |shard| self.leases.uid(&LeaseId::Shard(shard)));
        }

        // A tenure that lapses must cancel its reconciles then, not at the next step.
        let lapses =
            step.orders.shards.values().filter_map(|order| order.valid_until).filter(|&until| until > now);
        let wake_at = lapses.fold(step.wake_at, Moment::min);
        self.watchers.obey(step.orders, |shard| traces.take_acquisition(shard));
        let summary = self.machine.summary(now);
        self.narrator.slowness(summary.slowness, now);
        self.board.post(Posture { health, summary });

        if let Some(wait) = step.poll {
            let leases = Arc::clone(&self.leases);
            let answers = awaited(async move { leases.poll(now + wait.deadline).await }, now, wait);
            requests.push(answers.map(move |snapshot| Answer::Poll { sent: now, snapshot }).boxed());
        }
        for (mut write, wait) in step.writes {
            traces.stamp(&mut write);
            let (leases, id) = (Arc::clone(&self.leases), write.id.clone());
            let answers = awaited(async move { leases.write(&write, now + wait.deadline).await }, now, wait);
            requests.push(
                answers.map(move |outcome| Answer::Write { sent: now, id: id.clone(), outcome }).boxed(),
            );
        }
        wake_at
    }

    fn take(&mut self, answer: Answer) {
        let (action, sent, refusal) = match &answer {
            Answer::Poll { sent, snapshot } => ("read", *sent, snapshot.as_ref().err()),
            Answer::Write { sent, outcome, .. } => ("write", *sent, outcome.as_ref().err()),
        };
        match refusal {
            // The second try must not go the way of the first.
            Some(Refusal::Overdue) => self.leases.suspect_connections(sent),
            Some(Refusal::Throttled(_)) => {}
            _ => self.narrator.lease_request(action, sent, refusal),
        }
        match answer {
            Answer::Poll { sent, snapshot } => {
                if let Ok(snapshot) = &snapshot {
                    *self.site.revision.write() = (snapshot.revision, sent);
                }
                self.machine.polled(sent, snapshot.map_err(Setback::from), Moment::now());
            }
            Answer::Write { sent, id, outcome } => {
                self.machine.written(&id, sent, outcome.map_err(Setback::from), Moment::now());
            }
        }
    }
}
