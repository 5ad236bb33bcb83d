//! Who should hold which shard, and who stand by for it. Every replica computes this from the same Leases and gets the same
//! answer, so two releases in one ring must agree on it.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::protocol::{Location, Shard};

#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate<'a, 's> {
    pub(super) id: &'a str,
    pub(super) scope: &'s BTreeSet<Shard>,
}

/// Gives each shard (an index into `holders`) to one of `candidates`. Shares differ by at most one
/// where scopes are equal, and a shard moves only if its holder is no candidate or has too many.
///
/// Carrying out some of the moves leaves the others as they were, so a successor that has begun
/// to warm is not told something else a moment later.
pub(super) fn place<'a>(holders: &[Option<&str>], candidates: &[Candidate<'a, '_>]) -> Vec<Option<&'a str>> {
    let serves = |member: usize, shard: usize| candidates[member].scope.contains(&(shard as Shard));
    let members = 0..candidates.len();
    let mut plan: Vec<Option<usize>> = (holders.iter().enumerate())
        .map(|(shard, holder)| {
            members.clone().find(|&m| Some(candidates[m].id) == *holder && serves(m, shard))
        })
        .collect();
    let mut load = vec![0; candidates.len()];
    plan.iter().flatten().for_each(|&member| load[member] += 1);

    let wanted: Vec<_> =
        (0..holders.len()).filter(|&shard| members.clone().any(|m| serves(m, shard))).collect();
    let quota = quotas(wanted.len(), &load, candidates);

    let mut moves: Vec<_> = (members.clone().filter(|&member| load[member] < quota[member]))
        .flat_map(|member| wanted.iter().map(move |&shard| (shard, member)))
        .filter(|&(shard, member)| serves(member, shard))
        .collect();
    moves.sort_by_cached_key(|&(shard, m)| {
        (Reverse(affinity(shard as Shard, candidates[m].id)), candidates[m].id)
    });
    for (shard, member) in moves {
        if load[member] < quota[member] && plan[shard].is_none_or(|donor| load[donor] > quota[donor]) {
            if let Some(donor) = plan[shard].replace(member) {
                load[donor] -= 1;
            }
            load[member] += 1;
        }
    }

    // With unequal scopes, the only members that can serve a shard may all be full.
    for shard in wanted {
        let least_loaded =
            members.clone().filter(|&m| serves(m, shard)).min_by_key(|&m| (load[m], candidates[m].id));
        if let (None, Some(member)) = (plan[shard], least_loaded) {
            plan[shard] = Some(member);
            load[member] += 1;
        }
    }
    plan.into_iter().map(|member| member.map(|member| candidates[member].id)).collect()
}

/// The first standby of each shard of `plan`: whoever `place` would give it to if its holder failed,
/// together with all that are as near to that as some candidate is not. So a takeover leaves even shares.
pub(super) fn first_standbys<'a, 'l>(
    plan: &[Option<&str>],
    candidates: &[Candidate<'a, '_>],
    location: impl Fn(&str) -> &'l Location,
) -> Vec<Option<&'a str>> {
    let mut standbys = vec![None; plan.len()];
    for holder in plan.iter().flatten().copied().collect::<BTreeSet<_>>() {
        let apart = |candidate: &Candidate<'_, '_>| nearness(location(holder), location(candidate.id));
        let mut others: Vec<_> = candidates.iter().copied().filter(|it| it.id != holder).collect();
        let farthest = others.iter().map(apart).min();
        others.retain(|it| Some(apart(it)) == farthest);
        for (shard, successor) in place(plan, &others).into_iter().enumerate() {
            if plan[shard] == Some(holder) {
                standbys[shard] = successor;
            }
        }
    }
    standbys
}

/// Whether two members are known to share a node, and a zone. Lower is farther apart.
pub(super) fn nearness(one: &Location, other: &Location) -> (bool, bool) {
    (one.node.is_some() && one.node == other.node, one.zone.is_some() && one.zone == other.zone)
}

/// Equal shares. The remainder goes first to those who hold that many already.
fn quotas(shards: usize, load: &[usize], candidates: &[Candidate<'_, '_>]) -> Vec<usize> {
    let count = candidates.len().max(1);
    let share = shards / count;
    let mut order: Vec<_> = (0..candidates.len()).collect();
    order.sort_by_key(|&member| (load[member] <= share, candidates[member].id));
    let mut quota = vec![share; candidates.len()];
    order.into_iter().take(shards % count).for_each(|member| quota[member] += 1);
    quota
}

/// A fixed, well-mixed preference of a member for a shard: FNV-1a, then SplitMix64's finaliser.
pub(super) fn affinity(shard: Shard, member: &str) -> u64 {
    let bytes = member.bytes().chain(shard.to_be_bytes());
    let hash = bytes.fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    let hash = (hash ^ hash >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let hash = (hash ^ hash >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ hash >> 31
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    const IDS: [&str; 9] = ["a_1", "b_2", "c_3", "d_4", "e_5", "f_6", "g_7", "gone_8", "gone_9"];

    fn random_scope(rng: &mut Rng, shards: u16) -> BTreeSet<Shard> {
        (0..shards).filter(|_| rng.u8(..5) > 0).collect()
    }

    fn random_holders(rng: &mut Rng, shards: u16) -> Vec<Option<&'static str>> {
        let popular = rng.usize(1..=IDS.len());
        (0..shards).map(|_| (rng.u8(..6) > 0).then(|| IDS[rng.usize(..popular)])).collect()
    }

    fn count(plan: &[Option<&str>], id: &str) -> usize {
        plan.iter().filter(|holder| **holder == Some(id)).count()
    }

    #[test]
    fn plans_are_even_minimal_and_the_same_for_everyone() {
        for seed in 0..3000 {
            let rng = &mut Rng::with_seed(seed);
            let shards = rng.u16(1..40);
            let scope = random_scope(rng, shards);
            let ids = &IDS[..rng.usize(1..=7)];
            let mut candidates: Vec<_> = ids.iter().map(|id| Candidate { id, scope: &scope }).collect();
            let holders = random_holders(rng, shards);
            let plan = place(&holders, &candidates);

            let placed: BTreeSet<_> =
                (0..shards).filter(|&shard| plan[usize::from(shard)].is_some()).collect();
            assert_eq!(placed, scope, "seed {seed}");
            let shares = || ids.iter().map(|id| count(&plan, id));
            assert!(shares().max().unwrap() - shares().min().unwrap() <= 1, "seed {seed}: {plan:?}");

            // The most that can stay: everyone keeps up to a share, and `remainder` of them one more.
            let (share, remainder) = (scope.len() / ids.len(), scope.len() % ids.len());
            let held =
                |id: &str| scope.iter().filter(|&&shard| holders[usize::from(shard)] == Some(id)).count();
            let most = ids.iter().map(|id| held(id).min(share)).sum::<usize>()
                + ids.iter().filter(|id| held(id) > share).count().min(remainder);
            let stayed = plan.iter().zip(&holders).filter(|(to, from)| to.is_some() && to == from).count();
            assert_eq!(stayed, most, "seed {seed}");

            let halfway: Vec<_> =
                plan.iter().zip(&holders).map(|(&to, &from)| if rng.bool() { to } else { from }).collect();
            rng.shuffle(&mut candidates);
            assert_eq!(place(&halfway, &candidates), plan, "seed {seed}: the plan changed under way");
        }
    }

    #[test]
    fn unequal_scopes_are_respected_and_settle() {
        for seed in 0..3000 {
            let rng = &mut Rng::with_seed(seed);
            let shards = rng.u16(1..20);
            let scopes: Vec<_> = (0..rng.usize(1..=7)).map(|_| random_scope(rng, shards)).collect();
            let candidates: Vec<_> =
                IDS.iter().zip(&scopes).map(|(id, scope)| Candidate { id, scope }).collect();
            let mut plan = random_holders(rng, shards);
            for _ in 0..3 {
                plan = place(&plan, &candidates);
            }
            assert_eq!(place(&plan, &candidates), plan, "seed {seed}");
            for shard in 0..shards {
                let able: Vec<_> =
                    candidates.iter().filter(|c| c.scope.contains(&shard)).map(|c| c.id).collect();
                assert!(
                    plan[usize::from(shard)].map_or(able.is_empty(), |id| able.contains(&id)),
                    "seed {seed}"
                );
            }
        }
    }

    #[test]
    fn after_any_one_failure_the_standbys_have_even_shares() {
        let nowhere = Location::default();
        for seed in 0..1000 {
            let rng = &mut Rng::with_seed(seed);
            let shards = rng.u16(1..40);
            let scope = (0..shards).collect();
            let ids = &IDS[..rng.usize(2..=7)];
            let candidates: Vec<_> = ids.iter().map(|id| Candidate { id, scope: &scope }).collect();
            let plan = place(&random_holders(rng, shards), &candidates);
            let standbys = first_standbys(&plan, &candidates, |_| &nowhere);
            for &failed in ids {
                let after: Vec<_> = (plan.iter().zip(&standbys))
                    .map(|(&holder, &standby)| if holder == Some(failed) { standby } else { holder })
                    .collect();
                let rest: Vec<_> = candidates.iter().copied().filter(|it| it.id != failed).collect();
                assert_eq!(place(&after, &rest), after, "seed {seed}");
            }
        }
    }

    #[test]
    fn a_standby_is_in_another_zone_or_else_on_another_node() {
        let scope = (0..12).collect();
        let candidates: Vec<_> = IDS[..4].iter().map(|id| Candidate { id, scope: &scope }).collect();
        let plan = place(&[None; 12], &candidates);
        for (places, expected) in [
            (["z1/n1", "z1/n2", "z2/n3", "z3/n4"], &["c_3", "d_4"][..]),
            (["z1/n1", "z1/n1", "z1/n1", "z1/n2"], &["d_4"]),
            (["z1/n1", "z1/n1", "z1/n1", "z1/n1"], &["b_2", "c_3", "d_4"]),
        ] {
            let locations =
                places.map(|it| Location { zone: Some(it[..2].into()), node: Some(it[3..].into()) });
            let location = |id: &str| &locations[IDS.iter().position(|it| *it == id).unwrap()];
            let standbys = first_standbys(&plan, &candidates, location);
            let of_a = plan.iter().zip(standbys).filter(|(holder, _)| **holder == Some("a_1"));
            assert_eq!(Vec::from_iter(of_a.flat_map(|(_, it)| it).collect::<BTreeSet<_>>()), expected);
        }
    }

    /// Releases that disagreed would wait for each other during a rolling update.
    #[test]
    fn the_preference_is_frozen() {
        assert_eq!(affinity(7, "dogwatch-0_1a2b3c4d"), 0x6709_6ea2_b00a_8ed3);
    }
}
