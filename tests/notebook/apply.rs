//! The library's `apply`, against what a real server makes of an object.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::ListParams;
use serde_json::{Value, json};

use crate::common::start_plane;
use crate::team::{Team, merged, pod_spec};

#[tokio::test]
async fn apply_writes_only_what_differs_and_removes_what_was_dropped() {
    let plane = start_plane().await;
    let team = Team::new(&plane, "team").await;
    let api = Api::<Deployment>::namespaced(plane.client(), "team");
    let desired = |patch: Value| -> Deployment {
        let resources = json!({"limits": {"cpu": "0.5", "memory": "1.2Gi"}});
        let server =
            json!({"name": "server", "image": "server", "env": [], "stdin": false, "resources": resources});
        let template = json!({"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [server], "nodeSelector": {"pool": "a"}}});
        let base = json!({"metadata": {"name": "a"}, "spec": {"selector": {"matchLabels": {"app": "a"}}, "template": template}});
        serde_json::from_value(merged(base, patch)).unwrap()
    };
    let wrote = async |desired: &Deployment| {
        let live = api.list(&ListParams::default()).await.unwrap().items.pop();
        dogwatch::apply(&api, "test", live.as_ref(), desired).await.unwrap().is_some()
    };
    let selector =
        async || team.get("Deployment", "a").await["spec"]["template"]["spec"]["nodeSelector"].take();

    let first = desired(json!({}));
    assert_eq!([wrote(&first).await, wrote(&first).await], [true, false]);
    team.patch("Deployment", "a", json!({"metadata": {"labels": {"theirs": "1"}}, "spec": {"replicas": 5}}))
        .await;
    assert!(!wrote(&first).await);

    let stale = api.get("a").await.unwrap();
    team.patch("Deployment", "a", pod_spec(json!({"nodeSelector": {"pool": "b"}}))).await;
    assert_eq!([wrote(&first).await, wrote(&first).await], [true, false]);
    assert_eq!(selector().await, json!({"pool": "a"}));

    let dropped = desired(pod_spec(json!({"nodeSelector": null})));
    let refused = dogwatch::apply(&api, "test", Some(&stale), &dropped).await.unwrap_err();
    assert!(matches!(&refused, kube::Error::Api(status) if status.code == 409), "{refused}");
    assert_eq!([wrote(&dropped).await, wrote(&dropped).await], [true, false]);
    assert_eq!(selector().await, Value::Null);
    assert_eq!(team.get("Deployment", "a").await["spec"]["replicas"], 5);

    let secrets = Api::<Secret>::namespaced(plane.client(), "team");
    let secret = |text| {
        serde_json::from_value(json!({"metadata": {"name": "s"}, "stringData": {"key": text}})).unwrap()
    };
    let live = dogwatch::apply(&secrets, "test", None, &secret("one")).await.unwrap();
    assert!(dogwatch::apply(&secrets, "test", live.as_ref(), &secret("one")).await.unwrap().is_none());
    assert!(dogwatch::apply(&secrets, "test", live.as_ref(), &secret("two")).await.unwrap().is_some());
}
