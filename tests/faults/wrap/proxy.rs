//! `wrap` as an API server. The test takes the operator's part, with the kubeconfig of a script.

use dogwatch::shard_of;
use dogwatch::testbed::{Fault, Requests};
use futures::stream::BoxStream;
use futures::{AsyncBufReadExt, StreamExt};
use kube::config::Kubeconfig;
use kube::core::Status;
use kube::{Client, Config};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::crew::{Crew, Operator, STARTED, TEAM, operator_pid, printed, signal, times};
use crate::common::{MEMORY_CAP, Namespace, Replica, TIMEOUT, eventually};

pub const IDLE: Operator = Operator::Script(r#"echo "kubeconfig: $KUBECONFIG"; exec sleep 600"#);

pub async fn client_of(replica: &Replica) -> Client {
    let kubeconfig = Kubeconfig::read_from(printed(replica, "kubeconfig:").await).unwrap();
    let config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
    dogwatch::tool_client(&config).unwrap()
}

/// In place of a status code: no connection was made.
pub const UNREACHABLE: u16 = 0;

/// The answer, or the status code of the refusal.
pub async fn send(client: &Client, method: &str, path: &str, body: Value) -> Result<Value, u16> {
    let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
    send_as(client, method, path, ("user-agent", "widget-operator"), body).await.map_err(|it| it.code)
}

pub async fn send_as(
    client: &Client,
    method: &str,
    path: &str,
    (header, value): (&str, &str),
    body: Vec<u8>,
) -> Result<Value, Box<Status>> {
    let request = http::Request::builder().method(method).uri(path).header(header, value);
    client.request(request.body(body).unwrap()).await.map_err(|error| match error {
        kube::Error::Api(status) => status,
        other => Box::new(Status { code: UNREACHABLE, message: other.to_string(), ..Status::default() }),
    })
}

/// Enough of it to write a small ConfigMap.
pub mod protobuf {
    pub const TYPE: &str = "application/vnd.kubernetes.protobuf";

    pub fn field(tag: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
        [&[tag << 3 | 2, i8::try_from(value.as_ref().len()).unwrap() as u8], value.as_ref()].concat()
    }

    pub fn config_map(fields: Vec<u8>) -> Vec<u8> {
        [b"k8s\0".to_vec(), field(1, [field(1, "v1"), field(2, "ConfigMap")].concat()), field(2, fields)]
            .concat()
    }
}

pub struct Watch(BoxStream<'static, std::io::Result<String>>);

impl Watch {
    pub async fn open(client: &Client, path: &str) -> Self {
        let stream = client.request_stream(http::Request::get(path).body(Vec::new()).unwrap()).await.unwrap();
        Self(stream.lines().boxed())
    }

    /// `None` at its end.
    pub async fn next(&mut self) -> Option<Value> {
        let line = tokio::time::timeout(TIMEOUT, self.0.next()).await.unwrap()?;
        Some(serde_json::from_str(&line.unwrap()).unwrap())
    }

    pub async fn next_name(&mut self) -> String {
        self.next().await.unwrap()["object"]["metadata"]["name"].as_str().unwrap().to_owned()
    }
}

fn named(name: &str) -> Value {
    json!({"metadata": {"name": name}})
}

#[tokio::test]
async fn requests_are_answered_as_by_the_api_server_and_a_watch_sees_no_fault() {
    let crew = Crew::start(IDLE, 1, &[]).await;
    let (replica, team) = (&crew.replicas[0], Namespace::existing(&crew.plane, TEAM));
    let (client, maps) = (client_of(replica).await, format!("/api/v1/namespaces/{TEAM}/configmaps"));
    assert!(!client.list_api_groups().await.unwrap().groups.is_empty());
    let made =
        send(&client, "POST", &maps, json!({"metadata": {"name": "a"}, "data": {"k": "v"}})).await.unwrap();
    assert_eq!(made["metadata"]["managedFields"][0]["manager"], "widget-operator");
    assert_eq!(send(&client, "POST", &maps, named("a")).await, Err(409));
    // Heads beyond hyper's defaults, in both directions: 200 long headers, and a warning for each unknown field.
    let (mut large, mut odd) = (http::Request::post("/api/v1/namespaces/default/configmaps"), named("odd"));
    for index in 0..200 {
        large = large.header(format!("x-note-{index}"), "x".repeat(1000));
        odd[format!("unknown{index}")] = json!(1);
    }
    let answer = client.send(large.body(odd.to_string().into_bytes().into()).unwrap()).await.unwrap();
    assert!(answer.status() == 201 && answer.headers().get_all("warning").iter().count() >= 100);
    assert_eq!(
        send(&client, "GET", &format!("{maps}?watch=1&resourceVersion=1&labelSelector=a+b"), Value::Null)
            .await,
        Err(400)
    );
    assert_eq!(send(&client, "GET", "/apis/example.com/v1/gadgets?watch=1", Value::Null).await, Err(404));

    let streamed = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
    let mut list = Watch::open(&client, &format!("{maps}?watch=1&{streamed}&timeoutSeconds=1")).await;
    assert_eq!(list.next().await.unwrap(), json!({"type": "ADDED", "object": made}));
    assert_eq!(
        list.next().await.unwrap()["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"],
        "true"
    );
    while let Some(event) = list.next().await {
        assert_eq!(event["type"], "BOOKMARK");
    }

    let mut watch = Watch::open(&client, &format!("{maps}?watch=True")).await;
    assert_eq!(watch.next_name().await, "a");
    let faults =
        [Fault::Forbidden, Fault::InternalError, Fault::NotFound, Fault::Unauthorized, Fault::EndWatch];
    for (index, fault) in faults.into_iter().enumerate() {
        promptly_open(replica).await;
        let rule = replica.proxy.inject(Requests::watches().except_leases().times(2), fault);
        replica.proxy.reset_watches();
        eventually("the fault strikes", async || rule.hits() == 2).await;
        team.create("ConfigMap", named(&format!("after-{index}"))).await;
        assert_eq!(watch.next_name().await, format!("after-{index}"), "{fault:?}");
    }
    replica.proxy.inject(Requests::watches().except_leases().times(1), Fault::Gone);
    replica.proxy.reset_watches();
    assert_eq!((&watch.next().await.unwrap()["object"]["code"], watch.next().await), (&json!(410), None));

    // A process that outlives its run has no way in.
    signal(operator_pid(replica).await, Signal::KILL);
    eventually("it is started again", async || times(replica, STARTED).len() == 2).await;
    assert!(matches!(send(&client, "POST", &maps, named("late")).await, Err(401 | UNREACHABLE)));
    crew.assert_one_writer(1);
}

/// The real queue: this level has three seats, and a webhook keeps each taken for 3 s.
#[tokio::test]
#[ignore = "slow"]
async fn full_a_write_queues_at_a_busy_server_as_long_as_it_would_bare() {
    let crew = Crew::start(IDLE, 1, &[]).await;
    let (replica, maps) = (&crew.replicas[0], format!("/api/v1/namespaces/{TEAM}/configmaps"));
    let client = client_of(replica).await;
    crew.plane.apply(include_str!("narrow_queue.yaml")).await.unwrap();
    let webhook = crew.plane.hanging_webhook(&["configmaps"], crate::rig::secs(3)).await.unwrap();
    let create = async |index| send(&client, "POST", &maps, named(&format!("m{index}"))).await.map(drop);
    assert_eq!(futures::future::join_all((0..6).map(create)).await, [Ok(()); 6]);
    let creates = || Requests::verb("create").resource("configmaps");
    eventually("some were dropped from the queue", async || {
        crew.plane.audit(creates()).unwrap().iter().any(|it| it.code == 429)
    })
    .await;
    webhook.lift().await.unwrap();

    // A refusal that comes at once has nothing to do with the deadline, and the operator gets it as it would bare.
    let rule = replica.proxy.inject(creates(), Fault::TooManyRequests(crate::rig::secs(8)));
    assert_eq!((create(6).await, rule.hits()), (Err(429), 1));
    crew.assert_one_writer(1);
}

async fn promptly_open(replica: &Replica) {
    let is_open = || replica.proxy.count_open(Requests::watches().except_leases()) > 0;
    crate::rig::promptly("a watch is open", is_open).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_reader_that_stalls_costs_little_memory_loses_nothing_and_is_no_fault() {
    let mut crew = Crew::new(IDLE).await;
    crew.replicas.push(crew.builder(&[]).limits(&[MEMORY_CAP]).spawn().await);
    let (replica, team) = (&crew.replicas[0], Namespace::existing(&crew.plane, TEAM));
    let mut watch =
        Watch::open(&client_of(replica).await, &format!("/api/v1/namespaces/{TEAM}/configmaps?watch=1"))
            .await;
    team.create("ConfigMap", json!({"metadata": {"name": "big"}, "data": {"ballast": "x".repeat(900_000)}}))
        .await;
    assert_eq!(watch.next_name().await, "big");
    let before = replica.footprint().heap_kib;
    for round in 0..90 {
        team.patch("ConfigMap", "big", json!({"data": {"round": round.to_string()}})).await;
    }
    let grown = replica.footprint().heap_kib.saturating_sub(before) >> 10;
    assert!(grown < 40, "80 MiB of unread events took {grown} MiB");
    crate::common::throughout(crate::rig::secs(8), "it is no fault", async || {
        replica.logged("shard unproven").is_empty()
    })
    .await;
    for round in 0..90 {
        assert_eq!(watch.next().await.unwrap()["object"]["data"]["round"], round.to_string());
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_sharded_operator_sees_and_writes_only_its_namespaces() {
    let mut crew = Crew::start(IDLE, 2, &["--shards=2"]).await;
    eventually("each has a shard, and has been restarted for that", async || {
        let members = crew.status().await.members;
        let has_one = |it: &Replica| {
            it.logged(STARTED)
                .last()
                .is_some_and(|line| ["[0]", "[1]"].contains(&line["shards"].as_str().unwrap()))
        };
        members.len() == 2
            && members.iter().all(|it| it.shards.len() == 1)
            && crew.replicas.iter().all(has_one)
    })
    .await;
    let client = client_of(&crew.replicas[crew.holder().await]).await;
    let [own, foreign] =
        [0, 1].map(|shard| (0..).map(|it| format!("team-{it}")).find(|it| shard_of(it, 2) == shard).unwrap());
    let (own, foreign) =
        (Namespace::new(&crew.plane, &own).await, Namespace::new(&crew.plane, &foreign).await);
    let labelled = |name: String| json!({"metadata": {"name": name, "labels": {"test": "yes"}}});
    for index in 0..300 {
        futures::join!(
            own.create("ConfigMap", labelled(format!("own-{index}"))),
            foreign.create("ConfigMap", labelled(format!("foreign-{index}")))
        );
    }

    let all = "/api/v1/configmaps?labelSelector=test";
    let get = async |path: String| send(&client, "GET", &path, Value::Null).await.unwrap();
    let namespaces = |list: &Value| {
        list["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["metadata"]["namespace"].clone())
            .collect::<Vec<_>>()
    };
    let whole = get(format!("{all}&resourceVersion=0&limit=10")).await;
    assert_eq!(namespaces(&whole), vec![json!(own.name); 300]);
    let first = get(format!("{all}&limit=400")).await;
    let second =
        get(format!("{all}&limit=400&continue={}", first["metadata"]["continue"].as_str().unwrap())).await;
    assert_eq!(
        ([namespaces(&first), namespaces(&second)].concat(), &second["metadata"]["continue"]),
        (namespaces(&whole), &Value::Null)
    );
    assert_eq!(
        get(format!("/api/v1/namespaces/{}/configmaps/foreign-0", foreign.name)).await["kind"],
        "ConfigMap"
    );

    let mut watch = Watch::open(
        &client,
        &format!("{all}&watch=1&resourceVersion={}", whole["metadata"]["resourceVersion"].as_str().unwrap()),
    )
    .await;
    foreign.create("ConfigMap", labelled("hidden".into())).await;
    let create = async |path: String| send(&client, "POST", &path, labelled("new".into())).await.map(drop);
    assert_eq!(create(format!("/api/v1/namespaces/{}/configmaps", own.name)).await, Ok(()));
    assert_eq!(watch.next_name().await, "new");
    assert_eq!(create(format!("/api/v1/namespaces/{}/configmaps", foreign.name)).await, Err(403));
    assert_eq!(create("/api/v1/namespaces".into()).await, Err(403));
    crew.assert_one_writer(2);

    // One that was not told to shard must not be given a part for the whole.
    crew.replicas.push(crew.builder(&[]).spawn().await);
    assert_eq!(crew.replicas[2].process.wait(TIMEOUT).await.unwrap().code(), Some(1));
    assert!(
        crew.replicas[2].process.log().contains("the ring wrap has 2 shards")
            && times(&crew.replicas[2], STARTED).is_empty()
    );
}
