//! A Deployment goes on with a rollout as soon as a new pod is ready. A standby that is ready without having run
//! the operator would let a version that cannot start replace every working pod. So a replica is ready only once
//! its revision has run somewhere. If standbys do not run the operator, the first replica of a revision asks for a
//! shard, and the others step aside. If its operator fails, it steps aside in turn.
//!
//! Bare, the old version works on while the new one starts, and is not disturbed by one that cannot. So a trial has
//! a rehearsal: the operator is started first, and the shard is asked for once it waits for its first answer.
//! Likewise, when a bare pod is deleted, the next starts while it finishes. So the standby then rehearses too.

use std::sync::Arc;
use std::time::Duration;

use crate::protocol::{Moment, Operator, Trial, secs};

/// Each trial interrupts the version that works, so they are rare: after this long, and then four times as long
/// each time. What failed may have been a database that is back by then.
const NEXT_TRIAL: Duration = secs(300);
const MOST_STEPS: u32 = 4;

/// A first start may wait an hour for its database. A trial that may take three times that would hold up all work,
/// and past ten minutes a Deployment gives its rollout up.
const LONGEST_START: Duration = secs(200);

/// How long the shard may take to arrive once the last holder's operator has ended.
const HAND_OVER: Duration = secs(5);

#[derive(Debug, Default)]
pub(in crate::wrap) struct Rollout {
    revision: String,
    has_run: bool,
    /// The longest that any revision has needed to become ready.
    start: Duration,
    /// Why the last trial failed, until the next has the shard.
    failure: Option<String>,
    /// How many have failed that took the shard from the old version.
    failures: u32,
    ask_from: Moment,
    may_rehearse: bool,
    has_rehearsed: bool,
    /// Until then the shard is expected from a holder whose pod is being ended.
    expected_until: Moment,
    must_write_first: bool,
    others: Others,
}

/// The peers of other revisions.
#[derive(Debug, Default)]
struct Others {
    exist: bool,
    have_run: bool,
    ask: bool,
    /// One does not state its revision, and so would never step aside.
    are_deaf: bool,
}

impl Rollout {
    pub(in crate::wrap) fn new(revision: String) -> Self {
        Self { has_run: revision.is_empty(), revision, ..Self::default() }
    }

    pub(in crate::wrap) fn with_rehearsals(self, may_rehearse: bool) -> Self {
        Self { may_rehearse, ..self }
    }

    /// Whether the operator of a cold standby may be running, with its requests kept waiting.
    pub(in crate::wrap) fn is_in_rehearsal(&self, now: Moment) -> bool {
        self.may_rehearse && ((self.is_on_trial() && now >= self.ask_from) || now < self.expected_until)
    }

    /// Takes in that this replica is next in line to a holder that is ending. Without a revision, replicas may
    /// share a machine and its ports.
    pub(in crate::wrap) fn expect_shard(&mut self, now: Moment) {
        if self.has_run && !self.revision.is_empty() {
            self.has_rehearsed &= now < self.expected_until;
            self.expected_until = now + HAND_OVER;
        }
    }

    pub(in crate::wrap) fn needs_rehearsal(&self, now: Moment) -> bool {
        self.is_in_rehearsal(now) && !self.has_rehearsed
    }

    /// The operator has got as far as it can without the shard. Returns whether that is news.
    pub(in crate::wrap) fn pass_rehearsal(&mut self) -> bool {
        !std::mem::replace(&mut self.has_rehearsed, true)
    }

    /// A new version may have to change an object, such as its webhook's configuration, before it is ready. A standby
    /// may not write, so such a version is tried as with cold standbys. Once it has run, the object is changed.
    /// Returns whether it is on trial, and this is news.
    pub(in crate::wrap) fn note_need_to_write(&mut self) -> bool {
        self.is_on_trial() && !std::mem::replace(&mut self.must_write_first, true)
    }

    pub(in crate::wrap) fn needs_to_write(&self) -> bool {
        self.must_write_first && self.is_on_trial()
    }

    pub(in crate::wrap) fn revision(&self) -> &str {
        &self.revision
    }

    pub(in crate::wrap) fn start(&self) -> Duration {
        self.start
    }

    /// `holds_any` is whether this replica holds a shard.
    pub(in crate::wrap) fn hear(&mut self, peers: &[Arc<Operator>], holds_any: bool, now: Moment) {
        let mut has_its_turn = holds_any;
        self.failure.take_if(|_| holds_any && now >= self.ask_from);
        self.others = Others::default();
        for peer in peers {
            let theirs = &peer.experience;
            self.start = self.start.max(secs(theirs.start_seconds.min(3600)));
            if theirs.revision == self.revision {
                self.has_run |= theirs.trial == Trial::Passed;
                // Two pods that have failed at once would put off each other's next trial for ever.
                has_its_turn |= (theirs.trial == Trial::Failed && self.failure.is_none()) || theirs.holds_any;
            } else {
                self.others.exist = true;
                self.others.have_run |= theirs.trial == Trial::Passed;
                self.others.ask |= theirs.trial == Trial::Asking;
                self.others.are_deaf |= theirs.revision.is_empty();
            }
        }
        if has_its_turn {
            self.ask_from = self.ask_from.max(now + NEXT_TRIAL);
        }
    }

    /// The operator has become ready, `took` after its start, and has stayed up.
    pub(in crate::wrap) fn pass(&mut self, took: Duration) {
        (self.has_run, self.start) = (true, self.start.max(took.min(LONGEST_START)));
    }

    /// Whether a failure now is that of a new revision, while an older one could serve.
    pub(in crate::wrap) fn is_on_trial(&self) -> bool {
        !self.has_run && self.others.have_run
    }

    /// An operator that neither had the shard nor was about to get it has disturbed nobody, and puts off no trial.
    pub(in crate::wrap) fn fail(&mut self, cause: &str, had_shard: bool, now: Moment) {
        if !self.is_on_trial() {
            return;
        }
        if had_shard || self.has_rehearsed {
            self.ask_from = now + NEXT_TRIAL * 4u32.pow(self.failures);
            self.failures = MOST_STEPS.min(self.failures + 1);
        }
        (self.failure, self.has_rehearsed) = (Some(cause.to_owned()), false);
    }

    /// Whether trials have cost the old version its shard, which a new process would not know.
    pub(in crate::wrap) fn has_disturbed(&self) -> bool {
        !self.has_run && self.failures > 0
    }

    /// How long the operator may take to become ready. A new version may be slower, so each trial gets longer.
    pub(in crate::wrap) fn start_limit(&self, period: Duration) -> Duration {
        (period * 2).max(self.start * 3) * (1 << self.failures)
    }

    /// `is_cold` is whether this replica runs the operator only while it holds a shard.
    pub(in crate::wrap) fn trial(&self, is_cold: bool, now: Moment) -> Trial {
        match self.has_run {
            true => Trial::Passed,
            false if now < self.ask_from && self.failure.is_some() => Trial::Failed,
            false if self.needs_rehearsal(now) => Trial::Pending,
            false if now >= self.ask_from && is_cold && self.others.exist => Trial::Asking,
            false => Trial::Pending,
        }
    }

    /// `has_spare_shards` is whether a replica that asks gets a share without that.
    pub(in crate::wrap) fn steps_aside(&self, trial: Trial, holds_any: bool, has_spare_shards: bool) -> bool {
        let is_wanted = self.others.ask && !has_spare_shards;
        match trial {
            Trial::Asking => false,
            Trial::Passed => is_wanted,
            Trial::Failed => is_wanted || self.others.have_run,
            Trial::Pending => is_wanted || (self.others.have_run && !holds_any),
        }
    }

    /// Why the last trial failed, while the revision has not passed one.
    pub(in crate::wrap) fn failure(&self) -> Option<String> {
        let cause = self.failure.as_ref().filter(|_| !self.has_run)?;
        Some(format!("its revision {} cannot start: {cause}", self.revision))
    }

    /// Why this replica must not be ready yet.
    pub(in crate::wrap) fn objection(&self) -> Option<String> {
        let untried = || format!("its revision {} has not run yet", self.revision);
        (!self.has_run && !self.others.are_deaf).then(|| self.failure().unwrap_or_else(untried))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Experience;

    fn peer(revision: &str, trial: Trial, holds_any: bool) -> Arc<Operator> {
        let experience = Experience { revision: revision.into(), trial, holds_any, ..Experience::default() };
        Arc::new(Operator { experience, ..Operator::default() })
    }

    fn at(seconds: u64) -> Moment {
        Moment(secs(seconds))
    }

    #[test]
    fn a_revision_that_has_failed_asks_again_after_5_and_then_20_minutes() {
        let (mut new, old) = (Rollout::new("new".into()), [peer("old", Trial::Passed, true)]);
        new.hear(&old, false, at(0));
        assert_eq!([true, false].map(|is_cold| new.trial(is_cold, at(0))), [Trial::Asking, Trial::Pending]);
        for (failed_at, next) in [(10, 310), (320, 1520)] {
            new.fail("it ended", true, at(failed_at));
            new.hear(&old, false, at(failed_at + 1));
            assert_eq!([next - 1, next].map(|now| new.trial(true, at(now))), [Trial::Failed, Trial::Asking]);
            assert!(new.steps_aside(Trial::Failed, true, false));
            assert_eq!(new.objection().unwrap(), "its revision new cannot start: it ended");
        }
        new.pass(secs(1));
        assert_eq!((new.objection(), new.failure()), (None, None));
    }

    #[test]
    fn each_trial_asks_for_the_shard_only_after_its_rehearsal() {
        let mut new = Rollout::new("new".into()).with_rehearsals(true);
        new.hear(&[peer("old", Trial::Passed, true)], false, at(0));
        for now in [at(0), at(300)] {
            assert_eq!((new.needs_rehearsal(now), new.trial(true, now)), (true, Trial::Pending));
            new.pass_rehearsal();
            assert_eq!((new.is_in_rehearsal(now), new.trial(true, now)), (true, Trial::Asking));
            new.fail("it ended", true, now);
            assert!(!new.is_in_rehearsal(now));
        }
    }

    #[test]
    fn a_rehearsal_that_fails_is_repeated_at_once_and_the_trial_after_it_keeps_the_shard() {
        let mut new = Rollout::new("new".into()).with_rehearsals(true);
        new.hear(&[peer("old", Trial::Passed, true)], false, at(0));
        new.fail("it ended", false, at(1));
        assert!(new.needs_rehearsal(at(1)) && new.failure().is_some() && !new.has_disturbed());
        new.pass_rehearsal();
        for now in [at(5), at(6)] {
            new.hear(&[peer("old", Trial::Passed, false)], true, now);
            assert!(!new.steps_aside(new.trial(true, now), true, false));
        }
        // It has asked for the shard, so the old version has been told to end.
        new.fail("it ended", false, at(7));
        assert!(new.has_disturbed() && !new.needs_rehearsal(at(7)));
    }

    #[test]
    fn a_standby_rehearses_once_for_each_holder_that_ends() {
        let mut standby = Rollout::new("same".into()).with_rehearsals(true);
        standby.hear(&[peer("same", Trial::Passed, true)], false, at(0));
        for now in [10, 100] {
            assert!(!standby.is_in_rehearsal(at(now)));
            standby.expect_shard(at(now));
            assert!(standby.needs_rehearsal(at(now)) && standby.pass_rehearsal());
            standby.expect_shard(at(now + 1));
            assert!(standby.is_in_rehearsal(at(now + 5)) && !standby.needs_rehearsal(at(now + 5)));
        }
    }

    #[test]
    fn a_need_to_write_counts_only_on_trial() {
        let mut new = Rollout::new("new".into());
        assert!(!new.note_need_to_write());
        new.hear(&[peer("old", Trial::Passed, true)], false, at(0));
        assert!(new.note_need_to_write() && new.needs_to_write());
        new.pass(secs(1));
        assert!(!new.needs_to_write());
    }

    #[test]
    fn one_replica_s_trial_counts_for_its_whole_revision() {
        for (twin, trial) in [
            (peer("new", Trial::Pending, true), Trial::Pending),
            (peer("new", Trial::Failed, false), Trial::Pending),
            (peer("new", Trial::Passed, false), Trial::Passed),
        ] {
            let mut new = Rollout::new("new".into());
            new.hear(&[peer("old", Trial::Passed, false), twin], false, at(0));
            assert_eq!(new.trial(true, at(1)), trial);
            assert_eq!(new.steps_aside(trial, false, false), trial == Trial::Pending);
        }
    }

    #[test]
    fn two_replicas_that_have_failed_at_once_still_get_another_trial() {
        let (mut new, peers) = (
            Rollout::new("new".into()),
            [peer("old", Trial::Passed, true), peer("new", Trial::Failed, false)],
        );
        new.hear(&peers[..1], false, at(0));
        new.fail("it ended", true, at(0));
        new.hear(&peers, false, at(299));
        assert_eq!(new.trial(true, at(300)), Trial::Asking);
    }

    #[test]
    fn a_revision_that_never_became_ready_gives_way_to_its_repair_and_does_not_ask_back() {
        let mut broken = Rollout::new("broken".into());
        broken.hear(&[peer("repair", Trial::Asking, false)], true, at(0));
        assert!(broken.steps_aside(broken.trial(true, at(0)), true, false));
        broken.hear(&[peer("repair", Trial::Pending, true)], false, at(5));
        assert_eq!(broken.trial(true, at(5)), Trial::Pending);
    }

    #[test]
    fn beside_a_replica_that_states_no_revision_a_rollout_goes_through() {
        let mut new = Rollout::new("new".into());
        assert!(new.objection().is_some());
        new.hear(&[peer("", Trial::Pending, false)], false, at(0));
        assert_eq!(new.objection(), None);
    }
}
