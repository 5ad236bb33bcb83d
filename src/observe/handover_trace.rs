//! A hand-over as one trace across two replicas, and the wall-clock times that people want to see.
//! The machine knows of neither: both are added to its records on their way out.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use tracing::{Span, info_span};

use super::trace_context::{adopt, traceparent};
use crate::protocol::{Change, LeaseId, Note, Shard, Write};

#[derive(Default)]
pub(crate) struct Traces {
    shards: BTreeMap<Shard, Handover>,
}

#[derive(Default)]
struct Handover {
    /// The context of the `detect` span, on whichever replica that was.
    root: Option<String>,
    /// The step under way here. Replacing it ends it.
    step: Option<Span>,
    /// The context of the `acquire` span, until the first reconcile has it.
    acquisition: Option<String>,
    moved_at: Option<Timestamp>,
}

impl Handover {
    /// Starts a trace, with `detect` as the step under way.
    fn detect(&mut self, shard: Shard, reason: &str) {
        let span = info_span!(parent: None, "detect", shard = i64::from(shard), reason);
        (self.root, self.step) = (traceparent(&span), Some(span));
    }

    fn begin(&mut self, shard: Shard, reason: &str, carried: Option<&String>, span: impl FnOnce() -> Span) {
        self.root = carried.cloned().or(self.root.take());
        if self.root.is_none() {
            self.detect(shard, reason);
        }
        let span = span();
        self.root.iter().for_each(|root| adopt(&span, root));
        self.step = Some(span);
    }
}

impl Traces {
    /// Returns the step that `note` begins or ends, so that its log line has the trace's id.
    pub(crate) fn follow(&mut self, note: &Note) -> Span {
        let shard = match *note {
            Note::Troubled { shard, .. }
            | Note::Quarantined { shard, .. }
            | Note::Recovered { shard }
            | Note::Released { shard, .. }
            | Note::Acquired { shard, .. }
            | Note::Lost { shard, .. } => Some(shard),
            _ => None,
        };
        let step = |traces: &Self| traces.shards.get(&shard?)?.step.clone();
        let before = step(self);
        self.advance(note);
        step(self).or(before).unwrap_or_else(Span::none)
    }

    fn advance(&mut self, note: &Note) {
        match *note {
            Note::Troubled { shard, .. } => self.of(shard).detect(shard, "fault"),
            Note::Warming { shard, reason, ref traceparent } => {
                let span =
                    || info_span!(parent: None, "warm", shard = i64::from(shard), reason = reason.as_str());
                self.of(shard).begin(shard, reason.as_str(), traceparent.as_ref(), span);
            }
            Note::Yielding { shard, reason, ref traceparent } => {
                let span = || info_span!(parent: None, "release", shard = i64::from(shard), reason = reason.as_str());
                let handover = self.of(shard);
                handover.begin(
                    shard,
                    reason.as_str(),
                    traceparent.as_ref().filter(|_| handover.root.is_none()),
                    span,
                );
                handover.moved_at = Some(Timestamp::now());
            }
            Note::Acquiring { shard, ref traceparent } => {
                let handover = self.of(shard);
                let span = || info_span!(parent: None, "acquire", shard = i64::from(shard));
                handover.begin(shard, "vacant", traceparent.as_ref(), span);
                handover.moved_at = Some(Timestamp::now());
            }
            Note::Acquired { shard, .. } => {
                let handover = self.of(shard);
                (handover.root, handover.acquisition) =
                    (None, handover.step.take().as_ref().and_then(traceparent));
            }
            Note::Warm { shard } | Note::Quarantined { shard, .. } => self.of(shard).step = None,
            Note::Recovered { shard }
            | Note::Abandoned { shard }
            | Note::Released { shard, .. }
            | Note::Lost { shard, .. } => {
                let handover = self.of(shard);
                (handover.root, handover.step) = (None, None);
            }
            _ => {}
        }
    }

    pub(crate) fn take_acquisition(&mut self, shard: Shard) -> Option<String> {
        self.of(shard).acquisition.take()
    }

    pub(crate) fn stamp(&mut self, write: &mut Write) {
        match (&write.id, &mut write.change) {
            (&LeaseId::Shard(shard), Change::Shard(record)) => {
                let (handover, record) = (self.of(shard), Arc::make_mut(record));
                let is_under_way = record.holder.is_none() || record.trouble.is_some();
                record.traceparent = handover.root.clone().filter(|_| is_under_way);
                record.last_move.iter_mut().for_each(|last_move| last_move.at = handover.moved_at);
            }
            (_, Change::Member(record)) if !record.offers.is_empty() => {
                for (&shard, offer) in &mut Arc::make_mut(record).offers {
                    offer.traceparent = self.of(shard).root.clone();
                }
            }
            _ => {}
        }
    }

    fn of(&mut self, shard: Shard) -> &mut Handover {
        self.shards.entry(shard).or_default()
    }
}
