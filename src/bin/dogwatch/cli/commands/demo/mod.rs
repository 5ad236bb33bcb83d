//! `dogwatch demo`: three takeovers and a hanging webhook, on a real, throw-away control plane.

mod cluster;
mod takeover;
mod timeline;
mod webhook;

use dogwatch::inspect::RingStatus;
use dogwatch::testbed::Fault;
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::outcome::Outcome;
use crate::cli::output::{BOLD, DIM, GOOD, list, plain, print, styled};
use crate::cli::ring_state;
use crate::cli::table::Table;
use cluster::{Cluster, LEASE_PERIOD};
use timeline::seconds;

/// What goes wrong, for the first replica and then for the second.
const FAULTS: [(Fault, &str, &str); 2] = [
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

pub async fn run(args: Args) -> anyhow::Result<Outcome> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut stopped = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    // Dropping the cluster, finished or not, ends its processes and removes its files.
    let cluster = tokio::select! {
        cluster = run_faults() => cluster?,
        () = stopped() => anyhow::bail!("interrupted"),
    };
    if args.keep {
        print(&invitation(&cluster)?)?;
        stopped().await;
    }
    Ok(Outcome::Fine)
}

async fn run_faults() -> anyhow::Result<Cluster> {
    let mut cluster = Cluster::set_up().await?;
    print(&shard_table(&cluster, &cluster.status().await?))?;

    let mut times = Vec::new();
    for (number, ((fault, what, remark), victim)) in (1..).zip(FAULTS.into_iter().zip(&cluster.replicas)) {
        let title = styled(BOLD, format!("{number}. {}'s watches {what}.", victim.name));
        print(&format!("\n{title} {remark}\n\n"))?;
        times.push(takeover::measure(&cluster, victim, Some(fault), number).await?);
    }

    print(&shard_table(&cluster, &cluster.status().await?))?;
    print("\nBoth faults are lifted. A restart spares alpha and bravo half a minute of proof.\n")?;
    cluster.repair(FAULTS.len()).await?;
    print(&shard_table(&cluster, &cluster.status().await?))?;

    let title = styled(BOLD, "3. alpha is killed.");
    print(&format!("\n{title} It has no time to hand anything over.\n\n"))?;
    times.push(takeover::measure(&cluster, &cluster.replicas[0], None, 3).await?);
    cluster.repair(1).await?;

    let title = styled(BOLD, "4. A policy webhook hangs.");
    let hang = webhook::HANG.as_secs();
    print(&format!(
        "\n{title} Every write waits {hang} s, for every replica, and so does every Lease renewal.\n\n"
    ))?;
    let wait = seconds(webhook::measure(&cluster).await?);

    let times: Vec<_> = times.into_iter().map(seconds).collect();
    let verdict =
        format!("Takeovers took {}; the lease period is {} s.", times.join(", "), LEASE_PERIOD.as_secs());
    print(&format!("\n{}\n", styled(GOOD.bold(), verdict)))?;
    let verdict = format!("Behind the webhook, every Notebook was served within {wait}.");
    print(&format!("{}\n", styled(GOOD.bold(), verdict)))?;
    Ok(cluster)
}

fn shard_table(cluster: &Cluster, ring: &RingStatus) -> String {
    let mut table = Table::with_header(&["REPLICA", "STATE", "NAMESPACES", "SHARDS"]);
    for member in &ring.members {
        table.row([
            plain(&member.identity),
            ring_state::member_state(member),
            plain(cluster.namespaces_in(ring, &member.shards).len()),
            if member.shards.is_empty() { styled(DIM, "-") } else { plain(list(&member.shards)) },
        ]);
    }
    table.to_string().lines().fold("\n".into(), |text, line| text + "   " + line + "\n")
}

fn invitation(cluster: &Cluster) -> anyhow::Result<String> {
    let dogwatch = shell_word(&std::env::current_exe()?.to_string_lossy());
    let kubeconfig = shell_word(&cluster.plane.kubeconfig().to_string_lossy());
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
