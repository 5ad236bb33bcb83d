//! An API server that answers from a little way back, as one of several on kine does.

use dogwatch::testbed::{ControlPlane, Fault, Requests};
use serde_json::{Value, json};

use crate::common::{Replica, eventually};
use crate::rig::{Fleet, SHARDS, Scope, Work, secs, strike_watches};
use crate::wrap::crew::{Crew, STARTED, operator_pid, times};
use crate::wrap::proxy::IDLE;

/// Runs `scenario` while others write, so that a few revisions are a fraction of a second.
async fn on_a_busy_cluster(plane: &ControlPlane, scenario: impl Future<Output = ()>) {
    let write = async {
        for count in 0..10_000 {
            let metadata = json!({"namespace": "default", "name": "busy"});
            let data = json!({"count": count.to_string()});
            let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data});
            plane.apply_object(&map).await.unwrap();
            tokio::time::sleep(secs(1) / 10).await;
        }
    };
    tokio::select! {
        () = scenario => {}
        () = write => panic!("the scenario does not end"),
    }
}

async fn answer_from_behind(replica: &Replica, requests: Requests, times: u64, revisions: u64) {
    let rule = replica.proxy.inject(requests.times(times), Fault::OldRevision(revisions));
    eventually("the old answers have been given", async || rule.hits() == times).await;
}

#[tokio::test]
async fn an_earlier_revision_is_not_taken_for_a_restore() {
    let fleet = Fleet::prepare(Scope::Cluster, 0..SHARDS).await.serve(2, &["--audit-period=3s"]).await;
    let (polled, audited) = (&fleet.replicas[0], &fleet.replicas[1]);
    let polls = || Requests::lists().resource("leases").name("");
    let scenario = async {
        // A replica that cannot watch the Leases lists them.
        strike_watches(polled, Requests::watches().resource("leases"), Fault::Forbidden).await;
        // One answer from long ago, and then several in a row from just behind.
        answer_from_behind(polled, polls(), 1, 60).await;
        tokio::time::sleep(secs(2)).await;
        answer_from_behind(polled, polls().percent(70), 8, 6).await;
    };
    let audit = async {
        let work = Work::round(&fleet).await;
        answer_from_behind(audited, Requests::lists().resource("notebooks"), 1, 100).await;
        work.served(&fleet).await;
    };
    on_a_busy_cluster(&fleet.plane, async { _ = tokio::join!(scenario, audit) }).await;
    Work::round(&fleet).await.served(&fleet).await;
    assert_eq!([polled, audited].map(|replica| replica.logged("restored").len()), [0, 0]);
    assert_eq!(audited.logged("left out events"), [] as [Value; 0]);
}

#[tokio::test]
async fn an_earlier_revision_does_not_restart_a_wrapped_operator() {
    let crew = Crew::start(IDLE, 1, &[]).await;
    let replica = &crew.replicas[0];
    operator_pid(replica).await;
    let scenario = async {
        strike_watches(replica, Requests::watches().resource("leases"), Fault::Forbidden).await;
        tokio::time::sleep(secs(3)).await;
        answer_from_behind(replica, Requests::lists().resource("leases"), 1, 20).await;
        tokio::time::sleep(secs(4)).await;
    };
    on_a_busy_cluster(&crew.plane, scenario).await;
    assert_eq!((replica.logged("restored").len(), times(replica, STARTED).len()), (0, 1));
}
