//! What a wrapped operator gets from the chain of short watches and from the pager.

use dogwatch::testbed::{ControlPlane, Fault, Requests};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use super::crew::{Crew, TEAM};
use super::proxy::{IDLE, Watch, client_of, send};
use crate::common::{Namespace, eventually};
use crate::rig::secs;

#[tokio::test]
async fn a_list_of_24_mb_takes_few_round_trips() {
    const OBJECTS: usize = 600;
    let crew = Crew::start(IDLE, 1, &[]).await;
    let (replica, team) = (&crew.replicas[0], Namespace::existing(&crew.plane, TEAM));
    let names: Vec<_> = (0..OBJECTS).map(|index| format!("m{index:03}")).collect();
    let map = |name| json!({"metadata": {"name": name}, "data": {"ballast": "x".repeat(40_000)}});
    stream::iter(&names)
        .for_each_concurrent(4, async |name| _ = team.create("ConfigMap", map(name)).await)
        .await;

    let client = client_of(replica).await;
    let mut watch = Watch::open(&client, &format!("/api/v1/namespaces/{TEAM}/configmaps?watch=1")).await;
    for name in &names {
        assert_eq!(&watch.next_name().await, name);
    }
    let round_trips = replica.proxy.count(Requests::lists().resource("configmaps"));
    println!("measured: a list of 24 MB takes {round_trips} round trips");
    assert!(round_trips <= 16, "{round_trips} round trips");

    let pages = dogwatch::list_pages(&crew.plane.client(), &(), Some(TEAM), &Default::default());
    let pages: Vec<Vec<ConfigMap>> = pages.try_collect().await.unwrap();
    assert_eq!(pages.iter().map(Vec::len).collect::<Vec<_>>(), [500, 100]);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_on_a_slow_server_watches_overlap_and_no_event_comes_twice() {
    let crew = Crew::start(IDLE, 1, &[]).await;
    let (replica, team) = (&crew.replicas[0], Namespace::existing(&crew.plane, TEAM));
    let path = format!("/api/v1/namespaces/{TEAM}/configmaps?watch=1");
    let mut watch = Watch::open(&client_of(replica).await, &path).await;
    replica.proxy.inject(Requests::all(), Fault::Latency(secs(3) / 2));
    tokio::time::sleep(secs(10)).await;

    let mut waits = Vec::new();
    let create = async {
        let mut made = Vec::new();
        for index in 0..60 {
            team.create("ConfigMap", json!({"metadata": {"name": format!("m{index}")}})).await;
            made.push(std::time::Instant::now());
            tokio::time::sleep(secs(1) / 4).await;
        }
        made
    };
    let read = async {
        for index in 0..60 {
            assert_eq!(watch.next_name().await, format!("m{index}"));
            waits.push(std::time::Instant::now());
        }
    };
    let (made, ()) = tokio::join!(create, read);
    let longest = waits.iter().zip(made).map(|(seen, made)| seen.duration_since(made)).max().unwrap();
    println!("measured: at a latency of 1.5 s, an event waits up to {longest:.1?}");
    assert!(longest < secs(5) / 2, "an event waited {longest:?}, nearly two round trips");
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_watch_of_a_quiet_kind_outlives_compaction() {
    let plane = ControlPlane::builder().api_server_arg("--etcd-compaction-interval=8s");
    let mut crew = Crew::on(plane, IDLE).await;
    crew.replicas.push(crew.builder(&[]).spawn().await);
    let (client, events) = (client_of(&crew.replicas[0]).await, format!("/api/v1/namespaces/{TEAM}/events"));
    let version =
        send(&client, "GET", &events, Value::Null).await.unwrap()["metadata"]["resourceVersion"].take();
    let mut watch =
        Watch::open(&client, &format!("{events}?watch=1&resourceVersion={}", version.as_str().unwrap()))
            .await;

    let at_start =
        format!("{events}?resourceVersionMatch=Exact&resourceVersion={}", version.as_str().unwrap());
    let is_compacted = async || send(&crew.plane.client(), "GET", &at_start, Value::Null).await == Err(410);
    eventually("the first version is compacted away", is_compacted).await;
    tokio::time::sleep(secs(6)).await;
    let event = json!({"metadata": {"name": "late"}, "involvedObject": {"namespace": TEAM}});
    send(&crew.plane.client(), "POST", &events, event).await.unwrap();
    assert_eq!(watch.next().await.unwrap()["type"], "ADDED");
}
