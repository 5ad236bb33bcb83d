//! One namespace makes Notebooks as fast as it can, while another makes one now and then.

use std::time::Duration;

use anyhow::{Context, Result};
use dogwatch::testbed::ControlPlane;
use futures::FutureExt;
use jiff::Timestamp;
use tokio::time::sleep;

use super::Effort;
use crate::contender::Contender::{self, Dogwatch, KubeRs};
use crate::page::{Section, row};
use crate::samples::{Samples, figure, quantile};
use crate::stage::Stage;
use crate::stage::objects::Name;
use crate::stage::work::Work;

const CONTENDERS: [Contender; 2] = [Dogwatch, KubeRs];
const MEDIAN: &str = "Create to StatefulSet elsewhere, p50, s";
const WORST: &str = "Create to StatefulSet elsewhere, worst, s";
const CUT_OFF: f64 = 10.0;

pub async fn measure(effort: Effort) -> Result<Samples> {
    let mut samples = Samples::default();
    for _ in 0..effort.runs() {
        for contender in CONTENDERS {
            let waits = run(contender, effort.pick(5000, 500)).await.context(contender)?;
            for (what, fraction) in [(MEDIAN, 0.5), (WORST, 1.0)] {
                samples.add(what, contender, quantile(&waits, fraction).context("no probe")?);
            }
        }
    }
    Ok(samples)
}

async fn run(contender: Contender, count: usize) -> Result<Vec<f64>> {
    let stage = Stage::new(ControlPlane::builder(), 1).await?;
    let (began, firsts) = (Timestamp::now(), [0, 1].map(|team| Name::new(team, "first")));
    stage.add_namespaces(&firsts).await?;
    stage.add_notebooks(&firsts).await?;
    let _replica = stage.start(contender, 0)?;
    stage.served(&firsts, began).await?;

    let flood: Vec<_> = (0..count).map(|number| Name::new(0, format!("flood-{number}"))).collect();
    // The backlog is at its longest when the flood ends.
    let flooding =
        stage.add_notebooks(&flood).then(|outcome| sleep(Duration::from_secs(3)).map(|()| outcome));
    let mut probes = Vec::new();
    let probing = async {
        loop {
            sleep(Duration::from_millis(500)).await;
            let probe = Name::new(1, format!("probe-{}", probes.len()));
            stage.add_notebook(&probe).await?;
            probes.push(probe);
        }
    };
    tokio::select! {
        outcome = flooding => outcome?,
        failure = probing => return failure,
    }
    let cut_off = tokio::time::Instant::now() + Duration::from_secs_f64(CUT_OFF);
    while stage.done_at("statefulsets", &probes, began)?.is_none() && tokio::time::Instant::now() < cut_off {
        sleep(Duration::from_secs(1)).await;
    }
    Ok(stage
        .latencies(Work::Notebooks, &probes, began)?
        .into_iter()
        .map(|wait| wait.unwrap_or(CUT_OFF).min(CUT_OFF))
        .collect())
}

pub fn describe(samples: &Samples) -> Result<Section> {
    let cell = |what, of| match samples.spread(what, of) {
        Ok(spread) if spread.least >= CUT_OFF => format!("over {}", figure(CUT_OFF, 0)),
        _ => samples.cell(what, of, 2),
    };
    let mut section = Section::default();
    section.table(
        &["", "dogwatch", "kube-rs"],
        [MEDIAN, WORST].map(|what| row(what, CONTENDERS.map(|of| cell(what, of)))),
    );
    section.at_most("Worst of all runs", 2.0, samples.spread(WORST, Dogwatch)?.most, " s");
    Ok(section)
}
