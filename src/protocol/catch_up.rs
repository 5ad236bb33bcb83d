//! When a successor has seen everything that earlier holders wrote. Its caches were filled while they were still
//! writing, and a reconcile on an older view would do their work again.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::{Check, Moment, Revision, millis, secs};

/// A [`CatchUp`] on a Lease, with ages in place of times.
pub(crate) type LastWrites = BTreeMap<String, LastWrite>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct LastWrite {
    revision: Revision,
    age_ms: u64,
    unknown_age_ms: u64,
}

/// Stands for every resource.
const ANY: &str = "";

/// A Lease names the last writes to at most this many resources.
const MOST_NAMED: usize = 64;

/// A feed that has worked for this long without bringing a write is not going to.
const OVERDUE_AFTER: Duration = secs(2);

/// The last writes to each resource.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CatchUp(BTreeMap<String, Written>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Written {
    /// The newest that is known, and by when it was stored.
    revision: Revision,
    at: Moment,
    /// By when the last write was stored whose revision is not known, as that of a delete is not.
    unknown_at: Moment,
}

impl CatchUp {
    /// Takes in a write that was stored by `at`. Its `revision` is zero if that is not known.
    pub(crate) fn note(&mut self, resource: &str, revision: Revision, at: Moment) {
        let has_room = self.0.len() < MOST_NAMED || self.0.contains_key(resource);
        let (resource, revision) = if has_room { (resource, revision) } else { (ANY, 0) };
        let last = self.0.entry(resource.to_owned()).or_default();
        match revision {
            0 => last.unknown_at = last.unknown_at.max(at),
            _ => (last.revision, last.at) = (last.revision.max(revision), last.at.max(at)),
        }
    }

    /// Takes in that anything may have been written until then.
    pub(crate) fn note_unknown(&mut self, until: Moment) {
        self.note(ANY, 0, until);
    }

    pub(crate) fn told(&self, now: Moment) -> LastWrites {
        let age = |at: Moment| now.since(at).as_millis() as u64;
        let last = |it: &Written| LastWrite {
            revision: it.revision,
            age_ms: age(it.at),
            unknown_age_ms: age(it.unknown_at),
        };
        self.0.iter().map(|(resource, written)| (resource.clone(), last(written))).collect()
    }

    pub(crate) fn hear(&mut self, told: &LastWrites, now: Moment) {
        for (resource, last) in told {
            // The teller's clock may run faster than ours, which makes an age too long.
            let at = |age_ms: u64| now - millis(age_ms - age_ms / 20);
            self.note(resource, last.revision, at(last.age_ms));
            self.note(resource, 0, at(last.unknown_age_ms));
        }
    }

    fn written_to(&self, feed: &Check) -> Written {
        let [own, any] = [&*feed.resource, ANY].map(|it| self.0.get(it).copied().unwrap_or_default());
        Written { unknown_at: own.unknown_at.max(any.unknown_at), ..own }
    }

    /// No write to the feed's resource landed after this.
    pub(crate) fn writes_end(&self, feed: &Check) -> Moment {
        let written = self.written_to(feed);
        written.at.max(written.unknown_at)
    }

    /// Whether a feed that is proven until `proven_until`, and has come to `revision`, has it all. A feed that
    /// selects may never hear of a write to its resource, so for such a feed a proof past the write is enough.
    pub(crate) fn is_met(&self, feed: &Check, proven_until: Moment, revision: Revision) -> bool {
        let (written, selects) =
            (self.written_to(feed), !feed.selector.is_empty() || feed.namespace.is_some());
        proven_until >= written.unknown_at
            && (written.revision <= revision || (selects && proven_until >= written.at))
    }

    /// A feed that is proven until then and has not met this should list the shard again. An API server's watch
    /// cache can fall behind, and its watches still end on time.
    pub(crate) fn overdue_at(&self, feed: &Check) -> Moment {
        self.writes_end(feed) + OVERDUE_AFTER
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feed(resource: &str, selector: &str) -> Check {
        Check { resource: resource.into(), selector: selector.into(), ..Check::default() }
    }

    fn at(seconds: u64) -> Moment {
        Moment(secs(seconds))
    }

    #[test]
    fn a_named_write_must_arrive_and_any_other_needs_a_proof_past_it() {
        let (mut holder, mut catch_up) = (CatchUp::default(), CatchUp::default());
        for (resource, revision) in [("services", 70), ("services", 69), ("pods", 60), ("pods", 0)] {
            holder.note(resource, revision, at(5000));
        }
        catch_up.note_unknown(at(90));
        catch_up.hear(&holder.told(at(5000)), at(100));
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
    }

    #[test]
    fn a_write_that_cannot_be_named_counts_for_every_resource() {
        let mut catch_up = CatchUp::default();
        (0..100).for_each(|number| catch_up.note(&format!("kind-{number}"), 7, at(number)));
        assert_eq!(catch_up.told(at(100)).len(), MOST_NAMED + 1);
        assert_eq!([98, 99].map(|until| catch_up.is_met(&feed("kind-99", ""), at(until), 7)), [false, true]);
    }
}
