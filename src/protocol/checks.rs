//! Checks, and the reports by which the work tells the ring, and replicas tell each other, what fails.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::{Moment, Timing, hash_of};

/// Something that must work for a shard to be served: a feed, a write, the way to a pod, a reconcile loop.
/// It is named the same way on every replica, so one can try what another fails at.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Check {
    /// [`Check::WATCH`], [`Check::RECONCILE`], [`Check::REACH`] or the verb of a write.
    pub(crate) verb: String,
    /// As RBAC's messages spell it: `pods`, `notebooks.kubeflow.org/status`.
    pub(crate) resource: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) namespace: Option<String>,
    /// Tells two feeds of one resource apart. For a route, it is the pod's node.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) selector: String,
    /// The object of a write, since RBAC rules can name objects. For a route, it is the address.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) name: String,
}

/// A short name for a feed, the same on every replica.
pub(crate) type FeedId = u64;

impl Check {
    pub(crate) const WATCH: &str = "watch";
    pub(crate) const RECONCILE: &str = "reconcile";
    pub(crate) const REACH: &str = "reach";

    pub(crate) fn feed_id(&self) -> FeedId {
        let parts = [&*self.resource, self.namespace.as_deref().unwrap_or_default(), &self.selector];
        hash_of(&parts.join("\n"))
    }

    /// Whether it is a write or a route. Only the replica that has needed one knows of it.
    pub(crate) fn is_outgoing(&self) -> bool {
        self.verb != Self::WATCH && self.verb != Self::RECONCILE
    }

    pub(crate) fn is_route(&self) -> bool {
        self.verb == Self::REACH
    }
}

/// Why a check fails.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Cause {
    pub(crate) text: Arc<str>,
    /// A 401 or 403: certain at once, and likely to hit other feeds when they next open a watch.
    pub(crate) refused: bool,
    /// Another replica has seen an event that this one has not.
    pub(crate) witnessed: bool,
    /// It was a feed's LIST that failed, not its watch.
    pub(crate) listing: bool,
}

impl Cause {
    pub(crate) fn new(text: impl Into<Arc<str>>) -> Self {
        Self { text: text.into(), refused: false, witnessed: false, listing: false }
    }

    pub(crate) fn refusal(text: impl Into<Arc<str>>) -> Self {
        Self { refused: true, ..Self::new(text) }
    }

    pub(crate) fn while_listing(self) -> Self {
        Self { listing: true, ..self }
    }
}

/// What is known about one check on this replica.
#[derive(Clone, Debug, Default)]
pub(crate) struct Report {
    pub(crate) check: Arc<Check>,
    pub(crate) essential: bool,
    /// The shard's objects are in the cache.
    pub(crate) loaded: bool,
    /// The check worked up to here. Before its first proof, this is when it was started. While a feed has a
    /// witness, an open watch counts as working.
    pub(crate) proven_until: Moment,
    /// When the latest attempt that ended in a proof or a failure was opened.
    pub(crate) attempted: Option<Moment>,
    /// When the watch was opened that the server has accepted, unless a witness has seen more than it has brought.
    pub(crate) accepted: Option<Moment>,
    pub(crate) failure: Option<Cause>,
    /// Since when the server has kept it waiting: with a 429, in a queue, or for a new LIST.
    pub(crate) waiting_since: Option<Moment>,
    /// The latency of reads when its latest attempts were opened. They are still under way, and as
    /// slow, when the server has become quick again.
    pub(crate) latency: Duration,
}

impl Report {
    /// An essential check that has not been tried yet.
    pub(crate) fn new(check: Arc<Check>, proven_until: Moment) -> Self {
        Self { check, essential: true, loaded: true, proven_until, ..Self::default() }
    }

    pub(crate) fn is_unproven(&self, now: Moment, timing: Timing) -> bool {
        let read = self.latency.max(timing.likely_read(now));
        let timing = Timing { latency: timing.latency.with_read_of_at_least(read), ..timing };
        let limit =
            if self.waiting_since.is_some() { timing.stale_after_waiting() } else { timing.stale_after() };
        self.failure.is_some() || now.since(self.proven_until) > limit
    }

    /// Whether it works now, as shown by an attempt opened at `since` or later.
    pub(crate) fn is_proven_since(&self, since: Moment, now: Moment, timing: Timing) -> bool {
        self.loaded && self.attempted >= Some(since) && !self.is_unproven(now, timing)
    }

    pub(crate) fn fault(&self) -> Fault {
        Fault {
            check: Arc::clone(&self.check),
            essential: self.essential,
            symptom: match &self.failure {
                Some(cause) if cause.refused || cause.witnessed => Symptom::Certain,
                None if self.waiting_since.is_some() => Symptom::Waiting,
                _ => Symptom::Other,
            },
            listing: self.failure.as_ref().is_some_and(|cause| cause.listing),
            cause: self.failure.as_ref().map_or("no recent proof", |cause| &cause.text).to_owned(),
        }
    }
}

/// A failing check, as published on a Lease.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Fault {
    pub(crate) check: Arc<Check>,
    pub(crate) essential: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) listing: bool,
    pub(crate) symptom: Symptom,
    pub(crate) cause: String,
}

/// What it takes for another replica to show that it does not have a fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Symptom {
    /// A refusal, or an event that a witness has seen. A watch that is accepted and has that event is enough.
    Certain,
    /// The server keeps the feed waiting. One that it keeps waiting too has only been luckier so far.
    Waiting,
    /// A watch must end on time.
    #[default]
    #[serde(other)]
    Other,
}

impl Fault {
    /// Keeps a Lease small however many feeds fail. The score still counts them all.
    const MOST_PUBLISHED: usize = 16;

    pub(crate) fn verb(&self) -> &str {
        if self.listing { "list" } else { &self.check.verb }
    }

    /// The faults worth publishing, essential ones first. A successor can try only those, and it has no
    /// other way to learn of a write, so writes come before feeds.
    pub(crate) fn summarise<'a>(failing: impl IntoIterator<Item = &'a Report>) -> Vec<Self> {
        let mut failing: Vec<_> = failing.into_iter().collect();
        failing.sort_by_key(|report| (!report.essential, !report.check.is_outgoing(), &report.check));
        failing.dedup_by_key(|report| &report.check);
        failing.into_iter().take(Self::MOST_PUBLISHED).map(Report::fault).collect()
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        word_fault(out, self.verb(), &self.check.resource, self.check.namespace.as_deref(), &self.cause)
    }
}

/// Logs, Leases and the tools word a fault alike.
pub(crate) fn word_fault(
    out: &mut fmt::Formatter<'_>,
    verb: &str,
    resource: &str,
    namespace: Option<&str>,
    cause: &str,
) -> fmt::Result {
    let place = namespace.map(|namespace| format!(" in {namespace}")).unwrap_or_default();
    write!(out, "{verb} {resource}{place}: {cause}")
}

/// The work that one replica does not get done, as published on its member Lease.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct FailingWork {
    /// Those whose reconciles keep failing.
    pub(crate) objects: u32,
    /// One of them, and what the API server said of it. Never the reconciler's own error, which
    /// may quote the object.
    pub(crate) example: String,
    /// The age of the oldest change that is not served yet, if that is worth telling.
    #[serde(rename = "oldestWaitSeconds", skip_serializing_if = "Option::is_none")]
    pub(crate) oldest_wait: Option<u64>,
    /// A relation that has lately been ignored.
    #[serde(rename = "droppedRelation", skip_serializing_if = "Option::is_none")]
    pub(crate) dropped_relation: Option<String>,
}

impl FailingWork {
    pub(crate) fn and(self, other: Self) -> Self {
        let example = if self.objects > 0 { self.example } else { other.example };
        let oldest_wait = self.oldest_wait.max(other.oldest_wait);
        let dropped_relation = self.dropped_relation.or(other.dropped_relation);
        Self { objects: self.objects.saturating_add(other.objects), example, oldest_wait, dropped_relation }
    }
}

/// How many checks fail. Lower is better, and one essential check outweighs all auxiliary ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Score {
    pub(crate) essential: u32,
    pub(crate) auxiliary: u32,
}

impl Score {
    pub(crate) const PERFECT: Self = Self { essential: 0, auxiliary: 0 };

    pub(crate) fn of<'a>(failing: impl IntoIterator<Item = &'a Report>) -> Self {
        let mut score = Self::PERFECT;
        for report in failing {
            *if report.essential { &mut score.essential } else { &mut score.auxiliary } += 1;
        }
        score
    }
}
