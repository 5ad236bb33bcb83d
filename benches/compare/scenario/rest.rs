//! What three replicas cost while nothing changes.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use dogwatch::testbed::{ControlPlane, Requests};
use futures::future::try_join_all;
use jiff::Timestamp;

use super::Effort;
use crate::contender::Contender::{self, ClientGo, Dogwatch, KubeRs, QuickClientGo, QuickKopf, QuickKubeRs};
use crate::contender::{dogwatch_program, usage};
use crate::page::{Section, row};
use crate::samples::Samples;
use crate::stage::objects::{Name, namespace};
use crate::stage::{Stage, seconds};

const REPLICAS: usize = 3;
const REQUESTS: &str = "Requests a second";
const WATCHES: &str = "of them watches";
const LEASE_WRITES: &str = "of them Lease writes";
const SERVER_CPU: &str = "API server, millicores";
const REPLICA_CPU: &str = "Busiest replica, millicores";
const REPLICA_MEMORY: &str = "Largest replica, MiB";

struct Setup {
    label: &'static str,
    contender: Option<Contender>,
    listed: usize,
    is_wrapped: bool,
}

const CLIENT_GO: &str = "client-go";
const CLUSTER: &str = "dogwatch, cluster scope";
const LISTED: &str = "dogwatch, 100 listed namespaces";
const WRAPPED: &str = "client-go, wrapped";
const WRAPPED_COMMAND: &str =
    r#"exec kube-controller-manager --controllers=deployment --secure-port=0 --kubeconfig "$KUBECONFIG""#;
const NOTHING: Setup = Setup { label: "No operator", contender: None, listed: 0, is_wrapped: false };
const SETUPS: [Setup; 9] = [
    NOTHING,
    Setup { label: CLIENT_GO, contender: Some(ClientGo), ..NOTHING },
    Setup { label: "client-go, 3 s", contender: Some(QuickClientGo), ..NOTHING },
    Setup { label: "kube-rs", contender: Some(KubeRs), ..NOTHING },
    Setup { label: "kube-rs, 3 s", contender: Some(QuickKubeRs), ..NOTHING },
    Setup { label: "kopf, 3 s", contender: Some(QuickKopf), ..NOTHING },
    Setup { label: CLUSTER, contender: Some(Dogwatch), ..NOTHING },
    Setup { label: LISTED, contender: Some(Dogwatch), listed: 100, ..NOTHING },
    Setup { label: WRAPPED, contender: Some(ClientGo), is_wrapped: true, ..NOTHING },
];

pub async fn measure(effort: Effort) -> Result<Samples> {
    let names: Vec<_> = (0..100).map(|team| Name::new(team, "notebook")).collect();
    let stages = try_join_all(SETUPS.iter().map(async |_| {
        let stage = Stage::new(ControlPlane::builder().audit_reads(), REPLICAS).await?;
        stage.add_namespaces(&names).await?;
        stage.add_notebooks(&names).await?;
        anyhow::Ok(stage)
    }))
    .await?;
    let mut samples = Samples::default();
    for _ in 0..effort.runs() {
        let mut rings = Vec::new();
        for (setup, stage) in SETUPS.iter().zip(&stages) {
            let mut replicas = Vec::new();
            for (index, contender) in setup.contender.into_iter().flat_map(|it| [it; REPLICAS]).enumerate() {
                let mut command = contender.command(index, stage.users[index].kubeconfig());
                command.args((0..setup.listed).map(|team| format!("--namespace={}", namespace(team))));
                if setup.is_wrapped {
                    command = Command::new(dogwatch_program());
                    command.args([
                        "wrap",
                        "--ring=dogwatch",
                        "--admin-addr=127.0.0.1:0",
                        &format!("--identity=replica-{index}"),
                    ]);
                    command
                        .args(["--", "sh", "-c", WRAPPED_COMMAND])
                        .env("KUBECONFIG", stage.users[index].kubeconfig());
                }
                replicas.push(stage.spawn(command)?);
            }
            if setup.contender == Some(Dogwatch) || setup.is_wrapped {
                stage.balanced(REPLICAS).await?;
            }
            rings.push(replicas);
        }
        tokio::time::sleep(Duration::from_secs(20)).await;

        // Each setup's API server, then its replicas.
        let mut watched = Vec::new();
        for (stage, replicas) in stages.iter().zip(&rings) {
            watched.push(
                [stage.api_server()?].into_iter().chain(replicas.iter().map(usage)).collect::<Vec<_>>(),
            );
        }
        let cpu = || -> Result<Vec<Vec<f64>>> {
            watched.iter().map(|all| all.iter().map(|process| process.cpu_seconds()).collect()).collect()
        };
        let (began, before) = (Timestamp::now(), cpu()?);
        // A whole cycle of long watches.
        tokio::time::sleep(Duration::from_secs(effort.pick(50, 12))).await;
        let (ended, after) = (Timestamp::now(), cpu()?);

        let span = seconds(began, ended);
        for (index, (Setup { label, .. }, stage)) in SETUPS.iter().zip(&stages).enumerate() {
            let counted = [
                (REQUESTS, Requests::all()),
                (WATCHES, Requests::watches()),
                (LEASE_WRITES, Requests::writes().resource("leases")),
            ];
            for (what, requests) in counted {
                let made = stage
                    .plane
                    .audit(requests)?
                    .into_iter()
                    .filter(|it| (began..ended).contains(&it.received));
                samples.add(what, label, made.count() as f64 / span);
            }
            let mut millicores =
                after[index].iter().zip(&before[index]).map(|(to, from)| 1000.0 * (to - from) / span);
            samples.add(SERVER_CPU, label, millicores.next().context("no API server")?);
            if let Some(busiest) = millicores.reduce(f64::max) {
                samples.add(REPLICA_CPU, label, busiest);
                let memory = rings[index].iter().map(|replica| usage(replica).resident_mib());
                samples.add(
                    REPLICA_MEMORY,
                    label,
                    memory.collect::<Result<Vec<_>>>()?.into_iter().fold(0.0, f64::max),
                );
            }
        }
        drop(rings);
        try_join_all(stages.iter().map(Stage::forget_leaders)).await?;
    }
    Ok(samples)
}

pub fn describe(samples: &Samples) -> Result<Section> {
    let columns = [
        (REQUESTS, 1),
        (WATCHES, 1),
        (LEASE_WRITES, 1),
        (SERVER_CPU, 0),
        (REPLICA_CPU, 1),
        (REPLICA_MEMORY, 0),
    ];
    let mut section = Section::default();
    section.table(
        &[&[""], &columns.map(|(what, _)| what)[..]].concat(),
        SETUPS
            .map(|it| row(it.label, columns.map(|(what, decimals)| samples.cell(what, it.label, decimals)))),
    );
    for (what, name) in
        [(REQUESTS, "Requests"), (LEASE_WRITES, "Lease writes"), (SERVER_CPU, "The API server's CPU")]
    {
        let ratio = samples.median(what, CLUSTER)? / samples.median(what, CLIENT_GO)?;
        section.at_most(&format!("{name} in cluster scope, to client-go's"), 1.0, ratio, "×");
    }
    section.at_most("Requests a second, 100 listed namespaces", 30.0, samples.median(REQUESTS, LISTED)?, "");
    section.at_most("Requests a second, wrapped client-go", 4.0, samples.median(REQUESTS, WRAPPED)?, "");
    section.at_most("Millicores a replica, cluster scope", 10.0, samples.median(REPLICA_CPU, CLUSTER)?, "");
    Ok(section)
}
