//! `dogwatch pause` and `resume`: hold back all stopping and deleting of sessions, or let it go on.

use anyhow::Context;
use dogwatch::inspect::Member;

use crate::{
    cli::{
        flags::ToolFlags,
        outcome::Outcome,
        output::{GOOD, WARN, problem_list, styled},
    },
    operator::{
        SessionKind,
        policy::pause::{Pause, PauseSwitch},
    },
};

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
    problems: Vec<String>,
}

pub async fn pause(args: Args) -> anyhow::Result<Outcome> {
    let (client, ring) = args.tool.connect().await?;
    let switch = PauseSwitch::new(&client, &ring.namespace, &ring.ring);
    switch.pause(args.reason).await.context("cannot pause stops")?;
    report(&args.tool, &switch, &ring.members).await
}

pub async fn resume(tool: ToolFlags) -> anyhow::Result<Outcome> {
    let (client, ring) = tool.connect().await?;
    let switch = PauseSwitch::new(&client, &ring.namespace, &ring.ring);
    switch.resume().await.context("cannot resume stops")?;
    report(&tool, &switch, &[]).await
}

/// One sentence for each replica on which a pause has no effect.
pub fn ignored_by(members: &[Member]) -> impl Iterator<Item = String> {
    // Releases that do not name their controllers do not know the pause either.
    let is_ours = |controller: &String| {
        SessionKind::ALL.iter().any(|kind| kind.definition().name.eq_ignore_ascii_case(controller))
    };
    let deaf = members.iter().filter(move |member| member.live && !member.controllers.iter().any(is_ours));
    deaf.map(|member| {
        format!("{} ignores the pause: it runs an older release, or another operator", member.identity)
    })
}

async fn report(tool: &ToolFlags, switch: &PauseSwitch, members: &[Member]) -> anyhow::Result<Outcome> {
    let stops_paused = switch.read().await.context("cannot read the pause back")?;
    let report = Report { stops_paused, problems: ignored_by(members).collect() };
    tool.output.show(&report, |report| {
        let state = match &report.stops_paused {
            Some(pause) => styled(WARN, format!("All stops are {pause}")),
            None => styled(GOOD, "Stops are not paused: sessions that are overdue go at their next check"),
        };
        format!("{state}\n{}", problem_list(&report.problems).unwrap_or_default())
    })?;
    Ok(Outcome::fine_if(report.problems.is_empty()))
}
