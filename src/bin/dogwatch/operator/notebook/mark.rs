//! The mark: an annotation in which dogwatch records what a StatefulSet's pod template was made from. It is
//! on the StatefulSet's own metadata, where a change restarts no pod.
//!
//! It is a stored format: add only optional fields.

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::resource::StatefulSet;

pub const ANNOTATION: &str = "dogwatch.dev/template";

/// A new version or setting may render the same Notebook differently, and must not restart its pod. So the
/// Notebook is compared with this record, and never the live template with today's rendering.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mark {
    /// The fingerprint of the Notebook's pod spec.
    pub spec: String,
    pub notebook_generation: Option<i64>,
    /// While the StatefulSet has this generation, nobody else has touched its spec.
    pub generation: Option<i64>,
    /// The fingerprint of the live pod spec, where it was known when the mark was written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live: Option<String>,
    /// Whether the template is still the one that another controller rendered.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub adopted: bool,
    pub fs_group: bool,
    /// The template's labels and annotations that came from the Notebook. The others are not ours to remove.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub annotations: Vec<String>,
    /// The fingerprint of a pod spec that waits for the next start, whatever the setting says by then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deferred: Option<String>,
    /// When the StatefulSet was last scaled up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started: Option<Timestamp>,
    /// When dogwatch found the StatefulSet unmarked. Kubeflow's controller erases the mark, so until then it
    /// may have been in charge.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub found: Option<Timestamp>,
}

impl Mark {
    /// An unreadable mark counts as missing, so the StatefulSet is adopted again as it is.
    pub fn of(statefulset: &StatefulSet) -> Option<Self> {
        let text = statefulset.metadata.annotations.as_ref()?.get(ANNOTATION)?;
        serde_json::from_str(text).ok().filter(|mark: &Self| !mark.spec.is_empty())
    }

    pub fn annotation(&self) -> Value {
        json!({ANNOTATION: json!(self).to_string()})
    }
}
