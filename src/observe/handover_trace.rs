//! A hand-over as one trace across two replicas, and the wall-clock times that people want to see.
//! The machine knows of neither: both are added to its records on their way out.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use tracing::{Span, info_span};

use super::trace_context::{adopt, traceparent};
use crate::protocol::{Config, Note, Record, Shard};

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
                self.of(shard).begin(shard, reason.as_str(), traceparent.as_ref(), span);
            }
            Note::Acquiring { shard } => {
                self.of(shard).begin(
                    shard,
                    "vacant",
                    None,
                    || info_span!(parent: None, "acquire", shard = i64::from(shard)),
                );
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

    pub(crate) fn stamp(&mut self, record: &mut Record) {
        match record {
            Record::Config(Config { map: Some(map), .. }) => {
                let moves = (0..)
                    .zip(&mut Arc::make_mut(map).shards)
                    .filter_map(|(shard, it)| Some((shard, it.last_move.as_mut()?)));
                for (shard, new) in moves.filter(|(_, it)| it.at.is_none()) {
                    (new.at, new.traceparent) = (Some(Timestamp::now()), self.of(shard).root.clone());
                }
            }
            Record::Member(member) if member.beat.as_ref().is_some_and(|beat| !beat.is_fenced) => {
                for trouble in &mut Arc::make_mut(member).troubles {
                    let traces = trouble
                        .shards
                        .iter()
                        .filter_map(|it| Some((*it, self.shards.get(it)?.root.clone()?)));
                    trouble.traceparents = traces.collect();
                }
            }
            _ => {}
        }
    }

    fn of(&mut self, shard: Shard) -> &mut Handover {
        self.shards.entry(shard).or_default()
    }
}
