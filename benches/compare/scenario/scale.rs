//! One cluster that grows, with a StatefulSet, a Service and a running pod for every Notebook.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use dogwatch::shard_of;
use dogwatch::testbed::{ControlPlane, Fault, Process, Requests};
use futures::future::try_join_all;
use jiff::Timestamp;

use super::{Effort, LEASE_SECONDS, SHARDS};
use crate::contender::Contender::{Dogwatch, KubeRs};
use crate::contender::usage;
use crate::page::{Section, row};
use crate::plot::Bars;
use crate::samples::{Samples, Spread, figure};
use crate::stage::objects::{Name, namespace, population};
use crate::stage::{Stage, seconds, until};
use crate::usage::Usage;

const REPLICAS: usize = 3;
const CREATING: &str = "One replica: CPU to give all their children, s (one run)";
const LOADED: &str = "One replica: start to first write, s";
const LOADING: &str = "One replica: CPU to start and check all, s";
const ALONE: &str = "One replica: peak memory, MiB";
const SETTLED: &str = "Largest of three: memory settled, MiB";
const SMALLEST: &str = "Smallest of three: memory settled, MiB";
const TAKING: &str = "Largest of three: peak memory in a takeover, MiB";
const TAKEOVER: &str = "Takeover of silent watches, s";
const SINGLETON: &str = "kube-rs: memory, MiB";
const ROWS: [(&str, usize); 9] = [
    (CREATING, 1),
    (LOADED, 1),
    (LOADING, 1),
    (ALONE, 0),
    (SMALLEST, 0),
    (SETTLED, 0),
    (TAKING, 0),
    (SINGLETON, 0),
    (TAKEOVER, 1),
];
const ON_PAPER: usize = 100_000;

pub async fn measure(effort: Effort) -> Result<Samples> {
    let plane = ControlPlane::builder()
        .memory_gib(10)
        .api_server_arg("--feature-gates=MutatingAdmissionPolicy=true")
        .api_server_arg("--runtime-config=admissionregistration.k8s.io/v1beta1=true");
    let stage = Stage::new(plane, REPLICAS).await?;
    stage.plane.apply(include_str!("../stage/headless.yaml")).await?;
    let (mut samples, mut reached, mut cpu_so_far) = (Samples::default(), 0, 0.0);
    for &size in effort.pick(&[2000, 5000, 20_000][..], &[200, 400]) {
        // Each step's replica also reads those of the earlier steps, which are counted already.
        let rereading = if reached == 0 { 0.0 } else { samples.median(LOADING, reached)? };
        cpu_so_far += grow(&stage, &population(reached..size)).await? - rereading;
        samples.add(CREATING, size, cpu_so_far);
        reached = size;
        for _ in 0..effort.runs() {
            alone(&stage, size, &mut samples).await?;
            ring(&stage, size, &mut samples).await?;
            singleton(&stage, size, &mut samples).await?;
        }
    }
    Ok(samples)
}

/// Returns the CPU time of the replica that gave the new Notebooks their children.
async fn grow(stage: &Stage, names: &[Name]) -> Result<f64> {
    stage.add_namespaces(names).await?;
    stage.add_pods(names).await?;
    stage.add_notebooks(names).await?;
    let started = Timestamp::now();
    let replica = stage.start(Dogwatch, 0)?;
    stage.served(names, started).await?;
    usage(&replica).quiet().await?;
    let cpu = usage(&replica).cpu_seconds()?;
    drop(replica);
    stage.forget_leaders().await.map(|()| cpu)
}

/// Creates a Notebook in each shard.
async fn add_probes(stage: &Stage) -> Result<Vec<Name>> {
    let name = format!("probe-{}", Timestamp::now().as_millisecond());
    let team_in = |shard| (0..).find(|&team| shard_of(&namespace(team), SHARDS) == shard);
    let probes: Vec<_> = (0..SHARDS).filter_map(team_in).map(|team| Name::new(team, &name)).collect();
    stage.add_namespaces(&probes).await?;
    stage.add_notebooks(&probes).await.map(|()| probes)
}

async fn alone(stage: &Stage, size: usize, samples: &mut Samples) -> Result<()> {
    let probes = add_probes(stage).await?;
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

async fn ring(stage: &Stage, size: usize, samples: &mut Samples) -> Result<()> {
    let proxy = stage.users[0].proxy()?;
    let victim = stage.spawn(Dogwatch.command(0, proxy.kubeconfig()))?;
    let replicas = [victim, stage.start(Dogwatch, 1)?, stage.start(Dogwatch, 2)?];
    stage.balanced(REPLICAS).await?;
    try_join_all(replicas.iter().map(|replica| usage(replica).quiet())).await?;
    let settled = spread(&replicas, Usage::resident_mib)?;
    samples.add(SETTLED, size, settled.most);
    samples.add(SMALLEST, size, settled.least);

    tokio::time::sleep(Duration::from_millis(fastrand::u64(0..4000))).await;
    replicas.iter().try_for_each(|replica| usage(replica).reset_peak())?;
    proxy.inject(Requests::watches(), Fault::Silence);
    let struck = Timestamp::now();
    let probes = add_probes(stage).await?;
    let done = async || stage.done_at("statefulsets", &probes, struck);
    samples.add(TAKEOVER, size, seconds(struck, until("a takeover", Duration::from_secs(2), done).await?));
    try_join_all(replicas.iter().map(|replica| usage(replica).quiet())).await?;
    samples.add(TAKING, size, spread(&replicas, Usage::peak_mib)?.most);
    drop(replicas);
    stage.forget_leaders().await
}

fn spread(replicas: &[Process], read: fn(Usage) -> Result<f64>) -> Result<Spread> {
    let values: Vec<_> = replicas.iter().map(usage).map(read).collect::<Result<_>>()?;
    Spread::of(&values).context("no replica")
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

/// Continues the line through the medians at the two largest sizes.
fn extrapolate(samples: &Samples, what: &str) -> Result<f64> {
    let [.., near, far] = samples.sizes(what)[..] else {
        bail!("{what} was measured at fewer than two sizes")
    };
    let slope = (samples.median(what, far)? - samples.median(what, near)?) / (far - near) as f64;
    Ok(samples.median(what, far)? + slope * (ON_PAPER - far) as f64)
}

/// A quarter more than the peak, in steps of 64 MiB.
fn request_mib(peak: f64) -> f64 {
    (peak * 1.25 / 64.0).ceil() * 64.0
}

pub fn describe(samples: &Samples) -> Result<Section> {
    let sizes = samples.sizes(SETTLED);
    let (&small, &large) = sizes.first().zip(sizes.last()).context("no size was measured")?;
    let label = |size: usize| figure(size as f64, 0);
    let mut section = Section::default();
    let columns = sizes.iter().copied().map(label).chain([format!("{}, on paper", label(ON_PAPER))]);
    let mut rows = Vec::new();
    for (what, decimals) in ROWS {
        let measured = sizes.iter().map(|size| samples.cell(what, size, decimals));
        rows.push(row(what, measured.chain([format!("*{}*", figure(extrapolate(samples, what)?, 0))])));
    }
    let peaks: Vec<_> = sizes.iter().map(|size| samples.median(ALONE, size)).collect::<Result<_>>()?;
    let requests = peaks.into_iter().map(|peak| format!("{}Mi", request_mib(peak)));
    let on_paper = format!("*{}Mi*", request_mib(extrapolate(samples, ALONE)?));
    rows.push(row("**Memory to request**", requests.chain([on_paper])));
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
    section.at_most(&format!("Memory settled at {at}, to kube-rs's"), 0.35, share(SETTLED)?, "×");
    section.at_most(&format!("Memory in a takeover at {at}, to kube-rs's"), 0.6, share(TAKING)?, "×");
    section.at_most(&format!("CPU to give all their children, {growth}"), 11.0, grown(CREATING)?, "×");
    section.at_most(&format!("CPU to start and check all, {growth}"), 11.0, grown(LOADING)?, "×");
    section.at_most(&format!("Memory of one replica, {growth}"), 11.0, grown(ALONE)?, "×");
    let worst = samples.spread(TAKEOVER, large)?.most;
    section.at_most(&format!("Worst takeover at {at}"), LEASE_SECONDS, worst, " s");
    Ok(section)
}
