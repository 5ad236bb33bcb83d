//! The simulated feeds: what the server and the network do to each watch. When a watch is opened, and
//! what it proves, is for the production [`Chain`] to say.

use std::collections::BTreeMap;

use super::network::RETRY_AFTER;
use super::process::{Feed, Watch};
use super::script::{Harm, Time};
use super::world::{Event, Input, World};
use crate::protocol::{
    Attempt, Cause, Chain, Check, Ending, Next, Reach, SECOND_LOOK, Tick, Verdict, is_etcd_read_due, millis,
};

impl World {
    /// Starts, stops and hurries a process's feeds as its orders say.
    pub(super) fn direct_feeds(&mut self, id: usize) {
        let (there, back) = self.delays(self.processes[id].replica, false);
        let rechecks = self.script.faults.iter().filter(|it| it.harm == Harm::Recheck && it.from <= self.now);
        let scripted = rechecks.map(|it| self.processes[id].local(it.from)).max().unwrap_or_default();
        for index in 0..self.specs.len() {
            let (spec, process, time) = (&self.specs[index], &mut self.processes[id], self.now);
            let Some(order) =
                process.orders.for_feed(Reach::sharded(spec.only), || Check::clone(&spec.check))
            else {
                process.feeds.remove(&index);
                continue;
            };
            let (now, timing) = (process.local(time), process.timing);
            let listed_at = time + self.script.list_takes + (there + back).saturating_sub(millis(50));
            let feed = process.feeds.entry(index).or_insert_with(|| Feed {
                chain: Chain::new(&spec.check.resource, timing, now),
                watch: None,
                follower: None,
                awaits: 0,
                // A feed that keeps no shard lists only one object.
                listed_at: Some(if order.shards.is_empty() { time + there } else { listed_at }),
                loaded_at: BTreeMap::new(),
                connected_at: time,
                read_etcd_at: None,
                gone: None,
                seen_until: Time::ZERO,
            });
            let is_listing = order.shards.iter().any(|shard| !feed.loaded_at.contains_key(shard));
            order.shards.iter().for_each(|&shard| _ = feed.loaded_at.entry(shard).or_insert(listed_at));
            feed.loaded_at.retain(|shard, _| order.shards.contains(shard));
            feed.chain.recheck(order.recheck_since.max(scripted), now, timing);
            self.listers.extend(is_listing.then_some(process.replica));
            self.await_feed(id, index, time);
            if is_listing {
                self.schedule(listed_at, Event::To(id, Input::Listed));
            }
        }
    }

    pub(super) fn feed(&mut self, id: usize, index: usize) -> &mut Feed {
        self.processes[id].feeds.get_mut(&index).unwrap()
    }

    pub(super) fn await_feed(&mut self, id: usize, index: usize, at: Time) {
        let serial = self.next_serial();
        self.feed(id, index).awaits = serial;
        self.schedule(at, Event::To(id, Input::Feed { index, serial }));
    }

    /// Whether the watch of this feed that was opened at `opened` has gone silent.
    pub(super) fn is_silenced(&self, id: usize, index: usize, opened: Time) -> bool {
        let (replica, spec) = (self.processes[id].replica, &self.specs[index]);
        let is_stuck = |harm: &Harm| matches!(*harm, Harm::Stuck(feeds) if spec.is_among(feeds));
        self.is_cut(replica, opened, true) || self.suffers(replica, opened, is_stuck).is_some()
    }

    /// Does for one feed what its driver would do now. Returns whether the machine would hear of it.
    pub(super) fn drive_feed(&mut self, id: usize, index: usize, serial: u64) -> bool {
        let process = &self.processes[id];
        let Some(feed) = process.feeds.get(&index).filter(|feed| feed.awaits == serial) else { return false };
        let (now, timing) = (process.local(self.now), process.timing);
        let watch = feed.watch.clone();
        self.inform(id, index);
        let Some(watch) = watch else { return self.go_on(id, index) };
        let is_cut_off =
            self.suffers(self.processes[id].replica, watch.opened, |it| *it == Harm::Partition).is_some();
        let is_awaited = !watch.is_accepted && watch.ending.is_none() && !is_cut_off;
        if is_awaited && watch.answered <= self.now {
            let feed = self.feed(id, index);
            feed.watch.iter_mut().for_each(|it| it.is_accepted = true);
            let is_news = feed.chain.accepted(now);
            self.await_feed(id, index, self.now);
            let missed = self.changes.iter().rfind(|&&made| made + watch.delay <= self.now).copied();
            return missed.is_some_and(|made| self.bring(id, index, made)) || is_news;
        }
        let look_again = match self.look_at(id, index, &watch) {
            Ok(look_again) => look_again,
            Err(ending) => return self.close(id, index, ending),
        };
        let may_overlap = self.specs[index].essential && self.script.shares_connections;
        let wake_at = match self.feed(id, index).chain.tick(may_overlap, now, timing) {
            Tick::Interrupt => return self.close(id, index, Ending::Interrupted),
            Tick::GiveUp(ending) => {
                (self.feed(id, index).connected_at, self.feed(id, index).read_etcd_at) = (self.now, None);
                return self.close(id, index, ending);
            }
            Tick::OpenFollower(attempt) => {
                self.feed(id, index).follower = Some(self.open(id, index, attempt));
                self.now
            }
            Tick::Wait(until) => until.map_or(Time::MAX, |until| self.processes[id].true_time(until)),
        };
        self.await_feed(
            id,
            index,
            wake_at.min(look_again).min(if is_awaited { watch.answered } else { Time::MAX }),
        );
        false
    }

    fn inform(&mut self, id: usize, index: usize) {
        let (process, spec) = (&self.processes[id], &self.specs[index]);
        let (now, seen) = (process.local(self.now), process.testimony.seen.get(&spec.id).copied());
        let rest_until = process.testimony.rest_until(spec.only, now);
        self.feed(id, index).chain.hear(seen.unwrap_or(0), rest_until, now);
    }

    /// Between two watches: pauses, lists, or opens the next.
    fn go_on(&mut self, id: usize, index: usize) -> bool {
        let (time, now, timing) = (self.now, self.processes[id].local(self.now), self.processes[id].timing);
        let paused_until = self.feed(id, index).chain.paused_until(now);
        let paused_until = paused_until.map(|until| self.processes[id].true_time(until));
        let version = super::writes::revision(time.saturating_sub(self.script.list_takes)).max(1).to_string();
        let feed = self.feed(id, index);
        if let Some(busy_until) = paused_until.max(feed.listed_at).filter(|&until| until > time) {
            self.await_feed(id, index, busy_until);
            return false;
        }
        if feed.listed_at.take().is_some() {
            feed.chain.listed(version, Default::default(), now);
        }
        let follower = feed.follower.take();
        let next = feed.chain.open(now, timing).expect("it has listed");
        self.feed(id, index).watch = match next {
            Next::New(attempt) => Some(self.open(id, index, attempt)),
            Next::Follower => follower,
        };
        self.await_feed(id, index, time);
        false
    }

    /// When to look at the watch again, or how it has ended.
    fn look_at(&mut self, id: usize, index: usize, watch: &Watch) -> Result<Time, Ending> {
        let Watch { attempt, opened, ends_at, .. } = *watch;
        if self.now < ends_at {
            return Ok(ends_at);
        }
        if let Some(ending) = &watch.ending {
            return Err(ending.clone());
        }
        // Latency that sets in strikes the watches that are open too.
        let (_, back) = self.delays(self.processes[id].replica, false);
        let (arrives, is_silenced) = (opened + attempt.window + back, self.is_silenced(id, index, opened));
        if !is_silenced && arrives <= self.now + millis(50) {
            return Err(Ending::Closed);
        }
        let process = &self.processes[id];
        let (now, answered) = (process.local(self.now), process.local(watch.answered));
        let silent_at = attempt.silent_at(answered, answered, process.timing);
        if now >= silent_at && !attempt.may_be_merely_late(silent_at, now, process.timing) {
            return Err(Ending::Failed(Cause::new("silent")));
        }
        let given_up = process.true_time(if now < silent_at { silent_at } else { now + SECOND_LOOK });
        Ok(if is_silenced { given_up } else { given_up.min(arrives) })
    }

    /// Sends a watch, and settles what the faults of this moment will do to it.
    fn open(&mut self, id: usize, index: usize, attempt: Attempt) -> Watch {
        let (process, spec) = (&self.processes[id], &self.specs[index]);
        let (time, now, replica, timing) =
            (self.now, process.local(self.now), process.replica, process.timing);
        let Feed { connected_at, read_etcd_at, gone, .. } = process.feeds[&index];
        let is_forbidden =
            self.harms(replica).any(|harm| matches!(*harm, Harm::Forbidden(feeds) if spec.is_among(feeds)));
        let is_shared = self.script.shares_connections;
        let reads_etcd = is_etcd_read_due(read_etcd_at, is_shared, now, timing);
        let (there, back) = self.delays(replica, false);
        let delay = back + self.lag(replica);
        let round_trip = there + delay;
        // On a connection of its own, a watch follows the read of etcd.
        let sent = if reads_etcd && !is_shared { time + round_trip } else { time };
        let (answered, head_timeout) = (sent + round_trip, attempt.unanswered_at(now, timing).since(now));
        let is_silenced = self.is_silenced(id, index, time);
        let is_read_lost = self.has_lost_etcd(replica, connected_at) || round_trip >= timing.etcd_timeout();
        let (ends_at, ending) = if self.suffers_now(replica, &Harm::Outage) {
            (time, Some(Ending::Transient(Cause::new("connection refused"))))
        } else if reads_etcd && is_read_lost {
            (time + timing.etcd_timeout(), Some(Ending::Transient(Cause::new("no etcd"))))
        } else if round_trip >= head_timeout {
            (sent + head_timeout, Some(Ending::Failed(Cause::new("silent"))))
        } else if is_silenced {
            (answered + attempt.window, None)
        } else if is_forbidden {
            (answered, Some(Ending::Failed(Cause::refusal("403"))))
        } else if self.suffers_now(replica, &Harm::NotFound) {
            (answered, Some(Ending::NotFound))
        } else if self.suffers_now(replica, &Harm::WatchesThrottled) || self.is_throttled(replica) {
            (answered, Some(Ending::Throttled(RETRY_AFTER)))
        } else if gone.is_some() {
            (answered, Some(Ending::Gone))
        } else {
            (answered + attempt.window, None)
        };
        if reads_etcd && !is_read_lost {
            self.feed(id, index).read_etcd_at = Some(now + round_trip);
        }
        Watch { attempt, opened: time, sent, answered, ends_at, ending, delay, is_accepted: false }
    }

    /// Returns whether the machine would hear of it.
    fn close(&mut self, id: usize, index: usize, ending: Ending) -> bool {
        let (time, now, timing) = (self.now, self.processes[id].local(self.now), self.processes[id].timing);
        let (seen_until, latency, list_takes) =
            (self.seen_until(id, index), self.latency(), self.script.list_takes);
        let process = &self.processes[id];
        let answered = process.feeds[&index].watch.as_ref().filter(|watch| watch.answered <= time);
        let answered = answered.map(|watch| (process.local(watch.sent), process.local(watch.answered)));
        let feed = self.feed(id, index);
        answered.into_iter().for_each(|(sent, answered)| feed.chain.answered(sent, answered, timing));
        // The server's timer and the replica's clock may differ by as much as the proof allows.
        let whole = feed.watch.take().filter(|_| matches!(ending, Ending::Closed));
        let whole = whole.map(|watch| watch.opened + watch.attempt.window.mul_f64(1.02));
        feed.seen_until = seen_until.max(whole.unwrap_or_default().min(time));
        if matches!(&ending, Ending::Transient(_) | Ending::Failed(Cause { refused: false, .. })) {
            (feed.connected_at, feed.read_etcd_at) = (time, None);
        }
        let conclusion = feed.chain.close(ending, now, timing);
        if conclusion.verdict == Verdict::Gone {
            feed.listed_at = Some(time + feed.gone.take().unwrap_or(list_takes));
        }
        self.await_feed(id, index, time + latency / 10);
        !conclusion.is_routine
    }

    /// The next watch of each feed gets 410, and its LIST takes anything up to the longest.
    pub(super) fn compact(&mut self, victim: Option<usize>) {
        for id in 0..self.processes.len() {
            let replica = self.processes[id].replica;
            let longest = self.harms(replica).find_map(|harm| match *harm {
                Harm::Gone { list_takes } if victim.is_none_or(|victim| victim == replica) => {
                    Some(list_takes)
                }
                _ => None,
            });
            for feed in self.processes[id].feeds.values_mut() {
                feed.gone = longest.map(|longest| longest.mul_f64(0.5 + self.rng.f64() / 2.0)).or(feed.gone);
            }
        }
    }

    pub(super) fn break_watches(&mut self) {
        for id in 0..self.processes.len() {
            if let Some(watch) = self.processes[id].lease_watch {
                self.schedule(self.now, Event::To(id, Input::LeaseEvent(watch.serial, None)));
            }
            let open: Vec<_> = self.processes[id]
                .feeds
                .iter()
                .filter(|(_, it)| it.watch.is_some())
                .map(|(&index, _)| index)
                .collect();
            open.into_iter().for_each(|index| {
                _ = self.close(id, index, Ending::Transient(Cause::new("connection reset")))
            });
        }
    }
}
