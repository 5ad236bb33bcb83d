//! How `plan` is printed, and what its exit status means. The kinds' own tests cover what it finds.

use serde_json::json;

use crate::common::Replica;
use crate::support::{notebook, plane_with_notebooks, serve, tool};

#[tokio::test]
async fn plan_fails_only_when_a_pod_would_be_disturbed() {
    let plane = plane_with_notebooks().await;
    tool(&plane, "plan").await.exits(0).says(&["0 sessions"]);
    let replica = Replica::start(&plane, "a").await;
    serve(&plane, "team-a", "old").await;
    replica.stop().await;

    let labelled = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "team-b", "labels": {"b": "1"}}});
    plane.apply_object(&labelled).await.unwrap();
    plane.apply_object(&notebook("team-b", "new")).await.unwrap();
    let harmless =
        tool(&plane, "plan").await.exits(0).says(&["team-b", "Notebook/new", "create", "StatefulSet/new"]);
    harmless.says(&["2 sessions", "No running pod"]);

    let mut edited = notebook("team-a", "old");
    edited["spec"]["template"]["spec"]["containers"][0]["image"] = json!("newer");
    plane.apply_object(&edited).await.unwrap();
    tool(&plane, "plan")
        .await
        .exits(1)
        .says(&["Notebook/old", "restart"])
        .says(&["1 session would be restarted"]);

    for scope in ["-n team-b", "--namespace-selector b=1"] {
        let plan = tool(&plane, &format!("plan -o json {scope}")).await.exits(0).json();
        assert_eq!(plan["sessions"].as_array().unwrap().len(), 1, "{scope}");
    }
}
