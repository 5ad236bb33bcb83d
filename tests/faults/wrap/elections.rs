//! The operator's own leader election: on standbys that serve webhooks, and beside replicas that are not wrapped.

use std::process::Command;

use dogwatch::testbed::{Process, Requests, Rights};
use jiff::Timestamp;
use rustix::process::Signal;
use serde_json::json;

use super::crew::{Crew, Operator, STARTED, TEAM, operator_pid, seconds, signal, times};
use super::proxy::{IDLE, UNREACHABLE, client_of, send};
use crate::common::{eventually, report, throughout};
use crate::rig::secs;

async fn states(crew: &Crew) -> Vec<String> {
    crew.status().await.members.into_iter().flat_map(|member| member.operator).map(|it| it.state).collect()
}

#[tokio::test]
#[ignore = "slow"]
async fn full_with_webhooks_a_standby_s_operator_runs_and_is_promoted_by_a_drain() {
    let crew = Crew::start(Operator::ClientGo, 2, &["--webhooks"]).await;
    let holder = crew.settled().await;
    let standby = &crew.replicas[1 - holder];
    eventually("the standby's operator waits", async || states(&crew).await[1 - holder] == "waiting").await;
    let pid = operator_pid(standby).await;
    assert_eq!(standby.metric("dogwatch_refused_writes_total", &[]).await, 0.0);

    let since = Timestamp::now();
    let mut drain = crate::common::dogwatch();
    drain.env("KUBECONFIG", crew.plane.kubeconfig()).args(["drain", crew.replicas[holder].identity()]);
    assert!(tokio::process::Command::from(drain).output().await.unwrap().status.success());
    let write = crew.served(&crew.submit(TEAM).await).await;
    assert_eq!((write.sender(), operator_pid(standby).await), (Some(standby.identity()), pid));
    crew.assert_within("promotion", since, write.answered, secs(15));
    eventually("the other runs anew, and waits", async || {
        states(&crew).await[holder] == "waiting" && times(&crew.replicas[holder], STARTED).len() == 2
    })
    .await;
    eventually("doctor finds the watches, and no problem", async || {
        let findings = report(&crew.plane, &["doctor"]).await.to_string();
        let is_well = findings.contains("deployments.apps cluster-wide") && !findings.contains("problem");
        if is_well { Ok(()) } else { Err(findings) }
    })
    .await;
    crew.assert_one_writer(1);
}

/// client-go sends its Lease as protobuf, for 15 s.
#[tokio::test]
#[ignore = "slow"]
async fn full_a_frozen_leader_loses_its_election_to_a_warm_standby_as_it_would_bare() {
    let crew = Crew::start(Operator::ClientGo, 2, &["--webhooks"]).await;
    let holder = crew.settled().await;
    eventually("the standby's operator waits", async || states(&crew).await[1 - holder] == "waiting").await;
    throughout(secs(17), "a leader that renews stays", async || crew.holder().await == holder).await;
    signal(operator_pid(&crew.replicas[holder]).await, Signal::STOP);
    let since = Timestamp::now();
    let write = crew.served(&crew.submit(TEAM).await).await;
    assert_eq!(write.sender(), Some(crew.replicas[1 - holder].identity()));
    crew.assert_within("a frozen leader", since, write.answered, secs(19));
    crew.assert_one_writer(1);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_wrapped_operator_waits_for_a_leader_that_is_not_wrapped() {
    let mut crew = Crew::new(Operator::ClientGo).await;
    let user = crew.plane.user("bare").await.unwrap();
    user.grant(Rights::all()).await.unwrap();
    let mut bare = Command::new("kube-controller-manager");
    bare.args(["--controllers=deployment", "--secure-port=0", "--kubeconfig"]).arg(user.kubeconfig());
    let bare = Process::spawn(bare, crew.plane.dir().join("bare.log")).unwrap();
    crew.served(&crew.submit(TEAM).await).await;

    crew.replicas.push(crew.builder(&[]).spawn().await);
    eventually("the wrapped one runs", async || states(&crew).await == ["running"]).await;
    let has_written = || {
        crew.plane
            .audit(Requests::writes().except_leases())
            .unwrap()
            .iter()
            .any(|it| it.sender() == Some("r0") && it.user_agent.contains("shard/"))
    };
    throughout(secs(20), "only the old leader writes", async || !has_written()).await;
    bare.kill();
    assert_eq!(crew.served(&crew.submit(TEAM).await).await.sender(), Some("r0"));
}

#[tokio::test]
#[ignore = "slow"]
async fn full_with_webhooks_an_operator_that_holds_no_election_writes_nothing_and_is_not_promoted() {
    let crew = Crew::start(IDLE, 2, &["--webhooks"]).await;
    let holder = crew.holder().await;
    let standby = &crew.replicas[1 - holder];
    let (client, maps) = (client_of(standby).await, format!("/api/v1/namespaces/{TEAM}/configmaps"));
    let create = async |query| {
        send(&client, "POST", &format!("{maps}?{query}"), json!({"metadata": {"name": "a"}})).await.map(drop)
    };
    assert_eq!((create("").await, create("dryRun=All").await), (Err(503), Ok(())));
    crew.replicas[holder].process.terminate();
    eventually("it is started anew", async || times(standby, STARTED).len() == 2).await;
    assert!(matches!(create("").await, Err(401 | UNREACHABLE)));
}

#[tokio::test]
#[ignore = "slow"]
async fn full_kopf_pauses_for_a_peer_that_is_not_wrapped_and_is_not_taken_for_deaf() {
    let crew = Crew::start(Operator::Kopf, 1, &["--lease-duration=12s", "--hang-timeout=7s"]).await;
    let replica = &crew.replicas[crew.settled().await];
    let peer = json!({"priority": 666, "lifetime": 60, "lastseen": Timestamp::now()});
    let peering = json!({"apiVersion": "kopf.dev/v1", "kind": "ClusterKopfPeering", "metadata": {"name": "default"}, "status": {"laptop": peer}});
    crew.plane.apply_object(&peering).await.unwrap();
    eventually("kopf pauses", async || replica.process.log().contains("Pausing operations")).await;
    let (paused, job) = (Timestamp::now(), crew.submit(TEAM).await);
    assert!(seconds(paused, crew.served(&job).await.received) > 50.0);
    assert_eq!(times(replica, STARTED).len(), 1);
}
