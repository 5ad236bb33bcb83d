//! An operator that is told to end in the middle of its work.

use dogwatch::inspect::set_draining;
use dogwatch::testbed::{Fault, Requests};
use jiff::Timestamp;
use rustix::process::Signal;

use super::crew::{
    Crew, ENDED, Operator, RING, STARTED, can_write, exists, operator_pid, printed, signal, times,
};
use super::proxy::client_of;
use crate::common::{LEASE_NAMESPACE, TIMEOUT, eventually, throughout};
use crate::rig::{L, promptly, secs};

/// Its step is a process of its own. After SIGTERM it waits for the step, and then cleans up until SIGUSR1.
const THOROUGH: Operator = Operator::Script(
    r#"
    sleep 600 & step=$!
    trap 'echo "got: TERM"' TERM
    trap 'grep -q "State:.S" /proc/$step/status && exit 7; exit 1' USR1
    echo "kubeconfig: $KUBECONFIG"
    while :; do sleep 0.1; done
"#,
);

/// Has the holder's operator told to end, and lets it write for `seconds` before it exits.
async fn finishes(seconds: u64, is_drained: bool) {
    let crew = Crew::start(THOROUGH, 2, &[]).await;
    let holder = crew.holder().await;
    let (leaver, successor) = (&crew.replicas[holder], &crew.replicas[1 - holder]);
    successor.wait_ready().await;
    let (client, pid) = (client_of(leaver).await, operator_pid(leaver).await);
    if is_drained {
        set_draining(&crew.plane.client(), LEASE_NAMESPACE, RING, leaver.identity(), true).await.unwrap();
    } else {
        leaver.process.terminate();
    }
    printed(leaver, "got:").await;
    throughout(secs(seconds), "its writes pass", async || can_write(&client).await).await;
    assert_eq!(times(successor, STARTED), []);

    signal(pid, Signal::USR1);
    operator_pid(successor).await;
    assert_eq!((&leaver.logged(ENDED)[0]["code"], times(leaver, STARTED).len()), (&7.into(), 1));
    crew.assert_within("from its exit", times(leaver, ENDED)[0], times(successor, STARTED)[0], secs(2));
    if !is_drained {
        assert_eq!(leaver.process.wait(TIMEOUT).await.unwrap().code(), Some(7));
    }
    crew.assert_one_writer(1);
}

#[tokio::test]
async fn after_sigterm_a_clean_up_of_20_s_is_finished() {
    finishes(20, false).await;
}

#[tokio::test]
async fn in_a_drain_a_clean_up_of_20_s_is_finished() {
    finishes(20, true).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_after_a_fault_the_operator_has_what_is_left_of_the_lease_period() {
    let crew = Crew::start(THOROUGH, 2, &[]).await;
    let holder = crew.holder().await;
    let (victim, successor) = (&crew.replicas[holder], &crew.replicas[1 - holder]);
    successor.wait_ready().await;
    let (client, pid) = (client_of(victim).await, operator_pid(victim).await);
    let watch = http::Request::get("/api/v1/configmaps?watch=1").body(Vec::new()).unwrap();
    let _watch = client.request_stream(watch).await.unwrap();
    eventually("its watch is known", async || {
        crew.status().await.members.iter().flat_map(|it| &it.operator).any(|it| !it.watches.is_empty())
    })
    .await;
    let since = Timestamp::now();
    victim.proxy.inject_now(Requests::watches(), Fault::Forbidden);
    victim.proxy.reset_watches();
    printed(victim, "got:").await;
    throughout(secs(3), "its writes pass", async || can_write(&client).await).await;
    operator_pid(successor).await;
    assert!(!exists(pid));
    crew.assert_within("from the fault", since, times(successor, STARTED)[0], L);
    crew.assert_one_writer(1);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_in_a_drain_an_operator_that_never_ends_is_dead_before_the_next_starts() {
    let crew = Crew::start(THOROUGH, 2, &[]).await;
    let holder = crew.holder().await;
    let (leaver, successor) = (&crew.replicas[holder], &crew.replicas[1 - holder]);
    let pid = operator_pid(leaver).await;
    set_draining(&crew.plane.client(), LEASE_NAMESPACE, RING, leaver.identity(), true).await.unwrap();
    printed(leaver, "got:").await;
    leaver.proxy.inject(Requests::all(), Fault::Partition);
    promptly("the Lease passes", || !successor.logged("acquired shard").is_empty()).await;
    assert!(!exists(pid));
}
