//! Which fields of a session's spec are not in effect. Pure.
//!
//! `status.builtFrom` holds a digest of each field as the children were last made from it. It is a
//! stored format: add fields only at the end.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::{
    credentials::Credentials, dependents::Dependents, render, resource::JupyterServer, settings::Settings,
    spec::Spec,
};
use crate::operator::{
    control::restart::how_to_apply_edits,
    policy::edits::{APPLY_EDITS, Apply},
    read::packed::Packed,
    write::{children::fingerprint, events::Notice},
};

pub const BUILT_FROM: &str = "builtFrom";
pub const PENDING_EDITS: &str = "pendingEdits";
/// It has a record of its own, on the StatefulSet.
pub const RESOURCES: &str = "spec.jupyterServer.resources";

const IMAGE: &str = "spec.jupyterServer.image";
const TOKEN: &str = "spec.auth.token";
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
        let (oidc, secret) = (&auth.oidc, &auth.oidc.client_secret);
        let login =
            json!([oidc.enabled, oidc.issuer_url, oidc.client_id, secret.value, secret.secret_key_ref]);
        let admitted = serde_json::to_string(&[&oidc.authorized_emails, &oidc.authorized_groups]);
        Self(vec![
            (IMAGE, digest(&jupyter.image)),
            ("spec.jupyterServer.defaultUrl", digest(&jupyter.default_url)),
            ("spec.jupyterServer.rootDir", digest(&jupyter.root_dir)),
            ("spec.routing.host", digest(&routing.host)),
            ("spec.routing.path", digest(&routing.prefix())),
            (INGRESS_ANNOTATIONS, digest_json(&routing.ingress_annotations)),
            ("spec.routing.tls", digest(&json!([routing.tls.enabled, routing.tls.secret_name]).to_string())),
            (TOKEN, digest(&json!(auth.token).to_string())),
            ("spec.auth.oidc", digest(&format!("{login}{}", admitted.unwrap_or_default()))),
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
        Some(record)
    }

    /// For children that were made without a record: by Amalthea or an earlier release, or before a
    /// backup. The spec is taken to be in effect, but for what the children plainly contradict.
    pub fn guessed(server: &JupyterServer, dependents: &Dependents, settings: &Settings) -> Self {
        const FIRST_IMAGE: &str = "/spec/template/spec/containers/0/image";
        let rendered = || {
            let credentials = Credentials::recover(&server.spec.auth, &Value::Null, &Value::Null).ok()?;
            render::children(server, &credentials, settings).ok()?.pop()?.body.pointer(FIRST_IMAGE).cloned()
        };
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

    /// Whether no start applies `field`, because the token and the claim are kept.
    pub fn is_fixed(&self, field: &str) -> bool {
        let has_claim = || self.0.contains(&(HAS_CLAIM, digest("true")));
        [TOKEN, HAS_CLAIM, STORAGE_CLASS].contains(&field) || (field == SIZE && has_claim())
    }

    /// Once every child has been made from `spec`.
    pub fn after_start(&self, spec: &Spec) -> Self {
        self.updated(spec, |field| !self.is_fixed(field))
    }

    /// Once the StatefulSet alone has been.
    pub fn after_new_statefulset(&self, spec: &Spec) -> Self {
        self.updated(spec, |field| [IMAGE, MOUNT_PATH, SIZE].contains(&field) && !self.is_fixed(field))
    }

    pub fn text(&self) -> String {
        self.0.iter().map(|(_, digest)| digest.as_str()).collect::<Vec<_>>().join(" ")
    }

    /// What to tell the session's owner about `pending`.
    pub fn note(&self, server: &JupyterServer, pending: &[&str], apply: Apply) -> Notice {
        let (fixed, open): (Vec<&str>, Vec<&str>) = pending.iter().partition(|field| self.is_fixed(field));
        let outlook = if apply == Apply::NextStart || open == [RESOURCES] {
            how_to_apply_edits()
        } else {
            format!("With the annotation {APPLY_EDITS}=next-start they apply at the next start")
        };
        let sentences = [
            (!open.is_empty()).then(|| format!("Edits are not in effect: {}. {outlook}", open.join(", "))),
            (!fixed.is_empty()).then(|| {
                format!(
                    "Edits need a new session, since the token and the claim are kept: {}",
                    fixed.join(", ")
                )
            }),
        ];
        let message = sentences.into_iter().flatten().collect::<Vec<_>>().join(". ");
        let cause =
            json!([message, Self::of(&server.spec).text(), server.spec.jupyter_server.resources.text()]);
        Notice::normal("EditPending", message).caused_by(cause)
    }

    fn updated(&self, spec: &Spec, applies: impl Fn(&str) -> bool) -> Self {
        let pairs = self.0.iter().zip(Self::of(spec).0);
        Self(pairs.map(|(built, now)| if applies(built.0) { now } else { built.clone() }).collect())
    }

    fn set(&mut self, field: &str, digest: String) {
        self.0.iter_mut().filter(|(name, _)| *name == field).for_each(|entry| entry.1.clone_from(&digest));
    }
}

/// The fields that the status names as not in effect.
pub fn reported(server: &JupyterServer) -> Vec<&str> {
    server.status[PENDING_EDITS].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}

/// As [`reported`], also while no replica has seen the latest edit.
pub fn current(server: &JupyterServer) -> Vec<&'static str> {
    let mut fields = Record::stored(server).map(|record| record.pending(&server.spec)).unwrap_or_default();
    fields.extend(reported(server).contains(&RESOURCES).then_some(RESOURCES));
    fields
}

/// The session to render: one that has a claim keeps it, and one that has none gets none.
pub fn as_built(server: &JupyterServer) -> Cow<'_, JupyterServer> {
    let mut server = Cow::Borrowed(server);
    let edited = (HAS_CLAIM, digest(&(!server.spec.storage.pvc.enabled).to_string()));
    if Record::stored(&server).is_some_and(|record| record.0.contains(&edited)) {
        server.to_mut().spec.storage.pvc.enabled ^= true;
    }
    server
}

/// By its content, since not every server spells the same JSON alike.
fn digest_json(json: &Packed) -> String {
    if json.is_too_large() { digest(json.text()) } else { digest(&fingerprint(&json.unpack())) }
}

fn digest(text: &str) -> String {
    dogwatch::internal::names::digest(text, 4)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::jupyter_server::resource::example;

    #[test]
    fn a_start_applies_all_but_the_token_and_the_claim() {
        let built = Record::of(&example(json!({"spec": {"storage": {"pvc": {"enabled": true}}}})).spec);
        let edited = example(json!({
            "spec": {"jupyterServer": {"image": "new", "hibernated": true}, "auth": {"token": "t"}, "storage": {"size": 1}},
            "status": {BUILT_FROM: built.text()},
        }));
        let stored = Record::stored(&edited).unwrap();
        assert_eq!(stored.pending(&edited.spec), [IMAGE, TOKEN, SIZE, HAS_CLAIM]);
        assert_eq!(stored.after_start(&edited.spec).pending(&edited.spec), [TOKEN, SIZE, HAS_CLAIM]);
        assert!(as_built(&edited).spec.storage.pvc.enabled);
    }
}
