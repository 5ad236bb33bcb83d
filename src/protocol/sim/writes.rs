//! The users' changes and the reconcilers' writes, and how much of them each feed has brought. A revision is a true
//! time.

use std::time::Duration;

use super::process::Watch;
use super::script::{Harm, Time};
use super::standby_script::LAGGING;
use super::world::{Event, Input, Sabotage, World};
use crate::protocol::{Moment, Shard, Sighting};

pub(super) fn revision(time: Time) -> u64 {
    time.as_micros() as u64
}

impl World {
    /// How much later than other answers the watches of `replica` bring theirs.
    pub(super) fn lag(&self, replica: usize) -> Duration {
        self.harms(replica).map(|harm| if let Harm::Lag(lag) = *harm { lag } else { Duration::ZERO }).sum()
    }

    fn working_watch(&self, id: usize, index: usize) -> Option<&Watch> {
        let (process, now) = (&self.processes[id], self.now);
        let feed =
            process.feeds.get(&index).filter(|it| !self.has_lost_etcd(process.replica, it.connected_at))?;
        feed.watch
            .as_ref()
            .filter(|it| it.ending.is_none() && it.answered <= now && !self.is_silenced(id, index, it.opened))
    }

    /// The feed has brought every write up to here.
    pub(super) fn seen_until(&self, id: usize, index: usize) -> Time {
        let streamed = self.working_watch(id, index).map(|watch| self.now.saturating_sub(watch.delay));
        self.processes[id].feeds[&index].seen_until.max(streamed.unwrap_or_default())
    }

    /// Users change an object in every namespace.
    pub(super) fn change_objects(&mut self) {
        self.changes.push(self.now);
        for id in (0..self.processes.len()).filter(|&id| self.processes[id].is_alive).collect::<Vec<_>>() {
            let (_, back) = self.delays(self.processes[id].replica, false);
            self.schedule(
                self.now + back + self.lag(self.processes[id].replica),
                Event::To(id, Input::Changed(self.now)),
            );
        }
    }

    /// The feed's watch, if it works, brings the change that was made at `made`. Returns whether that was news.
    pub(super) fn bring(&mut self, id: usize, index: usize, made: Time) -> bool {
        let (spec, works) = (&self.specs[index], self.working_watch(id, index).is_some());
        let (process, revision) = (&mut self.processes[id], revision(made));
        let at = process.local(self.now);
        let Some(feed) = process.feeds.get_mut(&index).filter(|_| works && spec.essential) else {
            return false;
        };
        if feed.chain.cursor().is_none_or(|cursor| crate::protocol::revision(cursor) >= revision) {
            return false;
        }
        feed.chain.advance(&revision.to_string(), false);
        process.has_work.extend(process.orders.shards.keys().filter(|&&shard| spec.covers(shard)));
        if self.sabotage != Some(Sabotage::Witnesses) {
            process
                .sightings
                .insert(index, Sighting { feed: spec.id, only: spec.only, revision, at, is_urgent: true });
        }
        true
    }

    pub(super) fn essential_feeds(&self, shard: Shard) -> impl Iterator<Item = usize> {
        (0..self.specs.len())
            .filter(move |&index| self.specs[index].essential && self.specs[index].covers(shard))
    }

    fn has_caught_up(&self, id: usize, index: usize, shard: Shard) -> bool {
        let process = &self.processes[id];
        let catch_up = process.catch_ups.get(&shard).filter(|_| self.sabotage != Some(Sabotage::CatchUp));
        catch_up.zip(process.feeds.get(&index)).is_none_or(|(it, feed)| {
            it.is_met(
                &self.specs[index].check,
                feed.chain.proof().proven_until(),
                revision(self.seen_until(id, index)),
            )
        })
    }

    /// Has the feeds that lack an earlier holder's writes prove themselves soon.
    pub(super) fn catch_up(&mut self, id: usize, shard: Shard) {
        for index in
            self.essential_feeds(shard).filter(|&it| !self.has_caught_up(id, it, shard)).collect::<Vec<_>>()
        {
            let until = self.processes[id].catch_ups[&shard].overdue_at(&self.specs[index].check);
            self.feed(id, index).chain.prove_until(until);
            self.await_feed(id, index, self.now);
        }
    }

    /// Whether the process would let a reconcile rely on this feed.
    pub(super) fn is_relied_on(&self, id: usize, index: usize, shard: Shard) -> bool {
        let process = &self.processes[id];
        process.feeds.contains_key(&index)
            && self.has_caught_up(id, index, shard)
            && (process.report(index, &self.specs[index], Some(shard), self.now)).is_proven_since(
                Moment::default(),
                process.local(self.now),
                process.timing,
            )
    }

    /// Writes in every shard in which the process could now.
    pub(super) fn reconcile(&mut self, id: usize) {
        let process = &self.processes[id];
        let now = process.local(self.now);
        let open: Vec<_> =
            process.orders.shards.keys().copied().filter(|&it| process.open_until(it) > Some(now)).collect();
        // Some processes delete, and cannot name what they wrote.
        let written = if self.script.promise.name == LAGGING && id % 2 == 1 { 0 } else { revision(self.now) };
        let is_refused = self.suffers_now(process.replica, &Harm::WritesFail);
        self.processes[id].is_writing = false;
        for shard in open {
            if !self.essential_feeds(shard).all(|index| self.is_relied_on(id, index, shard)) {
                continue;
            }
            let process = &mut self.processes[id];
            process.catch_ups.remove(&shard);
            let until = now + process.write_span();
            if process.orders.shards[&shard].permit_until < until {
                process.is_writing |= process.has_work.contains(&shard) || process.long_write.is_some();
                continue;
            }
            if process.long_write.is_some() {
                process.in_doubt_until.insert(shard, until);
            }
            process.has_work.remove(&shard);
            if is_refused {
                process.refused.insert(shard);
                continue;
            }
            process.written.note("pods", written, now);
            for slice in (shard..self.script.slices()).step_by(process.count.into()) {
                if let Some((writer, at)) = self.last_writes.insert(slice, (id, self.now))
                    && writer != id
                    && self.essential_feeds(shard).any(|index| self.seen_until(id, index) < at)
                {
                    self.stale_view = Some(shard);
                }
            }
        }
    }
}
