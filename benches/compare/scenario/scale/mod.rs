//! One cluster that grows, with a StatefulSet, a Service and a running pod for every Notebook.

mod ring;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use dogwatch::testbed::ControlPlane;
use jiff::Timestamp;

use self::ring::{REPLICAS, Ring, Trouble, in_each_shard};
use super::{Effort, LEASE_SECONDS};
use crate::contender::Contender::{Dogwatch, KubeRs};
use crate::contender::usage;
use crate::page::{Section, row};
use crate::plot::Bars;
use crate::samples::{Samples, figure};
use crate::stage::objects::{Name, population};
use crate::stage::{Stage, seconds, until};
use crate::usage::Usage;

const CREATING: &str = "One replica: CPU to give all their children, s (one run)";
const LOADED: &str = "One replica: start to first write, s";
const LOADING: &str = "One replica: CPU to start and check all, s";
const ALONE: &str = "One replica: peak memory, MiB";
const SETTLED: &str = "Largest of three: memory after a start together, MiB";
const SMALLEST: &str = "Smallest of three: memory after a start together, MiB";
const TAKING: &str = "Largest of three: peak memory while one is replaced, MiB";
const RETURNED: &str = "Largest of three: memory after that, MiB";
const TAKEOVER: &str = "Takeover of silent watches, s";
const KILLED: &str = "Takeover after SIGKILL, s";
const SINGLETON: &str = "kube-rs: memory, MiB";
const ROLLING: &str = "longest wait in a rolling update";
const ROWS: [(&str, usize); 11] = [
    (CREATING, 1),
    (LOADED, 1),
    (LOADING, 1),
    (ALONE, 0),
    (SMALLEST, 0),
    (SETTLED, 0),
    (TAKING, 0),
    (RETURNED, 0),
    (SINGLETON, 0),
    (TAKEOVER, 1),
    (KILLED, 1),
];
/// How long a replica may take to return freed memory to the system.
const GIVING_BACK: Duration = Duration::from_secs(5);
const LIST_DELAY: Duration = Duration::from_secs(30);
/// Each with its target, in seconds.
const WITH_SLOW_LISTS: [(Trouble, &str, f64); 4] = [
    (Trouble::Forbidden, "LISTs 30 s late, watches get 403", 4.0),
    (Trouble::Silent, "LISTs 30 s late, silent watches", LEASE_SECONDS),
    (Trouble::Terminated, "LISTs 30 s late, SIGTERM", 2.0),
    (Trouble::Killed, "LISTs 30 s late, SIGKILL", LEASE_SECONDS),
];

pub async fn measure(effort: Effort) -> Result<Samples> {
    let plane = ControlPlane::builder()
        .memory_gib(13)
        .api_server_arg("--feature-gates=MutatingAdmissionPolicy=true")
        .api_server_arg("--runtime-config=admissionregistration.k8s.io/v1beta1=true");
    let stage = Stage::new(plane, REPLICAS + 1).await?;
    stage.plane.apply(include_str!("../../stage/headless.yaml")).await?;
    let (mut samples, mut reached, mut cpu_so_far) = (Samples::default(), 0, 0.0);
    let [small, large, largest] = effort.pick([2000, 20_000, 50_000], [200, 300, 400]);
    for (size, runs) in [(small, effort.runs()), (large, effort.runs()), (largest, 1)] {
        // Each step's replica also reads those of the earlier steps, which are counted already.
        let rereading = if reached == 0 { 0.0 } else { samples.median(LOADING, reached)? };
        cpu_so_far += grow(&stage, &population(reached..size)).await? - rereading;
        samples.add(CREATING, size, cpu_so_far);
        reached = size;
        for run in 1..=runs {
            alone(&stage, size, &mut samples).await?;
            let mut ring = Ring::start(&stage).await?;
            takeovers(&mut ring, size, &mut samples).await?;
            if (size, run) == (large, runs) {
                upheavals(&mut ring, size, &mut samples).await?;
            }
            ring.end().await?;
            singleton(&stage, size, &mut samples).await?;
        }
    }
    Ok(samples)
}

/// Returns the CPU time of the replica that gave the new Notebooks their children.
async fn grow(stage: &Stage, names: &[Name]) -> Result<f64> {
    stage.add_namespaces(names).await?;
    stage.add_notebooks(names).await?;
    let started = Timestamp::now();
    let replica = stage.start(Dogwatch, 0)?;
    stage.served(names, started).await?;
    usage(&replica).quiet().await?;
    let cpu = usage(&replica).cpu_seconds()?;
    // The replica reports the pods too, so that the later measurements find nothing to write.
    let podless_until = Timestamp::now();
    stage.add_pods(names).await?;
    let reported = async || stage.done_at("notebooks", names, podless_until);
    until("the pods to be reported", Duration::from_secs(5), reported).await?;
    usage(&replica).quiet().await?;
    drop(replica);
    stage.forget_leaders().await.map(|()| cpu)
}

async fn alone(stage: &Stage, size: usize, samples: &mut Samples) -> Result<()> {
    let probes = in_each_shard("probe");
    stage.add_namespaces(&probes).await?;
    stage.add_notebooks(&probes).await?;
    let started = Timestamp::now();
    let replica = stage.start(Dogwatch, 0)?;
    stage.served(&probes, started).await?;
    usage(&replica).quiet().await?;
    let first = stage.writes(started)?.first().context("no write")?.answered;
    samples.add(LOADED, size, seconds(started, first));
    samples.add(LOADING, size, usage(&replica).cpu_seconds()?);
    samples.add(ALONE, size, usage(&replica).peak_mib()?);
    drop(replica);
    stage.forget_leaders().await
}

async fn takeovers(ring: &mut Ring<'_>, size: usize, samples: &mut Samples) -> Result<()> {
    tokio::time::sleep(GIVING_BACK).await;
    let settled = ring.memory(Usage::resident_mib)?;
    samples.add(SETTLED, size, settled.most);
    samples.add(SMALLEST, size, settled.least);

    ring.reset_peaks()?;
    samples.add(TAKEOVER, size, ring.suffer(Trouble::Silent).await?);
    ring.repair().await?;
    tokio::time::sleep(GIVING_BACK).await;
    samples.add(TAKING, size, ring.memory(Usage::peak_mib)?.most);
    samples.add(RETURNED, size, ring.memory(Usage::resident_mib)?.most);
    samples.add(KILLED, size, ring.suffer(Trouble::Killed).await?);
    Ok(())
}

async fn upheavals(ring: &mut Ring<'_>, size: usize, samples: &mut Samples) -> Result<()> {
    ring.repair().await?;
    samples.add(ROLLING, size, ring.roll().await?);
    for (index, (trouble, what, _)) in WITH_SLOW_LISTS.into_iter().enumerate() {
        if index > 0 {
            ring.repair().await?;
        }
        ring.delay_lists(LIST_DELAY);
        samples.add(what, size, ring.suffer(trouble).await?);
    }
    Ok(())
}

/// It goes on to apply every child again, which takes minutes and no more memory.
async fn singleton(stage: &Stage, size: usize, samples: &mut Samples) -> Result<()> {
    let started = Timestamp::now();
    let replica = stage.start(KubeRs, 0)?;
    // A reconcile ends only once the pods are listed, so more writes than there are workers show
    // that both caches are full.
    let has_loaded = async || Ok((stage.writes(started)?.len() > 100).then_some(()));
    until("kube-rs to fill its caches", Duration::from_secs(2), has_loaded).await?;
    samples.add(SINGLETON, size, usage(&replica).level_mib().await?);
    drop(replica);
    stage.forget_leaders().await
}

/// A quarter more than the peak, in steps of 64 MiB.
fn request_mib(peak: f64) -> f64 {
    (peak * 1.25 / 64.0).ceil() * 64.0
}

pub fn describe(samples: &Samples) -> Result<Section> {
    let sizes = samples.sizes(SETTLED);
    let [small, large, largest] = sizes[..] else { bail!("three sizes were not measured") };
    let label = |size: usize| figure(size as f64, 0);
    let mut section = Section::default();
    let columns = sizes.iter().copied().map(label);
    let cells = |(what, decimals)| row(what, sizes.iter().map(|size| samples.cell(what, size, decimals)));
    let mut rows = Vec::from(ROWS.map(cells));
    let peak = |size| anyhow::Ok(samples.median(ALONE, size)?.max(samples.median(TAKING, size)?));
    let peaks: Vec<_> = sizes.iter().map(peak).collect::<Result<_>>()?;
    rows.push(row("**Memory to request**", peaks.into_iter().map(|peak| format!("{}Mi", request_mib(peak)))));
    section.table(&row("Notebooks", columns).iter().map(String::as_str).collect::<Vec<_>>(), rows);

    let mut groups = Vec::new();
    for &size in &sizes {
        let of = |what| samples.spread(what, size);
        groups.push((format!("{} Notebooks", label(size)), [of(SETTLED)?, of(SINGLETON)?, of(TAKING)?]));
    }
    let bars = Bars {
        title: "MiB of the largest replica: median, and least to most",
        series: ["dogwatch, settled", "kube-rs", "dogwatch, in a takeover"],
        longest: groups.iter().flat_map(|(_, spreads)| spreads).map(|it| it.most).fold(1.0, f64::max),
        groups,
        label: &|mib| figure(mib, 0),
        mark: None,
    };
    section.plot("scale", "The memory rows as bars", bars.to_svg()?);

    let (at, growth) = (label(large), format!("from {} to {}", label(small), label(large)));
    let share = |what| anyhow::Ok(samples.median(what, large)? / samples.median(SINGLETON, large)?);
    let grown = |what| anyhow::Ok(samples.median(what, large)? / samples.median(what, small)?);
    section.at_most(&format!("Memory settled at {at}, to kube-rs's"), 0.25, share(SETTLED)?, "×");
    section.at_most(
        &format!("Memory once a replica is replaced at {at}, to kube-rs's"),
        0.25,
        share(RETURNED)?,
        "×",
    );
    section.at_most(&format!("Memory in a takeover at {at}, to kube-rs's"), 0.6, share(TAKING)?, "×");
    section.at_most(&format!("CPU to give all their children, {growth}"), 11.0, grown(CREATING)?, "×");
    section.at_most(&format!("CPU to start and check all, {growth}"), 11.0, grown(LOADING)?, "×");
    section.at_most(&format!("Memory of one replica, {growth}"), 11.0, grown(ALONE)?, "×");
    for (what, name) in [(TAKEOVER, "silent watches"), (KILLED, "SIGKILL")] {
        for size in [large, largest] {
            let worst = samples.spread(what, size)?.most;
            section.at_most(
                &format!("Worst takeover at {}: {name}", label(size)),
                LEASE_SECONDS,
                worst,
                " s",
            );
        }
        section.at_most(&format!("Median takeover, {growth}: {name}"), 1.2, grown(what)?, "×");
    }
    let slow_lists = WITH_SLOW_LISTS.map(|(_, what, limit)| (what, limit));
    for (what, limit) in slow_lists.into_iter().chain([(ROLLING, 2.0)]) {
        section.at_most(&format!("At {at}: {what}"), limit, samples.median(what, large)?, " s");
    }
    Ok(section)
}
