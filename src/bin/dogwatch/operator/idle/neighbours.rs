//! Whether a session's silence is its own.
//!
//! A replica can reach the API server and still be cut off from a node's pods, or from DNS. Every notebook there
//! then looks dead to it, while their users work. So silence counts only if something else bears it out.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::Witness;
use super::decision::{FRESH, after};

/// When each node last gave an answer.
#[derive(Default)]
pub struct Neighbours(Mutex<HashMap<String, Timestamp>>);

impl Neighbours {
    /// Takes in a probe of a session on `node`. Each session is probed once in a `period`.
    pub fn witness(&self, node: &str, has_answered: bool, period: Duration, now: Timestamp) -> Witness {
        let is_recent = |at: &Timestamp| now <= after(after(*at, period.saturating_mul(2)), FRESH);
        let mut answers = self.0.lock();
        if has_answered && answers.insert(node.into(), now).is_none() {
            answers.retain(|_, at| is_recent(at));
        }
        answers.get(node).copied().filter(is_recent).map_or(Witness::Nobody, Witness::Neighbour)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_recent_answer_from_the_same_node_during_the_silence_confirms_it() {
        let (neighbours, at) = (Neighbours::default(), |second| Timestamp::from_second(second).unwrap());
        let probe = |node, has_answered, now| neighbours.witness(node, has_answered, FRESH, at(now));
        probe("a", true, 100);
        assert_eq!([probe("b", false, 110), probe("a", false, 281)], [Witness::Nobody; 2]);
        assert_eq!([99, 101].map(|since| probe("a", false, 280).confirms(at(since))), [true, false]);
    }
}
