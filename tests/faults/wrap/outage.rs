//! A replica that cannot reach the API server for longer than its Lease lasts.

use dogwatch::testbed::{Fault, Requests};
use jiff::Timestamp;

use super::crew::{
    Crew, Operator, RING, STARTED, SUSPENDED, TEAM, can_write, exists, operator_pid, printed, state_of, times,
};
use super::proxy::{IDLE, client_of};
use super::puppet::PUPPET;
use crate::common::{LEASE_NAMESPACE, Replica, TIMEOUT, eventually, install_crds, program, within};
use crate::rig::{L, promptly, secs};

/// It prints a line whenever it gets to run, and has a helper outside its process group.
const TICKING: &str = r#"
    trap 'echo tick' TERM CONT
    (setsid sleep 600 & echo "runaway: $!")
    echo "pid: $$"
    while :; do echo tick; sleep 0.1; done
"#;

/// A replica whose standard error is a pipe that is full from the start, and that nobody reads.
async fn with_unread_log(crew: &Crew, arguments: &[&str]) -> Replica {
    let script = r#"mkfifo "$PIPE"; exec 3<>"$PIPE"; timeout 0.5 cat /dev/zero >&3; exec "$0" "$@" 2>&3"#;
    let shell = Replica::builder(&crew.plane, "unread").program("sh").command("-c").args([script]);
    let shell = shell.env("PIPE", crew.plane.dir().join("pipe")).env("TMPDIR", crew.plane.dir());
    shell.args([program()]).args(arguments).spawn().await
}

async fn assert_holds(crew: &Crew, replica: &Replica) {
    let rig = crew.plane.rig(LEASE_NAMESPACE, RING);
    let holder = async || rig.status().await.ok()?.shards.first()?.holder.clone();
    assert_eq!(within(L * 2, "shard 0 is held", holder).await, replica.identity());
}

#[tokio::test]
async fn run_takes_its_shards_and_exits_although_nobody_reads_its_log() {
    let crew = Crew::new(IDLE).await;
    install_crds(&crew.plane).await;
    let replica = with_unread_log(&crew, &["run", "--ring=wrap", "--shards=1"]).await;
    assert_holds(&crew, &replica).await;
    replica.process.terminate();
    assert!(replica.process.wait(L).await.unwrap().success());
}

#[tokio::test]
async fn a_cut_off_operator_never_runs_once_another_has_begun_although_nobody_reads_the_log() {
    let crew = Crew::new(IDLE).await;
    let victim = with_unread_log(&crew, &["wrap", "--ring=wrap", "--", "sh", "-c", TICKING]).await;
    assert_holds(&crew, &victim).await;
    let pid = async |label| printed(&victim, label).await.parse::<i32>().unwrap();
    let pids = [pid("pid:").await, pid("runaway:").await];
    let successor = crew.builder(&[]).start().await;

    let rule = victim.proxy.inject(Requests::all(), Fault::Partition);
    promptly("the Lease passes", || !successor.logged("acquired shard").is_empty()).await;
    assert!(pids.iter().all(|&pid| matches!(state_of(pid), None | Some('T' | 'Z'))));
    let output = victim.process.log();
    rule.lift();
    eventually("it is killed", async || !pids.into_iter().any(exists)).await;
    assert_eq!(victim.process.log(), output);
    victim.process.terminate();
    assert!(victim.process.wait(TIMEOUT).await.unwrap().success());
}

async fn goes_on_after_a_lapse(shards: &str) {
    let crew = Crew::start(IDLE, 1, &["--lease-duration=12s", shards]).await;
    let replica = &crew.replicas[0];
    let (client, pid) = (client_of(replica).await, operator_pid(replica).await);
    assert!(can_write(&client).await);
    let rule = replica.proxy.inject(Requests::all(), Fault::Partition);
    eventually("it no longer runs", async || matches!(state_of(pid), None | Some('T'))).await;
    assert!(exists(pid) && !can_write(&client).await);
    rule.lift();
    eventually("it goes on", async || state_of(pid) == Some('S') && can_write(&client).await).await;
    assert_eq!(times(replica, STARTED).len(), 1);
}

#[tokio::test]
async fn an_operator_whose_lease_lapsed_goes_on_if_nobody_has_taken_that() {
    goes_on_after_a_lapse("--shards=1").await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_sharded_operator_goes_on_once_all_its_leases_are_renewed() {
    goes_on_after_a_lapse("--shards=6").await;
}

/// As fabric8's elector does, which finds its deadline passed.
#[tokio::test]
#[ignore = "slow"]
async fn full_an_operator_that_exits_when_it_is_resumed_has_not_failed_and_a_warm_standby_goes_on() {
    let mut crew = Crew::new(PUPPET).await;
    for _ in 0..2 {
        let index = crew.add_puppet("elects minds_pauses", &["--revision=same", "--lease-duration=8s"]).await;
        crew.replicas[index].wait_ready().await;
    }
    let is_waiting = async || {
        crew.status().await.members.iter().flat_map(|it| &it.operator).any(|it| it.state == "waiting")
    };
    eventually("the standby is warm", is_waiting).await;
    let (holder, standby) = (&crew.replicas[0], &crew.replicas[1]);
    let rules = [standby, holder].map(|it| it.proxy.inject(Requests::all(), Fault::Unavailable));
    eventually("it is suspended", async || !times(holder, SUSPENDED).is_empty()).await;
    rules[1].lift();
    promptly("it is resumed", || !holder.logged("resumed the operator").is_empty()).await;
    rules[0].lift();
    assert_eq!((crew.server().await, times(standby, STARTED).len()), ("r1".into(), 1));
    assert!(holder.logged("the operator has failed").is_empty());
    crew.assert_one_writer(1);
}

async fn the_api_server_is_away_for_20_s(operator: Operator) {
    let crew = Crew::start(operator, 3, &[]).await;
    let holder = &crew.replicas[crew.settled().await];
    crew.plane.kill_api_server();
    tokio::time::sleep(secs(20)).await;
    crew.plane.restart_api_server().await.unwrap();
    let back = Timestamp::now();
    let write = crew.served(&crew.submit(TEAM).await).await;
    assert_eq!((write.sender(), times(holder, STARTED).len()), (Some(holder.identity()), 1));
    crew.assert_within("an outage of 20 s", back, write.answered, secs(5));
    crew.assert_one_writer(1);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_the_same_kopf_serves_after_an_outage() {
    the_api_server_is_away_for_20_s(Operator::Kopf).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_the_same_client_go_serves_after_an_outage() {
    the_api_server_is_away_for_20_s(Operator::ClientGo).await;
}
