//! Operators under `dogwatch wrap`, beside the same ones bare.

mod operators;
mod proxy;

use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context, Result};

use super::Effort;
use crate::contender::dogwatch_program;
use crate::page::{Section, row};
use crate::samples::{Samples, quantile};
use crate::stage::Stage;

const BARE: &str = "bare";
const WRAPPED: &str = "wrapped";
const KOPF_START: &str = "kopf: cold start to converged, s";
const GO_START: &str = "client-go: cold start to converged, s";
const READ: &str = "A read, p50, ms";
const WRITE: &str = "A write, p50, ms";
const RATE: &str = "kopf with handlers that wait, one bare and four sharded: objects a second";
const STALLED: &str = "Peak memory of `wrap` while the operator reads none of 20,000 events, MiB";
const LISTED: &str = "The same after a LIST and a streaming list of them, MiB";
const SHARDED: &str = "The same in a new process, with `--shards`, MiB";

/// One replica of the ring that [`Stage::balanced`] waits for.
fn wrapped(stage: &Stage, index: usize, shards: u16, operator: &[impl AsRef<OsStr>]) -> Command {
    let mut command = Command::new(dogwatch_program());
    command.args(["wrap", "--ring=dogwatch", "--admin-addr=127.0.0.1:0"]);
    command
        .args([format!("--identity=replica-{index}"), format!("--shards={shards}")])
        .arg("--")
        .args(operator);
    command.env("KUBECONFIG", stage.users[index].kubeconfig());
    command
}

pub async fn measure(effort: Effort) -> Result<Samples> {
    let mut samples = Samples::default();
    proxy::measure(effort, &mut samples).await?;
    operators::measure(effort, &mut samples).await?;
    Ok(samples)
}

pub fn describe(samples: &Samples) -> Result<Section> {
    let mut section = Section::default();
    let rows = [
        (KOPF_START, 1),
        (GO_START, 1),
        (READ, 2),
        (WRITE, 2),
        (RATE, 1),
        (STALLED, 0),
        (LISTED, 0),
        (SHARDED, 0),
    ];
    let cells = |(what, decimals)| row(what, [BARE, WRAPPED].map(|of| samples.cell(what, of, decimals)));
    section.table(&["", BARE, WRAPPED], rows.map(cells));
    let medians = |what| anyhow::Ok((samples.median(what, BARE)?, samples.median(what, WRAPPED)?));
    for (what, aim) in
        [(KOPF_START, "kopf's cold start, to bare"), (GO_START, "client-go's cold start, to bare")]
    {
        let pairs = samples.values(what, BARE).iter().zip(samples.values(what, WRAPPED));
        let ratios: Vec<_> = pairs.map(|(bare, wrapped)| wrapped / bare).collect();
        section.at_most(aim, 1.1, quantile(&ratios, 0.5).context("no cold start")?, "×");
    }
    for (what, aim) in [(READ, "Added to a read at p50"), (WRITE, "Added to a write at p50")] {
        let (bare, wrapped) = medians(what)?;
        section.at_most(aim, 2.0, wrapped - bare, " ms");
    }
    let peak = samples.median(LISTED, WRAPPED)?.max(samples.median(SHARDED, WRAPPED)?);
    section.at_most("Memory at 20,000 objects", 30.0, peak, " MiB");
    let (one, four) = medians(RATE)?;
    section.target(
        "Four sharded replicas, to one",
        "at least 3×",
        format!("{:.2}×", four / one),
        four / one >= 3.0,
    );
    Ok(section)
}
