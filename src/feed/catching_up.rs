//! Holding a shard's reconciles back until the feed has brought what its earlier holders wrote.

use std::sync::Arc;

use super::{Feed, State};
use crate::protocol::{CatchUp, Shard};

impl Feed {
    pub(crate) fn catch_up(&self, shard: Shard, catch_up: &Arc<CatchUp>) {
        let mut state = self.state.lock();
        if state.partitions.contains_key(&shard) && !self.chain.lock().is_absent() {
            state.behind.insert(shard, Arc::clone(catch_up));
            self.forget_met(&mut state);
            if state.behind.contains_key(&shard) {
                self.chain.prove_until(catch_up.overdue_at(&self.check));
            }
        }
    }

    pub(super) fn is_behind(&self, shard: Shard) -> bool {
        self.state.lock().behind.contains_key(&shard)
    }

    /// An API server's watch cache can fall behind while its watches end on time, so an earlier holder's
    /// writes may never come. This has such shards listed again, since a LIST is as new as etcd. Returns
    /// how many there are.
    pub(super) fn reload_overdue(&self, state: &mut State) -> usize {
        let proven_until = self.chain.lock().proof().proven_until();
        let overdue: Vec<_> =
            state.behind.extract_if(.., |_, it| proven_until >= it.overdue_at(&self.check)).collect();
        for (shard, (id, partition)) in &mut state.partitions {
            if overdue.iter().any(|(behind, _)| behind == shard || state.extent.is_whole_for(*behind)) {
                // A LIST that is under way may be older than those writes. With a new id, the partition
                // ignores it.
                state.last_id += 1;
                *id = state.last_id;
                partition.unload();
                self.has_unloaded.notify_one();
            }
        }
        overdue.len()
    }

    /// Forgets each shard whose earlier holders' writes have all arrived. Returns whether there was one.
    pub(super) fn forget_met(&self, state: &mut State) -> bool {
        let mut behind = std::mem::take(&mut state.behind);
        let proven_until = self.chain.lock().proof().proven_until();
        let is_met = |&shard: &Shard, catch_up: &mut Arc<CatchUp>| {
            let reached = state.last_event.max(state.listed_at_for(shard).unwrap_or(0));
            catch_up.is_met(&self.check, proven_until, reached)
        };
        let met = behind.extract_if(.., is_met).count();
        state.behind = behind;
        met > 0
    }
}
