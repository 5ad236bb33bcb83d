//! `status` and `doctor` give no false all-clear, and no false alarm. `alerts.rs` runs each scenario here beside a
//! real Prometheus. The test takes the operator's part where no real one is named.

use dogwatch::testbed::{Fault, Requests};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::crew::{Crew, Operator, TEAM};
use super::proxy::{IDLE, Watch, client_of, send};
use super::watching::{MAPS, error_of};
use crate::common::{LEASE_NAMESPACE, Namespace, Replica, TIMEOUT, dogwatch, eventually, throughout};
use crate::rig::secs;

pub const PROBLEM: &str = "the operator has a problem";
const SHORT_PERIOD: &str = "--lease-duration=12s";
const SECRETS: &str = "/api/v1/namespaces/team/secrets";

/// A ring whose operator is not doing its work, and a task that keeps it so.
pub struct Impaired {
    pub crew: Crew,
    _operator: AbortOnDropHandle<()>,
}

impl Impaired {
    fn new(crew: Crew, operator: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { crew, _operator: AbortOnDropHandle::new(tokio::spawn(operator)) }
    }
}

async fn run_tool(crew: &Crew, tool: &str) -> (Option<i32>, String) {
    let mut command = tokio::process::Command::from(dogwatch());
    command.env("KUBECONFIG", crew.plane.kubeconfig()).args([tool, "-n", LEASE_NAMESPACE]);
    let output = command.kill_on_drop(true).output().await.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code(), text.split_whitespace().collect::<Vec<_>>().join(" "))
}

async fn expect_code(crew: &Crew, tool: &str, code: i32, text: &str) -> Result<(), String> {
    let output = run_tool(crew, tool).await;
    if output.0 == Some(code) && output.1.contains(text) {
        return Ok(());
    }
    // Each look starts a process, which takes processor time from the replicas.
    tokio::time::sleep(secs(1) / 2).await;
    Err(output.1)
}

pub async fn expect_problem(crew: &Crew, cause: &str) {
    for tool in ["status", "doctor"] {
        eventually(&format!("{tool} says: {cause}"), async || expect_code(crew, tool, 1, cause).await).await;
    }
}

async fn expect_all_clear(crew: &Crew, seconds: u64) {
    eventually("status exits with 0", async || expect_code(crew, "status", 0, "ok").await).await;
    throughout(secs(seconds), "status exits with 0", async || {
        tokio::time::sleep(secs(1)).await;
        expect_code(crew, "status", 0, "ok").await
    })
    .await;
    assert!(crew.replicas.iter().all(|it| it.logged(PROBLEM).is_empty()));
}

async fn alone() -> (Crew, kube::Client) {
    let crew = Crew::start(IDLE, 1, &[SHORT_PERIOD]).await;
    let client = client_of(&crew.replicas[0]).await;
    (crew, client)
}

async fn watch(client: &kube::Client, path: &str) -> Watch {
    Watch::open(client, &format!("{path}?watch=1")).await
}

async fn keep_open(_watch: Watch) {
    std::future::pending().await
}

/// A watch counts as usual after a lease period, and is then published with the next renewal.
async fn let_the_ring_see_them() {
    tokio::time::sleep(secs(18)).await;
}

pub async fn every_write_fails() -> Impaired {
    let (crew, client) = alone().await;
    for name in ["A", "B", "C"] {
        assert_eq!(send(&client, "POST", MAPS, json!({"metadata": {"name": name}})).await, Err(422));
    }
    Impaired::new(crew, async {})
}

pub async fn one_read_keeps_failing() -> Impaired {
    let (crew, client) = alone().await;
    crew.replicas[0].proxy.inject(Requests::verb("get").name("broken"), Fault::InternalError);
    Impaired::new(crew, async move {
        for _ in 0..200 {
            for (name, code) in [("broken", 500), ("absent", 404)] {
                assert_eq!(send(&client, "GET", &format!("{MAPS}/{name}"), Value::Null).await, Err(code));
            }
            tokio::time::sleep(secs(1)).await;
        }
    })
}

pub async fn a_loop_may_not_watch() -> Impaired {
    let (crew, client) = alone().await;
    crew.replicas[0].proxy.inject_now(Requests::watches(), Fault::Forbidden);
    Impaired::new(crew, async move {
        for _ in 0..100 {
            assert_eq!(error_of(&client, &format!("{MAPS}?watch=1")).await, 403);
            tokio::time::sleep(secs(2)).await;
        }
    })
}

pub async fn kopf_may_not_list() -> Impaired {
    let mut crew = Crew::new(Operator::OldKopf).await;
    let widgets = Requests::all().resource("widgets");
    crew.replicas
        .push(crew.builder(&[]).spawn_with(|proxy| _ = proxy.inject(widgets, Fault::Forbidden)).await);
    Impaired::new(crew, async {})
}

pub async fn one_watch_dies() -> Impaired {
    let (crew, client) = alone().await;
    let (maps, _secrets) = (watch(&client, MAPS).await, watch(&client, SECRETS).await);
    let_the_ring_see_them().await;
    Impaired::new(crew, keep_open(maps))
}

/// Returns the successor's client, once the ring has seen its predecessor watch two kinds.
async fn succeed() -> (Crew, kube::Client) {
    let mut crew = Crew::start(IDLE, 1, &[SHORT_PERIOD]).await;
    let client = client_of(&crew.replicas[0]).await;
    let _watches = (watch(&client, MAPS).await, watch(&client, SECRETS).await);
    crew.replicas.push(crew.builder(&[SHORT_PERIOD]).spawn().await);
    let_the_ring_see_them().await;
    crew.replicas[0].process.terminate();
    crew.replicas[0].process.wait(TIMEOUT).await.unwrap();
    crew.replicas.remove(0);
    let client = client_of(&crew.replicas[0]).await;
    client.apiserver_version().await.unwrap();
    (crew, client)
}

pub async fn a_successor_watches_nothing() -> Impaired {
    Impaired::new(succeed().await.0, async {})
}

pub async fn it_never_calls() -> Impaired {
    Impaired::new(alone().await.0, async {})
}

#[tokio::test]
#[ignore = "slow"]
async fn full_ordinary_errors_and_a_try_of_its_rights_raise_no_alarm() {
    let (crew, client) = alone().await;
    crew.replicas[0].proxy.inject_now(Requests::watches(), Fault::Forbidden);
    assert_eq!(error_of(&client, &format!("{SECRETS}?watch=1")).await, 403);
    let ending = Namespace::new(&crew.plane, "ending").await;
    send(&crew.plane.client(), "DELETE", "/api/v1/namespaces/ending", Value::Null).await.unwrap();
    let map = json!({"metadata": {"name": "a"}});
    send(&client, "POST", MAPS, map.clone()).await.unwrap();
    let work = async {
        for _ in 0..30 {
            tokio::time::sleep(secs(1)).await;
            assert_eq!(send(&client, "POST", MAPS, map.clone()).await, Err(409));
            assert_eq!(send(&client, "DELETE", &format!("{MAPS}/b"), Value::Null).await, Err(404));
            let late = format!("/api/v1/namespaces/{}/configmaps", ending.name);
            assert_eq!(send(&client, "POST", &late, map.clone()).await, Err(403));
        }
    };
    tokio::join!(work, expect_all_clear(&crew, 30));
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_new_version_may_drop_a_watch() {
    let (crew, client) = succeed().await;
    let _maps = watch(&client, MAPS).await;
    expect_all_clear(&crew, 32).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn full_a_watch_may_end_with_its_namespace() {
    let (crew, client) = alone().await;
    let maps = watch(&client, MAPS).await;
    let_the_ring_see_them().await;
    send(&crew.plane.client(), "DELETE", &format!("/api/v1/namespaces/{TEAM}"), Value::Null).await.unwrap();
    drop(maps);
    expect_all_clear(&crew, 34).await;
}

#[tokio::test]
async fn a_second_operator_without_a_ring_s_name_is_refused_and_a_second_replica_is_not() {
    let mut crew = Crew::new(IDLE).await;
    let start = async |crew: &Crew, name, arguments: &[&str]| {
        let builder = Replica::builder(&crew.plane, name).command("wrap").env("TMPDIR", crew.plane.dir());
        builder.args(["--", "sh", "-c", "exec sleep 600"]).args(arguments).spawn().await
    };
    crew.replicas.push(start(&crew, "first", &["widgets.py", "--port", "81"]).await);
    crew.holder().await;
    crew.replicas.push(start(&crew, "second", &["widgets.py", "--port", "82", "--verbose"]).await);

    let other = start(&crew, "other", &["gadgets.py", "--port", "81"]).await;
    assert_eq!(other.process.wait(TIMEOUT).await.unwrap().code(), Some(1));
    assert!(other.process.log().contains("give this operator a --ring of its own"));
    eventually("the second replica stands by", async || {
        crew.status().await.shards[0].standbys.iter().any(|it| it.identity == "second" && it.ready)
    })
    .await;
    assert_eq!(crew.holder().await, 0);
}
