//! Real operators at work: their cold starts, and kopf's throughput on several shards.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use dogwatch::inspect;
use dogwatch::testbed::{ControlPlane, Process, Requests};
use http::Method;
use jiff::Timestamp;
use serde_json::Value;

use super::{BARE, GO_START, KOPF_START, RATE, WRAPPED, wrapped};
use crate::contender::{stop, usage};
use crate::samples::Samples;
use crate::scenario::{Effort, SHARDS};
use crate::stage::objects::{Name, deployment, population};
use crate::stage::{Stage, for_all, seconds, until};

const KOPF: &[&str] = &[
    "kopf",
    "run",
    "--quiet",
    "--standalone",
    "-A",
    concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/kopf_waiting.py"),
];

/// At its default of 20 requests a second, it would hide any cost of `wrap`.
const CLIENT_GO: &[&str] = &[
    "sh",
    "-c",
    r#"exec kube-controller-manager --controllers=deployment --secure-port=0 --kube-api-qps=10000 --kube-api-burst=10000 --kubeconfig "$KUBECONFIG""#,
];

const PAUSE: Duration = Duration::from_secs(1);

pub async fn measure(effort: Effort, samples: &mut Samples) -> Result<()> {
    // The machine's speed drifts by more than is to be measured, so each pair runs back to back.
    // Pairs still differ by a tenth, so the median needs many of them.
    let names = population(0..effort.pick(2000, 100));
    for pair in 0..effort.pick(15, 1) {
        for (what, operator) in [(KOPF_START, KOPF), (GO_START, CLIENT_GO)] {
            for of in if pair % 2 == 0 { [BARE, WRAPPED] } else { [WRAPPED, BARE] } {
                samples.add(what, of, cold_start(operator, of, &names).await?);
            }
        }
    }
    for of in [BARE, WRAPPED] {
        samples.add(RATE, of, rate(of, effort.pick(300, 40)).await?);
    }
    Ok(())
}

/// kopf's own login reads no token file.
fn bare(stage: &Stage, operator: &[&str]) -> Result<Command> {
    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(stage.users[0].kubeconfig())?)?;
    let user = &mut kubeconfig["users"][0]["user"];
    let token = std::fs::read_to_string(user["tokenFile"].as_str().context("no token file")?)?;
    *user = serde_json::json!({"token": token});
    let path = stage.plane.dir().join("bare.kubeconfig");
    std::fs::write(&path, kubeconfig.to_string())?;
    let mut command = Command::new(operator[0]);
    command.args(&operator[1..]).env("KUBECONFIG", path);
    Ok(command)
}

async fn cold_start(operator: &[&str], of: &str, names: &[Name]) -> Result<f64> {
    let stage = Stage::new(ControlPlane::builder(), 1).await?;
    stage.add_namespaces(names).await?;
    let add_deployment = async |name: &Name| {
        let path = format!("/apis/apps/v1/namespaces/{}/deployments", name.namespace);
        stage.send(Method::POST, &path, &deployment(name)).await.map(drop)
    };
    if operator == KOPF {
        stage.add_notebooks(names).await?
    } else {
        for_all(names, add_deployment).await?
    }

    let mut command = if of == BARE { bare(&stage, operator)? } else { wrapped(&stage, 0, 1, operator) };
    command.env("WAIT_SECONDS", "0");
    let (started, replica) = (Timestamp::now(), stage.spawn(command)?);
    let done = until("the cold start", PAUSE * 2, async || match operator == KOPF {
        true => stage.done_at("notebooks", names, started),
        false => {
            let mut made = stage.plane.audit(Requests::verb("create").resource("replicasets"))?;
            made.retain(|write| write.succeeded());
            Ok(made.iter().map(|write| write.answered).max().filter(|_| made.len() >= names.len()))
        }
    });
    let took = seconds(started, done.await?);
    stop(replica).await?;
    Ok(took)
}

/// One Notebook to a namespace, from the first create until the last is served.
async fn rate(of: &str, count: usize) -> Result<f64> {
    let replicas = if of == BARE { 1 } else { 4 };
    let stage = Stage::new(ControlPlane::builder(), replicas).await?;
    let names: Vec<_> = (0..count).map(|team| Name::new(team, "waits")).collect();
    stage.add_namespaces(&names).await?;
    let start = |index| {
        let mut command = if of == BARE { bare(&stage, KOPF)? } else { wrapped(&stage, index, SHARDS, KOPF) };
        command.env("WAIT_SECONDS", "0.4");
        stage.spawn(command)
    };
    let processes = (0..replicas).map(start).collect::<Result<Vec<Process>>>()?;
    if of == WRAPPED {
        stage.balanced(replicas).await?;
        let is_at_work =
            |member: &inspect::Member| member.operator.as_ref().is_some_and(|it| !it.watches.is_empty());
        let members = async || anyhow::Ok(stage.rig().status().await?.members);
        until("every operator", PAUSE, async || Ok(members().await?.iter().all(is_at_work).then_some(())))
            .await?;
    }
    usage(&processes[0]).quiet().await?;

    let began = Timestamp::now();
    stage.add_notebooks(&names).await?;
    let done = until("the batch", PAUSE, async || stage.done_at("notebooks", &names, began)).await?;
    for process in processes {
        stop(process).await?;
    }
    Ok(count as f64 / seconds(began, done))
}
