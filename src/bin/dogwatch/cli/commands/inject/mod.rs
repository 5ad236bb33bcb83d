//! `dogwatch inject`: manifests in, and the same out with an operator's Deployment under `wrap`.

mod deployment;
mod documents;
mod launch;
mod role;

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use crate::cli::{outcome::Outcome, output::list};
use deployment::Choices;
pub use deployment::{COPY_COMMAND, PORT_NAME};
use documents::Document;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Manifests in YAML or JSON; `-` is standard input [default: -]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,

    /// The Deployment to wrap; repeat it or use commas [default: the only one there is]
    #[arg(long = "deployment", value_name = "NAME", value_delimiter = ',')]
    deployments: Vec<String>,

    #[command(flatten)]
    choices: Choices,
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    let mut documents = documents::read(&args.files)?;
    let chosen = choose(&documents, &args.deployments)?;
    let mut added = Vec::new();
    for object in documents.iter_mut().flat_map(Document::objects_mut) {
        if is_deployment(object) && chosen.iter().any(|it| it == name_of(object)) {
            let name = name_of(object).to_owned();
            let ring = deployment::wrap(object, &args.choices)
                .with_context(|| format!("cannot wrap the Deployment {name}"))?;
            added.extend(role::for_ring(&ring, object));
        }
    }
    let identity =
        |it: &Value| [&it["kind"], &it["metadata"]["namespace"], &it["metadata"]["name"]].map(Value::clone);
    added
        .retain(|new| documents.iter().flat_map(Document::objects).all(|old| identity(old) != identity(new)));
    // Not through `print`, which would take escape sequences out of users' text.
    std::io::stdout().write_all(documents::write(&documents, &added)?.as_bytes())?;
    Ok(Outcome::Fine)
}

pub fn copy_program(to: &Path) -> anyhow::Result<Outcome> {
    std::fs::copy(std::env::current_exe()?, to)
        .with_context(|| format!("cannot copy dogwatch to {}", to.display()))?;
    Ok(Outcome::Fine)
}

fn is_deployment(object: &Value) -> bool {
    object["kind"] == "Deployment" && object["apiVersion"] == "apps/v1"
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// Wrapping something that is no operator would leave one of its replicas running, so nothing is guessed.
fn choose(documents: &[Document], named: &[String]) -> anyhow::Result<Vec<String>> {
    let all: Vec<_> = documents.iter().flat_map(Document::objects).filter(|it| is_deployment(it)).collect();
    ensure!(!all.is_empty(), "the input has no Deployment of apps/v1");
    let names = list(all.iter().map(|it| name_of(it)));
    let named: Vec<_> = named.iter().map(|name| name.trim().to_owned()).collect();
    if let Some(missing) = named.iter().find(|name| all.iter().all(|it| name_of(it) != *name)) {
        bail!("the input has no Deployment {missing}, only {names}");
    }
    if !named.is_empty() {
        return Ok(named);
    }
    let meant: Vec<_> = all.iter().filter(|it| all.len() == 1 || deployment::is_wrapped(it)).collect();
    ensure!(
        !meant.is_empty(),
        "the input has several Deployments ({names}); name the operator's with --deployment"
    );
    Ok(meant.into_iter().map(|it| name_of(it).to_owned()).collect())
}
