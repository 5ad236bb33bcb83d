//! What the scheduler and the autoscaler must know of a wrapped pod.

use anyhow::Context;
use dogwatch::objects::quantity;
use serde_json::{Value, json};

use super::{
    fields::{entries, items, map_at},
    report::Report,
};

/// On the pods. The Deployment's own selector would not do, since it may match other Deployments' pods too.
pub const RING_LABEL: &str = "dogwatch.dev/ring";
const HOST: &str = "kubernetes.io/hostname";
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
    let constraints = entries(pod, "topologySpreadConstraints")?;
    // The scheduler ignores all soft constraints on a node that lacks the key of one. So none by zone is added,
    // and beside one of the pod's own, an anti-affinity does the spreading.
    let may_be_ignored =
        constraints.iter().any(|it| it["topologyKey"] != HOST && it["whenUnsatisfiable"] == "ScheduleAnyway");
    let term = json!({"topologyKey": HOST, "labelSelector": selector(ring), "matchLabelKeys": ["pod-template-hash"]});
    let mut constraint = term.clone();
    (constraint["maxSkew"], constraint["whenUnsatisfiable"]) = (1.into(), "ScheduleAnyway".into());
    let is_ours = |term: &Value| term["labelSelector"]["matchLabels"][RING_LABEL].is_string();
    match constraints.iter_mut().find(|it| it["topologyKey"] == HOST) {
        Some(earlier) if is_ours(earlier) => {
            earlier["labelSelector"]["matchLabels"][RING_LABEL] = ring.into()
        }
        Some(_) => {}
        None => {
            constraints.push(constraint);
            report.changed("its pods prefer different nodes");
        }
    }
    if may_be_ignored {
        let anti_affinity = map_at(pod, &["affinity", "podAntiAffinity"])?;
        let preferred = entries(anti_affinity, "preferredDuringSchedulingIgnoredDuringExecution")?;
        match preferred.iter_mut().find(|it| is_ours(&it["podAffinityTerm"])) {
            Some(earlier) => {
                earlier["podAffinityTerm"]["labelSelector"]["matchLabels"][RING_LABEL] = ring.into()
            }
            None => {
                preferred.push(json!({"weight": 100, "podAffinityTerm": term}));
                report.changed(
                    "a preferred anti-affinity spreads its pods where its own constraints do not apply",
                );
            }
        }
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
pub fn allow_eviction(template: &mut Value, volumes: &[&str], report: &mut Report) -> anyhow::Result<()> {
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
