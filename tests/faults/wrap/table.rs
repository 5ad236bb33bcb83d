//! Each fault, on each real operator.

use dogwatch::testbed::{Fault, Requests};
use jiff::Timestamp;

use super::crew::{ASKED, Crew, ENDED, Operator, STARTED, SUSPENDED, TEAM, let_work, times};
use crate::common::{TIMEOUT, equal, eventually, throughout};
use crate::rig::{L, first_hit, next_request, promptly, secs};

/// Returns as a watch has just been opened, so that silence takes longest to notice.
async fn window_opens(crew: &Crew, replica: usize) {
    let watches = Requests::watches().resource(crew.operator.watches().split('.').next().unwrap());
    next_request(&crew.replicas[replica], &watches).await;
}

/// A new process, so that the next fault need not wait for the end of a probation.
async fn replace(crew: &mut Crew, victim: usize) -> usize {
    let replica = &mut crew.replicas[victim];
    replica.replace().await;
    replica.wait_ready().await;
    crew.settled().await
}

async fn watches_are_forbidden(crew: &Crew, victim: usize) {
    let rule = crew.replicas[victim].proxy.inject_now(Requests::watches(), Fault::Forbidden);
    crew.replicas[victim].proxy.reset_watches();
    let since = first_hit(&rule).await;
    crew.assert_takeover("watches get 403", victim, since, secs(4)).await;
    let successor = &crew.replicas[crew.holder().await];
    assert!(*times(&crew.replicas[victim], ENDED).last().unwrap() <= let_work(successor));
}

/// The holder still hears its witness. The bound leaves out the time that the operator takes to exit.
async fn a_watch_misses_an_event(crew: &Crew, victim: usize) {
    // A new operator's first watches last a second. If one of those is overdue, the successor must prove its own.
    tokio::time::sleep(secs(3)).await;
    let replica = &crew.replicas[victim];
    replica.proxy.inject(Requests::watches().except_leases(), Fault::Silence);
    let since = Timestamp::now();
    let job = crew.submit(TEAM).await;
    let successor = crew.served(&job).await;
    assert_ne!(successor.sender(), Some(replica.identity()));
    let [asked, ended] = [ASKED, ENDED].map(|it| *times(replica, it).last().unwrap());
    let started = let_work(&crew.replicas[crew.holder().await]);
    crew.assert_within("a watch misses an event", since + ended.duration_since(asked), started, secs(3));
}

async fn three_replicas(operator: Operator) {
    let mut crew = Crew::start(operator, 3, &[]).await;
    let victim = crew.settled().await;
    watches_are_forbidden(&crew, victim).await;

    let victim = replace(&mut crew, victim).await;
    a_watch_misses_an_event(&crew, victim).await;

    let victim = replace(&mut crew, victim).await;
    window_opens(&crew, victim).await;
    let (since, rule) =
        (Timestamp::now(), crew.replicas[victim].proxy.inject(Requests::watches(), Fault::Silence));
    crew.assert_takeover("all watches go silent", victim, since, L).await;
    assert!(rule.hits() > 0);

    let victim = replace(&mut crew, victim).await;
    let since = Timestamp::now();
    crew.replicas[victim].process.kill();
    crew.assert_takeover("killed", victim, since, L).await;

    let victim = replace(&mut crew, victim).await;
    let since = Timestamp::now();
    crew.replicas[victim].proxy.inject(Requests::all(), Fault::Partition);
    crew.assert_takeover("cut off", victim, since, L).await;
    let (suspended, acquired) = (
        times(&crew.replicas[victim], SUSPENDED),
        times(&crew.replicas[crew.holder().await], "acquired shard"),
    );
    assert!(suspended.last().unwrap() < acquired.last().unwrap(), "the operator outlived its Lease");

    // The operator may take its time to finish, so the wait begins when it has ended.
    let victim = replace(&mut crew, victim).await;
    let leaver = &crew.replicas[victim];
    leaver.process.terminate();
    leaver.process.wait(TIMEOUT).await.unwrap();
    crew.assert_takeover("SIGTERM", victim, *times(leaver, ENDED).last().unwrap(), secs(2)).await;
    crew.assert_one_writer(1);
}

/// Its operator notices nothing, and is not restarted.
async fn alone(operator: Operator) {
    let crew = Crew::start(operator, 1, &[]).await;
    let replica = &crew.replicas[crew.settled().await];

    let rule = replica.proxy.inject_now(Requests::verbs(["list", "watch"]).except_leases(), Fault::Forbidden);
    replica.proxy.reset_watches();
    eventually("the fault is named", async || crew.status().await.shards[0].quarantined).await;
    let job = crew.submit(TEAM).await;
    throughout(secs(2), "it stays alive", async || replica.get("/livez").await.0 == 200).await;
    assert_eq!(replica.get("/readyz").await.0, 503);
    let repaired = Timestamp::now();
    rule.lift();
    crew.assert_within("alone, 403 and its repair", repaired, crew.served(&job).await.answered, secs(5));

    crew.settled().await;
    window_opens(&crew, 0).await;
    let (since, rule) = (Timestamp::now(), replica.proxy.inject(Requests::watches(), Fault::SilenceOpen));
    let served = crew.served(&crew.submit(TEAM).await).await;
    crew.assert_within("alone, open watches go silent", since, served.answered, secs(8));
    assert!(rule.hits() > 0);
    assert_eq!(times(replica, STARTED).len(), 1);
    crew.assert_one_writer(1);
}

#[tokio::test]
#[ignore = "needs kopf"]
async fn old_kopf_alone() {
    alone(Operator::OldKopf).await;
}

#[tokio::test]
#[ignore = "needs kube-controller-manager"]
async fn client_go_is_taken_over_after_a_403() {
    let crew = Crew::start(Operator::ClientGo, 2, &[]).await;
    watches_are_forbidden(&crew, crew.settled().await).await;
    crew.assert_one_writer(1);
}

macro_rules! slow_tests {
    ($($test:ident: $scenario:ident($operator:ident)),+) => {$(
        #[tokio::test]
        #[ignore = "slow"]
        async fn $test() {
            $scenario(Operator::$operator).await;
        }
    )+};
}

slow_tests! {
    full_kopf: three_replicas(Kopf),
    full_old_kopf: three_replicas(OldKopf),
    full_client_go: three_replicas(ClientGo),
    full_kopf_alone: alone(Kopf),
    full_client_go_alone: alone(ClientGo)
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_fault_that_all_share_moves_nothing_and_a_relist_in_it_is_survived() {
    let crew = Crew::start(Operator::OldKopf, 3, &[]).await;
    let holder = crew.settled().await;
    let replica = &crew.replicas[holder];
    let gone = replica.proxy.inject_now(Requests::watches().resource("widgets").times(1), Fault::Gone);
    let widgets = || Requests::verbs(["list", "watch"]).resource("widgets");
    let refusals = replica.proxy.inject(Requests::lists().resource("widgets"), Fault::Forbidden);
    let others = crew.replicas.iter().filter(|it| it.identity() != replica.identity());
    others.for_each(|other| _ = other.proxy.inject_now(widgets(), Fault::Forbidden));
    eventually("the shard is quarantined", async || crew.status().await.shards[0].quarantined).await;
    let job = crew.submit(TEAM).await;
    throughout(L, "the shard stays", async || crew.holder().await == holder).await;
    assert!(gone.hits() == 1 && refusals.hits() > 1);

    let repaired = Timestamp::now();
    crew.replicas.iter().for_each(|it| it.proxy.lift_all());
    crew.assert_within("403 for all, and its repair", repaired, crew.served(&job).await.answered, secs(5));
    assert_eq!((crew.holder().await, times(replica, STARTED).len()), (holder, 1));
}

#[tokio::test]
#[ignore = "slow"]
async fn full_after_a_restore_of_etcd_the_operator_starts_afresh() {
    let crew = Crew::start(Operator::ClientGo, 1, &["--lease-duration=60s"]).await;
    let replica = &crew.replicas[crew.settled().await];
    let snapshot = crew.plane.snapshot_etcd().unwrap();
    for _ in 0..10 {
        crew.served(&crew.submit(TEAM).await).await;
    }
    // A restore shows in the Leases, so one must have been written since the snapshot.
    next_request(replica, &Requests::verb("update").resource("leases")).await;
    crew.served(&crew.submit(TEAM).await).await;
    crew.plane.restore_etcd(&snapshot).await.unwrap();
    eventually("it is restarted", async || times(replica, STARTED).len() == 2).await;
    crew.served(&crew.submit(TEAM).await).await;
}

/// A watch that is ended wrongly, or an event that it cannot read, makes client-go list again.
#[tokio::test]
#[ignore = "slow"]
async fn full_client_go_lists_again_only_after_a_410() {
    let crew = Crew::start(Operator::ClientGo, 1, &[]).await;
    let replica = &crew.replicas[crew.settled().await];
    let lists = || {
        ["deployments", "replicasets", "pods"].map(|it| replica.proxy.count(Requests::lists().resource(it)))
    };
    throughout(secs(9), "each kind was listed once", async || equal(lists(), [1; 3])).await;

    // The window is cut, so that the 410 comes in the middle of a stream in protobuf.
    window_opens(&crew, 0).await;
    promptly("it is open", || replica.proxy.count_open(Requests::watches()) == 3).await;
    tokio::time::sleep(secs(1)).await;
    let gone = replica.proxy.inject_now(Requests::watches().resource("deployments").times(1), Fault::Gone);
    replica.proxy.reset_watches();
    eventually("it lists again", async || equal((gone.hits(), lists()), (1, [2, 1, 1]))).await;
    crew.served(&crew.submit(TEAM).await).await;
    assert!(!replica.process.log().contains("unable to decode"));
}
