//! The flags of every tool that is about a ring, and finding that ring.

use anyhow::{Context, bail, ensure};
use dogwatch::inspect::{self, RingName, RingStatus};
use kube::Client;

use super::cluster::ClusterFlags;
use super::names;
use crate::cli::ending_pods;
use crate::cli::output::{Output, list};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct ToolFlags {
    #[command(flatten)]
    pub output: Output,

    #[command(flatten)]
    pub ring: RingFlags,

    #[command(flatten)]
    pub cluster: ClusterFlags,
}

impl ToolFlags {
    pub async fn connect(&self) -> anyhow::Result<(Client, RingStatus)> {
        let client = self.cluster.client().await?;
        let ring = self.ring.status(&client).await?;
        Ok((client, ring))
    }
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Ring")]
pub struct RingFlags {
    /// The namespace of the ring's Leases [default: wherever they are found]
    #[arg(short = 'n', long, alias = "namespace", env = "DOGWATCH_LEASE_NAMESPACE")]
    #[arg(value_name = "NAMESPACE", value_parser = names::label)]
    pub lease_namespace: Option<String>,

    /// The ring's name [default: the only one there is]
    #[arg(long, env = "DOGWATCH_RING", value_name = "NAME")]
    pub ring: Option<String>,
}

impl RingFlags {
    /// The status of the one ring that fits.
    pub async fn status(&self, client: &Client) -> anyhow::Result<RingStatus> {
        self.find(client).await?.with_context(|| self.nothing_found())
    }

    /// As [`Self::status`], where having no ring is no error.
    pub async fn find(&self, client: &Client) -> anyhow::Result<Option<RingStatus>> {
        let namespace = self.lease_namespace.as_deref();
        let found = match (inspect::rings(client, namespace).await, namespace) {
            // Someone without cluster-wide rights may still be able to read their own namespace.
            (Err(kube::Error::Api(status)), None) if status.is_forbidden() => {
                let own = inspect::rings(client, Some(client.default_namespace())).await.ok();
                let own = own.filter(|rings| !rings.is_empty()).ok_or(kube::Error::Api(status));
                own.context("cannot search every namespace for a ring; name one with -n")
            }
            (found, _) => found.context("cannot search for a ring"),
        };
        match choose(found?, self.ring.as_deref(), client.default_namespace())? {
            Some(ring) => status_of(client, &ring.namespace, &ring.name).await.map(Some),
            None => Ok(None),
        }
    }

    pub fn nothing_found(&self) -> String {
        let name = self.ring.as_ref().map(|name| format!(" named `{name}`")).unwrap_or_default();
        match &self.lease_namespace {
            Some(namespace) => format!("no ring{name} has its Leases in namespace `{namespace}`"),
            None => format!("no ring{name} has Leases in this cluster; has `dogwatch run` been started?"),
        }
    }
}

pub async fn status_of(client: &Client, namespace: &str, ring: &str) -> anyhow::Result<RingStatus> {
    let status = inspect::status(client, namespace, ring).await;
    let mut status = status.with_context(|| format!("cannot read the ring {namespace}/{ring}"))?;
    ensure!(status.shard_count > 0, "the Lease {namespace}/{ring}-config is missing or holds no shard count");
    ending_pods::mark(client, &mut status).await;
    Ok(status)
}

/// Among several rings, those in the context's namespace come first, as they would for kubectl.
fn choose(mut rings: Vec<RingName>, name: Option<&str>, home: &str) -> anyhow::Result<Option<RingName>> {
    rings.retain(|ring| name.is_none_or(|name| ring.name == name));
    if rings.iter().any(|ring| ring.namespace == home) {
        rings.retain(|ring| ring.namespace == home);
    }
    if rings.len() > 1 {
        let names = list(rings.iter().map(|ring| format!("{}/{}", ring.namespace, ring.name)));
        bail!("there are several rings ({names}); choose one with -n and --ring");
    }
    Ok(rings.pop())
}
