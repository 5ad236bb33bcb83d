//! What only has the name of a Notebook's pod or Service is not the Notebook's.

use futures::FutureExt;
use serde_json::{Value, json};

use crate::common::{eventually, plane_with_crds, side_by_side};
use crate::culling::{culler, stale};
use crate::servers::{Answer, Servers};
use crate::team::*;

const RESTART: &str = "dogwatch.dev/restart";

/// Creates a Notebook that asks for a restart of the pod that is named after it, and sees the pod stay.
async fn assert_restart_is_refused(team: &Team<'_>, name: &str) {
    let pod = team.get("Pod", &format!("{name}-0")).await;
    let tied = format!("pod/{}", pod["metadata"]["uid"].as_str().unwrap());
    team.notebook(name, json!({})).await;
    for request in [tied.as_str(), "true"] {
        team.annotate(name, RESTART, request).await;
        eventually("the request is removed", async || team.annotation(name, RESTART).await.is_none()).await;
        assert_eq!(team.get("Pod", &format!("{name}-0")).await, pod, "{request}");
    }
}

#[tokio::test]
async fn a_namesake_is_not_deleted_mirrored_relayed_or_probed() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let _replica = culler(&plane, "only", &servers.url).start().await;

    let of_a_statefulset = async {
        let spec =
            json!({"selector": {"matchLabels": {"notebook-name": "db"}}, "template": pod_template("db")});
        team.create("StatefulSet", "db", json!({"spec": spec})).await;
        team.run_pod("db", HOUR).await;
        assert_restart_is_refused(&team, "db").await;
    };
    let of_nobody = async {
        team.pod("bare", pod_template("bare"), HOUR).await;
        assert_restart_is_refused(&team, "bare").await;
    };
    let mirrored = async {
        team.pod("shown", pod_template("shown"), HOUR).await;
        team.notebook("shown", json!({})).await;
        let notebook = team.until("Notebook", "shown", "/status/readyReplicas", 0).await;
        assert_eq!(notebook["status"]["conditions"], json!([]));
        assert_eq!(team.explain("shown").await["state"], "starting");
    };
    let relayed = async {
        team.pod("told", pod_template("told"), HOUR).await;
        team.notebook("told", json!({})).await;
        team.until_exists("Service", "told").await;
        team.post("theirs", ("Pod", "told-0"), "Warning", "BackOff").await;
        for reason in ["First", "Second"] {
            team.post(&reason.to_lowercase(), ("StatefulSet", "told"), "Normal", reason).await;
            team.event("told", reason, "Reissued").await;
        }
        assert_eq!(team.events("told", "BackOff").await, [Value::Null; 0]);
        // The Event was only early, if the pod turns out to be the Notebook's.
        team.adopt_pod("told").await;
        team.event("told", "BackOff", "Reissued from pod/told-0").await;
    };
    let probed = async {
        team.create("Service", "shadowed", json!({"spec": {"ports": [{"port": 80}]}})).await;
        servers.kernels("shadowed", Answer::no_kernels());
        team.old_notebook("shadowed", stale()).await;
        eventually("it is judged", async || {
            servers.probes("shadowed") > 0 || !team.events("shadowed", "IdlenessUnknown").await.is_empty()
        })
        .await;
        assert_eq!(servers.probes("shadowed"), 0);
        team.event("shadowed", "IdlenessUnknown", "does not own the Service").await;
    };
    side_by_side([
        ("the pod of another StatefulSet", of_a_statefulset.boxed_local()),
        ("a pod without an owner", of_nobody.boxed_local()),
        ("its status", mirrored.boxed_local()),
        ("its Events", relayed.boxed_local()),
        ("another's Service", probed.boxed_local()),
    ])
    .await;
}
