//! Whether the pod is ready, as far as its operator goes. Pure.

use std::time::Duration;

use super::shared::{State, WrapOptions};
use crate::protocol::{Moment, secs};

/// In an outage every watch fails at once, and the peers' last word was that theirs work. After this long a replica
/// has either heard them again, or knows that it cannot.
const STALE_AFTER: Duration = secs(5);

/// `is_wanted` is whether the operator should be running here, as it does on a warm standby. `is_in_touch` is
/// whether what is known of the peers is fresh.
pub(super) fn objection(
    state: &State,
    options: &WrapOptions,
    is_wanted: bool,
    is_in_touch: bool,
    now: Moment,
) -> Option<String> {
    let running = state.instance.as_ref().filter(|it| !it.ending.is_cancelled()).map(|it| it.condition());
    let calls = &state.calls;
    let is_stale = state.stale_since.is_some_and(|since| now.since(since) >= STALE_AFTER);
    // If no other revision has run, there is none to protect, and calls would fail for as long as this one is vetted.
    let has_begun = state.instance.as_ref().is_some_and(|it| {
        it.last_call(now).is_some() || running.as_ref().is_some_and(|it| !it.open.is_empty())
    });
    let needs_vetting = !has_begun || !is_in_touch || state.rollout.is_on_trial();
    state.rollout.objection().filter(|_| needs_vetting).or_else(|| {
        match running.filter(|it| it.finish_by.is_none()) {
            Some(condition) if condition.is_suspended => Some("it is suspended".into()),
            // Its webhooks would judge by a stale cache. If every replica's is stale, that is better than no answer.
            Some(_) if is_stale && is_in_touch && state.peers.iter().any(|it| it.experience.is_current) => {
                Some("its watches fail, and another replica's do not".into())
            }
            Some(condition) => condition.objection,
            None if is_wanted && (options.runs_on_standbys || calls.ports.is_empty()) => {
                Some("it is not running".into())
            }
            None if calls.ports.is_empty() => None,
            None if now >= calls.awaited_until => Some("it takes calls on no replica".into()),
            None if calls.has_reached || state.listeners().is_empty() => None,
            None => Some("calls cannot be passed on to the holder; does a NetworkPolicy forbid that?".into()),
        }
    })
}
