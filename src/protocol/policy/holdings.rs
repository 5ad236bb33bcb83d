//! The holder's side: claim what the map gives this replica, and hand over what it gives to another.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::candidacy::Candidacies;
use crate::protocol::{Health, Holder, Kernel, Map, Moment, Move, Note, Reason, Role, Shard};

#[derive(Clone, Debug)]
enum Phase {
    /// It waits for the others' claims to go.
    Pending,
    Serving,
    /// It is no longer ours, but the gate stays open until the work has finished.
    Finishing(Option<Holder>, Move),
    /// The gate is shut, and the claim goes when the last write has ended.
    Closing(Option<Holder>, Move),
}

#[derive(Debug)]
struct Holding {
    phase: Phase,
    /// The map's count of transitions. With another, the shard has been someone else's in between.
    transitions: i32,
    /// When it was seen to need a successor, and when the map gave it to us.
    needed_at: Moment,
    given_at: Moment,
}

/// Why this replica must give up even what the map gives it.
pub(crate) type Bar = Option<&'static str>;

#[derive(Debug, Default)]
pub(crate) struct Holdings(BTreeMap<Shard, Holding>);

impl Holdings {
    pub(crate) fn is_serving(&self, shard: Shard) -> bool {
        self.0.get(&shard).is_some_and(|it| matches!(it.phase, Phase::Serving | Phase::Finishing(..)))
    }

    /// The shards that should be claimed.
    pub(crate) fn wanted(&self) -> BTreeSet<Shard> {
        self.0
            .iter()
            .filter(|(_, it)| !matches!(it.phase, Phase::Closing(..)))
            .map(|(&shard, _)| shard)
            .collect()
    }

    pub(crate) fn pending(&self) -> impl Iterator<Item = (Shard, Moment)> {
        self.0
            .iter()
            .filter(|(_, it)| matches!(it.phase, Phase::Pending))
            .map(|(&shard, it)| (shard, it.given_at))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.0.values().any(|holding| matches!(holding.phase, Phase::Closing(..)))
    }

    pub(crate) fn is_steady(&self) -> bool {
        self.0.values().all(|holding| matches!(holding.phase, Phase::Serving))
    }

    /// Takes up what the map has newly given to `me`.
    pub(crate) fn adopt(&mut self, me: &Holder, map: &Map, candidacies: &mut Candidacies, now: Moment) {
        for (shard, given) in (0..).zip(&map.shards).filter(|(_, it)| it.holder.as_ref() == Some(me)) {
            self.0.entry(shard).or_insert_with(|| Holding {
                phase: Phase::Pending,
                transitions: given.transitions,
                needed_at: candidacies.won(shard).unwrap_or(now),
                given_at: now,
            });
        }
    }

    /// Returns the shards that have been taken from `me` for a fault of its own.
    pub(crate) fn review(
        &mut self,
        (me, bar): (&Holder, Bar),
        (kernel, map): (&Kernel, &Map),
        health: &Health,
        now: Moment,
        notes: &mut Vec<Note>,
    ) -> Vec<Shard> {
        let mut forfeited = Vec::new();
        self.0.retain(|&shard, holding| {
            let given = map.shards.get(usize::from(shard)).cloned().unwrap_or_default();
            let is_given = given.holder.as_ref() == Some(me) && given.transitions == holding.transitions;
            let (is_ours, cause) = (is_given && bar.is_none(), given.last_move.unwrap_or_default());
            let to = given.holder.filter(|holder| holder != me && bar.is_none());
            let is_lost = kernel.permit(shard).is_none();
            if to.is_some()
                && matches!(holding.phase, Phase::Serving)
                && matches!(cause.reason, Reason::Fault | Reason::Expired)
            {
                forfeited.push(shard);
            }
            match &holding.phase {
                Phase::Pending if !is_ours => {
                    notes.push(Note::Abandoned { shard });
                    return false;
                }
                Phase::Pending if kernel.role(shard) == Some(Role::Holding) => {
                    let (took, catch_up) =
                        (now.since(holding.needed_at), Arc::new(kernel.catch_up().clone()));
                    notes.push(Note::Acquired { shard, cause, took, catch_up });
                    holding.phase = Phase::Serving;
                }
                Phase::Serving | Phase::Finishing(..) if is_lost => {
                    notes.push(Note::Lost { shard, to });
                    return false;
                }
                Phase::Serving if !is_ours => {
                    let cause = bar.map_or(cause, |detail| Move::new(Some(me), Reason::Drain, detail));
                    notes.push(Note::Yielding {
                        shard,
                        reason: cause.reason,
                        traceparent: cause.traceparent.clone(),
                    });
                    holding.phase = Phase::Finishing(to, cause);
                }
                Phase::Closing(to, cause) if kernel.role(shard).is_none() => {
                    notes.push(match (to.clone(), cause.clone()) {
                        (to, Move { reason: Reason::Expired, .. }) => Note::Lost { shard, to },
                        (to, cause) => Note::Released { shard, to, cause },
                    });
                    return false;
                }
                _ => {}
            }
            // Under a bar, a predecessor or a rival may be at work already.
            let may_finish = health.shards.get(&shard).is_some_and(|it| it.needs_to_finish)
                && (bar.is_none() || map.count() != kernel.profile().count);
            if let (Phase::Finishing(to, cause), false) = (&holding.phase, may_finish) {
                holding.phase = Phase::Closing(to.clone(), cause.clone());
            }
            true
        });
        forfeited
    }
}
