//! One replica as a pure state machine: answers, events and the time go in, requests and orders come out. It joins
//! the [`Kernel`], the policy and the [`Contact`]. The driver and the simulation run this same code.

use std::collections::BTreeMap;
use std::num::NonZeroU8;
use std::sync::Arc;
use std::time::Duration;

use super::beats::Beating;
use super::contact::Contact;
use super::policy::candidacy::{Candidacies, Input};
use super::policy::holdings::{Bar, Holdings};
use super::policy::peers::{Peer, Peers, TOO_SLOW};
use super::policy::probation::Probation;
use super::policy::ring::Ring;
use super::policy::standby::Standbys;
use super::policy::troubles::Troubles;
use crate::protocol::{
    Assignment, CRASHES_FORGOTTEN_AFTER, Check, Clock, Config, Health, Holder, Kernel, LONGEST_PERMIT,
    Latency, LeaseId, Map, MemberRecord, Moment, Move, Note, Orders, Permits, Profile, Reason, Record,
    Report, RequestError, Revision, Seat, Shard, Snapshot, Stage, StandbyState, Step, Stored, Summary,
    Testimony, Timing, Write, millis, secs,
};

/// A leaving replica serves this long while successors warm, and is done after this long whatever has happened.
const LEAVE_TIMEOUT: Duration = millis(3500);
pub(crate) const LEAVE_WITHIN: Duration = secs(5);

/// How long a new holder may need to begin, and a live one to release a shard.
const HAND_OVER: Duration = millis(1500);

/// A feed that has waited this long is held up. One 410 or one short 429 is routine.
const LONG_WAIT: Duration = secs(3);

/// How long before a dead holder's permit ends a watch of one second is opened, to prove that no write was missed.
const CATCH_UP_LEAD: Duration = millis(950);

#[derive(Debug)]
pub(crate) struct Machine {
    kernel: Kernel,
    contact: Contact,
    peers: Peers,
    troubles: Troubles,
    candidacies: Candidacies,
    holdings: Holdings,
    standbys: Standbys,
    probation: Probation,
    /// What our next beat will say.
    draft: MemberRecord,
    permits: Permits,
    /// As of the last step.
    timing: Timing,
    /// How many processes of this identity have crashed in a row before this one.
    crashes: u8,
    /// When the map was first known, or until then when the Leases were.
    joined_at: Option<Moment>,
    has_joined: bool,
    beat_at: Moment,
    /// When a feed was last kept waiting for long, and when the ring was last not calm.
    held_up_at: Option<Moment>,
    unrest_at: Moment,
    latency_changed_at: Option<Moment>,
    /// Every watch is to be opened again that is older than this.
    recheck_since: Moment,
    other_format: Option<u32>,
    awaits_rival: bool,
    leaving_since: Option<Moment>,
    pub(crate) has_left: bool,
    notes: Vec<Note>,
}

impl Machine {
    /// A ring that does not exist yet gets `profile.count` shards.
    pub(crate) fn new(me: Holder, profile: Profile, permits: Permits, period: Duration, now: Moment) -> Self {
        let profile = Arc::new(Profile { period_seconds: Some(period.as_secs()), ..profile });
        Self {
            kernel: Kernel::new(Arc::clone(&me), Arc::clone(&profile)),
            contact: Contact::new(now),
            peers: Peers::default(),
            troubles: Troubles::default(),
            candidacies: Candidacies::default(),
            holdings: Holdings::default(),
            standbys: Standbys::default(),
            probation: Probation::default(),
            draft: MemberRecord { holder: me, profile, duration: period, ..MemberRecord::default() },
            permits,
            timing: Timing::new(period),
            crashes: 0,
            joined_at: None,
            has_joined: false,
            beat_at: now,
            held_up_at: None,
            unrest_at: now,
            latency_changed_at: None,
            recheck_since: Moment::default(),
            other_format: None,
            awaits_rival: false,
            leaving_since: None,
            has_left: false,
            notes: Vec::new(),
        }
    }

    /// Takes in what the state directory tells: a process that has ended, with the time from which no write of it
    /// lands, and a count of crashes that the Leases may no longer show.
    pub(crate) fn follow(&mut self, former: Option<(Holder, Moment)>, crashes: u8) {
        (self.kernel.view.ended, self.crashes) = (former, crashes);
    }

    /// What became of the [`Step::list`] that was sent at `sent`.
    pub(crate) fn listed(&mut self, sent: Moment, answer: Result<Snapshot, RequestError>, now: Moment) {
        let found = answer.as_ref().map_err(|&error| error);
        let note = self.contact.listed(&self.kernel.view, sent, found, !self.troubles.is_empty(), now);
        if matches!(note, Some(Note::Restored)) {
            self.kernel.view.forget(now);
        }
        if note.is_some() {
            self.recheck_since = now;
        }
        self.notes.extend(note);
        if let Some(snapshot) = answer.ok().filter(|_| self.contact.listed == Some(sent)) {
            self.kernel.listed(snapshot, sent, now);
        }
    }

    /// An event of the last [`Step::watch`]. `None` is a deletion.
    pub(crate) fn changed(&mut self, id: LeaseId, stored: Option<Stored>, revision: Revision, now: Moment) {
        self.contact.heard(revision);
        self.kernel.changed(id, stored, revision, now);
    }

    pub(crate) fn watch_ended(&mut self, is_clean: bool, now: Moment) {
        self.contact.watch_ended(is_clean, now);
    }

    /// What became of the one of [`Step::writes`] that was sent at `sent`.
    pub(crate) fn written(
        &mut self,
        id: &LeaseId,
        sent: Moment,
        answer: Result<Revision, RequestError>,
        now: Moment,
    ) {
        self.contact.written(id, sent, answer, self.timing, now);
    }

    /// Hands everything over and withdraws from the ring.
    pub(crate) fn leave(&mut self, now: Moment) {
        self.leaving_since.get_or_insert(now);
    }

    pub(crate) fn timing(&self) -> Timing {
        self.timing
    }

    /// The other members that are alive.
    pub(crate) fn others(&self) -> Vec<Arc<MemberRecord>> {
        self.peers.live().cloned().collect()
    }

    fn own_id(&self) -> LeaseId {
        LeaseId::Member(self.kernel.name().to_owned())
    }

    fn is_in_touch(&self, now: Moment) -> bool {
        self.kernel.own().is_some() && self.contact.is_in_touch(&self.own_id(), self.timing, now)
    }

    pub(crate) fn summary(&self, health: &Health, now: Moment) -> Summary {
        let Self { draft, timing, .. } = self;
        let ready_for = |shard| {
            let ready = self.peers.live().filter(|it| it.standby_for(shard) == Some(StandbyState::Ready));
            (shard, ready.map(|it| Arc::clone(&it.holder)).collect())
        };
        let held = self.holdings.wanted().into_iter().filter(|_| draft.profile.standbys > 0);
        let quarantined = draft.troubles.iter().filter(|it| it.stage == Stage::Quarantined);
        let reports = quarantined
            .flat_map(|it| &it.shards)
            .filter_map(|it| health.shards.get(it))
            .flat_map(|it| &it.reports);
        let latency = self.peers.live().map(|it| it.latency).fold(draft.latency, Latency::shared_with);
        Summary {
            arriving: !self.standbys.has_arrived,
            standby: draft.standby.clone(),
            standbys_of_held: held.map(ready_for).collect(),
            profile: Arc::clone(&draft.profile),
            in_touch: self.is_in_touch(now),
            eligible: self.probation.is_eligible(),
            slowness: latency.is_slow().then_some(Timing { latency, ..*timing }),
            leaving: self.leaving_since.is_some(),
            awaits_rival: self.awaits_rival,
            quarantined: reports
                .filter(|it| it.is_unproven(now, *timing))
                .map(|it| Arc::clone(&it.check))
                .collect(),
        }
    }

    pub(crate) fn step(&mut self, health: &Health, now: Moment) -> Step {
        let (clock, mut step) =
            (&Clock::at(now), Step { notes: std::mem::take(&mut self.notes), ..Step::default() });
        self.measure(health, now);
        let mut is_busy = true;
        match self.kernel.view.map.clone() {
            Some(map) => is_busy = self.take_part(&map, health, clock, &mut step),
            None => self.found(clock, &mut step),
        }
        if let Some(since) = self.leaving_since {
            let is_gone = self.kernel.own().is_none() && self.kernel.roles().next().is_none();
            self.has_left = is_gone || clock.has_come(since + LEAVE_WITHIN);
        }
        self.contact.read(&self.kernel.view, is_busy, self.timing, clock, &mut step);
        if step.notes.iter().any(|note| matches!(note, Note::Silence)) {
            self.recheck_since = now;
            clock.wake_at(now);
        }
        Step { wake_at: clock.alarm(), ..step }
    }

    fn measure(&mut self, health: &Health, now: Moment) {
        let mut reports = health.shards.values().flat_map(|shard| &shard.reports);
        let is_waiting =
            reports.any(|it| it.waiting_since.is_some_and(|since| now.since(since) >= LONG_WAIT));
        self.held_up_at =
            is_waiting.then_some(now).or(self.held_up_at).filter(|&at| now.since(at) < self.timing.period);
        let latency =
            self.contact.measure(&self.kernel.view, self.held_up_at.is_some(), &mut self.timing, now);
        if latency.sustained() != self.draft.latency.sustained() {
            self.latency_changed_at = Some(now);
        }
        (self.draft.latency, self.timing.latency) = (latency, latency);
        self.timing.latency.held_up &= self.peers.live().all(|member| member.latency.held_up);
    }

    /// Writes the first map. If other Leases show that there has been one, those who know it get a lease period to
    /// put it back.
    fn found(&mut self, clock: &Clock, step: &mut Step) {
        let view = &self.kernel.view;
        if view.listed.is_none() || self.leaving_since.is_some() || self.note_format(step) {
            return;
        }
        let view = &self.kernel.view;
        let stored = match view.leases.get(&LeaseId::Config).map(|known| &known.stored.record) {
            Some(Record::Config(Config { shards, .. })) => *shards,
            _ => None,
        };
        let is_lost = view.members().any(|(_, member, _)| !member.is_former || stored.is_none());
        if is_lost && self.joined_at.is_none() {
            step.notes.push(Note::MapUnreadable);
        }
        let since = *self.joined_at.get_or_insert(clock.now);
        if !is_lost || clock.has_come(since + self.timing.period) {
            let shards = vec![Assignment::default(); stored.unwrap_or(self.draft.profile.count).into()];
            self.send(Some(self.kernel.propose(shards, Duration::ZERO, clock)), clock, step);
        }
    }

    /// Returns whether a Lease has a newer format.
    fn note_format(&mut self, step: &mut Step) -> bool {
        let view = &self.kernel.view;
        let format = view.newer_format().or(view.has_other_format().then_some(1));
        if std::mem::replace(&mut self.other_format, format) != format {
            step.notes.extend(format.map(Note::OtherFormat));
        }
        format > Some(1)
    }

    fn send(&mut self, write: Option<Write>, clock: &Clock, step: &mut Step) {
        let is_new = |write: &Write| step.writes.iter().all(|(sent, _)| sent.id != write.id);
        if let Some(write) = write.filter(|it| self.contact.may_write(&it.id, clock) && is_new(it)) {
            let wait = self.contact.write(&write.id, write.expected.clone(), self.timing, clock.now);
            self.contact.may_write(&write.id, clock);
            step.writes.push((write, wait));
        }
    }

    /// Goes by the map's shard count, once every claim under another has been released. Returns whether it has
    /// changed to that just now.
    fn recount(&mut self, map: &Map, clock: &Clock, step: &mut Step) -> bool {
        let is_due = !self.has_joined || self.draft.profile.count != map.count();
        let profile = is_due.then(|| Arc::new(self.draft.profile.with_count(map.count())));
        let Some(profile) =
            profile.filter(|it| self.holdings.is_empty() && self.kernel.recount(Arc::clone(it)))
        else {
            return false;
        };
        step.notes.push(Note::Counted { shards: profile.count, asked_for: profile.asked_count });
        if std::mem::replace(&mut self.has_joined, true) {
            // The caches are divided anew, and nothing is dropped until the next step has seen them so.
            step.orders.shards = profile.shards.iter().map(|&shard| (shard, Default::default())).collect();
            (self.troubles, self.candidacies, self.draft.troubles, self.draft.standby) = Default::default();
        } else {
            // A process that exits cleanly deletes its Lease. So if ours names an earlier one, that has crashed.
            let earlier = self.kernel.view.member(self.kernel.name()).map(|(it, _)| it.standing.crashes);
            let published = earlier.map_or(0, |crashes| crashes.map_or(1, |it| it.get().saturating_add(1)));
            (self.crashes, self.joined_at) = (self.crashes.max(published), Some(clock.now));
            self.probation.begin_after(self.crashes, clock.now, self.timing, &mut step.notes);
        }
        self.draft.profile = profile;
        clock.wake_at(clock.now);
        true
    }

    /// Returns whether a hand-over is under way.
    fn take_part(&mut self, map: &Map, health: &Health, clock: &Clock, step: &mut Step) -> bool {
        let (me, timing, now) = (Arc::clone(&self.draft.holder), self.timing, clock.now);
        let is_superseded = self.note_format(step);
        if self.recount(map, clock, step) {
            return true;
        }
        self.peers.observe(&self.kernel, &me, now);
        self.peers.judge(
            self.kernel.own().map(|own| &**own),
            &health.sightings,
            &mut self.contact,
            timing,
            clock,
        );
        self.update_standing(map, health, is_superseded, clock, step);
        self.follow_map(map, health, clock, step);

        let draft = self.draft.clone();
        let is_suspect = |peer: &Peer| {
            peer.challenged_at().is_some() && (peer.is_live() || peer.record.claims().next().is_some())
        };
        let is_in_doubt = self.peers.0.values().any(is_suspect) || !self.is_in_touch(now);
        let ring = Ring::new(&draft, self.peers.live().map(|it| &**it), map, is_in_doubt);
        let (mut taken, mut resharded) = (Vec::new(), None);
        if draft.profile.count == map.count() {
            let (troubles, shortcomings) =
                self.troubles.review(&ring, health, timing, clock, &mut step.notes);
            if !shortcomings.is_empty() {
                self.probation.begin(&shortcomings, now, timing, &mut step.notes);
            }
            self.unrest_at = if ring.is_calm { self.unrest_at } else { now };
            let is_settled = clock.has_come(self.unrest_at + HAND_OVER);
            let (wrote, improved_at) =
                (self.contact.wrote, self.troubles.improved_at.max(self.contact.failed_at));
            let input = Input {
                ring: &ring,
                peers: &self.peers,
                health,
                timing,
                clock,
                wrote,
                is_settled,
                improved_at,
                latency_changed_at: self.latency_changed_at,
            };
            taken = self.candidacies.review(&input, &mut step.orders, &mut step.notes);
            let asked_count = ring.asked_count().filter(|_| self.other_format.is_none());
            let standby = self.standbys.review(&input, asked_count.is_some(), &mut step.orders);
            let is_serving = !self.holdings.is_empty() && self.holdings.is_steady();
            self.standbys.review_arrival(&input, is_serving, self.joined_at.unwrap_or(now));
            resharded = asked_count.and_then(|count| ring.resharded(count));
            if troubles != draft.troubles {
                // Our place in each line has changed, so nothing is taken before the next step.
                taken.clear();
                clock.wake_at(now + millis(1));
            }
            (self.draft.troubles, self.draft.standby) = (troubles, standby);
        } else {
            health.shards.keys().for_each(|&shard| _ = step.orders.shards.entry(shard).or_default());
        }
        self.awaits_rival = ring.has_rival();
        step.testimony = self.testimony(&ring, &step.orders, now);
        let (is_busy, is_first) = (!ring.is_calm || !self.holdings.is_steady(), ring.rank().0 == 0);
        self.order_rechecks(health, clock, &mut step.orders);

        if !is_superseded {
            let taken = if self.awaits_rival { Vec::new() } else { taken };
            self.write_map(map, (resharded, taken), (health, is_first), clock, step);
            self.clear_the_way(is_first, clock, step);
            self.beat(health, clock, step);
        }
        is_busy
    }

    /// Works out whether this replica may have shards, and what else its next beat says about it.
    fn update_standing(
        &mut self,
        map: &Map,
        health: &Health,
        is_superseded: bool,
        clock: &Clock,
        step: &mut Step,
    ) {
        let (timing, now) = (self.timing, clock.now);
        let sustained = self.draft.latency.sustained();
        let is_slow_alone =
            sustained >= TOO_SLOW && self.peers.live().any(|it| it.latency.worst() * 2 < sustained);
        if is_slow_alone || !self.is_in_touch(now) || self.contact.back_at == now {
            self.probation.interrupt(now);
        }
        let is_shared = |check: &Check| {
            let holders = self.peers.live().filter(|member| map.gives_any(&member.holder));
            let quarantined = holders.flat_map(|it| &it.troubles).filter(|it| it.stage == Stage::Quarantined);
            quarantined.flat_map(|it| &it.faults).any(|fault| *fault.check == *check)
        };
        let faults = self.probation.review(health, is_shared, now, timing, &mut step.notes);

        // A replica that leaves serves on while another could still take over from it.
        let is_successor = |it: &Arc<MemberRecord>| {
            let is_able = !it.standing.leaving && !it.standing.absent;
            is_able && it.profile.shards.iter().any(|&shard| map.holder(shard) == Some(&self.draft.holder))
        };
        let is_done = self.leaving_since.is_some_and(|since| {
            clock.has_come(since + LEAVE_TIMEOUT - timing.lag * 2)
                || health.has_stopped
                || !self.peers.live().any(is_successor)
        });
        let has_settled = self.joined_at.is_some_and(|at| now.since(at) >= CRASHES_FORGOTTEN_AFTER);
        let standing = &mut self.draft.standing;
        standing.absent = is_done || health.barred || self.awaits_rival || is_superseded;
        standing.eligible = self.probation.is_eligible() && !standing.absent && !health.steps_aside;
        (standing.leaving, standing.polls) = (self.leaving_since.is_some(), self.contact.polls);
        (standing.challenges, standing.faults) = (self.peers.challenges(), faults);
        standing.deadlines_void = health.deadlines_void;
        standing.crashes = NonZeroU8::new(self.crashes).filter(|_| !has_settled);
        // A deleted or garbled Lease is put back as it was.
        if let Some(own) = self.kernel.own().filter(|own| own.beat.is_some()) {
            self.draft.drain_requested = own.drain_requested;
        }
    }

    /// Claims and releases shards as the map says, and orders their gates.
    fn follow_map(&mut self, map: &Map, health: &Health, clock: &Clock, step: &mut Step) {
        let (me, standing, now) = (&self.draft.holder, &self.draft.standing, clock.now);
        let is_recounted = map.count() == self.draft.profile.count;
        let bar: Bar = match () {
            () if standing.absent && standing.leaving => Some("shutting down"),
            () if standing.absent => Some("it cannot serve"),
            () if self.other_format.is_some() => Some("a replica of an earlier release has come"),
            () => (!is_recounted).then_some("the shard count has changed"),
        };
        self.kernel.review(clock).into_iter().for_each(|from| self.contact.want_list(from));
        let forfeited = self.holdings.review((me, bar), (&self.kernel, map), health, now, &mut step.notes);
        if !forfeited.is_empty() {
            let reports =
                forfeited.iter().filter_map(|shard| health.shards.get(shard)).flat_map(|it| &it.reports);
            let failing: Vec<&Report> = reports.filter(|it| it.is_unproven(now, self.timing)).collect();
            self.probation.begin(&failing, now, self.timing, &mut step.notes);
        }
        if bar.is_none() {
            self.holdings.adopt(me, map, &mut self.candidacies, now);
        }
        let quiet_from =
            |shard| health.shards.get(&shard).map_or(Some(Moment::default()), |it| it.quiet_from);
        self.kernel.wish(&self.holdings.wanted(), quiet_from, clock);
        // Another claims what the map gives us, so the watch may have lost a change of the map.
        if self.holdings.is_steady()
            && self.holdings.wanted().iter().any(|&it| self.kernel.obstacles(it).next().is_some())
        {
            self.contact.want_list(self.contact.listed.unwrap_or_default() + secs(1));
        }
        if self.holdings.is_closing() {
            clock.wake_at(now + millis(10));
        }

        // While replicas of format 1 serve, the shards that will be ours are kept warm.
        let given =
            (0..map.count()).filter(|&it| map.holder(it) == Some(me) && is_recounted && !standing.absent);
        let outlives = if self.permits(health).on_demand { self.timing.period } else { Duration::ZERO };
        for shard in self.kernel.roles().map(|(shard, _)| shard).chain(given) {
            let permit = self.kernel.permit(shard).filter(|_| self.holdings.is_serving(shard));
            let order = step.orders.shards.entry(shard).or_default();
            (order.is_needed, order.valid_until) = (true, permit.map(|until| until + outlives));
            order.permit_until = permit.unwrap_or_default();
            order.valid_until.into_iter().for_each(|until| _ = clock.has_come(until));
        }
    }

    /// A write that the server may store at any time is waited for longer.
    fn permits(&self, health: &Health) -> Permits {
        let is_too_short = health.deadlines_void && self.permits.on_demand;
        if is_too_short { Permits::lasting(self.timing.period) } else { self.permits }
    }

    /// Asks for fresh watches where a takeover may soon rest on them, and for the probes.
    fn order_rechecks(&self, health: &Health, clock: &Clock, orders: &mut Orders) {
        for (&shard, order) in &mut orders.shards {
            let claiming = self.peers.0.values().filter(|peer| peer.record.claims().any(|it| it == shard));
            let takeovers = claiming.filter_map(|peer| {
                let (challenged, last_window) = (peer.challenged_at()?, peer.permit_end - CATCH_UP_LEAD);
                Some(if clock.has_come(last_window) { challenged.max(last_window) } else { challenged })
            });
            let own = [order.recheck_since, self.recheck_since, self.troubles.recheck_since(shard)];
            order.recheck_since =
                takeovers.filter(|_| health.shards.contains_key(&shard)).chain(own).max().unwrap_or_default();
        }
        for (check, since) in self.troubles.probes.clone().into_iter().chain(self.probation.probes()) {
            let ordered = orders.probes.entry(check).or_default();
            *ordered = since.max(*ordered);
        }
    }

    /// A replica that is out of touch would not hear its witnesses.
    fn testimony(&self, ring: &Ring<'_>, orders: &Orders, now: Moment) -> Testimony {
        let mut seen = BTreeMap::new();
        for (&feed, &revision) in self.peers.live().flat_map(|member| &member.seen) {
            seen.entry(feed).and_modify(|it| *it = revision.max(*it)).or_insert(revision);
        }
        let is_at_stake = |shard: &Shard| orders.shards.is_empty() || orders.shards.contains_key(shard);
        let shards = self.draft.profile.shards.iter().copied().filter(is_at_stake);
        let witnessed = shards.filter(|&shard| self.is_in_touch(now) && ring.is_witnessed(shard)).collect();
        // All have seen the last change of the map at about the same time, so their turns count from there.
        let ((rank, members), config) = (ring.rank(), self.kernel.view.leases.get(&LeaseId::Config));
        let cycle = self.timing.period * members.min(3) * 10 / 9;
        let turn = config.map(|known| known.since).unwrap_or_default() + cycle * rank / members;
        Testimony { seen, witnessed, turn, cycle }
    }

    /// Gives this replica the shards that it has `taken`, and takes the names of those who are gone off the map.
    fn write_map(
        &mut self,
        map: &Map,
        (resharded, taken): (Option<Vec<Assignment>>, Vec<(Shard, Move)>),
        (health, is_first): (&Health, bool),
        clock: &Clock,
        step: &mut Step,
    ) {
        let (me, period) = (&self.draft.holder, self.timing.period);
        let has_gone = |holder: &Holder| match self.peers.0.get(holder) {
            Some(peer) => is_first && !peer.is_live() && clock.has_come(peer.heard_at + period),
            None => {
                self.draft.standing.leaving
                    && self.draft.standing.absent
                    && self.kernel.roles().next().is_none()
            }
        };
        // A member has moved to another Lease, and its seat keeps the dead twin's from being deleted.
        let keeps_a_twin = |holder: &Holder, seat: &Seat| {
            let occupant = self.kernel.view.member(&seat.lease).map(|(it, _)| &it.holder);
            occupant.is_some_and(|it| it != holder && it != me && has_gone(it))
        };
        let permit = self.permits(health).next(health, self.timing);
        // On a slow server a longer seat takes long to get, so it is asked for before it is needed.
        let is_slow = self.timing.latency.is_slow() && permit > period * 4 / 5;
        let needed = if is_slow { permit * 3 / 2 } else { permit };
        let longest = if needed > period { needed * 2 } else { period };
        let stored = self.kernel.view.leases.get(&LeaseId::Config).map(|known| &known.stored.record);
        let is_due = resharded.is_some()
            || !taken.is_empty()
            || map.seats.iter().any(|(holder, seat)| has_gone(holder) || keeps_a_twin(holder, seat))
            || !matches!(stored, Some(Record::Config(Config { map: Some(_), .. })))
            || (map.gives_any(me)
                && self.kernel.longest_permit().is_none_or(|it| it < needed.min(LONGEST_PERMIT)));
        if !is_due || self.kernel.own().is_none_or(|own| own.beat.is_none()) {
            return;
        }

        let mut shards = resharded.unwrap_or_else(|| map.shards.clone());
        for assignment in &mut shards {
            if let Some(holder) = assignment.holder.take_if(|holder| has_gone(holder)) {
                let (reason, detail) = if holder == *me {
                    (Reason::Drain, "shutting down")
                } else {
                    (Reason::Expired, "it does not answer")
                };
                assignment.last_move = Some(Move::new(Some(&holder), reason, detail));
            }
        }
        for (shard, cause) in taken {
            if let Some(it) = shards.get_mut(usize::from(shard)) {
                let transitions = it.transitions.saturating_add(1);
                *it = Assignment { holder: Some(Arc::clone(me)), transitions, last_move: Some(cause) };
            }
        }
        let write =
            Some(self.kernel.propose(shards, longest, clock)).filter(|write| write.record.as_ref() != stored);
        self.send(write, clock, step);
    }

    /// Fences the claims that keep us from a shard, and deletes the Leases of those who are gone.
    fn clear_the_way(&mut self, is_first: bool, clock: &Clock, step: &mut Step) {
        let (kernel, timing) = (&self.kernel, self.timing);
        let is_dead =
            |member: &MemberRecord| self.peers.0.get(&member.holder).is_none_or(|peer| !peer.is_live());
        let mut writes = kernel.see_to_former_ring(clock);
        for (shard, since) in self.holdings.pending() {
            // A live member releases the shard by itself, and says what it has written.
            let is_late = || clock.has_come(since + HAND_OVER + timing.allowance(clock.now));
            let obstacles = kernel
                .obstacles(shard)
                .filter(|name| kernel.view.member(name).is_some_and(|it| is_dead(it.0)) || is_late());
            writes.extend(obstacles.filter_map(|name| kernel.fence(name, clock)));
        }
        for (name, member, known) in
            kernel.view.members().filter(|(_, it, _)| !it.is_former && it.holder != self.draft.holder)
        {
            // A successor that has only just started must count the permit from then, so the others help.
            let is_replaced = kernel.view.map.as_ref().is_some_and(|map| !map.gives_any(&member.holder))
                && member.claims().next().is_some()
                && clock.has_come(kernel.view.permit_end(member, known) + millis(300));
            let is_in_the_way = is_dead(member) && (self.other_format.is_some() || is_replaced);
            if is_in_the_way || (is_first && is_dead(member) && clock.has_come(known.since + timing.period)) {
                writes.extend(
                    kernel
                        .fence(name, clock)
                        .or_else(|| kernel.sweep(name).filter(|_| name != kernel.name())),
                );
            }
        }
        writes.into_iter().for_each(|write| self.send(Some(write), clock, step));
    }

    /// Writes our own Lease if that is due, and deletes it at the end.
    fn beat(&mut self, health: &Health, clock: &Clock, step: &mut Step) {
        let (kernel, standing) = (&self.kernel, &self.draft.standing);
        if standing.leaving && standing.absent && kernel.roles().next().is_none() {
            let withdrawal = kernel.own().and_then(|_| kernel.sweep(kernel.name()));
            if withdrawal.is_some() || kernel.own().is_none() {
                return self.send(withdrawal, clock, step);
            }
        }
        (self.draft.failing, self.draft.operator) = (health.failing.clone(), health.operator.clone());
        let (me, number) = (&self.draft.holder, kernel.own().and_then(|own| Some(own.beat.as_ref()?.number)));
        let is_challenged =
            self.peers.live().any(|it| number.is_some() && it.standing.challenges.get(me) == number.as_ref());
        let must_measure = self.peers.0.values().any(|it| it.is_live() && it.slow_since > Some(self.beat_at));
        let beating = Beating {
            kernel,
            draft: &self.draft,
            health,
            permits: self.permits(health),
            has_peers: self.peers.live().next().is_some(),
            is_asked: is_challenged || must_measure,
            last_sent: self.beat_at,
        };
        let (id, permit) = (self.own_id(), beating.permits.next(health, self.timing));
        let is_due = self.contact.is_writing(&id) || beating.is_due(self.timing, clock);
        if !is_due || !self.contact.may_write(&id, clock) {
            return;
        }
        let seen = health.sightings.iter().map(|it| (it.feed, it.revision)).collect();
        let duration = self.timing.period.max(crate::protocol::whole_seconds(self.timing.lag * 3));
        let record = MemberRecord { seen, duration, ..self.draft.clone() };
        let write = self.kernel.beat(record, permit, || health.written.clone(), clock);
        if self.own_id() != id {
            step.notes.push(Note::DuplicateIdentity { member: self.kernel.name().to_owned() });
        }
        self.beat_at = if write.is_some() { clock.now } else { self.beat_at };
        self.send(write, clock, step);
    }
}
