//! A Notebook's children and status, from its creation to its deletion.

use serde_json::{Value, json};

use crate::common::{equal, eventually, plane_with_crds};
use crate::team::*;

#[tokio::test]
async fn a_notebook_costs_three_writes_and_its_status_follows_its_pod() {
    let plane = plane_with_crds().await;
    let team = Team::new(&plane, "team").await;
    let first = replica(&plane, "first").args(["--notebook-metrics-names"]).start().await;

    let metadata = json!({
        "labels": {"tier": "gold", "statefulset": "hijack", "notebook-name": "hijack"},
        "annotations": {"sidecar": "on", "kubectl.example/x": "1", "notebooks.kubeflow.org/creator": "ada"},
    });
    let server =
        json!({"name": "server", "image": "jupyter:1", "ports": [], "resources": {"limits": {"cpu": 0.5}}});
    let spec = json!({"containers": [server, {"name": "a-sidecar", "image": "proxy"}], "hostUsers": true});
    let notebook = team.notebook("lab", merged(pod_spec(spec), json!({"metadata": metadata}))).await;
    team.until(
        "Notebook",
        "lab",
        "/status",
        json!({"readyReplicas": 0, "containerState": {}, "conditions": []}),
    )
    .await;

    let owners = json!([{
        "apiVersion": "kubeflow.org/v1beta1", "kind": "Notebook", "name": "lab", "uid": notebook["metadata"]["uid"],
        "controller": true, "blockOwnerDeletion": true,
    }]);
    let statefulset = team.get("StatefulSet", "lab").await;
    let template = &statefulset["spec"]["template"];
    assert_eq!(statefulset["metadata"]["ownerReferences"], owners);
    assert_eq!(statefulset["spec"]["selector"], json!({"matchLabels": {"statefulset": "lab"}}));
    assert_eq!(
        template["metadata"]["labels"],
        json!({"statefulset": "lab", "notebook-name": "lab", "tier": "gold"})
    );
    assert_eq!(template["metadata"]["annotations"], json!({"sidecar": "on"}));
    assert_eq!(template["spec"]["hostUsers"], true);
    assert_eq!(
        template["spec"]["containers"][0]["env"],
        json!([{"name": "NB_PREFIX", "value": "/notebook/team/lab"}])
    );
    let service = team.get("Service", "lab").await;
    assert_eq!(service["metadata"]["ownerReferences"], owners);
    assert_eq!(service["spec"]["selector"], json!({"statefulset": "lab"}));
    assert_eq!(
        service["spec"]["ports"],
        json!([{"name": "http-lab", "port": 80, "targetPort": 8888, "protocol": "TCP"}])
    );
    team.settle().await;
    assert_eq!(team.writes_to("lab"), ["create statefulsets", "create services", "patch notebooks status"]);

    // No container is called `lab`, and the kubelet lists the sidecar first.
    team.run_pod("lab", HOUR).await;
    let waiting = json!({"waiting": {"reason": "ErrImagePull"}});
    let states = |server| json!({"containerStatuses": [container("a-sidecar", json!({"running": {}})), container("server", server)]});
    team.set_status("Pod", "lab-0", states(waiting.clone())).await;
    team.until("Notebook", "lab", "/status/containerState", waiting).await;
    let running = json!({"running": {"startedAt": ago(HOUR)}});
    team.set_status("Pod", "lab-0", states(running.clone())).await;
    team.set_status("StatefulSet", "lab", json!({"replicas": 1, "readyReplicas": 1})).await;
    team.until("Notebook", "lab", "/status/containerState", running).await;
    let ready = team.until("Notebook", "lab", "/status/readyReplicas", 1).await;
    assert_eq!(ready["status"]["conditions"][0]["type"], "Ready");
    assert_eq!(team.explain("lab").await["state"], "running");
    assert_eq!(first.metric("notebook_create_total", &[("namespace", "team")]).await, 2.0);

    // A successor with other settings finds nothing to write.
    let before = team.writes_to("lab");
    let second =
        replica(&plane, "second").args(["--add-fsgroup=false", "--notebook-metrics-names"]).start().await;
    let running = [("namespace", "team")];
    eventually("the replicas count it once between them", async || {
        let split = second.metric("dogwatch_shards_held", &[]).await > 0.0;
        let sum = first.metric("notebook_running", &running).await
            + second.metric("notebook_running", &running).await;
        equal((split, sum), (true, 1.0))
    })
    .await;
    first.stop().await;
    team.settle().await;
    assert_eq!(team.writes_to("lab"), before);
    assert_eq!(second.metric("notebook_running", &running).await, 1.0);

    // Any value stops it. A label edit waits for the next start, and so does the new setting.
    team.patch("Notebook", "lab", json!({"metadata": {"labels": {"tier": null, "size": "large"}}})).await;
    team.annotate("lab", STOPPED, "false").await;
    let stopped = team.until("StatefulSet", "lab", "/spec/replicas", 0).await;
    assert_eq!(stopped["spec"]["template"], *template);
    assert!(second.get("/metrics").await.1.contains("notebook_running{namespace=\"team\"} 0"));
    team.delete("Pod", "lab-0").await;
    team.until("Notebook", "lab", "/status/conditions", json!([])).await;
    team.annotate("lab", STOPPED, Value::Null).await;
    let started = team.until("StatefulSet", "lab", "/spec/replicas", 1).await["spec"]["template"].take();
    assert_eq!(
        started["metadata"]["labels"],
        json!({"statefulset": "lab", "notebook-name": "lab", "size": "large"})
    );
    assert_eq!(started["spec"]["securityContext"], json!({}));
}

#[tokio::test]
async fn children_are_repaired_and_what_is_not_ours_is_left_alone() {
    let plane = plane_with_crds().await;
    let team = Team::new(&plane, "team").await;
    let _replica = replica(&plane, "only").start().await;
    team.notebook("lab", pod_spec(json!({"nodeSelector": {"pool": "a"}}))).await;
    let service = team.until_exists("Service", "lab").await;
    let template = team.get("StatefulSet", "lab").await["spec"]["template"].take();

    for kind in ["StatefulSet", "Service"] {
        team.delete(kind, "lab").await;
        team.until_exists(kind, "lab").await;
    }
    let theirs = json!({"metadata": {"labels": {"backup": "yes"}, "annotations": {"audit": "yes"}}});
    let broken = json!({"spec": {"selector": {"extra": "x"}, "ports": [{"port": 81}]}});
    team.patch("Service", "lab", merged(theirs.clone(), broken)).await;
    let repaired = team.until("Service", "lab", "/spec/ports", service["spec"]["ports"].clone()).await;
    assert_eq!(repaired["spec"]["selector"], service["spec"]["selector"]);
    let mut broken = template.clone();
    broken["spec"]["containers"][0]["command"] = json!(["false"]);
    team.patch("StatefulSet", "lab", merged(theirs, json!({"spec": {"replicas": 3, "template": broken}})))
        .await;
    let statefulset = team.until("StatefulSet", "lab", "/spec/template", template.clone()).await;
    assert_eq!(statefulset["spec"]["replicas"], 1);
    for child in [repaired, statefulset] {
        assert_eq!(
            [&child["metadata"]["labels"]["backup"], &child["metadata"]["annotations"]["audit"]],
            ["yes"; 2]
        );
    }

    // What `kubectl rollout restart` adds stays, or undoing it would be a second restart.
    let restart =
        json!({"spec": {"template": annotations(json!({"kubectl.kubernetes.io/restartedAt": "now"}))}});
    let restarted = team.patch("StatefulSet", "lab", restart).await;
    team.settle().await;
    assert_eq!(
        team.get("StatefulSet", "lab").await["metadata"]["generation"],
        restarted["metadata"]["generation"]
    );

    // An edit that only removes something reaches the pod too.
    team.patch("Notebook", "lab", pod_spec(json!({"nodeSelector": null}))).await;
    let edited = team.until("StatefulSet", "lab", "/spec/template/spec/nodeSelector", Value::Null).await;

    // The StatefulSet controller replaces a ready pod itself, and waits for ever on one that is not.
    team.run_pod("lab", HOUR).await;
    let progress = json!({"replicas": 1, "observedGeneration": edited["metadata"]["generation"], "updateRevision": "two"});
    team.set_status("StatefulSet", "lab", progress).await;
    team.settle().await;
    team.set_status("Pod", "lab-0", json!({"conditions": [{"type": "Ready", "status": "False"}]})).await;
    team.event("lab", "PodReplaced", "outdated spec").await;
    assert_eq!(team.get("Pod", "lab-0").await, Value::Null);

    // Open Data Hub's restart annotation is served once.
    let restart = "notebooks.opendatahub.io/notebook-restart";
    team.old_notebook("odh", json!({})).await;
    team.until("Notebook", "odh", "/status/conditions/0/status", "True").await;
    team.annotate("odh", restart, "true").await;
    eventually("the request is removed", async || team.annotation("odh", restart).await.is_none()).await;
    assert_eq!(team.writes_to("odh-0"), ["delete pods"]);

    // Someone else's StatefulSet has the name.
    let labels = json!({"app": "database"});
    let template = json!({"metadata": {"labels": labels}, "spec": template["spec"]});
    let foreign = team
        .create(
            "StatefulSet",
            "taken",
            json!({"spec": {"selector": {"matchLabels": labels}, "template": template}}),
        )
        .await;
    team.notebook("taken", annotations(json!({STOPPED: ""}))).await;
    assert_eq!(team.event("taken", "NameTaken", "StatefulSet taken").await["type"], "Warning");
    assert_eq!(team.get("StatefulSet", "taken").await, foreign);
    assert_eq!(team.get("Service", "taken").await, Value::Null);
    team.delete("StatefulSet", "taken").await;
    team.until("StatefulSet", "taken", "/spec/replicas", 0).await;

    // While it is being deleted in the foreground, its children stay gone.
    team.api("Notebook").delete("lab", &kube::api::DeleteParams::foreground()).await.unwrap();
    team.settle().await;
    team.delete("StatefulSet", "lab").await;
    team.settle().await;
    assert_eq!(team.get("StatefulSet", "lab").await, Value::Null);
}
