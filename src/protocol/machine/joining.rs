//! Founds the ring, and follows its format and its shard count.

use std::sync::Arc;
use std::time::Duration;

use super::Machine;
use crate::protocol::{Assignment, Clock, Config, LeaseId, Map, Note, Record, Step};

impl Machine {
    /// Writes the first map. If other Leases show that there has been one, those who know it get a lease period to
    /// put it back.
    pub(super) fn found(&mut self, clock: &Clock, step: &mut Step) {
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
    pub(super) fn note_format(&mut self, step: &mut Step) -> bool {
        let view = &self.kernel.view;
        let format = view.newer_format().or(view.has_other_format().then_some(1));
        if std::mem::replace(&mut self.other_format, format) != format {
            step.notes.extend(format.map(Note::OtherFormat));
        }
        format > Some(1)
    }

    /// Goes by the map's shard count, once every claim under another has been released. Returns whether it has
    /// changed to that just now.
    pub(super) fn recount(&mut self, map: &Map, clock: &Clock, step: &mut Step) -> bool {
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
}
