//! What one step knows about the ring as a whole: who is there, and who should hold what.

use std::cmp::Reverse;
use std::sync::Arc;

use super::coverage::scopes;
use super::pace::Pace;
use super::polling::Polling;
use super::standby_lines::StandbyLines;
use crate::protocol::placement::{Candidate, affinity, place};
use crate::protocol::{Holder, KnownLease, MemberRecord, Moment, Offer, Shard, ShardRecord, Timing};

pub(super) struct RingView<'a> {
    pub(super) now: Moment,
    pub(super) timing: Timing,
    pub(super) pace: Pace,
    pub(super) me: &'a Holder,
    pub(super) polling: &'a Polling,
    /// The members that renew on time, this one included.
    members: &'a [Arc<MemberRecord>],
    plan: Vec<Option<&'a str>>,
    /// The plan if every holder in difficulty were gone. It spreads their shards evenly, but moves
    /// nothing by itself: the difficulty may be everyone's.
    succession: Vec<Option<&'a str>>,
    /// Empty for a replica that is no standby, in a ring that has none.
    standby_lines: &'a [Vec<usize>],
    /// No shard is being taken over, or about to be.
    pub(super) is_calm: bool,
}

impl<'a> RingView<'a> {
    pub(super) fn new<'s>(
        now: Moment,
        timing: Timing,
        me: &'a Holder,
        polling: &'a Polling,
        members: &'a [Arc<MemberRecord>],
        shards: impl Iterator<Item = &'s KnownLease<ShardRecord>>,
    ) -> Self {
        let mut holders = Vec::new();
        let mut in_difficulty = Vec::new();
        let mut staying = Vec::new();
        for lease in shards {
            let record = lease.record();
            holders.push(record.and_then(|record| record.holder.as_deref().or(record.successor.as_deref())));
            let holder =
                members.iter().find(|it| Some(&it.holder) == record.and_then(|it| it.holder.as_ref()));
            staying.push(holder.is_some_and(|holder| !holder.is_draining()));
            if let Some(record) = record
                && (record.trouble.as_ref().is_some_and(|trouble| !trouble.quarantined)
                    || polling.horizon(now).since(lease.since()) >= timing.overdue_after())
            {
                in_difficulty.extend(record.holder.as_deref());
            }
        }
        let scopes = scopes(members, holders.len() as Shard);
        let mut candidates: Vec<_> =
            scopes.iter().map(|(member, scope)| Candidate { id: &member.holder, scope }).collect();
        let plan = place(&holders, &candidates);
        candidates.retain(|candidate| !in_difficulty.contains(&candidate.id));
        let succession = if in_difficulty.is_empty() { plan.clone() } else { place(&holders, &candidates) };
        let is_calm = polling.can_judge(now)
            && in_difficulty.is_empty()
            && plan.iter().zip(staying).all(|(planned, is_staying)| planned.is_none() || is_staying);
        let (pace, standby_lines) = Default::default();
        Self { now, timing, pace, me, polling, members, plan, succession, standby_lines, is_calm }
    }

    pub(super) fn with_standbys(self, lines: &'a mut StandbyLines) -> Self {
        let has_any = self.members.iter().any(|member| member.profile.standbys > 0);
        Self { standby_lines: if has_any { lines.of(&self.plan, self.members) } else { &[] }, ..self }
    }

    pub(super) fn others(&self) -> impl Iterator<Item = &'a MemberRecord> + Clone {
        self.members.iter().map(|member| &**member).filter(|member| member.holder != *self.me)
    }

    /// Those who may stand by for a shard once it is with its planned holder, most suitable first.
    pub(super) fn standby_line(
        &self,
        shard: Shard,
    ) -> impl Iterator<Item = &'a MemberRecord> + Clone + use<'a> {
        let (line, members) = (self.standby_lines.get(usize::from(shard)), self.members);
        line.into_iter().flatten().map(|&index| &*members[index])
    }

    pub(super) fn member(&self, holder: &str) -> Option<&'a MemberRecord> {
        self.members.iter().map(|member| &**member).find(|member| &*member.holder == holder)
    }

    pub(super) fn planned(&self, shard: Shard) -> Option<&'a str> {
        self.plan.get(usize::from(shard)).copied().flatten()
    }

    /// Whether the shard's place stays the same if the holders in difficulty lose theirs. They give
    /// them up one Lease at a time, and a poll can fall in between.
    pub(super) fn is_plan_firm(&self, shard: Shard) -> bool {
        self.plan.get(usize::from(shard)) == self.succession.get(usize::from(shard))
    }

    /// Those who could take a shard from `holder`, its standbys first. Members on probation and drained ones
    /// come last, but they do come: being served matters more than by whom.
    pub(super) fn line(&self, shard: Shard, holder: Option<&str>) -> Vec<&'a MemberRecord> {
        let first = self.succession.get(usize::from(shard)).copied().flatten();
        let mut line: Vec<_> = (self.members.iter().map(|member| &**member))
            .filter(|member| !member.standing.leaving && member.profile.shards.contains(&shard))
            .filter(|member| Some(&*member.holder) != holder)
            .collect();
        line.sort_by_cached_key(|member| {
            let id = &*member.holder;
            let suitability = (Some(id) != first, member.is_draining(), !member.standing.eligible);
            (!member.is_hot(shard), suitability, Reverse(affinity(shard, id)))
        });
        line
    }
}

pub(super) fn ready_offer(member: &MemberRecord, shard: Shard) -> Option<&Offer> {
    member.offers.get(&shard).filter(|offer| offer.ready)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::machine::fixtures::{eligible_member, seen_lease};
    use crate::protocol::{Trouble, secs};

    /// Of the shards that the plan takes from `a`, whether each move is firm. `c` has just given it one.
    fn moves_from_a(trouble_of_c: Option<Trouble>) -> Vec<bool> {
        let now = Moment(secs(100));
        let members = ["a", "b", "c"].map(|holder| Arc::new(eligible_member(holder, 6)));
        let leases = ["a", "a", "a", "b", "b", "c"].map(|holder| {
            let trouble = trouble_of_c.clone().filter(|_| holder == "c");
            seen_lease(ShardRecord { holder: Some(holder.into()), trouble, ..ShardRecord::default() }, now)
        });
        let polling = Polling::default();
        let view =
            RingView::new(now, Timing::new(secs(15)), &members[0].holder, &polling, &members, leases.iter());
        (0..3).filter(|&it| view.planned(it) != Some("a")).map(|it| view.is_plan_firm(it)).collect()
    }

    #[test]
    fn shares_are_not_evened_out_in_the_middle_of_a_takeover() {
        assert_eq!(moves_from_a(None), [true]);
        assert_eq!(moves_from_a(Some(Trouble::default())), [false]);
        assert_eq!(moves_from_a(Some(Trouble { quarantined: true, ..Trouble::default() })), [true]);
    }
}
