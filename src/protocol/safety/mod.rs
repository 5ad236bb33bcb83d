//! One writer for each shard. Only this module can make a write of a Lease, and only it gives leave to work.
//! Whatever the policy asks of it, the rule holds. `model.rs` checks that for every order of events in small rings.
//!
//! | Rule | Where |
//! |---|---|
//! | **Claim, then look.** A replica names a shard on its own Lease, and then lists the Leases. It holds the shard once no other Lease claims it. Of two that claim at once, at least one sees the other | [`Kernel::review`] |
//! | **Work only under a permit.** A beat states how long its sender may work. That counts from the sending, and the others count from when they saw it | [`Kernel::observe_own`], [`View::permit_end`] |
//! | **Release only when quiet.** A claim stays until no write under it can land | [`Kernel::wish`] |
//! | **Fence only after the permit.** Another's claims are struck out by compare-and-swap, so its next beat fails | [`Kernel::fence`] |
//! | **A missing Lease still counts.** The map has a seat for whoever may have a claim | [`View::is_haunted`], [`Kernel::propose`] |

mod former;
#[cfg(test)]
mod model;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::view::View;
use crate::protocol::{
    Assignment, Beat, CatchUp, Clock, Config, Holder, LastWrites, LeaseId, Map, MemberRecord, Moment,
    Profile, Record, Revision, Seat, Shard, Snapshot, Stored, Version, identity_of, margin, twin_name,
    whole_seconds,
};

/// How many unanswered beats are remembered. One that is forgotten and then stored gives no permit.
const MOST_UNANSWERED: usize = 32;

/// This replica's part in one shard. A claim goes down this list, and back to the top if its Lease is damaged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// No beat that names the shard is known to be stored.
    Claiming,
    /// One is, at this revision. It takes a LIST that is sent after `seen` to know of every earlier claim.
    Looking {
        seen: Moment,
        revision: Revision,
    },
    /// The view has every earlier claim, and some still stand.
    Waiting,
    Holding,
    /// The gate is shut, but a write may still land.
    Releasing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Claim {
    role: Role,
    /// Every beat from this number on names the shard.
    first_beat: u64,
    /// `None` until the shard has been held.
    permit_until: Option<Moment>,
}

/// One compare-and-swap.
#[derive(Clone, Debug)]
pub(crate) struct Write {
    pub(crate) id: LeaseId,
    /// `None` creates the Lease.
    pub(crate) expected: Option<Version>,
    /// `None` deletes it.
    pub(crate) record: Option<Record>,
    _made_here: (),
}

/// The rules of the table above, which tests switch off one by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Rule {
    Look,
    CountFromSending,
    ReleaseWhenQuiet,
    FenceAfterPermit,
    MissingLease,
}

#[derive(Clone, Debug)]
pub(crate) struct Kernel {
    me: Holder,
    profile: Arc<Profile>,
    /// What our Lease goes by: the identity, unless another running process has that too.
    name: String,
    /// How often such a process has been seen to write that Lease.
    twin_beats: u8,
    pub(crate) view: View,
    claims: BTreeMap<Shard, Claim>,
    next_beat: u64,
    /// The latest of our beats that the view has shown. `None` while our Lease is missing or damaged.
    stored_beat: Option<u64>,
    /// By number, when each beat since then was sent, and the permit that it states.
    unanswered: BTreeMap<u64, (Moment, Duration)>,
    /// The end of the permits so far. Every later beat covers that.
    promised_until: Moment,
    permit_until: Moment,
    #[cfg(test)]
    pub(crate) without: Option<Rule>,
}

impl Kernel {
    pub(crate) fn new(me: Holder, profile: Arc<Profile>) -> Self {
        Self {
            name: identity_of(&me).to_owned(),
            me,
            profile,
            twin_beats: 0,
            view: View::default(),
            claims: BTreeMap::new(),
            next_beat: 1,
            stored_beat: None,
            unanswered: BTreeMap::new(),
            promised_until: Moment::default(),
            permit_until: Moment::default(),
            #[cfg(test)]
            without: None,
        }
    }

    #[cfg_attr(not(test), allow(unused_variables, clippy::unused_self))]
    fn obeys(&self, rule: Rule) -> bool {
        #[cfg(test)]
        return self.without != Some(rule);
        #[cfg(not(test))]
        true
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn profile(&self) -> &Profile {
        &self.profile
    }

    /// Our own Lease as it is stored.
    pub(crate) fn own(&self) -> Option<&Arc<MemberRecord>> {
        self.view.member(&self.name).map(|(member, _)| member).filter(|member| member.holder == self.me)
    }

    pub(crate) fn role(&self, shard: Shard) -> Option<Role> {
        Some(self.claims.get(&shard)?.role)
    }

    pub(crate) fn roles(&self) -> impl Iterator<Item = (Shard, Role)> {
        self.claims.iter().map(|(&shard, claim)| (shard, claim.role))
    }

    /// Until when this replica may act in `shard`.
    pub(crate) fn permit(&self, shard: Shard) -> Option<Moment> {
        self.claims.get(&shard).filter(|claim| claim.role != Role::Releasing)?.permit_until
    }

    /// The end of the last permit, for whatever is or will be held.
    pub(crate) fn permit_until(&self) -> Moment {
        self.permit_until
    }

    /// What a new holder must have seen before it works.
    pub(crate) fn catch_up(&self) -> &CatchUp {
        &self.view.released
    }

    /// Takes in a LIST that was sent at `sent`.
    pub(crate) fn listed(&mut self, snapshot: Snapshot, sent: Moment, now: Moment) {
        let occupant = self.occupant();
        self.view.replace(snapshot, sent, now);
        self.observe_own(occupant, now);
    }

    /// Takes in an event of the watch.
    pub(crate) fn changed(&mut self, id: LeaseId, stored: Option<Stored>, revision: Revision, now: Moment) {
        let occupant = self.occupant();
        if self.view.update(id, stored, revision, now) {
            self.observe_own(occupant, now);
        }
    }

    /// Whose beat our Lease has, and which.
    fn occupant(&self) -> Option<(Holder, Option<u64>)> {
        let (member, _) = self.view.member(&self.name)?;
        Some((Arc::clone(&member.holder), member.beat.as_ref().map(|beat| beat.number)))
    }

    /// A beat counts once the view shows it, and not when it is answered. The view then has all that was written
    /// before it, so no replica goes on working that cannot read.
    fn observe_own(&mut self, occupant_before: Option<(Holder, Option<u64>)>, now: Moment) {
        let occupant = self.occupant();
        if occupant_before.is_some()
            && occupant != occupant_before
            && occupant.is_some_and(|it| it.0 != self.me)
        {
            self.twin_beats = self.twin_beats.saturating_add(1);
        }
        let beat = self.own().and_then(|own| own.beat.clone());
        let Some(beat) = beat.filter(|beat| Some(beat.number) >= self.stored_beat) else {
            // The Lease is deleted, garbled, another's, or from before a restore of etcd. Others may have seen it
            // without our claims, so those must be made again. The permit so far stands: they wait that out.
            if self.stored_beat.take().is_some() {
                for claim in self.claims.values_mut().filter(|claim| claim.role != Role::Releasing) {
                    (claim.role, claim.first_beat) = (Role::Claiming, self.next_beat);
                }
            }
            return;
        };
        self.stored_beat = Some(beat.number);
        self.claims.retain(|shard, claim| claim.first_beat > beat.number || beat.claims.contains(shard));

        let Some((sent, permit)) = self.unanswered.remove(&beat.number) else { return };
        self.unanswered.clear();
        let from = if self.obeys(Rule::CountFromSending) { sent } else { now };
        self.promised_until = self.promised_until.max(from + permit);
        let is_seated = self.seat().is_some_and(|seat| seat.longest() >= permit);
        if is_seated && !beat.is_fenced && !self.view.has_other_format() {
            self.permit_until = self.permit_until.max(from + permit.saturating_sub(margin(permit)));
        }
        for claim in self.claims.values_mut().filter(|claim| claim.first_beat <= beat.number) {
            match claim.role {
                Role::Claiming => claim.role = Role::Looking { seen: now, revision: self.view.revision },
                Role::Holding => claim.permit_until = Some(self.permit_until),
                _ => {}
            }
        }
    }

    fn seat(&self) -> Option<&Seat> {
        self.view.map.as_ref()?.seats.get(&self.me).filter(|seat| seat.lease == self.name)
    }

    /// The longest permit that the map lets this replica have.
    pub(crate) fn longest_permit(&self) -> Option<Duration> {
        self.seat().map(Seat::longest)
    }

    /// Claims `wanted`, and releases all else. `quiet_from` tells from when no write of ours can land in a shard,
    /// and is `None` while its gate is open.
    pub(crate) fn wish(
        &mut self,
        wanted: &BTreeSet<Shard>,
        quiet_from: impl Fn(Shard) -> Option<Moment>,
        clock: &Clock,
    ) {
        let must_wait = self.obeys(Rule::ReleaseWhenQuiet);
        self.claims.retain(|&shard, claim| {
            if !wanted.contains(&shard) {
                claim.role = Role::Releasing;
            }
            let is_quiet =
                || claim.permit_until.is_none() || quiet_from(shard).is_some_and(|at| clock.has_come(at));
            claim.role != Role::Releasing || (must_wait && !is_quiet())
        });
        for &shard in wanted {
            let claim = Claim { role: Role::Claiming, first_beat: self.next_beat, permit_until: None };
            self.claims.entry(shard).or_insert(claim);
        }
    }

    /// Changes to the shard count of `profile`. Returns `false` while a claim under the old one is left.
    pub(crate) fn recount(&mut self, profile: Arc<Profile>) -> bool {
        if self.claims.is_empty() {
            self.profile = profile;
        }
        self.claims.is_empty()
    }

    /// Lets each claim hold that has become free to. Returns from when on a LIST is needed, if one is.
    pub(crate) fn review(&mut self, clock: &Clock) -> Option<Moment> {
        self.view.note_ghosts(clock.now);
        let mut look_from = None;
        for (shard, mut claim) in self.claims.clone() {
            if let Role::Looking { seen, revision } = claim.role {
                let (sent, listed_at) = self.view.listed.unwrap_or_default();
                if (sent >= seen && listed_at >= revision) || !self.obeys(Rule::Look) {
                    claim.role = Role::Waiting;
                } else {
                    look_from = look_from.max(Some(if sent >= seen { clock.now } else { seen }));
                }
            }
            if claim.role == Role::Waiting && self.is_free(shard, clock) {
                (claim.role, claim.permit_until) = (Role::Holding, Some(self.permit_until));
            }
            self.claims.insert(shard, claim);
        }
        look_from
    }

    fn is_free(&self, shard: Shard, clock: &Clock) -> bool {
        let is_ours =
            |map: &Arc<Map>| map.count() == self.profile.count && map.holder(shard) == Some(&self.me);
        self.view.map.as_ref().is_some_and(is_ours)
            && self.seat().is_some()
            && self.obstacles(shard).next().is_none()
            && !(self.view.is_haunted(clock) && self.obeys(Rule::MissingLease))
            && !self.view.has_other_format()
            && clock.has_come(self.view.trusted_from)
    }

    /// The names of the other Leases that claim an object of `shard`.
    pub(crate) fn obstacles(&self, shard: Shard) -> impl Iterator<Item = &str> {
        let others = self.view.members().filter(|(_, member, _)| member.holder != self.me);
        let claiming = others.filter(move |(_, member, _)| {
            member.claims().any(|theirs| self.profile.overlaps(shard, &member.profile, theirs))
        });
        claiming.map(|(name, ..)| name)
    }

    /// Whether the stored Lease has other claims than this replica.
    pub(crate) fn has_news(&self) -> bool {
        let Some(beat) = self.own().and_then(|own| own.beat.as_ref()) else { return true };
        beat.is_fenced
            || !beat.claims.iter().eq(self.claims.keys())
            || self.claims.values().any(|claim| claim.role == Role::Claiming)
    }

    /// Writes our Lease, with our claims and a `permit`. `written` is asked if the beat releases a shard. `None`
    /// while an earlier process of this identity may still be at work under that Lease.
    pub(crate) fn beat(
        &mut self,
        mut record: MemberRecord,
        permit: Duration,
        written: impl FnOnce() -> LastWrites,
        clock: &Clock,
    ) -> Option<Write> {
        // A restore of etcd can put another process's beat on our Lease once. Only a second one shows that a twin runs,
        // and only then does this process move to a Lease of its own.
        if self.twin_beats >= 2 && self.own().is_none() && self.name == identity_of(&self.me) {
            self.name = twin_name(&self.me);
        }
        let is_taken = match self.view.member(&self.name) {
            Some((member, known)) if member.beat.is_some() => {
                member.holder != self.me && !clock.has_come(self.view.permit_end(member, known))
            }
            _ => self.view.ghosts().any(|(holder, seat, end)| {
                seat.lease == self.name && *holder != self.me && !clock.has_come(end)
            }),
        };
        if is_taken {
            return None;
        }

        let permit =
            permit.min(self.longest_permit().unwrap_or_default()).max(self.promised_until.since(clock.now));
        let permit_ms = permit.as_micros().div_ceil(1000) as u64;
        let claims: BTreeSet<_> = self.claims.keys().copied().collect();
        let releases = |own: &&Arc<MemberRecord>| own.claims().any(|shard| !claims.contains(&shard));
        let written = self.own().filter(releases).map(|_| written());
        let number = self.next_beat;
        self.next_beat += 1;
        if self.unanswered.len() >= MOST_UNANSWERED {
            // The first is waited for longest, so it stays.
            let second = self.unanswered.keys().nth(1).copied().unwrap_or_default();
            self.unanswered.remove(&second);
        }
        self.unanswered.insert(number, (clock.now, permit));

        let succeeds =
            self.view.ended.clone().filter(|&(_, quiet)| quiet <= clock.now).map(|(ended, _)| ended);
        record.beat = Some(Beat { number, permit_ms, claims, written, succeeds, is_fenced: false });
        record.duration = record.duration.max(whole_seconds(permit));
        (record.holder, record.profile) = (Arc::clone(&self.me), Arc::clone(&self.profile));
        Some(self.write(LeaseId::Member(self.name.clone()), Some(Record::Member(Arc::new(record)))))
    }

    /// Strikes out the claims on another's Lease. `None` until its permit is over.
    pub(crate) fn fence(&self, name: &str, clock: &Clock) -> Option<Write> {
        let (member, known) = self.view.member(name).filter(|(member, _)| member.holder != self.me)?;
        let beat = member.beat.as_ref().filter(|beat| !beat.claims.is_empty())?;
        if self.obeys(Rule::FenceAfterPermit) && !clock.has_come(self.view.permit_end(member, known)) {
            return None;
        }
        let beat = Some(Beat { number: beat.number, is_fenced: true, ..Beat::default() });
        let fenced = MemberRecord { beat, ..MemberRecord::clone(member) };
        Some(self.write(LeaseId::Member(name.to_owned()), Some(Record::Member(Arc::new(fenced)))))
    }

    /// Writes a map with these `shards`. Each of their holders gets a seat for permits of `longest` or more. Any other
    /// keeps its seat until the stored map gives it nothing and it has no claim left.
    pub(crate) fn propose(&self, shards: Vec<Assignment>, longest: Duration, clock: &Clock) -> Write {
        let mut map = Map { shards, seats: BTreeMap::new() };
        if let Some(stored) = &self.view.map {
            map.seats = stored.seats.clone();
            map.seats.retain(|holder, seat| {
                let has_claims = match self.view.member(&seat.lease) {
                    Some((member, _)) if member.beat.is_some() => {
                        member.holder == *holder && member.claims().next().is_some()
                    }
                    _ => self.view.ghosts().any(|(ghost, _, end)| ghost == holder && clock.now < end),
                };
                has_claims
                    || if *holder == self.me { !self.claims.is_empty() } else { stored.gives_any(holder) }
            });
        }
        for (name, member, _) in self.view.members() {
            if member.beat.is_some() && map.gives_any(&member.holder) {
                let seat = map.seats.entry(Arc::clone(&member.holder)).or_default();
                let wanted = member.period().max(longest);
                name.clone_into(&mut seat.lease);
                seat.longest_seconds = seat.longest_seconds.max(whole_seconds(wanted).as_secs());
            }
        }
        let config = Config { shards: Some(map.count()), map: Some(Arc::new(map)) };
        self.write(LeaseId::Config, Some(Record::Config(config)))
    }

    /// Deletes a member's Lease. `None` while it has a claim or a seat.
    pub(crate) fn sweep(&self, name: &str) -> Option<Write> {
        let (member, _) = self.view.member(name)?;
        let is_seated = self.view.map.as_ref()?.seats.values().any(|seat| seat.lease == name);
        let is_idle =
            member.claims().next().is_none() && (member.holder != self.me || self.claims.is_empty());
        (is_idle && !is_seated).then(|| self.write(LeaseId::Member(name.to_owned()), None))
    }

    fn write(&self, id: LeaseId, record: Option<Record>) -> Write {
        Write { expected: self.view.version(&id).cloned(), id, record, _made_here: () }
    }
}
