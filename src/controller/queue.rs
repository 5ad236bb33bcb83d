//! A controller's work queue. Pure. An object waits in it at most once, so it is no larger than the
//! cache. Changes go before the sweep of a whole shard, and namespaces take turns, so a flood in one
//! delays no other.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::lane::Lane;
use crate::feed::{Key, Object};
use crate::protocol::Moment;

/// Beyond this many changes during one run, the object simply runs again.
const MOST_SUSPECTS: usize = 8;

/// A sweep gets one start after this many changes, or a flood would keep it from ever ending.
const CHANGES_PER_SWEPT: u32 = 15;

/// An object that never stops changing is run after this many debounce periods.
const MOST_DEBOUNCES: u32 = 10;

#[derive(Default)]
pub(super) struct Queue {
    debounce: Duration,
    states: HashMap<Key, State>,
    changes: Lane,
    /// It may still name objects that have moved on to `changes`.
    sweep: Lane,
    changes_in_a_row: u32,
    timers: BTreeSet<(Moment, Key)>,
    waiting: usize,
    /// For running objects, the changes that may be only the echoes of their own writes.
    suspects: HashMap<Key, Vec<Object>>,
}

#[derive(Clone, Copy)]
enum State {
    Waiting {
        since: Moment,
        is_swept: bool,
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
        if let Some(State::Waiting { is_swept: is_swept @ true, .. }) = self.states.get_mut(&key) {
            *is_swept = false;
            self.changes.push(key);
            return false;
        }
        self.insert(key, false, now)
    }

    /// The same for an object that is only to be looked at.
    pub(super) fn add_to_sweep(&mut self, key: Key, now: Moment) -> bool {
        self.insert(key, true, now)
    }

    fn insert(&mut self, key: Key, is_swept: bool, now: Moment) -> bool {
        match self.states.get_mut(&key) {
            Some(State::Waiting { .. }) => return false,
            Some(State::Running { again, .. }) => return !std::mem::replace(again, true),
            Some(&mut State::Sleeping { until, .. }) => _ = self.timers.remove(&(until, key.clone())),
            None => {}
        }
        self.states.insert(key.clone(), State::Waiting { since: now, is_swept });
        if is_swept {
            self.sweep.push(key)
        } else {
            self.changes.push(key)
        }
        self.waiting += 1;
        true
    }

    /// Notes a change that concerns an object while it runs. Returns whether it did; if not, the
    /// object is to be added.
    pub(super) fn suspect(&mut self, key: &Key, changed: &Object) -> bool {
        let Some(State::Running { again: false, .. }) = self.states.get(key) else { return false };
        let suspects = self.suspects.entry(key.clone()).or_default();
        if !suspects.iter().any(|suspect| Arc::ptr_eq(suspect, changed)) {
            suspects.push(Arc::clone(changed));
        }
        suspects.len() <= MOST_SUSPECTS
    }

    /// Forgets the changes that the object's run made itself.
    pub(super) fn acquit(&mut self, key: &Key, echoes: &[Object]) {
        if let Some(suspects) = self.suspects.get_mut(key) {
            suspects.retain(|suspect| !echoes.iter().any(|echo| Arc::ptr_eq(echo, suspect)));
        }
    }

    /// Starts the next object whose home is not paused, and says since when it has waited.
    pub(super) fn start(&mut self, is_paused: impl Fn(&str) -> bool, now: Moment) -> Option<(Key, Moment)> {
        while self.timers.first().is_some_and(|(until, _)| *until <= now) {
            let (_, key) = self.timers.pop_first()?;
            self.add(key, now);
        }
        let is_sweep_due = self.changes_in_a_row >= CHANGES_PER_SWEPT;
        let key = is_sweep_due.then(|| self.next_swept(&is_paused)).flatten();
        let key = key.or_else(|| self.next_change(&is_paused)).or_else(|| self.next_swept(&is_paused))?;
        self.waiting -= 1;
        let queued_at = self.states.get(&key).and_then(State::queued_at).unwrap_or(now);
        self.states.insert(key.clone(), State::Running { queued_at, since: now, again: false });
        Some((key, queued_at))
    }

    fn next_change(&mut self, is_paused: impl Fn(&str) -> bool) -> Option<Key> {
        self.changes.pop(is_paused).inspect(|_| self.changes_in_a_row += 1)
    }

    fn next_swept(&mut self, is_paused: impl Fn(&str) -> bool) -> Option<Key> {
        self.changes_in_a_row = 0;
        let is_swept =
            |key: &Key| matches!(self.states.get(key), Some(State::Waiting { is_swept: true, .. }));
        std::iter::from_fn(|| self.sweep.pop(&is_paused)).find(is_swept)
    }

    /// Ends an object's run. A change that came meanwhile goes before `wake_at`.
    /// Returns whether that change had not been counted as an addition yet.
    pub(super) fn finish(&mut self, key: Key, wake_at: Option<Moment>, now: Moment) -> bool {
        let has_changed = self.suspects.remove(&key).is_some_and(|suspects| !suspects.is_empty());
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
        self.changes.resume();
        self.sweep.resume();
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
        std::iter::from_fn(|| queue.start(|home| home == paused, now))
            .map(|(key, _)| key.to_string())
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
    fn a_change_during_a_run_calls_for_another_unless_the_run_made_it() {
        let [ours, theirs] = [1, 1].map(|content| Arc::new(content) as Object);
        for (changes, runs_again) in [([&ours, &ours], false), ([&theirs, &ours], true)] {
            let mut queue = Queue::default();
            queue.add(key("a/1"), NOW);
            assert!(!queue.suspect(&key("a/1"), &theirs), "it is not running yet");
            drain(&mut queue, "", NOW);
            assert!(changes.iter().all(|changed| queue.suspect(&key("a/1"), changed)));
            queue.acquit(&key("a/1"), std::slice::from_ref(&ours));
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
