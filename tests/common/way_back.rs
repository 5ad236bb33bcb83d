//! What the tests of `hand-back` share between the kinds.

use std::time::Duration;

use dogwatch::testbed::User;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::{Namespace, dogwatch, json_of};

/// Runs a tool as `user`, and returns its exit code and its JSON.
pub async fn tool_as(user: &User, args: &[&str]) -> (i32, Value) {
    let mut command = tokio::process::Command::from(dogwatch());
    let output =
        command.env("KUBECONFIG", user.kubeconfig()).args(args).arg("-ojson").output().await.unwrap();
    (output.status.code().unwrap(), json_of(output))
}

/// The effects that `hand-back` foresees for the session `name`.
pub fn afterwards<'a>(report: &'a Value, name: &str) -> Vec<&'a str> {
    let session = report["sessions"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
    session["afterwards"].as_array().unwrap().iter().map(|it| it["effect"].as_str().unwrap()).collect()
}

impl Namespace {
    /// Plays the controller of the StatefulSet `name` during `work`, and fails if that would replace the pod.
    /// Its view of the pod lags behind its view of the StatefulSet, as a real one's can.
    pub async fn with_rollouts<T>(&self, name: &str, work: impl Future<Output = T>) -> T {
        let revision =
            |set: &Value| dogwatch::objects::names::digest(&set["spec"]["template"].to_string(), 4);
        let (pod, first) = (format!("{name}-0"), revision(&self.get("StatefulSet", name).await));
        self.patch("Pod", &pod, json!({"metadata": {"labels": {"controller-revision-hash": first}}})).await;
        let sync = async || {
            let has = self.get("Pod", &pod).await["metadata"]["labels"]["controller-revision-hash"].take();
            tokio::time::sleep(Duration::from_millis(300)).await;
            let set = self.get("StatefulSet", name).await;
            let is_current = has == revision(&set);
            assert!(is_current || set["spec"]["updateStrategy"]["type"] == "OnDelete", "{pod} is replaced");
            let status = json!({"status": {
                "observedGeneration": set["metadata"]["generation"], "updateRevision": revision(&set),
                "replicas": 1, "updatedReplicas": u8::from(is_current),
            }});
            self.api("StatefulSet")
                .patch_status(name, &PatchParams::default(), &Patch::Merge(status))
                .await
                .unwrap();
        };
        sync().await;
        let controller = async {
            loop {
                sync().await;
            }
        };
        let outcome = tokio::select! { outcome = work => outcome, never = controller => never };
        sync().await;
        outcome
    }
}
