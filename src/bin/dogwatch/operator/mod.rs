//! The session operators, built on the library's public API alone.
//!
//! Each kind has a folder with the same entry points, which this module fans out to. What the
//! kinds share lives beside them: [`children`], [`edits`], [`events`], [`idle`], [`namespaces`],
//! [`restart`], [`retry`] and [`setting`].

mod args;
mod children;
mod edits;
mod events;
mod idle;
mod index;
mod jupyter_server;
mod listing;
mod metadata;
mod namespaces;
mod notebook;
mod packed;
pub mod report;
mod restart;
mod retry;
pub mod setting;
mod shared;

pub use args::{Args, Kind};
use dogwatch::Ring;
use kube::Client;
use report::{Incumbent, Plan, Right, Session};
use shared::Shared;

/// Adds the controllers of the selected kinds to `ring`. Each sleeps until its CRD is installed.
pub fn register(ring: &Ring, args: &Args) -> anyhow::Result<()> {
    let shared = Shared::new(ring, args.common()?)?;
    if args.serves(Kind::Notebook) {
        notebook::register(ring, &shared, args.notebook.resolve()?)?;
    }
    if args.serves(Kind::JupyterServer) {
        jupyter_server::register(ring, &shared, args.jupyter_server.resolve()?)?;
    }
    Ok(())
}

/// What taking over `namespaces`, or the cluster if none is named, would do. Only reads.
pub async fn plan(client: &Client, args: &Args, namespaces: &[String]) -> anyhow::Result<Plan> {
    let (common, mut sessions) = (args.common()?, Vec::new());
    if args.serves(Kind::Notebook) {
        sessions.extend(notebook::plan(client, &common, &args.notebook.resolve()?, namespaces).await?);
    }
    if args.serves(Kind::JupyterServer) {
        sessions.extend(
            jupyter_server::plan(client, &common, &args.jupyter_server.resolve()?, namespaces).await?,
        );
    }
    Ok(Plan { sessions })
}

/// The sessions in `namespace`, or those of them called `name`.
pub async fn explain(client: &Client, namespace: &str, name: Option<&str>) -> anyhow::Result<Vec<Session>> {
    let answers = [
        notebook::explain(client, namespace, name).await,
        jupyter_server::explain(client, namespace, name).await,
    ];
    let (mut sessions, mut failure) = (Vec::new(), None);
    for answer in answers {
        match answer {
            Ok(found) => sessions.extend(found),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    // Whoever uses one kind seldom has the right to list the other.
    failure.filter(|_| sessions.is_empty()).map_or(Ok(sessions), Err)
}

/// The controllers that dogwatch replaces and that still run. Needs to list Deployments cluster-wide.
pub async fn incumbents(client: &Client, args: &Args) -> anyhow::Result<Vec<Incumbent>> {
    let mut found = Vec::new();
    if args.serves(Kind::Notebook) {
        found.extend(notebook::incumbents(client).await?);
    }
    if args.serves(Kind::JupyterServer) {
        found.extend(jupyter_server::incumbents(client).await?);
    }
    Ok(found)
}

/// The CustomResourceDefinitions of `kinds`, as one YAML stream.
pub fn crds(kinds: &[Kind]) -> String {
    let documents = kinds.iter().map(|kind| match kind {
        Kind::Notebook => notebook::CRD,
        Kind::JupyterServer => jupyter_server::CRD,
    });
    documents.collect::<Vec<_>>().join("---\n")
}

/// What the enabled kinds and features need in the namespaces they serve.
pub fn rights(args: &Args) -> anyhow::Result<Vec<Right>> {
    let mut rights = Vec::new();
    if args.serves(Kind::Notebook) {
        rights.extend(notebook::rights(&args.notebook.resolve()?));
    }
    if args.serves(Kind::JupyterServer) {
        rights.extend(jupyter_server::rights(&args.jupyter_server.resolve()?));
    }
    rights.extend(args.selected_kinds().into_iter().map(|kind| Right {
        kind,
        group: "",
        resource: "namespaces",
        verbs: &["get"],
        purpose: "read a namespace's annotations, and see that it is being deleted",
        is_optional: true,
    }));
    Ok(rights)
}
