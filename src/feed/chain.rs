//! Runs a [`Chain`] against the real clock and the real API server, for a feed or for `wrap`.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;

use super::short_watch::{ShortWatch, read_refusal, refusal};
use super::upstream::Upstream;
use super::wire::{Event, EventType, Split};
use crate::protocol::{
    Attempt, Chain, Check, Conclusion, Ending, FeedId, Moment, Next, Shard, Sighting, Tick, Timing, Verdict,
    millis, revision,
};

/// A chain and its open requests. It can outlive a driver, since a wrapped operator takes up the same
/// chain again with each new watch.
pub(crate) struct SharedChain {
    chain: Mutex<Chain>,
    feed: FeedId,
    /// Signalled when the chain has been asked for a proof.
    asked: Notify,
    /// The watch that was opened early, and the headers that it was sent with.
    follower: Mutex<Option<(HeaderMap, Opening)>>,
    /// Held by the one watch that has been given up and whose answer is still awaited.
    late_answer: Arc<tokio::sync::Mutex<()>>,
}

type Opening = AbortOnDropHandle<Result<ShortWatch, Ending>>;

impl SharedChain {
    pub(crate) fn new(check: &Check, timing: Timing, now: Moment) -> Arc<Self> {
        let chain = Mutex::new(Chain::new(&check.resource, timing, now));
        let (asked, follower, late_answer) = Default::default();
        Arc::new(Self { chain, feed: check.feed_id(), asked, follower, late_answer })
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Chain> {
        self.chain.lock()
    }

    /// Asks for a proof that reaches `until`, as soon as one can be had.
    pub(crate) fn prove_until(&self, until: Moment) {
        self.lock().prove_until(until);
        self.asked.notify_one();
    }

    /// A watch that nobody reads fills the flow-control window of a connection that others share.
    pub(crate) fn drop_follower(&self) {
        self.lock().drop_follower();
        *self.follower.lock() = None;
    }
}

/// Where a chain's events go.
pub(crate) trait Reader: Send {
    type Events: Split + Send;

    /// The API server has accepted a watch, and answered with `head`. Returns how to cut it into events.
    fn begin(&mut self, head: &HeaderMap) -> Self::Events;

    /// Takes an event, and calls `advance` to move the cursor past it. An error ends the watch, and the
    /// next one brings the event again.
    fn take(&mut self, event: Event<'_>, advance: impl FnOnce()) -> Result<(), Ending>;
}

pub(crate) struct ChainDriver {
    pub(crate) upstream: Arc<Upstream>,
    pub(crate) chain: Arc<SharedChain>,
    pub(crate) check: Arc<Check>,
    /// The ring wants a watch that was opened at this time or later.
    pub(crate) rechecks: watch::Receiver<Moment>,
    /// Someone waits for its events, so on a slow server it is worth overlapping two watches.
    pub(crate) is_urgent: bool,
    /// Its watches may be long while it has a witness.
    pub(crate) may_rest: bool,
    /// What the log calls it.
    pub(crate) noun: &'static str,
}

impl ChainDriver {
    /// The chain, once it has been told what the ring has found or asked for lately.
    fn informed(&self) -> MutexGuard<'_, Chain> {
        let (testimony, now) = (Arc::clone(&self.upstream.ring.witness.testimony.borrow()), Moment::now());
        let rest_until = testimony.rest_until(self.only(), now).filter(|_| self.may_rest);
        let (since, mut chain) = (*self.rechecks.borrow(), self.chain.lock());
        chain.polled(self.upstream.polled());
        chain.recheck(since, now, self.upstream.ring.timing());
        chain.hear(testimony.seen.get(&self.chain.feed).copied().unwrap_or(0), rest_until, now);
        chain
    }

    fn only(&self) -> Option<Shard> {
        self.upstream.ring.shard_of(self.check.namespace.as_deref()?)
    }

    /// Waits out the backoff that the last failure calls for.
    pub(crate) async fn pause(&self) {
        let mut rechecks = self.rechecks.clone();
        loop {
            rechecks.mark_unchanged();
            let Some(until) = self.informed().paused_until(Moment::now()) else { return };
            timer_or_recheck(Some(until), &mut rechecks).await;
        }
    }

    /// Runs one watch. `request` makes a GET of the collection from a query. If the API server has refused
    /// the watch, its answer is returned too.
    pub(crate) async fn watch(
        &self,
        request: impl Fn(&[(&str, &str)]) -> Request<Bytes> + Sync,
        reader: &mut impl Reader,
    ) -> (Conclusion, Option<Response<Bytes>>) {
        // A wrapped operator may have come back with another identity, or for another encoding.
        let follower = self.chain.follower.lock().take().filter(|(sent, _)| sent == request(&[]).headers());
        if follower.is_none() {
            self.chain.drop_follower();
        }
        let next = self.informed().open(Moment::now(), self.upstream.ring.timing());
        let opening = match (next, follower) {
            (Some(Next::Follower), Some((_, opening))) => Some(opening),
            (Some(Next::New(attempt)), _) => Some(self.open(attempt, &request)),
            _ => None,
        };
        let mut refused = None;
        let reading = async {
            let watch = opening.ok_or(Ending::Interrupted)?.await.map_err(|_| Ending::Interrupted)??;
            self.read(watch, reader, &mut refused).await
        };
        let ending = tokio::select! {
            read = reading => read.err().unwrap_or(Ending::Closed),
            ending = self.tick_until_interrupted(&request) => ending,
        };
        let conclusion = self.chain.lock().close(ending, Moment::now(), self.upstream.ring.timing());
        if conclusion.verdict != Verdict::Proven {
            self.chain.drop_follower();
        }
        (self.report(conclusion), refused)
    }

    /// Takes in that the LIST which was to give the cursor has failed.
    pub(crate) fn list_failed(&self, sent: Moment, ending: Ending) -> Conclusion {
        let conclusion =
            self.informed().list_failed(sent, ending, Moment::now(), self.upstream.ring.timing());
        self.report(conclusion)
    }

    fn open(&self, attempt: Attempt, request: impl Fn(&[(&str, &str)]) -> Request<Bytes>) -> Opening {
        let cursor = self.chain.lock().cursor().map(str::to_owned);
        // Without a cursor, which an audit can take away at any time, the server would send all that exists.
        let request = cursor.map(|cursor| {
            let seconds = attempt.window.as_secs().to_string();
            let options = [("watch", "true"), ("allowWatchBookmarks", "true")];
            request(&[options, [("timeoutSeconds", &seconds), ("resourceVersion", &cursor)]].concat())
        });
        // The chain owns the follower, so a strong reference here would keep both alive.
        let (upstream, chain) = (Arc::clone(&self.upstream), Arc::downgrade(&self.chain));
        let late_answer = Arc::clone(&self.chain.late_answer);
        AbortOnDropHandle::new(tokio::spawn(async move {
            let shared = Arc::clone(&upstream);
            let on_answer = move |sent| {
                chain
                    .upgrade()
                    .iter()
                    .for_each(|it| it.lock().answered(sent, Moment::now(), shared.ring.timing()));
            };
            ShortWatch::open(upstream, attempt, request.ok_or(Ending::Interrupted)?, late_answer, on_answer)
                .await
        }))
    }

    async fn read(
        &self,
        watch: ShortWatch,
        reader: &mut impl Reader,
        refused: &mut Option<Response<Bytes>>,
    ) -> Result<(), Ending> {
        if !watch.answer.status().is_success() {
            return Err(refusal(
                refused.insert(read_refusal(watch.answer, self.upstream.ring.timing()).await),
            ));
        }
        let (events, ring) = (reader.begin(watch.answer.headers()), &self.upstream.ring);
        if self.chain.lock().accepted(Moment::now()) {
            ring.wake();
        }
        let (feed, only) = (self.chain.feed, self.only());
        let is_urgent = !matches!(
            &*self.check.resource,
            "leases.coordination.k8s.io" | "events" | "events.events.k8s.io"
        );
        let on_event = |event: Event<'_>| {
            let (version, is_bookmark) =
                (event.meta.resource_version.clone(), event.r#type == EventType::Bookmark);
            if self.chain.lock().has_seen(&version) {
                return Ok(());
            }
            let sighting =
                Sighting { feed, only, revision: revision(&version), at: Moment::now(), is_urgent };
            if !is_bookmark && ring.witness.saw(sighting) {
                ring.wake();
            }
            reader.take(event, || self.chain.lock().advance(&version, is_bookmark))
        };
        watch.read(events, on_event).await
    }

    async fn tick_until_interrupted(&self, request: impl Fn(&[(&str, &str)]) -> Request<Bytes>) -> Ending {
        let (mut rechecks, mut testimony) =
            (self.rechecks.clone(), self.upstream.ring.witness.testimony.subscribe());
        loop {
            rechecks.mark_unchanged();
            testimony.mark_unchanged();
            // Over HTTP/1.1 a second watch would cost a second connection.
            let may_overlap = self.is_urgent && self.upstream.pool.shares_connections();
            let tick = self.informed().tick(may_overlap, Moment::now(), self.upstream.ring.timing());
            match tick {
                Tick::Wait(until) => tokio::select! {
                    () = timer_or_recheck(until, &mut rechecks) => {}
                    Ok(()) = testimony.changed() => {}
                    () = self.chain.asked.notified() => {}
                },
                Tick::OpenFollower(attempt) => {
                    let follower = (request(&[]).headers().clone(), self.open(attempt, &request));
                    *self.chain.follower.lock() = Some(follower);
                }
                Tick::Interrupt => return Ending::Interrupted,
                Tick::GiveUp(ending) => {
                    // The other feeds give up at about the same time, and may have made a new connection already.
                    self.upstream.pool.retire_older_than(Moment::now() - millis(400));
                    return ending;
                }
            }
        }
    }

    /// Logs a new fault or a recovery, and wakes whoever may be waiting for this conclusion.
    fn report(&self, conclusion: Conclusion) -> Conclusion {
        let (noun, resource, namespace) = (self.noun, &self.check.resource, self.check.namespace.as_deref());
        if let Some(cause) = &conclusion.new_failure {
            let verb = if cause.listing { "list" } else { "watch" };
            tracing::warn!(verb, resource, namespace, cause = &*cause.text, "{noun} failed");
        }
        if conclusion.has_recovered {
            tracing::info!(resource, namespace, "{noun} recovered");
            self.upstream.ring.announce_recovery();
        }
        if !conclusion.is_routine {
            self.upstream.ring.wake();
        }
        conclusion
    }
}

async fn timer_or_recheck(until: Option<Moment>, rechecks: &mut watch::Receiver<Moment>) {
    tokio::select! {
        () = until.unwrap_or_default().reached(), if until.is_some() => {}
        Ok(()) = rechecks.changed() => {}
        else => std::future::pending().await,
    }
}
