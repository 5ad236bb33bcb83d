//! Faults in the Leases themselves.

use dogwatch::testbed::{Fault, Requests};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::common::{LEASE_NAMESPACE, equal, eventually};
use crate::rig::{Fleet, L, SHARDS, Scope, Work, first_hit, sleep_until};

#[tokio::test]
async fn a_stalled_renewal_a_deleted_lease_and_garbage_cost_no_shard() {
    let mut fleet = Fleet::start(Scope::Cluster).await;
    let incident = fleet.incident("a renewal stalls", 0);

    let rule = incident
        .victim
        .proxy
        .inject(Requests::verb("update").name("dogwatch-member-a").times(1), Fault::Stall);
    let struck = first_hit(&rule).await;
    incident.expect_no_hand_over(struck, L).await;
    eventually("the Lease is renewed", async || {
        fleet.ledger().latest(incident.shards[0]).unwrap().from > struck
    })
    .await;

    let deleted = Timestamp::now();
    for name in ["dogwatch-member-b", "dogwatch-config"] {
        fleet.delete(LEASE_NAMESPACE, "Lease", name).await;
    }
    fleet.expect_served("Leases are deleted", &Work::round(&fleet).await, deleted, L).await;
    let leases = fleet.api(LEASE_NAMESPACE, "Lease");
    let names = eventually("the Leases are back", async || {
        let names: Vec<_> =
            leases.list(&Default::default()).await.unwrap().iter().map(|it| it.name_any()).collect();
        equal(names.len(), 4).map(|()| names)
    })
    .await;

    let spoiled = Timestamp::now();
    let keys =
        ["format", "shards", "map", "beat", "profile", "standing", "troubles", "seen", "standby", "drain"];
    for (name, garbage) in
        names.iter().zip(["{", "[]", "-1", "\u{0}\u{fffd}", r#"{"score":7}"#].iter().cycle())
    {
        let annotations: Value = keys.iter().map(|key| (format!("dogwatch.dev/{key}"), *garbage)).collect();
        fleet.patch(LEASE_NAMESPACE, "Lease", name, json!({"metadata": {"annotations": annotations}})).await;
    }
    fleet.expect_served("Leases hold garbage", &Work::round(&fleet).await, spoiled, L).await;
    sleep_until(spoiled + L).await;
    fleet.ledger().assert_no_hand_over_since(incident.began);

    // What the Leases say now is fit for a newcomer to read.
    fleet.restart([2]).await;
    assert_eq!(fleet.status().await.shard_count, SHARDS);
}

scopes!(a_replica_that_lost_everything_campaigns_again: listed, full cluster);
async fn a_replica_that_lost_everything_campaigns_again(scope: Scope) {
    let fleet = Fleet::start(scope).await;
    let incident = fleet.incident("Lease calls get no answer", 0);
    incident.lease_renewed().await;
    let rule = incident.victim.proxy.inject(Requests::all().resource("leases"), Fault::Stall);
    first_hit(&rule).await;
    // Only its Lease calls hang. So a write of its would go through, and it cannot learn that its shards have gone.
    eventually("a has lost everything", async || equal(fleet.ledger().shards_of("a").len(), 0)).await;
    incident.expect_takeover(Timestamp::now(), L).await;

    incident.expect_recovery("can read Leases again").await;
    fleet.settle().await;
    let work = Work::round(&fleet).await;
    work.served(&fleet).await;
    assert_eq!(fleet.namespaces.iter().filter(|it| work.finisher(&fleet, it) == "a").count(), 2);
}
