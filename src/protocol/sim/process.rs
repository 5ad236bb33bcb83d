//! One simulated process: the production machine and chains, on a clock of its own, with stand-ins
//! for the drivers around them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::script::{Feeds, Time};
use crate::protocol::{
    Attempt, CatchUp, Cause, Chain, Check, Ending, FeedId, Health, Holder, Machine, Moment, Orders, Reach,
    Report, Revision, Shard, ShardHealth, Sighting, Testimony, Timing, millis,
};

/// The API server can store a write this long after its deadline.
pub(super) const OVERRUN: Duration = millis(100);

/// One of the feeds that every replica has.
#[derive(Clone)]
pub(super) struct FeedSpec {
    pub(super) check: Arc<Check>,
    pub(super) id: FeedId,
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
    pub(super) is_accepted: bool,
}

#[derive(Clone, Copy)]
pub(super) struct LeaseWatch {
    pub(super) serial: u64,
    pub(super) opened: Time,
    /// The last revision that has been sent on it, and when that arrives.
    pub(super) sent: Revision,
    pub(super) busy_until: Time,
    pub(super) is_refused: bool,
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
    pub(super) written: CatchUp,
    /// The shard count that it goes by.
    pub(super) count: u16,
    /// It runs unsharded what the others run sharded.
    pub(super) is_rival: bool,
    pub(super) lease_watch: Option<LeaseWatch>,
    /// By index into the world's specs.
    pub(super) sightings: BTreeMap<usize, Sighting>,
    pub(super) testimony: Testimony,
    /// The shards with a change to serve, and whether a write waits for a permit.
    pub(super) has_work: BTreeSet<Shard>,
    pub(super) is_writing: bool,
    /// The shards in which its writes have failed.
    pub(super) refused: BTreeSet<Shard>,
    pub(super) is_arriving: bool,
    /// It has met a failure or slowness, and had done so at its last bid.
    pub(super) has_suffered: bool,
    pub(super) has_bid_wittingly: bool,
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
        (self
            .orders
            .shards
            .get(&shard)
            .filter(|it| it.valid_until.is_some())
            .map(|it| it.permit_until + OVERRUN))
        .max(self.in_doubt_until.get(&shard).copied())
        .is_some_and(|until| self.local(time) < until)
    }

    /// Shuts the gates that `orders` no longer open. If `leaves_a_write`, each had one in flight.
    pub(super) fn take_orders(&mut self, orders: Orders, now: Moment, leaves_a_write: bool) {
        for (&shard, order) in self.orders.shards.iter().filter(|_| leaves_a_write) {
            if let (Some(_), None) =
                (order.valid_until, orders.shards.get(&shard).and_then(|it| it.valid_until))
            {
                let until = self.in_doubt_until.entry(shard).or_default();
                *until = order.permit_until.min(now + self.timing.write_deadline()).max(*until);
            }
        }
        self.orders = orders;
    }

    pub(super) fn write_span(&self) -> Duration {
        self.long_write
            .unwrap_or_default()
            .max(millis(850) + self.timing.likely_write() + self.timing.latency.read() * 2)
    }

    pub(super) fn health(&self, specs: &[FeedSpec], writes_fail: bool, time: Time) -> Health {
        let now = self.local(time);
        let shard_health = |shard: Shard| {
            let quiet_from =
                self.in_doubt_until.get(&shard).map(|&until| until + OVERRUN).unwrap_or_default();
            ShardHealth {
                quiet_from: self.open_until(shard).is_none().then_some(quiet_from),
                ..ShardHealth::default()
            }
        };
        let write = |check: &Arc<Check>| Report {
            attempted: Some(now),
            failure: writes_fail.then(|| Cause::new("503")),
            ..Report::new(Arc::clone(check), now)
        };
        let probes = self.orders.probes.iter().filter(|(check, since)| check.is_outgoing() && **since < now);
        let mut health = Health {
            shards: self.orders.shards.keys().map(|&shard| (shard, shard_health(shard))).collect(),
            probes: probes.map(|(check, _)| (Arc::clone(check), write(check))).collect(),
            write_span: self.write_span(),
            is_writing: self.is_writing,
            written: self.written.told(now),
            sightings: self
                .sightings
                .values()
                .filter(|it| now.since(it.at) < self.timing.period)
                .copied()
                .collect(),
            ..Health::default()
        };
        for &index in self.feeds.keys() {
            let spec = &specs[index];
            let report = |shard| self.report(index, spec, shard, time);
            health.add_feed(&self.orders, Reach::sharded(spec.only), &spec.check, report);
        }
        for &shard in self.refused.iter().filter(|_| writes_fail) {
            let check = Arc::new(Check { verb: "patch".into(), resource: "pods".into(), ..Check::default() });
            health.add_to_shards(Reach::sharded(Some(shard)), |_| write(&check));
        }
        health
    }
}
