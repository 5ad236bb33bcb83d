//! Writes a session's edits into its children as it starts. Its claims always stay.
//!
//! An edit of `auth` changes only what [`mend`] says. Any other has all the children rendered again.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::context::Context;
use super::credentials::Credentials;
use super::deferral::Decision;
use super::dependents::Dependents;
use super::edits::{self, BUILT_FROM, OIDC, PATCHES, Record, TOKEN};
use super::problem::{Class, Error, Problem};
use super::repair::{self, Creator};
use super::resource::{CONFIGMAP, JupyterServer, SECRET, STATEFULSET};
use super::rewrite::{self, Rewrite};
use super::status::Update;
use super::{mend, render};
use crate::operator::policy::account::NOT_ALLOWED;
use crate::operator::read::clock;
use crate::operator::text::redact::Redactor;
use crate::operator::write::children::merge_patch;
use crate::operator::write::events::Notice;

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
        let problem = match write(server, dependents, &fields, context).await {
            Err(Error::Problem(problem)) => problem,
            untouched => break untouched?,
        };
        // With no fields, the write that failed would only have mended an old template. The session has run
        // with that template, so it starts with it again, unless the template itself is not allowed.
        let is_optional = if fields.is_empty() { problem.reason != NOT_ALLOWED } else { !is_auth(&fields) };
        let goes_on = is_optional && (problem.class == Class::Permanent || problem.reason == "NameTaken");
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

/// The credentials that the session is to start with.
struct Renewal {
    credentials: Credentials,
    new_token: bool,
    new_login: bool,
}

impl Renewal {
    /// A token that was in the probes' headers stays readable in the StatefulSet's ControllerRevisions, so it
    /// is replaced. Whenever the token or the login changes, the cookie secrets are replaced too, or a browser
    /// that is logged in would stay logged in.
    fn of(server: &JupyterServer, fields: &[&str], [secret, set]: &[Value; 2]) -> Result<Self, Error> {
        let (new_token, new_login) =
            (fields.contains(&TOKEN) || mend::is_outdated(set), fields.contains(&OIDC));
        let (old, fresh) = (
            Credentials::recover(&server.spec.auth, secret, set)?,
            Credentials::generate(&server.spec.auth)?,
        );
        let credentials = match (new_token, new_login) {
            (true, _) => fresh,
            (false, true) => fresh.with_token(old.token),
            (false, false) => old,
        };
        Ok(Self { credentials, new_token, new_login })
    }

    fn is_needed(&self) -> bool {
        self.new_token || self.new_login
    }
}

/// Writes `fields` into the children, and returns those that it leaves as they are.
async fn write(
    server: &JupyterServer,
    dependents: &mut Dependents,
    fields: &[&str],
    context: &Context,
) -> Result<Vec<String>, Error> {
    let live = repair::read_credentials(server, dependents, context).await?;
    let renewal = Renewal::of(server, fields, &live)?;
    let (mut manifests, mut rewrites) = (Vec::new(), Vec::new());
    if is_auth(fields) {
        rewrites = mended(server, dependents, &live, &renewal, context).await?;
    } else {
        let rendered = render::children(&edits::as_built(server), &renewal.credentials, &context.settings);
        manifests = rendered.map_err(Problem::invalid)?;
    }
    for manifest in &manifests {
        context.check_child(server, &manifest.body).await?;
        if dependents.children.contains_key(&manifest.key) {
            let rewrite =
                rewrite::as_rendered(server, dependents, manifest, fields, renewal.new_token, context);
            rewrites.extend(rewrite.await?);
        }
    }
    if let Some(set) = rewrites.iter_mut().find(|it| it.key == STATEFULSET && renewal.is_needed()) {
        let annotations = json!({"annotations": {RENEWED: clock::now()}});
        json_patch::merge(&mut set.patch, &json!({"spec": {"template": {"metadata": annotations}}}));
    }

    let renewed = json!({"kind": "Secret", "data": renewal.credentials.secret_data(&server.spec.auth)});
    let written = manifests.iter().map(|it| &it.body).chain(rewrites.iter().map(|it| &it.patch));
    let redactor = Redactor::of(written.chain(&live).chain([&renewed]));
    let untouched = dependents.children.iter().filter(|(key, _)| rewrites.iter().all(|it| it.key != **key));
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let untouched = untouched.map(|(_, it)| format!("{} {}", text(&it["kind"]), text(&it["name"]))).collect();
    manifests.retain(|manifest| !dependents.children.contains_key(&manifest.key));
    rewrites.retain(|rewrite| rewrite.patch != json!({}));
    let creator = Creator { server, context, redactor, knows_secret: true };
    rewrite::send_all(&manifests, &rewrites, dependents, &creator).await?;
    Ok(untouched)
}

/// What [`mend`] changes. The StatefulSet is last, so that its next pod finds the rest in place.
async fn mended(
    server: &JupyterServer,
    dependents: &Dependents,
    [secret, set]: &[Value; 2],
    renewal: &Renewal,
    context: &Context,
) -> Result<Vec<Rewrite>, Error> {
    let (mut wanted, mut rewrites) = (mend::template(server, set, &context.settings), Vec::new());
    context.check_child(server, &wanted).await?;
    if renewal.is_needed() {
        let config = dependents.read::<ConfigMap>(CONFIGMAP, &context.shared.client, server).await?;
        let patches =
            mend::auth(server, &mut wanted, &renewal.credentials, renewal.new_login, &context.settings);
        for (key, patch) in patches.map_err(Problem::invalid)? {
            rewrites.extend(Rewrite::of(key, if key == SECRET { secret } else { &config }, patch));
        }
    }
    rewrites.push(Rewrite::of(STATEFULSET, set, merge_patch(set, &wanted)).ok_or(Error::Stale)?);
    Ok(rewrites)
}
