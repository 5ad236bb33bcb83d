//! The demo's cluster: a control plane, Notebooks, and replicas that each sit behind a fault proxy.

use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use dogwatch::inspect::RingStatus;
use dogwatch::testbed::{ControlPlane, Progress, Replica, Rig};
use futures::future::try_join_all;
use k8s_openapi::api::apps::v1::StatefulSet;
use kube::Api;
use kube::api::ListParams;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::timeline::POLL_PERIOD;
use crate::cli::output::{plain, print};
use crate::operator::{self, SessionKind};

/// The default lease period, within which every takeover is promised.
pub const LEASE_PERIOD: Duration = Duration::from_secs(15);
const REPLICAS: [&str; 3] = ["alpha", "bravo", "charlie"];
const NAMESPACES: usize = 24;
const LEASE_NAMESPACE: &str = "dogwatch-system";
const FIRST_NOTEBOOK: &str = "notebook";
const START_DEADLINE: Duration = Duration::from_secs(120);

pub struct Cluster {
    // First, so that the replicas end before the servers do.
    pub replicas: Vec<Replica>,
    pub plane: ControlPlane,
    pub namespaces: Vec<String>,
}

impl Cluster {
    /// Returns once the replicas have split the shards evenly and serve every Notebook.
    pub async fn set_up() -> anyhow::Result<Self> {
        let report = |step: Progress| {
            let mut line = step.to_string();
            line.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
            let _ = print(&format!("{}\n", plain(line)));
        };
        let plane = ControlPlane::builder().on_progress(report).start().await?;
        let namespaces: Vec<_> = (1..=NAMESPACES).map(|number| format!("team-{number:02}")).collect();
        let mut cluster = Self { replicas: Vec::new(), plane, namespaces };

        print(&format!("Creating a Notebook in each of {NAMESPACES} namespaces\n"))?;
        cluster.plane.apply(&operator::crds(&[SessionKind::Notebook])).await?;
        cluster.plane.create_namespaces([LEASE_NAMESPACE]).await?;
        cluster.plane.create_namespaces(&cluster.namespaces).await?;
        cluster.create_notebooks(FIRST_NOTEBOOK, &cluster.namespaces).await?;

        print(&format!("Starting {} replicas of dogwatch\n", REPLICAS.len()))?;
        let start = async |name| anyhow::Ok(cluster.plane.replica(name, command(name)?).await?);
        cluster.replicas = try_join_all(REPLICAS.map(start)).await?;
        cluster.rig().settle(&cluster.replicas).await?;
        let served = timeout(START_DEADLINE, cluster.until_served(FIRST_NOTEBOOK)).await;
        served.with_context(|| format!("the Notebooks were not served within {START_DEADLINE:?}"))??;
        Ok(cluster)
    }

    /// Lifts the faults of the first `count` replicas, restarts them, and waits until they have their share.
    pub async fn repair(&mut self, count: usize) -> anyhow::Result<()> {
        for replica in self.replicas.iter_mut().take(count) {
            replica.replace().await?;
        }
        Ok(self.rig().settle(&self.replicas).await.map(drop)?)
    }

    fn rig(&self) -> Rig<'_> {
        self.plane.rig(LEASE_NAMESPACE, "dogwatch")
    }

    pub fn ensure_replicas_run(&self) -> anyhow::Result<()> {
        Ok(self.replicas.iter().try_for_each(|replica| replica.process.ensure_running())?)
    }

    pub async fn status(&self) -> anyhow::Result<RingStatus> {
        Ok(self.rig().status().await?)
    }

    pub fn namespaces_in(&self, ring: &RingStatus, shards: &[u16]) -> Vec<String> {
        let is_in = |namespace: &&String| shards.contains(&dogwatch::shard_of(namespace, ring.shard_count));
        self.namespaces.iter().filter(is_in).cloned().collect()
    }

    pub async fn create_notebooks(&self, name: &str, namespaces: &[String]) -> anyhow::Result<()> {
        let creations = namespaces.iter().map(async |namespace| {
            let container = json!({"name": name, "image": "quay.io/jupyter/minimal-notebook"});
            let notebook = json!({
                "apiVersion": "kubeflow.org/v1",
                "kind": "Notebook",
                "metadata": {"namespace": namespace, "name": name},
                "spec": {"template": {"spec": {"containers": [container]}}},
            });
            self.plane.apply_object(&notebook).await
        });
        Ok(try_join_all(creations).await.map(drop)?)
    }

    /// Waits until every namespace's Notebook of this name has its StatefulSet.
    pub async fn until_served(&self, name: &str) -> anyhow::Result<()> {
        while self.count_served(name).await? < NAMESPACES {
            sleep(POLL_PERIOD).await;
        }
        Ok(())
    }

    /// How many Notebooks of this name have been given their StatefulSet.
    pub async fn count_served(&self, name: &str) -> anyhow::Result<usize> {
        let named = ListParams::default().fields(&format!("metadata.name={name}"));
        let found = Api::<StatefulSet>::all(self.plane.client()).list_metadata(&named).await;
        Ok(found.context("cannot list StatefulSets")?.items.len())
    }
}

fn command(name: &str) -> anyhow::Result<Command> {
    let mut command = Command::new(std::env::current_exe().context("cannot find this program's file")?);
    command.args(["run", "--identity", name, "--lease-namespace", LEASE_NAMESPACE]);
    // Settings and proxies meant for a real cluster must not apply. Tracing the demo is welcome.
    let is_tracing = |name: &std::ffi::OsStr| name.as_encoded_bytes().starts_with(b"OTEL_");
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| is_tracing(name)));
    Ok(command)
}
