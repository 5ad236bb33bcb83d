//! A pod's resource usage, from the metrics API.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::GetParams;
use kube::core::Request;
use kube::{Client, ResourceExt};
use serde::Deserialize;

use super::{Activity, Unknown};

/// While metrics-server is down every read gets a 503, and the client would go on retrying for much longer
/// than a check should take. So a read is given up after this long.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Deserialize)]
pub struct PodUsage {
    pub containers: Vec<ContainerUsage>,
}

#[derive(Debug, Deserialize)]
pub struct ContainerUsage {
    pub name: String,
    /// Quantities by resource: `cpu` and `memory`.
    pub usage: std::collections::BTreeMap<String, String>,
}

impl PodUsage {
    /// `None` if the API is not installed, is refused, or has no sample of this pod yet.
    pub async fn read(client: &Client, namespace: &str, pod: &str) -> Option<Self> {
        let pods = Request::new(format!("/apis/metrics.k8s.io/v1beta1/namespaces/{namespace}/pods"));
        // Where no metrics API is installed, every read gets a plain-text 404. `Client::request` would log a
        // warning for each, so `send` is used.
        let request = pods.get(pod, &GetParams::default()).ok()?.map(Into::into);
        let response = tokio::time::timeout(TIMEOUT, client.send(request))
            .await
            .ok()?
            .ok()
            .filter(|response| response.status().is_success())?;
        serde_json::from_slice(&response.into_body().collect_bytes().await.ok()?).ok()
    }

    /// The CPU that all containers use together.
    pub fn millicores(&self) -> Option<f64> {
        let each = self.containers.iter().map(|container| millicores(container.usage.get("cpu")?));
        each.sum::<Option<f64>>().filter(|_| !self.containers.is_empty())
    }
}

/// CPU use above this counts as activity.
#[derive(Clone, Copy, Debug)]
pub struct Threshold {
    pub millicores: f64,
    /// The flag that sets it.
    pub flag: &'static str,
}

impl Threshold {
    /// A pod's CPU use, as a signal to combine with [`Activity::and`].
    pub async fn activity(self, client: &Client, pod: &Pod) -> Activity {
        self.judge(
            PodUsage::read(client, &pod.namespace().unwrap_or_default(), &pod.name_any()).await.as_ref(),
        )
    }

    /// Missing metrics are unknown, not zero.
    fn judge(self, usage: Option<&PodUsage>) -> Activity {
        match usage.and_then(PodUsage::millicores) {
            None => Activity::Unknown(Unknown::NoMetrics(self.flag)),
            Some(used) if used > self.millicores => Activity::Busy,
            Some(_) => Activity::Quiet { last: None },
        }
    }
}

/// A CPU quantity, such as `250m`, `0.5` or `1234567n`, in millicores.
pub fn millicores(quantity: &str) -> Option<f64> {
    dogwatch::objects::quantity::parse(quantity).map(|cores| cores * 1e3).filter(|cpu| *cpu >= 0.0)
}

/// A CPU threshold as a flag gives it, in millicores; `off` is none.
pub fn threshold(text: &str) -> Result<Option<f64>, String> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(None);
    }
    // A bare `100` is a hundred cores, below which every session would look idle.
    let threshold = millicores(text).filter(|millicores| *millicores > 0.0 && *millicores <= 4000.0);
    threshold.map(Some).ok_or_else(|| format!("{text:?} is not an amount of CPU from 1m to 4, such as 100m"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn cpu_is_summed_over_containers_and_missing_metrics_are_not_zero() {
        let threshold = Threshold { millicores: 100.0, flag: "" };
        let judge = |cpus: &[&str]| {
            let containers: Vec<_> =
                cpus.iter().map(|cpu| json!({"name": "c", "usage": {"cpu": cpu}})).collect();
            threshold.judge(Some(&serde_json::from_value(json!({"containers": containers})).unwrap()))
        };
        assert_eq!(judge(&["60000000n", "30m"]), Activity::Quiet { last: None });
        assert_eq!(judge(&["60000u", "0.05"]), Activity::Busy);
        for missing in [judge(&[]), judge(&["1m", "NaN"]), threshold.judge(None)] {
            assert_eq!(missing, Activity::Unknown(Unknown::NoMetrics("")));
        }
    }
}
