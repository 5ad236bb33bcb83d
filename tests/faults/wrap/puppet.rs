//! Replicas of an operator whose behaviour each test chooses. Each has an address of its own, as in a pod.

use std::net::TcpListener;
use std::time::Duration;

use dogwatch::testbed::Requests;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;

use super::crew::{Crew, Operator, TEAM};
use crate::common::{Replica, eventually};

pub const PUPPET: Operator =
    Operator::Script(concat!("exec python3 ", env!("CARGO_MANIFEST_DIR"), "/tests/faults/wrap/puppet.py"));

pub fn ip(replica: usize) -> String {
    format!("127.0.9.{}", replica + 1)
}

pub fn free_port() -> u16 {
    TcpListener::bind("0.0.0.0:0").unwrap().local_addr().unwrap().port()
}

pub async fn is_ready(replica: &Replica) -> bool {
    replica.get("/readyz").await.0 == 200
}

/// Whether a call to that replica's port is answered within a webhook's usual time-out.
pub async fn answers(replica: usize, port: u16) -> bool {
    let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(10)).build().unwrap();
    client.get(format!("http://{}:{port}/", ip(replica))).send().await.is_ok_and(|it| it.status() == 200)
}

impl Crew {
    /// Adds a replica whose operator is `told` this, and returns its index.
    pub async fn add_puppet(&mut self, told: &str, flags: &[&str]) -> usize {
        let (index, ip) = (self.replicas.len(), ip(self.replicas.len()));
        let builder =
            self.builder(flags).env("DOGWATCH_POD_IPS", &ip).env("PUPPET", format!("ip={ip} {told}"));
        self.replicas.push(builder.spawn().await);
        index
    }

    pub async fn create_map(&self, namespace: &str, metadata: serde_json::Value) -> String {
        let map: ConfigMap = serde_json::from_value(serde_json::json!({"metadata": metadata})).unwrap();
        let created = Api::namespaced(self.plane.client(), namespace).create(&Default::default(), &map).await;
        created.unwrap().metadata.name.unwrap()
    }

    /// Submits a job in `namespace`, and returns the identity of the replica that serves it.
    pub async fn server_in(&self, namespace: &str) -> String {
        let job = self.create_map(namespace, serde_json::json!({"generateName": "job"})).await;
        eventually("the job is served", async || {
            let patches = self.plane.audit(Requests::verbs(["patch"]).resource("configmaps")).unwrap();
            Some(patches.iter().find(|it| it.name == job && it.succeeded())?.sender()?.to_owned())
        })
        .await
    }

    pub async fn server(&self) -> String {
        self.server_in(TEAM).await
    }
}
