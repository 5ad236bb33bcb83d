//! Keeps the file of addresses that oauth2-proxy admits equal to `authorizedEmails`, also while the pod
//! runs. The proxy reads the file again when it changes, and checks every request against it.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{ResourceExt, api::ApiResource};
use serde_json::json;

use super::{
    context::Context,
    dependents::{self, Dependents},
    problem::Error,
    render::{self, AUTHORIZED_USERS},
    resource::{CONFIGMAP, JupyterServer},
    settings::Settings,
};
use crate::operator::{text::redact::Redactor, write::children};

/// What the file should hold, if the session has one that holds something else.
pub fn correction(server: &JupyterServer, dependents: &Dependents, settings: &Settings) -> Option<String> {
    let live = dependents::users_digest(dependents.config.as_ref()?)?;
    let differs = |file: &String| render::digest_of_users(file) != live;
    let by_spec = Some(render::authorized_users(&server.spec)).filter(differs);
    if by_spec.is_none() && !server.spec.patches.text().contains(AUTHORIZED_USERS) {
        return None;
    }
    // A patch may change the file. If the patches fail, as an inherited session's may, the spec still revokes.
    let manifests = render::preview(server, settings).unwrap_or_default();
    let config = manifests.iter().find(|manifest| manifest.key == CONFIGMAP);
    match config.and_then(|config| config.body["data"][AUTHORIZED_USERS].as_str()) {
        Some(patched) => Some(patched.to_owned()).filter(differs),
        None => by_spec,
    }
}

/// Corrects the file, and says whether that was needed.
pub async fn follow(
    server: &JupyterServer,
    dependents: &mut Dependents,
    context: &Context,
) -> Result<bool, Error> {
    let Some((file, config)) =
        correction(server, dependents, &context.settings).zip(dependents.config.clone())
    else {
        return Ok(false);
    };
    context.writer.admit(server).await?;
    let kind = ApiResource::erase::<ConfigMap>(&());
    let reply =
        children::patch(&context.api(server, &kind), &config, json!({"data": {AUTHORIZED_USERS: file}}))
            .await;
    let attempt = format!("update the addresses in ConfigMap {}", config.name_any());
    let reply = reply.map_err(|error| Error::of_write(error, &attempt, &Redactor::default()))?;
    context.record(dependents, CONFIGMAP, &kind, reply);
    Ok(true)
}
