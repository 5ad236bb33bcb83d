//! The event loop: processes, the Leases, and the network between them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::process::{FeedSpec, Process};
use super::script::{Harm, Script, Time};
use super::store::Store;
use crate::protocol::{
    Change, Check, Holder, LeaseId, Location, Machine, Moment, Note, Orders, Outcome, Profile, RequestError,
    Shard, Snapshot, Timing, Write, millis, secs, shard_of,
};

/// A defence to take away, to show that the checks notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sabotage {
    CompareAndSwap,
    ValidityMargin,
    /// Faults are still published, but a renewal is as long as if the proof were new.
    ProofCondition,
    /// Every window that ends on time is proof.
    EtcdRead,
    /// Member Leases always say that the API server is quick.
    PublishedLatency,
    /// Member Leases never say that a shard's Lease may be stretched.
    Announcement,
    /// A successor reconciles as soon as it holds the Lease.
    CatchUp,
    /// No replica keeps any.
    Standbys,
    /// A restarted replica does not wait for the last write of its former process.
    WriteInDoubt,
}

pub(super) enum Event {
    Start {
        replica: usize,
    },
    FaultBegins(usize),
    FaultEnds(usize),
    /// A request reaches the server; `None` is a poll. It is answered after `answer_takes`, if ever.
    Arrive {
        process: usize,
        sent: Moment,
        write: Option<Write>,
        answer_takes: Option<Duration>,
    },
    To(usize, Input),
    /// Nothing happens, but the checks run.
    Look,
}

pub(super) enum Input {
    Wake,
    Polled(Moment, Result<Snapshot, RequestError>),
    Written(LeaseId, Moment, Result<Outcome, RequestError>),
    Terminate,
    /// The LIST of a shard that has joined a feed is in.
    Listed,
    Feed {
        index: usize,
        serial: u64,
    },
}

/// A shard was acquired by another process than its last holder.
pub(super) struct Moved {
    pub(super) shard: Shard,
    /// The last holder's replica, if there was one.
    pub(super) from: Option<usize>,
    pub(super) to: usize,
}

pub(super) struct World {
    pub(super) script: Script,
    pub(super) rng: Rng,
    pub(super) now: Time,
    pub(super) store: Store,
    pub(super) specs: Vec<FeedSpec>,
    pub(super) processes: Vec<Process>,
    pub(super) moves: Vec<Moved>,
    /// The replicas that have begun to list some shard since the judge last looked.
    pub(super) listers: Vec<usize>,
    /// By shard, the process that wrote last, and when.
    pub(super) last_writes: BTreeMap<Shard, (usize, Time)>,
    /// A shard that was reconciled before its last holder's writes were seen.
    pub(super) stale_view: Option<Shard>,
    /// Kept only when a failure is run again to be shown.
    pub(super) timeline: Option<Vec<(Time, String)>>,
    /// The process that last held each shard.
    last_holders: BTreeMap<Shard, usize>,
    pub(super) sabotage: Option<Sabotage>,
    is_changed: bool,
    events: BTreeMap<(Time, u64), Event>,
    serial: u64,
}

impl World {
    pub(super) fn new(seed: u64, sabotage: Option<Sabotage>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut script = Script::new(&mut rng);
        script.add_standbys(&mut Rng::with_seed(!seed));
        Self::of(script, rng, sabotage)
    }

    pub(super) fn of(script: Script, rng: Rng, sabotage: Option<Sabotage>) -> Self {
        let spec = |resource: &str, essential, only: Option<u16>| {
            let names = (0..).map(|number| format!("ns{number}"));
            let namespace =
                only.and_then(|shard| names.into_iter().find(|name| shard_of(name, script.shards) == shard));
            let check =
                Check { verb: Check::WATCH.into(), resource: resource.into(), namespace, ..Check::default() };
            FeedSpec { check: Arc::new(check), essential, only }
        };
        let places: Vec<_> =
            if script.is_listed { (0..script.shards).map(Some).collect() } else { vec![None] };
        let specs = places
            .into_iter()
            .flat_map(|only| [spec("pods", true, only), spec("events", false, only)])
            .collect();
        let mut store = Store::default();
        store.ignores_versions = sabotage == Some(Sabotage::CompareAndSwap);

        let (processes, last_holders, events) = Default::default();
        let now = Time::ZERO;
        let mut world = Self {
            script,
            rng,
            now,
            store,
            specs,
            processes,
            moves: Vec::new(),
            listers: Vec::new(),
            last_writes: BTreeMap::new(),
            stale_view: None,
            timeline: None,
            last_holders,
            sabotage,
            is_changed: false,
            events,
            serial: 0,
        };
        for replica in 0..world.script.replicas {
            let at =
                millis(if world.script.has_jitter { world.rng.u64(..3000) } else { 700 * replica as u64 });
            world.schedule(at, Event::Start { replica });
        }
        for (index, fault) in world.script.faults.clone().into_iter().enumerate() {
            world.schedule(fault.from, Event::FaultBegins(index));
            world.schedule(fault.until, Event::FaultEnds(index));
        }
        world
    }

    pub(super) fn schedule(&mut self, at: Time, event: Event) -> u64 {
        self.serial += 1;
        self.events.insert((at.max(self.now), self.serial), event);
        self.serial
    }

    pub(super) fn next_serial(&self) -> u64 {
        self.serial + 1
    }

    pub(super) fn say(&mut self, line: impl FnOnce() -> String) {
        if let Some(timeline) = &mut self.timeline {
            timeline.push((self.now, line()));
        }
    }

    pub(super) fn told(&self) -> String {
        let lines =
            self.timeline.iter().flatten().map(|(at, line)| format!("{:8.3}  {line}", at.as_secs_f64()));
        lines.collect::<Vec<_>>().join("\n")
    }

    /// The end of a fault of this kind that `replica` has at some time from `since` to now.
    pub(super) fn suffers(
        &self,
        replica: usize,
        since: Time,
        is_kind: impl Fn(&Harm) -> bool,
    ) -> Option<Time> {
        let mine =
            self.script.faults.iter().filter(|fault| fault.victim.is_none_or(|victim| victim == replica));
        mine.filter(|fault| fault.from <= self.now && since < fault.until && is_kind(&fault.harm))
            .map(|it| it.until)
            .max()
    }

    pub(super) fn suffers_now(&self, replica: usize, harm: &Harm) -> bool {
        self.suffers(replica, self.now, |other| other == harm).is_some()
    }

    /// What `replica` suffers now.
    pub(super) fn harms(&self, replica: usize) -> impl Iterator<Item = &Harm> {
        let mine =
            self.script.faults.iter().filter(move |it| it.victim.is_none_or(|victim| victim == replica));
        mine.filter(|fault| (fault.from..fault.until).contains(&self.now)).map(|fault| &fault.harm)
    }

    /// Whether a connection made at `connected_at` leads to an API server that has lost etcd.
    pub(super) fn has_lost_etcd(&self, replica: usize, connected_at: Time) -> bool {
        let mut faults =
            self.script.faults.iter().filter(|it| it.victim.is_none_or(|victim| victim == replica));
        faults.any(|it| {
            it.harm == Harm::EtcdLost && connected_at < it.from && (it.from..it.until).contains(&self.now)
        })
    }

    /// Runs up to and including the next event that can change a gate, a feed or a holder.
    pub(super) fn advance(&mut self) {
        self.is_changed = false;
        while !self.is_changed {
            self.run_next_event();
        }
    }

    fn run_next_event(&mut self) {
        let ((at, _), event) = self.events.pop_first().expect("a live process always has a timer");
        self.now = at;
        self.is_changed = !matches!(
            event,
            Event::Arrive { .. } | Event::To(_, Input::Wake | Input::Polled(..) | Input::Written(..))
        );
        match event {
            Event::Start { replica } => self.start(replica),
            Event::FaultBegins(index) => self.strike(index),
            Event::FaultEnds(index) => {
                let fault = self.script.faults[index].clone();
                self.say(|| format!("ENDS   {:?} of {:?}", fault.harm, fault.victim));
                match (fault.harm, fault.victim) {
                    (Harm::Crash | Harm::Restart, Some(replica)) => self.start(replica),
                    (Harm::Drain, Some(replica)) => self.store.set_draining(&format!("r{replica}"), false),
                    _ => {}
                }
            }
            Event::Arrive { process, sent, write, answer_takes } => {
                let answer = match write {
                    Some(write) => Input::Written(write.id.clone(), sent, Ok(self.apply(process, write))),
                    None => Input::Polled(sent, Ok(self.store.leases.clone())),
                };
                answer_takes.map(|takes| self.schedule(at + takes, Event::To(process, answer)));
            }
            Event::To(process, input) => self.deliver(process, input),
            Event::Look if self.suffers_now(0, &Harm::Rollout) => self.roll_on(),
            Event::Look => {}
        }
    }

    /// Replaces the next of the first processes, if every other is ready.
    fn roll_on(&mut self) {
        let is_ready = |it: &Process| {
            let summary = it.machine.summary(it.local(self.now));
            !summary.arriving && !summary.leaving
        };
        let next = self.processes.iter().take(self.script.replicas).position(|it| it.is_alive);
        if let Some(id) = next.filter(|_| self.processes.iter().filter(|it| it.is_alive).all(is_ready)) {
            self.deliver(id, Input::Terminate);
            self.start_beside(self.processes[id].replica);
        }
    }

    fn strike(&mut self, index: usize) {
        let fault = self.script.faults[index].clone();
        self.say(|| format!("BEGINS {:?} of {:?}", fault.harm, fault.victim));
        let victim = self.processes.iter().position(|it| it.is_alive && Some(it.replica) == fault.victim);
        match (fault.harm, victim) {
            (Harm::Crash, Some(process)) => self.end(process),
            (Harm::Restart, Some(process)) => self.deliver(process, Input::Terminate),
            (Harm::Drain, _) => self.store.set_draining(&format!("r{}", fault.victim.unwrap_or(0)), true),
            (Harm::Delete(id), _) => self.store.delete(&id),
            (Harm::Outage, _) => self.break_watches(),
            (Harm::Recheck, _) => (0..self.processes.len()).for_each(|id| self.direct_feeds(id)),
            (Harm::Gone { .. }, _) => self.compact(fault.victim),
            _ => {}
        }
    }

    fn start(&mut self, replica: usize) {
        if let Some(earlier) = self.processes.iter().position(|it| it.is_alive && it.replica == replica) {
            self.end(earlier);
        }
        self.start_beside(replica);
    }

    fn start_beside(&mut self, replica: usize) {
        let mut timing = Timing::new(self.script.period);
        if self.sabotage == Some(Sabotage::ValidityMargin) {
            timing.margin = Duration::ZERO;
        }
        let clock = match self.script.has_jitter {
            // Far worse than any real clock.
            true => (0.985 + self.rng.f64() * 0.03, secs(self.rng.u64(100..100_000))),
            false => (1.0, secs(100)),
        };
        let mut namespaces: Vec<_> =
            self.specs.iter().filter_map(|spec| spec.check.namespace.clone()).collect();
        namespaces.dedup();
        let id = self.processes.len();
        let holder: Holder =
            if self.script.renames { format!("r{replica}-{id}_{id}") } else { format!("r{replica}_{id}") }
                .into();
        let now = Moment(self.now.mul_f64(clock.0) + clock.1);
        let standbys =
            self.script.standbys.get(replica).filter(|_| self.sabotage != Some(Sabotage::Standbys));
        let zone = replica.checked_rem(self.script.zones).map(|zone| zone.to_string());
        let (standbys, location) = (standbys.copied().unwrap_or(0), Location { zone, node: None });
        let profile = Profile { namespaces, standbys, location, ..Profile::default() };
        let mut machine = Machine::new(Arc::clone(&holder), profile, self.script.shards, timing, now);
        let former = self.processes.iter().rfind(|it| it.replica == replica);
        if let Some(former) = former.filter(|_| self.script.has_state_dir && !self.script.renames) {
            let in_doubt =
                former.in_doubt_until.values().filter(|_| self.sabotage != Some(Sabotage::WriteInDoubt));
            let left = in_doubt.max().map(|&until| (until + timing.margin).since(former.local(self.now)));
            machine.follow(Arc::clone(&former.holder), now + left.unwrap_or_default());
        }
        let (feeds, orders, in_doubt_until, catch_ups, last_writes) = Default::default();
        self.processes.push(Process {
            replica,
            holder,
            catch_ups,
            last_writes,
            machine,
            timing,
            clock,
            is_alive: true,
            wake_at: self.now,
            feeds,
            orders,
            in_doubt_until,
            connected_at: self.now,
            long_write: None,
        });
        self.deliver(id, Input::Wake);
    }

    fn end(&mut self, id: usize) {
        let process = &mut self.processes[id];
        process.is_alive = false;
        process.take_orders(Orders::default(), process.local(self.now), true);
    }

    fn apply(&mut self, id: usize, mut write: Write) -> Outcome {
        match (&mut write.change, self.sabotage) {
            (Change::Member(record), Some(Sabotage::PublishedLatency)) => {
                Arc::make_mut(record).latency = Default::default()
            }
            (Change::Member(record), Some(Sabotage::Announcement)) => {
                Arc::make_mut(record).duration = self.script.period
            }
            _ => {}
        }
        let outcome = self.store.apply(&write);
        let replica = self.processes[id].replica;
        self.say(|| format!("r{replica}_{id}    {}", super::describe_write(&write, &outcome)));
        if let (&LeaseId::Shard(shard), Change::Shard(record), Outcome::Written(_)) =
            (&write.id, &write.change, &outcome)
            && record.holder.is_some()
            && let last = self.last_holders.insert(shard, id)
            && last != Some(id)
        {
            let replica = |id: usize| self.processes[id].replica;
            self.moves.push(Moved { shard, from: last.map(replica), to: replica(id) });
            self.is_changed = true;
        }
        outcome
    }

    fn deliver(&mut self, id: usize, input: Input) {
        let (replica, now) = (self.processes[id].replica, self.processes[id].local(self.now));
        if !self.processes[id].is_alive {
            return;
        }
        if let Some(wakes) = self.suffers(replica, self.now, |harm| *harm == Harm::Pause) {
            let wakes = wakes + self.latency();
            self.schedule(wakes, Event::To(id, input));
            return;
        }
        let process = &mut self.processes[id];
        if let Input::Polled(_, Err(_)) | Input::Written(.., Err(_)) = input {
            process.connected_at = self.now;
        }
        match input {
            Input::Wake if self.now < process.wake_at => return,
            Input::Wake | Input::Listed => {}
            Input::Polled(sent, snapshot) => process.machine.polled(sent, snapshot, now),
            Input::Written(lease, sent, outcome) => process.machine.written(&lease, sent, outcome, now),
            Input::Terminate => process.machine.leave(now),
            Input::Feed { index, serial } if self.drive_feed(id, index, serial) => {}
            Input::Feed { .. } => return,
        }
        self.step(id);
    }

    fn step(&mut self, id: usize) {
        self.reconcile(id);
        // In a storm, a gate may shut on a write that then goes unanswered.
        let leaves_a_write = self.script.promise.name.ends_with("storm") && self.rng.bool();
        let long_write = self.harms(self.processes[id].replica).find_map(|harm| match *harm {
            Harm::LongWrites(span) => Some(span),
            _ => None,
        });
        let process = &mut self.processes[id];
        process.long_write = long_write;
        let (replica, now) = (process.replica, process.local(self.now));
        let mut health = process.health(&self.specs, self.now);
        if self.sabotage == Some(Sabotage::ProofCondition) {
            health
                .shards
                .values_mut()
                .flat_map(|it| &mut it.reports)
                .for_each(|report| report.proven_until = now);
        }
        let step = process.machine.step(&health, now);
        let is_new = step.orders != process.orders;
        self.is_changed |= is_new;
        process.timing = process.machine.timing();
        process.take_orders(step.orders, now, leaves_a_write);
        process.send_long_writes(now);
        let wake_at = process.true_time(step.wake_at);
        if process.wake_at <= self.now || wake_at < process.wake_at {
            process.wake_at = wake_at;
            self.schedule(wake_at, Event::To(id, Input::Wake));
        }

        for note in step.notes {
            self.say(|| format!("r{replica}_{id}  {}", super::describe(&note)));
            if let Note::Acquired { shard, catch_up, .. } = note {
                self.processes[id].catch_ups.insert(shard, catch_up);
            }
        }
        if is_new || self.processes[id].feeds.is_empty() {
            self.direct_feeds(id);
        }
        if is_new {
            self.reconcile(id);
        }
        step.poll.into_iter().for_each(|wait| self.send(id, None, wait));
        step.writes.into_iter().for_each(|(write, wait)| self.send(id, Some(write), wait));
        if self.processes[id].machine.has_left() {
            self.processes[id].is_alive = false;
        }
    }
}
