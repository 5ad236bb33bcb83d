//! Coincidences that seeds have found, written down as scripts. A script draws no random number, so it
//! tells the same story whatever is added to the simulation.

use std::time::Duration;

use super::judge;
use super::script::{Feeds, Harm, Script, Time};
use super::world::{Sabotage, World};
use crate::protocol::{millis, secs};

/// The ring has settled by then.
const ONSET: Time = secs(30);

/// Times through the first `span` after [`ONSET`], so that a fault meets the beats in every order.
fn onsets(span: Duration) -> impl Iterator<Item = Time> {
    (0..).map(|step| ONSET + millis(300) * step).take_while(move |&at| at < ONSET + span)
}

/// The timeline of a run that has kept every promise.
struct Story(Vec<(Time, String)>);

impl Story {
    fn of(script: &Script) -> Self {
        let mut world = World::of(script.clone(), fastrand::Rng::with_seed(0), None);
        world.timeline = Some(Vec::new());
        let verdict = judge::run(&mut world);
        assert_eq!(verdict.err(), None, "{:?}\n{}", script.faults, world.told());
        Self(world.timeline.unwrap())
    }

    /// When, from `since` on, there is a line with all of `words`.
    fn times(&self, since: Time, words: &[&str]) -> Vec<Time> {
        let fits = |(at, line): &&(Time, String)| *at >= since && words.iter().all(|it| line.contains(it));
        self.0.iter().filter(fits).map(|&(at, _)| at).collect()
    }
}

/// The server throttles r0's watches. It has throttled one of the other two as well, whose watches happen
/// to get through, and to hand over to that one would gain nothing. The third meets no 429, so r0 cannot
/// take its wait for the whole ring's, and does look for a successor.
#[test]
fn a_holder_that_gets_429_does_not_yield_to_one_that_was_only_luckier() {
    for (lucky, sound) in [(1, "to r2"), (2, "to r1")] {
        let mut script = Script::plain(3, 3, secs(15));
        script.add(Harm::WatchesThrottled, Some(0), ONSET, secs(20));
        script.add(Harm::Throttled, Some(lucky), ONSET, millis(300));
        script.add(Harm::Recheck, None, ONSET, Duration::ZERO);
        let story = Story::of(&script);
        let released = story.times(ONSET, &["r0_0 ", "released"])[0];
        assert_eq!(story.times(ONSET, &["r0_0 ", "released", sound]).first(), Some(&released));
    }
}

/// A stuck watch has been repaired, and the first watch that works is about to end when the ring asks for a
/// fresh proof. To start over would put off the recovery by a second.
#[test]
fn a_recheck_just_before_a_recovery_does_not_delay_it() {
    let mut script = Script::plain(1, 1, secs(15));
    script.add(Harm::Stuck(Feeds::All), None, ONSET, secs(10));
    let recovers = |script: &Script| Story::of(script).times(ONSET, &["Recovered"])[0];
    let undisturbed = recovers(&script);
    script.add(Harm::Recheck, None, undisturbed - millis(100), Duration::ZERO);
    assert_eq!(recovers(&script), undisturbed);
}

/// The headline: the ring of `run` at its defaults, with a change just after the fault. The judge holds every shard
/// to the bound, whatever the phase of the beats.
#[test]
fn a_failed_replica_of_run_is_replaced_within_three_seconds() {
    for harm in [Harm::Crash, Harm::Pause, Harm::Partition, Harm::Stuck(Feeds::All)] {
        for (onset, changes_every) in
            onsets(secs(7)).step_by(3).zip([Some(millis(100)), None].into_iter().cycle())
        {
            let plain = Script::plain(3, 12, secs(15));
            let mut script = Script { on_demand: true, changes_every, standbys: vec![1; 3], ..plain };
            script.add(harm.clone(), Some(1), onset, secs(20));
            let at_rest = if harm == Harm::Stuck(Feeds::All) { None } else { Some(secs(9)) };
            script.promise.longest_gap = changes_every.map(|_| secs(3)).or(at_rest);
            Story::of(&script);
        }
    }
}

/// One API server of several denies knowing the kinds. That is a fault of the replica that talks to it.
#[test]
fn a_404_for_one_replica_moves_its_shards_and_one_for_all_moves_nothing() {
    for (victim, moves) in [(Some(0), 1), (None, 0)] {
        let mut script = Script::plain(2, 2, secs(15));
        script.add(Harm::NotFound, victim, ONSET, secs(12));
        let acquired = Story::of(&script).times(ONSET, &["acquired"]);
        assert_eq!(acquired.iter().filter(|&&at| at < ONSET + secs(12)).count(), moves);
    }
}

/// A holder's watch of the Leases goes silent, and it is fenced before its next beat. Each beat then conflicts, and
/// only a LIST can tell it why.
#[test]
fn a_replica_that_is_fenced_unawares_finds_out() {
    let plain = Script::plain(2, 2, secs(15));
    let mut script = Script { on_demand: true, changes_every: Some(secs(1)), standbys: vec![1; 2], ..plain };
    script.add(Harm::Slow { request: millis(80), reply: millis(80) }, None, secs(20), secs(40));
    script.add(Harm::ConnectionsLost, Some(1), ONSET, secs(1));
    let lost = Story::of(&script).times(ONSET, &["r1_1 ", "Lost {"]);
    assert!(lost[0] < ONSET + secs(10), "{lost:?}");
}

/// A lone replica crashes with a long write under way, and is back at once. Its state directory spares it the wait
/// for its old permit, but not that for the write.
#[test]
fn without_waiting_for_a_former_process_s_write_there_are_two_writers() {
    let plain = Script::plain(1, 1, secs(15));
    let mut script = Script { on_demand: true, changes_every: Some(secs(1)), has_state_dir: true, ..plain };
    script.add(Harm::LongWrites(secs(10)), None, ONSET, secs(10));
    script.add(Harm::Crash, Some(0), ONSET + secs(5), millis(300));
    Story::of(&script);
    let mut world = World::of(script, fastrand::Rng::with_seed(0), Some(Sabotage::WriteInDoubt));
    assert!(judge::run(&mut world).unwrap_err().contains(judge::TWO_WRITERS));
}

/// As after the kernel has killed a container for its memory. Its peers wait for its last write, which has 5 s, and
/// not for its permit of 12 s.
#[test]
fn a_restarted_container_s_old_permit_is_not_waited_out() {
    for crashed in onsets(secs(7)) {
        let plain = Script::plain(2, 2, secs(15));
        let mut script = Script { on_demand: false, has_state_dir: true, standbys: vec![1; 2], ..plain };
        script.add(Harm::Crash, Some(0), crashed, secs(1));
        let acquired = Story::of(&script).times(crashed, &["acquired shard"]);
        assert!(acquired[0] < crashed + millis(5600), "{acquired:?} after {crashed:?}");
    }
}
