//! What a session asks of its node.

use std::collections::BTreeMap;

use dogwatch::objects::quantity;
use serde_json::Value;

/// By resource, in its base unit: cores, bytes or devices.
pub type Requests = BTreeMap<String, f64>;

/// The sum over containers, each given by its `resources`. As in Kubernetes, a limit stands in for a
/// request that is missing, and GPUs are usually given only so.
pub fn total<'a>(containers: impl IntoIterator<Item = &'a Value>) -> Requests {
    let mut sum = Requests::new();
    for resources in containers {
        let given = ["limits", "requests"].into_iter().filter_map(|field| resources[field].as_object());
        for (name, amount) in given.flatten().collect::<BTreeMap<_, _>>() {
            *sum.entry(name.clone()).or_default() += quantity::of(amount).unwrap_or_default();
        }
    }
    sum.retain(|_, amount| *amount > 0.0);
    // Adding floats leaves noise, as in 0.30000000000000004. The API server keeps thousandths, so the sum is
    // rounded to those.
    sum.values_mut().for_each(|amount| *amount = (*amount * 1e3).round() / 1e3);
    sum
}

pub fn is_gpu(resource: &str) -> bool {
    resource.contains("gpu") || resource.starts_with("nvidia.com/mig-")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn requests_are_summed_and_limits_stand_in() {
        let server = json!({"requests": {"cpu": "100m"}, "limits": {"cpu": 4, "nvidia.com/gpu": "1", "amd.com/gpu": 0}});
        let sidecar = json!({"requests": {"cpu": 0.2, "memory": "1Ki"}});
        let found = total([&server, &sidecar, &Value::Null]);
        assert_eq!(json!(found), json!({"cpu": 0.3, "memory": 1024.0, "nvidia.com/gpu": 1.0}));
    }
}
