//! What every stop or deletion of a session must pass: the administrator's pause, the cap, and a check of
//! the replica's clock.

use std::time::Duration;

use kube::Client;
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use tokio::time::Instant;

use super::budget::StopBudget;
use super::pause::PauseSwitch;
use crate::operator::read::clock::{self, Skew};
use crate::operator::write::events::Notice;

/// During a pause every overdue session asks at each check. So a pause that was read is assumed to last this
/// long. The absence of a pause is read afresh before every stop.
const PAUSE_CACHED: Duration = Duration::from_secs(2);

/// Why a stop that is due does not happen now.
#[derive(Clone, Copy)]
pub struct Held {
    /// The `reason` of `dogwatch_stops_held_total`.
    label: &'static str,
    /// Follows "Its stop is delayed".
    words: &'static str,
}

const PAUSED: Held = Held { label: "paused", words: ": an administrator has paused all stops" };
const UNREADABLE: Held =
    Held { label: "unreadable", words: ": dogwatch cannot tell whether stops are paused" };
const CAP: Held = Held { label: "cap", words: " by the cap on stops per minute" };
const AHEAD: Held = Held { label: "clock", words: ": dogwatch's clock is ahead of the API server's" };
const BEHIND: Held = Held { label: "clock", words: ": dogwatch's clock is behind the API server's" };

impl Held {
    /// The Event that tells of the delay. It is posted once for each obstacle and each reason `why` for the
    /// stop.
    pub fn notice(self, why: &str) -> Notice {
        let Self { label, words } = self;
        Notice::normal("CullingDelayed", format!("Its stop is delayed{words}"))
            .caused_by(format!("{label}: {why}"))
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
        for reason in [PAUSED, UNREADABLE, CAP, AHEAD] {
            held.with_label_values(&[reason.label]);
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
        self.permit().await.inspect_err(|reason| self.held.with_label_values(&[reason.label]).inc())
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

    async fn permit(&self) -> Result<(), Held> {
        if self.seen_paused.lock().is_some_and(|at| at.elapsed() < PAUSE_CACHED) {
            return Err(PAUSED);
        }
        if !self.budget.has_room() {
            return Err(CAP);
        }
        // If either clock is hours ahead, sessions would be stopped hours early, and hibernated ones deleted.
        // The replica cannot tell which clock is the wrong one, so it ends nothing while they disagree.
        match clock::compare(&self.client).await.map_err(|_| UNREADABLE)? {
            Skew::Tolerable => {}
            Skew::Ahead => return Err(AHEAD),
            Skew::Behind => return Err(BEHIND),
        }
        let pause = self.switch.read().await.map_err(|_| UNREADABLE)?;
        let was_paused =
            std::mem::replace(&mut *self.seen_paused.lock(), pause.as_ref().map(|_| Instant::now()));
        match (&pause, was_paused) {
            (Some(pause), None) => tracing::warn!(%pause, "stops are held back"),
            (None, Some(_)) => tracing::info!("stops are no longer paused"),
            _ => {}
        }
        pause.map_or(Ok(()), |_| Err(PAUSED))
    }
}
