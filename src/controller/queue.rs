//! A controller's work queue. Pure. An object waits in it at most once, so it is no larger than the
//! cache. Changes go before the sweep of a whole shard, and before the retries of objects that keep
//! failing. Namespaces take turns, so a flood in one delays no other.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::lane::Lane;
use crate::feed::{Key, Object};
use crate::protocol::Moment;

/// Beyond this many changes during one run, the object simply runs again.
const MOST_HELD_BACK: usize = 8;

/// A steady flood of changes would keep a sweep or a retry from ever starting, so each of those gets one
/// start after this many changes.
const MOST_CHANGES_IN_A_ROW: u32 = 15;

/// An object that never stops changing is run after this many debounce periods.
const MOST_DEBOUNCES: u32 = 10;

#[derive(Default)]
pub(super) struct Queue {
    debounce: Duration,
    states: HashMap<Key, State>,
    /// By [`Cause`]. An object that changes while it waits in another lane is added to that of changes, and
    /// its old entry is skipped when it comes up.
    lanes: [Lane; 3],
    changes_in_a_row: u32,
    /// Sweeps and retries take turns.
    was_last_swept: bool,
    timers: BTreeSet<(Moment, Key)>,
    waiting: usize,
    /// For running objects, the changes that may be only the echoes of their own writes.
    held_back: HashMap<Key, Vec<Object>>,
}

/// Why an object waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    /// Or a requeue that the reconciler asked for.
    Change,
    Sweep,
    /// It has failed more than once in a row.
    Retry,
}

#[derive(Clone, Copy)]
enum State {
    Waiting {
        since: Moment,
        cause: Cause,
    },
    Running {
        queued_at: Moment,
        since: Moment,
        again: bool,
    },
    /// Changes can move `until`, but not past `latest`.
    Sleeping {
        until: Moment,
        latest: Moment,
    },
}

impl State {
    fn queued_at(&self) -> Option<Moment> {
        match *self {
            Self::Waiting { since: queued_at, .. } | Self::Running { queued_at, .. } => Some(queued_at),
            Self::Sleeping { .. } => None,
        }
    }
}

impl Queue {
    pub(super) fn new(debounce: Duration) -> Self {
        Self { debounce, ..Self::default() }
    }

    /// Queues an object once its changes have paused for the debounce period.
    pub(super) fn add_change(&mut self, key: Key, now: Moment) -> bool {
        let longest = now + self.debounce * MOST_DEBOUNCES;
        let latest = match self.states.get(&key) {
            _ if self.debounce.is_zero() => return self.add(key, now),
            Some(State::Waiting { .. } | State::Running { .. }) => return self.add(key, now),
            Some(&State::Sleeping { until, latest }) => {
                self.timers.remove(&(until, key.clone()));
                latest.min(longest)
            }
            None => longest,
        };
        self.sleep(key, latest.min(now + self.debounce), latest);
        latest == longest
    }

    fn sleep(&mut self, key: Key, until: Moment, latest: Moment) {
        self.timers.insert((until, key.clone()));
        self.states.insert(key, State::Sleeping { until, latest });
    }

    /// Queues an object ahead of any sweep. Returns whether it was not waiting already.
    pub(super) fn add(&mut self, key: Key, now: Moment) -> bool {
        if let Some(State::Waiting { cause: cause @ (Cause::Sweep | Cause::Retry), .. }) =
            self.states.get_mut(&key)
        {
            *cause = Cause::Change;
            self.lanes[Cause::Change as usize].push(key);
            return false;
        }
        self.insert(key, Cause::Change, now)
    }

    /// The same for an object that is not known to have changed, and waits behind those that have.
    pub(super) fn add_to_sweep(&mut self, key: Key, now: Moment) -> bool {
        self.insert(key, Cause::Sweep, now)
    }

    fn insert(&mut self, key: Key, cause: Cause, now: Moment) -> bool {
        match self.states.get_mut(&key) {
            Some(State::Waiting { .. }) => return false,
            Some(State::Running { again, .. }) => return !std::mem::replace(again, true),
            Some(&mut State::Sleeping { until, .. }) => _ = self.timers.remove(&(until, key.clone())),
            None => {}
        }
        self.states.insert(key.clone(), State::Waiting { since: now, cause });
        self.lanes[cause as usize].push(key);
        self.waiting += 1;
        true
    }

    /// Keeps a change that concerns a running object until the run's end, when it may turn out to be the
    /// run's own write. Returns whether it did; if not, the object is to be added.
    pub(super) fn hold_back(&mut self, key: &Key, changed: &Object) -> bool {
        let Some(State::Running { again: false, .. }) = self.states.get(key) else { return false };
        let held = self.held_back.entry(key.clone()).or_default();
        if !held.iter().any(|known| Arc::ptr_eq(known, changed)) {
            held.push(Arc::clone(changed));
        }
        held.len() <= MOST_HELD_BACK
    }

    /// Of the changes that were held back, forgets those that the object's run made itself.
    pub(super) fn drop_echoes(&mut self, key: &Key, echoes: &[Object]) {
        if let Some(held) = self.held_back.get_mut(key) {
            held.retain(|changed| !echoes.iter().any(|echo| Arc::ptr_eq(echo, changed)));
        }
    }

    /// Queues the objects whose timers have run out.
    pub(super) fn wake(&mut self, keeps_failing: impl Fn(&Key) -> bool, now: Moment) {
        while let Some((_, key)) = self.timers.first().filter(|(until, _)| *until <= now).cloned() {
            let cause = if keeps_failing(&key) { Cause::Retry } else { Cause::Change };
            self.insert(key, cause, now);
        }
    }

    /// Starts the next object whose home is not paused. Says since when it has waited, and why.
    pub(super) fn start(
        &mut self,
        is_paused: impl Fn(&str) -> bool,
        may_retry: bool,
        now: Moment,
    ) -> Option<(Key, Moment, Cause)> {
        let mut order = [Cause::Change, Cause::Sweep, Cause::Retry];
        order[1..].rotate_left(self.was_last_swept.into());
        if self.changes_in_a_row >= MOST_CHANGES_IN_A_ROW {
            order.rotate_left(1);
            self.changes_in_a_row = 0;
        }
        let mut open = order.into_iter().filter(|&cause| may_retry || cause != Cause::Retry);
        let (key, queued_at, cause) = open.find_map(|cause| self.pop(cause, &is_paused))?;
        match cause {
            Cause::Change => self.changes_in_a_row += 1,
            _ => (self.changes_in_a_row, self.was_last_swept) = (0, cause == Cause::Sweep),
        }
        self.waiting -= 1;
        self.states.insert(key.clone(), State::Running { queued_at, since: now, again: false });
        Some((key, queued_at, cause))
    }

    fn pop(&mut self, lane: Cause, is_paused: impl Fn(&str) -> bool) -> Option<(Key, Moment, Cause)> {
        std::iter::from_fn(|| self.lanes[lane as usize].pop(&is_paused)).find_map(|key| {
            match *self.states.get(&key)? {
                State::Waiting { since, cause } if cause == lane => Some((key, since, cause)),
                _ => None,
            }
        })
    }

    /// Ends an object's run. A change that came meanwhile goes before `wake_at`.
    /// Returns whether that change had not been counted as an addition yet.
    pub(super) fn finish(&mut self, key: Key, wake_at: Option<Moment>, now: Moment) -> bool {
        let has_changed = self.held_back.remove(&key).is_some_and(|held| !held.is_empty());
        let was_added = matches!(self.states.remove(&key), Some(State::Running { again: true, .. }));
        if was_added || has_changed {
            self.add_change(key, now);
        } else if let Some(until) = wake_at {
            self.sleep(key, until, until);
        }
        has_changed && !was_added
    }

    /// Gives the paused homes another turn.
    pub(super) fn resume(&mut self) {
        self.lanes.iter_mut().for_each(Lane::resume);
    }

    pub(super) fn changes(&mut self) -> &mut Lane {
        &mut self.lanes[Cause::Change as usize]
    }

    pub(super) fn sleeping(&self) -> impl Iterator<Item = &Key> {
        self.timers.iter().map(|(_, key)| key)
    }

    pub(super) fn next_timer(&self) -> Option<Moment> {
        self.timers.first().map(|&(until, _)| until)
    }

    pub(super) fn depth(&self) -> usize {
        self.waiting
    }

    /// When the object that has been waiting or running for longest was queued.
    pub(super) fn oldest(&self) -> Option<Moment> {
        self.states.values().filter_map(State::queued_at).min()
    }

    pub(super) fn running_since(&self) -> impl Iterator<Item = Moment> {
        self.states.values().filter_map(|state| match state {
            State::Running { since, .. } => Some(*since),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::secs;

    const NOW: Moment = Moment(secs(100));

    fn key(text: &str) -> Key {
        text.split_once('/').map(|(namespace, name)| Key::new(namespace, name)).unwrap()
    }

    fn drain(queue: &mut Queue, paused: &str, now: Moment) -> Vec<String> {
        queue.wake(|key| &*key.name == "failing", now);
        std::iter::from_fn(|| queue.start(|home| home == paused, true, now))
            .map(|(key, ..)| key.to_string())
            .collect()
    }

    #[test]
    fn namespaces_take_turns_and_a_paused_one_keeps_its_work() {
        let mut queue = Queue::default();
        for text in ["flood/1", "flood/2", "flood/1", "flood/3", "stuck/1", "calm/1"] {
            queue.add(key(text), NOW);
        }
        assert_eq!(drain(&mut queue, "stuck", NOW), ["flood/1", "calm/1", "flood/2", "flood/3"]);
        queue.add(key("stuck/2"), NOW);
        assert_eq!(queue.depth(), 2);
        queue.resume();
        assert_eq!(drain(&mut queue, "", NOW), ["stuck/1", "stuck/2"]);
    }

    #[test]
    fn changes_overtake_a_sweep_but_do_not_starve_it() {
        let mut queue = Queue::default();
        for text in ["a/1", "a/2", "b/1", "b/2"] {
            queue.add_to_sweep(key(text), NOW);
        }
        assert_eq!(["a/new", "b/2"].map(|text| queue.add(key(text), NOW)), [true, false]);
        assert_eq!(queue.depth(), 5);
        assert_eq!(drain(&mut queue, "", NOW), ["a/new", "b/2", "a/1", "b/1", "a/2"]);

        queue.add_to_sweep(key("calm/1"), NOW);
        (0..100).for_each(|number| _ = queue.add(key(&format!("flood/{number}")), NOW));
        assert_eq!(drain(&mut queue, "", NOW).iter().position(|it| it == "calm/1"), Some(15));
    }

    #[test]
    fn an_object_that_keeps_failing_waits_behind_changes_until_it_changes_itself() {
        let mut queue = Queue::default();
        ["a/failing", "b/failing"].into_iter().for_each(|text| _ = queue.finish(key(text), Some(NOW), NOW));
        queue.wake(|_| true, NOW);
        assert_eq!(queue.start(|_| false, false, NOW), None);
        ["c/new", "b/failing"].into_iter().for_each(|text| _ = queue.add(key(text), NOW));
        assert_eq!(drain(&mut queue, "", NOW), ["c/new", "b/failing", "a/failing"]);
    }

    #[test]
    fn a_change_during_a_run_calls_for_another_unless_the_run_made_it() {
        let [ours, theirs] = [1, 1].map(|content| Arc::new(content) as Object);
        for (changes, runs_again) in [([&ours, &ours], false), ([&theirs, &ours], true)] {
            let mut queue = Queue::default();
            queue.add(key("a/1"), NOW);
            assert!(!queue.hold_back(&key("a/1"), &theirs), "it is not running yet");
            drain(&mut queue, "", NOW);
            assert!(changes.iter().all(|changed| queue.hold_back(&key("a/1"), changed)));
            queue.drop_echoes(&key("a/1"), std::slice::from_ref(&ours));
            assert_eq!(queue.finish(key("a/1"), None, NOW), runs_again);
            assert_eq!(drain(&mut queue, "", NOW).len(), usize::from(runs_again));
        }
    }

    #[test]
    fn an_object_never_runs_twice_at_once_and_no_change_is_lost() {
        let mut queue = Queue::default();
        queue.add(key("a/1"), NOW);
        drain(&mut queue, "", NOW);
        queue.add(key("a/1"), NOW);
        assert!(drain(&mut queue, "", NOW).is_empty());
        queue.finish(key("a/1"), Some(NOW + secs(60)), NOW);
        assert_eq!(drain(&mut queue, "", NOW), ["a/1"]);
    }

    #[test]
    fn a_change_is_unserved_from_being_queued_until_its_run_ends() {
        let mut queue = Queue::default();
        queue.add(key("a/1"), NOW);
        queue.add(key("a/1"), NOW + secs(1));
        queue.add(key("stuck/1"), NOW + secs(2));
        drain(&mut queue, "stuck", NOW + secs(3));
        assert_eq!(queue.oldest(), Some(NOW));
        queue.finish(key("a/1"), Some(NOW + secs(60)), NOW + secs(4));
        assert_eq!(queue.oldest(), Some(NOW + secs(2)));
    }

    #[test]
    fn changes_are_debounced_but_neither_for_ever_nor_past_a_requeue() {
        let mut queue = Queue::new(secs(2));
        let mut runs = Vec::new();
        queue.finish(key("a/requeued"), Some(NOW + secs(3)), NOW);
        for second in 0..=20 {
            let now = NOW + secs(second);
            let changed = [("a/burst", 3), ("a/requeued", 2), ("a/restless", 19)];
            for (name, _) in changed.into_iter().filter(|&(_, last)| second <= last) {
                queue.add_change(key(name), now);
            }
            runs.extend(drain(&mut queue, "", now).into_iter().map(|name| format!("{name} at {second}")));
        }
        assert_eq!(runs, ["a/requeued at 3", "a/burst at 5", "a/restless at 20"]);
    }

    #[test]
    fn a_requeue_waits_unless_a_change_comes_first() {
        let mut queue = Queue::default();
        for text in ["a/1", "a/2"] {
            queue.finish(key(text), Some(NOW + secs(60)), NOW);
        }
        queue.add(key("a/2"), NOW);
        assert_eq!(drain(&mut queue, "", NOW + secs(59)), ["a/2"]);
        queue.finish(key("a/2"), None, NOW);
        assert_eq!(drain(&mut queue, "", NOW + secs(60)), ["a/1"]);
        assert_eq!(queue.next_timer(), None);
    }
}
