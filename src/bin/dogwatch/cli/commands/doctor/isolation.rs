//! What lets one session's user reach another's work, where the replicas have not prevented it or cannot.

use std::collections::BTreeSet;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt};

use super::finding::Findings;
use crate::cli::flags::NamespaceScope;
use crate::cli::outcome::describe;
use crate::cli::output::list;
use crate::operator::SessionKind;

const ENFORCE: &str = "pod-security.kubernetes.io/enforce";
const MOST_NAMED: usize = 10;

pub async fn check(client: &Client, kinds: &[SessionKind], scope: &NamespaceScope, findings: &mut Findings) {
    let namespaces = match scope.resolve(client).await {
        Ok(Some(namespaces)) if namespaces.is_empty() => return,
        Ok(namespaces) => namespaces.unwrap_or_default(),
        Err(error) => return findings.unchecked("scope", error),
    };
    for find in kinds.iter().filter_map(|kind| kind.definition().clashes) {
        match find(client, &namespaces).await {
            Ok(found) if found.is_empty() => findings.ok("routes", "no session has another namespace's URL"),
            Ok(found) => found.into_iter().for_each(|clash| {
                let message = format!("{}/{} {}", clash.namespace, clash.name, clash.detail);
                findings.problem(
                    "routes",
                    message,
                    "delete it, and create it with a host or path of its own",
                );
            }),
            Err(error) => findings.unchecked("routes", error),
        }
    }
    match without_pod_security(client, kinds, namespaces).await {
        Ok(open) if open.is_empty() => findings.ok("pod security", "sessions' namespaces enforce a level"),
        Ok(open) => {
            let more = (open.len() > MOST_NAMED).then(|| format!("{} more", open.len() - MOST_NAMED));
            let names = list(open.into_iter().take(MOST_NAMED).chain(more));
            findings.warning(
                "pod security",
                format!("a session's pod can take over its node, since no level is enforced in {names}"),
                format!("kubectl label --overwrite namespace NAME {ENFORCE}=baseline, unless another policy does that"),
            );
        }
        // The right to read namespaces is optional for dogwatch, so lacking it here is only a warning.
        Err(error) => {
            findings.warning(
                "pod security",
                format!("not checked: {}", describe(&error)),
                "run doctor as a user who may look",
            );
        }
    }
}

/// Those of `namespaces` that admit privileged pods. If none is named, those that have sessions are checked.
async fn without_pod_security(
    client: &Client,
    kinds: &[SessionKind],
    namespaces: Vec<String>,
) -> anyhow::Result<Vec<String>> {
    let mut names = BTreeSet::from_iter(namespaces);
    if names.is_empty() {
        for kind in kinds {
            let sessions = (kind.definition().explain)(client, &[]).await?;
            names.extend(sessions.into_iter().map(|session| session.namespace));
        }
    }
    let api = Api::<Namespace>::all(client.clone());
    let mut reads = stream::iter(&names).map(|name| api.get_metadata_opt(name)).buffered(16);
    let mut open = Vec::new();
    while let Some(namespace) = reads.next().await {
        let admits_all =
            namespace?.filter(|it| it.labels().get(ENFORCE).is_none_or(|level| level == "privileged"));
        open.extend(admits_all.map(|namespace| namespace.name_any()));
    }
    Ok(open)
}
