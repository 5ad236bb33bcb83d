//! A session gets nothing that is someone else's: no pod, no rights, no way around the NetworkPolicy, no URL.

use dogwatch::testbed::{ControlPlane, Requests};
use futures::FutureExt;
use serde_json::{Value, json};

use crate::common::*;
use crate::edits::{RESTART, annotated, run, sleep_and_wake};
use crate::world::*;

const COMPONENT: &str = "app.kubernetes.io/component";
/// The testbed's replicas are ServiceAccounts in this namespace.
const HOME: &str = "testbed";

fn patched(patch: Value) -> Value {
    json!({"spec": {"patches": [merge_patch(patch)]}})
}

fn with_template(template: Value) -> Value {
    patched(json!({"statefulset": {"spec": {"template": template}}}))
}

/// A second StatefulSet, which a patch may add since the kind is allowed.
fn with_second_set(name: &str, pod: Value) -> Value {
    let labels = json!({"app": name});
    let pod = merged(json!({"containers": [{"name": "a", "image": "a"}]}), pod);
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    patched(
        json!({"second": {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": name}, "spec": spec}}),
    )
}

fn pod_labels(set: &Value) -> [&Value; 2] {
    [COMPONENT, "release"].map(|key| &set["spec"]["template"]["metadata"]["labels"][key])
}

#[tokio::test]
async fn a_pod_that_the_session_does_not_own_is_not_shown_measured_or_deleted() {
    let plane = start_when_calm(ControlPlane::builder().audit_reads()).await;
    install_crds(&plane).await;
    let world = World::on(plane).await;
    let flags = ["--jupyter-resource-usage", "--jupyter-resource-usage-period=200ms"];
    let replica = world.replica("a").args(flags).start().await;
    // Another owner's pod, with the name and the labels that the session's own would have.
    world.create_server("lab", json!({})).await;
    let template = world.until_exists(SETS, "lab").await["spec"]["template"].take();
    let theirs = json!([{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "other", "uid": "theirs"}]);
    let metadata =
        json!({"name": "lab-0", "labels": template["metadata"]["labels"], "ownerReferences": theirs});
    let pod = world.create("pods", json!({"metadata": metadata, "spec": template["spec"]})).await;
    world.set_pod_status("lab", pod_status(true, &now())).await;

    throughout(A_WHILE, "the session has no pod", async || {
        equal(world.get(SERVERS, "lab").await["status"]["mainPod"].take(), Value::Null)
    })
    .await;
    // The session's user may write its status and its annotations.
    let request = annotated(RESTART, &format!("pod/{}", text(&pod["metadata"]["uid"])));
    world.patch(SERVERS, "lab", merged(request, json!({"status": {"state": "running"}}))).await;
    world.until(SERVERS, "lab", "/metadata/annotations/dogwatch.dev~1restart", Value::Null).await;
    world.until_at_rest(&replica).await;
    let requests = world.plane.audit(Requests::verbs(["get", "create", "delete"]).name("lab-0")).unwrap();
    let own: Vec<_> = requests.iter().filter(|entry| entry.user == replica.user.name()).collect();
    assert!(own.is_empty(), "{own:?}");
}

async fn no_patch_changes_the_labels_that_the_policy_selects(world: &World) {
    let labels = json!({"metadata": {"labels": {COMPONENT: "other", "release": "other"}}});
    world.create_server("relabelled", with_template(labels.clone())).await;
    world.create_server("twofold", with_second_set("second", json!({}))).await;
    for name in ["relabelled", "second"] {
        assert_eq!(pod_labels(&world.until_exists(SETS, name).await), ["jupyterserver", "blue"], "{name}");
    }

    run(world, "escaped", json!({})).await;
    world.patch(SETS, "escaped", json!({"spec": {"template": labels}})).await;
    assert_eq!(pod_labels(&sleep_and_wake(world, "escaped").await), ["jupyterserver", "blue"]);
}

async fn the_hosts_network_is_refused(world: &World) {
    let on_host = json!({"hostNetwork": true});
    for (name, spec) in [
        ("first", with_template(json!({"spec": on_host}))),
        ("extra", with_second_set("more", on_host.clone())),
    ] {
        world.create_server(name, spec).await;
        assert_contains(&world.event(name, "NotAllowed").await["message"], "hostNetwork");
        assert_eq!(world.children_of(name).await, [] as [Value; 0]);
    }

    run(world, "earlier", json!({})).await;
    world.patch(SETS, "earlier", json!({"spec": {"template": {"spec": on_host}}})).await;
    world.hibernate("earlier", true).await;
    world.until(SETS, "earlier", "/spec/replicas", 0).await;
    world.hibernate("earlier", false).await;
    assert_contains(&world.event("earlier", "NotAllowed").await["message"], "hostNetwork");
    assert_eq!(world.get(SETS, "earlier").await["spec"]["replicas"], 0);
}

#[tokio::test]
async fn no_pod_leaves_the_network_policy() {
    let world = World::start().await;
    let replica = world.replica("a").args(["--jupyter-selector-labels={release: blue}"]).start().await;
    side_by_side([
        ("labels", no_patch_changes_the_labels_that_the_policy_selects(&world).boxed_local()),
        ("host", the_hosts_network_is_refused(&world).boxed_local()),
    ])
    .await;
    replica.stop().await;

    let _without_a_policy = world.replica("b").args(["--jupyter-allow-host-network"]).start().await;
    for name in ["first", "earlier"] {
        world.until(SETS, name, "/spec/replicas", 1).await;
    }
}

#[tokio::test]
async fn no_session_of_either_kind_gets_dogwatchs_service_account() {
    let world = World::start().await.with_notebooks();
    let _replica = world.replica("operator").start().await;
    let home = Namespace::existing(&world.plane, HOME);
    let server = |name: &str, more| {
        merged(json!({"metadata": {"name": name}, "spec": {"routing": {"host": "example.com"}}}), more)
    };
    let notebook = |name: &str, pod| {
        let pod = merged(json!({"containers": [{"name": "a", "image": "a"}]}), pod);
        json!({"metadata": {"name": name}, "spec": {"template": {"spec": pod}}})
    };
    let own = json!({"serviceAccountName": "operator"});
    let token = json!({"token": {
        "apiVersion": "v1",
        "kind": "Secret",
        "type": "kubernetes.io/service-account-token",
        "metadata": {"annotations": {"kubernetes.io/service-account.name": "operator"}},
    }});
    // An edit can change the annotation of a token Secret that exists, whatever type its manifest names.
    let mut untyped = token.clone();
    untyped["token"]["type"] = json!("Opaque");
    // The API server drops a field that a pod does not have.
    let unknown_field = merged(own.clone(), json!({"template": {"spec": {"containers": []}}}));
    let refused = async |kind: &str, session: Value| {
        let name = home.create(kind, session).await["metadata"]["name"].take();
        home.until_event(kind, text(&name), "NotAllowed", "dogwatch's own ServiceAccount").await;
        assert_eq!(home.get(SETS, text(&name)).await, Value::Null);
    };
    let others_are_served = async {
        world.create("Notebook", notebook("elsewhere", own.clone())).await;
        world.until_exists(SETS, "elsewhere").await;
        home.create("Notebook", notebook("edited", json!({"serviceAccountName": "user"}))).await;
        let set = home.until_exists(SETS, "edited").await;
        home.patch("Notebook", "edited", notebook("edited", own.clone())).await;
        home.until_event("Notebook", "edited", "NotAllowed", "ServiceAccount").await;
        assert_eq!(home.get(SETS, "edited").await["spec"], set["spec"]);
    };
    let by_alias = with_template(json!({"spec": {"serviceAccount": "operator"}}));
    side_by_side([
        (
            "named",
            refused("JupyterServer", server("named", with_template(json!({"spec": own})))).boxed_local(),
        ),
        ("alias", refused("JupyterServer", server("alias", by_alias)).boxed_local()),
        (
            "second",
            refused("JupyterServer", server("two", with_second_set("more", own.clone()))).boxed_local(),
        ),
        ("token", refused("JupyterServer", server("token", patched(token))).boxed_local()),
        ("notebook", refused("Notebook", notebook("notebook", own.clone())).boxed_local()),
        ("untyped", refused("JupyterServer", server("untyped", patched(untyped))).boxed_local()),
        ("unknown field", refused("Notebook", notebook("unknown", unknown_field)).boxed_local()),
        ("others", others_are_served.boxed_local()),
    ])
    .await;
}

async fn findings(world: &World, topic: &str) -> Vec<String> {
    let report = world.report(&["doctor", "--lease-namespace", LEASE_NAMESPACE]).await;
    let on_topic = report["findings"].as_array().unwrap().iter().filter(|it| it["topic"] == topic);
    on_topic.map(|it| format!("{}: {}", text(&it["severity"]), text(&it["message"]))).collect()
}

async fn a_namespace_without_pod_security_is_named(world: &World) {
    let found = findings(world, "pod security").await;
    assert!(
        found.len() == 1 && found[0].starts_with("warning") && found[0].contains("rival, team"),
        "{found:?}"
    );
    for (name, level) in [(NAMESPACE, "baseline"), ("rival", "privileged")] {
        let metadata = json!({"name": name, "labels": {"pod-security.kubernetes.io/enforce": level}});
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
        world.plane.apply_object(&namespace).await.unwrap();
    }
    let found = findings(world, "pod security").await;
    assert!(found[0].contains("rival") && !found[0].contains(NAMESPACE), "{found:?}");
}

async fn the_later_of_two_sessions_at_one_url_is_refused(world: &World, rival: &Namespace) {
    let path = "/ingress/spec/rules/0/http/paths/0/path";
    let by_patch = [json_patch(json!([{"op": "replace", "path": path, "value": "/lab/api"}]))];
    // The API server reads a null in a list as an empty entry.
    let with_null = [merge_patch(json!({"ingress": {"spec": {"tls": [null]}}}))];
    let cases = [
        ("same", "lab/", &[][..]),
        ("below", "/b", &by_patch),
        ("above", "/", &[]),
        ("odd", "/lab", &with_null),
    ];
    for (name, path, patches) in cases {
        let spec = json!({"routing": {"host": "example.com", "path": path}, "patches": patches});
        rival.create(SERVERS, json!({"metadata": {"name": name}, "spec": spec})).await;
        rival.until_event("JupyterServer", name, "NameTaken", "another namespace").await;
        assert_eq!(
            [rival.get("ingresses", name).await, rival.get(SETS, name).await],
            [Value::Null, Value::Null]
        );
    }
    assert_eq!(planned(&world.report(&["plan"]).await, "same"), ["clash JupyterServer/same"]);
    for (name, ..) in cases {
        rival.delete(SERVERS, name).await;
    }

    // Amalthea refused none, so an Ingress may clash already.
    let mut rules = rival.get("ingresses", "beside").await["spec"]["rules"].take();
    assert_eq!(findings(world, "routes").await, ["ok: no session has another namespace's URL"]);
    rules[0]["http"]["paths"][0]["path"] = json!("/lab/api");
    rival.patch("ingresses", "beside", json!({"spec": {"rules": rules}})).await;
    let expected = "problem: rival/beside asks for example.com/lab/api, and team/lab has example.com/lab";
    assert_eq!(findings(world, "routes").await, [expected]);
    let plan = world.report(&["plan"]).await;
    assert_eq!(planned(&plan, "beside"), ["clash JupyterServer/beside"]);
    assert_eq!(planned(&plan, "lab"), [""; 0]);
}

#[tokio::test]
async fn namespaces_are_kept_apart_by_the_replicas_and_by_doctor() {
    let world = World::start().await;
    // With two replicas and no standbys, each caches one of the two namespaces.
    let mut replicas = Vec::new();
    for identity in ["a", "b"] {
        let builder = Replica::builder(&world.plane, identity).rights([world.rights(), ring_rights()]);
        replicas.push(builder.args(["--kinds=jupyterserver", "--shards=2", "--standbys=0"]).start().await);
    }
    let rig = world.plane.rig(LEASE_NAMESPACE, "dogwatch");
    eventually("the ring has settled", async || rig.settled(2).await.is_ok()).await;
    world.create_server("lab", json!({})).await;
    world.until_state("lab", "starting").await;
    // Creation times are in whole seconds.
    tokio::time::sleep(A_WHILE / 3).await;
    let rival = Namespace::new(&world.plane, "rival").await;
    let spec = json!({"routing": {"host": "example.com", "path": "/lab2"}});
    rival.create(SERVERS, json!({"metadata": {"name": "beside"}, "spec": spec})).await;
    rival.until(SERVERS, "beside", "/status/state", "starting").await;
    for replica in &replicas {
        assert_eq!(replica.metric("sessions_total_created_total", &[]).await, 1.0);
    }
    side_by_side([
        ("pod security", a_namespace_without_pod_security_is_named(&world).boxed_local()),
        ("routes", the_later_of_two_sessions_at_one_url_is_refused(&world, &rival).boxed_local()),
    ])
    .await;
}
