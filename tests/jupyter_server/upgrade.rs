//! Taking over the sessions that the last release made.

use serde_json::{Value, json};

use crate::access::admitting;
use crate::edits::{run, sleep_and_wake};
use crate::world::*;

/// What changes when a pod is restarted: each StatefulSet's spec, each pod, and the credentials.
async fn workloads(world: &World) -> Vec<Value> {
    let specs = world.list(SETS).await.into_iter().map(|set| json!([set["metadata"]["uid"], set["spec"]]));
    specs.chain(world.list("pods").await).chain(world.list("secrets").await).collect()
}

#[tokio::test]
#[ignore = "needs the released build"]
async fn full_an_upgrade_from_the_released_build_restarts_no_session() {
    let released = std::env::var_os("DOGWATCH_RELEASED").expect("DOGWATCH_RELEASED=$(.ci/released)");
    let world = World::start().await.with_notebooks();
    let old = world.replica("old").program(released).start().await;
    let pod = json!({"containers": [{"name": "server", "image": "jupyter:1"}]});
    let notebook = json!({"metadata": {"name": "notebook"}, "spec": {"template": {"spec": pod}}});
    world.create("Notebook", notebook).await;
    world.run_pod("notebook", pod_status(true, &now())).await;
    world.until("Notebook", "notebook", "/status/conditions/0/status", "True").await;
    let servers = [("plain", json!({})), ("guarded", admitting(&["jane"])), ("edited", admitting(&["jane"]))];
    for (name, spec) in &servers {
        run(&world, name, spec.clone()).await;
    }
    // The release ignores this edit. Today's build applies it, but only at the next start.
    world.patch(SERVERS, "edited", json!({"spec": {"auth": {"token": "second"}}})).await;
    world.until_at_rest(&old).await;
    let before = workloads(&world).await;

    let new = world.replica("new").start().await;
    old.stop().await;
    // Each session is shown to be served: its status follows its pod.
    for (name, _) in &servers {
        world.set_status(SETS, name, json!({"replicas": 1})).await;
        world.until(SERVERS, name, "/status/children/statefulset/status/replicas", 1).await;
    }
    world.set_status(SETS, "notebook", json!({"replicas": 1, "readyReplicas": 1})).await;
    world.until("Notebook", "notebook", "/status/readyReplicas", 1).await;
    let writes = world.until_at_rest(&new).await;
    assert_eq!(workloads(&world).await, before);
    assert!(!writes.iter().any(|write| write.starts_with("delete")), "{writes:?}");
    for (name, pending) in
        [("plain", json!([])), ("guarded", json!([])), ("edited", json!(["spec.auth.token"]))]
    {
        assert_eq!(world.explain(name).await["pendingEdits"], pending, "{name}");
    }

    for (name, _) in &servers {
        let exposed = world.token(name).await;
        assert!(world.get(SETS, name).await.to_string().contains(&exposed), "{name}");
        let (started, token) = (sleep_and_wake(&world, name).await.to_string(), world.token(name).await);
        assert!(token != exposed && !started.contains(&exposed) && !started.contains(&token), "{started}");
    }
}
