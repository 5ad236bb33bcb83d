//! What the admin routes show of controllers and their feeds.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Controller;
use crate::feed::WatchedKind;
use crate::observe::{Metrics, WorkStatus};
use crate::protocol::{Extent, Fault, Moment, Timing};

pub(super) struct ControllersStatus {
    pub(super) controllers: Vec<Arc<Controller>>,
    pub(super) kinds: Vec<Arc<WatchedKind>>,
}

impl WorkStatus for ControllersStatus {
    /// Work has stopped if every controller is paused in every namespace that is being watched.
    fn total_stoppage(&self, now: Moment, timing: Timing) -> Option<Fault> {
        let mut example = None;
        for controller in self.controllers.iter().filter(|controller| controller.is_active()) {
            let feeds: Vec<_> = controller.essential_kinds().flat_map(|kind| kind.running_feeds()).collect();
            let reports = feeds.iter().map(|feed| feed.report(None, now));
            let failing: Vec<_> = reports.filter(|it| it.is_unproven(now, timing)).collect();
            let paused: BTreeSet<_> = failing.iter().map(|report| &report.check.namespace).collect();
            let pauses_all = |kind: &Arc<WatchedKind>| {
                (controller.spec.is_unsharded() || kind.extent() == Extent::Everywhere)
                    && kind.running_feeds().iter().any(|feed| feed.report(None, now).is_unproven(now, timing))
            };
            let has_work =
                feeds.is_empty() || feeds.iter().any(|feed| !paused.contains(&feed.check.namespace));
            if has_work && !controller.essential_kinds().any(pauses_all) {
                return None;
            }
            example = example.or(Fault::summarise(&failing).into_iter().next());
        }
        example
    }

    fn update_gauges(&self, metrics: &Metrics, now: Moment) {
        for resource in self.kinds.iter().map(|kind| &kind.resource) {
            let alike = self.kinds.iter().filter(|kind| kind.resource == *resource);
            let feeds = alike.flat_map(|kind| kind.running_feeds());
            match feeds.map(|feed| feed.report(None, now).proven_until).min() {
                Some(oldest) => {
                    metrics.proof_age.with_label_values(&[resource]).set(now.since(oldest).as_secs_f64())
                }
                None => _ = metrics.proof_age.remove_label_values(&[resource]),
            }
        }
        for controller in &self.controllers {
            let (name, failing) = (controller.name(), controller.failing().objects);
            let queue = controller.queue.lock();
            let ages: Vec<_> = queue.running_since().map(|since| now.since(since).as_secs_f64()).collect();
            metrics.failing.with_label_values(&[name]).set(failing.into());
            metrics.queue_depth.with_label_values(&[name; 2]).set(queue.depth() as f64);
            metrics.active_workers.with_label_values(&[name]).set(ages.len() as f64);
            metrics
                .unfinished_work
                .with_label_values(&[name; 2])
                .set(ages.iter().fold(0.0, |sum, age| sum + age));
            metrics.longest_work.with_label_values(&[name; 2]).set(ages.iter().copied().fold(0.0, f64::max));
        }
    }
}
