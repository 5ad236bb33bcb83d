//! The last check of a write's deadline.
//!
//! A process can be paused after the gate has let a write through, and before the write reaches the socket.
//! It would send the write when it wakes, long after its Lease has passed on. So the body looks at the clock
//! as it is written, and fails if it is late. The server acts on no write whose body has not ended.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{HeaderValue, Request, StatusCode, header};
use http_body::{Body, Frame, SizeHint};
use tokio_util::sync::CancellationToken;

use super::Failure;
use crate::protocol::Moment;

/// `Expect: 100-continue`: the head of a request goes alone, and its body only once that is released.
#[derive(Clone, Default)]
pub(crate) struct Handshake {
    invited: CancellationToken,
    released: CancellationToken,
}

impl Handshake {
    pub(crate) fn attach(&self, request: &mut Request<Bytes>) {
        let invited = self.invited.clone();
        request.headers_mut().insert(header::EXPECT, HeaderValue::from_static("100-continue"));
        request.extensions_mut().insert(self.clone());
        hyper::ext::on_informational(request, move |answer| {
            if answer.status() == StatusCode::CONTINUE {
                invited.cancel();
            }
        });
    }

    /// Waits for the "100".
    pub(crate) async fn invited(&self) {
        self.invited.cancelled().await;
    }

    pub(crate) fn release(&self) {
        self.released.cancel();
    }
}

pub(super) struct Outgoing {
    released: Option<BoxFuture<'static, ()>>,
    /// `None` once it has been written, and for a request that needs no check.
    data: Option<Bytes>,
    deadline: Moment,
}

impl Outgoing {
    /// A write may have no body, as many a DELETE has none. Its head alone would then be the whole request.
    /// So an empty body is sent in chunks, and the server waits for the last of them.
    pub(super) fn by(deadline: Moment, mut request: Request<Bytes>) -> Request<Self> {
        let is_checked = !request.method().is_safe() || !request.body().is_empty();
        request.headers_mut().remove(header::CONTENT_LENGTH);
        let released =
            request.extensions_mut().remove::<Handshake>().map(|it| it.released.cancelled_owned().boxed());
        request.map(|data| Self { released, data: is_checked.then_some(data), deadline })
    }
}

impl Body for Outgoing {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        if let Some(released) = &mut self.released {
            std::task::ready!(released.poll_unpin(context));
            self.released = None;
        }
        let is_late = Moment::now() >= self.deadline;
        Poll::Ready(
            self.data.take().map(|data| if is_late { Err(Failure::Deadline) } else { Ok(Frame::data(data)) }),
        )
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match self.data.as_ref().map(Bytes::len) {
            Some(0) => SizeHint::new(),
            length => SizeHint::with_exact(length.unwrap_or(0) as u64),
        }
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;
    use crate::protocol::secs;

    #[tokio::test]
    async fn a_body_is_withheld_after_its_deadline() {
        for text in ["{}", ""] {
            let body =
                |deadline| Outgoing::by(deadline, Request::delete("/").body(text.into()).unwrap()).collect();
            assert_eq!(body(Moment::now() + secs(60)).await.unwrap().to_bytes(), text);
            assert!(matches!(body(Moment::now()).await, Err(Failure::Deadline)));
        }
    }
}
