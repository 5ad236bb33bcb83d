//! What the tools say of the replicas' nodes and pods. No kubelet runs here, as on a node where it hangs.

use dogwatch::testbed::{ControlPlane, Requests, Rights};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Api;
use kube::api::Patch;
use serde_json::{Value, json};

use crate::common::{LEASE_NAMESPACE, Replica, eventually};
use crate::support::{command, finish, has_line, plane_with_notebooks, tool};

/// Starts a replica, and makes the pod that it would run in.
async fn start_in_pod(
    plane: &ControlPlane,
    name: &str,
    node: &str,
    flags: &[&str],
    mut spec: Value,
) -> Replica {
    let replica = Replica::builder(plane, name).env("DOGWATCH_NODE", node).args(flags).start().await;
    let arguments = [&["run"], flags].concat();
    spec["containers"] = json!([{"name": "a", "image": "a", "args": arguments}]);
    spec["nodeName"] = node.into();
    let metadata = json!({"namespace": LEASE_NAMESPACE, "name": name});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    plane.apply_object(&pod).await.unwrap();
    replica
}

#[tokio::test]
async fn doctor_warns_of_one_node_only_if_another_could_take_a_replica() {
    let plane = plane_with_notebooks().await;
    let term = json!({"matchExpressions": [{"key": "pool", "operator": "In", "values": ["system"]}]});
    let spec = json!({
        "nodeSelector": {"os": "linux"},
        "tolerations": [{"key": "dedicated", "value": "operators"}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}},
    });
    let start = |name| start_in_pod(&plane, name, "crowded", &[], spec.clone());
    let _replicas = tokio::join!(start("a"), start("b"));
    tool(&plane, "status").await.says(&["REPLICA", "NODE"]).says(&["a ", "crowded"]).says(&["b ", "crowded"]);

    let add_node = async |name: &str, os: &str, pool: &str, spec: Value| {
        let metadata = json!({"name": name, "labels": {"os": os, "pool": pool}});
        plane.apply_object(&json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata})).await.unwrap();
        let nodes = Api::<Node>::all(plane.client());
        nodes.patch(name, &Default::default(), &Patch::Merge(json!({"spec": spec}))).await.unwrap();
    };
    let tainted = |value| json!({"taints": [{"key": "dedicated", "value": value, "effect": "NoSchedule"}]});
    add_node("crowded", "linux", "system", json!({"taints": []})).await;
    add_node("cordoned", "linux", "system", json!({"taints": [], "unschedulable": true})).await;
    add_node("other-os", "windows", "system", json!({"taints": []})).await;
    add_node("other-pool", "linux", "users", json!({"taints": []})).await;
    add_node("reserved", "linux", "system", tainted("gpus")).await;
    tool(&plane, "doctor").await.says(&["ok", "all 2 replicas run on crowded", "no other node"]);
    add_node("spare", "linux", "system", tainted("operators")).await;
    tool(&plane, "doctor").await.says(&["warning", "all 2 replicas run on crowded", "spare could take one"]);
}

#[tokio::test]
async fn a_terminating_replica_is_named_and_its_settings_are_not_the_rings() {
    let plane = plane_with_notebooks().await;
    plane.create_namespaces(["kept", "dropped"]).await.unwrap();
    let _replicas = tokio::join!(
        start_in_pod(&plane, "a-old", "hung", &["--namespace=kept,dropped"], json!({})),
        start_in_pod(&plane, "b-new", "fine", &["--namespace=kept"], json!({})),
    );
    let pods = Api::<Pod>::namespaced(plane.client(), LEASE_NAMESPACE);
    pods.delete("a-old", &Default::default()).await.unwrap();

    let status = tool(&plane, "status").await.says(&["a-old", "terminating"]);
    assert!(!has_line(&status.stdout, &["Scope", "dropped"]), "{status:?}");
    tool(&plane, "doctor").await.says(&["settings", "the pod b-new"]);
    tool(&plane, "explain dropped").await.says(&["does not serve dropped"]);
    let named = eventually("status names it", async || {
        let ran = tool(&plane, "status").await;
        if has_line(&ran.stdout, &["a-old:", "Terminating", "hung"]) { Ok(ran) } else { Err(ran) }
    });
    let named = named.await.exits(1);

    // Someone who may read only Leases gets what they say, and is refused nothing.
    let reader = plane.user("reader").await.unwrap();
    let leases = Rights::none().allow(&["list", "get"], &["leases.coordination.k8s.io"]);
    reader.grant(leases.in_namespace(LEASE_NAMESPACE)).await.unwrap();
    let limited = finish(command(reader.kubeconfig(), &format!("status -n {LEASE_NAMESPACE}"))).await;
    limited.says(&["a-old", "serving", "hung"]);
    let audit = plane.audit(Requests::all()).unwrap();
    assert!(!audit.iter().any(|it| it.user == reader.name() && it.code == 403));

    let remedy = named.stdout.split('`').find_map(|it| it.strip_prefix("dogwatch ")).unwrap();
    tool(&plane, &format!("{remedy} --timeout=0s")).await.exits(0);
    let (status, doctor) = (tool(&plane, "status").await, tool(&plane, "doctor").await);
    assert!(
        !status.stdout.contains("Terminating") && !doctor.stdout.contains("--undo"),
        "{status:?} {doctor:?}"
    );
}
