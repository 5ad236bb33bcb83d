//! Which fields of a session's spec are not in effect. Pure.
//!
//! `status.builtFrom` holds a digest of each field as the children were last made from it. The digests are
//! stored in order and without names, so add fields only at the end.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::dependents::Dependents;
use super::render;
use super::resource::JupyterServer;
use super::settings::Settings;
use super::spec::Spec;
use crate::operator::control::restart::how_to_apply_edits;
use crate::operator::policy::edits::{APPLY_EDITS, Apply};
use crate::operator::read::packed::Packed;
use crate::operator::write::children::fingerprint;
use crate::operator::write::events::Notice;

pub const BUILT_FROM: &str = "builtFrom";
pub const PENDING_EDITS: &str = "pendingEdits";
/// These two are not in the [`Record`]: the StatefulSet and the ConfigMap show what is in effect.
pub const RESOURCES: &str = "spec.jupyterServer.resources";
pub const EMAILS: &str = "spec.auth.oidc.authorizedEmails";

const IMAGE: &str = "spec.jupyterServer.image";
pub const TOKEN: &str = "spec.auth.token";
pub const OIDC: &str = "spec.auth.oidc";
const SIZE: &str = "spec.storage.size";
const HAS_CLAIM: &str = "spec.storage.pvc.enabled";
const STORAGE_CLASS: &str = "spec.storage.pvc.storageClassName";
const MOUNT_PATH: &str = "spec.storage.pvc.mountPath";
pub const INGRESS_ANNOTATIONS: &str = "spec.routing.ingressAnnotations";
pub const PATCHES: &str = "spec.patches";

/// Each field's name and digest.
#[derive(Clone, PartialEq)]
pub struct Record(Vec<(&'static str, String)>);

impl Record {
    pub fn of(spec: &Spec) -> Self {
        let Spec { jupyter_server: jupyter, routing, auth, storage, .. } = spec;
        Self(vec![
            (IMAGE, digest(&jupyter.image)),
            ("spec.jupyterServer.defaultUrl", digest(&jupyter.default_url)),
            ("spec.jupyterServer.rootDir", digest(&jupyter.root_dir)),
            ("spec.routing.host", digest(&routing.host)),
            ("spec.routing.path", digest(&routing.prefix())),
            (INGRESS_ANNOTATIONS, digest_json(&routing.ingress_annotations)),
            ("spec.routing.tls", digest(&json!([routing.tls.enabled, routing.tls.secret_name]).to_string())),
            (TOKEN, digest(&json!(auth.token).to_string())),
            (OIDC, digest_oidc(spec, &[])),
            (SIZE, digest(&storage.size.to_string())),
            (HAS_CLAIM, digest(&storage.pvc.enabled.to_string())),
            (STORAGE_CLASS, digest(&json!(storage.pvc.storage_class_name).to_string())),
            (MOUNT_PATH, digest(&storage.pvc.mount_path)),
            (PATCHES, digest_json(&spec.patches)),
        ])
    }

    pub fn stored(server: &JupyterServer) -> Option<Self> {
        let digests = server.status[BUILT_FROM].as_str()?.split(' ');
        let mut record = Self::of(&server.spec);
        record.0.iter_mut().zip(digests).for_each(|((_, digest), stored)| *digest = stored.into());
        // Release 0.1.0 took the addresses into this digest.
        if record.0.contains(&(OIDC, digest_oidc(&server.spec, &server.spec.auth.oidc.authorized_emails))) {
            record.set(OIDC, digest_oidc(&server.spec, &[]));
        }
        Some(record)
    }

    /// For children that were made without a record: by Amalthea, by a build that stored none, or
    /// before a backup. The spec is taken to be in effect, unless the children show another image or storage.
    pub fn guessed(server: &JupyterServer, dependents: &Dependents, settings: &Settings) -> Self {
        const FIRST_IMAGE: &str = "/spec/template/spec/containers/0/image";
        let rendered = || render::preview(server, settings)?.pop()?.body.pointer(FIRST_IMAGE).cloned();
        let mut record = Self::of(&server.spec);
        if let Some(live) =
            dependents.statefulset.as_ref().and_then(|set| set.data.pointer(FIRST_IMAGE)?.as_str())
            && live != server.spec.jupyter_server.image
            && rendered().is_some_and(|image| image != live)
        {
            record.set(IMAGE, digest(live));
        }
        if matches!(server.spec.patches.text(), "[]" | "null") {
            record.set(HAS_CLAIM, digest(&dependents.has_claim().to_string()));
        }
        record
    }

    /// The fields in which `spec` differs.
    pub fn pending(&self, spec: &Spec) -> Vec<&'static str> {
        let pairs = self.0.iter().zip(Self::of(spec).0);
        pairs.filter(|(built, now)| built.1 != now.1).map(|(built, _)| built.0).collect()
    }

    /// Whether no start applies `field`, because the claim is kept.
    pub fn is_fixed(&self, field: &str) -> bool {
        let has_claim = || self.0.contains(&(HAS_CLAIM, digest("true")));
        [HAS_CLAIM, STORAGE_CLASS].contains(&field) || (field == SIZE && has_claim())
    }

    /// The record once `fields` of `spec` have been written into the children.
    pub fn with(&self, spec: &Spec, fields: &[&str]) -> Self {
        let applies = |field| fields.contains(&field) && !self.is_fixed(field);
        let pairs = self.0.iter().zip(Self::of(spec).0);
        Self(pairs.map(|(built, now)| if applies(built.0) { now } else { built.clone() }).collect())
    }

    /// The record once the StatefulSet alone has been made again from `spec`.
    pub fn with_new_statefulset(&self, spec: &Spec) -> Self {
        self.with(spec, &[IMAGE, MOUNT_PATH, SIZE])
    }

    pub fn text(&self) -> String {
        self.0.iter().map(|(_, digest)| digest.as_str()).collect::<Vec<_>>().join(" ")
    }

    /// What to tell the session's owner about `pending`.
    pub fn note(&self, server: &JupyterServer, pending: &[&str], apply: Apply) -> Notice {
        let (fixed, open): (Vec<&str>, Vec<&str>) = pending.iter().partition(|field| self.is_fixed(field));
        let (at_start, ignored): (Vec<&str>, Vec<&str>) = open
            .iter()
            .partition(|field| apply == Apply::NextStart || is_auth(field) || **field == RESOURCES);
        let groups = [
            (at_start, how_to_apply_edits()),
            (ignored, format!("With the annotation {APPLY_EDITS}=next-start they apply at the next start")),
            (fixed, "They need a new session, since the claim is kept".into()),
        ];
        let sentences = groups.iter().filter(|(fields, _)| !fields.is_empty());
        let sentences =
            sentences.map(|(fields, how)| format!("Edits are not in effect: {}. {how}", fields.join(", ")));
        let message = sentences.collect::<Vec<_>>().join(". ");
        let cause =
            json!([message, Self::of(&server.spec).text(), server.spec.jupyter_server.resources.text()]);
        Notice::normal("EditPending", message).caused_by(cause)
    }

    fn set(&mut self, field: &str, digest: String) {
        self.0.iter_mut().filter(|(name, _)| *name == field).for_each(|entry| entry.1.clone_from(&digest));
    }
}

pub fn is_auth(field: &str) -> bool {
    field.starts_with("spec.auth.")
}

/// The fields that the status names as not in effect.
pub fn reported(server: &JupyterServer) -> Vec<&str> {
    server.status[PENDING_EDITS].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}

/// As [`reported`], but compared with the spec now, so it includes an edit that no replica has seen yet.
pub fn current(server: &JupyterServer) -> Vec<&'static str> {
    let mut fields = Record::stored(server).map(|record| record.pending(&server.spec)).unwrap_or_default();
    fields.extend([RESOURCES, EMAILS].into_iter().filter(|field| reported(server).contains(field)));
    fields
}

/// The session to render, with an edit of `storage.pvc.enabled` undone. Applying that edit would swap the
/// workspace for an empty one.
pub fn as_built(server: &JupyterServer) -> Cow<'_, JupyterServer> {
    let mut server = Cow::Borrowed(server);
    let edited = (HAS_CLAIM, digest(&(!server.spec.storage.pvc.enabled).to_string()));
    if Record::stored(&server).is_some_and(|record| record.0.contains(&edited)) {
        server.to_mut().spec.storage.pvc.enabled ^= true;
    }
    server
}

fn digest_oidc(spec: &Spec, emails: &[String]) -> String {
    let (oidc, secret) = (&spec.auth.oidc, &spec.auth.oidc.client_secret);
    let login = json!([oidc.enabled, oidc.issuer_url, oidc.client_id, secret.value, secret.secret_key_ref]);
    digest(&format!("{login}{}", json!([emails, oidc.authorized_groups])))
}

/// Two API servers may order or escape the same JSON differently, so its parsed value is digested.
fn digest_json(json: &Packed) -> String {
    if json.is_too_large() { digest(json.text()) } else { digest(&fingerprint(&json.unpack())) }
}

fn digest(text: &str) -> String {
    dogwatch::objects::names::digest(text, 4)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::jupyter_server::resource::example;

    #[test]
    fn a_start_applies_all_but_the_claim() {
        let built = Record::of(&example(json!({"spec": {"storage": {"pvc": {"enabled": true}}}})).spec);
        let edited = example(json!({
            "spec": {"jupyterServer": {"image": "new", "hibernated": true}, "auth": {"token": "t"}, "storage": {"size": 1}},
            "status": {BUILT_FROM: built.text()},
        }));
        let stored = Record::stored(&edited).unwrap();
        assert_eq!(stored.pending(&edited.spec), [IMAGE, TOKEN, SIZE, HAS_CLAIM]);
        let started = stored.with(&edited.spec, &[IMAGE, TOKEN, SIZE, HAS_CLAIM]);
        assert_eq!(started.pending(&edited.spec), [SIZE, HAS_CLAIM]);
        assert!(as_built(&edited).spec.storage.pvc.enabled);
    }

    #[test]
    fn a_record_that_took_the_addresses_in_is_still_read() {
        let mut server =
            example(json!({"spec": {"auth": {"oidc": {"authorizedEmails": ["a@example.com"]}}}}));
        let mut old = Record::of(&server.spec);
        old.set(OIDC, digest(r#"[false,"","",null,null][["a@example.com"],[]]"#));
        server.status[BUILT_FROM] = json!(old.text());
        assert_eq!(current(&server), [""; 0]);
        server.spec.auth.oidc.authorized_groups.push("staff".into());
        assert_eq!(current(&server), [OIDC]);
    }
}
