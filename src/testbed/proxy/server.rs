//! Serves a client's connection.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;

use futures::FutureExt;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::relay::Relay;
use super::socket::Severable;
use crate::client::head::{LARGEST_HEAD, MOST_HEADERS};

pub(super) async fn serve(socket: TcpStream, tls: TlsAcceptor, relay: Arc<Relay>) {
    let _ = serve_connection(socket, tls, relay.clone()).await;
    relay.rules.disconnect();
}

async fn serve_connection(mut socket: TcpStream, tls: TlsAcceptor, relay: Arc<Relay>) -> io::Result<()> {
    let Some(connection) = relay.rules.connect() else {
        return tokio::io::copy(&mut socket, &mut tokio::io::sink()).await.map(drop);
    };
    // hyper takes the socket for good, and a reset needs a handle on it.
    let socket = socket.into_std()?;
    let handle = socket.try_clone()?;
    let stream = tls.accept(TcpStream::from_std(socket)?).await?;
    let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    let stream =
        TokioIo::new(Severable { stream, rules: relay.rules.clone(), connection: connection.clone() });
    let link = relay.upstream.link(is_http2);

    let service = service_fn(|request| {
        let (relay, connection, link) = (relay.clone(), connection.clone(), link.clone());
        async move { relay.answer(request, &connection, &link).await.map_err(io::Error::other) }.boxed()
    });
    let upstream_ended = async {
        link.ended().await;
        if relay.rules.loses(&connection) {
            std::future::pending().await
        }
    };
    let served = async {
        if is_http2 {
            let mut server = http2::Builder::new(TokioExecutor::new());
            // A replica may cancel all its watches at once. By default h2 takes so many resets for an attack,
            // and closes the connection.
            server.max_concurrent_streams(relay.max_streams).max_pending_accept_reset_streams(usize::MAX);
            server.max_header_list_size(LARGEST_HEAD as u32);
            let served = server.serve_connection(stream, service);
            drain_after(upstream_ended, served, |served| served.graceful_shutdown()).await
        } else {
            let mut server = http1::Builder::new();
            server.max_headers(MOST_HEADERS).max_buf_size(LARGEST_HEAD);
            let served = server.serve_connection(stream, service).with_upgrades();
            drain_after(upstream_ended, served, |served| served.graceful_shutdown()).await
        }
    };
    tokio::select! {
        biased;
        () = connection.reset.cancelled() => TcpStream::from_std(handle)?.set_zero_linger(),
        served = served => served.map_err(io::Error::other),
    }
}

/// After `event` the connection takes no new request, but delivers the responses that are on their way.
async fn drain_after<C: Future>(
    event: impl Future,
    connection: C,
    drain: impl FnOnce(Pin<&mut C>),
) -> C::Output {
    let mut connection = pin!(connection);
    tokio::select! {
        output = &mut connection => return output,
        _ = event => drain(connection.as_mut()),
    }
    connection.await
}
