//! The standby's side: keep a shard cached and proven, so that taking it over needs no LIST.

use std::time::Duration;

use super::io::{Note, ShardHealth};
use super::view::RingView;
use crate::protocol::{
    Fault, MemberRecord, Moment, Report, Score, Shard, StandbyState, Trouble, millis, secs,
};

/// How long a replica says that it wants to list before it does. By then it has seen the word of
/// any other that wants to, and the first writes after a takeover are through.
const NOTICE: Duration = millis(2500);

/// How long a new holder may need to catch up and begin.
const FIRST_WRITES: Duration = millis(1500);

/// How many L a standby's LISTs may keep timing out. Each is given longer than the last.
const SLOW_LIST: u32 = 8;

/// How many L a standby that was replaced must be proven before it gets its place back.
const PROOF_NEEDED: u32 = 2;

/// This replica as the standby of one shard.
#[derive(Debug, Default)]
pub(super) struct Standby {
    pub(super) state: Option<StandbyState>,
    outdone_since: Option<Moment>,
    failing_until: Moment,
}

pub(super) struct StandbyInput<'a> {
    pub(super) view: &'a RingView<'a>,
    pub(super) shard: Shard,
    /// How many standbys a shard should have.
    pub(super) count: usize,
    /// `None` if the shard is not cached.
    pub(super) health: Option<&'a ShardHealth>,
    /// The holder's.
    pub(super) trouble: Option<&'a Trouble>,
    /// It is being warmed for a hand-over, so it is cached anyway.
    pub(super) is_warming: bool,
    pub(super) may_list: bool,
}

impl StandbyInput<'_> {
    /// Whether too few of those ahead of this replica in line `do_the_job`.
    fn is_needed(&self, do_the_job: impl Fn(Option<StandbyState>) -> bool) -> bool {
        let RingView { me, .. } = *self.view;
        let line = self.view.standby_line(self.shard);
        let ahead = line.take_while(|member| member.holder != *me);
        self.view.planned(self.shard) == Some(me)
            || ahead.filter(|member| do_the_job(member.standby_for(self.shard))).count() < self.count
    }
}

impl Standby {
    /// Whether the shard is to be cached.
    pub(super) fn is_kept(&self) -> bool {
        self.state.is_some_and(|state| state != StandbyState::Waiting)
    }

    pub(super) fn review(&mut self, input: &StandbyInput<'_>, notes: &mut Vec<Note>) {
        let view = input.view;
        let is_wanted = input.is_needed(|state| state != Some(StandbyState::Failing));
        let Some(health) = input.health else {
            // A LIST cannot help a replica whose feeds fail.
            let is_wanted = is_wanted && view.member(view.me).is_some_and(|it| it.standing.faults.is_empty());
            let state = if input.is_warming || (is_wanted && input.may_list) {
                Some(StandbyState::Filling)
            } else {
                (is_wanted && view.is_calm).then_some(StandbyState::Waiting)
            };
            return *self = Self { state, ..Self::default() };
        };
        let state = self.appraise(input, &health.reports, notes);
        // One that is no longer wanted stays until those who are have caught up.
        let is_useful = state != StandbyState::Filling
            && (!view.is_calm || input.is_needed(|state| state == Some(StandbyState::Ready)));
        self.state = (input.is_warming || is_wanted || is_useful).then_some(state);
    }

    fn appraise(
        &mut self,
        input: &StandbyInput<'_>,
        reports: &[Report],
        notes: &mut Vec<Note>,
    ) -> StandbyState {
        let RingView { now, timing, polling, .. } = *input.view;
        let unproven = reports.iter().filter(|it| !it.is_proven_since(Moment::default(), now, timing));
        let is_listing = |it: &Report| !it.loaded && it.failure.as_ref().is_none_or(|cause| !cause.refused);
        let is_untried = |it: &Report| it.failure.is_none() && (!it.loaded || it.attempted.is_none());
        let failing = unproven.clone().filter(|it| !is_untried(it));

        // What fails for the holder too is not held against a standby, and the holder needs time to say so.
        let is_outdone = polling.can_judge(now)
            && Score::of(failing.clone()) > input.trouble.map_or(Score::PERFECT, |trouble| trouble.score);
        self.outdone_since = is_outdone.then(|| self.outdone_since.unwrap_or(now));
        let timeout = if failing.clone().all(is_listing) {
            timing.period * SLOW_LIST
        } else {
            timing.stale_after() + timing.exchange() + secs(1)
        };
        let was_failing = now < self.failing_until;
        if self.outdone_since.is_some_and(|since| was_failing || now.since(since) > timeout) {
            self.failing_until = now + timing.period * PROOF_NEEDED;
            if !was_failing {
                notes.push(Note::StandbyFailing {
                    shard: input.shard,
                    faults: Fault::summarise(failing.clone()),
                });
            }
        }

        let shared =
            input.trouble.filter(|it| it.quarantined).map_or(Score::PERFECT, |trouble| trouble.score);
        if now < self.failing_until {
            StandbyState::Failing
        } else if !unproven.clone().any(is_untried) && Score::of(failing) <= shared {
            StandbyState::Ready
        } else if unproven.clone().any(is_listing) {
            StandbyState::Filling
        } else {
            StandbyState::Unproven
        }
    }
}

/// Standbys are filled one LIST at a time across the ring, and not while a takeover needs the server.
#[derive(Debug, Default)]
pub(super) struct ListTurn {
    waiting_since: Option<Moment>,
    unrest_at: Option<Moment>,
}

impl ListTurn {
    /// Whether the last takeover is over, and its first writes are through.
    pub(super) fn is_server_free(&mut self, view: &RingView<'_>) -> bool {
        self.unrest_at = if view.is_calm { self.unrest_at } else { Some(view.now) };
        self.unrest_at.is_none_or(|at| view.now.since(at) >= FIRST_WRITES)
    }

    /// `is_waiting` is whether this replica was at the last step.
    pub(super) fn has_come(&mut self, is_waiting: bool, view: &RingView<'_>) -> bool {
        let RingView { now, timing, me, .. } = *view;
        self.waiting_since = (is_waiting && view.is_calm).then(|| self.waiting_since.unwrap_or(now));
        let goes_first = |member: &MemberRecord| {
            member.standby.values().any(|&state| {
                state == StandbyState::Filling || (state == StandbyState::Waiting && member.holder < *me)
            })
        };
        // On a slow server the word goes out with the next renewal.
        let notice = NOTICE
            + if timing.latency.is_slow() {
                timing.renewal_cycle() + timing.exchange()
            } else {
                Duration::ZERO
            };
        self.waiting_since.is_some_and(|since| now.since(since) >= notice) && !view.others().any(goes_first)
    }
}
