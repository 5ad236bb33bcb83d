//! The files in a session's ConfigMap.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::escape::{csv_field, python};
use crate::operator::jupyter_server::resource::JUPYTER_PORT;
use crate::operator::jupyter_server::spec::Spec;
use crate::operator::write::children::fingerprint;

pub const SERVER_CONFIG: &str = "jupyter_server_config.py";
pub const NOTEBOOK_CONFIG: &str = "jupyter_notebook_config.py";
pub const AUTHORIZED_USERS: &str = "authorized-users.txt";
pub const USERS_DIR: &str = "/etc/oauth2-proxy";
pub const TRAEFIK_CONFIG: &str = "traefik-dynamic-config.yaml";
pub const SECRETS_DIR: &str = "/etc/jupyter_server_secrets";
pub const TOKEN_VARIABLE: &str = "SERVER_APP_TOKEN";

/// File name to content.
pub fn files(spec: &Spec) -> Value {
    let (proxy_file, proxy_config) = if spec.auth.oidc.enabled {
        (AUTHORIZED_USERS, authorized_users(spec))
    } else {
        (TRAEFIK_CONFIG, passthrough())
    };
    json!({
        SERVER_CONFIG: jupyter(spec, "ServerApp", "root_dir"),
        NOTEBOOK_CONFIG: jupyter(spec, "NotebookApp", "notebook_dir"),
        proxy_file: proxy_config,
    })
}

/// An entry with a line break would be two addresses. It admits nobody, and keeps no other from being revoked.
pub fn authorized_users(spec: &Spec) -> String {
    let emails = spec.auth.oidc.authorized_emails.iter().filter(|email| !email.contains(char::is_control));
    emails.map(|email| csv_field(email) + "\n").collect()
}

/// The same for two files that list the same addresses.
pub fn digest_of_users(file: &str) -> String {
    fingerprint(&json!(file.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<BTreeSet<_>>()))
}

fn jupyter(spec: &Spec, app: &str, root_option: &str) -> String {
    let options = [
        ("ip", python("0.0.0.0")),
        ("port", JUPYTER_PORT.to_string()),
        ("token", format!("os.environ[{}]", python(TOKEN_VARIABLE))),
        ("cookie_secret_file", python(&format!("{SECRETS_DIR}/cookie_secret"))),
        ("allow_origin", python(&spec.routing.origin())),
        ("base_url", python(&spec.routing.base_path())),
        (root_option, python(&spec.jupyter_server.root_dir)),
        ("default_url", python(&spec.jupyter_server.default_url)),
        ("allow_remote_access", "True".to_owned()),
    ];
    let options: String = options.iter().map(|(name, value)| format!("c.{app}.{name} = {value}\n")).collect();
    format!("import os\n\n{options}c.ContentsManager.allow_hidden = True\n")
}

/// As JSON, which is YAML too.
fn passthrough() -> String {
    let config = json!({"http": {
        "routers": {"to-passthrough": {"rule": "PathPrefix(`/`)", "service": "passthrough"}},
        "services": {"passthrough": {"loadBalancer": {"servers": [{"url": format!("http://localhost:{JUPYTER_PORT}")}]}}},
    }});
    format!("{config:#}\n")
}
