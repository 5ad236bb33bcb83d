//! A server can end every window on time and still leave events out. Only a comparison with a LIST
//! finds that.

use super::FeedDriver;
use super::partition::Partition;
use super::side_list::SideList;
use crate::protocol::{LONGEST_LAG, Moment, millis, revision};

impl FeedDriver {
    pub(super) async fn audit_for_ever(&self) {
        let context = &self.kind.context;
        let (resource, namespace) = (&self.kind.resource, self.feed.check.namespace.as_deref());
        let mut failed_last_time = false;
        loop {
            // A lossy feed pauses its controller, so it gets its next chance sooner.
            let is_lossy = self.feed.state.lock().is_lossy;
            let period = if is_lossy {
                context.audit_period.min(context.timing().period * 2)
            } else {
                context.audit_period
            };
            // Feeds start together, and should not all list together.
            let follows_outage = tokio::select! {
                () = tokio::time::sleep(period.mul_f64(0.8 + fastrand::f64() / 5.0)) => false,
                () = self.outage_survived() => true,
            };

            let Some(missed) = self.audit().await else { continue };
            if follows_outage && missed > 0 {
                context.suspect_restore();
                continue;
            }
            self.feed.state.lock().is_lossy =
                std::mem::replace(&mut failed_last_time, missed > 0) && missed > 0;
            if missed > 0 {
                tracing::warn!(
                    resource,
                    namespace,
                    objects = missed,
                    "the watch left out events: listing again"
                );
                self.count_relist("audit");
                self.feed.demand_relist();
            } else if is_lossy {
                tracing::info!(resource, namespace, "feed recovered");
                context.announce_recovery();
            }
        }
    }

    /// Returns a while after an outage through which the chain of watches has held. etcd may have been
    /// restored meanwhile, too slightly for the Leases to show it.
    async fn outage_survived(&self) {
        loop {
            self.feed.wants_audit.notified().await;
            let (ended, timing) = (Moment::now(), self.kind.context.timing());
            tokio::time::sleep(timing.period.mul_f64(0.4 + fastrand::f64() / 5.0)).await;
            if self.feed.state.lock().listed_at + timing.window() < ended {
                return;
            }
        }
    }

    /// How many objects the cache has wrong, or `None` if that could not be told.
    async fn audit(&self) -> Option<usize> {
        let list = SideList::begin(&self.feed, Partition::is_loaded)?;
        if list.tickets.is_empty() {
            return Some(0);
        }
        let context = &self.kind.context;
        let listing = self.list(&list.tickets, list.cursor, true, |_, revision, _| revision).await.ok()?;
        let listed_at = Some(revision(&listing.resource_version)).filter(|&revision| revision != 0)?;

        // The watch may merely be behind the LIST, or on a server that lags. So it is judged only after
        // a whole window that was opened since the LIST, and that ended later than any lag.
        let received = Moment::now();
        let is_caught_up = || {
            let chain = self.feed.chain.lock();
            let proof = chain.proof();
            proof.attempted() >= Some(received)
                && proof.proven_until() >= received + LONGEST_LAG
                && proof.failure().is_none()
        };
        while !is_caught_up() {
            if Moment::now().since(received) > context.timing().period_in_force() {
                return None;
            }
            tokio::time::sleep(millis(250)).await;
        }
        let missed = listing.shards.iter().filter_map(|(&shard, (ticket, listed))| {
            Some(self.feed.state.lock().redeem(shard, *ticket)?.missed(listed, listed_at))
        });
        Some(missed.sum()).filter(|_| list.is_unbroken())
    }
}
