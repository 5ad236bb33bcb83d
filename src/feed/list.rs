//! A feed's LISTs, sorted into shards as the pages arrive.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIResource, APIResourceList};

use super::decoders::Decoders;
use super::pager::{LARGEST_PAGE, PageError, Pager, Source};
use super::partition::{Change, Entry, Key, Partition, home};
use super::wire::{self, Garbled, Page};
use super::{FeedDriver, PartitionId};
use crate::client::{Failure, get, within};
use crate::protocol::{Cause, Ending, LONGEST_LAG, Moment, Revision, Shard, revision, secs};

/// The API server ends any request after this long.
const LONGEST_PAGE: Duration = secs(60);

/// kube's default. Any other size is the user's choice, and then pages do not grow.
const USUAL_PAGE_SIZE: usize = 500;

/// A LIST is refused past this many objects in one replica's shards.
const MOST_OBJECTS: usize = 2_000_000;

pub(super) struct Listing<T> {
    pub(super) resource_version: String,
    pub(super) shards: BTreeMap<Shard, (PartitionId, HashMap<Key, T>)>,
}

impl<T> Listing<T> {
    pub(super) fn empty(ids: &BTreeMap<Shard, PartitionId>) -> Self {
        let shards = ids.iter().map(|(&shard, &id)| (shard, (id, HashMap::new()))).collect();
        Self { resource_version: String::new(), shards }
    }
}

type Load = fn(&mut Partition, HashMap<Key, Entry>, Revision) -> Vec<Change>;

#[derive(Clone)]
struct Collection {
    driver: FeedDriver,
    metadata_only: bool,
}

impl Source for Collection {
    /// A page that has stalled is given up early. Each time-out doubles the deadline, so that a page which
    /// is merely slow gets through. The deadline also moves if the ring finds meanwhile that the server
    /// keeps every replica waiting.
    async fn get(&self, limit: &str, continuation: &str) -> Result<Response<Bytes>, PageError> {
        let FeedDriver { kind, feed } = &self.driver;
        let query = [("limit", limit), ("continue", continuation)];
        let request = self.driver.request(&query, self.metadata_only.then_some("PartialObjectMetadataList"));
        let (sent, doublings) = (Moment::now(), feed.page_timeouts.load(Ordering::Relaxed).min(4));
        let deadline = || {
            let timing = kind.ring().timing();
            sent + ((timing.period.min(secs(15)) / 3 + timing.read_delay()) * (1 << doublings))
                .min(LONGEST_PAGE)
        };
        let page = async {
            let connection = kind.upstream.pool.lend(deadline()).await?;
            let mut call = std::pin::pin!(connection.call(request, sent + LONGEST_PAGE));
            loop {
                match within(deadline(), &mut call).await {
                    Err(_) if Moment::now() < deadline() => {}
                    answer => {
                        return answer.inspect_err(|failure| connection.note_failure(failure)).flatten();
                    }
                }
            }
        };
        let answer = page.await;
        if let Err(Failure::Deadline) = answer {
            feed.page_timeouts.store(doublings + 1, Ordering::Relaxed);
        }
        Ok(answer?)
    }
}

impl FeedDriver {
    /// Lists the objects of the shards in `ids`, making a `T` of each. The LIST is from the revision
    /// `oldest` or later.
    pub(super) async fn list<T: Send + 'static>(
        &self,
        ids: &BTreeMap<Shard, PartitionId>,
        oldest: Revision,
        metadata_only: bool,
        read: impl Fn(&Key, Revision, &str) -> T + Clone + Send + 'static,
    ) -> Result<Listing<T>, Ending> {
        // A feed that keeps nothing needs only a version to watch from.
        let limit = ids.is_empty().then_some(1);
        let (mut pager, mut page) = self.first_page(oldest, metadata_only, limit).await?;
        let (mut listing, mut decoders) = (Listing::empty(ids), (!pager.is_over()).then(Decoders::default));
        loop {
            // A shard that has left meanwhile is not decoded any further.
            listing
                .shards
                .retain(|&shard, (id, _)| self.feed.state.lock().partition_with_id(shard, *id).is_some());
            let mut by_shard = BTreeMap::<_, Vec<_>>::new();
            for json in page.items {
                let meta = wire::skim(&json).ok_or(Garbled)?;
                let shard = self.kind.ring().shard_of(home(&meta.namespace, &meta.name));
                if let Some(shard) = shard.filter(|shard| listing.shards.contains_key(shard)) {
                    let revision = revision(&meta.resource_version);
                    let names = [meta.namespace, meta.name].map(String::from);
                    by_shard.entry(shard).or_default().push((names, revision, json));
                }
                // Lease renewals share this runtime, so a long page must not hold it up.
                tokio::task::coop::consume_budget().await;
            }
            for (&shard, (_, objects)) in &mut listing.shards {
                let (Some(found), read) = (by_shard.remove(&shard), read.clone()) else { continue };
                let read = move |([namespace, name], revision, json): ([String; 2], Revision, Bytes)| {
                    let key = Key::new(&namespace, &name);
                    let value = read(&key, revision, str::from_utf8(&json).unwrap_or_default());
                    (key, value)
                };
                if let Some(decoders) = &mut decoders {
                    let decoded = decoders.run(shard, move || Vec::from_iter(found.into_iter().map(read)));
                    objects.extend(decoded.await.map_err(Ending::Failed)?);
                    continue;
                }
                for object in found {
                    objects.extend([read(object)]);
                    tokio::task::coop::consume_budget().await;
                }
            }
            if pager.is_over() || listing.shards.is_empty() {
                self.feed.page_timeouts.store(0, Ordering::Relaxed);
                return Ok(Listing { resource_version: page.version, ..listing });
            }
            if listing.shards.values().map(|(_, objects)| objects.len()).sum::<usize>() > MOST_OBJECTS {
                return Err(PageError::Endless.into());
            }
            page = pager.next().await?;
        }
    }

    /// A LIST from before the revision `oldest` comes from a server that lags, or from a restored etcd.
    /// It is asked for again, and only when it stays behind for longer than any lag is that a restore.
    async fn first_page(
        &self,
        oldest: Revision,
        metadata_only: bool,
        limit: Option<usize>,
    ) -> Result<(Pager<Collection>, Page), Ending> {
        let size = self.kind.page_size as usize;
        let sizes = size..=if size == USUAL_PAGE_SIZE { LARGEST_PAGE } else { size };
        let mut behind_since = None;
        loop {
            let mut pager =
                Pager::new(Collection { driver: self.clone(), metadata_only }, size, sizes.clone());
            pager.limit = limit;
            let (sent, page) = (Moment::now(), pager.next().await?);
            if !(1..oldest).contains(&revision(&page.version)) {
                return Ok((pager, page));
            }
            if sent.since(*behind_since.get_or_insert(sent)) > LONGEST_LAG {
                self.kind.upstream.report_restore();
                return Err(Ending::Interrupted);
            }
            drop(pager);
            tokio::time::sleep(LONGEST_LAG / 6).await;
        }
    }

    /// Lists whole objects. One that is cached at the listed version is not decoded again.
    pub(super) async fn list_objects(
        &self,
        ids: &BTreeMap<Shard, PartitionId>,
        oldest: Revision,
    ) -> Result<Listing<Entry>, Ending> {
        let (is_invalid, this) = (self.feed.state.lock().is_invalid, self.clone());
        let read = move |key: &Key, revision, json: &str| {
            let unchanged = this
                .kind
                .get(&key.namespace, &key.name)
                .filter(|it| !is_invalid && revision != 0 && it.revision == revision);
            Entry::new(revision, unchanged.map_or_else(|| this.decode(key, json), |entry| entry.decoded))
        };
        let listing = self.list(ids, oldest, self.kind.identity.metadata_only, read).await;

        // A 429 or a 410 is no fault, and the other replicas wait for one that is still listing. If nothing
        // else has come for a lease period, it becomes a fault, or they would wait for ever.
        let (now, mut state) = (Moment::now(), self.feed.state.lock());
        let is_put_off = matches!(listing, Err(Ending::Throttled(_) | Ending::Gone));
        state.put_off_since = is_put_off.then(|| state.put_off_since.unwrap_or(now));
        if state.put_off_since.is_some_and(|since| now.since(since) >= self.kind.ring().timing().period) {
            state.load_failure =
                Some((Cause::new("the API server keeps putting it off").while_listing(), now));
        }
        listing.map_err(Ending::while_listing)
    }

    /// Puts a listing into those of its partitions that are still there, and announces the changes.
    pub(super) async fn store(&self, listing: Listing<Entry>, load: Load) {
        let listed_at = revision(&listing.resource_version);
        for (shard, (id, objects)) in listing.shards {
            let changes = self
                .feed
                .state
                .lock()
                .partition_with_id(shard, id)
                .map(|partition| load(partition, objects, listed_at));
            for change in changes.into_iter().flatten() {
                self.kind.announce(shard, &change);
                tokio::task::coop::consume_budget().await;
            }
        }
        self.kind.ring().wake();
    }

    /// Whether the server says that it has no such kind. A LIST cannot tell: RBAC answers 403 before
    /// anything looks for the kind.
    pub(super) async fn is_kind_missing(&self) -> Option<bool> {
        if self.is_custom() { Some(self.discover().await?.is_none()) } else { Some(false) }
    }

    /// Whether it may be a custom resource. A CRD's group must have a dot.
    pub(super) fn is_custom(&self) -> bool {
        self.kind.identity.api.group.contains('.')
    }

    /// The kind's entry in discovery. The outer `None` means that discovery did not answer.
    pub(super) async fn discover(&self) -> Option<Option<APIResource>> {
        let deadline = Moment::now() + self.kind.ring().timing().read_timeout();
        let answer = self.kind.upstream.pool.call(get(&self.kind.group_path()), deadline).await.ok()?;
        if answer.status() == StatusCode::NOT_FOUND {
            return Some(None);
        }
        let group: APIResourceList =
            serde_json::from_slice(answer.body()).ok().filter(|_| answer.status().is_success())?;
        Some(group.resources.into_iter().find(|resource| resource.name == self.kind.identity.api.plural))
    }
}
