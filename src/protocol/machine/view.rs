//! What one step knows about the ring as a whole: who is there, and who should hold what.

use std::cmp::Reverse;
use std::sync::Arc;

use super::coverage::best_served;
use super::pace::Pace;
use super::sight::Sight;
use crate::clock::Moment;
use crate::lease::record::{Holder, MemberRecord, Offer, ShardRecord};
use crate::lease::slot::Slot;
use crate::ring::placement::{Candidate, affinity, place};
use crate::shard::Shard;
use crate::timing::Timing;

pub(super) struct Scene<'a> {
    pub(super) now: Moment,
    pub(super) timing: Timing,
    pub(super) pace: Pace,
    pub(super) me: &'a Holder,
    pub(super) sight: &'a Sight,
    /// The members that renew on time, this one included.
    members: &'a [Arc<MemberRecord>],
    plan: Vec<Option<&'a str>>,
    /// The plan if every holder in difficulty were gone. It spreads their shards evenly, but moves
    /// nothing by itself: the difficulty may be everyone's.
    succession: Vec<Option<&'a str>>,
}

impl<'a> Scene<'a> {
    pub(super) fn new<'s>(
        now: Moment,
        timing: Timing,
        me: &'a Holder,
        sight: &'a Sight,
        members: &'a [Arc<MemberRecord>],
        shards: impl Iterator<Item = &'s Slot<ShardRecord>>,
    ) -> Self {
        let mut holders = Vec::new();
        let mut in_difficulty = Vec::new();
        for slot in shards {
            let record = slot.record();
            holders.push(record.and_then(|record| record.holder.as_deref().or(record.successor.as_deref())));
            if let Some(record) = record
                && (record.trouble.as_ref().is_some_and(|trouble| !trouble.quarantined)
                    || sight.horizon(now).since(slot.since()) >= timing.overdue_after())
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
        Self { now, timing, pace: Pace::default(), me, sight, members, plan, succession }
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

    /// Those who could take a shard from `holder`, most suitable first. Benched and drained members
    /// come last, but they do come: being served matters more than by whom.
    pub(super) fn line(&self, shard: Shard, holder: Option<&str>) -> Vec<&'a MemberRecord> {
        let heir = self.succession.get(usize::from(shard)).copied().flatten();
        let mut line: Vec<_> = (self.members.iter().map(|member| &**member))
            .filter(|member| !member.standing.leaving && member.profile.shards.contains(&shard))
            .filter(|member| Some(&*member.holder) != holder)
            .collect();
        line.sort_by_cached_key(|member| {
            let id = &*member.holder;
            (Some(id) != heir, member.is_draining(), !member.standing.eligible, Reverse(affinity(shard, id)))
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
    use crate::clock::secs;
    use crate::lease::record::Trouble;
    use crate::ring::machine::fixtures::{eligible_member, seen_lease};

    /// Of the shards that the plan takes from `a`, whether each move is firm. `c` has just given it one.
    fn moves_from_a(trouble_of_c: Option<Trouble>) -> Vec<bool> {
        let now = Moment(secs(100));
        let members = ["a", "b", "c"].map(|holder| Arc::new(eligible_member(holder, 6)));
        let slots = ["a", "a", "a", "b", "b", "c"].map(|holder| {
            let trouble = trouble_of_c.clone().filter(|_| holder == "c");
            seen_lease(ShardRecord { holder: Some(holder.into()), trouble, ..ShardRecord::default() }, now)
        });
        let sight = Sight::default();
        let scene =
            Scene::new(now, Timing::new(secs(15)), &members[0].holder, &sight, &members, slots.iter());
        (0..3).filter(|&it| scene.planned(it) != Some("a")).map(|it| scene.is_plan_firm(it)).collect()
    }

    #[test]
    fn shares_are_not_evened_out_in_the_middle_of_a_takeover() {
        assert_eq!(moves_from_a(None), [true]);
        assert_eq!(moves_from_a(Some(Trouble::default())), [false]);
        assert_eq!(moves_from_a(Some(Trouble { quarantined: true, ..Trouble::default() })), [true]);
    }
}
