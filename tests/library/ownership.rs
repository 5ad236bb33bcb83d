//! Who may write, and what happens to work in progress when that changes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dogwatch::testbed::{Fault, Requests};
use dogwatch::{NotOwner, Ring, Tenure, Watch, inspect};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::ObjectMeta;
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use tokio::sync::mpsc;

use crate::common::{equal, eventually, throughout};
use crate::support::*;

async fn create_config(client: &Client, namespace: &str, name: &str) -> kube::Result<ConfigMap> {
    let config = ConfigMap {
        metadata: ObjectMeta { name: Some(name.into()), ..Default::default() },
        ..Default::default()
    };
    Api::namespaced(client.clone(), namespace).create(&Default::default(), &config).await
}

struct SetOnDrop(Arc<AtomicBool>);

impl Drop for SetOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_end_of_a_tenure_cancels_its_reconciles_and_refuses_its_writes() {
    let plane = plane_with_widgets().await;
    let (tenures_in, mut tenures) = mpsc::channel(8);
    let was_dropped = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&was_dropped);
    let endless = move |_: Arc<Widget>, _: Arc<()>| {
        let (tenures_in, guard) = (tenures_in.clone(), SetOnDrop(Arc::clone(&flag)));
        async move {
            let _guard = guard;
            tenures_in.send(Tenure::current().unwrap()).await.unwrap();
            std::future::pending::<kube::Result<_>>().await
        }
    };
    let a = Member::start(&plane, "a", |ring| {
        ring.controller::<Widget>(watcher::Config::default()).reconcile(endless, retry, Arc::new(()));
    })
    .await;
    let b = Member::start(&plane, "b", widgets).await;
    b.holds(1).await;
    a.holds(1).await;
    eventually("the ring has settled", async || a.held() != b.held() && b.held().len() == 1).await;
    let (own, foreign) = (a.held()[0], b.held()[0]);

    // Outside a reconcile, the target's namespace decides. Reads are free.
    assert!(Tenure::current().is_none());
    create_config(&a.client, own, "mine").await.unwrap();
    let refusal = create_config(&a.client, foreign, "theirs").await.unwrap_err();
    assert!(NotOwner::of(&refusal).unwrap().to_string().contains(foreign), "{refusal}");
    assert!(NotOwner::of(&create_config(&a.client, own, "mine").await.unwrap_err()).is_none());
    assert_eq!(a.proxy.count(Requests::writes().namespace(foreign)), 0);
    assert!(
        Api::<ConfigMap>::namespaced(a.client.clone(), foreign).get_opt("theirs").await.unwrap().is_none()
    );

    // kube's own client would send this sixteen times, the last long after any check of ownership.
    let throttle = a
        .proxy
        .inject(Requests::writes().resource("configmaps"), Fault::TooManyRequests(Duration::from_secs(1)));
    assert!(
        matches!(create_config(&a.client, own, "once").await, Err(kube::Error::Api(status)) if status.code == 429)
    );
    assert_eq!(throttle.hits(), 1);
    throttle.lift();

    put_widget(&plane, own, "slow", 1).await;
    let tenure = tenures.recv().await.unwrap();
    assert_eq!(tenure.shard(), dogwatch::shard_of(own, 2));
    assert!(tenure.is_valid() && !tenure.token().is_cancelled() && !was_dropped.load(Ordering::SeqCst));

    // A write of unknown fate holds the shard until it can no longer land, which is at its deadline.
    let stall = a.proxy.inject(Requests::writes().resource("configmaps"), Fault::Silence);
    let (client, sent) = (a.client.clone(), std::time::Instant::now());
    let stalled = tokio::spawn(async move { create_config(&client, own, "stalled").await });
    eventually("the write is under way", async || stall.hits() == 1).await;
    inspect::set_draining(&plane.client(), "default", "widgets", "a", true).await.unwrap();
    b.holds(2).await;
    assert!(sent.elapsed() >= Duration::from_secs(4), "the shard moved after {:?}", sent.elapsed());
    assert!(stalled.await.unwrap().is_err());

    assert!(!tenure.is_valid() && tenure.token().is_cancelled() && was_dropped.load(Ordering::SeqCst));
    assert!(NotOwner::of(&create_config(&a.client, own, "late").await.unwrap_err()).is_some());
    assert_eq!(a.metric(r#"dogwatch_refused_writes_total{reason="not_owner"}"#).await, 2.0);
    eventually("the successor finishes the work", async || is_served(&plane, own, "slow").await).await;

    // The last replica releases its Leases on the way out.
    a.stop().await;
    b.stop().await;
    let status = inspect::status(&plane.client(), "default", "widgets").await.unwrap();
    assert!(
        status.members.is_empty() && status.shards.iter().all(|shard| shard.holder.is_none()),
        "{status:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_essential_feed_pauses_its_own_controller_and_an_auxiliary_one_pauses_nothing() {
    let plane = plane_with_widgets().await;
    let seen = Arc::new(std::sync::Mutex::new(Vec::new()));
    let note = async |config: Arc<ConfigMap>, seen: Arc<std::sync::Mutex<Vec<String>>>| {
        seen.lock().unwrap().push(config.name_any());
        Ok::<_, kube::Error>(dogwatch::Action::await_change())
    };
    let (all, mut secrets) = (watcher::Config::default, None);
    let register = |ring: &Ring| {
        let auxiliary = Watch::<Secret>::new(all()).auxiliary();
        ring.controller::<Widget>(all()).owns(auxiliary).reconcile(serve, retry, Arc::new(ring.client()));
        ring.controller::<ConfigMap>(all()).owns::<Secret>(all()).reconcile(note, retry, Arc::clone(&seen));
        secrets = Some(ring.cache::<Secret>(all()));
    };
    let member = Member::start(&plane, "a", register).await;
    let secrets = secrets.unwrap();
    member.holds(2).await;
    // Three mentions share one feed, whose next watch may open before the last is seen to close.
    assert!(member.proxy.count_open(Requests::watches().resource("secrets")) < 3);

    let forbidden = member.proxy.inject_now(Requests::watches().resource("secrets"), Fault::Forbidden);
    eventually("the feed is quarantined", async || {
        equal(member.metric("dogwatch_quarantined_feeds").await, 1.0)
    })
    .await;
    assert!(!secrets.is_proven(NAMESPACES[0]));
    create_config(&plane.client(), NAMESPACES[0], "waits").await.unwrap();
    serve_new_widgets(&plane, "goes-on").await;
    let has_seen = || seen.lock().unwrap().contains(&"waits".to_owned());
    throughout(Duration::from_secs(2), "the other controller is paused", async || !has_seen()).await;
    assert!(member.handle.is_ready());

    forbidden.lift();
    eventually("it resumes", async || has_seen() && secrets.is_proven(NAMESPACES[0])).await;
}
