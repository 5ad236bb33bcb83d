//! The member Leases: this replica's own, and those of the others.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::io::{Note, Step};
use crate::protocol::{
    Change, Holder, KnownLease, LONGEST_REQUEST, Latency, LeaseId, MemberRecord, Moment, Outcome,
    RequestError, Snapshot, Timing, Write, identity_of,
};

/// When each member's process was first seen.
pub(super) type Arrivals = BTreeMap<Holder, Moment>;

#[derive(Debug)]
pub(super) struct MemberLeases {
    me: Holder,
    /// What our own Lease goes by: the identity, unless another running process has it too.
    name: String,
    leases: BTreeMap<String, KnownLease<MemberRecord>>,
    arrivals: Arrivals,
    /// What the last acknowledged write of our own Lease said, and when it was sent.
    published: Option<(Arc<MemberRecord>, Moment)>,
    /// The end of the Lease that the last acknowledged write made.
    announced_until: Moment,
    /// Of the writes since the last acknowledged one: when the latest was sent, and the earliest end.
    unconfirmed_end: Option<(Moment, Moment)>,
    /// How often another process with our identity has replaced what we wrote.
    overwritten: u8,
}

impl MemberLeases {
    pub(super) fn new(me: Holder, now: Moment) -> Self {
        let name = identity_of(&me).to_owned();
        let leases = BTreeMap::from([(name.clone(), KnownLease::absent(now))]);
        let (arrivals, published, announced_until, unconfirmed_end) = Default::default();
        Self { me, name, leases, arrivals, published, announced_until, unconfirmed_end, overwritten: 0 }
    }

    /// Whether a poll found an older version of some member's Lease than was known.
    pub(super) fn is_ahead_of(&self, snapshot: &Snapshot, sent: Moment) -> bool {
        self.leases.iter().any(|(identity, lease)| lease.is_ahead_of(snapshot.members.get(identity), sent))
    }

    pub(super) fn observe(&mut self, snapshot: &Snapshot, sent: Moment, now: Moment) {
        let is_ours = |member_leases: &Self| {
            member_leases.own().and_then(KnownLease::record).map(|it| it.holder == member_leases.me)
        };
        let was_ours = is_ours(self);
        for identity in snapshot.members.keys() {
            if !self.leases.contains_key(identity) {
                self.leases.insert(identity.clone(), KnownLease::absent(now));
            }
        }
        self.leases.retain(|identity, lease| {
            lease.observe(snapshot.members.get(identity), sent, now);
            lease.record().is_some() || lease.is_in_flight() || *identity == self.name
        });
        if was_ours == Some(true) && self.has_twin() {
            self.overwritten = self.overwritten.saturating_add(1);
        }
        let holders = self.leases.values().filter_map(|lease| Some(&lease.record()?.holder));
        self.arrivals = holders.map(|it| (Arc::clone(it), *self.arrivals.get(it).unwrap_or(&now))).collect();
    }

    fn has_twin(&self) -> bool {
        let holder = self.own().and_then(KnownLease::record).map(|record| &record.holder);
        holder.is_some_and(|holder| *holder != self.me && identity_of(holder) == identity_of(&self.me))
    }

    /// A process that exits cleanly deletes its member Lease. So if ours still names an earlier process, that
    /// one has crashed, after as many as it published.
    pub(super) fn crashes_before_us(&self) -> u8 {
        let earlier = self.own().and_then(KnownLease::record).filter(|_| self.has_twin());
        earlier.map_or(0, |earlier| earlier.standing.crashes.map_or(1, |it| it.get().saturating_add(1)))
    }

    pub(super) fn arrivals(&self) -> &Arrivals {
        &self.arrivals
    }

    pub(super) fn answer(
        &mut self,
        identity: &str,
        sent: Moment,
        answer: Result<Outcome, RequestError>,
        now: Moment,
    ) {
        let Some(lease) = self.leases.get_mut(identity) else { return };
        if lease.answer(sent, answer, self.announced_until, now) && identity == self.name {
            self.published = lease.shared().map(|record| (record, sent));
            let end = sent + lease.record().map_or(Duration::ZERO, |record| record.duration);
            let later = self.unconfirmed_end.take().filter(|&(last_sent, _)| last_sent > sent);
            self.announced_until = later.map_or(end, |(_, earliest)| end.min(earliest));
        }
    }

    /// The members that renew on time.
    pub(super) fn attending(&self, now: Moment, timing: Timing) -> Vec<Arc<MemberRecord>> {
        let on_time = self.leases.values().filter(|lease| now.since(lease.since()) < timing.overdue_after());
        on_time.filter_map(KnownLease::shared).collect()
    }

    pub(super) fn others(&self) -> impl Iterator<Item = (&MemberRecord, Moment)> + Clone {
        let records = self.leases.values().filter_map(|lease| Some((lease.record()?, lease.since())));
        records.filter(|(record, _)| record.holder != self.me)
    }

    /// The lowest latency among the others. One that claims to be quick, and yet has missed a
    /// renewal, is dead or no longer quick.
    pub(super) fn lowest_latency(&self, now: Moment, timing: Timing) -> Option<Latency> {
        let believed = self.others().filter(|(record, since)| {
            now.since(*since) < Timing { latency: record.latency, ..timing }.overdue_after()
        });
        believed.map(|(record, _)| record.latency).reduce(Latency::shared_with)
    }

    /// `timing`, paced so that members with different lease periods never find each other overdue.
    pub(super) fn paced(&self, timing: Timing) -> Timing {
        let others = self.others().map(|(record, _)| record);
        let shortest_period = others.clone().map(MemberRecord::period).fold(timing.period, Duration::min);
        let unpaced = others.filter(|record| record.profile.period_seconds.is_none());
        let slowest_pace = unpaced.map(MemberRecord::period).fold(shortest_period, Duration::max);
        Timing { shortest_period, slowest_pace, ..timing }
    }

    /// The longest that another member may be valid for a shard, from now.
    pub(super) fn longest_lease(&self, timing: Timing) -> Duration {
        self.others()
            .map(|(record, _)| record.duration.max(record.period()))
            .fold(timing.period, Duration::max)
    }

    /// A shard's Lease may be stretched up to here. Should it be deleted, the others know from the
    /// member Lease how long to wait.
    pub(super) fn announced_until(&self) -> Moment {
        self.unconfirmed_end.map_or(self.announced_until, |(_, end)| end.min(self.announced_until))
    }

    pub(super) fn overdue_since(&self) -> Option<Moment> {
        self.own()?.overdue_since()
    }

    pub(super) fn len(&self) -> usize {
        self.leases.values().filter(|lease| lease.record().is_some()).count()
    }

    fn own(&self) -> Option<&KnownLease<MemberRecord>> {
        self.leases.get(&self.name)
    }

    pub(super) fn has_published(&self) -> bool {
        self.published.is_some()
    }

    pub(super) fn is_renewed(&self, now: Moment, timing: Timing) -> bool {
        (self.published.as_ref()).is_some_and(|(record, sent)| {
            now.since(*sent) < record.duration.saturating_sub(timing.renew_every())
        })
    }

    pub(super) fn drain_requested(&self) -> bool {
        self.own().and_then(KnownLease::record).is_some_and(|record| record.drain_requested)
    }

    pub(super) fn is_stored_as_ineligible(&self) -> bool {
        self.own().and_then(KnownLease::record).is_some_and(|record| !record.standing.eligible)
    }

    pub(super) fn awaits_poll(&self) -> bool {
        self.own().is_some_and(KnownLease::awaits_poll)
    }

    pub(super) fn retry_at(&self) -> Option<Moment> {
        self.own()?.retry_at()
    }

    /// Leaves the Lease of our identity to a twin. Once may have been a restore of etcd.
    fn make_room_for_twin(&mut self, now: Moment, step: &mut Step) {
        if self.overwritten >= 2 && self.has_twin() && self.name == identity_of(&self.me) {
            self.name = self.me.replace('_', "-");
            self.leases.insert(self.name.clone(), KnownLease::absent(now));
            self.published = None;
            step.notes.push(Note::DuplicateIdentity { member: self.name.clone() });
        }
    }

    /// Writes our own Lease if `record` is news or a renewal is due.
    pub(super) fn publish(
        &mut self,
        mut record: MemberRecord,
        beat: Moment,
        now: Moment,
        timing: Timing,
        step: &mut Step,
    ) {
        self.make_room_for_twin(now, step);
        let has_twin = self.has_twin();
        let Some(lease) = self.leases.get_mut(&self.name).filter(|lease| lease.is_writable(now)) else {
            return;
        };
        // At the onset of slowness this write will block the next for as long as it takes. So it tells
        // how long a poll has been waiting, although that alone is no reason to write.
        let likely_read = timing.likely_read(now);
        if let Some((published, sent)) = &self.published {
            if likely_read > record.latency.read() {
                record.latency = record.latency.with_read_of_at_least(published.latency.read());
            }
            // Placement goes by what is stored, so a Lease that someone has garbled cannot wait for the beat.
            let stored = if has_twin { Some(&**published) } else { lease.record() };
            if *sent >= beat && !is_news(&record, published) && stored.is_some_and(|it| !is_news(&record, it))
            {
                return;
            }
        }
        record.latency = record.latency.with_read_of_at_least(likely_read);
        let end = now + record.duration;
        self.unconfirmed_end = Some((now, self.unconfirmed_end.map_or(end, |(_, earlier)| earlier.min(end))));
        let record = Arc::new(record);
        let expected = lease.send(Some(Arc::clone(&record)), now);
        let write =
            Write { id: LeaseId::Member(self.name.clone()), expected, change: Change::Member(record) };
        // However late, the answer tells how slow writes are.
        step.writes.push((write, lease.wait(timing.write_timeout(), LONGEST_REQUEST)));
    }

    /// Deletes our own Lease. Returns whether it is gone.
    pub(super) fn withdraw(&mut self, now: Moment, timing: Timing, step: &mut Step) -> bool {
        let Some(lease) = self.leases.get_mut(&self.name) else { return true };
        let is_ours = lease.record().is_some_and(|record| record.holder == self.me);
        if is_ours && lease.is_writable(now) {
            delete(&self.name, lease, now, timing, step);
        }
        !is_ours && !lease.is_in_flight()
    }

    /// Deletes the Leases of members that are gone. The first one present does it for all.
    pub(super) fn sweep(&mut self, grace: Duration, now: Moment, timing: Timing, step: &mut Step) {
        let is_expired = |lease: &KnownLease<MemberRecord>| {
            lease.record().is_some_and(|it| now >= lease.since() + it.duration + grace)
        };
        let first = self.leases.values().find(|lease| lease.record().is_some() && !is_expired(lease));
        if first.and_then(KnownLease::record).is_some_and(|record| record.holder == self.me) {
            for (identity, lease) in &mut self.leases {
                if is_expired(lease) && lease.is_writable(now) {
                    delete(identity, lease, now, timing, step);
                }
            }
        }
    }
}

/// Whether `record` cannot wait for the next renewal. A shorter duration can, and so can failing work.
/// So must the state of a standby or a wrapped operator on a slow server, where it would be in the way of an offer.
fn is_news(record: &MemberRecord, known: &MemberRecord) -> bool {
    let MemberRecord {
        holder,
        duration,
        drain_requested,
        profile,
        standing,
        offers,
        standby,
        latency,
        failing: _,
        operator,
    } = record;
    *duration > known.duration
        || (*standby != known.standby && !latency.is_slow())
        || (holder, drain_requested, standing, offers, latency)
            != (&known.holder, &known.drain_requested, &known.standing, &known.offers, &known.latency)
        || (operator.as_ref().map(|it| &it.state) != known.operator.as_ref().map(|it| &it.state)
            && !latency.is_slow())
        || *profile != known.profile
}

fn delete(
    identity: &str,
    lease: &mut KnownLease<MemberRecord>,
    now: Moment,
    timing: Timing,
    step: &mut Step,
) {
    let write = Write {
        id: LeaseId::Member(identity.to_owned()),
        expected: lease.send(None, now),
        change: Change::Delete,
    };
    step.writes.push((write, lease.wait(timing.write_timeout(), Duration::ZERO)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Standing, Stored, Version, secs};

    fn version(number: u8) -> Version {
        Version { uid: "uid".into(), resource_version: number.to_string().into() }
    }

    #[test]
    fn a_waiting_poll_is_told_with_a_renewal_and_causes_none() {
        let at = |seconds| Moment(secs(seconds));
        let timing = Timing { awaited_poll: Some(at(99)), ..Timing::new(secs(15)) };
        let ours = MemberRecord { holder: "a_1".into(), ..MemberRecord::default() };
        let (mut member_leases, mut step) = (MemberLeases::new("a_1".into(), at(0)), Step::default());
        member_leases.publish(ours.clone(), at(101), at(101), timing, &mut step);
        member_leases.answer("a", at(101), Ok(Outcome::Written(version(1))), at(101));
        member_leases.publish(ours, at(101), at(102), timing, &mut step);
        let [(Write { change: Change::Member(written), .. }, _)] = &step.writes[..] else {
            panic!("one write")
        };
        assert_eq!(written.latency.read(), secs(2));
    }

    #[test]
    fn a_garbled_lease_of_our_own_is_repaired_at_once_but_a_twin_is_not_fought() {
        let (beat, later, timing) = (Moment(secs(100)), Moment(secs(101)), Timing::new(secs(15)));
        let standing = Standing { eligible: true, ..Standing::default() };
        let ours = MemberRecord { holder: "a_1".into(), standing, ..MemberRecord::default() };
        let garbled = MemberRecord { standing: Standing::default(), ..ours.clone() };
        let twin = MemberRecord { holder: "a_2".into(), ..ours.clone() };
        for (found, writes) in [(ours.clone(), 0), (garbled, 1), (twin, 0)] {
            let mut member_leases = MemberLeases::new("a_1".into(), beat);
            member_leases.publish(ours.clone(), beat, beat, timing, &mut Step::default());
            member_leases.answer("a", beat, Ok(Outcome::Written(version(1))), beat);
            let members = [("a".to_owned(), Stored { version: version(2), record: Arc::new(found) })].into();
            member_leases.observe(&Snapshot { members, ..Snapshot::default() }, later, later);

            let mut step = Step::default();
            member_leases.publish(ours.clone(), beat, later, timing, &mut step);
            assert_eq!(step.writes.len(), writes);
        }
    }
}
