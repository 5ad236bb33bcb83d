//! Each fault, as its victim sees it.

use std::time::{Duration, Instant};

use dogwatch::testbed::{ControlPlane, Fault, Requests};
use futures::{
    FutureExt,
    future::{LocalBoxFuture, join_all},
};
use http_body_util::BodyExt;
use kube::api::DeleteParams;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    common::{equal, eventually},
    delays,
    scene::{Protocol, Scene, assert_silent, create, get, in_time, names, refusal},
};

#[tokio::test]
async fn every_fault_does_what_it_says() {
    let plane = ControlPlane::start().await.unwrap();
    tokio::join!(every_fault(&plane, Protocol::Http1), every_fault(&plane, Protocol::Http2));
}

type Case = fn(Scene) -> LocalBoxFuture<'static, ()>;

async fn every_fault(plane: &ControlPlane, protocol: Protocol) {
    let cases: [(&str, Case); _] = [
        ("forbidden", |scene| forbidden_spares_open_watches(scene).boxed_local()),
        ("refusals", |scene| refusals_are_not_forwarded(scene).boxed_local()),
        ("gone", |scene| gone_comes_as_an_event(scene).boxed_local()),
        ("silence", |scene| silence_takes_open_and_new_watches(scene).boxed_local()),
        ("silence-open", |scene| silence_open_spares_new_watches(scene).boxed_local()),
        ("lost", |scene| a_lost_upstream_takes_idle_connections_too(scene).boxed_local()),
        ("partition", |scene| a_partition_delivers_nothing_later(scene).boxed_local()),
        ("stall", |scene| one_request_stalls(scene).boxed_local()),
        ("mid-body", |scene| a_list_stalls_mid_body(scene).boxed_local()),
        ("end", |scene| watches_end_at_once(scene).boxed_local()),
        ("drop", |scene| single_events_are_dropped(scene).boxed_local()),
        ("reset", |scene| a_create_lands_although_its_connection_is_reset(scene).boxed_local()),
        ("share", |scene| a_share_of_requests_is_throttled(scene).boxed_local()),
        ("discovery", |scene| discovery_finds_nothing(scene).boxed_local()),
        ("drip", |scene| a_watch_drips_past_its_timeout(scene).boxed_local()),
        ("endless", |scene| a_list_never_ends(scene).boxed_local()),
        ("latency", |scene| delays::latency_delays_every_part_of_a_response(scene).boxed_local()),
        ("overlap", |scene| delays::latency_does_not_add_up_or_outlast_its_rule(scene).boxed_local()),
        ("slow", |scene| delays::a_slow_request_lands_late_or_never(scene).boxed_local()),
    ];
    join_all(
        cases.into_iter().map(async |(name, case)| case(Scene::over(protocol, plane, name).await).await),
    )
    .await;
}

async fn forbidden_spares_open_watches(scene: Scene) {
    let mut open = scene.working_watch("a").await;
    let rule = scene.proxy.inject(Requests::watches().resource("configmaps"), Fault::Forbidden);
    scene.add("b").await;
    assert_eq!(open.next().await, "added b");
    assert_eq!(names(&scene.api).await.unwrap(), ["a", "b"]);
    assert_eq!((rule.hits(), rule.first_hit()), (0, None));

    let before = Instant::now();
    assert_eq!(scene.proxy.reset_watches(), 1);
    assert_eq!(open.next().await, "broken");
    assert_eq!(scene.watch().await.next().await, "refused 403");
    let first_hit = rule.first_hit().unwrap();
    assert!((before..=Instant::now()).contains(&first_hit));
    assert_eq!(scene.watch().await.next().await, "refused 403");

    rule.lift();
    scene.working_watch("c").await;
    assert_eq!((rule.hits(), rule.first_hit()), (2, Some(first_hit)));
    assert_eq!(scene.proxy.count(Requests::watches()), 4);
    assert_eq!(scene.proxy.count(Requests::lists().namespace(&scene.namespace)), 1);
    assert_eq!(scene.proxy.count(Requests::writes()), 0);
}

async fn refusals_are_not_forwarded(scene: Scene) {
    let busy = Fault::TooManyRequests(Duration::from_millis(1500));
    for fault in [Fault::Unauthorized, Fault::InternalError, busy] {
        scene.proxy.inject(Requests::writes().times(1), fault);
    }
    for code in [401, 500, 429] {
        assert_eq!(refusal(create(&scene.api, "a").await).code, code);
    }
    create(&scene.api, "a").await.unwrap();

    scene.proxy.inject(Requests::lists(), busy);
    let response = scene.fresh_client().send(get(&scene.path())).await.unwrap();
    assert_eq!(response.headers()["retry-after"], "2");
}

async fn gone_comes_as_an_event(scene: Scene) {
    scene.proxy.inject(Requests::all(), Fault::Gone);
    let mut events = scene.watch().await;
    assert_eq!(events.next().await, "error event 410");
    assert_eq!(events.next().await, "ended");
    let watch = get(&format!("{}?watch=true", scene.path()));
    assert_eq!(scene.fresh_client().send(watch).await.unwrap().status(), 200);
    assert_eq!(refusal(names(&scene.api).await).reason, "Expired");
}

async fn silence_takes_open_and_new_watches(scene: Scene) {
    let mut open = scene.working_watch("a").await;
    let rule = scene.proxy.inject(Requests::watches(), Fault::Silence);
    let mut new = scene.watch().await;
    create(&scene.api, "b").await.unwrap();
    assert_eq!(rule.hits(), 2);

    rule.lift();
    scene.working_watch("c").await;
    tokio::join!(assert_silent(open.next()), assert_silent(new.next()));
    drop((open, new));
    eventually("the proxy sees its clients hang up", async || {
        equal(scene.proxy.count_open(Requests::all()), 0)
    })
    .await;
}

async fn silence_open_spares_new_watches(scene: Scene) {
    let mut open = scene.working_watch("a").await;
    let spared = scene.proxy.inject(Requests::watches().resource("pods"), Fault::SilenceOpen);
    let rule = scene.proxy.inject(Requests::watches(), Fault::SilenceOpen);
    scene.working_watch("b").await;
    assert_silent(open.next()).await;
    assert_eq!((rule.hits(), spared.hits()), (1, 0));
    scene.proxy.reset_watches();
    assert_eq!(open.next().await, "broken");
}

async fn a_lost_upstream_takes_idle_connections_too(scene: Scene) {
    let mut open = scene.working_watch("a").await;
    let idle = scene.fresh_api();
    names(&idle).await.unwrap();
    scene.proxy.inject(Requests::all(), Fault::LoseUpstream);

    in_time(create(&scene.fresh_api(), "b")).await.unwrap();
    tokio::join!(assert_silent(open.next()), assert_silent(create(&idle, "lost")));
    assert_eq!(names(&scene.direct).await.unwrap(), ["a", "b"]);
}

async fn a_partition_delivers_nothing_later(mut scene: Scene) {
    let mut open = scene.working_watch("a").await;
    let connected = scene.fresh_api();
    names(&connected).await.unwrap();
    let rule = scene.proxy.inject(Requests::all(), Fault::Partition);

    let held = tokio::spawn(async move { create(&connected, "held").await });
    let mut socket = TcpStream::connect(scene.proxy.addr()).await.unwrap();
    // A TLS server would refuse this at once.
    socket.write_all(b"not a handshake\n").await.unwrap();
    eventually("the watch, the create and the connection are struck", async || equal(rule.hits(), 3)).await;
    scene.add("b").await;

    scene.proxy.lift_all();
    if scene.protocol == Protocol::Http2 {
        // The silent watch's connection stays lost, and this client has no other.
        assert_silent(create(&scene.api, "lost")).await;
        scene.api = scene.fresh_api();
    }
    scene.working_watch("c").await;
    tokio::join!(assert_silent(open.next()), assert_silent(held), assert_silent(socket.read_u8()));
    assert_eq!(names(&scene.direct).await.unwrap(), ["a", "b", "c"]);
}

async fn one_request_stalls(scene: Scene) {
    let rule = scene.proxy.inject(Requests::verb("create").times(1), Fault::Stall);
    let api = scene.api.clone();
    let stalled = tokio::spawn(async move { create(&api, "stalled").await });
    eventually("the create is struck", async || rule.hits() == 1).await;
    in_time(create(&scene.api, "next")).await.unwrap();
    assert_silent(stalled).await;
    assert_eq!(names(&scene.direct).await.unwrap(), ["next"]);
}

async fn a_list_stalls_mid_body(scene: Scene) {
    scene.add("a").await;
    scene.proxy.inject(Requests::lists(), Fault::StallMidBody);
    let mut response = scene.fresh_client().send(get(&scene.path())).await.unwrap();
    assert_eq!(response.status(), 200);
    let start = in_time(response.body_mut().frame()).await.unwrap().unwrap().into_data().unwrap();
    assert!(start.starts_with(br#"{"kind":"ConfigMapList""#));
    assert!(serde_json::from_slice::<serde_json::Value>(&start).unwrap_err().is_eof());
    assert_silent(response.body_mut().frame()).await;
}

async fn watches_end_at_once(scene: Scene) {
    let mut open = scene.working_watch("a").await;
    let rule = scene.proxy.inject(Requests::all(), Fault::EndWatch);
    assert_eq!(open.next().await, "ended");
    assert_eq!(scene.watch().await.next().await, "ended");
    assert_eq!(names(&scene.api).await.unwrap(), ["a"]);
    assert_eq!(rule.hits(), 2);
}

async fn single_events_are_dropped(scene: Scene) {
    let mut open = scene.working_watch("a").await;
    let rule = scene.proxy.inject(Requests::watches().times(2), Fault::DropEvents);
    // Far larger than one chunk of the stream.
    let mut large = scene.direct.get("a").await.unwrap();
    large.data = Some([("text".to_owned(), "line\n".repeat(100_000))].into());
    scene.direct.replace("a", &Default::default(), &large).await.unwrap();
    scene.direct.delete("a", &DeleteParams::default()).await.unwrap();
    scene.add("b").await;
    assert_eq!(open.next().await, "added b");
    assert_eq!(rule.hits(), 2);

    // What makes this fault hard to notice: the window still brings its bookmark and ends cleanly.
    scene.proxy.inject(Requests::watches(), Fault::DropEvents);
    let version = large.metadata.resource_version.unwrap();
    let query = format!("watch=true&allowWatchBookmarks=true&timeoutSeconds=4&resourceVersion={version}");
    let client = scene.fresh_client();
    let mut serial = 0;
    eventually("a window with a bookmark and nothing else", async || {
        let response = client.send(get(&format!("{}?{query}", scene.path()))).await.unwrap();
        serial += 1;
        scene.add(&format!("unseen-{serial}")).await;
        let window = response.into_body().collect_bytes().await.unwrap();
        let window = String::from_utf8_lossy(&window);
        assert!(window.lines().all(|event| event.starts_with(r#"{"type":"BOOKMARK""#)), "{window:.200}");
        !window.is_empty()
    })
    .await;
}

async fn a_create_lands_although_its_connection_is_reset(scene: Scene) {
    scene.proxy.inject(Requests::verb("create").times(1), Fault::ResetAfterForward);
    let error = in_time(create(&scene.api, "a")).await.unwrap_err();
    // An HTTP/2 client tells its streams only that the socket failed.
    let cause = if scene.protocol == Protocol::Http1 { "ConnectionReset" } else { "hyper::Error(Io" };
    assert!(format!("{error:?}").contains(cause), "{error:?}");
    assert_eq!(refusal(create(&scene.api, "a").await).reason, "AlreadyExists");
}

async fn a_share_of_requests_is_throttled(scene: Scene) {
    let mut runs = Vec::new();
    for _ in 0..2 {
        let rule = scene.proxy.inject(Requests::lists().percent(30), Fault::TooManyRequests(Duration::ZERO));
        // What the first rule spares falls to this one.
        scene.proxy.inject(Requests::lists(), Fault::NotFound);
        let mut codes = Vec::new();
        for _ in 0..200 {
            codes.push(refusal(names(&scene.api).await).code);
        }
        assert!((45..=75).contains(&rule.hits()), "{}", rule.hits());
        assert_eq!(codes.iter().filter(|code| **code == 429).count() as u64, rule.hits());
        scene.proxy.lift_all();
        runs.push(codes);
    }
    assert_eq!(runs[0], runs[1]);
}

async fn discovery_finds_nothing(scene: Scene) {
    let client = scene.fresh_client();
    let rule = scene.proxy.inject(Requests::discovery().path("/apis/apps/v1"), Fault::NotFound);
    assert_eq!(refusal(client.list_api_group_resources("apps/v1").await).code, 404);
    client.list_api_group_resources("batch/v1").await.unwrap();
    names(&scene.api).await.unwrap();
    assert_eq!((rule.hits(), scene.proxy.count(Requests::discovery())), (1, 2));
}

async fn a_watch_drips_past_its_timeout(scene: Scene) {
    let rule = scene.proxy.inject(Requests::all(), Fault::Drip);
    let watch = get(&format!("{}?watch=true&timeoutSeconds=1", scene.path()));
    let mut body = scene.fresh_client().send(watch).await.unwrap().into_body();
    create(&scene.api, "a").await.unwrap();
    rule.lift();
    let mut received = Vec::new();
    while received.len() < 10 {
        received.extend(in_time(body.frame()).await.unwrap().unwrap().into_data().unwrap());
    }
    assert!(received.iter().all(|byte| *byte == b'\n'), "{received:?}");
    assert_eq!(rule.hits(), 1);
}

async fn a_list_never_ends(scene: Scene) {
    scene.proxy.inject(Requests::all(), Fault::EndlessBody);
    let mut body = scene.fresh_client().send(get(&scene.path())).await.unwrap().into_body();
    let mut received = Vec::new();
    while received.len() < 4 << 20 {
        received.extend_from_slice(&in_time(body.frame()).await.unwrap().unwrap().into_data().unwrap());
    }
    assert!(serde_json::from_slice::<serde_json::Value>(&received).unwrap_err().is_eof());
    scene.working_watch("a").await;
}
