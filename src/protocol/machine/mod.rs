//! One replica as a pure state machine: answers, events and the time go in, requests and orders come out. It joins
//! the [`Kernel`], the policy and the [`Contact`]. The driver and the simulation run this same code.

mod beat;
mod joining;
mod map;
mod orders;
mod step;
mod summary;

use std::sync::Arc;
use std::time::Duration;

use crate::protocol::contact::Contact;
use crate::protocol::policy::candidacy::Candidacies;
use crate::protocol::policy::holdings::Holdings;
use crate::protocol::policy::peers::Peers;
use crate::protocol::policy::probation::Probation;
use crate::protocol::policy::standby::Standbys;
use crate::protocol::policy::troubles::Troubles;
use crate::protocol::{
    Clock, Holder, Kernel, LeaseId, MemberRecord, Moment, Note, Permits, Profile, RequestError, Revision,
    Snapshot, Step, Stored, Timing, Write, millis, secs,
};

/// A leaving replica serves this long while successors warm, and is done after this long whatever has happened.
const LEAVE_TIMEOUT: Duration = millis(3500);
pub(crate) const LEAVE_WITHIN: Duration = secs(5);

/// How long a new holder may need to begin, and a live one to release a shard.
const HAND_OVER: Duration = millis(1500);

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

    fn send(&mut self, write: Option<Write>, clock: &Clock, step: &mut Step) {
        if let Some(write) = write.filter(|it| self.contact.may_write(&it.id, clock)) {
            let wait = self.contact.write(&write.id, write.expected.clone(), self.timing, clock);
            step.writes.push((write, wait));
        }
    }
}
