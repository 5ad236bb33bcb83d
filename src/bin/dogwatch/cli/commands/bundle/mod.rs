//! `dogwatch bundle`: one archive for a bug report. It reads no Secret and no session.

mod archive;
mod replicas;

use std::path::PathBuf;

use anyhow::Context;
use dogwatch::inspect::RingStatus;
use jiff::Timestamp;
use kube::Client;
use serde_json::{Value, json};

use super::{doctor, status};
use crate::cli::flags::ToolFlags;
use crate::cli::outcome::Outcome;
use crate::cli::output::{GOOD, problem_list, styled};
use archive::Archive;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The archive to create [default: dogwatch-bundle-TIME.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,

    #[command(flatten)]
    tool: ToolFlags,
}

#[derive(serde::Serialize)]
struct Report {
    file: String,
    problems: Vec<String>,
}

pub async fn run(Args { file, tool }: Args) -> anyhow::Result<Outcome> {
    let client = tool.cluster.client().await?;
    let kubernetes = client.apiserver_version().await.context("cannot reach the cluster")?.git_version;
    // Replicas that crash as they start make no Leases, and their logs show why. So with -n, a bundle is
    // written even if no ring is found.
    let (ring, namespace) = match (tool.ring.status(&client).await, &tool.ring.lease_namespace) {
        (Ok(ring), _) => (Ok(ring.clone()), ring.namespace),
        (Err(error), Some(namespace)) => (Err(error), namespace.clone()),
        (Err(error), None) => return Err(error.context("name dogwatch's namespace with -n")),
    };
    let stamp = Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
    let path = file.unwrap_or_else(|| format!("dogwatch-bundle-{stamp}.tar.gz").into());
    let mut archive = Archive::create(&path)?;

    let members = ring.as_ref().map(|ring| ring.members.clone()).unwrap_or_default();
    let replicas: Value = members.iter().map(|it| (it.identity.clone(), it.version.clone())).collect();
    let versions = json!({"tool": env!("CARGO_PKG_VERSION"), "kubernetes": kubernetes, "replicas": replicas});
    archive.add_json("versions.json", Ok(versions))?;
    match ring {
        Ok(ring) => {
            archive.add_json("leases.json", leases(&client, &ring).await)?;
            archive.add_json("status.json", status::Report::of(&client, ring).await)?;
        }
        Err(error) => archive.lacks("status.json and leases.json", &error),
    }
    archive.add_json("doctor.json", doctor::examine(&tool, None, &[]).await)?;
    replicas::add(&mut archive, &client, &namespace, &members).await?;

    let report = Report { file: path.display().to_string(), problems: archive.finish()? };
    tool.output.show(&report, |Report { file, problems }| {
        let wrote = styled(GOOD, format!("Wrote {file}. It names namespaces and sessions."));
        format!("{wrote}\n{}", problem_list(problems).unwrap_or_default())
    })?;
    Ok(Outcome::fine_if(report.problems.is_empty()))
}

/// The ring's Leases as plain JSON. Decoding them would fail on a damaged Lease, which a bug report needs most.
async fn leases(client: &Client, ring: &RingStatus) -> anyhow::Result<Value> {
    let label = format!("dogwatch.dev/ring={}", ring.ring);
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", ring.namespace);
    let request = kube::core::Request::new(path).list(&kube::api::ListParams::default().labels(&label))?;
    Ok(client.request(request).await?)
}
