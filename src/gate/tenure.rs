//! The right to write to one shard, for one unbroken stretch of time.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::protocol::{Moment, Shard};

/// One unbroken stretch in which this replica may write to one shard. Once ended it never becomes
/// valid again: a shard that comes back has a new tenure.
///
/// Writes through [`Ring::client`](crate::Ring::client) check this by themselves. Ask for it to
/// guard anything else, such as a call to a cloud API or a task that outlives its reconcile.
///
/// ```
/// # async fn back_up_volume() {}
/// # async fn reconcile() {
/// if let Some(tenure) = dogwatch::Tenure::current() {
///     tokio::spawn(tenure.run(back_up_volume()));
/// }
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Tenure(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    shard: Shard,
    valid_until: Mutex<Moment>,
    /// Writes must have ended by then.
    permit_until: Mutex<Moment>,
    ended: CancellationToken,
    /// The trace of the takeover, which the first reconcile joins if it starts before the given time.
    takeover: Mutex<Option<(String, Moment)>>,
}

impl Tenure {
    pub(super) fn begin(shard: Shard, valid_until: Moment, takeover: Option<(String, Moment)>) -> Self {
        let (valid_until, takeover) = (Mutex::new(valid_until), Mutex::new(takeover));
        let (permit_until, ended) = Default::default();
        Self(Arc::new(Inner { shard, valid_until, permit_until, ended, takeover }))
    }

    /// The shard that it is for.
    #[must_use]
    pub fn shard(&self) -> u16 {
        self.0.shard
    }

    /// Whether no other replica can hold the shard at this instant. With
    /// [permits on demand](crate::Settings::permit_on_demand) it says only that none is known to.
    #[must_use]
    pub fn is_valid(&self) -> bool {
        Moment::now() < self.valid_until()
    }

    /// A token that is cancelled when the tenure ends. Cancelling it does not end the tenure. When a paused
    /// process wakes, its tasks can run a moment before that happens, so prefer [`run`](Self::run).
    #[must_use]
    pub fn token(&self) -> CancellationToken {
        self.0.ended.child_token()
    }

    /// The ring ends a tenure that has lapsed, but when a paused process wakes, other tasks can be polled
    /// before the ring's. So each poll of this reads the clock itself.
    pub(crate) async fn ended(&self) {
        let mut ended = std::pin::pin!(self.0.ended.cancelled());
        std::future::poll_fn(|context| {
            if !self.is_valid() {
                self.end();
            }
            ended.as_mut().poll(context)
        })
        .await;
    }

    pub(crate) fn valid_until(&self) -> Moment {
        *self.0.valid_until.lock()
    }

    pub(super) fn permit_until(&self) -> Moment {
        self.valid_until().min(*self.0.permit_until.lock())
    }

    pub(super) fn set_permit(&self, until: Moment) {
        *self.0.permit_until.lock() = until;
    }

    /// Moves the end, unless that has passed. Returns whether the tenure goes on.
    pub(super) fn adjust(&self, valid_until: Moment) -> bool {
        let mut end = self.0.valid_until.lock();
        let goes_on = Moment::now() < valid_until.min(*end);
        if goes_on {
            *end = valid_until;
        }
        goes_on
    }

    pub(super) fn end(&self) {
        *self.0.valid_until.lock() = Moment::default();
        self.0.ended.cancel();
    }

    pub(crate) fn take_takeover_trace(&self) -> Option<String> {
        self.0
            .takeover
            .lock()
            .take()
            .filter(|&(_, until)| Moment::now() < until)
            .map(|(traceparent, _)| traceparent)
    }
}

/// A write was not sent, because this replica does not hold its shard. Whoever does will do the work.
///
/// ```
/// fn deserves_an_alert(error: &kube::Error) -> bool {
///     dogwatch::NotOwner::of(error).is_none()
/// }
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[error("the write was not sent: this replica does not hold the shard of {home:?}")]
pub struct NotOwner {
    pub(super) home: String,
}

impl NotOwner {
    /// Finds this error in one that [`Ring::client`](crate::Ring::client) returned.
    #[must_use]
    pub fn of(error: &kube::Error) -> Option<&Self> {
        match error {
            kube::Error::Service(cause) => cause.downcast_ref(),
            _ => None,
        }
    }
}
