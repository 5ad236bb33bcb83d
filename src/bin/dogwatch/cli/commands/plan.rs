//! `dogwatch plan`: what taking over would change, and which pods it would restart.

use std::collections::HashSet;

use anstyle::Style;
use anyhow::ensure;

use crate::{
    cli::{
        discovery,
        flags::{ClusterFlags, NamespaceScope, typos},
        outcome::Outcome,
        output::{BAD, BOLD, GOOD, Output, PLAIN, WARN, count, plain, styled},
        table::Table,
    },
    operator::{
        self,
        text::report::{Effect, Plan, SessionPlan},
    },
};

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(mut_arg("namespaces", |flag| flag.short('n')))]
pub struct Args {
    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    scope: NamespaceScope,

    #[command(flatten)]
    operator: operator::Flags,

    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(mut args: Args) -> anyhow::Result<Outcome> {
    typos::check_environment()?;
    let (common, operators) = (args.operator.common.parse()?, args.operator.operators()?);
    args.scope.inherit(&args.operator)?;
    let client = args.cluster.client().await?;
    let operators = operators.only(&discovery::installed_kinds(&client, &args.operator.kinds).await?);
    let namespaces = args.scope.resolve(&client).await?;
    ensure!(namespaces.as_ref().is_none_or(|it| !it.is_empty()), "there are no {}", args.scope);
    let plan = operators.plan(&client, common, namespaces.unwrap_or_default()).await?;
    let occupied: HashSet<_> = plan.sessions.iter().map(|session| &session.namespace).collect();
    for namespace in args.scope.namespaces.iter().filter(|it| !occupied.contains(it)) {
        discovery::confirm_empty(&client, namespace).await?;
    }
    args.output.show(&plan, render)?;
    Ok(Outcome::fine_if(!plan.sessions.iter().any(|session| session.disrupts() || is_blocked(session))))
}

fn is_blocked(session: &SessionPlan) -> bool {
    session.changes.iter().any(|change| matches!(change.effect, Effect::Blocked | Effect::Clash))
}

fn render(Plan { sessions }: &Plan) -> String {
    let mut changes = Table::with_header(&["NAMESPACE", "SESSION", "EFFECT", "OBJECT", "DETAIL"]);
    let mut uncullable = Table::with_header(&["NAMESPACE", "SESSION", "CANNOT BE CULLED BECAUSE"]);
    for session in sessions {
        let name = [plain(&session.namespace), plain(format!("{}/{}", session.kind, session.name))];
        for change in &session.changes {
            let effect = styled(style(change.effect), change.effect);
            changes.row(name.iter().cloned().chain([effect, plain(&change.object), plain(&change.detail)]));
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
    let tables = [
        (changes, how_many(|session| !session.changes.is_empty())),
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
        0 => styled(GOOD, "No running pod would be restarted or stopped."),
        some => styled(BAD, format!("{} would be restarted, stopped or deleted.", count(some, "session"))),
    };
    format!("{tables}{} {verdict}\n", styled(BOLD, totals))
}

fn style(effect: Effect) -> Style {
    match effect {
        Effect::Adopt | Effect::Create | Effect::Change | Effect::Start => PLAIN,
        Effect::Stop | Effect::Restart | Effect::Delete => BAD,
        Effect::Pending | Effect::Blocked | Effect::Clash => WARN,
    }
}
