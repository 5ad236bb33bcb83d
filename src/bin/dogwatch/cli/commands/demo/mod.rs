//! `dogwatch demo`: two takeovers and a hanging webhook, on a real, throw-away control plane.

mod stage;
mod story;
mod takeover;
mod webhook;

use std::time::Duration;

use dogwatch::{inspect::RingStatus, testbed::Fault};
use tokio::signal::unix::{SignalKind, signal};

use super::{
    Verdict, health,
    output::{BOLD, DIM, GOOD, Table, list, plain, print, styled},
};
use stage::Stage;
use story::seconds;

/// The default lease period, within which every takeover is promised.
const LEASE_PERIOD: Duration = Duration::from_secs(15);

/// What goes wrong, for the first replica and then for the second.
const ACTS: [(Fault, &str, &str); 2] = [
    (
        Fault::Forbidden,
        "are forbidden",
        "Its Lease calls still work, so leader election would never replace it.",
    ),
    (Fault::Silence, "freeze", "No error comes: the connections stay open and say nothing."),
];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Stay up afterwards, and print a kubeconfig to play with
    #[arg(long)]
    keep: bool,
}

pub async fn run(args: Args) -> anyhow::Result<Verdict> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut stopped = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    // Dropping the stage, finished or not, ends its processes and removes its files.
    let stage = tokio::select! {
        stage = play() => stage?,
        () = stopped() => anyhow::bail!("interrupted"),
    };
    if args.keep {
        print(&invitation(&stage)?)?;
        stopped().await;
    }
    Ok(Verdict::Fine)
}

async fn play() -> anyhow::Result<Stage> {
    let mut stage = Stage::set_up().await?;
    print(&shard_table(&stage, &stage.status().await?))?;

    let mut times = Vec::new();
    for (number, ((fault, what, remark), victim)) in (1..).zip(ACTS.into_iter().zip(&stage.replicas)) {
        let title = styled(BOLD, format!("{number}. {}'s watches {what}.", victim.name));
        print(&format!("\n{title} {remark}\n\n"))?;
        times.push(takeover::measure(&stage, victim, fault, number).await?);
    }

    print(&shard_table(&stage, &stage.status().await?))?;
    print("\nBoth faults are lifted. A restart spares alpha and bravo half a minute of proof.\n")?;
    stage.repair(ACTS.len()).await?;
    print(&shard_table(&stage, &stage.status().await?))?;

    let title = styled(BOLD, "3. A policy webhook hangs.");
    let hang = webhook::HANG.as_secs();
    print(&format!(
        "\n{title} Every write waits {hang} s, for every replica, and so does every Lease renewal.\n\n"
    ))?;
    let wait = seconds(webhook::measure(&stage).await?);

    let times: Vec<_> = times.into_iter().map(seconds).collect();
    let verdict =
        format!("Takeovers took {}; the lease period is {} s.", times.join(" and "), LEASE_PERIOD.as_secs());
    print(&format!("\n{}\n", styled(GOOD.bold(), verdict)))?;
    let verdict = format!("Behind the webhook, every Notebook was served within {wait}.");
    print(&format!("{}\n", styled(GOOD.bold(), verdict)))?;
    Ok(stage)
}

fn shard_table(stage: &Stage, ring: &RingStatus) -> String {
    let mut table = Table::with_header(&["REPLICA", "STATE", "NAMESPACES", "SHARDS"]);
    for member in &ring.members {
        table.row([
            plain(&member.identity),
            health::member_state(member),
            plain(stage.namespaces_in(ring, &member.shards).len()),
            if member.shards.is_empty() { styled(DIM, "-") } else { plain(list(&member.shards)) },
        ]);
    }
    table.to_string().lines().fold("\n".into(), |text, line| text + "   " + line + "\n")
}

fn invitation(stage: &Stage) -> anyhow::Result<String> {
    let dogwatch = shell_word(&std::env::current_exe()?.to_string_lossy());
    let kubeconfig = shell_word(&stage.plane.kubeconfig().to_string_lossy());
    Ok(format!(
        "\nThe webhook is gone. No kubelet runs here, so Notebooks get no pods. In another terminal:\n\n   \
         export KUBECONFIG={kubeconfig}\n   \
         {dogwatch} status --watch\n   \
         {dogwatch} explain team-01\n   \
         {dogwatch} drain charlie\n\n\
         The replicas' logs are beside the kubeconfig. Ctrl-C ends the demo and removes everything.\n"
    ))
}

/// Quotes a path for pasting into a shell, if it needs it.
fn shell_word(path: &str) -> String {
    match path.chars().all(|character| character.is_alphanumeric() || "/._-".contains(character)) {
        true => path.to_owned(),
        false => format!("'{}'", path.replace('\'', r"'\''")),
    }
}
