//! A finalizer on something outside the cluster, with credentials in the operator's namespace.

use std::path::PathBuf;
use std::process::Command;

use dogwatch::testbed::{ControlPlane, Job};
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use serde_json::{Value, json};

use super::Example;
use crate::common::eventually;

pub struct Documents {
    folder: PathBuf,
}

async fn put_key(plane: &ControlPlane, key: &str) {
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "documents"}, "stringData": {"key": key}});
    plane.apply_in("default", &secret.to_string()).await.unwrap();
}

impl Documents {
    fn file(&self, job: &Job) -> Option<String> {
        std::fs::read_to_string(self.folder.join(format!("{}_{}", job.namespace, job.name))).ok()
    }
}

impl Example for Documents {
    const NAME: &str = "documents";

    async fn prepare(plane: &ControlPlane) -> Self {
        plane.apply(include_str!("../../../examples/documents/crds.yaml")).await.unwrap();
        put_key(plane, "first").await;
        let folder = plane.dir().join("documents");
        std::fs::create_dir(&folder).unwrap();
        Self { folder }
    }

    fn configure(&self, command: &mut Command) {
        command.env("DOCUMENTS_FOLDER", &self.folder);
    }

    fn work(Job { name, namespace, .. }: &Job) -> Value {
        let metadata = json!({"name": name, "namespace": namespace});
        json!({"apiVersion": "example.com/v1", "kind": "Document", "metadata": metadata, "spec": {"text": name}})
    }

    async fn is_served(&self, _: &ControlPlane, job: &Job) -> bool {
        self.file(job).is_some_and(|text| text.ends_with(&job.name))
    }

    async fn follows_its_relations(&self, plane: &ControlPlane, job: &Job) {
        let whole = || self.file(job).filter(|text| text.ends_with(&job.name));
        let before = eventually("the file is whole", async || whole()).await;
        put_key(plane, &job.name).await;
        eventually("it is sealed with the new key", async || whole().is_some_and(|it| it != before)).await;

        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("example.com", "v1", "Document"));
        let documents = Api::<DynamicObject>::namespaced_with(plane.client(), &job.namespace, &kind);
        documents.delete(&job.name, &Default::default()).await.unwrap();
        eventually("the finalizer lets go", async || documents.get_opt(&job.name).await.unwrap().is_none())
            .await;
        assert_eq!(self.file(job), None);
    }
}
