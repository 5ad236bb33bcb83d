//! A control plane that answers, and is wrong.

use dogwatch::testbed::{ControlPlane, Fault, Requests};
use jiff::Timestamp;
use kube::api::ListParams;
use serde_json::json;

use crate::common::{ReplicaBuilder, install_crds};
use crate::rig::{Chore, Fleet, L, SHARDS, Scope, Work, sleep_until, strike_watches};

scopes!(one_api_server_of_two_loses_etcd: cluster, full listed);
async fn one_api_server_of_two_loses_etcd(scope: Scope) {
    cut_from_etcd(scope, "one API server loses etcd", |replica| replica).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_one_api_server_of_two_loses_etcd_without_http2() {
    cut_from_etcd(Scope::Cluster, "one API server loses etcd, over HTTP/1.1", |replica| replica.http1_only())
        .await;
}

async fn cut_from_etcd(scope: Scope, what: &str, adjust: fn(ReplicaBuilder) -> ReplicaBuilder) {
    let fleet = Fleet::prepare_on(ControlPlane::builder().two_api_servers(), scope, 0..SHARDS).await;
    let fleet = fleet.serve_with(3, adjust).await;
    fleet.await_quick().await;
    let cut = Timestamp::now();
    fleet.plane.cut_first_api_server().unwrap();
    fleet.expect_served(what, &Work::round(&fleet).await, cut, L).await;

    fleet.plane.mend_first_api_server().await.unwrap();
    Work::round(&fleet).await.served(&fleet).await;
}

#[tokio::test]
async fn etcd_is_restored_and_passes_its_old_revision_unseen() {
    restore(Scope::Cluster, true).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_etcd_is_restored_in_plain_sight() {
    restore(Scope::Cluster, false).await;
    restore(Scope::Listed, false).await;
}

/// If `is_unseen`, the replicas get their first answer when the revision is higher than ever.
async fn restore(scope: Scope, is_unseen: bool) {
    let fleet = Fleet::start(scope).await;
    // The snapshot has Notebooks without their children, and lacks others that the replicas have seen.
    fleet.inject_everywhere(&Requests::writes().except_leases(), Fault::InternalError);
    let childless = Work::make_in(&fleet, &fleet.namespaces, &[Chore::Create("childless".into())]).await;
    let snapshot = fleet.plane.snapshot_etcd().unwrap();
    fleet.lift_everywhere();
    childless.served(&fleet).await;
    let lost = [Chore::Create("lost".into())];
    Work::make_in(&fleet, &fleet.namespaces, &lost).await.served(&fleet).await;

    if is_unseen {
        fleet.inject_everywhere(&Requests::all(), Fault::InternalError);
    }
    let highest = revision(&fleet).await;
    let childless = childless.again();
    fleet.plane.restore_etcd(&snapshot).await.unwrap();
    let mut returned = Timestamp::now();
    assert!(revision(&fleet).await < highest || !is_unseen);
    // New objects, edits and deletions, at revisions that the replicas believe they have behind them.
    let work = Work::joined([childless, Work::round(&fleet).await]);
    while revision(&fleet).await < highest + 20 {
        let filler =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"generateName": "filler-"}});
        futures::future::join_all((0..10).map(|_| fleet.create("default", filler.clone()))).await;
    }
    if is_unseen {
        fleet.lift_everywhere();
        returned = Timestamp::now();
    }
    fleet.expect_served("etcd is restored", &work, returned, 2 * L).await;

    // A cache that still held the lost Notebooks' children would find nothing to do.
    let work = Work::make_in(&fleet, &fleet.namespaces, &lost).await;
    fleet.expect_served("a lost Notebook is created again", &work, work.made, L).await;
}

async fn revision(fleet: &Fleet) -> u64 {
    let list = fleet.api("default", "ConfigMap").list(&ListParams::default().limit(1)).await.unwrap();
    list.metadata.resource_version.unwrap().parse().unwrap()
}

#[tokio::test]
#[ignore = "slow"]
async fn full_frequent_compaction_costs_no_list_at_rest() {
    // A window lasts 4 s, and the server keeps between one and two intervals of history.
    let plane = ControlPlane::builder().api_server_arg("--etcd-compaction-interval=5s");
    let fleet = Fleet::prepare_on(plane, Scope::Cluster, 0..SHARDS).await.serve(3, &[]).await;
    let (began, lists) = (Timestamp::now(), fleet.lists());
    sleep_until(began + 3 * L).await;
    assert_eq!(fleet.lists() - lists, 0, "LISTs at rest");
    fleet.expect_served("etcd is compacted every 5 s", &Work::round(&fleet).await, began + 3 * L, L).await;
    fleet.assert_steady_since(began);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_watch_that_drips_is_a_fault() {
    let fleet = Fleet::start(Scope::Cluster).await;
    let incident = fleet.incident("watches drip newlines", 0);
    let struck = strike_watches(incident.victim, Requests::watches(), Fault::Drip).await.1;
    incident.expect_shards_lost(struck, L).await;
    incident.expect_takeover(Timestamp::now(), L).await;
    // It hangs up and tries again, or it would never recover.
    incident.expect_recovery("feed recovered").await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_conversion_webhook_that_is_down_is_named() {
    let fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await;
    install_crds(&fleet.plane).await;
    let webhook = fleet.plane.conversion_webhook("notebooks.kubeflow.org", "v1beta1").await.unwrap();
    let fleet = fleet.serve_installed(3, |replica| replica).await;

    let began = Timestamp::now();
    webhook.take_down();
    create_unconverted(&fleet).await;
    let work = Work::expected(began, [(fleet.namespaces[0].clone(), Chore::Create("unconverted".into()))]);
    let named = fleet.expect_problem("notebooks.kubeflow.org").await;
    fleet.measure("a conversion webhook that is down is named", began, named, L);

    webhook.bring_up().unwrap();
    work.served(&fleet).await;
    fleet.assert_steady_since(began);
}

/// Written at the stored version this needs no conversion, but each watcher of v1 does.
pub async fn create_unconverted(fleet: &Fleet) {
    let mut notebook = crate::rig::notebook("unconverted");
    notebook["apiVersion"] = "kubeflow.org/v1beta1".into();
    let path = format!("/apis/kubeflow.org/v1beta1/namespaces/{}/notebooks", fleet.namespaces[0]);
    let request = http::Request::post(path).header("content-type", "application/json");
    let request = request.body(notebook.to_string().into_bytes()).unwrap();
    fleet.plane.client().request::<serde_json::Value>(request).await.unwrap();
}
