//! `dogwatch plan`: what taking over would change, and which pods it would restart.

use anstyle::Style;

use crate::{
    cli::{
        flags::{ClusterFlags, NamespaceScope},
        outcome::Outcome,
        output::{BAD, BOLD, GOOD, Output, PLAIN, Table, WARN, count, plain, styled},
    },
    operator::{
        self,
        report::{Effect, Plan, SessionPlan},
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
    let (common, operators) = (args.operator.common.parse()?, args.operator.operators()?);
    args.scope.inherit(&args.operator)?;
    let client = args.cluster.client().await?;
    let plan = match args.scope.resolve(&client).await? {
        Some(none) if none.is_empty() => Plan::default(),
        namespaces => operators.plan(&client, &common, &namespaces.unwrap_or_default()).await?,
    };
    args.output.show(&plan, render)?;
    Ok(Outcome::fine_if(!plan.sessions.iter().any(|session| session.disrupts() || is_blocked(session))))
}

fn is_blocked(session: &SessionPlan) -> bool {
    session.changes.iter().any(|change| change.effect == Effect::Blocked)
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
        Effect::Pending | Effect::Blocked => WARN,
    }
}
