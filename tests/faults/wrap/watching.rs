//! Watches of every form, with every set of rights, get what they would get bare.

use dogwatch::shard_of;
use dogwatch::testbed::{ControlPlane, Fault, Requests, Rights};
use futures::{AsyncBufReadExt, SinkExt, StreamExt};
use jiff::Timestamp;
use kube::Client;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;

use super::crew::{Crew, Operator, STARTED, TEAM, times};
use super::problems::expect_problem;
use super::proxy::{IDLE, Watch, client_of, send};
use crate::common::{Namespace, TIMEOUT, equal, eventually, throughout};
use crate::rig::{L, secs};

pub const MAPS: &str = "/api/v1/namespaces/team/configmaps";
pub const INFORMER: &str = "watch=true&allowWatchBookmarks=true&timeoutSeconds=400";
const STREAMED: &str =
    "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io,application/json";
const WIDGETS: &str = "widgets.example.com";

fn named(name: &str) -> Value {
    json!({"metadata": {"name": name, "labels": {"test": "yes"}}})
}

pub fn ring_rights() -> Rights {
    Rights::none().allow(&["*"], &["leases.coordination.k8s.io", "events", "events.events.k8s.io"])
}

pub async fn version_of(client: &Client, path: &str) -> String {
    let list = send(client, "GET", path, Value::Null).await.unwrap();
    list["metadata"]["resourceVersion"].as_str().unwrap().to_owned()
}

/// The code of the error with which a watch is refused or ended.
pub async fn error_of(client: &Client, path: &str) -> u64 {
    let request = http::Request::get(path).body(Vec::new()).unwrap();
    let stream = match client.request_stream(request).await {
        Err(kube::Error::Api(status)) => return status.code.into(),
        other => other.unwrap(),
    };
    let codes = stream.lines().filter_map(async |line| {
        serde_json::from_str::<Value>(&line.unwrap()).unwrap()["object"]["code"].as_u64()
    });
    tokio::time::timeout(secs(20), codes.boxed().next()).await.expect("the watch gets no error").unwrap()
}

async fn with_widgets(operator: Operator, replicas: usize, rights: Rights) -> Crew {
    let mut crew = Crew::new(operator).await;
    crew.plane.apply(include_str!("widgets.yaml")).await.unwrap();
    for _ in 0..replicas {
        crew.replicas.push(crew.builder(&[]).rights([rights.clone()]).spawn().await);
    }
    crew
}

#[tokio::test]
async fn a_client_that_may_only_list_or_only_watch_gets_what_it_would_bare() {
    let rights = ring_rights().allow(&["list"], &["configmaps"]).allow(&["watch"], &["secrets"]);
    let mut crew = Crew::new(IDLE).await;
    crew.replicas.push(crew.builder(&[]).rights([rights]).spawn().await);
    let (replica, team) = (&crew.replicas[0], Namespace::existing(&crew.plane, TEAM));
    let client = client_of(replica).await;
    assert_eq!(
        send(&client, "GET", &format!("{MAPS}?watch=1&timeoutSeconds=3"), Value::Null).await,
        Err(403)
    );

    team.create("Secret", named("first")).await;
    let mut secrets = Watch::open(&client, "/api/v1/namespaces/team/secrets?watch=1&resourceVersion=0").await;
    assert_eq!(secrets.next_name().await, "first");

    for _ in 0..2 {
        let watch = format!("{MAPS}?{INFORMER}&resourceVersion={}", version_of(&client, MAPS).await);
        assert_eq!(error_of(&client, &watch).await, 403);
    }
    expect_problem(&crew, "it cannot watch configmaps in team: 403 Forbidden").await;
    replica.wait_ready().await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_an_informer_that_may_not_watch_serves_by_listing_until_a_replica_can_watch() {
    let rights = ring_rights().allow(&["get", "list", "patch", "update"], &[WIDGETS]);
    let crew = with_widgets(Operator::Script("exec client-go-operator"), 2, rights).await;
    let holder = crew.holder().await;
    for _ in 0..2 {
        crew.served(&crew.submit(TEAM).await).await;
    }
    expect_problem(&crew, "it cannot watch widgets.example.com: 403 Forbidden").await;
    for replica in &crew.replicas {
        replica.wait_ready().await;
    }
    throughout(L, "nothing moves", async || equal(crew.holder().await, holder)).await;
    assert_eq!(times(&crew.replicas[holder], STARTED).len(), 1);

    crew.replicas[1 - holder].user.grant(Rights::none().allow(&["watch"], &[WIDGETS])).await.unwrap();
    eventually("the replica that can watch takes over", async || crew.holder().await != holder).await;
    crew.served(&crew.submit(TEAM).await).await;
    crew.assert_one_writer(1);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_old_kopf_is_spared_a_403_on_its_watch_and_goes_on_by_listing() {
    let mut crew = Crew::new(Operator::OldKopf).await;
    let forbid = |proxy: &dogwatch::testbed::Proxy| {
        proxy.inject_now(Requests::watches().resource("widgets"), Fault::Forbidden);
    };
    crew.replicas.push(crew.builder(&[]).spawn_with(forbid).await);
    expect_problem(&crew, "watch widgets.example.com: 403 Forbidden").await;
    crew.served(&crew.submit(TEAM).await).await;
    expect_problem(&crew, "watch widgets.example.com: 403 Forbidden").await;
    let (job, repaired) = (crew.submit(TEAM).await, Timestamp::now());
    crew.replicas[0].proxy.lift_all();
    crew.assert_within(
        "403 from the start, and its repair",
        repaired,
        crew.served(&job).await.answered,
        secs(5),
    );
    assert_eq!(times(&crew.replicas[0], STARTED).len(), 1);
}

#[tokio::test]
async fn a_later_page_of_a_streaming_list_fails_with_its_own_error() {
    let crew = Crew::start(IDLE, 1, &[]).await;
    let (replica, team) = (&crew.replicas[0], Namespace::existing(&crew.plane, TEAM));
    for index in 0..40 {
        team.create("ConfigMap", named(&format!("m{index}"))).await;
    }
    let client = client_of(replica).await;
    // A request gets the first fault that fits it, and this one changes nothing.
    let pages = || Requests::lists().resource("configmaps");
    let first_page = replica.proxy.inject(pages().times(1), Fault::OldRevision(0));
    let later_pages = replica.proxy.inject(pages(), Fault::InternalError);
    assert_eq!(error_of(&client, &format!("{MAPS}?{STREAMED}")).await, 500);
    assert_eq!((first_page.hits(), later_pages.hits()), (1, 1));
}

#[tokio::test]
async fn a_streaming_list_ends_with_a_bookmark_of_its_kind_whatever_the_list_is_called() {
    let mut crew = Crew::new(IDLE).await;
    let crd = include_str!("widgets.yaml").replace("kind: Widget,", "kind: Widget, listKind: ShelfList,");
    crew.plane.apply(&crd).await.unwrap();
    crew.replicas.push(crew.builder(&[]).spawn().await);
    let client = client_of(&crew.replicas[0]).await;
    for expected in [&["BOOKMARK"][..], &["ADDED", "BOOKMARK"]] {
        let mut list = Watch::open(&client, &format!("/apis/example.com/v1/widgets?{STREAMED}")).await;
        for event_type in expected {
            let event = list.next().await.unwrap();
            assert_eq!((&event["type"], &event["object"]["kind"]), (&json!(event_type), &json!("Widget")));
        }
        crew.submit(TEAM).await;
    }
}

fn as_table(path: &str) -> http::Request<Vec<u8>> {
    http::Request::get(path).header("accept", TABLE).body(Vec::new()).unwrap()
}

async fn table_events(client: &Client, path: &str) -> impl AsyncFnMut() -> Value {
    let mut lines = client.request_stream(as_table(path)).await.unwrap().lines().boxed();
    async move || {
        let line = tokio::time::timeout(TIMEOUT, lines.next()).await.unwrap().unwrap().unwrap();
        let mut event: Value = serde_json::from_str(&line).unwrap();
        // The last cell is an age. The server names the columns only in the first event of each of its watches.
        event["object"]["rows"][0]["cells"].as_array_mut().and_then(Vec::pop);
        if event["object"]["rows"][0]["cells"][0] != "old" {
            event["object"]["columnDefinitions"].take();
        }
        event
    }
}

#[tokio::test]
async fn a_watch_of_tables_gets_the_servers_own() {
    let crew = Crew::start(IDLE, 1, &[]).await;
    let (team, admin) = (Namespace::existing(&crew.plane, TEAM), crew.plane.client());
    team.create("ConfigMap", named("old")).await;
    let (client, path) = (
        client_of(&crew.replicas[0]).await,
        format!("{MAPS}?watch=1&resourceVersion=0&includeObject=Object"),
    );
    let (mut bare, mut wrapped) = (table_events(&admin, &path).await, table_events(&client, &path).await);
    assert_eq!(wrapped().await, bare().await);
    team.create("ConfigMap", named("new")).await;
    let event = wrapped().await;
    assert_eq!(event["object"]["rows"][0]["object"]["kind"], "ConfigMap");
    assert_eq!(event, bare().await);
}

trait Socket:
    futures::Stream<Item = tokio_tungstenite::tungstenite::Result<Message>> + futures::Sink<Message>
{
}
impl<S: futures::Stream<Item = tokio_tungstenite::tungstenite::Result<Message>> + futures::Sink<Message>>
    Socket for S
{
}

async fn open_socket(client: &Client, path: &str, accept: &str) -> kube::Result<impl Socket + Unpin + use<>> {
    let request = http::Request::get(path).header("accept", accept).body(Vec::new()).unwrap();
    Ok(client.connect(request).await?.into_stream())
}

async fn next_message(socket: &mut (impl Socket + Unpin)) -> Message {
    tokio::time::timeout(TIMEOUT, socket.next()).await.unwrap().unwrap().unwrap()
}

async fn next_event(socket: &mut (impl Socket + Unpin)) -> Value {
    serde_json::from_str(next_message(socket).await.to_text().unwrap()).unwrap()
}

#[tokio::test]
async fn a_watch_over_websocket_is_proven_and_mended() {
    let crew = Crew::start(IDLE, 1, &[]).await;
    let (replica, team) = (&crew.replicas[0], Namespace::existing(&crew.plane, TEAM));
    let client = client_of(replica).await;
    let path = format!("{MAPS}?watch=true&resourceVersion={}", version_of(&client, MAPS).await);
    for name in ["a", "b"] {
        team.create("ConfigMap", named(name)).await;
    }
    let mut socket = open_socket(&client, &path, "application/json").await.unwrap();
    for name in ["a", "b"] {
        assert_eq!(next_event(&mut socket).await["object"]["metadata"]["name"], name);
    }
    assert!(socket.send(Message::Ping("alive?".into())).await.is_ok());
    assert_eq!(next_message(&mut socket).await, Message::Pong("alive?".into()));
    eventually("it is proven", async || replica.get("/shards").await.1.contains("configmaps")).await;

    // Each message is one event in protobuf, which begins with its type and not with a length.
    let mut binary = open_socket(&client, &path, "application/vnd.kubernetes.protobuf").await.unwrap();
    for _ in 0..2 {
        assert!(
            matches!(next_message(&mut binary).await, Message::Binary(it) if it.starts_with(b"\x0a\x05ADDED"))
        );
    }
    drop(binary);

    replica.proxy.inject(Requests::watches(), Fault::SilenceOpen);
    team.create("ConfigMap", named("c")).await;
    assert_eq!(next_event(&mut socket).await["object"]["metadata"]["name"], "c");
    replica.proxy.inject_now(Requests::watches(), Fault::Gone);
    replica.proxy.reset_watches();
    assert_eq!(next_event(&mut socket).await["object"]["code"], 410);
    assert!(next_message(&mut socket).await.is_close());
}

/// The answer to a request for the log of a pod that does not exist.
async fn refusal_of_log(client: &Client, namespace: &str) -> String {
    let path = format!("/api/v1/namespaces/{namespace}/pods/none/log?follow=true");
    open_socket(client, &path, "*/*").await.err().unwrap().to_string()
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_sharded_operator_gets_only_its_own_over_websocket_and_in_tables() {
    let crew = Crew::start(IDLE, 2, &["--shards=2"]).await;
    let has_one = |it: &crate::common::Replica| {
        it.logged(STARTED)
            .last()
            .is_some_and(|line| ["[0]", "[1]"].contains(&line["shards"].as_str().unwrap()))
    };
    eventually("each runs with one shard", async || crew.replicas.iter().all(has_one)).await;
    let client = client_of(&crew.replicas[crew.holder().await]).await;
    let [own, foreign] =
        [0, 1].map(|shard| (0..).map(|it| format!("team-{it}")).find(|it| shard_of(it, 2) == shard).unwrap());
    let (own, foreign) =
        (Namespace::new(&crew.plane, &own).await, Namespace::new(&crew.plane, &foreign).await);
    let make = async |name| {
        foreign.create("ConfigMap", named("hidden")).await;
        own.create("ConfigMap", named(name)).await;
    };
    make("old").await;
    let all = "/api/v1/configmaps?labelSelector=test&includeObject=None";
    let table: Value = client.request(as_table(all)).await.unwrap();
    assert_eq!((&table["rows"][0]["cells"][0], &table["rows"][1]), (&json!("old"), &Value::Null));
    assert_eq!(table["columnDefinitions"][0]["name"], "Name");

    let watch = format!("{all}&watch=1");
    let mut socket = open_socket(&client, &watch, "application/json").await.unwrap();
    let mut tables = table_events(&client, &watch).await;
    foreign.delete("ConfigMap", "hidden").await;
    make("new").await;
    for name in ["old", "new"] {
        assert_eq!(next_event(&mut socket).await["object"]["metadata"]["name"], name);
        assert_eq!(tables().await["object"]["rows"][0]["cells"][0], name);
    }
    assert!(refusal_of_log(&client, &foreign.name).await.contains("404"));
}

#[tokio::test]
#[ignore = "slow"]
async fn full_fabric8_is_taken_over_when_its_watch_goes_silent() {
    let crew = with_widgets(Operator::Script("exec fabric8-operator"), 2, Rights::all()).await;
    let victim = crew.settled().await;
    let since = Timestamp::now();
    crew.replicas[victim].proxy.inject(Requests::watches(), Fault::Silence);
    crew.assert_takeover("fabric8's watch goes silent", victim, since, L).await;
    crew.assert_one_writer(1);
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_warm_standby_watches_over_websocket_and_lists_the_latest_when_promoted() {
    let mut crew = Crew::on(ControlPlane::builder().audit_reads(), IDLE).await;
    for _ in 0..2 {
        let flags = ["--webhooks", "--election-lease=leader", "--lease-duration=12s"];
        crew.replicas.push(crew.builder(&flags).spawn().await);
    }
    let holder = crew.holder().await;
    let (standby, team) = (&crew.replicas[1 - holder], Namespace::existing(&crew.plane, TEAM));
    let client = client_of(standby).await;
    let is_led_by_another = async || {
        let path = "/apis/coordination.k8s.io/v1/namespaces/default/leases/leader";
        let lease = send(&client, "GET", path, Value::Null).await.unwrap();
        lease["spec"]["holderIdentity"].as_str().is_some_and(|it| !it.is_empty())
    };
    assert!(is_led_by_another().await);
    // The server's cache may lag, and it is asked only if the version is still there.
    let comes_from_cache = async |name: &str, query: &str| {
        let path = format!("{MAPS}?labelSelector={name}&resourceVersion=0{query}");
        send(&client, "GET", &path, Value::Null).await.unwrap();
        let find = async || {
            let lists = crew.plane.audit(Requests::lists().resource("configmaps")).unwrap();
            lists.into_iter().find(|it| it.uri.contains(name))
        };
        eventually("the LIST is audited", find).await.uri.contains("resourceVersion=0")
    };
    tokio::time::sleep(secs(25)).await;
    assert!(comes_from_cache("poll", "").await);
    assert!(!comes_from_cache("informer", "&limit=500").await);

    let mut socket = open_socket(&client, &format!("{MAPS}?watch=1"), "application/json").await.unwrap();
    team.create("ConfigMap", named("a")).await;
    assert_eq!(next_event(&mut socket).await["object"]["metadata"]["name"], "a");
    assert!(refusal_of_log(&client, TEAM).await.contains("404"));

    crew.replicas[holder].process.terminate();
    eventually("the standby is promoted", async || !is_led_by_another().await).await;
    assert!(!comes_from_cache("promoted", "").await);
    assert_eq!(times(standby, STARTED).len(), 1);
}
