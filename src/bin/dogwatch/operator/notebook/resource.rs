//! The Notebook and its children as they are cached: metadata, and the rest as compact JSON text.
//!
//! Text keeps every field of a pod spec, known to us or not, at a fraction of a parsed tree's memory.

use dogwatch::objects::metadata::{with_writers_of, without_writers};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::operator::read::packed::Packed;
use crate::operator::read::resource::{Session, metadata_accessors, namespaced_resource};
use crate::operator::read::{pods, storage};

pub const KIND: &str = "Notebook";
/// Present, with any value, while the Notebook is to be stopped.
pub const STOPPED: &str = "kubeflow-resource-stopped";
/// The pod label that the web app finds a Notebook's pod by.
pub const NAME_LABEL: &str = "notebook-name";
/// Kubeflow's culler writes this annotation at every check. dogwatch only removes it.
pub const CHECKED: &str = "notebooks.kubeflow.org/last_activity_check_timestamp";

/// Decodes the metadata with only those `managedFields` that may show [another
/// controller](super::other_writer) at work.
fn with_writers<'de, D: Deserializer<'de>>(input: D) -> Result<ObjectMeta, D::Error> {
    with_writers_of(input, CHECKED)
}

macro_rules! packed_resource {
    ($name:ident, $kind:expr, $api_version:literal, $group:literal, $plural:literal, $metadata:literal) => {
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name {
            #[serde(deserialize_with = $metadata)]
            pub metadata: ObjectMeta,
            pub spec: Packed,
            pub status: Packed,
        }

        namespaced_resource!($name, $kind, $api_version, $group, "v1", $plural);
    };
}

packed_resource!(Notebook, KIND, "kubeflow.org/v1", "kubeflow.org", "notebooks", "with_writers");
packed_resource!(StatefulSet, "StatefulSet", "apps/v1", "apps", "statefulsets", "without_writers");
packed_resource!(Service, "Service", "v1", "", "services", "without_writers");
packed_resource!(PackedPod, "Pod", "v1", "", "pods", "without_writers");

/// The part of a pod's spec that is cached.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    node_name: Option<String>,
}

impl PackedPod {
    pub fn unpack(&self) -> Pod {
        let spec = pods::placed_on(self.spec.read::<Placement>().node_name.as_deref());
        Pod { metadata: self.metadata.clone(), spec, status: self.status.read() }
    }
}

impl Session for Notebook {
    const REFERENCE_VERSION: &str = "kubeflow.org/v1beta1";

    fn is_new(&self) -> bool {
        self.status.text() == "null"
    }
}

impl Notebook {
    metadata_accessors!();

    pub fn is_stopped(&self) -> bool {
        self.annotation(STOPPED).is_some()
    }

    /// `spec.template.spec`, as the user wrote it. Null if the spec is too large to serve.
    pub fn pod_spec(&self) -> Value {
        if self.spec.is_too_large() {
            return Value::Null;
        }
        self.spec.unpack().pointer_mut("/template/spec").map(Value::take).unwrap_or_default()
    }

    /// The path that the server lives under, without a trailing slash.
    pub fn prefix(&self) -> String {
        format!("/notebook/{}/{}", self.namespace(), self.name())
    }

    pub fn service_host(&self, cluster_domain: &str) -> String {
        format!("{}.{}.svc.{cluster_domain}", self.name(), self.namespace())
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatefulSetStatus {
    pub ready_replicas: i64,
    pub observed_generation: Option<i64>,
    pub update_revision: Option<String>,
}

impl StatefulSet {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn pod_name(&self) -> String {
        format!("{}-0", self.name())
    }

    pub fn replicas(&self) -> i64 {
        #[derive(Default, Deserialize)]
        struct Scale {
            replicas: Option<i64>,
        }
        self.spec.read::<Scale>().replicas.unwrap_or(1)
    }

    /// The labels that select its pod. They are immutable, and need not be the ones we would choose.
    pub fn selector(&self) -> Value {
        #[derive(Default, Deserialize)]
        struct Selecting {
            selector: Value,
        }
        self.spec.read::<Selecting>().selector["matchLabels"].clone()
    }

    /// Whether the server's working directory goes with the pod. The template is asked, and not the
    /// Notebook, whose spec may have an edit that is not in effect.
    pub fn is_ephemeral(&self) -> bool {
        self.spec.is_too_large() || storage::is_ephemeral(&self.spec.unpack()["template"]["spec"])
    }

    pub fn rolls(&self) -> bool {
        pods::are_replaced_under(&self.spec.unpack()["updateStrategy"])
    }

    pub fn progress(&self) -> StatefulSetStatus {
        self.status.read()
    }
}
