//! A process that was paused for longer than its tenure does nothing under that tenure when it wakes.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dogwatch::testbed::Requests;
use dogwatch::{Action, Ring, Tenure};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use serde_json::json;
use tokio::time::sleep;

use crate::common::eventually;
use crate::support::*;

const DELETES: usize = 12;

async fn count_for_ever(count: Arc<AtomicUsize>) -> kube::Result<Action> {
    loop {
        count.fetch_add(1, Relaxed);
        sleep(Duration::from_millis(1)).await;
    }
}

/// The runtime has one thread, so blocking it pauses the whole ring. There is no proxy, which would be
/// paused too, and would then deliver late what was sent in time.
#[tokio::test]
async fn nothing_of_a_lapsed_tenure_runs_or_is_sent() {
    let plane = plane_with_widgets().await;
    put_widget(&plane, "east", "w", 1).await;
    let ring = Ring::new(settings("a").shards(1), plane.config()).unwrap();
    let (reconciled, worked) = (Arc::<AtomicUsize>::default(), Arc::<AtomicUsize>::default());
    let controller = ring.controller::<Widget>(all()).never_blocks();
    controller.reconcile(|_, count| count_for_ever(count), retry, reconciled.clone());
    let (handle, client) = (ring.handle(), ring.client());
    tokio::spawn(ring.run_until(std::future::pending()));
    let tenure = eventually("the shard is held", async || handle.tenure("east")).await;
    tokio::spawn(tenure.clone().run(count_for_ever(worked.clone())));
    eventually("the reconcile runs", async || reconciled.load(Relaxed) > 0).await;

    let maps = Api::<ConfigMap>::namespaced(client.clone(), "east");
    let open_a_connection = async |index| {
        put(&plane, "ConfigMap", ["east", &format!("m{index}")], json!({})).await;
        maps.list(&Default::default()).await.unwrap();
    };
    futures::future::join_all((0..DELETES).map(open_a_connection)).await;
    // Each delete is one turn of the runtime behind the last, so the pause catches one between the gate
    // and the socket. None has a body.
    let (counters, deleter) = ([reconciled.clone(), worked.clone()], client.clone());
    let pause = async move {
        let (client, tenure) = (deleter, Tenure::current().unwrap());
        for index in 0..DELETES {
            let request = http::Request::delete(format!("/api/v1/namespaces/east/configmaps/m{index}"));
            let (client, request) = (client.clone(), request.body(Vec::new()).unwrap());
            tokio::spawn(tenure.clone().run(async move { client.request_text(request).await }));
            let (done, turn) = tokio::sync::oneshot::channel();
            tokio::spawn(async move { done.send(()) });
            turn.await.unwrap();
        }
        let counts = counters.map(|count| count.load(Relaxed));
        std::thread::sleep(Duration::from_secs(15));
        (counts, Tenure::current().is_some(), jiff::Timestamp::now())
    };
    let (counts, is_current, woken) = tokio::spawn(tenure.clone().run(pause)).await.unwrap().unwrap();

    tokio::task::yield_now().await;
    tokio::task::yield_now().await;
    let polled_again = [&reconciled, &worked].map(|count| count.load(Relaxed)) != counts;
    sleep(Duration::from_secs(2)).await;
    let deletes = plane.audit(Requests::verb("delete").resource("configmaps")).unwrap();
    let late = deletes.iter().filter(|delete| delete.received > woken && delete.succeeded()).count();
    assert_eq!((is_current, polled_again, late), (false, false, 0));
    assert!(tenure.token().is_cancelled());

    // With a tenure, such a delete is carried out, and takes its options from the query.
    eventually("the shard is held again", async || handle.tenure("east")).await;
    put(&plane, "ConfigMap", ["east", "last"], json!({})).await;
    for (query, remains) in [("?dryRun=All", true), ("", false)] {
        let request = http::Request::delete(format!("/api/v1/namespaces/east/configmaps/last{query}"));
        client.request_text(request.body(Vec::new()).unwrap()).await.unwrap();
        assert_eq!(maps.get_opt("last").await.unwrap().is_some(), remains);
    }
}
