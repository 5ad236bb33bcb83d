//! A restart that is asked for by annotation, served exactly once.
//!
//! The request is first tied to the pod that runs: its value changes from `true` to `pod/<uid>`. Only
//! that pod is ever deleted for it, however often the rest is repeated, and by whichever replica. Both
//! writes are conditional on that value alone, so that other writers cannot hold them up.

use std::{fmt::Debug, time::Duration};

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, Patch, Preconditions},
};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{children, events::Note};

pub const OWN: &str = "dogwatch.dev/restart";
/// Open Data Hub's, then ours.
const KEYS: [&str; 2] = ["notebooks.opendatahub.io/notebook-restart", OWN];
const TIED: &str = "pod/";
pub const WHY: &str = "a restart was asked for by annotation";
/// How soon a session is looked at again after its restart.
pub const AFTERWARDS: Duration = Duration::from_millis(10);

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

    /// Ties the request to `pod`, which must have been read after the request was seen: a cache may
    /// still show its predecessor. Returns the session as it then is.
    pub async fn tie<K>(&mut self, api: &Api<K>, session: &K, pod: Option<&ObjectMeta>) -> kube::Result<K>
    where
        K: Resource + Clone + Debug + DeserializeOwned,
    {
        let value = format!("{TIED}{}", pod.and_then(|pod| pod.uid.as_deref()).unwrap_or("none"));
        let reply = self.swap(api, session, Some(&value)).await?;
        self.value = value;
        Ok(reply)
    }

    /// Deletes the pod called `name` if it is still the one, and says so.
    ///
    /// A StatefulSet's controller that has yet to see a new template would make the next pod from the
    /// old one and then replace it too, so it gets a moment until `is_observed`.
    pub async fn delete_pod(
        &self,
        pods: &Api<Pod>,
        name: &str,
        is_observed: impl Fn() -> bool,
    ) -> kube::Result<Option<Note>> {
        for _ in (0..30).take_while(|_| !is_observed()) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        let Some(pod) = children::read_metadata(pods, name).await?.filter(|pod| {
            pod.deletion_timestamp.is_none() && pod.uid.as_deref() == self.value.strip_prefix(TIED)
        }) else {
            return Ok(None);
        };
        let preconditions = Some(Preconditions { uid: pod.uid.clone(), resource_version: None });
        pods.delete_opt(name, &DeleteParams { preconditions, ..DeleteParams::background() }).await?;
        let message = format!("Deleted pod {name} because {WHY}");
        Ok(Some(Note::normal("PodReplaced", message).caused_by(json!(pod.uid))))
    }

    /// Removes the request, unless a new one has taken its place.
    pub async fn close<K>(&self, api: &Api<K>, session: &K) -> kube::Result<K>
    where
        K: Resource + Clone + Debug + DeserializeOwned,
    {
        self.swap(api, session, None).await
    }

    async fn swap<K>(&self, api: &Api<K>, session: &K, value: Option<&str>) -> kube::Result<K>
    where
        K: Resource + Clone + Debug + DeserializeOwned,
    {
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
        api.patch(&session.name_any(), &children::patch_params(), &patch).await.map_err(|error| match error {
            // A failed test is a 422 that, unlike validation and admission, names no cause.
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
