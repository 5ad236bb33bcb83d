//! A LIST that is made while the watch runs on, to fill a new shard or to audit the cache.

use std::collections::BTreeMap;

use super::partition::Partition;
use super::{Feed, PartitionId};
use crate::protocol::{Revision, Shard, revision};

/// Until this is dropped, its partitions remember the deletes that the watch brings.
pub(super) struct SideList<'a> {
    feed: &'a Feed,
    pub(super) ids: BTreeMap<Shard, PartitionId>,
    /// Where the watch stood at the start. An older LIST would leave a gap between itself and the watch.
    pub(super) cursor: Revision,
    generation: u64,
}

impl<'a> SideList<'a> {
    /// For the partitions that are `wanted`. `None` while the feed has no watch to list beside.
    pub(super) fn begin(feed: &'a Feed, wanted: impl Fn(&Partition) -> bool) -> Option<Self> {
        let mut state = feed.state.lock();
        let chain = feed.chain.lock();
        let (cursor, ids) = (revision(chain.cursor()?), state.partition_ids(&wanted));
        let partitions = state.partitions.values_mut().map(|(_, partition)| partition);
        partitions.filter(|partition| wanted(partition)).for_each(Partition::remember_deletes);
        state.side_lists += 1;
        Some(Self { feed, ids, cursor, generation: chain.generation() })
    }

    /// Whether the chain of watches has held since the start. If not, events may be missing in between.
    pub(super) fn is_unbroken(&self) -> bool {
        self.feed.chain.lock().generation() == self.generation
    }
}

impl Drop for SideList<'_> {
    fn drop(&mut self) {
        let mut state = self.feed.state.lock();
        state.side_lists -= 1;
        if state.side_lists == 0 {
            state.partitions.values_mut().for_each(|(_, partition)| partition.forget_deletes());
        }
    }
}
