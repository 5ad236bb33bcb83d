//! What three replicas cost while nothing changes: the price of short watches.

use std::time::Duration;

use anyhow::{Context, Result};
use dogwatch::testbed::{ControlPlane, Requests};
use futures::future::try_join_all;
use jiff::Timestamp;

use super::Effort;
use crate::contender::Contender::{self, Dogwatch, KubeRs};
use crate::contender::usage;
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
    args: &'static [&'static str],
}

const CLUSTER: &str = "dogwatch, cluster scope";
const NO_STANDBYS: &str = "The same with `--standbys 0`";
const SETUPS: [Setup; 7] = [
    Setup { label: "No operator", contender: None, listed: 0, args: &[] },
    Setup { label: "kube-rs", contender: Some(KubeRs), listed: 0, args: &[] },
    Setup { label: CLUSTER, contender: Some(Dogwatch), listed: 0, args: &[] },
    Setup { label: NO_STANDBYS, contender: Some(Dogwatch), listed: 0, args: &["--standbys=0"] },
    Setup { label: "dogwatch, 10 listed namespaces", contender: Some(Dogwatch), listed: 10, args: &[] },
    Setup { label: "dogwatch, 100 listed namespaces", contender: Some(Dogwatch), listed: 100, args: &[] },
    Setup {
        label: "The same with `--standbys 1`",
        contender: Some(Dogwatch),
        listed: 100,
        args: &["--standbys=1"],
    },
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
                command.args(setup.args);
                replicas.push(stage.spawn(command)?);
            }
            if setup.contender == Some(Dogwatch) {
                stage.balanced(REPLICAS).await?;
            }
            rings.push(replicas);
        }
        tokio::time::sleep(Duration::from_secs(10)).await;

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
        // Whole numbers of windows and of renewals.
        tokio::time::sleep(Duration::from_secs(effort.pick(48, 12))).await;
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
    section.at_most("Lease writes a second, cluster scope", 6.0, samples.median(LEASE_WRITES, CLUSTER)?, "");
    section.at_most("Requests a second, cluster scope", 16.0, samples.median(REQUESTS, CLUSTER)?, "");
    let added = samples.median(REQUESTS, CLUSTER)? - samples.median(REQUESTS, NO_STANDBYS)?;
    let added = (added * 10.0).round().max(0.0) / 10.0;
    section.at_most("Requests a second that standbys add, cluster scope", 0.0, added, "");
    section.at_most("Millicores a replica, cluster scope", 10.0, samples.median(REPLICA_CPU, CLUSTER)?, "");
    Ok(section)
}
