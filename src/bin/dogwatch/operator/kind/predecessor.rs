//! The controller that dogwatch replaces for a kind, and finding it if it still runs.

use k8s_openapi::api::apps::v1::Deployment;
use kube::api::ListParams;
use kube::{Client, ResourceExt};

use crate::operator::read::listing;
use crate::operator::text::report::RunningPredecessor;
use crate::operator::text::values;

pub struct Predecessor {
    pub title: &'static str,
    /// The name of its Deployment, if that is always the same.
    pub deployment: Option<&'static str>,
    /// Whether a Deployment is the predecessor, and serves any of these namespaces; none stands for all.
    pub runs_as: fn(&Deployment, &[String]) -> bool,
    /// The namespaces that the predecessor's environment variables confine it to; none for the whole cluster.
    pub namespaces: fn() -> Result<Vec<String>, values::Error>,
}

impl Predecessor {
    /// The predecessor's Deployments in `places`, or anywhere, except those that are scaled to zero.
    pub async fn find(
        &self,
        client: &Client,
        kind: &str,
        scope: &[String],
        places: &[String],
    ) -> anyhow::Result<Vec<RunningPredecessor>> {
        let field_selector = self.deployment.map(|name| format!("metadata.name={name}"));
        let params = ListParams { field_selector, ..ListParams::default() };
        let deployments =
            listing::list::<Deployment>(client, &(), places, &params).await?.unwrap_or_default();
        let running =
            deployments.into_iter().filter(|it| (self.runs_as)(it, scope)).filter_map(|deployment| {
                let wanted = deployment.spec.as_ref().and_then(|spec| spec.replicas);
                let replicas = wanted.max(deployment.status.as_ref().and_then(|status| status.replicas))?;
                let (namespace, name) = (deployment.namespace()?, deployment.name_any());
                (replicas > 0).then(|| RunningPredecessor {
                    evidence: format!("{} is running as Deployment {namespace}/{name}", self.title),
                    fix: format!(
                        "kubectl -n {namespace} scale deployment {name} --replicas=0 \
                     (do not uninstall it: that deletes the CRD, and every {kind})"
                    ),
                })
            });
        Ok(running.collect())
    }
}
