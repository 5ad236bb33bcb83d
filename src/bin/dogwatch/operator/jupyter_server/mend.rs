//! What a start changes in children that are otherwise left as they are: their `auth`, and the faults of
//! the pod templates that Amalthea and release 0.1.0 made. Renku's direct edits of the template stay. Pure.

use serde_json::{Value, json};

use super::credentials::Credentials;
use super::render::{self, AUTHORIZED_USERS, Manifest, PROXIES, PROXY_VOLUMES, TRAEFIK_CONFIG, USERS_DIR};
use super::resource::{CONFIGMAP, JupyterServer, SECRET, STATEFULSET};
use super::settings::Settings;
use super::{confinement, edits};

const POD: &str = "/spec/template/spec";
const PROBES: [&str; 3] = ["livenessProbe", "readinessProbe", "startupProbe"];

/// Whether the template shows the token to all who may view it, or has a list of addresses that cannot change.
pub fn is_outdated(set: &Value) -> bool {
    let jupyter = &set["spec"]["template"]["spec"]["containers"][0];
    let mut headers = PROBES.iter().flat_map(|probe| items(&jupyter[probe]["httpGet"]["httpHeaders"]));
    headers.any(is_token) || render::has_frozen_users(&set["spec"]["template"]["spec"])
}

/// The StatefulSet as it may start: not [outdated](is_outdated), and with the NetworkPolicy's labels.
pub fn template(server: &JupyterServer, live: &Value, settings: &Settings) -> Value {
    let mut set = live.clone();
    confinement::label_pods(&mut set, settings);
    keep_selector(&mut set, live);
    for probe in PROBES {
        let Some(get) = set.pointer_mut(&format!("{POD}/containers/0/{probe}/httpGet")) else { continue };
        if items(&get["httpHeaders"]).any(is_token) {
            let prefix = get["path"].as_str().and_then(|path| path.rsplit_once("/api/"));
            get["path"] = json!(prefix.map_or_else(|| server.prefix(), |(it, _)| it.to_owned()) + "/api");
            get["httpHeaders"] = items(&get["httpHeaders"]).filter(|it| !is_token(it)).cloned().collect();
        }
    }
    for container in items_mut(&mut set, &format!("{POD}/containers")) {
        for mount in items_mut(container, "/volumeMounts").filter(|mount| render::is_frozen_users(mount)) {
            json_patch::merge(mount, &json!({"mountPath": USERS_DIR, "subPath": null}));
        }
    }
    set
}

/// A StatefulSet's selector cannot change, and its template must go on matching it.
pub fn keep_selector(set: &mut Value, live: &Value) {
    if let labels @ Value::Object(_) = &live["spec"]["selector"]["matchLabels"] {
        json_patch::merge(set, &json!({"spec": {"template": {"metadata": {"labels": labels}}}}));
    }
}

/// Brings `set` in line with the spec's `auth`, and returns the merge patches that do so for other
/// children, by their keys. `new_login` says that `auth.oidc` is known to have been edited.
pub fn auth(
    server: &JupyterServer,
    set: &mut Value,
    credentials: &Credentials,
    new_login: bool,
    settings: &Settings,
) -> Result<Vec<(&'static str, Value)>, String> {
    // The proxy's arguments name the URL, which must be the one that Jupyter and the Ingress have.
    let mut server = edits::as_built(server).into_owned();
    server.spec.routing = server.routing_in_effect();
    let manifests = match render::children(&server, credentials, settings) {
        // An older Amalthea's patches may fail on today's manifests. A new token does not depend on them.
        Err(_) if !new_login => {
            server.spec.patches = Default::default();
            let manifests = render::children(&server, credentials, settings)?;
            return Ok(vec![(SECRET, json!({"data": body(&manifests, SECRET)["data"]}))]);
        }
        manifests => manifests?,
    };
    let only = |object: &Value, fields: [&str; 2]| -> Value {
        fields.into_iter().filter_map(|field| Some((field, object.get(field)?.clone()))).collect()
    };
    let mut patches = vec![(SECRET, only(body(&manifests, SECRET), ["data", "stringData"]))];
    let wanted = &body(&manifests, STATEFULSET)["spec"]["template"]["spec"];
    if let Some(pod) = set.pointer_mut(POD).filter(|pod| new_login || login(pod) != login(wanted)) {
        replace_proxy(pod, wanted);
        let files = only(&body(&manifests, CONFIGMAP)["data"], [AUTHORIZED_USERS, TRAEFIK_CONFIG]);
        patches.push((CONFIGMAP, json!({"data": files})));
    }
    Ok(patches)
}

/// The proxy's index among the containers. It is the second, unless a patch has moved it.
fn proxy_index(pod: &Value) -> usize {
    items(&pod["containers"]).position(|it| PROXIES.iter().any(|name| it["name"] == *name)).unwrap_or(1)
}

/// The proxy's arguments that say who may log in. Amalthea ignored edits of `auth.oidc` and kept no record of
/// them, so such an edit shows only as a difference between these and the spec's.
fn login(pod: &Value) -> Vec<&str> {
    let args = items(&pod["containers"][proxy_index(pod)]["args"]).filter_map(Value::as_str);
    let flags = ["--client-id=", "--oidc-issuer-url=", "--allowed-group="];
    args.filter(|arg| flags.iter().any(|flag| arg.starts_with(flag))).collect()
}

fn replace_proxy(pod: &mut Value, wanted: &Value) {
    let place = format!("/containers/{}", proxy_index(pod));
    let Some((old, new)) = pod.pointer_mut(&place).zip(wanted["containers"].get(proxy_index(wanted))) else {
        return;
    };
    // The running proxy's image may come from a mirror that the settings do not name. So it is kept, unless the
    // kind of proxy changes.
    let image = if old["name"] == new["name"] { &old["image"] } else { &new["image"] }.clone();
    old.clone_from(new);
    json_patch::merge(old, &json!({"image": image}));

    let is_config = |volume: &Value| PROXY_VOLUMES.iter().any(|name| volume["name"] == *name);
    let kept: Vec<_> = items(&pod["volumes"]).filter(|volume| !is_config(volume)).collect();
    let added = items(&wanted["volumes"]).filter(|volume| {
        items(&new["volumeMounts"]).any(|mount| mount["name"] == volume["name"])
            && kept.iter().all(|it| it["name"] != volume["name"])
    });
    pod["volumes"] = added.chain(kept.iter().copied()).cloned().collect();
}

fn is_token(header: &Value) -> bool {
    header["name"] == "Authorization" && header["value"].as_str().is_some_and(|it| it.starts_with("token"))
}

fn body<'a>(manifests: &'a [Manifest], key: &str) -> &'a Value {
    manifests.iter().find(|manifest| manifest.key == key).map_or(&Value::Null, |manifest| &manifest.body)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn items_mut<'a>(object: &'a mut Value, list: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    object.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten()
}
