//! `dogwatch explain`: who serves a namespace, whether its watches work, and the state of its sessions.

use dogwatch::inspect::{RingStatus, Shard};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};

use crate::{
    cli::{
        flags::{NamespaceScope, ToolFlags, names},
        outcome::{Outcome, describe},
        output::{BAD, GOOD, PLAIN, Table, Text, WARN, ago, or_dash, plain, problem_list, short, styled},
        ring_state,
    },
    operator::{self, report::Explanation},
};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// A namespace, or one session in it
    #[arg(value_name = "NAMESPACE[/NAME]", value_parser = names::namespace_or_object)]
    subject: (String, Option<String>),

    #[command(flatten)]
    tool: ToolFlags,
}

#[derive(Default, serde::Serialize)]
struct Report {
    namespace: String,
    /// `namespace/name`
    ring: Option<String>,
    shard: Option<Shard>,
    sessions: Vec<Explanation>,
    problems: Vec<String>,
}

pub async fn run(args: Args) -> anyhow::Result<Outcome> {
    let client = args.tool.cluster.client().await?;
    let (namespace, name) = (&args.subject.0, args.subject.1.as_deref());
    let mut report = Report { namespace: namespace.clone(), ..Report::default() };

    // A user who may not read the ring's Leases can still learn about their own session.
    match args.tool.ring.status(&client).await {
        Ok(ring) => report.add_service(&client, &ring).await,
        Err(error) => report.problems.push(describe(&error)),
    }
    match operator::explain(&client, namespace, name).await {
        Ok(none) if none.is_empty() => report.problems.extend(misspelling(&client, namespace, name).await),
        Ok(sessions) => report.sessions = sessions,
        Err(error) => report.problems.push(describe(&error)),
    }
    for session in &report.sessions {
        report.problems.extend(session.problems.iter().map(|it| format!("{}: {it}", title(session))));
    }

    args.tool.output.show(&report, |report| report.render(name.is_some(), Timestamp::now()))?;
    Ok(Outcome::fine_if(report.problems.is_empty()))
}

/// Why nothing was found, unless the namespace simply has no session.
async fn misspelling(client: &Client, namespace: &str, name: Option<&str>) -> Option<String> {
    match Api::<Namespace>::all(client.clone()).get_metadata_opt(namespace).await {
        Ok(None) => Some(format!("the namespace {namespace} does not exist")),
        _ => name.map(|name| format!("{namespace} has no session named {name}")),
    }
}

impl Report {
    async fn add_service(&mut self, client: &Client, ring: &RingStatus) {
        self.ring = Some(format!("{}/{}", ring.namespace, ring.ring));
        let served = NamespaceScope::of(ring).resolve(client).await;
        match served {
            Ok(Some(served)) if !served.contains(&self.namespace) => {
                self.problems.push(format!(
                    "the ring does not serve {}, only {}",
                    self.namespace,
                    NamespaceScope::of(ring)
                ));
                return;
            }
            Ok(_) => {}
            Err(error) => self.problems.push(describe(&error)),
        }

        let index = dogwatch::shard_of(&self.namespace, ring.shard_count);
        let Some(mut shard) = ring.shards.iter().find(|shard| shard.index == index).cloned() else { return };
        shard.faults.retain(|fault| fault.namespace.as_ref().is_none_or(|it| *it == self.namespace));
        shard.quarantined &= !shard.faults.is_empty();
        match ring_state::live_holder(&shard) {
            Some(holder) => {
                self.problems
                    .extend(ring_state::summarise(&shard.faults).iter().map(|it| format!("{holder}: {it}")));
            }
            None => self.problems.push(format!("nobody serves shard {index}, so nothing here is reconciled")),
        }
        self.shard = Some(shard);
    }

    fn render(&self, in_detail: bool, now: Timestamp) -> String {
        let mut sections = vec![self.service(now).to_string()];
        if in_detail {
            sections.extend(self.sessions.iter().map(|session| details(session, now).to_string()));
        } else if !self.sessions.is_empty() {
            sections.push(overview(&self.sessions, now).to_string());
        }
        sections.extend(problem_list(&self.problems));
        sections.join("\n")
    }

    fn service(&self, now: Timestamp) -> Table {
        let mut table = Table::default();
        table.pair("Namespace", plain(&self.namespace));
        let (Some(ring), Some(shard)) = (&self.ring, &self.shard) else { return table };
        table.pair("Shard", plain(format!("{} of the ring {ring}", shard.index)));
        let holder = ring_state::live_holder(shard);
        table.pair("Served by", holder.map_or_else(|| styled(BAD, "nobody"), plain));
        if holder.is_some() {
            let watches = match (shard.faults.is_empty(), shard.quarantined) {
                (true, _) => styled(GOOD, "proven"),
                (false, false) => styled(WARN, "unproven; looking for a replica that does better"),
                (false, true) => styled(BAD, "quarantined; no replica does better"),
            };
            table.pair("Watches", watches);
        }
        if let Some(moved) = &shard.last_move {
            table.pair("Last move", plain(ring_state::describe_move(moved, now)));
        }
        table
    }
}

fn title(session: &Explanation) -> String {
    format!("{}/{}", session.kind, session.name)
}

fn state(session: &Explanation) -> Text {
    let style = match session.state.as_str() {
        _ if !session.problems.is_empty() => BAD,
        "running" => GOOD,
        _ => PLAIN,
    };
    styled(style, &session.state)
}

fn until(time: Timestamp, now: Timestamp) -> String {
    time.duration_since(now)
        .try_into()
        .map_or("at the next check".into(), |left| format!("in {}", short(left)))
}

fn pending(session: &Explanation) -> Option<String> {
    (!session.pending_edits.is_empty())
        .then(|| format!("not in effect: {}", session.pending_edits.join(", ")))
}

fn details(session: &Explanation, now: Timestamp) -> Table {
    let mut table = Table::default();
    table.pair("Session", plain(title(session)));
    table.pair("State", state(session));
    if let Some(reason) = &session.reason {
        table.pair("Because", plain(reason));
    }
    if let Some(fields) = pending(session) {
        table.pair("Edits", styled(WARN, fields));
    }
    if let Some(time) = session.last_activity {
        table.pair("Active", plain(format!("{} ({time:.0})", ago(time, now))));
    }
    if let Some(time) = session.stops_at {
        table.pair("Stops", plain(format!("{} ({time:.0}), unless it is used", until(time, now))));
    }
    table.pair("Culling", plain(&session.culling));
    table
}

fn overview(sessions: &[Explanation], now: Timestamp) -> Table {
    let mut table = Table::with_header(&["SESSION", "STATE", "ACTIVE", "STOPS", "BECAUSE"]);
    for session in sessions {
        table.row([
            plain(title(session)),
            state(session),
            or_dash(session.last_activity.map(|time| ago(time, now))),
            or_dash(session.stops_at.map(|time| until(time, now))),
            or_dash(session.reason.clone().or_else(|| pending(session))),
        ]);
    }
    table
}
