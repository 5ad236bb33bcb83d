//! Objects that wait, with their namespaces taking turns. Pure.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::feed::Key;

#[derive(Default)]
pub(super) struct Lane {
    /// For the homes that have objects waiting.
    by_home: HashMap<Arc<str>, VecDeque<Key>>,
    turns: VecDeque<Arc<str>>,
    /// Homes that could not start at their last turn. They get no other until [`resume`](Self::resume).
    paused: Vec<Arc<str>>,
}

impl Lane {
    pub(super) fn push(&mut self, key: Key) {
        let home = Arc::clone(if key.namespace.is_empty() { &key.name } else { &key.namespace });
        let waiting = self.by_home.entry(Arc::clone(&home)).or_default();
        if waiting.is_empty() {
            self.turns.push_back(home);
        }
        waiting.push_back(key);
    }

    /// The next object whose home is not paused.
    pub(super) fn pop(&mut self, is_paused: impl Fn(&str) -> bool) -> Option<Key> {
        let home = loop {
            match self.turns.pop_front()? {
                home if is_paused(&home) => self.paused.push(home),
                home => break home,
            }
        };
        let waiting = self.by_home.get_mut(&home)?;
        let key = waiting.pop_front();
        if waiting.is_empty() {
            self.by_home.remove(&home);
        } else {
            self.turns.push_back(home);
        }
        key
    }

    pub(super) fn homes(&self) -> impl Iterator<Item = &str> {
        self.turns.iter().map(|home| &**home)
    }

    /// Gives the next turn to the last home in line that is `preferred`.
    pub(super) fn promote(&mut self, preferred: impl Fn(&str) -> bool) {
        let last = self.turns.iter().rposition(|home| preferred(home));
        if let Some(home) = last.and_then(|at| self.turns.remove(at)) {
            self.turns.push_front(home);
        }
    }

    /// Gives the paused homes another turn.
    pub(super) fn resume(&mut self) {
        self.turns.extend(self.paused.drain(..));
    }
}
