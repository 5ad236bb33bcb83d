//! A session's pod. Patches address these lists by index and append to the empty ones, so their
//! order and presence are part of the API.

use serde_json::{Value, json};

use super::config_files::{
    AUTHORIZED_USERS, NOTEBOOK_CONFIG, SECRETS_DIR, SERVER_CONFIG, TOKEN_VARIABLE, TRAEFIK_CONFIG, USERS_DIR,
};
use super::escape::{csv_field, pattern, unexpanded};
use crate::operator::jupyter_server::credentials::{
    CLIENT_SECRET_KEY, COOKIE_KEY, PROXY_COOKIE_KEY, TOKEN_KEY,
};
use crate::operator::jupyter_server::resource::{JUPYTER_CONTAINER, JUPYTER_PORT, JupyterServer, PROXY_PORT};
use crate::operator::jupyter_server::settings::Settings;

/// The names of the two proxies' containers, and of the volumes with their configuration.
pub const PROXIES: [&str; 2] = ["oauth2-proxy", "passthrough-proxy"];
pub const PROXY_VOLUMES: [&str; 2] = ["oauth2-proxy-config", "traefik-dynamic-config"];

pub fn spec(server: &JupyterServer, settings: &Settings) -> Value {
    let name = server.name();
    let file_volume = |volume: &str, file: &str| json!({"name": volume, "configMap": {"name": name, "items": [{"key": file, "path": file}]}});
    let (proxy, proxy_volume) = if server.spec.auth.oidc.enabled {
        (oauth2_proxy(server, settings), file_volume("oauth2-proxy-config", AUTHORIZED_USERS))
    } else {
        (passthrough_proxy(settings), file_volume("traefik-dynamic-config", TRAEFIK_CONFIG))
    };
    let workspace = if server.spec.storage.pvc.enabled {
        json!({"name": "workspace", "persistentVolumeClaim": {"claimName": name}})
    } else {
        json!({"name": "workspace", "emptyDir": {"sizeLimit": server.spec.storage.size}})
    };
    let mut pod = json!({
        "initContainers": [],
        "containers": [jupyter(server), proxy],
        "volumes": [
            proxy_volume,
            {
                "name": "jupyter-server-secrets",
                "secret": {"secretName": name, "items": [{"key": COOKIE_KEY, "path": "cookie_secret"}]},
            },
            file_volume("jupyter-config-notebook", NOTEBOOK_CONFIG),
            file_volume("jupyter-config-server", SERVER_CONFIG),
            {"name": "jupyter-config", "emptyDir": {"sizeLimit": "2Mi"}},
            workspace,
        ],
        "imagePullSecrets": [],
        "terminationGracePeriodSeconds": 30,
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "securityContext": {"fsGroup": 100},
    });
    if let Some(scheduler) = &settings.scheduler_name {
        pod["schedulerName"] = json!(scheduler);
    }
    pod
}

fn jupyter(server: &JupyterServer) -> Value {
    let spec = &server.spec;
    let workspace = &spec.storage.pvc.mount_path;
    let config_dir = format!("{}/.jupyter_config", workspace.trim_end_matches('/'));
    // A probe's headers are plain text to all who may view the pod, so the probes ask for the one endpoint
    // that needs no token. Patches may append headers of their own.
    let version = json!({"path": spec.routing.prefix() + "/api", "port": JUPYTER_PORT, "httpHeaders": []});
    json!({
        "name": JUPYTER_CONTAINER,
        "image": spec.jupyter_server.image,
        "workingDir": spec.jupyter_server.root_dir,
        "resources": spec.jupyter_server.resources(),
        "env": [
            from_secret(TOKEN_VARIABLE, json!({"name": server.name(), "key": TOKEN_KEY})),
            {"name": "JUPYTER_CONFIG_PATH", "value": unexpanded(&config_dir)},
        ],
        "volumeMounts": [
            {"name": "workspace", "mountPath": workspace},
            {"name": "jupyter-server-secrets", "mountPath": SECRETS_DIR, "readOnly": true},
            {"name": "jupyter-config", "mountPath": config_dir},
            file_mount("jupyter-config-server", &config_dir, SERVER_CONFIG),
            file_mount("jupyter-config-notebook", &config_dir, NOTEBOOK_CONFIG),
        ],
        "livenessProbe": {"httpGet": version, "periodSeconds": 2, "failureThreshold": 30},
        "readinessProbe": {"httpGet": version, "periodSeconds": 2, "failureThreshold": 10, "successThreshold": 2},
        "startupProbe": {"httpGet": version, "periodSeconds": 2, "failureThreshold": 150},
        "securityContext": {
            "runAsUser": 1000, "runAsGroup": 100, "runAsNonRoot": true, "allowPrivilegeEscalation": false,
        },
    })
}

fn passthrough_proxy(settings: &Settings) -> Value {
    proxy(json!({
        "name": "passthrough-proxy",
        "image": settings.passthrough_image,
        "args": [
            format!("--entryPoints.web.address=:{PROXY_PORT}"),
            "--providers.file.directory=/traefik",
            "--ping.entryPoint=web",
        ],
        "resources": {"requests": {"memory": "32Mi"}, "limits": {"memory": "64Mi"}},
        "volumeMounts": [file_mount("traefik-dynamic-config", "/traefik", TRAEFIK_CONFIG)],
        "securityContext": {"runAsUser": 1000, "runAsGroup": 1000},
    }))
}

fn oauth2_proxy(server: &JupyterServer, settings: &Settings) -> Value {
    let (oidc, routing) = (&server.spec.auth.oidc, &server.spec.routing);
    let args = [
        "--provider=oidc".to_owned(),
        format!("--client-id={}", oidc.client_id),
        format!("--oidc-issuer-url={}", oidc.issuer_url),
        "--session-cookie-minimal".to_owned(),
        format!("--http-address=:{PROXY_PORT}"),
        "--skip-provider-button".to_owned(),
        format!("--upstream=http://127.0.0.1:{JUPYTER_PORT}"),
        format!("--redirect-url={}/oauth2/callback", routing.url()),
        format!("--cookie-path={}", routing.base_path()),
        format!("--proxy-prefix={}/oauth2", routing.prefix()),
        format!("--authenticated-emails-file={USERS_DIR}/{AUTHORIZED_USERS}"),
        format!("--skip-auth-route=^{}/api/status$", pattern(&routing.prefix())),
        "--exclude-logging-path=/ping".to_owned(),
    ];
    let groups = oidc.authorized_groups.iter().map(|group| format!("--allowed-group={}", csv_field(group)));
    let args: Vec<_> = args.into_iter().chain(groups).map(|arg| unexpanded(&arg)).collect();
    let own_key = |key| json!({"name": server.name(), "key": key});
    let client_secret =
        oidc.client_secret.secret_key_ref.clone().unwrap_or_else(|| own_key(CLIENT_SECRET_KEY));
    proxy(json!({
        "name": "oauth2-proxy",
        "image": settings.oauth2_proxy_image,
        "args": args,
        "env": [
            from_secret("OAUTH2_PROXY_COOKIE_SECRET", own_key(PROXY_COOKIE_KEY)),
            from_secret("OAUTH2_PROXY_CLIENT_SECRET", client_secret),
        ],
        "resources": {"requests": {"memory": "16Mi"}, "limits": {"memory": "32Mi"}},
        // The whole volume, because the kubelet never updates a file that is mounted by `subPath`.
        "volumeMounts": [{"name": "oauth2-proxy-config", "mountPath": USERS_DIR}],
    }))
}

/// Adds what the two proxies have in common.
fn proxy(mut container: Value) -> Value {
    let ping = json!({"path": "/ping", "port": PROXY_PORT});
    let common = json!({
        "ports": [{"name": "http", "containerPort": PROXY_PORT, "protocol": "TCP"}],
        "resources": {"requests": {"cpu": "20m"}, "limits": {"cpu": "100m"}},
        "livenessProbe": {"httpGet": ping, "periodSeconds": 10, "failureThreshold": 6},
        "readinessProbe": {"httpGet": ping, "periodSeconds": 2, "failureThreshold": 30, "successThreshold": 2},
        "startupProbe": {"httpGet": ping, "periodSeconds": 2, "failureThreshold": 150},
        "securityContext": {"runAsNonRoot": true, "allowPrivilegeEscalation": false},
    });
    json_patch::merge(&mut container, &common);
    container
}

/// Whether `pod` mounts the list of addresses as Amalthea and release 0.1.0 did, and so never sees it change.
pub fn has_frozen_users(pod: &Value) -> bool {
    let containers = pod["containers"].as_array().into_iter().flatten();
    containers.filter_map(|container| container["volumeMounts"].as_array()).flatten().any(is_frozen_users)
}

pub fn is_frozen_users(mount: &Value) -> bool {
    mount["subPath"] == AUTHORIZED_USERS && mount["mountPath"] == format!("{USERS_DIR}/{AUTHORIZED_USERS}")
}

fn file_mount(volume: &str, dir: &str, file: &str) -> Value {
    json!({"name": volume, "mountPath": format!("{dir}/{file}"), "subPath": file})
}

fn from_secret(variable: &str, key: Value) -> Value {
    json!({"name": variable, "valueFrom": {"secretKeyRef": key}})
}
