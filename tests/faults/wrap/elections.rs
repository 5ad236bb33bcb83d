//! The operator's own leader election: on standbys that serve webhooks, and beside replicas that are not wrapped.

use std::process::Command;

use dogwatch::testbed::{Process, Requests, Rights};
use jiff::Timestamp;

use super::crew::{Crew, Operator, STARTED, TEAM, operator_pid, times};
use crate::{
    common::{eventually, report, throughout},
    rig::secs,
};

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
    let findings = report(&crew.plane, &["doctor"]).await.to_string();
    assert!(
        findings.contains("deployments.apps cluster-wide") && !findings.contains("problem"),
        "{findings}"
    );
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
