//! Faults that every replica has. Moving a shard would not help, and neither would a restart.

use std::ops::RangeFrom;

use dogwatch::testbed::{Grant, Requests};
use futures::future::join_all;
use jiff::Timestamp;
use tokio::sync::Mutex;

use crate::rig::{Chore, Fleet, Incident, Scope, Work, secs, sleep_until};

const OUTAGE: std::time::Duration = secs(20);

scopes!(lost_rights_and_an_api_outage_move_nothing: cluster, full listed);
async fn lost_rights_and_an_api_outage_move_nothing(scope: Scope) {
    // Three replicas that retry every feed take most of a core, so the scopes take turns.
    static TURN: Mutex<()> = Mutex::const_new(());
    let _turn = TURN.lock().await;
    let fleet = Fleet::start(scope).await;
    let began = Timestamp::now();
    lose_rights(&fleet, "every replica loses all rights", 0..).await;
    fleet.settle().await;
    lose_rights(&fleet, "every replica loses all rights but those to Leases", 1..).await;
    fleet.settle().await;
    lose_api_server(&fleet, "the API server is killed").await;
    fleet.settle().await;
    fleet.ledger().assert_no_hand_over_since(began);
}

fn everyone<'a>(fleet: &'a Fleet, what: &'a str) -> Vec<Incident<'a>> {
    (0..fleet.replicas.len()).map(|victim| fleet.incident(what, victim)).collect()
}

/// `grants` are indices into [`Fleet::rights`], where 0 is the grant for Leases.
pub async fn lose_rights(fleet: &Fleet, what: &str, grants: RangeFrom<usize>) {
    let incidents = everyone(fleet, what);
    let grants = || fleet.replicas.iter().flat_map(|replica| &replica.grants[grants.clone()]);
    join_all(grants().map(Grant::revoke)).await.into_iter().for_each(Result::unwrap);
    let lost = Timestamp::now();

    // The watches that are still open bring the first work, whose writes fail. The rest is not seen.
    let seen = Work::round(fleet).await;
    sleep_until(lost + OUTAGE / 4).await;
    fleet.replicas.iter().for_each(|replica| _ = replica.proxy.reset_watches());
    sleep_until(lost + OUTAGE / 2).await;
    let unseen = [Chore::Create(format!("unseen-{}", lost.as_second()))];
    let unseen = Work::make_in(fleet, &fleet.namespaces, &unseen).await;
    let mut lines = Vec::new();
    for incident in &incidents {
        incident.expect_unready("403 Forbidden", "403 Forbidden").await;
        lines.push(incident.victim.logs().len());
    }
    sleep_until(lost + OUTAGE).await;
    for (incident, lines) in incidents.iter().zip(lines) {
        let later = incident.victim.logs().split_off(lines);
        assert!(later.is_empty(), "{what}: logged while nothing changed: {later:#?}");
    }

    join_all(grants().map(Grant::restore)).await.into_iter().for_each(Result::unwrap);
    let writes = fleet.plane.audit(Requests::writes()).unwrap();
    let repaired = writes.iter().rfind(|write| write.resource.ends_with("rolebindings")).unwrap().received;
    let served = seen.served(fleet).await.max(unseen.served(fleet).await);
    fleet.measure(what, repaired, served, secs(5));
    for incident in &incidents {
        incident.expect_recovery("feed recovered").await;
    }
}

pub async fn lose_api_server(fleet: &Fleet, what: &str) {
    let incidents = everyone(fleet, what);
    fleet.plane.kill_api_server();
    let killed = Timestamp::now();
    for incident in &incidents {
        incident.expect_unready("Leases cannot be read", "cannot read Leases").await;
    }
    sleep_until(killed + OUTAGE).await;
    incidents.iter().for_each(Incident::assert_no_flood);

    fleet.plane.restart_api_server().await.unwrap();
    let ready = Timestamp::now();
    fleet.expect_served(what, &Work::round(fleet).await, ready, secs(8)).await;
    for incident in &incidents {
        incident.expect_recovery("can read Leases again").await;
    }
}
