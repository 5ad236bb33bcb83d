//! The control plane, its users and its audit log.

use dogwatch::testbed::{ControlPlane, Requests, Rights};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{DeleteParams, ListParams};
use serde_json::json;

use crate::common::{equal, eventually, start_plane, start_when_calm};
use crate::fixture::{Fixture, Protocol, client, client_from_file, create, in_time, names, refusal};

const WIDGETS: &str = "
# A kind, and at once an object of that kind.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}
    - {name: v0, served: false, storage: false, schema: {openAPIV3Schema: {type: object}}}
---
apiVersion: example.com/v1
kind: Widget
metadata: {name: first, namespace: elsewhere}
---
";

#[tokio::test]
async fn objects_rights_and_an_outage() {
    let plane = start_plane().await;
    if let Ok(wanted) = std::env::var("TESTBED_KUBERNETES_VERSION") {
        let version = plane.client().apiserver_version().await.unwrap().git_version;
        assert!(version.contains(&wanted), "{version}");
    }
    assert!(plane.cut_first_api_server().unwrap_err().to_string().contains("two_api_servers"));
    manifests_are_applied(&plane).await;
    rights_change_at_once(&plane).await;
    tokio::join!(a_rotated_token_gets_401(&plane), only_writes_are_audited(&plane));
    the_api_server_comes_back(&plane).await;
}

async fn manifests_are_applied(plane: &ControlPlane) {
    plane.create_namespaces(["widgets", "widgets"]).await.unwrap();
    let applied = plane.apply_in("widgets", WIDGETS).await.unwrap();
    let namespaces: Vec<_> = applied.iter().map(|object| object.metadata.namespace.as_deref()).collect();
    assert_eq!(namespaces, [None, Some("widgets")]);

    let spec = json!({"containers": [{"name": "main", "image": "none"}]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec});
    assert_eq!(
        plane.apply(&pod.to_string()).await.unwrap()[0].metadata.namespace.as_deref(),
        Some("default")
    );

    for (manifest, cause) in [
        ("a: [", "cannot parse the manifest"),
        ("{apiVersion: v1, kind: Pod, metadata: {}}", "lacks apiVersion, kind or metadata.name"),
        ("{apiVersion: v1, kind: Gadget, metadata: {name: g}}", "cannot apply Gadget g"),
        ("{apiVersion: v1, kind: Pod, metadata: {name: empty}}", "spec.containers: Required value"),
    ] {
        let error = plane.apply(manifest).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

async fn rights_change_at_once(plane: &ControlPlane) {
    plane.create_namespaces(["mine"]).await.unwrap();
    let user = plane.user("reader").await.unwrap();
    let client = client_from_file(user.kubeconfig()).await;
    let (mine, everywhere) = (Api::namespaced(client.clone(), "mine"), Api::all(client.clone()));
    assert!(refusal(names(&mine).await).message.contains(user.name()));

    let reading = Rights::none().allow(&["list"], &["configmaps", "leases.coordination.k8s.io"]);
    let role = user.grant(reading.in_namespace("mine")).await.unwrap();
    names(&mine).await.unwrap();
    Api::<Lease>::namespaced(client, "mine").list(&ListParams::default()).await.unwrap();
    assert_eq!(refusal(names(&everywhere).await).code, 403);
    assert_eq!(refusal(create(&mine, "a").await).code, 403);

    // Revoking one grant must not wait for the rights that another still gives.
    let all = user.grant(Rights::all()).await.unwrap();
    role.revoke().await.unwrap();
    for _ in 0..5 {
        names(&mine).await.unwrap();
        all.revoke().await.unwrap();
        assert_eq!(refusal(names(&mine).await).code, 403);
        all.restore().await.unwrap();
    }
    assert!(plane.user("reader").await.unwrap_err().to_string().contains("already exists"));
    assert!(plane.user("../reader").await.unwrap_err().to_string().contains("is invalid"));
}

async fn a_rotated_token_gets_401(plane: &ControlPlane) {
    let fixture = Fixture::new(plane, "rotation").await;
    let mut old = fixture.proxy.config();
    old.auth_info.token =
        Some(std::fs::read_to_string(old.auth_info.token_file.take().unwrap()).unwrap().into());
    let old = Api::<ConfigMap>::all(client(old));
    names(&old).await.unwrap();

    fixture.user.rotate_token().await.unwrap();
    assert_eq!(refusal(names(&old).await).code, 401);
    names(&fixture.fresh_api()).await.unwrap();
}

/// Waits until the audit log holds exactly these requests of the fixture's user.
async fn assert_audited(plane: &ControlPlane, fixture: &Fixture, expected: &[&str]) {
    eventually("the requests are audited", async || {
        let entries = plane.audit(Requests::all().namespace(&fixture.namespace)).unwrap();
        let mine = entries.iter().filter(|entry| entry.user == fixture.user.name());
        equal(
            mine.map(|e| format!("{} {}/{} {}", e.verb, e.resource, e.name, e.code)).collect::<Vec<_>>(),
            expected,
        )
    })
    .await;
}

async fn only_writes_are_audited(plane: &ControlPlane) {
    let fixture = Fixture::new(plane, "audit").await;
    fixture.working_watch("by-admin").await;
    names(&fixture.api).await.unwrap();
    create(&fixture.api, "a").await.unwrap();
    create(&fixture.api, "a").await.unwrap_err();
    assert_audited(plane, &fixture, &["create configmaps/a 201", "create configmaps/a 409"]).await;
}

async fn the_api_server_comes_back(plane: &ControlPlane) {
    let fixture = Fixture::new(plane, "outage").await;
    create(&fixture.api, "before").await.unwrap();
    let mut open = fixture.working_watch("proof").await;

    plane.kill_api_server();
    assert_eq!(open.next().await, "broken");
    let error = in_time(names(&fixture.api)).await.unwrap_err();
    assert!(!matches!(error, kube::Error::Api(_)), "{error:?}");

    plane.restart_api_server().await.unwrap();
    create(&fixture.api, "after").await.unwrap();
    assert_eq!(names(&fixture.direct).await.unwrap(), ["after", "before", "proof"]);
    assert_audited(plane, &fixture, &["create configmaps/before 201", "create configmaps/after 201"]).await;
}

#[tokio::test]
async fn reads_and_lease_holders_are_audited_on_request() {
    let plane = start_when_calm(ControlPlane::builder().audit_reads()).await;
    let fixture = Fixture::new(&plane, "audit").await;
    names(&fixture.api).await.unwrap();
    drop(fixture.working_watch("a").await);
    fixture.api.get("a").await.unwrap();
    assert_audited(
        &plane,
        &fixture,
        &["list configmaps/ 200", "watch configmaps/ 200", "get configmaps/a 200"],
    )
    .await;

    // The benchmark counts requests here, and HTTP/2 cancels a watch without closing its connection.
    let shared = Fixture::over(Protocol::Http2, &plane, "audit").await;
    for proof in ["a", "b"] {
        drop(shared.working_watch(proof).await);
    }
    shared.api.get("a").await.unwrap();
    assert_audited(
        &plane,
        &shared,
        &["watch configmaps/ 200", "watch configmaps/ 200", "get configmaps/a 200"],
    )
    .await;

    let lease = |spec| json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "l"}, "spec": spec});
    for spec in [json!({"holderIdentity": "a"}), json!({}), json!({"holderIdentity": "b"})] {
        plane.apply_object(&lease(spec)).await.unwrap();
    }
    plane.apply_object(&lease(json!({"holderIdentity": "c", "leaseDurationSeconds": -1}))).await.unwrap_err();
    Api::<Lease>::default_namespaced(plane.client()).delete("l", &DeleteParams::default()).await.unwrap();
    eventually("the holders are audited", async || {
        let writes = plane.audit(Requests::writes().resource("leases")).unwrap();
        assert!(writes.iter().all(|write| write.received < write.answered));
        let holders: Vec<_> = writes.iter().map(|write| write.lease_holder()).collect();
        equal(holders, [Some("a"), Some(""), Some("b"), None, Some("")])
    })
    .await;
    assert_audited(
        &plane,
        &fixture,
        &["list configmaps/ 200", "watch configmaps/ 200", "get configmaps/a 200"],
    )
    .await;
}

#[tokio::test]
async fn a_server_that_cannot_start_is_quoted() {
    let error =
        ControlPlane::builder().api_server_arg("--no-such-flag").start().await.unwrap_err().to_string();
    assert!(
        error.contains("kube-apiserver ended") && error.contains("unknown flag: --no-such-flag"),
        "{error}"
    );
}
