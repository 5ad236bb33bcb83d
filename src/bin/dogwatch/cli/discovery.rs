//! What a tool asks before it lists: whether it may, and whether the kind or the namespace exists. A misspelt one
//! lists as empty, and a tool would report that all is well.

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};
use serde_json::json;

use super::output::list;
use crate::operator::SessionKind;
use crate::operator::read::access::is_allowed;

/// Asks discovery, which needs no right.
pub async fn is_served(client: &Client, group: &str, resource: &str) -> kube::Result<bool> {
    let groups = client.list_api_groups().await?.groups;
    for version in groups.iter().filter(|it| it.name == group).flat_map(|it| &it.versions) {
        let resources = client.list_api_group_resources(&version.group_version).await?.resources;
        if resources.iter().any(|it| it.name == resource) {
            return Ok(true);
        }
    }
    Ok(false)
}

pub async fn is_installed(client: &Client, kind: SessionKind) -> kube::Result<bool> {
    let (resource, group) = kind.definition().crd_name.split_once('.').unwrap_or_default();
    is_served(client, group, resource).await
}

/// The kinds that were `named`, which must all be installed; or else those that are, and at least one.
pub async fn installed_kinds(client: &Client, named: &[SessionKind]) -> anyhow::Result<Vec<SessionKind>> {
    let (mut installed, mut absent) = (Vec::new(), Vec::new());
    for &kind in SessionKind::ALL.iter().filter(|kind| named.is_empty() || named.contains(kind)) {
        match is_installed(client, kind).await.context("cannot ask which kinds the cluster has")? {
            true => installed.push(kind),
            false => absent.push(kind.definition().crd_name),
        }
    }
    let is_enough = if named.is_empty() { !installed.is_empty() } else { absent.is_empty() };
    ensure!(is_enough, "this cluster does not have {}", list(absent));
    Ok(installed)
}

pub async fn has_namespace(client: &Client, name: &str) -> kube::Result<bool> {
    Ok(Api::<Namespace>::all(client.clone()).get_metadata_opt(name).await?.is_some())
}

/// For a namespace in which no session was found: the API server lists a misspelt one as empty.
pub async fn confirm_empty(client: &Client, name: &str) -> anyhow::Result<()> {
    let exists = has_namespace(client, name).await;
    let exists =
        exists.with_context(|| format!("found no session in {name}, and cannot tell whether it exists"))?;
    ensure!(exists, "the namespace {name} does not exist");
    Ok(())
}

/// A tool asks before it reads what it can do without. A replica's own account may lack the right, and its 403s
/// would alarm whoever reads the audit log. An empty namespace means all.
pub async fn ensure_may_list(
    client: &Client,
    group: &str,
    resource: &str,
    namespace: &str,
) -> anyhow::Result<()> {
    let attributes = json!({"verb": "list", "group": group, "resource": resource, "namespace": namespace});
    ensure!(is_allowed(client, None, attributes).await?, "may not list {resource}");
    Ok(())
}
