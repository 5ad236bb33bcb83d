//! Refuses values that cannot be escaped. An error names the field and never its value, which may be a secret.

use super::manifest::Manifest;
use crate::operator::jupyter_server::resource::STATEFULSET;
use crate::operator::jupyter_server::spec::Spec;

pub fn spec(spec: &Spec) -> Result<(), String> {
    spec.size_problem().map_or(Ok(()), Err)?;
    let (routing, oidc) = (&spec.routing, &spec.auth.oidc);
    require(!routing.host.is_empty(), "spec.routing.host is required")?;
    require(
        !routing
            .path
            .contains(|c: char| c.is_whitespace() || c.is_control() || matches!(c, '?' | '#' | '\\'))
            && !routing.path.split('/').any(|segment| matches!(segment, "." | "..")),
        "spec.routing.path must be a plain URL path, without white space, ?, #, \\ or a . or .. segment",
    )?;
    let token = spec.auth.token.as_deref().unwrap_or_default();
    require(
        token == token.trim() && token.chars().all(|c| c.is_ascii_graphic() || c == ' '),
        "spec.auth.token is sent in an HTTP header, so it must be printable ASCII with no space at either end",
    )?;
    if oidc.enabled {
        require(!oidc.issuer_url.is_empty(), "spec.auth.oidc.issuerUrl is required")?;
        require(!oidc.client_id.is_empty(), "spec.auth.oidc.clientId is required")?;
        let secret = &oidc.client_secret;
        require(
            secret.value.is_some() || secret.secret_key_ref.is_some(),
            "spec.auth.oidc.clientSecret is required",
        )?;
        require(
            !oidc
                .authorized_emails
                .iter()
                .chain(&oidc.authorized_groups)
                .any(|entry| entry.contains(char::is_control)),
            "each of spec.auth.oidc.authorizedEmails and authorizedGroups must be one line",
        )?;
    }
    Ok(())
}

/// The error completes a sentence about the child.
pub fn child(manifest: &Manifest, namespace: &str) -> Result<(), String> {
    let metadata = &manifest.body["metadata"];
    require(
        manifest.api_version().splitn(2, '/').chain([manifest.kind()]).all(is_path_segment),
        "must be an object with a valid apiVersion and kind",
    )?;
    require(
        ["name", "generateName"].iter().all(|field| {
            metadata[field].is_null()
                || metadata[field].as_str().is_some_and(|name| name.is_empty() || is_path_segment(name))
        }),
        "has an invalid metadata.name or generateName",
    )?;
    let own = &metadata["namespace"];
    require(own.is_null() || own == "" || own == namespace, &format!("must stay in namespace {namespace}"))?;
    require(
        manifest.key != STATEFULSET
            || (manifest.api_version(), manifest.kind()) == ("apps/v1", "StatefulSet")
                && manifest.body["spec"]["template"]["spec"]["containers"][0].is_object(),
        "must be an apps/v1 StatefulSet with at least one container",
    )
}

/// Whether `text` can stand in a request's path as it is.
pub fn is_path_segment(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:".contains(c))
}

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.to_owned()) }
}
