//! The event loop: processes, the Leases, and the network between them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::process::{FeedSpec, OVERRUN, Process};
use super::script::{Harm, Script, Slice, Time};
use super::store::Store;
use crate::protocol::{
    Check, Holder, LeaseId, Location, Machine, Moment, Note, Orders, Permits, Profile, Record, RequestError,
    Revision, SHORT_PERMIT, Shard, Snapshot, Stored, Timing, Write, millis, secs, shard_of,
};

/// A defence to take away, to show that the checks notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sabotage {
    /// No replica says which events it has seen.
    Witnesses,
    /// Member Leases always say that the API server is quick.
    PublishedLatency,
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
    /// A request reaches the server; `None` is a LIST. It is answered after `answer_takes`, if ever.
    Arrive {
        process: usize,
        sent: Moment,
        write: Option<Write>,
        answer_takes: Option<Duration>,
    },
    To(usize, Input),
    ChangeObjects,
    /// Nothing happens, but the checks run.
    Look,
}

pub(super) enum Input {
    Wake,
    LeasesListed(Moment, Result<Snapshot, RequestError>),
    Written(LeaseId, Moment, Result<Revision, RequestError>),
    /// On the watch with this serial number. `None` is its end.
    LeaseEvent(u64, Option<(LeaseId, Option<Stored>, Revision)>),
    /// The change that users made at this time reaches its feeds.
    Changed(Time),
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
    pub(super) at: Time,
    /// The new holder had itself met a failure or slowness when it bid.
    pub(super) is_witting: bool,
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
    /// When users have changed objects.
    pub(super) changes: Vec<Time>,
    /// The process that wrote last, and when.
    pub(super) last_writes: BTreeMap<Slice, (usize, Time)>,
    /// A shard that was reconciled before its last holder's writes were seen.
    pub(super) stale_view: Option<Shard>,
    /// Kept only when a failure is run again to be shown.
    pub(super) timeline: Option<Vec<(Time, String)>>,
    /// The process that last held each shard.
    last_holders: BTreeMap<Shard, usize>,
    /// By fault, the twin or the rival that it has started.
    intruders: BTreeMap<usize, usize>,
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
        script.tighten();
        Self::of(script, rng, sabotage)
    }

    pub(super) fn of(script: Script, rng: Rng, sabotage: Option<Sabotage>) -> Self {
        let spec = |resource: &str, essential, only: Option<u16>| {
            let names = (0..).map(|number| format!("ns{number}"));
            let namespace =
                only.and_then(|shard| names.into_iter().find(|name| shard_of(name, script.shards) == shard));
            let check =
                Check { verb: Check::WATCH.into(), resource: resource.into(), namespace, ..Check::default() };
            FeedSpec { id: check.feed_id(), check: Arc::new(check), essential, only }
        };
        let places: Vec<_> =
            if script.is_listed { (0..script.shards).map(Some).collect() } else { vec![None] };
        let specs = places
            .into_iter()
            .flat_map(|only| [spec("pods", true, only), spec("events", false, only)])
            .collect();
        let store = Store::default();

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
            changes: Vec::new(),
            last_writes: BTreeMap::new(),
            stale_view: None,
            timeline: None,
            last_holders,
            intruders: BTreeMap::new(),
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
        world.schedule(secs(5), Event::ChangeObjects);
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
        let revision = self.store.leases.revision;
        self.now = at;
        self.is_changed = !matches!(
            event,
            Event::Arrive { .. }
                | Event::To(
                    _,
                    Input::Wake | Input::LeasesListed(..) | Input::Written(..) | Input::LeaseEvent(..)
                )
        );
        match event {
            Event::Start { replica } => self.start(replica),
            Event::FaultBegins(index) => self.strike(index),
            Event::FaultEnds(index) => {
                let fault = self.script.faults[index].clone();
                self.say(|| format!("ENDS   {:?} of {:?}", fault.harm, fault.victim));
                match (fault.harm, fault.victim) {
                    (Harm::Crash | Harm::Restart, Some(replica)) => self.start(replica),
                    (Harm::Drain, Some(replica)) => {
                        self.store.set_draining(&format!("r{replica}"), false, at);
                        // A replica whose Lease was away puts it back as it was, and the administrator tries again.
                        let again = self.script.repaired_at() + self.script.period;
                        (at < again).then(|| self.schedule(again, Event::FaultEnds(index)));
                    }
                    (Harm::Twin | Harm::Rival, _) => self.deliver(self.intruders[&index], Input::Terminate),
                    _ => {}
                }
            }
            Event::Arrive { process, sent, write, answer_takes } => {
                let answer = match write {
                    Some(write) => Input::Written(write.id.clone(), sent, self.apply(process, write)),
                    None if self.suffers_now(self.processes[process].replica, &Harm::OldLists) => {
                        Input::LeasesListed(
                            sent,
                            Ok(self.store.as_of(at.saturating_sub(millis(self.rng.u64(..1000))))),
                        )
                    }
                    None => Input::LeasesListed(sent, Ok(self.store.leases.clone())),
                };
                answer_takes.map(|takes| self.schedule(at + takes, Event::To(process, answer)));
            }
            Event::To(process, input) => self.deliver(process, input),
            Event::Look if self.suffers_now(0, &Harm::Rollout) => self.roll_on(),
            Event::Look => {}
            Event::ChangeObjects => {
                if let Some(every) = self.script.changes_every {
                    self.change_objects();
                    self.schedule(at + every, Event::ChangeObjects);
                }
            }
        }
        if self.store.leases.revision != revision {
            self.tell_watches();
        }
    }

    /// Replaces the next of the first processes, if every other is ready.
    fn roll_on(&mut self) {
        let is_ready = |it: &Process| !it.is_arriving;
        let next = self.processes.iter().take(self.script.replicas).position(|it| it.is_alive);
        if let Some(id) = next.filter(|_| self.processes.iter().filter(|it| it.is_alive).all(is_ready)) {
            self.deliver(id, Input::Terminate);
            self.start_beside(self.processes[id].replica, false);
        }
    }

    fn strike(&mut self, index: usize) {
        let fault = self.script.faults[index].clone();
        self.say(|| format!("BEGINS {:?} of {:?}", fault.harm, fault.victim));
        match (fault.harm, fault.victim.and_then(|replica| self.process_of(replica))) {
            (Harm::Crash, Some(process)) => self.end(process),
            (Harm::Restart, Some(process)) => self.deliver(process, Input::Terminate),
            (Harm::Drain, _) => {
                self.store.set_draining(&format!("r{}", fault.victim.unwrap_or(0)), true, self.now)
            }
            (Harm::Delete(id), _) => self.store.set(&id, None, self.now),
            (Harm::Restore(age), _) => self.store.restore(self.now.saturating_sub(age)),
            (harm @ (Harm::Twin | Harm::Rival), _) => {
                self.intruders.insert(index, self.processes.len());
                self.start_beside(fault.victim.unwrap_or(0), harm == Harm::Rival);
            }
            (Harm::Outage, _) => self.break_watches(),
            (Harm::Recheck, _) => (0..self.processes.len()).for_each(|id| self.direct_feeds(id)),
            (Harm::Gone { .. }, _) => {
                self.compact(fault.victim);
                fault.victim.is_none().then(|| self.break_watches());
            }
            _ => {}
        }
    }

    /// The replica's own process, if it runs.
    fn process_of(&self, replica: usize) -> Option<usize> {
        let is_its = |id: &usize| self.processes[*id].is_alive && self.processes[*id].replica == replica;
        (0..self.processes.len()).filter(is_its).find(|id| !self.intruders.values().any(|it| it == id))
    }

    fn start(&mut self, replica: usize) {
        if let Some(earlier) = self.process_of(replica) {
            self.end(earlier);
        }
        self.start_beside(replica, false);
    }

    fn start_beside(&mut self, replica: usize, is_rival: bool) {
        let period =
            self.script.period - self.script.shorter_periods.get(replica).copied().unwrap_or_default();
        let clock = match self.script.has_jitter {
            // Far worse than any real clock.
            true => (0.985 + self.rng.f64() * 0.03, secs(self.rng.u64(100..100_000))),
            false => (1.0, secs(100)),
        };
        let mut namespaces: Vec<_> =
            self.specs.iter().filter_map(|spec| spec.check.namespace.clone()).collect();
        namespaces.dedup();
        let id = self.processes.len();
        let holder: Holder = if self.script.renames || is_rival {
            format!("r{replica}-{id}_{id}")
        } else {
            format!("r{replica}_{id}")
        }
        .into();
        let now = Moment(self.now.mul_f64(clock.0) + clock.1);
        let standbys =
            self.script.standbys.get(replica).filter(|_| self.sabotage != Some(Sabotage::Standbys));
        let zone = replica.checked_rem(self.script.zones).map(|zone| zone.to_string());
        let (standbys, location) = (standbys.copied().unwrap_or(0), Location { zone, node: None });
        let asked_count = self.script.new_count.filter(|_| id >= self.script.replicas);
        let (count, controllers) = (self.script.shards, BTreeSet::from(["a".to_owned()]));
        let unsharded = if is_rival { controllers.clone() } else { BTreeSet::new() };
        let profile = Profile {
            namespaces,
            standbys,
            location,
            count,
            asked_count,
            controllers,
            unsharded,
            ..Profile::default()
        };
        let short = Permits { length: SHORT_PERMIT, on_demand: true };
        let permits = if self.script.on_demand { short } else { Permits::lasting(period) };
        let mut machine = Machine::new(Arc::clone(&holder), profile, permits, period, now);
        let former = self.processes.iter().rfind(|it| it.replica == replica).filter(|it| !it.is_alive);
        if let Some(former) = former.filter(|_| self.script.has_state_dir && !self.script.renames) {
            let in_doubt =
                former.in_doubt_until.values().filter(|_| self.sabotage != Some(Sabotage::WriteInDoubt));
            let left =
                in_doubt.max().map(|&until| (until + OVERRUN).since(former.local(self.now)).mul_f64(1.04));
            machine.follow(Some((Arc::clone(&former.holder), now + left.unwrap_or_default())), 0);
        }
        let (feeds, orders, in_doubt_until, catch_ups, written, lease_watch) = Default::default();
        let (sightings, testimony, has_work, is_writing, refused) = Default::default();
        self.processes.push(Process {
            replica,
            holder,
            catch_ups,
            written,
            machine,
            timing: Timing::new(period),
            clock,
            is_alive: true,
            wake_at: self.now,
            feeds,
            orders,
            in_doubt_until,
            connected_at: self.now,
            long_write: None,
            count,
            is_rival,
            lease_watch,
            sightings,
            testimony,
            has_work,
            is_writing,
            refused,
            is_arriving: true,
            has_suffered: false,
            has_bid_wittingly: false,
        });
        self.deliver(id, Input::Wake);
    }

    fn end(&mut self, id: usize) {
        let process = &mut self.processes[id];
        process.is_alive = false;
        process.take_orders(Orders::default(), process.local(self.now), true);
    }

    fn apply(&mut self, id: usize, mut write: Write) -> Result<Revision, RequestError> {
        if let (Some(Record::Member(record)), Some(Sabotage::PublishedLatency)) =
            (&mut write.record, self.sabotage)
        {
            Arc::make_mut(record).latency = Default::default();
        }
        let (outcome, replica) = (self.store.apply(&write, self.now), self.processes[id].replica);
        self.say(|| format!("r{replica}_{id}    {}", super::describe_write(&write, outcome.is_ok())));
        outcome
    }

    fn deliver(&mut self, id: usize, input: Input) {
        let (replica, now) = (self.processes[id].replica, self.processes[id].local(self.now));
        if !self.processes[id].is_alive {
            return;
        }
        if let Some(wakes) = self.suffers(replica, self.now, |harm| *harm == Harm::Pause) {
            self.schedule(wakes, Event::To(id, input));
            return;
        }
        let process = &mut self.processes[id];
        if let Input::LeasesListed(_, Err(RequestError::Failed))
        | Input::Written(.., Err(RequestError::Failed)) = input
        {
            process.connected_at = self.now;
        }
        match input {
            Input::Wake if self.now < process.wake_at => return,
            Input::Wake | Input::Listed => {}
            Input::LeasesListed(sent, snapshot) => process.machine.listed(sent, snapshot, now),
            Input::LeaseEvent(serial, _) if process.lease_watch.is_none_or(|it| it.serial != serial) => {
                return;
            }
            Input::LeaseEvent(_, Some((lease, stored, revision))) => {
                process.machine.changed(lease, stored, revision, now)
            }
            Input::LeaseEvent(_, None) => {
                process.lease_watch = None;
                process.machine.watch_ended(false, now);
            }
            Input::Changed(made) => (0..self.specs.len()).for_each(|index| _ = self.bring(id, index, made)),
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
        let writes_fail = self.suffers_now(self.processes[id].replica, &Harm::WritesFail);
        let process = &mut self.processes[id];
        process.long_write = long_write;
        process.refused.retain(|_| writes_fail);
        let (replica, now) = (process.replica, process.local(self.now));
        let health = process.health(&self.specs, writes_fail, self.now);
        let step = process.machine.step(&health, now);
        let (is_new, has_testimony) = (step.orders != process.orders, step.testimony != process.testimony);
        let mut reports = health.shards.values().flat_map(|it| &it.reports);
        let is_slow =
            |write: &Write| matches!(&write.record, Some(Record::Member(it)) if it.latency.is_slow());
        process.has_suffered |=
            reports.any(|it| it.failure.is_some()) || step.writes.iter().any(|it| is_slow(&it.0));
        let watched = |orders: &Orders| {
            Vec::from_iter(orders.shards.iter().map(|(&shard, it)| (shard, it.recheck_since)))
        };
        let is_redirected =
            watched(&step.orders) != watched(&process.orders) || step.orders.probes != process.orders.probes;
        self.is_changed |= is_new;
        (process.timing, process.testimony) = (process.machine.timing(), step.testimony);
        process.take_orders(step.orders, now, leaves_a_write);
        if self.script.faults.iter().any(|it| it.harm == Harm::Rollout) {
            let summary = process.machine.summary(&health, now);
            process.is_arriving = summary.arriving || summary.leaving;
        }
        let wake_at = process.true_time(step.wake_at);
        if process.wake_at <= self.now || wake_at < process.wake_at {
            process.wake_at = wake_at;
            self.schedule(wake_at, Event::To(id, Input::Wake));
        }

        for note in step.notes {
            self.say(|| format!("r{replica}_{id}  {}", super::describe(&note)));
            self.act_on(id, note);
        }
        if is_redirected || has_testimony || self.processes[id].feeds.is_empty() {
            self.direct_feeds(id);
        }
        if is_new {
            self.reconcile(id);
        }
        step.watch.into_iter().for_each(|from| self.watch_leases(id, from));
        step.list.into_iter().for_each(|wait| self.send(id, None, wait));
        step.writes.into_iter().for_each(|(write, wait)| self.send(id, Some(write), wait));
        if self.processes[id].machine.has_left {
            self.end(id);
        }
    }

    fn act_on(&mut self, id: usize, note: Note) {
        let process = &mut self.processes[id];
        match note {
            Note::Acquired { shard, catch_up, .. } => {
                process.catch_ups.insert(shard, catch_up);
                process.has_work.insert(shard);
                self.catch_up(id, shard);
                if let Some(last) = Some(self.last_holders.insert(shard, id)).filter(|&last| last != Some(id))
                {
                    let replica = |id: usize| self.processes[id].replica;
                    let (at, is_witting) = (self.now, self.processes[id].has_bid_wittingly);
                    self.moves.push(Moved {
                        shard,
                        from: last.map(replica),
                        to: replica(id),
                        at,
                        is_witting,
                    });
                }
            }
            Note::Acquiring { .. } => process.has_bid_wittingly = process.has_suffered,
            // A cache that has every shard is divided anew, with no LIST.
            Note::Counted { shards, .. } => {
                let before = std::mem::replace(&mut process.count, shards);
                for feed in process.feeds.values_mut().filter(|_| before != shards) {
                    let whole =
                        feed.loaded_at.values().max().filter(|_| feed.loaded_at.len() == usize::from(before));
                    feed.loaded_at =
                        whole.iter().flat_map(|&&at| (0..shards).map(move |shard| (shard, at))).collect();
                }
            }
            Note::Silence => {
                process.connected_at = self.now;
                process.feeds.values_mut().for_each(|feed| feed.connected_at = self.now);
            }
            _ => {}
        }
    }
}
