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

/// Some election libraries write without comparing, so a Lease just taken can still be overwritten
/// by a candidate that read it a moment earlier.
const SETTLE: Duration = secs(2);

const UNSTATED_DURATION: Duration = secs(60);

/// Pure: what the Lease's history says.
struct Vigil {
    ring_holder: String,
    seen: Option<(Version, Moment)>,
    ours_since: Option<Moment>,
}

#[derive(Debug, PartialEq, Eq)]
struct Finding {
    should_write: bool,
    ring_may_work: bool,
}

impl Vigil {
    fn look(&mut self, lease: Option<&Lease>, now: Moment) -> Finding {
        let version = lease.map(format::version);
        if version.as_ref() != self.seen.as_ref().map(|(version, _)| version) {
            self.seen = version.map(|version| (version, now));
        }
        let unchanged_for = self.seen.as_ref().map_or(Duration::ZERO, |&(_, since)| now.since(since));
        let should_write = match lease.and_then(format::holder) {
            None => true,
            Some(holder) if holder == self.ring_holder => {
                self.ours_since.get_or_insert(now);
                unchanged_for >= RENEW_EVERY
            }
            Some(_) => {
                self.ours_since = None;
                unchanged_for >= lease.and_then(format::duration).unwrap_or(UNSTATED_DURATION)
            }
        };
        Finding {
            should_write,
            ring_may_work: self.ours_since.is_some_and(|since| now.since(since) >= SETTLE),
        }
    }
}

/// Keeps the Lease `name` for ever, and tells `allow` each time whether the ring may work.
pub(crate) async fn keep(
    leases: Leases,
    name: String,
    ring_holder: String,
    deadline: impl Fn() -> Moment,
    allow: impl Fn(bool),
) {
    let mut vigil = Vigil { ring_holder, seen: None, ours_since: None };
    let mut last_said = String::new();
    loop {
        let (state, is_settled) = match tend(&leases, &name, &mut vigil, &deadline, &allow).await {
            Ok(state) => state,
            Err(refusal) => (format!("cannot be read or written: {refusal}"), false),
        };
        if state != last_said {
            tracing::info!(lease = name, "the predecessor's Lease {state}");
            last_said = state;
        }
        tokio::time::sleep(secs(if is_settled { 3 } else { 1 })).await;
    }
}

async fn tend(
    leases: &Leases,
    name: &str,
    vigil: &mut Vigil,
    deadline: &impl Fn() -> Moment,
    allow: &impl Fn(bool),
) -> Result<(String, bool), Refusal> {
    let found = leases.get(name, deadline()).await?;
    let finding = vigil.look(found.as_ref(), Moment::now());
    allow(finding.ring_may_work);
    let state = match found.as_ref().and_then(format::holder) {
        Some(holder) if holder == vigil.ring_holder => "is kept by this ring".to_owned(),
        Some(holder) => format!("is held by {holder:?}: waiting until it is free"),
        None => "is free: taking it".to_owned(),
    };
    if finding.should_write {
        let mut lease = found.unwrap_or_default();
        lease.metadata.name = Some(name.to_owned());
        let (spec, now) = (lease.spec.get_or_insert_default(), MicroTime(Timestamp::now()));
        if spec.holder_identity.replace(vigil.ring_holder.clone()).as_ref() != Some(&vigil.ring_holder) {
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions = Some(spec.lease_transitions.unwrap_or(0).saturating_add(1));
        }
        (spec.renew_time, spec.lease_duration_seconds) = (Some(now), Some(HELD_FOR_SECONDS));
        match leases.put(&lease, deadline()).await {
            Ok(_) | Err(Refusal::Conflict) => {}
            Err(refusal) => return Err(refusal),
        }
    }
    Ok((state, finding.ring_may_work))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_live_leader_is_waited_out_and_one_that_returns_stops_the_ring() {
        let mut vigil = Vigil { ring_holder: "ring".into(), seen: None, ours_since: None };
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
        ] {
            let lease = json!({
                "metadata": {"resourceVersion": version.to_string()},
                "spec": {"holderIdentity": holder, "leaseDurationSeconds": 15},
            });
            let finding = vigil.look(Some(&serde_json::from_value(lease).unwrap()), Moment(secs(at)));
            assert_eq!(finding, Finding { should_write, ring_may_work }, "at {at} s");
        }
    }
}
