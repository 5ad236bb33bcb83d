//! Whether the loss of one node would take every replica with it.

use dogwatch::inspect::RingStatus;
use k8s_openapi::api::core::v1::{Node, NodeSelectorRequirement, PodSpec, Taint, Toleration};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;
use kube::api::ListParams;
use kube::core::{Expression, SelectorExt};
use kube::{Api, Client, ResourceExt};

use super::finding::Findings;
use super::replica_pod;
use crate::cli::outcome::describe;
use crate::cli::output::count;

/// One other node is enough to warn of, so a large cluster is not listed to its end.
const MOST_NODES: u32 = 500;

pub async fn check(client: &Client, ring: &RingStatus, findings: &mut Findings) {
    let staying = ring.members.iter().filter(|member| member.live && !member.is_ending());
    let nodes: Vec<_> = staying.map(|member| member.node.as_deref()).collect();
    let [Some(shared), _, ..] = nodes[..] else { return };
    if nodes.iter().any(|node| *node != Some(shared)) {
        return;
    }
    let crowd = format!("all {} run on {shared}", count(nodes.len(), "replica"));
    let fix = "restart their Deployment with `kubectl rollout restart`; if they stay, give other nodes room";
    match other_node(client, ring, shared).await {
        Ok(None) => findings.ok("ring", format!("{crowd}, and no other node could take one")),
        Ok(Some(other)) => findings.warning("ring", format!("{crowd}, though {other} could take one"), fix),
        Err(error) => {
            let message = format!("{crowd}; cannot look for other nodes: {}", describe(&error.into()));
            findings.warning("ring", message, fix);
        }
    }
}

async fn other_node(client: &Client, ring: &RingStatus, shared: &str) -> kube::Result<Option<String>> {
    let pod = replica_pod::of_a_member(client, ring).await?.map(|(_, pod)| pod).unwrap_or_default();
    let labels = pod.node_selector.iter().flatten().map(|(key, value)| format!("{key}={value}"));
    let query = ListParams::default().labels(&labels.collect::<Vec<_>>().join(","));
    let query = query.fields("spec.unschedulable=false").limit(MOST_NODES);
    let nodes = Api::<Node>::all(client.clone()).list(&query).await?;
    Ok(nodes.iter().filter(|node| admits(node, &pod)).map(Node::name_any).find(|name| name != shared))
}

/// Goes by taints and required affinity, and not by free room. A node that is not ready has a taint.
fn admits(node: &Node, pod: &PodSpec) -> bool {
    let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    let mut barring = taints.filter(|taint| taint.effect != "PreferNoSchedule");
    let affinity = pod.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
    let required = affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
    barring.all(|taint| pod.tolerations.iter().flatten().any(|it| tolerates(it, taint)))
        && required.is_none_or(|required| {
            let mut terms = required.node_selector_terms.iter();
            // `matchFields` can only name a node, and is how a pod is pinned to its present one.
            terms.any(|term| {
                term.match_fields.is_none()
                    && term.match_expressions.iter().flatten().all(|it| meets(node, it))
            })
        })
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let fits =
        |own: &Option<String>, wanted: &str| own.as_ref().is_none_or(|it| it.is_empty() || it == wanted);
    fits(&toleration.key, &taint.key)
        && fits(&toleration.effect, &taint.effect)
        && (toleration.operator.as_deref() == Some("Exists") || toleration.value == taint.value)
}

/// `Gt` and `Lt`, which label selectors lack, count as met: a needless warning does less harm than none.
fn meets(node: &Node, requirement: &NodeSelectorRequirement) -> bool {
    let NodeSelectorRequirement { key, operator, values } = requirement.clone();
    let expression = Expression::try_from(LabelSelectorRequirement { key, operator, values });
    expression.ok().is_none_or(|it| it.matches(node.labels()))
}
