//! `dogwatch doctor`: missing rights, CRDs and settings, each with its fix. It writes nothing.

mod apis;
mod finding;
mod replica_pod;
mod rights;
mod ring;

use anyhow::Context;
use dogwatch::{Ring, inspect::RingStatus};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};

use crate::{
    cli::{
        flags::{NamespaceScope, ReplicaFlags, ToolFlags, names},
        outcome::{Outcome, describe},
    },
    operator::Operators,
};
use finding::{Findings, Severity};
use replica_pod::ReplicaPod;
use rights::Subject;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// Whose rights to check [default: those of the replicas' pods, or else your own]
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = names::object)]
    service_account: Option<(String, String)>,

    /// The flags of `dogwatch run` to check [default: those of the replicas' pods]
    #[arg(last = true, value_name = "RUN_FLAGS")]
    flags: Vec<String>,

    #[command(flatten)]
    tool: ToolFlags,
}

pub async fn run(mut args: Args) -> anyhow::Result<Outcome> {
    let given = replica_pod::settings_from(&args.flags).context("`dogwatch run` would refuse these flags")?;
    args.tool.ring.lease_namespace = args.tool.ring.lease_namespace.or(given.lease_namespace.clone());
    let client = args.tool.cluster.client().await?;
    let version = client.apiserver_version().await.context("cannot reach the cluster")?;
    let mut findings = Findings::default();
    findings.ok("cluster", format!("Kubernetes {} answers", version.git_version));

    let ring = find_ring(&client, &args.tool, &mut findings).await;
    let pod = match &ring {
        Some(ring) => ReplicaPod::find(&client, ring).await,
        None => None,
    };
    let (mut settings, origin) = choose_settings(&args, given, pod.as_ref(), &mut findings);
    if let Some(ring) = &ring {
        let is_told = origin.is_some() || std::env::var_os("DOGWATCH_SHARDS").is_some();
        ring::check(ring, is_told.then_some(settings.shards), &mut findings);
        if settings.scope.is_whole_cluster() && args.flags.is_empty() {
            settings.scope = NamespaceScope::of(ring);
        }
    }
    if ring.is_none() {
        settings.scope.inherit(&settings.operator)?;
    }
    let lease_namespace = ring.map(|ring| ring.namespace).or(args.tool.ring.lease_namespace);
    let lease_namespace = lease_namespace.unwrap_or_else(|| client.default_namespace().into());
    let subject = match (args.service_account, pod) {
        (Some((namespace, name)), _) => Subject::ServiceAccount { namespace, name },
        (None, Some(pod)) => {
            Subject::ServiceAccount { namespace: lease_namespace.clone(), name: pod.service_account }
        }
        (None, None) => Subject::Caller,
    };

    let origin = origin.unwrap_or_else(|| "the defaults and this shell's variables".into());
    // Nothing is sent to the cluster before a ring is run.
    let accepted =
        Ring::new(settings.ring_settings(), args.tool.cluster.config().await?).map_err(anyhow::Error::from);
    match accepted.and_then(|_| settings.operator.operators()) {
        Ok(operators) => {
            findings.ok("settings", format!("{origin} are valid; the scope is {}", settings.scope));
            check_cluster(&client, &settings, &operators, &lease_namespace, &subject, &mut findings).await;
        }
        Err(error) => findings.problem("settings", describe(&error), "correct it, and run doctor again"),
    }

    args.tool.output.show(&findings, Findings::render)?;
    Ok(Outcome::fine_if(findings.count(Severity::Problem) == 0))
}

/// No ring is no problem: `doctor` is also for the day before installing.
async fn find_ring(client: &Client, tool: &ToolFlags, findings: &mut Findings) -> Option<RingStatus> {
    let found = tool.ring.find(client).await.map_err(|error| findings.unchecked("ring", error)).ok()?;
    if found.is_none() {
        findings.warning("ring", tool.ring.nothing_found(), "install the chart, or start `dogwatch run`");
    }
    found
}

/// The settings to check and where they are from; from nowhere if they are only a guess.
fn choose_settings(
    args: &Args,
    given: ReplicaFlags,
    pod: Option<&ReplicaPod>,
    findings: &mut Findings,
) -> (ReplicaFlags, Option<String>) {
    if !args.flags.is_empty() {
        return (given, Some("the given flags".into()));
    }
    let Some(pod) = pod else { return (given, None) };
    match pod.settings() {
        Ok(settings) => (settings, Some(format!("the flags of the pod {}", pod.name))),
        Err(error) => {
            let message = format!("cannot read the flags of the pod {}: {error}", pod.name);
            let fix = "use the replicas' version of dogwatch, or give flags after --";
            findings.warning("settings", message, fix);
            (given, None)
        }
    }
}

async fn check_cluster(
    client: &Client,
    settings: &ReplicaFlags,
    operators: &Operators,
    lease_namespace: &str,
    subject: &Subject,
    findings: &mut Findings,
) {
    let scope = &settings.scope;
    let namespaces = Api::<Namespace>::all(client.clone());
    for name in scope.namespaces.iter().map(String::as_str).chain([lease_namespace]) {
        // Few may read namespaces, and a missing one also shows in the rights.
        if let Ok(None) = namespaces.get_metadata_opt(name).await {
            let fix = format!("kubectl create namespace {name}");
            findings.problem("settings", format!("the namespace {name} does not exist"), fix);
        }
    }
    if scope.resolve(client).await.is_ok_and(|served| served.is_some_and(|served| served.is_empty())) {
        let fix = "label one, or correct the selector";
        findings.warning("settings", "no namespace matches the selector", fix);
    }

    let kinds = apis::check_kinds(client, &settings.operator, findings).await;
    let rights = operators.rights(&kinds);
    apis::check_add_ons(client, &rights, findings).await;
    let needs = rights::needs(&rights, scope, lease_namespace, settings.predecessor_lease.as_ref());
    rights::check(client, subject, needs, findings).await;

    match operators.predecessors(client).await {
        Ok(found) if found.is_empty() => findings.ok("incumbent", "no sign of the old controller"),
        Ok(found) => found.into_iter().for_each(|it| findings.problem("incumbent", it.evidence, it.fix)),
        Err(error) => findings.unchecked("incumbent", error),
    }
}
