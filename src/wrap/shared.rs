//! What the operator's supervisor, its proxy and the ring's driver have in common.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::container_probe::Probes;
use super::failures::{Failures, Kind};
use super::instance::{Instance, View};
use super::login::PodAccount;
use super::policy::{Culprits, Rollout, Standbys};
use super::watched::Watched;
use crate::client::Pool;
use crate::feed::chain::{ChainDriver, SharedChain};
use crate::protocol::{CatchUp, Moment, Operator, Shard};
use crate::ring::Replica;
use crate::runtime::ring_link::RingLink;

/// For a fresh proof, every watch is opened again at once. With more than this many, the burst would make some miss
/// their deadlines, and a sound standby would seem to fail. Their next windows give that proof instead.
const MOST_RECHECKED: usize = 256;

/// The state of an operator that runs on a standby, behind its election.
pub(super) const WAITING: &str = "waiting";

/// What to run, and how it elects its leader.
#[derive(Clone, Debug, Default)]
pub struct WrapOptions {
    /// The operator's program.
    pub program: OsString,
    /// Its arguments.
    pub arguments: Vec<OsString>,
    /// Tells one operator, or one version, from another if there is no revision. It is published.
    pub command_digest: String,
    /// Nobody has chosen the ring's name, so another operator may have it too.
    pub has_default_ring: bool,
    /// The time from SIGTERM until this process is killed.
    pub grace_period: Duration,
    /// How long the operator may seem to hang before it is ended.
    pub hang_timeout: Duration,
    /// The operator runs on every replica from the start, and is never suspended. On a standby it is kept
    /// waiting for its own leader election.
    pub runs_on_standbys: bool,
    /// No standby runs the operator, even if that holds an election.
    pub has_cold_standbys: bool,
    /// The operator's own probes.
    pub probes: Probes,
    /// Tells one version of the operator from the next. If it is empty, standbys are ready untried.
    pub revision: String,
    /// The operator's ports to which a Service sends calls.
    pub service_ports: Vec<u16>,
    /// The addresses at which other replicas and probes reach this one.
    pub pod_ips: Vec<IpAddr>,
    /// If it is given, failures are posted as Events of the pod that the replica is named after.
    pub pod_uid: Option<String>,
    /// The name of the Lease of that election. It is needed for a client whose requests, unlike
    /// client-go's, do not say that they are for an election.
    pub election_lease: Option<String>,
    /// In a pod, its service account.
    pub account: Option<PodAccount>,
}

impl WrapOptions {
    pub(super) fn service_addresses(&self) -> Vec<SocketAddr> {
        self.pod_ips
            .iter()
            .flat_map(|&ip| self.service_ports.iter().map(move |&port| (ip, port).into()))
            .collect()
    }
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
    /// Cancelled for [`Self::unwanted_shards`] or [`Self::is_in_another_s_ring`]. The replica then leaves the ring.
    pub(super) refused_ring: CancellationToken,
    may_shard: bool,
}

#[derive(Default)]
pub(super) struct State {
    /// From before the operator's process is started until nothing of it is left.
    pub(super) instance: Option<Arc<Instance>>,
    pub(super) failures: Failures,
    /// Until then this replica holds no shard, so that a warm standby takes it.
    pub(super) gives_way_until: Moment,
    /// What the ring's operators watch, or did when one was last at work.
    pub(super) ring_watches: Vec<Watched>,
    /// What the other live members say of their operators.
    pub(super) peers: Vec<Arc<Operator>>,
    pub(super) rollout: Rollout,
    pub(super) standbys: Standbys,
    pub(super) culprits: Culprits,
    pub(super) calls: Calls,
    /// Since when one of the operator's own watches has not been proven.
    pub(super) stale_since: Option<Moment>,
    /// The shards that have been given up since they were last acquired, and whether by plan.
    pub(super) given_up: BTreeMap<Shard, bool>,
    /// What the holders before this one have written.
    pub(super) earlier_writes: Arc<CatchUp>,
    pub(super) acquired_at: Moment,
}

/// Where calls to the operator's ports can go.
#[derive(Default)]
pub(super) struct Calls {
    /// Those of the Service's ports on which it has been seen to listen, on any replica.
    pub(super) ports: BTreeSet<u16>,
    /// Where `wrap` listens in its place.
    pub(super) relayed: BTreeSet<SocketAddr>,
    /// Until when a call that finds no listener may wait for one.
    pub(super) awaited_until: Moment,
    /// A connection to one of the listeners has worked.
    pub(super) has_reached: bool,
}

impl State {
    pub(super) fn has_warm_standby(&self) -> bool {
        self.peers.iter().any(|it| it.state == WAITING)
    }

    /// Whether the operator must not be started yet.
    pub(super) fn is_pausing(&self, now: Moment) -> bool {
        self.failures.pausing(now).is_some() || now < self.gives_way_until
    }

    /// Takes in that the operator has failed, and returns the pause before its next start.
    pub(super) fn fail(&mut self, kind: Kind, cause: &str, is_warm: bool, now: Moment) -> Duration {
        let pause = self.failures.note(kind, cause.to_owned(), !self.peers.is_empty(), now);
        let had_shard = self.instance.as_ref().is_none_or(|it| it.tenures.get().is_some());
        self.rollout.fail(cause, had_shard, now);
        // A kubelet answers a first crash with a restart at once. Only a warm standby can do better than that,
        // by taking the shard.
        let has_run =
            self.instance.as_ref().is_some_and(|it| !it.view.is_sharded() && it.condition().has_run);
        if kind == Kind::Exited && has_run && !(is_warm && had_shard) && self.failures.is_first() {
            self.failures.excuse(now);
            return Duration::ZERO;
        }
        // An operator that has asked for nothing has seen no object, and one on trial may fail with any.
        let instance =
            self.instance.as_ref().filter(|it| it.last_call(now).is_some() && !self.rollout.is_on_trial());
        let Some(View::Sharded { shards, .. }) = instance.map(|it| &it.view) else { return pause };
        // A second crash on this replica may be this replica's again, unless there is no other to try.
        let earlier = match self.peers.is_empty() {
            true => self.culprits.crashed_with(now),
            false => self.peers.iter().flat_map(|it| &it.experience.crashed_with).copied().collect(),
        };
        if !self.culprits.crashed(shards, &earlier, now) {
            return pause;
        }
        self.failures.excuse(now);
        Duration::ZERO
    }

    /// Where the operator is ready for calls: here, at the holder, and then on other standbys.
    pub(super) fn listeners(&self) -> Vec<SocketAddr> {
        let mut peers: Vec<_> = self.peers.iter().map(|it| &it.experience).collect();
        peers.sort_by_key(|it| !it.holds_any);
        let own = self.instance.iter().flat_map(|instance| instance.listens_on());
        own.chain(peers.into_iter().flat_map(|it| it.listens_on.iter().copied())).collect()
    }
}

impl Shared {
    pub(super) fn new(replica: Arc<Replica>, options: WrapOptions, may_shard: bool) -> Self {
        let (recheck_since, tenures_changed, refused_ring) = Default::default();
        let may_rehearse = !options.has_cold_standbys && !may_shard;
        let rollout = Rollout::new(options.revision.clone()).with_rehearsals(may_rehearse);
        let state = Mutex::new(State { rollout, ..State::default() });
        let pool = replica.transport.wary_pool();
        Self { replica, options, pool, state, recheck_since, tenures_changed, refused_ring, may_shard }
    }

    pub(super) fn ring(&self) -> &RingLink {
        &self.replica.ring
    }

    /// The state must not be locked.
    pub(super) fn driver(&self, watched: &Watched, chain: Arc<SharedChain>) -> ChainDriver {
        let (upstream, check) = (Arc::clone(&self.replica.upstream), Arc::clone(&watched.0));
        let rechecks = self.recheck_since.subscribe();
        // So many are not opened again for a takeover, which must then not wait long for their next windows.
        let may_rest = self.state.lock().ring_watches.len() <= MOST_RECHECKED;
        ChainDriver { upstream, chain, check, rechecks, is_urgent: false, may_rest, noun: "watch" }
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

    /// Two operators that are wrapped without `--ring` would be each other's standbys, and one would never run. So
    /// the one that finds the other at work leaves. If both have got shards, the digests decide.
    pub(super) fn is_in_another_s_ring(&self) -> bool {
        let WrapOptions { has_default_ring, revision, command_digest: own, .. } = &self.options;
        let comes_first = |peer: &Arc<Operator>| {
            let (theirs, experience) = (&peer.activity.version, &peer.experience);
            let is_another = experience.revision.is_empty() && !theirs.is_empty() && theirs != own;
            is_another && experience.holds_any && (self.replica.gate.held().is_empty() || theirs < own)
        };
        let peers = self.state.lock().peers.clone();
        *has_default_ring && revision.is_empty() && peers.iter().any(comes_first)
    }

    /// Whether the operator is to run here without a shard. In a sharded ring it would have nothing to see.
    pub(super) fn is_warm(&self, state: &State) -> bool {
        let may_be = !self.options.has_cold_standbys && !self.may_shard;
        let is_meant_to_be = self.options.runs_on_standbys || (may_be && state.standbys.are_warm());
        // The Leases may be out of reach for want of this very operator's webhook.
        is_meant_to_be && !(state.rollout.needs_to_write() && self.replica.status.is_in_touch())
    }

    /// The state must not be locked.
    pub(super) fn ask_for_recheck(&self, since: Moment) {
        if self.state.lock().ring_watches.len() > MOST_RECHECKED {
            return;
        }
        self.recheck_since.send_if_modified(|asked| std::mem::replace(asked, since.max(*asked)) < since);
    }

    pub(super) fn wake_ring(&self) {
        self.ring().wake();
    }
}
