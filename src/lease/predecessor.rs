//! Taking over from a single-leader operator: wait until its Lease is free, then keep it.
//!
//! The ring holds that Lease under one name, and whichever replica finds it due renews it.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use super::api::{Leases, Refusal};
use super::format;
use crate::protocol::{Moment, Version, secs};

/// Long enough to outlast an outage of the whole ring.
const HELD_FOR_SECONDS: i32 = 300;
const RENEW_EVERY: Duration = secs(15);

/// The ring may be unable to read or renew the Lease while its own Leases work. The predecessor would then
/// lead again once this one has run out. So the ring stops this long after the last renewal that it knows of,
/// which leaves the rest of the Lease's time for its writes to end.
const WORK_FOR: Duration = secs(120);

/// Some election libraries write without comparing, so a Lease just taken can still be overwritten
/// by a candidate that read it a moment earlier.
const SETTLE: Duration = secs(2);

const UNSTATED_DURATION: Duration = secs(60);

/// What has been seen of the Lease. Pure.
#[derive(Default)]
struct History {
    ring_holder: String,
    /// The present version, and when it was first seen.
    seen: Option<(Version, Moment)>,
    ours_since: Option<Moment>,
    /// The `renewTime` that the last read found, and when that read was sent.
    last_read: Option<(Option<MicroTime>, Moment)>,
    /// The ring has renewed the Lease at this time or later.
    renewed_after: Option<Moment>,
}

impl History {
    /// Takes in what a read that was sent at `sent` has found. Returns whether to write the Lease.
    fn observe(&mut self, lease: Option<&Lease>, sent: Moment, now: Moment) -> bool {
        let version = lease.map(format::version);
        if version.as_ref() != self.seen.as_ref().map(|(version, _)| version) {
            self.seen = version.map(|version| (version, now));
        }
        let unchanged_for = self.seen.as_ref().map_or(Duration::ZERO, |&(_, since)| now.since(since));
        let renew_time = lease.and_then(|lease| lease.spec.as_ref()?.renew_time.clone());
        let earlier = self.last_read.replace((renew_time.clone(), sent));
        match lease.and_then(format::holder) {
            None => true,
            Some(holder) if holder == self.ring_holder => {
                self.ours_since.get_or_insert(now);
                // Another replica has renewed it since our last read. Its clock is not ours, so that read dates it.
                let renewed_after = earlier.filter(|(time, _)| *time != renew_time).map(|(_, read)| read);
                self.renewed_after = self.renewed_after.max(renewed_after);
                // A replica that has just started cannot know how old the last renewal is, so it makes one.
                self.renewed_after.is_none_or(|renewed| now.since(renewed) >= RENEW_EVERY)
            }
            Some(_) => {
                (self.ours_since, self.renewed_after) = (None, None);
                unchanged_for >= lease.and_then(format::duration).unwrap_or(UNSTATED_DURATION)
            }
        }
    }

    /// Until when the ring may work, unless more becomes known.
    fn may_work_until(&self, now: Moment) -> Moment {
        let is_settled = self.ours_since.is_some_and(|since| now.since(since) >= SETTLE);
        self.renewed_after.filter(|_| is_settled).map_or(Moment::default(), |renewed| renewed + WORK_FOR)
    }
}

/// Keeps the Lease `name` for ever, and tells `allow` after each read until when the ring may work.
pub(crate) async fn keep(
    leases: Leases,
    name: String,
    ring_holder: String,
    deadline: impl Fn() -> Moment,
    allow: impl Fn(Moment),
) {
    let mut history = History { ring_holder, ..History::default() };
    let mut last_said = None;
    loop {
        let state = tend(&leases, &name, &mut history, &deadline, &allow).await.map_err(|it| it.to_string());
        match &state {
            _ if last_said.as_ref() == Some(&state) => {}
            Ok(state) => tracing::info!(lease = name, "the predecessor's Lease {state}"),
            Err(error) => tracing::warn!(
                lease = name,
                error,
                "the predecessor's Lease cannot be read or written: nothing is served once it has gone \
                 unrenewed for {WORK_FOR:?}"
            ),
        }
        let is_calm = state.is_ok() && Moment::now() < history.may_work_until(Moment::now());
        last_said = Some(state);
        tokio::time::sleep(secs(if is_calm { 3 } else { 1 })).await;
    }
}

/// Reads the Lease, writes it if that is due, and returns its state in words.
async fn tend(
    leases: &Leases,
    name: &str,
    history: &mut History,
    deadline: &impl Fn() -> Moment,
    allow: &impl Fn(Moment),
) -> Result<String, Refusal> {
    let sent = Moment::now();
    let found = leases.get(name, deadline()).await?;
    let should_write = history.observe(found.as_ref(), sent, Moment::now());
    allow(history.may_work_until(Moment::now()));
    let state = match found.as_ref().and_then(format::holder) {
        Some(holder) if holder == history.ring_holder => "is kept by this ring".to_owned(),
        Some(holder) => format!("is held by {holder:?}: waiting until it is free"),
        None => "is free: taking it".to_owned(),
    };
    if should_write {
        let mut lease = found.unwrap_or_default();
        lease.metadata.name = Some(name.to_owned());
        let (spec, now) = (lease.spec.get_or_insert_default(), MicroTime(Timestamp::now()));
        if spec.holder_identity.replace(history.ring_holder.clone()).as_ref() != Some(&history.ring_holder) {
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions = Some(spec.lease_transitions.unwrap_or(0).saturating_add(1));
        }
        (spec.renew_time, spec.lease_duration_seconds) = (Some(now), Some(HELD_FOR_SECONDS));
        match leases.put(&lease, deadline()).await {
            Ok(_) | Err(Refusal::Conflict) => {}
            Err(refusal) => return Err(refusal),
        }
    }
    Ok(state)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_live_leader_is_waited_out_and_one_that_returns_stops_the_ring() {
        let mut history = History { ring_holder: "ring".into(), ..History::default() };
        for (at, holder, version, should_write, ring_may_work) in [
            (0, "old", 1, false, false),
            (14, "old", 2, false, false),
            (28, "old", 2, false, false),
            (29, "old", 2, true, false),
            (30, "ring", 3, false, false),
            (32, "ring", 3, false, true),
            (45, "ring", 3, true, true),
            (46, "old", 4, false, false),
            (47, "", 5, true, false),
            (48, "ring", 6, false, false),
            // Its renewals fail from here on.
            (166, "ring", 6, true, true),
            (167, "ring", 6, true, false),
            (168, "ring", 7, false, true),
        ] {
            let lease = json!({
                "metadata": {"resourceVersion": version.to_string()},
                "spec": {"holderIdentity": holder, "leaseDurationSeconds": 15, "renewTime": format!("2026-01-01T00:00:0{version}.000000Z")},
            });
            let (lease, now) = (serde_json::from_value(lease).unwrap(), Moment(secs(at)));
            let found = (history.observe(Some(&lease), now, now), now < history.may_work_until(now));
            assert_eq!(found, (should_write, ring_may_work), "at {at} s");
        }
    }
}
