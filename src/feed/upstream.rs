//! The API server as all of a replica's feeds share it: the connections, and what is known of its etcd.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::RwLock;

use crate::client::{FeedPool, Transport};
use crate::protocol::{Moment, Revision};
use crate::runtime::ring_link::RingLink;

pub(crate) struct Upstream {
    pub(crate) pool: FeedPool,
    pub(super) ring: Arc<RingLink>,
    /// A small request that only an API server in touch with etcd can answer.
    pub(super) etcd_read_path: String,
    polled: RwLock<(Revision, Moment)>,
    has_found_restore: AtomicBool,
}

impl Upstream {
    pub(crate) fn new(transport: Arc<Transport>, ring: Arc<RingLink>, etcd_read_path: String) -> Self {
        let (polled, has_found_restore) = Default::default();
        Self { pool: FeedPool::new(transport), ring, etcd_read_path, polled, has_found_restore }
    }

    /// Where etcd stood by the last Lease request, and when that was sent.
    pub(crate) fn polled(&self) -> (Revision, Moment) {
        *self.polled.read()
    }

    pub(crate) fn set_polled(&self, revision: Revision, sent: Moment) {
        *self.polled.write() = (revision, sent);
    }

    /// At rest a replica's own requests are far apart, and the others' beats show where etcd stands in between.
    pub(crate) fn saw_lease_at(&self, revision: Revision) {
        let (known, _) = &mut *self.polled.write();
        *known = revision.max(*known);
    }

    /// A feed has confirmed a restore of etcd. If it listed again alone, a reconciler would see objects from
    /// after the restore beside children from before it. So the ring is told, and has all feeds list at once.
    pub(super) fn report_restore(&self) {
        self.has_found_restore.store(true, Ordering::Relaxed);
        self.ring.wake();
    }

    /// Whether a restore has been reported since the last call.
    pub(crate) fn take_restore(&self) -> bool {
        self.has_found_restore.swap(false, Ordering::Relaxed)
    }
}
