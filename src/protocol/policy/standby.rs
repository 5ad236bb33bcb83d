//! The standby's side: keep a shard cached and proven, so that taking it over needs no LIST.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::candidacy::Input;
use super::coverage::scopes;
use super::placement::{Candidate, affinity, first_standbys, nearness};
use super::ring::Ring;
use crate::protocol::{
    Holder, Location, MemberRecord, Moment, Orders, Profile, Report, Score, Shard, StandbyState, millis, secs,
};

/// How long a replica says that it wants to list before it does, so that it has seen the word of any other. A new
/// replica waits as long before it is ready, since the one that it replaces may not have said yet that it leaves.
const NOTICE: Duration = millis(1500);

/// A ring that cannot fill its standbys must still be able to roll.
const LONGEST_ARRIVAL: Duration = secs(300);

/// All that the lines depend on in a member.
type Traits = (Holder, Arc<Profile>, [bool; 3]);

#[derive(Debug, Default)]
pub(crate) struct Standbys {
    /// By shard, the members that may stand by for it, most suitable first. They take a placement for each member
    /// to work out, so they are kept until the plan or a member changes.
    lines: Vec<Vec<usize>>,
    made_for: (Vec<Option<String>>, Vec<Traits>),
    waiting_since: Option<Moment>,
    steady_since: Option<Moment>,
    /// This replica has listed what it is to keep, and every shard that can have a standby has had one. A rolling
    /// update may then end the next replica.
    pub(crate) has_arrived: bool,
}

impl Standbys {
    /// Adds the shards to stand by for to `orders`, and returns the state of each that is cached and not held. With
    /// `keeps_all`, as before a change of the shard count, that is every shard.
    pub(crate) fn review(
        &mut self,
        input: &Input<'_>,
        keeps_all: bool,
        orders: &mut Orders,
    ) -> BTreeMap<Shard, StandbyState> {
        let Input { ring, health, .. } = *input;
        self.update_lines(ring);
        // In cluster scope one LIST brings every shard, so a standby goes along with one that is made anyway.
        let is_listing = orders.shards.keys().any(|shard| !health.shards.contains_key(shard));
        let may_list = self.is_my_turn(input) || (is_listing && ring.me.profile.namespaces.is_empty());
        let may_stand_by = !ring.me.standing.leaving && !ring.me.standing.absent;

        let mut states = BTreeMap::new();
        for &shard in ring.me.profile.shards.iter().filter(|&&shard| !ring.is_mine(shard)) {
            let count = if may_stand_by { ring.me.profile.standbys.into() } else { 0 };
            let is_needed_beside = |does_the_job: fn(Option<StandbyState>) -> bool| {
                let ahead = self.line(ring, shard).take_while(|member| member.holder != ring.me.holder);
                let doing = ahead.filter(|member| does_the_job(member.standby_for(shard))).count();
                doing < count || (count > 0 && ring.planned(shard) == Some(&ring.me.holder))
            };
            let is_warming = orders.shards.contains_key(&shard);
            let is_wanted = keeps_all || is_needed_beside(|state| state != Some(StandbyState::Failing));
            let state = match health.shards.get(&shard) {
                Some(cached) => Some(state_of(input, shard, &cached.reports)).filter(|&state| {
                    // One that is no longer wanted stays until those who are have caught up.
                    let is_useful = state != StandbyState::Filling
                        && count > 0
                        && (!ring.is_calm || is_needed_beside(|state| state == Some(StandbyState::Ready)));
                    is_warming || is_wanted || is_useful
                }),
                None if is_warming => Some(StandbyState::Filling),
                // A LIST cannot help a replica whose feeds fail.
                None if !is_wanted || !ring.me.standing.faults.is_empty() => None,
                None if may_list => Some(StandbyState::Filling),
                None => ring.is_calm.then_some(StandbyState::Waiting),
            };
            if state.is_some_and(|state| state != StandbyState::Waiting) {
                orders.shards.entry(shard).or_default();
            }
            states.extend(state.map(|state| (shard, state)));
        }
        states
    }

    /// Standbys are filled one LIST at a time across the ring, and not while a takeover needs the server.
    fn is_my_turn(&mut self, input: &Input<'_>) -> bool {
        let Input { ring, timing, clock, .. } = *input;
        let has = |member: &MemberRecord, wanted| member.standby.values().any(|&state| state == wanted);
        let is_waiting = has(ring.me, StandbyState::Waiting) && ring.is_calm;
        self.waiting_since = is_waiting.then(|| self.waiting_since.unwrap_or(clock.now));
        let goes_first = |member: &MemberRecord| {
            has(member, StandbyState::Filling)
                || (has(member, StandbyState::Waiting) && member.holder < ring.me.holder)
        };
        self.waiting_since.is_some_and(|since| clock.has_come(since + NOTICE + timing.allowance(clock.now)))
            && !ring.others().any(goes_first)
    }

    pub(crate) fn review_arrival(&mut self, input: &Input<'_>, is_serving: bool, joined_at: Moment) {
        let (Input { ring, clock, .. }, false) = (*input, self.has_arrived) else { return };
        let is_done = |shard: Shard| {
            let is_able =
                |it: &MemberRecord| it.takes_share() && it.standby_for(shard) != Some(StandbyState::Failing);
            let has_standby =
                !self.line(ring, shard).any(is_able) || self.line(ring, shard).any(|it| it.is_hot(shard));
            has_standby
                && !matches!(ring.me.standby_for(shard), Some(StandbyState::Waiting | StandbyState::Filling))
        };
        let is_steady = ring.others().all(|it| !it.standing.leaving) && (0..ring.map.count()).all(is_done);
        self.steady_since = is_steady.then(|| self.steady_since.unwrap_or(clock.now));
        // The first of several that start together is alone too, but serves nothing by then.
        let needed = if is_serving && ring.others().next().is_none() { Duration::ZERO } else { NOTICE };
        self.has_arrived = self.steady_since.is_some_and(|since| clock.has_come(since + needed))
            || ring.me.profile.standbys == 0
            || clock.has_come(joined_at + LONGEST_ARRIVAL);
    }

    fn line<'a>(&self, ring: &Ring<'a>, shard: Shard) -> impl Iterator<Item = &'a MemberRecord> {
        self.lines.get(usize::from(shard)).into_iter().flatten().map(|&index| ring.members[index])
    }

    fn update_lines(&mut self, ring: &Ring<'_>) {
        let traits = |it: &&MemberRecord| {
            let standing =
                [it.standing.eligible, it.standing.leaving || it.standing.absent, it.drain_requested];
            (Arc::clone(&it.holder), Arc::clone(&it.profile), standing)
        };
        let (plan, members): (_, Vec<_>) =
            (ring.plan.iter().copied(), ring.members.iter().map(traits).collect());
        if members != self.made_for.1 || !self.made_for.0.iter().map(Option::as_deref).eq(plan.clone()) {
            (self.made_for, self.lines) =
                ((plan.map(|it| it.map(str::to_owned)).collect(), members), lines(ring));
        }
    }
}

/// What fails for the holder too is not held against a standby.
fn state_of(input: &Input<'_>, shard: Shard, reports: &[Report]) -> StandbyState {
    let Input { ring, timing, clock, .. } = *input;
    let unproven = reports.iter().filter(|it| !it.is_proven_since(Moment::default(), clock.now, timing));
    let is_untried = |it: &Report| it.failure.is_none() && (!it.loaded || it.attempted.is_none());
    let is_listing = |it: &Report| !it.loaded && it.failure.as_ref().is_none_or(|cause| !cause.refused);
    let holders = ring.holder(shard).map_or(Score::PERFECT, |holder| holder.score(shard));
    let is_outdone = Score::of(unproven.clone().filter(|it| !is_untried(it))) > holders;
    if is_outdone && !ring.me.standing.faults.is_empty() {
        StandbyState::Failing
    } else if !is_outdone && !unproven.clone().any(is_untried) {
        StandbyState::Ready
    } else if unproven.clone().any(is_listing) {
        StandbyState::Filling
    } else {
        StandbyState::Unproven
    }
}

/// Members on probation and drained ones come last, as they do when a shard needs a successor.
fn lines(ring: &Ring<'_>) -> Vec<Vec<usize>> {
    let (Ring { plan, members, .. }, nowhere) = (ring, Location::default());
    let location =
        |id: &str| members.iter().find(|it| &*it.holder == id).map_or(&nowhere, |it| &it.profile.location);
    let scopes = scopes(members, ring.map.count());
    let willing = scopes.iter().filter(|(member, _)| member.profile.standbys > 0);
    let candidates: Vec<_> = willing.map(|(member, scope)| Candidate { id: &member.holder, scope }).collect();
    let line = |(shard, (&holder, first)): (Shard, (&Option<&str>, Option<&str>))| {
        let mut line: Vec<_> = (0..members.len()).collect();
        line.retain(|&index| {
            let MemberRecord { holder: id, profile, standing, .. } = members[index];
            let is_willing = profile.standbys > 0 && !standing.leaving && !standing.absent;
            is_willing && profile.shards.contains(&shard) && holder != Some(id)
        });
        line.sort_by_cached_key(|&index| {
            let (member, id) = (members[index], &*members[index].holder);
            let near = nearness(holder.map_or(&nowhere, location), &member.profile.location);
            (
                Some(id) != first,
                member.is_draining(),
                !member.standing.eligible,
                near,
                Reverse(affinity(shard, id)),
            )
        });
        line
    };
    (0..).zip(plan.iter().zip(first_standbys(plan, &candidates, location))).map(line).collect()
}
