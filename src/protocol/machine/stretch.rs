//! A Lease that lasts longer than its proof earns: because the API server is slow for everyone, or
//! to cover a write that takes long.

use std::time::Duration;

use super::view::RingView;
use crate::protocol::{Moment, Timing, whole_seconds};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stretch {
    /// Writes may rely on this end, so no renewal brings it forward.
    pub(super) until: Moment,
    /// This replica is slow alone, but no quicker one wanted the shard.
    pub(super) is_tolerated: bool,
}

impl Stretch {
    /// The duration of a Lease written now. It is stretched only if `is_proven`, and past L only as
    /// far as the member Lease has announced.
    pub(super) fn duration(
        &mut self,
        view: &RingView<'_>,
        proof: Moment,
        is_proven: bool,
        cover: Option<Duration>,
        announced_until: Moment,
    ) -> Duration {
        let RingView { now, timing, pace, .. } = *view;
        let slow_alone_since = pace.slow_alone_since.filter(|_| !self.is_tolerated);
        if is_proven && slow_alone_since.is_none() {
            let latency = if self.is_tolerated { timing.latency } else { pace.shared };
            let covering = cover.map_or(Duration::ZERO, |span| timing.covering(span));
            let wanted = Timing { latency, ..timing }.stretch().max(covering);
            // Rounded down, since the duration is rounded up.
            let allowed = Duration::from_secs(announced_until.since(now).max(timing.period).as_secs());
            self.until = self.until.max(now + wanted.min(allowed));
        }
        let proof = slow_alone_since.map_or(proof, |since| proof.min(since));
        timing.earned(proof, now).max(whole_seconds(self.until.since(now)))
    }
}
