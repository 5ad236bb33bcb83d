//! A Notebook operator as kube-rs teaches it, behind kube-leader-election.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::api::{Patch, PatchParams};
use kube::runtime::controller::{self, Action};
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{Controller, WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use kube_leader_election::{LeaseLock, LeaseLockParams, LeaseLockResult};
use peers::{CONCURRENCY, NAME_LABEL, Notebook};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

const RETRY: Duration = Duration::from_secs(1);

fn lease() -> Duration {
    Duration::from_secs(std::env::var("LEASE_SECONDS").ok().and_then(|it| it.parse().ok()).unwrap_or(15))
}

fn renew_deadline() -> Duration {
    lease() * 2 / 3
}

/// The watcher reconnects after five seconds more of silence: about one lease period, where its default
/// is five minutes.
fn watch_seconds() -> u32 {
    renew_deadline().as_secs() as u32
}

struct Context {
    client: Client,
    pods: Store<Pod>,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let client = Client::try_default().await?;
    let holder_id = std::env::args().nth(1).ok_or("usage: kube-rs IDENTITY")?;
    let params = LeaseLockParams { holder_id, lease_name: "kube-rs".into(), lease_ttl: lease() };
    let lock = LeaseLock::new(client.clone(), "default", params);
    let mut terminate = signal(SignalKind::terminate())?;
    let lead = async {
        while campaign(&lock).await != Some(true) {
            sleep(RETRY).await;
        }
        tokio::spawn(control(client));
        let mut renewed = Instant::now();
        while renewed.elapsed() < renew_deadline() {
            sleep(RETRY).await;
            match campaign(&lock).await {
                Some(true) => renewed = Instant::now(),
                Some(false) => break,
                None => {}
            }
        }
    };
    tokio::select! {
        () = lead => Err("lost the Lease".into()),
        _ = terminate.recv() => Ok(timeout(RETRY, lock.step_down()).await??),
    }
}

/// Whether this replica leads, if the API server says.
async fn campaign(lock: &LeaseLock) -> Option<bool> {
    let outcome = timeout(renew_deadline() / 2, lock.try_acquire_or_renew()).await.ok()?.ok()?;
    Some(matches!(outcome, LeaseLockResult::Acquired(_)))
}

async fn control(client: Client) {
    let (config, resource) =
        (watcher::Config::default().timeout(watch_seconds()), peers::notebook_resource());
    let writer = reflector::store::Writer::new(resource.clone());
    let store = writer.as_reader();
    let notebooks = watcher(Api::<Notebook>::all_with(client.clone(), &resource), config.clone())
        .modify(drop_managed_fields)
        .reflect(writer)
        .applied_objects();
    let (pods, writer) = reflector::store();
    let pod_changes = watcher(Api::<Pod>::all(client.clone()), config.clone().labels(NAME_LABEL))
        .modify(drop_managed_fields)
        .reflect(writer)
        .touched_objects();
    Controller::for_stream_with(notebooks, store, resource.clone())
        .with_config(controller::Config::default().concurrency(CONCURRENCY))
        .owns(Api::<StatefulSet>::all(client.clone()), config.clone())
        .owns(Api::<Service>::all(client.clone()), config)
        .watches_stream(pod_changes, move |pod| {
            Some(
                ObjectRef::new_with(pod.labels().get(NAME_LABEL)?, resource.clone())
                    .within(&pod.namespace()?),
            )
        })
        .run(reconcile, |_, _, _| Action::requeue(RETRY), Arc::new(Context { client, pods }))
        .for_each(async |_| {})
        .await;
}

fn drop_managed_fields(object: &mut impl Resource) {
    object.meta_mut().managed_fields = None;
}

async fn reconcile(notebook: Arc<Notebook>, context: Arc<Context>) -> kube::Result<Action> {
    let (name, namespace) = (notebook.name_any(), notebook.namespace().unwrap_or_default());
    let (client, apply) = (&context.client, PatchParams::apply("kube-rs").force());
    let statefulset = Api::<StatefulSet>::namespaced(client.clone(), &namespace)
        .patch(&name, &apply, &Patch::Apply(peers::statefulset(&notebook)))
        .await?;
    Api::<Service>::namespaced(client.clone(), &namespace)
        .patch(&name, &apply, &Patch::Apply(peers::service(&notebook)))
        .await?;

    let _ = context.pods.wait_until_ready().await;
    let pod = context.pods.get(&ObjectRef::new(&format!("{name}-0")).within(&namespace));
    let ready = statefulset.status.and_then(|status| status.ready_replicas).unwrap_or(0);
    let status = peers::status(ready, pod.as_deref());
    if notebook.status.as_ref() != Some(&status) {
        Api::<Notebook>::namespaced_with(client.clone(), &namespace, &peers::notebook_resource())
            .patch_status(&name, &PatchParams::default(), &Patch::Merge(json!({"status": status})))
            .await?;
    }
    Ok(Action::await_change())
}
