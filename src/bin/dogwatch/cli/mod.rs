//! The command line: [`commands`] do the work, from the [`flags`] that they share.

mod commands;
mod discovery;
mod ending_pods;
mod flags;
mod open_files;
mod outcome;
mod output;
mod ring_state;
mod survey;
mod table;

use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};

use crate::operator::{self, SessionKind};
use commands::{
    bundle, demo, doctor, drain, explain, hand_back, inject, pause, plan, run, sessions, status, wrap,
};
use flags::{ReplicaFlags, ToolFlags, variables};
use outcome::{Outcome, complain, describe};

/// Runs notebook sessions, or any Kubernetes operator, with replicas that take over from one another when a watch fails.
#[derive(Debug, Parser)]
#[command(name = "dogwatch", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run one replica
    Run(Box<ReplicaFlags>),
    /// Run an operator in any language as one replica of a ring
    Wrap(Box<wrap::Args>),
    /// Print manifests with an operator's Deployment put under `wrap`
    Inject(inject::Args),
    /// Show a ring's replicas, shards, faults and last moves
    Status(status::Args),
    /// Say who serves a namespace, and why a session is stopped or when it will be
    Explain(Box<explain::Args>),
    /// List sessions with their state, idle time, next stop and requests
    Sessions(sessions::Args),
    /// Hold back all stopping and deleting of sessions, at once
    Pause(pause::Args),
    /// End a pause
    Resume(ToolFlags),
    /// Move a replica's shards to the others
    Drain(drain::Args),
    /// Look for missing rights, CRDs and settings, and say how to fix each
    Doctor(Box<doctor::Args>),
    /// Show what taking over from another operator would change; writes nothing
    Plan(Box<plan::Args>),
    /// Show or do what it takes to give the sessions back to the operator that dogwatch replaced
    HandBack(Box<hand_back::Args>),
    /// Write an archive for a bug report, with no secret in it
    Bundle(bundle::Args),
    /// Print the CustomResourceDefinitions
    Crds {
        /// Print only those of these kinds
        #[arg(long, value_name = "KIND", value_delimiter = ',', ignore_case = true)]
        #[arg(value_enum, default_values_t = SessionKind::ALL.to_vec())]
        kinds: Vec<SessionKind>,
    },
    /// Watch three takeovers and a hanging webhook on a throw-away local control plane
    Demo(demo::Args),
    /// Print a script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
    /// For `wrap`: kill its operator once it has ended
    #[command(name = dogwatch::wrap::GUARD_COMMAND, hide = true)]
    Guard { dir: Option<PathBuf> },
    /// For `wrap`: become its operator, with the limit on open files that `wrap` was started with
    #[command(name = wrap::EXEC_COMMAND, hide = true)]
    Exec(wrap::ExecArgs),
    /// For the init container of `inject`, whose image has no `cp`
    #[command(name = inject::COPY_COMMAND, hide = true)]
    Copy {
        to: PathBuf,
        /// Where to write the hosts file of the operator's container
        #[arg(long)]
        hosts: Option<PathBuf>,
    },
}

pub fn main() -> ExitCode {
    let Cli { command } = variables::parse();
    dogwatch::install_crypto();
    let mut threads = tokio::runtime::Builder::new_multi_thread();
    if matches!(command, Command::Wrap(_) | Command::Exec(_) | Command::Guard { .. }) {
        // One worker thread relays thousands of requests a second. With more, a fifth of the time goes to
        // threads waking each other.
        threads.worker_threads(1);
    }
    let runtime = threads.enable_all().on_thread_park(crate::memory::give_back).build();
    let outcome = runtime.context("cannot start threads").and_then(|runtime| {
        let outcome = runtime.block_on(command.run());
        // Dropping the runtime would wait for a reconcile that has blocked its thread.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(Outcome::Fine) => ExitCode::SUCCESS,
        Ok(Outcome::SomethingWrong) => ExitCode::FAILURE,
        Ok(Outcome::Code(code)) => code.into(),
        Err(error) => {
            if error.downcast_ref::<std::io::Error>().is_none_or(|it| it.kind() != ErrorKind::BrokenPipe) {
                complain(&describe(&error));
            }
            ExitCode::FAILURE
        }
    }
}

impl Command {
    async fn run(self) -> anyhow::Result<Outcome> {
        match self {
            Self::Run(args) => run::run(*args).await,
            Self::Wrap(args) => wrap::run(*args).await,
            Self::Inject(args) => inject::run(&args),
            Self::Guard { dir } => {
                dogwatch::wrap::guard(dir.as_deref());
                Ok(Outcome::Fine)
            }
            Self::Exec(args) => wrap::exec(args),
            Self::Copy { to, hosts } => inject::copy_program(&to, hosts.as_deref()),
            Self::Status(args) => status::run(args).await,
            Self::Explain(args) => explain::run(*args).await,
            Self::Sessions(args) => sessions::run(args).await,
            Self::Pause(args) => pause::pause(args).await,
            Self::Resume(tool) => pause::resume(tool).await,
            Self::Bundle(args) => bundle::run(args).await,
            Self::Drain(args) => drain::run(args).await,
            Self::Doctor(args) => doctor::run(*args).await,
            Self::Plan(args) => plan::run(*args).await,
            Self::HandBack(args) => hand_back::run(*args).await,
            Self::Crds { kinds } => output::print(&operator::crds(&kinds)).map(|()| Outcome::Fine),
            Self::Demo(args) => demo::run(args).await,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "dogwatch", &mut script);
                output::print(&String::from_utf8_lossy(&script)).map(|()| Outcome::Fine)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn each_flag_of_a_replica_has_a_variable_of_the_same_name() {
        let command = Cli::command();
        let flags =
            ["run", "wrap"].into_iter().flat_map(|it| command.find_subcommand(it).unwrap().get_arguments());
        for flag in flags.filter(|it| !it.is_hide_set() && !it.is_positional()) {
            let expected = format!("DOGWATCH_{}", flag.get_long().unwrap().to_uppercase().replace('-', "_"));
            assert_eq!(flag.get_env(), Some(expected.as_ref()));
        }
    }
}
