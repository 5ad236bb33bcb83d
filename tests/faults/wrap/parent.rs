//! `wrap` as a parent process.

use std::path::Path;

use rustix::process::Signal;

use super::crew::{
    Crew, ENDED, Operator, STARTED, exists, operator_pid, printed, seconds, signal, state_of, times,
};
use crate::common::{TIMEOUT, dogwatch, eventually, within};
use crate::rig::{L, promptly};

/// It leaves an orphan that ends, and one in a session of its own that does not.
const SCRIPT: &str = r#"
    trap 'echo "got: USR1"' USR1
    trap 'exit 7' TERM
    (sleep 1 & echo "orphan: $!")
    (setsid sleep 600 & echo "runaway: $!")
    sleep 600 & echo "helper: $!"
    echo "kubeconfig: $KUBECONFIG" >&2
    while :; do wait; done
"#;

fn is_running(pid: i32) -> bool {
    state_of(pid).is_some_and(|state| state != 'Z')
}

#[tokio::test]
async fn signals_orphans_output_and_the_exit_code_are_handled_as_by_an_init_process() {
    let mut crew = Crew::start(Operator::Script(SCRIPT), 1, &[]).await;
    let replica = &crew.replicas[0];
    let kubeconfig = printed(replica, "kubeconfig:").await;
    let pid = async |label| printed(replica, label).await.parse::<i32>().unwrap();
    let (orphan, runaway, helper) = (pid("orphan:").await, pid("runaway:").await, pid("helper:").await);
    eventually("the orphan is reaped", async || !exists(orphan)).await;
    signal(replica.process.pid() as i32, Signal::USR1);
    assert_eq!(printed(replica, "got:").await, "USR1");

    replica.process.terminate();
    assert_eq!(replica.process.wait(TIMEOUT).await.unwrap().code(), Some(7));
    assert!(!is_running(runaway) && !is_running(helper) && !Path::new(&kubeconfig).exists());
    assert_eq!((crew.status().await.shards[0].holder.clone(), times(replica, STARTED).len()), (None, 1));

    crew.operator = Operator::Script(
        r#"trap '' TERM; sleep 600 & echo "helper: $!"; echo "kubeconfig: $KUBECONFIG"; wait"#,
    );
    let replica = crew.builder(&[]).spawn().await;
    let (helper, kubeconfig) =
        (printed(&replica, "helper:").await.parse().unwrap(), printed(&replica, "kubeconfig:").await);
    signal(replica.process.pid() as i32, Signal::KILL);
    eventually("the operator dies with it", async || !is_running(helper) && !Path::new(&kubeconfig).exists())
        .await;
}

#[tokio::test]
async fn wrap_raises_its_limit_on_open_files_and_the_operator_keeps_its_own() {
    let script = r#"echo "limits: $(ulimit -Sn) $(ulimit -Hn)"; echo "kubeconfig: $KUBECONFIG"; sleep 600"#;
    let crew = Crew::new(Operator::Script(script)).await;
    let replica = crew.builder(&[]).limits(&["--nofile=128:2048"]).spawn().await;
    assert_eq!(printed(&replica, "limits:").await, "128 2048");
    let kubeconfig = kube::config::Kubeconfig::read_from(printed(&replica, "kubeconfig:").await);
    let server = kubeconfig.unwrap().clusters.remove(0).cluster.unwrap().server.unwrap();
    let mut connections = Vec::new();
    for _ in 0..200 {
        connections.push(tokio::net::TcpStream::connect(&server["https://".len()..]).await.unwrap());
    }
    within(L, "all are accepted", async || replica.footprint().files > 200).await;
}

#[test]
fn what_cannot_work_is_refused_before_a_cluster_is_needed() {
    let manifest = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
    for (arguments, code, words) in [
        (&["--", "no-such-operator"][..], 127, "there is no such program"),
        (&["--", "sleep 5"], 127, "give each word apart"),
        (&["--", manifest], 126, "it is not executable"),
        (&["--webhooks", "--shards=2", "--", "true"], 1, "--webhooks cannot go with --shards"),
        (&["--ring=A", "true"], 1, "invalid ring name"),
        (&["--"], 2, "<COMMAND>"),
    ] {
        let output = dogwatch().arg("wrap").args(arguments).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(code) && said.contains(words), "{arguments:?}: {output:?}");
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn full_the_lease_is_released_only_once_a_stubborn_operator_is_dead() {
    let crew = Crew::start(Operator::Script("trap '' TERM; sleep 600"), 2, &["--grace-period=8s"]).await;
    let holder = crew.holder().await;
    let (leaver, successor) = (&crew.replicas[holder], &crew.replicas[1 - holder]);
    successor.wait_ready().await;
    let pid = operator_pid(leaver).await;
    let since = jiff::Timestamp::now();
    leaver.process.terminate();
    promptly("the Lease is released", || !leaver.logged("released shard").is_empty()).await;
    assert!(!is_running(pid));
    assert_eq!(leaver.process.wait(TIMEOUT).await.unwrap().code(), Some(137));
    operator_pid(successor).await;
    assert!((5.0..8.0).contains(&seconds(since, times(leaver, ENDED)[0])));
}
