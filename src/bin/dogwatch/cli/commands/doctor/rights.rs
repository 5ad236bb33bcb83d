//! Whether the replicas' account may do all that their settings call for.

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use kube::{Client, api::PostParams, core::Request};
use serde_json::{Value, json};

use super::finding::Findings;
use crate::{
    cli::{output::list, scope::Scope},
    operator::report::Right,
};

const CONCURRENT_REVIEWS: usize = 8;

/// Whose rights are checked.
pub enum Subject {
    ServiceAccount { namespace: String, name: String },
    Caller,
}

/// One RBAC rule that must hold in one place.
#[derive(Clone, Debug, PartialEq)]
pub struct Need {
    group: &'static str,
    resource: &'static str,
    verbs: Vec<&'static str>,
    purpose: &'static str,
    is_optional: bool,
    /// `None` is the whole cluster.
    namespace: Option<String>,
    name: Option<String>,
}

/// The ring's own needs, and those of the operator in each place that it serves.
pub fn needs(
    operator: &[Right],
    scope: &Scope,
    lease_namespace: &str,
    predecessor: Option<&(String, String)>,
) -> Vec<Need> {
    const COORDINATION: &str = "coordination.k8s.io";
    let need = |group, resource, verbs: &[&'static str], purpose, namespace: Option<&str>| Need {
        group,
        resource,
        verbs: verbs.to_vec(),
        purpose,
        is_optional: false,
        namespace: namespace.map(str::to_owned),
        name: None,
    };
    let home = Some(lease_namespace);
    let mut needs = vec![
        need(COORDINATION, "leases", &["get", "list", "create", "update", "delete"], "hold shards", home),
        need("", "events", &["create"], "announce hand-overs", home),
    ];
    if scope.namespace_selector.is_some() {
        needs.push(need("", "namespaces", &["list", "watch"], "follow the selector", None));
    }
    if let Some((namespace, name)) = predecessor {
        let lease = |verbs| need(COORDINATION, "leases", verbs, "keep the predecessor out", Some(namespace));
        // RBAC cannot narrow `create` to a name.
        needs.extend([Need { name: Some(name.clone()), ..lease(&["get", "update"]) }, lease(&["create"])]);
    }
    let listed = scope.namespaces.iter().map(|namespace| Some(namespace.as_str()));
    let places: Vec<_> = listed.chain(scope.namespaces.is_empty().then_some(None)).collect();
    for (index, right) in operator.iter().enumerate() {
        let is_same = |other: &Right| {
            (other.group, other.resource, other.verbs, other.purpose)
                == (right.group, right.resource, right.verbs, right.purpose)
        };
        // The kinds share some.
        if !operator[..index].iter().any(is_same) {
            needs.extend(places.iter().map(|at| Need {
                is_optional: right.is_optional,
                ..need(right.group, right.resource, right.verbs, right.purpose, *at)
            }));
        }
    }
    needs
}

pub async fn check(client: &Client, subject: &Subject, needs: Vec<Need>, findings: &mut Findings) {
    let reviews = stream::iter(needs).map(|need| unmet(client, subject, need)).buffered(CONCURRENT_REVIEWS);
    let mut unmet: Vec<Need> = match reviews.try_collect().await {
        Ok(unmet) => unmet,
        Err(error) => return findings.unchecked("rights", error),
    };
    unmet.retain(|need| !need.verbs.is_empty());

    let who = match subject {
        Subject::ServiceAccount { namespace, name } => format!("the ServiceAccount {namespace}/{name}"),
        Subject::Caller => "your own user".into(),
    };
    if unmet.is_empty() {
        findings.ok("rights", format!("{who} has every right that these settings need"));
    }
    // One finding for a rule that is missing in several namespaces.
    for same in unmet.chunk_by(|a, b| (a.resource, &a.verbs, a.purpose) == (b.resource, &b.verbs, b.purpose))
    {
        let Some(Need { group, resource, verbs, purpose, is_optional, namespace, .. }) = same.first() else {
            continue;
        };
        let (place, role) = match namespace {
            Some(_) => {
                (format!("in {}", list(same.iter().flat_map(|it| &it.namespace))), "a Role of it there")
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

/// `need` with only the verbs that are denied.
async fn unmet(client: &Client, subject: &Subject, mut need: Need) -> anyhow::Result<Need> {
    let (resource, subresource) = need.resource.split_once('/').unwrap_or((need.resource, ""));
    for verb in std::mem::take(&mut need.verbs) {
        let attributes = json!({
            "verb": verb, "group": need.group, "resource": resource, "subresource": subresource,
            "namespace": need.namespace, "name": need.name,
        });
        if !is_allowed(client, subject, attributes).await.context("cannot ask the API server")? {
            need.verbs.push(verb);
        }
    }
    Ok(need)
}

async fn is_allowed(client: &Client, subject: &Subject, attributes: Value) -> anyhow::Result<bool> {
    let (review, spec) = match subject {
        Subject::Caller => ("selfsubjectaccessreviews", json!({"resourceAttributes": attributes})),
        Subject::ServiceAccount { namespace, name } => {
            let user = format!("system:serviceaccount:{namespace}:{name}");
            let groups = [
                "system:authenticated",
                "system:serviceaccounts",
                &format!("system:serviceaccounts:{namespace}"),
            ];
            (
                "subjectaccessreviews",
                json!({"resourceAttributes": attributes, "user": user, "groups": groups}),
            )
        }
    };
    let request = Request::new(format!("/apis/authorization.k8s.io/v1/{review}"))
        .create(&PostParams::default(), serde_json::to_vec(&json!({"spec": spec}))?)?;
    Ok(client.request::<Value>(request).await?["status"]["allowed"] == true)
}
