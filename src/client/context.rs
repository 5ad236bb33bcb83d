//! What the feeds and the gate of one replica share: connections, deadlines, and a way to wake the ring.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::RwLock;
use tokio::sync::watch;

use super::{FeedPool, Transport};
use crate::observe::Metrics;
use crate::protocol::{Moment, Shard, Timing, shard_of};
use crate::runtime::supervisor::Supervisor;
use crate::{Error, Settings};

pub(crate) struct Context {
    pub(crate) transport: Arc<Transport>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) supervisor: Arc<Supervisor>,
    pub(crate) feed_pool: FeedPool,
    /// A small request that only an API server in touch with etcd can answer.
    pub(crate) etcd_read_path: String,
    /// As of the ring's last step.
    pub(crate) timing: RwLock<Timing>,
    /// Where etcd stood by the last poll of the Leases, and when that was sent.
    pub(crate) revision: RwLock<(u64, Moment)>,
    pub(crate) audit_period: Duration,
    /// Known once the ring is joined.
    pub(crate) shard_count: OnceLock<u16>,
    /// No controller is sharded.
    pub(crate) is_all_unsharded: AtomicBool,
    /// Signalled when some check's report has changed in a way that someone may be waiting for.
    pub(crate) news: watch::Sender<()>,
    /// Counts the times that a failing check began to work again.
    pub(crate) recoveries: AtomicU64,
    /// A feed has found signs of a restore of etcd, which the ring has yet to act on.
    pub(crate) is_restore_suspected: AtomicBool,
}

impl Context {
    pub(crate) fn new(
        settings: &Settings,
        etcd_read_path: String,
        config: kube::Config,
    ) -> Result<Self, Error> {
        let metrics = Arc::new(Metrics::new().map_err(|error| Error::Process(error.to_string()))?);
        let transport = Transport::new(config, &settings.ring, Arc::clone(&metrics))?;
        Ok(Self {
            feed_pool: FeedPool::new(Arc::clone(&transport)),
            etcd_read_path,
            transport,
            metrics,
            supervisor: Arc::default(),
            timing: Timing::new(settings.lease_duration).into(),
            revision: Default::default(),
            audit_period: settings.audit_period,
            shard_count: OnceLock::new(),
            is_all_unsharded: AtomicBool::new(false),
            news: Default::default(),
            recoveries: AtomicU64::new(0),
            is_restore_suspected: AtomicBool::new(false),
        })
    }

    pub(crate) fn timing(&self) -> Timing {
        *self.timing.read()
    }

    pub(crate) fn shard_of(&self, home: &str) -> Option<Shard> {
        Some(shard_of(home, *self.shard_count.get()?))
    }

    /// Has all feeds list again at once. One that did so alone would show the reconciler objects
    /// from before the restore without their children.
    pub(crate) fn suspect_restore(&self) {
        self.is_restore_suspected.store(true, Ordering::Relaxed);
        self.news.send_replace(());
    }

    pub(crate) fn announce_recovery(&self) {
        self.recoveries.fetch_add(1, Ordering::Relaxed);
        self.news.send_replace(());
    }
}
