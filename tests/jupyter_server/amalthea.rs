//! Against what Amalthea 0.24 itself made, on its own CRD.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::common::*;
use crate::world::*;

const CRD: &str = "crds/jupyterservers.amalthea.dev.yaml";
const BUILT: [&str; 4] =
    ["01-oidc-tls", "02-oidc-ingress-annotations", "04-token-json-patch", "05-pvc-patches"];
const REFUSED: &str = "03-token-patch-as-string";

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

/// The JupyterServer and then its children, moved to the test's namespace.
fn observed(example: &str) -> Vec<Value> {
    let items = yaml(&read_shared(&format!("observed/jupyterserver/{example}.yaml")))["items"].take();
    let moved = |object: &Value| merged(object.clone(), json!({"metadata": {"namespace": NAMESPACE}}));
    items.as_array().unwrap().iter().map(moved).collect()
}

fn plural(object: &Value) -> String {
    let kind = text(&object["kind"]).to_lowercase();
    if kind == "ingress" { kind + "es" } else { kind + "s" }
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

async fn world() -> World {
    let plane = start_plane().await;
    plane.apply(&read_shared(CRD)).await.unwrap();
    World::on(plane).await
}

async fn replica(world: &World) -> Replica {
    world
        .replica("a")
        .env(
            "AMALTHEA_SELECTOR_LABELS",
            "{app.kubernetes.io/name: amalthea, app.kubernetes.io/instance: amalthea}",
        )
        .args(["--jupyter-oauth2-proxy-image=registry.example.com/bitnami-mirror/oauth2-proxy:7.6.0"])
        .start()
        .await
}

fn without_server_fields(object: &Value) -> Value {
    let metadata = json!({"uid": null, "resourceVersion": null, "creationTimestamp": null, "generation": null, "managedFields": null});
    let mut object = merged(object.clone(), json!({"metadata": metadata}));
    if object["kind"] == "Service" && object["spec"]["clusterIP"] != "None" {
        object = merged(object, json!({"spec": {"clusterIP": null, "clusterIPs": null}}));
    }
    if object["kind"] == "PersistentVolumeClaim" {
        object = merged(object, json!({"metadata": {"finalizers": null}}));
    }
    object
}

/// Less the wording of config files, the random values, and the one annotation that the manual lists.
fn comparable(child: &Value, server: &Value, token: &str) -> Value {
    let mut child = merged(without_server_fields(child), json!({"status": null}));
    if child["metadata"]["annotations"]
        .as_object()
        .is_some_and(|all| all.keys().eq(["dogwatch.dev/resources"]))
    {
        child = merged(child, json!({"metadata": {"annotations": null}}));
    }
    let is_token_random = server["spec"]["auth"]["token"].is_null();
    for (key, value) in child.get_mut("data").and_then(Value::as_object_mut).into_iter().flatten() {
        let content = text(value);
        if key.ends_with(".py") {
            *value = content
                .lines()
                .filter(|line| !line.is_empty())
                .map(|line| line.replace(" = ", "="))
                .collect();
        } else if key.ends_with(".yaml") {
            *value = yaml(content);
        } else if key.ends_with("CookieSecret") || (key == "jupyterServerAppToken" && is_token_random) {
            *value = content.len().into();
        }
    }
    let child = child.to_string().replace(text(&server["metadata"]["uid"]), "UID");
    serde_json::from_str(&if is_token_random { child.replace(token, "TOKEN") } else { child }).unwrap()
}

/// Amalthea's child with the two differences that the manual lists: probes that need no token, and a list
/// of addresses that can change.
fn mended(mut child: Value) -> Value {
    let Some(containers) = child.pointer_mut(&format!("{POD_SPEC}/containers")) else { return child };
    for probe in ["livenessProbe", "readinessProbe", "startupProbe"] {
        let get = &mut containers[0][probe]["httpGet"];
        let path = text(&get["path"]).strip_suffix("/status").unwrap().to_owned();
        *get = merged(get.take(), json!({"path": path, "httpHeaders": null}));
    }
    if containers[1]["name"] == "oauth2-proxy" {
        let mount = &mut containers[1]["volumeMounts"][0];
        *mount = merged(mount.take(), json!({"mountPath": "/etc/oauth2-proxy", "subPath": null}));
    }
    child
}

#[tokio::test]
#[ignore = "needs ../shared"]
async fn our_children_equal_amaltheas() {
    let world = world().await;
    let _replica = replica(&world).await;
    let create = async |example: &str| {
        let manifest = yaml(&read_shared(&format!("manifests/jupyterserver/{example}.yaml")));
        world.create(SERVERS, merged(manifest, json!({"metadata": {"namespace": NAMESPACE}}))).await
    };
    for example in BUILT {
        let created = create(example).await;
        let ours = world.until_state(name(&created), "starting").await;
        let (observed, token) = (observed(example), world.token(name(&ours)).await);
        let (theirs, children) = observed.split_first().unwrap();
        let their_token = format!("{}0000000{}", "deadbeef".repeat(7), &example[1..2]);
        assert_eq!(world.children_of(name(&ours)).await.len(), children.len(), "{example}");
        for child in children {
            let own = world.get(&plural(child), name(child)).await;
            assert_eq!(
                comparable(&own, &ours, &token),
                comparable(&mended(child.clone()), theirs, &their_token),
                "{example}"
            );
        }

        let shape = |server: &Value| {
            let status = &server["status"];
            let annotations = server["metadata"]["annotations"].as_object().unwrap().iter();
            let annotations = annotations
                .filter(|(key, _)| !key.starts_with("kopf."))
                .map(|(key, value)| (key, text(value).len()));
            let children = status["children"].as_object().unwrap().iter();
            json!({
                "annotations": annotations.collect::<BTreeMap<_, _>>(),
                "children": children.map(|(key, it)| json!([key, it["apiVersion"], it["kind"], it["name"]])).collect::<Value>(),
                "created": status["create_fn"]["createdResources"].as_object().unwrap().keys().collect::<Vec<_>>(),
                "rest": [&status["create_fn"]["fullServerURL"], &status["containerStates"], &status["mainPod"]],
                "clock": text(&status["startingSince"]).replace(|c: char| c.is_ascii_digit(), "0"),
            })
        };
        assert_eq!(shape(&ours), shape(theirs), "{example}");
    }

    let refused = create(REFUSED).await;
    let error = world.until_state(name(&refused), "failed").await["status"]["error"].take();
    assert_contains(&error, "spec.patches[0].patch must be a list of operations, but is a string");
    assert!(world.children_of(name(&refused)).await.is_empty());
}

#[tokio::test]
#[ignore = "needs ../shared"]
async fn taking_over_amaltheas_sessions_writes_to_no_child() {
    let world = world().await;
    let mut children = Vec::new();
    for example in BUILT.into_iter().chain([REFUSED]) {
        let observed = observed(example);
        let server = world.create(SERVERS, without_server_fields(&observed[0])).await;
        for child in &observed[1..] {
            // Labels keep the old uid, as they do in a restore from backup.
            let owned = merged(
                without_server_fields(child),
                json!({"metadata": {"ownerReferences": owner(&server)}}),
            );
            children.push(world.create(&plural(child), owned).await);
        }
    }
    world.run_pod("jane-pvc-session", pod_status(true, LONG_AGO)).await;
    let plan = world.report(&["plan"]).await;
    let planned: Vec<_> =
        world.list(SERVERS).await.iter().flat_map(|server| planned(&plan, name(server))).collect();
    assert_eq!(planned, ["blocked JupyterServer/test-amalthea-1"]);

    let mut replica = replica(&world).await;
    world.until_state("jane-pvc-session", "running").await;
    world.until_state("test-amalthea-1", "failed").await;
    world.assert_restart_writes_nothing(&mut replica).await;
    let (statuses, others): (Vec<_>, Vec<_>) =
        world.writes(&replica).into_iter().partition(|write| write.starts_with("patch jupyterservers/"));
    assert_eq!(statuses.len(), 5, "{statuses:?}");
    assert!(others.len() == 1 && others[0].starts_with("create events/test-amalthea-1."), "{others:?}");
    assert_eq!(children.len(), 22);
    for child in children {
        assert_eq!(world.get(&plural(&child), name(&child)).await, child);
    }
}

#[test]
#[ignore = "needs ../shared"]
fn our_crd_differs_only_in_descriptions_and_wide_columns() {
    fn bare(value: &Value) -> Value {
        match value {
            Value::Object(fields) => fields
                .iter()
                .filter(|(key, _)| *key != "description")
                .map(|(key, it)| (key.clone(), bare(it)))
                .collect(),
            Value::Array(items) => items.iter().filter(|item| item["priority"] != 1).map(bare).collect(),
            scalar => scalar.clone(),
        }
    }
    let ours = dogwatch().args(["crds", "--kinds=jupyterserver"]).output().unwrap().stdout;
    assert_eq!(
        bare(&yaml(&String::from_utf8(ours).unwrap())["spec"]),
        bare(&yaml(&read_shared(CRD))["spec"])
    );
}
