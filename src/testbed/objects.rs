//! Putting objects into a control plane.

use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use kube::api::{DynamicObject, GroupVersionKind, ListParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::discovery::{Scope, pinned_kind};
use serde::Serialize;
use serde_json::Value;

use super::ControlPlane;
use super::error::{Context, Error, Result};
use super::wait::{call, call_unless, until};

impl ControlPlane {
    /// Creates those of the namespaces that do not exist yet.
    pub async fn create_namespaces(&self, names: impl IntoIterator<Item = impl Into<String>>) -> Result<()> {
        let api = Api::<Namespace>::all(self.client());
        for name in names.into_iter().map(Into::into).collect::<Vec<String>>() {
            let metadata = ObjectMeta { name: Some(name.clone()), ..ObjectMeta::default() };
            let (params, namespace) = (PostParams::default(), Namespace { metadata, ..Namespace::default() });
            call_unless("AlreadyExists", format!("create namespace {name}"), api.create(&params, &namespace))
                .await?;
        }
        Ok(())
    }

    /// Applies every document of a YAML or JSON manifest, in order, as [`Self::apply_object`] does.
    pub async fn apply(&self, manifest: &str) -> Result<Vec<DynamicObject>> {
        self.apply_all(None, manifest).await
    }

    /// As [`Self::apply`], but puts every namespaced object in `namespace`, whatever it says itself.
    pub async fn apply_in(&self, namespace: &str, manifest: &str) -> Result<Vec<DynamicObject>> {
        self.apply_all(Some(namespace), manifest).await
    }

    /// Applies a typed object or a `serde_json::Value`, and returns what the server stored.
    ///
    /// This is a forced server-side apply by the field manager `testbed`. An object that names no
    /// namespace goes to `default`. For a CustomResourceDefinition, it waits until the kind is served.
    pub async fn apply_object(&self, object: &impl Serialize) -> Result<DynamicObject> {
        self.apply_value(None, serde_json::to_value(object).cannot("serialise the object")?).await
    }

    async fn apply_all(&self, namespace: Option<&str>, manifest: &str) -> Result<Vec<DynamicObject>> {
        let mut applied = Vec::new();
        for document in documents(manifest)? {
            applied.push(self.apply_value(namespace, document).await?);
        }
        Ok(applied)
    }

    async fn apply_value(&self, namespace: Option<&str>, value: Value) -> Result<DynamicObject> {
        let mut object: DynamicObject = serde_json::from_value(value).cannot("read the object")?;
        let (Some(types), Some(name)) = (&object.types, object.metadata.name.clone()) else {
            return Err(Error::new("cannot apply an object that lacks apiVersion, kind or metadata.name"));
        };
        let kind = GroupVersionKind::try_from(types).cannot(format!("read the apiVersion of {name}"))?;
        let action = format!("apply {} {name}", kind.kind);

        let (resource, capabilities) = call(&action, pinned_kind(&self.client(), &kind)).await?;
        let api: Api<DynamicObject> = if capabilities.scope == Scope::Namespaced {
            let namespace =
                namespace.or(object.metadata.namespace.as_deref()).unwrap_or("default").to_owned();
            Api::namespaced_with(self.client(), object.metadata.namespace.insert(namespace), &resource)
        } else {
            Api::all_with(self.client(), &resource)
        };
        let params = PatchParams::apply("testbed").force();
        let stored = call(&action, api.patch(&name, &params, &Patch::Apply(&object))).await?;
        if kind.group == "apiextensions.k8s.io" {
            self.wait_until_served(&name, &stored.data["spec"]).await?;
        }
        Ok(stored)
    }

    /// A CRD is `Established` before discovery shows its kind and before the kind's watch cache is filled. A
    /// test that went on then would get 404 or 429, so this waits for both.
    pub(super) async fn wait_until_served(&self, crd: &str, spec: &Value) -> Result<()> {
        let versions = spec["versions"].as_array().into_iter().flatten();
        for version in versions.filter(|version| version["served"] == true) {
            let [group, version, kind] = [&spec["group"], &version["name"], &spec["names"]["kind"]]
                .map(|v| v.as_str().unwrap_or_default());
            let kind = GroupVersionKind::gvk(group, version, kind);
            for client in self.admin().in_service() {
                until(format!("{crd} {version} to be served"), || async {
                    let (resource, _) = pinned_kind(client, &kind).await?;
                    let api = Api::<DynamicObject>::all_with(client.clone(), &resource);
                    api.list_metadata(&ListParams::default().match_any()).await.map(|_| true)
                })
                .await?;
            }
        }
        Ok(())
    }
}

pub(super) fn documents(manifest: &str) -> Result<Vec<Value>> {
    if let Ok(json) = serde_json::from_str(manifest) {
        return Ok(vec![json]);
    }
    let documents: Vec<Value> = serde_saphyr::from_multiple(manifest).cannot("parse the manifest")?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}
