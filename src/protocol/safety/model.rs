//! Runs the real [`Kernel`] through every order of events in a small ring, under a policy that may ask for anything.
//!
//! The ring has one shard and permits of two seconds. A beat may be stored late or never. A replica may catch up with
//! the Leases, or not, before each thing that it does and before each second passes. Once in a run a watch loses all events but those of the map and of the replica's own Lease, or someone deletes a member's Lease. A holder always
//! has a write under way that can land until its permit ends.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::discriminant;
use std::sync::Arc;

use super::view::Known;
use super::{Kernel, Role, Rule, Write};
use crate::protocol::{
    Assignment, Clock, LastWrites, LeaseId, MemberRecord, Moment, Profile, Record, Revision, Snapshot,
    Stored, Version, secs,
};

const PERMIT: std::time::Duration = secs(2);
const START: Moment = Moment(secs(100));

/// How much may happen in one run.
#[derive(Clone, Copy)]
struct Bounds {
    replicas: usize,
    /// The first replica holds the shard at the start.
    is_held: bool,
    seconds: u64,
    /// In all, and likewise the rest.
    beats: u8,
    lists: u8,
    maps: u8,
    /// Fences and deletions by the replicas.
    strikes: u8,
    mishaps: u8,
    /// Beats that are not stored at once.
    late_beats: u8,
}

#[derive(Clone, Copy, Debug)]
enum Action {
    Tick,
    /// With a claim, or without.
    Beat(usize, bool),
    LateBeat(usize, bool),
    Store(usize),
    Hear(usize),
    HearOnlyOwn(usize),
    List(usize),
    TakeTheMap(usize),
    Fence(usize, usize),
    Sweep(usize, usize),
    Delete(usize),
}

#[derive(Clone)]
struct Replica {
    kernel: Arc<Kernel>,
    beat_under_way: Option<Write>,
    writes_until: Moment,
}

#[derive(Clone)]
struct State {
    now: Moment,
    replicas: Vec<Replica>,
    /// Every change of the Leases. The first has revision 1.
    log: Vec<(LeaseId, Option<Stored>)>,
    left: Bounds,
    /// The replica that has just heard.
    listener: Option<usize>,
}

fn name(replica: usize) -> String {
    format!("r{replica}")
}

impl State {
    /// Every replica has joined, and the map gives the shard to the first.
    fn new(bounds: Bounds, without: Option<Rule>) -> Self {
        let replica = |index| {
            let profile = Arc::new(Profile::default().with_count(1));
            let kernel = Arc::new(Kernel { without, ..Kernel::new(format!("r{index}_0").into(), profile) });
            Replica { kernel, beat_under_way: None, writes_until: Moment::default() }
        };
        let (all, left) = (0..bounds.replicas, Bounds { beats: 99, lists: 99, maps: 99, ..bounds });
        let (replicas, log) = (all.clone().map(replica).collect(), Vec::new());
        let state = Self { now: START, replicas, log, left, listener: None };
        let joins = all.clone().flat_map(|it| [Action::List(it), Action::Beat(it, false)]);
        let taking = [Action::Hear(0), Action::Beat(0, true), Action::Hear(0), Action::List(0)];
        let taking = taking.into_iter().filter(|_| bounds.is_held);
        let script =
            joins.chain([Action::List(0), Action::TakeTheMap(0)]).chain(taking).chain(all.map(Action::Hear));
        let state = script.fold(state, |state, action| state.after(action).unwrap_or(state));
        Self { now: START + secs(1), left: bounds, listener: None, ..state }
    }

    fn actions(&self) -> Vec<Action> {
        let all = 0..self.replicas.len();
        let of = |it| {
            use Action::{Beat, Delete, Fence, Hear, HearOnlyOwn, LateBeat, List, Store, Sweep, TakeTheMap};
            let others = all.clone().filter(move |&other| other != it);
            let own = [Beat(it, true), Beat(it, false), Store(it), Hear(it), HearOnlyOwn(it), List(it)];
            let to_others = others.flat_map(move |other| [Fence(it, other), Sweep(it, other)]);
            own.into_iter()
                .chain([LateBeat(it, true), LateBeat(it, false), TakeTheMap(it), Delete(it)])
                .chain(to_others)
        };
        // Any other LIST does what hearing does, and any other map says what the last one said.
        let is_looking = |it: usize| matches!(self.replicas[it].kernel.role(0), Some(Role::Looking { .. }));
        let is_new = |action: &Action| match *action {
            Action::List(it) => is_looking(it),
            Action::TakeTheMap(it) => self.replicas[it].kernel.longest_permit().is_none(),
            _ => true,
        };
        let may_act = |&it: &usize| self.listener.is_none_or(|listener| listener == it);
        let next_listeners = all.clone().filter(|&it| self.listener.is_some_and(|listener| listener < it));
        let actions = all.clone().filter(may_act).flat_map(of).chain(next_listeners.map(Action::Hear));
        actions.chain([Action::Tick]).filter(is_new).collect()
    }

    fn leases(&self) -> BTreeMap<LeaseId, Stored> {
        let latest: BTreeMap<_, _> = self.log.iter().cloned().collect();
        latest.into_iter().filter_map(|(id, stored)| Some((id, stored?))).collect()
    }

    fn store(&mut self, Write { id, expected, record, .. }: Write) -> Option<()> {
        let current = self.log.iter().rfind(|(it, _)| *it == id).and_then(|(_, stored)| stored.as_ref());
        let version = Version { uid: "".into(), revision: self.log.len() as Revision + 1 };
        (current.map(|it| &it.version) == expected.as_ref())
            .then(|| self.log.push((id, record.map(|record| Stored { version, record }))))
    }

    fn kernel(&mut self, replica: usize) -> &mut Kernel {
        Arc::make_mut(&mut self.replicas[replica].kernel)
    }

    /// `None` if the action is not possible.
    fn after(&self, action: Action) -> Option<Self> {
        let (mut next, now, clock) = (self.clone(), self.now, &Clock::at(self.now));
        let is_mishap = matches!(action, Action::HearOnlyOwn(_) | Action::Delete(_));
        next.left.mishaps = self.left.mishaps.checked_sub(is_mishap.into())?;
        let is_strike = matches!(action, Action::Fence(..) | Action::Sweep(..));
        (next.listener, next.left.strikes) = (None, self.left.strikes.checked_sub(is_strike.into())?);
        match action {
            Action::Tick => {
                (next.now, next.left.seconds) = (now + secs(1), self.left.seconds.checked_sub(1)?)
            }
            Action::Beat(it, claims) | Action::LateBeat(it, claims) => {
                next.left.beats = self.left.beats.checked_sub(1)?;
                let wanted: BTreeSet<_> = claims.then_some(0).into_iter().collect();
                next.kernel(it).wish(&wanted, |_| Some(self.replicas[it].writes_until), clock);
                let write = next.kernel(it).beat(MemberRecord::default(), PERMIT, LastWrites::new, clock)?;
                if matches!(action, Action::Beat(..)) {
                    next.store(write)?;
                } else {
                    next.left.late_beats = self.left.late_beats.checked_sub(1)?;
                    next.replicas[it].beat_under_way = Some(write);
                }
            }
            Action::Store(it) => {
                let write = next.replicas[it].beat_under_way.take()?;
                next.store(write)?;
            }
            Action::Hear(it) | Action::HearOnlyOwn(it) => {
                next.listener = Some(it);
                let heard = self.replicas[it].kernel.view.revision as usize;
                let mut events = self.log.iter().cloned().enumerate().skip(heard).peekable();
                events.peek()?;
                for (index, (id, stored)) in events.filter(|(_, (id, _))| {
                    !is_mishap || [LeaseId::Config, LeaseId::Member(name(it))].contains(id)
                }) {
                    next.kernel(it).changed(id, stored, index as Revision + 1, now);
                }
            }
            Action::List(it) => {
                next.left.lists = self.left.lists.checked_sub(1)?;
                next.kernel(it).listed(
                    Snapshot { revision: self.log.len() as Revision, leases: self.leases() },
                    now,
                    now,
                );
            }
            Action::TakeTheMap(it) => {
                next.left.maps = self.left.maps.checked_sub(1)?;
                let kernel = &self.replicas[it].kernel;
                let ours = Assignment { holder: Some(Arc::clone(&kernel.me)), ..Assignment::default() };
                next.store(kernel.propose(vec![ours], PERMIT, clock))?;
            }
            Action::Fence(it, other) => next.store(self.replicas[it].kernel.fence(&name(other), clock)?)?,
            Action::Sweep(it, other) => next.store(self.replicas[it].kernel.sweep(&name(other))?)?,
            Action::Delete(it) => {
                let id = LeaseId::Member(name(it));
                self.leases().get(&id)?;
                next.log.push((id, None));
            }
        }
        for replica in next.replicas.iter_mut().filter(|it| !it.kernel.claims.is_empty()) {
            Arc::make_mut(&mut replica.kernel).review(&Clock::at(next.now));
            replica.writes_until = replica.writes_until.max(replica.kernel.permit(0).unwrap_or_default());
        }
        // To become a writer by hearing is to act.
        next.listener.take_if(|&mut it| next.replicas[it].writes_until != self.replicas[it].writes_until);
        Some(next)
    }

    fn writers(&self) -> usize {
        self.replicas.iter().filter(|it| self.now < it.writes_until).count()
    }

    /// Covers all that a later action depends on. Of a revision, that is only whether it is the latest.
    fn fingerprint(&self) -> u64 {
        let (hasher, left, leases) = (&mut DefaultHasher::new(), self.left, self.leases());
        let is_latest =
            |id: &LeaseId, version: Option<&Version>| leases.get(id).map(|it| &it.version) == version;
        (
            self.now,
            left.beats,
            left.lists,
            left.maps,
            left.strikes,
            left.late_beats,
            left.mishaps,
            self.listener,
        )
            .hash(hasher);
        leases.values().for_each(|it| it.record.hash(hasher));
        for (index, Replica { kernel, beat_under_way, writes_until }) in self.replicas.iter().enumerate() {
            let Kernel {
                claims, next_beat, stored_beat, unanswered, promised_until, permit_until, view, ..
            } = &**kernel;
            (next_beat, stored_beat, unanswered, promised_until, permit_until, writes_until).hash(hasher);
            claims
                .values()
                .for_each(|it| (discriminant(&it.role), it.first_beat, it.permit_until).hash(hasher));
            beat_under_way
                .iter()
                .for_each(|it| (is_latest(&it.id, it.expected.as_ref()), &it.record).hash(hasher));
            for (id, Known { stored, since }) in &view.leases {
                (id, is_latest(id, Some(&stored.version)), &stored.record, since).hash(hasher);
            }
            view.ghosts().for_each(|(holder, _, end)| (holder, end).hash(hasher));
            // Of the others' Leases only the latest version counts.
            let is_own = |id: &LeaseId| *id == LeaseId::Config || *id == LeaseId::Member(name(index));
            let unheard = self.log.iter().skip(view.revision as usize).filter(|(id, _)| is_own(id));
            unheard.for_each(|(id, stored)| (id, stored.as_ref().map(|it| &it.record)).hash(hasher));
        }
        hasher.finish()
    }
}

/// As far as the kernel reads a record.
impl Hash for Record {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        match self {
            Self::Member(it) => {
                it.beat.iter().for_each(|it| (it.number, it.permit_ms, &it.claims, it.is_fenced).hash(hasher))
            }
            Self::Config(it) => {
                it.map.iter().for_each(|it| (it.holder(0), Vec::from_iter(it.seats.keys())).hash(hasher))
            }
            Self::FormerShard(_) | Self::Newer(_) => {}
        }
    }
}

#[derive(Default)]
struct Search {
    seen: HashSet<u64>,
    path: Vec<Action>,
    /// The states in which another than the first replica writes.
    takeovers: usize,
}

impl Search {
    /// If so, `path` leads there.
    fn finds_two_writers(&mut self, state: &State) -> bool {
        self.takeovers += usize::from(state.replicas[1..].iter().any(|it| state.now < it.writes_until));
        state.writers() > 1
            || state.actions().into_iter().any(|action| {
                let Some(next) = state.after(action).filter(|it| self.seen.insert(it.fingerprint())) else {
                    return false;
                };
                self.path.push(action);
                self.finds_two_writers(&next) || self.path.pop().is_none()
            })
    }
}

const WHOLE: Bounds = Bounds {
    replicas: 2,
    is_held: true,
    seconds: 2,
    beats: 2,
    lists: 1,
    maps: 1,
    strikes: 1,
    mishaps: 1,
    late_beats: 0,
};

/// Parts of that which take seconds to search.
const TIME_PASSES: Bounds = Bounds { mishaps: 0, ..WHOLE };
const MISHAPS: Bounds = Bounds { seconds: 0, ..WHOLE };
const BOTH_CLAIM: Bounds = Bounds { is_held: false, lists: 2, strikes: 0, ..MISHAPS };

fn assert_one_writer(bounds: Bounds) {
    let mut search = Search::default();
    assert!(!search.finds_two_writers(&State::new(bounds, None)), "{:?}", search.path);
    assert!(search.takeovers > 0 || (bounds.is_held && bounds.seconds == 0));
    println!("{} states, {} of them after a takeover", search.seen.len(), search.takeovers);
}

#[test]
fn no_order_of_events_makes_two_writers() {
    [TIME_PASSES, MISHAPS, BOTH_CLAIM].into_iter().for_each(assert_one_writer);
}

#[test]
#[ignore = "slow"]
fn full_no_order_of_events_makes_two_writers_with_all_at_once_or_among_three() {
    let (late, three) = (Bounds { late_beats: 1, ..TIME_PASSES }, Bounds { replicas: 3, ..BOTH_CLAIM });
    [WHOLE, late, three].into_iter().for_each(assert_one_writer);
}

#[test]
fn without_any_one_rule_some_order_makes_two_writers() {
    for (rule, bounds) in [
        (Rule::Look, BOTH_CLAIM),
        (Rule::CountFromSending, TIME_PASSES),
        (Rule::ReleaseWhenQuiet, MISHAPS),
        (Rule::FenceAfterPermit, MISHAPS),
        (Rule::MissingLease, MISHAPS),
    ] {
        assert!(
            Search::default().finds_two_writers(&State::new(bounds, Some(rule))),
            "{rule:?} is not needed"
        );
    }
}

/// Runs a script that the search is too small for.
fn play(state: State, script: impl IntoIterator<Item = Action>) -> State {
    let step = |state: State, action| {
        let next = state.after(action).unwrap_or(state);
        assert!(next.writers() <= 1, "two writers after {action:?}");
        next
    };
    script.into_iter().fold(state, step)
}

const AMPLE: Bounds = Bounds { seconds: 99, beats: 99, lists: 99, maps: 99, mishaps: 99, ..WHOLE };

/// The second replica tries to take the shard, and gets it only after the first one's permit.
fn assert_takeover_waits(state: State) {
    use Action::{Beat, Hear, List, TakeTheMap, Tick};
    assert!(state.now < state.replicas[0].writes_until);
    let state = play(state, [List(1), TakeTheMap(1), Hear(1), Beat(1, true), Hear(1), List(1)]);
    let state = play(state, [Tick, Beat(1, true), Hear(1)].repeat(6));
    assert!(state.now < state.replicas[1].writes_until);
}

#[test]
fn a_lease_that_is_deleted_again_while_a_replica_is_paused_is_waited_out_again() {
    use Action::{Beat, Delete, Hear, List, Tick};
    let state = play(State::new(AMPLE, None), [Delete(0), Hear(1), Hear(0)]);
    let state = play(state, [Tick, Beat(0, true), Hear(0), List(0)].repeat(9));
    assert_takeover_waits(play(state, [Delete(0)]));
}

#[test]
fn a_backup_that_is_written_over_a_lease_releases_nothing() {
    for holder in ["r0_0", "r0_earlier"] {
        let mut state = State::new(AMPLE, None);
        let (id, first) = state.log[0].clone();
        let Some(Stored { record: Record::Member(first), .. }) = first else { panic!("{id:?}") };
        let record = Record::Member(Arc::new(MemberRecord { holder: holder.into(), ..(*first).clone() }));
        state.store(state.replicas[0].kernel.write(id, Some(record))).unwrap();
        assert_takeover_waits(state);
    }
}
