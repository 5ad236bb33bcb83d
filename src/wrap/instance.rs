//! One run of the operator's process. It has a token, a view and tenures of its own, so nothing that
//! it began can go on under a later one's.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use bytes::Bytes;
use http::Response;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::watchers::Watchers;
use crate::gate::Tenure;
use crate::protocol::{Moment, Shard, shard_of};

pub(super) struct Instance {
    token_digest: [u8; 32],
    pub(super) started: Moment,
    pub(super) view: View,
    /// Unset while it waits behind its own leader election.
    pub(super) tenures: OnceLock<BTreeMap<Shard, Tenure>>,
    /// It is about to be ended, and may write no more.
    pub(super) ending: CancellationToken,
    pub(super) watchers: Mutex<Watchers>,
    /// What it last wrote to the Lease of each of its elections, by name.
    pub(super) elections: Mutex<HashMap<String, Response<Bytes>>>,
    /// It has asked for the Lease of an election while it had no tenure, and so has done no work.
    pub(super) has_lost_election: AtomicBool,
    /// By path, the objects through which it looks for kopf's peers, and whether it expects an event of one.
    pub(super) peerings: Mutex<BTreeMap<String, bool>>,
    calls: Mutex<Calls>,
}

/// The namespaces that an instance sees.
#[derive(Clone, Debug)]
pub(super) enum View {
    Whole,
    Sharded { shards: BTreeSet<Shard>, count: u16 },
}

#[derive(Default)]
struct Calls {
    last: Option<Moment>,
    unanswered: usize,
}

/// A request that has not been answered yet.
pub(super) struct Call<'a>(&'a Instance);

impl View {
    pub(super) fn is_sharded(&self) -> bool {
        matches!(self, Self::Sharded { .. })
    }

    /// What is in no namespace is seen by all.
    pub(super) fn shows(&self, namespace: &str) -> bool {
        namespace.is_empty() || self.shard_for_write(namespace).is_some()
    }

    /// `None` if that is not this instance's to write.
    pub(super) fn shard_for_write(&self, namespace: &str) -> Option<Shard> {
        match self {
            Self::Whole => Some(0),
            Self::Sharded { shards, count } => {
                Some(shard_of(namespace, *count)).filter(|it| !namespace.is_empty() && shards.contains(it))
            }
        }
    }
}

impl Instance {
    pub(super) fn new(token: &str, view: View, watchers: Watchers) -> Self {
        let (tenures, ending, elections, has_lost_election, peerings, calls) = Default::default();
        let (token_digest, watchers) = (Sha256::digest(token).into(), Mutex::new(watchers));
        Self {
            token_digest,
            started: Moment::now(),
            view,
            tenures,
            ending,
            watchers,
            elections,
            has_lost_election,
            peerings,
            calls,
        }
    }

    /// Digests are compared, so the time that it takes tells nothing of the token.
    pub(super) fn has_token(&self, token: &str) -> bool {
        Sha256::digest(token)[..] == self.token_digest
    }

    /// Whether it has been given `shard`, even if that tenure is over.
    pub(super) fn was_given(&self, shard: Shard) -> bool {
        self.tenures.get().is_some_and(|tenures| tenures.contains_key(&shard))
    }

    pub(super) fn tenure(&self, shard: Shard) -> Option<&Tenure> {
        self.tenures.get()?.get(&shard).filter(|tenure| tenure.is_valid() && !self.ending.is_cancelled())
    }

    pub(super) fn begin_call(&self) -> Call<'_> {
        self.calls.lock().unanswered += 1;
        Call(self)
    }

    /// `None` if it has never called. One that waits for an answer counts as calling.
    pub(super) fn last_call(&self, now: Moment) -> Option<Moment> {
        let calls = self.calls.lock();
        if calls.unanswered > 0 { Some(now) } else { calls.last }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let mut calls = self.0.calls.lock();
        *calls = Calls { last: Some(Moment::now()), unanswered: calls.unanswered - 1 };
    }
}
