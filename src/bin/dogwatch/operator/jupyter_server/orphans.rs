//! Adopts the children that were made for a session of this name and have no live owner: after a
//! restore from backup, or a deletion with `--cascade=orphan`. Only their own metadata is written.

use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject};
use serde_json::json;

use super::context::Context;
use super::dependents::{self, Dependents, Unowned};
use super::problem::Error;
use super::resource::{ADOPTED, CHILD_KEY, JupyterServer, KIND, PARENT_NAME, PARENT_UID, STATEFULSET};
use super::settings::Settings;
use super::{edits, render};
use crate::operator::read::clock;
use crate::operator::text::redact::Redactor;
use crate::operator::text::values::stamp;
use crate::operator::write::children::{self, Ownership};

pub fn ownership<'a>(
    server: &JupyterServer,
    live: Option<&'a DynamicObject>,
) -> Ownership<'a, DynamicObject> {
    Ownership::of(KIND, &server.metadata, live, |live| {
        live.labels().contains_key(CHILD_KEY)
            && live.labels().get(PARENT_NAME).is_some_and(|it| it == server.name())
    })
}

/// The unowned objects that stand in for a child that the session lacks, whether or not they can be adopted yet.
///
/// Labels alone are not enough. Someone's copy of a child has them too, and so has a claim that was kept
/// from an earlier session of this name. Once adopted, the claim would be deleted with the new session. So an
/// object is adopted only if the session would make such a child, or has recorded it.
pub fn wanted(server: &JupyterServer, dependents: &Dependents, settings: &Settings) -> Vec<Unowned> {
    let mut unowned = dependents.unowned.clone();
    unowned.retain(|Unowned { key, object, .. }| {
        !dependents.children.contains_key(key)
            && server.created().is_none_or(|keys| keys.contains_key(key))
            && object.metadata.deletion_timestamp.is_none()
            && !matches!(ownership(server, Some(object)), Ownership::Foreign)
    });
    if unowned.is_empty() {
        return unowned;
    }
    // An older Amalthea's patches may fail on today's manifests. Then there is nothing to compare with, and a
    // StatefulSet among the children is taken as proof that the whole session was restored.
    let manifests = render::preview(&edits::as_built(server), settings);
    let has_statefulset = dependents.statefulset.is_some() || unowned.iter().any(|it| it.key == STATEFULSET);
    unowned.retain(|Unowned { key, kind, object }| {
        let name = object.name_any();
        let is_rendered = |it: &render::Manifest| {
            it.key == *key && it.kind() == kind.kind && (!it.is_named || it.name() == name)
        };
        server.status["children"][key]["name"] == name
            || manifests.as_ref().map_or(has_statefulset, |manifests| manifests.iter().any(is_rendered))
    });
    unowned.sort_by_key(|it| {
        (it.key.clone(), it.object.name_any() != server.name(), it.object.creation_timestamp())
    });
    unowned.dedup_by(|one, other| one.key == other.key);
    // dogwatch may lack the right to patch an extra kind, and the first failure ends the adoption. So those go last.
    unowned.sort_by_key(|it| !dependents::child_kinds().contains(&it.kind));
    unowned
}

pub async fn adopt_all(
    server: &JupyterServer,
    dependents: &mut Dependents,
    context: &Context,
) -> Result<(), Error> {
    let unowned = wanted(server, dependents, &context.settings);
    // The garbage collector may be about to delete the children of a session that was just deleted and created
    // again. None is adopted until it has had its turn.
    if unowned.iter().any(|found| matches!(ownership(server, Some(&found.object)), Ownership::Leaving)) {
        return Err(Error::Stale);
    }
    for Unowned { key, kind, object } in unowned {
        let adopted = adopt(server, &key, &kind, &object, context).await?;
        context.record(dependents, &key, &kind, adopted);
    }
    Ok(())
}

pub async fn adopt(
    server: &JupyterServer,
    key: &str,
    kind: &ApiResource,
    orphan: &DynamicObject,
    context: &Context,
) -> Result<DynamicObject, Error> {
    let (api, object) = (context.api(server, kind), format!("{} {}", kind.kind, orphan.name_any()));
    if !children::is_alive(&context.writer.api(server), server).await? {
        return Err(Error::Stale);
    }
    let patch = json!({"metadata": {
        "ownerReferences": [children::owner_reference(server)],
        "labels": {PARENT_UID: server.id(), PARENT_NAME: server.name(), CHILD_KEY: key},
        "annotations": {ADOPTED: stamp(clock::now())},
    }});
    match children::patch(&api, orphan, patch).await {
        Ok(adopted) => {
            context.writer.post_adoption(server, &kind.kind, &orphan.name_any()).await;
            Ok(adopted)
        }
        Err(error) if children::refusal(&error).is_none() => Err(error.into()),
        Err(error) => {
            // A webhook's refusal may quote the Secret's data, which the cache does not hold. It is read, to be redacted.
            let whole = json!(api.get_opt(&orphan.name_any()).await?);
            Err(Error::of_write(error, &format!("adopt {object}"), &Redactor::of([&whole])))
        }
    }
}
