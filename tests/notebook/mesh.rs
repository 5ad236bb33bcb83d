//! Behind a mesh that admits only `api/kernels`, as Kubeflow's policy does.

use serde_json::{Value, json};

use crate::common::{eventually, open_crd, plane_with_crds, start_plane};
use crate::culling::{culler, stale};
use crate::servers::{Answer, Servers};
use crate::team::*;

#[tokio::test]
async fn a_connected_client_is_activity_while_the_other_signals_are_refused() {
    let plane = plane_with_crds().await;
    let (team, servers) = (Team::new(&plane, "team").await, Servers::start().await);
    let _replica = culler(&plane, "only", &servers.url).start().await;
    servers.answer("forgotten", "terminals", Answer::no_kernels());
    servers.answer("forgotten", "status", Answer::Body(json!({"last_activity": ago(10 * HOUR)}).to_string()));
    for (name, connections) in [("connected", 1), ("closed", 0), ("forgotten", 1)] {
        let kernel =
            json!({"execution_state": "idle", "last_activity": ago(10 * HOUR), "connections": connections});
        servers.kernels(name, Answer::Body(json!([kernel]).to_string()));
        team.old_notebook(name, stale()).await;
    }

    // Where every signal can be read, a tab that was left open keeps nothing running.
    team.until_stopped("forgotten").await;
    team.assert_keeps_running(&servers, "connected").await;
    assert_eq!(team.explain("connected").await["unreadSignals"], json!(["api/terminals", "api/status"]));
    let explained = printed(&plane, &["explain", "team/connected"]).await;
    assert!(explained.contains("api/terminals, api/status cannot be read"), "{explained}");
    for reason in ["CullingSoon", "Culled"] {
        team.event("closed", reason, "api/terminals or api/status").await;
    }
}

#[tokio::test]
#[ignore = "needs helm"]
async fn the_kubeflow_values_admit_the_other_signals_only_where_the_mesh_denies_by_default() {
    let plane = start_plane().await;
    let rendered_policies = async || {
        let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/dogwatch");
        let mut helm = tokio::process::Command::new("helm");
        helm.args(["template", "dogwatch", chart, "--namespace=kubeflow", "--dry-run=server"]);
        helm.arg(format!("--values={chart}/values-kubeflow.yaml")).env("KUBECONFIG", plane.kubeconfig());
        let output = helm.output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        let documents: Vec<Value> =
            serde_saphyr::from_multiple(&String::from_utf8(output.stdout).unwrap()).unwrap();
        documents.into_iter().filter(|it| it["kind"] == "AuthorizationPolicy").collect::<Vec<_>>()
    };
    assert_eq!(rendered_policies().await, [Value::Null; 0]);

    // The first ALLOW policy in a mesh shuts out everything that it does not name.
    let crd = open_crd("security.istio.io", "v1beta1", "AuthorizationPolicy", "authorizationpolicies");
    plane.apply_object(&crd).await.unwrap();
    plane.create_namespaces(["istio-system"]).await.unwrap();
    assert_eq!(rendered_policies().await, [Value::Null; 0]);

    let metadata = json!({"namespace": "istio-system", "name": "global-deny-all"});
    let deny_all = json!({"apiVersion": "security.istio.io/v1beta1", "kind": "AuthorizationPolicy", "metadata": metadata, "spec": {}});
    eventually("the CRD is served", async || plane.apply_object(&deny_all).await).await;
    let rule = json!({
        "from": [{"source": {"principals": ["cluster.local/ns/kubeflow/sa/notebook-controller-service-account"]}}],
        "to": [{"operation": {"methods": ["GET"], "paths": ["*/api/terminals", "*/api/status"]}}],
    });
    let specs: Vec<_> =
        rendered_policies().await.into_iter().map(|mut policy| policy["spec"].take()).collect();
    assert_eq!(specs, [json!({"action": "ALLOW", "rules": [rule]})]);
}
