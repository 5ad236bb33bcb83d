//! The files in a session's ConfigMap.

use serde_json::{Value, json};

use super::escape::{csv_field, python};
use crate::operator::jupyter_server::{resource::JUPYTER_PORT, spec::Spec};

pub const SERVER_CONFIG: &str = "jupyter_server_config.py";
pub const NOTEBOOK_CONFIG: &str = "jupyter_notebook_config.py";
pub const AUTHORIZED_USERS: &str = "authorized-users.txt";
pub const TRAEFIK_CONFIG: &str = "traefik-dynamic-config.yaml";
pub const SECRETS_DIR: &str = "/etc/jupyter_server_secrets";
pub const TOKEN_VARIABLE: &str = "SERVER_APP_TOKEN";

/// File name to content.
pub fn files(spec: &Spec) -> Value {
    let oidc = &spec.auth.oidc;
    let (proxy_file, proxy_config) = if oidc.enabled {
        (AUTHORIZED_USERS, oidc.authorized_emails.iter().map(|email| csv_field(email) + "\n").collect())
    } else {
        (TRAEFIK_CONFIG, passthrough())
    };
    json!({
        SERVER_CONFIG: jupyter(spec, "ServerApp", "root_dir"),
        NOTEBOOK_CONFIG: jupyter(spec, "NotebookApp", "notebook_dir"),
        proxy_file: proxy_config,
    })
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
