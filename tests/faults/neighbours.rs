//! Trouble in some namespaces leaves the others served.

use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::common::eventually;
use crate::rig::{Chore, Fleet, SHARDS, Scope, Work, secs};

#[tokio::test]
async fn a_webhook_that_hangs_in_sixty_namespaces_delays_no_other() {
    hang_in_sixty_namespaces(3).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_nor_does_it_when_one_replica_has_them_all() {
    hang_in_sixty_namespaces(1).await;
}

async fn hang_in_sixty_namespaces(replicas: usize) {
    let fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await.serve(replicas, &[]).await;
    let troubled: Vec<_> = (0..60).map(|number| format!("troubled-{number}")).collect();
    fleet.plane.create_namespaces(&troubled).await.unwrap();
    let webhook = fleet.plane.hanging_webhook(&["statefulsets"], secs(10)).await.unwrap();
    let configurations = Api::<ValidatingWebhookConfiguration>::all(fleet.plane.client());
    let mut configuration = configurations.list(&Default::default()).await.unwrap().items.remove(0);
    let hanging = &mut configuration.webhooks.as_mut().unwrap()[0];
    let selector = json!({"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "In", "values": troubled}]});
    (hanging.failure_policy, hanging.namespace_selector) =
        (Some("Fail".into()), serde_json::from_value(selector).unwrap());
    configurations.replace(&configuration.name_any(), &Default::default(), &configuration).await.unwrap();

    let began = Timestamp::now();
    let stuck =
        Work::make_in(&fleet, &troubled, &["a", "b", "c"].map(|name| Chore::Create(name.into()))).await;
    eventually("the webhook hangs", async || webhook.hits() > 0).await;
    fleet
        .expect_started("a webhook hangs in 60 other namespaces", &fleet.trickle(secs(25)).await, secs(3))
        .await;
    assert!(stuck.starts(&fleet).is_err());
    webhook.lift().await.unwrap();
    eventually("the others follow", async || stuck.starts(&fleet)).await;
    fleet.assert_steady_since(began);
}
