//! Keeps the file of addresses that oauth2-proxy admits equal to `authorizedEmails`, also while the pod
//! runs. The proxy reads the file again when it changes, and checks every request against it.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde_json::json;

use super::context::Context;
use super::dependents::{self, Dependents};
use super::problem::Error;
use super::render::{self, AUTHORIZED_USERS};
use super::resource::{CHANGED_UNDER, CONFIGMAP, JupyterServer};
use super::settings::Settings;
use crate::operator::text::redact::Redactor;

/// What the file should hold, if the session has one that holds something else.
pub fn correction(server: &JupyterServer, dependents: &Dependents, settings: &Settings) -> Option<String> {
    let live = dependents::users_digest(dependents.config.as_ref()?)?;
    let differs = |file: &String| render::digest_of_users(file) != live;
    let by_spec = Some(render::authorized_users(&server.spec)).filter(differs);
    if by_spec.is_none() && !server.spec.patches.text().contains(AUTHORIZED_USERS) {
        return None;
    }
    // A patch may change the file, so the rendered one counts. The patches of a session from Amalthea may fail
    // on today's manifests. The spec's list is then used, so that an address can still be removed.
    let manifests = render::preview(server, settings).unwrap_or_default();
    let config = manifests.iter().find(|manifest| manifest.key == CONFIGMAP);
    match config.and_then(|config| config.body["data"][AUTHORIZED_USERS].as_str()) {
        Some(patched) => Some(patched.to_owned()).filter(differs),
        None => by_spec,
    }
}

pub async fn follow(
    server: &JupyterServer,
    dependents: &mut Dependents,
    context: &Context,
) -> Result<(), Error> {
    let file = correction(server, dependents, &context.settings);
    let Some((file, config)) = file.zip(dependents.config.clone()) else { return Ok(()) };
    let pod = dependents.pod.as_ref().and_then(|pod| pod.typed.uid());
    let patch = json!({"metadata": {"annotations": {CHANGED_UNDER: pod}}, "data": {AUTHORIZED_USERS: file}});
    let attempt = format!("update the addresses in ConfigMap {}", config.name_any());
    let patched = context.patch_child::<ConfigMap>(server, dependents, CONFIGMAP, &config, patch).await;
    patched.map_err(|error| Error::of_write(error, &attempt, &Redactor::default()))
}
