//! A control plane that is slow or damaged for every replica, with client-go as the peer.

mod team;
mod trial;

use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;

use self::trial::{CONTENDERS, CUT_OFF, Damage, Outcome, Trial};
use super::{Effort, LEASE_SECONDS};
use crate::contender::Contender::{self, ClientGo, Dogwatch};
use crate::page::{Section, row};
use crate::samples::{Samples, figure};
use crate::stage::objects::Name;

const CREATED: &str = "Created";
const SERVED: &str = "Served";
const WORST: &str = "Worst wait, s";
const MOVES: &str = "Moves";
const REQUESTS: &str = "Requests a second";
const FIRST_CONNECTIONS: &str = "New connections, first 15 s";
const CONNECTIONS: &str = "New connections a second, later";

type Row = (Damage, &'static str);

const HEALTHY: Row = (Damage::None, "No fault");
const HOOK_ON_ALL: Row = (Damage::WebhookOnAll, "A webhook on every kind hangs for 3 s");
const HOOK_ON_CHILDREN: Row = (Damage::WebhookOnChildren, "A webhook on the children hangs for 10 s");
const LATE: [Row; 3] = [
    (Damage::Late(Duration::from_millis(1000)), "Every reply is 1 s late"),
    (Damage::Late(Duration::from_millis(1500)), "Every reply is 1.5 s late"),
    (Damage::Late(Duration::from_millis(2500)), "Every reply is 2.5 s late"),
];
const THROTTLED: Row = (Damage::Throttled, "30% of requests get 429");
const CUT: Row = (Damage::CutFromEtcd, "One of two API servers loses etcd");
const RESTORED: Row = (Damage::Restored, "etcd is restored from a snapshot");

/// The trials of a wave run at once, each on a control plane of its own: they mostly wait. A restore
/// starts an API server, which takes the whole machine.
const WAVES: [&[Row]; 3] =
    [&[HEALTHY, LATE[0], LATE[1], LATE[2]], &[HOOK_ON_ALL, HOOK_ON_CHILDREN, THROTTLED, CUT], &[RESTORED]];

pub async fn measure(effort: Effort) -> Result<Samples> {
    let names: Vec<_> = (0..effort.pick(20, 4)).map(|team| Name::new(team, "new")).collect();
    let mut samples = Samples::default();
    for wave in WAVES {
        // Step by step, so that no start competes with a measurement.
        let stages = try_join_all(wave.iter().map(|&(damage, _)| trial::stage(damage, &names))).await?;
        let trials =
            wave.iter().zip(&stages).map(|(&(damage, _), stage)| Trial::set_up(stage, damage, &names));
        let trials = try_join_all(trials).await?;
        let runs =
            trials.into_iter().zip(wave).map(async |(trial, &(_, label))| trial.run().await.context(label));
        for (outcomes, &row) in try_join_all(runs).await?.into_iter().zip(wave) {
            for (outcome, contender) in outcomes.iter().zip(CONTENDERS) {
                record(&mut samples, &key(contender, row), outcome);
            }
        }
    }
    Ok(samples)
}

fn record(samples: &mut Samples, key: &str, outcome: &Outcome) {
    let worst = outcome.waits.iter().map(|wait| wait.unwrap_or(CUT_OFF)).fold(0.0, f64::max);
    for (what, value) in [
        (CREATED, outcome.waits.len() as f64),
        (SERVED, outcome.waits.iter().flatten().count() as f64),
        (WORST, worst),
        (MOVES, outcome.moves.into()),
        (REQUESTS, outcome.requests_a_second),
        (FIRST_CONNECTIONS, outcome.first_connections as f64),
        (CONNECTIONS, outcome.connections_a_second),
    ] {
        samples.add(what, key, value);
    }
}

fn key(contender: Contender, (_, label): Row) -> String {
    format!("{contender}: {label}")
}

pub fn describe(samples: &Samples) -> Result<Section> {
    let of = |what, contender, row| samples.median(what, key(contender, row));
    let columns =
        [(SERVED, 0), (WORST, 1), (MOVES, 0), (REQUESTS, 1), (FIRST_CONNECTIONS, 0), (CONNECTIONS, 2)];
    let cell = |what, decimals, row| -> Result<String> {
        let text = |contender| -> Result<String> {
            let value = of(what, contender, row)?;
            Ok(if what == WORST && value >= CUT_OFF {
                format!("over {CUT_OFF}")
            } else {
                figure(value, decimals)
            })
        };
        Ok(format!("{} / {}", text(Dogwatch)?, text(ClientGo)?))
    };
    let (mut lines, mut unserved) = (Vec::new(), 0.0);
    for it in WAVES.concat() {
        let cells: Result<Vec<_>> =
            columns.iter().map(|&(what, decimals)| cell(what, decimals, it)).collect();
        lines.push(row(it.1, cells?));
        unserved += of(CREATED, Dogwatch, it)? - of(SERVED, Dogwatch, it)?;
    }
    let mut section = Section::default();
    let served = format!("{SERVED}, of {}", of(CREATED, Dogwatch, HEALTHY)?);
    section.table(
        &["dogwatch / client-go", &served, WORST, MOVES, REQUESTS, FIRST_CONNECTIONS, CONNECTIONS],
        lines,
    );

    section.at_most("Notebooks not served, in all rows", 0.0, unserved, "");
    for (row, periods) in [(CUT, 1.0), (RESTORED, 2.0)] {
        section.at_most(
            &format!("{}: worst wait", row.1),
            periods * LEASE_SECONDS,
            of(WORST, Dogwatch, row)?,
            " s",
        );
    }
    for (row, most) in
        [(HOOK_ON_ALL, 1.5), (HOOK_ON_CHILDREN, 1.5)].into_iter().chain(LATE.map(|it| (it, 2.0)))
    {
        let ratio = of(WORST, Dogwatch, row)? / of(WORST, ClientGo, row)?;
        section.at_most(&format!("{}: worst wait, to client-go's", row.1), most, ratio, "×");
    }
    for what in [REQUESTS, CONNECTIONS] {
        let (healthy, late) = (of(what, Dogwatch, HEALTHY)?, of(what, Dogwatch, LATE[2])?);
        let aim = format!("at most {}, as with no fault", figure(healthy, 2));
        section.target(
            &format!("{}: {}", LATE[2].1, what.to_lowercase()),
            &aim,
            figure(late, 2),
            late <= healthy,
        );
    }
    section.at_most(&format!("{}: moves", THROTTLED.1), 0.0, of(MOVES, Dogwatch, THROTTLED)?, "");
    Ok(section)
}
