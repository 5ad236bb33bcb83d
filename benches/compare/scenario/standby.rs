//! The takeover of an operator that has an election and starts slowly, bare and under `dogwatch wrap`.

#[path = "../../../tests/operators/widgets.rs"]
mod widgets;

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use dogwatch::testbed::{Comparison, Event, Trial};

use self::widgets::{Widgets, manifests};
use super::Effort;
use crate::contender::dogwatch_program;
use crate::page::{Section, row};
use crate::samples::Samples;

const START_SECONDS: u64 = 20;
const SIDES: [&str; 2] = ["bare", "wrapped"];
const EVENTS: [(&str, Trial); 3] = [
    ("The leader's pod is deleted", Trial::Terminate),
    ("Its node is cut off", Trial::Partition),
    ("Its watches get 403", Trial::WatchesForbidden),
];

pub async fn measure(effort: Effort) -> Result<Samples> {
    let start = format!("START_SECONDS={START_SECONDS}");
    let manifests = manifests(2, &["env", "ELECTION=leader", &start, "client-go-operator"]);
    // Half of this passes before the event, which is enough for a standby that starts only after the leader has.
    let aftermath = Duration::from_secs(START_SECONDS * 5 / 2);
    let comparison = Comparison::new(dogwatch_program(), manifests).aftermath(aftermath);
    let events = EVENTS.repeat(effort.runs());
    let faults: Vec<_> = events.iter().map(|&(_, trial)| Event::Fault(trial)).collect();

    let mut samples = Samples::default();
    for ((what, _), row) in events.into_iter().zip(comparison.run(&faults, &Widgets).await?.rows) {
        for (side, outcome) in SIDES.into_iter().zip(row.outcomes.map_err(|reason| anyhow!(reason))?) {
            match outcome.wait {
                Some(wait) => samples.add(what, side, wait.as_secs_f64()),
                None => ensure!(side == "bare", "{what}, and the wrapped operator never serves again"),
            }
        }
    }
    Ok(samples)
}

pub fn describe(samples: &Samples) -> Result<Section> {
    let mut section = Section::default();
    let [bare, wrapped] = SIDES;
    section.table(
        &["", bare, wrapped],
        EVENTS.map(|(what, _)| row(what, SIDES.map(|of| samples.cell(what, of, 1)))),
    );
    for (what, _) in EVENTS {
        // A takeover that included the start could not be this short.
        let limit =
            (samples.median(what, bare).unwrap_or(f64::INFINITY) + 2.0).min(START_SECONDS as f64 - 1.0);
        let took = samples.median(what, wrapped)?;
        let aim = "within 2 s of bare, and shorter than a start";
        section.target(what, aim, format!("{took:.1} s"), took <= limit);
    }
    Ok(section)
}
