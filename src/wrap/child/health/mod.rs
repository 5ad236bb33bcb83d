//! The operator's own startup, liveness and readiness probes. The kubelet cannot run them, since they would fail
//! on a standby that runs no operator, and on one that is suspended. So `wrap` does, by the kubelet's rules.

mod action;

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;

pub(super) use self::action::Target;
use crate::protocol::{Moment, millis};
use crate::wrap::container_probe::{ContainerProbe, Probes};
use crate::wrap::instance::Instance;

/// Until its first success a probe is repeated at least this often, because a takeover may wait for that.
const EAGERLY: Duration = millis(500);

impl Probes {
    /// Keeps the instance's condition up to date, and returns why the operator must be restarted, if it ever must.
    pub(in crate::wrap::child) async fn watch_over(self, instance: Arc<Instance>, target: Target) -> String {
        let prober = |probe| Prober { probe, instance: &instance, target: &target, due: None };
        if let Some(Err(problem)) = OptionFuture::from(self.startup.map(|it| prober(it).start())).await {
            return format!("its startup probe has failed: {problem}");
        }
        let untried = self.readiness.as_ref().map(|_| "its readiness probe has not passed yet".into());
        instance.condition.lock().end_startup(untried);
        let liveness = OptionFuture::from(self.liveness.map(|it| async move { prober(it).fails().await }));
        let readiness = OptionFuture::from(self.readiness.map(|it| prober(it).tell_readiness()));
        tokio::select! {
            Some(problem) = liveness => format!("its liveness probe has failed: {problem}"),
            Some(never) = readiness => match never {},
            else => std::future::pending().await,
        }
    }
}

struct Prober<'a> {
    probe: ContainerProbe,
    instance: &'a Instance,
    target: &'a Target,
    /// `None` before the first try.
    due: Option<Moment>,
}

impl Prober<'_> {
    /// Tries when that is next due, and makes the next try due a `period` later. A suspended operator cannot
    /// answer, so it is asked only after it has been resumed.
    async fn next(&mut self, period: Duration) -> Result<(), String> {
        let is_suspended = || self.instance.condition.lock().is_suspended;
        loop {
            self.due.unwrap_or(self.instance.started + self.probe.initial_delay).reached().await;
            self.due = Some(Moment::now() + period);
            if !is_suspended() {
                let result = self.probe.action.run(self.target, self.probe.timeout).await;
                if !is_suspended() {
                    return result;
                }
            }
        }
    }

    /// The operator has as long as the kubelet would give it: a period for each failure.
    async fn start(mut self) -> Result<(), String> {
        let mut left = self.probe.period.saturating_mul(self.probe.failures);
        let mut result = self.next(EAGERLY).await;
        while result.is_err() && !left.is_zero() {
            let before = Moment::now();
            result = self.next(EAGERLY).await;
            // A try that took longer than it can has spanned a suspension, which does not count.
            left = left.saturating_sub(Moment::now().since(before).min(self.probe.timeout));
        }
        result
    }

    /// Returns the last of enough failures in a row.
    async fn fails(&mut self) -> String {
        let mut in_a_row = 0;
        loop {
            match self.next(self.probe.period).await {
                Ok(()) => in_a_row = 0,
                Err(problem) if in_a_row + 1 >= self.probe.failures => return problem,
                Err(_) => in_a_row += 1,
            }
        }
    }

    async fn tell_readiness(mut self) -> std::convert::Infallible {
        let mut has_passed = false;
        loop {
            let mut in_a_row = 0;
            while in_a_row < self.probe.successes {
                let is_eager = !has_passed && self.probe.successes == 1;
                let result = self.next(if is_eager { EAGERLY } else { self.probe.period }).await;
                in_a_row = if result.is_ok() { in_a_row + 1 } else { 0 };
                if let Err(problem) = result {
                    self.instance.condition.lock().unready =
                        Some(format!("its readiness probe fails: {problem}"));
                }
            }
            (has_passed, self.instance.condition.lock().unready) = (true, None);
            let problem = self.fails().await;
            self.instance.condition.lock().unready = Some(format!("its readiness probe fails: {problem}"));
        }
    }
}
