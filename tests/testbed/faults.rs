//! Each fault, as its victim sees it.

use std::time::{Duration, Instant};

use dogwatch::testbed::{ControlPlane, Fault, Requests};
use futures::FutureExt;
use futures::future::{LocalBoxFuture, join_all};
use http_body_util::BodyExt;
use kube::api::DeleteParams;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::common::{equal, eventually, start_plane};
use crate::delays;
use crate::fixture::{Fixture, Protocol, assert_silent, create, get, in_time, names, refusal};

#[tokio::test]
async fn every_fault_does_what_it_says() {
    let plane = start_plane().await;
    tokio::join!(every_fault(&plane, Protocol::Http1), every_fault(&plane, Protocol::Http2));
}

type Case = fn(Fixture) -> LocalBoxFuture<'static, ()>;

async fn every_fault(plane: &ControlPlane, protocol: Protocol) {
    let cases: [(&str, Case); _] = [
        ("forbidden", |fixture| forbidden_spares_open_watches(fixture).boxed_local()),
        ("refusals", |fixture| refusals_are_not_forwarded(fixture).boxed_local()),
        ("gone", |fixture| gone_comes_as_an_event(fixture).boxed_local()),
        ("silence", |fixture| silence_takes_open_and_new_watches(fixture).boxed_local()),
        ("silence-open", |fixture| silence_open_spares_new_watches(fixture).boxed_local()),
        ("lost", |fixture| a_lost_upstream_takes_idle_connections_too(fixture).boxed_local()),
        ("partition", |fixture| a_partition_delivers_nothing_later(fixture).boxed_local()),
        ("stall", |fixture| one_request_stalls(fixture).boxed_local()),
        ("mid-body", |fixture| a_list_stalls_mid_body(fixture).boxed_local()),
        ("end", |fixture| watches_end_at_once(fixture).boxed_local()),
        ("drop", |fixture| single_events_are_dropped(fixture).boxed_local()),
        ("reset", |fixture| a_create_lands_although_its_connection_is_reset(fixture).boxed_local()),
        ("share", |fixture| a_share_of_requests_is_throttled(fixture).boxed_local()),
        ("discovery", |fixture| discovery_finds_nothing(fixture).boxed_local()),
        ("old", |fixture| a_list_shows_an_earlier_revision(fixture).boxed_local()),
        ("drip", |fixture| a_watch_drips_past_its_timeout(fixture).boxed_local()),
        ("endless", |fixture| a_list_never_ends(fixture).boxed_local()),
        ("latency", |fixture| delays::latency_delays_every_part_of_a_response(fixture).boxed_local()),
        ("overlap", |fixture| delays::latency_does_not_add_up_or_outlast_its_rule(fixture).boxed_local()),
        ("slow", |fixture| delays::a_slow_request_lands_late_or_never(fixture).boxed_local()),
    ];
    join_all(
        cases.into_iter().map(async |(name, case)| case(Fixture::over(protocol, plane, name).await).await),
    )
    .await;
}

async fn forbidden_spares_open_watches(fixture: Fixture) {
    let mut open = fixture.working_watch("a").await;
    let rule = fixture.proxy.inject(Requests::watches().resource("configmaps"), Fault::Forbidden);
    fixture.add("b").await;
    assert_eq!(open.next().await, "added b");
    assert_eq!(names(&fixture.api).await.unwrap(), ["a", "b"]);
    assert_eq!((rule.hits(), rule.first_hit()), (0, None));

    let before = Instant::now();
    assert_eq!(fixture.proxy.reset_watches(), 1);
    assert_eq!(open.next().await, "broken");
    assert_eq!(fixture.watch().await.next().await, "refused 403");
    let first_hit = rule.first_hit().unwrap();
    assert!((before..=Instant::now()).contains(&first_hit));
    assert_eq!(fixture.watch().await.next().await, "refused 403");

    rule.lift();
    fixture.working_watch("c").await;
    assert_eq!((rule.hits(), rule.first_hit()), (2, Some(first_hit)));
    assert_eq!(fixture.proxy.count(Requests::watches()), 4);
    assert_eq!(fixture.proxy.count(Requests::lists().namespace(&fixture.namespace)), 1);
    assert_eq!(fixture.proxy.count(Requests::writes()), 0);
}

async fn refusals_are_not_forwarded(fixture: Fixture) {
    let busy = Fault::TooManyRequests(Duration::from_millis(1500));
    for fault in [Fault::Unauthorized, Fault::InternalError, Fault::Unavailable, busy] {
        fixture.proxy.inject(Requests::writes().times(1), fault);
    }
    for code in [401, 500, 503, 429] {
        assert_eq!(refusal(create(&fixture.api, "a").await).code, code);
    }
    create(&fixture.api, "a").await.unwrap();

    fixture.proxy.inject(Requests::lists(), busy);
    let response = fixture.fresh_client().send(get(&fixture.path())).await.unwrap();
    assert_eq!(response.headers()["retry-after"], "2");
}

async fn gone_comes_as_an_event(fixture: Fixture) {
    fixture.proxy.inject(Requests::all(), Fault::Gone);
    let mut events = fixture.watch().await;
    assert_eq!(events.next().await, "error event 410");
    assert_eq!(events.next().await, "ended");
    let watch = get(&format!("{}?watch=true", fixture.path()));
    assert_eq!(fixture.fresh_client().send(watch).await.unwrap().status(), 200);
    assert_eq!(refusal(names(&fixture.api).await).reason, "Expired");
}

async fn silence_takes_open_and_new_watches(fixture: Fixture) {
    let mut open = fixture.working_watch("a").await;
    let rule = fixture.proxy.inject(Requests::watches(), Fault::Silence);
    let mut new = fixture.watch().await;
    create(&fixture.api, "b").await.unwrap();
    assert_eq!(rule.hits(), 2);

    rule.lift();
    fixture.working_watch("c").await;
    tokio::join!(assert_silent(open.next()), assert_silent(new.next()));
    drop((open, new));
    eventually("the proxy sees its clients hang up", async || {
        equal(fixture.proxy.count_open(Requests::all()), 0)
    })
    .await;
}

async fn silence_open_spares_new_watches(fixture: Fixture) {
    let mut open = fixture.working_watch("a").await;
    let spared = fixture.proxy.inject(Requests::watches().resource("pods"), Fault::SilenceOpen);
    let rule = fixture.proxy.inject(Requests::watches(), Fault::SilenceOpen);
    fixture.working_watch("b").await;
    assert_silent(open.next()).await;
    assert_eq!((rule.hits(), spared.hits()), (1, 0));
    fixture.proxy.reset_watches();
    assert_eq!(open.next().await, "broken");
}

async fn a_lost_upstream_takes_idle_connections_too(fixture: Fixture) {
    let mut open = fixture.working_watch("a").await;
    let idle = fixture.fresh_api();
    names(&idle).await.unwrap();
    fixture.proxy.inject(Requests::all(), Fault::LoseUpstream);

    in_time(create(&fixture.fresh_api(), "b")).await.unwrap();
    tokio::join!(assert_silent(open.next()), assert_silent(create(&idle, "lost")));
    assert_eq!(names(&fixture.direct).await.unwrap(), ["a", "b"]);
}

async fn a_partition_delivers_nothing_later(mut fixture: Fixture) {
    let mut open = fixture.working_watch("a").await;
    let connected = fixture.fresh_api();
    names(&connected).await.unwrap();
    let rule = fixture.proxy.inject(Requests::all(), Fault::Partition);

    let held = tokio::spawn(async move { create(&connected, "held").await });
    let mut socket = TcpStream::connect(fixture.proxy.addr()).await.unwrap();
    // A TLS server would refuse this at once.
    socket.write_all(b"not a handshake\n").await.unwrap();
    eventually("the watch, the create and the connection are struck", async || equal(rule.hits(), 3)).await;
    fixture.add("b").await;

    fixture.proxy.lift_all();
    if fixture.protocol == Protocol::Http2 {
        // The silent watch's connection stays lost, and this client has no other.
        assert_silent(create(&fixture.api, "lost")).await;
        fixture.api = fixture.fresh_api();
    }
    fixture.working_watch("c").await;
    tokio::join!(assert_silent(open.next()), assert_silent(held), assert_silent(socket.read_u8()));
    assert_eq!(names(&fixture.direct).await.unwrap(), ["a", "b", "c"]);
}

async fn one_request_stalls(fixture: Fixture) {
    let rule = fixture.proxy.inject(Requests::verb("create").times(1), Fault::Stall);
    let api = fixture.api.clone();
    let stalled = tokio::spawn(async move { create(&api, "stalled").await });
    eventually("the create is struck", async || rule.hits() == 1).await;
    in_time(create(&fixture.api, "next")).await.unwrap();
    assert_silent(stalled).await;
    assert_eq!(names(&fixture.direct).await.unwrap(), ["next"]);
}

async fn a_list_stalls_mid_body(fixture: Fixture) {
    fixture.add("a").await;
    fixture.proxy.inject(Requests::lists(), Fault::StallMidBody);
    let mut response = fixture.fresh_client().send(get(&fixture.path())).await.unwrap();
    assert_eq!(response.status(), 200);
    let start = in_time(response.body_mut().frame()).await.unwrap().unwrap().into_data().unwrap();
    assert!(start.starts_with(br#"{"kind":"ConfigMapList""#));
    assert!(serde_json::from_slice::<serde_json::Value>(&start).unwrap_err().is_eof());
    assert_silent(response.body_mut().frame()).await;
}

async fn watches_end_at_once(fixture: Fixture) {
    let mut open = fixture.working_watch("a").await;
    let rule = fixture.proxy.inject(Requests::all(), Fault::EndWatch);
    assert_eq!(open.next().await, "ended");
    assert_eq!(fixture.watch().await.next().await, "ended");
    assert_eq!(names(&fixture.api).await.unwrap(), ["a"]);
    assert_eq!(rule.hits(), 2);
}

async fn single_events_are_dropped(fixture: Fixture) {
    let mut open = fixture.working_watch("a").await;
    let rule = fixture.proxy.inject(Requests::watches().times(2), Fault::DropEvents);
    // Far larger than one chunk of the stream.
    let mut large = fixture.direct.get("a").await.unwrap();
    large.data = Some([("text".to_owned(), "line\n".repeat(100_000))].into());
    fixture.direct.replace("a", &Default::default(), &large).await.unwrap();
    fixture.direct.delete("a", &DeleteParams::default()).await.unwrap();
    fixture.add("b").await;
    assert_eq!(open.next().await, "added b");
    assert_eq!(rule.hits(), 2);

    // What makes this fault hard to notice: the window still brings its bookmark and ends cleanly.
    fixture.proxy.inject(Requests::watches(), Fault::DropEvents);
    let version = large.metadata.resource_version.unwrap();
    let query = format!("watch=true&allowWatchBookmarks=true&timeoutSeconds=4&resourceVersion={version}");
    let client = fixture.fresh_client();
    let mut serial = 0;
    eventually("a window with a bookmark and nothing else", async || {
        let response = client.send(get(&format!("{}?{query}", fixture.path()))).await.unwrap();
        serial += 1;
        fixture.add(&format!("unseen-{serial}")).await;
        let window = response.into_body().collect_bytes().await.unwrap();
        let window = String::from_utf8_lossy(&window);
        assert!(window.lines().all(|event| event.starts_with(r#"{"type":"BOOKMARK""#)), "{window:.200}");
        !window.is_empty()
    })
    .await;
}

async fn a_create_lands_although_its_connection_is_reset(fixture: Fixture) {
    fixture.proxy.inject(Requests::verb("create").times(1), Fault::ResetAfterForward);
    let error = in_time(create(&fixture.api, "a")).await.unwrap_err();
    // An HTTP/2 client tells its streams only that the socket failed.
    let cause = if fixture.protocol == Protocol::Http1 { "ConnectionReset" } else { "hyper::Error(Io" };
    assert!(format!("{error:?}").contains(cause), "{error:?}");
    assert_eq!(refusal(create(&fixture.api, "a").await).reason, "AlreadyExists");
}

async fn a_share_of_requests_is_throttled(fixture: Fixture) {
    let mut runs = Vec::new();
    for _ in 0..2 {
        let rule =
            fixture.proxy.inject(Requests::lists().percent(30), Fault::TooManyRequests(Duration::ZERO));
        // What the first rule spares falls to this one.
        fixture.proxy.inject(Requests::lists(), Fault::NotFound);
        let mut codes = Vec::new();
        for _ in 0..200 {
            codes.push(refusal(names(&fixture.api).await).code);
        }
        assert!((45..=75).contains(&rule.hits()), "{}", rule.hits());
        assert_eq!(codes.iter().filter(|code| **code == 429).count() as u64, rule.hits());
        fixture.proxy.lift_all();
        runs.push(codes);
    }
    assert_eq!(runs[0], runs[1]);
}

async fn a_list_shows_an_earlier_revision(fixture: Fixture) {
    fixture.add("a").await;
    fixture.proxy.inject(Requests::lists().times(1), Fault::OldRevision(1_000_000));
    assert_eq!(names(&fixture.api).await.unwrap(), [""; 0]);
    assert_eq!(names(&fixture.api).await.unwrap(), ["a"]);
}

async fn discovery_finds_nothing(fixture: Fixture) {
    let client = fixture.fresh_client();
    let rule = fixture.proxy.inject(Requests::discovery().path("/apis/apps/v1"), Fault::NotFound);
    assert_eq!(refusal(client.list_api_group_resources("apps/v1").await).code, 404);
    client.list_api_group_resources("batch/v1").await.unwrap();
    names(&fixture.api).await.unwrap();
    assert_eq!((rule.hits(), fixture.proxy.count(Requests::discovery())), (1, 2));
}

async fn a_watch_drips_past_its_timeout(fixture: Fixture) {
    let rule = fixture.proxy.inject(Requests::all(), Fault::Drip);
    let watch = get(&format!("{}?watch=true&timeoutSeconds=1", fixture.path()));
    let mut body = fixture.fresh_client().send(watch).await.unwrap().into_body();
    create(&fixture.api, "a").await.unwrap();
    rule.lift();
    let mut received = Vec::new();
    while received.len() < 10 {
        received.extend(in_time(body.frame()).await.unwrap().unwrap().into_data().unwrap());
    }
    assert!(received.iter().all(|byte| *byte == b'\n'), "{received:?}");
    assert_eq!(rule.hits(), 1);
}

async fn a_list_never_ends(fixture: Fixture) {
    fixture.proxy.inject(Requests::all(), Fault::EndlessBody);
    let mut body = fixture.fresh_client().send(get(&fixture.path())).await.unwrap().into_body();
    let mut received = Vec::new();
    while received.len() < 4 << 20 {
        received.extend_from_slice(&in_time(body.frame()).await.unwrap().unwrap().into_data().unwrap());
    }
    assert!(serde_json::from_slice::<serde_json::Value>(&received).unwrap_err().is_eof());
    fixture.working_watch("a").await;
}
