//! The ring's Leases as one process knows them. Every wait counts from when this process first saw something, so
//! nobody's clock is compared with anybody else's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::{
    Assignment, Beat, CatchUp, Clock, Holder, LeaseId, Map, MemberRecord, Moment, Record, Revision, Seat,
    Snapshot, Stored, Version,
};

#[derive(Clone, Debug)]
pub(crate) struct Known {
    pub(crate) stored: Stored,
    /// When it was first seen. A member's Lease is new only with a new beat.
    pub(crate) since: Moment,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct View {
    pub(crate) leases: BTreeMap<LeaseId, Known>,
    /// The view is of this revision of etcd.
    pub(crate) revision: Revision,
    /// When the last LIST was sent, and its revision.
    pub(crate) listed: Option<(Moment, Revision)>,
    /// When the watch has seen Leases deleted since then.
    deleted: BTreeMap<LeaseId, Revision>,
    /// The last map that could be read.
    pub(crate) map: Option<Arc<Map>>,
    /// By name, since when the Lease of a seat has been missing or unreadable.
    missing_since: BTreeMap<String, Moment>,
    /// The writes that the others have made under claims which are gone.
    pub(super) released: CatchUp,
    /// A Lease has gone back to an earlier state, as in a restore of etcd. A claim that it has lost may have a permit
    /// until then.
    pub(super) trusted_from: Moment,
    /// A process that is known to have ended, and from when no write of it can land.
    pub(crate) ended: Option<(Holder, Moment)>,
    /// No shard's Lease of format 1 has had a holder since the view was last without that format.
    pub(super) is_former_idle: bool,
}

impl View {
    pub(crate) fn version(&self, id: &LeaseId) -> Option<&Version> {
        Some(&self.leases.get(id)?.stored.version)
    }

    /// Each member's Lease with its name, in the order of those.
    pub(crate) fn members(&self) -> impl Iterator<Item = (&str, &Arc<MemberRecord>, &Known)> + Clone {
        self.leases.iter().filter_map(|(id, known)| match (id, &known.stored.record) {
            (LeaseId::Member(name), Record::Member(member)) => Some((name.as_str(), member, known)),
            _ => None,
        })
    }

    pub(crate) fn member(&self, name: &str) -> Option<(&Arc<MemberRecord>, &Known)> {
        self.members().find(|(found, ..)| *found == name).map(|(_, member, known)| (member, known))
    }

    /// From when a member cannot act under its claims, unless it beats again.
    pub(crate) fn permit_end(&self, member: &MemberRecord, known: &Known) -> Moment {
        let beat = member.beat.as_ref().filter(|beat| !beat.claims.is_empty());
        let end = beat.map(|beat| known.since + beat.permit()).unwrap_or_default();
        self.ended
            .iter()
            .filter(|(ended, _)| *ended == member.holder)
            .fold(end, |end, &(_, quiet)| end.min(quiet))
    }

    /// The seats whose Lease cannot be read, each with the end of any permit that it may have stated.
    pub(super) fn ghosts(&self) -> impl Iterator<Item = (&Holder, &Seat, Moment)> {
        let seats = self.map.iter().flat_map(|map| &map.seats);
        seats.filter_map(|(holder, seat)| {
            Some((holder, seat, *self.missing_since.get(&seat.lease)? + seat.longest()))
        })
    }

    /// Someone has deleted or garbled a member's Lease. A live member puts it back at once. One that is cut off
    /// works on, and what it had claimed is unknown. So nothing is acquired until its longest permit is over.
    pub(super) fn is_haunted(&self, clock: &Clock) -> bool {
        self.ghosts().any(|(.., end)| !clock.has_come(end))
    }

    pub(super) fn note_ghosts(&mut self, now: Moment) {
        let last = self.ghosts().map(|(.., end)| end).filter(|&end| end <= now).max();
        self.released.note_unknown(last.unwrap_or_default());
    }

    /// Whether a Lease is from a release that knows nothing of claims, or from one that is newer than this.
    pub(crate) fn has_other_format(&self) -> bool {
        self.newer_format().is_some() || self.former_leases().next().is_some()
    }

    pub(crate) fn newer_format(&self) -> Option<u32> {
        self.leases.values().find_map(|known| match known.stored.record {
            Record::Newer(format) => Some(format),
            _ => None,
        })
    }

    fn longest_permit(&self) -> Duration {
        self.map.iter().flat_map(|map| map.seats.values()).map(Seat::longest).max().unwrap_or_default()
    }

    /// Takes in that etcd has been restored. The next LIST is believed whatever its revision.
    pub(crate) fn forget(&mut self, now: Moment) {
        self.trusted_from = self.trusted_from.max(now + self.longest_permit());
        (self.revision, self.released, self.deleted) = Default::default();
        self.released.note_unknown(now);
    }

    pub(super) fn replace(&mut self, mut snapshot: Snapshot, sent: Moment, now: Moment) {
        let (map, listed_at) = (self.map.clone(), snapshot.revision);
        // While this process was paused, a missing Lease may have come back with a new permit, and gone again.
        let news = self.leases.values().map(|known| known.since).chain(self.missing_since.values().copied());
        let heard_at = news.max().max(self.listed.map(|(sent, _)| sent)).unwrap_or(now);
        if now.since(heard_at) > self.longest_permit() {
            self.missing_since.clear();
        }
        let ids: BTreeSet<_> = self.leases.keys().chain(snapshot.leases.keys()).cloned().collect();
        for id in ids {
            // The watch may have overtaken the LIST.
            let known = self.version(&id).map(|it| it.revision).or(self.deleted.get(&id).copied());
            if self.revision <= listed_at || known <= Some(listed_at) {
                self.set(id.clone(), snapshot.leases.remove(&id), now);
            }
        }
        if map.zip(self.map.as_ref()).is_none_or(|(old, new)| self.may_hide_a_tenure(&old, new)) {
            self.released.note_unknown(now);
        }
        self.deleted.retain(|_, revision| *revision > listed_at);
        (self.revision, self.listed) = (self.revision.max(listed_at), Some((sent, listed_at)));
        self.review(now);
    }

    /// Between two LISTs a holder can come, write and go.
    fn may_hide_a_tenure(&self, old: &Map, new: &Map) -> bool {
        let is_there =
            |holder: &Holder| self.members().any(|(_, it, _)| it.holder == *holder && !it.standing.absent);
        let is_plain = |(old, new): (&Assignment, &Assignment)| {
            let is_next = old.transitions.checked_add(1) == Some(new.transitions);
            old.transitions == new.transitions || (is_next && new.holder.as_ref().is_some_and(is_there))
        };
        old.count() != new.count() || !old.shards.iter().zip(&new.shards).all(is_plain)
    }

    /// Returns whether the event is news. A LIST may have overtaken it.
    pub(super) fn update(
        &mut self,
        id: LeaseId,
        stored: Option<Stored>,
        revision: Revision,
        now: Moment,
    ) -> bool {
        let is_news = revision > self.revision;
        if is_news {
            self.deleted.extend(stored.is_none().then(|| (id.clone(), revision)));
            self.set(id, stored, now);
            self.revision = revision;
            self.review(now);
        }
        is_news
    }

    fn set(&mut self, id: LeaseId, stored: Option<Stored>, now: Moment) {
        if self.version(&id) == stored.as_ref().map(|it| &it.version) {
            return;
        }
        let (before, mut since) = (self.leases.remove(&id), now);
        match (before.as_ref().map(|it| (&it.stored.record, it)), stored.as_ref().map(|it| &it.record)) {
            (_, Some(Record::Config(config))) => self.map = config.map.clone().or(self.map.take()),
            (Some((Record::Member(old), known)), Some(Record::Member(new))) if old.beat.is_some() => {
                let beat = new.beat.as_ref().filter(|_| new.holder == old.holder);
                let is_same_beat = beat.map(|it| it.number) == old.beat.as_ref().map(|it| it.number);
                let is_kept = |shard| beat.is_some_and(|it| it.claims.contains(&shard));
                match beat.and_then(|it| it.written.as_ref()) {
                    _ if new.beat.is_none() => {}
                    _ if old.claims().all(is_kept) && old.profile.count == new.profile.count => {}
                    Some(written) => self.released.hear(written, now),
                    None if is_same_beat => self.released.note_unknown(self.permit_end(old, known).min(now)),
                    None => self.released.note_unknown(now),
                }
                since = if is_same_beat { known.since } else { now };
                // Someone writes a backup of the Lease over it. That is neither a release nor a fence. A restarted
                // container puts another holder there too, but names the one that has ended, as no backup can.
                let is_unexplained = |it: &Beat| it.succeeds.as_ref() != Some(&old.holder);
                let permit_end = match beat.zip(old.beat.as_ref()) {
                    Some((new, old)) if new.number < old.number => now + self.longest_permit(),
                    None if new.beat.as_ref().is_some_and(is_unexplained) => self.permit_end(old, known),
                    _ => Moment::default(),
                };
                self.trusted_from = self.trusted_from.max(permit_end);
            }
            // What a former holder wrote, or a member while its Lease was away, is not known.
            (Some((Record::FormerShard(_), _)), _) => self.released.note_unknown(now),
            (Some((Record::Member(old), _)), None) if old.claims().next().is_some() => {
                self.released.note_unknown(now)
            }
            (_, Some(Record::Member(new))) if new.beat.as_ref().is_some_and(|it| it.number > 1) => {
                self.released.note_unknown(now);
            }
            _ => {}
        }
        self.leases.extend(stored.map(|stored| (id, Known { stored, since })));
    }

    fn review(&mut self, now: Moment) {
        let seats = self.map.iter().flat_map(|map| map.seats.values()).map(|seat| &seat.lease);
        let missing = seats.filter(|name| self.member(name).is_none_or(|(member, _)| member.beat.is_none()));
        self.missing_since = missing
            .map(|name| (name.clone(), self.missing_since.get(name).copied().unwrap_or(now)))
            .collect();
        let is_held = |(_, known): (_, &Known)| matches!(&known.stored.record, Record::FormerShard(shard) if shard.holder.is_some());
        self.is_former_idle = self.former_leases().next().is_none()
            || (self.is_former_idle && !self.former_leases().any(is_held));
    }

    /// The Leases of format 1, apart from the one that has become the map.
    pub(super) fn former_leases(&self) -> impl Iterator<Item = (&LeaseId, &Known)> + Clone {
        self.leases.iter().filter(|(_, known)| match &known.stored.record {
            Record::Member(member) => member.is_former,
            other => matches!(other, Record::FormerShard(_)),
        })
    }
}
