//! Writes a session's edits into its children as it starts. Its claims always stay.
//!
//! An edit of `auth` changes only what [`mend`] says. Any other has all the children rendered again.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    ResourceExt,
    api::{ApiResource, DynamicObject, PatchParams},
};
use serde_json::{Value, json};

use super::{
    confinement,
    context::Context,
    credentials::{Credentials, TOKEN_KEY},
    deferral::Decision,
    dependents::{self, Dependents},
    edits::{self, BUILT_FROM, INGRESS_ANNOTATIONS, OIDC, PATCHES, Record, TOKEN},
    mend,
    problem::{Error, Outlook, Problem},
    render::{self, Manifest},
    repair::{self, Creator},
    resource::{CONFIGMAP, JupyterServer, SECRET, STATEFULSET},
    status::Update,
};
use crate::operator::{
    policy::account::NOT_ALLOWED,
    text::redact::Redactor,
    write::{
        children::{self, merge_patch},
        events::Notice,
    },
};

/// On the pod template: when the credentials last changed. A container reads them only as it starts, so
/// a pod that was starting at that moment may have the old ones. The new template has it replaced.
const RENEWED: &str = "dogwatch.dev/credentials-renewed";

/// Carries out `decision`, and returns the session if its status has changed. A [`Problem`] means that the
/// session must not start.
///
/// Edits that are refused for good are left out, and the session starts without them. Those of `auth` are
/// the exception, since the pod would admit someone whom they shut out.
pub async fn apply(
    server: &JupyterServer,
    dependents: &mut Dependents,
    record: Option<&Record>,
    decision: &Decision,
    context: &Context,
) -> Result<Option<JupyterServer>, Error> {
    let mut fields = decision.applies.clone();
    let untouched = loop {
        if fields.is_empty() && !decision.starts {
            return Ok(None);
        }
        let problem = match rewrite(server, dependents, &fields, context).await {
            Err(Error::Problem(problem)) => problem,
            untouched => break untouched?,
        };
        let is_optional = if fields.is_empty() { problem.reason != NOT_ALLOWED } else { !is_auth(&fields) };
        let goes_on = is_optional && (problem.outlook == Outlook::Lasting || problem.reason == "NameTaken");
        let outcome = if goes_on { "It starts without its edits" } else { "Its start waits for its edits" };
        if goes_on || !fields.is_empty() {
            let notice = Notice::warning("EditRefused", format!("{outcome}: {}", problem.message));
            context.writer.post(server, &notice).await;
        }
        if !goes_on {
            return Err(problem.into());
        } else if fields.is_empty() {
            return Ok(None);
        }
        fields.retain(|field| edits::is_auth(field));
    };
    let Some(record) = record.filter(|_| !fields.is_empty()) else { return Ok(None) };

    // This is stored before the pod is started. If the write fails, the next pass applies the edits again.
    let (record, mut status) = (record.with(&server.spec, &fields).text(), server.status.clone());
    status[BUILT_FROM] = json!(record);
    if !is_auth(&fields) {
        status["children"] = json!(dependents.children);
        status["create_fn"] =
            json!({"createdResources": dependents.uids(), "fullServerURL": server.spec.routing.url()});
    }
    let updated = context.update(server, Update::of_status(server, status)).await?;
    let mut message = format!("Applied {}", fields.join(", "));
    if fields.contains(&PATCHES) && !untouched.is_empty() {
        message += &format!(". Left as they are: {}", untouched.join(", "));
    }
    let note = Notice::normal("EditApplied", message).caused_by(json!([record, server.resource_version()]));
    context.writer.post(server, &note).await;
    Ok(updated)
}

fn is_auth(fields: &[&str]) -> bool {
    fields.iter().all(|field| edits::is_auth(field))
}

fn invalid(why: String) -> Problem {
    Problem::new("InvalidSpec", Outlook::Lasting, why)
}

/// A merge patch for a child that exists.
struct Rewrite {
    key: String,
    kind: ApiResource,
    live: DynamicObject,
    patch: Value,
}

impl Rewrite {
    /// `None` if `live` is null: the child is gone.
    fn of(key: &str, live: &Value, patch: Value) -> Option<Self> {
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

/// Returns the children that it leaves as they are.
async fn rewrite(
    server: &JupyterServer,
    dependents: &mut Dependents,
    fields: &[&str],
    context: &Context,
) -> Result<Vec<String>, Error> {
    let [secret, set] = repair::read_credentials(server, dependents, context).await?;
    if set.is_null() {
        return Err(Error::Stale);
    }
    // A token that stood in the probes stays readable in the StatefulSet's ControllerRevisions, so it is
    // replaced. So are the cookie secrets, or a browser that is logged in would stay so.
    let (new_token, new_login) = (fields.contains(&TOKEN) || mend::is_outdated(&set), fields.contains(&OIDC));
    let mut credentials = Credentials::recover(&server.spec.auth, &secret, &set)?;
    if new_token || new_login {
        let fresh = Credentials::generate(&server.spec.auth)?;
        credentials = if new_token { fresh } else { fresh.with_token(credentials.token) };
    }

    let (mut rewrites, mut new, mut rendered) = (Vec::new(), Vec::new(), Vec::new());
    if is_auth(fields) {
        let mut wanted = mend::template(server, &set, &context.settings);
        confinement::check(server, &wanted, context).await?;
        if new_token || new_login {
            let kind = ApiResource::erase::<ConfigMap>(&());
            let name = dependents.name_of(CONFIGMAP, server);
            let config = dependents::read_child(&context.shared.client, server, &kind, name).await?;
            let patches = mend::auth(server, &mut wanted, &credentials, new_login, &context.settings);
            for (key, patch) in patches.map_err(invalid)? {
                rewrites.extend(Rewrite::of(key, if key == SECRET { &secret } else { &config }, patch));
            }
        }
        rewrites.extend(Rewrite::of(STATEFULSET, &set, merge_patch(&set, &wanted)));
    } else {
        let manifests = render::children(&edits::as_built(server), &credentials, &context.settings);
        for manifest in manifests.map_err(invalid)? {
            confinement::check(server, &manifest.body, context).await?;
            rendered.push(manifest.body.clone());
            if dependents.children.contains_key(&manifest.key) {
                rewrites
                    .extend(as_rendered(server, dependents, &manifest, fields, new_token, context).await?);
            } else {
                new.push(manifest);
            }
        }
    }
    for rewrite in rewrites.iter_mut().filter(|it| it.key == STATEFULSET && (new_token || new_login)) {
        let annotations = json!({"annotations": {RENEWED: Timestamp::now()}});
        json_patch::merge(&mut rewrite.patch, &json!({"spec": {"template": {"metadata": annotations}}}));
    }

    let renewed = json!({"kind": "Secret", "data": credentials.secret_data(&server.spec.auth)});
    let patches = rewrites.iter().map(|rewrite| &rewrite.patch);
    let redactor = Redactor::of(rendered.iter().chain(patches).chain([&secret, &renewed, &set]));
    let is_written =
        |key: &String| rewrites.iter().any(|it| it.key == *key) || new.iter().any(|it| it.key == *key);
    let untouched = dependents.children.iter().filter(|(key, _)| !is_written(key));
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let untouched = untouched.map(|(_, it)| format!("{} {}", text(&it["kind"]), text(&it["name"]))).collect();
    rewrites.retain(|rewrite| rewrite.patch != json!({}));
    write(&new, &rewrites, dependents, &Creator { server, context, redactor, knows_secret: true }).await?;
    Ok(untouched)
}

/// Writes all or nothing, as far as dry runs can tell beforehand.
async fn write(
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
async fn as_rendered(
    server: &JupyterServer,
    dependents: &Dependents,
    manifest: &Manifest,
    fields: &[&str],
    new_token: bool,
    context: &Context,
) -> Result<Option<Rewrite>, Error> {
    let (key, name) = (&manifest.key, dependents.name_of(&manifest.key, server));
    if dependents.children[key]["kind"] != manifest.kind() || (manifest.is_named && manifest.name() != name) {
        return Err(invalid(format!("after spec.patches, /{key} has another name or kind")).into());
    }
    let kind = dependents::watched_kind(manifest.api_version(), manifest.kind());
    let Some(kind) = kind.filter(|kind| kind.kind != "PersistentVolumeClaim") else { return Ok(None) };
    let live = dependents::read_child(&context.shared.client, server, &kind, name).await?;
    if let Some(claim) = dropped_claim(dependents, &live, &manifest.body) {
        return Err(invalid(format!("the pod would no longer mount the claim {claim}")).into());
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
        // Nothing records which of an Ingress's annotations came from the spec.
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
