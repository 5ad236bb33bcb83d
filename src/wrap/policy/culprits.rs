//! One process serves all of a replica's shards, so an object that crashes the operator stops them all. If they
//! moved, it would crash the next replica too. So after a crash with shards that have been in one before, the
//! replica keeps them, finds the culprit by halving, and runs the operator without it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::protocol::{Moment, Shard, secs};

/// For how long a crash counts as the one before the next.
const REMEMBERED: Duration = secs(300);

/// A culprit is tried again after this long, since its object may have been mended. Each try costs the other
/// shards a restart, so the wait doubles.
const FIRST_WAIT: Duration = secs(30);
const LONGEST_WAIT: Duration = secs(300);

type Shards = BTreeSet<Shard>;

#[derive(Debug, Default)]
pub(in crate::wrap) struct Culprits {
    /// The shards that were blamed for the last crash, and when.
    last_crash: (Shards, Moment),
    /// The suspects that the operator is shown now. The next crash is theirs.
    on_trial: Shards,
    /// The suspects that are hidden until it is their turn.
    waiting: Shards,
    /// Each culprit's present wait, and when that ends.
    found: BTreeMap<Shard, (Duration, Moment)>,
}

impl Culprits {
    /// The operator has crashed while it was `shown` these shards, after crashes with those in `earlier`. Returns
    /// whether shards are to blame, and not this replica.
    pub(in crate::wrap) fn crashed(&mut self, shown: &Shards, earlier: &Shards, now: Moment) -> bool {
        let on_trial = &std::mem::take(&mut self.on_trial) & shown;
        let blamed = if on_trial.is_empty() { shown & earlier } else { on_trial };
        self.waiting.clear();
        if blamed.is_empty() {
            self.last_crash = (shown.clone(), now);
            return false;
        }
        self.last_crash = (blamed.clone(), now);
        match blamed.first() {
            Some(&culprit) if blamed.len() == 1 => {
                let before = self.found.get(&culprit).map_or(FIRST_WAIT / 2, |(wait, _)| *wait);
                let wait = LONGEST_WAIT.min(before * 2);
                self.found.insert(culprit, (wait, now + wait));
            }
            _ => self.try_half_of(blamed),
        }
        true
    }

    fn try_half_of(&mut self, mut suspects: Shards) {
        let middle = suspects.iter().nth(suspects.len().div_ceil(2)).copied();
        self.waiting = middle.map(|middle| suspects.split_off(&middle)).unwrap_or_default();
        self.on_trial = suspects;
    }

    /// The operator has run for a while with the shards that it is `shown`.
    pub(in crate::wrap) fn survived(&mut self, shown: &Shards, now: Moment) {
        if !self.on_trial.is_subset(shown) {
            return;
        }
        let cleared = std::mem::take(&mut self.on_trial);
        self.found.retain(|shard, _| !cleared.contains(shard));
        self.last_crash.0.retain(|shard| !cleared.contains(shard));
        self.retry(now);
    }

    /// Begins the next trial, if one is due and none is under way.
    pub(in crate::wrap) fn retry(&mut self, now: Moment) {
        if !self.on_trial.is_empty() {
            return;
        }
        match std::mem::take(&mut self.waiting) {
            waiting if !waiting.is_empty() => self.try_half_of(waiting),
            _ => {
                self.on_trial.extend(self.found.iter().filter(|(_, it)| now >= it.1).map(|(shard, _)| shard))
            }
        }
    }

    /// The shard has gone to another replica.
    pub(in crate::wrap) fn forget(&mut self, shard: Shard) {
        self.on_trial.remove(&shard);
        self.waiting.remove(&shard);
        self.found.remove(&shard);
    }

    pub(in crate::wrap) fn hides(&self, shard: Shard) -> bool {
        !self.on_trial.contains(&shard) && (self.waiting.contains(&shard) || self.found.contains_key(&shard))
    }

    /// The shards that count as `earlier` for a crash on another replica.
    pub(in crate::wrap) fn crashed_with(&self, now: Moment) -> Shards {
        let (blamed, at) = &self.last_crash;
        blamed.iter().filter(|_| now.since(*at) < REMEMBERED).chain(self.found.keys()).copied().collect()
    }

    pub(in crate::wrap) fn fault(&self) -> Option<String> {
        let shards: Vec<_> = self.found.keys().map(Shard::to_string).collect();
        let what = "an object crashes it, so it runs without shard";
        (!shards.is_empty()).then(|| format!("{what} {}", shards.join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A lone replica with 12 shards, whose operator crashes while it is shown one of `poisoned`. Each run lasts
    /// 10 s. Returns the crashes.
    fn run(culprits: &mut Culprits, poisoned: &[Shard], seconds: std::ops::Range<u64>) -> usize {
        let step = |&now: &u64| {
            let now = Moment(secs(1000 + now));
            culprits.retry(now);
            let shown: Shards = (0..12).filter(|&it| !culprits.hides(it)).collect();
            let crashes = poisoned.iter().any(|it| shown.contains(it));
            match crashes {
                true => _ = culprits.crashed(&shown, &culprits.crashed_with(now), now),
                false => culprits.survived(&shown, now),
            }
            crashes
        };
        seconds.step_by(10).filter(step).count()
    }

    fn hidden(culprits: &Culprits) -> Vec<Shard> {
        (0..12).filter(|it| culprits.hides(*it) || culprits.on_trial.contains(it)).collect()
    }

    #[test]
    fn any_culprit_is_found_and_tried_seldom_until_it_is_mended() {
        for culprit in 0..12 {
            let mut culprits = Culprits::default();
            run(&mut culprits, &[culprit], 0..70);
            assert_eq!(hidden(&culprits), [culprit]);
            assert!(run(&mut culprits, &[culprit], 70..3600) <= 15);
            assert_eq!(run(&mut culprits, &[], 3600..3920), 0);
            assert_eq!((hidden(&culprits), culprits.fault()), (vec![], None));
        }
    }

    #[test]
    fn several_culprits_cost_only_their_own_shards() {
        let mut culprits = Culprits::default();
        run(&mut culprits, &[0, 5, 11], 0..900);
        assert_eq!(culprits.found.keys().copied().collect::<Vec<_>>(), [0, 5, 11]);
        assert_eq!(hidden(&culprits), [0, 5, 11]);
    }

    #[test]
    fn a_first_crash_is_the_replica_s_and_a_second_blames_only_the_shards_of_both() {
        let (mut first, mut second, now) = (Culprits::default(), Culprits::default(), Moment(secs(1000)));
        assert!(!first.crashed(&[0, 1].into(), &Shards::new(), now));
        assert!(second.crashed(&[1, 2, 3].into(), &first.crashed_with(now), now));
        assert_eq!((hidden(&first), hidden(&second)), (vec![], vec![1]));
    }
}
