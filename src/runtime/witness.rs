//! Where the feeds say which events they have seen, and hear which ones the other replicas have.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::protocol::{FeedId, Moment, Sighting, Testimony, millis, secs};

/// A Lease names the last events of this many feeds. In listed scope a node's drain can touch more between two beats,
/// and the one that the holder has missed may be the first. So a whole burst is named, up to 32 KiB of it.
const USUALLY_NAMED: usize = 32;
const MOST_NAMED: usize = 1000;
const BURST: Duration = secs(2);

/// In a flood of events the ring is woken this often.
pub(crate) const GATHER_EVENTS: Duration = millis(200);

#[derive(Default)]
pub(crate) struct Witness {
    /// The last event of each feed, and when the ring was last woken for one.
    seen: Mutex<(HashMap<FeedId, Sighting>, Moment)>,
    pub(crate) testimony: watch::Sender<Arc<Testimony>>,
}

impl Witness {
    /// Returns whether to wake the ring.
    pub(crate) fn saw(&self, sighting: Sighting) -> bool {
        let (seen, woken_at) = &mut *self.seen.lock();
        seen.insert(sighting.feed, sighting);
        let is_due = sighting.is_urgent && sighting.at >= *woken_at + GATHER_EVENTS;
        *woken_at = if is_due { sighting.at } else { *woken_at };
        is_due
    }

    /// The latest of the events since `since`. Older ones are forgotten.
    pub(crate) fn sightings(&self, since: Moment) -> Vec<Sighting> {
        let (seen, _) = &mut *self.seen.lock();
        seen.retain(|_, sighting| sighting.at >= since);
        let mut latest: Vec<_> = seen.values().copied().collect();
        latest.sort_unstable_by_key(|sighting| Reverse(sighting.at));
        let burst = latest.partition_point(|it| latest[0].at.since(it.at) <= BURST);
        latest.truncate(burst.clamp(USUALLY_NAMED, MOST_NAMED));
        latest
    }

    pub(crate) fn publish(&self, testimony: Testimony) {
        if **self.testimony.borrow() != testimony {
            self.testimony.send_replace(Arc::new(testimony));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_named_whole_and_then_gives_way() {
        let witness = Witness::default();
        let named_after = |feed, at| {
            witness.saw(Sighting { feed, only: None, revision: 1, at: Moment(at), is_urgent: true });
            witness.sightings(Moment::default()).len()
        };
        assert_eq!((0..100).map(|feed| named_after(feed, millis(feed))).max(), Some(100));
        assert_eq!(named_after(0, secs(5)), USUALLY_NAMED);
    }
}
