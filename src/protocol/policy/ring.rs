//! What one step knows about the ring as a whole: who is there, which shards need a successor, and who is next.

use std::cmp::Reverse;
use std::sync::Arc;

use super::coverage::scopes;
use super::peers::TOO_SLOW;
use super::placement::{Candidate, affinity, place};
use crate::protocol::{Assignment, Map, MemberRecord, Move, Reason, Shard, Stage, StandbyState};

pub(crate) struct Ring<'a> {
    /// What this replica is about to publish.
    pub(super) me: &'a MemberRecord,
    pub(super) map: &'a Map,
    /// The live members, this one included.
    pub(super) members: Vec<&'a MemberRecord>,
    /// Who should hold each shard, for even shares.
    pub(super) plan: Vec<Option<&'a str>>,
    /// The plan if every holder in difficulty were gone. It spreads their shards evenly, but moves nothing by
    /// itself: the difficulty may be everyone's.
    succession: Vec<Option<&'a str>>,
    /// No shard is being taken over, or about to be.
    pub(crate) is_calm: bool,
    /// What the Leases say may be out of date: a member is being challenged, or this replica is out of touch.
    pub(super) is_in_doubt: bool,
}

impl<'a> Ring<'a> {
    pub(crate) fn new(
        me: &'a MemberRecord,
        others: impl Iterator<Item = &'a MemberRecord>,
        map: &'a Map,
        is_in_doubt: bool,
    ) -> Self {
        let mut members: Vec<_> = others.chain([me]).collect();
        members.sort_by_key(|member| &member.holder);
        let holders: Vec<_> = map.shards.iter().map(|it| it.holder.as_deref()).collect();
        let is_in_difficulty = |id: &str| {
            let troubles = members.iter().filter(|it| &*it.holder == id).flat_map(|it| &it.troubles);
            let mut shards = troubles.filter(|it| it.stage != Stage::Quarantined).flat_map(|it| &it.shards);
            let is_slow = |it: &MemberRecord| it.latency.sustained() >= TOO_SLOW.max(me.latency.worst() * 2);
            shards.any(|&shard| map.holder(shard).is_some_and(|holder| &**holder == id))
                || members.iter().any(|it| &*it.holder == id && is_slow(it) && map.gives_any(&it.holder))
        };
        let scopes = scopes(&members, map.count());
        let mut candidates: Vec<_> =
            scopes.iter().map(|(it, scope)| Candidate { id: &it.holder, scope }).collect();
        let plan = place(&holders, &candidates);
        let has_difficulty = members.iter().any(|member| is_in_difficulty(&member.holder));
        candidates.retain(|candidate| !is_in_difficulty(candidate.id));
        let succession = if has_difficulty { place(&holders, &candidates) } else { plan.clone() };

        let mut ring = Self { me, map, members, plan, succession, is_calm: false, is_in_doubt };
        let stays =
            |shard| ring.planned(shard).is_none() || ring.holder(shard).is_some_and(|it| !it.is_draining());
        ring.is_calm = !is_in_doubt
            && !has_difficulty
            && ring.members.iter().all(|member| member.profile.count == map.count())
            && (0..map.count()).all(stays);
        ring
    }

    pub(super) fn others(&self) -> impl Iterator<Item = &'a MemberRecord> + Clone {
        self.members.iter().copied().filter(|member| member.holder != self.me.holder)
    }

    /// The member that the map names, if it is alive and serves.
    pub(super) fn holder(&self, shard: Shard) -> Option<&'a MemberRecord> {
        let named = self.map.holder(shard)?;
        self.members.iter().copied().find(|member| member.holder == *named && !member.standing.absent)
    }

    pub(super) fn other_holder(&self, shard: Shard) -> Option<&'a MemberRecord> {
        self.holder(shard).filter(|holder| holder.holder != self.me.holder)
    }

    pub(crate) fn is_mine(&self, shard: Shard) -> bool {
        self.map.holder(shard) == Some(&self.me.holder)
    }

    pub(super) fn planned(&self, shard: Shard) -> Option<&'a str> {
        self.plan.get(usize::from(shard)).copied().flatten()
    }

    /// Whether a member that would serve the same objects under other shards has the ring. Only one side serves at
    /// a time, and if both have shards, that is the side with the first name.
    pub(crate) fn has_rival(&self) -> bool {
        let mut holders = self.members.iter().filter(|it| self.map.gives_any(&it.holder));
        let first = holders.find(|it| !it.standing.absent || it.holder == self.me.holder);
        first.is_some_and(|it| self.me.profile.is_rival_of(&it.profile))
    }

    /// Those who could take a shard from its holder, best first. Members on probation and drained ones come last,
    /// but they do come: being served matters more than by whom.
    pub(crate) fn line(&self, shard: Shard) -> Vec<&'a MemberRecord> {
        let (holder, first) =
            (self.map.holder(shard), self.succession.get(usize::from(shard)).copied().flatten());
        // In a ring that is starting, a standby whose LIST was quicker would take the shard only to pass it on. But one
        // whose holder has just left, and taken its name off the map, is still next.
        let has_been_held =
            self.map.shards.get(usize::from(shard)).is_some_and(|it| holder.is_some() || it.transitions > 0);
        let mut line = self.members.clone();
        line.retain(|it| {
            let is_able = it.profile.count == self.map.count() && it.profile.shards.contains(&shard);
            is_able && !it.standing.leaving && !it.standing.absent && holder != Some(&it.holder)
        });
        line.sort_by_cached_key(|it| {
            let is_hot = it.is_hot(shard) && has_been_held;
            let suitability = (!is_hot, Some(&*it.holder) != first, it.is_draining(), !it.standing.eligible);
            (it.score(shard), suitability, Reverse(affinity(shard, &it.holder)))
        });
        line
    }

    /// Whether another replica has the shard's feeds, and nothing wrong with them.
    pub(crate) fn is_witnessed(&self, shard: Shard) -> bool {
        self.others().any(|it| {
            let has_it = self.map.holder(shard) == Some(&it.holder)
                || matches!(it.standby_for(shard), Some(StandbyState::Ready));
            has_it
                && it.trouble(shard).is_none()
                && it.profile.controllers.is_superset(&self.me.profile.controllers)
        })
    }

    /// This replica's place among the live members, and how many there are.
    pub(crate) fn rank(&self) -> (u32, u32) {
        let ahead = self.members.iter().take_while(|member| member.holder != self.me.holder).count();
        (ahead as u32, self.members.len() as u32)
    }

    /// The shard count that every member asks for, if the map has another.
    pub(crate) fn asked_count(&self) -> Option<u16> {
        let asked = self.me.profile.asked_count.filter(|&count| count != self.map.count())?;
        self.members.iter().all(|member| member.profile.asked_count == Some(asked)).then_some(asked)
    }

    /// The map for that count, once every member has cached all that it may be given. The first member writes it.
    pub(crate) fn resharded(&self, count: u16) -> Option<Vec<Assignment>> {
        let mut sharing = self.members.iter().filter(|member| member.takes_share()).peekable();
        let has_all = |member: &&MemberRecord| {
            let has = |&shard: &Shard| self.map.holder(shard) == Some(&member.holder) || member.is_hot(shard);
            member.profile.shards.iter().all(has)
        };
        if !self.is_calm || self.rank().0 > 0 || sharing.peek().is_none() || !sharing.all(has_all) {
            return None;
        }
        let recounted = |member: &&MemberRecord| MemberRecord {
            profile: Arc::new(member.profile.with_count(count)),
            ..MemberRecord::clone(member)
        };
        let members: Vec<_> = self.members.iter().map(recounted).collect();
        let scopes = scopes(&members.iter().collect::<Vec<_>>(), count);
        let candidates: Vec<_> =
            scopes.iter().map(|(it, scope)| Candidate { id: &it.holder, scope }).collect();
        let cause =
            Move::new(None, Reason::Rebalance, &format!("{} shards became {count}", self.map.count()));
        let assignment = |holder: Option<&str>| Assignment {
            holder: holder.map(Arc::from),
            transitions: holder.is_some().into(),
            last_move: holder.map(|_| cause.clone()),
        };
        Some(place(&vec![None; count.into()], &candidates).into_iter().map(assignment).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Profile;

    #[test]
    fn the_ready_standby_is_first_in_line_for_a_shard_that_its_holder_has_left() {
        let map =
            Map { shards: vec![Assignment { transitions: 1, ..Assignment::default() }], ..Map::default() };
        for ready in ["a_1", "b_1"] {
            let [a, b] = ["a_1", "b_1"].map(|holder| {
                let mut member = MemberRecord {
                    holder: holder.into(),
                    profile: Profile::default().with_count(1).into(),
                    ..MemberRecord::default()
                };
                member.standing.eligible = true;
                member.standby.extend((holder == ready).then_some((0, StandbyState::Ready)));
                member
            });
            assert_eq!(&*Ring::new(&a, [&b].into_iter(), &map, false).line(0)[0].holder, ready);
        }
    }
}
