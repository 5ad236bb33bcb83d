//! Connections to the API server: TCP, a proxy if there is one, and TLS.

use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use http::Uri;
use hyper_rustls::{
    DefaultServerNameResolver, FixedServerNameResolver, HttpsConnector, MaybeHttpsStream, ResolveServerName,
};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::GaiResolver;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Service, ServiceExt, service_fn};

use super::credentials::{Credentials, Distrust};
use super::{proxy, root_cause};
use crate::Error;
use crate::runtime::threads::Threads;

const MOST_LOOK_UPS: usize = 64;

type Tcp = BoxCloneSyncService<Uri, TokioIo<TcpStream>, BoxError>;
/// Bytes to and from the API server. They are in TLS of their own on the way to an `https://` proxy.
type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;
type Route = BoxCloneSyncService<Uri, Stream, BoxError>;
pub(super) type Connector = BoxCloneSyncService<Uri, MaybeHttpsStream<Stream>, BoxError>;

/// `protocols` are offered by ALPN, the preferred one first. With none the server speaks HTTP/1.1.
pub(super) fn connector(
    config: &kube::Config,
    credentials: &Arc<Credentials>,
    protocols: &'static [&'static str],
) -> Result<Connector, Error> {
    let (proxy, tcp) = (proxy::choose(config)?, tcp(config)?);
    let (names, credentials) = (server_names(config)?, Arc::clone(credentials));
    // Put together for each connection, because the certificates may have been loaded again.
    Ok(Connector::new(service_fn(move |server| {
        let route = match &proxy {
            None => Route::new(tcp.clone().map_response(Stream::Http)),
            Some(proxy) => through(proxy, tcp.clone(), credentials.tls()),
        };
        let mut tls = ClientConfig::clone(&credentials.tls());
        tls.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        let credentials = Arc::clone(&credentials);
        HttpsConnector::new(route, tls, false, Arc::clone(&names)).oneshot(server).inspect_err(move |error| {
            if is_bad_certificate(&**error) {
                credentials.note_distrust(Distrust::OfServer);
            }
        })
    })))
}

/// rustls's error comes wrapped in I/O errors, whose `source` skips what they wrap.
fn is_bad_certificate(error: &(dyn std::error::Error + 'static)) -> bool {
    match error.downcast_ref().and_then(std::io::Error::get_ref) {
        Some(wrapped) => is_bad_certificate(wrapped),
        None => matches!(error.downcast_ref(), Some(rustls::Error::InvalidCertificate(_))),
    }
}

fn tcp(config: &kube::Config) -> Result<Tcp, Error> {
    let threads = Arc::new(Threads::new("look-ups", MOST_LOOK_UPS)?);
    let mut tcp = HttpConnector::new_with_resolver(service_fn(move |name| {
        let _on_own_threads = threads.pool.enter();
        GaiResolver::new().call(name)
    }));
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(Duration::from_secs(15)));
    tcp.set_connect_timeout(config.connect_timeout);
    // Closing resets the socket. A request still in its buffer is then dropped, where an orderly
    // close would deliver it whenever a partition heals, long after the Lease has passed on.
    let tcp = tcp.map_response(|stream: TokioIo<TcpStream>| {
        let _ = stream.inner().set_zero_linger();
        stream
    });
    Ok(Tcp::new(tcp.map_err(BoxError::from)))
}

fn through(proxy: &Intercept, tcp: Tcp, tls: Arc<ClientConfig>) -> Route {
    let address = proxy.uri().clone();
    let name = address.authority().map(ToString::to_string).unwrap_or_default();
    // Messages show only the last cause of an error, so the proxy is named in an error that has no cause.
    let blame = move |error: BoxError| BoxError::from(format!("the proxy {name}: {}", root_cause(&*error)));
    if matches!(address.scheme_str(), Some("http" | "https")) {
        let mut tunnel = Tunnel::new(address, HttpsConnector::from((tcp, tls)));
        if let Some(header) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(header.clone());
        }
        return Route::new(tunnel.map_err(BoxError::from).map_err(blame));
    }
    let with_port =
        format!("socks5://{}:{}", address.host().unwrap_or_default(), address.port_u16().unwrap_or(1080));
    let tcp = tcp.map_err(std::io::Error::other);
    let mut socks = SocksV5::new(with_port.parse().unwrap_or(address), tcp);
    if let Some((user, password)) = proxy.raw_auth() {
        socks = socks.with_auth(user.into(), password.into());
    }
    Route::new(socks.map_response(Stream::Http).map_err(BoxError::from).map_err(blame))
}

fn server_names(config: &kube::Config) -> Result<Arc<dyn ResolveServerName + Send + Sync>, Error> {
    let Some(name) = &config.tls_server_name else {
        return Ok(Arc::new(DefaultServerNameResolver::default()));
    };
    let name = ServerName::try_from(name.clone()).map_err(|_| Error::Setting {
        setting: "TLS server name",
        problem: format!("{name:?} is neither a DNS name nor an IP address"),
    })?;
    Ok(Arc::new(FixedServerNameResolver::new(name)))
}
