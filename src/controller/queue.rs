//! A controller's work queue. Pure. An object is in it at most once, so it is no larger than the
//! cache, and namespaces take turns, so a flood in one delays no other.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use crate::feed::{Key, Object};
use crate::protocol::Moment;

/// Beyond this many changes during one run, the object simply runs again.
const MOST_SUSPECTS: usize = 8;

#[derive(Default)]
pub(super) struct Queue {
    states: HashMap<Key, State>,
    /// By home, for homes that have objects waiting.
    lanes: HashMap<Arc<str>, VecDeque<Key>>,
    turns: VecDeque<Arc<str>>,
    /// Homes whose lanes wait for a feed.
    paused: Vec<Arc<str>>,
    timers: BTreeSet<(Moment, Key)>,
    waiting: usize,
    /// For running objects, the changes that may be only the echoes of their own writes.
    suspects: HashMap<Key, Vec<Object>>,
}

#[derive(Clone, Copy)]
enum State {
    Waiting { since: Moment },
    Running { queued_at: Moment, since: Moment, again: bool },
    Sleeping { until: Moment },
}

impl State {
    fn queued_at(&self) -> Option<Moment> {
        match *self {
            Self::Waiting { since: queued_at } | Self::Running { queued_at, .. } => Some(queued_at),
            Self::Sleeping { .. } => None,
        }
    }
}

impl Queue {
    /// Returns whether the object was not waiting already.
    pub(super) fn add(&mut self, key: Key, now: Moment) -> bool {
        match self.states.get_mut(&key) {
            Some(State::Waiting { .. }) => return false,
            Some(State::Running { again, .. }) => return !std::mem::replace(again, true),
            Some(&mut State::Sleeping { until }) => _ = self.timers.remove(&(until, key.clone())),
            None => {}
        }
        self.states.insert(key.clone(), State::Waiting { since: now });
        let home = Arc::clone(if key.namespace.is_empty() { &key.name } else { &key.namespace });
        let lane = self.lanes.entry(Arc::clone(&home)).or_default();
        if lane.is_empty() {
            self.turns.push_back(home);
        }
        lane.push_back(key);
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
        let home = loop {
            match self.turns.pop_front()? {
                home if is_paused(&home) => self.paused.push(home),
                home => break home,
            }
        };
        let lane = self.lanes.get_mut(&home)?;
        let key = lane.pop_front()?;
        if lane.is_empty() {
            self.lanes.remove(&home);
        } else {
            self.turns.push_back(home);
        }
        self.waiting -= 1;
        let queued_at = self.states.get(&key).and_then(State::queued_at).unwrap_or(now);
        self.states.insert(key.clone(), State::Running { queued_at, since: now, again: false });
        Some((key, queued_at))
    }

    /// Ends an object's run. A change that came meanwhile goes before `wake_at`.
    /// Returns whether that change had not been counted as an addition yet.
    pub(super) fn finish(&mut self, key: Key, wake_at: Option<Moment>, now: Moment) -> bool {
        let has_changed = self.suspects.remove(&key).is_some_and(|suspects| !suspects.is_empty());
        let was_added = matches!(self.states.remove(&key), Some(State::Running { again: true, .. }));
        if was_added || has_changed {
            self.add(key, now);
        } else if let Some(until) = wake_at {
            self.timers.insert((until, key.clone()));
            self.states.insert(key, State::Sleeping { until });
        }
        has_changed && !was_added
    }

    /// Gives the paused homes another turn.
    pub(super) fn resume(&mut self) {
        self.turns.extend(self.paused.drain(..));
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
