//! Which of the other members are alive. Each must beat when it has seen an event, and now and then at rest. One
//! that does not is challenged, and one that does not answer that is dead until it beats again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::contact::{Contact, POLL_EVERY};
use crate::protocol::{Clock, Holder, Kernel, MemberRecord, Moment, Sighting, Timing, millis, rest, secs};

/// How long a member has for a beat that is due, and then for its answer to a challenge.
const ACKNOWLEDGE_WITHIN: Duration = millis(750);
const ANSWER_WITHIN: Duration = millis(900);
const PATIENCE: Duration = secs(3);

/// A member gives way if two of its requests in a row have taken this long, and another's have not.
pub(crate) const TOO_SLOW: Duration = secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pulse {
    Alive,
    /// It has owed a beat since then.
    Awaited(Moment),
    /// Our Lease says so, or is about to. The time for an answer runs from when that is `stored`.
    Challenged {
        since: Moment,
        stored: Option<Moment>,
    },
    Dead {
        challenged: Moment,
    },
}

#[derive(Debug)]
pub(crate) struct Peer {
    /// As it could last be read.
    pub(crate) record: Arc<MemberRecord>,
    pub(crate) heard_at: Moment,
    /// When its permit ends, unless it beats again.
    pub(crate) permit_end: Moment,
    pub(crate) slow_since: Option<Moment>,
    pulse: Pulse,
}

impl Peer {
    pub(crate) fn is_live(&self) -> bool {
        !matches!(self.pulse, Pulse::Dead { .. })
    }

    pub(crate) fn challenged_at(&self) -> Option<Moment> {
        match self.pulse {
            Pulse::Challenged { since, .. } | Pulse::Dead { challenged: since } => Some(since),
            Pulse::Alive | Pulse::Awaited(_) => None,
        }
    }

    fn beat(&self) -> u64 {
        self.record.beat.as_ref().map_or(0, |beat| beat.number)
    }

    /// Whether it should have beaten for `sighting`, and has not.
    fn has_missed(&self, sighting: &Sighting) -> bool {
        let is_its = self.record.claims().any(|shard| sighting.only.is_none_or(|only| only == shard));
        let has_told = self.record.seen.get(&sighting.feed) >= Some(&sighting.revision);
        sighting.is_urgent && is_its && sighting.at > self.heard_at && !has_told
    }
}

#[derive(Debug, Default)]
pub(crate) struct Peers(pub(crate) BTreeMap<Holder, Peer>);

impl Peers {
    pub(crate) fn live(&self) -> impl Iterator<Item = &Arc<MemberRecord>> + Clone {
        self.0.values().filter(|peer| peer.is_live() && peer.record.beat.is_some()).map(|peer| &peer.record)
    }

    pub(crate) fn challenges(&self) -> BTreeMap<Holder, u64> {
        let challenged = self.0.iter().filter(|(_, peer)| matches!(peer.pulse, Pulse::Challenged { .. }));
        challenged.map(|(holder, peer)| (Arc::clone(holder), peer.beat())).collect()
    }

    /// Takes in the Leases. A member whose Lease is deleted or garbled is remembered for as long as it has a seat.
    pub(crate) fn observe(&mut self, kernel: &Kernel, me: &Holder, now: Moment) {
        let mut before = std::mem::take(&mut self.0);
        for (name, record, known) in kernel.view.members().filter(|(_, it, _)| it.holder != *me) {
            let Some(beat) = &record.beat else { continue };
            let earlier = before.remove(&record.holder);
            let mut pulse = match &earlier {
                Some(peer) if peer.beat() == beat.number => peer.pulse,
                // A newcomer cannot tell how old a Lease is, so it asks.
                None if beat.number > 1 => Pulse::Awaited(now),
                _ => Pulse::Alive,
            };
            // After a restart our Lease is still the last process's, so there is nowhere to publish a challenge. That
            // process counts as dead at once, as a fenced member does. The kernel still waits out its permit.
            if (beat.is_fenced || name == kernel.name()) && !matches!(pulse, Pulse::Dead { .. }) {
                pulse =
                    Pulse::Dead { challenged: earlier.as_ref().and_then(Peer::challenged_at).unwrap_or(now) };
            }
            let is_slow = record.latency.sustained() >= TOO_SLOW;
            let slow_since = is_slow.then(|| earlier.and_then(|it| it.slow_since).unwrap_or(now));
            let (heard_at, permit_end) = (known.since, kernel.view.permit_end(record, known));
            let peer = Peer { record: Arc::clone(record), heard_at, permit_end, slow_since, pulse };
            self.0.insert(Arc::clone(&record.holder), peer);
        }
        let seats = kernel.view.map.iter().flat_map(|map| &map.seats);
        for (holder, seat) in seats.filter(|(holder, _)| *holder != me) {
            self.0.entry(Arc::clone(holder)).or_insert_with(|| {
                let record = Arc::new(MemberRecord { holder: Arc::clone(holder), ..MemberRecord::default() });
                let unknown =
                    Peer { record, heard_at: now, permit_end: now, slow_since: None, pulse: Pulse::Alive };
                let peer = before.remove(holder).unwrap_or(unknown);
                let is_replaced = kernel.view.member(&seat.lease).is_some_and(|(it, _)| it.beat.is_some());
                match peer.pulse {
                    Pulse::Dead { .. } => peer,
                    _ if is_replaced => Peer { pulse: Pulse::Dead { challenged: now }, ..peer },
                    Pulse::Alive => Peer { pulse: Pulse::Awaited(now), ..peer },
                    _ => peer,
                }
            });
        }
    }

    /// `own` is our Lease as it is stored.
    pub(crate) fn judge(
        &mut self,
        own: Option<&MemberRecord>,
        sightings: &[Sighting],
        contact: &mut Contact,
        timing: Timing,
        clock: &Clock,
    ) {
        let accusers: Vec<_> = self.live().filter(|it| !it.standing.challenges.is_empty()).cloned().collect();
        let is_any_held_up = self.live().map(|it| &**it).chain(own).any(|it| it.latency.held_up);
        for (holder, peer) in &mut self.0 {
            let (now, beat) = (clock.now, peer.beat());
            let accuses = |member: &MemberRecord| member.standing.challenges.get(holder) == Some(&beat);
            if peer.pulse == Pulse::Alive {
                let missed = sightings.iter().filter(|it| peer.has_missed(it)).map(|it| it.at).min();
                peer.pulse = missed.map_or(Pulse::Alive, Pulse::Awaited);
            }
            let at_rest = peer.heard_at + rest(peer.record.period());
            peer.pulse = match peer.pulse {
                Pulse::Alive | Pulse::Awaited(_) => {
                    // Nobody can take its place before its permit is over, so a long one earns it some patience.
                    let owed = match peer.pulse {
                        Pulse::Awaited(since) => {
                            at_rest.min((peer.permit_end - secs(3)).clamp(since, since + PATIENCE))
                        }
                        _ => at_rest,
                    };
                    let is_late = clock.has_come(owed + ACKNOWLEDGE_WITHIN + timing.allowance(now) / 2);
                    let is_accused = accusers.iter().any(|it| accuses(it));
                    if is_late || is_accused {
                        Pulse::Challenged { since: now, stored: None }
                    } else {
                        peer.pulse
                    }
                }
                Pulse::Challenged { since, stored: None } => {
                    Pulse::Challenged { since, stored: own.is_some_and(accuses).then_some(now) }
                }
                Pulse::Challenged { since, stored: Some(stored) } => {
                    let (standing, latency) = (&peer.record.standing, peer.record.latency);
                    let its_own = latency.worst().min(TOO_SLOW * 2) + POLL_EVERY * u32::from(standing.polls);
                    // A server that has throttled any member may be throttling its answer.
                    let hold_up = timing.period / 3 * u32::from(is_any_held_up);
                    let asked = stored.max(contact.back_at);
                    let due = (asked + ANSWER_WITHIN + timing.allowance(now) + its_own + hold_up)
                        .max(contact.grace_until(timing).min(asked + timing.period));
                    // Only a LIST shows that the answer is missing, and not merely lost by our own watch.
                    if clock.has_come(due) {
                        contact.want_list(due);
                    }
                    if contact.listed >= Some(due) { Pulse::Dead { challenged: since } } else { peer.pulse }
                }
                dead @ Pulse::Dead { .. } => dead,
            };
            if matches!(peer.pulse, Pulse::Challenged { stored: Some(at), .. } if at == now) {
                clock.wake_at(now + ANSWER_WITHIN);
            }
        }
    }
}
