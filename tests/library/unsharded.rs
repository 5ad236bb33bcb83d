//! Controllers that run whole on one replica.

use std::sync::Arc;
use std::time::Duration;

use dogwatch::testbed::Requests;
use dogwatch::{Action, Ring, Watch, inspect};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::api::DynamicObject;
use kube::{Client, ResourceExt};
use serde_json::json;

use crate::common::{equal, eventually, throughout};
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn it_relates_anything_beside_a_sharded_one_and_is_taken_over_without_a_list() {
    let plane = plane_with_widgets().await;
    install(&plane, "Gadget", "Cluster").await;
    let log = Log::default();
    let start = async |identity| {
        let register = |ring: &Ring| {
            ring.controller::<Widget>(all())
                .named("whole")
                .unsharded()
                .watches(all(), named_by::<ConfigMap>)
                .watches(Watch::dynamic(all(), gadgets()).cluster_scoped(), named_by::<DynamicObject>)
                .reconcile(log.reconciler(identity), retry, Arc::new(()));
            widgets(ring);
        };
        Member::start(&plane, identity, register).await
    };
    let (a, b) = (start("a").await, start("b").await);
    let [holder, standby] = settled(&plane, [&a, &b]).await;
    let by = |member: &Member| NAMESPACES.map(|namespace| format!("{} {namespace}/w", member.name));

    serve_new_widgets(&plane, "w").await;
    let writes = |member: &Member| member.proxy.count(Requests::writes().resource("widgets/status"));
    assert!(writes(holder) > 0 && writes(standby) > 0, "the sharded controller runs on both");
    tokio::time::sleep(Duration::from_secs(1)).await;
    let mut seen = log.take();
    seen.sort_unstable();
    seen.dedup();
    assert_eq!(seen, by(holder));

    let relate = async |member: &Member, name: &str| {
        for (index, namespace) in NAMESPACES.into_iter().enumerate() {
            let labels = json!({"widget": "w", "in": namespace});
            put(&plane, "ConfigMap", [NAMESPACES[1 - index], name], labels.clone()).await;
            log.gets(&[&by(member)[index]]).await;
            put(&plane, "Gadget", ["", &format!("{name}-{index}")], labels).await;
            log.gets(&[&by(member)[index]]).await;
        }
    };
    relate(holder, "before").await;

    let lists = || standby.proxy.count(Requests::lists().except_leases());
    let lists_before = lists();
    holder.forbid("gadgets");
    log.gets(&[&by(standby)[0], &by(standby)[1]]).await;
    relate(standby, "after").await;
    assert_eq!(lists(), lists_before);
    assert_one_writer(&plane);
}

#[tokio::test(flavor = "multi_thread")]
async fn in_listed_scope_it_has_every_listed_namespace_and_a_ring_of_one_shard_needs_no_telling() {
    let plane = plane_with_widgets().await;
    for namespace in NAMESPACES.into_iter().chain(["default"]) {
        put_widget(&plane, namespace, "w", 1).await;
    }
    // Its one namespace is not in the shard of the unsharded work.
    let apart = NAMESPACES.into_iter().find(|it| dogwatch::shard_of(it, 2) == 1).unwrap();
    for (ring, shards, listed) in
        [("two", 2, &NAMESPACES[..]), ("one", 1, &NAMESPACES), ("apart", 2, &[apart])]
    {
        let (log, settings) = (Log::default(), dogwatch::Settings::new(ring).identity("a").shards(shards));
        let settings = settings.lease_namespace("default").namespaces(listed.iter().copied());
        let member = Member::start_with(&plane, ring, settings, |ring| {
            let (controller, cached) = (ring.controller::<Widget>(all()), ring.cache::<Widget>(all()));
            let controller = if shards == 1 { controller } else { controller.unsharded() };
            let log = log.clone();
            let reconcile = move |widget: Arc<Widget>, _: Arc<Client>| {
                log.add(format!("{} sees {}", widget.namespace().unwrap(), cached.state().len()));
                async { kube::Result::<_>::Ok(Action::await_change()) }
            };
            controller.watches(all(), named_by::<Node>).reconcile(reconcile, retry, Arc::new(ring.client()));
        })
        .await;
        let expected: Vec<_> = listed.iter().map(|it| format!("{it} sees {}", listed.len())).collect();
        log.gets(&expected.iter().map(String::as_str).collect::<Vec<_>>()).await;
        put(&plane, "Node", ["", ring], json!({"widget": "w", "in": listed[0]})).await;
        log.gets(&[&expected[0]]).await;
        member.stop().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_version_that_shards_differently_waits_for_the_other_to_leave() {
    let plane = plane_with_widgets().await;
    let whole = |ring: &Ring| {
        ring.controller::<Widget>(all()).unsharded().reconcile(serve, retry, Arc::new(ring.client()));
    };
    let mut old = Member::start(&plane, "sharded", widgets).await;
    for (identity, register) in [("whole", &whole as &dyn Fn(&Ring)), ("sharded-again", &widgets)] {
        old.holds(2).await;
        let new = Member::start(&plane, identity, register).await;
        eventually("it says that it waits, and lets a rollout go on", async || {
            new.get("/shards").await.1.contains(r#""waitingForOtherSharding":true"#) && new.handle.is_ready()
        })
        .await;
        throughout(Duration::from_secs(5), "the old one has all", async || equal(old.held().len(), 2)).await;
        let ring = inspect::status(&plane.client(), "default", "widgets").await.unwrap();
        assert_eq!(ring.members.iter().flat_map(|it| &it.unsharded).collect::<Vec<_>>(), ["widget"]);
        old.stop().await;
        serve_new_widgets(&plane, identity).await;
        old = new;
    }
    assert_one_writer(&plane);
}

#[tokio::test(flavor = "multi_thread")]
async fn it_reads_shards_held_by_others_and_a_task_that_it_spawns_writes_there() {
    let plane = plane_with_widgets().await;
    let register = |ring: &Ring| {
        let reconcile = async |widget, client| tokio::spawn(serve(widget, client)).await.unwrap();
        ring.controller::<Widget>(all()).unsharded().reconcile(reconcile, retry, Arc::new(ring.client()));
    };
    let start = async |name| Member::start_with(&plane, name, settings(name).standbys(0), register).await;
    let (a, b) = (start("a").await, start("b").await);
    tokio::join!(a.holds(1), b.holds(1));
    serve_new_widgets(&plane, "w").await;
    assert_one_writer(&plane);
}
