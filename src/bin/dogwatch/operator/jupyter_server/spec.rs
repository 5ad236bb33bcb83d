//! What a JupyterServer asks for. Nothing here is `Debug`: tokens and patches hold credentials.
//!
//! A user can put a megabyte into the fields that the schema leaves free-form, and parsed it would take many
//! times that. So they are cached as text.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::operator::read::packed::Packed;

/// The API server fills in the schema's defaults; those here cover only an absent `spec`.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub jupyter_server: Container,
    pub routing: Routing,
    pub auth: Auth,
    pub storage: Storage,
    pub culling: Thresholds,
    /// A list of [`Patch`].
    pub patches: Packed,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub image: String,
    pub default_url: String,
    pub root_dir: String,
    pub resources: Packed,
    pub hibernated: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Routing {
    pub host: String,
    pub path: String,
    pub ingress_annotations: Packed,
    pub tls: Tls,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Tls {
    pub enabled: bool,
    pub secret_name: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Auth {
    pub token: Option<String>,
    pub oidc: Oidc,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Oidc {
    pub enabled: bool,
    pub issuer_url: String,
    pub client_id: String,
    pub client_secret: ClientSecret,
    pub authorized_emails: Vec<String>,
    pub authorized_groups: Vec<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClientSecret {
    pub value: Option<String>,
    pub secret_key_ref: Option<Value>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Storage {
    pub size: Value,
    pub pvc: Claim,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Claim {
    pub enabled: bool,
    pub storage_class_name: Option<String>,
    pub mount_path: String,
}

/// Seconds; zero is off.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct Thresholds {
    #[serde(rename = "idleSecondsThreshold")]
    pub idle: u64,
    #[serde(rename = "maxAgeSecondsThreshold")]
    pub max_age: u64,
    #[serde(rename = "startingSecondsThreshold")]
    pub starting: u64,
    #[serde(rename = "failedSecondsThreshold")]
    pub failed: u64,
    #[serde(rename = "hibernatedSecondsThreshold")]
    pub hibernated: u64,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Patch {
    #[serde(rename = "type")]
    pub media_type: String,
    pub patch: Value,
}

impl Spec {
    /// Why the spec is too large to render, if it is.
    pub fn size_problem(&self) -> Option<String> {
        (self.patches.size_problem("spec.patches"))
            .or_else(|| self.jupyter_server.resources.size_problem("spec.jupyterServer.resources"))
            .or_else(|| self.routing.ingress_annotations.size_problem("spec.routing.ingressAnnotations"))
    }
}

impl Container {
    pub fn resources(&self) -> Value {
        map(&self.resources)
    }
}

/// Empty if it is absent or too large.
fn map(packed: &Packed) -> Value {
    Some(packed)
        .filter(|it| !it.is_too_large())
        .map(Packed::unpack)
        .filter(Value::is_object)
        .unwrap_or(json!({}))
}

impl Routing {
    pub fn ingress_annotations(&self) -> Value {
        map(&self.ingress_annotations)
    }

    /// The path with a leading slash and no trailing one; empty for the root.
    pub fn prefix(&self) -> String {
        match self.path.trim_matches('/') {
            "" => String::new(),
            path => format!("/{path}"),
        }
    }

    /// As [`Self::prefix`], but `/` for the root.
    pub fn base_path(&self) -> String {
        format!("/{}", self.path.trim_matches('/'))
    }

    pub fn origin(&self) -> String {
        format!("{}://{}", if self.tls.enabled { "https" } else { "http" }, self.host)
    }

    pub fn url(&self) -> String {
        self.origin() + &self.prefix()
    }
}
