//! Whether an operator whose process lives has stopped listening.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio_util::task::AbortOnDropHandle;

use super::inquiry::{Finding, inquire};
use crate::protocol::{Moment, millis, secs};
use crate::wrap::failures::Kind;
use crate::wrap::instance::Instance;
use crate::wrap::shared::Shared;
use crate::wrap::watched::Watched;
use crate::wrap::watchers::{TIMEOUTS_TO_RETURN, WatcherId};

/// If two checks are further apart than this, `wrap` itself was paused, and the operator probably with it.
/// That time does not count as silence.
const PAUSE: Duration = secs(2);

/// An operator that computes makes no requests either. With this much processor time in a second it counts
/// as busy, and not as frozen.
const BUSY: Duration = millis(50);

/// When the operator last showed that it lives, by a request or by using the processor. Pure.
#[derive(Default)]
struct SignsOfLife {
    looked_at: Moment,
    alive_at: Moment,
    /// When the processor time was last read, and what it was.
    sample: Option<(Moment, Duration)>,
}

impl SignsOfLife {
    /// For how long the operator has given no sign of life, counted only while it owes a reaction to the
    /// end of a watch. An operator with nothing to react to may be silent for ever.
    fn silence(
        &mut self,
        owed_since: Option<Moment>,
        last_call: Moment,
        processor_time: impl FnOnce() -> Duration,
        now: Moment,
    ) -> Duration {
        let was_paused = now.since(std::mem::replace(&mut self.looked_at, now)) > PAUSE;
        self.alive_at = self.alive_at.max(last_call).max(owed_since.filter(|_| !was_paused).unwrap_or(now));
        if now.since(self.alive_at) >= secs(1) && self.sample.is_none_or(|(at, _)| now.since(at) >= secs(1)) {
            let used = processor_time();
            let before = self.sample.replace((now, used)).filter(|&(at, _)| at >= self.alive_at);
            if before.is_some_and(|(_, before)| used >= before + BUSY) {
                self.alive_at = now;
            }
        }
        now.since(self.alive_at)
    }
}

#[derive(Default)]
pub(super) struct Deafness {
    signs: SignsOfLife,
    inquiry: Option<Inquiry>,
}

/// The requests under way to find out why a watcher has not come back.
struct Inquiry {
    id: WatcherId,
    watched: Watched,
    began: Moment,
    finding: AbortOnDropHandle<Finding>,
}

impl Deafness {
    pub(super) fn judge(
        &mut self,
        shared: &Arc<Shared>,
        instance: &Instance,
        processor_time: impl FnOnce() -> Duration,
    ) -> Option<(Kind, String)> {
        let now = Moment::now();
        let timeout = shared.state.lock().failures.timeout(shared.ring().timing().period, now);
        let limit = (timeout * TIMEOUTS_TO_RETURN).as_secs();
        let Some(last_call) = instance.last_call(now) else {
            let cause = || format!("it has made no request in {limit} s; does it read KUBECONFIG?");
            return (now.since(instance.started).as_secs() >= limit).then(|| (Kind::NeverCalled, cause()));
        };
        let owed_since = instance.watchers.lock().awaited_since();
        let silence = self.signs.silence(owed_since, last_call, processor_time, now);
        if silence >= timeout / 2 {
            return Some((
                Kind::Frozen,
                format!("it is frozen: no sign of life for {} s", silence.as_secs()),
            ));
        }

        let mut watchers = instance.watchers.lock();
        watchers.tidy(timeout, now);
        if self.inquiry.is_none() {
            let (id, watched) = watchers.take_suspect(timeout, now)?;
            let inquiry = inquire(
                Arc::clone(shared),
                watched.clone(),
                instance.peerings.lock().keys().cloned().collect(),
            );
            let finding = AbortOnDropHandle::new(tokio::spawn(inquiry));
            self.inquiry = Some(Inquiry { id, watched, began: now, finding });
        }
        let finding = (&mut self.inquiry.as_mut()?.finding).now_or_never()?;
        let Inquiry { id, watched, .. } =
            self.inquiry.take().filter(|it| watchers.is_still_suspect(it.id, it.began))?;
        match finding.unwrap_or(Finding::Unknown) {
            Finding::Watchable => {
                let resource = &watched.0.resource;
                return Some((Kind::DeadWatcher, format!("it has not watched {resource} for {limit} s")));
            }
            Finding::Removed => watchers.forget(id),
            Finding::Unknown => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The silence that is found at the last of `looks`, in seconds after an answer became due.
    fn silence(looks: impl Iterator<Item = u64>, last_call: u64, busy_ms_a_second: u64) -> u64 {
        let (mut signs, at) = (SignsOfLife::default(), |seconds| Moment(secs(100 + seconds)));
        let found = looks.map(|now| {
            signs.silence(Some(at(0)), at(last_call.min(now)), || millis(now * busy_ms_a_second), at(now))
        });
        found.fold(0, |_, silence| silence.as_secs())
    }

    #[test]
    fn silence_counts_from_the_last_call_or_computing_or_pause_of_our_own() {
        assert_eq!(silence(0..=8, 0, 49), 8);
        assert_eq!(silence(0..=8, 5, 0), 3);
        assert_eq!(silence(0..=8, 0, 50), 0);
        assert_eq!(silence([0, 1, 7, 8].into_iter(), 0, 0), 1);
    }
}
