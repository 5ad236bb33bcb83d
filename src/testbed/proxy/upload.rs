//! The body of a request, on its way to the API server.

use std::sync::Arc;

use bytes::Bytes;
use futures::stream;
use http::{Request, StatusCode, Version, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use super::rules::Exchange;

/// Above the API server's own limit, so that an oversized request gets the real server's refusal.
const MAX_REQUEST_BYTES: usize = 16 << 20;

pub(super) type Upload = UnsyncBoxBody<Bytes, BoxError>;

pub(super) fn whole(bytes: Bytes) -> Upload {
    Full::new(bytes).map_err(BoxError::from).boxed_unsync()
}

pub(super) fn expects_continue<B>(request: &Request<B>) -> bool {
    request.version() == Version::HTTP_11 && request.headers().contains_key(header::EXPECT)
}

pub(super) async fn read(request: Request<Incoming>) -> Result<Request<Upload>, BoxError> {
    let (mut head, body) = request.into_parts();
    head.headers.remove(header::EXPECT);
    Ok(Request::from_parts(head, whole(bytes_of(body).await?)))
}

/// hyper says "100" to the client when the body is first read. So that waits for the API server's own "100".
pub(super) fn once_invited(request: Request<Incoming>, exchange: Arc<Exchange>) -> Request<Upload> {
    let invitation = CancellationToken::new();
    let invited = invitation.clone().cancelled_owned();
    let mut request = request.map(|body| {
        let frame = async move {
            invited.await;
            tokio::time::sleep(exchange.latency()).await;
            bytes_of(body).await.map(Frame::data)
        };
        StreamBody::new(stream::once(frame)).boxed_unsync()
    });
    hyper::ext::on_informational(&mut request, move |answer| {
        if answer.status() == StatusCode::CONTINUE {
            invitation.cancel();
        }
    });
    request
}

async fn bytes_of(body: Incoming) -> Result<Bytes, BoxError> {
    Ok(Limited::new(body, MAX_REQUEST_BYTES).collect().await?.to_bytes())
}
