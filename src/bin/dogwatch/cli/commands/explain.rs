//! `dogwatch explain`: who serves a namespace, whether its watches work, and the state of its sessions.

use dogwatch::inspect::{RingStatus, Shard};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};

use super::{
    Verdict,
    cluster::Cluster,
    describe, health,
    locate::Which,
    names,
    output::{BAD, GOOD, Output, PLAIN, Table, Text, WARN, ago, or_dash, plain, problem_list, short, styled},
    scope::Scope,
};
use crate::operator::{self, report::Session};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// A namespace, or one session in it
    #[arg(value_name = "NAMESPACE[/NAME]", value_parser = names::namespace_or_object)]
    subject: (String, Option<String>),

    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    which: Which,

    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Default, serde::Serialize)]
struct Report {
    namespace: String,
    /// `namespace/name`
    ring: Option<String>,
    shard: Option<Shard>,
    sessions: Vec<Session>,
    problems: Vec<String>,
}

pub async fn run(args: Args) -> anyhow::Result<Verdict> {
    let client = args.cluster.client().await?;
    let (namespace, name) = (&args.subject.0, args.subject.1.as_deref());
    let mut report = Report { namespace: namespace.clone(), ..Report::default() };

    // A user who may not read the ring's Leases can still learn about their own session.
    match args.which.status(&client).await {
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

    args.output.show(&report, |report| report.render(name.is_some(), Timestamp::now()))?;
    Ok(Verdict::fine_if(report.problems.is_empty()))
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
        let served = Scope::of(ring).resolve(client).await;
        match served {
            Ok(Some(served)) if !served.contains(&self.namespace) => {
                self.problems.push(format!(
                    "the ring does not serve {}, only {}",
                    self.namespace,
                    Scope::of(ring)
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
        match health::server(&shard) {
            Some(holder) => {
                self.problems
                    .extend(health::summarise(&shard.faults).iter().map(|it| format!("{holder}: {it}")));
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
        let holder = health::server(shard);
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
            table.pair("Last move", plain(health::describe_move(moved, now)));
        }
        table
    }
}

fn title(session: &Session) -> String {
    format!("{}/{}", session.kind.name(), session.name)
}

fn state(session: &Session) -> Text {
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

fn pending(session: &Session) -> Option<String> {
    (!session.pending_edits.is_empty())
        .then(|| format!("not in effect: {}", session.pending_edits.join(", ")))
}

fn details(session: &Session, now: Timestamp) -> Table {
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

fn overview(sessions: &[Session], now: Timestamp) -> Table {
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
