//! Objects for unit tests.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::resource::{Notebook, StatefulSet};
use super::settings::{Ceiling, Culling};

pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// `base`, with a merge patch on top.
pub fn build<T: DeserializeOwned>(mut base: Value, patch: Value) -> T {
    json_patch::merge(&mut base, &patch);
    serde_json::from_value(base).unwrap()
}

pub fn notebook(patch: Value) -> Notebook {
    let base = json!({
        "metadata": {"namespace": "team", "name": "lab", "uid": "notebook-uid", "generation": 1},
        "spec": {"template": {"spec": {"containers": [{"name": "server", "image": "jupyter"}]}}},
    });
    build(base, patch)
}

pub fn statefulset(patch: Value) -> StatefulSet {
    let template =
        json!({"metadata": {"labels": {"notebook-name": "lab"}}, "spec": {"containers": [{"name": "old"}]}});
    let base =
        json!({"metadata": {"name": "lab", "generation": 1}, "spec": {"replicas": 1, "template": template}});
    build(base, patch)
}

pub fn pod(status: Value) -> Pod {
    build(json!({"metadata": {"name": "lab-0", "uid": "pod-uid"}}), json!({"status": status}))
}

/// Six hours, or one with a GPU.
pub fn culling() -> Culling {
    let minutes = |count: u64| Duration::from_secs(60 * count);
    Culling {
        idle: Some(minutes(360)),
        idle_gpu: Some(minutes(60)),
        idle_min: minutes(5),
        idle_max: Ceiling::NotAtAll,
        period: minutes(1),
        cpu_millicores: None,
        unreachable: None,
        failed: None,
    }
}
