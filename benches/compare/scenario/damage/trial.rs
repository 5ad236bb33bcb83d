//! One trial: both contenders on one control plane, a fault for all, and work that keeps arriving.

use std::time::{Duration, Instant};

use anyhow::Result;
use dogwatch::testbed::{ControlPlane, Fault, HangingWebhook, Requests};
use futures::future::try_join_all;
use http::Method;
use serde_json::json;
use tokio::time::sleep;

use super::team::{CHILDREN, POLL, Team};
use crate::contender::Contender::{self, ClientGo, Dogwatch};
use crate::scenario::LEASE_SECONDS;
use crate::stage::objects::Name;
use crate::stage::{Stage, until};

pub const CONTENDERS: [Contender; 2] = [Dogwatch, ClientGo];
/// Seconds after the last object's arrival.
pub const CUT_OFF: f64 = 60.0;
const REPLICAS: usize = 3;
const SPACING: Duration = Duration::from_secs(3);
/// How far a restore sets etcd back, at the least.
const LOST_REVISIONS: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Damage {
    None,
    WebhookOnAll,
    WebhookOnChildren,
    Late(Duration),
    Throttled,
    CutFromEtcd,
    Restored,
}

pub struct Outcome {
    pub waits: Vec<Option<f64>>,
    pub moves: i32,
    pub requests_a_second: f64,
    /// In the first lease period.
    pub first_connections: u64,
    /// After it.
    pub connections_a_second: f64,
}

pub async fn stage(damage: Damage, names: &[Name]) -> Result<Stage> {
    let plane = ControlPlane::builder();
    let plane = if damage == Damage::CutFromEtcd { plane.two_api_servers() } else { plane };
    let stage = Stage::new(plane, CONTENDERS.len() * REPLICAS).await?;
    stage.add_namespaces(names).await?;
    Ok(stage)
}

pub struct Trial<'a> {
    stage: &'a Stage,
    damage: Damage,
    names: &'a [Name],
    teams: Vec<Team<'a>>,
}

impl<'a> Trial<'a> {
    /// Returns when the replicas are at work.
    pub async fn set_up(stage: &'a Stage, damage: Damage, names: &'a [Name]) -> Result<Self> {
        let teams = CONTENDERS.into_iter().zip(stage.users.chunks(REPLICAS));
        let teams = teams.map(|(contender, users)| Team::start(stage, contender, users));
        let trial = Self { stage, damage, names, teams: teams.collect::<Result<_>>()? };
        try_join_all(trial.teams.iter().map(|team| team.serve("old"))).await?;
        stage.balanced(REPLICAS).await?;
        Ok(trial)
    }

    /// An outcome for each of the contenders.
    pub async fn run(self) -> Result<Vec<Outcome>> {
        let measured = async {
            // At any point between two renewals, and of a watch's window.
            sleep(Duration::from_millis(fastrand::u64(4000..8000))).await;
            let acquired = try_join_all(self.teams.iter().map(Team::acquisitions)).await?;
            let _webhook = self.strike().await?;
            let outcomes =
                self.teams.iter().zip(acquired).map(|(team, acquired)| self.measure(team, acquired));
            Ok(tokio::try_join!(try_join_all(outcomes), self.pass_old_revision())?.0)
        };
        let restarts = async {
            loop {
                self.teams.iter().try_for_each(Team::restart_crashed)?;
                sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::select! {
            outcomes = measured => outcomes,
            failed = restarts => failed,
        }
    }

    async fn measure(&self, team: &Team<'_>, acquired: i32) -> Result<Outcome> {
        let (started, before) = (Instant::now(), team.traffic());
        // One object after another, whether or not the last create has been answered.
        let arrivals = (0..).zip(self.names).map(async |(turn, name)| {
            sleep(SPACING * turn).await;
            // A server that has just started may not serve its custom resources yet.
            until("a create", Duration::from_millis(50), async || Ok(team.create(name).await.ok())).await
        });
        let onset = async {
            sleep(Duration::from_secs_f64(LEASE_SECONDS).min(SPACING * self.names.len() as u32 / 2)).await;
            Ok((Instant::now(), team.traffic()))
        };
        let (_, (settled, then)) = tokio::try_join!(try_join_all(arrivals), onset)?;
        let (ended, after) = (Instant::now(), team.traffic());
        let requests_a_second = (after[0] - before[0]) as f64 / (ended - started).as_secs_f64();
        let connections_a_second = (after[1] - then[1]) as f64 / (ended - settled).as_secs_f64();
        let waits = until("the cut-off", POLL, async || {
            let waits = team.waits(self.names)?;
            Ok((waits.iter().all(Option::is_some) || ended.elapsed().as_secs_f64() > CUT_OFF)
                .then_some(waits))
        })
        .await?;
        let moves = team.acquisitions().await? - acquired;
        Ok(Outcome {
            waits,
            moves,
            requests_a_second,
            first_connections: then[1] - before[1],
            connections_a_second,
        })
    }

    async fn strike(&self) -> Result<Option<HangingWebhook>> {
        let plane = &self.stage.plane;
        let hang = async |resources, seconds| {
            Ok(Some(plane.hanging_webhook(resources, Duration::from_secs(seconds)).await?))
        };
        let inject = |requests: Requests, fault| {
            for team in &self.teams {
                team.replicas.borrow().iter().for_each(|it| drop(it.proxy.inject(requests.clone(), fault)));
            }
        };
        match self.damage {
            Damage::None => {}
            Damage::WebhookOnAll => return hang(&["*"], 3).await,
            Damage::WebhookOnChildren => return hang(&CHILDREN, 10).await,
            Damage::Late(delay) => inject(Requests::all(), Fault::Latency(delay)),
            Damage::Throttled => {
                inject(Requests::all().percent(30), Fault::TooManyRequests(Duration::from_secs(4)))
            }
            Damage::CutFromEtcd => plane.cut_first_api_server()?,
            Damage::Restored => {
                let snapshot = plane.snapshot_etcd()?;
                self.advance_revision(LOST_REVISIONS).await?;
                try_join_all(self.teams.iter().map(|team| team.serve("lost"))).await?;
                plane.restore_etcd(&snapshot).await?;
            }
        }
        Ok(None)
    }

    /// As a busy cluster soon does after a restore. A watch from an old revision then looks healthy.
    async fn pass_old_revision(&self) -> Result<()> {
        if self.damage == Damage::Restored {
            sleep(SPACING / 2).await;
            self.advance_revision(2 * LOST_REVISIONS).await?;
        }
        Ok(())
    }

    async fn advance_revision(&self, by: usize) -> Result<()> {
        let filler = json!({"metadata": {"generateName": "filler-"}});
        for _ in 0..by {
            self.stage.send(Method::POST, "/api/v1/namespaces/default/configmaps", &filler).await?;
        }
        Ok(())
    }
}
