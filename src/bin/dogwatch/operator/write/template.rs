//! Changing a StatefulSet's pod template while its pod keeps running.
//!
//! The StatefulSet's controller replaces a pod whose revision label is not that of the present template. So
//! its updates are switched off, the template is written, the pod is given the new revision's label, and the
//! updates are switched on again. The next pod is then made from the new template, and later edits roll out
//! as usual.

use std::time::Duration;

use anyhow::{Context, bail};
use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetStatus};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ObjectMeta, Patch};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::children::{guarded, is_owned_by, patch_params};
use crate::operator::read::pods::REVISION_LABEL;
use crate::operator::text::redact;

/// Holds the StatefulSet's own update strategy while that is switched off, so that a second attempt can
/// finish what an interrupted one began.
const STRATEGY: &str = "dogwatch.dev/update-strategy";
const POLL: Duration = Duration::from_millis(200);
const POLLS: usize = 150;

/// Whether an earlier attempt has left the StatefulSet's updates switched off.
pub fn is_unfinished(set: &ObjectMeta) -> bool {
    set.annotations.as_ref().is_some_and(|annotations| annotations.contains_key(STRATEGY))
}

/// Whether the merge patch would change the spec of `set`. Only the API server knows its defaults, so this is a dry run.
pub async fn would_change(client: &Client, set: &ObjectMeta, patch: &Value) -> anyhow::Result<bool> {
    let (namespace, name) =
        (set.namespace.as_deref().unwrap_or_default(), set.name.as_deref().unwrap_or_default());
    let sets = Api::<StatefulSet>::namespaced(client.clone(), namespace);
    match sets.patch_metadata(name, &patch_params().dry_run(), &Patch::Merge(patch)).await {
        Ok(patched) => Ok(patched.metadata.generation != set.generation),
        // It would be refused, whoever sent it.
        Err(kube::Error::Api(status)) if matches!(status.code, 400 | 404 | 422) => Ok(false),
        Err(error) => {
            bail!("cannot try a write of StatefulSet {namespace}/{name}: {}", redact::for_log(&error))
        }
    }
}

/// Sends the merge patch `patch` to the StatefulSet, if that is still exactly `set`.
pub async fn write_for_next_pod(client: &Client, set: &ObjectMeta, mut patch: Value) -> anyhow::Result<()> {
    let (namespace, name) =
        (set.namespace.as_deref().unwrap_or_default(), set.name.as_deref().unwrap_or_default());
    let (sets, pods) = (
        Api::<StatefulSet>::namespaced(client.clone(), namespace),
        Api::<Pod>::namespaced(client.clone(), namespace),
    );
    let live = sets.get(name).await?;
    let strategy: Value = match live.annotations().get(STRATEGY) {
        Some(saved) => serde_json::from_str(saved).with_context(|| format!("cannot read {STRATEGY}"))?,
        None => json!(live.spec.and_then(|spec| spec.update_strategy)),
    };
    patch["metadata"]["annotations"][STRATEGY] = strategy.to_string().into();
    patch["spec"]["updateStrategy"] = json!({"type": "OnDelete", "rollingUpdate": null});
    sets.patch(name, &patch_params(), &guarded(set, patch)).await?;

    let revision = observed(&sets, name, |status| status.update_revision).await?;
    let pod = pods.get_metadata_opt(&format!("{name}-0")).await?;
    if let Some(pod) = pod.filter(|pod| is_owned_by(&pod.metadata, set)) {
        let label = json!({"metadata": {"uid": pod.uid(), "labels": {REVISION_LABEL: revision}}});
        pods.patch_metadata(&pod.name_any(), &patch_params(), &Patch::Merge(label)).await?;
    }
    // The controller's cache may show the strategy before it shows the label, and it would then replace the
    // pod after all. So it must first have counted the pod as up to date.
    observed(&sets, name, |it| (it.updated_replicas.unwrap_or(0) >= it.replicas).then_some(())).await?;
    let restored = json!({"metadata": {"uid": set.uid, "annotations": {STRATEGY: null}}, "spec": {"updateStrategy": strategy}});
    sets.patch(name, &patch_params(), &Patch::Merge(restored)).await?;
    Ok(())
}

/// Waits until the controller has seen the present spec, and `read` finds what it needs in the status.
async fn observed<T>(
    sets: &Api<StatefulSet>,
    name: &str,
    read: impl Fn(StatefulSetStatus) -> Option<T>,
) -> anyhow::Result<T> {
    for _ in 0..POLLS {
        let StatefulSet { metadata, status, .. } = sets.get(name).await?;
        if let Some(found) = status.filter(|it| it.observed_generation >= metadata.generation).and_then(&read)
        {
            return Ok(found);
        }
        tokio::time::sleep(POLL).await;
    }
    bail!("the controller of StatefulSet {name} has not acted on its new template")
}
