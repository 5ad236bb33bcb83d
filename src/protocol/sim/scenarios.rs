//! Coincidences that seeds have found, written down as scripts. A script draws no random number, so it
//! tells the same story whatever is added to the simulation.

use std::time::Duration;

use super::judge;
use super::script::{Feeds, Harm, Script, Time};
use super::world::World;
use crate::protocol::{millis, secs};

/// The ring has settled by then.
const ONSET: Time = secs(30);

/// Times through the first `span` after [`ONSET`], so that a fault meets renewals and polls in every order.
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
        script.add(Harm::Throttled, Some(lucky), ONSET + secs(6), secs(1));
        let story = Story::of(&script);
        let released = story.times(ONSET, &["r0_0 ", "released"])[0];
        assert_eq!(story.times(ONSET, &["r0_0 ", "released", sound]).first(), Some(&released));
    }
}

/// Every request of r1 takes just under 3 s. Its first slow renewal can be answered before its first slow
/// poll is. A second renewal then would keep the shard from r0 for another 3 s.
#[test]
fn a_replica_that_is_slow_alone_renews_only_once() {
    let request = millis(2950);
    for onset in onsets(secs(3)) {
        let mut script = Script::plain(2, 2, secs(15));
        script.add(Harm::Slow { request, reply: Duration::ZERO }, Some(1), onset, secs(20));
        let story = Story::of(&script);
        let taken_over = story.times(onset, &["r0_0 ", "acquired"])[0];
        let writes = story.times(onset + request, &["r1_1 ", " writes Shard"]);
        let releases = story.times(onset + request, &["r1_1 ", " writes Shard", "for 0ns"]);
        let renewals = writes.iter().filter(|&at| *at < taken_over && !releases.contains(at));
        assert_eq!(renewals.count(), 1, "from {onset:?}");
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

/// A holder crashes, and the first in line lists its shard and opens a watch. A second before the Lease
/// ends it wants one more watch, for the holder's last writes. If that cut the first one short, the second
/// in line could be ready sooner, and the shard would move twice.
#[test]
fn catching_up_does_not_cut_a_successor_s_first_proof_short() {
    for onset in onsets(secs(12)) {
        let mut script = Script { is_listed: true, ..Script::plain(3, 3, secs(12)) };
        script.add(Harm::Crash, Some(2), onset, secs(15));
        let story = Story::of(&script);
        let took = story.times(onset, &["Warm {"])[0] - story.times(onset, &["warms"])[0];
        assert!(took < script.list_takes + millis(1100), "from {onset:?}, the first proof took {took:?}");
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
