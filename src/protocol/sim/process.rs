//! One simulated process: the production machine and chains, on a clock of its own, with stand-ins
//! for the drivers around them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::script::{Feeds, Time};
use crate::protocol::{
    Attempt, CatchUp, Chain, Check, Ending, Health, Holder, Machine, Moment, Orders, Report, Shard,
    ShardHealth, Timing,
};

/// One of the feeds that every replica has.
#[derive(Clone)]
pub(super) struct FeedSpec {
    pub(super) check: Arc<Check>,
    pub(super) essential: bool,
    /// The shard of its namespace; `None` in cluster scope.
    pub(super) only: Option<Shard>,
}

impl FeedSpec {
    pub(super) fn covers(&self, shard: Shard) -> bool {
        self.only.is_none_or(|only| only == shard)
    }

    pub(super) fn is_among(&self, feeds: Feeds) -> bool {
        match feeds {
            Feeds::All => true,
            Feeds::Essential => self.essential,
            Feeds::Auxiliary => !self.essential,
            Feeds::OfShard(shard) => self.only == Some(shard),
        }
    }
}

pub(super) struct Feed {
    pub(super) chain: Chain,
    /// The watch that is being read, and the one that was opened early.
    pub(super) watch: Option<Watch>,
    pub(super) follower: Option<Watch>,
    /// Tells the event that this feed waits for from earlier ones.
    pub(super) awaits: u64,
    /// When the LIST under way, from which its chain is to start, will be in.
    pub(super) listed_at: Option<Time>,
    /// When each shard's LIST is in.
    pub(super) loaded_at: BTreeMap<Shard, Time>,
    /// When its connection was made, and when that last read etcd.
    pub(super) connected_at: Time,
    pub(super) read_etcd_at: Option<Moment>,
    /// Its next watch gets 410, and then its LIST takes this long.
    pub(super) gone: Option<Duration>,
    /// Up to when its earlier watches have brought every event.
    pub(super) seen_until: Time,
}

#[derive(Clone)]
pub(super) struct Watch {
    pub(super) attempt: Attempt,
    pub(super) opened: Time,
    /// When it was sent, which may be after a read of etcd, and when its head comes.
    pub(super) sent: Time,
    pub(super) answered: Time,
    /// When and how it will end, unless a later fault strikes it. `None` is a clean end.
    pub(super) ends_at: Time,
    pub(super) ending: Option<Ending>,
    /// How long an event takes to come on it.
    pub(super) delay: Duration,
}

pub(super) struct Process {
    pub(super) replica: usize,
    pub(super) holder: Holder,
    pub(super) machine: Machine,
    pub(super) timing: Timing,
    /// How fast its clock runs, and what it read at the true time zero.
    pub(super) clock: (f64, Duration),
    pub(super) is_alive: bool,
    pub(super) wake_at: Time,
    /// By index into the world's specs.
    pub(super) feeds: BTreeMap<usize, Feed>,
    pub(super) orders: Orders,
    /// The deadline of a long write, or of one that was in flight when the shard's gate shut.
    pub(super) in_doubt_until: BTreeMap<Shard, Moment>,
    /// When the connections of its Lease requests were made.
    pub(super) connected_at: Time,
    /// The span that its writes need, if that is longer than usual.
    pub(super) long_write: Option<Duration>,
    pub(super) catch_ups: BTreeMap<Shard, Arc<CatchUp>>,
    /// The revision of its last write in each shard.
    pub(super) last_writes: BTreeMap<Shard, u64>,
}

impl Process {
    pub(super) fn report(&self, index: usize, spec: &FeedSpec, shard: Option<Shard>, time: Time) -> Report {
        let feed = &self.feeds[&index];
        let loaded = shard.is_none_or(|shard| feed.loaded_at.get(&shard).is_some_and(|&at| at <= time));
        Report { loaded, ..feed.chain.report(&spec.check, spec.essential, self.local(time)) }
    }

    pub(super) fn local(&self, time: Time) -> Moment {
        Moment(time.mul_f64(self.clock.0) + self.clock.1)
    }

    /// The first true time at which its clock reads `moment`.
    pub(super) fn true_time(&self, moment: Moment) -> Time {
        moment.0.saturating_sub(self.clock.1).div_f64(self.clock.0) + Duration::from_micros(1)
    }

    pub(super) fn open_until(&self, shard: Shard) -> Option<Moment> {
        self.orders.shards.get(&shard)?.valid_until
    }

    /// Whether a write of this process to `shard` could be applied now.
    pub(super) fn may_write(&self, shard: Shard, time: Time) -> bool {
        self.open_until(shard)
            .max(self.in_doubt_until.get(&shard).copied())
            .is_some_and(|until| self.local(time) < until)
    }

    /// Shuts the gates that `orders` no longer open. If `leaves_a_write`, each had one in flight.
    pub(super) fn take_orders(&mut self, orders: Orders, now: Moment, leaves_a_write: bool) {
        for (&shard, order) in self.orders.shards.iter().filter(|_| leaves_a_write) {
            if let (Some(valid_until), None) =
                (order.valid_until, orders.shards.get(&shard).and_then(|it| it.valid_until))
            {
                let until = self.in_doubt_until.entry(shard).or_default();
                *until = valid_until.min(now + self.timing.write_deadline()).max(*until);
            }
        }
        self.orders = orders;
    }

    /// One after another in each shard, as soon as the tenure covers it.
    pub(super) fn send_long_writes(&mut self, now: Moment) {
        for (&shard, order) in &self.orders.shards {
            if let Some(span) =
                self.wanted_cover(shard, now).filter(|&span| order.valid_until >= Some(now + span))
            {
                self.in_doubt_until.insert(shard, now + span);
            }
        }
    }

    fn wanted_cover(&self, shard: Shard, now: Moment) -> Option<Duration> {
        self.long_write
            .filter(|_| self.open_until(shard) > Some(now) && self.in_doubt_until.get(&shard) < Some(&now))
    }

    pub(super) fn health(&self, specs: &[FeedSpec], time: Time) -> Health {
        let shard_health = |shard: Shard| {
            let quiet_from =
                self.in_doubt_until.get(&shard).map(|&until| until + self.timing.margin).unwrap_or_default();
            let written = self.last_writes.get(&shard).map(|&revision| {
                ("pods".to_owned(), crate::protocol::LastWrite { revision, unknown: revision == 0 })
            });
            ShardHealth {
                last_writes: self.open_until(shard).is_none().then(|| written.into_iter().collect()),
                reports: Vec::new(),
                quiet_from: self.open_until(shard).is_none().then_some(quiet_from),
                wanted_cover: self.wanted_cover(shard, self.local(time)),
                needs_to_finish: false,
            }
        };
        let shards = self.orders.shards.keys().map(|&shard| (shard, shard_health(shard))).collect();
        let mut health = Health { shards, ..Health::default() };
        for &index in self.feeds.keys() {
            let spec = &specs[index];
            health.add_feed(&self.orders, crate::protocol::Reach::sharded(spec.only), &spec.check, |shard| {
                self.report(index, spec, shard, time)
            });
        }
        health
    }
}
