//! `dogwatch wrap`: one replica, around an operator that knows nothing of it.

use std::{
    ffi::{OsStr, OsString},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
};

use anyhow::ensure;
use dogwatch::wrap::{ACCOUNT_DIR, WrapOptions, Wrapper};
use tracing::{error, info, warn};

use crate::{
    cli::{
        flags::{WrapFlags, typos},
        open_files,
        outcome::{Outcome, complain},
    },
    telemetry::Telemetry,
};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The operator, with its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,

    #[command(flatten)]
    flags: WrapFlags,
}

pub const EXEC_COMMAND: &str = "wrap-exec";

#[derive(Debug, clap::Args)]
pub struct ExecArgs {
    open_files: u64,
    program: OsString,
    arguments: Vec<OsString>,
}

pub async fn run(Args { command, flags }: Args) -> anyhow::Result<Outcome> {
    // Whatever can be refused is tried before the first log line, so that the refusal is the only output.
    let unknown_variables = typos::check_environment()?;
    flags.check(&command)?;
    let has_account_token = flags.has_account_token(&command);
    let program = command.first().cloned().unwrap_or_default();
    // On a standby, it would otherwise come out only at the takeover.
    if let Err((code, problem)) = check_program(&program) {
        complain(&format!("cannot run {program:?}: {problem}"));
        return Ok(Outcome::Code(code));
    }
    let has_real_token = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
        && Path::new(ACCOUNT_DIR).join("token").exists();
    ensure!(
        flags.service_account_dir.as_ref().map_or(!has_real_token, |dir| dir != Path::new(ACCOUNT_DIR)),
        "with the pod's real token in {ACCOUNT_DIR}, the operator could go past dogwatch; `dogwatch inject` \
         mounts it elsewhere"
    );

    let config = flags.cluster.config_with_account(flags.service_account_dir.as_deref()).await?;
    let mut words = raise_own_limit()?.into_iter().chain(command);
    let options = WrapOptions {
        program: words.next().unwrap_or_default(),
        arguments: words.collect(),
        grace_period: flags.grace_period,
        hang_timeout: flags.hang_timeout,
        runs_on_standbys: flags.webhooks,
        election_lease: flags.election_lease,
        account_dir: flags.service_account_dir.map(|_| ACCOUNT_DIR.into()),
        has_account_token,
    };
    let wrapper =
        Wrapper::new(flags.member.settings(), config, options).map_err(|it| flags.member.blame(it))?;
    let _telemetry = Telemetry::install(&flags.telemetry, &flags.member.name())?;
    for variable in unknown_variables {
        warn!(variable, "this variable is unknown, and has no effect");
    }
    info!(addr = %wrapper.admin_addr(), "admin server listening");

    // From here on a failure is a log line, in the log's format.
    let outcome = wrapper.run().await.inspect_err(|error| error!(%error, "replica failed"));
    Ok(outcome.map_or(Outcome::SomethingWrong, Outcome::Code))
}

/// Each of the operator's connections takes a file here too, so `wrap` raises its limit. The operator must not
/// inherit that: `select` fails on high descriptors, and some programs close every possible one when they fork.
/// Returns the words that go before the operator's command, to start it through [`exec`].
fn raise_own_limit() -> std::io::Result<Vec<OsString>> {
    let (original, raised) = (open_files::limit(), open_files::raise_limit());
    let Some(original) = original.filter(|_| original != raised) else { return Ok(Vec::new()) };
    // Linux's link still works after an upgrade has replaced the program's file.
    let own = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    Ok(vec![own.into(), EXEC_COMMAND.into(), "--".into(), original.to_string().into()])
}

/// Returns only if the operator cannot be started.
pub fn exec(ExecArgs { open_files, program, arguments }: ExecArgs) -> anyhow::Result<Outcome> {
    open_files::set_limit(Some(open_files))?;
    let error = std::process::Command::new(&program).args(arguments).exec();
    complain(&format!("cannot run {program:?}: {error}"));
    Ok(Outcome::Code(126))
}

/// Fails with the exit code of a shell.
fn check_program(program: &OsStr) -> Result<(), (u8, &'static str)> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    let places = match program.as_encoded_bytes().contains(&b'/') {
        true => vec![program.into()],
        false => std::env::split_paths(&path).map(|dir| dir.join(program)).collect(),
    };
    let found: Vec<_> =
        places.iter().filter_map(|place| place.metadata().ok()).filter(|it| it.is_file()).collect();
    match found.iter().any(|file| file.permissions().mode() & 0o111 != 0) {
        true => Ok(()),
        false if !found.is_empty() => Err((126, "it is not executable")),
        false if program.as_encoded_bytes().contains(&b' ') => {
            Err((127, "there is no such program; give each word apart"))
        }
        false => Err((127, "there is no such program")),
    }
}
