//! What `dogwatch hand-back` does to one session, and what the predecessor then does with it.

use anyhow::Context;
use kube::api::{ApiResource, DynamicObject, ObjectMeta, Patch};
use kube::{Api, Client, Resource};
use serde::Serialize;
use serde_json::{Value, json};

use crate::operator::policy::edits::RESTART;
use crate::operator::read::resource::Session;
use crate::operator::text::redact;
use crate::operator::text::report::{Change, Effect};
use crate::operator::write::{children, template};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HandBack {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    /// What the command writes.
    pub changes: Vec<Change>,
    /// What the predecessor does once it runs.
    pub afterwards: Vec<Change>,
    /// In order. They hold the session's credentials, and are never shown.
    #[serde(skip)]
    writes: Vec<Write>,
}

enum Write {
    Patch { kind: ApiResource, name: String, patch: Patch<Value> },
    ForNextPod { set: Box<ObjectMeta>, patch: Value },
}

impl HandBack {
    /// A session with nothing to do.
    pub fn new<K: Session>(session: &K) -> Self {
        let ObjectMeta { namespace, name, .. } = session.meta().clone();
        let (kind, (changes, afterwards, writes)) = (K::kind(&()).into(), Default::default());
        Self {
            kind,
            namespace: namespace.unwrap_or_default(),
            name: name.unwrap_or_default(),
            changes,
            afterwards,
            writes,
        }
    }

    /// Says what the predecessor will do to the session.
    pub fn foresee(&mut self, effect: Effect, detail: impl Into<String>) {
        self.afterwards.push(Change::new(effect, &self.kind, &self.name, detail));
    }

    /// Writes edits into the pod template of `set`, and leaves the pod that runs alone.
    pub fn defer(&mut self, set: &ObjectMeta, patch: Value, fields: &str) {
        let detail = format!("{fields}: written for its next pod; this one keeps running");
        self.changes.push(Change::new(
            Effect::Pending,
            "StatefulSet",
            set.name.as_deref().unwrap_or_default(),
            detail,
        ));
        self.writes.push(Write::ForNextPod { set: Box::new(set.clone()), patch });
    }

    /// Sends a merge patch to the object, if that is still exactly `live`.
    pub fn patch<K: Resource<DynamicType = ()>>(&mut self, live: &ObjectMeta, patch: Value, detail: &str) {
        self.push::<K>(live, children::guarded(live, patch), detail);
    }

    /// As [`Self::patch`], for the session itself. No predecessor serves a request for a restart, which would
    /// then strike at the next takeover, so that is removed too.
    pub fn patch_session<K: Session>(&mut self, session: &K, patch: Value, detail: &str) {
        if patch != json!({}) {
            self.patch::<K>(session.meta(), patch, detail);
        }
        self.forget::<K>(session.meta(), RESTART);
    }

    /// Removes one of dogwatch's annotations, whatever earlier writes have made of the object.
    pub fn forget<K: Resource<DynamicType = ()>>(&mut self, live: &ObjectMeta, annotation: &str) {
        if live.annotations.as_ref().is_some_and(|all| all.contains_key(annotation)) {
            let patch = json!({"metadata": {"uid": live.uid, "annotations": {annotation: null}}});
            self.push::<K>(live, Patch::Merge(patch), &format!("the annotation {annotation} is removed"));
        }
    }

    fn push<K: Resource<DynamicType = ()>>(&mut self, live: &ObjectMeta, patch: Patch<Value>, detail: &str) {
        let (kind, name) = (ApiResource::erase::<K>(&()), live.name.clone().unwrap_or_default());
        self.changes.push(Change::new(Effect::Change, &kind.kind, &name, detail));
        self.writes.push(Write::Patch { kind, name, patch });
    }

    /// Sends the writes, up to the first that fails. A second run takes up the rest.
    pub async fn carry_out(&self, client: &Client) -> anyhow::Result<()> {
        for write in &self.writes {
            match write {
                Write::ForNextPod { set, patch } => {
                    template::write_for_next_pod(client, set, patch.clone()).await
                }
                Write::Patch { kind, name, patch } => {
                    let api = Api::<DynamicObject>::namespaced_with(client.clone(), &self.namespace, kind);
                    api.patch(name, &children::patch_params(), patch).await.map(drop).map_err(Into::into)
                }
            }
            // An API server's refusal can quote the object, and with it a token.
            .map_err(|error| match error.downcast_ref::<kube::Error>() {
                Some(cause) => anyhow::anyhow!(redact::for_log(cause)),
                None => error,
            })
            .with_context(|| format!("cannot hand back {} {}/{}", self.kind, self.namespace, self.name))?;
        }
        Ok(())
    }
}
