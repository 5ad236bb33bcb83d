//! `dogwatch sessions`: what runs, what is idle, and what will be stopped when.

use std::cmp::Reverse;
use std::time::Duration;

use jiff::Timestamp;
use kube::Client;

use crate::cli::flags::{ClusterFlags, RingFlags, names};
use crate::cli::outcome::Outcome;
use crate::cli::output::{BOLD, Output, WARN, count, list, or_dash, plain, problem_list, short, styled};
use crate::cli::survey::{Survey, pending, state, stop, title};
use crate::cli::table::Table;
use crate::operator::SessionKind;
use crate::operator::policy::pause::{Pause, PauseSwitch};
use crate::operator::read::requests::{Requests, is_gpu};
use crate::operator::text::report::Explanation;
use crate::operator::text::values;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The namespace to look in [default: the context's]
    #[arg(short = 'n', long, value_name = "NAMESPACE", value_parser = names::label)]
    namespace: Option<String>,

    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    /// Only these kinds [default: each one whose CRD is installed]
    #[arg(long, env = "DOGWATCH_KINDS", value_name = "KIND", value_delimiter = ',', ignore_case = true)]
    kinds: Vec<SessionKind>,

    /// Only sessions that have been idle for this long, the idlest first
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    idle_for: Option<Duration>,

    /// Only sessions that will be stopped or deleted within this time, the soonest first
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    stops_within: Option<Duration>,

    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    cluster: ClusterFlags,
}

#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    sessions: Vec<Row>,
    stops_paused: Option<Pause>,
    problems: Vec<String>,
}

#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    #[serde(flatten)]
    session: Explanation,
    age_seconds: Option<u64>,
    /// `None` unless it runs, and its activity is recorded.
    idle_seconds: Option<u64>,
}

pub async fn run(args: Args) -> anyhow::Result<Outcome> {
    let client = args.cluster.client().await?;
    let namespace = args.namespace.as_deref().unwrap_or(client.default_namespace());
    let namespace = Some(namespace).filter(|_| !args.all_namespaces);
    let (survey, now) = (Survey::take(&client, &args.kinds, namespace, None).await?, Timestamp::now());

    let mut sessions: Vec<_> = survey.sessions.into_iter().map(|session| Row::of(session, now)).collect();
    sessions.sort_by_cached_key(|row| (row.session.namespace.clone(), row.session.name.clone()));
    let mut problems = survey.unread;
    if let Some(least) = args.idle_for {
        let is_unknown = |row: &&Row| row.session.state == "running" && row.idle_seconds.is_none();
        let unknown = sessions.iter().filter(is_unknown).count();
        problems.extend((unknown > 0).then(|| {
            format!(
                "no activity is recorded for {}: culling is off, or cannot see it",
                count(unknown, "running session")
            )
        }));
        sessions.retain(|row| row.idle_seconds >= Some(least.as_secs()));
        sessions.sort_by_key(|row| Reverse(row.idle_seconds));
    }
    if let Some(span) = args.stops_within {
        let end = now.checked_add(span)?;
        sessions.retain(|row| row.session.stops_at.is_some_and(|at| at <= end));
        sessions.sort_by_key(|row| row.session.stops_at);
    }
    let report = Report { sessions, stops_paused: known_pause(&client).await, problems };
    args.output.show(&report, |report| render(report, args.all_namespaces, now))?;
    Ok(Outcome::fine_if(report.problems.is_empty()))
}

/// The pause, if it can be read. Most users may not read Leases, and a pause only makes a stop later than is
/// shown, so a failure is not reported.
async fn known_pause(client: &Client) -> Option<Pause> {
    let ring = RingFlags { lease_namespace: None, ring: None }.find(client).await.ok()??;
    PauseSwitch::new(client, &ring.namespace, &ring.ring).read().await.ok()?
}

impl Row {
    fn of(session: Explanation, now: Timestamp) -> Self {
        let since = |time| now.duration_since(time).as_secs().try_into().unwrap_or(0);
        let idle_seconds = session.last_activity.filter(|_| session.state == "running").map(since);
        Self { age_seconds: session.created.map(since), idle_seconds, session }
    }
}

fn render(report: &Report, with_namespace: bool, now: Timestamp) -> String {
    let skipped = usize::from(!with_namespace);
    let titles = ["NAMESPACE", "SESSION", "STATE", "AGE", "IDLE", "STOPS", "CPU", "MEMORY", "GPUS", "REASON"];
    let mut table = Table::with_header(&titles[skipped..]);
    let mut in_use = Requests::new();
    for Row { session, age_seconds, idle_seconds } in &report.sessions {
        let span = |seconds: &Option<u64>| or_dash(seconds.map(Duration::from_secs).map(short));
        let cells = [plain(&session.namespace), plain(title(session)), state(session)];
        let times = [span(age_seconds), span(idle_seconds), stop(session, now)];
        let reason =
            session.reason.clone().or(session.problems.first().cloned()).or_else(|| pending(session));
        let amounts = amounts(&session.requests).map(or_dash);
        table.row(cells.into_iter().chain(times).chain(amounts).chain([or_dash(reason)]).skip(skipped));
        for (resource, amount) in session.requests.iter().filter(|_| session.state == "running") {
            *in_use.entry(resource.clone()).or_default() += amount;
        }
    }
    let running = report.sessions.iter().filter(|row| row.session.state == "running").count();
    let totals = ["CPU", "memory", "GPUs"].into_iter().zip(amounts(&in_use));
    let totals = list(totals.filter_map(|(resource, amount)| Some(format!("{resource} {}", amount?))));
    let totals = if totals.is_empty() { totals } else { format!(" with {totals}") };
    let summary = format!("{}; {running} running{totals}", count(report.sessions.len(), "session"));

    let mut sections = Vec::from_iter((!report.sessions.is_empty()).then(|| table.to_string()));
    sections.push(format!("{}\n", styled(BOLD, summary)));
    sections.extend(
        report.stops_paused.iter().map(|it| format!("{}\n", styled(WARN, format!("All stops are {it}")))),
    );
    sections.extend(problem_list(&report.problems));
    sections.join("\n")
}

/// CPU, memory and GPUs.
fn amounts(requests: &Requests) -> [Option<String>; 3] {
    let rounded = |amount: f64, steps: f64| (amount * steps).round() / steps;
    let memory = |bytes: &f64| match bytes / f64::from(1 << 20) {
        mebibytes if mebibytes < 1024.0 => format!("{}Mi", rounded(mebibytes, 10.0)),
        mebibytes => format!("{}Gi", rounded(mebibytes / 1024.0, 10.0)),
    };
    let gpus = requests.iter().filter(|(resource, _)| is_gpu(resource)).map(|(_, &amount)| amount);
    [
        requests.get("cpu").map(|&cores| rounded(cores, 1e3).to_string()),
        requests.get("memory").map(memory),
        gpus.reduce(|sum, amount| sum + amount).map(|sum| sum.to_string()),
    ]
}
