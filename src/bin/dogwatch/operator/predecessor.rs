//! Finds Amalthea's own operator, if it still runs.

use k8s_openapi::api::apps::v1::Deployment;
use kube::{Client, api::ListParams};

use crate::operator::{Kind, listing, report::Incumbent};

pub async fn incumbents(client: &Client) -> anyhow::Result<Vec<Incumbent>> {
    let deployments =
        listing::list::<Deployment>(client, &(), &[], &ListParams::default()).await?.unwrap_or_default();
    let running = |deployment| Incumbent::running_as(deployment, Kind::JupyterServer, "Amalthea");
    Ok(deployments.iter().filter(|deployment| is_amalthea(deployment)).filter_map(running).collect())
}

/// Its name is its Helm release's, so it is known by a variable that its chart always sets. A
/// dogwatch that was given that variable has some of its own too.
fn is_amalthea(deployment: &Deployment) -> bool {
    let pod = deployment.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
    pod.iter().flat_map(|pod| &pod.containers).any(|container| {
        let mut variables = container.env.iter().flatten().map(|variable| variable.name.as_str());
        variables.clone().any(|name| name == "AMALTHEA_SELECTOR_LABELS")
            && !variables.any(|name| name.starts_with("DOGWATCH_"))
    })
}
