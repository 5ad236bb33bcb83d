//! `dogwatch plan`: what taking over would change, and which pods it would restart.

use std::collections::HashSet;

use anstyle::Style;
use anyhow::ensure;
use kube::Client;

use crate::cli::discovery;
use crate::cli::flags::{ClusterFlags, NamespaceScope, typos};
use crate::cli::outcome::Outcome;
use crate::cli::output::{BAD, BOLD, GOOD, Output, PLAIN, Text, WARN, count, plain, styled};
use crate::cli::table::Table;
use crate::operator::text::report::{Change, Effect, Plan, SessionPlan};
use crate::operator::{self, Operators, Planner};

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(mut_arg("namespaces", |flag| flag.short('n')))]
pub struct Args {
    #[command(flatten)]
    pub output: Output,

    #[command(flatten)]
    scope: NamespaceScope,

    #[command(flatten)]
    operator: operator::Flags,

    #[command(flatten)]
    cluster: ClusterFlags,
}

pub const COLUMNS: [&str; 5] = ["NAMESPACE", "SESSION", "EFFECT", "OBJECT", "DETAIL"];

impl Args {
    /// Which sessions to look at, and with what settings.
    pub async fn planner(&mut self) -> anyhow::Result<(Operators, Planner)> {
        typos::check_environment()?;
        let (common, operators) = (self.operator.common.parse()?, self.operator.operators()?);
        self.scope.inherit(&self.operator)?;
        let client = self.cluster.client().await?;
        let kinds = discovery::installed_kinds(&client, &self.operator.kinds).await?;
        let namespaces = self.scope.resolve(&client).await?;
        ensure!(namespaces.as_ref().is_none_or(|it| !it.is_empty()), "there are no {}", self.scope);
        Ok((operators.only(&kinds), Planner::new(&client, common, namespaces.unwrap_or_default())?))
    }

    /// Fails if a namespace was named that is not among the `occupied` because it does not exist.
    pub async fn confirm_scope(
        &self,
        client: &Client,
        occupied: impl Iterator<Item = &String>,
    ) -> anyhow::Result<()> {
        let occupied: HashSet<_> = occupied.collect();
        for namespace in self.scope.namespaces.iter().filter(|it| !occupied.contains(it)) {
            discovery::confirm_empty(client, namespace).await?;
        }
        Ok(())
    }
}

pub async fn run(mut args: Args) -> anyhow::Result<Outcome> {
    let (operators, planner) = args.planner().await?;
    let plan = operators.plan(&planner).await?;
    args.confirm_scope(&planner.client, plan.sessions.iter().map(|session| &session.namespace)).await?;
    args.output.show(&plan, render)?;
    Ok(Outcome::fine_if(!plan.sessions.iter().any(|session| session.disrupts() || is_blocked(session))))
}

fn is_blocked(session: &SessionPlan) -> bool {
    session.changes.iter().any(|change| matches!(change.effect, Effect::Blocked | Effect::Clash))
}

fn render(Plan { sessions }: &Plan) -> String {
    let mut changes = Table::with_header(&COLUMNS);
    let mut ending = Table::with_header(&["NAMESPACE", "SESSION", "IF NOTHING CHANGES, IT IS SOON"]);
    let mut uncullable = Table::with_header(&["NAMESPACE", "SESSION", "CANNOT BE CULLED BECAUSE"]);
    for session in sessions {
        let name = [plain(&session.namespace), plain(format!("{}/{}", session.kind, session.name))];
        for change in &session.changes {
            changes.row(name.iter().cloned().chain(cells(change)));
        }
        if let Some(end) = &session.ends_soon {
            ending.row(name.iter().cloned().chain([styled(WARN, end)]));
        }
        if let Some(reason) = &session.cannot_cull {
            uncullable.row(name.into_iter().chain([plain(reason)]));
        }
    }

    let how_many = |test: fn(&SessionPlan) -> bool| sessions.iter().filter(|it| test(it)).count();
    let (changed, blocked) = (
        how_many(|session| session.changes.iter().any(|it| it.effect != Effect::Pending)),
        how_many(is_blocked),
    );
    let soon = how_many(|session| session.ends_soon.is_some());
    let tables = [
        (changes, how_many(|session| !session.changes.is_empty())),
        (ending, soon),
        (uncullable, how_many(|session| session.cannot_cull.is_some())),
    ];
    let tables: String =
        tables.iter().filter(|(_, rows)| *rows > 0).map(|(table, _)| format!("{table}\n")).collect();
    let totals = format!(
        "{}: {} untouched, {} changed, {blocked} blocked.",
        count(sessions.len(), "session"),
        sessions.len() - changed,
        changed - blocked
    );
    let verdict = match how_many(SessionPlan::disrupts) {
        0 if soon > 0 => plain("No running pod would be restarted or stopped at once."),
        0 => styled(GOOD, "No running pod would be restarted or stopped."),
        some => styled(BAD, format!("{} would be restarted, stopped or deleted.", count(some, "session"))),
    };
    let soon = (soon > 0).then(|| format!(" A limit would end {} within the hour.", count(soon, "session")));
    format!("{tables}{} {verdict}{}\n", styled(BOLD, totals), styled(WARN, soon.unwrap_or_default()))
}

/// The last three [`COLUMNS`].
pub fn cells(change: &Change) -> [Text; 3] {
    [styled(style(change.effect), change.effect), plain(&change.object), plain(&change.detail)]
}

fn style(effect: Effect) -> Style {
    match effect {
        Effect::Adopt | Effect::Create | Effect::Change | Effect::Start => PLAIN,
        Effect::Stop | Effect::Restart | Effect::Delete => BAD,
        Effect::Pending | Effect::Blocked | Effect::Clash | Effect::Risk => WARN,
    }
}
