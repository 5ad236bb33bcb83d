//! What a bundle takes from the replicas' pods, all through the API server.

use anyhow::{Context, anyhow};
use dogwatch::inspect::Member;
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::api::{ListParams, LogParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::archive::Archive;
use crate::cli::commands::inject::PORT_NAME as WRAP_PORT;

const MOST_LOG_LINES: i64 = 20_000;
const DEFAULT_ADMIN_PORT: i32 = 8080;

/// Takes the pods of `members`, and those of the chart that have not joined, such as one that crashes.
pub async fn add(
    archive: &mut Archive,
    client: &Client,
    namespace: &str,
    members: &[Member],
) -> anyhow::Result<()> {
    let api = Api::<Pod>::namespaced(client.clone(), namespace);
    let pods = match api.list(&ListParams::default()).await {
        Ok(pods) => pods.items,
        Err(error) => {
            archive.lacks("replicas", &error.into());
            return Ok(());
        }
    };
    for Member { identity, .. } in members.iter().filter(|member| member.live) {
        if pods.iter().all(|pod| pod.name_any() != *identity) {
            archive.lacks(&format!("replicas/{identity}"), &anyhow!("{namespace} has no pod of that name"));
        }
    }
    for pod in &pods {
        let (name, containers) = (pod.name_any(), || pod.spec.iter().flat_map(|spec| &spec.containers));
        let is_member = members.iter().any(|member| member.identity == name);
        let of_the_chart = containers().find(|it| it.name == "dogwatch" && admin_port(it).is_some());
        let of_a_member = containers().find(|it| port(it, WRAP_PORT).is_some()).or(containers().next());
        let Some(container) = of_the_chart.or(of_a_member.filter(|_| is_member)) else { continue };

        let file = |file| format!("replicas/{name}/{file}");
        archive.add_json(&file("pod.json"), Ok(summary(pod, container)))?;
        let log = async |previous| {
            let (container, tail_lines) = (Some(container.name.clone()), Some(MOST_LOG_LINES));
            Ok(api
                .logs(&name, &LogParams { container, previous, tail_lines, ..LogParams::default() })
                .await?)
        };
        // The log of `wrap` includes its operator's output, which may hold secrets. So that log is left out.
        let is_own_log = port(container, WRAP_PORT).is_none();
        if is_own_log {
            archive.add(&file("log.txt"), log(false).await)?;
        }
        let mut statuses = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
        if is_own_log && statuses.any(|status| status.name == container.name && status.restart_count > 0) {
            archive.add(&file("previous-log.txt"), log(true).await)?;
        }
        let port = admin_port(container).unwrap_or(DEFAULT_ADMIN_PORT);
        for (route, kept_as) in [("shards", "shards.json"), ("metrics", "metrics.txt")] {
            let path = format!("/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy/{route}");
            let answer = client.request_text(http::Request::get(path).body(Vec::new())?).await;
            archive.add(&file(kept_as), answer.with_context(|| format!("cannot get /{route}")))?;
        }
    }
    Ok(())
}

fn admin_port(container: &Container) -> Option<i32> {
    port(container, WRAP_PORT).or(port(container, "admin"))
}

fn port(container: &Container, name: &str) -> Option<i32> {
    let mut ports = container.ports.iter().flatten();
    ports.find(|port| port.name.as_deref() == Some(name)).map(|port| port.container_port)
}

/// Chosen fields only: a pod's variables, arguments and annotations can hold credentials.
fn summary(pod: &Pod, container: &Container) -> Value {
    let status = pod.status.clone().unwrap_or_default();
    let own = status.container_statuses.into_iter().flatten().find(|it| it.name == container.name);
    json!({
        "created": pod.creation_timestamp(),
        "node": pod.spec.as_ref().map(|spec| &spec.node_name),
        "phase": status.phase,
        "conditions": status.conditions,
        "image": container.image,
        "resources": container.resources,
        "container": own.map(|it| json!({
            "imageID": it.image_id, "restartCount": it.restart_count, "state": it.state, "lastState": it.last_state,
        })),
    })
}
