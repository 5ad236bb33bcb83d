//! A control plane that is slow. For everyone, work is late and no shard moves; for one replica, its
//! shards move.

use std::sync::Arc;
use std::time::Duration;

use dogwatch::testbed::{AuditEntry, Fault, Requests, Rule};
use jiff::Timestamp;
use serde_json::Value;

use crate::common::{equal, eventually};
use crate::rig::{
    Chore, Fleet, L, SHARDS, Scope, Work, first_hit, secs, sleep_until, strike_watches, watches_closed,
};

const SLOW: &str = "the API server is slow";
const LATE: Duration = Duration::from_millis(2500);

#[tokio::test]
async fn a_webhook_hangs_for_3_s_on_every_kind() {
    let fleet = Fleet::start(Scope::Cluster).await;
    hang(&fleet, "*/*", secs(3), secs(15), true).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_webhook_hangs_for_8_s_on_every_kind() {
    let fleet = Fleet::start(Scope::Cluster).await;
    hang(&fleet, "*/*", secs(8), secs(90), true).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_webhook_hangs_on_statefulsets_for_as_long_as_the_server_allows() {
    let fleet = Fleet::start(Scope::Cluster).await;
    hang(&fleet, "statefulsets", secs(10), secs(45), false).await;
    hang(&fleet, "statefulsets", secs(30), secs(120), false).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_service_that_passes_a_hanging_webhook_twice_is_created() {
    let fleet = Fleet::start(Scope::Cluster).await;
    let began = Timestamp::now();
    let _webhook = fleet.plane.hanging_webhook(&["*/*"], secs(3)).await.unwrap();
    fleet.expect_started("a Notebook gets all its children", &fleet.trickle(secs(2)).await, L).await;
    fleet.assert_steady_since(began);
}

async fn hang(fleet: &Fleet, resources: &str, hang: Duration, bound: Duration, slows_leases: bool) {
    let began = Timestamp::now();
    let webhook = fleet.plane.hanging_webhook(&[resources], hang).await.unwrap();
    // The longest hangs get one Notebook for each namespace: more would only queue for a worker.
    let work = fleet.trickle(if hang < secs(8) { L } else { secs(SHARDS.into()) }).await;
    sleep_until(began + hang * 2).await;
    // The API server hands out Services' addresses one at a time, each behind the webhook, so those
    // of a crowd take minutes with any controller.
    eventually("each Notebook has its StatefulSet", async || work.starts(fleet)).await;
    let was_held_up = |it: &AuditEntry| it.answered.duration_since(it.received).unsigned_abs() >= hang;
    assert!(fleet.ledger().writes.iter().any(was_held_up), "no write of a replica met the webhook");
    if slows_leases {
        expect_slowness_shown(fleet, hang).await;
    }
    webhook.lift().await.unwrap();
    fleet.expect_started(&format!("a webhook on {resources} hangs for {hang:?}"), &work, bound).await;
    Work::round(fleet).await.served(fleet).await;
    fleet.assert_steady_since(began);
}

async fn expect_slowness_shown(fleet: &Fleet, latency: Duration) {
    fleet.expect_status(SLOW).await;
    for replica in &fleet.replicas {
        eventually("/shards and the metrics show the slowness", async || {
            let view: Value = serde_json::from_str(&replica.get("/shards").await.1).unwrap();
            let measured = replica.metric("dogwatch_api_latency_seconds", &[]).await;
            let period = replica.metric("dogwatch_lease_period_seconds", &[]).await;
            let is_shown = view["slowness"]["leasePeriodSeconds"] == period as u64
                && measured >= latency.as_secs_f64() / 2.0
                && period >= (L + latency).as_secs_f64();
            if is_shown { Ok(()) } else { Err((view["slowness"].clone(), measured, period)) }
        })
        .await;
    }
}

scopes!(every_reply_is_2500_ms_late: cluster, full listed);
async fn every_reply_is_2500_ms_late(scope: Scope) {
    let fleet = Fleet::start(scope).await;
    let began = Timestamp::now();
    let in_health = cost_of_rest(&fleet).await;

    fleet.inject_everywhere(&Requests::all(), Fault::Latency(LATE));
    fleet.expect_started("replies become 2.5 s late", &fleet.trickle(secs(12)).await, L).await;
    expect_slowness_shown(&fleet, LATE).await;
    // Writes that overlap need a connection each, and late ones overlap more. So the cost is taken at rest.
    let when_late = cost_of_rest(&fleet).await;
    fleet.assert_steady_since(began);

    println!("measured: in health {in_health:?}, 2.5 s late {when_late:?}, {scope:?} scope");
    // The two counts start at different points of the cycle, so they may differ by a turn of watches and a beat.
    assert!(when_late.requests <= in_health.requests + 8, "{in_health:?}, {when_late:?}");
    assert!(when_late.connections <= in_health.connections + 3, "{in_health:?}, {when_late:?}");
}

#[derive(Debug)]
struct Cost {
    requests: u64,
    connections: u64,
}

async fn cost_of_rest(fleet: &Fleet) -> Cost {
    let (requests, connections) = (fleet.count(&Requests::all()), fleet.connections());
    tokio::time::sleep(secs(12)).await;
    Cost {
        requests: fleet.count(&Requests::all()) - requests,
        connections: fleet.connections() - connections,
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn full_replies_are_late_by_one_delay_after_another_and_then_on_time() {
    let fleet = Fleet::start(Scope::Cluster).await;
    let began = Timestamp::now();
    for delay in [1000, 1500, 2500].map(Duration::from_millis) {
        let rules = fleet.inject_everywhere(&Requests::all(), Fault::Latency(delay));
        fleet
            .expect_started(&format!("every reply is {delay:?} late"), &fleet.trickle(secs(20)).await, L)
            .await;
        rules.iter().for_each(Rule::lift);
        fleet.assert_steady_since(began);
    }

    // The lease period is as it was, and so is a takeover.
    fleet.expect_all_clear(SLOW).await;
    eventually("the Leases are short again", async || {
        let ledger = fleet.ledger();
        (0..SHARDS).all(|shard| ledger.latest(shard).unwrap().duration <= L)
    })
    .await;
    fleet.assert_steady_since(began);
    let incident = fleet.incident("a replica is killed after a time of slowness", 0);
    incident.victim.process.kill();
    incident.expect_takeover(incident.began, L).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_three_requests_in_ten_are_throttled() {
    let fleet = Fleet::start(Scope::Cluster).await;
    let began = Timestamp::now();
    let rules = fleet.inject_everywhere(&Requests::all().percent(30), Fault::TooManyRequests(secs(4)));
    fleet.expect_started("30% of requests get 429", &fleet.trickle(3 * L).await, secs(90)).await;
    assert!(rules.iter().all(|rule| rule.hits() > 10));
    fleet.assert_steady_since(began);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_work_that_keeps_failing_is_never_ok() {
    let fleet = Fleet::start(Scope::Cluster).await;
    let began = Timestamp::now();
    fleet.inject_everywhere(&Requests::verb("create").resource("statefulsets"), Fault::InternalError);
    let work = Work::make_in(&fleet, &fleet.namespaces, &[Chore::Create("failing".into())]).await;
    fleet.expect_problem("keep failing").await;
    let waits =
        async || fleet.status().await.members.iter().map(|it| it.oldest_wait_seconds).collect::<Vec<_>>();
    eventually("each replica publishes its oldest wait", async || waits().await.iter().all(|&it| it >= 8))
        .await;
    fleet.lift_everywhere();
    work.served(&fleet).await;
    fleet.expect_all_clear("keep failing").await;
    eventually("nothing waits", async || equal(waits().await, [0; 3])).await;
    // The retries are part of the wait of each replica's two Notebooks.
    for replica in &fleet.replicas {
        let up_to =
            async |most| replica.metric("dogwatch_service_wait_seconds_bucket", &[("le", most)]).await;
        assert!(up_to("+Inf").await - up_to("8").await >= 2.0);
    }
    fleet.assert_steady_since(began);
}

scopes!(a_replica_that_is_slow_alone_loses_its_shards: cluster, full listed);
async fn a_replica_that_is_slow_alone_loses_its_shards(scope: Scope) {
    let mut fleet = Fleet::start(scope).await;
    for (victim, delay) in [LATE, secs(8)].into_iter().enumerate() {
        fleet.restart(0..victim).await;
        fleet.await_quick().await;
        let what = format!("one replica's replies are {delay:?} late");
        let incident = fleet.incident(&what, victim);
        incident.lease_renewed().await;
        let struck = first_hit(&incident.victim.proxy.inject(Requests::all(), Fault::Latency(delay))).await;
        let work = fleet.trickle(secs(SHARDS.into())).await;
        incident.expect_shards_lost(struck, L).await;
        work.served(&fleet).await;
        incident.expect_takeover(Timestamp::now(), L).await;
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_machine_with_a_load_of_six_for_each_core_still_serves() {
    for scope in [Scope::Cluster, Scope::Listed] {
        let mut fleet = Fleet::prepare(scope, 0..SHARDS).await;
        let _alone = fleet.monopolise_processor().await;
        let fleet = fleet.serve(3, &[]).await;

        // The threads spin for as long as this is held, which a panic ends too.
        let spinning = Arc::new(());
        for _ in 0..6 * std::thread::available_parallelism().unwrap().get() {
            let spinning = Arc::downgrade(&spinning);
            std::thread::spawn(move || while spinning.strong_count() > 0 {});
        }
        fleet.expect_started("the machine is overloaded", &fleet.trickle(2 * L).await, secs(90)).await;

        let holder = eventually("the first namespace has a holder", async || {
            equal(fleet.ledger().holder(0) == Some(""), false).map(|()| fleet.holder_of(&fleet.namespaces[0]))
        });
        let victim = &fleet.replicas[holder.await];
        let struck = strike_watches(victim, Requests::watches(), Fault::Forbidden).await.1;
        watches_closed(victim).await;
        fleet
            .expect_served("a 403 on an overloaded machine", &Work::round(&fleet).await, struck, secs(90))
            .await;
    }
}
