//! Makes a session's children again from its edited spec, as it starts. The token and the claims stay.

use std::time::Duration;

use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject, PatchParams},
};
use serde_json::{Value, json};

use super::{
    context::Context,
    credentials::{Credentials, TOKEN_KEY},
    dependents::{self, Dependents},
    edits::{self, BUILT_FROM, INGRESS_ANNOTATIONS, PATCHES, Record},
    problem::{Error, Outlook, Problem},
    render::{self, Manifest},
    repair::{self, Creator},
    resource::{JupyterServer, STATEFULSET},
    status::Update,
};
use crate::operator::{
    policy::edits::Apply,
    text::redact::Redactor,
    write::{
        children::{self, merge_patch},
        events::Notice,
    },
};

/// Applies the session's edits, if it has any and asks for that. Returns the session if they were.
///
/// Edits that are refused leave it to start as it was.
pub async fn apply_edits(
    server: &JupyterServer,
    dependents: &mut Dependents,
    context: &Context,
) -> Result<Option<JupyterServer>, Error> {
    let Some(record) = Record::stored(server).filter(|_| dependents.is_whole(server)) else {
        return Ok(None);
    };
    let mut fields = record.pending(&server.spec);
    fields.retain(|field| !record.is_fixed(field));
    if fields.is_empty() || context.writer.apply_edits(server, Duration::ZERO).await? != Apply::NextStart {
        return Ok(None);
    }
    context.writer.admit(server).await?;
    let untouched = match rebuild(server, dependents, &fields, context).await {
        Ok(untouched) => untouched,
        Err(Error::Problem(problem)) => {
            let lasts = problem.outlook == Outlook::Lasting || problem.reason == "NameTaken";
            let outcome = if lasts { "It starts without its edits" } else { "Its start waits for its edits" };
            context
                .writer
                .post(server, &Notice::warning("EditRefused", format!("{outcome}: {}", problem.message)))
                .await;
            return if lasts { Ok(None) } else { Err(problem.into()) };
        }
        Err(error) => return Err(error),
    };

    // Recorded before the pod is started, so that a conflict here leads to all of this again.
    let (record, mut status) = (record.after_start(&server.spec).text(), server.status.clone());
    let created: Value = dependents.children.iter().map(|(key, child)| (key, child["uid"].clone())).collect();
    status[BUILT_FROM] = json!(record);
    status["children"] = json!(dependents.children);
    status["create_fn"] = json!({"createdResources": created, "fullServerURL": server.spec.routing.url()});
    let updated = context.update(server, Update::of_status(server, status)).await?;
    let mut message = format!("Applied {}", fields.join(", "));
    if fields.contains(&PATCHES) && !untouched.is_empty() {
        message += &format!(". Left as they are: {}", untouched.join(", "));
    }
    let note = Notice::normal("EditApplied", message).caused_by(json!([record, server.resource_version()]));
    context.writer.post(server, &note).await;
    Ok(updated)
}

struct Rewrite {
    key: String,
    kind: ApiResource,
    live: DynamicObject,
    patch: Value,
}

/// Returns the children that it does not rewrite: claims, extra kinds, and those no longer rendered.
async fn rebuild(
    server: &JupyterServer,
    dependents: &mut Dependents,
    fields: &[&str],
    context: &Context,
) -> Result<Vec<String>, Error> {
    let invalid = |why| Problem::new("InvalidSpec", Outlook::Lasting, why);
    let [secret, set] = repair::read_credentials(server, dependents, context).await?;
    let credentials = Credentials::recover(&server.spec.auth, &secret, &set)?;
    let manifests =
        render::children(&edits::as_built(server), &credentials, &context.settings).map_err(invalid)?;
    let redactor = Redactor::of(manifests.iter().map(|manifest| &manifest.body).chain([&secret, &set]));
    let (kept, new): (Vec<_>, Vec<_>) =
        manifests.iter().partition(|it| dependents.children.contains_key(&it.key));

    let mut rewrites = Vec::new();
    for manifest in kept {
        let (key, name) = (manifest.key.clone(), dependents.name_of(&manifest.key, server));
        if dependents.children[&key]["kind"] != manifest.kind()
            || (manifest.is_named && manifest.name() != name)
        {
            return Err(invalid(format!("after spec.patches, /{key} has another name or kind")).into());
        }
        let is_rewritten = |kind: &ApiResource| {
            kind.api_version == manifest.api_version()
                && kind.kind == manifest.kind()
                && kind.kind != "PersistentVolumeClaim"
        };
        let Some(kind) = dependents::child_kinds().into_iter().find(is_rewritten) else { continue };
        let whole = dependents::read_child(&context.shared.client, server, &kind, name).await?;
        let live = serde_json::from_value(whole.clone()).map_err(|_| Error::Stale)?;
        if let Some(claim) = dropped_claim(dependents, &whole, &manifest.body) {
            return Err(invalid(format!("the pod would no longer mount the claim {claim}")).into());
        }
        rewrites.push(Rewrite { key, kind, live, patch: patch(manifest, &whole, fields) });
    }

    // All or nothing, as far as the server can tell beforehand.
    let creator = Creator { server, context, redactor, knows_secret: true };
    for manifest in &new {
        creator.dry_run(manifest).await?;
    }
    for rewrite in &rewrites {
        send(rewrite, true, &creator).await?;
    }
    for manifest in &new {
        creator.create(manifest, dependents).await?;
    }
    for rewrite in &rewrites {
        context.record(dependents, &rewrite.key, &rewrite.kind, send(rewrite, false, &creator).await?);
    }
    let is_written =
        |key: &String| rewrites.iter().any(|it| it.key == *key) || new.iter().any(|it| it.key == *key);
    let untouched = dependents.children.iter().filter(|(key, _)| !is_written(key));
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    Ok(untouched.map(|(_, child)| format!("{} {}", text(&child["kind"]), text(&child["name"]))).collect())
}

async fn send(rewrite: &Rewrite, dry_run: bool, creator: &Creator<'_>) -> Result<DynamicObject, Error> {
    let Rewrite { kind, live, patch, .. } = rewrite;
    let (name, params) = (live.name_any(), PatchParams { dry_run, ..children::patch_params() });
    let api = creator.context.api(creator.server, kind);
    let reply = api.patch(&name, &params, &children::guarded(&live.metadata, patch.clone())).await;
    reply.map_err(|error| Error::of_write(error, &format!("update {} {name}", kind.kind), &creator.redactor))
}

/// The merge patch that gives `live` the manifest's content. What cannot change on a live object, and
/// the labels and annotations of others, are left out.
fn patch(manifest: &Manifest, live: &Value, fields: &[&str]) -> Value {
    let mut wanted = manifest.body.clone();
    let replaced: &[&str] = match manifest.kind() {
        "StatefulSet" => &["/spec/template"],
        "Service" => &["/spec/ports", "/spec/selector"],
        "ConfigMap" => &["/data", "/binaryData"],
        // Nothing records which of an Ingress's annotations came from the spec.
        "Ingress" if fields.contains(&INGRESS_ANNOTATIONS) => &["/spec", "/metadata/annotations"],
        "Ingress" => &["/spec"],
        _ => &[],
    };
    if manifest.key == STATEFULSET && live["spec"]["selector"]["matchLabels"].is_object() {
        let labels = json!({"labels": live["spec"]["selector"]["matchLabels"]});
        json_patch::merge(&mut wanted, &json!({"spec": {"template": {"metadata": labels}}}));
    }
    let mut merged = vec!["/metadata/labels", "/metadata/annotations"];
    for path in ["/data", "/stringData"].into_iter().filter(|_| manifest.kind() == "Secret") {
        merged.push(path);
        // Not even a patch replaces the token.
        if let Some(Value::Object(data)) =
            wanted.pointer_mut(path).filter(|_| live["data"][TOKEN_KEY].is_string())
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
