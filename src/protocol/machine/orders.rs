//! What the work is told: which gates are open, which watches to open again, and what the witnesses have seen.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Machine;
use crate::protocol::policy::holdings::Bar;
use crate::protocol::policy::ring::Ring;
use crate::protocol::{
    Clock, Health, LeaseId, Map, Moment, Orders, Report, Shard, Step, Testimony, millis, secs,
};

/// How long before a dead holder's permit ends a watch of one second is opened, to prove that no write was missed.
const CATCH_UP_LEAD: Duration = millis(950);

impl Machine {
    /// Claims and releases shards as the map says, and orders their gates.
    pub(super) fn follow_map(&mut self, map: &Map, health: &Health, clock: &Clock, step: &mut Step) {
        let (me, standing, now) = (&self.draft.holder, &self.draft.standing, clock.now);
        let is_recounted = map.count() == self.draft.profile.count;
        let bar: Bar = match () {
            () if standing.absent && standing.leaving => Some("shutting down"),
            () if standing.absent => Some("it cannot serve"),
            () if self.other_format.is_some() => Some("a replica of an earlier release has come"),
            () => (!is_recounted).then_some("the shard count has changed"),
        };
        self.kernel.review(clock).into_iter().for_each(|from| self.contact.want_list(from));
        let forfeited = self.holdings.review((me, bar), (&self.kernel, map), health, now, &mut step.notes);
        if !forfeited.is_empty() {
            let reports =
                forfeited.iter().filter_map(|shard| health.shards.get(shard)).flat_map(|it| &it.reports);
            let failing: Vec<&Report> = reports.filter(|it| it.is_unproven(now, self.timing)).collect();
            self.probation.begin(&failing, now, self.timing, &mut step.notes);
        }
        if bar.is_none() {
            self.holdings.adopt(me, map, &mut self.candidacies, now);
        }
        let quiet_from =
            |shard| health.shards.get(&shard).map_or(Some(Moment::default()), |it| it.quiet_from);
        self.kernel.wish(&self.holdings.wanted(), quiet_from, clock);
        // Another claims what the map gives us, so the watch may have lost a change of the map.
        if self.holdings.is_steady()
            && self.holdings.wanted().iter().any(|&it| self.kernel.obstacles(it).next().is_some())
        {
            self.contact.want_list(self.contact.listed.unwrap_or_default() + secs(1));
        }
        if self.holdings.is_closing() {
            clock.wake_at(now + millis(10));
        }

        // While replicas of format 1 serve, the shards that will be ours are kept warm.
        let given =
            (0..map.count()).filter(|&it| map.holder(it) == Some(me) && is_recounted && !standing.absent);
        let outlives = if self.permits(health).on_demand { self.timing.period } else { Duration::ZERO };
        for shard in self.kernel.roles().map(|(shard, _)| shard).chain(given) {
            let permit = self.kernel.permit(shard).filter(|_| self.holdings.is_serving(shard));
            let order = step.orders.shards.entry(shard).or_default();
            (order.is_needed, order.valid_until) = (true, permit.map(|until| until + outlives));
            order.permit_until = permit.unwrap_or_default();
            order.valid_until.into_iter().for_each(|until| _ = clock.has_come(until));
        }
    }

    /// Asks for fresh watches where a takeover may soon rest on them, and for the probes.
    pub(super) fn order_rechecks(&self, health: &Health, clock: &Clock, orders: &mut Orders) {
        for (&shard, order) in &mut orders.shards {
            let claiming = self.peers.0.values().filter(|peer| peer.record.claims().any(|it| it == shard));
            let takeovers = claiming.filter_map(|peer| {
                let (challenged, last_window) = (peer.challenged_at()?, peer.permit_end - CATCH_UP_LEAD);
                Some(if clock.has_come(last_window) { challenged.max(last_window) } else { challenged })
            });
            let own = [order.recheck_since, self.recheck_since, self.troubles.recheck_since(shard)];
            order.recheck_since =
                takeovers.filter(|_| health.shards.contains_key(&shard)).chain(own).max().unwrap_or_default();
        }
        for (check, since) in self.troubles.probes.clone().into_iter().chain(self.probation.probes()) {
            let ordered = orders.probes.entry(check).or_default();
            *ordered = since.max(*ordered);
        }
    }

    /// A replica that is out of touch would not hear its witnesses.
    pub(super) fn testimony(&self, ring: &Ring<'_>, orders: &Orders, now: Moment) -> Testimony {
        let mut seen = BTreeMap::new();
        for (&feed, &revision) in self.peers.live().flat_map(|member| &member.seen) {
            seen.entry(feed).and_modify(|it| *it = revision.max(*it)).or_insert(revision);
        }
        let is_at_stake = |shard: &Shard| orders.shards.is_empty() || orders.shards.contains_key(shard);
        let shards = self.draft.profile.shards.iter().copied().filter(is_at_stake);
        let witnessed = shards.filter(|&shard| self.is_in_touch(now) && ring.is_witnessed(shard)).collect();
        // All have seen the last change of the map at about the same time, so their turns count from there.
        let ((rank, members), config) = (ring.rank(), self.kernel.view.leases.get(&LeaseId::Config));
        let cycle = self.timing.period * members.min(3) * 10 / 9;
        let turn = config.map(|known| known.since).unwrap_or_default() + cycle * rank / members;
        Testimony { seen, witnessed, turn, cycle }
    }
}
