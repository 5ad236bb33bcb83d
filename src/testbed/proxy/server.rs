//! Accepts the clients' connections.

use std::{
    io,
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use futures::FutureExt;
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::{relay::Relay, socket::Severable};
use crate::testbed::{
    error::{Context, Result},
    kubeconfig::Endpoint,
};

pub(super) fn acceptor(endpoint: &Endpoint, http2: bool) -> Result<TlsAcceptor> {
    let key = PrivatePkcs8KeyDer::from(endpoint.tls.signing_key.serialize_der());
    #[allow(deprecated, reason = "ring is the provider that kube is built with")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|config| {
            config.with_no_client_auth().with_single_cert(vec![endpoint.tls.cert.der().clone()], key.into())
        })
        .map(|mut config| {
            config.alpn_protocols.extend(http2.then(|| b"h2".to_vec()));
            config.alpn_protocols.push(b"http/1.1".to_vec());
            TlsAcceptor::from(Arc::new(config))
        })
        .cannot("set up TLS")
}

pub(super) async fn serve(listener: TcpListener, tls: TlsAcceptor, relay: Arc<Relay>) {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => {
                let rules = relay.rules.clone();
                tokio::task::spawn_local(
                    serve_connection(socket, tls.clone(), relay.clone()).map(move |_| rules.disconnect()),
                );
            }
            Err(error) => {
                tracing::warn!(%error, "the fault proxy cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn serve_connection(mut socket: TcpStream, tls: TlsAcceptor, relay: Arc<Relay>) -> io::Result<()> {
    let Some(connection) = relay.rules.connect() else {
        return tokio::io::copy(&mut socket, &mut tokio::io::sink()).await.map(drop);
    };
    socket.set_nodelay(true)?;
    // hyper takes the socket for good, and a reset needs a handle on it.
    let socket = socket.into_std()?;
    let handle = socket.try_clone()?;
    let stream = tls.accept(TcpStream::from_std(socket)?).await?;
    let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    let stream = TokioIo::new(Severable::new(stream, relay.rules.clone(), connection.clone()));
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
            // A client that cancels all its watches at once is no attacker.
            server.max_concurrent_streams(relay.max_streams).max_pending_accept_reset_streams(usize::MAX);
            let served = server.serve_connection(stream, service);
            drain_after(upstream_ended, served, |served| served.graceful_shutdown()).await
        } else {
            let served = http1::Builder::new().serve_connection(stream, service).with_upgrades();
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
