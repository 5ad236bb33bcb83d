//! Two members are rivals if one runs a controller unsharded that the other runs sharded. Their Leases
//! would not keep them from serving the same object, so only one side serves at a time.

use std::time::Duration;

use crate::protocol::{KnownLease, MemberRecord, Moment, Profile, ShardRecord};

pub(super) fn are_rivals(one: &Profile, other: &Profile) -> bool {
    let runs = |profile: &Profile, name| profile.controllers.is_empty() || profile.controllers.contains(name);
    one.unsharded.symmetric_difference(&other.unsharded).any(|name| runs(one, name) && runs(other, name))
}

pub(super) struct RivalryInput<'a> {
    pub(super) me: &'a str,
    pub(super) profile: &'a Profile,
    pub(super) others: Vec<&'a MemberRecord>,
    pub(super) leases: Vec<&'a KnownLease<ShardRecord>>,
    pub(super) longest_lease: Duration,
}

#[derive(Debug, Default)]
pub(super) struct Rivalry {
    pub(super) must_wait: bool,
    /// Since when there have been rivals, and neither side has held a shard.
    tied_since: Option<Moment>,
    /// A rival may have written for any shard under any Lease, so all of theirs must have run out.
    pub(super) bids_from: Moment,
}

impl Rivalry {
    /// The side that holds shards goes on, unless both do. If neither does, the one with fewer unsharded
    /// controllers begins, once any bid of the other must have shown.
    pub(super) fn review(&mut self, input: &RivalryInput<'_>, now: Moment) {
        let (rivals, allies): (Vec<&MemberRecord>, Vec<_>) = input
            .others
            .iter()
            .partition(|it| input.leases.len() > 1 && are_rivals(input.profile, &it.profile));
        let is_held_by = |lease: &KnownLease<ShardRecord>, members: &[&MemberRecord]| {
            holder_of(lease).is_some_and(|holder| members.iter().any(|it| &*it.holder == holder))
        };
        let is_ours = |lease| holder_of(lease) == Some(input.me) || is_held_by(lease, &allies);
        let do_they_hold = input.leases.iter().any(|lease| is_held_by(lease, &rivals));
        let is_tied = !rivals.is_empty() && !do_they_hold && !input.leases.iter().any(|lease| is_ours(lease));
        self.tied_since = is_tied.then(|| self.tied_since.unwrap_or(now));

        let rank = |profile: &Profile| (profile.unsharded.len(), profile.unsharded.clone());
        let is_first = rivals.iter().all(|rival| rank(input.profile) < rank(&rival.profile));
        let must_wait = do_they_hold
            || self.tied_since.is_some_and(|since| !is_first || now.since(since) < input.longest_lease);
        if std::mem::replace(&mut self.must_wait, must_wait) && !must_wait {
            let theirs = input.leases.iter().filter(|lease| !is_ours(lease));
            let ends = theirs.filter_map(|lease| Some(lease.since() + lease.record()?.duration));
            self.bids_from = ends.max().unwrap_or_default();
        }
    }
}

fn holder_of(lease: &KnownLease<ShardRecord>) -> Option<&str> {
    lease.record()?.holder.as_deref()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::protocol::machine::fixtures::{eligible_member, seen_lease};
    use crate::protocol::secs;

    fn profile(controllers: &[&str], unsharded: &[&str]) -> Profile {
        let set = |names: &[&str]| names.iter().map(|&it| it.into()).collect();
        Profile { controllers: set(controllers), unsharded: set(unsharded), ..Profile::default() }
    }

    /// Those whose name begins with "whole" run the controller unsharded. A Lease is its holder and duration.
    fn review(rivalry: &mut Rivalry, members: &[&str], leases: [(&str, u64); 2], seconds: u64) -> bool {
        let member = |name: &&str| MemberRecord {
            profile: Arc::new(profile(&["a"], if name.starts_with("whole") { &["a"] } else { &[] })),
            ..eligible_member(name, 2)
        };
        let (members, now) =
            (members.iter().map(member).collect::<Vec<_>>(), Moment::default() + secs(seconds));
        let leases = leases.map(|(holder, duration)| {
            let holder = (!holder.is_empty()).then(|| holder.into());
            seen_lease(ShardRecord { holder, duration: secs(duration), ..ShardRecord::default() }, now)
        });
        let input = RivalryInput {
            me: &members[0].holder,
            profile: &members[0].profile,
            others: members[1..].iter().collect(),
            leases: leases.iter().collect(),
            longest_lease: secs(15),
        };
        rivalry.review(&input, now);
        rivalry.must_wait
    }

    #[test]
    fn members_are_rivals_if_only_one_shards_a_controller_that_both_may_run() {
        let mine = profile(&["a", "b"], &["a"]);
        let others = [mine.clone(), profile(&["b"], &[]), profile(&["a"], &[]), profile(&[], &[])];
        assert_eq!(others.each_ref().map(|other| are_rivals(&mine, other)), [false, false, true, true]);
        assert_eq!(others.each_ref().map(|other| are_rivals(other, &mine)), [false, false, true, true]);
    }

    #[test]
    fn the_side_that_holds_shards_goes_on_unless_both_do() {
        for (holders, waits) in [
            (["whole", ""], false),
            (["whole-2", "whole-2"], false),
            (["", "sharded"], true),
            (["whole", "sharded"], true),
        ] {
            let members = ["whole", "whole-2", "sharded"];
            assert_eq!(review(&mut Rivalry::default(), &members, holders.map(|it| (it, 15)), 0), waits);
        }
    }

    #[test]
    fn if_neither_holds_any_the_sharded_side_begins_after_a_lease_period() {
        for (members, waits) in
            [(["sharded", "whole"], [true, true, false]), (["whole", "sharded"], [true; 3])]
        {
            let mut rivalry = Rivalry::default();
            assert_eq!(
                [0, 14, 15].map(|at| review(&mut rivalry, &members, [("dead", 15), ("", 0)], at)),
                waits
            );
        }
    }

    #[test]
    fn a_write_in_doubt_under_one_lease_of_a_rival_delays_the_bids_for_all() {
        let mut rivalry = Rivalry::default();
        assert!(review(&mut rivalry, &["sharded", "whole"], [("whole", 15); 2], 0));
        assert!(!review(&mut rivalry, &["sharded", "ally"], [("", 7), ("ally", 15)], 1));
        assert_eq!(rivalry.bids_from, Moment::default() + secs(8));
    }
}
