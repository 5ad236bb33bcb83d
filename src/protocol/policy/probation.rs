//! A replica that failed where others did not gets no share until it has shown, for a while, that
//! it works. That is what keeps shards from bouncing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::{Check, Fault, Health, Moment, Note, Report, Timing, secs};

/// The proof needed is 2L, and doubles with each relapse up to 16L.
const MOST_DOUBLINGS: u32 = 3;

/// A relapse is a fault within this many L of the last return.
const FORGIVEN_AFTER: u32 = 40;

/// A right to write is asked about for this long. Its namespace may be gone, and the right with it.
const WRITES_FORGOTTEN_AFTER: Duration = secs(3600);

/// The way to a pod is tried for this long. The pod may be gone, and then no replica reaches its address.
pub(crate) const FORGET_ROUTES_AFTER: Duration = secs(600);

/// One crash can happen to any replica. From this many in a row, the next is to be expected.
pub(crate) const CRASH_LOOP: u8 = 2;

/// A process that has run for this long is no part of a crash loop. The kubelet resets its back-off then too.
pub(crate) const CRASHES_FORGOTTEN_AFTER: Duration = secs(600);

#[derive(Debug, Default)]
pub(crate) struct Probation {
    term: Option<Term>,
    relapses: u32,
    returned_at: Option<Moment>,
}

#[derive(Debug)]
struct Term {
    began: Moment,
    clean_since: Moment,
    checks: BTreeMap<Arc<Check>, Moment>,
}

impl Probation {
    pub(crate) fn is_eligible(&self) -> bool {
        self.term.is_none()
    }

    pub(crate) fn begin(&mut self, failed: &[&Report], now: Moment, timing: Timing, notes: &mut Vec<Note>) {
        if self.term.is_none() {
            let is_relapse =
                self.returned_at.is_some_and(|at| now.since(at) < timing.period * FORGIVEN_AFTER);
            self.relapses = if is_relapse { (self.relapses + 1).min(MOST_DOUBLINGS) } else { 0 };
            let faults = Fault::summarise(failed.iter().copied());
            notes.push(Note::OnProbation { faults, proof_needed: self.proof_needed(timing) });
        }
        let term = self.term.get_or_insert(Term { began: now, clean_since: now, checks: BTreeMap::new() });
        term.clean_since = now;
        term.checks.extend(failed.iter().map(|report| (Arc::clone(&report.check), Moment::default())));
    }

    /// A replica in a crash loop would take shards at each start, and leave them unserved at each crash. So it
    /// starts on probation, and each further crash counts as a relapse.
    pub(crate) fn begin_after(&mut self, crashes: u8, now: Moment, timing: Timing, notes: &mut Vec<Note>) {
        if let Some(relapses) = crashes.checked_sub(CRASH_LOOP) {
            self.relapses = u32::from(relapses).min(MOST_DOUBLINGS);
            self.term = Some(Term { began: now, clean_since: now, checks: BTreeMap::new() });
            notes.push(Note::OnProbation { faults: Vec::new(), proof_needed: self.proof_needed(timing) });
        }
    }

    /// Starts the count again: this replica was cut off or not running.
    pub(crate) fn interrupt(&mut self, now: Moment) {
        if let Some(term) = &mut self.term {
            term.clean_since = now;
        }
    }

    /// Ends the term if it is served, and returns what still fails. A check that fails for a
    /// shard's holder too (`is_shared`) is not held against this replica.
    pub(crate) fn review(
        &mut self,
        health: &Health,
        is_shared: impl Fn(&Check) -> bool,
        now: Moment,
        timing: Timing,
        notes: &mut Vec<Note>,
    ) -> Vec<Fault> {
        let proof_needed = self.proof_needed(timing);
        let Some(term) = &mut self.term else { return Vec::new() };
        let memory =
            |check: &Check| if check.is_route() { FORGET_ROUTES_AFTER } else { WRITES_FORGOTTEN_AFTER };
        term.checks.retain(|check, _| !check.is_outgoing() || now.since(term.began) < memory(check));
        let probes = term.checks.keys().filter_map(|check| health.probes.get(check));
        let failing: Vec<_> =
            probes.filter(|it| it.is_unproven(now, timing) && !is_shared(&it.check)).collect();
        if !failing.is_empty() {
            term.clean_since = now;
        } else if now.since(term.clean_since) >= proof_needed {
            (self.term, self.returned_at) = (None, Some(now));
            notes.push(Note::Eligible);
        }
        Fault::summarise(failing)
    }

    pub(crate) fn probes(&self) -> BTreeMap<Arc<Check>, Moment> {
        self.term.as_ref().map(|term| term.checks.clone()).unwrap_or_default()
    }

    fn proof_needed(&self, timing: Timing) -> Duration {
        timing.period * (2 << self.relapses)
    }
}
