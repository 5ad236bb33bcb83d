//! The simulated feeds: what the server and the network do to each watch. What that proves is for
//! the production [`Proof`] to say.

use std::collections::BTreeMap;
use std::time::Duration;

use super::network::RETRY_AFTER;
use super::process::Feed;
use super::script::{Harm, Time};
use super::world::{Event, Input, Sabotage, World};
use crate::protocol::{
    Attempt, Cause, Check, Ending, Moment, Proof, SECOND_LOOK, SILENCE, is_etcd_read_due, millis,
};

impl World {
    /// Starts, stops and hurries a process's feeds as its orders say.
    pub(super) fn direct_feeds(&mut self, id: usize) {
        let (there, back) = self.delays(self.processes[id].replica, false);
        let rechecks = self.script.faults.iter().filter(|it| it.harm == Harm::Recheck && it.from <= self.now);
        let scripted = rechecks.map(|it| self.processes[id].local(it.from)).max().unwrap_or_default();
        for index in 0..self.specs.len() {
            let (spec, process, time) = (&self.specs[index], &mut self.processes[id], self.now);
            let now = process.local(time);
            let Some(order) = process
                .orders
                .for_feed(crate::protocol::Reach::sharded(spec.only), || Check::clone(&spec.check))
            else {
                process.feeds.remove(&index);
                continue;
            };
            let (wanted, recheck_since) = (order.shards, order.recheck_since.max(scripted));
            let is_new = !process.feeds.contains_key(&index);
            let feed = process.feeds.entry(index).or_insert_with(|| Feed {
                proof: Proof::new(process.timing, now),
                attempt: Attempt::default(),
                opened: None,
                awaits: 0,
                recheck_since,
                loaded_at: BTreeMap::new(),
                connected_at: time,
                read_etcd_at: None,
                ending: None,
                answered: time,
                gone: None,
                relisted_at: Time::ZERO,
                seen_until: Time::ZERO,
                delay: Duration::ZERO,
            });
            let (listed_at, known) = (
                time + self.script.list_takes + (there + back).saturating_sub(millis(50)),
                feed.loaded_at.len(),
            );
            wanted.iter().for_each(|&shard| _ = feed.loaded_at.entry(shard).or_insert(listed_at));
            let is_listing = feed.loaded_at.len() > known;
            feed.loaded_at.retain(|shard, _| wanted.contains(shard));

            self.listers.extend(is_listing.then_some(process.replica));

            let is_hurried = recheck_since > feed.recheck_since;
            feed.recheck_since = feed.recheck_since.max(recheck_since);
            if is_new {
                // A new feed lists before it watches.
                let first_watch = if is_listing { listed_at } else { time + self.latency() };
                self.await_feed(id, index, first_watch);
                continue;
            }
            let has_listed = feed.attempt.window > Duration::ZERO;
            let interrupt_at = feed.proof.interrupt_at(feed.attempt, recheck_since, now, process.timing);
            match (feed.opened, interrupt_at.filter(|_| is_hurried)) {
                (Some(_), Some(at)) if at <= now => self.conclude(id, index, Ending::Interrupted),
                (Some(opened), Some(at)) => self.interrupt_later(id, index, opened, at),
                (None, _) if is_hurried && has_listed && feed.relisted_at <= time => {
                    self.await_feed(id, index, time)
                }
                _ => {}
            }
            if is_listing {
                self.schedule(listed_at, Event::To(id, Input::Feed { index, serial: 0 }));
            }
        }
    }

    /// Cuts the open watch short at `at`, unless it has ended well by then.
    fn interrupt_later(&mut self, id: usize, index: usize, opened: Time, at: Moment) {
        let (at, is_silenced) = (self.processes[id].true_time(at), self.is_silenced(id, index, opened));
        let feed = self.feed(id, index);
        if is_silenced || feed.ending.is_some() || feed.answered + feed.attempt.window > at {
            feed.ending = Some(Ending::Interrupted);
            self.await_feed(id, index, at);
        }
    }

    fn feed(&mut self, id: usize, index: usize) -> &mut Feed {
        self.processes[id].feeds.get_mut(&index).unwrap()
    }

    fn await_feed(&mut self, id: usize, index: usize, at: Time) {
        let serial = self.next_serial();
        self.feed(id, index).awaits = serial;
        self.schedule(at, Event::To(id, Input::Feed { index, serial }));
    }

    /// Whether the watch of this feed that was opened at `opened` has gone silent.
    pub(super) fn is_silenced(&self, id: usize, index: usize, opened: Time) -> bool {
        let (replica, spec) = (self.processes[id].replica, &self.specs[index]);
        let is_lasting = |harm: &Harm| {
            matches!(*harm, Harm::Partition) || matches!(*harm, Harm::Stuck(feeds) if spec.is_among(feeds))
        };
        let mut instants = self.script.faults.iter().filter(|fault| fault.harm == Harm::OpenWatchesStuck);
        self.suffers(replica, opened, is_lasting).is_some()
            || instants.any(|it| {
                it.victim.is_none_or(|victim| victim == replica) && (opened..=self.now).contains(&it.from)
            })
    }

    /// The feed's watch is due to open or to end. Returns whether the machine would hear of it.
    pub(super) fn feed_event(&mut self, id: usize, index: usize, serial: u64) -> bool {
        let (replica, now) = (self.processes[id].replica, self.processes[id].local(self.now));
        let Some(feed) = self.processes[id].feeds.get(&index).filter(|feed| feed.awaits == serial) else {
            // Zero stands for a LIST that has come in.
            return serial == 0;
        };
        let Some(opened) = feed.opened else { return self.open(id, index, replica, now) };
        let (attempt, is_routine, answered) = (feed.attempt, feed.attempt.window > SILENCE, feed.answered);
        if let Some(ending) = feed.ending.clone() {
            self.conclude(id, index, ending);
            return true;
        }
        // Latency that sets in strikes the watches that are open too.
        let (_, back) = self.delays(replica, false);
        let arrives = opened + attempt.window + back;
        let is_late = arrives > self.now + millis(50);
        let is_silenced = self.is_silenced(id, index, opened);
        let answered = self.processes[id].local(answered);
        let silent_at = attempt.silent_at(answered, answered, self.processes[id].timing);
        if !is_silenced && !is_late {
            self.conclude(id, index, Ending::Closed);
            return !is_routine;
        }
        let is_doubtful = attempt.may_be_merely_late(silent_at, now, self.processes[id].timing);
        if now < silent_at || is_doubtful {
            let given_up =
                self.processes[id].true_time(if now < silent_at { silent_at } else { now + SECOND_LOOK });
            self.await_feed(id, index, if is_silenced { given_up } else { given_up.min(arrives) });
            return false;
        }
        self.conclude(id, index, Ending::Failed(Cause::new("silent")));
        true
    }

    fn open(&mut self, id: usize, index: usize, replica: usize, now: Moment) -> bool {
        let (time, spec) = (self.now, &self.specs[index]);
        let is_forbidden = self.suffers(
            replica,
            time,
            |harm| matches!(*harm, Harm::Forbidden(feeds) if spec.is_among(feeds)),
        );
        let (timing, is_shared) = (self.processes[id].timing, self.script.shares_connections);
        let (there, back) = self.delays(replica, false);
        let back = back + self.lag(replica);
        let feed = self.feed(id, index);
        feed.delay = back;
        feed.attempt = feed.proof.open(feed.recheck_since, now, timing);
        let (attempt, connected_at, gone) = (feed.attempt, feed.connected_at, feed.gone);
        let reads_etcd = is_etcd_read_due(feed.read_etcd_at, is_shared, now, timing)
            && self.sabotage != Some(Sabotage::EtcdRead);
        if self.suffers_now(replica, &Harm::Outage) {
            self.conclude(id, index, Ending::Stumbled(Cause::new("connection refused")));
            return true;
        }

        let round_trip = there + back;
        // On a connection of its own, a watch follows the read.
        let before = if reads_etcd && !is_shared { round_trip } else { Duration::ZERO };
        let head_patience = attempt.unanswered_at(now, timing).since(now);
        let is_silenced = self.is_silenced(id, index, time);
        let is_read_lost = self.has_lost_etcd(replica, connected_at) || round_trip >= timing.etcd_patience();
        let (takes, ending) = if reads_etcd && is_read_lost {
            (timing.etcd_patience(), Some(Ending::Stumbled(Cause::new("no etcd"))))
        } else if round_trip >= head_patience {
            (before + head_patience, Some(Ending::Failed(Cause::new("silent"))))
        } else if is_forbidden.is_some() && !is_silenced {
            (before + round_trip, Some(Ending::Failed(Cause::refusal("403"))))
        } else if !is_silenced
            && (self.suffers_now(replica, &Harm::WatchesThrottled) || self.is_throttled(replica))
        {
            (before + round_trip, Some(Ending::Throttled(RETRY_AFTER)))
        } else if !is_silenced && gone.is_some() {
            (before + round_trip, Some(Ending::Gone))
        } else {
            (before + round_trip + attempt.window, None)
        };
        let feed = self.feed(id, index);
        (feed.opened, feed.answered, feed.ending) = (Some(time), time + before + round_trip, ending);
        if reads_etcd && !is_read_lost {
            feed.read_etcd_at = Some(now + round_trip);
        }
        self.await_feed(id, index, time + takes);
        false
    }

    fn conclude(&mut self, id: usize, index: usize, ending: Ending) {
        let (time, now, latency) = (self.now, self.processes[id].local(self.now), self.latency() / 10);
        let seen_until = self.seen_until(id, index);
        let feed = self.feed(id, index);
        // The server's timer and the replica's clock may differ by as much as the proof allows.
        let whole = feed
            .opened
            .filter(|_| matches!(ending, Ending::Closed))
            .map(|at| at + feed.attempt.window.mul_f64(1.02));
        feed.seen_until = seen_until.max(whole.unwrap_or_default().min(time));
        (feed.opened, feed.ending) = (None, None);
        match &ending {
            Ending::Gone => feed.relisted_at = time + feed.gone.take().unwrap_or_default(),
            Ending::Stumbled(_) => (feed.connected_at, feed.read_etcd_at) = (time, None),
            Ending::Failed(cause) if !cause.refused => (feed.connected_at, feed.read_etcd_at) = (time, None),
            _ => {}
        }
        let next = (time + feed.proof.conclude(feed.attempt, ending, now)).max(feed.relisted_at);
        self.await_feed(id, index, next + latency);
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
            let open: Vec<_> = self.processes[id]
                .feeds
                .iter()
                .filter(|(_, it)| it.opened.is_some())
                .map(|(&index, _)| index)
                .collect();
            open.into_iter()
                .for_each(|index| self.conclude(id, index, Ending::Stumbled(Cause::new("connection reset"))));
        }
    }
}
