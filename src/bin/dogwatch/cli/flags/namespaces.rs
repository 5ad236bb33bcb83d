//! The namespaces that a ring serves.

use anyhow::Context;
use dogwatch::inspect::RingStatus;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::names;
use crate::cli::output::list;
use crate::operator;

#[derive(Clone, Debug, PartialEq, clap::Args)]
#[command(next_help_heading = "Scope")]
pub struct NamespaceScope {
    /// Only this namespace, which needs Roles only; repeat it or use commas [default: all]
    #[arg(long = "namespace", env = "DOGWATCH_NAMESPACE", value_name = "NAMESPACE")]
    #[arg(value_delimiter = ',', value_parser = names::label)]
    pub namespaces: Vec<String>,

    /// Only the namespaces whose labels match
    #[arg(long, env = "DOGWATCH_NAMESPACE_SELECTOR", value_name = "SELECTOR", conflicts_with = "namespaces")]
    pub namespace_selector: Option<String>,
}

impl NamespaceScope {
    pub fn of(ring: &RingStatus) -> Self {
        Self { namespaces: ring.namespaces.clone(), namespace_selector: ring.namespace_selector.clone() }
    }

    pub fn is_whole_cluster(&self) -> bool {
        self.namespaces.is_empty() && self.namespace_selector.is_none()
    }

    /// Where no flag has set the scope, takes that of the operator being replaced.
    pub fn inherit(&mut self, operator: &operator::Flags) -> anyhow::Result<()> {
        if self.is_whole_cluster() {
            self.namespaces = operator.inherited_namespaces()?;
        }
        Ok(())
    }

    /// The namespaces in scope now, or `None` for all of them.
    pub async fn resolve(&self, client: &Client) -> anyhow::Result<Option<Vec<String>>> {
        let Some(selector) = &self.namespace_selector else {
            return Ok((!self.is_whole_cluster()).then(|| self.namespaces.clone()));
        };
        let matching = ListParams::default().labels(selector);
        let found = Api::<Namespace>::all(client.clone()).list_metadata(&matching).await;
        let found = found.with_context(|| format!("cannot list the namespaces that match {selector}"))?;
        Ok(Some(found.iter().map(ResourceExt::name_any).collect()))
    }
}

impl std::fmt::Display for NamespaceScope {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.namespace_selector, self.namespaces.len()) {
            (Some(selector), _) => write!(formatter, "namespaces that match {selector}"),
            (None, 0) => write!(formatter, "all namespaces"),
            (None, 1..=6) => write!(formatter, "{}", list(&self.namespaces)),
            (None, many) => write!(formatter, "{many} listed namespaces"),
        }
    }
}
