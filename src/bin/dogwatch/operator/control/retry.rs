//! Back-off for sessions whose reconcile keeps failing.

use std::collections::HashMap;
use std::time::Duration;

use kube::{Resource, ResourceExt};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::operator::read::make_room;

const FIRST: Duration = Duration::from_millis(500);
/// The longest delay after a refusal that needs a person, or a change in the cluster's rules.
pub const LONG_BACKOFF: Duration = Duration::from_secs(300);
/// The longest delay after a fault that passes by itself, such as an API server outage.
pub const SHORT_BACKOFF: Duration = Duration::from_secs(2);

/// Doubles each object's delay with every failure in a row.
#[derive(Debug, Default)]
pub struct Backoff {
    failures: Mutex<HashMap<String, (u32, Instant)>>,
}

impl Backoff {
    /// Counts a failure, and says how long to wait: at most `longest`.
    pub fn failed(&self, object: &impl Resource, longest: Duration) -> Duration {
        let now = Instant::now();
        let mut failures = self.failures.lock();
        // A session that neither fails again nor succeeds was deleted, or went to another replica. Its entry
        // is dropped after twice the longest delay.
        make_room(&mut failures, |(_, last)| now - *last < 2 * LONG_BACKOFF);
        let (count, last) = failures.entry(object.uid().unwrap_or_default()).or_insert((0, now));
        let delay = FIRST.saturating_mul(2_u32.saturating_pow(*count)).min(longest);
        (*count, *last) = (count.saturating_add(1), now);
        delay
    }

    pub fn succeeded(&self, object: &impl Resource) {
        if let Some(uid) = &object.meta().uid {
            self.failures.lock().remove(uid);
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    #[test]
    fn the_delay_doubles_up_to_its_cap_and_a_success_resets_it() {
        let (backoff, mut pod) = (Backoff::default(), Pod::default());
        pod.metadata.uid = Some("1".into());
        let delays: Vec<_> = (0..100).map(|_| backoff.failed(&pod, LONG_BACKOFF)).collect();
        assert_eq!(delays[..3], [FIRST, 2 * FIRST, 4 * FIRST]);
        assert_eq!(delays[99], LONG_BACKOFF);
        backoff.succeeded(&pod);
        assert_eq!(backoff.failed(&pod, LONG_BACKOFF), FIRST);
    }
}
