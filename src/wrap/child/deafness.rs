//! Whether an operator whose process lives has stopped listening.

use std::collections::BTreeMap;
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

pub(super) struct Deafness {
    /// When the operator was started, or resumed.
    began: Moment,
    signs: SignsOfLife,
    inquiry: Option<Inquiry>,
    /// The watchers for whose absence no reason was found, each with its resource and the time of that inquiry.
    missed: BTreeMap<WatcherId, (String, Moment)>,
}

/// A sign that the operator hangs. It may as well be starting slowly, or be in a handler that blocks.
pub(super) struct Suspicion {
    pub(super) kind: Kind,
    pub(super) sign: String,
    pub(super) lasted: Duration,
}

/// The requests under way to find out why a watcher has not come back.
struct Inquiry {
    id: WatcherId,
    watched: Watched,
    began: Moment,
    finding: AbortOnDropHandle<Finding>,
}

impl Deafness {
    pub(super) fn new(began: Moment) -> Self {
        Self { began, signs: SignsOfLife::default(), inquiry: None, missed: BTreeMap::new() }
    }

    pub(super) fn judge(
        &mut self,
        shared: &Arc<Shared>,
        instance: &Instance,
        processor_time: impl FnOnce() -> Duration,
    ) -> Option<Suspicion> {
        let (now, period) = (Moment::now(), shared.ring().timing().period);
        let running_for = now.since(self.began);
        let suspect = |kind, sign: &str, lasted: Duration| Suspicion {
            kind,
            sign: sign.to_owned(),
            lasted: lasted.min(running_for),
        };
        let Some(last_call) = instance.last_call(now) else {
            return (running_for >= period * 4 / 5).then(|| {
                suspect(Kind::NeverCalled, "it has made no request through KUBECONFIG", running_for)
            });
        };
        let owed_since = instance.watchers.lock().awaited_since();
        let silence = self.signs.silence(owed_since, last_call, processor_time, now);
        if silence >= period / 2 {
            return Some(suspect(Kind::Frozen, "it is frozen: no sign of life", silence));
        }

        self.look_for_dead_watchers(shared, instance, period, now);
        let (resource, found) = self.missed.values().min_by_key(|(_, found)| *found)?;
        let lasted = period * TIMEOUTS_TO_RETURN + now.since(*found);
        Some(suspect(Kind::DeadWatcher, &format!("it has not watched {resource}"), lasted))
    }

    fn look_for_dead_watchers(
        &mut self,
        shared: &Arc<Shared>,
        instance: &Instance,
        period: Duration,
        now: Moment,
    ) {
        let mut watchers = instance.watchers.lock();
        watchers.tidy(period, now);
        self.missed.retain(|&id, (_, found)| watchers.is_still_suspect(id, *found));
        if self.inquiry.is_none()
            && let Some((id, watched)) = watchers.take_suspect(period, now)
        {
            let finding = inquire(shared, instance, &watched);
            self.inquiry = Some(Inquiry { id, watched, began: now, finding });
        }
        let finding = self.inquiry.as_mut().and_then(|it| (&mut it.finding).now_or_never());
        let Some(finding) = finding else { return };
        let inquiry = self.inquiry.take().filter(|it| watchers.is_still_suspect(it.id, it.began));
        let Some(Inquiry { id, watched, began, .. }) = inquiry else { return };
        match finding.unwrap_or(Finding::Unknown) {
            Finding::Watchable => _ = self.missed.entry(id).or_insert((watched.0.resource.clone(), began)),
            Finding::Removed => watchers.forget(id),
            Finding::Unknown => _ = self.missed.remove(&id),
        }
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
