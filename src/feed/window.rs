//! A feed's requests, and its events on their way into the cache.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, header};

use super::FeedDriver;
use super::chain::Reader;
use super::partition::{Decoded, Key};
use super::wire::{self, Event, EventType, Lines};
use crate::client::{get, with_query};
use crate::protocol::{Ending, hash_of, revision};

impl Reader for &FeedDriver {
    type Events = Lines;

    fn begin(&mut self, _: &HeaderMap) -> Lines {
        Lines::default()
    }

    fn take(&mut self, event: Event<'_>, advance: impl FnOnce()) -> Result<(), Ending> {
        let (FeedDriver { kind, feed }, meta) = (*self, &event.meta);
        let (key, revision) = (Key::new(&meta.namespace, &meta.name), revision(&meta.resource_version));
        let is_delete = event.r#type == EventType::Deleted;
        // An object is decoded only if its shard is cached here, and no reply to a write has brought it already.
        let is_wanted = |&hash: &_| {
            let mut state = feed.state.lock();
            let shard = state.shard_of(hash);
            state.partition_mut(shard).is_some_and(|it| is_delete || !it.absorb_echo(&key, revision))
        };
        let hash = (event.r#type != EventType::Bookmark).then(|| hash_of(key.home())).filter(is_wanted);
        let decoded = match hash {
            Some(_) if !is_delete => Some(self.decode(&key, wire::event_object(event.bytes)?.get())),
            _ => None,
        };

        // The cursor moves under the cache's lock, so that nobody sees one without the other.
        let mut state = feed.state.lock();
        advance();
        if event.r#type != EventType::Bookmark {
            state.last_event = revision;
        }
        let shard = hash.map(|hash| state.shard_of(hash));
        let change =
            shard.and_then(|shard| Some((shard, state.partition_mut(shard)?.apply(key, revision, decoded)?)));
        let has_caught_up = feed.forget_met(&mut state);
        drop(state);
        change.into_iter().for_each(|(shard, change)| kind.announce(shard, &change));
        if has_caught_up {
            kind.ring().wake();
        }
        Ok(())
    }
}

impl FeedDriver {
    /// A GET of the feed's collection, with its selectors. With `metadata_as` it asks only for metadata, as
    /// that type.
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

    /// An object that does not fit its type is logged when its problem is new, and not at every event.
    pub(super) fn decode(&self, key: &Key, json: &str) -> Decoded {
        (self.kind.decode)(json).inspect_err(|problem| {
            self.kind.metrics.undecodable.with_label_values(&[&self.kind.resource]).inc();
            let known = self.kind.get(&key.namespace, &key.name).and_then(|entry| entry.decoded.err());
            if known.as_ref() != Some(problem) {
                tracing::warn!(resource = self.kind.resource, object = %key, %problem, "an object cannot be decoded and is left out");
            }
        })
    }
}
