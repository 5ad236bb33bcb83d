//! The methods that kube's `Controller` has too.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use dogwatch::testbed::{Fault, Requests};
use dogwatch::{Action, Watch};
use futures::{SinkExt, StreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::Patch;
use kube::runtime::{controller, predicates};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::common::{eventually, throughout};
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn predicates_a_namespace_debouncing_and_reconciling_all() {
    let plane = plane_with_widgets().await;
    let (log, (mut reload, reloads)) = (Log::default(), futures::channel::mpsc::channel(1));
    let (debounced, mut store) = (Log::default(), None);
    let member = Member::start(&plane, "a", |ring| {
        let edits = Watch::<Widget>::new(all()).within("east").predicate(predicates::generation);
        let controller = ring.controller(edits).reconcile_all_on(reloads);
        store = Some(controller.store());
        controller.reconcile(log.reconciler("a"), retry, Arc::new(()));
        let slow = ring.controller(Watch::new(all()).within("north")).named("slow");
        slow.debounce(Duration::from_secs(4)).reconcile(debounced.reconciler("a"), retry, Arc::new(()));
    })
    .await;
    member.holds(2).await;
    for (namespace, name) in [("east", "w"), ("east", "x"), ("default", "w")] {
        put_widget(&plane, namespace, name, 1).await;
    }
    log.gets(&["a east/w", "a east/x"]).await;
    let watches = |namespace| member.proxy.count(Requests::watches().namespace(namespace));
    assert!(watches("east") > 0 && watches("north") > 0, "each watch names its namespace");

    let (widgets, store) = (Api::<Widget>::namespaced(plane.client(), "east"), store.unwrap());
    widgets.patch_status("w", &Default::default(), &Patch::Merge(json!({"status": {"a": 1}}))).await.unwrap();
    eventually("the cache stays current", async || store.get("east", "w").unwrap().status["a"] == 1).await;
    log.gets(&[]).await;
    put_widget(&plane, "east", "w", 2).await;
    log.gets(&["a east/w"]).await;
    reload.send(()).await.unwrap();
    log.gets(&["a east/w", "a east/x"]).await;

    for size in 1..=5 {
        put_widget(&plane, "north", "w", size).await;
    }
    assert_eq!(debounced.lines(), [""; 0]);
    debounced.gets(&["a north/w"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn results_are_streamed_and_a_graceful_shutdown_lets_reconciles_end() {
    let plane = plane_with_widgets().await;
    let (log, may_end, stop) = (Log::default(), Arc::new(Semaphore::new(0)), CancellationToken::new());
    let mut results = None;
    let member = Member::start(&plane, "a", |ring| {
        let (log, may_end) = (log.clone(), Arc::clone(&may_end));
        let reconcile = move |widget: Arc<Widget>, client: Arc<Client>| {
            let (log, may_end) = (log.clone(), Arc::clone(&may_end));
            async move {
                log.add(widget.name_any());
                match widget.name_any().as_str() {
                    "fails" => Err(kube::Error::Service("on purpose".into())),
                    "slow" => {
                        may_end.acquire().await.unwrap().forget();
                        serve(widget, client).await
                    }
                    _ => Ok(Action::requeue(Duration::from_secs(300))),
                }
            }
        };
        let controller =
            ring.controller::<Widget>(all()).graceful_shutdown_on(stop.clone().cancelled_owned());
        results = Some(controller.run(reconcile, |_, _, _| Action::await_change(), Arc::new(ring.client())));
    })
    .await;
    let mut results = results.unwrap();
    member.holds(2).await;

    put_widget(&plane, "east", "works", 1).await;
    let (object, action) = results.next().await.unwrap().unwrap();
    assert_eq!((&*object.name, action), ("works", Action::requeue(Duration::from_secs(300))));
    put_widget(&plane, "east", "fails", 1).await;
    let failure = results.next().await.unwrap().unwrap_err();
    assert!(
        matches!(&failure, controller::Error::ReconcilerFailed(_, it) if it.name == "fails"),
        "{failure}"
    );

    put_widget(&plane, "east", "slow", 1).await;
    log.gets(&["works", "fails", "slow"]).await;
    stop.cancel();
    put_widget(&plane, "east", "late", 1).await;
    throughout(Duration::from_secs(2), "it waits for the reconcile", async || member.held().len() == 2).await;
    may_end.add_permits(1);
    eventually("the ring has ended", async || member.has_ended()).await;
    is_served(&plane, "east", "slow").await.unwrap();
    assert_eq!(results.map(|result| result.unwrap().0.name).collect::<Vec<_>>().await, ["slow"]);
    assert_eq!(log.take(), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_is_retried_within_its_deadline_and_a_write_never() {
    let plane = plane_with_widgets().await;
    let member = Member::start(&plane, "a", widgets).await;
    member.holds(2).await;
    put(&plane, "ConfigMap", ["east", "c"], json!({})).await;
    let configs = Api::<ConfigMap>::namespaced(member.client.clone(), "east");
    let code = |error| if let kube::Error::Api(status) = error { status.code } else { panic!("{error}") };
    let of_configs = || Requests::all().resource("configmaps");

    for (fault, status) in [(Fault::Unavailable, 503), (Fault::TooManyRequests(Duration::from_secs(1)), 429)]
    {
        let refusals = member.proxy.inject(of_configs().times(2), fault);
        configs.get("c").await.unwrap();
        assert_eq!(refusals.hits(), 2);
        member.proxy.inject(of_configs().times(1), fault);
        assert_eq!(configs.list(&Default::default()).await.unwrap().items.len(), 1);
        member.proxy.inject(of_configs().times(1), fault);
        assert_eq!(code(configs.delete("c", &Default::default()).await.unwrap_err()), status);
    }

    let refusals = member.proxy.inject(of_configs(), Fault::Unavailable);
    assert_eq!(code(configs.get("c").await.unwrap_err()), 503);
    assert!((3..=9).contains(&refusals.hits()), "{} tries", refusals.hits());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_graceful_shutdown_does_not_wait_for_ever_for_a_blocked_thread() {
    let plane = plane_with_widgets().await;
    let (stop, (_unblock, blocked)) = (CancellationToken::new(), std::sync::mpsc::channel::<()>());
    let member = Member::start(&plane, "a", |ring| {
        let controller =
            ring.controller::<Widget>(all()).graceful_shutdown_on(stop.clone().cancelled_owned());
        let block = async |_, context: Arc<(CancellationToken, Mutex<Receiver<()>>)>| {
            context.0.cancel();
            let _ = context.1.lock().recv();
            kube::Result::<_>::Ok(Action::await_change())
        };
        controller.timeout(Duration::from_secs(1)).reconcile(
            block,
            retry,
            Arc::new((stop, Mutex::new(blocked))),
        );
    })
    .await;
    put_widget(&plane, "east", "w", 1).await;
    eventually("the ring has ended", async || member.has_ended()).await;
}
