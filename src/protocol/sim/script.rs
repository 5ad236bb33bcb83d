//! What a seed means: a ring, and the faults that befall it.

use std::time::Duration;

use fastrand::Rng;

use crate::protocol::{LeaseId, Shard, millis, secs};

/// True time, which no replica can read.
pub(super) type Time = Duration;

/// Stands for the namespaces that are in one shard under every count that the ring will have.
pub(super) type Slice = u16;

/// By then a new ring has settled, and faults may begin.
pub(super) const CALM_UNTIL: Time = secs(16);

pub(super) const STUCK: &str = "stuck watch";
pub(super) const SLOW_ALONE: &str = "slow alone";

/// Which feeds a fault strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Feeds {
    All,
    Essential,
    Auxiliary,
    /// Those of one listed namespace.
    OfShard(Shard),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Harm {
    /// Watches opened meanwhile get 403.
    Forbidden(Feeds),
    /// Watches open meanwhile never end.
    Stuck(Feeds),
    /// The watches open at the start never end; new ones work.
    OpenWatchesStuck,
    /// The same, for the watch of the Leases too.
    ConnectionsLost,
    /// Nothing gets through.
    Partition,
    /// Every request fails at once, and open watches break.
    Outage,
    /// Lease requests are lost, delayed, or applied and not answered.
    BadNetwork,
    /// Every request arrives late, and every answer.
    Slow {
        request: Duration,
        reply: Duration,
    },
    /// Watches bring everything this much later, but not so late that they count as silent.
    Lag(Duration),
    /// Every write waits for an admission webhook that hangs.
    Webhook(Duration),
    /// Reconcilers' writes need this long.
    LongWrites(Duration),
    /// Three requests in ten get 429. Without jitter, all do.
    Throttled,
    /// Every watch gets 404.
    NotFound,
    /// Every watch gets 429.
    WatchesThrottled,
    /// The ring asks every feed for a fresh proof, as it does when a shard is warmed.
    Recheck,
    /// Every feed's version is too old, once.
    Gone {
        list_takes: Duration,
    },
    /// Connections from before lead to a server that ends watches on time and can do nothing else.
    EtcdLost,
    /// The reconcilers' writes get 503.
    WritesFail,
    /// It lacks the right to watch Leases.
    LeasesUnwatchable,
    /// A LIST of the Leases is up to a second old.
    OldLists,
    /// etcd goes back by this much.
    Restore(Duration),
    /// A second process runs under the same identity.
    Twin,
    /// A further replica runs unsharded what the others run sharded.
    Rival,
    Pause,
    /// Killed, and started again at the end.
    Crash,
    /// Sent SIGTERM, and started again at the end.
    Restart,
    /// Each replica is sent SIGTERM and replaced, as soon as the replacements so far are ready.
    Rollout,
    Drain,
    Delete(LeaseId),
}

#[derive(Clone, Debug)]
pub(super) struct Fault {
    pub(super) harm: Harm,
    /// `None` for every replica.
    pub(super) victim: Option<usize>,
    pub(super) from: Time,
    pub(super) until: Time,
}

/// What must hold besides the rule of one writer, and that the ring settles in the end.
#[derive(Clone, Copy, Debug)]
pub(super) struct Promise {
    /// The row of the figures that this run counts towards.
    pub(super) name: &'static str,
    /// No shard goes unserved for longer, from first to last.
    pub(super) longest_gap: Option<Duration>,
    /// Every shard is served this soon after the last fault ends.
    pub(super) after_repair: Duration,
    /// No shard changes holder.
    pub(super) stays_put: bool,
    /// While the faults last, no shard moves without need.
    pub(super) moves_sparingly: bool,
    /// The shards that the first fault does not strike are served throughout.
    pub(super) spares_the_rest: bool,
    /// No replica but the victim lists between the fault and the service of its shards.
    pub(super) lists_nothing: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Script {
    /// Latencies, clocks and the replicas' starts are drawn at random. Otherwise they are fixed.
    pub(super) has_jitter: bool,
    pub(super) replicas: usize,
    pub(super) shards: u16,
    pub(super) is_listed: bool,
    /// Each process has an identity of its own, as the pods of a Deployment do.
    pub(super) renames: bool,
    /// The server speaks HTTP/2.
    pub(super) shares_connections: bool,
    pub(super) period: Duration,
    /// By replica, how much shorter its own is.
    pub(super) shorter_periods: Vec<Duration>,
    /// Permits are those of `run`, and not those of the library.
    pub(super) on_demand: bool,
    /// How often users change objects, if they do.
    pub(super) changes_every: Option<Duration>,
    /// The shard count that all but the first processes ask for.
    pub(super) new_count: Option<u16>,
    pub(super) list_takes: Duration,
    /// By replica, how many standbys it wants a shard to have.
    pub(super) standbys: Vec<u8>,
    /// Replicas are in this many zones, in turn. They do not know theirs if it is zero.
    pub(super) zones: usize,
    /// A crashed replica starts again in the same pod, and can tell that its former process has ended.
    pub(super) has_state_dir: bool,
    pub(super) faults: Vec<Fault>,
    pub(super) promise: Promise,
}

pub(super) fn between(rng: &mut Rng, shortest_ms: u64, longest_ms: u64) -> Duration {
    millis(rng.u64(shortest_ms..=longest_ms))
}

impl Script {
    /// A ring in cluster scope, with no standbys, no faults and no jitter.
    pub(super) fn plain(replicas: usize, shards: u16, period: Duration) -> Self {
        Self {
            has_jitter: false,
            replicas,
            shards,
            is_listed: false,
            renames: false,
            shares_connections: true,
            period,
            shorter_periods: Vec::new(),
            on_demand: false,
            changes_every: None,
            new_count: None,
            list_takes: millis(100),
            standbys: Vec::new(),
            zones: 0,
            has_state_dir: false,
            faults: Vec::new(),
            promise: Promise {
                name: "",
                longest_gap: None,
                after_repair: period,
                stays_put: false,
                moves_sparingly: false,
                spares_the_rest: false,
                lists_nothing: false,
            },
        }
    }

    pub(super) fn new(rng: &mut Rng) -> Self {
        let period = secs([15, 15, 15, 15, 15, 12, 20, 60][rng.usize(..8)]);
        let plain = Self::plain(
            [3, rng.usize(1..=7)][rng.usize(..2)],
            [1, 12, rng.u16(2..=8), rng.u16(2..=8)][rng.usize(..4)],
            period,
        );
        let (is_listed, shares_connections, list_takes) = (rng.bool(), rng.bool(), between(rng, 10, 400));
        let mut script = Self { has_jitter: true, is_listed, shares_connections, list_takes, ..plain };
        (script.on_demand, script.changes_every) = (rng.bool(), rng.bool().then(|| between(rng, 200, 1500)));
        match rng.u8(..18) {
            16 => script.writes_fail(rng),
            17 => script.etcd_is_restored(rng),
            0..4 => script.one_replica_fails(rng),
            4 => script.two_replicas_go_deaf(rng),
            5 | 6 => script.every_replica_fails(rng),
            7 => script.rolling_update(rng),
            8..11 => script.storm(rng),
            11 | 12 => script.every_replica_is_slow(rng),
            13 => script.one_replica_is_slow(rng),
            14 => script.server_is_damaged(rng),
            _ if rng.u8(..4) == 0 => script.lease_of_a_long_permit_is_deleted(rng),
            _ => script.slow_storm(rng),
        }
        script
    }

    /// Whether the ring is that of `run` at its defaults, and has changes to serve.
    pub(super) fn is_quick(&self) -> bool {
        let has_standbys = !self.standbys.is_empty() && !self.standbys.contains(&0);
        self.on_demand && self.changes_every.is_some() && has_standbys && self.replicas > 1
    }

    /// Such a ring is held to the headline bound, counted from the first change after the fault.
    pub(super) fn tighten(&mut self) {
        let is_covered = matches!(&self.faults[..], [Fault { victim: Some(_), harm, .. }]
            if matches!(harm, Harm::Crash | Harm::Pause | Harm::Partition | Harm::Stuck(Feeds::All | Feeds::Essential)));
        if let Some(every) = self.changes_every.filter(|_| is_covered && self.is_quick()) {
            self.promise.longest_gap = Some(every + secs(3));
        }
    }

    /// Namespaces that agree modulo this are in one shard under every count of the run.
    pub(super) fn slices(&self) -> u16 {
        (1..).map(|it| it * self.shards).find(|it| it.is_multiple_of(self.new_count.unwrap_or(1))).unwrap()
    }

    fn writes_fail(&mut self, rng: &mut Rng) {
        (self.replicas, self.changes_every) = (self.replicas.max(2), Some(between(rng, 200, 1500)));
        let victim = rng.bool().then(|| rng.usize(..self.replicas));
        self.add(Harm::WritesFail, victim, CALM_UNTIL + between(rng, 0, 12_000), secs(30));
        self.promise = match victim {
            Some(_) => Promise {
                name: "writes fail on one replica",
                longest_gap: Some(secs(8)),
                moves_sparingly: true,
                ..self.promise
            },
            None => Promise { name: "writes fail on every replica", stays_put: true, ..self.promise },
        };
    }

    fn etcd_is_restored(&mut self, rng: &mut Rng) {
        let (from, lasts) = (CALM_UNTIL + between(rng, 0, 30_000), between(rng, 2000, 20_000));
        // A replica that has never seen the later Leases cannot know of their permits.
        if lasts > self.period {
            self.add(Harm::Restart, Some(0), from - between(rng, 0, 10_000), secs(6));
        }
        self.add(Harm::Outage, None, from, lasts);
        self.add(Harm::Restore(between(rng, 2000, 30_000)), None, from + secs(1), Duration::ZERO);
        self.promise =
            Promise { name: "etcd restored", after_repair: self.period * 2 + secs(6), ..self.promise };
    }

    pub(super) fn repaired_at(&self) -> Time {
        self.faults.iter().map(|fault| fault.until).max().unwrap_or(CALM_UNTIL)
    }

    pub(super) fn first_repair(&self) -> Time {
        self.faults.iter().map(|fault| fault.until).min().unwrap_or(CALM_UNTIL)
    }

    pub(super) fn add(&mut self, harm: Harm, victim: Option<usize>, from: Time, lasts: Duration) {
        self.faults.push(Fault { harm, victim, from, until: from + lasts });
    }

    pub(super) fn some_feeds(&self, rng: &mut Rng) -> Feeds {
        match rng.u8(..4) {
            0 | 1 if self.is_listed => Feeds::OfShard(rng.u16(..self.shards)),
            0 => Feeds::Auxiliary,
            1 | 2 => Feeds::Essential,
            _ => Feeds::All,
        }
    }

    /// P1.
    fn one_replica_fails(&mut self, rng: &mut Rng) {
        let (victim, from, period) =
            (Some(rng.usize(..self.replicas)), CALM_UNTIL + between(rng, 0, 12_000), self.period);
        let mut lasts = between(rng, 1000, 40_000);
        let (name, harm, gap) = match rng.u8(..10) {
            9 => {
                // It strikes once, so the replica may rightly be back after its probation.
                lasts = lasts.min(period * 2);
                ("connections lost", Harm::ConnectionsLost, period)
            }
            0 => ("403 on one replica", Harm::Forbidden(self.some_feeds(rng)), secs(4)),
            1 => (STUCK, Harm::Stuck(self.some_feeds(rng)), period),
            2 => ("open watches stuck", Harm::OpenWatchesStuck, period / 4 + secs(3)),
            3 => ("partition", Harm::Partition, period),
            4 => ("pause", Harm::Pause, period),
            5 => {
                // A quick restart is the harder case: the new process wants its old share.
                lasts /= rng.u32(1..6);
                ("crash", Harm::Crash, period)
            }
            6 => {
                lasts += secs(5);
                ("SIGTERM", Harm::Restart, secs(1))
            }
            7 => {
                // It may have beaten just before it is cut off, and that permit is waited out.
                let later = between(rng, 1000, 6000);
                self.add(Harm::Partition, victim, from + later, lasts);
                (
                    "stuck watch, then partition",
                    Harm::Stuck(Feeds::All),
                    period.max(later + period * 4 / 5 + secs(1)),
                )
            }
            _ => {
                // The slowest LIST that the promise allows.
                self.list_takes = (period / 3 - secs(1)).min(secs(8));
                ("stuck watch, slow LIST", Harm::Stuck(Feeds::All), period)
            }
        };
        self.renames = rng.bool();
        let is_alone = self.replicas == 1;
        let stays_put = harm == Harm::OpenWatchesStuck;
        self.add(harm, victim, from + self.list_takes * 3, lasts);
        // A new process waits out its predecessor's Leases, and then lists.
        let after_repair = period + if is_alone { self.list_takes } else { Duration::ZERO };
        self.promise = Promise {
            name,
            longest_gap: (!is_alone).then_some(gap),
            stays_put,
            moves_sparingly: true,
            after_repair,
            ..self.promise
        };
    }

    /// P1, when the next in line may be no better than the holder and not know it yet.
    fn two_replicas_go_deaf(&mut self, rng: &mut Rng) {
        self.replicas = self.replicas.max(3);
        let (from, lasts) = (CALM_UNTIL + between(rng, 1200, 12_000), between(rng, 15_000, 40_000));
        for victim in 0..2 {
            self.add(Harm::Stuck(Feeds::All), Some(victim), from, lasts);
        }
        self.promise = Promise {
            name: "stuck watches on two replicas",
            // With listed namespaces the two may be each other's only witnesses.
            longest_gap: Some(self.period * if self.is_listed { 13 } else { 3 } / 3),
            moves_sparingly: !self.is_listed,
            ..self.promise
        };
    }

    /// P3.
    fn every_replica_fails(&mut self, rng: &mut Rng) {
        let (name, harm) = match rng.u8(..4) {
            0 => ("403 on every replica", Harm::Forbidden(self.some_feeds(rng))),
            1 => ("watches stuck on every replica", Harm::Stuck(self.some_feeds(rng))),
            2 => ("API outage", Harm::Outage),
            _ => ("API server unreachable", Harm::Partition),
        };
        // A watch whose witness is stuck too is found out only when its window is over.
        let lasts = between(rng, 1000, 40_000);
        let unnoticed =
            (self.period * if matches!(harm, Harm::Stuck(_)) { 7 } else { 1 } / 2).saturating_sub(lasts);
        self.add(harm, None, CALM_UNTIL + between(rng, 0, 12_000), lasts);
        self.promise = Promise {
            name,
            longest_gap: None,
            after_repair: secs(4) + unnoticed,
            stays_put: true,
            moves_sparingly: false,
            spares_the_rest: true,
            lists_nothing: false,
        };
    }

    /// A delay of up to `longest_ms` in all, and the harm that has it.
    fn some_delay(rng: &mut Rng, shortest_ms: u64, longest_ms: u64) -> (Duration, Harm) {
        let delay = between(rng, shortest_ms, longest_ms);
        let request = delay * rng.u32(..3) / 2;
        (delay, Harm::Slow { request, reply: delay - request })
    }

    /// P7.
    fn every_replica_is_slow(&mut self, rng: &mut Rng) {
        let (name, (delay, harm)) = match rng.u8(..5) {
            0 | 1 => ("slow for every replica", Self::some_delay(rng, 200, 3000)),
            2 => ("very slow for every replica", Self::some_delay(rng, 3000, 8000)),
            3 => {
                let hang = between(rng, 1000, 10_000);
                ("hanging webhook", (hang, Harm::Webhook(hang)))
            }
            _ => ("429 for every replica", (secs(4), Harm::Throttled)),
        };
        // A shorter spell could pass some replica by, which may then rightly take over.
        let shortest = delay + self.period / 5;
        let lasts = if rng.bool() { shortest + between(rng, 0, 20_000) } else { secs(40) + delay * 10 };
        self.add(harm, None, CALM_UNTIL + between(rng, 0, 12_000), lasts);
        self.promise =
            Promise { name, longest_gap: Some(delay * 6 + secs(6)), stays_put: true, ..self.promise };
    }

    /// P1: a replica that is slow alone counts as not serving. It takes it some round trips to say so, and to let go.
    fn one_replica_is_slow(&mut self, rng: &mut Rng) {
        self.replicas = self.replicas.max(2);
        let (delay, harm) = Self::some_delay(rng, 1100, 12_000);
        self.add(
            harm,
            Some(rng.usize(..self.replicas)),
            CALM_UNTIL + between(rng, 0, 12_000),
            between(rng, 20_000, 60_000),
        );
        self.promise = Promise {
            name: SLOW_ALONE,
            longest_gap: Some(self.period + delay * 3),
            moves_sparingly: true,
            ..self.promise
        };
    }

    fn server_is_damaged(&mut self, rng: &mut Rng) {
        let from = CALM_UNTIL + between(rng, 0, 12_000);
        if rng.bool() {
            self.add(Harm::EtcdLost, rng.bool().then(|| rng.usize(..self.replicas)), from, secs(40));
            self.promise =
                Promise { name: "API server without etcd", longest_gap: Some(self.period), ..self.promise };
        } else {
            let list_takes = between(rng, 100, 40_000);
            self.list_takes = list_takes.min(secs(3));
            // In listed scope a replica without shards has no feed that could get the 410.
            self.replicas = self.replicas.min(self.shards.into());
            self.add(Harm::Gone { list_takes }, None, from + secs(10), list_takes);
            let longest_gap = Some(list_takes + secs(3));
            self.promise =
                Promise { name: "410 for every replica", longest_gap, stays_put: true, ..self.promise };
        }
    }

    /// P2, when the holder cannot put the Lease back and has a long write under way.
    fn lease_of_a_long_permit_is_deleted(&mut self, rng: &mut Rng) {
        let at = CALM_UNTIL + between(rng, 0, 30_000);
        self.add(Harm::LongWrites(between(rng, 5000, 35_000)), None, CALM_UNTIL, secs(40));
        let victim = rng.usize(..self.replicas);
        self.add(Harm::Delete(LeaseId::Member(format!("r{victim}"))), None, at, Duration::ZERO);
        self.add(Harm::Partition, Some(victim), at, secs(30));
        self.promise =
            Promise { name: "Lease of a long permit deleted", after_repair: secs(60), ..self.promise };
    }

    /// P2 again, with long permits and late answers.
    fn slow_storm(&mut self, rng: &mut Rng) {
        self.storm(rng);
        for _ in 0..rng.usize(1..5) {
            let harm = match rng.u8(..6) {
                0 => Self::some_delay(rng, 200, 8000).1,
                1 => Harm::Webhook(between(rng, 1000, 10_000)),
                2 => Harm::Throttled,
                3 => Harm::Gone { list_takes: between(rng, 100, 10_000) },
                _ => Harm::LongWrites(between(rng, 5000, 35_000)),
            };
            let victim = rng.bool().then(|| rng.usize(..self.replicas));
            self.add(harm, victim, between(rng, 0, 50_000), between(rng, 1000, 40_000));
        }
        // Permits of a minute may have to run out twice, as in any storm.
        self.promise = Promise { name: "slow storm", after_repair: secs(120), ..self.promise };
    }

    fn rolling_update(&mut self, rng: &mut Rng) {
        self.replicas = self.replicas.max(2);
        self.renames = rng.bool();
        let mut from = CALM_UNTIL;
        for victim in 0..self.replicas {
            let lasts = between(rng, 5100, 7000);
            self.add(Harm::Restart, Some(victim), from, lasts);
            from += lasts + between(rng, 500, 5000);
        }
        self.promise = Promise { name: "rolling update", longest_gap: Some(secs(3)), ..self.promise };
    }

    /// P2: anything, in any overlap, from the first moment.
    fn storm(&mut self, rng: &mut Rng) {
        let mut deleted = Vec::new();
        if rng.u8(..4) == 0 {
            self.shorter_periods =
                (0..self.replicas).map(|_| secs(rng.u64(..=self.period.as_secs() - 5))).collect();
        }
        for _ in 0..rng.usize(2..14) {
            let one = Some(rng.usize(..self.replicas));
            let one_or_all = one.filter(|_| rng.u8(..4) > 0);
            let (harm, victim) = match rng.u8(..18) {
                13 => (Harm::WritesFail, one_or_all),
                14 => (Harm::LeasesUnwatchable, one_or_all),
                15 => (Harm::OldLists, one_or_all),
                16 => (Harm::Twin, one),
                17 => (Harm::Rival, one),
                0 => (Harm::Forbidden(self.some_feeds(rng)), one_or_all),
                1 => (Harm::Stuck(self.some_feeds(rng)), one_or_all),
                2 => (Harm::ConnectionsLost, one_or_all),
                3 | 4 => (Harm::Partition, one_or_all),
                5 => (Harm::Outage, None),
                6 | 7 => (Harm::BadNetwork, one_or_all),
                8 => (Harm::Pause, one),
                9 => (Harm::Crash, one),
                10 => (Harm::Restart, one),
                11 => (Harm::Drain, one),
                _ => {
                    let ids = [LeaseId::Config, LeaseId::Member("r1".into()), LeaseId::Member("r0".into())];
                    (Harm::Delete(ids[rng.usize(..3)].clone()), None)
                }
            };
            // The promise assumes that a Lease is not deleted twice in a row, nor all of them at once.
            if let Harm::Delete(id) = &harm {
                if deleted.contains(id) || deleted.len() == 2 {
                    continue;
                }
                deleted.push(id.clone());
            }
            self.add(harm, victim, between(rng, 0, 60_000), between(rng, 100, 25_000));
        }
        // A missing map and a missing member's Lease are waited for in turn. An outage adds its grace.
        self.promise = Promise { name: "storm", after_repair: self.period * 2 + secs(6), ..self.promise };
    }
}
