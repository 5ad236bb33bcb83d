//! Who can get into a session: where its secrets are kept, and how access is taken away.

use futures::FutureExt;
use serde_json::{Value, json};

use crate::common::*;
use crate::edits::{RESTART, annotated, run, sleep_and_wake};
use crate::world::*;

const USERS: &str = "/data/authorized-users.txt";
const PENDING: &str = "/status/pendingEdits";

fn oidc(more: Value) -> Value {
    let login = json!({"enabled": true, "issuerUrl": "https://id.example.com", "clientId": "lab", "clientSecret": {"value": "hush-client"}});
    json!({"spec": {"auth": {"oidc": merged(login, more)}}})
}

pub fn admitting(names: &[&str]) -> Value {
    oidc(
        json!({"authorizedEmails": names.iter().map(|name| format!("{name}@example.com")).collect::<Value>()}),
    )
}

/// How the proxy's container mounts its configuration.
fn proxy_mount(set: &Value) -> &Value {
    &set.pointer(POD_SPEC).unwrap()["containers"][1]["volumeMounts"][0]
}

/// Gives a running session the pod template that Amalthea and release 0.1.0 made.
async fn run_as_of_old(world: &World, name: &str, more: Value) -> Value {
    run(world, name, more).await;
    let (token, set) = (world.token(name).await, world.get(SETS, name).await);
    let mut containers = set.pointer(POD_SPEC).unwrap()["containers"].clone();
    for probe in ["livenessProbe", "readinessProbe", "startupProbe"] {
        let headers = json!([{"name": "Authorization", "value": format!("token {token}")}]);
        containers[0][probe]["httpGet"] =
            json!({"path": format!("/{name}/api/status"), "port": 8888, "httpHeaders": headers});
    }
    if containers[1]["name"] == "oauth2-proxy" {
        containers[1]["volumeMounts"][0] = json!({"name": "oauth2-proxy-config", "mountPath": "/etc/oauth2-proxy/authorized-users.txt", "subPath": "authorized-users.txt"});
    }
    let pod = json!({"containers": containers, "imagePullSecrets": [{"name": "edited-directly"}]});
    let set = world.patch(SETS, name, json!({"spec": {"template": {"spec": pod}}})).await;
    // Once the session's status shows this, the replica's cache has the template too.
    world.set_status(SETS, name, json!({"replicas": 1})).await;
    world.until(SERVERS, name, "/status/children/statefulset/status/replicas", 1).await;
    set
}

async fn only_the_secret_has_the_token(world: &World) {
    for (name, spec) in [("plain", json!({})), ("guarded", admitting(&["jane"]))] {
        run(world, name, spec).await;
        let token = world.token(name).await;
        let mut objects = world.children_of(name).await;
        objects.retain(|child| child["kind"] != "Secret");
        objects.extend([
            world.get("pods", &format!("{name}-0")).await,
            world.get(SERVERS, name).await["status"].take(),
        ]);
        for object in objects.iter().map(Value::to_string) {
            assert!(!object.contains(&token) && !object.contains("hush-client"), "{object}");
        }
    }
}

async fn an_old_template_is_mended_at_the_next_start(world: &World) {
    let old = run_as_of_old(world, "exposed", json!({})).await;
    let exposed = world.token("exposed").await;
    throughout(A_WHILE, "the running pod's template stays", async || {
        equal(world.get(SETS, "exposed").await["spec"].take(), old["spec"].clone())
    })
    .await;

    let started = sleep_and_wake(world, "exposed").await;
    let pod = started.pointer(POD_SPEC).unwrap();
    assert!(!started.to_string().contains("Authorization"), "{started}");
    assert_eq!(pod["containers"][0]["readinessProbe"]["httpGet"]["path"], "/exposed/api");
    assert_eq!(pod["imagePullSecrets"][0]["name"], "edited-directly");
    // The StatefulSet's ControllerRevisions still hold the old token.
    assert_ne!(world.token("exposed").await, exposed);
}

async fn the_list_of_addresses_follows_at_once(world: &World) {
    run(world, "shared", admitting(&["jane", "joe"])).await;
    let set = world.get(SETS, "shared").await;
    world.patch(SERVERS, "shared", admitting(&["jane"])).await;
    world.until("configmaps", "shared", USERS, "jane@example.com\n").await;
    // The kubelet never updates a file that is mounted by `subPath`.
    assert_eq!(proxy_mount(&set)["subPath"], Value::Null);
    assert_eq!(world.get(SETS, "shared").await, set);
    assert_eq!(world.explain("shared").await["pendingEdits"], json!([]));
}

async fn an_old_pod_is_known_not_to_follow_the_list(world: &World) {
    run_as_of_old(world, "frozen", admitting(&["jane", "joe"])).await;
    world.patch(SERVERS, "frozen", admitting(&["jane"])).await;
    world.until("configmaps", "frozen", USERS, "jane@example.com\n").await;
    world.until(SERVERS, "frozen", PENDING, json!(["spec.auth.oidc.authorizedEmails"])).await;
    assert_contains(&world.event("frozen", "EditPending").await["message"], RESTART);
    assert_eq!(proxy_mount(&sleep_and_wake(world, "frozen").await)["subPath"], Value::Null);
    world.until(SERVERS, "frozen", PENDING, Value::Null).await;
}

async fn a_new_token_applies_at_a_restart_and_ends_logins(world: &World) {
    let spec = json!({"spec": {"auth": {"token": "first"}, "storage": {"pvc": {"enabled": true}}}});
    run(world, "rekeyed", spec).await;
    let cookie = async || world.get("secrets", "rekeyed").await["data"]["jupyterServerCookieSecret"].take();
    let (claim, old_cookie) = (world.get(CLAIMS, "rekeyed").await, cookie().await);
    let edits = json!({"spec": {"auth": {"token": "second"}, "jupyterServer": {"image": "new"}}});
    world.patch(SERVERS, "rekeyed", edits).await;
    world.until(SERVERS, "rekeyed", PENDING, json!(["spec.jupyterServer.image", "spec.auth.token"])).await;
    assert_eq!(world.token("rekeyed").await, "first");

    world.patch(SERVERS, "rekeyed", annotated(RESTART, "true")).await;
    world.until("pods", "rekeyed-0", "", Value::Null).await;
    assert_eq!(world.token("rekeyed").await, "second");
    assert_ne!(cookie().await, old_cookie);
    assert_eq!(world.get(CLAIMS, "rekeyed").await, claim);
    world.until(SERVERS, "rekeyed", PENDING, json!(["spec.jupyterServer.image"])).await;
    assert_eq!(world.get(SETS, "rekeyed").await.pointer(POD_SPEC).unwrap()["containers"][0]["image"], "old");
}

async fn a_new_login_applies_at_the_next_start(world: &World) {
    run(world, "locked", json!({})).await;
    let login = oidc(json!({"authorizedEmails": ["jane@example.com"], "authorizedGroups": ["staff"]}));
    world
        .patch(SERVERS, "locked", merged(login, json!({"spec": {"routing": {"path": "/not-in-effect"}}})))
        .await;
    let started = sleep_and_wake(world, "locked").await;
    let pod = started.pointer(POD_SPEC).unwrap();
    assert_eq!(
        [&pod["containers"][1]["name"], &pod["volumes"][0]["name"]],
        ["oauth2-proxy", "oauth2-proxy-config"]
    );
    let args = pod["containers"][1]["args"].as_array().unwrap();
    for arg in ["--allowed-group=staff", "--redirect-url=http://example.com/locked/oauth2/callback"] {
        assert!(args.contains(&json!(arg)), "{args:?}");
    }
    assert_eq!(world.get("configmaps", "locked").await.pointer(USERS).unwrap(), "jane@example.com\n");
    assert!(world.get("secrets", "locked").await["data"]["oidcClientSecret"].is_string());
    world.until(SERVERS, "locked", PENDING, json!(["spec.routing.path"])).await;
}

async fn no_pod_starts_with_access_that_was_taken_away(world: &World) {
    run(world, "mistyped", json!({})).await;
    world.hibernate("mistyped", true).await;
    world.until(SETS, "mistyped", "/spec/replicas", 0).await;
    world.delete("pods", "mistyped-0").await;
    let token =
        |token: &str| json!({"spec": {"auth": {"token": token}, "jupyterServer": {"hibernated": false}}});
    world.patch(SERVERS, "mistyped", token("two\nlines")).await;
    assert_contains(&world.event("mistyped", "EditRefused").await["message"], "Its start waits");
    assert_eq!(world.get(SETS, "mistyped").await["spec"]["replicas"], 0);
    world.patch(SERVERS, "mistyped", token("one line")).await;
    world.until(SETS, "mistyped", "/spec/replicas", 1).await;
    assert_eq!(world.token("mistyped").await, "one line");
}

#[tokio::test]
async fn secrets_stay_in_the_secret_and_access_can_be_taken_away() {
    let world = World::start().await;
    let mut replica = world.replica("a").start().await;
    side_by_side([
        ("token", only_the_secret_has_the_token(&world).boxed_local()),
        ("mended", an_old_template_is_mended_at_the_next_start(&world).boxed_local()),
        ("addresses", the_list_of_addresses_follows_at_once(&world).boxed_local()),
        ("old pod", an_old_pod_is_known_not_to_follow_the_list(&world).boxed_local()),
        ("new token", a_new_token_applies_at_a_restart_and_ends_logins(&world).boxed_local()),
        ("new login", a_new_login_applies_at_the_next_start(&world).boxed_local()),
        ("mistyped", no_pod_starts_with_access_that_was_taken_away(&world).boxed_local()),
    ])
    .await;
    world.assert_restart_writes_nothing(&mut replica).await;
}
