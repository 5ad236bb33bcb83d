//! Patches for children that exist, and sending several of them as one change.

use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject, PatchParams};
use serde_json::{Value, json};

use super::context::Context;
use super::credentials::TOKEN_KEY;
use super::dependents::{self, Dependents};
use super::edits::INGRESS_ANNOTATIONS;
use super::mend;
use super::problem::{Error, Problem};
use super::render::Manifest;
use super::repair::Creator;
use super::resource::{JupyterServer, STATEFULSET};
use crate::operator::write::children::{self, merge_patch};

/// A merge patch for a child that exists.
pub struct Rewrite {
    pub key: String,
    kind: ApiResource,
    live: DynamicObject,
    pub patch: Value,
}

impl Rewrite {
    /// `None` if `live` is null: the child is gone.
    pub fn of(key: &str, live: &Value, patch: Value) -> Option<Self> {
        let kind = dependents::watched_kind(live["apiVersion"].as_str()?, live["kind"].as_str()?)?;
        let live = serde_json::from_value(live.clone()).ok()?;
        Some(Self { key: key.into(), kind, live, patch })
    }

    async fn send(&self, dry_run: bool, creator: &Creator<'_>) -> Result<DynamicObject, Error> {
        let Self { kind, live, patch, .. } = self;
        let (name, params) = (live.name_any(), PatchParams { dry_run, ..children::patch_params() });
        let api = creator.context.api(creator.server, kind);
        let reply = api.patch(&name, &params, &children::guarded(&live.metadata, patch.clone())).await;
        reply.map_err(|error| {
            Error::of_write(error, &format!("update {} {name}", kind.kind), &creator.redactor)
        })
    }
}

/// If the API server refused the last of these writes, the children would disagree with each other. So all
/// are first sent as dry runs.
pub async fn send_all(
    new: &[Manifest],
    rewrites: &[Rewrite],
    dependents: &mut Dependents,
    creator: &Creator<'_>,
) -> Result<(), Error> {
    creator.context.writer.admit(creator.server).await?;
    for manifest in new {
        creator.dry_run(manifest).await?;
    }
    for rewrite in rewrites {
        rewrite.send(true, creator).await?;
    }
    for manifest in new {
        creator.create(manifest, dependents).await?;
    }
    for rewrite in rewrites {
        creator.context.record(dependents, &rewrite.key, &rewrite.kind, rewrite.send(false, creator).await?);
    }
    Ok(())
}

/// What gives a child that exists the manifest's content. `None` for a claim or an extra kind, which stay.
pub async fn as_rendered(
    server: &JupyterServer,
    dependents: &Dependents,
    manifest: &Manifest,
    fields: &[&str],
    new_token: bool,
    context: &Context,
) -> Result<Option<Rewrite>, Error> {
    let (key, name) = (&manifest.key, dependents.name_of(&manifest.key, server));
    if dependents.children[key]["kind"] != manifest.kind() || (manifest.is_named && manifest.name() != name) {
        return Err(Problem::invalid(format!("after spec.patches, /{key} has another name or kind")).into());
    }
    let kind = dependents::watched_kind(manifest.api_version(), manifest.kind());
    let Some(kind) = kind.filter(|kind| kind.kind != "PersistentVolumeClaim") else { return Ok(None) };
    let live = dependents::read_child(&context.shared.client, server, &kind, name).await?;
    if let Some(claim) = dropped_claim(dependents, &live, &manifest.body) {
        return Err(Problem::invalid(format!("the pod would no longer mount the claim {claim}")).into());
    }
    Rewrite::of(key, &live, patch(manifest, &live, fields, new_token)).map(Some).ok_or(Error::Stale)
}

/// The merge patch that gives `live` the manifest's content. What cannot change on a live object, and
/// the labels and annotations of others, are left out.
fn patch(manifest: &Manifest, live: &Value, fields: &[&str], new_token: bool) -> Value {
    let mut wanted = manifest.body.clone();
    let replaced: &[&str] = match manifest.kind() {
        "StatefulSet" => &["/spec/template"],
        "Service" => &["/spec/ports", "/spec/selector"],
        "ConfigMap" => &["/data", "/binaryData"],
        // Nothing records which of an Ingress's annotations came from the spec, so one that an edit removed
        // cannot be told from another tool's. After such an edit they are all replaced.
        "Ingress" if fields.contains(&INGRESS_ANNOTATIONS) => &["/spec", "/metadata/annotations"],
        "Ingress" => &["/spec"],
        _ => &[],
    };
    if manifest.key == STATEFULSET {
        mend::keep_selector(&mut wanted, live);
    }
    let mut merged = vec!["/metadata/labels", "/metadata/annotations"];
    for path in ["/data", "/stringData"].into_iter().filter(|_| manifest.kind() == "Secret") {
        merged.push(path);
        // A patch that sets the token does not replace the one that the user has.
        if let Some(Value::Object(data)) =
            wanted.pointer_mut(path).filter(|_| !new_token && live["data"][TOKEN_KEY].is_string())
        {
            data.remove(TOKEN_KEY);
        }
    }

    let at = |path: &str, value: Value| path[1..].rsplit('/').fold(value, |value, key| json!({key: value}));
    let mut result = live.clone();
    for path in replaced {
        json_patch::merge(&mut result, &at(path, Value::Null));
    }
    for path in replaced.iter().chain(&merged) {
        if let Some(value) = wanted.pointer(path).filter(|value| !value.is_null()) {
            json_patch::merge(&mut result, &at(path, value.clone()));
        }
    }
    merge_patch(live, &result)
}

/// A claim of the session's that the pod mounts now and would not afterwards.
fn dropped_claim<'a>(dependents: &Dependents, live: &'a Value, wanted: &Value) -> Option<&'a str> {
    fn claims(set: &Value) -> impl Iterator<Item = &str> {
        let volumes = set["spec"]["template"]["spec"]["volumes"].as_array().into_iter().flatten();
        volumes.filter_map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str())
    }
    let is_own = |name: &str| {
        dependents.children.values().any(|it| it["kind"] == "PersistentVolumeClaim" && it["name"] == name)
    };
    claims(live).find(|name| is_own(name) && claims(wanted).all(|kept| kept != *name))
}
