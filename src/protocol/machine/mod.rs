//! Every decision of one replica, as a pure state machine: answers and the time go in, requests and
//! orders come out. The driver and the simulation run this same code.

mod arrival;
mod candidate;
mod coverage;
#[cfg(test)]
mod fixtures;
mod founding;
mod holder;
mod io;
mod member_leases;
mod pace;
mod polling;
mod probation;
mod rivals;
mod shard_state;
mod standby;
mod standby_lines;
mod stretch;
mod view;

use std::collections::BTreeMap;
use std::num::NonZeroU8;
use std::sync::Arc;
use std::time::Duration;

use self::arrival::Arrival;
use self::founding::{Count, Founding};
use self::holder::Intent;
pub(crate) use self::holder::LEAVE_TIMEOUT;
pub(crate) use self::io::{FeedOrder, Health, Note, Orders, ShardHealth, Step, Summary};
use self::member_leases::MemberLeases;
use self::pace::{Meter, Pace};
use self::polling::Polling;
use self::probation::Probation;
pub(crate) use self::probation::{CRASH_LOOP, CRASHES_FORGOTTEN_AFTER};
use self::rivals::{Rivalry, RivalryInput, are_rivals};
use self::shard_state::{ShardState, StepInput};
use self::standby::ListTurn;
use self::standby_lines::StandbyLines;
use self::view::RingView;
use crate::protocol::{
    Check, Holder, LEASE_PERIODS, LONGEST_LAG, LeaseId, MemberRecord, Moment, Outcome, Profile, RequestError,
    Shard, Snapshot, StandbyState, Standing, Timing, millis, secs, shard_of, whole_seconds,
};

/// A leaving replica is done after this long, whatever has become of its Leases.
pub(crate) const LEAVE_WITHIN: Duration = secs(5);

/// How long the founder may create shard Leases without waiting for an earlier holder.
const FOUNDING: Duration = secs(5);

#[derive(Debug)]
pub(crate) struct Machine {
    me: Holder,
    /// As of the last step.
    timing: Timing,
    pace: Pace,
    meter: Meter,
    /// The highest revision of etcd that has been seen, and when.
    revision: (u64, Moment),
    /// Since when every poll has found an earlier revision than was known.
    behind_since: Option<Moment>,
    /// A Lease request has failed since the last good poll.
    has_failed: bool,
    /// After a restore the Leases name earlier holders, while the latest may still be valid.
    bids_from: Moment,
    profile: Arc<Profile>,
    polling: Polling,
    founding: Founding,
    member_leases: MemberLeases,
    probation: Probation,
    /// Empty until the shard count is agreed.
    shard_states: Vec<ShardState>,
    standby_lines: StandbyLines,
    list_turn: ListTurn,
    arrival: Arrival,
    rivalry: Rivalry,
    /// See [`Self::follow`].
    former: Option<(Holder, Moment)>,
    /// How many processes of this identity have crashed in a row before this one.
    crashes: u8,
    /// The last poll's findings and when it was sent, kept until the shard count is known.
    first_snapshot: Option<(Snapshot, Moment)>,
    joined_at: Moment,
    /// All Leases are renewed together, so a dead replica's shards fall due together, and one LIST
    /// warms them all.
    beat: Moment,
    rechecked_at: Option<Moment>,
    leaving_since: Option<Moment>,
    has_left: bool,
    notes: Vec<Note>,
}

impl Machine {
    /// The shards of `profile.namespaces` are added to `profile.shards` once the shard count is known.
    pub(crate) fn new(me: Holder, profile: Profile, shards: u16, timing: Timing, now: Moment) -> Self {
        Self {
            member_leases: MemberLeases::new(Arc::clone(&me), now),
            me,
            timing,
            pace: Pace::default(),
            meter: Meter::default(),
            revision: (0, now),
            behind_since: None,
            has_failed: false,
            bids_from: now,
            arrival: if profile.standbys == 0 {
                Arrival::Done
            } else {
                Arrival::Pending { steady_since: None }
            },
            profile: Arc::new(Profile { period_seconds: Some(timing.period.as_secs()), ..profile }),
            polling: Polling::default(),
            founding: Founding::new(shards),
            probation: Probation::default(),
            shard_states: Vec::new(),
            standby_lines: StandbyLines::default(),
            list_turn: ListTurn::default(),
            rivalry: Rivalry::default(),
            former: None,
            crashes: 0,
            first_snapshot: None,
            joined_at: now,
            beat: now,
            rechecked_at: None,
            leaving_since: None,
            has_left: false,
            notes: Vec::new(),
        }
    }

    /// Takes in that the process `former` has ended, and that no write of it lands from `quiet_from` on.
    pub(crate) fn follow(&mut self, former: Holder, quiet_from: Moment) {
        self.former = Some((former, quiet_from));
    }

    /// Takes in a count of crashes that the Leases may no longer show.
    pub(crate) fn follow_crashes(&mut self, crashes: u8) {
        self.crashes = crashes;
    }

    /// What became of the [`Step::poll`] that was sent at `sent`.
    pub(crate) fn polled(&mut self, sent: Moment, answer: Result<Snapshot, RequestError>, now: Moment) {
        let snapshot = match answer {
            Ok(snapshot) => snapshot,
            Err(error) => {
                self.note_error(error, now);
                return self.polling.fail(sent, error, now, self.timing);
            }
        };
        // An earlier revision comes from a restored etcd, or from an API server that lags. So it counts
        // as a lost poll until a second one confirms it, by missing what was known longer ago than any lag.
        let is_behind = self.is_ahead_of(&snapshot, sent);
        if is_behind {
            let is_repeated = self.behind_since.is_some_and(|since| since <= sent);
            if !is_repeated || !self.is_ahead_of(&snapshot, sent - LONGEST_LAG) {
                self.behind_since.get_or_insert(now);
                self.polling.discard(sent);
                return;
            }
        }
        let Some(polled) = self.polling.succeed(sent, now, self.timing.period) else { return };
        // An API server can come back on a restored etcd within seconds, and pass its old revision before a
        // second poll confirms that. If a failed request came with an earlier revision or with failing
        // watches, the server may have restarted, and that counts as an outage however short it was.
        let is_troubled = self.shard_states.iter().flat_map(|it| &it.claim).any(|claim| claim.is_troubled());
        let was_behind = self.behind_since.take().is_some();
        let may_have_restarted = std::mem::take(&mut self.has_failed) && (was_behind || is_troubled);
        self.meter.read(sent, now, self.timing);
        if polled.was_out_of_touch {
            self.probation.interrupt(now);
            self.shard_states.iter_mut().for_each(|state| state.lease.doubt_absence(now));
        }
        if is_behind {
            self.revision = (0, now);
            self.bids_from = now + self.member_leases.longest_lease(self.timing);
            self.notes.push(Note::Restored);
        } else if polled.ends_outage || may_have_restarted {
            self.notes.push(Note::OutageEnded);
        }
        self.revision = self.revision.max((snapshot.revision, now));
        self.founding.observe(&snapshot, sent, now);
        self.member_leases.observe(&snapshot, sent, now);
        self.observe_shards(&snapshot, sent, now);
        self.first_snapshot = self.shard_states.is_empty().then_some((snapshot, sent));
    }

    /// Whether a poll finds etcd, or any Lease, at an earlier revision than was known at `sent`.
    fn is_ahead_of(&self, snapshot: &Snapshot, sent: Moment) -> bool {
        let (highest, seen_at) = self.revision;
        (seen_at <= sent && (1..highest).contains(&snapshot.revision))
            || self.member_leases.is_ahead_of(snapshot, sent)
            || (0..)
                .zip(&self.shard_states)
                .any(|(shard, state)| state.lease.is_ahead_of(snapshot.shards.get(&shard), sent))
    }

    /// What became of the one of [`Step::writes`] that was sent at `sent`.
    pub(crate) fn written(
        &mut self,
        id: &LeaseId,
        sent: Moment,
        answer: Result<Outcome, RequestError>,
        now: Moment,
    ) {
        if let Ok(Outcome::Written(version)) = &answer {
            self.revision = self.revision.max((version.revision(), now));
        }
        match answer {
            // A conflict can be answered before a slow admission webhook is asked.
            Ok(Outcome::Conflict) if now.since(sent) < self.timing.latency.write() => {}
            Ok(_) => self.meter.wrote(sent, now, self.timing),
            Err(error) => self.note_error(error, now),
        }
        match id {
            LeaseId::Config => self.founding.answer(sent, answer, now),
            LeaseId::Member(identity) => self.member_leases.answer(identity, sent, answer, now),
            LeaseId::Shard(shard) => {
                if let Some(state) = self.shard_states.get_mut(usize::from(*shard)) {
                    state.answer(sent, answer, now, self.timing, &mut self.notes);
                }
            }
        }
    }

    fn note_error(&mut self, error: RequestError, now: Moment) {
        self.has_failed |= error == RequestError::Failed;
        if let RequestError::Throttled(_) = error {
            self.meter.throttled(now);
        }
    }

    /// Hands everything over and withdraws from the ring.
    pub(crate) fn leave(&mut self, now: Moment) {
        self.leaving_since.get_or_insert(now);
    }

    pub(crate) fn timing(&self) -> Timing {
        self.timing
    }

    /// The other members that renew on time.
    pub(crate) fn others(&self, now: Moment) -> Vec<Arc<MemberRecord>> {
        let mut members = self.member_leases.attending(self.polling.horizon(now), self.timing);
        members.retain(|member| member.holder != self.me);
        members
    }

    pub(crate) fn has_left(&self) -> bool {
        self.has_left
    }

    pub(crate) fn summary(&self, now: Moment) -> Summary {
        let claims = self.shard_states.iter().filter_map(|state| state.claim.as_ref());
        let members = self.member_leases.attending(self.polling.horizon(now), self.timing);
        let ready_for = |shard| {
            let ready = members.iter().filter(|it| it.standby_for(shard) == Some(StandbyState::Ready));
            ready.filter(|it| it.holder != self.me).map(|it| Arc::clone(&it.holder)).collect()
        };
        let held =
            (0..).zip(&self.shard_states).filter(|(_, it)| it.claim.is_some() && self.profile.standbys > 0);
        Summary {
            arriving: self.arrival != Arrival::Done,
            standby: self.standby(),
            standbys_of_held: held.map(|(shard, _)| (shard, ready_for(shard))).collect(),
            profile: Arc::clone(&self.profile),
            in_touch: self.polling.is_current(now) && self.member_leases.is_renewed(now, self.timing),
            eligible: self.is_eligible(),
            slowness: Some(Timing { latency: self.pace.shared, ..self.timing })
                .filter(|it| it.latency.is_slow()),
            leaving: self.leaving_since.is_some(),
            awaits_rival: self.rivalry.must_wait,
            quarantined: claims.flat_map(|claim| &claim.quarantined).cloned().collect(),
        }
    }

    fn standby(&self) -> BTreeMap<Shard, StandbyState> {
        (0..).zip(&self.shard_states).filter_map(|(shard, it)| Some((shard, it.standby.state?))).collect()
    }

    fn is_eligible(&self) -> bool {
        self.probation.is_eligible() && self.pace.slow_alone_since.is_none()
    }

    /// Whether placement may rest on replicas that took slowness which all share for their own.
    fn is_plan_misled(&self, health: &Health) -> bool {
        let is_outdated =
            self.is_eligible() && !health.steps_aside && self.member_leases.is_stored_as_ineligible();
        is_outdated || (self.pace.is_unsettled && self.pace.slow_alone_since.is_none())
    }

    fn keep_pace(&mut self, health: &Health, now: Moment) {
        let others = self.member_leases.lowest_latency(self.polling.horizon(now), self.timing);
        let unanswered =
            self.member_leases.overdue_since().filter(|&sent| self.polling.has_polled_since(sent + secs(1)));
        self.pace = self.meter.judge(health, others, now.since(unanswered.unwrap_or(now)), now, self.timing);
        self.timing = self.member_leases.paced(self.timing);
        self.timing.latency = self.pace.own;
        self.timing.latency.held_up = self.pace.shared.held_up;
        let is_comparing =
            self.pace.slow_alone_since.is_some_and(|since| now.since(since) < self.timing.period / 2);
        self.polling.allow_for(self.timing, is_comparing);
    }

    pub(crate) fn step(&mut self, health: &Health, now: Moment) -> Step {
        self.keep_pace(health, now);
        let mut step =
            Step { notes: std::mem::take(&mut self.notes), wake_at: now + secs(1), ..Step::default() };
        match self.founding.step(now, self.timing, &mut step) {
            Count::Agreed(shards) if self.shard_states.is_empty() => self.join(shards, now),
            Count::Changed(shards) if self.leaving_since.is_none() => {
                // The Leases now stand for other namespaces, so none of our claims means anything.
                self.shard_states.clear();
                self.leave(now);
                step.notes.push(Note::ShardCountChanged { shards });
            }
            _ => {}
        }
        let mut hurry =
            self.founding.awaits_poll() || self.member_leases.awaits_poll() || self.leaving_since.is_some();
        hurry |= self.behind_since.is_some();
        if self.shard_states.is_empty() {
            self.has_left = self.leaving_since.is_some();
        } else {
            hurry |= self.take_part(health, now, &mut step);
        }

        if self.polling.next_poll(hurry).is_some_and(|due| due <= now) {
            step.poll = Some(self.polling.send(now, self.timing));
        }
        self.timing.awaited_poll = self.polling.awaited();
        let retries = self
            .shard_states
            .iter()
            .map(|state| state.lease.retry_at())
            .chain([self.member_leases.retry_at()]);
        let timers = [
            self.polling.next_poll(hurry),
            Some(self.beat + self.timing.renew_every()),
            hurry.then(|| now + millis(200)),
        ];
        step.wake_at =
            retries.chain(timers).flatten().filter(|&due| due > now).fold(step.wake_at, Moment::min);
        step
    }

    fn join(&mut self, shards: u16, now: Moment) {
        let profile = Arc::make_mut(&mut self.profile);
        match profile.namespaces.as_slice() {
            [] => profile.shards.extend(0..shards),
            listed => profile.shards.extend(listed.iter().map(|namespace| shard_of(namespace, shards))),
        }
        self.shard_states = (0..shards).map(|shard| ShardState::new(shard, now)).collect();
        self.joined_at = now;
        self.crashes = self.crashes.max(self.member_leases.crashes_before_us());
        self.probation.begin_after(self.crashes, now, self.timing, &mut self.notes);
        if let Some((snapshot, sent)) = self.first_snapshot.take() {
            self.observe_shards(&snapshot, sent, now);
        }
    }

    fn observe_shards(&mut self, snapshot: &Snapshot, sent: Moment, now: Moment) {
        for (shard, state) in (0..).zip(&mut self.shard_states) {
            state.lease.observe(snapshot.shards.get(&shard), sent, now);
        }
    }

    /// Returns whether a hand-over is under way.
    fn take_part(&mut self, health: &Health, now: Moment, step: &mut Step) -> bool {
        if now >= self.beat + self.timing.renew_every() {
            self.beat = now;
        }
        self.recheck_after_refusal(health, now);
        let rivalry = RivalryInput {
            me: &self.me,
            profile: &self.profile,
            others: self.member_leases.others().map(|(member, _)| member).collect(),
            leases: self.shard_states.iter().map(|state| &state.lease).collect(),
            longest_lease: self.member_leases.longest_lease(self.timing),
        };
        self.rivalry.review(&rivalry, now);
        let mut members = self.member_leases.attending(self.polling.horizon(now), self.timing);
        // A rival of a release that knows of no rivals would take what it is offered.
        members.retain(|it| self.shard_states.len() == 1 || !are_rivals(&self.profile, &it.profile));
        let intent = match self.leaving_since {
            Some(since) => Intent::Leave { since },
            None if health.barred || self.rivalry.must_wait => Intent::Barred,
            None if self.member_leases.drain_requested() => Intent::Drain,
            None if self.is_plan_misled(health) => Intent::Stay,
            // A member that is late may be back in a moment, and want back what was moved.
            None if self.polling.can_judge(now) && self.member_leases.len() == members.len() => {
                Intent::Rebalance
            }
            None => Intent::Stay,
        };

        let leases = self.shard_states.iter().map(|state| &state.lease);
        let mut view = RingView::new(now, self.timing, &self.me, &self.polling, &members, leases)
            .with_standbys(&mut self.standby_lines);
        view.pace = self.pace;
        // Until the others can see this replica, it has no place in any line.
        let is_known =
            self.member_leases.has_published() || now.since(self.joined_at) >= self.timing.overdue_after();
        let is_staying = matches!(intent, Intent::Stay | Intent::Rebalance | Intent::Drain);
        let input = StepInput {
            view: &view,
            health,
            arrivals: self.member_leases.arrivals(),
            intent,
            beat: self.beat,
            may_campaign: is_known && now >= self.bids_from.max(self.rivalry.bids_from) && is_staying,
            may_even_out: self.list_turn.is_server_free(&view) || self.profile.standbys == 0,
            standbys: if is_staying { self.profile.standbys.into() } else { 0 },
            former: self.former.as_ref(),
            is_founding: self
                .founding
                .founded_at()
                .is_some_and(|at| now.since(at) < FOUNDING + self.timing.exchange()),
            longest_lease: self.member_leases.longest_lease(self.timing),
            announced_until: self.member_leases.announced_until(),
        };
        let mut is_busy = false;
        for (shard, state) in (0..).zip(&mut self.shard_states) {
            is_busy |= state.step(&input, self.profile.shards.contains(&shard), &mut self.probation, step);
        }
        // In cluster scope one LIST brings every shard, so a standby goes along with one that is made anyway.
        let is_listing = self.profile.namespaces.is_empty()
            && step.orders.shards.keys().any(|shard| !health.shards.contains_key(shard));
        let is_waiting = self.shard_states.iter().any(|it| it.standby.state == Some(StandbyState::Waiting));
        let may_list = self.list_turn.has_come(is_waiting, &view) || is_listing;
        for (shard, state) in (0..).zip(&mut self.shard_states) {
            state.stand_by(&input, self.profile.shards.contains(&shard), may_list, step);
        }
        let states = (0..).zip(self.shard_states.iter().map(|state| state.standby.state));
        let holds_any = self.shard_states.iter().any(|state| state.claim.is_some());
        self.arrival.review(&view, states, holds_any, self.joined_at);
        // After the shards, so that the feeds of a shard just lost go on as probes and are not started anew.
        for (check, since) in self.probation.probes() {
            step.orders.probes.entry(check).or_insert(since);
        }
        self.attend(health, &members, now, step);
        is_busy
    }

    /// The API server authorises a watch only when it opens. After one refusal, open them all again
    /// to learn the whole extent at once.
    fn recheck_after_refusal(&mut self, health: &Health, now: Moment) {
        let is_news = |shard: &Shard| {
            let state = self.shard_states.get(usize::from(*shard));
            state.and_then(|state| state.claim.as_ref()).is_some_and(|claim| !claim.is_troubled())
        };
        let mut reports =
            health.shards.iter().filter(|(shard, _)| is_news(shard)).flat_map(|(_, it)| &it.reports);
        if reports.any(|report| report.failure.as_ref().is_some_and(|cause| cause.refused))
            && self.rechecked_at.is_none_or(|at| now.since(at) >= self.timing.window())
        {
            self.rechecked_at = Some(now);
            self.shard_states
                .iter_mut()
                .filter_map(|state| state.claim.as_mut())
                .for_each(|claim| claim.recheck_since = now);
        }
    }

    /// Keeps this replica's member Lease true, and deletes it at the end.
    fn attend(&mut self, health: &Health, members: &[Arc<MemberRecord>], now: Moment, step: &mut Step) {
        if let Some(since) = self.leaving_since {
            let is_empty_handed =
                self.shard_states.iter().all(|state| state.claim.is_none() && !state.lease.is_in_flight());
            self.has_left = (is_empty_handed && self.member_leases.withdraw(now, self.timing, step))
                || now.since(since) >= LEAVE_WITHIN;
            if is_empty_handed {
                return;
            }
        }
        if self.polling.can_judge(now) {
            self.member_leases.sweep(self.pace.grace, now, self.timing, step);
        }
        if !self.polling.can_judge(now) || self.pace.slow_alone_since.is_some() {
            self.probation.interrupt(now);
        }
        let is_shared = |check: &Check| {
            let troubles =
                self.shard_states.iter().filter_map(|state| state.lease.record()?.trouble.as_ref());
            troubles.filter(|it| it.quarantined).flat_map(|it| &it.faults).any(|fault| *fault.check == *check)
        };
        let faults = self.probation.review(health, is_shared, now, self.timing, &mut step.notes);
        let is_attending = |holder: &str| members.iter().any(|member| &*member.holder == holder);
        let record = MemberRecord {
            holder: Arc::clone(&self.me),
            duration: self.announcement(health, now),
            latency: self.pace.own,
            failing: health.failing.clone(),
            operator: health.operator.clone(),
            drain_requested: self.member_leases.drain_requested(),
            profile: Arc::clone(&self.profile),
            standing: Standing {
                eligible: self.is_eligible()
                    && !health.barred
                    && !health.steps_aside
                    && !self.rivalry.must_wait,
                leaving: self.leaving_since.is_some(),
                faults,
                crashes: NonZeroU8::new(self.crashes)
                    .filter(|_| now.since(self.joined_at) < CRASHES_FORGOTTEN_AFTER),
            },
            offers: (0..)
                .zip(&self.shard_states)
                .filter_map(|(shard, state)| Some((shard, state.offer(is_attending)?.clone())))
                .collect(),
            standby: self.standby(),
        };
        self.member_leases.publish(record, self.beat, now, self.timing, step);
    }

    /// The duration of the member Lease: long enough for every stretch that a shard's Lease has, or
    /// may be given before the next renewal is answered.
    fn announcement(&self, health: &Health, now: Moment) -> Duration {
        let timing = self.timing;
        let covers =
            health.shards.values().filter_map(|shard| shard.wanted_cover).map(|it| timing.covering(it));
        let wanted = covers.fold(timing.stretch(), Duration::max);
        let ahead = wanted + timing.renewal_cycle() + timing.renew_every();
        let claims = self.shard_states.iter().filter_map(|state| state.claim.as_ref());
        let remaining = claims.map(|claim| claim.stretch.until.since(now)).fold(timing.period, Duration::max);
        let duration = if wanted > timing.period { remaining.max(ahead) } else { remaining };
        if duration > timing.period { whole_seconds(duration).min(*LEASE_PERIODS.end()) } else { duration }
    }
}
