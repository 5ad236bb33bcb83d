//! What the client knows of the work that calls it: the tenure that its writes need, and what it has written.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Target, Tenure};
use crate::feed::{Key, Object};
use crate::protocol::{Moment, Timing, millis};

/// How many of one pass's writes are remembered.
pub(crate) const MOST_REMEMBERED: usize = 64;

/// A write that takes this long is held up by something of its own, such as a webhook. On a server that is
/// slow for everyone, the Leases show what any write takes.
pub(crate) fn slow_after(timing: Timing) -> Duration {
    millis(500) + timing.latency.write()
}

/// One run of a reconciler on one object, or of other work under a tenure.
pub(crate) struct Pass {
    pub(crate) tenure: Tenure,
    pub(crate) controller: Arc<str>,
    pub(crate) key: Key,
    pub(crate) writes: Mutex<Vec<Written>>,
    /// A watch can bring a write before the write's own reply arrives. These are the cached objects that
    /// came that way, which are no reason to reconcile again.
    pub(crate) echoes: Mutex<Vec<Object>>,
    pub(crate) refusal: Mutex<Option<Refused>>,
    /// Gives up the writes that have been under way for [`slow_after`], to free the worker.
    pub(crate) preempt: Notify,
}

/// What became of a pass's last write that the server did not take.
pub(crate) struct Refused {
    pub(crate) text: String,
    /// The server asked not to be tried again before then.
    pub(crate) retry_at: Option<Moment>,
    pub(crate) was_preempted: bool,
}

/// A write that a pass made, with the server's reply.
pub(crate) struct Written {
    pub(crate) target: Target,
    pub(crate) reply: Bytes,
    /// It was a create, or had a resourceVersion as its precondition.
    pub(crate) is_guarded: bool,
}

tokio::task_local! {
    static PASS: Arc<Pass>;
}

impl Pass {
    pub(crate) fn new(tenure: Tenure, controller: Arc<str>, key: Key) -> Arc<Self> {
        let (writes, echoes, refusal, preempt) = Default::default();
        Arc::new(Self { tenure, controller, key, writes, echoes, refusal, preempt })
    }

    pub(crate) fn current() -> Option<Arc<Self>> {
        PASS.try_with(Arc::clone).ok()
    }

    /// Yields `None`, and polls `work` no more, once the tenure has ended.
    pub(crate) async fn run<T>(self: Arc<Self>, work: impl Future<Output = T>) -> Option<T> {
        let tenure = self.tenure.clone();
        tokio::select! {
            biased;
            () = tenure.ended() => None,
            output = PASS.scope(self, work) => Some(output),
        }
    }
}

impl Tenure {
    /// The tenure under which the calling reconcile, or other work, runs. `None` outside such work, and
    /// once the tenure has lapsed, as it may have while the process was paused or the thread blocked.
    #[must_use]
    pub fn current() -> Option<Self> {
        Pass::current().map(|pass| pass.tenure.clone()).filter(Self::is_valid)
    }

    /// Runs `work` as a reconcile is run: its writes through [`Ring::client`](crate::Ring::client) go under
    /// this tenure, whatever they are aimed at. It is dropped when the tenure ends, which yields `None`.
    /// The clock is read before each step, so it takes none after a pause that has outlasted the tenure.
    ///
    /// ```
    /// /// For a reconciler: a spawned task would otherwise outlive the tenure.
    /// fn in_the_background(work: impl Future<Output = ()> + Send + 'static) {
    ///     if let Some(tenure) = dogwatch::Tenure::current() {
    ///         tokio::spawn(tenure.run(work));
    ///     }
    /// }
    /// ```
    pub async fn run<T>(self, work: impl Future<Output = T>) -> Option<T> {
        Pass::new(self, "".into(), Key::new("", "")).run(work).await
    }
}
