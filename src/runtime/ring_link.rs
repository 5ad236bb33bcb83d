//! The link between the task that drives the ring and the layers below it, which cannot import the ring.
//! The driver publishes what they must go by. They wake it when their health changes.

use std::sync::atomic::{AtomicU16, AtomicU64, Ordering};

use parking_lot::RwLock;
use tokio::sync::watch;

use super::witness::Witness;
use crate::protocol::{Shard, Timing, shard_of};

pub(crate) struct RingLink {
    timing: RwLock<Timing>,
    pub(crate) witness: Witness,
    /// Zero until the ring is joined.
    shard_count: AtomicU16,
    wakes: watch::Sender<()>,
    recoveries: AtomicU64,
}

impl RingLink {
    pub(crate) fn new(timing: Timing) -> Self {
        let (witness, shard_count, wakes, recoveries) = Default::default();
        Self { timing: timing.into(), witness, shard_count, wakes, recoveries }
    }

    /// As of the ring's last step.
    pub(crate) fn timing(&self) -> Timing {
        *self.timing.read()
    }

    pub(crate) fn set_timing(&self, timing: Timing) {
        *self.timing.write() = timing;
    }

    /// `None` until the ring is joined.
    pub(crate) fn shard_count(&self) -> Option<u16> {
        Some(self.shard_count.load(Ordering::Relaxed)).filter(|&count| count > 0)
    }

    /// It changes only while no shard is held.
    pub(crate) fn set_shard_count(&self, count: u16) {
        self.shard_count.store(count, Ordering::Relaxed);
    }

    /// `home` is a namespace, or the name of a cluster-scoped object.
    pub(crate) fn shard_of(&self, home: &str) -> Option<Shard> {
        Some(shard_of(home, self.shard_count()?))
    }

    /// Says that some check's report has changed. The driver and the controllers may be waiting for that.
    pub(crate) fn wake(&self) {
        self.wakes.send_replace(());
    }

    pub(crate) fn wakes(&self) -> watch::Receiver<()> {
        self.wakes.subscribe()
    }

    /// Says that a failing check works again, so that reconciles which failed meanwhile are tried at once.
    pub(crate) fn announce_recovery(&self) {
        self.recoveries.fetch_add(1, Ordering::Relaxed);
        self.wake();
    }

    /// How many recoveries have been announced.
    pub(crate) fn recoveries(&self) -> u64 {
        self.recoveries.load(Ordering::Relaxed)
    }
}
