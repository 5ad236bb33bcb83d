//! Running the tools, and putting work in front of a ring.

use std::path::Path;
use std::process::Command;

use dogwatch::testbed::ControlPlane;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::Patch;
use serde_json::{Value, json};

use crate::common::{LEASE_NAMESPACE, dogwatch, eventually, start_plane};

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that one line of the output has all of `words`.
    #[track_caller]
    pub fn says(self, words: &[&str]) -> Self {
        let output = format!("{}{}", self.stdout, self.stderr);
        assert!(has_line(&output, words), "no line has {words:?} in:\n{output}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

pub fn has_line(text: &str, words: &[&str]) -> bool {
    text.lines().any(|line| words.iter().all(|word| line.contains(word)))
}

pub async fn finish(command: Command) -> Ran {
    let output = tokio::process::Command::from(command).kill_on_drop(true).output();
    let output = tokio::time::timeout(crate::common::TIMEOUT, output).await.expect("it ends").unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { code: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

/// `dogwatch` with these space-separated arguments, against a cluster.
pub fn command(kubeconfig: &Path, arguments: &str) -> Command {
    let mut command = dogwatch();
    command.env("KUBECONFIG", kubeconfig).env_remove("CLICOLOR_FORCE").args(arguments.split_whitespace());
    command
}

pub async fn tool(plane: &ControlPlane, arguments: &str) -> Ran {
    finish(command(plane.kubeconfig(), arguments)).await
}

pub async fn status(plane: &ControlPlane) -> Option<dogwatch::inspect::RingStatus> {
    dogwatch::inspect::status(&plane.client(), LEASE_NAMESPACE, "dogwatch").await.ok()
}

/// Waits until each of these replicas holds this many shards.
pub async fn shares(plane: &ControlPlane, expected: &[(&str, usize)]) {
    eventually(&format!("the shares are {expected:?}"), async || {
        let members = status(plane).await.map(|ring| ring.members).unwrap_or_default();
        let holds = |(name, count): &(&str, usize)| {
            members.iter().any(|it| it.identity == *name && it.shards.len() == *count)
        };
        if expected.iter().all(holds) { Ok(()) } else { Err(members) }
    })
    .await;
}

/// The name of a namespace in a shard that `identity` holds.
pub async fn namespace_of(plane: &ControlPlane, identity: &str) -> String {
    let ring = status(plane).await.unwrap();
    let shards = &ring.members.iter().find(|member| member.identity == identity).unwrap().shards;
    let mut names = (0..1000).map(|number| format!("team-{number}"));
    names.find(|name| shards.contains(&dogwatch::shard_of(name, ring.shard_count))).unwrap()
}

pub fn notebook(namespace: &str, name: &str) -> Value {
    json!({
        "apiVersion": "kubeflow.org/v1",
        "kind": "Notebook",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"template": {"spec": {"containers": [{"name": "main", "image": "jupyter"}]}}},
    })
}

/// Creates a Notebook and its namespace, and waits for its StatefulSet.
pub async fn serve(plane: &ControlPlane, namespace: &str, name: &str) {
    plane.create_namespaces([namespace]).await.unwrap();
    plane.apply_object(&notebook(namespace, name)).await.unwrap();
    let api = Api::<StatefulSet>::namespaced(plane.client(), namespace);
    eventually(&format!("{namespace}/{name} is served"), async || api.get(name).await).await;
}

/// Does for a served Notebook what the StatefulSet controller and the kubelet would.
pub async fn run_pod(plane: &ControlPlane, namespace: &str, name: &str) {
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": namespace, "name": format!("{name}-0"), "labels": {"notebook-name": name}},
        "spec": notebook(namespace, name)["spec"]["template"]["spec"],
    });
    plane.apply_object(&pod).await.unwrap();
    crate::common::Namespace::existing(plane, namespace).adopt_pod(name).await;
    let running = json!({"running": {"startedAt": format!("{:.0}", jiff::Timestamp::now())}});
    let container = json!({"name": "main", "image": "jupyter", "imageID": "", "ready": true, "restartCount": 0, "state": running});
    let conditions = json!([{"type": "Ready", "status": "True"}]);
    let status =
        json!({"status": {"phase": "Running", "conditions": conditions, "containerStatuses": [container]}});
    let pods = Api::<Pod>::namespaced(plane.client(), namespace);
    pods.patch_status(&format!("{name}-0"), &Default::default(), &Patch::Merge(status)).await.unwrap();
}

/// One kind is enough for the tools, and each further kind doubles a replica's watches.
pub async fn install_notebook_crd(plane: &ControlPlane) {
    plane.apply(&tool(plane, "crds --kinds notebook").await.exits(0).stdout).await.unwrap();
}

pub async fn plane_with_notebooks() -> ControlPlane {
    let plane = start_plane().await;
    install_notebook_crd(&plane).await;
    plane
}
