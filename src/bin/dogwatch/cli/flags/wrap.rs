//! The flags of `dogwatch wrap`, which `inject` reads too.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{ArgMatches, Command};
use dogwatch::settings::typed;
use dogwatch::wrap::ContainerProbe;

use super::cluster::ClusterFlags;
use super::member::MemberFlags;
use super::names;
use crate::telemetry;

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Operator")]
#[command(mut_arg("ring", |flag| {
    flag.default_value("wrap").help("The name shared by this operator's replicas, and by no other's")
}))]
#[command(mut_arg("shards", |flag| {
    flag.default_value("1").help("With more than 1, each replica's operator sees only some namespaces; not every operator can bear that")
}))]
#[command(mut_arg("standbys", |flag| {
    flag.help("How many other replicas keep proving that they could watch what the operator does, 0 to 2")
}))]
#[command(mut_arg("permit", |flag| {
    flag.help("How long a successor waits after a crash, from 2s; the operator is suspended if the API server is away for half of it [default: four fifths of the lease duration]")
}))]
// Operators tend to have 8080 themselves.
#[command(mut_arg("admin_addr", |flag| flag.default_value("0.0.0.0:8790")))]
pub struct WrapFlags {
    /// It serves webhooks and holds a leader election: run it on every replica from the start, and never suspend it
    #[arg(long, env = "DOGWATCH_WEBHOOKS", value_name = "BOOL", default_value_t = false)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub webhooks: bool,

    /// Never run it on a standby, even if it holds a leader election
    #[arg(long, env = "DOGWATCH_COLD_STANDBYS", value_name = "BOOL", default_value_t = false)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub cold_standbys: bool,

    /// Its startupProbe, as JSON
    #[arg(long, env = "DOGWATCH_STARTUP_PROBE", value_name = "PROBE")]
    pub startup_probe: Option<ContainerProbe>,

    /// Its livenessProbe, as JSON
    #[arg(long, env = "DOGWATCH_LIVENESS_PROBE", value_name = "PROBE")]
    pub liveness_probe: Option<ContainerProbe>,

    /// Its readinessProbe, as JSON
    #[arg(long, env = "DOGWATCH_READINESS_PROBE", value_name = "PROBE")]
    pub readiness_probe: Option<ContainerProbe>,

    /// Tells this version of it from others, as the pod-template-hash does. A replica is ready once its revision has run
    #[arg(long, env = "DOGWATCH_REVISION", value_name = "TEXT", value_parser = revision)]
    pub revision: Option<String>,

    /// Its ports behind a Service. Where it does not run, calls to them are passed on to the holder
    #[arg(long, env = "DOGWATCH_SERVICE_PORTS", value_name = "PORTS", value_delimiter = ',', value_parser = trimmed::<std::num::NonZeroU16>)]
    pub service_ports: Vec<std::num::NonZeroU16>,

    /// The addresses at which probes and other replicas reach it
    #[arg(long, env = "DOGWATCH_POD_IPS", value_name = "ADDRESSES", value_delimiter = ',', value_parser = trimmed::<IpAddr>)]
    pub pod_ips: Vec<IpAddr>,

    /// The uid of the pod that --identity names, which then gets an Event when the operator fails
    #[arg(long, env = "DOGWATCH_POD_UID", value_name = "UID", value_parser = trimmed::<String>)]
    pub pod_uid: Option<String>,

    /// The Lease of its own leader election, to be answered locally; controller-runtime's is found without this
    #[arg(long, env = "DOGWATCH_ELECTION_LEASE", value_name = "NAME", value_parser = names::subdomain)]
    pub election_lease: Option<String>,

    /// The pod's terminationGracePeriodSeconds. After SIGTERM the operator has all but the last 2s of it to finish
    #[arg(long, env = "DOGWATCH_GRACE_PERIOD", value_name = "DURATION", default_value = "30s")]
    #[arg(value_parser = typed::duration)]
    pub grace_period: Duration,

    /// How long it may seem to hang before it is ended. That is reported much sooner
    #[arg(long, env = "DOGWATCH_HANG_TIMEOUT", value_name = "DURATION", default_value = "5m")]
    #[arg(value_parser = typed::duration)]
    pub hang_timeout: Duration,

    /// In a pod: where the real token is mounted. The usual directory is filled from it
    #[arg(long, env = "DOGWATCH_SERVICE_ACCOUNT_DIR", value_name = "DIRECTORY")]
    pub service_account_dir: Option<PathBuf>,

    /// Whether the usual directory gets the token [default: true, but for kopf where kubernetes.default.svc is not `wrap`]
    #[arg(long, env = "DOGWATCH_ACCOUNT_TOKEN", value_name = "BOOL")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub account_token: Option<bool>,

    /// In a pod: the operator's KUBECONFIG is for another cluster. It is left as it is, and passes no gate
    #[arg(long, env = "DOGWATCH_SECOND_CLUSTER", value_name = "BOOL", default_value_t = false)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub second_cluster: bool,

    // This must come before `member`, which takes the flag out of the matches.
    #[command(flatten)]
    pub has_default_ring: HasDefaultRing,

    #[command(flatten)]
    pub member: MemberFlags,

    #[command(flatten)]
    pub telemetry: telemetry::Flags,

    #[command(flatten)]
    pub cluster: ClusterFlags,
}

/// `--ring` was not given. clap's derive cannot tell that from `--ring wrap`.
#[derive(Debug)]
pub struct HasDefaultRing(pub bool);

impl clap::FromArgMatches for HasDefaultRing {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.value_source("ring") == Some(ValueSource::DefaultValue)))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl clap::Args for HasDefaultRing {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl WrapFlags {
    pub fn check(&self, command: &[impl AsRef<OsStr>]) -> anyhow::Result<()> {
        anyhow::ensure!(
            !self.webhooks || !names_kopf(command),
            "--webhooks needs an operator that waits for a Lease; kopf would run its handlers on every replica"
        );
        anyhow::ensure!(
            !self.webhooks || self.member.shards <= Some(1),
            "--webhooks cannot go with --shards: a webhook would judge by the few namespaces that it sees"
        );
        anyhow::ensure!(
            !self.second_cluster || self.service_account_dir.is_some(),
            "--second-cluster needs --service-account-dir: outside a pod, the operator finds `wrap` by KUBECONFIG"
        );
        anyhow::ensure!(!self.webhooks || !self.cold_standbys, "--webhooks cannot go with --cold-standbys");
        Ok(self.member.settings().check()?)
    }
}

fn trimmed<T: std::str::FromStr>(text: &str) -> Result<T, T::Err> {
    text.trim().parse()
}

/// It is stored on the replica's Lease.
fn revision(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|it| it.len() <= 128).ok_or("it may have 128 bytes")
}

pub fn names_kopf(command: &[impl AsRef<OsStr>]) -> bool {
    command
        .iter()
        .any(|word| word.as_ref().to_string_lossy().split([' ', '\t', '\n', '/']).any(|part| part == "kopf"))
}
