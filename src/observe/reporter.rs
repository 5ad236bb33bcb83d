//! Turns the machine's notes into log lines, metrics and the text of Events.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use super::metrics::{Metrics, UNLABELLED};
use super::slowness::Slowness;
use crate::objects::event::Notice;
use crate::protocol::{Fault, Moment, Move, Note, Reason, Timing, identity_of};

pub(crate) struct Reporter {
    metrics: Arc<Metrics>,
    ring: String,
    identity: String,
    lease_namespace: String,
    /// For each kind of Lease request, so that a lasting fault is said once.
    said: BTreeMap<&'static str, LastSaid>,
    /// Since when the API server has been slow, and whether that has been said.
    slow: Option<(Moment, bool)>,
    has_joined: bool,
}

#[derive(Default)]
struct LastSaid {
    is_failing: bool,
    at: Moment,
}

impl LastSaid {
    /// Whether an answer is news. Requests overlap, and one that was sent before the last news
    /// tells of the time before it.
    fn update(&mut self, has_failed: bool, sent: Moment, now: Moment) -> bool {
        let is_news = has_failed != self.is_failing && sent >= self.at;
        if is_news {
            *self = Self { is_failing: has_failed, at: now };
        }
        is_news
    }
}

impl Reporter {
    pub(crate) fn new(
        metrics: Arc<Metrics>,
        ring: String,
        identity: String,
        lease_namespace: String,
    ) -> Self {
        Reason::ALL.iter().for_each(|reason| _ = metrics.handovers.with_label_values(&[reason.as_str()]));
        ["not_owner", "rbac"]
            .iter()
            .for_each(|reason| _ = metrics.refused_writes.with_label_values(&[reason]));
        metrics.takeover_time.with_label_values(UNLABELLED);
        Self {
            metrics,
            ring,
            identity,
            lease_namespace,
            said: BTreeMap::new(),
            slow: None,
            has_joined: false,
        }
    }

    /// `action` is "read" or "write".
    pub(crate) fn lease_request(&mut self, action: &'static str, sent: Moment, error: Option<impl Display>) {
        if !self.said.entry(action).or_default().update(error.is_some(), sent, Moment::now()) {
            return;
        }
        let namespace = &self.lease_namespace;
        match error {
            Some(error) => tracing::warn!(namespace, %error, "cannot {action} Leases; retrying"),
            None => tracing::info!(namespace, "can {action} Leases again"),
        }
    }

    /// Says when the API server has been slow for a lease period, and so slow that takeovers take
    /// longer, and when that is over.
    pub(crate) fn slowness(&mut self, slowness: Option<Timing>, now: Moment) {
        let Some(timing) = slowness else {
            if let Some((_, true)) = self.slow.take() {
                tracing::info!("the API server is quick again");
            }
            return;
        };
        let (since, is_said) = self.slow.get_or_insert((now, false));
        let is_stretched = timing.period_in_force() > timing.period;
        if is_stretched && now.since(*since) > timing.period && !std::mem::replace(is_said, true) {
            tracing::warn!("{}", Slowness::of(timing));
        }
    }

    /// `post` gets what is worth an Event about the ring.
    pub(crate) fn report(&mut self, note: &Note, post: impl Fn(Notice)) {
        let (metrics, me) = (&self.metrics, &self.identity);
        match note {
            &Note::Troubled { shard, ref faults } => {
                tracing::warn!(shard, faults = summary(faults), "shard unproven")
            }
            &Note::Quarantined { shard, ref faults } => {
                let faults = summary(faults);
                tracing::warn!(
                    shard,
                    faults,
                    "no replica does better: keeping the shard and serving what works"
                );
                let message = format!("{me} keeps shard {shard}, since no replica does better: {faults}");
                post(Notice::warning("Quarantined", message));
            }
            &Note::Recovered { shard } => tracing::info!(shard, "shard proven again"),
            &Note::Released { shard, ref to, cause: Move { reason, ref detail, .. } } => {
                let (to, detail) = (to.as_deref().map(identity_of), Some(detail).filter(|it| !it.is_empty()));
                tracing::info!(shard, to, reason = reason.as_str(), detail, "released shard");
            }
            &Note::Acquired { shard, cause: Move { ref from, reason, ref detail, .. }, took, .. } => {
                let detail = Some(detail).filter(|it| !it.is_empty());
                let lasted = format!("{took:.1?}");
                tracing::info!(
                    shard,
                    from,
                    reason = reason.as_str(),
                    detail,
                    took = lasted,
                    "acquired shard"
                );
                metrics.handovers.with_label_values(&[reason.as_str()]).inc();
                if let Some(from) = from {
                    metrics.takeover_time.with_label_values(UNLABELLED).observe(took.as_secs_f64());
                    let detail = detail.map(|it| format!(": {it}")).unwrap_or_default();
                    let message =
                        format!("{me} took shard {shard} from {from} ({}{detail})", reason.as_str());
                    let is_warning = matches!(reason, Reason::Fault | Reason::Expired);
                    post(Notice { is_warning, ..Notice::normal("HandedOver", message) });
                }
            }
            &Note::Lost { shard, ref to } => {
                tracing::warn!(shard, to = to.as_deref().map(identity_of), "lost shard")
            }
            Note::OnProbation { faults, proof_needed } => {
                let faults = (!faults.is_empty()).then(|| summary(faults));
                tracing::warn!(
                    faults,
                    "this replica takes no share until it has worked for {proof_needed:?}"
                );
            }
            Note::Eligible => tracing::info!("this replica takes a share again"),
            &Note::Counted { shards, asked_for } => {
                match std::mem::replace(&mut self.has_joined, true) {
                    false => tracing::info!(ring = self.ring, identity = me, shards, "joined the ring"),
                    true => tracing::info!(shards, "the shard count has changed"),
                }
                if asked_for.is_some_and(|asked| asked != shards) {
                    tracing::info!(
                        shards,
                        asked_for,
                        "the ring keeps its shard count until every replica asks for the same"
                    );
                }
            }
            Note::MapUnreadable => {
                tracing::warn!(
                    "the ring's config Lease is missing or unreadable: waiting one lease period for it"
                )
            }
            Note::OtherFormat(1) => tracing::info!(
                "replicas of an earlier release are in the ring: they serve until they are gone"
            ),
            Note::OtherFormat(format) => {
                tracing::warn!(
                    format,
                    "the ring's Leases have a newer format than this release knows: waiting"
                )
            }
            Note::DuplicateIdentity { member } => {
                tracing::warn!(identity = me, member, "another running replica has this identity")
            }
            Note::Restored => {
                tracing::warn!("etcd seems to have been restored: listing everything again")
            }
            Note::OutageEnded
            | Note::Silence
            | Note::Warming { .. }
            | Note::Warm { .. }
            | Note::Abandoned { .. }
            | Note::Yielding { .. }
            | Note::Acquiring { .. } => {
                tracing::debug!(?note, "hand-over step");
            }
        }
    }
}

fn summary(faults: &[Fault]) -> String {
    let mut parts: Vec<_> = faults.iter().take(3).map(Fault::to_string).collect();
    parts.extend((faults.len() > 3).then(|| "and more".to_owned()));
    parts.join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::millis;

    #[test]
    fn a_late_answer_neither_ends_a_fault_nor_starts_one() {
        let mut said = LastSaid::default();
        for (has_failed, sent, answered, is_news) in [
            (false, 0, 10, false),
            (true, 105, 110, true),
            (false, 100, 150, false),
            (true, 500, 510, false),
            (false, 1000, 1010, true),
            (true, 600, 2600, false),
            (true, 3000, 3010, true),
        ] {
            let found = said.update(has_failed, Moment(millis(sent)), Moment(millis(answered)));
            assert_eq!(found, is_news, "the request sent at {sent} ms");
        }
    }
}
