//! A broken server or proxy can end every watch on time and still leave events out. So each feed now and
//! then compares the versions in its cache with a LIST. A difference makes it list again, and a second in a
//! row is a fault.

use std::time::Duration;

use super::FeedDriver;
use super::partition::Partition;
use super::side_list::SideList;
use crate::protocol::{LONGEST_LAG, Moment, millis, revision};

impl FeedDriver {
    pub(super) async fn audit_for_ever(&self, audit_period: Duration) {
        let ring = self.kind.ring();
        let (resource, namespace) = (&self.kind.resource, self.feed.check.namespace.as_deref());
        let mut failed_last_time = false;
        loop {
            // A feed that loses events pauses its controller until an audit passes, so it is audited
            // sooner.
            let is_lossy = self.feed.state.lock().is_lossy;
            let period = if is_lossy { audit_period.min(ring.timing().period * 2) } else { audit_period };
            // A replica's feeds start together. The jitter keeps their audits from reaching the server at
            // once.
            let follows_outage = tokio::select! {
                () = tokio::time::sleep(period.mul_f64(0.8 + fastrand::f64() / 5.0)) => false,
                () = self.outage_survived() => true,
            };

            let Some(missed) = self.audit().await else { continue };
            if follows_outage && missed > 0 {
                self.kind.upstream.report_restore();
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
                ring.announce_recovery();
            }
        }
    }

    /// etcd may be restored during an outage, and pass its old revision before any request gets through. A
    /// watch then resumes without an error, and misses what differs. So this returns about half a lease
    /// period after an outage, unless the feed has listed again by then.
    async fn outage_survived(&self) {
        loop {
            self.feed.wants_audit.notified().await;
            let (ended, timing) = (Moment::now(), self.kind.ring().timing());
            tokio::time::sleep(timing.period.mul_f64(0.4 + fastrand::f64() / 5.0)).await;
            if self.feed.state.lock().listed_at + timing.window() < ended {
                return;
            }
        }
    }

    /// How many objects the cache has wrong, or `None` if that could not be told.
    async fn audit(&self) -> Option<usize> {
        let list = SideList::begin(&self.feed, Partition::is_loaded)?;
        if list.ids.is_empty() {
            return Some(0);
        }
        let listing = self.list(&list.ids, list.cursor, true, |_, revision, _| revision).await.ok()?;
        let listed_at = Some(revision(&listing.resource_version)).filter(|&revision| revision != 0)?;

        let missed = || {
            let missed = listing.shards.iter().filter_map(|(&shard, (id, listed))| {
                Some(self.feed.state.lock().partition_with_id(shard, *id)?.missed(listed, listed_at))
            });
            Some(missed.sum()).filter(|_| list.is_unbroken())
        };
        if missed()? == 0 {
            return Some(0);
        }

        // The watch may merely be behind the LIST, or on a server that lags. So it is judged only after a window
        // that ended later than any lag.
        let received = Moment::now();
        self.feed.chain.prove_until(received + LONGEST_LAG);
        while self.feed.chain.lock().proof().proven_until() < received + LONGEST_LAG {
            if Moment::now().since(received) > self.kind.ring().timing().period_in_force() {
                return None;
            }
            tokio::time::sleep(millis(250)).await;
        }
        missed()
    }
}
