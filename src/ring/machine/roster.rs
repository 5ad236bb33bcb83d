//! The member Leases: this replica's own, and those of the others.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::io::{Note, Step};
use crate::clock::Moment;
use crate::lease::record::{Change, Holder, LeaseId, MemberRecord, Outcome, Snapshot, Write, identity_of};
use crate::lease::slot::Slot;
use crate::timing::Timing;

/// When each member's process was first seen.
pub(super) type Arrivals = BTreeMap<Holder, Moment>;

#[derive(Debug)]
pub(super) struct Roster {
    me: Holder,
    slots: BTreeMap<String, Slot<MemberRecord>>,
    arrivals: Arrivals,
    /// What the last acknowledged write of our own Lease said, and when it was sent.
    published: Option<(Arc<MemberRecord>, Moment)>,
    sending: Option<(Arc<MemberRecord>, Moment)>,
    warned_of_twin: bool,
}

impl Roster {
    pub(super) fn new(me: Holder, now: Moment) -> Self {
        let slots = BTreeMap::from([(identity_of(&me).to_owned(), Slot::absent(now))]);
        Self { me, slots, arrivals: Arrivals::new(), published: None, sending: None, warned_of_twin: false }
    }

    pub(super) fn observe(&mut self, snapshot: &Snapshot, sent: Moment, now: Moment) {
        for identity in snapshot.members.keys() {
            if !self.slots.contains_key(identity) {
                self.slots.insert(identity.clone(), Slot::absent(now));
            }
        }
        self.slots.retain(|identity, slot| {
            slot.observe(snapshot.members.get(identity), sent, now);
            slot.record().is_some() || slot.is_in_flight() || identity == identity_of(&self.me)
        });
        let holders = self.slots.values().filter_map(|slot| Some(&slot.record()?.holder));
        self.arrivals = holders.map(|it| (Arc::clone(it), *self.arrivals.get(it).unwrap_or(&now))).collect();
    }

    pub(super) fn arrivals(&self) -> &Arrivals {
        &self.arrivals
    }

    pub(super) fn answer(&mut self, identity: &str, outcome: Outcome, now: Moment) {
        let applied = self.slots.get_mut(identity).is_some_and(|slot| slot.answer(outcome, now));
        if applied && identity == identity_of(&self.me) {
            self.published = self.sending.take();
        }
    }

    /// The members that renew on time.
    pub(super) fn attending(&self, now: Moment, timing: Timing) -> Vec<Arc<MemberRecord>> {
        let on_time = self.slots.values().filter(|slot| now.since(slot.since()) < timing.overdue_after());
        on_time.filter_map(Slot::shared).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.slots.values().filter(|slot| slot.record().is_some()).count()
    }

    fn own(&self) -> Option<&Slot<MemberRecord>> {
        self.slots.get(identity_of(&self.me))
    }

    pub(super) fn has_published(&self) -> bool {
        self.published.is_some()
    }

    pub(super) fn is_renewed(&self, now: Moment, timing: Timing) -> bool {
        self.published
            .as_ref()
            .is_some_and(|&(_, sent)| now.since(sent) < timing.period - timing.renew_every())
    }

    pub(super) fn drain_requested(&self) -> bool {
        self.own().and_then(Slot::record).is_some_and(|record| record.drain_requested)
    }

    pub(super) fn awaits_poll(&self) -> bool {
        self.own().is_some_and(Slot::awaits_poll)
    }

    pub(super) fn retry_at(&self) -> Option<Moment> {
        self.own()?.retry_at()
    }

    /// Writes our own Lease if `record` is news or a renewal is due.
    pub(super) fn publish(&mut self, record: MemberRecord, beat: Moment, now: Moment, step: &mut Step) {
        let identity = identity_of(&self.me);
        let Some(slot) = self.slots.get_mut(identity).filter(|slot| slot.is_writable(now)) else { return };
        if let Some((published, sent)) = &self.published {
            let has_twin = slot.record().is_some_and(|stored| stored.holder != self.me);
            if has_twin && !std::mem::replace(&mut self.warned_of_twin, true) {
                step.notes.push(Note::DuplicateIdentity);
            }
            // Placement goes by what is stored, so a Lease that someone has garbled cannot wait for the beat.
            let is_intact = has_twin || slot.record() == Some(&record);
            if *sent >= beat && **published == record && is_intact {
                return;
            }
        }
        let record = Arc::new(record);
        self.sending = Some((Arc::clone(&record), now));
        let expected = slot.send(Some(Arc::clone(&record)));
        step.writes.push(Write {
            id: LeaseId::Member(identity.to_owned()),
            expected,
            change: Change::Member(record),
        });
    }

    /// Deletes our own Lease. Returns whether it is gone.
    pub(super) fn withdraw(&mut self, now: Moment, step: &mut Step) -> bool {
        let identity = identity_of(&self.me);
        let Some(slot) = self.slots.get_mut(identity) else { return true };
        let is_ours = slot.record().is_some_and(|record| record.holder == self.me);
        if is_ours && slot.is_writable(now) {
            self.sending = None;
            step.writes.push(delete(identity, slot));
        }
        !is_ours && !slot.is_in_flight()
    }

    /// Deletes the Leases of members that are gone. The first one present does it for all.
    pub(super) fn sweep(&mut self, now: Moment, step: &mut Step) {
        let is_expired =
            |slot: &Slot<MemberRecord>| slot.record().is_some_and(|it| now >= slot.since() + it.duration);
        let first = self.slots.values().find(|slot| slot.record().is_some() && !is_expired(slot));
        if first.and_then(Slot::record).is_some_and(|record| record.holder == self.me) {
            for (identity, slot) in &mut self.slots {
                if is_expired(slot) && slot.is_writable(now) {
                    step.writes.push(delete(identity, slot));
                }
            }
        }
    }
}

fn delete(identity: &str, slot: &mut Slot<MemberRecord>) -> Write {
    Write { id: LeaseId::Member(identity.to_owned()), expected: slot.send(None), change: Change::Delete }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::secs;
    use crate::lease::record::{Standing, Stored, Version};

    fn version(number: u8) -> Version {
        Version { uid: "uid".into(), resource_version: number.to_string().into() }
    }

    #[test]
    fn a_garbled_lease_of_our_own_is_repaired_at_once_but_a_twin_is_not_fought() {
        let (beat, later) = (Moment(secs(100)), Moment(secs(101)));
        let standing = Standing { eligible: true, ..Standing::default() };
        let ours = MemberRecord { holder: "a_1".into(), standing, ..MemberRecord::default() };
        let garbled = MemberRecord { standing: Standing::default(), ..ours.clone() };
        let twin = MemberRecord { holder: "a_2".into(), ..ours.clone() };
        for (found, writes) in [(ours.clone(), 0), (garbled, 1), (twin, 0)] {
            let mut roster = Roster::new("a_1".into(), beat);
            roster.publish(ours.clone(), beat, beat, &mut Step::default());
            roster.answer("a", Outcome::Written(version(1)), beat);
            let members = [("a".to_owned(), Stored { version: version(2), record: Arc::new(found) })].into();
            roster.observe(&Snapshot { members, ..Snapshot::default() }, later, later);

            let mut step = Step::default();
            roster.publish(ours.clone(), beat, later, &mut step);
            assert_eq!(step.writes.len(), writes);
        }
    }
}
