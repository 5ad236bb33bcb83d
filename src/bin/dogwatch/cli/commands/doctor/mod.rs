//! `dogwatch doctor`: missing rights, CRDs and settings, each with its fix. It writes nothing.

mod apis;
mod finding;
mod isolation;
mod placement;
mod replica_pod;
mod rights;
mod ring;
mod wrapped;

use anyhow::Context;
use dogwatch::Ring;
use dogwatch::inspect::RingStatus;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};

use crate::cli::flags::{NamespaceScope, ReplicaFlags, RingFlags, ToolFlags, names, typos};
use crate::cli::outcome::{Outcome, describe};
use crate::cli::ring_state;
use crate::operator::{Operators, SessionKind};
pub use finding::Findings;
use finding::Severity;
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

pub async fn run(args: Args) -> anyhow::Result<Outcome> {
    let findings = examine(&args.tool, args.service_account, &args.flags).await?;
    args.tool.output.show(&findings, Findings::render)?;
    Ok(Outcome::fine_if(findings.count(Severity::Problem) == 0))
}

pub async fn examine(
    tool: &ToolFlags,
    service_account: Option<(String, String)>,
    flags: &[String],
) -> anyhow::Result<Findings> {
    let given = replica_pod::settings_from(flags).context("`dogwatch run` would refuse these flags")?;
    let mut wanted = tool.ring.clone();
    wanted.lease_namespace = wanted.lease_namespace.or(given.member.lease_namespace.clone());
    let names_ring = flags.iter().any(|flag| flag.split('=').next() == Some("--ring"));
    wanted.ring = wanted.ring.or(names_ring.then(|| given.member.ring.clone()));
    let client = tool.cluster.client().await?;
    let version = client.apiserver_version().await.context("cannot reach the cluster")?;
    let mut findings = Findings::default();
    findings.ok("cluster", format!("Kubernetes {} answers", version.git_version));

    let is_rehearsal = service_account.is_some() || !flags.is_empty();
    let ring = find_ring(&client, &wanted, is_rehearsal, &mut findings).await;
    if let Some(ring) = &ring {
        placement::check(&client, ring, &mut findings).await;
    }
    if let Some(ring) = ring.as_ref().filter(|ring| ring_state::is_wrapped(ring)) {
        wrapped::check(&client, ring, service_account, &mut findings).await;
        return Ok(findings);
    }
    let pod = match &ring {
        Some(ring) => ReplicaPod::find(&client, ring).await,
        None => Ok(None),
    };
    let pod = pod.unwrap_or_else(|error| {
        if !is_rehearsal {
            findings.unchecked("settings", error);
        }
        None
    });
    let (mut settings, origin) = choose_settings(flags, given, pod.as_ref(), &mut findings);
    if let Some(ring) = &ring {
        ring::check(ring, settings.member.shards, &mut findings);
        if settings.scope.is_whole_cluster() && flags.is_empty() {
            settings.scope = NamespaceScope::of(ring);
        }
    }
    if ring.is_none() {
        settings.scope.inherit(&settings.operator)?;
    }
    let lease_namespace = ring.map(|ring| ring.namespace).or(wanted.lease_namespace);
    let lease_namespace = lease_namespace.unwrap_or_else(|| client.default_namespace().into());
    let subject = Subject(service_account.or(pod.map(|pod| (lease_namespace.clone(), pod.service_account))));

    let origin = origin.unwrap_or_else(|| "the defaults and this shell's variables".into());
    // `Ring::new` refuses the settings that a replica would refuse. It sends nothing, since this ring is never
    // run.
    let accepted =
        Ring::new(settings.ring_settings(), tool.cluster.config().await?).map_err(anyhow::Error::from);
    match accepted.and_then(|_| settings.operator.operators()) {
        Ok(operators) => {
            findings.ok("settings", format!("{origin} are valid; the scope is {}", settings.scope));
            check_cluster(&client, &settings, &operators, &lease_namespace, &subject, &mut findings).await;
        }
        Err(error) => findings.problem("settings", describe(&error), "correct it, and run doctor again"),
    }

    Ok(findings)
}

/// Someone who names flags or an account may be checking them before installing. In such a rehearsal, a missing
/// ring is a warning and not a problem.
async fn find_ring(
    client: &Client,
    wanted: &RingFlags,
    is_rehearsal: bool,
    findings: &mut Findings,
) -> Option<RingStatus> {
    let found = wanted.find(client).await.map_err(|error| findings.unchecked("ring", error)).ok()?;
    if found.is_none() {
        let report = if is_rehearsal { Findings::warning } else { Findings::problem };
        report(findings, "ring", wanted.nothing_found(), "install the chart, or start `dogwatch run`");
    }
    found
}

/// The settings to check, and where they come from. That is `None` if neither flags nor a replica's pod gave
/// them, and the defaults are checked as a guess.
fn choose_settings(
    flags: &[String],
    given: ReplicaFlags,
    pod: Option<&ReplicaPod>,
    findings: &mut Findings,
) -> (ReplicaFlags, Option<String>) {
    let pod = pod.filter(|_| flags.is_empty());
    match pod.map_or_else(typos::check_environment, |pod| typos::check(pod.variables())) {
        Ok(unknown) => unknown.iter().for_each(|name| {
            findings.warning("settings", format!("{name} is unknown, and has no effect"), "remove it");
        }),
        Err(error) => findings.problem("settings", describe(&error), "correct its name"),
    }
    let Some(pod) = pod else { return (given, (!flags.is_empty()).then(|| "the given flags".into())) };
    match pod.settings() {
        Ok(settings) => (settings, Some(format!("the flags of the pod {}", pod.name))),
        Err(error) => {
            let message = format!("cannot read the flags of the pod {}: {error}", pod.name);
            let fix = "use the replicas' version of dogwatch, or give flags after --";
            findings.problem("settings", message, fix);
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
        // Few users may read namespaces, so a failed read is not reported. A missing namespace has no Role
        // either, which the check of rights then finds.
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
    let needs = rights::needs(&rights, scope, lease_namespace, settings.member.predecessor_lease.as_ref());
    rights::check(client, subject, needs, findings).await;
    isolation::check(client, &kinds, scope, findings).await;

    match SessionKind::predecessors(operators.kinds(), client, &scope.namespaces, &[]).await {
        Ok(found) if found.is_empty() => findings.ok("predecessor", "no sign of the old controller"),
        Ok(found) => found.into_iter().for_each(|it| findings.problem("predecessor", it.evidence, it.fix)),
        Err(error) => findings.unchecked("predecessor", error),
    }
}
