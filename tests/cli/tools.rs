//! `status`, `drain` and `explain` on a live ring.

use dogwatch::testbed::{ControlPlane, Fault, Process, Requests, Rights};
use serde_json::{Value, json};

use crate::common::{LEASE_NAMESPACE, Replica, eventually};
use crate::support::{
    Ran, command, finish, namespace_of, notebook, plane_with_notebooks, serve, shares, tool,
};

async fn eventually_exits(plane: &ControlPlane, arguments: &str, code: i32, text: &str) -> Ran {
    eventually(&format!("`{arguments}` exits {code} and says {text}"), async || {
        let ran = tool(plane, arguments).await;
        if ran.code == code && ran.stdout.contains(text) { Ok(ran) } else { Err(ran) }
    })
    .await
}

#[tokio::test]
async fn status_and_drain_follow_a_ring() {
    let plane = plane_with_notebooks().await;
    tool(&plane, "status").await.exits(1).says(&["no ring"]);
    let (a, b) = tokio::join!(Replica::start(&plane, "a"), Replica::start(&plane, "b"));
    shares(&plane, &[("a", 6), ("b", 6)]).await;

    let healthy = tool(&plane, "status").await.exits(0).says(&["Ring", "dogwatch-system/dogwatch"]);
    assert!(!healthy.stdout.contains('\x1b'), "colour in a pipe");
    healthy.says(&["Health", "ok, 12 shards"]).says(&["a ", "serving", env!("CARGO_PKG_VERSION")]);
    let report = tool(&plane, "status -o json").await.exits(0).json();
    assert_eq!((report["shards"].as_array().unwrap().len(), &report["problems"]), (12, &json!([])));

    // Someone who may only read Leases in one namespace.
    let reader = plane.user("reader").await.unwrap();
    let leases = Rights::none().allow(&["list"], &["leases.coordination.k8s.io"]);
    reader.grant(leases.in_namespace(LEASE_NAMESPACE)).await.unwrap();
    let as_reader = async |arguments| finish(command(reader.kubeconfig(), arguments)).await;
    as_reader("status").await.exits(1).says(&["forbidden", "-n"]);
    as_reader("status -n dogwatch-system").await.exits(0);
    as_reader("drain a -n dogwatch-system").await.exits(1).says(&["cannot mark", "forbidden"]);

    let watch = command(plane.kubeconfig(), "status --watch -o json");
    let watch = Process::spawn(watch, plane.dir().join("watch.log")).unwrap();
    let holds = |line: Option<&str>, count: usize| {
        let report: Value = serde_json::from_str(line.unwrap_or_default()).unwrap_or_default();
        report["members"][0]["shards"].as_array().is_some_and(|shards| shards.len() == count)
    };
    eventually("the watch shows the ring", async || holds(watch.log().lines().next(), 6)).await;

    tool(&plane, "drain c").await.exits(1).says(&["no replica `c`", "a, b"]);
    let drained = tool(&plane, "drain a -o json").await.exits(0).json();
    assert_eq!(drained["moved"].as_array().unwrap().iter().filter(|it| it["to"] == "b").count(), 6);
    tool(&plane, "status").await.exits(0).says(&["a ", "drained"]).says(&["from a (drain"]);
    tool(&plane, "drain b").await.exits(1).says(&["no other replica", "nothing was changed"]);
    eventually("the watch shows the drain", async || holds(watch.log().lines().last(), 0)).await;
    tool(&plane, "drain a --undo").await.exits(0).says(&["a takes shards again"]);
    shares(&plane, &[("a", 6), ("b", 6)]).await;

    // A second ring, with a listed scope.
    plane.create_namespaces(["team-a"]).await.unwrap();
    let _other =
        Replica::builder(&plane, "c").args(["--ring", "other", "--namespace", "team-a"]).start().await;
    tool(&plane, "status").await.exits(1).says(&["several rings", "dogwatch-system/other"]);
    eventually_exits(&plane, "status --ring other", 0, "1 shard served").await.says(&["Scope", "team-a"]);
    tool(&plane, "explain team-b --ring other").await.exits(1).says(&["does not serve team-b"]);

    tokio::join!(a.stop(), b.stop());
    let ended = eventually_exits(&plane, "status --ring dogwatch", 1, "no replica is running").await;
    ended.says(&["nobody serves shards 0, 1, 2"]);
}

#[tokio::test]
async fn explain_says_who_serves_a_session_and_what_holds_it_up() {
    let plane = plane_with_notebooks().await;
    let a = Replica::start(&plane, "a").await;
    shares(&plane, &[("a", 12)]).await;
    let team = namespace_of(&plane, "a").await;
    serve(&plane, &team, "new").await;
    let mut stopped = notebook(&team, "resting");
    stopped["metadata"]["annotations"] = json!({"kubeflow-resource-stopped": "2026-01-01T00:00:00Z"});
    plane.apply_object(&stopped).await.unwrap();

    let overview = tool(&plane, &format!("explain {team}")).await.exits(0);
    let overview = overview.says(&["Served by", "a"]).says(&["Watches", "proven"]);
    overview.says(&["Notebook/new", "starting"]).says(&["Notebook/resting", "stopped"]);
    let report = tool(&plane, &format!("explain {team}/resting -o json")).await.exits(0).json();
    assert_eq!(
        (&report["shard"]["holder"], &report["sessions"][0]["state"]),
        (&json!("a"), &json!("stopped"))
    );
    tool(&plane, &format!("explain {team}/absent")).await.exits(1).says(&["no session", "absent"]);
    tool(&plane, "explain absent").await.exits(1).says(&["namespace absent does not exist"]);

    plane.apply_object(&notebook(&team, "has.dot")).await.unwrap();
    eventually_exits(&plane, &format!("explain {team}/has.dot"), 1, "Notebook/has.dot: ").await;

    // A session's owner may not read the ring, and still learns about the session.
    let owner = plane.user("owner").await.unwrap();
    owner.grant(Rights::all().in_namespace(&team)).await.unwrap();
    let own = finish(command(owner.kubeconfig(), &format!("explain {team}/resting"))).await;
    own.says(&["State", "stopped"]).says(&["forbidden"]);

    let fault = a.proxy.inject_now(Requests::watches().resource("pods"), Fault::Forbidden);
    let held_up = eventually_exits(&plane, &format!("explain {team}/new"), 1, "quarantined").await;
    held_up.says(&["a: ", "pods", "403"]);
    tool(&plane, "status").await.exits(1).says(&["a (shards 0, 1", "pods"]);
    tool(&plane, "doctor").await.exits(1).says(&["problem", "ring", "pods"]);
    fault.lift();
    eventually_exits(&plane, "status", 0, "ok").await;
}
