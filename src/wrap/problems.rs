//! What keeps the holder's operator from its work, although its process runs and no watch is failing. A takeover
//! would not mend these, so they move nothing. They are logged and published, for the tools and an alert.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::FutureExt;
use tokio_util::task::AbortOnDropHandle;

use super::child::{Finding, inquire};
use super::instance::Instance;
use super::shared::Shared;
use super::usual::Usual;
use super::watched::Watched;
use crate::protocol::{Activity, Moment, Operator, secs};

/// The reason under which a watch is reported that the operator needs and cannot have.
pub(super) const WATCH_REFUSED: &str = "watch_refused";

pub(super) struct Problems {
    shared: Arc<Shared>,
    usual: Usual,
    /// When the run was started that is at work.
    run: Option<Moment>,
    inquiry: Option<Inquiry>,
    /// A usual watch that is absent, although its collection exists and can be listed.
    confirmed: Option<Watched>,
    reviewed: Moment,
    found: Activity,
}

/// Whether an absent watch has a reason to be absent.
struct Inquiry {
    watched: Watched,
    began: Moment,
    /// `None` once it has been taken in.
    finding: Option<AbortOnDropHandle<Finding>>,
}

impl Problems {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let (usual, run, inquiry, confirmed, reviewed, found) = Default::default();
        Self { shared, usual, run, inquiry, confirmed, reviewed, found }
    }

    /// Adds the problems and the usual watches to `operator`. `at_work` is the instance if it has a tenure, and
    /// `limit` says which of its watches the ring has no room for. The ring may step a hundred times a second, so
    /// they are looked for anew only once a second.
    pub(super) fn publish(
        &mut self,
        at_work: Option<&Instance>,
        others: &[Arc<Operator>],
        limit: Option<&str>,
        operator: &mut Operator,
        now: Moment,
    ) {
        let run = at_work.map(|instance| instance.started);
        if run != self.run || now.since(self.reviewed) >= secs(1) {
            let revision = &self.shared.options.revision;
            let has_revision = !revision.is_empty();
            let version =
                if has_revision { revision.clone() } else { self.shared.options.command_digest.clone() };
            if std::mem::replace(&mut self.run, run) != run {
                self.usual.begin_run(now);
                (self.inquiry, self.confirmed) = (None, None);
            }
            if at_work.is_none() {
                self.learn_from(others, &version, has_revision);
            }
            let problems = at_work.map(|instance| self.find(instance, limit, now)).unwrap_or_default();
            self.log_changes(&problems);
            let usual_watches = self.usual.published();
            (self.found, self.reviewed) =
                (Activity { version, usual_watches, problems, ..Activity::default() }, now);
        }
        operator.activity = self.found.clone();
    }

    /// A member that is at work knows best, and may have found that a kind is gone. Standbys repeat what they have
    /// learnt, so that it outlives that member.
    fn learn_from(&mut self, others: &[Arc<Operator>], version: &str, has_revision: bool) {
        let mut alike = others.iter().filter(|it| it.activity.version == version);
        let working = alike.clone().find(|it| !it.watches.is_empty());
        let any = || alike.find(|it| self.usual.is_empty() && !it.activity.usual_watches.is_empty());
        if let Some(other) = working.or_else(any) {
            self.usual.adopt(&other.activity.usual_watches, has_revision);
        }
    }

    fn find(&mut self, instance: &Instance, limit: Option<&str>, now: Moment) -> BTreeMap<String, String> {
        let period = self.shared.ring().timing().period;
        let watchers = instance.watchers.lock();
        let (mut watches, refused) = (watchers.relied_on(now), watchers.refusal(period, now));
        drop(watchers);
        // A watch in another shard's namespace may be left to that shard's holder.
        watches.retain(|(it, _)| instance.view.shows(it.0.namespace.as_deref().unwrap_or_default()));
        self.usual.observe(&watches, period, now);
        let problems = [
            ("errors", instance.errors.lock().report(period, now)),
            (WATCH_REFUSED, refused),
            ("watch_missing", self.missing_watch(instance, now)),
            ("watch_limit", limit.map(str::to_owned)),
        ];
        problems.into_iter().filter_map(|(reason, text)| Some((reason.to_owned(), text?))).collect()
    }

    /// An operator stops a watch on purpose when its kind or its namespace is deleted. So an absent one is reported
    /// only once the API server has been asked about that, which is repeated every lease period.
    fn missing_watch(&mut self, instance: &Instance, now: Moment) -> Option<String> {
        if let Some(Inquiry { watched, finding, .. }) = &mut self.inquiry
            && let Some(found) = finding.as_mut().and_then(FutureExt::now_or_never)
        {
            *finding = None;
            self.confirmed = matches!(found, Ok(Finding::Watchable)).then(|| watched.clone());
            if matches!(found, Ok(Finding::Removed)) {
                self.usual.forget(watched);
            }
        }
        let period = self.shared.ring().timing().period;
        let Some((watched, watches_nothing)) = self.usual.missing(period, now) else {
            (self.inquiry, self.confirmed) = (None, None);
            return None;
        };
        let is_due =
            |it: &Inquiry| it.watched != *watched || (it.finding.is_none() && now.since(it.began) >= period);
        if self.inquiry.as_ref().is_none_or(is_due) {
            let finding = Some(inquire(&self.shared, instance, watched));
            self.inquiry = Some(Inquiry { watched: watched.clone(), began: now, finding });
        }
        let resource = &self.confirmed.as_ref()?.0.resource;
        Some(match watches_nothing {
            true => format!("it watches nothing, and the ring has seen it watch {resource}"),
            false => format!("it does not watch {resource}, which the ring has seen it watch"),
        })
    }

    fn log_changes(&self, problems: &BTreeMap<String, String>) {
        for (reason, cause) in
            problems.iter().filter(|(reason, _)| !self.found.problems.contains_key(*reason))
        {
            tracing::warn!(reason, cause, "the operator has a problem");
        }
        for reason in self.found.problems.keys().filter(|reason| !problems.contains_key(*reason)) {
            tracing::info!(reason, "a problem of the operator is over");
        }
    }
}
