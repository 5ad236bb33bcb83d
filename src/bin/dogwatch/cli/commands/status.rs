//! `dogwatch status`: replicas, shards, faults and last moves, from the Leases; and a predecessor that runs.

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Context;
use dogwatch::inspect::RingStatus;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::Client;

use crate::cli::discovery::ensure_may_list;
use crate::cli::flags::{NamespaceScope, ToolFlags, status_of};
use crate::cli::outcome::{Outcome, complain, describe};
use crate::cli::output::{
    BAD, DIM, Format, GOOD, WARN, ago, count, list, or_dash, plain, print, problem_list, short, styled,
};
use crate::cli::ring_state;
use crate::cli::table::Table;
use crate::operator::SessionKind;
use crate::operator::policy::pause::{Pause, PauseSwitch};

const WATCH_PERIOD: Duration = Duration::from_secs(1);
/// A cluster's Deployments are too many to list every second.
const PREDECESSOR_PERIOD: Duration = Duration::from_secs(30);
const REVIEWS_AT_ONCE: usize = 16;
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[J";

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Keep running and show each change
    #[arg(short, long)]
    watch: bool,

    #[command(flatten)]
    tool: ToolFlags,
}

#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    #[serde(flatten)]
    ring: RingStatus,
    stops_paused: Option<Pause>,
    problems: Vec<String>,
}

impl Report {
    pub async fn of(client: &Client, ring: RingStatus) -> anyhow::Result<Self> {
        let stops_paused = PauseSwitch::new(client, &ring.namespace, &ring.ring).read().await;
        let stops_paused = stops_paused.context("cannot tell whether stops are paused")?;
        let problems = ring_state::problems(&ring);
        Ok(Self { ring, stops_paused, problems })
    }
}

pub async fn run(args: Args) -> anyhow::Result<Outcome> {
    let (client, ring) = args.tool.connect().await?;
    if args.watch {
        return watch(&client, &ring.namespace, &ring.ring, args.tool.output.format).await;
    }
    let mut report = Report::of(&client, ring).await?;
    report.problems.extend(predecessors(&client, &report.ring).await);
    args.tool.output.show(&report, |report| render(report, Timestamp::now()))?;
    Ok(Outcome::fine_if(report.problems.is_empty()))
}

/// An upgrade or a GitOps tool can start the old operator again. Many who may read a ring may not list
/// Deployments, and `status` must work in an outage, so a read that fails or is slow reports nothing.
async fn predecessors(client: &Client, ring: &RingStatus) -> Vec<String> {
    let kinds = SessionKind::ALL.iter().copied().filter(|kind| kind.is_served_by(ring));
    let found = tokio::time::timeout(Duration::from_secs(5), async {
        let places = where_to_look(client, &ring.namespaces).await?;
        SessionKind::predecessors(kinds, client, &ring.namespaces, &places).await.ok()
    });
    let found = found.await.ok().flatten().unwrap_or_default();
    found.iter().map(|it| format!("{}, and the two fight: {}", it.evidence, it.fix)).collect()
}

/// The whole cluster, which is the empty list. A namespace's administrator may not list that, so for such a user it
/// is those of the `served` namespaces that they may.
async fn where_to_look(client: &Client, served: &[String]) -> Option<Vec<String>> {
    let may_list = async |namespace| ensure_may_list(client, "apps", "deployments", namespace).await.is_ok();
    if may_list("").await {
        return Some(Vec::new());
    }
    let reviews = stream::iter(served).map(async |it| may_list(it).await.then(|| it.clone()));
    let allowed: Vec<_> = reviews.buffered(REVIEWS_AT_ONCE).filter_map(std::future::ready).collect().await;
    (!allowed.is_empty()).then_some(allowed)
}

/// Redraws a terminal, and prints one entry for each change to anything else. People watch a ring during an
/// outage, so a failed read is reported and tried again.
async fn watch(client: &Client, namespace: &str, ring: &str, format: Format) -> anyhow::Result<Outcome> {
    let redraw = format == Format::Text && std::io::stdout().is_terminal();
    let (mut shown, mut running, mut next_look) = (String::new(), Vec::new(), Instant::now());
    loop {
        let report = async { Report::of(client, status_of(client, namespace, ring).await?).await }.await;
        let (mut report, now) = (report.map_err(|error| describe(&error)), Timestamp::now());
        if let Ok(report) = &mut report {
            if next_look <= Instant::now() {
                (running, next_look) =
                    (predecessors(client, &report.ring).await, Instant::now() + PREDECESSOR_PERIOD);
            }
            report.problems.extend(running.clone());
        }
        let state = report.as_ref().map_or_else(String::clone, without_renewals) + &running.concat();
        if redraw {
            std::io::stdout().write_all(CLEAR_SCREEN)?;
        }
        if redraw || state != shown {
            match (report, format) {
                (Ok(report), Format::Json) => print(&(serde_json::to_string(&report)? + "\n"))?,
                (Ok(report), Format::Text) => {
                    print(&format!("{}\n{}\n", styled(DIM, format!("{now:.0}")), render(&report, now)))?;
                }
                (Err(error), _) => complain(&format!("{error}; retrying")),
            }
        }
        shown = state;
        tokio::time::sleep(WATCH_PERIOD).await;
    }
}

/// The report without the times of renewal, which change every few seconds and would each print a new entry.
fn without_renewals(report: &Report) -> String {
    let mut ring = report.ring.clone();
    ring.members.iter_mut().for_each(|member| member.renewed = None);
    format!("{ring:?} {:?}", report.stops_paused)
}

fn render(Report { ring, stops_paused, problems }: &Report, now: Timestamp) -> String {
    let mut summary = Table::default();
    summary.pair("Ring", plain(format!("{}/{}", ring.namespace, ring.ring)));
    if ring_state::is_wrapped(ring) {
        let watched: BTreeSet<_> = ring_state::operator_watches(ring).map(|it| &it.resource).collect();
        summary.pair("Watches", or_dash((!watched.is_empty()).then(|| list(watched))));
    } else {
        summary.pair("Scope", plain(NamespaceScope::of(ring)));
    }
    let verdict = match problems.len() {
        0 => styled(GOOD, format!("ok, {} served", count(ring_state::in_scope(ring).count(), "shard"))),
        many => styled(BAD, count(many, "problem")),
    };
    summary.pair("Health", verdict);
    let without_standby = ring_state::without_standby(ring);
    if !without_standby.is_empty() {
        summary.pair(
            "Standbys",
            styled(WARN, format!("none ready for {}", ring_state::shard_list(&without_standby))),
        );
    }
    if let Some(slowness) = &ring.slowness {
        summary.pair("Latency", styled(WARN, slowness));
    }
    if let Some(pause) = stops_paused {
        summary.pair("Stops", styled(WARN, pause));
    }

    let mut sections = vec![summary.to_string()];
    if !ring.members.is_empty() {
        sections.push(replicas(ring, now).to_string());
    }
    sections.push(shards(ring, now).to_string());
    sections.extend(problem_list(problems));
    sections.join("\n")
}

fn replicas(ring: &RingStatus, now: Timestamp) -> Table {
    // dogwatch does not see a wrapped operator's reconciles, so the operator's state takes their columns.
    let work = if ring_state::is_wrapped(ring) { ["OPERATOR", "FAULTS"] } else { ["FAILING", "OLDEST WAIT"] };
    let mut table =
        Table::with_header(&["REPLICA", "STATE", "NODE", "VERSION", "RENEWED", work[0], work[1], "SHARDS"]);
    for member in &ring.members {
        let wait = Some(member.oldest_wait_seconds).filter(|&it| it > 0).map(Duration::from_secs);
        let (first, second) = match &member.operator {
            Some(operator) => (plain(&operator.state), plain(operator.faults)),
            None => (plain(member.failing_objects), or_dash(wait.map(short))),
        };
        table.row([
            plain(&member.identity),
            ring_state::member_state(member),
            or_dash(member.node.as_deref()),
            plain(&member.version),
            or_dash(member.renewed.map(|time| ago(time, now))),
            first,
            second,
            plain(if member.shards.is_empty() { "-".into() } else { list(&member.shards) }),
        ]);
    }
    table
}

fn shards(ring: &RingStatus, now: Timestamp) -> Table {
    let mut table = Table::with_header(&["SHARD", "HOLDER", "STATE", "STANDBY", "MOVES", "LAST MOVE"]);
    for shard in ring_state::in_scope(ring) {
        table.row([
            plain(shard.index),
            or_dash(shard.holder.as_deref()),
            ring_state::shard_state(shard),
            or_dash(ring_state::describe_standbys(shard)),
            plain(shard.transitions),
            or_dash(shard.last_move.as_ref().map(|it| ring_state::describe_move(it, now))),
        ]);
    }
    table
}
