//! Published CRDs and manifests, and Kubernetes' own StatefulSet controller.

use std::process::Command;

use dogwatch::testbed::Process;
use serde_json::{Value, json};

use crate::common::{dogwatch, eventually, plane_with_crds, read_shared, shared_data, start_plane};
use crate::predecessor::{VINTAGES, Vintage, leave_behind};
use crate::team::*;

#[tokio::test]
#[ignore = "needs ../shared, kube-controller-manager and kubectl"]
async fn published_manifests_get_their_children_and_real_pods_survive_adoption() {
    let plane = start_plane().await;
    plane.apply(&read_shared("crds/notebooks.kubeflow.org.yaml")).await.unwrap();
    let mut command = Command::new("kube-controller-manager");
    command.arg("--kubeconfig").arg(plane.kubeconfig());
    command.args(["--controllers=statefulset", "--leader-elect=false", "--secure-port=0"]);
    let _manager = Process::spawn(command, plane.dir().join("controller-manager.log")).unwrap();

    let old = Team::new(&plane, "old").await;
    let mut pods = Vec::new();
    for (number, vintage) in VINTAGES.into_iter().filter(|vintage| *vintage != Vintage::Stopped).enumerate() {
        let adoptee = leave_behind(&old, vintage, number).await;
        pods.push((old.until_exists("Pod", &format!("{}-0", adoptee.statefulset)).await, adoptee));
    }
    let replica = replica(&plane, "only").start().await;

    let team = Team::new(&plane, "team").await;
    let manifests: Vec<_> =
        std::fs::read_dir(shared_data("manifests/notebook")).unwrap().map(Result::unwrap).collect();
    assert!(manifests.len() >= 12);
    for manifest in manifests {
        let mut notebook: Value =
            serde_saphyr::from_str(&std::fs::read_to_string(manifest.path()).unwrap()).unwrap();
        notebook["metadata"]["namespace"] = json!("team");
        // A plain create, which prunes the fields that the CRD does not know where an apply refuses them.
        let name = notebook["metadata"]["name"].as_str().unwrap().to_owned();
        let spec = team.create("Notebook", &name, notebook).await["spec"]["template"]["spec"].take();
        if manifest.file_name() == "12-mount-without-volume.yaml" {
            assert_eq!(team.event(&name, "FailedCreate", "workspace").await["type"], "Warning");
            continue;
        }
        let pod = team.until_exists("Pod", &format!("{name}-0")).await;
        assert!(dogwatch::covers(&pod["spec"], &spec), "{name}: {pod}");
        assert_eq!(pod["metadata"]["labels"]["notebook-name"], name);
        let prefix = json!({"name": "NB_PREFIX", "value": format!("/notebook/team/{name}")});
        assert_eq!(pod["spec"]["containers"][0]["env"].as_array().unwrap().last(), Some(&prefix));
        let port = pod["spec"]["containers"][0]["ports"][0]["containerPort"].clone();
        team.until("Service", &name, "/spec/ports/0/targetPort", port).await;
        team.event(&name, "SuccessfulCreate", "Reissued from statefulset/").await;
    }

    for (pod, adoptee) in &pods {
        old.until("Notebook", &adoptee.name, "/status/readyReplicas", 0).await;
        assert_eq!(old.get("Pod", pod["metadata"]["name"].as_str().unwrap()).await, *pod);
        assert_eq!(old.get("StatefulSet", &adoptee.statefulset).await["metadata"]["generation"], 1);
    }

    // With no kubelet no pod gets ready, which is when a StatefulSet sits on a fix.
    old.patch("Notebook", "lab-0", pod_spec(json!({"containers": [{"name": "lab-0", "image": "fixed"}]})))
        .await;
    old.until("Pod", "lab-0-0", "/spec/containers/0/image", "fixed").await;

    // The published schema accepts the status, and stores it as it was sent.
    let state = json!({"terminated": {"exitCode": 1, "reason": "Error", "finishedAt": ago(HOUR)}});
    let conditions = json!([{"type": "Ready", "status": "False", "reason": "ContainersNotReady"}]);
    team.set_status(
        "Pod",
        "test-0",
        json!({"conditions": conditions, "containerStatuses": [container("test", state.clone())]}),
    )
    .await;
    team.until("Notebook", "test", "/status/containerState", state).await;
    team.settle().await;
    let writes = team.writes_to("test");
    team.annotate("test", "touched", "yes").await;
    team.settle().await;
    assert_eq!(team.writes_to("test"), writes);

    // The manual's way back, as it is written there.
    replica.stop().await;
    let culling = [LAST_ACTIVITY, CHECKED, RECORD];
    team.patch("Notebook", "test", annotations(culling.into_iter().map(|key| (key, "x")).collect())).await;
    let lease = json!({"namespace": "kubeflow", "name": "kubeflow-notebook-controller"});
    plane.create_namespaces(["kubeflow"]).await.unwrap();
    plane
        .apply_object(&json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": lease}))
        .await
        .unwrap();
    let (_, way_back) = include_str!("../../docs/migrate-kubeflow.md").split_once("## Going back").unwrap();
    let mut said = String::new();
    let commands =
        way_back.lines().filter(|line| line.starts_with("kubectl") || line.starts_with("dogwatch hand-back"));
    // The old controller is not there to be started.
    for line in commands.filter_map(|line| line.split(['#', '&']).next()) {
        let mut command = if line.starts_with("kubectl") { Command::new("kubectl") } else { dogwatch() };
        command.env("KUBECONFIG", plane.kubeconfig()).env("KUBECACHEDIR", plane.dir().join("kubectl"));
        let output = command.args(line.split_whitespace().skip(1)).output().unwrap();
        // `hand-back` exits with 1 because Kubeflow will restart the one pod that was made without an fsGroup.
        assert_eq!(output.status.code(), Some(line.starts_with("dogwatch").into()), "{line}: {output:?}");
        said += &String::from_utf8_lossy(&output.stdout);
    }
    assert!(said.contains("\"kubeflow-notebook-controller\" deleted"), "{said}");
    assert!(said.contains("its pod was not made with ADD_FSGROUP=true"), "{said}");
    for key in culling {
        assert_eq!(team.annotation("test", key).await, None);
    }
}

#[tokio::test]
#[ignore = "needs ../shared"]
async fn routes_are_made_on_the_real_crds_whenever_those_arrive() {
    let plane = plane_with_crds().await;
    let team = Team::new(&plane, "team").await;
    let istio =
        replica(&plane, "istio").env("USE_ISTIO", "true").env("CLUSTER_DOMAIN", "corp.local").start().await;
    team.notebook("lab", json!({})).await;
    let rstudio = json!({
        "notebooks.kubeflow.org/http-rewrite-uri": "/",
        "notebooks.kubeflow.org/http-headers-request-set": r#"{"X-RStudio-Root-Path": "/notebook/team/r/"}"#,
    });
    team.notebook("r", annotations(rstudio)).await;
    team.notebook("odd", annotations(json!({"notebooks.kubeflow.org/http-headers-request-set": "{"}))).await;
    team.event("lab", "RouteUnavailable", "virtualservices.networking.istio.io").await;
    team.until("Notebook", "lab", "/status/readyReplicas", 0).await;

    plane.apply(&read_shared("crds/virtualservices.networking.istio.io.yaml")).await.unwrap();
    let expected = |name: &str, rewrite: &str, headers: Value| {
        json!({
            "hosts": ["*"],
            "gateways": ["kubeflow/kubeflow-gateway"],
            "http": [{
                "match": [{"uri": {"prefix": format!("/notebook/team/{name}/")}}],
                "rewrite": {"uri": rewrite},
                "headers": {"request": {"set": headers}},
                "route": [{"destination": {"host": format!("{name}.team.svc.corp.local"), "port": {"number": 80}}}],
            }],
        })
    };
    let plain = expected("lab", "/notebook/team/lab/", json!({}));
    team.until("VirtualService", "notebook-team-lab", "/spec", plain.clone()).await;
    let header = json!({"X-RStudio-Root-Path": "/notebook/team/r/"});
    team.until("VirtualService", "notebook-team-r", "/spec", expected("r", "/", header)).await;
    team.until(
        "VirtualService",
        "notebook-team-odd",
        "/spec",
        expected("odd", "/notebook/team/odd/", json!({})),
    )
    .await;
    team.event("odd", "InvalidAnnotation", "no header is set").await;
    team.patch("VirtualService", "notebook-team-lab", json!({"spec": {"hosts": ["x"], "exportTo": ["."]}}))
        .await;
    team.until("VirtualService", "notebook-team-lab", "/spec", plain).await;
    team.assert_adopted_again("VirtualService", "notebook-team-lab").await;
    istio.stop().await;

    plane.apply(&read_shared("crds/httproutes.gateway.networking.k8s.io.yaml")).await.unwrap();
    let flags = ["--routing=gateway-api", "--gateway=edge/public", "--gateway-host=lab.example.com"];
    let _gateway = replica(&plane, "gateway").args(flags).start().await;
    let spec = team.until_exists("HTTPRoute", "notebook-team-r").await["spec"].take();
    let rule = json!({
        "matches": [{"path": {"type": "PathPrefix", "value": "/notebook/team/r/"}}],
        "backendRefs": [{"name": "r", "port": 80}],
        "filters": [
            {"urlRewrite": {"path": {"replacePrefixMatch": "/"}}},
            {"requestHeaderModifier": {"set": [{"name": "X-RStudio-Root-Path", "value": "/notebook/team/r/"}]}},
        ],
    });
    let expected = json!({"hostnames": ["lab.example.com"], "parentRefs": [{"namespace": "edge", "name": "public"}], "rules": [rule]});
    assert!(dogwatch::covers(&spec, &expected), "{spec}");
    team.until_exists("HTTPRoute", "notebook-team-lab").await;
    team.delete("HTTPRoute", "notebook-team-lab").await;
    eventually("it is made again", async || !team.get("HTTPRoute", "notebook-team-lab").await.is_null())
        .await;
    team.assert_adopted_again("HTTPRoute", "notebook-team-lab").await;

    // What the server defaults is no reason to write again.
    team.annotate("r", "touched", "yes").await;
    team.settle().await;
    assert_eq!(team.writes_to("notebook-team-r"), ["create virtualservices", "create httproutes"]);
}
