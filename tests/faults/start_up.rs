//! What a ring needs arrives after it has started, or changes under it.

use dogwatch::testbed::Rights;
use futures::future::join_all;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use crate::common::{eventually, install_crds};
use crate::rig::{Chore, Fleet, L, SHARDS, Scope, Work, secs};

scopes!(rights_granted_late_and_a_rotated_token_need_no_restart: listed, full cluster);
async fn rights_granted_late_and_a_rotated_token_need_no_restart(scope: Scope) {
    let mut fleet = Fleet::prepare(scope, 0..SHARDS).await;
    install_crds(&fleet.plane).await;
    let work = Work::first(&fleet).await;
    fleet.launch(3, &[], Vec::new()).await;
    for replica in &fleet.replicas {
        eventually("the refusal is logged", async || !replica.logged("cannot read Leases").is_empty()).await;
    }
    tokio::time::sleep(secs(3)).await;
    for replica in &fleet.replicas {
        assert_eq!((replica.get("/livez").await.0, replica.get("/readyz").await.0), (200, 503));
        let lines = replica.logged("cannot read Leases");
        assert!(matches!(&lines[..], [line] if line.to_string().contains("403")), "{lines:?}");
    }

    let granted = Timestamp::now();
    let grants =
        fleet.replicas.iter().flat_map(|it| fleet.rights().into_iter().map(|rights| it.user.grant(rights)));
    join_all(grants).await.into_iter().for_each(|grant| drop(grant.unwrap()));
    fleet.expect_served("rights are granted after start-up", &work, granted, L).await;
    fleet.settle().await;

    let rotating = Timestamp::now();
    join_all(fleet.replicas.iter().map(|it| it.user.rotate_token()))
        .await
        .into_iter()
        .for_each(Result::unwrap);
    let refused = Timestamp::now();
    fleet.expect_served("tokens are rotated", &Work::round(&fleet).await, refused, L).await;
    for replica in &fleet.replicas {
        assert!(replica.metric("rest_client_requests_total", &[("code", "401")]).await > 0.0);
    }
    fleet.settle().await;
    fleet.ledger().assert_no_hand_over_since(rotating);
}

scopes!(a_crd_installed_later_is_picked_up: cluster, full listed);
async fn a_crd_installed_later_is_picked_up(scope: Scope) {
    let mut fleet = Fleet::prepare(scope, 0..SHARDS).await;
    fleet.launch(3, &[], fleet.rights()).await;
    fleet.settle().await;
    for replica in &fleet.replicas {
        replica.wait_ready().await;
        assert_eq!(replica.logged("the kind is not installed").len(), 1);
    }

    let installed = Timestamp::now();
    install_crds(&fleet.plane).await;
    Work::first(&fleet).await.served(&fleet).await;
    Work::round(&fleet).await.served(&fleet).await;
    fleet.ledger().assert_no_hand_over_since(installed);
}

#[tokio::test]
async fn a_namespace_selector_follows_the_labels() {
    let mut fleet = Fleet::prepare(Scope::Cluster, [0, 0, 1, 2, 3, 4, 5]).await;
    install_crds(&fleet.plane).await;
    // The two share a shard, and so a queue.
    let (outside, inside) = (fleet.namespaces[0].clone(), fleet.namespaces[1].clone());
    for namespace in &fleet.namespaces[1..] {
        label(&fleet, namespace, "yes").await;
    }
    let mut rights = fleet.rights();
    rights.push(Rights::none().allow(&["list", "watch"], &["namespaces"]));
    fleet.launch(3, &["--namespace-selector=notebooks=yes"], rights).await;
    let mut work = Work::first(&fleet).await;
    let ignored = work.split_off(&outside);
    work.served(&fleet).await;
    fleet.settle().await;
    assert!(fleet.ledger().writes.iter().all(|write| write.namespace != outside));

    // In this order, so that once the second change shows, the first has been seen as well.
    label(&fleet, &inside, "no").await;
    label(&fleet, &outside, "yes").await;
    ignored.served(&fleet).await;
    let left = Timestamp::now();
    Work::make(&fleet, [(inside.clone(), Chore::Create("unserved".into()))]).await;
    Work::make(&fleet, [(outside, Chore::Create("served".into()))]).await.served(&fleet).await;
    let ledger = fleet.ledger();
    assert!(ledger.writes.iter().all(|write| write.namespace != inside || write.received < left));
    let kept = fleet.api(&inside, "StatefulSet").list(&Default::default()).await.unwrap();
    assert_eq!(
        kept.iter().map(ResourceExt::name_any).collect::<Vec<_>>(),
        ["mirrored", "repaired", "round-0"]
    );
}

async fn label(fleet: &Fleet, namespace: &str, value: &str) {
    let metadata = json!({"name": namespace, "labels": {"notebooks": value}});
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
    fleet.plane.apply_object(&namespace).await.unwrap();
}
