//! Where a JupyterServer's activity is read: from Jupyter, through its proxy, and from the metrics API.

use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::Pod;
use kube::Client;

use super::{
    credentials::{self, TOKEN_KEY},
    dependents::Dependents,
    problem::Error,
    resource::{JupyterServer, PROXY_PORT},
};
use crate::operator::idle::{
    Activity, Lane, Observation, Prober, Target,
    jupyter::{self, Required},
    usage::cpu_activity,
};

pub struct Signals<'a> {
    pub client: &'a Client,
    pub server: &'a JupyterServer,
    pub dependents: &'a Dependents,
    pub cpu_millicores: Option<f64>,
}

impl Signals<'_> {
    pub async fn jupyter(&self, prober: &Prober, lane: &mut Lane) -> Result<Observation, Error> {
        let Self { client, server, dependents, .. } = *self;
        let secret = dependents.read_secret(client, server).await?;
        let target = Target {
            authority: dependents.current_pod().and_then(address).unwrap_or_default(),
            prefix: server.prefix(),
            token: credentials::stored(&secret, TOKEN_KEY).or_else(|| server.spec.auth.token.clone()),
        };
        let relies_on_kernels = server.spec.culling.idle > 0 && self.cpu_millicores.is_none();
        let required = if relies_on_kernels { Required::StatusAndKernels } else { Required::Status };
        Ok(jupyter::observe(prober, &target, required, lane).await)
    }

    /// Quiet if CPU does not count, or could not change what Jupyter has said.
    pub async fn cpu(&self, seen: &Observation) -> Activity {
        match (self.cpu_millicores, &seen.activity) {
            (Some(threshold), Activity::Quiet { .. }) if self.server.spec.culling.idle > 0 => {
                let pod = self.dependents.pod_name(self.server);
                cpu_activity(self.client, self.server.namespace(), &pod, threshold).await
            }
            _ => Activity::Quiet { last: None },
        }
    }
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
