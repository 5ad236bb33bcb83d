//! A deterministic simulation of a whole ring. The production state machines run against a virtual
//! clock, a virtual API server and seeded faults.
//!
//! `SIM_SEEDS=100000` runs more seeds, `SIM_FROM=100000` starts there, and `SIM_SEED=7` runs one and
//! prints its timeline. `SIM_ONLY=webhook` keeps the seeds whose scenario has that in its name.

mod judge;
mod network;
mod process;
mod scenarios;
mod script;
mod standby_script;
mod store;
mod watches;
mod world;
mod writes;

use std::collections::BTreeMap;
use std::time::Duration;

use self::world::{Sabotage, World};
use crate::protocol::{Fault, Note, Record, Write};

fn describe(note: &Note) -> String {
    let list = |faults: &[Fault]| faults.iter().map(Fault::to_string).collect::<Vec<_>>().join("; ");
    match note {
        Note::Troubled { shard, faults } => format!("cannot prove shard {shard}: {}", list(faults)),
        Note::Quarantined { shard, faults } => format!("quarantines in shard {shard}: {}", list(faults)),
        Note::Warming { shard, reason, .. } => format!("warms shard {shard} ({})", reason.as_str()),
        Note::Yielding { shard, reason, .. } => {
            format!("shuts the gate of shard {shard} ({})", reason.as_str())
        }
        Note::Released { shard, to, .. } => {
            format!("released shard {shard} to {}", to.as_deref().unwrap_or("anyone"))
        }
        Note::Acquiring { shard, .. } => format!("bids for shard {shard}"),
        Note::Acquired { shard, cause, .. } => format!("acquired shard {shard} ({})", cause.reason.as_str()),
        Note::OnProbation { faults, proof_needed } => {
            format!("on probation for {proof_needed:?}: {}", list(faults))
        }
        other => format!("{other:?}"),
    }
}

fn describe_write(write: &Write, is_stored: bool) -> String {
    let what = match &write.record {
        Some(Record::Member(it)) => {
            let beat = it.beat.as_ref().map(|it| (it.number, it.permit(), &it.claims, it.is_fenced));
            let troubles: Vec<_> = it.troubles.iter().map(|it| (&it.shards, it.stage)).collect();
            let (eligible, challenges) = (it.standing.eligible, &it.standing.challenges);
            format!(
                "{beat:?}, eligible: {eligible}, {challenges:?}, {troubles:?}, {:?}, {:?}",
                it.latency, it.standby
            )
        }
        Some(Record::Config(it)) => {
            format!(
                "{:?}",
                Vec::from_iter(
                    it.map.iter().flat_map(|it| &it.shards).map(|it| it.holder.as_deref().unwrap_or("-"))
                )
            )
        }
        _ => "away".into(),
    };
    format!("{} {:?} {what}", if is_stored { "writes" } else { "cannot write" }, write.id)
}

/// Runs a seed again, keeping its timeline.
fn tell(seed: u64) -> String {
    let mut world = World::new(seed, None);
    world.timeline = Some(Vec::new());
    let verdict = judge::run(&mut world).err().unwrap_or("every promise was kept".into());
    let script::Script {
        replicas,
        shards,
        is_listed,
        period,
        list_takes,
        ref standbys,
        zones,
        promise,
        on_demand,
        changes_every,
        ..
    } = world.script;
    format!(
        "seed {seed}: {verdict}\n{}: {replicas} replicas, {shards} shards, {} scope, L = {period:?}, a LIST takes {list_takes:?}, standbys {standbys:?}, {zones} zones, permits on demand: {on_demand}, changes every {changes_every:?}\n{}",
        promise.name,
        if is_listed { "listed" } else { "cluster" },
        world.told(),
    )
}

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
fn every_seed_keeps_the_promises() {
    let seeds = match variable("SIM_SEED") {
        Some(seed) => {
            println!("{}", tell(seed));
            seed..seed + 1
        }
        None => {
            let first = variable("SIM_FROM").unwrap_or(0);
            first..first + variable("SIM_SEEDS").unwrap_or(100)
        }
    };
    let only = std::env::var("SIM_ONLY").unwrap_or_default();
    let run = |seed| {
        let mut world = World::new(seed, None);
        world.script.promise.name.contains(&only).then(|| (seed, judge::run(&mut world), world.script))
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let runs: Vec<_> = std::thread::scope(|scope| {
        let share = |thread| seeds.clone().skip(thread).step_by(threads);
        let workers: Vec<_> = (0..threads)
            .map(share)
            .map(|seeds| scope.spawn(move || seeds.filter_map(run).collect::<Vec<_>>()))
            .collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });

    let failures: Vec<_> = runs
        .iter()
        .filter_map(|(seed, verdict, script)| Some((*seed, script.promise.name, verdict.as_ref().err()?)))
        .collect();
    if let Some(&(first, ..)) = failures.first() {
        let others: Vec<_> = failures
            .iter()
            .take(30)
            .map(|(seed, name, verdict)| format!("seed {seed}, {name}: {verdict}"))
            .collect();
        panic!(
            "{}\n\n{} of {} seeds failed:\n{}",
            tell(first),
            failures.len(),
            runs.len(),
            others.join("\n")
        );
    }

    let mut figures = BTreeMap::<_, (usize, (Duration, u64))>::new();
    for (seed, gap, script) in
        runs.into_iter().filter(|(.., script)| script.period.as_secs() == 15 && script.replicas > 1)
    {
        let kind = if script.is_quick() { ", at the defaults of `run` and busy" } else { "" };
        let (count, longest) = figures.entry(format!("{}{kind}", script.promise.name)).or_default();
        (*count, *longest) = (*count + 1, (gap.unwrap_or_default(), seed).max(*longest));
    }
    for (name, (count, (longest, seed))) in figures {
        println!("{name}: {count} runs at L = 15 s, longest gap {longest:.1?} (seed {seed})");
    }
}

/// Tries the seeds whose script is `scenario`.
fn assert_caught(sabotage: Sabotage, scenario: &str, symptom: &str) {
    let worlds = (0..10_000).map(|seed| World::new(seed, Some(sabotage)));
    let mut verdicts = worlds
        .filter(|world| world.script.promise.name == scenario)
        .filter_map(|mut world| judge::run(&mut world).err());
    assert!(
        verdicts.any(|verdict| verdict.contains(symptom)),
        "no seed showed {symptom:?} without {sabotage:?}"
    );
}

#[test]
fn without_witnesses_a_takeover_is_late() {
    assert_caught(Sabotage::Witnesses, script::STUCK, judge::UNSERVED);
}

#[test]
fn without_published_latency_shared_slowness_moves_shards() {
    assert_caught(Sabotage::PublishedLatency, "410 for every replica", "a shard moved");
}

/// Too few of the first hundred seeds are such.
#[test]
fn a_lagging_standby_waits_for_named_writes_and_for_deletes() {
    for seed in 0..1000 {
        let mut world = World::new(seed, None);
        if world.script.promise.name == standby_script::LAGGING {
            assert_eq!(judge::run(&mut world).err(), None, "seed {seed}");
        }
    }
}

#[test]
fn without_catching_up_a_lagging_standby_reconciles_an_old_view() {
    assert_caught(Sabotage::CatchUp, standby_script::LAGGING, judge::STALE_VIEW);
}

#[test]
fn without_standbys_a_slow_list_lies_between_fault_and_service() {
    assert_caught(Sabotage::Standbys, standby_script::SLOW_LIST, "listed before");
}

#[test]
fn a_seed_always_tells_the_same_story() {
    assert_eq!(tell(3), tell(3));
    assert!(tell(3).contains("acquired shard"));
}
