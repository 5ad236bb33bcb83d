//! A new revision beside an old one, and calls to the operator's ports meanwhile.

use std::sync::atomic::{AtomicBool, Ordering};

use dogwatch::testbed::{ControlPlane, Fault, Requests};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use kube::Api;
use rustix::process::Signal;
use serde_json::json;
use tokio::time::timeout;

use super::crew::{Crew, ENDED, Operator, STARTED, TEAM, failure, operator_pid, signal, times};
use super::puppet::{PUPPET, answers, free_port, is_ready};
use crate::common::{LEASE_NAMESPACE, TIMEOUT, equal, eventually, throughout, with_leeway};
use crate::rig::{L, secs};

async fn two_ready(told: &str, flags: &[&str]) -> Crew {
    let mut crew = Crew::new(PUPPET).await;
    for _ in 0..2 {
        let index = crew.add_puppet(told, &[flags, &["--revision=old"]].concat()).await;
        crew.replicas[index].wait_ready().await;
    }
    crew
}

#[tokio::test]
async fn a_broken_revision_disturbs_nothing_and_is_never_ready_and_a_good_one_is() {
    let mut crew = two_ready("", &[]).await;
    let broken = crew.add_puppet("broken", &["--revision=broken", "--pod-uid=1234"]).await;
    let replica = &crew.replicas[broken];
    assert!(!is_ready(replica).await);
    assert_eq!(failure(replica).await, "it ended with exit status: 9");
    assert_eq!((crew.server().await, times(&crew.replicas[0], ENDED)), ("r0".into(), vec![]));
    eventually("it is tried again", async || replica.logged("the operator has failed").len() >= 2).await;
    assert_eq!((is_ready(replica).await, times(&crew.replicas[0], ENDED)), (false, vec![]));
    assert!(replica.get("/readyz").await.1.contains("its revision broken cannot start: it ended with"));
    let events = Api::<Event>::namespaced(crew.plane.client(), LEASE_NAMESPACE)
        .list(&Default::default())
        .await
        .unwrap();
    let told = events.into_iter().find(|it| it.involved_object.uid.as_deref() == Some("1234")).unwrap();
    assert_eq!(told.involved_object.name.as_deref(), Some(replica.identity()));
    assert!(told.message.unwrap().ends_with("exit status: 9"));

    let good = crew.add_puppet("starts_in=2", &["--revision=good"]).await;
    crew.replicas[good].wait_ready().await;
    assert_eq!(crew.server().await, crew.replicas[good].identity());
    let (started, old_ended) = (times(&crew.replicas[good], STARTED), times(&crew.replicas[0], ENDED)[0]);
    assert!(matches!(started[..], [at] if at + secs(2) < old_ended), "{started:?} and {old_ended}");
    assert!(crew.replicas[broken].logged("acquired shard").is_empty());
    crew.assert_one_writer(1);
}

#[tokio::test]
async fn a_new_revision_sees_no_object_until_the_old_one_has_finished() {
    let mut crew = Crew::on(ControlPlane::builder().audit_reads(), PUPPET).await;
    let old = crew.add_puppet("lingers=3", &["--revision=old"]).await;
    crew.replicas[old].wait_ready().await;
    let new = crew.add_puppet("", &["--revision=new"]).await;
    crew.replicas[new].wait_ready().await;
    assert_second_started_once_and_read_last(&crew);
}

#[tokio::test]
async fn the_successor_of_a_deleted_pod_starts_while_that_finishes() {
    let mut crew = Crew::on(ControlPlane::builder().audit_reads(), PUPPET).await;
    for _ in 0..2 {
        let index = crew.add_puppet("lingers=3", &["--revision=same"]).await;
        crew.replicas[index].wait_ready().await;
    }
    crew.replicas[0].process.terminate();
    crew.replicas[0].process.wait(TIMEOUT).await.unwrap();
    assert_eq!(crew.server().await, "r1");
    assert!(times(&crew.replicas[1], STARTED)[0] < times(&crew.replicas[0], ENDED)[0]);
    assert_second_started_once_and_read_last(&crew);
}

fn assert_second_started_once_and_read_last(crew: &Crew) {
    let reads = crew.plane.audit(Requests::all().resource("configmaps")).unwrap();
    let by =
        |name| reads.iter().enumerate().filter(move |(_, it)| it.sender() == Some(name)).map(|(at, _)| at);
    assert!(by("r0").max().unwrap() < by("r1").min().unwrap());
    assert_eq!(times(&crew.replicas[1], STARTED).len(), 1);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_revision_that_never_becomes_ready_gives_the_shard_back() {
    let mut crew = two_ready("", &[]).await;
    let probe = format!("--readiness-probe={}", json!({"exec": {"command": ["false"]}}));
    let stuck = crew.add_puppet("", &["--revision=stuck", &probe]).await;
    let replica = &crew.replicas[stuck];
    assert!(failure(replica).await.starts_with("not ready after 30 s: its readiness probe fails"));
    assert_ne!(crew.server().await, replica.identity());
    throughout(L * 3, "it stays aside", async || equal(times(replica, STARTED).len(), 1)).await;
}

#[tokio::test]
async fn behind_an_election_a_broken_revision_interrupts_nothing_and_a_takeover_needs_no_start() {
    let mut crew = two_ready("elects", &[]).await;
    let standby_s = operator_pid(&crew.replicas[1]).await;
    eventually("it has waited on a standby", async || {
        crew.status().await.members.iter().flat_map(|it| &it.operator).any(|it| it.state == "waiting")
            && is_ready(&crew.replicas[1]).await
    })
    .await;
    let broken = crew.add_puppet("broken", &["--revision=broken"]).await;
    failure(&crew.replicas[broken]).await;
    throughout(secs(3), "it is not ready", async || !is_ready(&crew.replicas[broken]).await).await;
    assert_eq!((crew.server().await, times(&crew.replicas[0], ENDED)), ("r0".into(), vec![]));

    crew.replicas[0].process.terminate();
    crew.replicas[0].process.wait(TIMEOUT).await.unwrap();
    assert_eq!((crew.server().await, operator_pid(&crew.replicas[1]).await), ("r1".into(), standby_s));
    crew.assert_one_writer(1);
}

#[tokio::test]
async fn an_operator_that_cannot_run_twice_on_one_machine_gets_cold_standbys() {
    let crew = two_ready(&format!("elects ip=127.0.0.1 port={}", free_port()), &[]).await;
    let standby = &crew.replicas[1];
    eventually("it gives up", async || !standby.logged("cannot wait on a standby").is_empty()).await;
    standby.wait_ready().await;
    assert!(crew.status().await.members.iter().flat_map(|it| &it.operator).all(|it| it.fault.is_none()));
    crew.replicas[0].process.terminate();
    crew.replicas[0].process.wait(TIMEOUT).await.unwrap();
    assert_eq!(crew.server().await, "r1");
}

/// Calls every replica that is ready, as a Service would, until `is_over`. Returns how many calls passed and failed.
async fn call_ready_ones(crew: &Crew, port: u16, is_over: &AtomicBool) -> (usize, usize) {
    let mut results = Vec::new();
    while !is_over.load(Ordering::Relaxed) {
        for (index, replica) in crew.replicas.iter().enumerate() {
            if is_ready(replica).await {
                results.push(answers(index, port).await);
            }
        }
    }
    (results.iter().filter(|it| **it).count(), results.iter().filter(|it| !**it).count())
}

#[tokio::test]
async fn cold_standbys_pass_calls_on_and_hold_them_through_a_rollout() {
    let port = free_port();
    let (told, flag) =
        (format!("port={port} starts_in=1"), format!("--service-ports={port},{}", free_port()));
    let mut crew = two_ready(&told, &[&flag]).await;
    assert_eq!((answers(1, port).await, times(&crew.replicas[1], STARTED)), (true, vec![]));

    let (new, is_over) = (crew.add_puppet(&told, &[&flag, "--revision=new"]).await, AtomicBool::new(false));
    let rollout = async {
        crew.replicas[new].wait_ready().await;
        is_over.store(true, Ordering::Relaxed);
    };
    let ((passed, failed), ()) = tokio::join!(call_ready_ones(&crew, port, &is_over), rollout);
    // The call that the old operator has accepted as it exits is lost, as it would be bare.
    assert!(passed > 10 && failed <= 1, "{passed} passed and {failed} failed");
    assert!(answers(0, port).await && answers(1, port).await);
    assert_eq!(crew.server().await, "r2");
}

#[tokio::test]
async fn calls_go_to_an_operator_while_it_finishes() {
    let port = free_port();
    let crew = two_ready(&format!("port={port} lingers=20"), &[&format!("--service-ports={port}")]).await;
    crew.replicas[0].process.terminate();
    let call = async || timeout(with_leeway(secs(2)), answers(1, port)).await.unwrap_or(false);
    throughout(secs(6), "the standby's calls are answered", call).await;
    assert_eq!(times(&crew.replicas[1], STARTED), vec![]);
}

#[tokio::test]
async fn with_webhooks_a_revision_needs_the_shard_only_if_it_must_change_an_object_to_get_ready() {
    let (mut crew, port) = (Crew::new(PUPPET).await, free_port());
    crew.create_map(TEAM, json!({"name": "authority"})).await;
    // The last would exit if its write were refused.
    let revisions = [("old", "one", 0), ("new", "one", 0), ("odd", "two", 2), ("frail", "three frail", 3)];
    for (revision, authority, holder) in revisions {
        let flags = ["--webhooks", &format!("--revision={revision}"), &format!("--service-ports={port}")];
        let index = crew.add_puppet(&format!("elects injects={authority} port={port}"), &flags).await;
        crew.replicas[index].wait_ready().await;
        assert!(answers(index, port).await);
        assert_eq!(crew.server().await, format!("r{holder}"));
    }
    let patches = crew.plane.audit(Requests::verbs(["patch"]).name("authority")).unwrap();
    let stored = patches.iter().filter(|it| !it.uri.contains("dryRun=All")).filter_map(|it| it.sender());
    assert_eq!(stored.collect::<Vec<_>>(), ["r0", "r2", "r3"]);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_slow_start_is_learnt_so_that_the_next_revision_has_time_for_it() {
    let (mut crew, port) = (Crew::new(PUPPET).await, free_port());
    let probe = format!("--readiness-probe={}", json!({"tcpSocket": {"port": port}, "periodSeconds": 1}));
    for revision in ["--revision=old", "--revision=new"] {
        let told = format!("port={port} starts_in=35");
        let index = crew.add_puppet(&told, &[&probe, revision, "--cold-standbys"]).await;
        crew.replicas[index].wait_ready().await;
        assert_eq!(times(&crew.replicas[index], STARTED).len(), 1);
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_standby_stays_ready_when_the_leader_opens_its_own_port_late() {
    let (mut crew, port) = (Crew::new(PUPPET).await, free_port());
    let told = format!("elects leader_port={port} syncs_for=15");
    for revision in ["--revision=old", "--revision=old", "--revision=new"] {
        if revision.ends_with("new") {
            eventually("the leader answers", async || answers(0, port).await).await;
        }
        let index = crew.add_puppet(&told, &[&format!("--service-ports={port}"), revision]).await;
        crew.replicas[index].wait_ready().await;
    }
    for standby in [1, 2] {
        eventually("the standby passes calls on", async || {
            is_ready(&crew.replicas[standby]).await && answers(standby, port).await
        })
        .await;
    }
}

#[tokio::test]
async fn a_first_crash_is_restarted_in_place_and_a_second_moves_the_shard() {
    let crew = two_ready("", &[]).await;
    let first = &crew.replicas[0];
    signal(operator_pid(first).await, Signal::KILL);
    eventually("it is started again", async || times(first, STARTED).len() == 2).await;
    assert_eq!((crew.server().await, times(&crew.replicas[1], STARTED)), ("r0".into(), vec![]));
    signal(operator_pid(first).await, Signal::KILL);
    assert_eq!(crew.server().await, "r1");
}

/// The kubelet then starts it with the Secrets as they are now.
#[tokio::test]
#[ignore = "slow"]
async fn full_in_a_pod_a_second_crash_ends_the_container_unless_that_is_young() {
    let crew = two_ready("", &["--pod-uid=1234", "--lease-duration=5s"]).await;
    let crash = async |index: usize| {
        let replica = &crew.replicas[index];
        let failures = replica.logged("the operator has failed").len();
        assert_eq!(crew.server().await, replica.identity());
        signal(operator_pid(replica).await, Signal::KILL);
        eventually("it has failed", async || replica.logged("the operator has failed").len() > failures)
            .await;
    };
    crash(0).await;
    crash(0).await;
    tokio::time::sleep(secs(40)).await;
    crash(1).await;
    crash(1).await;
    assert_eq!(crew.replicas[1].process.wait(TIMEOUT).await.unwrap().code(), Some(137));
    assert_eq!(crew.server().await, "r0");
    crew.assert_one_writer(1);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_port_that_only_the_leader_serves_is_answered_by_every_ready_replica() {
    let leader_only = async |flag: &str| {
        let port = free_port();
        let crew =
            two_ready(&format!("elects leader_port={port}"), &[&format!("--service-ports={port}"), flag])
                .await;
        eventually("the standby passes calls on", async || {
            is_ready(&crew.replicas[1]).await && answers(1, port).await
        })
        .await;
        throughout(secs(5), "no call fails", async || answers(0, port).await && answers(1, port).await).await;
        crew.replicas[0].process.terminate();
        crew.replicas[0].process.wait(TIMEOUT).await.unwrap();
        assert_eq!(crew.server().await, "r1");
        eventually("the successor answers", async || answers(1, port).await).await;
    };
    tokio::join!(leader_only("--webhooks=false"), leader_only("--webhooks"));
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_replica_whose_watches_alone_fail_takes_no_calls() {
    let crew = Crew::start(Operator::ClientGo, 2, &["--webhooks"]).await;
    let victim = crew.settled().await;
    let (deposed, other) = (&crew.replicas[victim], &crew.replicas[1 - victim]);
    let (since, rule) =
        (Timestamp::now(), deposed.proxy.inject(Requests::watches().resource("pods"), Fault::Silence));
    eventually("it runs anew", async || times(deposed, STARTED).last().is_some_and(|at| *at > since)).await;
    eventually("it is unready", async || deposed.get("/readyz").await.1.contains("its watches fail")).await;
    throughout(secs(5), "only the other is ready", async || {
        !is_ready(deposed).await && is_ready(other).await
    })
    .await;
    rule.lift();
    deposed.wait_ready().await;
}
