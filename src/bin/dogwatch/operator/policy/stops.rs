//! What every stop or deletion of a session must pass: the administrator's pause, the cap, and a check of
//! the replica's clock.

use std::time::Duration;

use kube::Client;
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use tokio::time::Instant;

use super::{budget::StopBudget, pause::PauseSwitch};
use crate::operator::{
    read::clock::{self, Skew},
    write::events::Notice,
};

/// During a pause every overdue session asks at each check. So a pause that was read is assumed to last this
/// long. The absence of a pause is read afresh before every stop.
const PAUSE_CACHED: Duration = Duration::from_secs(2);

/// Why a stop that is due does not happen now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Held {
    Paused,
    PauseUnreadable,
    Cap,
    ClockAhead,
    ClockBehind,
}

impl Held {
    fn label(self) -> &'static str {
        match self {
            Self::Paused => "paused",
            Self::PauseUnreadable => "unreadable",
            Self::Cap => "cap",
            Self::ClockAhead | Self::ClockBehind => "clock",
        }
    }

    /// The Event that tells of the delay. It is posted once for each obstacle and each reason `why` for the
    /// stop.
    pub fn notice(self, why: &str) -> Notice {
        let message = match self {
            Self::Paused => "Its stop is delayed: an administrator has paused all stops",
            Self::PauseUnreadable => "Its stop is delayed: dogwatch cannot tell whether stops are paused",
            Self::Cap => "Its stop is delayed by the cap on stops per minute",
            Self::ClockAhead => "Its stop is delayed: dogwatch's clock is ahead of the API server's",
            Self::ClockBehind => "Its stop is delayed: dogwatch's clock is behind the API server's",
        };
        Notice::normal("CullingDelayed", message).caused_by(format!("{}: {why}", self.label()))
    }
}

pub struct Stops {
    client: Client,
    switch: PauseSwitch,
    seen_paused: Mutex<Option<Instant>>,
    budget: StopBudget,
    made: IntCounterVec,
    held: IntCounterVec,
}

impl Stops {
    pub fn new(
        client: Client,
        switch: PauseSwitch,
        per_minute: usize,
        made: IntCounterVec,
        held: IntCounterVec,
    ) -> Self {
        // A counter that starts to exist above 0 is invisible to `increase()`.
        for action in ["stop", "delete"] {
            made.with_label_values(&[action]);
        }
        for reason in [Held::Paused, Held::PauseUnreadable, Held::Cap, Held::ClockAhead] {
            held.with_label_values(&[reason.label()]);
        }
        Self {
            client,
            switch,
            seen_paused: Mutex::default(),
            budget: StopBudget::new(per_minute),
            made,
            held,
        }
    }

    /// Whether a stop would be permitted now.
    pub async fn check(&self) -> Result<(), Held> {
        self.obstacle().await.map_or(Ok(()), |reason| Err(self.hold(reason)))
    }

    /// Counts one stop against the cap, unless that is used up. Its outcome must go to [`Self::record`].
    pub fn try_spend(&self) -> bool {
        self.budget.try_spend()
    }

    /// `action` is `stop` or `delete`.
    pub fn record<T>(&self, action: &str, outcome: kube::Result<T>) -> kube::Result<T> {
        match &outcome {
            Ok(_) => self.made.with_label_values(&[action]).inc(),
            Err(error) => self.budget.refund_if_refused(error),
        }
        outcome
    }

    async fn obstacle(&self) -> Option<Held> {
        if self.seen_paused.lock().is_some_and(|at| at.elapsed() < PAUSE_CACHED) {
            return Some(Held::Paused);
        }
        if !self.budget.has_room() {
            return Some(Held::Cap);
        }
        // If either clock is hours ahead, sessions would be stopped hours early, and hibernated ones deleted.
        // The replica cannot tell which clock is the wrong one, so it ends nothing while they disagree.
        match clock::compare(&self.client).await {
            Ok(Skew::Tolerable) => {}
            Ok(Skew::Ahead) => return Some(Held::ClockAhead),
            Ok(Skew::Behind) => return Some(Held::ClockBehind),
            Err(_) => return Some(Held::PauseUnreadable),
        }
        let Ok(pause) = self.switch.read().await else { return Some(Held::PauseUnreadable) };
        let was_paused =
            std::mem::replace(&mut *self.seen_paused.lock(), pause.as_ref().map(|_| Instant::now()));
        match (&pause, was_paused) {
            (Some(pause), None) => tracing::warn!(%pause, "stops are held back"),
            (None, Some(_)) => tracing::info!("stops are no longer paused"),
            _ => {}
        }
        pause.map(|_| Held::Paused)
    }

    fn hold(&self, reason: Held) -> Held {
        self.held.with_label_values(&[reason.label()]).inc();
        reason
    }
}
