//! One source, with copies in many namespaces.

use dogwatch::testbed::{ControlPlane, Job};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use serde_json::{Value, json};

use super::Example;
use crate::common::eventually;
use crate::support::{NAMESPACES, put};

pub struct Replicator;

async fn set_group(plane: &ControlPlane, namespace: &str, group: &str) {
    put(plane, "Namespace", ["", namespace], json!({"example.com/group": group})).await;
}

async fn has_copy(plane: &ControlPlane, namespace: &str, job: &Job) -> bool {
    let copy = Api::<Secret>::namespaced(plane.client(), namespace).get(&job.name).await;
    copy.is_ok_and(|it| it.data.unwrap()["token"].0 == job.name.as_bytes())
}

impl Example for Replicator {
    const NAME: &str = "replicator";

    async fn prepare(plane: &ControlPlane) -> Self {
        for namespace in NAMESPACES {
            set_group(plane, namespace, "all").await;
        }
        Self
    }

    fn work(Job { name, namespace, .. }: &Job) -> Value {
        let metadata =
            json!({"name": name, "namespace": namespace, "labels": {"example.com/replicate-to": "all"}});
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"token": name}})
    }

    async fn is_served(&self, plane: &ControlPlane, job: &Job) -> bool {
        has_copy(plane, NAMESPACES[0], job).await && has_copy(plane, NAMESPACES[1], job).await
    }

    async fn follows_its_relations(&self, plane: &ControlPlane, job: &Job) {
        set_group(plane, "joins", "all").await;
        eventually("a namespace that joins gets a copy", async || has_copy(plane, "joins", job).await).await;
        let copies = Api::<Secret>::namespaced(plane.client(), "joins");
        copies.delete(&job.name, &Default::default()).await.unwrap();
        eventually("a deleted copy is made again", async || has_copy(plane, "joins", job).await).await;
        set_group(plane, "joins", "none").await;
        eventually("one that leaves loses it", async || copies.get_opt(&job.name).await.unwrap().is_none())
            .await;
    }
}
