//! Taking over from Kubeflow's controller, and what happens when it comes back.

use dogwatch::testbed::{Requests, Rights, User};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use crate::common::{dogwatch, equal, eventually, plane_with_crds};
use crate::predecessor::*;
use crate::servers::{Answer, Servers};
use crate::team::*;

async fn plan(user: &User, args: &[&str]) -> (Option<i32>, String) {
    let mut command = dogwatch();
    command.env("KUBECONFIG", user.kubeconfig()).args(["plan", "--kinds", "notebook"]).args(args);
    let output = tokio::process::Command::from(command).output().await.unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

/// One Notebook's part of a plan in JSON, as its effects and whether it can be culled.
fn summary(plan: &str, name: &str) -> (Vec<String>, bool) {
    let plan: Value = serde_json::from_str(plan).unwrap();
    let session =
        plan["sessions"].as_array().unwrap().iter().find(|session| session["name"] == name).unwrap();
    let changes = session["changes"].as_array().unwrap().iter();
    (
        changes.map(|change| change["effect"].as_str().unwrap().to_owned()).collect(),
        session["cannotCull"].is_null(),
    )
}

fn effects(effects: &[&str]) -> Vec<String> {
    effects.iter().map(|effect| effect.to_string()).collect()
}

#[tokio::test]
async fn fifty_notebooks_of_mixed_vintages_are_adopted_as_planned_and_none_restarts() {
    let plane = plane_with_crds().await;
    let (team, late) = (Team::new(&plane, "team").await, Team::new(&plane, "late").await);
    let mut adoptees = Vec::new();
    for (number, vintage) in VINTAGES.into_iter().cycle().take(50).enumerate() {
        adoptees.push(leave_behind(&team, vintage, number).await);
    }
    // These changed while no controller ran.
    let (edited, stopped) =
        (leave_behind(&late, Vintage::Old, 90).await, leave_behind(&late, Vintage::Current, 91).await);
    let mut spec = user_spec(&edited.name);
    spec["containers"][0]["image"] = json!("jupyter:2");
    late.patch("Notebook", &edited.name, pod_spec(spec)).await;
    late.annotate(&stopped.name, STOPPED, "now").await;
    late.notebook("new", json!({})).await;
    late.notebook("no.good", json!({})).await;
    for adoptee in &adoptees[..3] {
        team.run_pod(&adoptee.statefulset, 48 * HOUR).await;
        team.annotate(&adoptee.name, LAST_ACTIVITY, ago(30 * HOUR)).await;
    }
    team.annotate("lab-1", "notebooks.kubeflow.org/server-type", "group-two").await;

    let reader = plane.user("reader").await.unwrap();
    let readable = ["notebooks.kubeflow.org", "statefulsets.apps", "services", "pods"];
    let _grant = reader.grant(Rights::none().allow(&["list"], &readable)).await.unwrap();
    let (code, table) = plan(&reader, &["--namespace", "team"]).await;
    assert!(code == Some(0) && table.contains("StatefulSet/nb-x5") && !table.contains("lab-90"), "{table}");
    let (code, all) = plan(&reader, &["-o", "json"]).await;
    assert_ne!(code, Some(0));
    for adoptee in &adoptees {
        assert_eq!(summary(&all, &adoptee.name).0, ["adopt"], "{}", adoptee.name);
    }
    assert_eq!(summary(&all, &edited.name).0, ["restart"]);
    assert_eq!(summary(&all, &stopped.name).0, ["stop"]);
    assert_eq!(summary(&all, "new").0, ["create", "create"]);
    assert_eq!(summary(&all, "no.good").0, ["blocked"]);

    let (_, guessed) = plan(&reader, &["-o", "json", "--enable-culling"]).await;
    assert_eq!(summary(&guessed, "lab-0"), (effects(&["adopt", "stop"]), true));
    assert_eq!(summary(&guessed, "lab-1"), (effects(&["adopt"]), false));
    let servers = Servers::start().await;
    servers.kernels("lab-0", Answer::kernel("busy", &ago(30 * HOUR)));
    servers.kernels("lab-1", Answer::no_kernels());
    let (_, probed) = plan(&reader, &["-o", "json", "--enable-culling", "--probe-via", &servers.url]).await;
    assert_eq!(summary(&probed, "lab-0"), (effects(&["adopt"]), true));
    assert_eq!(summary(&probed, "lab-1"), (effects(&["adopt", "stop"]), true));
    assert_eq!(summary(&probed, "lab-2"), (effects(&["adopt"]), false));
    assert!(plane.audit(Requests::writes()).unwrap().iter().all(|write| write.user != reader.name()));

    let specs = async || {
        let children = team.list("StatefulSet").await.into_iter().chain(team.list("Service").await);
        let adopted = children.filter(|child| child["metadata"]["labels"]["backup"] == "yes");
        adopted
            .map(|child| json!([child["metadata"]["uid"], child["metadata"]["generation"], child["spec"]]))
            .collect::<Vec<_>>()
    };
    let before = specs().await;
    assert_eq!(before.len(), 100);
    let first = replica(&plane, "first").start().await;
    for adoptee in &adoptees {
        team.until("Notebook", &adoptee.name, "/status/readyReplicas", 0).await;
    }
    assert_eq!(specs().await, before);
    assert_eq!(team.list("StatefulSet").await.len(), 50);
    let writes = || {
        let to_children = team.writes().into_iter().filter(|write| write.resource != "notebooks");
        to_children
            .filter(|write| !write.name.starts_with("settle"))
            .map(|write| (write.verb, write.resource))
            .collect::<Vec<_>>()
    };
    assert_eq!(writes(), vec![("patch".to_owned(), "statefulsets".to_owned()); 50], "one mark each");

    // The late edit is applied in the way that its template was rendered.
    let restarted =
        late.until("StatefulSet", &edited.name, "/spec/template/spec/containers/0/image", "jupyter:2").await;
    assert_eq!(restarted["spec"]["template"]["spec"]["securityContext"], json!({}));
    late.until("StatefulSet", &stopped.name, "/spec/replicas", 0).await;

    // Other settings change nothing, nor does somebody else's edit beside the template.
    first.stop().await;
    let injected = team.patch("StatefulSet", "lab-3", json!({"spec": {"revisionHistoryLimit": 2}})).await;
    let _second = replica(&plane, "second").env("ADD_FSGROUP", "False").start().await;
    team.settle().await;
    assert_eq!((writes().len(), team.get("StatefulSet", "lab-3").await), (50, injected));

    // A start renders afresh, and keeps the labels of others.
    for adoptee in [&adoptees[2], &adoptees[5]] {
        team.annotate(&adoptee.name, STOPPED, "now").await;
        team.until("StatefulSet", &adoptee.statefulset, "/spec/replicas", 0).await;
        team.annotate(&adoptee.name, STOPPED, Value::Null).await;
        let metadata = team.until("StatefulSet", &adoptee.statefulset, "/spec/replicas", 1).await["spec"]["template"]["metadata"].take();
        assert_eq!(metadata["annotations"], json!({"team": "blue"}));
        assert_eq!(metadata["labels"]["app"], adoptee.name);
        assert_eq!(
            metadata["labels"]["opendatahub.io/workbenches"].is_string(),
            adoptee.name != adoptee.statefulset
        );
    }
}

#[tokio::test]
async fn a_returning_predecessor_finds_its_own_pod_spec_and_gets_no_fight() {
    let plane = plane_with_crds().await;
    let team = Team::new(&plane, "team").await;
    let replica = replica(&plane, "only").start().await;
    team.notebook("lab", pod_spec(user_spec("lab"))).await;
    team.until("Notebook", "lab", "/status/readyReplicas", 0).await;

    // Its pass: overwrite the pod spec, erase the annotations. It repeats that whenever we write.
    let as_predecessor = PatchParams { field_manager: Some("manager".into()), ..PatchParams::default() };
    let pass = async || {
        let mut pass = pod_spec(rendered_spec(&team, "lab"));
        pass["metadata"]["annotations"] = Value::Null;
        team.api("StatefulSet").patch("lab", &as_predecessor, &Patch::Merge(pass)).await.unwrap()
    };
    assert_eq!(pass().await.metadata.generation, Some(1), "going back must restart nothing");
    eventually("the first erasure is repaired", async || {
        team.get("StatefulSet", "lab").await["metadata"]["annotations"][MARK].is_string()
    })
    .await;
    pass().await;
    assert_eq!(
        team.event("lab", "PredecessorActive", "Scale one of the two to zero").await["type"],
        "Warning"
    );

    let before = team.writes_to("lab");
    let status = Patch::Merge(json!({"status": {"containerState": {"waiting": {}}}}));
    team.api("Notebook").patch_status("lab", &as_predecessor, &status).await.unwrap();
    team.settle().await;
    assert_eq!(team.writes_to("lab"), before);
    assert_eq!(replica.metric("dogwatch_contested_notebooks", &[]).await, 1.0);
    assert!(replica.metric("dogwatch_predecessor_writes_total", &[("kind", "Notebook")]).await >= 2.0);
    eventually("it is logged", async || equal(replica.logged("another controller").len(), 1)).await;

    // Its user can still stop it, whichever controller is the one left running.
    team.annotate("lab", STOPPED, "now").await;
    team.until("StatefulSet", "lab", "/spec/replicas", 0).await;
}
