//! A ring of `dogwatch wrap`: the state of its operators, and the rights to what they watch.

use std::collections::BTreeSet;

use dogwatch::inspect::{OperatorWatch, RingStatus};
use kube::Client;
use serde_json::json;

use super::finding::Findings;
use super::rights::{self, Subject};
use super::{replica_pod, ring};
use crate::cli::flags::NamespaceScope;
use crate::cli::output::list;
use crate::cli::ring_state;
use crate::operator::read::access::is_allowed;

/// Each costs two requests and a line of output. A failure of any other shows as a fault of the ring.
const MOST_WATCHES_CHECKED: usize = 128;

pub async fn check(
    client: &Client,
    ring: &RingStatus,
    account: Option<(String, String)>,
    findings: &mut Findings,
) {
    ring::check(ring, None, findings);
    for member in ring.members.iter().filter(|member| member.live) {
        let Some(operator) = &member.operator else { continue };
        let message = format!("on {} it is {}", member.identity, operator.state);
        match &operator.fault {
            Some(fault) => findings.problem(
                "operator",
                format!("{message}: {fault}"),
                "read its output in that replica's log",
            ),
            None if !operator.problems.is_empty() => findings.problem(
                "operator",
                format!("{message}, with a problem: {}", list(operator.problems.keys())),
                "see DogwatchOperatorImpaired in the runbook",
            ),
            None => findings.ok("operator", message),
        }
    }

    let subject = match (account, replica_pod::of_a_member(client, ring).await) {
        (Some(account), _) => Subject(Some(account)),
        (None, Ok(pod)) => {
            Subject(pod.map(|(_, pod)| (ring.namespace.clone(), replica_pod::service_account(&pod))))
        }
        (None, Err(error)) => return findings.unchecked("rights", error),
    };
    rights::check(
        client,
        &subject,
        rights::needs(&[], &NamespaceScope::of(ring), &ring.namespace, None),
        findings,
    )
    .await;
    let mut watches = Vec::from_iter(ring_state::operator_watches(ring).collect::<BTreeSet<_>>());
    watches.sort_by_key(|watch| &watch.namespace);
    if let Some(more) = watches.len().checked_sub(MOST_WATCHES_CHECKED).filter(|&it| it > 0) {
        findings.ok("watches", format!("{more} more than these, which the ring proves"));
    }
    for watch in watches.into_iter().take(MOST_WATCHES_CHECKED) {
        if let Err(error) = check_watch(client, &subject, watch, findings).await {
            return findings.unchecked("watches", error);
        }
    }
}

async fn check_watch(
    client: &Client,
    subject: &Subject,
    watch: &OperatorWatch,
    findings: &mut Findings,
) -> anyhow::Result<()> {
    let (resource, group) = watch.resource.split_once('.').unwrap_or((&watch.resource, ""));
    let place = watch.namespace.as_ref().map_or("cluster-wide".into(), |namespace| format!("in {namespace}"));
    for verb in ["list", "watch"] {
        let attributes =
            json!({"verb": verb, "group": group, "resource": resource, "namespace": watch.namespace});
        if !is_allowed(client, subject.0.as_ref(), attributes).await? {
            let fix = format!(
                "grant it: {{apiGroups: [{group:?}], resources: [{resource}], verbs: [list, watch]}}"
            );
            findings.problem("watches", format!("{subject} may not {verb} {} {place}", watch.resource), fix);
            return Ok(());
        }
    }
    findings.ok("watches", format!("{} {place}", watch.resource));
    Ok(())
}
