//! Finds Kubeflow's own controller, if it still runs.

use k8s_openapi::api::apps::v1::Deployment;
use kube::{Client, api::ListParams};

use crate::operator::{Kind, listing, report::Incumbent};

/// Kubeflow and Open Data Hub both install it under this name.
const DEPLOYMENT: &str = "notebook-controller-deployment";

pub async fn incumbents(client: &Client) -> anyhow::Result<Vec<Incumbent>> {
    let named = ListParams::default().fields(&format!("metadata.name={DEPLOYMENT}"));
    let deployments = listing::list::<Deployment>(client, &(), &[], &named).await?.unwrap_or_default();
    let running =
        |deployment| Incumbent::running_as(deployment, Kind::Notebook, "Kubeflow's notebook controller");
    Ok(deployments.iter().filter_map(running).collect())
}
