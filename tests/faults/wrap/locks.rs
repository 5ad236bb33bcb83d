//! Locks and Leases that outlast a run of the operator. The test takes the part of the elector.

use dogwatch::testbed::{Fault, Requests};
use jiff::Timestamp;
use kube::Client;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::crew::{Crew, Operator, STARTED, TEAM, operator_pid, printed, signal};
use super::proxy::{IDLE, client_of, protobuf, send, send_as};
use crate::common::{Namespace, eventually, throughout};
use crate::rig::secs;

const MAPS: &str = "/api/v1/namespaces/team/configmaps";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/team/leases";
const RECORD: &str = "control-plane.alpha.kubernetes.io/leader";

fn record(holder: &str, seconds: u32) -> Value {
    let now = format!("{:.6}", Timestamp::now());
    json!({"holderIdentity": holder, "leaseDurationSeconds": seconds, "acquireTime": now, "renewTime": now})
}

/// Kills the holder's operator, and returns the replica on which it runs next.
async fn successor_of(crew: &Crew, holder: usize) -> usize {
    crew.replicas[1 - holder].wait_ready().await;
    // After a first crash it may be restarted in place.
    let starts = || [holder, 1 - holder].map(|index| crew.replicas[index].logged(STARTED).len());
    let (replica, before) = (&crew.replicas[holder], starts());
    signal(operator_pid(replica).await, Signal::KILL);
    eventually("it runs again", async || starts() != before).await;
    if starts()[1] == before[1] {
        signal(operator_pid(replica).await, Signal::KILL);
    }
    printed(&crew.replicas[1 - holder], "kubeconfig:").await;
    1 - holder
}

/// As operator-lib creates it, in JSON or in protobuf.
async fn take_for_life(client: &Client, name: &str, pod: &str) -> Result<(), u16> {
    let (form, body) = if name.contains("protobuf") {
        let owner = [(1, "Pod"), (3, pod), (4, pod), (5, "v1")].map(|(tag, it)| protobuf::field(tag, it));
        let metadata = [protobuf::field(1, name), protobuf::field(13, owner.concat())].concat();
        (protobuf::TYPE, protobuf::config_map(protobuf::field(1, metadata)))
    } else {
        let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": pod, "uid": pod});
        (
            "application/json",
            json!({"metadata": {"name": name, "ownerReferences": [owner]}}).to_string().into(),
        )
    };
    send_as(client, "POST", MAPS, ("content-type", form), body).await.map(drop).map_err(|it| it.code)
}

#[tokio::test]
async fn a_successor_gets_the_locks_of_the_last_run_at_once_and_respects_those_of_others() {
    let crew = Crew::start(IDLE, 2, &[]).await;
    let (holder, bare) = (crew.holder().await, crew.plane.client());
    let (client, pod) = (client_of(&crew.replicas[holder]).await, crew.replicas[holder].identity());
    let collections = [MAPS, "/api/v1/namespaces/team/endpoints", LEASES];
    let lock = |collection, name: &str, holder: &str| match collection {
        LEASES => json!({"metadata": {"name": name}, "spec": record(holder, 60)}),
        _ => json!({"metadata": {"name": name, "annotations": {RECORD: record(holder, 60).to_string()}}}),
    };
    let holder_of = |lock: &Value| match lock["metadata"]["annotations"][RECORD].as_str() {
        Some(record) => serde_json::from_str::<Value>(record).unwrap()["holderIdentity"].clone(),
        None => lock["spec"]["holderIdentity"].clone(),
    };
    let get = async |client: &Client, collection: &str, name: &str| {
        send(client, "GET", &format!("{collection}/{name}"), Value::Null).await.unwrap()
    };
    for collection in collections {
        for name in ["ours", "lost"] {
            send(&client, "POST", collection, lock(collection, name, pod)).await.unwrap();
        }
        assert_eq!(holder_of(&get(&client, collection, "ours").await), pod);
        send(&bare, "PUT", &format!("{collection}/lost"), {
            let mut taken = lock(collection, "lost", "bare");
            taken["metadata"]["resourceVersion"] =
                get(&bare, collection, "lost").await["metadata"]["resourceVersion"].take();
            taken
        })
        .await
        .unwrap();
    }
    for (client, name, pod) in
        [(&client, "json-lock", pod), (&client, "protobuf-lock", pod), (&bare, "bare-lock", "bare")]
    {
        assert_eq!(take_for_life(client, name, pod).await, Ok(()));
    }

    let successor = &crew.replicas[successor_of(&crew, holder).await];
    let (client, pod) = (client_of(successor).await, successor.identity());
    for (name, answer) in [("json-lock", Ok(())), ("protobuf-lock", Ok(())), ("bare-lock", Err(409))] {
        assert_eq!(take_for_life(&client, name, pod).await, answer, "{name}");
    }
    for collection in collections {
        assert_eq!(holder_of(&get(&client, collection, "lost").await), "bare", "{collection}");
        let (free, mut taken) = (get(&client, collection, "ours").await, lock(collection, "ours", pod));
        assert_eq!(holder_of(&free), "", "{collection}");
        taken["metadata"]["resourceVersion"] = free["metadata"]["resourceVersion"].clone();
        send(&client, "PUT", &format!("{collection}/ours"), taken).await.unwrap();
        for reader in [&client, &bare] {
            assert_eq!(holder_of(&get(reader, collection, "ours").await), pod, "{collection}");
        }
    }
}

#[tokio::test]
async fn a_leader_that_is_not_wrapped_is_judged_by_its_renewals_on_a_node_whose_clock_is_ahead() {
    let mut crew = Crew::new(IDLE).await;
    let team = Namespace::existing(&crew.plane, TEAM);
    team.create("Lease", json!({"metadata": {"name": "leader"}, "spec": record("bare", 6)})).await;
    crew.replicas.push(crew.builder(&["--election-lease=leader"]).clock("+15s").spawn().await);
    let (replica, path) = (&crew.replicas[0], format!("{LEASES}/leader"));
    let client = client_of(replica).await;
    let read = format!("{path}?timeout=1s");
    let spec = async |client: &Client| send(client, "GET", &read, Value::Null).await.unwrap()["spec"].take();
    let claim = json!({"metadata": {"name": "leader"}, "spec": record("wrapped", 15)});
    throughout(secs(7), "the old leader is the only one", async || {
        team.patch("Lease", "leader", json!({"spec": record("bare", 6)})).await;
        spec(&client).await["holderIdentity"] == "bare"
            && send(&client, "PUT", &path, claim.clone()).await == Err(409)
    })
    .await;
    // A read that may take 8 s waits for the Lease to run out.
    assert_eq!(send(&client, "GET", &path, Value::Null).await.unwrap()["spec"]["holderIdentity"], "");
    assert_eq!(send(&client, "PUT", &path, claim.clone()).await, Ok(claim));

    // The next run does not wait it out again. The Lease looks released, with all that fabric8 insists on.
    signal(operator_pid(replica).await, Signal::KILL);
    eventually("it runs again", async || replica.logged(STARTED).len() == 2).await;
    let free = spec(&client_of(replica).await).await;
    assert_eq!((&free["holderIdentity"], &free["leaseDurationSeconds"]), (&json!(""), &json!(1)));
    assert!(free["acquireTime"].is_string() && free["renewTime"].is_string());
}

/// An old standby would otherwise win what the old leader has released, and lead beside the wrapped operator.
#[tokio::test]
async fn a_lease_that_an_old_leader_has_released_is_taken_and_renewed() {
    let crew = Crew::start(IDLE, 1, &["--election-lease=leader"]).await;
    let team = Namespace::existing(&crew.plane, TEAM);
    team.create("Lease", json!({"metadata": {"name": "leader"}, "spec": record("", 1)})).await;
    let (path, claim) = (format!("{LEASES}/leader"), json!({"spec": record("wrapped", 15)}));
    let (replica, client) = (&crew.replicas[0], client_of(&crew.replicas[0]).await);
    let refuse = |verb, fault| replica.proxy.inject(Requests::verb(verb).name("leader").times(1), fault);
    refuse("update", Fault::InternalError);
    assert_eq!(send(&client, "PUT", &path, claim.clone()).await, Err(500));
    assert_eq!(send(&client, "PUT", &path, claim.clone()).await, Ok(claim));
    let refusal = refuse("get", Fault::Forbidden);
    let real = async || send(&crew.plane.client(), "GET", &path, Value::Null).await.unwrap()["spec"].take();
    let mut last = real().await;
    assert!(
        last["holderIdentity"].as_str().unwrap().starts_with("dogwatch/")
            && last["leaseDurationSeconds"] == 15
    );
    for _ in 0..2 {
        eventually("it is renewed", async || real().await != last).await;
        last = real().await;
    }
    assert_eq!(refusal.hits(), 1);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_fabric8_s_elector_leads_and_does_not_wait_for_its_last_run() {
    for (lock, flags) in [("leader", &["--election-lease=leader"][..]), ("leader-map", &[])] {
        let mut crew = Crew::new(Operator::Script("exec fabric8-operator")).await;
        crew.plane.apply(include_str!("widgets.yaml")).await.unwrap();
        crew.replicas.push(crew.builder(flags).env("ELECTION", lock).env("POD_NAME", "r0").spawn().await);
        let replica = &crew.replicas[0];
        let has_led =
            async |times| replica.process.log().lines().filter(|it| *it == "leading").count() == times;
        eventually("it leads", async || has_led(1).await).await;
        let killed = Timestamp::now();
        signal(operator_pid(replica).await, Signal::KILL);
        eventually("it leads again", async || has_led(2).await).await;
        crew.assert_within(lock, killed, Timestamp::now(), secs(10));
    }
}
