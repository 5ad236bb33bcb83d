//! This replica's requests for the Leases: when to list, watch and try again, and what their fate says about the
//! API server.

use std::collections::BTreeMap;
use std::time::Duration;

use super::latency::Meter;
use crate::protocol::{
    Clock, LONGEST_LAG, LONGEST_REQUEST, Latency, LeaseId, Moment, Note, RequestError, Revision, Snapshot,
    Step, Timing, Version, View, Wait, millis, secs,
};

/// A request is sent again after this long, and then after two and four times as long.
const RETRY_AFTER: Duration = millis(400);

/// How long the watch may take to show a write before a LIST does. After five times as long it counts as silent.
const ECHO: Duration = millis(200);

/// Without a watch, the Leases are listed this often, and five times as often during a hand-over.
pub(super) const POLL_EVERY: Duration = secs(1);

/// A watch can leave an event out, so even with one the Leases are listed this often.
const AUDIT_EVERY: Duration = secs(120);

/// Requests that fail for this long are an outage. A gap this long between steps is a pause of the process.
const OUTAGE: Duration = millis(3500);

/// After a request has failed, the others get this long to come back too.
const GRACE: Duration = secs(4);

/// A run of tries at one request.
#[derive(Debug, Default)]
struct Tries {
    count: u32,
    first: Moment,
    next: Moment,
    /// When the oldest was sent that may still be answered.
    awaited: Option<Moment>,
}

impl Tries {
    /// Only the first is waited for to the end, which bounds the connections that a dead server costs.
    fn send(&mut self, now: Moment, timing: Timing) -> Wait {
        let is_second_try = self.awaited.is_some();
        self.first = if self.count == 0 { now } else { self.first };
        self.next = now + RETRY_AFTER * (1 << self.count.min(2)) + timing.lag * 2;
        (self.count, self.awaited) = (self.count + 1, self.awaited.or(Some(now)));
        Wait { deadline: if is_second_try { timing.write_timeout() } else { LONGEST_REQUEST }, is_second_try }
    }

    fn answered(&mut self, sent: Moment, error: Option<RequestError>, now: Moment) {
        match error {
            Some(RequestError::Failed) if self.awaited != Some(sent) => return,
            Some(RequestError::Throttled(asked)) => self.next = self.next.min(now + asked),
            _ => self.next = now + RETRY_AFTER,
        }
        self.awaited = None;
    }
}

#[derive(Clone, Copy, Debug)]
enum Watch {
    /// It is opened after the first LIST that is sent from then on.
    Closed { from: Moment },
    /// It has brought every change up to `reached`, and should bring our write of `owed` by that time.
    Open { opened: Moment, reached: Revision, owed: Option<(Revision, Moment)> },
}

#[derive(Debug)]
pub(super) struct Contact {
    meter: Meter,
    /// The writes that the view does not show yet, each with the version that it replaces.
    writes: BTreeMap<LeaseId, (Option<Version>, Tries)>,
    held_until: Moment,
    list: Tries,
    /// A LIST is needed that is sent at this time or later. The last good one was sent at `listed`.
    list_from: Moment,
    pub(super) listed: Option<Moment>,
    /// No LIST that is under way should be older than this, and since when the LISTs have been.
    floor: Revision,
    behind_since: Option<Moment>,
    watch: Watch,
    /// The watch has failed, and has brought nothing since.
    pub(super) polls: bool,
    /// When the last write that was stored had been sent.
    pub(super) wrote: Moment,
    /// Since when requests have failed, when one last did, and when one was last throttled.
    failing_since: Option<Moment>,
    pub(super) failed_at: Option<Moment>,
    throttled_at: Option<Moment>,
    /// When the last outage or pause ended.
    pub(super) back_at: Moment,
    stepped_at: Moment,
}

impl Contact {
    pub(super) fn new(now: Moment) -> Self {
        let (meter, writes, list, listed, floor, behind_since) = Default::default();
        let (polls, wrote, failing_since, failed_at, throttled_at) = Default::default();
        let (watch, list_from, back_at, stepped_at) = (Watch::Closed { from: now }, now, now, now);
        Self {
            meter,
            writes,
            held_until: now,
            list,
            list_from,
            listed,
            floor,
            behind_since,
            watch,
            polls,
            wrote,
            failing_since,
            failed_at,
            throttled_at,
            back_at,
            stepped_at,
        }
    }

    /// Whether the process has run all the time since `since`. If not, the time that an answer took says nothing
    /// of the server.
    fn has_run_since(&mut self, since: Moment, now: Moment) -> bool {
        if now.since(std::mem::replace(&mut self.stepped_at, now)) >= OUTAGE {
            self.back_at = now;
        }
        since >= self.back_at
    }

    /// Begins a step. Returns the latency to publish, and fills in `timing`.
    pub(super) fn measure(
        &mut self,
        view: &View,
        is_waiting: bool,
        timing: &mut Timing,
        now: Moment,
    ) -> Latency {
        self.has_run_since(now, now);
        self.writes.retain(|id, (expected, tries)| {
            let is_shown = view.version(id) != expected.as_ref();
            // The watch can show a slow write just before its answer arrives. A beat in between would publish the old
            // latency, so writes wait a moment.
            if is_shown && tries.awaited.is_some_and(|sent| now.since(sent) >= RETRY_AFTER) {
                self.held_until = now + millis(50);
            }
            !is_shown && now < tries.next + LONGEST_REQUEST
        });
        let awaited =
            self.writes.values().map(|(_, tries)| tries).chain([&self.list]).flat_map(|it| it.awaited);
        (timing.lag, timing.awaited) = (self.meter.lag(now), awaited.min());
        self.throttled_at.take_if(|at| now.since(*at) >= timing.period * 4);
        self.meter.latency(is_waiting || self.throttled_at.is_some(), now)
    }

    /// Whether the write of our own Lease, if one is under way, is not long overdue.
    pub(super) fn is_in_touch(&self, own: &LeaseId, timing: Timing, now: Moment) -> bool {
        self.writes.get(own).is_none_or(|(_, tries)| now.since(tries.first) < OUTAGE + timing.lag * 2)
    }

    /// Until when another's silence may be the same trouble that this replica has had.
    pub(super) fn grace_until(&self, timing: Timing) -> Moment {
        let throttled = self.throttled_at.map(|at| at + timing.period * 2 / 3);
        self.failed_at.map(|at| at + GRACE).max(throttled).unwrap_or_default()
    }

    pub(super) fn want_list(&mut self, from: Moment) {
        self.list_from = self.list_from.max(from);
    }

    /// Whether a write of that Lease has been sent that the view does not show yet.
    pub(super) fn is_writing(&self, id: &LeaseId) -> bool {
        self.writes.contains_key(id)
    }

    pub(super) fn may_write(&self, id: &LeaseId, clock: &Clock) -> bool {
        clock.has_come(self.held_until)
            && self.writes.get(id).is_none_or(|(_, tries)| clock.has_come(tries.next))
    }

    pub(super) fn write(
        &mut self,
        id: &LeaseId,
        expected: Option<Version>,
        timing: Timing,
        clock: &Clock,
    ) -> Wait {
        let ((_, tries), now) =
            (self.writes.entry(id.clone()).or_insert((expected, Tries::default())), clock.now);
        let (is_retry, first, wait) = (tries.count > 0, tries.first, tries.send(now, timing));
        clock.wake_at(tries.next);
        if wait.is_second_try {
            // The first may have been stored. The LIST also tells a slow server from a webhook that hangs.
            self.failed_at = Some(now);
            self.want_list(first);
        } else if is_retry && self.failing_since.is_none() && self.throttled_at < Some(first) {
            // It has met a conflict, and the watch has not shown with what.
            self.want_list(now);
        }
        wait
    }

    /// `answer` is the revision that the write made, or zero for a delete.
    pub(super) fn written(
        &mut self,
        id: &LeaseId,
        sent: Moment,
        answer: Result<Revision, RequestError>,
        timing: Timing,
        now: Moment,
    ) {
        let tries = self.writes.get_mut(id).filter(|(_, tries)| tries.first <= sent);
        let is_first = tries.as_ref().is_some_and(|(_, tries)| tries.awaited == Some(sent));
        tries.into_iter().for_each(|(_, tries)| tries.answered(sent, answer.err(), now));
        match answer {
            Ok(revision) => {
                self.wrote = self.wrote.max(sent);
                if self.has_run_since(sent, now) {
                    self.meter.wrote(sent, now, timing.period);
                }
                if let Watch::Open { reached, owed: owed @ None, .. } = &mut self.watch {
                    *owed = (*reached < revision).then_some((revision, now));
                }
            }
            Err(error) => self.note_error(error, sent, is_first, now),
        }
    }

    fn note_error(&mut self, error: RequestError, sent: Moment, is_first: bool, now: Moment) {
        match error {
            RequestError::Throttled(_) => self.throttled_at = Some(now),
            // A second try can fail merely because its deadline is short, and an old request after a newer one has
            // succeeded. Neither shows an outage.
            RequestError::Failed if is_first && sent >= self.wrote && Some(sent) >= self.listed => {
                (self.failed_at, self.failing_since) = (Some(now), self.failing_since.or(Some(sent)));
            }
            _ => {}
        }
    }

    /// Returns what the LIST shows to have happened to the API server. `is_troubled` is whether watches fail too.
    pub(super) fn listed(
        &mut self,
        view: &View,
        sent: Moment,
        answer: Result<&Snapshot, RequestError>,
        is_troubled: bool,
        now: Moment,
    ) -> Option<Note> {
        let is_first = self.list.awaited == Some(sent);
        self.list.answered(sent, answer.err(), now);
        let snapshot = answer.inspect_err(|&error| self.note_error(error, sent, is_first, now)).ok()?;
        // An earlier revision comes from a restored etcd, or from an API server that lags. One that lags soon
        // catches up, and never has an old Lease at a new revision.
        let has_old_lease = snapshot.leases.iter().any(|(id, found)| {
            view.version(id)
                .is_some_and(|it| (found.version.revision + 1..=snapshot.revision).contains(&it.revision))
        });
        let is_behind = snapshot.revision < self.floor;
        if is_behind && now.since(*self.behind_since.get_or_insert(now)) < LONGEST_LAG && !has_old_lease {
            return None;
        }
        if self.has_run_since(sent, now) {
            self.meter.read(sent, now);
        }
        let was_behind = self.behind_since.take().is_some();
        let failed_for = self.failing_since.take().or(self.list.awaited).map(|since| now.since(since));
        (self.list, self.listed) = (Tries::default(), self.listed.max(Some(sent)));
        if is_behind || has_old_lease {
            (self.watch, self.back_at) = (Watch::Closed { from: sent }, now);
            return Some(Note::Restored);
        }
        // An API server can come back on a restored etcd within seconds. So a failure that came with an earlier
        // revision or with failing watches counts as an outage, however short it was.
        failed_for.filter(|&span| span >= OUTAGE || was_behind || is_troubled)?;
        self.back_at = now;
        Some(Note::OutageEnded)
    }

    /// Takes in an event of the watch.
    pub(super) fn heard(&mut self, revision: Revision) {
        if let Watch::Open { reached, owed, .. } = &mut self.watch {
            owed.take_if(|(owed, _)| *owed <= revision);
            (*reached, self.polls) = (revision, false);
        }
    }

    /// A watch that has lasted was only ended by the server. Any other is tried again, after a pause if it was a
    /// second try itself.
    pub(super) fn watch_ended(&mut self, is_clean: bool, now: Moment) {
        let Watch::Open { opened, .. } = self.watch else { return };
        self.watch = Watch::Closed { from: if self.polls { now + OUTAGE } else { now } };
        self.polls |= !is_clean || now.since(opened) < secs(30);
    }

    /// Ends a step, with the reads that are due.
    pub(super) fn read(
        &mut self,
        view: &View,
        is_busy: bool,
        timing: Timing,
        clock: &Clock,
        step: &mut Step,
    ) {
        let (now, listed) = (clock.now, self.listed.unwrap_or_default());
        let echo = ECHO + timing.lag * 2;
        for (_, tries) in self.writes.values().filter(|(_, tries)| tries.awaited.is_none()) {
            let answered = tries.next - RETRY_AFTER;
            let has_failed = self.failing_since.is_some() || self.throttled_at >= Some(tries.first);
            if !has_failed && (self.polls || clock.has_come(answered + echo)) {
                self.list_from = self.list_from.max(answered);
            }
        }
        if let Watch::Open { owed: Some((_, since)), .. } = self.watch
            && clock.has_come(since + echo + ECHO * 4)
        {
            step.notes.extend((!self.polls).then_some(Note::Silence));
            (self.watch, self.polls) = (Watch::Closed { from: now }, true);
        }
        match self.watch {
            Watch::Closed { from } if self.listed >= Some(from) => {
                self.watch = Watch::Open { opened: now, reached: view.revision, owed: None };
                step.watch = Some(view.revision);
            }
            Watch::Closed { from } if clock.has_come(from) => self.want_list(from),
            _ => {}
        }
        let every = if is_busy && !timing.latency.is_slow() { POLL_EVERY / 5 } else { POLL_EVERY };
        let every = if self.polls || self.failing_since.is_some() { every } else { AUDIT_EVERY };
        if clock.has_come(listed + every) {
            self.want_list(listed + every);
        }
        if self.listed < Some(self.list_from) && clock.has_come(self.list.next.max(self.list_from)) {
            self.floor = if self.list.count == 0 { view.revision } else { self.floor };
            step.list = Some(self.list.send(now, timing));
            clock.wake_at(self.list.next);
        }
    }
}
