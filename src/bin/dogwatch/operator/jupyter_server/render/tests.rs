use super::*;
use crate::operator::jupyter_server::resource::example;

fn render(overrides: Value) -> Result<Vec<Manifest>, String> {
    let server = example(overrides);
    let credentials = Credentials::generate(&server.spec.auth).unwrap();
    children(&server, &credentials, &Settings::example())
}

fn merged(patch: Value) -> Value {
    json!({"spec": {"patches": [{"type": "application/merge-patch+json", "patch": patch}]}})
}

fn statefulset(overrides: Value) -> Value {
    render(overrides).unwrap().pop().unwrap().body
}

fn oidc(more: Value) -> Value {
    let mut oidc = json!({"enabled": true, "issuerUrl": "https://id", "clientId": "c", "clientSecret": {"value": "hush"}});
    json_patch::merge(&mut oidc, &more);
    json!({"spec": {"auth": {"oidc": oidc}, "routing": {"path": "v1.2"}}})
}

#[test]
fn the_secret_is_first_and_the_statefulset_last() {
    let extra = json!({"zebra": {"apiVersion": "v1", "kind": "Secret"}, "ingress": null});
    let manifests = render(merged(extra.clone())).unwrap();
    let keys: Vec<_> = manifests.iter().map(|manifest| manifest.key.as_str()).collect();
    assert_eq!(keys, ["secret", "configmap", "service", "zebra", "statefulset"]);

    let generated = manifests[3].name();
    assert!(generated.starts_with("lab-") && generated.len() == 9, "{generated}");
    assert_eq!(render(merged(extra)).unwrap()[3].name(), generated);
}

#[test]
fn the_paths_that_renku_patches_exist() {
    let pod = "/statefulset/spec/template/spec";
    let mut operations = vec![
        json!({"op": "test", "path": format!("{pod}/containers/1/name"), "value": "oauth2-proxy"}),
        json!({"op": "test", "path": format!("{pod}/containers/1/args/6"), "value": "--upstream=http://127.0.0.1:8888"}),
    ];
    for list in ["containers/0/env", "initContainers", "imagePullSecrets", "volumes"] {
        operations.push(json!({"op": "add", "path": format!("{pod}/{list}/-"), "value": {"name": "added"}}));
    }
    let mut overrides = oidc(json!({}));
    overrides["spec"]["patches"] = json!([{"type": "application/json-patch+json", "patch": operations}]);
    assert_eq!(
        statefulset(overrides)["spec"]["template"]["spec"]["imagePullSecrets"],
        json!([{"name": "added"}])
    );
}

#[test]
fn labels_cannot_break_the_selector_or_hide_a_child() {
    let mut overrides =
        merged(json!({"statefulset": {"metadata": {"labels": {"team": "patched", PARENT_UID: "x"}}}}));
    overrides["metadata"] = json!({"labels": {"app": "other", "team": "own"}});
    let set = statefulset(overrides);
    let (own, pod) = (&set["metadata"]["labels"], &set["spec"]["template"]["metadata"]["labels"]);
    assert_eq!([&own["team"], &own[PARENT_UID], &pod["team"], &pod["app"]], ["patched", "u-1", "own", "lab"]);
}

#[test]
fn the_spec_outranks_patches_on_replicas_and_resources() {
    let containers = json!([{"name": "only", "resources": {"limits": {"cpu": 64}}}]);
    let mut overrides = merged(
        json!({"statefulset": {"spec": {"replicas": 5, "template": {"spec": {"containers": containers}}}}}),
    );
    overrides["spec"]["jupyterServer"] = json!({"hibernated": true, "resources": {"requests": {"cpu": 1}}});
    let set = statefulset(overrides);
    assert_eq!(set["spec"]["replicas"], 0);
    assert_eq!(
        set["spec"]["template"]["spec"]["containers"][0]["resources"],
        json!({"requests": {"cpu": 1}})
    );
}

#[test]
fn oidc_values_stay_text_and_the_probes_need_no_token() {
    let reference = json!({"name": "idp", "key": "secret"});
    let set = statefulset(oidc(json!({
        "clientId": "$(OAUTH2_PROXY_COOKIE_SECRET)",
        "clientSecret": {"value": null, "secretKeyRef": reference},
        "authorizedGroups": ["cn=a,ou=b"],
    })));
    let containers = &set["spec"]["template"]["spec"]["containers"];
    let args = &containers[1]["args"];
    assert_eq!(args[1], "--client-id=$$(OAUTH2_PROXY_COOKIE_SECRET)");
    assert_eq!(args[11], r"--skip-auth-route=^/v1\x{2e}2/api/status$");
    assert_eq!(args[13], r#"--allowed-group="cn=a,ou=b""#);
    assert_eq!(containers[1]["env"][1]["valueFrom"]["secretKeyRef"], reference);
    let probe = &containers[0]["readinessProbe"]["httpGet"];
    assert_eq!(probe["path"], "/v1.2/api");
    assert_eq!(probe["httpHeaders"], json!([]));
}

#[test]
fn bad_input_is_refused_by_name() {
    let extra = |metadata| merged(json!({"x": {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}}));
    let many = (0..40).map(|n| (format!("x{n}"), json!({}))).collect();
    for (overrides, expected) in [
        (json!({"spec": {"routing": {"host": null}}}), "spec.routing.host is required"),
        (json!({"spec": {"routing": {"path": "/a/../b"}}}), "spec.routing.path must be"),
        (json!({"spec": {"routing": {"path": "/a?b"}}}), "spec.routing.path must be"),
        (json!({"spec": {"auth": {"token": "hush\r\nX: y"}}}), "spec.auth.token is sent"),
        (oidc(json!({"clientSecret": null})), "clientSecret is required"),
        (oidc(json!({"authorizedEmails": ["a@example.com\nb@example.com"]})), "must be one line"),
        (merged(json!({"statefulset": null})), "must not remove /statefulset"),
        (
            merged(json!({"statefulset": {"kind": "Deployment"}})),
            "/statefulset must be an apps/v1 StatefulSet",
        ),
        (merged(json!({"statefulset": {"spec": 1}})), "/statefulset must be an apps/v1 StatefulSet"),
        (merged(json!({"x": "hush"})), "/x must be an object"),
        (merged(json!({"x": {"apiVersion": "a/../b", "kind": "K"}})), "/x must be an object"),
        (extra(json!({"namespace": "other"})), "/x must stay in namespace team"),
        (extra(json!({"name": "../hush"})), "/x has an invalid metadata.name"),
        (extra(json!({"name": "lab"})), "two children are Secret lab"),
        (merged(Value::Object(many)), "45 children; the limit is 32"),
    ] {
        let error = render(overrides).err().unwrap();
        assert!(error.contains(expected) && !error.contains("hush"), "{expected}: {error}");
    }
}

#[test]
fn metadata_of_the_wrong_shape_is_replaced() {
    let set =
        statefulset(merged(json!({"statefulset": {"metadata": 7, "spec": {"template": {"metadata": []}}}})));
    assert_eq!(set["metadata"]["labels"][CHILD_KEY], "statefulset");
    assert_eq!(set["spec"]["template"]["metadata"]["labels"][MAIN_POD], "true");
}
