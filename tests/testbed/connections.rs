//! What becomes of the connections through a proxy, in both protocols.

use std::sync::Arc;
use std::time::Duration;

use dogwatch::testbed::{Fault, Proxy, Requests};
use http::Version;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::Api;
use kube::client::{Body, ConfigExt};
use tokio::net::TcpStream;

use crate::common::{equal, eventually, start_plane};
use crate::fixture::{Fixture, Protocol, assert_silent, get, in_time, names};

#[tokio::test]
async fn connections_behave_as_through_a_load_balancer() {
    let plane = start_plane().await;
    many_streams_share_one_connection(Fixture::over(Protocol::Http2, &plane, "streams").await).await;
    http2_can_be_withheld(Fixture::over(Protocol::Http2, &plane, "withheld").await).await;
    a_cut_connection_loses_its_pings(Fixture::new(&plane, "pings").await).await;

    let scenes = [Fixture::new(&plane, "ends").await, Fixture::over(Protocol::Http2, &plane, "ends").await];
    for fixture in &scenes {
        names(&fixture.api).await.unwrap();
        assert_eq!((fixture.proxy.connections(), fixture.proxy.open_connections()), (1, 1));
    }
    plane.kill_api_server();
    for fixture in &scenes {
        eventually("an idle connection ends with its upstream", async || {
            equal(fixture.proxy.open_connections(), 0)
        })
        .await;
    }
}

async fn many_streams_share_one_connection(fixture: Fixture) {
    for round in ["a", "b"] {
        names(&fixture.api).await.unwrap();
        let mut watches = Vec::new();
        for _ in 0..250 {
            watches.push(fixture.watch().await);
        }
        fixture.add(round).await;
        for mut watch in watches {
            assert_eq!(watch.next().await, format!("added {round}"));
        }
        eventually("all are cancelled", async || equal(fixture.proxy.count_open(Requests::all()), 0)).await;
    }
    assert_eq!(fixture.proxy.connections(), 1);

    let narrow = fixture.user.proxy_builder().max_streams(1).start().unwrap();
    let client = Protocol::Http2.client(narrow.config());
    let _open = client.send(get(&format!("{}?watch=true", fixture.path()))).await.unwrap();
    assert_silent(names(&Api::all(client))).await;
}

async fn http2_can_be_withheld(fixture: Fixture) {
    let http1 = fixture.user.proxy_builder().http1_only().start().unwrap();
    for (proxy, version) in [(&fixture.proxy, Version::HTTP_2), (&http1, Version::HTTP_11)] {
        let response = Protocol::Http2.client(proxy.config()).send(get(&fixture.path())).await.unwrap();
        assert_eq!((response.status().as_u16(), response.version()), (200, version));
    }
    let in_front = Proxy::builder(http1.config()).start().unwrap();
    let client = Protocol::Http2.client(in_front.config());
    let _open = client.send(get(&format!("{}?watch=true", fixture.path()))).await.unwrap();
    in_time(names(&Api::all(client))).await.unwrap();
    assert_eq!(in_front.connections(), 1);
}

/// Returns when a ping has gone unanswered.
async fn ping(proxy: &Proxy, limit: Duration) -> impl Future<Output = ()> + use<> {
    let mut tls = proxy.config().rustls_client_config().unwrap();
    tls.alpn_protocols = vec![b"h2".to_vec()];
    let socket = TcpStream::connect(proxy.addr()).await.unwrap();
    let connector = tokio_rustls::TlsConnector::from(Arc::new(tls));
    let stream = connector.connect("localhost".try_into().unwrap(), socket).await.unwrap();
    let mut client = http2::Builder::new(TokioExecutor::new());
    client.timer(TokioTimer::new()).keep_alive_while_idle(true);
    client.keep_alive_interval(Duration::from_millis(50)).keep_alive_timeout(limit);
    let (sender, connection) = client.handshake::<_, Body>(TokioIo::new(stream)).await.unwrap();
    async move {
        let _ = connection.await;
        drop(sender);
    }
}

async fn a_cut_connection_loses_its_pings(fixture: Fixture) {
    let limit = Duration::from_secs(1);
    for fault in [Fault::Partition, Fault::LoseUpstream] {
        let mut unanswered = Box::pin(ping(&fixture.proxy, limit).await);
        assert_silent(&mut unanswered).await;
        let rule = fixture.proxy.inject(Requests::all(), fault);
        in_time(unanswered).await;
        rule.lift();
    }
}
