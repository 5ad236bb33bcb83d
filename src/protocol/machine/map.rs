//! Writes to other Leases than our own: the map, fences, and the deletion of those who are gone.

use std::sync::Arc;

use super::{HAND_OVER, Machine};
use crate::protocol::{
    Assignment, Clock, Config, Health, Holder, LONGEST_PERMIT, LeaseId, Map, MemberRecord, Move, Reason,
    Record, Seat, Shard, Step, millis,
};

impl Machine {
    /// Gives this replica the shards that it has `taken`, and takes the names of those who are gone off the map.
    pub(super) fn write_map(
        &mut self,
        map: &Map,
        (resharded, taken): (Option<Vec<Assignment>>, Vec<(Shard, Move)>),
        (health, is_first): (&Health, bool),
        clock: &Clock,
        step: &mut Step,
    ) {
        let (me, period) = (&self.draft.holder, self.timing.period);
        let has_gone = |holder: &Holder| match self.peers.0.get(holder) {
            Some(peer) => is_first && !peer.is_live() && clock.has_come(peer.heard_at + period),
            None => {
                self.draft.standing.leaving
                    && self.draft.standing.absent
                    && self.kernel.roles().next().is_none()
            }
        };
        // Two processes have shared an identity, and one has moved to another Lease. Its seat still names the old one,
        // which therefore cannot be deleted. So the map is written again once the other process is gone.
        let keeps_a_twin = |holder: &Holder, seat: &Seat| {
            let occupant = self.kernel.view.member(&seat.lease).map(|(it, _)| &it.holder);
            occupant.is_some_and(|it| it != holder && it != me && has_gone(it))
        };
        let permit = self.permits(health).next(health, self.timing);
        // On a slow server a longer seat takes long to get, so it is asked for before it is needed.
        let is_slow = self.timing.latency.is_slow() && permit > period * 4 / 5;
        let needed = if is_slow { permit * 3 / 2 } else { permit };
        let longest = if needed > period { needed * 2 } else { period };
        let stored = self.kernel.view.leases.get(&LeaseId::Config).map(|known| &known.stored.record);
        let is_due = resharded.is_some()
            || !taken.is_empty()
            || map.seats.iter().any(|(holder, seat)| has_gone(holder) || keeps_a_twin(holder, seat))
            || !matches!(stored, Some(Record::Config(Config { map: Some(_), .. })))
            || (map.gives_any(me)
                && self.kernel.longest_permit().is_none_or(|it| it < needed.min(LONGEST_PERMIT)));
        if !is_due || self.kernel.own().is_none_or(|own| own.beat.is_none()) {
            return;
        }

        let mut shards = resharded.unwrap_or_else(|| map.shards.clone());
        for assignment in &mut shards {
            if let Some(holder) = assignment.holder.take_if(|holder| has_gone(holder)) {
                let (reason, detail) = if holder == *me {
                    (Reason::Drain, "shutting down")
                } else {
                    (Reason::Expired, "it does not answer")
                };
                assignment.last_move = Some(Move::new(Some(&holder), reason, detail));
            }
        }
        for (shard, cause) in taken {
            if let Some(it) = shards.get_mut(usize::from(shard)) {
                let transitions = it.transitions.saturating_add(1);
                *it = Assignment { holder: Some(Arc::clone(me)), transitions, last_move: Some(cause) };
            }
        }
        let write =
            Some(self.kernel.propose(shards, longest, clock)).filter(|write| write.record.as_ref() != stored);
        self.send(write, clock, step);
    }

    /// Fences the claims that keep us from a shard, and deletes the Leases of those who are gone.
    pub(super) fn clear_the_way(&mut self, is_first: bool, clock: &Clock, step: &mut Step) {
        let (kernel, timing) = (&self.kernel, self.timing);
        let is_dead =
            |member: &MemberRecord| self.peers.0.get(&member.holder).is_none_or(|peer| !peer.is_live());
        let mut writes = kernel.see_to_former_ring(clock);
        for (shard, since) in self.holdings.pending() {
            // A live member releases the shard by itself, and says what it has written.
            let is_late = || clock.has_come(since + HAND_OVER + timing.allowance(clock.now));
            let obstacles = kernel
                .obstacles(shard)
                .filter(|name| kernel.view.member(name).is_some_and(|it| is_dead(it.0)) || is_late());
            writes.extend(obstacles.filter_map(|name| kernel.fence(name, clock)));
        }
        for (name, member, known) in
            kernel.view.members().filter(|(_, it, _)| !it.is_former && it.holder != self.draft.holder)
        {
            // A successor that has just started counts a dead holder's permit from when it first saw that Lease, which is
            // late. So those who saw the beat earlier fence the holder for it.
            let is_replaced = kernel.view.map.as_ref().is_some_and(|map| !map.gives_any(&member.holder))
                && member.claims().next().is_some()
                && clock.has_come(kernel.view.permit_end(member, known) + millis(300));
            let is_in_the_way = is_dead(member) && (self.other_format.is_some() || is_replaced);
            if is_in_the_way || (is_first && is_dead(member) && clock.has_come(known.since + timing.period)) {
                writes.extend(
                    kernel
                        .fence(name, clock)
                        .or_else(|| kernel.sweep(name).filter(|_| name != kernel.name())),
                );
            }
        }
        writes.into_iter().for_each(|write| self.send(Some(write), clock, step));
    }
}
