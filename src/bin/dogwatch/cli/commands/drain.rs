//! `dogwatch drain`: move a replica's shards away, or let it take shards again.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use dogwatch::inspect::{self, Member, RingStatus};
use kube::Client;
use tokio::time::Instant;

use crate::cli::flags::{ToolFlags, status_of};
use crate::cli::outcome::Outcome;
use crate::cli::output::{GOOD, list, plain, short, styled};
use crate::cli::ring_state;
use crate::operator::text::values;

const POLL_PERIOD: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The replica, as `dogwatch status` names it
    identity: String,

    /// Let the replica take shards again
    #[arg(long)]
    undo: bool,

    /// How long to wait for the shards to move; 0s does not wait
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = values::duration)]
    timeout: Duration,

    #[command(flatten)]
    tool: ToolFlags,
}

#[derive(serde::Serialize)]
struct Report {
    identity: String,
    draining: bool,
    moved: Vec<Moved>,
}

#[derive(serde::Serialize)]
struct Moved {
    shard: u16,
    to: String,
}

pub async fn run(args: Args) -> anyhow::Result<Outcome> {
    let (client, ring) = args.tool.connect().await?;
    let identity = &args.identity;
    let Some(member) = ring.members.iter().find(|member| member.identity == *identity) else {
        let known = list(ring.members.iter().map(|member| &member.identity));
        bail!(
            "the ring has no replica `{identity}`; it has {}",
            if known.is_empty() { "none" } else { &known }
        );
    };
    let could_take_over = |it: &Member| it.identity != *identity && it.live && it.eligible && !it.draining;
    ensure!(
        args.undo || member.shards.is_empty() || ring.members.iter().any(could_take_over),
        "no other replica could take the shards of `{identity}`; nothing was changed"
    );

    inspect::set_draining(&client, &ring.namespace, &ring.ring, identity, !args.undo)
        .await
        .with_context(|| format!("cannot mark the Lease of `{identity}`"))?;
    let moved = match args.undo || args.timeout.is_zero() {
        true => Vec::new(),
        false => wait_until_empty(&client, &ring, member, args.timeout).await?,
    };

    let report = Report { identity: identity.clone(), draining: !args.undo, moved };
    args.tool.output.show(&report, |report| render(report, !args.timeout.is_zero()))?;
    Ok(Outcome::Fine)
}

/// Waits until others serve what the replica held: a shard that is only released has not moved yet.
async fn wait_until_empty(
    client: &Client,
    ring: &RingStatus,
    member: &Member,
    timeout: Duration,
) -> anyhow::Result<Vec<Moved>> {
    let started = Instant::now();
    let identity = member.identity.as_str();
    loop {
        let now = status_of(client, &ring.namespace, &ring.ring).await?;
        let (mut moved, mut left) = (Vec::new(), Vec::new());
        for shard in ring_state::in_scope(&now) {
            match (ring_state::live_holder(shard), member.shards.contains(&shard.index)) {
                (Some(holder), _) if holder == identity => left.push(shard.index),
                (Some(holder), true) => moved.push(Moved { shard: shard.index, to: holder.into() }),
                (None, true) => left.push(shard.index),
                (_, false) => {}
            }
        }
        if left.is_empty() {
            return Ok(moved);
        }
        ensure!(
            started.elapsed() < timeout,
            "{} did not move within {}; `{identity}` is still draining, and `dogwatch status` shows the others",
            ring_state::shard_list(&left),
            short(timeout)
        );
        tokio::time::sleep(POLL_PERIOD).await;
    }
}

fn render(Report { identity, draining, moved }: &Report, waited: bool) -> String {
    let moves = moved.iter().map(|it| format!("shard {} moved to {}\n", it.shard, plain(&it.to)));
    let outcome = match (draining, waited) {
        (false, _) => "takes shards again",
        (true, true) => "is drained; --undo lets it take shards again",
        (true, false) => "is draining; --undo lets it take shards again",
    };
    format!("{}{} {outcome}\n", moves.collect::<String>(), styled(GOOD, identity))
}
