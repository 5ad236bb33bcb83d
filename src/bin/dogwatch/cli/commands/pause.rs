//! `dogwatch pause` and `resume`: hold back all stopping and deleting of sessions, or let it go on.

use anyhow::Context;

use crate::cli::flags::ToolFlags;
use crate::cli::outcome::Outcome;
use crate::cli::output::{GOOD, WARN, styled};
use crate::operator::policy::pause::{Pause, PauseSwitch};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Why, for `dogwatch status` to show
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    #[command(flatten)]
    tool: ToolFlags,
}

#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    stops_paused: Option<Pause>,
    /// Always empty. Every tool's JSON has the field, so that a script can treat them alike.
    problems: [String; 0],
}

pub async fn pause(args: Args) -> anyhow::Result<Outcome> {
    let (client, ring) = args.tool.connect().await?;
    let switch = PauseSwitch::new(&client, &ring.namespace, &ring.ring);
    switch.pause(args.reason).await.context("cannot pause stops")?;
    report(&args.tool, &switch).await
}

pub async fn resume(tool: ToolFlags) -> anyhow::Result<Outcome> {
    let (client, ring) = tool.connect().await?;
    let switch = PauseSwitch::new(&client, &ring.namespace, &ring.ring);
    switch.resume().await.context("cannot resume stops")?;
    report(&tool, &switch).await
}

async fn report(tool: &ToolFlags, switch: &PauseSwitch) -> anyhow::Result<Outcome> {
    let stops_paused = switch.read().await.context("cannot read the pause back")?;
    let report = Report { stops_paused, problems: [] };
    tool.output.show(&report, |report| {
        let state = match &report.stops_paused {
            Some(pause) => styled(WARN, format!("All stops are {pause}")),
            None => styled(GOOD, "Stops are not paused: sessions that are overdue go at their next check"),
        };
        format!("{state}\n")
    })?;
    Ok(Outcome::Fine)
}
