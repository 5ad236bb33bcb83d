//! Running one reconcile so that nothing it does can affect another.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use kube::runtime::controller::Action;
use tokio::task::JoinHandle;
use tracing::{Instrument, Span, field};

use super::Controller;
use crate::feed::Object;
use crate::gate::Pass;

pub(super) enum Verdict {
    Done(Action),
    /// The error, and what the error policy made of it.
    Failed(String, Action),
    Panicked,
    TimedOut,
    /// The tenure ended.
    Cancelled,
}

impl Verdict {
    /// What the reconciler or its error policy asked for.
    pub(super) fn requeue_after(&self) -> Option<Duration> {
        match self {
            Self::Done(action) | Self::Failed(_, action) => requeue_after(action),
            Self::Panicked | Self::TimedOut | Self::Cancelled => None,
        }
    }

    pub(super) fn outcome(&self) -> &'static str {
        match self {
            Self::Done(action) if *action == Action::await_change() => "success",
            Self::Done(_) => "requeue_after",
            Self::Failed(..) => "error",
            Self::Panicked => "panic",
            Self::TimedOut => "timeout",
            Self::Cancelled => "cancelled",
        }
    }
}

impl Controller {
    /// A reconcile that may block, as a synchronous call or a long computation does, gets a thread.
    /// It then holds up no feed, no renewal and no other object.
    pub(super) fn spawn_pass(&self, pass: Arc<Pass>, object: Object) -> JoinHandle<Verdict> {
        let span = tracing::info_span!(
            parent: None,
            "reconcile",
            controller = &*self.spec.name,
            kind = self.spec.primary.identity.api.kind,
            namespace = &*pass.key.namespace,
            name = &*pass.key.name,
            shard = i64::from(pass.tenure.shard()),
            outcome = field::Empty,
            otel.status_code = field::Empty,
        );
        if let Some(traceparent) = pass.tenure.take_takeover_trace() {
            crate::observe::adopt(&span, &traceparent);
        }
        let (reconcile, timeout) =
            (AssertUnwindSafe((self.reconciler)(object)).catch_unwind(), self.spec.timeout);
        let failures = Arc::clone(&self.failure_log);
        let work = async move {
            let verdict = tokio::select! {
                biased;
                ended = Arc::clone(&pass).run(reconcile) => {
                    ended.map_or(Verdict::Cancelled, |verdict| verdict.unwrap_or(Verdict::Panicked))
                }
                () = tokio::time::sleep(timeout) => Verdict::TimedOut,
            };
            // A reconcile that outlives its tenure usually fails, because the gate refuses its writes. That is no
            // fault of the object, and the next holder reconciles it anyway.
            let verdict = if pass.tenure.is_valid() { verdict } else { Verdict::Cancelled };
            Span::current().record("outcome", verdict.outcome());
            if let Verdict::Failed(..) | Verdict::Panicked | Verdict::TimedOut = verdict {
                Span::current().record("otel.status_code", "ERROR");
            }
            if let Verdict::Failed(error, _) = &verdict {
                failures.log(error);
            }
            verdict
        };
        let (work, runtime) = (work.instrument(span), tokio::runtime::Handle::current());
        if self.spec.may_block {
            self.threads.pool.spawn_blocking(move || runtime.block_on(work))
        } else {
            runtime.spawn(work)
        }
    }
}

/// Logs reconcile errors, up to a rate: a fault that fails every object would flood the log.
#[derive(Default)]
pub(super) struct FailureLog(parking_lot::Mutex<(crate::protocol::Moment, u32)>);

impl FailureLog {
    const MOST_A_MINUTE: u32 = 30;

    fn log(&self, error: &str) {
        let now = crate::protocol::Moment::now();
        let (minute_began, count) = &mut *self.0.lock();
        if now.since(*minute_began) >= Duration::from_secs(60) {
            (*minute_began, *count) = (now, 0);
        }
        *count = count.saturating_add(1);
        match (*count).cmp(&Self::MOST_A_MINUTE) {
            std::cmp::Ordering::Less => tracing::warn!(error, "reconcile failed"),
            std::cmp::Ordering::Equal => {
                tracing::warn!(error, "reconcile failed; more failures this minute are logged at debug level")
            }
            std::cmp::Ordering::Greater => tracing::debug!(error, "reconcile failed"),
        }
    }
}

/// kube's `Action` has no getter, so its delay is read from its `Debug` form and checked with `Eq`.
fn requeue_after(action: &Action) -> Option<Duration> {
    if *action == Action::await_change() {
        return None;
    }
    let parsed = || {
        let text = format!("{action:?}");
        let delay = text.split_once("Some(")?.1.split_once(')')?.0;
        let (number, unit) = delay.split_at(delay.find(|c: char| c.is_alphabetic())?);
        let decimals =
            [("s", 9), ("ms", 6), ("µs", 3), ("ns", 0)].into_iter().find(|&(name, _)| name == unit)?.1;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let nanos: u128 = format!("{whole}{fraction:0<decimals$}").parse().ok()?;
        Some(Duration::new(u64::try_from(nanos / 1_000_000_000).ok()?, (nanos % 1_000_000_000) as u32))
    };
    // Should kube change that form, a requeue at some time is better than none.
    Some(parsed().filter(|&delay| Action::requeue(delay) == *action).unwrap_or(Duration::from_secs(10)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_of_any_action_is_read_exactly() {
        assert_eq!(requeue_after(&Action::await_change()), None);
        let mut rng = fastrand::Rng::with_seed(1);
        let random = (0..2000).map(|_| Duration::from_nanos(rng.u64(..) >> rng.u32(..64)));
        for delay in random.chain([Duration::ZERO, Duration::MAX, Duration::from_secs(300)]) {
            assert_eq!(requeue_after(&Action::requeue(delay)), Some(delay));
        }
    }
}
