//! Paged LISTs, sorted into shards as the pages arrive.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIResource, APIResourceList};

use super::decoders::Decoders;
use super::partition::{Change, Entry, Key, Partition, Revision, home, revision};
use super::short_watch::refusal;
use super::wire::{self, Garbled, Page};
use super::{FeedDriver, Ticket};
use crate::client::{Failure, get, within};
use crate::protocol::{Cause, Ending, LONGEST_LAG, Moment, Shard, Timing, secs};

/// The API server's own limit.
const LONGEST_PAGE: Duration = secs(60);

/// What a feed has learnt about its pages.
#[derive(Default)]
pub(super) struct Patience {
    /// A stalled LIST is given up early, but the limit doubles each time, so one that is merely slow
    /// gets through.
    doublings: u32,
    /// Pages of large objects must hold fewer.
    divisions: u32,
    /// Since when every LIST has ended in a 429 or a 410.
    put_off_since: Option<Moment>,
}

impl Patience {
    fn deadline(&self, timing: Timing) -> Duration {
        ((timing.period.min(secs(15)) / 3 + timing.poll_gap()) * (1 << self.doublings)).min(LONGEST_PAGE)
    }

    fn learn(&mut self, failure: &Failure) {
        match failure {
            Failure::Deadline => self.doublings = (self.doublings + 1).min(4),
            Failure::TooLarge { .. } => self.divisions = (self.divisions + 1).min(2),
            _ => {}
        }
    }
}

/// A LIST is refused past this many objects in one replica's shards, or this many pages.
const MOST_OBJECTS: usize = 2_000_000;
const MOST_PAGES: usize = 100_000;

/// How often one page is asked for again after a 429.
const MOST_THROTTLED: u32 = 10;

pub(super) struct Listing<T> {
    pub(super) resource_version: String,
    pub(super) shards: BTreeMap<Shard, (Ticket, HashMap<Key, T>)>,
}

impl<T> Listing<T> {
    pub(super) fn empty(tickets: &BTreeMap<Shard, Ticket>) -> Self {
        let shards = tickets.iter().map(|(&shard, &ticket)| (shard, (ticket, HashMap::new()))).collect();
        Self { resource_version: String::new(), shards }
    }
}

type Load = fn(&mut Partition, HashMap<Key, Entry>, Revision) -> Vec<Change>;

impl FeedDriver {
    /// Lists the objects of the shards in `tickets`, making a `T` of each.
    ///
    /// A LIST from before the revision `oldest` comes from a server that lags, or from a restored etcd.
    /// It is asked for again, and only when it stays behind for longer than any lag is that a restore.
    pub(super) async fn list<T: Send + 'static>(
        &self,
        patience: &mut Patience,
        tickets: &BTreeMap<Shard, Ticket>,
        oldest: Revision,
        metadata_only: bool,
        read: impl Fn(&Key, Revision, &str) -> T + Clone + Send + 'static,
    ) -> Result<Listing<T>, Ending> {
        let (mut listing, mut behind_since) = (Listing::empty(tickets), None);
        // A feed that keeps nothing needs only a version to watch from.
        let page_size = self.kind.page_size.div_ceil(1 << (2 * patience.divisions));
        let limit = if tickets.is_empty() { 1 } else { page_size }.to_string();
        let (mut pages, mut throttled, mut is_second_try) = (0, 0, false);
        let (mut continuation, mut decoders) = (String::new(), Decoders::default());
        loop {
            let query = [("limit", limit.as_str()), ("continue", &continuation)];
            let request = self.request(&query, metadata_only.then_some("PartialObjectMetadataList"));
            let answer = match self.page(request, patience).await.inspect_err(|it| patience.learn(it)) {
                // Starting over would add to the load that has made this page late.
                Err(Failure::Deadline) if pages > 0 && !is_second_try => {
                    is_second_try = true;
                    continue;
                }
                answer => answer?,
            };
            match answer.status() {
                StatusCode::NOT_FOUND => {
                    return Err(Ending::Stumbled(Cause::new(answer.status().to_string())));
                }
                status if !status.is_success() => match refusal(status, answer.headers(), answer.body()) {
                    // Starting over would waste the pages so far, and under steady throttling never end.
                    Ending::Throttled(asked) if !continuation.is_empty() && throttled < MOST_THROTTLED => {
                        throttled += 1;
                        tokio::time::sleep(asked.clamp(secs(1), secs(10))).await;
                        continue;
                    }
                    ending => return Err(ending),
                },
                _ => {}
            }
            let page: Page<'_> = serde_json::from_slice(answer.body()).map_err(|_| Garbled)?;
            if pages == 0 && (1..oldest).contains(&revision(&page.metadata.resource_version)) {
                if Moment::now().since(*behind_since.get_or_insert(Moment::now())) > LONGEST_LAG {
                    self.kind.context.suspect_restore();
                    return Err(Ending::Interrupted);
                }
                tokio::time::sleep(LONGEST_LAG / 6).await;
                continue;
            }
            let kept: usize = listing.shards.values().map(|(_, objects)| objects.len()).sum();
            (pages, throttled, is_second_try) = (pages + 1, 0, false);
            if kept > MOST_OBJECTS || pages > MOST_PAGES {
                return Err(Ending::Failed(Cause::new("the list does not end")));
            }
            // A shard that has left meanwhile is not decoded any further.
            listing
                .shards
                .retain(|&shard, (ticket, _)| self.feed.state.lock().redeem(shard, *ticket).is_some());
            let mut by_shard = BTreeMap::<_, Vec<_>>::new();
            for item in page.items.unwrap_or_default() {
                let meta = wire::skim(item.get().as_bytes()).ok_or(Garbled)?;
                let shard = self.kind.context.shard_of(home(&meta.namespace, &meta.name));
                if let Some(shard) = shard.filter(|shard| listing.shards.contains_key(shard)) {
                    let (names, json) =
                        ([meta.namespace, meta.name].map(String::from), item.get().as_bytes());
                    let found = (names, revision(&meta.resource_version), answer.body().slice_ref(json));
                    by_shard.entry(shard).or_default().push(found);
                }
                // Lease renewals share this runtime.
                tokio::task::coop::consume_budget().await;
            }
            continuation = page.metadata.continuation.into_owned();
            for (&shard, (_, objects)) in &mut listing.shards {
                let (Some(found), read) = (by_shard.remove(&shard), read.clone()) else { continue };
                let read = move |([namespace, name], revision, json): ([String; 2], Revision, Bytes)| {
                    let key = Key::new(&namespace, &name);
                    let value = read(&key, revision, str::from_utf8(&json).unwrap_or_default());
                    (key, value)
                };
                if pages > 1 || !continuation.is_empty() {
                    let decoded = decoders.run(shard, move || Vec::from_iter(found.into_iter().map(read)));
                    objects.extend(decoded.await.map_err(Ending::Failed)?);
                    continue;
                }
                for object in found {
                    objects.extend([read(object)]);
                    tokio::task::coop::consume_budget().await;
                }
            }
            if continuation.is_empty() || listing.shards.is_empty() {
                listing.resource_version = page.metadata.resource_version.into_owned();
                patience.doublings = 0;
                return Ok(listing);
            }
        }
    }

    /// The deadline moves if the ring finds meanwhile that the server keeps every replica waiting.
    async fn page(&self, request: Request<Bytes>, patience: &Patience) -> Result<Response<Bytes>, Failure> {
        let (context, sent) = (&self.kind.context, Moment::now());
        let deadline = || sent + patience.deadline(context.timing());
        let connection = context.feed_pool.lend(deadline()).await?;
        let mut call = std::pin::pin!(connection.call(request, sent + LONGEST_PAGE));
        loop {
            match within(deadline(), &mut call).await {
                Err(_) if Moment::now() < deadline() => {}
                answer => return answer.inspect_err(|failure| connection.note_failure(failure)).flatten(),
            }
        }
    }

    pub(super) async fn list_objects(
        &self,
        patience: &mut Patience,
        tickets: &BTreeMap<Shard, Ticket>,
        oldest: Revision,
    ) -> Result<Listing<Entry>, Ending> {
        let (is_void, this) = (self.feed.state.lock().is_void, self.clone());
        let read = move |key: &Key, revision, json: &str| {
            let unchanged = this
                .kind
                .get(&key.namespace, &key.name)
                .filter(|it| !is_void && revision != 0 && it.revision == revision);
            Entry::new(revision, unchanged.map_or_else(|| this.decode(key, json), |entry| entry.decoded))
        };
        let listing = self.list(patience, tickets, oldest, self.kind.identity.metadata_only, read).await;
        let now = Moment::now();
        let is_put_off = matches!(listing, Err(Ending::Throttled(_) | Ending::Gone));
        patience.put_off_since = is_put_off.then(|| patience.put_off_since.unwrap_or(now));
        // Until it counts as a failure, the other replicas wait for this one.
        if patience.put_off_since.is_some_and(|since| now.since(since) >= self.kind.context.timing().period) {
            let cause = Cause::new("the API server keeps putting it off").while_listing();
            self.feed.state.lock().load_failure = Some((cause, now));
        }
        listing.map_err(|ending| match ending {
            Ending::Failed(cause) => Ending::Failed(cause.while_listing()),
            Ending::Stumbled(cause) => Ending::Stumbled(cause.while_listing()),
            other => other,
        })
    }

    /// Puts a listing into the partitions that asked for it.
    pub(super) async fn store(&self, listing: Listing<Entry>, load: Load) {
        let listed_at = revision(&listing.resource_version);
        for (shard, (ticket, objects)) in listing.shards {
            let changes = self
                .feed
                .state
                .lock()
                .redeem(shard, ticket)
                .map(|partition| load(partition, objects, listed_at));
            for change in changes.into_iter().flatten() {
                self.kind.announce(shard, &change);
                tokio::task::coop::consume_budget().await;
            }
        }
        self.kind.context.news.send_replace(());
    }

    /// Whether the server says that it has no such kind. A LIST cannot tell: RBAC answers 403 before
    /// anything looks for the kind.
    pub(super) async fn is_kind_missing(&self) -> Option<bool> {
        if self.is_custom() { Some(self.discover().await?.is_none()) } else { Some(false) }
    }

    /// The group of a custom resource has a dot.
    pub(super) fn is_custom(&self) -> bool {
        self.kind.identity.api.group.contains('.')
    }

    /// What discovery has on the kind, if it answers.
    pub(super) async fn discover(&self) -> Option<Option<APIResource>> {
        let context = &self.kind.context;
        let deadline = Moment::now() + context.timing().read_patience();
        let answer = context.feed_pool.call(get(&self.kind.group_path()), deadline).await.ok()?;
        if answer.status() == StatusCode::NOT_FOUND {
            return Some(None);
        }
        let group: APIResourceList =
            serde_json::from_slice(answer.body()).ok().filter(|_| answer.status().is_success())?;
        Some(group.resources.into_iter().find(|resource| resource.name == self.kind.identity.api.plural))
    }
}
