//! One replica: a cold start, a restart, and then new Notebooks one by one.

use std::time::Duration;

use anyhow::{Context, Result};
use dogwatch::testbed::ControlPlane;
use jiff::Timestamp;

use super::Effort;
use crate::contender::Contender::{self, Dogwatch, Floor, Kopf, KubeRs};
use crate::contender::{stop, usage};
use crate::page::{Section, row};
use crate::samples::{Samples, quantile};
use crate::stage::objects::{Name, population};
use crate::stage::work::Work;
use crate::stage::{Stage, seconds};

const CONTENDERS: [Contender; 4] = [Dogwatch, KubeRs, Kopf, Floor];
const CONVERGED: &str = "Cold start to converged, s";
const CPU: &str = "Operator CPU, s";
const SERVER_CPU: &str = "API server CPU, s";
const MEMORY: &str = "Peak memory, MiB";
const WRITES: &str = "Writes per Notebook";
const REWRITES: &str = "Writes on restart";
const P50: &str = "Create to StatefulSet, p50, ms";
const P99: &str = "Create to StatefulSet, p99, ms";

pub async fn measure(effort: Effort) -> Result<Samples> {
    let mut samples = Samples::default();
    for _ in 0..effort.runs() {
        for contender in CONTENDERS {
            run(contender, effort.pick(2000, 200), &mut samples).await.context(contender)?;
        }
    }
    Ok(samples)
}

async fn run(contender: Contender, count: usize, samples: &mut Samples) -> Result<()> {
    let (stage, names) = (Stage::new(ControlPlane::builder(), 1).await?, population(0..count));
    stage.add_namespaces(&names).await?;
    stage.add_notebooks(&names).await?;

    let server = stage.api_server()?;
    let (started, server_cpu) = (Timestamp::now(), server.cpu_seconds()?);
    let replica = stage.start(contender, 0)?;
    samples.add(CONVERGED, contender, seconds(started, stage.served(&names, started).await?));
    usage(&replica).quiet().await?;
    samples.add(CPU, contender, usage(&replica).cpu_seconds()?);
    samples.add(SERVER_CPU, contender, server.cpu_seconds()? - server_cpu);
    samples.add(MEMORY, contender, usage(&replica).peak_mib()?);
    samples.add(WRITES, contender, stage.writes(started)?.len() as f64 / count as f64);
    if contender == Floor {
        return Ok(());
    }

    // One new Notebook shows when the replica is at work again.
    stop(replica).await?;
    let (restarted, sentinel) = (Timestamp::now(), [Name::new(0, "sentinel")]);
    stage.add_notebooks(&sentinel).await?;
    let replica = stage.start(contender, 0)?;
    stage.served(&sentinel, restarted).await?;
    usage(&replica).quiet().await?;
    let rewrites = stage.writes(restarted)?.iter().filter(|write| write.name != "sentinel").count();
    samples.add(REWRITES, contender, rewrites as f64);

    let (began, news): (_, Vec<_>) =
        (Timestamp::now(), (0..count / 10).map(|it| Name::new(it, "new")).collect());
    for name in &news {
        stage.add_notebook(name).await?;
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    stage.served(&news, began).await?;
    let latencies: Vec<_> = stage.latencies(Work::Notebooks, &news, began)?.into_iter().flatten().collect();
    for (what, fraction) in [(P50, 0.5), (P99, 0.99)] {
        samples.add(what, contender, 1000.0 * quantile(&latencies, fraction).context("no latency")?);
    }
    Ok(())
}

pub fn describe(samples: &Samples) -> Result<Section> {
    let mut section = Section::default();
    let rows = [
        (CONVERGED, 1),
        (CPU, 2),
        (SERVER_CPU, 1),
        (MEMORY, 0),
        (WRITES, 2),
        (REWRITES, 0),
        (P50, 1),
        (P99, 1),
    ];
    section.table(
        &[&[""], &CONTENDERS.map(Contender::name)[..]].concat(),
        rows.map(|(what, decimals)| row(what, CONTENDERS.map(|of| samples.cell(what, of, decimals)))),
    );
    let ratio =
        |what, peer: Contender| anyhow::Ok(samples.median(what, Dogwatch)? / samples.median(what, peer)?);
    section.at_most("Cold start, to the floor's", 1.1, ratio(CONVERGED, Floor)?, "×");
    section.at_most("Writes per Notebook, most", 3.0, samples.spread(WRITES, Dogwatch)?.most, "");
    section.at_most("Writes on restart, most", 0.0, samples.spread(REWRITES, Dogwatch)?.most, "");
    section.at_most("CPU, to kube-rs's", 0.8, ratio(CPU, KubeRs)?, "×");
    section.at_most("Create to StatefulSet at p50, to kube-rs's", 1.1, ratio(P50, KubeRs)?, "×");
    Ok(section)
}
