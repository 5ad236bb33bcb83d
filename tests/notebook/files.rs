//! A Notebook whose files go with its pod is told so, and no fault ends it.

use serde_json::json;

use crate::common::{eventually, plane_with_crds};
use crate::culling::{culler, stale};
use crate::servers::{Answer, Servers};
use crate::team::*;

#[tokio::test]
async fn the_warning_and_the_tools_say_when_a_stop_erases_the_files() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let _replica = culler(&plane, "only", &servers.url).start().await;
    for (name, patch, loses_files) in [("scratch", json!({}), true), ("kept", with_claim(), false)] {
        servers.kernels(name, Answer::kernel("idle", &ago(HOUR * 11 / 12)));
        team.old_notebook(name, patch).await;
        let warning = team.event(name, "CullingSoon", "will be stopped").await["message"].to_string();
        assert_eq!(warning.contains("its files"), loses_files, "{warning}");
        eventually("its stop is stored", async || team.explain(name).await["stopsAt"].is_string()).await;
        assert_eq!(team.explain(name).await["losesFiles"], loses_files);
        let explained = printed(&plane, &["explain", &format!("team/{name}")]).await;
        assert_eq!(explained.contains("its files"), loses_files, "{explained}");
        let listed = printed(&plane, &["sessions", "-n", "team"]).await;
        let row = listed.lines().find(|row| row.contains(name)).unwrap();
        assert_eq!(row.contains("its files go"), loses_files, "{row}");
    }
}

#[tokio::test]
async fn no_fault_stops_a_notebook_that_holds_the_only_copy_of_its_files() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let flags = ["--cull-unreachable-time=1s", "--cull-failed-time=1s"];
    let _replica = culler(&plane, "only", &servers.url).args(flags).start().await;
    for name in ["down", "crashes", "evicted"] {
        servers.kernels(name, Answer::Status(503));
        team.old_notebook(name, stale()).await;
    }
    let crashing = container("server", json!({"waiting": {"reason": "CrashLoopBackOff"}}));
    team.set_status("Pod", "crashes-0", json!({"containerStatuses": [crashing]})).await;
    // The kubelet has erased this one's files already.
    team.set_status("Pod", "evicted-0", json!({"phase": "Failed"})).await;

    team.until_stopped("evicted").await;
    for name in ["down", "crashes"] {
        team.assert_keeps_running(&servers, name).await;
        team.event(name, "NotCulled", "its files").await;
    }
}
