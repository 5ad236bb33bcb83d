//! An operator that watches only metadata, in protobuf: Kubernetes' garbage collector.

use dogwatch::testbed::Requests;
use serde_json::{Value, json};

use super::crew::{Crew, Operator, TEAM};
use crate::common::{Namespace, equal, eventually};

const COLLECTOR: Operator = Operator::Script(
    r#"exec kube-controller-manager --controllers=garbagecollector --secure-port=0 --kube-api-qps=500 --kubeconfig "$KUBECONFIG""#,
);

fn owned(name: &str, owner: &Value) -> Value {
    let Value::Object(it) = &owner["metadata"] else { panic!("{owner}") };
    let reference = json!({"apiVersion": "v1", "kind": "Secret", "name": it["name"], "uid": it["uid"]});
    json!({"metadata": {"namespace": TEAM, "name": name, "ownerReferences": [reference]}})
}

#[tokio::test]
#[ignore = "slow"]
async fn full_the_garbage_collector_deletes_every_orphan_and_nothing_else() {
    let mut crew = Crew::new(COLLECTOR).await;
    crew.plane.apply(include_str!("widgets.yaml")).await.unwrap();
    let team = Namespace::existing(&crew.plane, TEAM);
    let owner = async |name| team.create("Secret", json!({"metadata": {"name": name}})).await;
    let (live, gone) = (owner("live").await, owner("gone").await);
    team.create("ConfigMap", owned("kept", &live)).await;
    for index in 0..50 {
        team.create("ConfigMap", owned(&format!("orphan-{index}"), &gone)).await;
    }
    let mut widget = owned("orphan", &gone);
    (widget["apiVersion"], widget["kind"]) = ("example.com/v1".into(), "Widget".into());
    crew.plane.apply_object(&widget).await.unwrap();
    team.delete("Secret", "gone").await;

    crew.replicas.push(crew.builder(&[]).spawn().await);
    let deleted = |resource| crew.plane.audit(Requests::verb("delete").resource(resource)).unwrap().len();
    eventually("the orphans are deleted", async || equal(["configmaps", "widgets"].map(deleted), [50, 1]))
        .await;
    assert_eq!(team.list("ConfigMap").await[0]["metadata"]["name"], "kept");
    team.delete("Secret", "live").await;
    eventually("the watch goes on after the list", async || team.list("ConfigMap").await.is_empty()).await;

    // Two pages. A streaming list that it could not read would have been followed by a plain one.
    assert_eq!(crew.replicas[0].proxy.count(Requests::lists().resource("configmaps")), 2);
    crew.assert_one_writer(1);
}
