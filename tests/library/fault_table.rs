//! The fault table itself: that it passes a ring, and finds what is wrong with an operator that has none.

use std::process::Command;

use dogwatch::testbed::{ControlPlane, Job, Trial};

use crate::examples::{Documents, L, Tenants, plane, table_of};

#[tokio::test(flavor = "multi_thread")]
async fn a_ring_passes() {
    let table = table_of::<Tenants>("", &[Trial::WatchesForbidden, Trial::Terminate]).await;
    assert!(table.rows.len() == 2 && table.passes(L), "{table}");
}

#[tokio::test(flavor = "multi_thread")]
async fn three_stock_replicas_are_three_writers() {
    let table = table_of::<Documents>("-stock", &[Trial::Kill]).await;
    assert!(table.rows[0].served_after.is_some() && !table.rows[0].foreign_writes.is_empty(), "{table}");
    assert!(!table.passes(L));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_cannot_be_made_says_why() {
    let failure = async |plane: ControlPlane| {
        let command = || {
            let mut command = Command::new("sh");
            command.args(["-c", "echo no licence; exit 3"]);
            command
        };
        let table =
            plane.fault_table(Trial::ALL, command, async |_| Ok::<_, String>(()), async |_: &Job| true);
        table.await.unwrap_err().to_string()
    };
    let message = failure(plane().await).await;
    assert!(message.contains("no licence"), "{message}");
    let message = failure(ControlPlane::start().await.unwrap()).await;
    assert!(message.contains("audit_lease_bodies"), "{message}");
}
