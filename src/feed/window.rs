//! One window of a feed: its request, and its events on their way into the cache.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Request, header};

use super::FeedDriver;
use super::partition::{Decoded, Key, home, revision};
use super::short_watch::{ShortWatch, in_stream, read_refusal, refusal};
use super::wire::{self, EventType, Splitter};
use crate::client::{get, with_query};
use crate::protocol::{Attempt, Ending, Moment};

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
        let watch = ShortWatch::connect(&self.kind.context, attempt).await?;
        watch.prove(self.read_window(&watch, attempt, cursor)).await
    }

    async fn read_window(
        &self,
        watch: &ShortWatch<'_>,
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
        let (feed, shared) = (Arc::clone(&self.feed), Arc::clone(context));
        let on_answer = move |sent| feed.state.lock().proof.answered(sent, Moment::now(), shared.timing());
        let (answer, answered) =
            (watch.open(request, &self.feed.late_answer, on_answer).await?, Moment::now());
        if !answer.status().is_success() {
            let answer = read_refusal(context, answer).await;
            return Err(refusal(answer.status(), answer.headers(), answer.body()));
        }

        // An earlier watch that overlaps this one has gone on from the same cursor.
        let _turn = self.feed.reading.lock().await;
        let reached = self.feed.state.lock().cursor.clone().ok_or(Ending::Interrupted)?;
        let seen = if reached == cursor { 0 } else { revision(&reached) };
        watch
            .read(answer.into_body(), answered, Splitter::default(), |line| self.take_event(line, seen))
            .await?;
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
