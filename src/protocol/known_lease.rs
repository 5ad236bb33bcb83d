//! One Lease as one process knows it: the latest version, when that was first seen, and the write
//! under way.

use std::sync::Arc;
use std::time::Duration;

use super::record::{Outcome, RequestError, Stored, Version, Wait};
use crate::protocol::{Moment, millis};

const RETRY_AFTER: Duration = millis(400);

#[derive(Debug)]
pub(crate) struct KnownLease<R> {
    stored: Option<Stored<R>>,
    /// When this version, or the Lease's absence, was first seen. Expiry counts from here, so
    /// nobody's clock is compared with anybody else's.
    since: Moment,
    /// A poll sent before the last answer to a write may show what that write replaced.
    answered_at: Option<Moment>,
    writing: Writing<R>,
    /// An earlier write whose answer may still come. A write after it compares against the same
    /// version, so at most one of the two is applied.
    overdue: Option<Sent<R>>,
    /// When the latest poll that was answered had been sent.
    polled_at: Moment,
}

#[derive(Debug)]
enum Writing<R> {
    AllowedFrom(Moment),
    Sent(Sent<R>),
    /// After a conflict there is no point in trying the same version again.
    AfterNextPoll,
}

#[derive(Debug)]
struct Sent<R> {
    at: Moment,
    expected: Option<Version>,
    /// `None` for a delete.
    record: Option<Arc<R>>,
}

impl<R> KnownLease<R> {
    pub(crate) fn absent(now: Moment) -> Self {
        Self {
            stored: None,
            since: now,
            answered_at: None,
            writing: Writing::AllowedFrom(now),
            overdue: None,
            polled_at: now,
        }
    }

    pub(crate) fn record(&self) -> Option<&R> {
        self.stored.as_ref().map(|stored| &*stored.record)
    }

    pub(crate) fn shared(&self) -> Option<Arc<R>> {
        self.stored.as_ref().map(|stored| Arc::clone(&stored.record))
    }

    pub(crate) fn since(&self) -> Moment {
        self.since
    }

    /// Whether a poll sent at `sent` found an older version than was known by then.
    pub(crate) fn is_ahead_of(&self, found: Option<&Stored<R>>, sent: Moment) -> bool {
        let known = self.stored.as_ref().filter(|_| self.since <= sent);
        known.zip(found).is_some_and(|(known, found)| found.version.revision() < known.version.revision())
    }

    /// Takes in what a poll sent at `sent` found.
    pub(crate) fn observe(&mut self, found: Option<&Stored<R>>, sent: Moment, now: Moment) {
        self.polled_at = sent;
        if self.answered_at.is_some_and(|answered| sent < answered) {
            return;
        }
        if matches!(self.writing, Writing::AfterNextPoll) {
            self.writing = Writing::AllowedFrom(now + RETRY_AFTER / 4);
        }
        if found.map(|stored| &stored.version) != self.stored.as_ref().map(|stored| &stored.version) {
            self.stored =
                found.map(|it| Stored { version: it.version.clone(), record: Arc::clone(&it.record) });
            self.since = now;
        }
    }

    /// While we were not looking, a missing Lease may have come and gone again.
    pub(crate) fn doubt_absence(&mut self, now: Moment) {
        if self.stored.is_none() {
            self.since = now;
        }
    }

    /// An overdue write is sent again only once a poll has overtaken it. Until then it may be late
    /// like everything else, and a second would only add to the load.
    pub(crate) fn is_writable(&self, now: Moment) -> bool {
        matches!(self.writing, Writing::AllowedFrom(from) if from <= now)
            && self.overdue.as_ref().is_none_or(|overdue| overdue.at < self.polled_at)
    }

    pub(crate) fn is_in_flight(&self) -> bool {
        matches!(self.writing, Writing::Sent(_))
    }

    pub(crate) fn awaits_poll(&self) -> bool {
        matches!(self.writing, Writing::AfterNextPoll)
    }

    pub(crate) fn retry_at(&self) -> Option<Moment> {
        match self.writing {
            Writing::AllowedFrom(from) => Some(from),
            Writing::Sent(_) | Writing::AfterNextPoll => None,
        }
    }

    /// When the write was sent whose answer is overdue.
    pub(crate) fn overdue_since(&self) -> Option<Moment> {
        Some(self.overdue.as_ref()?.at)
    }

    /// Notes that `record` (or a delete) is being sent, and returns the version to compare against.
    pub(crate) fn send(&mut self, record: Option<Arc<R>>, now: Moment) -> Option<Version> {
        let expected = self.version().cloned();
        self.overdue.take_if(|overdue| overdue.expected != expected);
        self.writing = Writing::Sent(Sent { at: now, expected: expected.clone(), record });
        expected
    }

    /// How long to wait for the write that has just been sent.
    pub(crate) fn wait(&self, timeout: Duration, deadline: Duration) -> Wait {
        Wait::new(timeout, deadline, self.overdue.is_none())
    }

    fn version(&self) -> Option<&Version> {
        self.stored.as_ref().map(|stored| &stored.version)
    }

    /// Takes in the answer to the write sent at `sent`. Returns whether it was applied. A 429 is
    /// honoured for up to a third of the time until `needed_by`, so that several tries fit.
    pub(crate) fn answer(
        &mut self,
        sent: Moment,
        answer: Result<Outcome, RequestError>,
        needed_by: Moment,
        now: Moment,
    ) -> bool {
        if !matches!(&self.writing, Writing::Sent(current) if current.at == sent) {
            return self.answer_late(sent, answer, now);
        }
        let next = match answer {
            Ok(Outcome::Written(_) | Outcome::Deleted) | Err(RequestError::Overdue) => {
                Writing::AllowedFrom(now)
            }
            Ok(Outcome::Conflict) => Writing::AfterNextPoll,
            Err(RequestError::Failed) => Writing::AllowedFrom(now + RETRY_AFTER),
            Err(RequestError::Throttled(asked)) => {
                let affordable = if now < needed_by { needed_by.since(now) / 3 } else { RETRY_AFTER * 3 };
                Writing::AllowedFrom(now + asked.min(affordable).max(RETRY_AFTER))
            }
        };
        let Writing::Sent(write) = std::mem::replace(&mut self.writing, next) else { return false };
        match answer {
            Ok(outcome) => self.apply(write, outcome, now),
            Err(RequestError::Overdue) => {
                self.overdue = Some(write);
                false
            }
            Err(_) => false,
        }
    }

    fn answer_late(&mut self, sent: Moment, answer: Result<Outcome, RequestError>, now: Moment) -> bool {
        let is_final = !matches!(answer, Err(RequestError::Overdue));
        let (Some(write), Ok(outcome)) = (self.overdue.take_if(|it| it.at == sent && is_final), answer)
        else {
            return false;
        };
        // Polls may have shown what came after it.
        let is_latest = self.version() == write.expected.as_ref()
            || matches!(&outcome, Outcome::Written(version) if self.version() == Some(version));
        is_latest && self.apply(write, outcome, now)
    }

    fn apply(&mut self, write: Sent<R>, outcome: Outcome, now: Moment) -> bool {
        self.stored = match (outcome, write.record) {
            (Outcome::Written(version), Some(record)) => Some(Stored { version, record }),
            (Outcome::Deleted, None) => None,
            _ => return false,
        };
        (self.since, self.answered_at) = (now, Some(now));
        // The other of two writes can only meet a conflict now.
        (self.writing, self.overdue) = (Writing::AllowedFrom(now), None);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::secs;

    fn at(seconds: u64) -> Moment {
        Moment(secs(seconds))
    }

    fn version(number: u8) -> Version {
        Version { uid: "uid".into(), resource_version: number.to_string().into() }
    }

    fn see(lease: &mut KnownLease<&'static str>, number: u8, record: &'static str, now: Moment) {
        lease.observe(Some(&Stored { version: version(number), record: Arc::new(record) }), now, now);
    }

    /// At version 1, with a write sent at 1 s that is overdue and that a poll has overtaken.
    fn overdue() -> KnownLease<&'static str> {
        let mut lease = KnownLease::absent(at(0));
        see(&mut lease, 1, "old", at(0));
        lease.send(Some(Arc::new("first")), at(1));
        assert!(!lease.answer(at(1), Err(RequestError::Overdue), at(10), at(3)) && !lease.is_writable(at(3)));
        see(&mut lease, 1, "old", at(3));
        assert!(lease.is_writable(at(3)));
        lease
    }

    #[test]
    fn a_late_answer_counts_and_the_second_try_is_forgotten() {
        let mut lease = overdue();
        assert_eq!(lease.send(Some(Arc::new("second")), at(3)), Some(version(1)));
        assert!(lease.answer(at(1), Ok(Outcome::Written(version(2))), at(10), at(4)));
        assert!(!lease.answer(at(3), Ok(Outcome::Conflict), at(10), at(6)));
        assert_eq!((lease.record(), lease.is_writable(at(6))), (Some(&"first"), true));
    }

    #[test]
    fn a_late_answer_does_not_count_once_a_later_version_may_exist() {
        let (mut built_on, mut replaced) = (overdue(), overdue());
        see(&mut built_on, 2, "first", at(3));
        built_on.send(Some(Arc::new("shorter")), at(3));
        see(&mut replaced, 3, "another's", at(3));
        for lease in [&mut built_on, &mut replaced] {
            assert!(!lease.answer(at(1), Ok(Outcome::Written(version(2))), at(10), at(4)));
        }
    }

    #[test]
    fn retry_after_is_honoured_as_far_as_the_lease_can_afford() {
        for (needed_by, retry_at) in [(30, 5), (7, 3)] {
            let mut lease = KnownLease::absent(at(0));
            lease.send(Some(Arc::new("")), at(1));
            lease.answer(at(1), Err(RequestError::Throttled(secs(4))), at(needed_by), at(1));
            assert_eq!(lease.retry_at(), Some(at(retry_at)));
        }
    }
}
