//! What looks like one replica's fault, or like no fault, and is not.

use dogwatch::testbed::{Fault, Grant, Requests, Rights};
use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::rbac::v1::PolicyRule;
use rustix::process::{Pid, Signal, kill_process};

use crate::common::{equal, eventually};
use crate::rig::{Chore, Fleet, L, Scope, Work, first_hit, secs, serving_rights, sleep_until};

#[tokio::test]
#[ignore = "slow"]
async fn full_everyone_loses_a_write_right_in_a_hundred_namespaces() {
    let fleet = Fleet::start(Scope::Cluster).await;
    let crowd: Vec<_> = (0..100).map(|number| format!("crowd-{number}")).collect();
    fleet.plane.create_namespaces(&crowd).await.unwrap();
    for replica in &fleet.replicas {
        replica.user.grant(serving_rights(false)).await.unwrap();
    }
    let began = Timestamp::now();
    let grants = || fleet.replicas.iter().map(|replica| &replica.grants[1]);
    join_all(grants().map(Grant::revoke)).await.into_iter().for_each(Result::unwrap);

    let work = Work::make_in(&fleet, &crowd, &[Chore::Create("refused".into())]).await;
    eventually("a write is refused in each namespace", async || {
        let writes = &fleet.ledger().writes;
        let is_refused = |name: &&String| writes.iter().any(|it| it.namespace == **name && it.code == 403);
        equal(crowd.iter().filter(is_refused).count(), crowd.len())
    })
    .await;
    fleet.expect_problem("403").await;
    tokio::time::sleep(2 * L).await;
    fleet.assert_steady_since(began);

    join_all(grants().map(Grant::restore)).await.into_iter().for_each(Result::unwrap);
    work.served(&fleet).await;
    fleet.assert_steady_since(began);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_one_404_from_discovery_proves_nothing() {
    let fleet = Fleet::start(Scope::Cluster).await;
    let (began, proxy) = (Timestamp::now(), &fleet.replicas[0].proxy);
    // As from an API server that has just started. Nothing from discovery corrects it afterwards.
    proxy.inject(Requests::discovery().times(1), Fault::NotFound);
    proxy.inject(Requests::discovery(), Fault::InternalError);
    let list = proxy.inject(Requests::lists().resource("notebooks").times(1), Fault::NotFound);
    proxy.inject_now(Requests::watches().resource("notebooks").times(1), Fault::Gone);
    let struck = first_hit(&list).await;
    fleet.expect_served("one 404 from discovery", &Work::round(&fleet).await, struck, L).await;
    assert_eq!(fleet.replicas[0].logged("not installed"), [] as [serde_json::Value; 0]);
    fleet.assert_steady_since(began);
}

scopes!(a_slow_list_after_a_410_for_everyone_moves_nothing: full cluster, full listed);
async fn a_slow_list_after_a_410_for_everyone_moves_nothing(scope: Scope) {
    let fleet = Fleet::start(scope).await;
    let began = Timestamp::now();
    // The server works the lists off one after another.
    let lists = fleet.replicas.iter().zip([6, 7, 8]).map(|(replica, seconds)| {
        replica.proxy.inject(Requests::lists().resource("pods"), Fault::SlowRequest(secs(seconds)))
    });
    let lists: Vec<_> = lists.collect();
    let feeds = if scope == Scope::Listed { 4 } else { 1 };
    fleet.inject_everywhere(&Requests::watches().resource("pods").times(feeds), Fault::Gone);
    for rule in &lists {
        first_hit(rule).await;
    }
    let work = Work::round(&fleet).await;
    fleet.expect_served("everyone lists slowly after a 410", &work, work.made, 2 * L).await;
    sleep_until(work.made + L).await;
    fleet.assert_steady_since(began);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_right_that_is_granted_by_name_counts() {
    let fleet = Fleet::start(Scope::Cluster).await;
    let incident = fleet.incident("one write is refused that RBAC allows by name", 0);
    let by_name = PolicyRule {
        api_groups: Some(vec!["apps".into()]),
        resources: Some(vec!["statefulsets".into()]),
        resource_names: Some(vec!["round-0".into()]),
        verbs: vec!["patch".into()],
        ..PolicyRule::default()
    };
    let others = serving_rights(false)
        .allow(&["create", "patch"], &["events"])
        .allow(&["patch"], &["notebooks.kubeflow.org", "notebooks.kubeflow.org/status"]);
    for rights in [Rights::from(vec![by_name]), others] {
        incident.victim.user.grant(rights).await.unwrap();
    }
    incident.victim.grants[1].revoke().await.unwrap();

    // As when one API server has not yet seen a binding. The review that follows finds the right in place.
    let (proxy, patches) = (&incident.victim.proxy, Requests::verb("patch").resource("statefulsets"));
    let rule = proxy.inject(patches.times(1), Fault::Forbidden);
    let work = Work::make_in(&fleet, &incident.namespaces[..1], &[Chore::Stop("round-0".into())]).await;
    let struck = first_hit(&rule).await;
    fleet.expect_served("a write that is allowed by name is refused once", &work, struck, L).await;
    sleep_until(struck + L).await;
    assert!(proxy.count(Requests::all().resource("selfsubjectaccessreviews")) > 0);
    assert_eq!(incident.victim.logged("RBAC refuses"), [] as [serde_json::Value; 0]);
    fleet.assert_steady_since(incident.began);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_pause_of_the_api_server_moves_nothing() {
    let fleet = Fleet::start(Scope::Cluster).await;
    let server = Pid::from_raw(fleet.plane.api_server_pid().unwrap().try_into().unwrap()).unwrap();
    let began = Timestamp::now();
    let pauses = async {
        for seconds in [1, 2, 3, 5, 7] {
            tokio::time::sleep(secs(4)).await;
            kill_process(server, Signal::STOP).unwrap();
            tokio::time::sleep(secs(seconds)).await;
            kill_process(server, Signal::CONT).unwrap();
        }
    };
    let ((), work) = tokio::join!(pauses, fleet.trickle(3 * L));
    fleet.expect_started("the API server pauses for up to 7 s", &work, L).await;
    fleet.assert_steady_since(began);
}
