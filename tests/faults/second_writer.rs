//! The audit log's check for one writer, on which every other test relies, fails when it must.

use std::panic::{AssertUnwindSafe, catch_unwind};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::ObjectMeta;
use serde_json::json;

use crate::common::eventually;
use crate::rig::{Chore, Fleet, SHARDS, Scope, Work, promptly, secs, sleep_until};

#[tokio::test]
async fn the_check_catches_a_late_write_an_expired_holder_and_a_second_ring() {
    // The test writes in the holder's name, and a permit on demand would run out meanwhile.
    let mut fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await.serve(2, &["--permit=12s"]).await;
    fleet.ledger().assert_single_writer();
    fleet.plane.allow_foreign_writes();
    let namespace = fleet.namespaces[0].clone();
    let (first, second) = (fleet.holder_of(&namespace), 1 - fleet.holder_of(&namespace));
    for replica in &fleet.replicas {
        replica.user.grant(dogwatch::testbed::Rights::all()).await.unwrap();
    }

    // Sent by the holder, and stored when the shard has passed on. One of the two is answered with an error.
    let began = Timestamp::now();
    let webhook = fleet.plane.hanging_webhook(&["configmaps"], secs(30)).await.unwrap();
    let hits = webhook.hits();
    let refused = write_with_bad_answer(&fleet, first, &namespace, "refused");
    tokio::join!(write_as(&fleet, first, &namespace, "late"), refused, async {
        promptly("the writes hang", || webhook.hits() > hits + 1).await;
        fleet.replicas[first].stop().await;
        eventually("the shard passes on", async || {
            fleet.ledger().holder(0) == Some(fleet.replicas[second].identity())
        })
        .await;
        webhook.lift().await.unwrap();
    });
    assert_caught(&fleet, began, "late", "a write that outlasted the shard").await;
    assert_caught(&fleet, began, "refused", "a write that outlasted the shard").await;

    // A real replica of another ring serves the same namespace.
    fleet.replicas[second].process.kill();
    fleet.launch(1, &["--ring=other"], fleet.rights()).await;
    let work = Work::make(&fleet, [(namespace.clone(), Chore::Create("contested".into()))]).await;
    work.served(&fleet).await;
    assert_caught(&fleet, work.made, "contested", "a write without the shard").await;

    // The Lease names the sender, and has run out.
    let last = fleet.ledger().latest(0).unwrap().clone();
    sleep_until(last.from + last.duration).await;
    write_as(&fleet, second, &namespace, "expired").await;
    assert_caught(&fleet, last.from, "expired", "a write without the shard").await;
}

#[tokio::test]
#[should_panic(expected = "a write without the shard")]
async fn a_test_that_never_asks_is_checked_when_it_ends() {
    let fleet = Fleet::prepare(Scope::Cluster, [0]).await.serve(2, &[]).await;
    let namespace = &fleet.namespaces[0];
    let bystander = 1 - fleet.holder_of(namespace);
    fleet.replicas[bystander].user.grant(dogwatch::testbed::Rights::all()).await.unwrap();
    write_as(&fleet, bystander, namespace, "foreign").await;
    promptly("the write is in the audit log", || fleet.ledger().writes.iter().any(|it| it.name == "foreign"))
        .await;
}

async fn write_as(fleet: &Fleet, replica: usize, namespace: &str, name: &str) {
    let client = kube::Client::try_from(fleet.replicas[replica].user.config()).unwrap();
    let metadata = ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() };
    let object = ConfigMap { metadata, ..ConfigMap::default() };
    Api::namespaced(client, namespace).create(&Default::default(), &object).await.unwrap();
}

/// The API server stores the object, and only then finds that it cannot render the table that was asked for.
async fn write_with_bad_answer(fleet: &Fleet, replica: usize, namespace: &str, name: &str) {
    let client = kube::Client::try_from(fleet.replicas[replica].user.config()).unwrap();
    let request = http::Request::post(format!("/api/v1/namespaces/{namespace}/configmaps?includeObject=Bad"))
        .header("accept", "application/json;as=Table;g=meta.k8s.io;v=v1")
        .body(json!({"metadata": {"name": name}}).to_string().into_bytes());
    let answer = client.request_text(request.unwrap()).await;
    assert!(matches!(&answer, Err(kube::Error::Api(status)) if status.code == 400), "{answer:?}");
    assert!(fleet.api(namespace, "ConfigMap").get(name).await.is_ok(), "it was not stored");
}

/// The check fails on the writes to `name` alone.
async fn assert_caught(fleet: &Fleet, since: Timestamp, name: &str, words: &str) {
    let is_audited = || fleet.ledger().writes.iter().any(|write| write.name == name);
    promptly("the write is in the audit log", is_audited).await;
    let mut ledger = fleet.ledger();
    ledger.writes.retain(|write| write.name == name && write.received >= since);
    let panic =
        catch_unwind(AssertUnwindSafe(|| ledger.assert_single_writer())).expect_err("the check passed");
    let message = panic.downcast_ref::<String>().unwrap();
    assert!(message.starts_with(words), "{message}");
}
