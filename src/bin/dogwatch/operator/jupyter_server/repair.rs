//! Creates the children that a session lacks. Those that exist are not rewritten here.

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Secret;
use kube::api::DynamicObject;
use kube::{Api, ResourceExt};
use serde_json::{Map, Value, json};

use super::context::Context;
use super::credentials::Credentials;
use super::dependents::{self, Dependents};
use super::edits::{self, Record};
use super::orphans;
use super::problem::{Class, Error, Problem, set_aside};
use super::render::{self, Manifest};
use super::resource::{CHILD_KEY, JupyterServer, PARENT_UID, SECRET, STATEFULSET};
use super::settings::Settings;
use super::status::Progress;
use crate::operator::text::redact::Redactor;
use crate::operator::write::children::{self, Ownership};
use crate::operator::write::events::Notice;

/// The children to create, in order. Once a session's creation has finished, only the children that it got
/// then are made again: one that an edit has added since is not missing.
pub fn missing(
    server: &JupyterServer,
    dependents: &Dependents,
    credentials: &Credentials,
    settings: &Settings,
) -> Result<Vec<Manifest>, Problem> {
    if let Some(problem) = children::name_problem(server.name())
        .filter(|_| dependents.statefulset.is_none() && server.created().is_none())
    {
        return Err(Problem::invalid(format!("the name cannot work: {problem}")));
    }
    let mut manifests =
        render::children(&edits::as_built(server), credentials, settings).map_err(Problem::invalid)?;
    manifests.retain(|manifest| {
        !dependents.children.contains_key(&manifest.key)
            && server.created().is_none_or(|keys| keys.contains_key(&manifest.key))
    });
    Ok(manifests)
}

/// `live` is the object that has the manifest's name. It is returned if it is the session's or an orphan of it.
/// Anyone else's is a problem.
pub fn own(
    server: &JupyterServer,
    manifest: &Manifest,
    live: Option<DynamicObject>,
) -> Result<Option<DynamicObject>, Problem> {
    let why = match orphans::ownership(server, live.as_ref()) {
        Ownership::Missing | Ownership::Ours(_) | Ownership::Orphan(_) => return Ok(live),
        Ownership::Leaving => "is still being deleted",
        Ownership::Foreign => "exists and does not belong to this JupyterServer; it is left alone",
    };
    Err(Problem::new("NameTaken", Class::Transient, format!("{} {} {why}", manifest.kind(), manifest.name())))
}

/// The live Secret and StatefulSet, or null: the children that hold credentials.
pub async fn read_credentials(
    server: &JupyterServer,
    dependents: &Dependents,
    context: &Context,
) -> Result<[Value; 2], Error> {
    let client = &context.shared.client;
    let (secret, set) = (
        dependents.read::<Secret>(SECRET, client, server),
        dependents.read::<StatefulSet>(STATEFULSET, client, server),
    );
    Ok(tokio::try_join!(secret, set)?.into())
}

pub async fn repair(
    server: &JupyterServer,
    dependents: &mut Dependents,
    progress: &mut Progress,
    context: &Context,
) -> Result<(), Error> {
    let is_complete = server.created().is_some();
    // When a session is deleted, the caches may show its children going before they show the deletion. Those
    // children must not be made again, so the API server is asked whether the session is still there.
    if is_complete && !children::is_alive(&context.writer.api(server), server).await? {
        return Err(Error::Stale);
    }
    context.writer.admit(server).await?;
    orphans::adopt_all(server, dependents, context).await?;
    let had_statefulset = dependents.statefulset.is_some();
    let [secret, set] = read_credentials(server, dependents, context).await?;
    let credentials = Credentials::recover(&server.spec.auth, &secret, &set)?;
    let missing = if dependents.has_all_children(server) {
        Vec::new()
    } else {
        missing(server, dependents, &credentials, &context.settings)?
    };
    for manifest in &missing {
        context.check_child(server, &manifest.body).await?;
    }
    let redactor = Redactor::of(missing.iter().map(|manifest| &manifest.body).chain([&secret, &set]));
    let creator = Creator { server, context, redactor, knows_secret: !secret.is_null() };

    if !is_complete {
        // If one child were refused after others had been made, those would keep the faulty spec after the user
        // has corrected it. So a new session's children are all sent as dry runs first.
        for manifest in &missing {
            creator.dry_run(manifest).await?;
        }
    }
    // A child may be refused only because a later one is missing, as a RoleBinding is without its Role. So a
    // refusal does not stop the rest, except a new session's StatefulSet: no pod starts in a half-made session.
    let is_held_up = |progress: &Progress| !is_complete && progress.problem.is_some();
    for manifest in &missing {
        if manifest.key != STATEFULSET || !is_held_up(progress) {
            set_aside(creator.create(manifest, dependents).await, &mut progress.problem)?;
        }
    }
    if is_held_up(progress) {
        return Ok(());
    }

    if !had_statefulset && dependents.statefulset.is_some() && dependents.restored.is_none() && !is_complete {
        progress.built_from = Some(Record::of(&server.spec));
    } else if !had_statefulset && dependents.statefulset.is_some() {
        progress.built_from = Record::stored(server).map(|record| record.with_new_statefulset(&server.spec));
    }

    let mut created: Map<_, _> = missing
        .into_iter()
        .filter_map(|it| Some((it.key.clone(), server.created()?.get(&it.key)?.clone())))
        .collect();
    created.extend(dependents.uids());
    progress.created = Some(created);
    Ok(())
}

pub struct Creator<'a> {
    pub server: &'a JupyterServer,
    pub context: &'a Context,
    pub redactor: Redactor,
    /// Whether the manifests were rendered from the live Secret's values.
    pub knows_secret: bool,
}

impl Creator<'_> {
    pub async fn dry_run(&self, manifest: &Manifest) -> Result<(), Error> {
        let kind = self.context.extras.allowed(manifest).await?;
        // Extra kinds may need one another to exist, as a RoleBinding needs its Role.
        if !dependents::child_kinds().contains(&kind) {
            return Ok(());
        }
        let api = self.context.api(self.server, &kind);
        match children::create(&api, &manifest.body, true).await {
            Ok(_) => Ok(()),
            Err(error) => self.existing(error, &api, manifest).await.map(drop),
        }
    }

    pub async fn create(&self, manifest: &Manifest, dependents: &mut Dependents) -> Result<(), Error> {
        let Self { server, context, .. } = *self;
        let kind = context.extras.allowed(manifest).await?;
        let api = context.api(server, &kind);
        let (child, is_new) = match children::create(&api, &manifest.body, false).await {
            Ok(child) => (child, true),
            Err(error) => {
                let child = self.existing(error, &api, manifest).await?;
                if children::is_owned_by(&child.metadata, &server.metadata) {
                    (self.relabel(&api, child, manifest).await?, false)
                } else {
                    (orphans::adopt(server, &manifest.key, &kind, &child, context).await?, false)
                }
            }
        };
        if is_new && server.created().is_some_and(|keys| keys.contains_key(&manifest.key)) {
            let mut message =
                format!("{} {} was missing and has been created again", kind.kind, manifest.name());
            if manifest.key == SECRET {
                message += ". A pod that runs keeps the token that it started with";
            }
            let notice = Notice::warning("Recreated", message).caused_by(child.uid().unwrap_or_default());
            context.writer.post(server, &notice).await;
        }
        context.record(dependents, &manifest.key, &kind, child);
        // The Secret of an earlier attempt can be stored after this pass has looked for it. The other manifests
        // were rendered with another token, which a patch may have copied, so the pass begins again.
        if manifest.key == SECRET && kind.kind == "Secret" && !is_new && !self.knows_secret {
            return Err(Error::Stale);
        }
        Ok(())
    }

    /// The session's own child, if that is why a creation failed.
    async fn existing(
        &self,
        error: kube::Error,
        api: &Api<DynamicObject>,
        manifest: &Manifest,
    ) -> Result<DynamicObject, Error> {
        let object = format!("{} {}", manifest.kind(), manifest.name());
        if !matches!(&error, kube::Error::Api(status) if status.is_already_exists()) {
            return Err(Error::of_write(error, &format!("create {object}"), &self.redactor));
        }
        own(self.server, manifest, api.get_opt(manifest.name()).await?)?.ok_or(Error::Stale)
    }

    /// A child whose labels someone removed leaves the feed, and seems to be missing. It gets them back.
    async fn relabel(
        &self,
        api: &Api<DynamicObject>,
        child: DynamicObject,
        manifest: &Manifest,
    ) -> Result<DynamicObject, Error> {
        if child.labels().contains_key(PARENT_UID) && child.labels().get(CHILD_KEY) == Some(&manifest.key) {
            return Ok(child);
        }
        let labels = json!({"metadata": {"labels": {PARENT_UID: self.server.id(), CHILD_KEY: manifest.key}}});
        let attempt = format!("label {} {}", manifest.kind(), manifest.name());
        children::patch(api, &child, labels)
            .await
            .map_err(|error| Error::of_write(error, &attempt, &self.redactor))
    }
}
