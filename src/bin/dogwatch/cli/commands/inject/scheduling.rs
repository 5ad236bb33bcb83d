//! What the scheduler and the autoscaler must know of a wrapped pod.

use anyhow::Context;
use dogwatch::objects::quantity;
use serde_json::{Value, json};

use super::fields::{entries, items, map_at};
use super::report::Report;

/// On the pods. The Deployment's own selector would not do, since it may match other Deployments' pods too.
pub const RING_LABEL: &str = "dogwatch.dev/ring";
const HOST: &str = "kubernetes.io/hostname";
const ZONE: &str = "topology.kubernetes.io/zone";
const LOST_NODE_TAINTS: [&str; 2] = ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"];
const LOST_NODE_SECONDS: u64 = 30;
const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";

/// On the pods, so that a second pass does not add the memory again.
const MEMORY_ADDED: &str = "dogwatch.dev/memory-added";
const MEBIBYTE: u64 = 1 << 20;
const WRAP_MEBIBYTES: u64 = 30;

pub fn selector(ring: &str) -> Value {
    json!({"matchLabels": {RING_LABEL: ring}})
}

pub fn add_memory(template: &mut Value, index: usize, report: &mut Report) -> anyhow::Result<()> {
    let container = format!("/spec/containers/{index}");
    if template.pointer(&format!("{container}/resources/limits/memory")).is_none_or(Value::is_null) {
        report.warn(format!(
            "it has no memory limit; if a LimitRange gives it one, that must leave {WRAP_MEBIBYTES} MiB for `wrap`"
        ));
    }
    if !template["metadata"]["annotations"][MEMORY_ADDED].is_null() {
        return Ok(());
    }
    // Where the pod has resources of its own, they must cover those of its containers.
    for (owner, path) in [("its", &*container), ("its pod's", "/spec")] {
        for kind in ["request", "limit"] {
            let amount = template.pointer_mut(&format!("{path}/resources/{kind}s/memory"));
            let Some(amount) = amount.filter(|it| !it.is_null()) else { continue };
            let bytes = quantity::of(amount)
                .with_context(|| format!("{owner} {kind} of memory is not a quantity"))?;
            // A limit of zero is no limit.
            if bytes <= 0.0 {
                continue;
            }
            let raised = match (bytes.ceil() as u64).saturating_add(WRAP_MEBIBYTES * MEBIBYTE) {
                bytes if bytes % MEBIBYTE == 0 => format!("{}Mi", bytes / MEBIBYTE),
                bytes => bytes.to_string(),
            };
            report.changed(format!(
                "{owner} memory {kind}, from {} to {raised}",
                amount.to_string().trim_matches('"')
            ));
            *amount = raised.into();
            map_at(template, &["metadata", "annotations"])?[MEMORY_ADDED] =
                format!("{WRAP_MEBIBYTES}Mi").into();
        }
    }
    Ok(())
}

/// Spreading is only preferred, so that all replicas still fit on one node. During a rollout only the pods of
/// one version count, or the new pods could all go to the node that has no old one.
pub fn spread(pod: &mut Value, ring: &str, report: &mut Report) -> anyhow::Result<()> {
    let term = |key| json!({"topologyKey": key, "labelSelector": selector(ring), "matchLabelKeys": ["pod-template-hash"]});
    let is_ours = |term: &Value| term["labelSelector"]["matchLabels"][RING_LABEL].is_string();
    let constraints = entries(pod, "topologySpreadConstraints")?;
    match constraints.iter_mut().find(|it| it["topologyKey"] == HOST) {
        Some(earlier) if is_ours(earlier) => {
            earlier["labelSelector"]["matchLabels"][RING_LABEL] = ring.into()
        }
        Some(_) => {}
        None => {
            let mut constraint = term(HOST);
            (constraint["maxSkew"], constraint["whenUnsatisfiable"]) = (1.into(), "ScheduleAnyway".into());
            constraints.push(constraint);
            report.changed("its pods are spread evenly over the nodes, if they fit");
        }
    }
    // The scheduler ignores all soft constraints on a node that lacks the key of one. So zones are left to an
    // anti-affinity. Another by node keeps that from favouring a node that has no zone, but has a replica.
    let anti_affinity = map_at(pod, &["affinity", "podAntiAffinity"])?;
    let preferred = entries(anti_affinity, "preferredDuringSchedulingIgnoredDuringExecution")?;
    for (key, place) in [(HOST, "node"), (ZONE, "zone")] {
        let mut terms = preferred.iter_mut().filter_map(|it| it.get_mut("podAffinityTerm"));
        match terms.find(|it| is_ours(it) && it["topologyKey"] == key) {
            Some(earlier) => earlier["labelSelector"]["matchLabels"][RING_LABEL] = ring.into(),
            None => {
                preferred.push(json!({"weight": 100, "podAffinityTerm": term(key)}));
                report.changed(format!("each of its pods prefers a {place} that has no other"));
            }
        }
    }
    Ok(())
}

/// Kubernetes waits 300 s before it replaces a pod on a lost node. All that time the ring lacks a replica, and
/// the disruption budget blocks drains. So the wait is shortened, unless the pod tolerates that taint itself.
pub fn leave_lost_nodes(pod: &mut Value, report: &mut Report) -> anyhow::Result<()> {
    let tolerations = entries(pod, "tolerations")?;
    let before = tolerations.len();
    let fits = |field: &Value, wanted: &str| field.is_null() || field == "" || field == wanted;
    for taint in LOST_NODE_TAINTS {
        if !tolerations.iter().any(|it| fits(&it["key"], taint) && fits(&it["effect"], "NoExecute")) {
            tolerations.push(json!({
                "key": taint, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": LOST_NODE_SECONDS,
            }));
        }
    }
    if tolerations.len() > before {
        report.changed(format!("a pod is replaced {LOST_NODE_SECONDS} s after its node is marked as lost"));
    }
    Ok(())
}

/// What works for one replica may keep further ones from starting.
pub fn warn_of_obstacles(pod: &Value, report: &mut Report) {
    let mut ports = items(&pod["containers"]).iter().flat_map(|it| items(&it["ports"]));
    let required = &pod["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    if pod["hostNetwork"] == true || ports.any(|it| it["hostPort"].is_u64()) || !items(required).is_empty() {
        report.warn("with its host ports or required anti-affinity, each replica may need a node of its own");
    }
    for claim in
        items(&pod["volumes"]).iter().filter_map(|it| it["persistentVolumeClaim"]["claimName"].as_str())
    {
        report.warn(format!(
            "all replicas mount the claim {claim}; unless it is ReadWriteMany, some may not start"
        ));
    }
}

/// The cluster autoscaler keeps a node that has a pod with an `emptyDir`, unless an annotation names the volume.
/// `kubectl drain` refuses such a pod too, and heeds no annotation.
pub fn allow_eviction(template: &mut Value, volumes: &[&str], report: &mut Report) -> anyhow::Result<()> {
    if !items(&template["spec"]["volumes"]).iter().any(|it| it.get("emptyDir").is_some()) {
        report.warn(
            "`kubectl drain` now needs --delete-emptydir-data; dogwatch's volumes hold nothing to keep",
        );
    }
    let annotation = &mut map_at(template, &["metadata", "annotations"])?[SAFE_TO_EVICT];
    let named: Vec<_> =
        annotation.as_str().unwrap_or_default().split(',').filter(|it| !it.is_empty()).collect();
    let missing: Vec<_> = volumes.iter().copied().filter(|it| !named.contains(it)).collect();
    if !missing.is_empty() {
        *annotation = [named, missing].concat().join(",").into();
        report.changed("an annotation lets the cluster autoscaler evict dogwatch's volumes");
    }
    Ok(())
}
