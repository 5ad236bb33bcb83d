//! Whether the replicas' account may do all that their settings call for.

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use kube::Client;
use serde_json::json;

use super::finding::Findings;
use crate::cli::flags::NamespaceScope;
use crate::cli::output::list;
use crate::operator::read::access::is_allowed;
use crate::operator::text::report::Right;

const CONCURRENT_REVIEWS: usize = 8;

/// Whose rights are checked: a ServiceAccount, by its namespace and name, or else the caller.
pub struct Subject(pub Option<(String, String)>);

impl std::fmt::Display for Subject {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.0 {
            Some((namespace, name)) => write!(out, "the ServiceAccount {namespace}/{name}"),
            None => out.write_str("your own user"),
        }
    }
}

/// One RBAC rule that must hold in one place.
pub struct Need {
    right: Right,
    /// `None` is the whole cluster.
    namespace: Option<String>,
    name: Option<String>,
}

/// The ring's own needs, and those of the operator in each place that it serves.
pub fn needs(
    operator: &[Right],
    scope: &NamespaceScope,
    lease_namespace: &str,
    predecessor: Option<&(String, String)>,
) -> Vec<Need> {
    const COORDINATION: &str = "coordination.k8s.io";
    let need =
        |right, namespace: Option<&str>| Need { right, namespace: namespace.map(str::to_owned), name: None };
    let home = Some(lease_namespace);
    let verbs = &["get", "list", "watch", "create", "update", "delete"];
    let mut needs = vec![
        need(Right::new(COORDINATION, "leases", verbs, "hold shards"), home),
        need(Right::new("", "events", &["create"], "announce hand-overs"), home),
    ];
    if scope.namespace_selector.is_some() {
        needs.push(need(Right::new("", "namespaces", &["list", "watch"], "follow the selector"), None));
    }
    if let Some((namespace, name)) = predecessor {
        let lease = |verbs| {
            need(Right::new(COORDINATION, "leases", verbs, "keep the predecessor out"), Some(namespace))
        };
        // RBAC cannot limit `create` to one name, so that verb is checked without the Lease's name.
        needs.extend([Need { name: Some(name.clone()), ..lease(&["get", "update"]) }, lease(&["create"])]);
    }
    let listed = scope.namespaces.iter().map(|namespace| Some(namespace.as_str()));
    let places: Vec<_> = listed.chain(scope.namespaces.is_empty().then_some(None)).collect();
    for (index, right) in operator.iter().enumerate() {
        // Both kinds need some of the same rights, which are checked once.
        if !operator[..index].contains(right) {
            needs.extend(places.iter().map(|at| need(*right, *at)));
        }
    }
    needs
}

pub async fn check(client: &Client, subject: &Subject, needs: Vec<Need>, findings: &mut Findings) {
    let reviews = stream::iter(&needs).map(|need| unmet(client, subject, need)).buffered(CONCURRENT_REVIEWS);
    let mut unmet: Vec<_> = match reviews.try_collect().await {
        Ok(unmet) => unmet,
        Err(error) => return findings.unchecked("rights", error),
    };
    unmet.retain(|(_, verbs)| !verbs.is_empty());

    let who = subject.to_string();
    if unmet.is_empty() {
        findings.ok("rights", format!("{who} has every right that these settings need"));
    }
    // One finding for a rule that is missing in several namespaces.
    let rules = unmet.chunk_by(|(a, a_verbs), (b, b_verbs)| {
        (a.right.resource, a_verbs, a.right.purpose) == (b.right.resource, b_verbs, b.right.purpose)
    });
    for same in rules {
        let Some((Need { right, namespace, .. }, verbs)) = same.first() else { continue };
        let Right { group, resource, purpose, is_optional, .. } = right;
        let (place, role) = match namespace {
            Some(_) => {
                (format!("in {}", list(same.iter().flat_map(|it| &it.0.namespace))), "a Role of it there")
            }
            None => ("cluster-wide".into(), "a ClusterRole of it"),
        };
        let verbs = list(verbs);
        let report = if *is_optional { Findings::warning } else { Findings::problem };
        report(
            findings,
            "rights",
            format!("{who} may not {verbs} {resource} {place} (needed to {purpose})"),
            format!("add to {role}: {{apiGroups: [{group:?}], resources: [{resource}], verbs: [{verbs}]}}"),
        );
    }
}

/// `need`, with those of its verbs that are denied.
async fn unmet<'a>(
    client: &Client,
    subject: &Subject,
    need: &'a Need,
) -> anyhow::Result<(&'a Need, Vec<&'a str>)> {
    let Right { group, resource, verbs, .. } = need.right;
    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    let mut denied = Vec::new();
    for &verb in verbs {
        let attributes = json!({
            "verb": verb, "group": group, "resource": resource, "subresource": subresource,
            "namespace": need.namespace, "name": need.name,
        });
        if !is_allowed(client, subject.0.as_ref(), attributes).await.context("cannot ask the API server")? {
            denied.push(verb);
        }
    }
    Ok((need, denied))
}
