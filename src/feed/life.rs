//! A feed's life: list, then watch after watch, and fill the partitions that join on the way.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::chain::ChainDriver;
use super::list::Listing;
use super::partition::Partition;
use super::side_list::SideList;
use super::{FeedDriver, PartitionId};
use crate::protocol::{Ending, Moment, Presence, Shard, Verdict, revision, secs};

impl FeedDriver {
    pub(super) async fn watch_for_ever(&self) {
        let driver = ChainDriver {
            upstream: Arc::clone(&self.kind.upstream),
            chain: Arc::clone(&self.feed.chain),
            check: Arc::clone(&self.feed.check),
            rechecks: self.feed.recheck_since.subscribe(),
            is_urgent: self.feed.essential,
            may_rest: true,
            noun: "feed",
        };
        let metadata_as = self.kind.identity.metadata_only.then_some("PartialObjectMetadata");
        loop {
            driver.pause().await;
            let (sent, has_cursor) = (Moment::now(), self.feed.chain.lock().cursor().is_some());
            let conclusion = if has_cursor {
                driver.watch(|query| self.request(query, metadata_as), &mut &*self).await.0
            } else {
                let Err(ending) = self.relist().await else { continue };
                driver.list_failed(sent, ending)
            };
            match conclusion.verdict {
                Verdict::Gone => self.count_relist("gone"),
                Verdict::Absent => self.empty_the_cache().await,
                Verdict::Proven | Verdict::Unproven => self.review_catching_up(),
            }
        }
    }

    pub(super) fn count_relist(&self, reason: &str) {
        self.kind.metrics.relists.with_label_values(&[&self.kind.resource, reason]).inc();
    }

    fn review_catching_up(&self) {
        let mut state = self.feed.state.lock();
        let (has_caught_up, overdue) =
            (self.feed.forget_met(&mut state), self.feed.reload_overdue(&mut state));
        drop(state);
        if overdue > 0 {
            let (resource, namespace) = (&self.kind.resource, self.feed.check.namespace.as_deref());
            tracing::warn!(
                resource,
                namespace,
                "the watch has not brought the last holder's writes: listing again"
            );
            self.count_relist("behind");
        }
        if has_caught_up {
            self.kind.ring().wake();
        }
    }

    /// Fills every partition anew, and starts a chain of watches from there.
    ///
    /// RBAC answers 403 before anything looks for the kind, and one 404 proves little. So a LIST ends as
    /// [`Ending::NotFound`] exactly when discovery does not have the kind.
    async fn relist(&self) -> Result<(), Ending> {
        let (upstream, chain) = (&self.kind.upstream, &self.feed.chain);
        let was_absent = chain.lock().is_absent();
        if was_absent && self.is_kind_missing().await != Some(false) {
            return Err(Ending::NotFound);
        }
        if was_absent || self.kind.presence() == Presence::Present {
            chain.lock().found_kind(Moment::now(), upstream.ring.timing());
        }
        let (sent, polled, generation) = (Moment::now(), upstream.polled(), chain.lock().generation());
        let ids = self.feed.state.lock().partition_ids(|_| true);
        let listing = self.list_objects(&ids, 0).await;
        let may_be_missing = match &listing {
            Err(Ending::Failed(cause)) => cause.refused,
            other => matches!(other, Err(Ending::Transient(_))),
        };
        if may_be_missing && self.is_kind_missing().await == Some(true) {
            return Err(Ending::NotFound);
        }
        if self.kind.set_presence(Presence::Present) == Presence::Absent {
            tracing::info!(resource = self.kind.resource, "the kind has been installed");
        }
        // If the chain has been broken meanwhile, this LIST may be from before a restore of etcd.
        let (listing, is_current) = (listing?, || chain.lock().generation() == generation);
        if !is_current() {
            return Ok(());
        }
        let version = listing.resource_version.clone();
        self.store(listing, Partition::replace).await;
        let mut state = self.feed.state.lock();
        if is_current() {
            (state.listed_at, state.is_invalid, state.last_event) = (sent, false, 0);
            chain.lock().listed(version, polled, Moment::now());
        }
        self.feed.has_unloaded.notify_one();
        Ok(())
    }

    async fn empty_the_cache(&self) {
        if self.kind.set_presence(Presence::Absent) != Presence::Absent {
            tracing::info!(resource = self.kind.resource, "the kind is not installed: waiting for it");
        }
        self.feed.state.lock().behind.clear();
        let ids = self.feed.state.lock().partition_ids(|_| true);
        self.store(Listing::empty(&ids), Partition::replace).await;
    }

    /// Fills the shards that join a running feed. All that are waiting share one LIST.
    pub(super) async fn load_new_partitions(&self) {
        loop {
            let list = SideList::begin(&self.feed, |partition| !partition.is_loaded());
            let Some(list) = list.filter(|list| !list.ids.is_empty()) else {
                self.feed.state.lock().load_failure = None;
                self.feed.has_unloaded.notified().await;
                continue;
            };

            let sent = Moment::now();
            let listing = tokio::select! {
                listing = self.list_objects(&list.ids, list.cursor) => listing,
                () = self.overtaken(&list.ids) => continue,
            };
            let pause = match listing {
                Ok(_) if !list.is_unbroken() => continue,
                // Without numeric versions there is no telling whether the LIST or the watch is newer.
                Ok(listing) if revision(&listing.resource_version) == 0 => {
                    self.feed.demand_relist();
                    continue;
                }
                Ok(listing) => {
                    self.feed.state.lock().load_failure = None;
                    self.store(listing, Partition::merge).await;
                    continue;
                }
                Err(Ending::Failed(cause) | Ending::Transient(cause)) => {
                    if self.feed.state.lock().load_failure.replace((cause.clone(), sent)).is_none() {
                        let (resource, cause) = (&self.kind.resource, &*cause.text);
                        tracing::warn!(verb = "list", resource, cause, "feed failed");
                    }
                    self.kind.ring().wake();
                    secs(1)
                }
                Err(Ending::Throttled(retry_after)) => retry_after.clamp(secs(1), secs(10)),
                Err(_) => secs(1),
            };
            drop(list);
            tokio::time::sleep(pause).await;
        }
    }

    /// A LIST that only fills standbys can take a minute, and a shard that is to be served must not wait
    /// behind it. Returns when such a shard is waiting, and `listing` has none.
    async fn overtaken(&self, listing: &BTreeMap<Shard, PartitionId>) {
        loop {
            self.feed.has_unloaded.notified().await;
            let state = self.feed.state.lock();
            let mut needed = state.partition_ids(|partition| !partition.is_loaded());
            needed.retain(|shard, _| state.needed.contains(shard));
            if !needed.is_empty() && needed.iter().all(|(shard, id)| listing.get(shard) != Some(id)) {
                return;
            }
        }
    }
}
