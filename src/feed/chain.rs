//! A feed's life: list, then watch after watch, and fill the partitions that join on the way.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt};

use super::list::{Listing, Patience};
use super::partition::{Partition, revision};
use super::side_list::SideList;
use super::{FeedDriver, Presence, Ticket};
use crate::protocol::{Attempt, Ending, Moment, Proof, Shard, millis, secs};

type Watching<'a> = (Attempt, BoxFuture<'a, Ending>);

impl FeedDriver {
    pub(super) async fn watch_for_ever(&self) {
        let mut rechecks = self.feed.recheck_since.subscribe();
        let mut patience = Patience::default();
        let mut follower: Option<Watching<'_>> = None;
        let mut logged = Vec::new();
        loop {
            let (mut attempt, cursor) = {
                let mut state = self.feed.state.lock();
                let timing = self.kind.context.timing();
                (state.proof.open(*rechecks.borrow_and_update(), Moment::now(), timing), state.cursor.clone())
            };
            // After any setback a short watch is wanted, and a new one.
            let open =
                follower.take().filter(|(early, _)| early.window == attempt.window && cursor.is_some());
            let ending = if let Some(cursor) = cursor {
                let watch;
                (attempt, watch) = open.unwrap_or_else(|| (attempt, self.watch(attempt, cursor).boxed()));
                let interrupt_at = |since: Moment| {
                    let timing = self.kind.context.timing();
                    self.feed.state.lock().proof.interrupt_at(attempt, since, Moment::now(), timing)
                };
                let interruption = async {
                    while rechecks.changed().await.is_ok() {
                        let since = *rechecks.borrow_and_update();
                        if let Some(at) = interrupt_at(since) {
                            at.reached().await;
                            break;
                        }
                    }
                };
                tokio::select! {
                    ending = watch => ending,
                    () = interruption => Ending::Interrupted,
                    never = self.follow(attempt, &mut follower) => never,
                }
            } else {
                match self.relist(&mut patience).await {
                    Ok(()) => continue,
                    Err(ending) => ending,
                }
            };

            let is_throttled = matches!(ending, Ending::Throttled(_));
            let pause = self.conclude(attempt, ending, &mut logged);
            if !pause.is_zero() {
                tokio::select! {
                    () = tokio::time::sleep(pause) => {}
                    _ = rechecks.wait_for(|&since| since > attempt.opened), if !is_throttled => {}
                }
            }
        }
    }

    /// Opens the next watch in good time if the server is slow, and leaves it in `follower`. Never returns.
    async fn follow<'a>(&'a self, attempt: Attempt, follower: &mut Option<Watching<'a>>) -> Ending {
        (attempt.opened + attempt.window).reached().await;
        // Not at the price of a connection, and only if an event that comes twice can be told by its version.
        let (context, cursor) = (&self.kind.context, self.feed.state.lock().cursor.clone());
        if self.feed.essential
            && context.feed_pool.shares_connections()
            && let Some(cursor) = cursor.filter(|cursor| revision(cursor) > 0)
            && let Some(next) = attempt.follower(Moment::now(), context.timing())
        {
            let (_, watch) = follower.insert((next, self.watch(next, cursor).boxed()));
            *watch = std::future::ready((&mut *watch).await).boxed();
        }
        std::future::pending().await
    }

    /// `logged` has the verbs whose failure the log has been told of, since the feed last worked.
    fn conclude(&self, attempt: Attempt, ending: Ending, logged: &mut Vec<&str>) -> Duration {
        let (context, resource, namespace) =
            (&self.kind.context, &self.kind.resource, self.feed.check.namespace.as_deref());
        let is_routine = matches!(ending, Ending::Closed) && attempt.window == context.timing().window();
        let mut state = self.feed.state.lock();
        if matches!(ending, Ending::Gone) {
            state.restart_chain(None);
            state.quiet.saw_gone();
            context.metrics.relists.with_label_values(&[resource, "gone"]).inc();
        }
        let was_failing = state.proof.failure().is_some();
        let pause = state.proof.conclude(attempt, ending, Moment::now());
        let failure = state.proof.failure().cloned();
        let has_caught_up = state.forget_met(&self.feed.check);
        let overdue = self.feed.reload_overdue(&mut state);
        drop(state);

        if overdue > 0 {
            tracing::warn!(
                resource,
                namespace,
                "the watch has not brought the last holder's writes: listing again"
            );
            context.metrics.relists.with_label_values(&[resource, "behind"]).inc();
        }

        logged.retain(|_| was_failing);
        if let Some(cause) = failure {
            let verb = if cause.listing { "list" } else { "watch" };
            if !logged.contains(&verb) {
                logged.push(verb);
                tracing::warn!(verb, resource, namespace, cause = &*cause.text, "feed failed");
            }
        } else if was_failing {
            tracing::info!(resource, namespace, "feed recovered");
            context.announce_recovery();
        }
        if !is_routine || has_caught_up {
            context.news.send_replace(());
        }
        pause
    }

    /// Fills every partition anew, and starts a chain of watches from there.
    async fn relist(&self, patience: &mut Patience) -> Result<(), Ending> {
        let (sent, (polled, _)) = (Moment::now(), *self.kind.context.revision.read());
        let (tickets, chain) = {
            let state = self.feed.state.lock();
            (state.tickets(|_| true), state.chain)
        };
        let listing = self.list_objects(patience, &tickets, 0).await;
        let may_be_missing = match &listing {
            Err(Ending::Failed(cause)) => cause.refused,
            other => matches!(other, Err(Ending::Stumbled(_))),
        };
        if !may_be_missing {
            self.feed.state.lock().missing_since = None;
        } else if self.is_uninstalled().await {
            self.await_installation().await;
            return Ok(());
        }
        if self.kind.set_presence(Presence::Present) == Presence::Absent {
            tracing::info!(resource = self.kind.resource, "the kind has been installed");
        }
        let listing = listing?;
        if self.feed.state.lock().chain != chain {
            return Ok(());
        }
        let cursor = listing.resource_version.clone();
        self.store(listing, Partition::replace).await;
        let mut state = self.feed.state.lock();
        if state.chain == chain {
            state.quiet.listed(polled, revision(&cursor), Moment::now());
            (state.listed_at, state.is_void) = (sent, false);
            state.restart_chain(Some(cursor));
        }
        self.feed.has_unloaded.notify_one();
        Ok(())
    }

    /// An API server that is starting, or one broken one among several, denies knowing kinds that
    /// exist. So it must say so twice; and for a whole lease period if the kind was there, which
    /// meanwhile counts as a fault and lets another replica try.
    async fn is_uninstalled(&self) -> bool {
        let (is_missing, now) = (self.is_kind_missing().await == Some(true), Moment::now());
        let missing_for = {
            let since = &mut self.feed.state.lock().missing_since;
            *since = is_missing.then(|| since.unwrap_or(now));
            since.map(|since| now.since(since))
        };
        let Some(missing_for) = missing_for else { return false };
        match self.kind.presence() {
            Presence::Absent => true,
            Presence::Present => missing_for >= self.kind.context.timing().period,
            Presence::Unknown => {
                tokio::time::sleep(millis(100)).await;
                self.is_kind_missing().await == Some(true)
            }
        }
    }

    async fn await_installation(&self) {
        if self.kind.set_presence(Presence::Absent) != Presence::Absent {
            tracing::info!(resource = self.kind.resource, "the kind is not installed: waiting for it");
        }
        let tickets = {
            let mut state = self.feed.state.lock();
            state.is_absent = true;
            state.behind.clear();
            state.tickets(|_| true)
        };
        self.store(Listing::empty(&tickets), Partition::replace).await;
        // Eagerly at first: an API server that has just started may not have looked at its CRDs yet.
        for looks in 0_u64.. {
            tokio::time::sleep(secs(if looks < 15 { 1 } else { 5 })).await;
            if self.is_kind_missing().await == Some(false) {
                break;
            }
        }
        let mut state = self.feed.state.lock();
        state.missing_since = None;
        (state.is_absent, state.proof) = (false, Proof::new(self.kind.context.timing(), Moment::now()));
    }

    /// Warms shards that join a running feed, all that are waiting with one LIST.
    pub(super) async fn load_new_partitions(&self) {
        let mut patience = Patience::default();
        loop {
            let list = SideList::begin(&self.feed, |partition| !partition.is_loaded());
            let Some(list) = list.filter(|list| !list.tickets.is_empty()) else {
                self.feed.state.lock().load_failure = None;
                self.feed.has_unloaded.notified().await;
                continue;
            };

            let sent = Moment::now();
            let listing = tokio::select! {
                listing = self.list_objects(&mut patience, &list.tickets, list.cursor) => listing,
                () = self.overtaken(&list.tickets) => continue,
            };
            let pause = match listing {
                Ok(_) if !list.is_unbroken() => continue,
                // Versions that cannot be compared cannot be merged.
                Ok(listing) if revision(&listing.resource_version) == 0 => {
                    self.feed.demand_relist();
                    continue;
                }
                Ok(listing) => {
                    self.feed.state.lock().load_failure = None;
                    self.store(listing, Partition::merge).await;
                    continue;
                }
                Err(Ending::Failed(cause) | Ending::Stumbled(cause)) => {
                    if self.feed.state.lock().load_failure.replace((cause.clone(), sent)).is_none() {
                        tracing::warn!(
                            verb = "list",
                            resource = self.kind.resource,
                            cause = &*cause.text,
                            "feed failed"
                        );
                    }
                    self.kind.context.news.send_replace(());
                    secs(1)
                }
                Err(Ending::Throttled(retry_after)) => retry_after.clamp(secs(1), secs(10)),
                Err(_) => secs(1),
            };
            drop(list);
            tokio::time::sleep(pause).await;
        }
    }

    /// Returns when a shard that is to be served waits for a LIST that only fills standbys.
    async fn overtaken(&self, listing: &BTreeMap<Shard, Ticket>) {
        loop {
            self.feed.has_unloaded.notified().await;
            let state = self.feed.state.lock();
            let mut needed = state.tickets(|partition| !partition.is_loaded());
            needed.retain(|shard, _| state.needed.contains(shard));
            if !needed.is_empty() && needed.iter().all(|(shard, ticket)| listing.get(shard) != Some(ticket)) {
                return;
            }
        }
    }
}
