//! The reconcilers' writes, and how much of them each feed has brought. A revision is a true time.

use std::time::Duration;

use super::process::Watch;
use super::script::{Harm, Time};
use super::standby_script::LAGGING;
use super::world::{Sabotage, World};
use crate::protocol::{Moment, Shard};

pub(super) fn revision(time: Time) -> u64 {
    time.as_micros() as u64
}

impl World {
    /// How much later than other answers the watches of `replica` bring theirs.
    pub(super) fn lag(&self, replica: usize) -> Duration {
        self.harms(replica).map(|harm| if let Harm::Lag(lag) = *harm { lag } else { Duration::ZERO }).sum()
    }

    /// The feed has brought every write up to here.
    pub(super) fn seen_until(&self, id: usize, index: usize) -> Time {
        let feed = &self.processes[id].feeds[&index];
        let is_open = |watch: &&Watch| {
            watch.ending.is_none() && watch.answered <= self.now && !self.is_silenced(id, index, watch.opened)
        };
        let streamed = feed.watch.as_ref().filter(is_open).map(|watch| self.now.saturating_sub(watch.delay));
        feed.seen_until.max(streamed.unwrap_or_default())
    }

    pub(super) fn essential_feeds(&self, shard: Shard) -> impl Iterator<Item = usize> {
        (0..self.specs.len())
            .filter(move |&index| self.specs[index].essential && self.specs[index].covers(shard))
    }

    /// Whether the process would let a reconcile rely on this feed.
    pub(super) fn is_relied_on(&self, id: usize, index: usize, shard: Shard) -> bool {
        let process = &self.processes[id];
        if !process.feeds.contains_key(&index) {
            return false;
        }
        let report = process.report(index, &self.specs[index], Some(shard), self.now);
        let catch_up = process.catch_ups.get(&shard).filter(|_| self.sabotage != Some(Sabotage::CatchUp));
        report.is_proven_since(Moment::default(), process.local(self.now), process.timing)
            && catch_up.is_none_or(|it| {
                it.is_met(&report.check, report.proven_until, revision(self.seen_until(id, index)))
            })
    }

    /// Writes in every shard that the process would reconcile now.
    pub(super) fn reconcile(&mut self, id: usize) {
        let process = &self.processes[id];
        let is_open = |&shard: &Shard| process.open_until(shard) > Some(process.local(self.now));
        let open: Vec<_> = process.orders.shards.keys().copied().filter(is_open).collect();
        // Some processes delete, and cannot name what they wrote.
        let written = if self.script.promise.name == LAGGING && id % 2 == 1 { 0 } else { revision(self.now) };
        for shard in open {
            if !self.essential_feeds(shard).all(|index| self.is_relied_on(id, index, shard)) {
                continue;
            }
            if let Some((writer, at)) = self.last_writes.insert(shard, (id, self.now))
                && writer != id
                && self.essential_feeds(shard).any(|index| self.seen_until(id, index) < at)
            {
                self.stale_view = Some(shard);
            }
            self.processes[id].last_writes.insert(shard, written);
        }
    }
}
