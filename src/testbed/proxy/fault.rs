//! The faults that a proxy can act out, and the handle of one that is injected.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::testbed::Requests;

/// What a [`Proxy`](super::Proxy) does to the requests that a rule selects.
///
/// A fault strikes new requests only, unless it says otherwise: RBAC, too, is checked only when a
/// watch opens. Whatever has gone silent stays so after the rule is lifted, until the client hangs up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// 403, worded as RBAC words it.
    Forbidden,
    /// 401, as for an expired token.
    Unauthorized,
    /// 410. A watch gets it as the API server sends it: HTTP 200 and an `ERROR` event.
    Gone,
    /// 429 in plain text, as from API Priority and Fairness. `Retry-After` is rounded up to seconds.
    TooManyRequests(Duration),
    /// 500.
    InternalError,
    /// Open responses go silent. New requests are forwarded, and get their headers but no body.
    Silence,
    /// Open responses go silent. New requests work.
    SilenceOpen,
    /// Every connection that is open now, even an idle one, leads nowhere. New connections work.
    LoseUpstream,
    /// Open responses go silent, and new requests are neither forwarded nor answered. With
    /// [`Requests::all`], new connections get no TLS handshake either.
    Partition,
    /// The request is neither forwarded nor answered.
    Stall,
    /// The response stops part of the way through its body.
    StallMidBody,
    /// Open and new watches end at once, cleanly and with 200.
    EndWatch,
    /// Open and new JSON watches lose their `ADDED`, `MODIFIED` and `DELETED` events. Each is one hit.
    DropEvents,
    /// The request is carried out, and the connection is reset in place of the answer.
    ResetAfterForward,
    /// 404, as for a kind that is not served.
    NotFound,
    /// A new watch gets a newline every 200 ms, and neither an event nor an end.
    Drip,
    /// A list gets made-up items for ever, as fast as it reads them.
    EndlessBody,
    /// Every part of a response, open or new, arrives this much late: its head, each event, its end.
    /// Throughput stays as it was. It adds to every other rule, and each response is one hit.
    Latency(Duration),
    /// The request is held this long, and dropped if the client hangs up meanwhile. It adds to every
    /// other rule.
    SlowRequest(Duration),
    /// 503, as from an API server that is starting or an aggregated API that is down.
    Unavailable,
    /// A JSON list shows the cluster as it was this many revisions ago, as a lagging server on kine does.
    OldRevision(u64),
    /// The whole request is read before it is passed on, as many gateways do. That voids `Expect: 100-continue`.
    Buffer,
}

/// A fault that was injected. It lasts until it is lifted, even if this value is dropped.
#[derive(Clone, Debug)]
pub struct Rule(Arc<Mutex<Tally>>);

#[derive(Debug)]
struct Tally {
    hits: u64,
    limit: u64,
    first_hit: Option<Instant>,
    lifted: bool,
    percent: u8,
    dice: fastrand::Rng,
}

impl Rule {
    pub(super) fn new(requests: &Requests) -> Self {
        Self(Arc::new(Mutex::new(Tally {
            hits: 0,
            limit: requests.times.unwrap_or(u64::MAX),
            first_hit: None,
            lifted: false,
            percent: 100 - requests.spared_percent,
            dice: fastrand::Rng::with_seed(1),
        })))
    }

    /// How often the fault has struck.
    pub fn hits(&self) -> u64 {
        self.0.lock().hits
    }

    /// When it first struck.
    pub fn first_hit(&self) -> Option<Instant> {
        self.0.lock().first_hit
    }

    /// Ends the fault. Its hits can still be read.
    pub fn lift(&self) {
        self.0.lock().lifted = true;
    }

    pub(super) fn is_lifted(&self) -> bool {
        self.0.lock().lifted
    }

    /// Counts a hit, unless the rule is lifted, is spent or spares this one.
    pub(super) fn strike(&self) -> bool {
        let mut tally = self.0.lock();
        let strikes = !tally.lifted && tally.hits < tally.limit && tally.dice.u8(..100) < tally.percent;
        if strikes {
            tally.hits += 1;
            tally.first_hit.get_or_insert_with(Instant::now);
        }
        strikes
    }
}
