//! `dogwatch run`: one replica.

use dogwatch::Ring;
use tracing::{error, info, warn};

use crate::cli::flags::{ReplicaFlags, typos};
use crate::cli::open_files;
use crate::cli::outcome::Outcome;
use crate::operator::SessionKind;
use crate::operator::policy::pause::PauseSwitch;
use crate::telemetry;

pub async fn run(mut flags: ReplicaFlags) -> anyhow::Result<Outcome> {
    // Whatever can be refused is tried before the first log line, so that the refusal is the only output.
    let unknown_variables = typos::check_environment()?;
    let (common, operators) = (flags.operator.common.parse()?, flags.operator.operators()?);
    flags.scope.inherit(&flags.operator)?;
    let config = flags.cluster.config().await?;
    let lease_namespace =
        flags.member.lease_namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
    let ring = Ring::new(flags.ring_settings(), config)?;
    let addr = ring.serve_admin().map_err(|error| flags.member.blame(error))?;

    let _telemetry = telemetry::Telemetry::install(&flags.telemetry, &flags.member.name())?;
    for variable in unknown_variables {
        warn!(variable, "this variable is unknown, and has no effect");
    }
    let rights = operators.rights(SessionKind::ALL);
    operators.register(
        &ring,
        common,
        PauseSwitch::new(&ring.client(), &lease_namespace, &flags.member.ring),
    )?;
    open_files::warn_if_short(open_files::raise_limit(), flags.scope.namespaces.len(), &rights);
    info!(%addr, "admin server listening");

    // From here on a failure is a log line, in the log's format.
    let outcome = ring.run().await.inspect_err(|error| error!(%error, "replica failed"));
    Ok(Outcome::fine_if(outcome.is_ok()))
}
