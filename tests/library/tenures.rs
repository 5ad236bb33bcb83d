//! State and work that belong to a tenure.

use std::sync::Arc;
use std::time::Duration;

use dogwatch::testbed::{Fault, Requests};
use dogwatch::{Action, Ring, Tenure, inspect, shard_of};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::Patch;
use serde_json::json;

use crate::common::{equal, eventually, throughout};
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn hooks_enclose_the_reconciles_of_each_tenure() {
    let plane = plane_with_widgets().await;
    put_widget(&plane, "east", "w", 1).await;
    let log = Log::default();
    let member = Member::start_with(&plane, "a", settings("a").shards(1), |ring| {
        let (gains, losses) = (log.clone(), log.clone());
        ring.on_gain(move |tenure| {
            // Time for a reconcile to overtake it, if one could.
            tokio::task::block_in_place(|| std::thread::sleep(Duration::from_millis(300)));
            gains.add(format!("gain {}", tenure.shard()));
        });
        ring.on_loss(move |shard| losses.add(format!("loss {shard}")));
        ring.controller::<Widget>(all()).reconcile(log.reconciler("a"), retry, Arc::new(()));
    })
    .await;
    let tenure = ["gain 0", "a east/w", "loss 0"];
    let has = async |lines: &[&str]| eventually("the calls", async || equal(log.lines(), lines)).await;
    has(&tenure[..2]).await;

    // A tenure that runs out, and then one that is given up.
    let cut = member.proxy.inject(Requests::all().resource("leases"), Fault::InternalError);
    has(&tenure).await;
    log.take();
    cut.lift();
    has(&tenure[..2]).await;
    member.stop().await;
    assert_eq!(log.take(), tenure);
}

struct LogsItsEnd(Log, String);

impl Drop for LogsItsEnd {
    fn drop(&mut self) {
        self.0.add(&self.1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_singleton_runs_on_one_replica_and_ends_before_the_next_begins() {
    let plane = plane_with_widgets().await;
    // Not in its own shard, so only its tenure lets it write there.
    let namespace = NAMESPACES.into_iter().find(|it| shard_of(it, 2) == 1).unwrap();
    put(&plane, "ConfigMap", [namespace, "polled"], json!({})).await;
    let log = Log::default();
    let start = async |identity: &'static str| {
        let register = |ring: &Ring| {
            let (configs, log) = (Api::<ConfigMap>::namespaced(ring.client(), namespace), log.clone());
            ring.spawn_singleton("poller", move || {
                let (configs, log) = (configs.clone(), log.clone());
                async move {
                    log.add(format!("{identity} begins in shard {}", Tenure::current().unwrap().shard()));
                    let _end = LogsItsEnd(log, format!("{identity} ends"));
                    loop {
                        let by = Patch::Merge(json!({"data": {"by": identity}}));
                        let _ = configs.patch("polled", &Default::default(), &by).await;
                        tokio::time::sleep(Duration::from_millis(200)).await;
                    }
                }
            });
            let idle = async |_, _| kube::Result::<_>::Ok(Action::await_change());
            ring.controller::<Widget>(all()).reconcile(idle, retry, Arc::new(()));
        };
        Member::start(&plane, identity, register).await
    };
    let (a, b) = (start("a").await, start("b").await);
    let [first, second] = settled(&plane, [&a, &b]).await.map(|member| &*member.name);
    let configs = Api::<ConfigMap>::namespaced(plane.client(), namespace);
    let is_polled_by = async |name: &str| {
        equal(
            configs.get("polled").await.unwrap().data.unwrap_or_default().remove("by"),
            Some(name.to_owned()),
        )
    };
    eventually("the holder polls", async || is_polled_by(first).await).await;
    throughout(Duration::from_secs(2), "only the holder polls", async || is_polled_by(first).await).await;
    assert_eq!(log.take().last(), Some(&format!("{first} begins in shard 0")));

    inspect::set_draining(&plane.client(), "default", "widgets", first, true).await.unwrap();
    eventually("its successor polls", async || is_polled_by(second).await).await;
    assert_eq!(log.take(), [format!("{first} ends"), format!("{second} begins in shard 0")]);
    assert_one_writer(&plane);
}
