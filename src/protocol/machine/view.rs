//! What one step knows about the ring as a whole: who is there, and who should hold what.

use std::cmp::Reverse;
use std::sync::Arc;

use super::coverage::best_served;
use super::pace::Pace;
use super::polling::Polling;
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
        for lease in shards {
            let record = lease.record();
            holders.push(record.and_then(|record| record.holder.as_deref().or(record.successor.as_deref())));
            if let Some(record) = record
                && (record.trouble.as_ref().is_some_and(|trouble| !trouble.quarantined)
                    || polling.horizon(now).since(lease.since()) >= timing.overdue_after())
            {
                in_difficulty.extend(record.holder.as_deref());
            }
        }
        let sharing = || members.iter().filter(|member| member.takes_share());
        let mut profiles: Vec<_> = sharing().map(|member| &*member.profile).collect();
        profiles.dedup_by(|one, other| {
            (&one.controllers, &one.namespaces) == (&other.controllers, &other.namespaces)
        });
        let others = if profiles.len() > 1 { profiles.as_slice() } else { &[] };
        let scopes: Vec<_> =
            sharing().map(|member| best_served(&member.profile, others, holders.len() as Shard)).collect();
        let mut candidates: Vec<_> =
            sharing().zip(&scopes).map(|(member, scope)| Candidate { id: &member.holder, scope }).collect();
        let plan = place(&holders, &candidates);
        candidates.retain(|candidate| !in_difficulty.contains(&candidate.id));
        let succession = if in_difficulty.is_empty() { plan.clone() } else { place(&holders, &candidates) };
        Self { now, timing, pace: Pace::default(), me, polling, members, plan, succession }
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

    /// Those who could take a shard from `holder`, most suitable first. Members on probation and drained ones
    /// come last, but they do come: being served matters more than by whom.
    pub(super) fn line(&self, shard: Shard, holder: Option<&str>) -> Vec<&'a MemberRecord> {
        let first = self.succession.get(usize::from(shard)).copied().flatten();
        let mut line: Vec<_> = (self.members.iter().map(|member| &**member))
            .filter(|member| !member.standing.leaving && member.profile.shards.contains(&shard))
            .filter(|member| Some(&*member.holder) != holder)
            .collect();
        line.sort_by_cached_key(|member| {
            let id = &*member.holder;
            (Some(id) != first, member.is_draining(), !member.standing.eligible, Reverse(affinity(shard, id)))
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
