//! A feed alone on a real API server, for what cannot be seen from outside a replica.

#![allow(clippy::unwrap_used)]

use std::any::TypeId;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Api, ApiResource, ObjectMeta};

use super::{Identity, Object, Running, Upstream, WatchedKind};
use crate::client::Transport;
use crate::observe::Metrics;
use crate::protocol::{FeedOrder, Moment, Shard, Timing, millis, secs};
use crate::runtime::ring_link::RingLink;
use crate::testbed::{ControlPlane, Fault, Proxy, Requests};

/// Its shard, one of two, joins the running feed.
const JOINING: &str = "north";

fn order(shards: &[Shard]) -> FeedOrder {
    FeedOrder {
        shards: shards.into(),
        needed: shards.into(),
        recheck_since: Moment::default(),
        shard_count: 2,
    }
}

fn config_maps(proxy: &Proxy) -> Arc<WatchedKind> {
    let (metrics, ring) = (Arc::new(Metrics::new().unwrap()), Arc::new(RingLink::new(Timing::new(secs(15)))));
    ring.set_shard_count(2);
    let transport = Transport::new(proxy.config(), "test", Arc::clone(&metrics)).unwrap();
    let upstream = Arc::new(Upstream::new(transport, ring, "/api/v1/namespaces".into()));
    let identity = Identity {
        rust_type: TypeId::of::<()>(),
        api: ApiResource::erase::<ConfigMap>(&()),
        is_namespaced: true,
        metadata_only: false,
        label_selector: String::new(),
        field_selector: String::new(),
        within: None,
        trim: None,
    };
    let decode = Box::new(|_: &str| Ok(Arc::new(()) as Object));
    Arc::new(WatchedKind::new(identity, 500, decode, |_| None, upstream, metrics))
}

async fn until(what: &str, holds: impl Fn() -> bool) {
    for _ in 0..600 {
        if holds() {
            return;
        }
        tokio::time::sleep(millis(50)).await;
    }
    panic!("waited in vain until {what}");
}

#[tokio::test]
async fn a_joining_shard_misses_nothing_in_an_old_list_and_hoards_no_deletes_while_lists_fail() {
    let plane = ControlPlane::start().await.unwrap();
    plane.create_namespaces([JOINING]).await.unwrap();
    let (api, proxy) = (Api::namespaced(plane.client(), JOINING), Proxy::builder(plane.config()));
    let create = async |name: &str| {
        let metadata = ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() };
        let made = api.create(&Default::default(), &ConfigMap { metadata, ..ConfigMap::default() }).await;
        made.unwrap().metadata.resource_version
    };
    let (proxy, joining) = (proxy.start().unwrap(), crate::shard_of(JOINING, 2));
    let (kind, lists) = (config_maps(&proxy), || Requests::lists().resource("configmaps"));
    let Running { feed, .. } = &Running::start(&kind, "", &order(&[1 - joining]), secs(300), &Arc::default());
    until("the first shard is listed", || feed.report(Some(1 - joining), Moment::now()).loaded).await;

    // The watch passes this object by, and the first LIST for its shard is from before it was made.
    let version = create("passed-by").await;
    until("the watch has passed it", || {
        feed.chain.lock().cursor().map(crate::protocol::revision)
            >= version.as_deref().map(crate::protocol::revision)
    })
    .await;
    proxy.inject(lists().times(1), Fault::OldRevision(10));
    feed.direct(&order(&[0, 1]));
    until("the shard is listed", || feed.report(Some(joining), Moment::now()).loaded).await;
    let is_found = kind.get(JOINING, "passed-by").is_some();

    feed.direct(&order(&[1 - joining]));
    proxy.inject(lists(), Fault::InternalError);
    feed.direct(&order(&[0, 1]));
    for name in (0..20).map(|index| format!("short-lived-{index}")) {
        create(&name).await;
        api.delete(&name, &Default::default()).await.unwrap();
    }
    create("last").await;
    until("the watch has brought it all", || kind.get(JOINING, "last").is_some()).await;
    let remembered = feed.state.lock().partition(joining).unwrap().remembered_deletes();
    assert!(is_found && remembered < 10, "found: {is_found}, deletes remembered: {remembered}");
}
