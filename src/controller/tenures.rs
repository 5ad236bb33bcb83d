//! What an operator does as tenures begin and end, besides reconciling.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use crate::feed::WatchedKind;
use crate::gate::Tenure;
use crate::protocol::{Extent, Moment, Shard, UNSHARDED, millis};
use crate::ring::Replica;

pub(crate) type Singleton = Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>;

pub(crate) enum Hook {
    Gain(Box<dyn Fn(&Tenure) + Send + Sync>),
    Loss(Box<dyn Fn(Shard) + Send + Sync>),
}

#[derive(Default)]
pub(super) struct Tenures {
    pub(super) hooks: RwLock<Vec<Hook>>,
    /// Those whose beginning the hooks have been told of, and whose end they have not.
    announced: Mutex<BTreeMap<Shard, Tenure>>,
    /// Signalled when one begins or ends.
    pub(super) changed: watch::Sender<()>,
}

impl Tenures {
    /// Whether the hooks know of the shard's present tenure, so that work may begin.
    pub(super) fn is_announced(&self, shard: Shard) -> bool {
        self.hooks.read().is_empty() || self.announced.lock().get(&shard).is_some_and(Tenure::is_valid)
    }

    pub(super) async fn call_hooks_for_ever(self: Arc<Self>, replica: Arc<Replica>) {
        let mut changed = self.changed.subscribe();
        loop {
            let ended: Vec<_> = self.announced.lock().extract_if(.., |_, it| !it.is_valid()).collect();
            for (shard, _) in ended {
                self.hooks.read().iter().for_each(|hook| {
                    if let Hook::Loss(hook) = hook {
                        hook(shard);
                    }
                });
            }
            let begun = replica.gate.held().into_iter().filter(|it| !self.announced.lock().contains_key(it));
            for tenure in begun.filter_map(|shard| replica.gate.tenure(shard)) {
                self.hooks.read().iter().for_each(|hook| {
                    if let Hook::Gain(hook) = hook {
                        hook(&tenure);
                    }
                });
                self.announced.lock().insert(tenure.shard(), tenure);
                replica.ring.wake();
            }
            let _ = changed.changed().await;
        }
    }

    /// Runs `task` once in each tenure of the unsharded work, from when the caches that are kept
    /// everywhere have caught up.
    pub(super) async fn run_singleton_for_ever(
        self: Arc<Self>,
        replica: Arc<Replica>,
        mut kinds: Vec<Arc<WatchedKind>>,
        task: Singleton,
    ) {
        kinds.retain(|kind| kind.is_essential() && kind.extent() == Extent::Everywhere);
        let mut changed = self.changed.subscribe();
        loop {
            let Some(tenure) = replica.gate.tenure(UNSHARDED) else {
                let _ = changed.changed().await;
                continue;
            };
            let is_behind = |kind: &Arc<WatchedKind>| !kind.serves("", UNSHARDED, Moment::now());
            let work = async {
                while !self.is_announced(UNSHARDED) || kinds.iter().any(is_behind) {
                    tokio::time::sleep(millis(100)).await;
                }
                task().await;
                std::future::pending::<()>().await;
            };
            tenure.run(work).await;
        }
    }
}
