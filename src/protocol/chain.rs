//! The chain of watches that stands in for one endless watch of a collection.
//!
//! This machine decides when the next watch opens, from which version, when one is cut short, and what
//! each ending means. A driver only moves bytes and sets timers. Feeds, `wrap` and the simulation all
//! call it in this order:
//!
//! 1. Wait while [`Chain::paused_until`] says so.
//! 2. If there is no [`Chain::cursor`], LIST. Then call [`Chain::listed`] or [`Chain::list_failed`].
//! 3. Otherwise [`Chain::open`] a watch. While it runs, obey [`Chain::tick`] and pass its events to
//!    [`Chain::advance`]. Then [`Chain::close`] it.

use std::sync::Arc;
use std::time::Duration;

use super::proof::{Attempt, Ending, Proof, SHORT_WINDOW};
use super::quiet::{Polled, QuietCursor};
use super::revision::{Revision, revision};
use crate::protocol::{Cause, Check, LONGEST_LAG, Moment, Report, Timing, millis, secs};

/// The least wait before a server is asked again about a kind that it has just denied knowing.
const ASK_AGAIN_AFTER: Duration = millis(100);

/// How long the cursor may stand still behind a witness's before the watch is opened again, and how long the new
/// watch then has to bring the event.
const REOPEN_AFTER: Duration = millis(500);
const GIVE_UP_AFTER: Duration = millis(750);

#[derive(Debug)]
pub(crate) struct Chain {
    proof: Proof,
    /// The resourceVersion that the next watch resumes from.
    cursor: Option<String>,
    /// Counts the breaks in the chain. Events may be missing between two generations.
    generation: u64,
    quiet: QuietCursor,
    polled: Polled,
    current: Option<Watch>,
    /// The next watch, if it was opened before the current one's end had arrived.
    follower: Option<Watch>,
    /// The ring wants a watch that was opened at this time or later.
    recheck_since: Moment,
    /// Watches stay short until the proof has come this far.
    proof_wanted: Moment,
    /// When a long watch would end. `None` while the feed has no witness.
    rest_until: Option<Moment>,
    /// The latest event that a witness has seen, and since when the cursor has stood still before it.
    witnessed: Revision,
    stuck_since: Option<Moment>,
    /// After a restore of etcd a witness may name an event that never comes. A LIST settles the matter up to here.
    listed_past: Revision,
    paused_until: Moment,
    /// A recheck that is later than this ends the pause. `None` if the server has asked for the pause.
    hurried_after: Option<Moment>,
    presence: Presence,
    /// Since when every answer has been a 404.
    missing_since: Option<Moment>,
    /// For how long a kind that has existed must be missing before that is believed.
    pub(crate) absent_after: Duration,
    /// Since when every answer has said that the server is behind the cursor.
    behind_since: Option<Moment>,
    /// Nobody reads its events for now, so it opens no watch and has nothing to prove.
    is_idle: bool,
    /// Whether a failed watch, and a failed LIST, have been reported since it last worked.
    reported: [bool; 2],
}

/// Whether the API server knows a kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Unknown,
    Absent,
    Present,
}

#[derive(Debug, Default)]
struct Watch {
    attempt: Attempt,
    generation: u64,
    /// The cursor when its events began to be read.
    read_from: String,
    /// An overlapping watch has brought the events up to here already.
    seen: Revision,
    /// Where the cursor may move if it brings no event.
    if_quiet: Option<Revision>,
    /// When that is looked at again. A long watch could otherwise end with a cursor that has been compacted away.
    look_again_at: Option<Moment>,
    interrupt_at: Option<Moment>,
    /// When to decide on a follower. `None` once that is done.
    follow_at: Option<Moment>,
}

/// The watch to read next.
#[derive(Debug)]
pub(crate) enum Next {
    /// Send this one, from the cursor.
    New(Attempt),
    /// Read the one that [`Tick::OpenFollower`] asked for.
    Follower,
}

/// What to do while a watch is being read.
#[derive(Debug)]
pub(crate) enum Tick {
    /// Read on, and tick again at this time or after a recheck.
    Wait(Option<Moment>),
    /// Send this watch from the cursor, leave its answer unread, and tick again.
    OpenFollower(Attempt),
    /// Hang up, and close it as [`Ending::Interrupted`].
    Interrupt,
    /// Hang up, use the connection no more, and close the watch with this.
    GiveUp(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Proven,
    Unproven,
    /// The cursor has been given up, so a LIST must follow.
    Gone,
    /// The kind is not installed.
    Absent,
}

/// What came of a watch or of a failed LIST.
#[derive(Debug)]
pub(crate) struct Conclusion {
    pub(crate) verdict: Verdict,
    /// A fault that has not been reported yet.
    pub(crate) new_failure: Option<Cause>,
    pub(crate) has_recovered: bool,
    /// A whole window has ended well, which nobody is waiting to hear.
    pub(crate) is_routine: bool,
}

impl Chain {
    /// `resource` is spelled as in RBAC's messages.
    pub(crate) fn new(resource: &str, timing: Timing, now: Moment) -> Self {
        Self {
            proof: Proof::new(timing, now),
            cursor: None,
            generation: 0,
            quiet: QuietCursor::new(matches!(resource, "events" | "events.events.k8s.io")),
            polled: Polled::default(),
            current: None,
            follower: None,
            recheck_since: Moment::default(),
            proof_wanted: Moment::default(),
            rest_until: None,
            witnessed: 0,
            stuck_since: None,
            listed_past: 0,
            paused_until: now,
            hurried_after: None,
            presence: Presence::Unknown,
            missing_since: None,
            absent_after: timing.period,
            behind_since: None,
            is_idle: false,
            reported: [false; 2],
        }
    }

    /// Takes over the failure of another chain on the same collection. It stands until a watch has worked.
    pub(crate) fn inherit_failure(&mut self, other: &Self) {
        if other.proof.failure().is_some() {
            (self.proof, self.presence, self.reported) =
                (other.proof.clone(), other.presence, other.reported);
        }
    }

    pub(crate) fn proof(&self) -> &Proof {
        &self.proof
    }

    pub(crate) fn cursor(&self) -> Option<&str> {
        self.cursor.as_deref()
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation
    }

    pub(crate) fn is_absent(&self) -> bool {
        self.presence == Presence::Absent
    }

    /// For how long every answer has been a 404, if the last one was.
    pub(crate) fn missing_for(&self, now: Moment) -> Option<Duration> {
        self.missing_since.map(|since| now.since(since))
    }

    /// A chain that is idle, or whose kind no replica can watch, counts as working unless it has failed.
    pub(crate) fn report(&self, check: &Arc<Check>, essential: bool, now: Moment) -> Report {
        let mut report = self.proof.report(check, essential, now);
        report.accepted.take_if(|_| self.stuck_since.is_some());
        let is_excused = self.is_idle && report.failure.is_none();
        if is_excused { Report { proven_until: now, attempted: Some(now), ..report } } else { report }
    }

    /// Takes in where etcd stood by the ring's latest Lease request.
    pub(crate) fn polled(&mut self, polled: Polled) {
        self.polled = polled;
    }

    /// Takes in that the ring wants a watch that was opened at `since` or later.
    pub(crate) fn recheck(&mut self, since: Moment, now: Moment, timing: Timing) {
        if since <= self.recheck_since {
            return;
        }
        self.recheck_since = since;
        if let Some(watch) = self.current.as_mut().filter(|watch| watch.interrupt_at.is_none()) {
            watch.interrupt_at = self.proof.interrupt_at(watch.attempt, since, now, timing);
        }
    }

    /// Asks for a proof that reaches `until`, as soon as one can be had.
    pub(crate) fn prove_until(&mut self, until: Moment) {
        self.proof_wanted = self.proof_wanted.max(until);
    }

    /// Takes in the latest event that another replica has seen on the same feed, and when a long watch would end.
    pub(crate) fn hear(&mut self, witnessed: Revision, rest_until: Option<Moment>, now: Moment) {
        let cursor = self.cursor.as_deref().map_or(0, revision);
        let is_stuck = cursor > 0 && witnessed > cursor.max(self.listed_past) && !self.is_idle;
        self.stuck_since = is_stuck.then(|| self.stuck_since.unwrap_or(now));
        (self.witnessed, self.rest_until) = (witnessed, rest_until);
    }

    /// The length of the next watch, if the feed is trusted.
    fn window(&self, now: Moment, timing: Timing) -> Duration {
        if self.proof.proven_until() < self.proof_wanted || self.stuck_since.is_some() {
            return SHORT_WINDOW;
        }
        timing.window().max(secs(self.rest_until.unwrap_or(now).since(now).as_secs()))
    }

    /// The end of the backoff after a failure, if it has not come yet.
    pub(crate) fn paused_until(&self, now: Moment) -> Option<Moment> {
        let is_hurried = self.hurried_after.is_some_and(|after| self.recheck_since > after);
        Some(self.paused_until).filter(|&until| now < until && !is_hurried)
    }

    /// Goes on from `cursor`, or with a LIST if there is none. Unless the chain stood there, it breaks.
    pub(crate) fn resume_from(&mut self, cursor: Option<String>) {
        if cursor.is_some() {
            self.presence = Presence::Present;
        }
        if cursor.is_none() || cursor != self.cursor {
            (self.cursor, self.follower) = (cursor, None);
            self.generation += 1;
        }
    }

    /// Breaks the chain after a restore of etcd. Every replica must list, so the wait is no fault of this one.
    pub(crate) fn restart_after_restore(&mut self, now: Moment) {
        self.resume_from(None);
        self.proof.wait(now);
    }

    /// Takes in that no watch is opened until further notice.
    pub(crate) fn idle(&mut self, now: Moment) {
        (self.is_idle, self.current, self.stuck_since) = (true, None, None);
        self.proof.set_accepted(None, now);
    }

    /// Takes in that the driver has hung up on the follower.
    pub(crate) fn drop_follower(&mut self) {
        self.follower = None;
    }

    /// Takes in that the kind exists, by other evidence than this chain's own requests.
    pub(crate) fn found_kind(&mut self, now: Moment, timing: Timing) {
        if std::mem::replace(&mut self.presence, Presence::Present) == Presence::Absent {
            (self.proof, self.is_idle, self.missing_since) = (Proof::new(timing, now), false, None);
        }
    }

    /// Starts a new chain at the `version` of a LIST. `polled_before` is the last poll before that was sent.
    pub(crate) fn listed(&mut self, version: String, polled_before: Polled, now: Moment) {
        self.sampled(&version, polled_before, now);
        self.missing_since = None;
        self.resume_from(None);
        self.resume_from(Some(version));
    }

    /// Whether it needs the version of any LIST, for [`Self::sampled`], to keep a quiet kind's cursor fresh.
    /// That is so if the cursor has come from a wrapped operator.
    pub(crate) fn wants_sample(&self) -> bool {
        self.quiet.wants_list()
    }

    /// Takes in the version of a LIST, and leaves the cursor where it is.
    pub(crate) fn sampled(&mut self, version: &str, (polled_before, _): Polled, now: Moment) {
        self.quiet.listed(polled_before, revision(version), now);
    }

    pub(crate) fn list_failed(
        &mut self,
        sent: Moment,
        ending: Ending,
        now: Moment,
        timing: Timing,
    ) -> Conclusion {
        let attempt = self.proof.open(SHORT_WINDOW, self.recheck_since, sent, timing);
        self.conclude(attempt, ending, true, now, timing)
    }

    /// `None` if there is no cursor.
    pub(crate) fn open(&mut self, now: Moment, timing: Timing) -> Option<Next> {
        let cursor = self.cursor.clone()?;
        // The time that it was idle is not held against it. A failure stands until a watch has worked.
        let has_aged = now.since(self.proof.proven_until()) > secs(1) + timing.latency.read() * 2;
        if std::mem::take(&mut self.is_idle) && has_aged && self.proof.failure().is_none() {
            self.proof = Proof::new(timing, now);
        }
        // If a short watch is wanted, for a recheck say, the follower's whole window would take too long.
        let attempt = self.proof.open(self.window(now, timing), self.recheck_since, now, timing);
        let Some(follower) = self.follower.take().filter(|it| it.attempt.window == attempt.window) else {
            self.current = Some(self.watch(attempt, cursor));
            return Some(Next::New(attempt));
        };
        let seen = if follower.read_from == cursor { 0 } else { revision(&cursor) };
        self.current = Some(Watch { seen, read_from: cursor, ..follower });
        Some(Next::Follower)
    }

    fn watch(&mut self, attempt: Attempt, read_from: String) -> Watch {
        let (generation, if_quiet) = (self.generation, self.quiet.target(self.polled));
        let follow_at = Some(attempt.opened + attempt.window);
        let look_again_at =
            (attempt.window > LONGEST_LAG * 2).then(|| attempt.opened + attempt.window - LONGEST_LAG);
        Watch {
            attempt,
            generation,
            read_from,
            seen: 0,
            if_quiet,
            look_again_at,
            interrupt_at: None,
            follow_at,
        }
    }

    /// When the server is slow, the end of a window arrives late, and an event made meanwhile would wait
    /// for two round trips. So the next watch is opened as this one ends at the server, if the driver
    /// `may_overlap` them. The two bring some events twice, which can be told only by numeric versions.
    pub(crate) fn tick(&mut self, may_overlap: bool, now: Moment, timing: Timing) -> Tick {
        let Some(watch) = self.current.as_mut() else { return Tick::Wait(None) };
        let Attempt { opened, window, .. } = watch.attempt;
        let is_too_long = (window > timing.window() && self.rest_until.is_none())
            || (window > SHORT_WINDOW && self.proof.proven_until() < self.proof_wanted);
        if watch.generation != self.generation
            || watch.interrupt_at.is_some_and(|at| at <= now)
            || is_too_long
        {
            return Tick::Interrupt;
        }
        // A watch that is behind a witness is opened again once. If that does not help, the feed has failed.
        let stuck = self.stuck_since.filter(|_| self.proof.failure().is_none()).map(|since| {
            match opened < since + REOPEN_AFTER {
                true => (since + REOPEN_AFTER + timing.lag * 2, Ending::Interrupted),
                false => (opened + GIVE_UP_AFTER + timing.allowance(now), Ending::Failed(missed_event())),
            }
        });
        if let Some((_, ending)) = stuck.clone().filter(|(at, _)| *at <= now) {
            return Tick::GiveUp(ending);
        }
        // A process that was paused looks too late, and then knows of revisions that the watch may not have reached.
        if watch.look_again_at.take_if(|at| *at <= now).is_some_and(|at| now < at + secs(1)) {
            watch.if_quiet = self.quiet.target(self.polled);
        }
        if watch.follow_at.take_if(|at| *at <= now).is_some()
            && let Some(attempt) = watch.attempt.follower(now, timing).filter(|_| may_overlap)
            && let Some(cursor) = self.cursor.clone().filter(|cursor| revision(cursor) > 0)
        {
            self.follower = Some(self.watch(attempt, cursor));
            return Tick::OpenFollower(attempt);
        }
        Tick::Wait(
            [watch.interrupt_at, watch.look_again_at, watch.follow_at, stuck.map(|it| it.0)]
                .into_iter()
                .flatten()
                .min(),
        )
    }

    /// Takes in that the server has accepted the watch. Returns whether the ring may be waiting for that.
    pub(crate) fn accepted(&mut self, now: Moment) -> bool {
        let attempt = self.current.as_ref().map(|watch| watch.attempt);
        self.proof.set_accepted(attempt, now);
        attempt.is_some_and(|it| it.window == SHORT_WINDOW)
    }

    /// Takes in that the head of a watch sent at `sent` has come, even if it was given up by now.
    pub(crate) fn answered(&mut self, sent: Moment, now: Moment, timing: Timing) {
        self.proof.answered(sent, now, timing);
    }

    /// Whether the watch before this one has brought the event at `version` already.
    pub(crate) fn has_seen(&self, version: &str) -> bool {
        self.current.as_ref().is_some_and(|watch| (1..=watch.seen).contains(&revision(version)))
    }

    /// Takes in an event that has been handed on.
    pub(crate) fn advance(&mut self, version: &str, is_bookmark: bool) {
        if is_bookmark {
            self.quiet.saw_bookmark();
        }
        if let Some(cursor) = self.cursor.as_mut().filter(|it| !version.is_empty() && *it != version) {
            version.clone_into(cursor);
            self.stuck_since = None;
        }
    }

    /// Takes in how the watch has ended.
    pub(crate) fn close(&mut self, ending: Ending, now: Moment, timing: Timing) -> Conclusion {
        let Watch { attempt, read_from, if_quiet, .. } = self.current.take().unwrap_or_default();
        let conclusion = self.conclude(attempt, ending, false, now, timing);
        if conclusion.verdict != Verdict::Proven {
            self.follower = None;
        } else if let Some(target) = if_quiet.filter(|&it| conclusion.is_routine && it > revision(&read_from))
            && self.cursor == Some(read_from)
        {
            self.cursor = Some(target.to_string());
        }
        conclusion
    }

    fn conclude(
        &mut self,
        attempt: Attempt,
        mut ending: Ending,
        is_list: bool,
        now: Moment,
        timing: Timing,
    ) -> Conclusion {
        let (was_failing, was_missing) = (self.proof.failure().is_some(), self.missing_since.is_some());
        if !matches!(ending, Ending::Interrupted) {
            self.missing_since =
                matches!(ending, Ending::NotFound).then(|| self.missing_since.unwrap_or(now));
            self.behind_since =
                matches!(ending, Ending::ServerBehind).then(|| self.behind_since.unwrap_or(attempt.opened));
        }
        // A server that lags soon reaches the cursor. After a restore of etcd, waiting for that would lose events.
        if self.behind_since.take_if(|since| now.since(*since) >= LONGEST_LAG).is_some() {
            ending = Ending::Gone;
        }
        // A watch can end on time and still leave an event out. An API server that lags soon brings it, and
        // otherwise a LIST does.
        if let Some(since) = self.stuck_since.filter(|&since| since < attempt.opened)
            && matches!(ending, Ending::Closed)
        {
            let is_lost = now.since(since) >= LONGEST_LAG;
            ending = if is_lost { Ending::Gone } else { Ending::Failed(missed_event()) };
            self.listed_past = if is_lost { self.witnessed } else { self.listed_past };
        }
        let verdict = match ending {
            Ending::Closed if attempt.has_run_its_course(now) => Verdict::Proven,
            Ending::NotFound => self.judge_absence(is_list, was_missing, now),
            Ending::Gone => {
                self.quiet.saw_gone();
                Verdict::Gone
            }
            _ => Verdict::Unproven,
        };
        let least_pause = if self.missing_since.is_some() { ASK_AGAIN_AFTER } else { Duration::ZERO };
        self.hurried_after = (!matches!(ending, Ending::Throttled(_))).then_some(attempt.opened);
        let ending = if is_list { ending.while_listing() } else { ending };
        self.paused_until = now + self.proof.conclude(attempt, ending, now).max(least_pause);
        match verdict {
            Verdict::Gone => self.resume_from(None),
            Verdict::Absent => self.await_installation(now, timing),
            Verdict::Proven | Verdict::Unproven => {}
        }

        let failure = self.proof.failure();
        self.reported = if failure.is_some() { self.reported } else { [false; 2] };
        let is_new =
            |cause: &&Cause| !std::mem::replace(&mut self.reported[usize::from(cause.listing)], true);
        Conclusion {
            verdict,
            new_failure: failure.filter(is_new).cloned(),
            has_recovered: was_failing && verdict == Verdict::Proven,
            is_routine: verdict == Verdict::Proven && attempt.window > SHORT_WINDOW,
        }
    }

    /// An API server that is starting, or a broken one among several, answers 404 for kinds that exist.
    /// So for a kind that was there a 404 is a fault like any other, which lets another replica try. The
    /// cursor is kept meanwhile. Only when that has lasted, and a LIST agrees, is the kind taken as absent.
    /// For a kind that was never seen, two LISTs are enough.
    fn judge_absence(&self, is_list: bool, was_missing: bool, now: Moment) -> Verdict {
        let is_believed = match self.presence {
            Presence::Present => self.missing_for(now) >= Some(self.absent_after),
            Presence::Unknown | Presence::Absent => was_missing,
        };
        match (is_believed, is_list) {
            (false, _) => Verdict::Unproven,
            (true, false) => Verdict::Gone,
            (true, true) => Verdict::Absent,
        }
    }

    /// It asks often at first, because an API server that has just started may not have read its CRDs yet.
    fn await_installation(&mut self, now: Moment, timing: Timing) {
        let is_recent = self.missing_for(now) < Some(secs(15));
        (self.paused_until, self.hurried_after) = (now + secs(if is_recent { 1 } else { 5 }), None);
        (self.proof, self.presence, self.is_idle) = (Proof::new(timing, now), Presence::Absent, true);
    }
}

fn missed_event() -> Cause {
    Cause { witnessed: true, ..Cause::new("silent, while another replica has seen an event") }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Latency;

    fn quick() -> Timing {
        Timing::new(secs(15))
    }

    fn slow() -> Timing {
        Timing { latency: Latency::new(secs(2), secs(2), false), ..quick() }
    }

    fn at(ms: u64) -> Moment {
        Moment(millis(100_000 + ms))
    }

    fn watch(chain: &mut Chain, opened: u64, ending: Ending, closed: u64) -> Conclusion {
        assert!(matches!(chain.open(at(opened), quick()), Some(Next::New(_))));
        chain.close(ending, at(closed), quick())
    }

    /// Listed at version 100, and proven up to 1 s. Its next window is a whole one, of 4 s.
    fn proven(resource: &str) -> Chain {
        let mut chain = Chain::new(resource, quick(), at(0));
        assert!(chain.open(at(0), quick()).is_none());
        chain.listed("100".into(), (90, at(0)), at(0));
        assert_eq!(watch(&mut chain, 0, Ending::Closed, 1000).verdict, Verdict::Proven);
        chain
    }

    fn is_unproven(chain: &Chain, now: u64) -> bool {
        chain.report(&Arc::default(), true, at(now)).is_unproven(at(now), quick())
    }

    #[test]
    fn on_a_slow_server_the_next_watch_opens_early_and_its_repeated_events_are_told() {
        let mut chain = proven("pods");
        chain.open(at(1000), slow());
        assert!(matches!(chain.tick(true, at(1000), slow()), Tick::Wait(Some(due)) if due == at(5000)));
        assert!(matches!(chain.tick(true, at(5000), slow()), Tick::OpenFollower(_)));
        assert!(matches!(chain.tick(true, at(5000), slow()), Tick::Wait(None)));
        chain.advance("105", false);
        chain.close(Ending::Closed, at(7000), slow());
        assert!(matches!(chain.open(at(7000), slow()), Some(Next::Follower)));
        assert_eq!(["101", "105", "106"].map(|version| chain.has_seen(version)), [true, true, false]);
    }

    #[test]
    fn no_follower_opens_without_need_and_none_is_read_after_a_failure_or_a_break() {
        for (may_overlap, timing, cursor) in
            [(true, quick(), "100"), (false, slow(), "100"), (true, slow(), "x")]
        {
            let mut chain = proven("pods");
            chain.open(at(1000), timing);
            chain.advance(cursor, false);
            assert!(matches!(chain.tick(may_overlap, at(5000), timing), Tick::Wait(None)));
        }
        for (ending, cursor) in [(Ending::Transient(Cause::new("reset")), "100"), (Ending::Closed, "7")] {
            let mut chain = proven("pods");
            chain.open(at(1000), slow());
            chain.tick(true, at(5000), slow());
            chain.close(ending, at(7000), slow());
            chain.resume_from(Some(cursor.into()));
            assert!(matches!(chain.open(at(7000), slow()), Some(Next::New(_))));
        }
    }

    #[test]
    fn a_whole_window_without_events_moves_the_cursor_of_a_kind_that_has_no_bookmarks() {
        for (resource, event, cursor) in
            [("events", "", "200"), ("events", "150", "150"), ("pods", "", "100")]
        {
            let mut chain = proven(resource);
            chain.polled((200, at(900)));
            chain.open(at(1000), quick());
            chain.advance(event, false);
            chain.close(Ending::Closed, at(5000), quick());
            assert_eq!(chain.cursor(), Some(cursor));
        }
    }

    #[test]
    fn a_long_window_moves_that_cursor_to_where_etcd_stood_shortly_before_its_end() {
        for (looked, cursor) in [(48_000, "300"), (50_900, "200")] {
            let mut chain = proven("events");
            chain.polled((200, at(900)));
            chain.hear(100, Some(at(51_000)), at(1000));
            chain.open(at(1000), quick());
            assert!(
                matches!(chain.tick(true, at(1000), quick()), Tick::Wait(Some(due)) if due == at(48_000))
            );
            chain.polled((300, at(47_000)));
            chain.tick(true, at(looked), quick());
            chain.close(Ending::Closed, at(51_000), quick());
            assert_eq!(chain.cursor(), Some(cursor));
        }
    }

    #[test]
    fn a_witness_makes_watches_long_and_they_end_with_it() {
        let mut chain = proven("pods");
        chain.hear(100, Some(at(51_500)), at(1000));
        assert!(matches!(chain.open(at(1000), quick()), Some(Next::New(it)) if it.window == secs(50)));
        assert!(is_unproven(&chain, 40_000), "the server has not accepted it");
        chain.accepted(at(1010));
        assert!(!is_unproven(&chain, 40_000) && is_unproven(&chain, 60_000));
        chain.hear(100, None, at(40_000));
        assert!(matches!(chain.tick(true, at(40_000), quick()), Tick::Interrupt));
        chain.close(Ending::Interrupted, at(40_000), quick());
        assert!(!is_unproven(&chain, 41_000) && chain.proof().proven_until() == at(1000));
    }

    #[test]
    fn a_watch_that_is_behind_a_witness_is_opened_again_then_fails_and_then_lists() {
        let mut chain = proven("pods");
        chain.open(at(1000), quick());
        chain.hear(105, None, at(2000));
        assert!(matches!(chain.tick(true, at(2000), quick()), Tick::Wait(Some(due)) if due == at(2500)));
        for (now, is_fault) in [(2500, false), (3250, true)] {
            assert!(matches!(chain.tick(true, at(now - 1), quick()), Tick::Wait(_)));
            let Tick::GiveUp(ending) = chain.tick(true, at(now), quick()) else { panic!("at {now}") };
            assert_eq!(chain.close(ending, at(now), quick()).new_failure.is_some(), is_fault);
            chain.open(at(now), quick());
        }
        assert_eq!(chain.close(Ending::Closed, at(4250), quick()).verdict, Verdict::Unproven);
        assert_eq!(watch(&mut chain, 4250, Ending::Closed, 5250).verdict, Verdict::Gone);
    }

    #[test]
    fn a_404_is_a_fault_for_a_lease_period_and_then_a_list_decides() {
        let mut chain = proven("widgets");
        let reported =
            [1000, 2000, 15_000].map(|now| watch(&mut chain, now, Ending::NotFound, now).new_failure);
        assert_eq!(reported, [None, Some(Cause::new("404 Not Found")), None]);
        assert_eq!(chain.cursor(), Some("100"));
        assert_eq!(watch(&mut chain, 16_000, Ending::NotFound, 16_000).verdict, Verdict::Gone);
        assert!(is_unproven(&chain, 16_000));
        let verdict = chain.list_failed(at(17_000), Ending::NotFound, at(17_000), quick()).verdict;
        assert!(verdict == Verdict::Absent && !is_unproven(&chain, 90_000));
    }

    #[test]
    fn a_kind_that_was_never_seen_is_absent_after_two_lists_and_must_be_proven_once_it_comes() {
        let mut chain = Chain::new("widgets", quick(), at(0));
        let verdicts =
            [0, 100].map(|now| chain.list_failed(at(now), Ending::NotFound, at(now), quick()).verdict);
        assert_eq!(
            (verdicts, chain.paused_until(at(100))),
            ([Verdict::Unproven, Verdict::Absent], Some(at(1100)))
        );
        chain.found_kind(at(50_000), quick());
        assert!(!is_unproven(&chain, 51_000) && is_unproven(&chain, 60_000));
    }

    #[test]
    fn a_server_that_is_behind_the_cursor_costs_a_list_only_if_it_stays_behind() {
        let mut chain = proven("pods");
        let verdicts =
            [1000, 3900, 4000].map(|now| watch(&mut chain, now, Ending::ServerBehind, now).verdict);
        assert_eq!((verdicts, chain.cursor()), ([Verdict::Unproven, Verdict::Unproven, Verdict::Gone], None));
    }

    #[test]
    fn a_recheck_ends_a_watch_and_a_backoff_but_not_a_wait_that_the_server_asked_for() {
        let mut chain = proven("pods");
        chain.open(at(1000), quick());
        chain.recheck(at(2000), at(2000), quick());
        assert!(matches!(chain.tick(true, at(2000), quick()), Tick::Interrupt));
        for (ending, until) in
            [(Ending::Failed(Cause::refusal("403")), None), (Ending::Throttled(secs(3)), Some(at(4000)))]
        {
            let mut chain = proven("pods");
            watch(&mut chain, 1000, ending, 1000);
            assert!(chain.paused_until(at(1010)).is_some());
            chain.recheck(at(1010), at(1010), quick());
            assert_eq!(chain.paused_until(at(1010)), until);
        }
    }
}
