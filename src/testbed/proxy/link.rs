//! The connection to the API server that belongs to one client connection.

use std::error::Error;
use std::sync::Arc;

use http::{Request, Response, Uri, Version, header};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tower::{BoxError, ServiceExt};

use super::upload::Upload;
use crate::client::head;

pub(super) type Connector = hyper_rustls::HttpsConnector<HttpConnector>;

/// A stream that a client does not read uses up part of its connection's HTTP/2 window. This window is so
/// wide that the connection's other streams never wait for that.
const CONNECTION_WINDOW: u32 = 1 << 30;

enum Sender {
    Http1(http1::SendRequest<Upload>),
    Http2(http2::SendRequest<Upload>),
}

/// The API server is dialled only when a request must be forwarded, so the proxy can answer with a fault
/// while the server is down.
pub(super) struct Link {
    connector: Connector,
    client_has_http2: bool,
    sender: tokio::sync::Mutex<Option<Sender>>,
    /// Cancelled once the proxy itself has given up the present HTTP/1.1 connection. The end of that
    /// connection is then not passed on to the client as the API server hanging up.
    abandoned: Mutex<CancellationToken>,
    ended: CancellationToken,
}

impl Link {
    pub(super) fn new(connector: Connector, client_has_http2: bool) -> Self {
        let (sender, abandoned, ended) = Default::default();
        Self { connector, client_has_http2, sender, abandoned, ended }
    }

    /// Returns when the API server has closed the connection.
    pub(super) async fn ended(&self) {
        self.ended.cancelled().await;
    }

    /// HTTP/1.1 can cancel a request only by hanging up. That must not end the client's connection,
    /// whose next request dials again.
    pub(super) fn abandon_request(&self) {
        self.abandoned.lock().cancel();
    }

    pub(super) async fn send(
        self: Arc<Self>,
        mut request: Request<Upload>,
    ) -> Result<Response<Incoming>, BoxError> {
        let mut kept = self.sender.lock().await;
        let sender = match kept.take() {
            Some(Sender::Http1(_)) if self.abandoned.lock().is_cancelled() => None,
            usable => usable,
        };
        let sender = match sender {
            Some(sender) => sender,
            None => self.dial(request.uri().clone()).await?,
        };
        match sender {
            Sender::Http2(mut sender) => {
                *kept = Some(Sender::Http2(sender.clone()));
                drop(kept);
                Ok(sender.send_request(request).await?)
            }
            Sender::Http1(mut sender) => {
                to_http1(&mut request)?;
                let upgrades = request.headers().contains_key(header::UPGRADE);
                sender.ready().await?;
                let response = sender.send_request(request);
                *kept = Some(Sender::Http1(sender));
                // An upgrade takes the connection for itself, and so does a stream of a client whose
                // HTTP/2 the API server does not speak.
                if upgrades || self.client_has_http2 {
                    self.abandon_request();
                }
                drop(kept);
                Ok(response.await?)
            }
        }
    }

    async fn dial(&self, uri: Uri) -> Result<Sender, BoxError> {
        let stream = self.connector.clone().oneshot(uri).await?;
        let ended = self.ended.clone();
        if stream.connected().is_negotiated_h2() {
            let mut client = head::http2();
            client.initial_connection_window_size(CONNECTION_WINDOW).max_local_error_reset_streams(None);
            let (sender, connection) = client.handshake(stream).await?;
            tokio::spawn(async move {
                let _ = connection.await;
                ended.cancel();
            });
            return Ok(Sender::Http2(sender));
        }
        let (sender, connection) = head::http1().handshake(stream).await?;
        let abandoned = CancellationToken::new();
        *self.abandoned.lock() = abandoned.clone();
        tokio::spawn(async move {
            let _ = connection.with_upgrades().await;
            if !abandoned.is_cancelled() {
                ended.cancel();
            }
        });
        Ok(Sender::Http1(sender))
    }
}

/// Moves the host from the URL to its header.
fn to_http1<B>(request: &mut Request<B>) -> Result<(), BoxError> {
    let url = std::mem::take(request.uri_mut()).into_parts();
    if let Some(host) = url.authority {
        request.headers_mut().insert(header::HOST, host.as_str().parse()?);
    }
    *request.uri_mut() = url.path_and_query.map(Uri::from).unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;
    Ok(())
}

/// Whether one HTTP/2 stream has failed, and its connection goes on.
pub(super) fn is_stream_reset(error: &(dyn Error + 'static)) -> bool {
    std::iter::successors(Some(error), |&error| error.source())
        .any(|cause| cause.downcast_ref::<h2::Error>().is_some_and(h2::Error::is_reset))
}
