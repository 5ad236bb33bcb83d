//! Watches and logs over WebSocket, as Java's fabric8 asks for them. A watch is served from the same chain of
//! plain ones as any other, and only its way to the operator differs: one message for each event.

use axum::body::Body;
use bytes::Bytes;
use futures::{SinkExt, Stream, StreamExt, stream};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

use super::forward::{read_deadline, splice};
use super::request::Asked;
use crate::protocol::secs;
use crate::wrap::encoding::Encoding;
use crate::wrap::instance::Instance;
use crate::wrap::refusal::Refusal;
use crate::wrap::shared::Shared;

/// A watch's client has nothing to send but pings and a close. The library's default buffers are of 128 KiB
/// each, which would add up over thousands of watches.
const BUFFER: usize = 4 << 10;

/// The client's half of an opening handshake.
pub(super) struct Handshake {
    upgrade: OnUpgrade,
    answer: HeaderMap,
}

impl Handshake {
    /// `None` if the request is a plain one.
    pub(super) fn of(asked: &Asked) -> Result<Option<Self>, Refusal> {
        let Asked { request, .. } = asked;
        if !asked.wants_websocket() {
            return Ok(None);
        }
        let key = request.headers().get(header::SEC_WEBSOCKET_KEY);
        let proof = key.and_then(|key| HeaderValue::try_from(derive_accept_key(key.as_bytes())).ok());
        let (Some(proof), Some(upgrade)) = (proof, request.extensions().get::<OnUpgrade>().cloned()) else {
            let problem = "a WebSocket needs HTTP/1.1 and the header Sec-WebSocket-Key";
            return Err(Refusal::new(StatusCode::BAD_REQUEST, problem));
        };
        let mut answer = HeaderMap::new();
        answer.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        answer.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
        answer.insert(header::SEC_WEBSOCKET_ACCEPT, proof);
        // A client that names subprotocols hangs up unless one is chosen. One that carries a token is no real choice.
        let mut offered = asked.header(header::SEC_WEBSOCKET_PROTOCOL).split(',').map(str::trim);
        let chosen = offered.find(|it| !it.is_empty() && !it.starts_with("base64url.bearer."));
        answer.extend(
            chosen.and_then(|it| Some((header::SEC_WEBSOCKET_PROTOCOL, it.parse::<HeaderValue>().ok()?))),
        );
        Ok(Some(Self { upgrade, answer }))
    }

    /// Agrees to the upgrade, and sends the events of `chunks` until they end or the client hangs up.
    pub(super) fn accept(
        self,
        encoding: Encoding,
        chunks: impl Stream<Item = Vec<u8>> + Send + 'static,
    ) -> Response<Body> {
        let message = move |event: &[u8]| match encoding {
            Encoding::Json => Message::text(String::from_utf8_lossy(event).into_owned()),
            Encoding::Protobuf => Message::binary(event.to_vec()),
        };
        let messages = chunks
            .flat_map(move |chunk| stream::iter(encoding.events_in(&chunk).map(message).collect::<Vec<_>>()));
        tokio::spawn(send(self.upgrade, messages));
        let mut answer = Response::new(Body::empty());
        (*answer.status_mut(), *answer.headers_mut()) = (StatusCode::SWITCHING_PROTOCOLS, self.answer);
        answer
    }
}

async fn send(upgrade: OnUpgrade, messages: impl Stream<Item = Message>) {
    let Ok(connection) = upgrade.await else { return };
    let config = WebSocketConfig::default()
        .read_buffer_size(BUFFER)
        .write_buffer_size(BUFFER)
        .max_frame_size(Some(BUFFER))
        .max_message_size(Some(BUFFER));
    let socket = WebSocketStream::from_raw_socket(TokioIo::new(connection), Role::Server, Some(config)).await;
    let (mut sink, mut incoming) = socket.split();
    // The library answers a ping or a close only while the socket is being read.
    let mut hung_up = std::pin::pin!(async { while let Some(Ok(_)) = incoming.next().await {} });
    let sent = async {
        sink.send_all(&mut std::pin::pin!(messages.map(Ok::<_, Error>))).await?;
        sink.send(Message::Close(Some(CloseFrame { code: CloseCode::Normal, reason: "".into() }))).await
    };
    tokio::select! {
        () = &mut hung_up => {}
        // Closing a socket that has unread bytes resets it, and the client could lose the last events. So its
        // answer to the close is awaited.
        _ = sent => drop(tokio::time::timeout(secs(5), hung_up).await),
    }
}

/// Passes on a read that lasts, and that may ask for an upgrade. Unlike an exec it changes nothing, so it needs no
/// tenure.
pub(super) async fn pass_through(
    shared: &Shared,
    instance: &Instance,
    mut request: Request<Bytes>,
) -> Result<Response<Body>, Refusal> {
    let near = hyper::upgrade::on(&mut request);
    let tunnel =
        shared.replica.transport.tunnel(request, read_deadline(shared), |bytes| _ = tokio::spawn(bytes));
    Ok(splice(instance, near, tunnel.await?))
}
