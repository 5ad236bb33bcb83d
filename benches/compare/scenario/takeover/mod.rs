//! Three replicas, a fault, and the time until new work is served in every namespace.

mod trial;

use std::cell::RefCell;
use std::collections::BTreeMap;

use anyhow::{Context, Result};
use dogwatch::testbed::ControlPlane;
use futures::future::try_join_all;
use tokio::time::sleep;

use self::trial::{CUT_OFF, OUTAGE, REPLICAS, Trouble, trial};
use super::{Effort, LEASE_SECONDS};
use crate::contender::Contender::{
    self, ClientGo, Dogwatch, Kopf, KubeRs, QuickClientGo, QuickKopf, QuickKubeRs,
};
use crate::page::{Section, row};
use crate::plot::Bars;
use crate::samples::{Samples, Spread, figure};
use crate::stage::Stage;

const CONTENDERS: [Contender; 7] = [Dogwatch, KubeRs, Kopf, ClientGo, QuickKubeRs, QuickKopf, QuickClientGo];
const AT_DEFAULTS: [Contender; 4] = [Dogwatch, KubeRs, Kopf, ClientGo];
const LANES: usize = 10;
/// On SIGTERM, being this much slower still counts as level.
const LEVEL: f64 = 0.25;

const TROUBLES: [(Trouble, &str); 11] = [
    (Trouble::Forbidden, "Watches get 403"),
    (Trouble::Silent, "All watches go silent"),
    (Trouble::OneSilent, "The Pod watch alone goes silent"),
    (Trouble::OpenSilent, "Open watches go silent, new ones work"),
    (Trouble::Unauthorized, "Every request gets 401"),
    (Trouble::Partition, "Partition"),
    (Trouble::Killed, "SIGKILL"),
    (Trouble::Paused, "SIGSTOP"),
    (Trouble::Terminated, "SIGTERM"),
    (Trouble::AllForbidden, "All replicas lose their rights for 20 s"),
    (Trouble::ServerDown, "The API server is down for 20 s"),
];

type Trial = (Contender, (Trouble, &'static str));

pub async fn measure(effort: Effort) -> Result<Samples> {
    // Mixed, so that every contender meets the same load.
    let mut trials = Vec::new();
    for round in 0..effort.pick(5, 1) {
        for trouble in TROUBLES {
            let contenders = if round % 2 == 0 { &CONTENDERS[..] } else { &[Dogwatch] };
            trials.extend(contenders.iter().map(|&it| (it, trouble)));
        }
    }
    let stages = try_join_all((0..LANES).map(|_| Stage::new(ControlPlane::builder(), REPLICAS))).await?;
    let (samples, cut_off) = (RefCell::default(), effort.pick(CUT_OFF, 25.0));
    let mut by_lanes = BTreeMap::<usize, Vec<Trial>>::new();
    for trial @ (_, (trouble, _)) in trials {
        by_lanes.entry(lanes(trouble)).or_default().push(trial);
    }
    for (lanes, trials) in by_lanes {
        run(&stages[..lanes], trials, cut_off, &samples).await?;
    }
    Ok(samples.into_inner())
}

/// How many trials run at once, each on a control plane of its own. Most of them only wait.
fn lanes(trouble: Trouble) -> usize {
    match trouble {
        // It is over in less time than a neighbour's start would add to it.
        Trouble::Terminated => 1,
        // Starting an API server takes the whole machine.
        Trouble::ServerDown => LANES / 2,
        _ => LANES,
    }
}

async fn run(lanes: &[Stage], trials: Vec<Trial>, cut_off: f64, samples: &RefCell<Samples>) -> Result<()> {
    let trials = RefCell::new(trials.into_iter());
    let next = || trials.borrow_mut().next();
    let stagger = OUTAGE * 2 / u32::try_from(lanes.len())?;
    try_join_all(lanes.iter().zip(0..).map(async |(stage, lane)| {
        sleep(stagger * lane).await;
        while let Some((contender, (trouble, label))) = next() {
            let took = trial(stage, contender, trouble, cut_off).await;
            let took = took.with_context(|| format!("{contender}: {label}"))?;
            samples.borrow_mut().add(label, contender, took.unwrap_or(CUT_OFF));
        }
        anyhow::Ok(())
    }))
    .await
    .map(drop)
}

pub fn describe(samples: &Samples) -> Result<Section> {
    let time = |took: f64| if took < CUT_OFF { figure(took, 1) } else { format!("over {CUT_OFF}") };
    let mut groups = Vec::new();
    for (_, label) in TROUBLES {
        let of = |contender| samples.spread(label, contender);
        groups.push((label.to_owned(), [of(Dogwatch)?, of(KubeRs)?, of(Kopf)?, of(ClientGo)?]));
    }
    let mut section = Section::default();
    let cell = |label, contender| {
        samples.spread(label, contender).map(|it| match it.median {
            CUT_OFF.. => time(it.median),
            median => format!("{}, {}", time(median), time(it.most)),
        })
    };
    let cells = |label| CONTENDERS.into_iter().map(|it| cell(label, it)).collect::<Result<Vec<_>>>();
    let rows =
        TROUBLES.into_iter().map(|(_, label)| Ok(row(label, cells(label)?))).collect::<Result<Vec<_>>>()?;
    section.table(&[&["Seconds: median, worst"], &CONTENDERS.map(Contender::name)[..]].concat(), rows);

    let is_headline =
        |it: &Trouble| matches!(it, Trouble::Killed | Trouble::Paused | Trouble::Partition | Trouble::Silent);
    let headline = || {
        TROUBLES.iter().zip(&groups).filter(|((it, _), _)| is_headline(it)).map(|(_, (_, spreads))| spreads)
    };
    let slowest = |of: fn(&Spread) -> f64| headline().map(|[ours, ..]| of(ours)).fold(0.0, f64::max);
    section.at_most(
        "Kill, pause, partition or silence: the highest median",
        2.2,
        slowest(|it| it.median),
        " s",
    );
    section.at_most("The same: the worst trial", 3.0, slowest(|it| it.most), " s");
    let fastest = |peers: &[Spread]| peers.iter().map(|it| it.median).fold(f64::INFINITY, f64::min);
    let ratios = headline().map(|[ours, peers @ ..]| ours.median / fastest(peers));
    section.at_most("The same: to the fastest peer's defaults", 0.25, ratios.fold(0.0, f64::max), "×");
    section.at_most("A 403", 1.0, samples.median(TROUBLES[0].1, Dogwatch)?, " s");
    section.at_most("An open watch goes silent", 1.5, samples.median(TROUBLES[3].1, Dogwatch)?, " s");
    let worst = groups.iter().map(|(_, [ours, ..])| ours.most).fold(0.0, f64::max);
    section.at_most("Worst of all trials", LEASE_SECONDS, worst, " s");
    // By how much our median is the lower.
    let leads = TROUBLES
        .iter()
        .zip(&groups)
        .map(|(&(trouble, label), (_, [ours, peers @ ..]))| (trouble, label, fastest(peers) - ours.median));
    let (terminated, others): (Vec<_>, Vec<_>) = leads
        .filter(|(trouble, ..)| !matches!(trouble, Trouble::AllForbidden | Trouble::ServerDown))
        .partition(|(trouble, ..)| *trouble == Trouble::Terminated);
    let lost: Vec<_> = others.iter().filter(|(.., lead)| *lead <= 0.0).map(|(_, label, _)| *label).collect();
    let ahead = format!("{} of {}", others.len() - lost.len(), others.len());
    let measured = if lost.is_empty() { ahead } else { format!("{ahead}; not: {}", lost.join("; ")) };
    section.target(
        "Faults to one replica with a median ahead of every peer's defaults",
        "all",
        measured,
        lost.is_empty(),
    );
    for (.., lead) in terminated {
        let measured = format!("{:.1} s {}", lead.abs(), if lead < 0.0 { "behind" } else { "ahead" });
        section.target("SIGTERM, beside the fastest peer", "level", measured, lead > -LEVEL);
    }

    let bars = Bars {
        title: "Seconds until new work is served: median, and best to worst",
        series: AT_DEFAULTS.map(Contender::name),
        groups,
        longest: 2.0 * LEASE_SECONDS,
        label: &time,
        mark: Some(LEASE_SECONDS),
    };
    section.plot("takeover", "The table above as bars", bars.to_svg()?);
    Ok(section)
}
