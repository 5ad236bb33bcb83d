//! One replica's watches fail, while its Lease calls work. Leader election sees none of this.

use dogwatch::testbed::{Fault, Requests};
use jiff::Timestamp;

use crate::rig::{
    Chore, Fleet, L, Scope, TAKEOVER, Work, first_hit, secs, sleep_until, strike_watches, watches_closed,
};

#[tokio::test]
#[ignore = "needs the machine to itself"]
async fn exact_a_403_is_taken_over_within_2_s() {
    let fleet = Fleet::start(Scope::Cluster).await;
    let incident = fleet.incident("watches get 403", 0);
    let refused = strike_watches(incident.victim, Requests::watches(), Fault::Forbidden).await.1;
    watches_closed(incident.victim).await;
    let work = Work::make_in(&fleet, &incident.namespaces, &[Chore::Create("refused".into())]).await;
    let took = work.served(&fleet).await.duration_since(refused).unsigned_abs();
    println!("measured: watches get 403, with no other test running: {took:.2?}");
    assert!(took <= secs(2), "{took:?}");
    incident.assert_moved_once();
}

scopes!(forbidden_or_silent_watches_are_taken_over: cluster, listed);
async fn forbidden_or_silent_watches_are_taken_over(scope: Scope) {
    let mut fleet = Fleet::start(scope).await;

    let incident = fleet.incident("open watches go silent", 0);
    let rule = incident.victim.proxy.inject(Requests::watches().except_leases(), Fault::SilenceOpen);
    incident.expect_no_hand_over(first_hit(&rule).await, secs(2)).await;
    fleet.settle().await;
    fleet.ledger().assert_no_hand_over_since(incident.began);

    let incident = fleet.incident("watches get 403", 1);
    let (_, refused) = strike_watches(incident.victim, Requests::watches(), Fault::Forbidden).await;
    watches_closed(incident.victim).await;
    incident.expect_takeover(refused, secs(2)).await;
    incident.expect_unready("403 Forbidden", "403 Forbidden").await;
    incident.expect_others_ready().await;
    incident.expect_no_flood().await;
    incident.expect_recovery("feed recovered").await;
    fleet.restart([1]).await;

    let all = ("all watches go silent", 2, Requests::watches());
    let pods = ("the Pod watch goes silent", 0, Requests::watches().resource("pods"));
    for (what, victim, watches) in [all, pods] {
        let incident = fleet.incident(what, victim);
        let rule = incident.victim.proxy.inject(watches.clone(), Fault::Silence);
        incident.expect_takeover(first_hit(&rule).await, TAKEOVER).await;
        incident.expect_logged("WARN", "silent").await;
        // Without Pods it could still relay Events, which counts as ready.
        if watches == Requests::watches() {
            incident.expect_unready("silent", "silent").await;
        }
        incident.expect_others_ready().await;
        incident.expect_no_flood().await;
        if scope == Scope::Listed && watches == Requests::watches() {
            // It has lost its shards for its silence, and may drop their feeds before those recover.
            incident.victim.proxy.lift_all();
            incident.victim.wait_ready().await;
        } else {
            incident.expect_recovery("feed recovered").await;
        }
        fleet.restart([victim]).await;
    }
}

scopes!(stalled_watches_lists_and_pairs_of_replicas_are_taken_over: cluster, full listed);
async fn stalled_watches_lists_and_pairs_of_replicas_are_taken_over(scope: Scope) {
    let mut fleet = Fleet::start(scope).await;

    let incident = fleet.incident("watches get no answer", 0);
    let rule = incident.victim.proxy.inject(Requests::watches(), Fault::Partition);
    incident.expect_takeover(first_hit(&rule).await, TAKEOVER).await;
    fleet.restart([0]).await;

    let incident = fleet.incident("LISTs stall mid-body", 1);
    let proxy = &incident.victim.proxy;
    let stalled = proxy.inject(Requests::lists().except_leases(), Fault::StallMidBody);
    proxy.inject_now(Requests::watches(), Fault::Gone);
    proxy.reset_watches();
    let struck = first_hit(&stalled).await;
    watches_closed(incident.victim).await;
    incident.expect_takeover(struck, L).await;
    incident.expect_logged("WARN", r#""verb":"list""#).await;
    fleet.restart([1]).await;

    // Each of the two is next in line for some of the other's shards, and does not know yet that it
    // would do no better.
    let incidents = [0, 2].map(|victim| fleet.incident("two replicas' watches go silent", victim));
    let rules = incidents.each_ref().map(|it| it.victim.proxy.inject(Requests::watches(), Fault::Silence));
    let (struck, _) = (first_hit(&rules[0]).await, first_hit(&rules[1]).await);
    let work = Work::round(&fleet).await;
    fleet.expect_served("two replicas' watches go silent", &work, struck, L).await;
    assert!(fleet.namespaces.iter().all(|namespace| work.finisher(&fleet, namespace) == "b"));
    assert_eq!(fleet.ledger().moves_since(struck).len(), 4);
}

scopes!(a_replica_that_fails_every_20_s_bounces_nothing: listed, full cluster);
async fn a_replica_that_fails_every_20_s_bounces_nothing(scope: Scope) {
    let fleet = Fleet::start(scope).await;
    let incident = fleet.incident("a replica fails every 20 s", 0);
    for _ in 0..3 {
        let began = Timestamp::now();
        let (rule, refused) = strike_watches(incident.victim, Requests::watches(), Fault::Forbidden).await;
        watches_closed(incident.victim).await;
        incident.expect_takeover(refused, L).await;
        rule.lift();
        sleep_until(began + secs(20)).await;
    }
    incident.assert_moved_once();
}

#[tokio::test]
async fn a_list_that_fails_after_a_failed_watch_is_logged_too() {
    let fleet = Fleet::prepare(Scope::Cluster, [0]).await.serve(1, &[]).await;
    let incident = fleet.incident("a watch fails, and then a LIST", 0);
    let (proxy, watches) = (&incident.victim.proxy, Requests::watches().resource("pods"));
    let (failing, _) = strike_watches(incident.victim, watches.clone(), Fault::InternalError).await;
    incident.expect_logged("WARN", r#""verb":"watch""#).await;
    proxy.inject(Requests::lists().resource("pods"), Fault::Forbidden);
    proxy.inject(watches, Fault::Gone);
    failing.lift();
    incident.expect_logged("WARN", r#""verb":"list""#).await;
}
