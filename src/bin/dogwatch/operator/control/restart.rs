//! A restart that is asked for by annotation, served exactly once.
//!
//! A replica can die between deleting the pod and removing the annotation, and its successor must not then
//! delete the new pod too. So the request is first tied to the pod that runs: its value changes from `true`
//! to `pod/<uid>`, and only that pod is ever deleted for it. Both writes of the annotation are conditional on
//! its value alone, not on the session's version, so that another writer who keeps editing the session cannot
//! hold them up.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use kube::api::{DeleteParams, Patch, Preconditions};
use serde_json::json;

use super::writer::{Writer, pod_replaced};
use crate::operator::policy::edits::RESTART;
use crate::operator::read::clock;
use crate::operator::read::resource::Session;
use crate::operator::write::children;
use crate::operator::write::events::Notice;

/// Open Data Hub's annotation, then dogwatch's.
const KEYS: [&str; 2] = ["notebooks.opendatahub.io/notebook-restart", RESTART];
const TIED: &str = "pod/";
pub const WHY: &str = "a restart was asked for by annotation";
/// A reconciler's own write does not wake it. After one that leaves more to do, it asks to be run again this
/// soon.
pub const AT_ONCE: Duration = Duration::from_millis(10);

pub struct Restart {
    key: &'static str,
    value: String,
}

impl Restart {
    pub fn of(session: &ObjectMeta) -> Option<Self> {
        KEYS.into_iter().find_map(|key| {
            let value = session.annotations.as_ref()?.get(key)?;
            (value == "true" || value.starts_with(TIED)).then(|| Self { key, value: value.clone() })
        })
    }

    pub fn is_tied(&self) -> bool {
        self.value.starts_with(TIED)
    }

    /// Ties the request to the pod of `statefulset`, which the session owns or is about to adopt. Without
    /// such a pod, the request is tied to none.
    pub async fn tie<K: Session>(
        self,
        writer: &Writer<K>,
        session: &K,
        statefulset: Option<&ObjectMeta>,
    ) -> kube::Result<()> {
        writer.admit(session).await?;
        let pod = read_pod(writer, session, statefulset).await?;
        let own = pod.filter(|pod| statefulset.is_some_and(|set| children::is_owned_by(pod, set)));
        let uid = own.and_then(|pod| pod.uid);
        self.swap(writer, session, Some(&format!("{TIED}{}", uid.as_deref().unwrap_or("none")))).await
    }

    /// Deletes the pod that the request is tied to, and removes the request unless a new one has taken
    /// its place. A user can write any pod's uid into the annotation, so the pod is deleted only if it
    /// belongs to the session through `statefulset`.
    ///
    /// A StatefulSet's controller that has yet to see a new template would make the next pod from the
    /// old one, and then replace that pod too. So the deletion waits up to 3 s for `is_observed`.
    pub async fn serve<K: Session>(
        &self,
        writer: &Writer<K>,
        session: &K,
        statefulset: Option<&ObjectMeta>,
        is_observed: impl Fn() -> bool,
    ) -> kube::Result<()> {
        writer.admit(session).await?;
        for _ in (0..30).take_while(|_| statefulset.is_some() && !is_observed()) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        if let Some(pod) = read_pod(writer, session, statefulset).await?
            && statefulset.is_some_and(|set| children::is_pod_of(&pod, set, session.meta()))
            && pod.uid.as_deref() == self.value.strip_prefix(TIED)
            && let Some(name) = &pod.name
        {
            if pod.deletion_timestamp.is_none() {
                let preconditions = Some(Preconditions { uid: pod.uid.clone(), resource_version: None });
                let params = DeleteParams { preconditions, ..DeleteParams::background() };
                writer.api::<Pod>(session).delete_opt(name, &params).await?;
                writer.post(session, &pod_replaced(name, &pod, WHY)).await;
            } else if pod.deletion_timestamp.as_ref().is_some_and(|due| due.0 < clock::now()) {
                // On a lost node the pod may stay for good, and the request would seem to have been ignored.
                let message =
                    format!("The restart waits for pod {name}, which should have ended and has not");
                writer
                    .post(session, &Notice::warning("RestartDelayed", message).caused_by(json!(pod.uid)))
                    .await;
            }
        }
        self.swap(writer, session, None).await
    }

    async fn swap<K: Session>(
        &self,
        writer: &Writer<K>,
        session: &K,
        value: Option<&str>,
    ) -> kube::Result<()> {
        let path = format!("/metadata/annotations/{}", self.key.replace('/', "~1"));
        let operations = json!([
            {"op": "test", "path": "/metadata/uid", "value": session.uid()},
            {"op": "test", "path": path, "value": self.value},
            match value {
                Some(value) => json!({"op": "replace", "path": path, "value": value}),
                None => json!({"op": "remove", "path": path}),
            },
        ]);
        let patch = Patch::<()>::Json(serde_json::from_value(operations).map_err(kube::Error::SerdeError)?);
        let reply =
            writer.api::<K>(session).patch(&session.name_any(), &children::patch_params(), &patch).await;
        reply.map(|reply| writer.sessions.record(reply)).map_err(|error| match error {
            // The API server answers a failed `test` operation with a 422 that, unlike those of validation
            // and admission, names no cause. It means that the annotation has changed, so it is treated as a
            // conflict.
            kube::Error::Api(mut status)
                if status.code == 422 && status.details.iter().all(|details| details.causes.is_empty()) =>
            {
                status.code = 409;
                kube::Error::Api(status)
            }
            other => other,
        })
    }
}

/// The pod that has the name of `statefulset`'s, whoever owns it. A cache may still show the pod before
/// it, so the API server is asked.
async fn read_pod<K: Session>(
    writer: &Writer<K>,
    session: &K,
    statefulset: Option<&ObjectMeta>,
) -> kube::Result<Option<ObjectMeta>> {
    let Some(name) = statefulset.and_then(|set| set.name.as_ref()) else { return Ok(None) };
    children::read_metadata::<Pod>(&writer.api(session), &format!("{name}-0")).await
}

/// How to make waiting edits apply, as a sentence.
pub fn how_to_apply_edits() -> String {
    format!("They apply at the next start, or now with the annotation {RESTART}=true")
}
