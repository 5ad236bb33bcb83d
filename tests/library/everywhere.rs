//! Reference data, children outside their owner's namespace, and relations that cannot work.

use std::sync::Arc;
use std::time::Duration;

use dogwatch::testbed::{ControlPlane, Requests, Rights};
use dogwatch::{Action, Cache, Ring, Watch};
use k8s_openapi::api::core::v1::{ConfigMap, Node, Secret};
use kube::api::{Patch, PatchParams};
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::common::{equal, eventually, start_when_calm, throughout};
use crate::support::*;

/// Logs each widget with the `value` labels of all Nodes and all ConfigMaps that it can read.
fn reading(ring: &Ring, identity: &'static str, log: &Log) {
    let (nodes, configs) = (Watch::<Node>::new(all()).everywhere(), Watch::<ConfigMap>::new(all()));
    let configs = configs.within("operators").everywhere();
    let caches = Arc::new((ring.cache(nodes.clone()), ring.cache(configs.clone())));
    let (controller, log) = (ring.controller::<Widget>(all()), log.clone());
    let widgets = controller.store();
    let every_widget = move || widgets.state().into_iter().map(|it| ObjectRef::from_obj(&*it));
    let reconcile = move |widget: Arc<Widget>, caches: Arc<(Cache<Node>, Cache<ConfigMap>)>| {
        let nodes = NAMESPACES.map(|name| caches.0.lookup(&ObjectRef::new(name)).unwrap().labels().clone());
        let configs = caches.1.state().into_iter().map(|it| it.labels().clone());
        let values: String = nodes.into_iter().chain(configs).map(|it| it["value"].clone()).collect();
        log.add(format!("{identity} {} {values}", widget.namespace().unwrap()));
        async { kube::Result::<_>::Ok(Action::await_change()) }
    };
    let controller = controller.watches(nodes, {
        let all = every_widget.clone();
        move |_: &Node| all()
    });
    controller.watches(configs, move |_: &ConfigMap| every_widget()).reconcile(reconcile, retry, caches);
}

async fn reference_data_is_whole_on_every_replica_and_part_of_its_proof(listed: &[&str]) {
    // The rights in question are those to list and to watch, so a refusal shows only among the reads.
    let plane = with_widgets(start_when_calm(ControlPlane::builder().audit_reads()).await).await;
    plane.create_namespaces(["operators"]).await.unwrap();
    // By their names, the two Nodes are in different shards.
    let nodes = NAMESPACES.map(|name| ("Node", ["", name]));
    let others = ["operators", NAMESPACES[0]].map(|namespace| ("ConfigMap", [namespace, "settings"]));
    for (kind, name) in nodes.into_iter().chain(others) {
        put(&plane, kind, name, json!({"value": "0"})).await;
    }
    let log = Log::default();
    let start = async |identity| {
        let settings = settings(identity).namespaces(listed.iter().copied()).standbys(1);
        let register = |ring: &Ring| {
            reading(ring, identity, &log);
            let rules = ring.rules();
            let roles = rules.namespaced.into_iter().map(|(place, it)| Rights::from(it).in_namespace(place));
            roles.chain([Rights::from(rules.cluster)]).collect()
        };
        Member::start_with_rights(&plane, identity, settings, register).await
    };
    let (a, b) = (start("a").await, start("b").await);
    settled(&plane, [&a, &b]).await;
    let both_read = async |values: &str| {
        let served = [&a, &b].map(|it| it.held().into_iter().map(|held| (&it.name, held)));
        let lines = served.into_iter().flatten().map(|(name, held)| format!("{name} {held} {values}"));
        log.gets(&lines.collect::<Vec<_>>().iter().map(String::as_str).collect::<Vec<_>>()).await;
    };
    for namespace in NAMESPACES {
        put_widget(&plane, namespace, "w", 1).await;
    }
    both_read("000").await;
    for ((kind, name), values) in nodes.into_iter().chain(others).zip(["100", "110", "111"]) {
        put(&plane, kind, name, json!({"value": "1"})).await;
        both_read(values).await;
    }
    put(&plane, others[1].0, others[1].1, json!({"value": "1"})).await;
    log.gets(&[]).await;

    a.forbid("configmaps");
    b.holds(2).await;
    eventually("b has reviewed what it got", async || log.take().len() == 1).await;
    put(&plane, others[0].0, others[0].1, json!({"value": "2"})).await;
    both_read("112").await;
    let refused = plane.audit(Requests::all()).unwrap().into_iter().filter(|it| it.code == 403);
    assert_eq!(refused.map(|it| format!("{it:?}")).collect::<Vec<_>>(), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn in_cluster_scope_with_only_the_rights_that_the_ring_names() {
    reference_data_is_whole_on_every_replica_and_part_of_its_proof(&[]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn in_listed_scope_with_only_the_rights_that_the_ring_names() {
    reference_data_is_whole_on_every_replica_and_part_of_its_proof(&NAMESPACES).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn children_elsewhere_are_written_and_repaired_by_their_owners_replica() {
    let plane = plane_with_widgets().await;
    let other = |namespace: &str| NAMESPACES.into_iter().find(|it| *it != namespace).unwrap();
    let reconcile = move |widget: Arc<Widget>, client: Arc<Client>| async move {
        let (home, ours) = (widget.namespace().unwrap(), PatchParams::apply("widgets").force());
        let child = |kind| {
            let metadata = json!({"name": other(&home), "labels": {"widget": "w", "in": home}});
            Patch::Apply(json!({"apiVersion": "v1", "kind": kind, "metadata": metadata}))
        };
        let (name, client) = (other(&home), Client::clone(&client));
        Api::<Secret>::namespaced(client.clone(), name).patch(name, &ours, &child("Secret")).await?;
        Api::<Node>::all(client).patch(name, &ours, &child("Node")).await?;
        kube::Result::<_>::Ok(Action::await_change())
    };
    let register = |ring: &Ring| {
        ring.controller::<Widget>(all())
            .watches(Watch::new(all()).everywhere(), named_by::<Secret>)
            .watches(Watch::new(all()).everywhere(), named_by::<Node>)
            .reconcile(reconcile, retry, Arc::new(ring.client()));
    };
    let (a, b) = (Member::start(&plane, "a", register).await, Member::start(&plane, "b", register).await);
    settled(&plane, [&a, &b]).await;

    let (home, away) = (a.held()[0], b.held()[0]);
    let (secrets, nodes) =
        (Api::<Secret>::namespaced(plane.client(), away), Api::<Node>::all(plane.client()));
    let both_exist = async || secrets.get(away).await.and(nodes.get(away).await);
    put_widget(&plane, home, "w", 1).await;
    eventually("the children are made", both_exist).await;
    secrets.delete(away, &Default::default()).await.unwrap();
    eventually("the Secret is made again", both_exist).await;
    nodes.delete(away, &Default::default()).await.unwrap();
    eventually("the Node is made again", both_exist).await;
    assert_eq!(b.proxy.count(Requests::verb("patch")), 0);
    assert_one_writer(&plane);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_relation_shows_in_a_metric_on_the_admin_port_and_in_status() {
    let plane = plane_with_widgets().await;
    let log = Log::default();
    let member = Member::start(&plane, "a", |ring| {
        let controller = ring.controller::<Widget>(all()).watches(all(), named_by::<Secret>);
        controller.reconcile(log.reconciler("a"), retry, Arc::new(()));
    })
    .await;
    member.holds(2).await;
    put_widget(&plane, "east", "w", 1).await;
    log.gets(&["a east/w"]).await;
    let dropped = async || member.metric(r#"dogwatch_dropped_relations_total{controller="widget"}"#).await;
    assert_eq!(dropped().await, 0.0);

    put(&plane, "Secret", ["north", "s"], json!({"widget": "w", "in": "east"})).await;
    let text = "controller widget ignores Secret north/s: it names east/w, in another namespace; \
                use `Watch::everywhere` or `unsharded`";
    assert_dropped(&plane, &member, text).await;
    throughout(Duration::from_secs(1), "it counts once", async || equal(dropped().await, 1.0)).await;
    assert_eq!(log.take(), [""; 0]);
}

/// The admin port says only that a relation was dropped. `status` says which.
#[cfg_attr(not(feature = "cli"), allow(unused_variables))]
async fn assert_dropped(plane: &dogwatch::testbed::ControlPlane, member: &Member, text: &str) {
    let shards = async || member.get("/shards").await.1;
    eventually("/shards says so", async || shards().await.contains(r#""droppedRelation":true"#)).await;
    assert!(!shards().await.contains(text));
    #[cfg(feature = "cli")]
    eventually("status says so", async || {
        let arguments = ["status", "--ring=widgets", "--lease-namespace=default"];
        let report = crate::common::report(plane, &arguments).await;
        if report["problems"].to_string().contains(text) { Ok(()) } else { Err(report) }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_owner_reference_that_cannot_be_followed_is_a_dropped_relation() {
    let plane = plane_with_widgets().await;
    let member = Member::start(&plane, "a", |ring| {
        let controller = ring.controller::<Widget>(all()).owns(Watch::<Node>::new(all()).everywhere());
        controller.reconcile(serve, retry, Arc::new(ring.client()));
    })
    .await;
    serve_new_widgets(&plane, "w").await;
    let owner = json!({"apiVersion": "example.com/v1", "kind": "Widget", "name": "w", "uid": "1"});
    let metadata = json!({"name": "n", "ownerReferences": [owner]});
    plane.apply_object(&json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata})).await.unwrap();
    let text = "ignores Node n: it names an object without its namespace; use `watches`";
    assert_dropped(&plane, &member, text).await;
}
