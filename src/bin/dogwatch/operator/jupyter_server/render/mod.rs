//! From a spec to the manifests of its children: build, patch, then label. No I/O.

mod config_files;
mod escape;
mod manifest;
mod patches;
mod pod;
mod validate;

use std::collections::BTreeSet;

use dogwatch::objects::names::digest;
use kube::ResourceExt;
use serde_json::{Value, json};

pub use self::config_files::{
    AUTHORIZED_USERS, TRAEFIK_CONFIG, USERS_DIR, authorized_users, digest_of_users,
};
pub use self::manifest::Manifest;
pub use self::pod::{PROXIES, PROXY_VOLUMES, has_frozen_users, is_frozen_users};
pub use self::validate::is_path_segment;
use super::credentials::Credentials;
use super::resource::{
    CHILD_KEY, CONFIGMAP, JupyterServer, MAIN_POD, PARENT_NAME, PARENT_UID, PROXY_PORT, SECRET, SERVICE,
    STATEFULSET,
};
use super::settings::Settings;
use super::{confinement, workload};
use crate::operator::text::redact::Redactor;
use crate::operator::write::children::owner_reference;

const MAX_CHILDREN: usize = 32;

/// The children in the order of their creation, or what is wrong with the spec. The StatefulSet is
/// last, so no pod starts in a half-made session.
pub fn children(
    server: &JupyterServer,
    credentials: &Credentials,
    settings: &Settings,
) -> Result<Vec<Manifest>, String> {
    validate::spec(&server.spec)?;
    let mut keyed = unpatched(server, credentials, settings);
    let redactor = Redactor::of([&keyed[SECRET]]);
    patches::apply(&mut keyed, &server.spec.patches.read::<Vec<_>>())
        .and_then(|()| finish(keyed, server, settings))
        .map_err(|error| redactor.text(&error))
}

/// The children with credentials that nothing has, to be looked at and not written. `None` if they cannot be rendered.
pub fn preview(server: &JupyterServer, settings: &Settings) -> Option<Vec<Manifest>> {
    children(server, &Credentials::generate(&server.spec.auth).ok()?, settings).ok()
}

fn unpatched(server: &JupyterServer, credentials: &Credentials, settings: &Settings) -> Value {
    let (name, spec) = (server.name(), &server.spec);
    let app = json!({"app": name});
    let route = json!({
        "path": spec.routing.base_path(),
        "pathType": "Prefix",
        "backend": {"service": {"name": name, "port": {"number": 80}}},
    });
    let mut keyed = json!({
        SERVICE: {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": name, "labels": app},
            "spec": {
                "clusterIP": "None",
                "selector": app,
                "ports": [{"name": "http", "protocol": "TCP", "port": 80, "targetPort": PROXY_PORT}],
            },
        },
        "ingress": {
            "apiVersion": "networking.k8s.io/v1",
            "kind": "Ingress",
            "metadata": {"name": name, "annotations": spec.routing.ingress_annotations()},
            "spec": {"rules": [{"host": spec.routing.host, "http": {"paths": [route]}}]},
        },
        STATEFULSET: {
            "apiVersion": "apps/v1",
            "kind": "StatefulSet",
            "metadata": {"name": name},
            "spec": {
                "podManagementPolicy": "Parallel",
                "serviceName": name,
                "replicas": 1,
                "selector": {"matchLabels": app},
                "template": {"metadata": {"labels": app}, "spec": pod::spec(server, settings)},
            },
        },
        CONFIGMAP: {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name},
            "data": config_files::files(spec),
        },
        SECRET: {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name},
            "type": "Opaque",
            "data": credentials.secret_data(&spec.auth),
        },
    });
    let tls = &spec.routing.tls;
    if tls.enabled {
        keyed["ingress"]["spec"]["tls"] =
            json!([{"hosts": [spec.routing.host], "secretName": tls.secret_name}]);
    }
    if spec.storage.pvc.enabled {
        keyed["pvc"] = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": name},
            "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": spec.storage.size}}},
        });
        if let Some(class) = &spec.storage.pvc.storage_class_name {
            keyed["pvc"]["spec"]["storageClassName"] = json!(class);
        }
    }
    keyed
}

/// Checks what the patches left, and adds what they may not decide.
fn finish(keyed: Value, server: &JupyterServer, settings: &Settings) -> Result<Vec<Manifest>, String> {
    let keyed = match keyed {
        Value::Object(keyed) if keyed.contains_key(STATEFULSET) => keyed,
        _ => return Err(format!("spec.patches must not remove /{STATEFULSET}")),
    };
    if keyed.len() > MAX_CHILDREN {
        return Err(format!("spec.patches make {} children; the limit is {MAX_CHILDREN}", keyed.len()));
    }
    let mut manifests = Vec::new();
    let mut names = BTreeSet::new();
    for (key, body) in keyed {
        let is_named = body["metadata"]["name"].as_str().is_some_and(|name| !name.is_empty());
        let mut manifest = Manifest { key, body, is_named };
        complete(&mut manifest, server, settings)
            .map_err(|why| format!("after spec.patches, /{} {why}", manifest.key))?;
        if !names.insert([manifest.api_version(), manifest.kind(), manifest.name()].map(str::to_owned)) {
            return Err(format!(
                "after spec.patches, two children are {} {}",
                manifest.kind(),
                manifest.name()
            ));
        }
        manifests.push(manifest);
    }
    manifests.sort_by_key(|manifest| (manifest.key == STATEFULSET, manifest.key != SECRET));
    Ok(manifests)
}

fn complete(manifest: &mut Manifest, server: &JupyterServer, settings: &Settings) -> Result<(), String> {
    validate::child(manifest, server.namespace())?;
    let Manifest { key, body, .. } = manifest;
    let metadata = json!({
        "name": name(body, key, server),
        "namespace": server.namespace(),
        "ownerReferences": [owner_reference(server)],
        "labels": labels(body, (CHILD_KEY, key), server, settings),
    });
    json_patch::merge(body, &json!({"metadata": metadata}));
    if key == STATEFULSET {
        let template = labels(&body["spec"]["template"], (MAIN_POD, "true"), server, settings);
        json_patch::merge(body, &json!({"spec": {"template": {"metadata": {"labels": template}}}}));
        workload::initialise(body, server);
    }
    confinement::label_pods(body, settings);
    Ok(())
}

/// With `generateName`, a creation whose reply is lost would be repeated and leave two children. So a child
/// without a name gets a suffix that looks random, and is the same on every attempt.
fn name(body: &Value, key: &str, server: &JupyterServer) -> String {
    if let Some(name) = body["metadata"]["name"].as_str().filter(|name| !name.is_empty()) {
        return name.to_owned();
    }
    let prefix = body["metadata"]["generateName"]
        .as_str()
        .map_or_else(|| format!("{}-", server.name()), str::to_owned);
    prefix + &digest(&format!("{}/{key}", server.id()), 3)[..5]
}

/// Each source overrides those before it. Feeds select children by the last, so no patch may change those.
fn labels(object: &Value, (role, value): (&str, &str), server: &JupyterServer, settings: &Settings) -> Value {
    let mut labels = json!(server.labels());
    for stronger in [
        &confinement::labels(settings),
        &object["metadata"]["labels"],
        &json!({PARENT_UID: server.id(), PARENT_NAME: server.name(), role: value}),
    ] {
        if stronger.is_object() {
            json_patch::merge(&mut labels, stronger);
        }
    }
    labels
}

#[cfg(test)]
mod tests;
