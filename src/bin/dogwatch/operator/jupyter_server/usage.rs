//! `status.mainPod.resourceUsage`: CPU and memory from the metrics API, the disk from inside the pod.

use std::sync::Arc;
use std::time::Duration;

use dogwatch::objects::quantity;
use k8s_openapi::api::core::v1::Pod;
use kube::api::AttachParams;
use kube::{Api, Resource};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::context::Context;
use super::problem::Error;
use super::resource::{JUPYTER_CONTAINER, JupyterServer, State};
use super::spec::Storage;
use super::status::Update;
use crate::operator::control::schedule::Check;
use crate::operator::idle::usage::PodUsage;

const EXEC_TIMEOUT: Duration = Duration::from_secs(10);
/// `df` and `du` come from the user's image, and could print for ever.
const MAX_OUTPUT: u64 = 4096;
static EXECS: Semaphore = Semaphore::const_new(32);

pub struct Meter(pub Arc<Context>);

impl Check for Meter {
    type Memory = ();

    fn sessions(&self) -> Vec<Arc<impl Resource>> {
        self.0.servers.all().into_iter().filter(|server| server.state() == Some(State::Running)).collect()
    }

    /// What cannot be measured is left out.
    async fn check(&self, namespace: &str, name: &str, (): &mut ()) {
        let context = &self.0;
        let Some(measured) = context.servers.get(namespace, name) else { return };
        // The session's user can write `running` into its status, and someone else's pod can have its pod's name.
        let own = context.dependents(&measured).pod.filter(|_| context.is_proven(namespace));
        let Some(pod) = own.and_then(|pod| pod.typed.metadata.name) else { return };
        let mut usage = json!({});
        let containers =
            PodUsage::read(&context.shared.client, namespace, &pod).await.map(|usage| usage.containers);
        if let Some(jupyter) =
            containers.iter().flatten().find(|container| container.name == JUPYTER_CONTAINER)
        {
            let amount = |resource, scale: f64| {
                Some((quantity::parse(jupyter.usage.get(resource)?)? * scale).round() as u64)
            };
            json_patch::merge(
                &mut usage,
                &json!({"cpuMillicores": amount("cpu", 1e3), "memoryBytes": amount("memory", 1.0)}),
            );
        }
        let storage = &measured.spec.storage;
        let output = exec(context.writer.api(&measured), &pod, command(storage)).await;
        json_patch::merge(&mut usage, &json!({"disk": output.and_then(|output| disk(storage, &output))}));

        let same_pod = |server: &Arc<JupyterServer>| {
            server.status["mainPod"].is_object()
                && server.status["mainPod"]["uid"] == measured.status["mainPod"]["uid"]
        };
        let Some(server) = context.servers.get(namespace, name).filter(same_pod) else { return };
        let mut status = server.status.clone();
        status["mainPod"]["resourceUsage"] = usage;
        let update = Update::of_status(&server, status);
        match context.update(&server, update).await.map_err(Error::from) {
            Ok(_) | Err(Error::Stale | Error::Terminating) => {}
            Err(error) => {
                tracing::warn!(namespace, name, %error, "cannot report a JupyterServer's resource usage")
            }
        }
    }
}

/// On an emptyDir, `df` would report the node's whole disk, so its files are added up with `du`.
fn command(storage: &Storage) -> [&str; 4] {
    let [program, options] = if storage.pvc.enabled { ["df", "-Pk"] } else { ["du", "-sk"] };
    [program, options, "--", &storage.pvc.mount_path]
}

async fn exec(pods: Api<Pod>, pod: &str, command: [&str; 4]) -> Option<String> {
    let _permit = EXECS.acquire().await.ok()?;
    let params = AttachParams::default().container(JUPYTER_CONTAINER).stderr(false);
    let mut process = match timeout(EXEC_TIMEOUT, pods.exec(pod, command, &params)).await.ok()? {
        Ok(process) => process,
        Err(error) => {
            tracing::debug!(pod, error = %Error::from(error), "cannot measure a disk");
            return None;
        }
    };
    let mut output = String::new();
    let read = timeout(EXEC_TIMEOUT, process.stdout()?.take(MAX_OUTPUT).read_to_string(&mut output)).await;
    process.abort();
    matches!(read, Ok(Ok(_))).then_some(output)
}

fn disk(storage: &Storage, output: &str) -> Option<Value> {
    let fields: Vec<_> = output.lines().last()?.split_whitespace().collect();
    let bytes = |field: usize| {
        fields.get(field)?.parse::<u64>().ok()?.checked_mul(1024).filter(|bytes| *bytes < 1 << 62)
    };
    let (total, used, available) = if storage.pvc.enabled {
        // The size that `df` prints includes the blocks that only root may use, so a full disk would not look full.
        (bytes(2)? + bytes(3)?, bytes(2)?, bytes(3)?)
    } else {
        let (total, used) = (quantity::of(&storage.size)? as u64, bytes(0)?);
        (total, used, total.saturating_sub(used))
    };
    Some(json!({"totalBytes": total, "usedBytes": used, "availableBytes": available}))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::operator::jupyter_server::resource::example;

    #[test]
    fn the_real_df_and_du_are_read_in_bytes() {
        let dir = tempfile::Builder::new().prefix("a b;$(c) ").tempdir().unwrap();
        let incompressible: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20).collect();
        std::fs::write(dir.path().join("file"), incompressible).unwrap();
        let measure = |claim: bool| {
            let storage =
                example(json!({"spec": {"storage": {"pvc": {"enabled": claim, "mountPath": dir.path()}}}}))
                    .spec
                    .storage;
            let [program, args @ ..] = command(&storage);
            let output = Command::new(program).args(args).output().unwrap().stdout;
            let disk = disk(&storage, &String::from_utf8(output).unwrap()).unwrap();
            ["totalBytes", "usedBytes", "availableBytes"].map(|field| disk[field].as_u64().unwrap())
        };
        let [total, used, available] = measure(false);
        assert!((1 << 20..2 << 20).contains(&used), "{used}");
        assert_eq!((total, used + available), (100 << 20, 100 << 20));

        let system = rustix::fs::statvfs(dir.path()).unwrap();
        let [total, used, available] = measure(true);
        assert!(total == used + available && total <= system.f_blocks * system.f_frsize && total > 1 << 20);
        let claim = example(json!({"spec": {"storage": {"pvc": {"enabled": true}}}})).spec.storage;
        assert_eq!(disk(&claim, "/dev/sdb 1000 900 50 95% /work").unwrap()["totalBytes"], 950 * 1024);
        assert_eq!(disk(&Storage::default(), "du: not found"), None);
    }
}
