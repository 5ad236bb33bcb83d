//! Members that run different controllers, or list different namespaces, as they do in the middle
//! of a rolling update. A shard belongs with those that serve most of it.

use std::borrow::Cow;
use std::collections::BTreeSet;

use crate::protocol::{MemberRecord, Profile, Shard, shard_of};

/// The members that take a share, each with the shards that it may be given.
pub(super) fn scopes<'a>(
    members: &[&'a MemberRecord],
    shards: u16,
) -> Vec<(&'a MemberRecord, Cow<'a, BTreeSet<Shard>>)> {
    let sharing = || members.iter().copied().filter(|member| member.takes_share());
    let mut profiles: Vec<_> = sharing().map(|member| &*member.profile).collect();
    profiles.dedup_by(|one, other| {
        (&one.controllers, &one.namespaces) == (&other.controllers, &other.namespaces)
    });
    let others = if profiles.len() > 1 { profiles.as_slice() } else { &[] };
    sharing().map(|member| (member, best_served(&member.profile, others, shards))).collect()
}

/// The shards of `profile` in which none of `all` serves everything that it does, and more.
fn best_served<'a>(profile: &'a Profile, all: &[&Profile], shards: u16) -> Cow<'a, BTreeSet<Shard>> {
    let mut scope = Cow::Borrowed(&profile.shards);
    for other in all {
        let runs_more = other.controllers != profile.controllers;
        if runs_more && !other.controllers.is_superset(&profile.controllers) {
            continue;
        }
        if runs_more || other.namespaces != profile.namespaces {
            let (ahead, behind) = (beyond(other, profile, shards), beyond(profile, other, shards));
            let is_outdone = |shard: &Shard| {
                other.shards.contains(shard)
                    && !behind.contains(shard)
                    && (runs_more || ahead.contains(shard))
            };
            scope.to_mut().retain(|shard| !is_outdone(shard));
        }
    }
    scope
}

/// The shards in which `one` serves a namespace that `other` does not.
fn beyond(one: &Profile, other: &Profile, shards: u16) -> BTreeSet<Shard> {
    match (one.namespaces.as_slice(), other.namespaces.as_slice()) {
        (_, []) => BTreeSet::new(),
        ([], _) => one.shards.clone(),
        // Both lists are sorted.
        (listed, others) => listed
            .iter()
            .filter(|it| others.binary_search(it).is_err())
            .map(|it| shard_of(it, shards))
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With two shards, "default" and "kube-system" are in shard 1 and "" is in shard 0.
    fn profile(controllers: &[&str], namespaces: &[&str]) -> Profile {
        Profile {
            controllers: controllers.iter().map(|&it| it.into()).collect(),
            namespaces: namespaces.iter().map(|&it| it.into()).collect(),
            shards: [0, 1].into(),
            ..Profile::default()
        }
    }

    #[test]
    fn a_member_gives_up_the_shards_of_which_another_serves_more() {
        let listed = |namespaces| profile(&["a"], namespaces);
        for (mine, other, kept) in [
            (profile(&["a"], &[]), profile(&["a"], &[]), &[0, 1][..]),
            (profile(&["a"], &[]), profile(&["a", "b"], &[]), &[]),
            (profile(&["a", "b"], &[]), profile(&["a"], &[]), &[0, 1]),
            (profile(&["a"], &[]), profile(&["b"], &[]), &[0, 1]),
            (listed(&["", "default"]), listed(&["", "default", "kube-system"]), &[0]),
            (listed(&["", "default"]), listed(&["", "kube-system"]), &[0, 1]),
            (listed(&["", "default"]), listed(&[]), &[]),
            (listed(&[]), profile(&["a", "b"], &["", "default"]), &[0, 1]),
        ] {
            let found = best_served(&mine, &[&mine, &other], 2);
            assert!(found.iter().eq(kept), "{mine:?} beside {other:?}: {found:?}");
        }
    }
}
