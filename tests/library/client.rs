//! The reconcilers' client, where the API server answers in unusual ways.

use std::time::{Duration, Instant};

use dogwatch::NotOwner;
use dogwatch::testbed::{ControlPlane, Fault, Requests, Rights};
use futures::future::join_all;
use http::{Request, Response, header};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::common::{TIMEOUT, eventually};
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_draws_a_hundred_warnings_succeeds() {
    let plane = plane_with_widgets().await;
    let member = Member::start(&plane, "a", widgets).await;
    member.holds(2).await;
    let mut map = json!({"metadata": {"name": "odd"}});
    (0..200).for_each(|index| map[format!("unknown{index}")] = json!(1));
    let request =
        Request::post("/api/v1/namespaces/east/configmaps").header("content-type", "application/json");
    let answer = member.client.send(request.body(map.to_string().into_bytes().into()).unwrap());
    let answer = answer.await.unwrap();
    assert_eq!(answer.status(), 201);
    assert!(answer.headers().get_all(header::WARNING).iter().count() >= 100);
}

/// Takes the part of a pod: it agrees to any upgrade, and then echoes.
async fn echo(listener: TcpListener) {
    let (mut socket, _) = listener.accept().await.unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap());
    }
    let agreement = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n";
    socket.write_all(agreement.as_bytes()).await.unwrap();
    let (mut from, mut to) = socket.split();
    let _ = tokio::io::copy(&mut from, &mut to).await;
}

async fn upgrade(client: &Client, path: &str) -> kube::Result<Response<kube::client::Body>> {
    let request = Request::get(path).header(header::CONNECTION, "Upgrade").header(header::UPGRADE, "echo");
    client.send(request.body(kube::client::Body::empty()).unwrap()).await
}

#[tokio::test(flavor = "multi_thread")]
async fn exec_attach_and_port_forward_need_a_tenure() {
    let plane = plane_with_widgets().await;
    let (a, b) = (Member::start(&plane, "a", widgets).await, Member::start(&plane, "b", widgets).await);
    let [holder, other] = settled(&plane, [&a, &b]).await;
    for subresource in ["exec", "attach", "portforward", "%65xec"] {
        let path = format!("/api/v1/namespaces/{}/pods/gone/{subresource}?stdout=true", holder.held()[0]);
        assert_eq!(upgrade(&holder.client, &path).await.unwrap().status(), 404);
        let refused = upgrade(&other.client, &path).await.map(|answer| answer.status());
        assert!(refused.as_ref().is_err_and(|error| NotOwner::of(error).is_some()), "{path}: {refused:?}");
    }
}

/// Each exec begins at another point of the permit that the last one has left, and takes 0.4 s to be answered.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow"]
async fn full_an_exec_is_not_cut_by_a_permit_on_demand_that_runs_out() {
    let plane = plane_with_widgets().await;
    let member = Member::start_with(&plane, "a", settings("a").permit_on_demand(), widgets).await;
    member.holds(2).await;
    let path = "/api/v1/namespaces/east/pods/gone/exec?stdout=true";
    member.proxy.inject(Requests::all().resource("pods"), Fault::Latency(Duration::from_millis(400)));
    for pause in (0..30).map(|step| Duration::from_millis(50 * step)) {
        tokio::time::sleep(pause).await;
        assert_eq!(upgrade(&member.client, path).await.unwrap().status(), 404, "after {pause:?}");
    }
}

/// The API server reaches no pod on loopback, so here the echo is the server.
#[tokio::test(flavor = "multi_thread")]
async fn an_open_exec_is_cut_when_its_tenure_ends() {
    let plane = plane_with_widgets().await;
    let member = Member::start(&plane, "a", widgets).await;
    member.holds(2).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
    tokio::spawn(echo(listener));
    // In `Tenure::run`, any ring's client goes by that tenure.
    let client = dogwatch::Ring::new(settings("echo"), config).unwrap().client();
    let opened =
        member.handle.tenure("east").unwrap().run(upgrade(&client, "/api/v1/namespaces/east/pods/p/exec"));
    let mut stream = TokioIo::new(hyper::upgrade::on(opened.await.unwrap().unwrap()).await.unwrap());
    stream.write_u8(7).await.unwrap();
    assert_eq!(stream.read_u8().await.unwrap(), 7);

    member.proxy.inject(Requests::all().resource("leases"), Fault::InternalError);
    member.holds(0).await;
    let _ = stream.write_u8(8).await;
    assert!(tokio::time::timeout(TIMEOUT, stream.read_u8()).await.unwrap().is_err());
}

/// Puts every ServiceAccount's requests for `resources` into one queue with three seats. A neighbour keeps
/// it full: twelve of its writes are always under way, and a webhook holds each for a second.
async fn crowd(plane: &ControlPlane, resources: &[&str]) -> impl Sized + use<> {
    let queuing = json!({"queues": 1, "handSize": 1, "queueLengthLimit": 100});
    let limited = json!({
        "nominalConcurrencyShares": 1, "borrowingLimitPercent": 0,
        "limitResponse": {"type": "Queue", "queuing": queuing},
    });
    let rule = json!({
        "subjects": [{"kind": "Group", "group": {"name": "system:serviceaccounts"}}],
        "resourceRules": [{"verbs": ["*"], "apiGroups": ["*"], "resources": resources, "namespaces": ["*"]}],
    });
    let schema =
        json!({"priorityLevelConfiguration": {"name": "narrow"}, "matchingPrecedence": 500, "rules": [rule]});
    for (kind, spec) in [
        ("PriorityLevelConfiguration", json!({"type": "Limited", "limited": limited})),
        ("FlowSchema", schema),
    ] {
        let object: Value = json!({"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "kind": kind, "metadata": {"name": "narrow"}, "spec": spec});
        plane.apply_object(&object).await.unwrap();
    }
    let webhook = plane.hanging_webhook(&["secrets"], Duration::from_secs(1)).await.unwrap();
    let user = plane.user("neighbour").await.unwrap();
    let grant = user.grant(Rights::all()).await.unwrap();
    let secrets = Api::<Secret>::namespaced(Client::try_from(user.config()).unwrap(), "north");
    let write_on = |index: u64| {
        let secrets = secrets.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep(Duration::from_millis(index * 333)).await;
            let dry_run = PostParams { dry_run: true, ..PostParams::default() };
            for _ in 0..60 {
                let _ = secrets.create(&dry_run, &Secret { metadata: named("s"), ..Secret::default() }).await;
            }
        }))
    };
    ((0..12).map(write_on).collect::<Vec<_>>(), webhook, grant)
}

fn named(name: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() }
}

async fn timed_write(client: &Client, name: String) -> (Duration, kube::Result<()>) {
    let (began, map) = (Instant::now(), ConfigMap { metadata: named(&name), ..ConfigMap::default() });
    let written = Api::namespaced(client.clone(), "east").create(&PostParams::default(), &map).await;
    (began.elapsed(), written.map(drop))
}

async fn writes_wait_at_most_twice_as_long_as_a_plain_clients(queued: &[&str], may_learn_first: bool) {
    let plane = plane_with_widgets().await;
    let member = Member::start(&plane, "a", widgets).await;
    member.holds(2).await;
    let plain = Client::try_from(member.user.config()).unwrap();
    let _crowd = crowd(&plane, queued).await;
    let mut names = 0..;
    eventually("a plain write takes 3 s", async || {
        timed_write(&plain, format!("first-{}", names.next().unwrap())).await.0 > Duration::from_millis(2800)
    })
    .await;
    if may_learn_first {
        let first = async || timed_write(&member.client, format!("first-{}", names.next().unwrap())).await.1;
        let began = Instant::now();
        eventually("a write of ours has got through", first).await;
        println!("measured: the first write took {:.2?}", began.elapsed());
    }

    let pair = async |second: u64| {
        tokio::time::sleep(Duration::from_secs(second)).await;
        tokio::join!(
            timed_write(&member.client, format!("ours-{second}")),
            timed_write(&plain, format!("plain-{second}"))
        )
    };
    let pairs = join_all((0..20).map(pair)).await;
    let ours = pairs.iter().map(|(ours, _)| ours.0).max().unwrap();
    let plain = pairs.iter().map(|(_, plain)| plain.0).max().unwrap();
    println!("measured: the longest write took {ours:.2?}, and a plain client's {plain:.2?}");
    assert!(pairs.iter().all(|(ours, _)| ours.1.is_ok()) && ours <= plain * 2, "{pairs:#.2?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_neighbour_fills_the_queue_of_our_writes() {
    writes_wait_at_most_twice_as_long_as_a_plain_clients(&["configmaps", "secrets"], false).await;
}

/// As it does without the chart's FlowSchema. The first write then waits for a longer Lease, whose renewals queue too.
#[tokio::test(flavor = "multi_thread")]
async fn a_neighbour_fills_the_queue_of_our_writes_and_leases() {
    writes_wait_at_most_twice_as_long_as_a_plain_clients(&["configmaps", "secrets", "leases"], true).await;
}
