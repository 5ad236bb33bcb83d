//! A fixed batch of reconciles that wait and write nothing, on one replica and on four.

use std::convert::Infallible;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use dogwatch::testbed::ControlPlane;
use dogwatch::{Action, Ring, Settings};
use futures::{FutureExt, stream};
use http::Method;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher;
use serde_json::json;
use tokio::time::sleep;

use super::Effort;
use crate::page::{Section, row};
use crate::samples::Samples;
use crate::stage::objects::Name;
use crate::stage::{Stage, for_all, seconds, until};

const RATE: &str = "Reconciles a second";
const REPLICAS: [usize; 3] = [1, 2, 4];
const NAMESPACES: usize = 1000;
const WAIT: Duration = Duration::from_millis(50);
const CONCURRENCY: u16 = 8;
/// The batch begins when this file appears in the working directory.
const GO: &str = "go";

fn batch() -> Vec<Name> {
    (0..NAMESPACES).flat_map(|team| ["one", "two"].map(|name| Name::new(team, name))).collect()
}

/// An operator on the library, which prints the time at which each reconcile of the batch ends.
pub async fn operate(identity: &str) -> Result<()> {
    let ring = Ring::new(Settings::new("dogwatch").identity(identity), kube::Config::infer().await?)?;
    let triggers = async {
        while !Path::new(GO).exists() {
            sleep(Duration::from_millis(5)).await;
        }
        stream::iter(batch().into_iter().map(|it| ObjectRef::new(&it.name).within(&it.namespace)))
    };
    let reconcile = async |_: Arc<ConfigMap>, _| {
        if Path::new(GO).exists() {
            sleep(WAIT).await;
            println!("{}", Timestamp::now());
        }
        Ok::<_, Infallible>(Action::await_change())
    };
    ring.controller::<ConfigMap>(watcher::Config::default())
        .concurrency(CONCURRENCY)
        .reconcile_on(triggers.flatten_stream())
        .reconcile(reconcile, |_, _, _| Action::await_change(), Arc::new(()));
    Ok(ring.run().await?)
}

pub async fn measure(effort: Effort) -> Result<Samples> {
    let (stage, batch) = (Stage::new(ControlPlane::builder(), 4).await?, batch());
    stage.add_namespaces(&batch).await?;
    for_all(&batch, async |it| {
        let path = format!("/api/v1/namespaces/{}/configmaps", it.namespace);
        stage.send(Method::POST, &path, &json!({"metadata": {"name": it.name}})).await.map(drop)
    })
    .await?;
    let mut samples = Samples::default();
    for _ in 0..effort.runs() {
        for replicas in REPLICAS {
            samples.add(RATE, replicas, batch.len() as f64 / run(&stage, replicas, batch.len()).await?);
        }
    }
    Ok(samples)
}

/// Seconds until the last replica has finished its share.
async fn run(stage: &Stage, replicas: usize, batch: usize) -> Result<f64> {
    let mut processes = Vec::new();
    for (index, user) in stage.users.iter().enumerate().take(replicas) {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(format!("--waiting-operator=replica-{index}"));
        command.env("KUBECONFIG", user.kubeconfig()).current_dir(stage.plane.dir());
        processes.push(stage.spawn(command)?);
    }
    stage.balanced(replicas).await?;
    // Acquiring a shard reconciles all of it, which is not part of the batch.
    sleep(Duration::from_secs(2)).await;

    let (go, began) = (stage.plane.dir().join(GO), Timestamp::now());
    std::fs::write(&go, "")?;
    let ends = until("the batch", Duration::from_millis(500), async || {
        let logs: String = processes.iter().map(|process| process.log()).collect();
        let ends: Vec<Timestamp> = logs.lines().filter_map(|line| line.parse().ok()).collect();
        Ok((ends.len() >= batch).then_some(ends))
    })
    .await?;
    drop(processes);
    std::fs::remove_file(go)?;
    stage.forget_leaders().await?;
    Ok(seconds(began, ends.into_iter().max().context("an empty batch")?))
}

pub fn describe(samples: &Samples) -> Result<Section> {
    let mut section = Section::default();
    section.table(&["Replicas", RATE], REPLICAS.map(|it| row(&it.to_string(), [samples.cell(RATE, it, 0)])));
    let gain = samples.median(RATE, 4)? / samples.median(RATE, 1)?;
    section.target("Four replicas, to one", "at least 3.3×", format!("{gain:.2}×"), gain >= 3.3);
    Ok(section)
}
