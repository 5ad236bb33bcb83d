//! For each shard, the members that may stand by for it, most suitable first.

use std::cmp::Reverse;
use std::sync::Arc;

use super::coverage::scopes;
use crate::protocol::placement::{Candidate, affinity, first_standbys, nearness};
use crate::protocol::{Holder, Location, MemberRecord, Profile, Shard};

/// The lines take a placement for each member to work out, so they are kept until the ring changes.
#[derive(Debug, Default)]
pub(super) struct StandbyLines {
    plan: Vec<Option<String>>,
    members: Vec<Traits>,
    /// By shard, indices into the members.
    lines: Vec<Vec<usize>>,
}

/// All that the lines depend on in a member.
type Traits = (Holder, Arc<Profile>, [bool; 3]);

fn traits(member: &MemberRecord) -> Traits {
    let standing = [member.standing.eligible, member.standing.leaving, member.drain_requested];
    (Arc::clone(&member.holder), Arc::clone(&member.profile), standing)
}

impl StandbyLines {
    pub(super) fn of(&mut self, plan: &[Option<&str>], members: &[Arc<MemberRecord>]) -> &[Vec<usize>] {
        let now: Vec<_> = members.iter().map(|member| traits(member)).collect();
        if now != self.members || !self.plan.iter().map(Option::as_deref).eq(plan.iter().copied()) {
            self.plan = plan.iter().map(|holder| holder.map(str::to_owned)).collect();
            (self.members, self.lines) = (now, lines(plan, members));
        }
        &self.lines
    }
}

/// Members on probation and drained ones come last, as they do when a shard needs a successor.
fn lines(plan: &[Option<&str>], members: &[Arc<MemberRecord>]) -> Vec<Vec<usize>> {
    let nowhere = Location::default();
    let location =
        |id: &str| members.iter().find(|it| &*it.holder == id).map_or(&nowhere, |it| &it.profile.location);
    let scopes = scopes(members, plan.len() as Shard);
    let willing = scopes.iter().filter(|(member, _)| member.profile.standbys > 0);
    let candidates: Vec<_> = willing.map(|(member, scope)| Candidate { id: &member.holder, scope }).collect();
    let line = |(shard, (&holder, first)): (Shard, (&Option<&str>, Option<&str>))| {
        let mut line: Vec<_> = (0..members.len()).collect();
        line.retain(|&index| {
            let MemberRecord { holder: id, profile, standing, .. } = &*members[index];
            profile.standbys > 0 && profile.shards.contains(&shard) && !standing.leaving && holder != Some(id)
        });
        line.sort_by_cached_key(|&index| {
            let (member, id) = (&members[index], &*members[index].holder);
            let near = nearness(holder.map_or(&nowhere, location), &member.profile.location);
            (
                Some(id) != first,
                member.is_draining(),
                !member.standing.eligible,
                near,
                Reverse(affinity(shard, id)),
            )
        });
        line
    };
    (0..).zip(plan.iter().zip(first_standbys(plan, &candidates, location))).map(line).collect()
}
