//! Seeded property tests of [`decide`]. A failure prints its seed.

use std::time::Duration;

use fastrand::Rng;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::decision::*;
use super::*;

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 500_000_000);

/// From a second to months, evenly by order of magnitude.
fn span(rng: &mut Rng) -> Duration {
    let magnitude = rng.u32(0..24);
    Duration::from_millis(rng.u64(1000..=1000 << magnitude))
}

/// Mostly the past, sometimes the future, now and then the ends of time.
fn time(rng: &mut Rng) -> Timestamp {
    match rng.u8(..20) {
        0 => Timestamp::MIN,
        1 => Timestamp::MAX,
        2 | 3 => NOW + span(rng),
        _ => NOW - span(rng),
    }
}

fn maybe<T>(rng: &mut Rng, make: fn(&mut Rng) -> T) -> Option<T> {
    (rng.u8(..4) > 0).then(|| make(rng))
}

fn case(rng: &mut Rng) -> (Limits, Facts) {
    let mut limit = || maybe(rng, span);
    let limits = Limits {
        idle: limit(),
        unreachable: limit(),
        max_age: limit().and(limit()).and(limit()),
        starting: limit(),
        failed: limit(),
        stopped: limit(),
    };
    let since = time(rng);
    let phase = match rng.u8(..8) {
        0 => Phase::Starting,
        1 => Phase::Failed,
        2 => Phase::Stopped,
        _ => Phase::Running,
    };
    let unknowns = [Unknown::Timeout, Unknown::Status(403), Unknown::Status(503), Unknown::BadJson];
    let activity = match rng.u8(..4) {
        0 => Activity::Busy,
        1 => Activity::Unknown(unknowns[rng.usize(..unknowns.len())]),
        _ => Activity::Quiet { last: maybe(rng, time) },
    };
    let at = if rng.u8(..4) > 0 { NOW } else { NOW - span(rng) };
    let recorded =
        if rng.u8(..10) == 0 { Some("garbage".into()) } else { maybe(rng, time).map(|at| at.to_string()) };
    let facts = Facts {
        run_started: NOW - span(rng),
        phase,
        since,
        last_activity: Recorded::read(recorded.as_deref(), NOW),
        unreachable_since: maybe(rng, time),
        ready_since: maybe(rng, time),
        outages: Outages { is_away: rng.u8(..10) == 0, ..Outages::default() },
        observation: (rng.u8(..10) > 0).then(|| Observation {
            activity,
            server_started: maybe(rng, time),
            ..Observation::quiet(at)
        }),
    };
    (limits, facts)
}

#[test]
fn a_limit_runs_out_only_on_fresh_evidence_from_this_run() {
    let mut expiries = [0; 6];
    for seed in 0..100_000 {
        let (limits, facts) = case(&mut Rng::with_seed(seed));
        let Some(cause) = decide(&limits, &facts, NOW).expired(NOW) else { continue };
        expiries[cause as usize] += 1;
        let context = || format!("seed {seed}: {cause:?} from {limits:?} and {facts:?}");
        let fresh =
            facts.observation.as_ref().filter(|seen| seen.at >= facts.run_started && NOW - FRESH <= seen.at);
        let since = facts.since;
        let (limit, evidence) = match (cause, facts.phase, fresh.map(|seen| &seen.activity)) {
            (Cause::Idle, Phase::Running, Some(Activity::Quiet { last })) => {
                assert_ne!(facts.last_activity, Recorded::Invalid, "{}", context());
                (limits.idle, Some(since).max(*last).max(facts.last_activity.time()))
            }
            (Cause::Unreachable, Phase::Running, Some(Activity::Unknown(why))) if why.is_unreachable() => {
                (limits.unreachable, facts.unreachable_since)
            }
            (Cause::MaxAge, Phase::Running, Some(Activity::Busy | Activity::Quiet { .. })) => {
                (limits.max_age, Some(since))
            }
            (Cause::Stopped, Phase::Stopped, _) => (limits.stopped, Some(since)),
            (_, _, Some(Activity::Busy)) => panic!("busy, {}", context()),
            (Cause::Starting, Phase::Starting, _) => (limits.starting, Some(since)),
            (Cause::Failed, Phase::Failed, _) => (limits.failed, Some(since)),
            _ => panic!("no evidence, {}", context()),
        };
        let since = evidence.unwrap().max(facts.run_started);
        assert!(after(since, limit.unwrap()) <= NOW, "early, {}", context());
    }
    assert!(expiries.iter().all(|count| *count > 100), "the cases must reach every cause: {expiries:?}");
}

#[test]
fn the_record_never_goes_back_and_writing_it_changes_no_verdict() {
    for seed in 0..100_000 {
        let (limits, mut facts) = case(&mut Rng::with_seed(seed));
        let first = decide(&limits, &facts, NOW);
        let Some(record) = first.record else { continue };
        assert!(facts.last_activity.time().is_none_or(|old| record > old), "seed {seed}");
        facts.last_activity = Recorded::At(record);
        assert_eq!(decide(&limits, &facts, NOW), Decision { record: None, ..first }, "seed {seed}");
    }
}

/// Plays whole runs. Only the annotation is carried from check to check, as across a hand-over,
/// and the server forgets its activity at random, as when a kernel is shut down.
#[test]
fn a_run_is_stopped_after_its_idle_limit_and_at_most_a_step_later() {
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let idle = Duration::from_secs(rng.u64(60..20_000));
        let (limits, period) = (Limits { idle: Some(idle), ..Limits::default() }, idle / rng.u32(5..200));
        let mut recorded = Recorded::At(NOW - span(rng));
        let (mut now, mut last_seen) = (NOW, NOW);
        let mut working_checks = rng.u32(..300);
        loop {
            now += period;
            let activity = if working_checks > 0 && rng.bool() {
                last_seen = now;
                Activity::Busy
            } else {
                Activity::Quiet { last: rng.bool().then_some(last_seen) }
            };
            working_checks = working_checks.saturating_sub(1);
            let facts = Facts {
                run_started: NOW,
                phase: Phase::Running,
                since: NOW,
                last_activity: recorded,
                unreachable_since: None,
                ready_since: Some(NOW),
                outages: Outages::default(),
                observation: Some(Observation { activity, ..Observation::quiet(now) }),
            };
            let decision = decide(&limits, &facts, now);
            recorded = decision.record.map_or(recorded, Recorded::At);
            let quiet = SignedDuration::unsigned_abs(now.duration_since(last_seen));
            if decision.expired(now).is_some() {
                assert!(quiet >= idle, "seed {seed}: stopped after {quiet:?} of {idle:?}");
                break;
            }
            assert!(quiet < idle + limits.step(), "seed {seed}: running after {quiet:?} of {idle:?}");
        }
    }
}
