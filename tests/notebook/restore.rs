//! Children that come back from a backup, or are orphaned, are adopted as they are.

use dogwatch::testbed::{Fault, Requests};
use serde_json::{Value, json};

use crate::common::{eventually, plane_with_crds};
use crate::team::*;

const CHILDREN: [&str; 2] = ["StatefulSet", "Service"];
const OWNER: &str = "/metadata/ownerReferences/0/uid";

/// An object as a backup holds it.
fn saved(object: &Value, keeps_owner: bool) -> Value {
    let metadata = &object["metadata"];
    let owners = if keeps_owner { &metadata["ownerReferences"] } else { &Value::Null };
    let copy = json!({"metadata": {"annotations": metadata["annotations"], "ownerReferences": owners}, "spec": object["spec"]});
    merged(copy, json!({"spec": {"clusterIP": null, "clusterIPs": null}}))
}

async fn strip(team: &Team<'_>, kind: &str, name: &str) -> Value {
    team.patch(kind, name, json!({"metadata": {"ownerReferences": null}})).await
}

#[tokio::test]
async fn children_without_a_live_owner_are_adopted_and_no_pod_restarts() {
    let plane = plane_with_crds().await;
    let team = Team::new(&plane, "team").await;
    let first = replica(&plane, "first").start().await;
    let names = ["stale", "stripped", "orphaned", "changed"];
    for name in names {
        team.old_notebook(name, json!({})).await;
        // So that the generations in its mark are not those of a new object.
        if name != "changed" {
            team.patch("Notebook", name, pod_spec(json!({"priority": 1}))).await;
            team.until("StatefulSet", name, "/spec/template/spec/priority", 1).await;
        }
        team.until_exists("Service", name).await;
    }
    first.stop().await;

    let mut before = Vec::new();
    for name in names {
        let notebook = saved(&team.get("Notebook", name).await, false);
        team.delete("Notebook", name).await;
        let edit = if name == "changed" { pod_spec(json!({"priority": 2})) } else { json!({}) };
        let uid = team.create("Notebook", name, merged(notebook, edit)).await["metadata"]["uid"].take();
        for kind in CHILDREN {
            let back = if matches!(name, "orphaned" | "changed") {
                strip(&team, kind, name).await
            } else {
                let child = saved(&team.get(kind, name).await, name == "stale");
                team.delete(kind, name).await;
                team.create(kind, name, child).await
            };
            before.push((name, kind, uid.clone(), back));
        }
        team.adopt_pod(name).await;
    }
    let plans = [team.planned("stale").await, team.planned("changed").await];

    // Under other settings, which must not reach a running pod.
    let second = replica(&plane, "second").args(["--add-fsgroup=false"]).start().await;
    for (name, kind, uid, _) in &before {
        team.until(kind, name, OWNER, uid.clone()).await;
    }
    team.until("StatefulSet", "changed", "/spec/template/spec/priority", 2).await;
    team.settle().await;
    for (name, kind, _, back) in before.iter().filter(|(name, ..)| *name != "changed") {
        assert_eq!(team.get(kind, name).await["spec"], back["spec"], "{kind} {name}");
        assert_eq!(team.writes_to(&format!("{name}-0")), [""; 0]);
        assert_eq!(team.explain(name).await["state"], "running");
    }
    assert_eq!(plans[0], ["adopt StatefulSet/stale", "adopt Service/stale"]);
    assert_eq!(
        plans[1],
        ["adopt StatefulSet/changed", "restart StatefulSet/changed", "adopt Service/changed"]
    );

    // A deletion that orphans the children, of which the replica sees only the second half.
    let looks = || second.proxy.count(Requests::lists().resource("notebooks").namespace("team"));
    let (looked, unseen) =
        (looks(), second.proxy.inject(Requests::watches().resource("notebooks"), Fault::DropEvents));
    team.delete("Notebook", "orphaned").await;
    eventually("the deletion is dropped", async || unseen.hits() > 0).await;
    strip(&team, "StatefulSet", "orphaned").await;
    eventually("the Notebook is read afresh, twice", async || looks() >= looked + 2).await;
    assert_eq!(team.get("StatefulSet", "orphaned").await.pointer(OWNER), None);
}
