//! `dogwatch wrap`: one replica, around an operator that knows nothing of it.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::{Context, ensure};
use dogwatch::wrap::{ACCOUNT_DIR, PodAccount, Probes, SERVICE_NAMES, WrapOptions, Wrapper};
use sha2::{Digest, Sha256};
use tracing::{error, info, warn};

use crate::cli::flags::{WrapFlags, account_in, names_kopf, typos};
use crate::cli::open_files;
use crate::cli::outcome::{Outcome, complain};
use crate::telemetry::Telemetry;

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
    ensure!(flags.service_ports.is_empty() || !flags.pod_ips.is_empty(), "--service-ports needs --pod-ips");
    let account = flags.service_account_dir.as_ref().map(|dir| PodAccount {
        dir: dir.clone(),
        has_token: flags.account_token,
        is_for_kopf: names_kopf(&command),
        keeps_kubeconfig: flags.second_cluster,
    });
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

    let config = upstream(&flags).await?;
    let command_digest = digest(&command);
    let mut words = raise_own_limit()?.into_iter().chain(command);
    let options = WrapOptions {
        program: words.next().unwrap_or_default(),
        arguments: words.collect(),
        command_digest,
        has_default_ring: flags.has_default_ring.0,
        grace_period: flags.grace_period,
        hang_timeout: flags.hang_timeout,
        runs_on_standbys: flags.webhooks,
        has_cold_standbys: flags.cold_standbys,
        probes: Probes {
            startup: flags.startup_probe,
            liveness: flags.liveness_probe,
            readiness: flags.readiness_probe,
        },
        revision: flags.revision.unwrap_or_default(),
        service_ports: flags.service_ports.into_iter().map(u16::from).collect(),
        pod_ips: flags.pod_ips,
        pod_uid: flags.pod_uid,
        election_lease: flags.election_lease,
        account,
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

/// Replicas of one operator may differ in flags, ports and addresses, so those are left out. The rest may hold a
/// password, so too little of its digest is kept to test guesses against.
fn digest(command: &[OsString]) -> String {
    let words = command.iter().map(|word| word.as_encoded_bytes());
    let names = words.filter(|word| !word.starts_with(b"-") && word.iter().any(u8::is_ascii_alphabetic));
    let digest = Sha256::digest(names.collect::<Vec<_>>().join(&0));
    dogwatch::objects::names::hex(digest.into_iter().take(2))
}

/// The cluster of the ring, to which all that the operator sends to `wrap` goes.
async fn upstream(flags: &WrapFlags) -> anyhow::Result<kube::Config> {
    let Some(dir) = &flags.service_account_dir else { return flags.cluster.config().await };
    let mut config = if flags.cluster.is_named() {
        flags.cluster.config().await?
    } else {
        // Clients that use the pod's account never read a kubeconfig, so an operator with both may be working on
        // two clusters. Under `wrap` both kinds of client would reach the same one.
        let has_kubeconfig = std::env::var_os("KUBECONFIG").is_some_and(|it| !it.is_empty())
            || std::env::home_dir().is_some_and(|home| home.join(".kube/config").exists());
        ensure!(
            !has_kubeconfig || flags.second_cluster,
            "the operator has a kubeconfig (KUBECONFIG or ~/.kube/config) beside the pod's service account, and they \
             may be for two clusters; if it uses only the kubeconfig, pass that with --kubeconfig; if it uses the \
             account too, pass --second-cluster"
        );
        account_in(dir).context("cannot use the pod's service account")?
    };
    // In this container the API server's names may lead to `wrap` itself. The kubelet also gives its address.
    let name = config.cluster_url.host().filter(|host| SERVICE_NAMES.contains(host)).map(str::to_owned);
    let address = std::env::var("KUBERNETES_PORT").ok();
    if let Some((name, address)) = name.zip(address.as_deref().and_then(|it| it.strip_prefix("tcp://"))) {
        config.cluster_url = format!("https://{address}").parse().context("cannot use KUBERNETES_PORT")?;
        config.tls_server_name.get_or_insert(name);
    }
    Ok(config)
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
