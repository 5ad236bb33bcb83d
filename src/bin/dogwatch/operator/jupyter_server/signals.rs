//! Where a JupyterServer's activity is read: from Jupyter, through its proxy, and from the metrics API.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::Client;

use super::credentials::{self, TOKEN_KEY};
use super::dependents::Dependents;
use super::resource::{JupyterServer, PROXY_PORT, SECRET};
use crate::operator::control::culler::{Probe, Run};
use crate::operator::idle::jupyter::{self, Required};
use crate::operator::idle::usage::Threshold;
use crate::operator::idle::{Activity, Lane, Observation, Prober, Target, Unknown};
use crate::operator::read::clock;

pub async fn observe(
    (Run { session: server, pod, limits, .. }, dependents): (&Run<JupyterServer>, &Dependents),
    cpu_millicores: Option<f64>,
    Probe { client, prober, lane }: Probe<'_>,
) -> kube::Result<Observation> {
    let mut seen = Observation::quiet(clock::now());
    if let Some(prober) = prober {
        let target = target(server, dependents, pod, client).await?;
        let relies_on_kernels = limits.idle.is_some() && cpu_millicores.is_none();
        let required = if relies_on_kernels { Required::StatusAndKernels } else { Required::Status };
        seen = jupyter::observe(prober, &target, required, lane).await;
    }
    // CPU use matters only if Jupyter's answer would otherwise count towards an idle limit.
    if let (Some(millicores), Some(_), Activity::Quiet { .. }) = (cpu_millicores, limits.idle, &seen.activity)
    {
        let threshold = Threshold { millicores, flag: "--jupyter-cpu-threshold" };
        seen.activity = seen.activity.and(threshold.activity(client, pod).await);
    }
    Ok(seen)
}

/// Whether Jupyter answers, whatever its pod's status says. It is asked after each of the `waits`. A server that
/// wants a login is up, and may well be in use.
pub async fn answers(
    server: &JupyterServer,
    dependents: &Dependents,
    client: &Client,
    prober: &Prober,
    waits: &[Duration],
) -> kube::Result<bool> {
    let Some(pod) = dependents.pod.as_ref().map(|pod| &pod.typed).filter(|pod| address(pod).is_some()) else {
        return Ok(false);
    };
    let target = target(server, dependents, pod, client).await?;
    for &wait in waits {
        tokio::time::sleep(wait).await;
        let answer = prober.get::<serde::de::IgnoredAny>(&target, "status", &mut Lane::Slow).await;
        if matches!(answer, Ok(_) | Err(Unknown::Status(401 | 403) | Unknown::Redirect(_))) {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn target(
    server: &JupyterServer,
    dependents: &Dependents,
    pod: &Pod,
    client: &Client,
) -> kube::Result<Target> {
    let secret = dependents.read::<Secret>(SECRET, client, server).await?;
    let token = credentials::stored(&secret, TOKEN_KEY).or_else(|| server.spec.auth.token.clone());
    Ok(Target { authority: address(pod).unwrap_or_default(), prefix: server.prefix(), token })
}

/// The pod itself, because a patch can point the Service anywhere.
fn address(pod: &Pod) -> Option<String> {
    let ip: IpAddr = pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()?;
    Some(SocketAddr::new(ip, PROXY_PORT).to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_probe_goes_to_the_one_port_that_the_network_policy_admits() {
        let at = |ip| address(&serde_json::from_value(json!({"status": {"podIP": ip}})).unwrap());
        assert_eq!(at("192.0.2.1").as_deref(), Some("192.0.2.1:4180"));
        assert_eq!(at("2001:db8::1").as_deref(), Some("[2001:db8::1]:4180"));
        assert_eq!(at("example.com/"), None);
    }
}
