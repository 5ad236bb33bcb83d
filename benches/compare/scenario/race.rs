//! Two candidates try for the same expired Lease.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dogwatch::testbed::{ControlPlane, Requests, Rights, User};
use futures::future::try_join_all;
use jiff::Timestamp;

use super::Effort;
use crate::contender::Contender::{Dogwatch, KubeRs};
use crate::contender::peer;
use crate::page::{Section, row};
use crate::samples::Samples;
use crate::stage::{Stage, until};

const RACES: &str = "Races";
const DOUBLE_WINS: &str = "Double wins";
const SHARDS: usize = 25;

pub async fn measure(effort: Effort) -> Result<Samples> {
    let stage = Stage::new(ControlPlane::builder().audit_lease_bodies(), 1).await?;
    // Replicas that know of each other take turns. These two cannot create their member Leases,
    // so each believes that it is alone.
    let mut strangers = Vec::new();
    for name in ["left", "right"] {
        let user = stage.plane.user(name).await?;
        let kinds = ["notebooks.kubeflow.org", "statefulsets.apps", "services", "pods", "events"];
        let rights = Rights::none().allow(&["list", "watch"], &kinds);
        user.grant(rights.allow(&["get", "list", "update"], &["leases.coordination.k8s.io"])).await?;
        strangers.push(user);
    }
    let (mut samples, wanted) = (Samples::default(), effort.pick(100, 10));
    let mut rings = (0..20 * effort.runs()).map(|number| format!("race{number}"));
    for _ in 0..effort.runs() {
        let mut outcomes = Vec::new();
        while outcomes.len() < wanted {
            let batch: Vec<_> = rings.by_ref().take(4).collect();
            ensure!(!batch.is_empty(), "the candidates met only {} times", outcomes.len());
            let rounds = batch.iter().zip(0..).map(async |(ring, turn)| {
                tokio::time::sleep(Duration::from_millis(1500 * turn)).await;
                round(&stage, ring, &strangers).await
            });
            outcomes.extend(try_join_all(rounds).await?.concat());
        }
        samples.add(RACES, Dogwatch, wanted as f64);
        samples.add(DOUBLE_WINS, Dogwatch, outcomes.iter().take(wanted).filter(|&&both| both).count() as f64);

        let mut command = peer("race");
        command.arg(wanted.to_string()).env("KUBECONFIG", stage.plane.kubeconfig());
        let race = stage.spawn(command)?;
        race.wait(Duration::from_secs(120)).await?;
        samples.add(RACES, KubeRs, wanted as f64);
        samples.add(DOUBLE_WINS, KubeRs, race.log().trim().parse().with_context(|| race.log())?);
    }
    Ok(samples)
}

/// Kills a ring's only replica and starts the strangers. For each Lease that both then tried to
/// acquire, says whether both succeeded.
async fn round(stage: &Stage, ring: &str, strangers: &[User]) -> Result<Vec<bool>> {
    let start = |index, user: &User| {
        let mut command = Dogwatch.command(index, user.kubeconfig());
        command.args(["--ring", ring, "--shards", &SHARDS.to_string()]);
        stage.spawn(command)
    };
    // By Lease, who asked to hold it and whether that was granted.
    let claims = |since| {
        let mut claims = HashMap::<String, HashMap<String, bool>>::new();
        for write in stage.plane.audit(Requests::writes().resource("leases"))? {
            let holder = write.request_object.as_ref().and_then(|it| it["spec"]["holderIdentity"].as_str());
            let is_claim = holder.is_some_and(|holder| !holder.is_empty());
            if is_claim && write.received >= since && write.name.starts_with(&format!("{ring}-shard-")) {
                *claims.entry(write.name.clone()).or_default().entry(write.user.clone()).or_default() |=
                    write.succeeded();
            }
        }
        anyhow::Ok(claims)
    };
    let all_won = async |since| {
        until("every Lease to be acquired", Duration::from_millis(500), async || {
            let won: HashSet<_> = claims(since)?
                .into_iter()
                .filter(|(_, by)| by.values().any(|&won| won))
                .map(|it| it.0)
                .collect();
            Ok((won.len() == SHARDS).then_some(()))
        })
        .await
    };
    let began = Timestamp::now();
    let founder = start(0, &stage.users[0])?;
    all_won(began).await?;
    founder.kill();
    tokio::time::sleep(Duration::from_secs(1)).await;

    let killed = Timestamp::now();
    let _candidates = [start(1, &strangers[0])?, start(2, &strangers[1])?];
    all_won(killed).await?;
    tokio::time::sleep(Duration::from_secs(2)).await;
    let contested = claims(killed)?.into_values().filter(|by| by.len() == 2);
    Ok(contested.map(|by| by.values().all(|&won| won)).collect())
}

pub fn describe(samples: &Samples) -> Result<Section> {
    let mut section = Section::default();
    section.table(
        &["", "dogwatch", "kube-leader-election"],
        [RACES, DOUBLE_WINS].map(|what| row(what, [Dogwatch, KubeRs].map(|of| samples.cell(what, of, 0)))),
    );
    section.at_most("Double wins in all runs", 0.0, samples.values(DOUBLE_WINS, Dogwatch).iter().sum(), "");
    Ok(section)
}
