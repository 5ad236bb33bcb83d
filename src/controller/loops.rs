//! Finding reconciles that rewrite one object without end, and slowing them. Pure.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use kube::core::ObjectMeta;

use crate::feed::{Key, revision};
use crate::gate::Target;
use crate::protocol::{Moment, secs};

/// An object may be written 20 times in a row, and 12 times a minute for ever.
const WRITES: Allowance = Allowance { burst: 20, every: secs(5) };

/// A user who edits an object that is held for a loop should not wait, so an edit skips the hold. But the
/// editor may be the other controller in the fight, so only this many do.
const EDITS: Allowance = Allowance { burst: 2, every: secs(40) };

/// The wait after each write to an object that is in a loop.
const HOLD: Duration = secs(10);

/// A loop is over once its object has been left alone for this long.
const CALM: Duration = secs(45);

struct Allowance {
    burst: u32,
    every: Duration,
}

impl Allowance {
    /// A token bucket, kept as the time at which it is full again. Returns whether there was a token.
    fn spend(&self, full_at: &mut Moment, now: Moment) -> bool {
        let is_allowed = full_at.since(now) <= self.every * (self.burst - 1);
        if is_allowed {
            *full_at = now.max(*full_at) + self.every;
        }
        is_allowed
    }
}

/// What users edit on an object: its spec, and its metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fingerprint {
    revision: u64,
    parts: [u64; 2],
}

impl Fingerprint {
    pub(super) fn of(meta: &ObjectMeta) -> Self {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        // The generation tells edits from changes of the status. A kind without one, such as a ConfigMap, has no
        // status either, so there every new version is an edit.
        let content = meta.generation.ok_or(&meta.resource_version);
        let spec = hasher.hash_one((&meta.uid, content, meta.deletion_timestamp.is_some()));
        let revision = meta.resource_version.as_deref().map_or(0, revision);
        Self { revision, parts: [spec, hasher.hash_one((&meta.labels, &meta.annotations))] }
    }

    /// Which parts someone has edited since `known`.
    fn edits_since(self, known: Self) -> [bool; 2] {
        [0, 1].map(|part| self.revision >= known.revision && self.parts[part] != known.parts[part])
    }
}

/// One write of a pass.
pub(super) struct LoopWrite {
    pub(super) target: Target,
    pub(super) revision: u64,
    /// The reconciled object afterwards, if that is what was written.
    pub(super) own: Option<Fingerprint>,
}

#[derive(Default)]
pub(super) struct LoopGuard {
    histories: HashMap<Key, History>,
}

struct History {
    known: Fingerprint,
    held_until: Moment,
    edit_allowances: [Moment; 2],
    targets: HashMap<Target, Tally>,
}

#[derive(Default)]
struct Tally {
    full_at: Moment,
    revision: u64,
    written_at: Moment,
    is_looping: bool,
}

impl LoopGuard {
    /// Until when the object's next reconcile must wait, if it must.
    pub(super) fn hold(
        &mut self,
        key: &Key,
        current: impl FnOnce() -> Fingerprint,
        now: Moment,
    ) -> Option<Moment> {
        let history = self.histories.get_mut(key).filter(|history| now < history.held_until)?;
        let mut edits = current().edits_since(history.known).into_iter().zip(&mut history.edit_allowances);
        let may_skip = edits.any(|(is_edited, full_at)| is_edited && EDITS.spend(full_at, now));
        (!may_skip).then_some(history.held_until)
    }

    /// Takes in a pass that began with the object as `seen`. Returns the indices of the writes that
    /// reveal a new loop.
    pub(super) fn record(
        &mut self,
        key: &Key,
        seen: Fingerprint,
        loop_writes: &[LoopWrite],
        now: Moment,
    ) -> Vec<usize> {
        if loop_writes.is_empty() && !self.histories.contains_key(key) {
            return Vec::new();
        }
        let blank =
            || History { known: seen, held_until: now, edit_allowances: [now; 2], targets: HashMap::new() };
        let history = self.histories.entry(key.clone()).or_insert_with(blank);
        let answers_an_edit = seen.edits_since(history.known).contains(&true);
        if seen.revision >= history.known.revision {
            history.known = seen;
        }

        let (mut revealed, mut looping_writes) = (Vec::new(), 0);
        for (index, loop_write) in loop_writes.iter().enumerate() {
            history.known = loop_write.own.unwrap_or(history.known);
            let object = Target { subresource: String::new(), ..loop_write.target.clone() };
            let tally = history.targets.entry(object).or_default();
            let changed_nothing = loop_write.revision != 0
                && std::mem::replace(&mut tally.revision, loop_write.revision) == loop_write.revision;
            // A user or a script may edit an object many times a minute, and the writes to its children and status
            // that follow are no loop. Writes to the edited object itself may be one, since they can undo the edit.
            let writes_back = loop_write.own.is_some() && loop_write.target.subresource.is_empty();
            if changed_nothing || (answers_an_edit && !writes_back && !tally.is_looping) {
                continue;
            }
            tally.written_at = now;
            if !WRITES.spend(&mut tally.full_at, now) && !std::mem::replace(&mut tally.is_looping, true) {
                revealed.push(index);
            }
            looping_writes += u32::from(tally.is_looping);
        }
        history.held_until = history.held_until.max(now + HOLD * looping_writes.min(4));
        revealed
    }

    /// Forgets what has calmed down, and returns how many objects are still in a loop.
    pub(super) fn sweep(&mut self, now: Moment) -> usize {
        self.histories.retain(|_, history| {
            history.targets.retain(|_, it| {
                if it.is_looping { now.since(it.written_at) < CALM } else { now < it.full_at }
            });
            !history.targets.is_empty()
        });
        self.histories
            .values()
            .filter(|history| history.targets.values().any(|tally| tally.is_looping))
            .count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::millis;

    /// A reconciler that is triggered every `gap` and always writes.
    #[derive(Default)]
    struct Rig {
        guard: LoopGuard,
        now: Moment,
        revision: u64,
        parts: [u64; 2],
        loops_found: usize,
    }

    impl Rig {
        fn fingerprint(&self) -> Fingerprint {
            Fingerprint { revision: self.revision, parts: self.parts }
        }

        /// Returns whether the pass was allowed to run.
        fn trigger(&mut self, gap: Duration, writes_own_annotation: bool) -> bool {
            (self.now, self.revision) = (self.now + gap, self.revision + 1);
            self.guard.sweep(self.now);
            let (key, seen) = (Key::new("a", "x"), self.fingerprint());
            if self.guard.hold(&key, || seen, self.now).is_some() {
                return false;
            }
            self.revision += 1;
            self.parts[1] += u64::from(writes_own_annotation);
            let loop_write = LoopWrite {
                target: Target::default(),
                revision: self.revision,
                own: writes_own_annotation.then(|| self.fingerprint()),
            };
            self.loops_found += self.guard.record(&key, seen, &[loop_write], self.now).len();
            true
        }
    }

    #[test]
    fn every_kind_of_loop_is_found_once_and_held_under_twelve_writes_a_minute() {
        for (gap, writes_own, rival_edits) in [(200, true, false), (1000, false, false), (200, true, true)] {
            let mut rig = Rig::default();
            let mut writes_in = |seconds: u64| {
                let passes = (0..seconds * 1000 / gap).filter(|_| {
                    rig.parts[1] += u64::from(rival_edits);
                    rig.trigger(millis(gap), writes_own)
                });
                passes.count()
            };
            writes_in(30);
            for _ in 0..10 {
                assert!((5..12).contains(&writes_in(60)));
            }
            rig.parts[0] += 1;
            assert!(rig.trigger(millis(1), writes_own), "an edit of the spec had to wait");
            assert_eq!(rig.loops_found, 1);
            assert_eq!(rig.guard.sweep(rig.now + CALM), 0);
        }
    }

    #[test]
    fn a_slow_heartbeat_and_a_busy_user_are_no_loops() {
        let mut rig = Rig::default();
        assert!((0..500).all(|_| rig.trigger(secs(5), true)));
        assert!((0..500).all(|_| {
            rig.parts[0] += 1;
            rig.trigger(millis(50), false)
        }));
        assert_eq!(rig.loops_found, 0);
    }
}
