//! Events are a courtesy. Nothing waits for them.

use dogwatch::testbed::{Fault, Requests};
use futures::future::join_all;
use jiff::Timestamp;
use serde_json::json;

use crate::common::eventually;
use crate::rig::{Fleet, Scope, Work, first_hit, notebook, secs};

scopes!(reconciles_go_on_when_events_fail: cluster, full listed);
async fn reconciles_go_on_when_events_fail(scope: Scope) {
    let mut fleet = Fleet::start(scope).await;
    let began = Timestamp::now();
    let (posts, everything) = (Requests::writes().resource("events"), Requests::all().resource("events"));
    for (name, requests, fault) in [
        ("failing", &posts, Fault::InternalError),
        ("stalled", &posts, Fault::Stall),
        ("forbidden", &everything, Fault::Forbidden),
    ] {
        fleet.replicas.iter().for_each(|replica| replica.proxy.lift_all());
        let rules: Vec<_> =
            fleet.replicas.iter().map(|it| it.proxy.inject(requests.clone(), fault)).collect();
        join_all(fleet.namespaces.iter().map(|namespace| call_for_a_warning(&fleet, namespace, name))).await;
        join_all(rules.iter().map(first_hit)).await;
        if requests == &everything {
            for replica in &fleet.replicas {
                eventually("the feed of Events fails", async || !replica.logged("feed failed").is_empty())
                    .await;
            }
        }

        let work = Work::round(&fleet).await;
        fleet.expect_served(&format!("Events are {name}"), &work, work.made, secs(4)).await;
        for namespace in &fleet.namespaces {
            let notebooks = fleet.api(namespace, "Notebook");
            eventually("the reconcile that posted goes on to write the status", async || {
                notebooks.get(name).await.unwrap().data["status"].is_object()
            })
            .await;
        }
    }
    for replica in &fleet.replicas {
        assert!(!replica.logged("cannot post an Event").is_empty());
        assert_eq!(replica.get("/readyz").await.0, 200);
    }
    fleet.ledger().assert_no_hand_over_since(began);

    // A hand-over posts Events of its own, and its successor cannot watch any.
    let leaver = fleet.replicas.remove(0);
    leaver.stop().await;
    let work = Work::round(&fleet).await;
    fleet.expect_served("a hand-over while Events are forbidden", &work, work.made, secs(4)).await;
}

/// A Notebook whose Service's name is taken.
async fn call_for_a_warning(fleet: &Fleet, namespace: &str, name: &str) {
    let spec = json!({"ports": [{"port": 80}]});
    fleet
        .create(
            namespace,
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}),
        )
        .await;
    fleet.create(namespace, notebook(name)).await;
}
