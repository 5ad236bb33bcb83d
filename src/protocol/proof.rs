//! Whether a feed works, judged from how its watches end.
//!
//! A feed is a chain of watches. One that the server ends cleanly at its deadline shows that the path was open, and
//! the caller authorised, up to its opening time plus its length. A healthy watch of a quiet kind is as silent as a
//! dead one, so watches are short, unless another replica would see an event that this one misses.

use std::sync::Arc;
use std::time::Duration;

use crate::protocol::{Cause, Check, LONGEST_REQUEST, Moment, Report, SILENCE, Timing, millis, secs};

/// The window of a new or suspect feed.
pub(super) const SHORT_WINDOW: Duration = secs(1);

/// How soon a watch that may be merely late is looked at again.
pub(crate) const SECOND_LOOK: Duration = millis(100);

const NOT_FOUND: &str = "404 Not Found";

const FIRST_PAUSE: Duration = millis(125);
const LONGEST_PAUSE: Duration = secs(1);
const LONGEST_RETRY_AFTER: Duration = secs(10);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attempt {
    pub(crate) opened: Moment,
    pub(crate) window: Duration,
    /// How long the server kept this feed's last watch queued.
    queued: Duration,
}

impl Attempt {
    /// Whether a watch that ends now has lasted its window. The server's clock may run faster than ours,
    /// so 2% less is enough.
    pub(crate) fn has_run_its_course(self, now: Moment) -> bool {
        now.since(self.opened) >= self.window - self.window / 50
    }

    /// The watch to open as this one ends at the server. There is one only after a whole window, and while
    /// the server is slow.
    pub(crate) fn follower(self, now: Moment, timing: Timing) -> Option<Self> {
        let is_worth_it = self.window == timing.window() && !timing.likely_read(now).is_zero();
        is_worth_it.then_some(Self { opened: now, ..self })
    }

    /// When a watch sent at `sent` counts as silent if the head of its answer has not come.
    pub(crate) fn unanswered_at(self, sent: Moment, timing: Timing) -> Moment {
        let window = self.window.min(timing.window());
        sent + window + timing.silence() + timing.latency.read() + (self.queued * 2).min(LONGEST_REQUEST)
    }

    /// When an open watch counts as silent. The server times the window from about when it sends the head
    /// of its answer. The end may be queued behind a backlog of events, so each event puts this off, by a
    /// lease period at most.
    pub(crate) fn silent_at(self, answered: Moment, last_event: Moment, timing: Timing) -> Moment {
        let due = answered + self.window;
        last_event.clamp(due, due + timing.period) + timing.silence()
    }

    /// When the server turns slow, watches look silent before any latency has been measured. So a watch
    /// is not given up while a Lease request, sent before `silent_at`, is unanswered too.
    pub(crate) fn may_be_merely_late(self, silent_at: Moment, now: Moment, timing: Timing) -> bool {
        self.window > SHORT_WINDOW && timing.telling_request(now).is_some_and(|sent| sent <= silent_at)
    }
}

/// Whether a connection must read etcd before another window on it counts. One that many feeds share
/// does so for every window; one that carries a single feed for every other, to spare requests.
pub(crate) fn is_etcd_read_due(last: Option<Moment>, is_shared: bool, now: Moment, timing: Timing) -> bool {
    let window = timing.window();
    last.is_none_or(|last| now.since(last) >= if is_shared { window / 2 } else { window * 3 / 2 })
}

#[derive(Clone, Debug)]
pub(crate) enum Ending {
    /// The server ended the stream in good order.
    Closed,
    /// A 401, a 403 or silence, each of which is a fault the first time.
    Failed(Cause),
    /// An error that any connection meets now and then. Only a second in a row is a fault.
    Transient(Cause),
    /// A 404: the server does not know the kind.
    NotFound,
    /// The server has not reached the resume version yet.
    ServerBehind,
    /// The resume version is too old: list again.
    Gone,
    Throttled(Duration),
    /// Cut short to open a fresh one.
    Interrupted,
}

impl Ending {
    /// The same as the ending of a LIST, with a 404 as an error like any other.
    pub(crate) fn while_listing(self) -> Self {
        match self {
            Self::Failed(cause) => Self::Failed(cause.while_listing()),
            Self::Transient(cause) => Self::Transient(cause.while_listing()),
            Self::NotFound => Self::Transient(Cause::new(NOT_FOUND).while_listing()),
            other => other,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Proof {
    window: Duration,
    proven_until: Moment,
    /// The open watch, once the server has accepted it.
    accepted: Option<Attempt>,
    /// Until when the last long watch was open. Its witness vouches for that time.
    witnessed_until: Moment,
    attempted: Option<Moment>,
    failure: Option<Cause>,
    /// Attempts since the last proof.
    retries: u32,
    /// Whether one of those met a transient error, and whether one met a 410.
    had_error: bool,
    was_gone: bool,
    /// How long the server kept the last watch queued.
    queued: Duration,
    waiting_since: Option<Moment>,
    /// The latency of reads at the last two attempts.
    latencies: [Duration; 2],
}

impl Proof {
    pub(crate) fn new(timing: Timing, now: Moment) -> Self {
        Self {
            window: timing.window(),
            proven_until: now,
            accepted: None,
            witnessed_until: now,
            attempted: None,
            failure: None,
            retries: 0,
            had_error: false,
            was_gone: false,
            queued: Duration::ZERO,
            waiting_since: None,
            latencies: Default::default(),
        }
    }

    pub(crate) fn failure(&self) -> Option<&Cause> {
        self.failure.as_ref()
    }

    pub(crate) fn proven_until(&self) -> Moment {
        self.proven_until
    }

    fn worked_until(&self, now: Moment) -> Moment {
        let long = self.accepted.filter(|attempt| attempt.window > self.window);
        let open_until = long.map(|attempt| now.min(attempt.opened + attempt.window)).unwrap_or_default();
        self.proven_until.max(self.witnessed_until).max(open_until)
    }

    pub(crate) fn report(&self, check: &Arc<Check>, essential: bool, now: Moment) -> Report {
        Report {
            essential,
            attempted: self.attempted,
            accepted: self.accepted.map(|attempt| attempt.opened),
            failure: self.failure.clone(),
            waiting_since: self.waiting_since,
            latency: self.latencies[0].max(self.latencies[1]),
            ..Report::new(Arc::clone(check), self.worked_until(now))
        }
    }

    /// Takes in the watch that the server has accepted, or that none is open any more.
    pub(crate) fn set_accepted(&mut self, attempt: Option<Attempt>, now: Moment) {
        (self.witnessed_until, self.accepted) = (self.worked_until(now), attempt);
    }

    /// `window` is the length of the watch if the feed is trusted.
    pub(crate) fn open(
        &mut self,
        window: Duration,
        recheck_since: Moment,
        now: Moment,
        timing: Timing,
    ) -> Attempt {
        self.latencies = [self.latencies[1], timing.likely_read(now)];
        // A feed whose proof is old gets a short watch, to have a new proof soon. On a slow server every proof
        // arrives old, and short watches would only add to the load, so its latency is allowed for.
        let is_recent = now.since(self.proven_until) < SILENCE + self.latencies[1] * 2 + self.queued;
        let is_trusted = self.retries == 0 && self.attempted >= Some(recheck_since) && is_recent;
        Attempt { opened: now, window: if is_trusted { window } else { SHORT_WINDOW }, queued: self.queued }
    }

    /// Takes in that the head of a watch sent at `sent` has come, even if it was given up by now.
    pub(crate) fn answered(&mut self, sent: Moment, now: Moment, timing: Timing) {
        let is_queued = now.since(sent) > timing.silence() + timing.latency.read();
        self.queued = if is_queued { now.since(sent) } else { Duration::ZERO };
        if is_queued && self.queued >= self.window {
            self.wait(sent);
        }
    }

    /// Takes in that the feed has had to wait for the server since `since`, through no fault of its own.
    pub(crate) fn wait(&mut self, since: Moment) {
        self.waiting_since.get_or_insert(since);
    }

    /// When to abandon `attempt` because the ring wants a newer one.
    ///
    /// Rechecks that follow each other could keep every watch from ending, so none is abandoned once the
    /// proof is a window old. The watch of a failed feed may be about to show a recovery, so in its second
    /// half it is left to end.
    pub(crate) fn interrupt_at(
        &self,
        attempt: Attempt,
        recheck_since: Moment,
        now: Moment,
        timing: Timing,
    ) -> Option<Moment> {
        // While the server stays slow, starting over again and again would keep a failed feed from ever recovering.
        let is_spare = if self.failure.is_some() {
            self.latencies[1] < SILENCE || timing.latency.read() < self.latencies[1]
        } else {
            now.since(self.worked_until(now)) <= self.window
        };
        let may_recover = self.failure.is_some() && now.since(attempt.opened) >= attempt.window / 2;
        let at = if may_recover { now.max(attempt.opened + attempt.window + SECOND_LOOK) } else { now };
        (attempt.opened < recheck_since && is_spare).then_some(at)
    }

    /// Takes in how an attempt ended, and returns how long to wait before the next.
    pub(crate) fn conclude(&mut self, attempt: Attempt, ending: Ending, now: Moment) -> Duration {
        self.set_accepted(None, now);
        let backoff = (FIRST_PAUSE * (1 << self.retries.min(8))).min(LONGEST_PAUSE);
        let pause = match ending {
            Ending::Closed if attempt.has_run_its_course(now) => {
                self.proven_until = (attempt.opened + attempt.window).min(now);
                (self.attempted, self.failure, self.retries) = (Some(attempt.opened), None, 0);
                (self.had_error, self.was_gone) = (false, false);
                self.waiting_since.take_if(|_| self.queued < self.window);
                return Duration::ZERO;
            }
            Ending::Closed => {
                let early = Ending::Transient(Cause::new("the watch was ended early"));
                return self.conclude(attempt, early, now);
            }
            Ending::NotFound => return self.conclude(attempt, Ending::Transient(Cause::new(NOT_FOUND)), now),
            Ending::ServerBehind => backoff,
            Ending::Transient(_) if !self.had_error && self.failure.is_none() => {
                self.had_error = true;
                Duration::ZERO
            }
            Ending::Failed(cause) | Ending::Transient(cause) => {
                (self.failure, self.attempted, self.waiting_since) =
                    (Some(cause), Some(attempt.opened), None);
                // The time that the attempt took counts towards the backoff.
                backoff.saturating_sub(now.since(attempt.opened))
            }
            Ending::Gone => {
                // The LIST after a 410 is excused, since a successor would need one too. A second 410 with
                // no proof in between is a loop, and is not.
                self.waiting_since = (!std::mem::replace(&mut self.was_gone, true)).then_some(now);
                backoff - FIRST_PAUSE
            }
            Ending::Throttled(retry_after) => {
                self.wait(now);
                retry_after.clamp(backoff, LONGEST_RETRY_AFTER)
            }
            Ending::Interrupted => Duration::ZERO,
        };
        self.retries = self.retries.saturating_add(1);
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Latency;

    const NO_RECHECK: Moment = Moment(Duration::ZERO);

    fn timing() -> Timing {
        Timing::new(secs(15))
    }

    fn at(ms: u64) -> Moment {
        Moment(millis(100_000 + ms))
    }

    /// A feed proven up to 1 s, and its first full window.
    fn proven() -> (Proof, Attempt) {
        let mut proof = Proof::new(Timing::new(secs(15)), at(0));
        let first = proof.open(secs(4), NO_RECHECK, at(0), timing());
        assert_eq!(first.window, secs(1));
        proof.conclude(first, Ending::Closed, at(1010));
        let second = proof.open(secs(4), NO_RECHECK, at(1010), timing());
        assert_eq!((proof.proven_until, second.window), (at(1000), secs(4)));
        (proof, second)
    }

    #[test]
    fn an_end_read_late_proves_only_its_window() {
        let (mut proof, attempt) = proven();
        proof.conclude(attempt, Ending::Closed, at(60_000));
        assert_eq!(proof.proven_until, at(5010));
        assert_eq!(proof.open(secs(4), NO_RECHECK, at(60_000), timing()).window, secs(1));
    }

    #[test]
    fn early_ends_prove_nothing_and_the_second_is_a_fault() {
        let (mut proof, attempt) = proven();
        proof.conclude(attempt, Ending::Closed, at(4000));
        assert_eq!((proof.proven_until, proof.failure()), (at(1000), None));
        let pauses: Vec<_> = (0..5)
            .map(|_| {
                let attempt = proof.open(secs(4), NO_RECHECK, at(4000), timing());
                proof.conclude(attempt, Ending::Closed, at(4000))
            })
            .collect();
        assert_eq!(pauses, [250, 500, 1000, 1000, 1000].map(millis));
        assert_eq!(proof.failure(), Some(&Cause::new("the watch was ended early")));
    }

    #[test]
    fn a_refusal_is_a_fault_at_once_and_one_short_window_clears_it() {
        let (mut proof, attempt) = proven();
        proof.conclude(attempt, Ending::Failed(Cause::refusal("403")), at(1020));
        assert!(proof.failure().is_some());
        let attempt = proof.open(secs(4), NO_RECHECK, at(2000), timing());
        proof.conclude(attempt, Ending::Closed, at(3000));
        assert_eq!((proof.proven_until, proof.failure()), (at(3000), None));
    }

    #[test]
    fn gone_and_throttled_are_no_faults_and_no_proof() {
        let (mut proof, attempt) = proven();
        assert_eq!(proof.conclude(attempt, Ending::Gone, at(1020)), Duration::ZERO);
        assert_eq!(proof.conclude(attempt, Ending::Throttled(secs(3)), at(1020)), secs(3));
        assert_eq!((proof.proven_until, proof.failure()), (at(1000), None));
    }

    #[test]
    fn waiting_is_excused_only_if_the_whole_ring_is_held_up() {
        let held_up = Timing { latency: Latency::new(Duration::ZERO, Duration::ZERO, true), ..timing() };
        let is_unproven = |endings: &[Ending], timing| {
            let (mut proof, attempt) = proven();
            endings.iter().for_each(|ending| _ = proof.conclude(attempt, ending.clone(), at(1020)));
            proof.report(&Arc::default(), true, at(60_000)).is_unproven(at(60_000), timing)
        };
        for ending in [Ending::Gone, Ending::Throttled(secs(4))] {
            assert!(is_unproven(std::slice::from_ref(&ending), timing()) && !is_unproven(&[ending], held_up));
        }
        assert!(is_unproven(&[], held_up) && is_unproven(&[Ending::Gone, Ending::Gone], held_up));
    }

    #[test]
    fn a_backlog_of_events_puts_off_silence_for_one_lease_period_at_most() {
        let (_, attempt) = proven();
        let silent_at = |last_event| attempt.silent_at(at(1000), at(last_event), timing());
        assert_eq!([1000, 7000, 90_000].map(silent_at), [6000, 8000, 21_000].map(at));
    }

    #[test]
    fn rechecks_cannot_starve_the_proof() {
        let (proof, attempt) = proven();
        assert_eq!(proof.interrupt_at(attempt, at(1010), at(2000), timing()), None);
        assert_eq!(proof.interrupt_at(attempt, at(5000), at(5000), timing()), Some(at(5000)));
        assert_eq!(proof.interrupt_at(attempt, at(5001), at(5001), timing()), None);
    }

    #[test]
    fn a_recheck_waits_for_a_recovery_that_is_nearly_proven() {
        let (mut proof, attempt) = proven();
        proof.conclude(attempt, Ending::Failed(Cause::new("silent")), at(6000));
        let attempt = proof.open(secs(4), NO_RECHECK, at(6000), timing());
        let interrupted = |now| proof.interrupt_at(attempt, at(now), at(now), timing()).unwrap();
        assert_eq!([6499, 6500, 7099, 7500].map(interrupted), [6499, 7100, 7100, 7500].map(at));
    }
}
