//! `dogwatch hand-back`: leave the sessions so that the operator that dogwatch replaced can serve them again.

use std::time::Duration;

use anyhow::{Context, ensure};
use dogwatch::inspect::{self, Member, RingStatus};
use futures::{StreamExt, stream};
use kube::Client;

use super::plan;
use crate::cli::flags::names;
use crate::cli::outcome::{Outcome, describe};
use crate::cli::output::{BAD, BOLD, GOOD, count, list, plain, problem_list, styled};
use crate::cli::table::Table;
use crate::operator::text::report::{Change, Effect};
use crate::operator::{HandBack, SESSIONS_AT_ONCE, SessionKind};

/// A little more than the longest lease period that a replica accepts.
const LONGEST_WAIT_SECONDS: u64 = 330;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Write the changes; without this they are only shown
    #[arg(long)]
    apply: bool,

    /// Where the ring has its Leases, if you may not list Leases cluster-wide
    #[arg(long, env = "DOGWATCH_LEASE_NAMESPACE", value_name = "NAMESPACE", value_parser = names::label)]
    lease_namespace: Option<String>,

    #[command(flatten)]
    sessions: plan::Args,
}

#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    sessions: Vec<HandBack>,
    /// Every change has been written.
    applied: bool,
    problems: Vec<String>,
}

pub async fn run(mut args: Args) -> anyhow::Result<Outcome> {
    let (operators, planner) = args.sessions.planner().await?;
    let (client, kinds): (_, Vec<_>) = (planner.client.clone(), operators.kinds().collect());
    // Asked before the sessions are read, so that what is read is final.
    let mut problems = match serving(&client, args.lease_namespace.as_deref(), &kinds, &planner.scope).await {
        Ok(rings) => rings,
        Err(error) => vec![describe(&error.context("cannot tell whether a replica still serves"))],
    };
    let sessions = operators.hand_back(&planner).await?;
    args.sessions.confirm_scope(&client, sessions.iter().map(|session| &session.namespace)).await?;

    if args.apply && problems.is_empty() {
        let outcomes =
            stream::iter(&sessions).map(|session| session.carry_out(&client)).buffered(SESSIONS_AT_ONCE);
        let outcomes: Vec<_> = outcomes.collect().await;
        problems.extend(outcomes.iter().filter_map(|outcome| outcome.as_ref().err().map(describe)));
    }
    let report = Report { sessions, applied: args.apply && problems.is_empty(), problems };
    args.sessions.output.show(&report, |report| render(report, args.apply))?;
    Ok(Outcome::fine_if(report.problems.is_empty() && !report.sessions.iter().any(is_harmed)))
}

/// Whether the predecessor will do something to the session that nobody has asked for.
fn is_harmed(session: &HandBack) -> bool {
    session
        .afterwards
        .iter()
        .any(|it| matches!(it.effect, Effect::Restart | Effect::Delete | Effect::Blocked))
}

/// One sentence for each ring with a replica that may still write to these sessions.
async fn serving(
    client: &Client,
    lease_namespace: Option<&str>,
    kinds: &[SessionKind],
    namespaces: &[String],
) -> anyhow::Result<Vec<String>> {
    let rings = match (inspect::rings(client, None).await, lease_namespace) {
        (Err(kube::Error::Api(status)), Some(namespace)) if status.is_forbidden() => {
            // A ring's Leases outlast its replicas, so a namespace without any is a misspelt one.
            let rings = inspect::rings(client, Some(namespace)).await?;
            ensure!(!rings.is_empty(), "no ring has its Leases in namespace `{namespace}`");
            rings
        }
        (found, _) => {
            found.context("cannot search every namespace for a ring; name one with --lease-namespace")?
        }
    };
    let mut found = Vec::new();
    for name in rings {
        let ring = inspect::status(client, &name.namespace, &name.name).await?;
        let shares_scope = namespaces.is_empty()
            || ring.namespaces.is_empty()
            || ring.namespaces.iter().any(|namespace| namespaces.contains(namespace));
        if !shares_scope || !kinds.iter().any(|kind| kind.is_served_by(&ring)) {
            continue;
        }
        let live = live_replicas(client, &ring).await?;
        if !live.is_empty() {
            let (ring, replicas) = (format!("{}/{}", name.namespace, name.name), list(live));
            found.push(format!(
                "the ring {ring} still serves these sessions: stop its replicas first ({replicas})"
            ));
        }
    }
    Ok(found)
}

/// An uninstall takes the replicas' rights before they can give up their Leases, which then look live. And if
/// this machine's clock is ahead, live ones look expired. So the Leases are watched until one is renewed, or
/// all have expired and a lease period has passed.
async fn live_replicas(client: &Client, before: &RingStatus) -> anyhow::Result<Vec<String>> {
    let period = before.members.iter().map(|it| it.lease_period_seconds).max().unwrap_or(0);
    let mut live = Vec::new();
    for waited in 1..=LONGEST_WAIT_SECONDS {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let members = inspect::status(client, &before.namespace, &before.ring).await?.members;
        let has_renewed = |it: &Member| {
            !before.members.iter().any(|old| old.identity == it.identity && old.renewed == it.renewed)
        };
        let is_at_work = members.iter().any(has_renewed);
        live = members.into_iter().filter(|it| it.live || has_renewed(it)).map(|it| it.identity).collect();
        if is_at_work || (live.is_empty() && waited >= period) {
            break;
        }
    }
    Ok(live)
}

fn render(Report { sessions, applied, problems }: &Report, was_asked: bool) -> String {
    let table = |title: &str, changes: fn(&HandBack) -> &[Change]| {
        let mut table = Table::with_header(&plan::COLUMNS);
        for session in sessions {
            let name = [plain(&session.namespace), plain(format!("{}/{}", session.kind, session.name))];
            for change in changes(session) {
                table.row(name.iter().cloned().chain(plan::cells(change)));
            }
        }
        sessions.iter().any(|it| !changes(it).is_empty()).then(|| format!("{}\n{table}", styled(BOLD, title)))
    };
    let mut sections = Vec::from_iter(table("This command", |session| &session.changes));
    sections.extend(table("Then the predecessor", |session| &session.afterwards));

    let changed = sessions.iter().filter(|session| !session.changes.is_empty()).count();
    let outcome = match (applied, was_asked) {
        (true, _) => format!("{changed} handed back."),
        (false, true) => "not handed back. Do not start the predecessor before this has succeeded.".into(),
        (false, false) => format!("{changed} to hand back. Nothing was written; --apply does that."),
    };
    let verdict = match sessions.iter().filter(|session| is_harmed(session)).count() {
        0 => styled(GOOD, "Afterwards the predecessor will restart or delete none."),
        some => {
            styled(BAD, format!("Afterwards the predecessor will restart, delete or fail to serve {some}."))
        }
    };
    sections.push(format!(
        "{} {verdict}\n",
        styled(BOLD, format!("{}: {outcome}", count(sessions.len(), "session")))
    ));
    sections.extend(problem_list(problems));
    sections.join("\n")
}
