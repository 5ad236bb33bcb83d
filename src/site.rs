//! What all parts of one replica share.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::watch;

use crate::metrics::Metrics;
use crate::shard::{Shard, shard_of};
use crate::supervisor::Supervisor;
use crate::timing::Timing;
use crate::transport::Transport;

pub(crate) struct Site {
    pub(crate) transport: Arc<Transport>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) supervisor: Arc<Supervisor>,
    pub(crate) timing: Timing,
    pub(crate) audit_period: Duration,
    /// Known once the ring is joined.
    pub(crate) shard_count: OnceLock<u16>,
    /// Signalled when some check's report has changed in a way that someone may be waiting for.
    pub(crate) news: watch::Sender<()>,
    /// Counts the times that a failing check began to work again.
    pub(crate) recoveries: AtomicU64,
}

impl Site {
    pub(crate) fn shard_of(&self, home: &str) -> Option<Shard> {
        Some(shard_of(home, *self.shard_count.get()?))
    }

    pub(crate) fn announce_recovery(&self) {
        self.recoveries.fetch_add(1, Ordering::Relaxed);
        self.news.send_replace(());
    }
}
