//! What a standby sees, and does first, when it takes over.

use std::sync::Arc;
use std::time::Duration;

use dogwatch::testbed::{ControlPlane, Fault, Requests};
use dogwatch::{Action, Cache, Ring, inspect};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, Patch};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;

use crate::common::{equal, eventually};
use crate::support::*;

const NAMESPACE: &str = NAMESPACES[0];

/// The holder of a ring's one shard, and its standby.
async fn pair(plane: &ControlPlane, register: impl Fn(&Ring, &'static str)) -> (Member, Member) {
    let start = async |identity| {
        Member::start_with(plane, identity, settings(identity).shards(1), |ring| register(ring, identity))
            .await
    };
    let holder = start("a").await;
    holder.holds(2).await;
    let standby = start("b").await;
    eventually("b stands by", async || {
        standby.get("/metrics").await.1.contains(r#"dogwatch_shard_standby{shard="0"} 1"#)
    })
    .await;
    (holder, standby)
}

async fn drain(plane: &ControlPlane, identity: &str) {
    inspect::set_draining(&plane.client(), "default", "widgets", identity, true).await.unwrap();
}

/// Makes children with generated names for ever, each numbered by how many it sees, and counts them in
/// the status. On an old view it makes a number twice, and the count goes back.
fn counting(ring: &Ring, children: Config) {
    let reconcile = async |widget: Arc<Widget>, context: Arc<(Client, Cache<ConfigMap>, Cache<Widget>)>| {
        let (client, children, widgets) = &*context;
        let number = children.list(NAMESPACE).len();
        let metadata = ObjectMeta {
            generate_name: Some("child-".into()),
            labels: Some([("number".into(), number.to_string())].into()),
            ..ObjectMeta::default()
        };
        let child = ConfigMap { metadata, ..ConfigMap::default() };
        children
            .record(Api::namespaced(client.clone(), NAMESPACE).create(&Default::default(), &child).await?);
        let status =
            Patch::Merge(json!({"status": {"passes": widget.status["passes"].as_u64().unwrap_or(0) + 1}}));
        let reply = api_for(&widget, client).patch_status("counter", &Default::default(), &status).await?;
        widgets.record(reply);
        // Any faster, and it would be slowed as a write loop before the hand-over.
        kube::Result::<_>::Ok(Action::requeue(Duration::from_millis(250)))
    };
    let context = (ring.client(), ring.cache(children), ring.cache(Config::default()));
    ring.controller::<Widget>(Config::default()).reconcile(reconcile, retry, Arc::new(context));
}

/// `harm` strikes the standby, and then the holder is drained.
async fn assert_nothing_is_done_twice(children: Config, harm: impl Fn(&Member)) -> Member {
    let plane = plane_with_widgets().await;
    let (holder, standby) = pair(&plane, |ring, _| counting(ring, children.clone())).await;
    harm(&standby);
    put_widget(&plane, NAMESPACE, "counter", 1).await;
    let writes = |member: &Member| member.proxy.count(Requests::writes().resource("widgets/status"));
    eventually("the holder is at work", async || writes(&holder) > 1).await;
    drain(&plane, "a").await;
    eventually("the standby is at work", async || writes(&standby) > 5).await;

    let widget = Api::<Widget>::namespaced(plane.client(), NAMESPACE).get("counter").await.unwrap();
    assert!(widget.status["passes"].as_u64() >= Some(writes(&holder) + 4), "the status went back");
    let made =
        Api::<ConfigMap>::namespaced(plane.client(), NAMESPACE).list(&Default::default()).await.unwrap();
    let mut numbers: Vec<usize> = made.iter().map(|it| it.labels()["number"].parse().unwrap()).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..numbers.len()), "a child was made twice");
    standby
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lagging_standby_has_seen_the_holders_writes_before_it_reconciles() {
    // Any later, and its watches would count as silent.
    let lag = |standby: &Member| {
        _ = standby.proxy.inject(Requests::watches(), Fault::Latency(Duration::from_millis(700)))
    };
    // A feed that selects cannot wait for a version, since it may never be sent that one.
    for children in [Config::default(), Config::default().labels("number")] {
        assert_nothing_is_done_twice(children, lag).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_whose_watch_never_brings_the_holders_writes_lists_them() {
    let lose = |standby: &Member| {
        let watches = Requests::watches().resource("configmaps");
        standby.proxy.inject(watches, Fault::DropEvents);
    };
    let standby = assert_nothing_is_done_twice(Config::default(), lose).await;
    // Its witness may show it up before the hand-over does.
    let (_, metrics) = standby.get("/metrics").await;
    assert!(metrics.lines().any(|it| it.starts_with("dogwatch_relists_total") && it.contains("configmaps")));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_changed_lately_and_what_is_new_go_before_the_sweep() {
    let plane = plane_with_widgets().await;
    for number in 0..40 {
        put_widget(&plane, NAMESPACE, &format!("old-{number}"), 1).await;
    }
    let (order, may_go_on) = (Arc::new(Mutex::new(Vec::new())), Arc::new(tokio::sync::Semaphore::new(0)));
    let (_holder, standby) = pair(&plane, |ring, identity| {
        let (order, may_go_on) = (Arc::clone(&order), Arc::clone(&may_go_on));
        let reconcile = move |widget: Arc<Widget>, _| {
            let (order, may_go_on) = (Arc::clone(&order), Arc::clone(&may_go_on));
            async move {
                if identity == "b" {
                    order.lock().push(widget.name_any());
                    may_go_on.acquire().await.unwrap().forget();
                }
                kube::Result::<_>::Ok(Action::await_change())
            }
        };
        let namesake = |config: &ConfigMap| Some(ObjectRef::new(&config.name_any()).within(NAMESPACE));
        let controller = ring.controller::<Widget>(Config::default()).watches(Config::default(), namesake);
        controller.concurrency(1).reconcile(reconcile, retry, Arc::new(()));
    })
    .await;

    let related = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "old-7", "namespace": NAMESPACE}});
    plane.apply(&related.to_string()).await.unwrap();
    drain(&plane, "a").await;
    may_go_on.add_permits(1);
    eventually("the sweep has begun, with the newest", async || {
        equal(order.lock().clone(), ["old-7", "old-39"])
    })
    .await;

    put_widget(&plane, NAMESPACE, "new", 1).await;
    let depth = r#"workqueue_depth{controller="widget",name="widget"}"#;
    eventually("the new one waits", async || equal(standby.metric(depth).await, 39.0)).await;
    may_go_on.add_permits(100);
    eventually("all are reconciled once", async || equal(order.lock().len(), 41)).await;
    assert_eq!(order.lock()[2..4], ["new", "old-38"]);
}
