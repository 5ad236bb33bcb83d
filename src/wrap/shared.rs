//! What the operator's supervisor, its proxy and the ring's driver have in common.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::failures::Failures;
use super::instance::Instance;
use super::login::PodAccount;
use super::watched::Watched;
use crate::client::Pool;
use crate::feed::chain::{ChainDriver, SharedChain};
use crate::protocol::{Moment, Shard};
use crate::ring::Replica;
use crate::runtime::ring_link::RingLink;

/// What to run, and how it elects its leader.
#[derive(Clone, Debug, Default)]
pub struct WrapOptions {
    /// The operator's program.
    pub program: OsString,
    /// Its arguments.
    pub arguments: Vec<OsString>,
    /// The time from SIGTERM until this process is killed.
    pub grace_period: Duration,
    /// How long the operator may seem to hang before it is ended.
    pub hang_timeout: Duration,
    /// The operator runs on every replica. On a standby it is kept waiting for its own leader election.
    pub runs_on_standbys: bool,
    /// The name of the Lease of that election. It is needed for a client whose requests, unlike
    /// client-go's, do not say that they are for an election.
    pub election_lease: Option<String>,
    /// In a pod, its service account.
    pub account: Option<PodAccount>,
}

pub(super) struct Shared {
    pub(super) replica: Arc<Replica>,
    pub(super) options: WrapOptions,
    /// For the operator's reads.
    pub(super) pool: Pool,
    pub(super) state: Mutex<State>,
    /// The ring wants every chain to have a watch that was opened at this time or later.
    pub(super) recheck_since: watch::Sender<Moment>,
    pub(super) tenures_changed: Notify,
    /// Cancelled when [`Self::unwanted_shards`] has found some. The replica then leaves the ring.
    pub(super) refused_ring: CancellationToken,
    may_shard: bool,
}

#[derive(Default)]
pub(super) struct State {
    /// From before the operator's process is started until nothing of it is left.
    pub(super) instance: Option<Arc<Instance>>,
    pub(super) failures: Failures,
    /// What the ring's operators watch, or did when one was last at work.
    pub(super) ring_watches: Vec<Watched>,
    pub(super) has_peers: bool,
    /// The shards that have been given up since they were last acquired, and whether by plan.
    pub(super) given_up: BTreeMap<Shard, bool>,
    /// When the writes of the holder before this one ended.
    pub(super) earlier_writes_end: Moment,
}

impl Shared {
    pub(super) fn new(replica: Arc<Replica>, options: WrapOptions, may_shard: bool) -> Self {
        let (state, recheck_since, tenures_changed, refused_ring) = Default::default();
        let pool = replica.transport.wary_pool();
        Self { replica, options, pool, state, recheck_since, tenures_changed, refused_ring, may_shard }
    }

    pub(super) fn ring(&self) -> &RingLink {
        &self.replica.ring
    }

    pub(super) fn driver(&self, watched: &Watched, chain: Arc<SharedChain>) -> ChainDriver {
        let (upstream, check) = (Arc::clone(&self.replica.upstream), Arc::clone(&watched.0));
        let rechecks = self.recheck_since.subscribe();
        ChainDriver { upstream, chain, check, rechecks, is_urgent: false, noun: "watch" }
    }

    pub(super) fn instance(&self) -> Option<Arc<Instance>> {
        self.state.lock().instance.clone()
    }

    /// A ring's shard count is stored, so a replica can join a sharded ring without `--shards`. Its
    /// operator would then see only some namespaces, and take the rest for deleted. In that case, this is
    /// the count.
    pub(super) fn unwanted_shards(&self) -> Option<u16> {
        self.ring().shard_count().filter(|&shards| shards > 1 && !self.may_shard)
    }

    pub(super) fn ask_for_recheck(&self, since: Moment) {
        self.recheck_since.send_if_modified(|asked| std::mem::replace(asked, since.max(*asked)) < since);
    }

    pub(super) fn wake_ring(&self) {
        self.ring().wake();
    }
}
