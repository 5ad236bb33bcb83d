//! Random faults under steady churn, and a machine with no processor to spare.

use std::cell::Cell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dogwatch::testbed::{Fault, Requests};
use fastrand::Rng;
use jiff::Timestamp;
use tokio::time::sleep;

use crate::common::{Replica, eventually};
use crate::rig::{Chore, Fleet, L, Scope, Work, secs, sleep_until};

#[tokio::test]
async fn soak_for_a_minute() {
    soak(Scope::Cluster, secs(60)).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_soak_for_ten_minutes() {
    tokio::join!(soak(Scope::Cluster, secs(600)), soak(Scope::Listed, secs(600)));
}

/// `SOAK_SEED` repeats a run's faults.
async fn soak(scope: Scope, length: Duration) {
    let seed = std::env::var("SOAK_SEED").map_or_else(|_| fastrand::u64(..), |seed| seed.parse().unwrap());
    println!("SOAK_SEED={seed}");
    let fleet = Fleet::start(scope).await;
    let before: Vec<_> = fleet.replicas.iter().map(Replica::footprint).collect();

    let (rng, is_over) = (&mut Rng::with_seed(seed), Cell::new(false));
    let faults = async {
        let end = Instant::now() + length;
        let [a, b] = [rng.fork(), rng.fork()].map(|rng| strike_until(&fleet, rng, end));
        let hits = tokio::join!(a, b);
        is_over.set(true);
        assert!(hits.0 + hits.1 > 0);
    };
    let ((), unserved) = tokio::join!(faults, churn(&fleet, &is_over));

    for work in unserved {
        work.served(&fleet).await;
    }
    Work::round(&fleet).await.served(&fleet).await;
    for (replica, before) in fleet.replicas.iter().zip(before) {
        replica.wait_ready().await;
        // Holding every shard in listed scope takes a connection for each of 36 feeds.
        let most_files = before.files + if scope == Scope::Listed { 48 } else { 16 };
        let after = eventually("memory and file descriptors are as before", async || {
            let after = replica.footprint();
            let is_flat = after.files <= most_files && after.heap_kib <= before.heap_kib + 8192;
            if is_flat { Ok(after) } else { Err((before, after)) }
        })
        .await;
        println!(
            "measured: {length:?} of soak, {scope:?} scope, {}: {before:?} to {after:?}",
            replica.identity()
        );
    }
}

/// One fault after another, each on a random replica. Returns how many requests they struck.
async fn strike_until(fleet: &Fleet, mut rng: Rng, end: Instant) -> u64 {
    let faults = [
        (Requests::watches(), Fault::Forbidden),
        (Requests::watches(), Fault::Silence),
        (Requests::watches().resource("pods"), Fault::Silence),
        (Requests::watches(), Fault::SilenceOpen),
        (Requests::watches(), Fault::EndWatch),
        (Requests::watches(), Fault::Gone),
        (Requests::lists(), Fault::StallMidBody),
        (Requests::writes(), Fault::ResetAfterForward),
        (Requests::writes(), Fault::InternalError),
        (Requests::all().resource("leases"), Fault::Stall),
        (Requests::all(), Fault::TooManyRequests(secs(1))),
        (Requests::all(), Fault::Unauthorized),
        (Requests::all(), Fault::LoseUpstream),
        (Requests::all(), Fault::Partition),
    ];
    let mut hits = 0;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        let (victim, lasts) = (rng.choice(&fleet.replicas).unwrap(), secs(rng.u64(1..=L.as_secs() + 3)));
        let fault = faults.get(rng.usize(..faults.len() + 2));
        println!("{}: {} for {lasts:?}: {fault:?}", Timestamp::now(), victim.identity());
        if let Some((requests, fault)) = fault {
            let rule = victim.proxy.inject_now(requests.clone(), *fault);
            sleep(lasts.min(left)).await;
            rule.lift();
            hits += rule.hits();
        } else {
            victim.process.pause();
            sleep(lasts.min(left)).await;
            victim.process.resume();
        }
        sleep(secs(rng.u64(..4))).await;
    }
    hits
}

/// Creates Notebooks, and removes each once it is served and 30 newer ones exist. Returns the rest.
async fn churn(fleet: &Fleet, is_over: &Cell<bool>) -> Vec<Work> {
    let mut live = VecDeque::new();
    for (number, namespace) in fleet.namespaces.iter().cycle().enumerate().take_while(|_| !is_over.get()) {
        let name = format!("churn-{number}");
        let work = Work::make(fleet, [(namespace.clone(), Chore::Create(name.clone()))]).await;
        let next = work.made + Duration::from_millis(400);
        live.push_back((namespace, name, work));
        while live.len() > 30 && live[0].2.writes(fleet).is_ok() {
            let (namespace, name, work) = live.pop_front().unwrap();
            work.served(fleet).await;
            // There is no garbage collector.
            for kind in ["Notebook", "StatefulSet", "Service"] {
                fleet.delete(namespace, kind, &name).await;
            }
        }
        sleep_until(next).await;
    }
    live.into_iter().map(|(_, _, work)| work).collect()
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_saturated_machine_loses_no_shard() {
    no_shard_moves_while_2000_notebooks_arrive("on a saturated machine", async |_| {
        // The threads spin for as long as this is held, which a panic ends too.
        let spinning = Arc::new(());
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            let spinning = Arc::downgrade(&spinning);
            std::thread::spawn(move || while spinning.strong_count() > 0 {});
        }
        std::future::pending().await
    })
    .await;
}

/// Under a limit of 200m, the kernel stops a container once it has used 20 ms of each 100. This does the worst
/// that can come of that, and needs no root: it stops the replicas even when they have used nothing.
#[tokio::test]
#[ignore = "slow"]
async fn full_a_processor_limit_of_200m_loses_no_shard() {
    no_shard_moves_while_2000_notebooks_arrive("under a limit of 200m", async |fleet| {
        loop {
            fleet.replicas.iter().for_each(|replica| replica.process.pause());
            sleep(Duration::from_millis(80)).await;
            fleet.replicas.iter().for_each(|replica| replica.process.resume());
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}

/// `strain` goes on until the last has arrived.
async fn no_shard_moves_while_2000_notebooks_arrive(label: &str, strain: impl AsyncFn(&Fleet) -> Infallible) {
    let mut fleet = Fleet::prepare(Scope::Cluster, 0..crate::rig::SHARDS).await;
    let _alone = fleet.monopolise_processor().await;
    let fleet = fleet.serve(3, &[]).await;

    let (began, mut batches) = (Timestamp::now(), Vec::new());
    let arrivals = async {
        for batch in 0..100 {
            let chore = |(index, namespace): (usize, &String)| {
                (namespace.clone(), Chore::Create(format!("n-{batch}-{index}")))
            };
            let chores = fleet.namespaces.iter().cycle().take(20).enumerate().map(chore);
            batches.push(Work::make(&fleet, chores).await);
            sleep_until(began + Duration::from_millis(600) * (batch + 1)).await;
        }
    };
    tokio::select! {
        () = arrivals => {}
        never = strain(&fleet) => match never {},
    }
    fleet.replicas.iter().for_each(|replica| replica.process.resume());

    let mut served = began;
    for work in &batches {
        served = served.max(work.served(&fleet).await);
    }
    println!("measured: 2,000 Notebooks {label}: {:.2} s", served.duration_since(began).as_secs_f64());
    fleet.ledger().assert_no_hand_over_since(began);
}
