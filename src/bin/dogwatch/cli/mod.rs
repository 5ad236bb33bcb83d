//! The command line: one module for each subcommand, and what they share.

mod admin_port;
mod arguments;
mod cluster;
mod demo;
mod doctor;
mod drain;
mod explain;
mod health;
mod locate;
mod names;
mod open_files;
mod output;
mod plan;
mod run;
mod scope;
mod status;

use std::{
    io::{ErrorKind, Write},
    process::ExitCode,
};

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};

use crate::operator;
use output::{BAD, plain, styled};

/// Runs notebook sessions on Kubernetes with replicas that take over from one another when a watch fails.
#[derive(Debug, Parser)]
#[command(name = "dogwatch", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run one replica
    Run(Box<run::Args>),
    /// Show a ring's replicas, shards, faults and last moves
    Status(status::Args),
    /// Say who serves a namespace, and why a session is stopped or when it will be
    Explain(Box<explain::Args>),
    /// Move a replica's shards to the others
    Drain(drain::Args),
    /// Look for missing rights, CRDs and settings, and say how to fix each
    Doctor(Box<doctor::Args>),
    /// Show what taking over from another operator would change; writes nothing
    Plan(Box<plan::Args>),
    /// Print the CustomResourceDefinitions
    Crds {
        /// Print only those of these kinds
        #[arg(long, value_name = "KIND", value_delimiter = ',', ignore_case = true)]
        #[arg(default_values = ["notebook", "jupyterserver"])]
        kinds: Vec<operator::Kind>,
    },
    /// Watch two takeovers and a hanging webhook on a throw-away local control plane
    Demo(demo::Args),
    /// Print a script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

/// What a command that ran to its end found. It has already said why.
enum Verdict {
    Fine,
    SomethingWrong,
}

impl Verdict {
    fn fine_if(fine: bool) -> Self {
        if fine { Self::Fine } else { Self::SomethingWrong }
    }
}

pub fn main() -> ExitCode {
    let Cli { command } = arguments::parse();
    // reqwest has no default of its own. An error only means that one is installed already.
    #[allow(deprecated, reason = "ring is the provider that kube is built with")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let outcome = tokio::runtime::Runtime::new().context("cannot start threads").and_then(|runtime| {
        let outcome = runtime.block_on(command.run());
        // Dropping the runtime would wait for a reconcile that has blocked its thread.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(Verdict::Fine) => ExitCode::SUCCESS,
        Ok(Verdict::SomethingWrong) => ExitCode::FAILURE,
        Err(error) => {
            if error.downcast_ref::<std::io::Error>().is_none_or(|it| it.kind() != ErrorKind::BrokenPipe) {
                complain(&describe(&error));
            }
            ExitCode::FAILURE
        }
    }
}

impl Command {
    async fn run(self) -> anyhow::Result<Verdict> {
        match self {
            Self::Run(args) => run::run(*args).await,
            Self::Status(args) => status::run(args).await,
            Self::Explain(args) => explain::run(*args).await,
            Self::Drain(args) => drain::run(args).await,
            Self::Doctor(args) => doctor::run(*args).await,
            Self::Plan(args) => plan::run(*args).await,
            Self::Crds { kinds } => output::print(&operator::crds(&kinds)).map(|()| Verdict::Fine),
            Self::Demo(args) => demo::run(args).await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "dogwatch", &mut script);
                output::print(&String::from_utf8_lossy(&script)).map(|()| Verdict::Fine)
            }
        }
    }
}

fn complain(message: &str) {
    let _ = writeln!(anstream::stderr(), "{} {}", styled(BAD.bold(), "error:"), plain(message));
}

/// An error and its causes on one line, without the repeats and the struct dumps of kube's messages.
fn describe(error: &anyhow::Error) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in error.chain() {
        let text = match cause.downcast_ref::<kube::Error>() {
            Some(kube::Error::Api(status)) => {
                parts.push(format!("{} (HTTP {})", status.message, status.code));
                break;
            }
            Some(kube::Error::Service(_) | kube::Error::HyperError(_)) => {
                parts.push(format!("no answer from the API server: {}", error.root_cause()));
                break;
            }
            _ => cause.to_string(),
        };
        if !parts.iter().any(|earlier| earlier.contains(&text)) {
            parts.push(text);
        }
    }
    parts.join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn each_flag_of_run_has_a_variable_of_the_same_name() {
        let command = Cli::command();
        for flag in command.find_subcommand("run").unwrap().get_arguments().filter(|it| !it.is_hide_set()) {
            let expected = format!("DOGWATCH_{}", flag.get_long().unwrap().to_uppercase().replace('-', "_"));
            assert_eq!(flag.get_env(), Some(expected.as_ref()));
        }
    }
}
