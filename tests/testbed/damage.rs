//! Webhooks, a second API server and a restored etcd.

use std::time::{Duration, Instant};

use dogwatch::testbed::{ControlPlane, Requests};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, PostParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::common::{equal, eventually, start_when_calm};
use crate::fixture::{Fixture, Protocol, assert_silent, create, get, in_time, names, refusal};

const SECOND: Duration = Duration::from_secs(1);
const GADGETS: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: gadgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Gadget, plural: gadgets}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}
    - {name: v2, served: true, storage: false, schema: {openAPIV3Schema: {type: object}}}
";

#[tokio::test]
async fn a_control_plane_can_be_damaged() {
    let plane = start_when_calm(ControlPlane::builder().two_api_servers()).await;
    a_webhook_hangs_and_fails_open(&plane).await;
    a_conversion_webhook_goes_down(&plane).await;
    the_first_api_server_loses_etcd(&plane).await;
    a_restore_reuses_revisions(&plane).await;
}

async fn a_webhook_hangs_and_fails_open(plane: &ControlPlane) {
    let fixture = Fixture::new(plane, "webhook").await;
    let leases = Api::<Lease>::namespaced(fixture.fresh_client(), "webhook");
    let create_lease = async |name: &str| {
        let lease = serde_json::from_value(json!({"metadata": {"name": name}})).unwrap();
        in_time(leases.create(&PostParams::default(), &lease)).await.unwrap()
    };
    let error = plane.hanging_webhook(&["*"], 31 * SECOND).await.unwrap_err();
    assert!(error.to_string().contains("1 to 30"), "{error}");

    let chosen = plane.hanging_webhook(&["configmaps"], 30 * SECOND).await.unwrap();
    create_lease("spared").await;
    let api = fixture.api.clone();
    let mut held = tokio::spawn(async move { create(&api, "held").await });
    eventually("the create is held", async || chosen.hits() > 0).await;
    assert_silent(&mut held).await;
    chosen.lift().await.unwrap();
    in_time(held).await.unwrap().unwrap();

    let hits = chosen.hits();
    let all = plane.hanging_webhook(&["*"], SECOND).await.unwrap();
    let started = Instant::now();
    create_lease("late").await;
    assert!(started.elapsed() >= SECOND && all.hits() > 0);
    all.lift().await.unwrap();
    fixture.add("free").await;
    assert_eq!(chosen.hits(), hits);
    let audited = plane.audit(Requests::writes().resource("configmaps").namespace("default")).unwrap();
    assert!(audited.is_empty(), "{audited:?}");
}

async fn a_conversion_webhook_goes_down(plane: &ControlPlane) {
    let fixture = Fixture::new(plane, "conversion").await;
    plane.apply(GADGETS).await.unwrap();
    let error = plane.conversion_webhook("gadgets.example.com", "v3").await.unwrap_err();
    assert!(error.to_string().contains("no version v3"), "{error}");
    let webhook = plane.conversion_webhook("gadgets.example.com", "v2").await.unwrap();

    let kind = |version| ApiResource::from_gvk(&GroupVersionKind::gvk("example.com", version, "Gadget"));
    let [converted, stored] = ["v1", "v2"].map(|version| {
        Api::<DynamicObject>::namespaced_with(fixture.fresh_client(), "conversion", &kind(version))
    });
    converted.create(&PostParams::default(), &DynamicObject::new("a", &kind("v1"))).await.unwrap();
    webhook.take_down();
    let status = refusal(converted.get("a").await);
    assert!(status.message.contains("conversion webhook"), "{status:?}");
    stored.get("a").await.unwrap();
    webhook.bring_up().unwrap();
    converted.get("a").await.unwrap();
}

async fn assert_written_at(plane: &ControlPlane, fixture: &Fixture, expected: &[&str]) {
    eventually("the writes are audited", async || {
        let writes = plane.audit(Requests::writes().namespace(&fixture.namespace)).unwrap();
        let mine = writes.iter().filter(|write| write.user == fixture.user.name() && write.succeeded());
        equal(
            mine.map(|write| format!("{} at {}", write.name, write.api_server)).collect::<Vec<_>>(),
            expected,
        )
    })
    .await;
}

async fn the_first_api_server_loses_etcd(plane: &ControlPlane) {
    let fixture = Fixture::over(Protocol::Http2, plane, "cut").await;
    let stuck = fixture.fresh_client();
    create(&Api::namespaced(stuck.clone(), &fixture.namespace), "a").await.unwrap();
    let mut open = fixture.working_watch("b").await;

    plane.cut_first_api_server().unwrap();
    in_time(create(&fixture.fresh_api(), "c")).await.unwrap();
    tokio::join!(assert_silent(open.next()), assert_silent(fixture.api.get("a")));
    // What makes this fault hard to notice.
    let window = get(&format!("{}?watch=true&resourceVersion=0&timeoutSeconds=1", fixture.path()));
    let window = in_time(stuck.send(window)).await.unwrap();
    assert_eq!(window.status(), 200);
    let events = in_time(window.into_body().collect_bytes()).await.unwrap();
    assert_eq!(String::from_utf8_lossy(&events).matches("ADDED").count(), 2);

    plane.mend_first_api_server().await.unwrap();
    assert_eq!(open.next().await, "added c");
    create(&fixture.fresh_api(), "d").await.unwrap();
    assert_written_at(plane, &fixture, &["a at 1", "c at 2", "d at 1"]).await;
}

async fn a_restore_reuses_revisions(plane: &ControlPlane) {
    let fixture = Fixture::new(plane, "restore").await;
    let write = async |name: &str| -> u64 {
        create(&fixture.fresh_api(), name).await.unwrap().resource_version().unwrap().parse().unwrap()
    };
    write("kept").await;
    let snapshot = plane.snapshot_etcd().unwrap();
    for filler in 0..100 {
        fixture.add(&format!("filler-{filler}")).await;
    }
    let lost = write("lost").await;
    assert_written_at(plane, &fixture, &["kept at 1", "lost at 1"]).await;

    plane.restore_etcd(&snapshot).await.unwrap();
    assert!(write("later").await < lost);
    assert_eq!(names(&fixture.direct).await.unwrap(), ["kept", "later"]);
    assert_written_at(plane, &fixture, &["kept at 1", "lost at 1", "later at 1"]).await;
}
