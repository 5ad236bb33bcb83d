//! Lost rights: Amalthea's hang, and a fault that touches one kind only.

use std::time::Duration;

use dogwatch::testbed::{ControlPlane, Fault, Requests};
use serde_json::{Value, json};

use crate::common::*;
use crate::world::*;

/// The resources whose feeds `dogwatch status` reports as forbidden on the one shard.
async fn forbidden(world: &World) -> Vec<String> {
    let status = world.report(&["status", "--lease-namespace", LEASE_NAMESPACE]).await;
    let faults = status["shards"][0]["faults"].as_array().unwrap().iter();
    faults
        .filter(|fault| text(&fault["cause"]).contains("403"))
        .map(|fault| text(&fault["resource"]).into())
        .collect()
}

/// SwissDataScienceCenter/amalthea#132: after this, Amalthea never works again and says it is healthy.
async fn the_role_is_removed_for(outage: Duration, world: World) {
    let listed = world
        .replica("a")
        .rights([world.rights().in_namespace(NAMESPACE), ring_rights()])
        .env("NAMESPACES", NAMESPACE);
    let replica = listed.start().await;
    world.create_server("before", json!({})).await;
    world.until_state("before", "starting").await;
    assert_eq!(forbidden(&world).await, [""; 0]);

    replica.grants[0].revoke().await.unwrap();
    replica.proxy.reset_watches();
    world.create_server("during", json!({})).await;
    eventually("/readyz fails", async || equal(replica.get("/readyz").await.0, 503)).await;
    eventually("status names the fault", async || {
        forbidden(&world).await.iter().any(|resource| resource.contains(SERVERS))
    })
    .await;
    throughout(outage, "it is alive, not ready, and says why", async || {
        let ((live, _), (ready, why)) = (replica.get("/livez").await, replica.get("/readyz?verbose").await);
        equal((live, ready, why.contains("403")), (200, 503, true)).map_err(|seen| format!("{seen}\n{why}"))
    })
    .await;
    assert!(world.children_of("during").await.is_empty());

    replica.grants[0].restore().await.unwrap();
    within(with_leeway(Duration::from_secs(5)), "its children appear", async || {
        equal(world.children_of("during").await.len(), 5)
    })
    .await;
    replica.wait_ready().await;
    eventually("status is clear", async || equal(forbidden(&world).await, [""; 0])).await;
    replica.assert_running();
}

alone_and_beside_notebooks!(work_resumes_within_five_seconds_of_the_roles_return);
async fn work_resumes_within_five_seconds_of_the_roles_return(world: World) {
    the_role_is_removed_for(Duration::from_secs(16), world).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_work_resumes_after_ninety_seconds_without_the_role() {
    the_role_is_removed_for(Duration::from_secs(90), World::start().await).await;
}

#[tokio::test]
async fn a_fault_in_one_kinds_feed_does_not_pause_the_other() {
    let plane = start_when_calm(ControlPlane::builder().audit_reads()).await;
    install_crds(&plane).await;
    let world = World::on(plane).await;
    let replica = Replica::builder(&world.plane, "a").args(["--shards=1"]).start().await;
    for (round, broken) in ["ingresses", "notebooks"].into_iter().enumerate() {
        let fault =
            replica.proxy.inject_now(Requests::verbs(["list", "watch"]).resource(broken), Fault::Forbidden);
        eventually("the feed is quarantined", async || {
            replica.metric("dogwatch_quarantined_feeds", &[]).await > 0.0
        })
        .await;

        let (server, notebook) = (format!("server-{round}"), format!("notebook-{round}"));
        world.create_server(&server, json!({})).await;
        let spec = json!({"template": {"spec": {"containers": [{"name": "a", "image": "a"}]}}});
        let metadata = json!({"name": notebook, "namespace": NAMESPACE});
        world.plane.apply_object(&json!({"apiVersion": "kubeflow.org/v1", "kind": "Notebook", "metadata": metadata, "spec": spec})).await.unwrap();
        let (paused, served) = if broken == "ingresses" { (server, notebook) } else { (notebook, server) };
        world.until_exists(SETS, &served).await;
        throughout(A_WHILE / 3, "the kind that needs the feed waits", async || {
            equal(world.get(SETS, &paused).await, Value::Null)
        })
        .await;

        fault.lift();
        world.until_exists(SETS, &paused).await;
        eventually("the quarantine ends", async || {
            replica.metric("dogwatch_quarantined_feeds", &[]).await == 0.0
        })
        .await;
    }

    // Secrets and ConfigMaps that belong to no session never reach this process.
    for plural in ["secrets", "configmaps"] {
        let reads = world.plane.audit(Requests::verbs(["list", "watch"]).resource(plural)).unwrap();
        let own: Vec<_> = reads.iter().filter(|entry| entry.user == replica.user.name()).collect();
        assert!(
            !own.is_empty()
                && own.iter().all(|entry| entry.uri.contains("labelSelector=amalthea.dev%2Fparent-uid")),
            "{own:?}"
        );
    }
}
