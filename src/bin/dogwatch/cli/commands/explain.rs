//! `dogwatch explain`: who serves a namespace, whether its watches work, and the state of its sessions.

use clap::ValueEnum;
use dogwatch::inspect::{RingStatus, Shard};
use jiff::Timestamp;
use kube::Client;

use crate::cli::flags::{NamespaceScope, ToolFlags, names};
use crate::cli::outcome::{Outcome, describe};
use crate::cli::output::{BAD, GOOD, WARN, ago, or_dash, plain, problem_list, styled};
use crate::cli::survey::{Survey, pending, state, stop, title, until};
use crate::cli::table::Table;
use crate::cli::{discovery, ring_state};
use crate::operator::SessionKind;
use crate::operator::policy::pause::{Pause, PauseSwitch};
use crate::operator::text::report::{Explanation, LOSES_FILES};

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(mut_arg("lease_namespace", |flag| flag.help("The session's namespace, or that of the ring's Leases")))]
pub struct Args {
    /// A namespace, NAMESPACE/NAME, or with -n a session's NAME or KIND/NAME
    #[arg(value_name = "SUBJECT", value_parser = names::one_or_two)]
    subject: (String, Option<String>),

    /// Only these kinds [default: each one whose CRD is installed]
    #[arg(long, env = "DOGWATCH_KINDS", value_name = "KIND", value_delimiter = ',', ignore_case = true)]
    kinds: Vec<SessionKind>,

    #[command(flatten)]
    tool: ToolFlags,
}

struct Subject {
    namespace: String,
    name: Option<String>,
    kind: Option<SessionKind>,
}

#[derive(Default, serde::Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    namespace: String,
    /// `namespace/name`
    ring: Option<String>,
    shard: Option<Shard>,
    stops_paused: Option<Pause>,
    sessions: Vec<Explanation>,
    problems: Vec<String>,
}

pub async fn run(mut args: Args) -> anyhow::Result<Outcome> {
    let client = args.tool.cluster.client().await?;
    let Subject { namespace, name, kind } = subject(&mut args, &client).await?;
    let kinds = kind.map_or(args.kinds, |kind| vec![kind]);
    let survey = Survey::take(&client, &kinds, Some(&namespace), name.as_deref()).await?;
    let mut report = Report { namespace, sessions: survey.sessions, ..Report::default() };

    // A user who may not read the ring's Leases can still learn about their own session.
    match args.tool.ring.status(&client).await {
        Ok(ring) => report.add_service(&client, &ring).await,
        Err(error) => report.problems.push(describe(&error)),
    }
    report.problems.extend(survey.unread);
    for session in &report.sessions {
        report.problems.extend(session.problems.iter().map(|it| format!("{}: {it}", title(session))));
    }

    args.tool.output.show(&report, |report| report.render(name.is_some(), Timestamp::now()))?;
    Ok(Outcome::fine_if(report.problems.is_empty()))
}

/// Works out which namespace or session is meant. `-n` has two meanings: it names the ring's namespace if a
/// ring has its Leases there, and otherwise the session's namespace, as for kubectl.
async fn subject(args: &mut Args, client: &Client) -> anyhow::Result<Subject> {
    let (first, second) = args.subject.clone();
    let from_variable = std::env::var("DOGWATCH_LEASE_NAMESPACE").ok();
    let typed = args.tool.ring.lease_namespace.clone().filter(|it| from_variable.as_ref() != Some(it));
    let kind = SessionKind::from_str(first.trim_end_matches('s'), true).ok().filter(|_| second.is_some());
    if second.is_none() || kind.is_some() {
        let namespace = typed.clone().unwrap_or_else(|| client.default_namespace().into());
        let name = second.as_ref().unwrap_or(&first);
        let exists = async || {
            let found = Survey::take(client, kind.as_slice(), Some(&namespace), Some(name)).await;
            found.is_ok_and(|found| !found.sessions.is_empty())
        };
        let ring = match typed {
            Some(_) => Some(args.tool.ring.find(client).await),
            None => None,
        };
        let is_session = match ring {
            Some(Ok(None)) => true,
            Some(Err(_)) => exists().await,
            _ => !discovery::has_namespace(client, &first).await.unwrap_or(false) && exists().await,
        };
        if is_session {
            if matches!(ring, Some(Ok(None) | Err(_))) {
                args.tool.ring.lease_namespace = from_variable.and_then(|it| names::label(&it).ok());
            }
            return Ok(Subject { namespace, name: Some(name.clone()), kind });
        }
    }
    Ok(Subject { namespace: names::label(&first).map_err(anyhow::Error::msg)?, name: second, kind: None })
}

impl Report {
    async fn add_service(&mut self, client: &Client, ring: &RingStatus) {
        self.ring = Some(format!("{}/{}", ring.namespace, ring.ring));
        match PauseSwitch::new(client, &ring.namespace, &ring.ring).read().await {
            Ok(pause) => self.stops_paused = pause,
            Err(error) => self.problems.push(describe(&error.into())),
        }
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
        if let Some(pause) = &self.stops_paused {
            table.pair("All stops", styled(WARN, pause));
        }
        if let Some(moved) = &shard.last_move {
            table.pair("Last move", plain(ring_state::describe_move(moved, now)));
        }
        table
    }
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
        table.pair("Stops", plain(format!("{} ({time:.0})", until(time, now))));
    }
    table.pair("Culling", plain(&session.culling));
    if session.loses_files {
        table.pair("At a stop", styled(WARN, LOSES_FILES));
    }
    if !session.unread_signals.is_empty() {
        let endpoints = session.unread_signals.join(", ");
        table.pair(
            "Unseen",
            styled(WARN, format!("{endpoints} cannot be read, so work that shows only there is not seen")),
        );
    }
    table
}

fn overview(sessions: &[Explanation], now: Timestamp) -> Table {
    let mut table = Table::with_header(&["SESSION", "STATE", "ACTIVE", "STOPS", "BECAUSE"]);
    for session in sessions {
        table.row([
            plain(title(session)),
            state(session),
            or_dash(session.last_activity.map(|time| ago(time, now))),
            stop(session, now),
            or_dash(session.reason.clone().or_else(|| pending(session))),
        ]);
    }
    table
}
