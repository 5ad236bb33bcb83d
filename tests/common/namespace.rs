//! The objects of one namespace, read and written as JSON by the administrator.

use dogwatch::testbed::ControlPlane;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::wait::eventually;

/// Kind, group and version. Notebooks have the version that Kubeflow's web app writes.
const KINDS: [(&str, &str, &str); 16] = [
    ("Notebook", "kubeflow.org", "v1beta1"),
    ("JupyterServer", "amalthea.dev", "v1alpha1"),
    ("StatefulSet", "apps", "v1"),
    ("Deployment", "apps", "v1"),
    ("Lease", "coordination.k8s.io", "v1"),
    ("Ingress", "networking.k8s.io", "v1"),
    ("VirtualService", "networking.istio.io", "v1"),
    ("HTTPRoute", "gateway.networking.k8s.io", "v1"),
    ("ConfigMap", "", "v1"),
    ("Event", "", "v1"),
    ("PersistentVolumeClaim", "", "v1"),
    ("Pod", "", "v1"),
    ("ResourceQuota", "", "v1"),
    ("Secret", "", "v1"),
    ("Service", "", "v1"),
    ("ServiceAccount", "", "v1"),
];

/// `kind` is spelled as in a manifest, or as the plural in a URL. So it is in every method here.
pub fn resource(kind: &str) -> ApiResource {
    let known = KINDS
        .map(|(kind, group, version)| ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind)));
    known
        .into_iter()
        .find(|it| it.kind == kind || it.plural == kind)
        .unwrap_or_else(|| panic!("add {kind} to KINDS"))
}

pub struct Namespace {
    client: Client,
    pub name: String,
}

impl Namespace {
    pub fn existing(plane: &ControlPlane, name: &str) -> Self {
        Self { client: plane.client(), name: name.into() }
    }

    pub async fn new(plane: &ControlPlane, name: &str) -> Self {
        plane.create_namespaces([name]).await.unwrap();
        Self::existing(plane, name)
    }

    pub fn api(&self, kind: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), &self.name, &resource(kind))
    }

    /// In the version that `object` names, if it names one.
    pub async fn create(&self, kind: &str, mut object: Value) -> Value {
        let mut resource = resource(kind);
        resource.api_version = object["apiVersion"].as_str().map_or(resource.api_version, str::to_owned);
        (object["apiVersion"], object["kind"]) = (json!(resource.api_version), json!(resource.kind));
        let api = Api::<DynamicObject>::namespaced_with(self.client.clone(), &self.name, &resource);
        json!(api.create(&Default::default(), &serde_json::from_value(object).unwrap()).await.unwrap())
    }

    /// `null` if it does not exist.
    pub async fn get(&self, kind: &str, name: &str) -> Value {
        json!(self.api(kind).get_opt(name).await.unwrap())
    }

    pub async fn list(&self, kind: &str) -> Vec<Value> {
        self.select(kind, "").await
    }

    pub async fn select(&self, kind: &str, fields: &str) -> Vec<Value> {
        let found = self.api(kind).list(&ListParams::default().fields(fields)).await.unwrap();
        found.iter().map(|object| json!(object)).collect()
    }

    pub async fn patch(&self, kind: &str, name: &str, patch: Value) -> Value {
        json!(self.api(kind).patch(name, &Default::default(), &Patch::Merge(patch)).await.unwrap())
    }

    pub async fn set_status(&self, kind: &str, name: &str, status: Value) {
        let patch = Patch::Merge(json!({"status": status}));
        self.api(kind).patch_status(name, &Default::default(), &patch).await.unwrap();
    }

    pub async fn delete(&self, kind: &str, name: &str) {
        self.api(kind).delete(name, &Default::default()).await.unwrap();
    }

    /// Waits until the object's field at `pointer` equals `expected`, and returns the object.
    pub async fn until(&self, kind: &str, name: &str, pointer: &str, expected: impl Into<Value>) -> Value {
        let expected = expected.into();
        eventually(&format!("{kind} {name} has {expected} at {pointer:?}"), async || {
            let object = self.get(kind, name).await;
            let is_equal = *object.pointer(pointer).unwrap_or(&Value::Null) == expected;
            if is_equal { Ok(object) } else { Err(object.to_string()) }
        })
        .await
    }

    pub async fn until_exists(&self, kind: &str, name: &str) -> Value {
        self.until(kind, name, "/metadata/name", name).await
    }

    /// Makes a StatefulSet the owner of the pod that is named after it, as its controller would.
    pub async fn adopt_pod(&self, statefulset: &str) {
        let uid = self.until_exists("StatefulSet", statefulset).await["metadata"]["uid"].take();
        let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": statefulset, "uid": uid});
        self.patch("Pod", &format!("{statefulset}-0"), json!({"metadata": {"ownerReferences": [owner]}}))
            .await;
    }

    /// The Events with this reason on an object, selected as Kubeflow's web app selects them.
    pub async fn events_about(&self, kind: &str, name: &str, reason: &str) -> Vec<Value> {
        self.select(
            "Event",
            &format!("involvedObject.kind={kind},involvedObject.name={name},reason={reason}"),
        )
        .await
    }

    /// Waits for such an Event whose message contains `text`.
    pub async fn until_event(&self, kind: &str, name: &str, reason: &str, text: &str) -> Value {
        eventually(&format!("{name} has an Event {reason} that says {text:?}"), async || {
            let events = self.events_about(kind, name, reason).await;
            let found =
                events.iter().find(|event| event["message"].as_str().unwrap().contains(text)).cloned();
            found.ok_or_else(|| json!(events).to_string())
        })
        .await
    }
}
