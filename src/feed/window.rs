//! One short watch, and what the API server's answers mean for a feed.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use http_body::Frame;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use kube::core::Status;
use memchr::memmem;

use super::FeedDriver;
use super::etcd::no_etcd;
use super::partition::{Decoded, Key, home, revision};
use super::wire::{self, EventType, Garbled, Splitter};
use crate::client::{Connection, Failure, explain, get, retry_after, with_query, within};
use crate::protocol::{Attempt, Cause, Ending, LONGEST_REQUEST, Moment, SECOND_LOOK, SILENCE, secs};

const LONGEST_REFUSAL: usize = 64 << 10;

impl FeedDriver {
    /// A GET of the feed's collection, with its selectors. `metadata_as` names the type to ask for
    /// in place of whole objects.
    pub(super) fn request(&self, query: &[(&str, &str)], metadata_as: Option<&str>) -> Request<Bytes> {
        let identity = &self.kind.identity;
        let selectors =
            [("labelSelector", &*identity.label_selector), ("fieldSelector", &*identity.field_selector)];
        let mut request =
            get(&with_query(&self.kind.path(self.feed.namespace()), query.iter().copied().chain(selectors)));
        let accept = metadata_as
            .map(|as_type| format!("application/json;as={as_type};g=meta.k8s.io;v=v1,application/json"));
        request
            .headers_mut()
            .extend(accept.and_then(|it| HeaderValue::try_from(it).ok()).map(|it| (header::ACCEPT, it)));
        request
    }

    pub(super) async fn watch(&self, attempt: Attempt, cursor: String) -> Ending {
        match self.prove_window(attempt, &cursor).await {
            Ok(()) => Ending::Closed,
            Err(ending) => ending,
        }
    }

    async fn prove_window(&self, attempt: Attempt, cursor: &str) -> Result<(), Ending> {
        let context = &self.kind.context;
        let connection =
            context.feed_pool.lend(attempt.unanswered_at(attempt.opened, context.timing())).await?;
        let window = self.read_window(&connection, attempt, cursor);
        if !connection.is_shared() {
            self.reach_etcd(&connection).await?;
            return window.await;
        }
        tokio::select! {
            biased;
            both = async { tokio::try_join!(window, self.reach_etcd(&connection)) } => both.map(drop),
            () = connection.abandoned() => Err(Ending::Stumbled(no_etcd())),
        }
    }

    async fn read_window(
        &self,
        connection: &Arc<Connection>,
        attempt: Attempt,
        cursor: &str,
    ) -> Result<(), Ending> {
        let context = &self.kind.context;
        let seconds = attempt.window.as_secs().to_string();
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", &seconds),
            ("resourceVersion", cursor),
        ];
        let request =
            self.request(&query, self.kind.identity.metadata_only.then_some("PartialObjectMetadata"));
        let if_quiet = self.feed.state.lock().quiet.target(*context.revision.read());
        let (head, mut body) = self.open(connection, attempt, request).await?.into_parts();
        let (answered, mut splitter) = (Moment::now(), Splitter::default());
        if !head.status.is_success() {
            let text = Limited::new(body, LONGEST_REFUSAL).collect();
            let text = within(answered + context.timing().silence(), text).await.ok().and_then(Result::ok);
            return Err(refusal(head.status, &head.headers, &text.unwrap_or_default().to_bytes()));
        }

        // An earlier watch that overlaps this one has gone on from the same cursor.
        let _turn = self.feed.reading.lock().await;
        let reached = self.feed.state.lock().cursor.clone().ok_or(Ending::Interrupted)?;
        let seen = if reached == cursor { 0 } else { revision(&reached) };
        let mut last_event = answered;
        loop {
            let look_at =
                attempt.silent_at(answered, last_event, context.timing()).max(Moment::now() + SECOND_LOOK);
            let frame = match within(look_at, body.frame()).await {
                Ok(None) => break,
                Ok(Some(frame)) => Some(frame.map_err(Failure::from_error)?),
                Err(_) => None,
            };
            if let Some(chunk) = frame.as_ref().and_then(Frame::data_ref) {
                splitter.push(chunk, |line| {
                    last_event = Moment::now();
                    self.take_event(line, seen)
                })?;
            }
            // Bytes that were waiting to be read may have the end behind them, but bytes alone must
            // not keep a watch open.
            let (now, timing) = (Moment::now(), context.timing());
            let silent_at = attempt.silent_at(answered, last_event, timing);
            let limit = if frame.is_some() { silent_at + SILENCE } else { silent_at };
            if now >= limit && !attempt.may_be_merely_late(silent_at, now, timing) {
                connection.note_failure(&Failure::Deadline);
                return Err(Failure::Deadline.into());
            }
        }
        if splitter.is_mid_line() {
            return Err(Garbled.into());
        }
        let is_whole =
            attempt.window == context.timing().window() && attempt.has_run_its_course(Moment::now());
        if let Some(target) = if_quiet.filter(|&target| is_whole && target > revision(&reached))
            && let Some(current) =
                self.feed.state.lock().cursor.as_mut().filter(|current| **current == reached)
        {
            *current = target.to_string();
        }
        Ok(())
    }

    /// Waits for the head of a watch. If that is given up, the feed still learns how long it took: a
    /// server that queues watches for longer than that would otherwise never get one through.
    async fn open(
        &self,
        connection: &Arc<Connection>,
        attempt: Attempt,
        request: Request<Bytes>,
    ) -> Result<Response<Incoming>, Failure> {
        let (sent, context) = (Moment::now(), Arc::clone(&self.kind.context));
        let deadline = attempt.unanswered_at(sent, context.timing());
        let (lent, feed) = (Arc::clone(connection), Arc::clone(&self.feed));
        let mut answer = Box::pin(async move {
            let answer = lent.open(request, deadline.max(sent + LONGEST_REQUEST)).await?;
            feed.state.lock().proof.answered(sent, Moment::now(), context.timing());
            Ok(answer)
        });
        let in_time = within(deadline, &mut answer).await;
        if let Err(failure) = &in_time {
            connection.note_failure(failure);
            if let Ok(turn) = Arc::clone(&self.feed.late_answer).try_lock_owned() {
                tokio::spawn(async move { drop((answer.await, turn)) });
            }
        }
        in_time.flatten()
    }

    fn take_event(&self, line: &[u8], seen: u64) -> Result<(), Ending> {
        let (event_type, meta) = wire::skim_event(line)?;
        if event_type == EventType::Error {
            return Err(in_stream(wire::event_object(line)?.get()));
        }
        let (key, revision) = (Key::new(&meta.namespace, &meta.name), revision(&meta.resource_version));
        if (1..=seen).contains(&revision) {
            return Ok(());
        }
        let shard = self
            .kind
            .context
            .shard_of(home(&meta.namespace, &meta.name))
            .filter(|_| event_type != EventType::Bookmark);
        let is_delete = event_type == EventType::Deleted;
        let shard = shard.filter(|&shard| {
            let mut state = self.feed.state.lock();
            state
                .partition_mut(shard)
                .is_some_and(|partition| is_delete || !partition.absorb_echo(&key, revision))
        });
        let decoded = match shard {
            Some(_) if !is_delete => Some(self.decode(&key, wire::event_object(line)?.get())),
            _ => None,
        };

        let mut state = self.feed.state.lock();
        if event_type == EventType::Bookmark {
            state.quiet.saw_bookmark();
        }
        // An audit may have asked for a new LIST meanwhile.
        if let Some(cursor) = state.cursor.as_mut().filter(|_| !meta.resource_version.is_empty()) {
            *cursor = meta.resource_version.into_owned();
        }
        let change =
            shard.and_then(|shard| Some((shard, state.partition_mut(shard)?.apply(key, revision, decoded)?)));
        let has_caught_up = state.forget_met(&self.feed.check);
        drop(state);
        change.into_iter().for_each(|(shard, change)| self.kind.announce(shard, &change));
        if has_caught_up {
            self.kind.context.news.send_replace(());
        }
        Ok(())
    }

    pub(super) fn decode(&self, key: &Key, json: &str) -> Decoded {
        (self.kind.decode)(json).inspect_err(|problem| {
            self.kind.context.metrics.undecodable.with_label_values(&[&self.kind.resource]).inc();
            let known = self.kind.get(&key.namespace, &key.name).and_then(|entry| entry.decoded.err());
            if known.as_ref() != Some(problem) {
                tracing::warn!(resource = self.kind.resource, object = %key, %problem, "an object cannot be decoded and is left out");
            }
        })
    }
}

/// What an HTTP error means.
pub(super) fn refusal(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Ending {
    match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            Ending::Failed(Cause::refusal(status.to_string()))
        }
        // After a 404 it is for a LIST to find out whether the kind is still there.
        StatusCode::GONE | StatusCode::NOT_FOUND => Ending::Gone,
        // A kind whose storage cannot start, for want of its conversion webhook say, answers 429 too.
        StatusCode::TOO_MANY_REQUESTS if memmem::find(body, b"initializing").is_none() => {
            Ending::Throttled(retry_after(headers).unwrap_or(secs(1)))
        }
        _ => Ending::Stumbled(Cause::new(explain(status, body))),
    }
}

/// What an `ERROR` event means.
fn in_stream(object: &str) -> Ending {
    let Ok(status) = serde_json::from_str::<Status>(object) else { return Garbled.into() };
    // The server is behind our cursor: etcd was restored, and waiting would lose events.
    if status.message.contains("Too large resource version") {
        return Ending::Gone;
    }
    let code = StatusCode::from_u16(status.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    refusal(code, &HeaderMap::new(), object.as_bytes())
}

impl From<Failure> for Ending {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Deadline => Self::Failed(Cause::new("silent past its deadline")),
            other => Self::Stumbled(Cause::new(other.to_string())),
        }
    }
}

impl From<Garbled> for Ending {
    fn from(garbled: Garbled) -> Self {
        Self::Stumbled(Cause::new(garbled.to_string()))
    }
}
