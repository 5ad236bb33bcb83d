//! `dogwatch inject`: manifests in, and the same out with an operator's Deployment under `wrap`.

mod accounts;
mod companions;
mod deployment;
mod documents;
mod fields;
mod launch;
mod probes;
mod related;
mod report;
mod scheduling;
mod traffic;

use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::{Args as _, Command};
use serde_json::Value;

use crate::cli::flags::variables;
use crate::cli::outcome::Outcome;
use crate::cli::output::list;
use companions::Companions;
pub use deployment::COPY_COMMAND;
use deployment::Choices;
use documents::Input;
use fields::{name_of, title};
pub use launch::PORT_NAME;
use related::Related;
use report::Report;

/// Each is compared with every Service of the input, and gets objects of its own.
const MOST_DEPLOYMENTS: usize = 100;

#[derive(Debug, Default, PartialEq, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Manifests in YAML or JSON; `-` is standard input [default: -]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,

    /// The Deployment to wrap; repeat it or use commas [default: the only one there is]
    #[arg(long = "deployment", value_name = "NAME", value_delimiter = ',')]
    deployments: Vec<String>,

    /// Add a PodMonitor and a PrometheusRule with the alerts, for the Prometheus operator
    #[arg(long)]
    pod_monitor: bool,

    /// A label by which Prometheus selects those two, such as release=prometheus; repeat it for more
    #[arg(long = "monitor-label", value_name = "KEY=VALUE", value_parser = parse_label, requires = "pod_monitor")]
    monitor_labels: Vec<(String, String)>,

    #[command(flatten)]
    choices: Choices,
}

fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("give KEY=VALUE")?;
    Ok((key.trim().into(), value.trim().into()))
}

pub fn run(args: &Args) -> anyhow::Result<Outcome> {
    let input = Input::read(&args.files)?;
    let configured = function_args(&input, args)?;
    let args = configured.as_ref().unwrap_or(args);
    let originals = choose(&input, &args.deployments)?;
    args.choices.check_command(&originals)?;
    let related = Related::find(&input, &originals)?;

    let (mut deployments, mut rings, mut reports) = (originals.clone(), Vec::new(), Vec::new());
    for deployment in &mut deployments {
        let mut report = Report::default();
        let ring = deployment::wrap(deployment, &args.choices, &related, &mut report);
        rings.push(ring.with_context(|| format!("cannot wrap {}", title(deployment)))?);
        reports.push(report);
    }
    let added = missing_companions(&input, args, &deployments, &rings)?;
    for (index, object) in &added {
        reports[*index].changed(format!("added {}", title(object)));
        if object["kind"] == related::BUDGET {
            reports[*index]
                .warn("if the cluster has a PodDisruptionBudget for its pods already, delete one of the two");
        }
    }
    reports.iter().zip(&originals).for_each(|(report, deployment)| report.print(name_of(deployment)));

    let mut pairs = originals.iter().zip(deployments).peekable();
    let replace = |object: &mut Value| {
        pairs.next_if(|(original, _)| *original == object).is_some_and(|(original, wrapped)| {
            *object = wrapped;
            object != original
        })
    };
    // Not through `print`, which would take escape sequences out of users' text.
    let stdout = BufWriter::new(std::io::stdout().lock());
    input.write(stdout, replace, added.into_iter().map(|(_, object)| object).collect())?;
    Ok(Outcome::Fine)
}

/// Each object comes with the index of its Deployment. What the input has already is left as it is.
fn missing_companions(
    input: &Input,
    args: &Args,
    deployments: &[Value],
    rings: &[String],
) -> anyhow::Result<Vec<(usize, Value)>> {
    let budgets = related::selecting(input, related::BUDGET, deployments)?;
    let policies = related::selecting(input, related::POLICY, deployments)?;
    let mut added = Vec::new();
    for (index, (deployment, ring)) in deployments.iter().zip(rings).enumerate() {
        let companions = Companions { ring, deployment };
        let mut objects = Vec::from(companions.rights(&related::account(input, deployment)?));
        // The API server refuses to evict a pod that two budgets select.
        if !budgets.iter().any(|it| related::selects(it, deployment)) {
            objects.push(companions.budget());
        }
        objects.extend(companions.network_policy(&policies));
        if args.pod_monitor {
            objects.extend(companions.monitoring(&args.monitor_labels)?);
        }
        for object in objects {
            if added.iter().all(|(_, earlier)| !is_same(earlier, &object)) {
                added.push((index, object));
            }
        }
    }
    let present = input.find(&companions::KINDS, |old| added.iter().any(|(_, new)| is_same(old, new)))?;
    added.retain(|(_, new)| present.iter().all(|old| !is_same(old, new)));
    Ok(added)
}

/// A function that Kustomize runs in a container gets no command line, so its flags are in the input.
fn function_args(input: &Input, given: &Args) -> anyhow::Result<Option<Args>> {
    let Some(words) = input.function_arguments()? else { return Ok(None) };
    ensure!(
        *given == Args { files: given.files.clone(), ..Args::default() },
        "give flags either in the function's `args` or on the command line, not in both"
    );
    let command = Args::augment_args(Command::new("inject").no_binary_name(true));
    let args: Args = variables::parse_words(command, &words).context("cannot use the function's `args`")?;
    ensure!(args.files.is_empty(), "the function's `args` can only be flags");
    Ok(Some(args))
}

pub fn copy_program(to: &Path, hosts: Option<&Path>) -> anyhow::Result<Outcome> {
    hosts.map(accounts::write_hosts).transpose()?;
    std::fs::copy(std::env::current_exe()?, to)
        .with_context(|| format!("cannot copy dogwatch to {}", to.display()))?;
    Ok(Outcome::Fine)
}

fn is_same(one: &Value, other: &Value) -> bool {
    one["kind"] == other["kind"]
        && ["name", "namespace"].iter().all(|it| one["metadata"][it] == other["metadata"][it])
}

/// Wrapping something that is no operator would leave one of its replicas running, so nothing is guessed.
fn choose(input: &Input, named: &[String]) -> anyhow::Result<Vec<Value>> {
    let named: Vec<_> = named.iter().map(|name| name.trim()).collect();
    let (mut count, mut names) = (0, Vec::new());
    let mut chosen = input.find(&["Deployment"], |it| {
        if it["apiVersion"] != "apps/v1" {
            return false;
        }
        count += 1;
        names.extend((count <= MOST_DEPLOYMENTS).then(|| format!("{:.253}", name_of(it))));
        if named.is_empty() { count == 1 || deployment::is_wrapped(it) } else { named.contains(&name_of(it)) }
    })?;
    ensure!(count > 0, "the input has no Deployment of apps/v1");
    let names = list(names);
    if let Some(missing) = named.iter().find(|name| chosen.iter().all(|it| name_of(it) != **name)) {
        bail!("the input has no Deployment {missing}, only {names}");
    }
    chosen.retain(|it| !named.is_empty() || count == 1 || deployment::is_wrapped(it));
    ensure!(
        !chosen.is_empty(),
        "the input has several Deployments ({names}); name the operator's with --deployment"
    );
    ensure!(
        chosen.len() <= MOST_DEPLOYMENTS,
        "at most {MOST_DEPLOYMENTS} Deployments can be wrapped at once"
    );
    Ok(chosen)
}
