//! Two candidates of kube-leader-election try for the same expired Lease.

use std::time::Duration;

use anyhow::{Context, Result};
use dogwatch::testbed::ControlPlane;

use super::Effort;
use crate::contender::Contender::KubeRs;
use crate::contender::peer;
use crate::page::{Section, row};
use crate::samples::Samples;
use crate::stage::Stage;

const RACES: &str = "Races";
const DOUBLE_WINS: &str = "Double wins";

pub async fn measure(effort: Effort) -> Result<Samples> {
    let stage = Stage::new(ControlPlane::builder(), 0).await?;
    let (mut samples, wanted) = (Samples::default(), effort.pick(100, 10));
    for _ in 0..effort.runs() {
        let mut command = peer("race");
        command.arg(wanted.to_string()).env("KUBECONFIG", stage.plane.kubeconfig());
        let race = stage.spawn(command)?;
        race.wait(Duration::from_secs(120)).await?;
        samples.add(RACES, KubeRs, f64::from(wanted));
        samples.add(DOUBLE_WINS, KubeRs, race.log().trim().parse().with_context(|| race.log())?);
    }
    Ok(samples)
}

pub fn describe(samples: &Samples) -> Result<Section> {
    let mut section = Section::default();
    let rows = [RACES, DOUBLE_WINS].map(|what| row(what, [samples.cell(what, KubeRs, 0)]));
    section.table(&["", "kube-leader-election"], rows);
    Ok(section)
}
