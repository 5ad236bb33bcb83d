//! What a contender is asked for. client-go knows no Notebooks, so it gets the same job in its own kinds.

use anyhow::{Context, Result};
use http::Method;
use serde_json::{Value, json};

use super::objects::{self, Name};
use super::{Stage, for_all};

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    /// Each needs a StatefulSet, and a status that follows its pod's.
    Notebooks,
    /// Each needs a ReplicaSet, and a status that follows that one's.
    Deployments,
}

impl Work {
    pub fn parents(self) -> &'static str {
        match self {
            Self::Notebooks => "notebooks",
            Self::Deployments => "deployments",
        }
    }

    pub fn children(self) -> &'static str {
        match self {
            Self::Notebooks => "statefulsets",
            Self::Deployments => "replicasets",
        }
    }

    /// The kind whose status the parent's follows.
    pub fn followed(self) -> &'static str {
        match self {
            Self::Notebooks => "pods",
            Self::Deployments => "replicasets",
        }
    }

    pub async fn create(self, stage: &Stage, name: &Name) -> Result<()> {
        match self {
            Self::Notebooks => stage.add_notebook(name).await,
            Self::Deployments => {
                let path = format!("/apis/apps/v1/namespaces/{}/deployments", name.namespace);
                stage.send(Method::POST, &path, &objects::deployment(name)).await.map(drop)
            }
        }
    }

    /// Makes the children say that they run.
    pub async fn start(self, stage: &Stage, names: &[Name]) -> Result<()> {
        match self {
            Self::Notebooks => stage.add_pods(names).await,
            Self::Deployments => for_all(names, async |name| self.report(stage, name, true).await).await,
        }
    }

    pub async fn report(self, stage: &Stage, name: &Name, is_ready: bool) -> Result<()> {
        if self == Self::Notebooks {
            return stage.report_pod(name, is_ready).await;
        }
        let all = format!("/apis/apps/v1/namespaces/{}/replicasets", name.namespace);
        let own = format!("{all}?labelSelector=app%3D{}", name.name);
        let found: Value = serde_json::from_str(&stage.send(Method::GET, &own, &Value::Null).await?)?;
        let child = found["items"][0]["metadata"]["name"].as_str().context("no ReplicaSet")?;
        let ready = u8::from(is_ready);
        let status = json!({"status": {"replicas": 1, "readyReplicas": ready, "availableReplicas": ready}});
        stage.send(Method::PATCH, &format!("{all}/{child}/status"), &status).await.map(drop)
    }
}
