//! What controllers share, and must not take from each other or from the ring: feeds, and threads.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dogwatch::testbed::{Fault, Requests};
use dogwatch::{Action, Ring, Watch};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde_json::json;

use crate::common::{equal, eventually};
use crate::support::*;

fn drop_labels(map: &mut ConfigMap) {
    map.metadata.labels = None;
}

#[tokio::test(flavor = "multi_thread")]
async fn each_watch_gets_the_trim_that_it_asked_for() {
    let plane = plane_with_widgets().await;
    put(&plane, "ConfigMap", ["east", "m"], json!({"a": "1", "b": "2"})).await;
    let keeping = |label: &'static str| {
        Watch::new(all()).trim(move |map: &mut ConfigMap| map.labels_mut().retain(|key, _| key == label))
    };
    let (a, none) = (keeping("a"), || Watch::new(all()).trim(drop_labels));
    let mut caches = Vec::new();
    let member = Member::start(&plane, "a", |ring| {
        widgets(ring);
        let watches = [a.clone(), a, keeping("b"), none(), none(), Watch::new(all())];
        caches.extend(watches.map(|watch| ring.cache(watch)));
    })
    .await;
    eventually("each cache has its own labels", async || {
        let labels = |map: Arc<ConfigMap>| map.labels().keys().cloned().collect::<String>();
        let found: Vec<_> = caches.iter().filter_map(|cache| cache.get("east", "m").map(labels)).collect();
        equal(found, ["a", "a", "b", "", "", "ab"])
    })
    .await;
    // A clone shares a feed, and so does a watch with the same function.
    let watches = || member.proxy.count_open(Requests::watches().resource("configmaps"));
    eventually("four feeds serve them", async || equal(watches(), 4)).await;
}

#[test]
fn busy_blocking_threads_hold_up_neither_reconciles_nor_lease_requests() {
    const THREADS: usize = 8;
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.max_blocking_threads(THREADS).enable_all().build().unwrap();
    runtime.block_on(async {
        let plane = plane_with_widgets().await;
        let user = plane.user("a").await.unwrap();
        let _grant = user.grant(dogwatch::testbed::Rights::all()).await.unwrap();
        let proxy = user.proxy().unwrap();
        let mut config = proxy.config();
        config.cluster_url = format!("https://localhost:{}", proxy.addr().port()).parse().unwrap();
        let ring = Ring::new(settings("a").shards(1), config).unwrap();
        // Each takes one of the runtime's blocking threads, and keeps it.
        let reconcile = async |_, begun: Arc<AtomicUsize>| {
            begun.fetch_add(1, Relaxed);
            tokio::task::spawn_blocking(|| std::thread::sleep(Duration::from_secs(200))).await.unwrap();
            kube::Result::<_>::Ok(Action::await_change())
        };
        let (handle, begun) = (ring.handle(), Arc::<AtomicUsize>::default());
        ring.controller::<Widget>(all()).concurrency(100).reconcile(reconcile, retry, begun.clone());
        tokio::spawn(ring.run_until(std::future::pending()));
        for index in 0..THREADS * 2 {
            put_widget(&plane, "east", &format!("w{index}"), 1).await;
        }
        eventually("all reconciles have begun", async || equal(begun.load(Relaxed), THREADS * 2)).await;

        // After a failure the Lease requests need a new connection, and so a look-up of `localhost`.
        let leases = || Requests::all().resource("leases");
        let (connections, requests) = (proxy.connections(), proxy.count(leases()));
        let refusal = proxy.inject(leases().times(1), Fault::ResetAfterForward);
        eventually("a Lease request has failed", async || refusal.hits() == 1).await;
        eventually("Lease requests go on", async || {
            proxy.connections() > connections && proxy.count(leases()) > requests + 2
        })
        .await;
        assert!(handle.tenure("east").is_some());
    });
    runtime.shutdown_background();
}
