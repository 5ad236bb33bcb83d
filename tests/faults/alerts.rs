//! Nothing dies quietly. After each fault that leaves work unserved, or the ring without a spare, a real
//! Prometheus fires an alert and `status` exits with 1. At rest and in a rolling update neither happens.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use dogwatch::testbed::{Fault, Port, Requests};
use futures::future::join_all;

use crate::common::{ALERTS, Prometheus, Replica, equal, eventually, install_crds, throughout};
use crate::rig::{Chore, Fleet, SHARDS, Scope, Work, secs, serving_rights};
use crate::rights;
use crate::wrap::problems::{self, Impaired};

/// The chart's rules with every span of time a twentieth as long. promtool tests the real spans.
fn hastened_rules() -> String {
    let mut rules = ALERTS.replace("> 120\n", "> 6\n");
    for (unit, seconds) in [("m", 60), ("h", 3600)] {
        for count in 1..=60 {
            let (long, short) = (format!("{count}{unit}"), format!("{}s", count * seconds / 20));
            rules = rules.replace(&format!("for: {long}"), &format!("for: {short}"));
            rules = rules.replace(&format!("[{long}]"), &format!("[{short}]"));
        }
    }
    rules
}

async fn alerts(prometheus: &Prometheus, query: &str) -> BTreeSet<String> {
    let series = prometheus.series(query).await.unwrap();
    series.iter().map(|it| it["metric"]["alertname"].as_str().unwrap().to_owned()).collect()
}

async fn expect_firing(prometheus: &Prometheus, alert: &str) {
    eventually(&format!("{alert} fires"), async || {
        let firing = alerts(prometheus, r#"ALERTS{alertstate="firing"}"#).await;
        if firing.contains(alert) { Ok(()) } else { Err(firing) }
    })
    .await;
}

struct Monitored {
    prometheus: Prometheus,
    fleet: Fleet,
}

impl Monitored {
    async fn ring(scope: Scope, replicas: usize) -> Self {
        Self::of(Fleet::prepare(scope, 0..SHARDS).await.serve(replicas, &[]).await, &[]).await
    }

    async fn of(fleet: Fleet, later_targets: &[SocketAddr]) -> Self {
        let mut targets = join_all(fleet.replicas.iter().map(Replica::admin_addr)).await;
        targets.extend(later_targets);
        let prometheus = Prometheus::start(fleet.plane.dir(), &targets, &hastened_rules());
        prometheus.answer(&format!("count(up == 1) == {}", fleet.replicas.len())).await;
        Self { prometheus, fleet }
    }

    async fn alerts(&self, query: &str) -> BTreeSet<String> {
        alerts(&self.prometheus, query).await
    }

    async fn make_work(&self) -> Work {
        Work::make_in(&self.fleet, &self.fleet.namespaces, &[Chore::Create("waiting".into())]).await
    }

    async fn expect_alarm(&self, alert: &str) {
        expect_firing(&self.prometheus, alert).await;
        self.fleet.expect_problem("").await;
        // Longer than a dead replica's member Lease is kept, with the time that the alert took.
        throughout(secs(12), "status exits with 1", async || self.expect_status_code(1).await).await;
    }

    async fn expect_status_code(&self, expected: i32) -> Result<(), String> {
        let (code, output) = self.fleet.run_status().await;
        // Each look starts a process, which takes processor time from the replicas.
        tokio::time::sleep(Duration::from_millis(300)).await;
        equal(code, Some(expected)).map_err(|_| output)
    }
}

/// Makes a test of each row. One whose name starts with `full_` is left to the full suite.
macro_rules! rows {
    ($scenario:ident: $($name:ident($($argument:expr),*);)+) => {$(
        #[tokio::test]
        #[ignore = "needs prometheus"]
        async fn $name() {
            $scenario($($argument),*).await;
        }
    )+};
}

rows! { one_of_two:
    a_spare_whose_watches_get_403(Requests::watches(), Fault::Forbidden);
    full_a_spare_whose_watches_are_silent(Requests::watches(), Fault::Silence);
    full_a_spare_whose_pod_watch_is_silent(Requests::watches().resource("pods"), Fault::Silence);
    full_a_spare_whose_watches_get_no_answer(Requests::watches(), Fault::Partition);
    full_a_spare_whose_watches_drip(Requests::watches(), Fault::Drip);
    full_a_spare_whose_watches_end_at_once(Requests::watches(), Fault::EndWatch);
    full_a_spare_that_is_forbidden_one_kind(Requests::all().resource("services"), Fault::Forbidden);
    full_a_spare_whose_token_is_refused(Requests::all(), Fault::Unauthorized);
    full_a_spare_that_is_partitioned(Requests::all(), Fault::Partition);
    full_a_spare_whose_lease_calls_stall(Requests::all().resource("leases"), Fault::Stall);
    full_a_spare_that_is_slow_alone(Requests::all(), Fault::Latency(Duration::from_millis(2500)));
}

async fn one_of_two(requests: Requests, fault: Fault) {
    lose_the_spare(async |fleet| drop(fleet.replicas[0].proxy.inject_now(requests, fault))).await;
}

rows! { lose_the_spare:
    full_a_spare_that_is_killed(async |fleet| fleet.replicas[0].process.kill());
    full_a_spare_that_is_paused(async |fleet| fleet.replicas[0].process.pause());
    full_a_spare_whose_writes_are_refused(async |fleet| refuse_writes(fleet, &fleet.replicas[0]).await);
    full_a_spare_whose_lists_stall(async |fleet| spoil_lists(&fleet.replicas[0], Fault::StallMidBody));
    full_a_spare_whose_lists_never_end(async |fleet| spoil_lists(&fleet.replicas[0], Fault::EndlessBody));
}

async fn lose_the_spare(strike: impl AsyncFnOnce(&Fleet)) {
    let ring = Monitored::ring(Scope::Cluster, 2).await;
    ring.fleet.await_quick().await;
    strike(&ring.fleet).await;
    ring.make_work().await;
    ring.expect_alarm("DogwatchNoSpare").await;
}

fn spoil_lists(replica: &Replica, fault: Fault) {
    replica.proxy.inject(Requests::lists().resource("pods"), fault);
    replica.proxy.inject_now(Requests::watches().resource("pods").times(1), Fault::Gone);
}

async fn refuse_writes(fleet: &Fleet, replica: &Replica) {
    for reads in fleet.in_scope(&serving_rights(false)) {
        replica.user.grant(reads).await.unwrap();
    }
    replica.grants[1].revoke().await.unwrap();
}

fn creates() -> Requests {
    Requests::verb("create").resource("statefulsets")
}

rows! { everyone:
    full_every_watch_gets_403(2, Requests::watches(), Fault::Forbidden, "DogwatchFeedQuarantined");
    full_every_watch_is_silent(2, Requests::watches(), Fault::Silence, "DogwatchFeedQuarantined");
    full_every_create_fails(2, creates(), Fault::InternalError, "DogwatchReconcilesFailing");
    full_every_create_stalls(2, creates(), Fault::Stall, "DogwatchChangeUnserved");
    full_alone_watches_get_403(1, Requests::watches(), Fault::Forbidden, "DogwatchFeedQuarantined");
    full_alone_watches_are_silent(1, Requests::watches(), Fault::Silence, "DogwatchFeedQuarantined");
    full_alone_the_token_is_refused(1, Requests::all(), Fault::Unauthorized, "DogwatchShardUnowned");
    full_alone_and_partitioned(1, Requests::all(), Fault::Partition, "DogwatchShardUnowned");
}

async fn everyone(replicas: usize, requests: Requests, fault: Fault, alert: &str) {
    let ring = Monitored::ring(Scope::Cluster, replicas).await;
    ring.fleet.inject_everywhere(&requests, fault);
    ring.make_work().await;
    ring.expect_alarm(alert).await;
}

rows! { each_replica:
    full_every_right_is_lost(Scope::Cluster, "DogwatchShardUnowned", async |_, it| revoke(it, 0..2).await);
    full_one_namespace_is_forbidden(Scope::Listed, "DogwatchFeedQuarantined", async |_, it| revoke(it, 1..2).await);
    full_every_write_is_refused(Scope::Cluster, "DogwatchFeedQuarantined", refuse_writes);
    full_every_replica_is_killed(Scope::Cluster, "DogwatchAbsent", async |_, it| it.process.kill());
    full_every_replica_is_paused(Scope::Cluster, "DogwatchAbsent", async |_, it| it.process.pause());
}

async fn each_replica(scope: Scope, alert: &str, strike: impl AsyncFn(&Fleet, &Replica)) {
    let ring = Monitored::ring(scope, 2).await;
    join_all(ring.fleet.replicas.iter().map(|replica| strike(&ring.fleet, replica))).await;
    ring.make_work().await;
    ring.expect_alarm(alert).await;
}

/// `grants` are indices into [`Fleet::rights`], where 0 is the grant for Leases.
async fn revoke(replica: &Replica, grants: std::ops::Range<usize>) {
    for grant in &replica.grants[grants] {
        grant.revoke().await.unwrap();
    }
}

const IMPAIRED: &str = "DogwatchOperatorImpaired";

rows! { wrapped:
    full_wrapped_every_write_fails(problems::every_write_fails, IMPAIRED, "3 writes have all failed: create configmaps in team: 422");
    full_wrapped_one_read_keeps_failing(problems::one_read_keeps_failing, IMPAIRED, "getting errors: get configmaps in team: 500");
    full_wrapped_a_loop_may_not_watch(problems::a_loop_may_not_watch, IMPAIRED, "getting errors: watch configmaps in team: 403");
    full_wrapped_kopf_may_not_list(problems::kopf_may_not_list, IMPAIRED, "it cannot list widgets.example.com: 403");
    full_wrapped_one_watch_dies(problems::one_watch_dies, IMPAIRED, "it does not watch secrets");
    full_wrapped_a_successor_watches_nothing(problems::a_successor_watches_nothing, IMPAIRED, "it watches nothing");
    full_wrapped_it_is_unresponsive(problems::it_never_calls, "DogwatchOperatorUnresponsive", "seems to hang");
}

async fn wrapped(scenario: impl AsyncFnOnce() -> Impaired, alert: &str, cause: &str) {
    let impaired = scenario().await;
    let crew = &impaired.crew;
    problems::expect_problem(crew, cause).await;
    let targets = join_all(crew.replicas.iter().map(Replica::admin_addr)).await;
    let prometheus = Prometheus::start(crew.plane.dir(), &targets, &hastened_rules());
    prometheus.answer("count(up == 1)").await;
    expect_firing(&prometheus, alert).await;
}

#[tokio::test]
#[ignore = "needs prometheus"]
async fn full_one_of_three_stays_faulty() {
    let ring = Monitored::ring(Scope::Cluster, 3).await;
    ring.fleet.replicas[0].proxy.inject_now(Requests::watches(), Fault::Forbidden);
    ring.expect_alarm("DogwatchReplicaFaulty").await;
}

#[tokio::test]
#[ignore = "needs prometheus"]
async fn full_the_api_server_is_killed() {
    let ring = Monitored::ring(Scope::Cluster, 2).await;
    ring.fleet.plane.kill_api_server();
    ring.expect_alarm("DogwatchShardUnowned").await;
}

#[tokio::test]
#[ignore = "needs prometheus"]
async fn full_a_quota_refuses_a_child() {
    let ring = Monitored::ring(Scope::Cluster, 2).await;
    rights::allow_no_service(&ring.fleet, &ring.fleet.namespaces[0]).await;
    ring.make_work().await;
    ring.expect_alarm("DogwatchReconcilesFailing").await;
}

#[tokio::test]
#[ignore = "needs prometheus"]
async fn full_a_conversion_webhook_is_down() {
    let fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await;
    install_crds(&fleet.plane).await;
    let webhook = fleet.plane.conversion_webhook("notebooks.kubeflow.org", "v1beta1").await.unwrap();
    let ring = Monitored::of(fleet.serve_installed(2, |replica| replica).await, &[]).await;
    webhook.take_down();
    crate::damaged::create_unconverted(&ring.fleet).await;
    ring.expect_alarm("DogwatchFeedQuarantined").await;
}

#[tokio::test]
#[ignore = "needs prometheus"]
async fn full_the_ring_starts_without_rights() {
    let mut fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await;
    install_crds(&fleet.plane).await;
    fleet.launch(2, &[], Vec::new()).await;
    Monitored::of(fleet, &[]).await.expect_alarm("DogwatchNoSpare").await;
}

#[tokio::test]
#[ignore = "needs prometheus"]
async fn rest_and_a_rolling_update_raise_no_alarm() {
    let ports = [(); 2].map(|()| Port::reserve().unwrap());
    let fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await.serve(2, &[]).await;
    let mut ring = Monitored::of(fleet, &ports.each_ref().map(Port::addr)).await;
    let is_fine = async |ring: &Monitored, period| {
        throughout(period, "status exits with 0", async || ring.expect_status_code(0).await).await;
    };
    is_fine(&ring, secs(3)).await;

    // As the chart's Deployment does it: one more, and one fewer when that has been ready for 5 s.
    for (old, port) in ports.iter().enumerate() {
        let rights = ring.fleet.rights();
        ring.fleet.launch(1, &[&format!("--admin-addr={}", port.addr())], rights).await;
        ring.fleet.replicas[old + 2].wait_ready().await;
        let (work, ()) = tokio::join!(Work::round(&ring.fleet), is_fine(&ring, secs(5)));
        tokio::join!(ring.fleet.replicas[old].stop(), is_fine(&ring, secs(4)));
        work.served(&ring.fleet).await;
    }
    is_fine(&ring, secs(10)).await;

    ring.prometheus.answer("sum(dogwatch_replica_healthy) == 2").await;
    assert_eq!(ring.alerts(r#"count_over_time(ALERTS{alertstate="firing"}[1h])"#).await, BTreeSet::new());
}
