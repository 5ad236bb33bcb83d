//! An operator that holds a leader election is made to run on several replicas, so standbys run it behind that
//! election, and a takeover does not wait for its start. One without an election must never run twice.

use std::sync::Arc;

use crate::protocol::{Operator, Warmth};

#[derive(Debug, Default)]
pub(in crate::wrap) struct Standbys {
    /// What is known of this revision.
    known: Warmth,
    /// What is known of the others. A new revision has never held a shard, and is taken to be like them.
    of_others: Warmth,
}

/// How the operator fares on a standby.
pub(in crate::wrap) struct Waiting {
    pub(in crate::wrap) has_written: bool,
    pub(in crate::wrap) has_lost_election: bool,
    /// Its probes pass, and its ports are open.
    pub(in crate::wrap) is_ready: bool,
    /// It has had more than enough time to start.
    pub(in crate::wrap) is_overdue: bool,
}

impl Standbys {
    pub(in crate::wrap) fn known(&self) -> Warmth {
        self.known
    }

    pub(in crate::wrap) fn hear(&mut self, peers: &[Arc<Operator>], revision: &str) {
        let best = |is_same: bool| {
            let peers = peers.iter().filter(|it| (it.experience.revision == revision) == is_same);
            peers.map(|it| it.experience.warmth).max().unwrap_or_default()
        };
        (self.known, self.of_others) = (self.known.max(best(true)), best(false));
    }

    pub(in crate::wrap) fn are_warm(&self) -> bool {
        let likely = if self.known == Warmth::Unknown { self.of_others } else { self.known };
        matches!(likely, Warmth::Elects | Warmth::Warm)
    }

    /// The holder's operator has asked for its election before any write, or the other way round.
    pub(in crate::wrap) fn saw_holder(&mut self, elects_first: bool) {
        if self.known == Warmth::Unknown {
            self.known = if elects_first { Warmth::Elects } else { Warmth::Cold };
        }
    }

    /// The operator has exited on a standby, perhaps after a write that `was_refused`. If its revision has run on the
    /// holder and on no standby, it cannot run twice, as when replicas share a machine and its ports. Returns whether
    /// standbys are cold from now on.
    pub(in crate::wrap) fn saw_exit(&mut self, was_refused: bool) -> bool {
        if was_refused || self.known == Warmth::Elects {
            self.known = Warmth::Cold;
        }
        self.known == Warmth::Cold
    }

    pub(in crate::wrap) fn saw_standby(&mut self, signs: &Waiting) {
        // If the operator has been ready on a standby before, one that is not is broken, and must stall its
        // rollout. Otherwise it is of the sort that is ready only as the leader.
        let has_been_warm = self.known == Warmth::Warm || self.of_others == Warmth::Warm;
        let found = match signs {
            Waiting { has_written: true, .. } => Warmth::Cold,
            Waiting { has_lost_election: true, is_ready: true, .. } => Warmth::Warm,
            Waiting { is_overdue: true, is_ready, .. } if *is_ready || !has_been_warm => Warmth::Cold,
            Waiting { .. } => Warmth::Unknown,
        };
        self.known = self.known.max(found);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Experience;

    fn beside(revision: &str, warmth: Warmth) -> Standbys {
        let experience = Experience { revision: revision.into(), warmth, ..Experience::default() };
        let mut standbys = Standbys::default();
        standbys.hear(&[Arc::new(Operator { experience, ..Operator::default() })], "own");
        standbys
    }

    #[test]
    fn standbys_are_warm_only_if_an_election_has_been_seen() {
        for revision in ["own", "other"] {
            let all = [Warmth::Unknown, Warmth::Elects, Warmth::Warm, Warmth::Cold];
            assert_eq!(all.map(|it| beside(revision, it).are_warm()), [false, true, true, false]);
        }
    }

    #[test]
    fn an_operator_that_cannot_wait_goes_cold_but_a_broken_version_does_not() {
        for (before, has_written, has_lost_election, is_ready, stays_warm) in [
            (Warmth::Warm, false, true, true, true),
            (Warmth::Warm, true, true, true, false),
            // The new version has no election.
            (Warmth::Warm, false, false, true, false),
            (Warmth::Warm, false, true, false, true),
            (Warmth::Elects, false, true, false, false),
        ] {
            let mut standbys = beside("other", before);
            standbys.saw_standby(&Waiting { has_written, has_lost_election, is_ready, is_overdue: true });
            assert_eq!(
                standbys.are_warm(),
                stays_warm,
                "{before:?} {has_written} {has_lost_election} {is_ready}"
            );
        }
    }
}
