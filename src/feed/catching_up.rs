//! Holding a shard's reconciles back until the feed has brought what its earlier holders wrote.

use std::sync::Arc;

use super::partition::revision;
use super::{Feed, State};
use crate::protocol::{CatchUp, Check, Shard};

impl Feed {
    pub(crate) fn catch_up(&self, shard: Shard, catch_up: &Arc<CatchUp>) {
        let mut state = self.state.lock();
        if state.partitions.contains_key(&shard) && !state.is_absent {
            state.behind.insert(shard, Arc::clone(catch_up));
            state.forget_met(&self.check);
        }
    }

    pub(super) fn is_behind(&self, shard: Shard) -> bool {
        self.state.lock().behind.contains_key(&shard)
    }

    /// Lists again the shards whose writes the watch should have brought by now. A LIST reads etcd.
    pub(super) fn reload_overdue(&self, state: &mut State) -> usize {
        let proven_until = state.proof.proven_until();
        let overdue: Vec<_> = state.behind.extract_if(.., |_, it| it.is_overdue(proven_until)).collect();
        for (shard, (ticket, partition)) in &mut state.partitions {
            if overdue.iter().any(|(behind, _)| behind == shard || state.extent.is_whole_for(*behind)) {
                // A LIST that is under way may be older than those writes.
                state.tickets_issued += 1;
                *ticket = state.tickets_issued;
                partition.unload();
                self.has_unloaded.notify_one();
            }
        }
        overdue.len()
    }
}

impl State {
    /// Returns whether the feed has just caught up with some shard.
    pub(super) fn forget_met(&mut self, check: &Check) -> bool {
        let mut behind = std::mem::take(&mut self.behind);
        let is_met = |&shard: &Shard, catch_up: &mut Arc<CatchUp>| {
            let reached = self.cursor.as_deref().map(revision).max(self.listed_at_for(shard)).unwrap_or(0);
            catch_up.is_met(check, self.proof.proven_until(), reached)
        };
        let met = behind.extract_if(.., is_met).count();
        self.behind = behind;
        met > 0
    }
}
