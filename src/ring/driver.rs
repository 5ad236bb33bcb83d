//! Runs the machine against the real clock and the real API server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use tokio_util::sync::CancellationToken;

use super::board::{Board, Posture};
use super::machine::{Machine, Note};
use super::narrator::Narrator;
use super::traces::Traces;
use super::watchers::Watchers;
use crate::clock::{Moment, millis};
use crate::lease::api::{Refusal, RingLeases};
use crate::lease::record::{LeaseId, Outcome, Snapshot};
use crate::site::Site;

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

/// The machine sends at most one request per Lease, and one poll, at a time.
type Requests = FuturesUnordered<BoxFuture<'static, Answer>>;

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
            while let Some(Some(answer)) = futures::FutureExt::now_or_never(requests.next()) {
                self.take(answer);
            }
        }
    }

    fn step(&mut self, requests: &mut Requests, traces: &mut Traces) -> Moment {
        let now = Moment::now();
        let mut health = self.watchers.health(now);
        health.barred = self.barred.load(Ordering::Relaxed);
        let step = self.machine.step(&health, now);
        for note in &step.notes {
            if let Note::Joined { shards, .. } = *note {
                let _ = self.site.shard_count.set(shards);
            }
            let _in_step = traces.follow(note).entered();
            self.narrator.tell(note, |shard| self.leases.uid(&LeaseId::Shard(shard)));
        }

        // A tenure that lapses must cancel its reconciles then, not at the next step.
        let lapses =
            step.orders.shards.values().filter_map(|order| order.valid_until).filter(|&until| until > now);
        let wake_at = lapses.fold(step.wake_at, Moment::min);
        self.watchers.obey(step.orders, |shard| traces.take_acquisition(shard));
        self.board.post(Posture { health, summary: self.machine.summary(now) });

        if step.poll {
            let leases = Arc::clone(&self.leases);
            requests.push(Box::pin(async move { Answer::Poll { sent: now, snapshot: leases.poll().await } }));
        }
        for mut write in step.writes {
            traces.stamp(&mut write);
            let leases = Arc::clone(&self.leases);
            requests.push(Box::pin(async move {
                let outcome = leases.write(&write).await;
                Answer::Write { sent: now, id: write.id, outcome }
            }));
        }
        wake_at
    }

    fn take(&mut self, answer: Answer) {
        match answer {
            Answer::Poll { sent, snapshot } => {
                self.narrator.lease_request("read", sent, snapshot.as_ref().err());
                self.machine.polled(snapshot.ok(), Moment::now());
            }
            Answer::Write { sent, id, outcome } => {
                self.narrator.lease_request("write", sent, outcome.as_ref().err());
                self.machine.written(&id, outcome.unwrap_or(Outcome::Failed), Moment::now());
            }
        }
    }
}
