//! The promises, checked against the truth after every event.

use std::collections::BTreeSet;
use std::time::Duration;

use super::process::Process;
use super::script::{CALM_UNTIL, Harm, SLOW_ALONE, Script, Time};
use super::world::{Event, Moved, World};
use super::writes::revision as revision_at;
use crate::protocol::{Shard, StandbyState, millis, revision, secs};

pub(super) const TWO_WRITERS: &str = "two writers";
pub(super) const UNSERVED: &str = "unserved";
pub(super) const STALE_VIEW: &str = "before its last holder's writes were seen";

/// The longest probation, and a rebalance after it, with standbys to fill before and after that.
fn settling_time(script: &Script) -> Duration {
    script.period * 20 + script.filling_time() * 2
}

/// Runs the world to its end. Returns the longest that a shard went unserved: from the fault if the
/// script bounds that, else from the repair.
pub(super) fn run(world: &mut World) -> Result<Duration, String> {
    let script = world.script.clone();
    let (promise, repaired_at) = (script.promise, script.repaired_at());
    let first_fault = script.faults.iter().map(|fault| fault.from).min().unwrap_or(CALM_UNTIL);
    let mut unserved_since = vec![Some(Time::ZERO); usize::from(script.slices())];
    let (mut longest, mut moves_before_faults, mut settled, mut next_look) =
        (Duration::ZERO, 0, None, Time::ZERO);
    // The longest permit of any seat, if a Lease is deleted.
    let mut longest_seat = Duration::ZERO;
    let mut is_excused = false;
    let (last_fault, mut struck) = (script.faults.last().filter(|_| promise.lists_nothing), None);
    loop {
        world.advance();
        let now = world.now;
        if let Some(shard) = world.stale_view {
            return Err(format!("shard {shard} was reconciled {STALE_VIEW}"));
        }
        let listers = std::mem::take(&mut world.listers);
        if let Some(fault) = last_fault.filter(|fault| (fault.from..fault.until).contains(&now)) {
            let is_victim = |id: usize| Some(world.processes[id].replica) == fault.victim;
            let is_its = |shard: &Shard| world.last_writes.get(shard).is_some_and(|&(id, _)| is_victim(id));
            let waiting: &mut Vec<_> = struck.get_or_insert_with(|| (0..script.shards).collect());
            waiting.retain(is_its);
            let is_sound = |&&replica: &&usize| script.faults.iter().all(|it| it.victim != Some(replica));
            let unserved = waiting.iter().find(|&&shard| unserved_since[usize::from(shard)].is_some());
            if let Some((lister, shard)) = listers.iter().find(is_sound).zip(unserved) {
                return Err(format!("r{lister} listed before shard {shard} was taken over"));
            }
        }
        if now < first_fault {
            moves_before_faults = world.moves.len();
        }
        let moves = &world.moves[moves_before_faults..];
        // Once a move has put a replica on probation, its other shards follow.
        if let Some(first) = moves.first().filter(|_| promise.stays_put && !is_excused) {
            let is_left_behind = first.at >= repaired_at + secs(3)
                && unserved_since[usize::from(first.shard)].is_some_and(|since| since < repaired_at);
            is_excused = is_left_behind || is_by_chance(&script, first);
            if !is_excused {
                return Err("a shard moved, although no replica could do better".into());
            }
        }
        if promise.moves_sparingly
            && now < script.first_repair()
            && let Some(Moved { shard, to, .. }) = moves.iter().find(|it| is_needless(&script, it))
        {
            return Err(format!("shard {shard} moved to r{to} without need"));
        }
        // A gate shuts by the passing of time, which is no event.
        if now >= next_look {
            next_look = now + millis(250);
            world.schedule(next_look, Event::Look);
        }

        if script.faults.iter().any(|fault| matches!(fault.harm, Harm::Delete(_))) {
            let seats = world.store.map().into_iter().flat_map(|map| map.seats.values());
            longest_seat = seats.map(|seat| seat.longest()).fold(longest_seat, Duration::max);
        }
        let writes_any = |it: &&Process| (0..it.count).any(|shard| it.may_write(shard, now));
        let has_writer =
            |is_rival| world.processes.iter().filter(|it| it.is_rival == is_rival).any(|it| writes_any(&it));
        if script.shards > 1 && has_writer(true) && has_writer(false) {
            return Err(format!("{TWO_WRITERS}: rivals"));
        }

        for (shard, since) in (0..).zip(&mut unserved_since) {
            let (all, own) = (0..world.processes.len(), |id: usize| shard % world.processes[id].count);
            let writers = || all.clone().filter(|&id| world.processes[id].may_write(own(id), now));
            if writers().count() > 1 {
                return Err(format!(
                    "{TWO_WRITERS} of shard {shard}: processes {:?}",
                    writers().collect::<Vec<_>>()
                ));
            }
            let began = *since.get_or_insert(now);
            let (from, limit) = match promise.longest_gap {
                Some(limit) => (first_fault, limit),
                None if promise.spares_the_rest && !is_struck(world, shard) => (first_fault, Duration::ZERO),
                // One writer demands this wait: the Lease that is gone may have stated so long a permit.
                None => (repaired_at, promise.after_repair + longest_seat.saturating_sub(script.period)),
            };
            let gap = now.saturating_sub(began.max(from));
            if gap > limit {
                return Err(format!(
                    "shard {shard} was {UNSERVED} from {began:.3?}: over {limit:?} after {:.3?}",
                    began.max(from)
                ));
            }
            longest = longest.max(gap);
            since.take_if(|_| all.clone().any(|id| serves(world, id, own(id))));
        }

        // Only a replica that has noticed a fault puts itself on probation, and that takes a while.
        match settled {
            None if now > repaired_at + script.period
                && unserved_since.iter().all(Option::is_none)
                && is_even(world) =>
            {
                settled = Some((now, world.moves.len()));
            }
            None if now > repaired_at + settling_time(&script) => {
                return Err("the shares never became even".into());
            }
            Some((_, moves)) if world.moves.len() > moves => {
                return Err("a shard moved in a settled ring".into());
            }
            Some((at, _)) if now > at + script.period + secs(5) => return Ok(longest),
            _ => {}
        }
    }
}

/// A replica that a shared fault has passed by, because that is over or strikes at random, cannot tell it from a
/// fault of the holder's.
fn is_by_chance(script: &Script, moved: &Moved) -> bool {
    let fault = &script.faults[0];
    fault.victim.is_none() && !moved.is_witting && (moved.at >= fault.until || fault.harm == Harm::Throttled)
}

/// A shard should go from a replica with a fault to one without, and stay there. Only when two
/// replicas fail may the others have to even out their shares afterwards.
fn is_needless(script: &Script, moved: &Moved) -> bool {
    let victims: BTreeSet<_> = script.faults.iter().filter_map(|fault| fault.victim).collect();
    victims.contains(&moved.to)
        || (victims.len() == 1
            && script.are_standbys_even()
            && moved.from.is_none_or(|it| !victims.contains(&it)))
}

fn is_struck(world: &World, shard: Shard) -> bool {
    let mut essential = world.specs.iter().filter(|spec| spec.essential && spec.covers(shard));
    match world.script.faults[0].harm {
        Harm::Forbidden(feeds) | Harm::Stuck(feeds) => essential.any(|spec| spec.is_among(feeds)),
        _ => true,
    }
}

/// Whether a change made now in `shard` would be seen and acted on by this process.
fn serves(world: &World, id: usize, shard: Shard) -> bool {
    let process = &world.processes[id];
    let now = process.local(world.now);
    if process.open_until(shard).is_none() {
        return false;
    }
    let feed_works = |index: usize| {
        let Some(feed) = process.feeds.get(&index) else { return false };
        let is_deaf = feed.watch.as_ref().is_some_and(|watch| world.is_silenced(id, index, watch.opened))
            || world.has_lost_etcd(process.replica, feed.connected_at);
        // A watch that has a witness is put to the test by the next change, so its silence counts from then.
        let has_missed = || {
            world
                .changes
                .last()
                .is_some_and(|&at| revision(feed.chain.cursor().unwrap_or("")) < revision_at(at))
        };
        let is_witnessed = process.testimony.rest_until(world.specs[index].only, now).is_some();
        world.is_relied_on(id, index, shard)
            && (!is_deaf || (is_witnessed && !has_missed()))
            && feed.listed_at.is_none_or(|at| at <= world.now)
    };
    // A write must fit into the tenure.
    let delay = world.harms(process.replica).map(|harm| match *harm {
        Harm::Slow { .. } if world.script.promise.name.starts_with(SLOW_ALONE) => Duration::MAX,
        Harm::Slow { request, reply } => request + reply,
        Harm::Webhook(hang) => hang,
        _ => Duration::ZERO,
    });
    let answered = now + delay.max().unwrap_or_default();
    process.is_alive
        && process.open_until(shard).is_some_and(|until| answered < until)
        && world
            .suffers(process.replica, world.now, |harm| {
                matches!(harm, Harm::Pause | Harm::Partition | Harm::Outage | Harm::WritesFail)
            })
            .is_none()
        && world.essential_feeds(shard).all(feed_works)
}

/// Every replica takes a share, the shares differ by at most one, and nothing is left lying about.
fn is_even(world: &World) -> bool {
    let (members, count) = (world.store.members(), world.script.new_count.unwrap_or(world.script.shards));
    let shares = || members.clone().map(|member| member.claims().count());
    members.clone().count() == world.script.replicas
        && members
            .clone()
            .all(|member| member.takes_share() && member.troubles.is_empty() && member.profile.count == count)
        && shares().sum::<usize>() == usize::from(count)
        && shares().max() <= shares().min().map(|least| least + 1)
        && (0..count).all(|shard| has_its_standbys(world, shard))
        && !(world.script.faults.iter().any(|fault| fault.harm == Harm::Rollout)
            && world.processes.iter().take(world.script.replicas).any(|it| it.is_alive))
}

/// As many as are wanted and can be had, all of them ready.
fn has_its_standbys(world: &World, shard: Shard) -> bool {
    let others = world.store.members().filter(|it| it.claims().all(|claim| claim != shard));
    let wishes: Vec<_> =
        others.clone().map(|it| usize::from(it.profile.standbys)).filter(|&it| it > 0).collect();
    let states: Vec<_> = others.filter_map(|it| it.standby_for(shard)).collect();
    let bound = |wish: Option<&usize>| wishes.len().min(wish.copied().unwrap_or(0));
    states.iter().all(|&state| state == StandbyState::Ready)
        && (bound(wishes.iter().min())..=bound(wishes.iter().max())).contains(&states.len())
}
