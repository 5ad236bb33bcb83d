//! How long writes must be allowed to wait in the queue of a busy API server. Pure.
//!
//! Priority and Fairness lets a request queue for a quarter of its deadline, and then drops it with a 429.
//! A plain client sets no deadline, and may queue for 15 s. Ours must end within the permit, so they are
//! short: with 2 s, a write is dropped from a queue that takes 0.5 s. Once that has happened, all writes get
//! deadlines that are long enough for the queue, and the permits are long enough for those deadlines.

use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode, header};

use crate::protocol::{LONGEST_REQUEST, Moment, Timing, secs};

/// How long a plain client's request may queue. A dropped write is sent again within this time.
pub(super) const LONGEST_QUEUEING: Duration = secs(15);

/// The queue's length varies, so the longest wait counts for this long before a shorter one replaces it.
const PEAK_COUNTS_FOR: Duration = secs(30);

/// With no write to measure the queue, it is taken to be gone after this long.
const FORGET_AFTER: Duration = secs(120);

#[derive(Default)]
pub(super) struct Queueing {
    /// The deadline that writes get, and when it was worked out.
    span: Option<(Duration, Moment)>,
}

/// Whether Priority and Fairness has dropped the request, which was then not carried out. Only that 429
/// is plain text. One with a `Status`, as for a refused eviction, is the answer to the request.
pub(super) fn is_dropped(answer: &Response<Bytes>) -> bool {
    let content_type = answer.headers().get(header::CONTENT_TYPE);
    answer.status() == StatusCode::TOO_MANY_REQUESTS
        && content_type.is_some_and(|it| it.as_bytes().starts_with(b"text/plain"))
}

impl Queueing {
    /// Leases that are slow too are probably in the same queue, which shows that it is still there.
    pub(super) fn span(&self, timing: Timing, now: Moment) -> Option<Duration> {
        let (span, at) = self.span?;
        (now.since(at) < FORGET_AFTER || timing.latency.is_slow()).then_some(span)
    }

    /// Takes in a write that had `allowed`, and was dropped after `took`. Returns whether its short
    /// deadline was the cause. If not, the queue was full, and a plain client would have been refused too.
    pub(super) fn note_dropped(&mut self, allowed: Duration, took: Duration, now: Moment) -> bool {
        let has_timed_out = took >= allowed / 5;
        if has_timed_out {
            self.adopt(allowed * 4, now);
        }
        has_timed_out
    }

    /// Takes in a write that was answered after `took`. The next may queue half as long again.
    pub(super) fn note_answered(&mut self, took: Duration, timing: Timing, now: Moment) {
        if self.span(timing, now).is_some() {
            self.adopt(took * 6, now);
            self.span.take_if(|&mut (span, _)| span <= timing.period / 3);
        }
    }

    fn adopt(&mut self, span: Duration, now: Moment) {
        let span = span.min(LONGEST_REQUEST);
        if self.span.is_none_or(|(peak, at)| span >= peak || now.since(at) >= PEAK_COUNTS_FOR) {
            self.span = Some((span, now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::millis;

    #[test]
    fn deadlines_grow_with_a_drop_follow_the_queue_and_return_to_normal() {
        let (mut queueing, timing, at) = (Queueing::default(), Timing::new(secs(15)), |it| Moment(secs(it)));
        queueing.note_answered(secs(3), timing, at(0));
        assert!(!queueing.note_dropped(secs(5), millis(5), at(0)));
        assert_eq!(
            queueing.span(timing, at(0)),
            None,
            "a slow webhook or a full queue needs no longer deadline"
        );

        assert!(queueing.note_dropped(secs(5), millis(1250), at(0)));
        assert_eq!(queueing.span(timing, at(120)), None);
        for (now, took, span) in
            [(1, 3000, Some(20)), (2, 4000, Some(24)), (32, 2000, Some(12)), (62, 10, None)]
        {
            queueing.note_answered(millis(took), timing, at(now));
            assert_eq!(queueing.span(timing, at(now)), span.map(secs), "at {now} s");
        }
    }
}
