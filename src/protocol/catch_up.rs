//! When a successor has seen everything that a shard's earlier holders wrote. Its caches were filled
//! while they were still writing, and a reconcile on an older view would do their work again.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::{Check, Moment, secs};

/// What a holder has lately written, by resource.
pub(crate) type LastWrites = BTreeMap<String, LastWrite>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LastWrite {
    /// The newest that is known; zero if none is.
    pub(crate) revision: u64,
    /// There was also a write whose revision is not known, as that of a delete is not.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) unknown: bool,
}

/// How far back [`LastWrites`] go. This is part of the stored format.
pub(crate) const LATELY: Duration = secs(10);

/// A feed that has worked for this long without bringing a write is not going to.
const OVERDUE_AFTER: Duration = secs(2);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CatchUp {
    /// No write of theirs lands after this.
    pub(crate) writes_end: Moment,
    /// `last_writes` say nothing of what was written before this.
    pub(crate) unnamed_until: Moment,
    pub(crate) last_writes: LastWrites,
}

impl CatchUp {
    /// For a holder that has not said what it wrote.
    pub(crate) fn until(writes_end: Moment) -> Self {
        Self { writes_end, unnamed_until: writes_end, last_writes: LastWrites::new() }
    }

    /// Whether a feed that is proven until `proven_until`, and has come to `revision`, has it all.
    pub(crate) fn is_met(&self, feed: &Check, proven_until: Moment, revision: u64) -> bool {
        let (written, is_proven_past) = (self.written_to(feed), proven_until >= self.writes_end);
        let has_known = written.revision <= revision || (!hears_all(feed) && is_proven_past);
        has_known && (!written.unknown || is_proven_past) && proven_until >= self.unnamed_until
    }

    fn written_to(&self, feed: &Check) -> LastWrite {
        self.last_writes.get(&feed.resource).copied().unwrap_or_default()
    }

    /// Whether it may take a proof, and not only events, to meet this.
    pub(crate) fn needs_proof(&self, feed: &Check, proven_until: Moment) -> bool {
        let sure_to_come = if hears_all(feed) { self.written_to(feed).revision } else { 0 };
        !self.is_met(feed, proven_until, sure_to_come)
    }

    /// Whether a feed that has not met this should list the shard again. An API server's watch cache
    /// can fall behind, and its watches still end on time.
    pub(crate) fn is_overdue(&self, proven_until: Moment) -> bool {
        proven_until >= self.writes_end + OVERDUE_AFTER
    }
}

/// A feed that selects may never hear of a write to its resource.
fn hears_all(feed: &Check) -> bool {
    feed.selector.is_empty() && feed.namespace.is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feed(resource: &str, selector: &str) -> Check {
        Check { resource: resource.into(), selector: selector.into(), ..Check::default() }
    }

    #[test]
    fn a_named_write_must_arrive_and_any_other_needs_a_proof_past_it() {
        let at = |seconds| Moment(secs(seconds));
        let last_writes = [("services", 70, false), ("pods", 60, true)]
            .map(|(resource, revision, unknown)| (resource.into(), LastWrite { revision, unknown }))
            .into();
        let catch_up = CatchUp { writes_end: at(100), unnamed_until: at(90), last_writes };
        for (feed, proven_until, revision, is_met) in [
            (feed("services", ""), 97, 70, true),
            (feed("services", ""), 101, 69, false),
            (feed("services", ""), 89, 70, false),
            (feed("services", "app"), 97, 70, true),
            (feed("services", "app"), 99, 69, false),
            (feed("services", "app"), 100, 69, true),
            (feed("pods", ""), 99, 9000, false),
            (feed("pods", ""), 100, 59, false),
            (feed("pods", ""), 100, 60, true),
            (feed("secrets", ""), 90, 1, true),
            (feed("secrets", ""), 89, 9000, false),
        ] {
            assert_eq!(catch_up.is_met(&feed, at(proven_until), revision), is_met, "{feed:?} {proven_until}");
        }
        let feeds = [feed("services", ""), feed("services", "app"), feed("pods", ""), feed("secrets", "")];
        assert_eq!(feeds.map(|feed| catch_up.needs_proof(&feed, at(97))), [false, true, true, false]);
    }
}
