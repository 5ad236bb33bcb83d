//! Makes each part of a response late by the latency that was in force when it set out.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream;
use http::Response;
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};

use super::answers::{self, Body};
use super::rules::Exchange;

/// What may be under way in one response. Only beyond this does latency limit throughput.
const MAX_BYTES_UNDER_WAY: usize = 64 << 20;

/// Returns when the head is due.
pub(super) async fn by_latency(response: Response<Body>, exchange: Arc<Exchange>) -> Response<Body> {
    let (head, body) = response.into_parts();
    let mut queue = Queue { source: Some(body), parts: VecDeque::new(), bytes: 0, exchange };
    queue.fill_for(queue.exchange.latency()).await;
    let parts = stream::unfold(queue, |mut queue| async { Some((queue.next().await?, queue)) });
    Response::from_parts(head, answers::body(parts))
}

struct Part {
    sent: Instant,
    latency: Duration,
    /// `None` is the end of the body.
    content: Option<hyper::Result<Bytes>>,
}

impl Part {
    fn bytes(&self) -> usize {
        self.content.iter().flatten().map(Bytes::len).sum()
    }
}

struct Queue {
    source: Option<Body>,
    parts: VecDeque<Part>,
    bytes: usize,
    exchange: Arc<Exchange>,
}

impl Queue {
    async fn next(&mut self) -> Option<hyper::Result<Bytes>> {
        if self.parts.is_empty() {
            self.take_in().await;
        }
        let part = self.parts.pop_front()?;
        self.fill_for(part.latency.saturating_sub(part.sent.elapsed())).await;
        self.bytes -= part.bytes();
        part.content
    }

    /// Waits, but goes on reading, so that the delays of successive parts overlap.
    async fn fill_for(&mut self, span: Duration) {
        if span.is_zero() {
            return;
        }
        let mut due = pin!(sleep(span));
        loop {
            tokio::select! {
                biased;
                () = &mut due => return,
                () = self.take_in(), if self.source.is_some() && self.bytes < MAX_BYTES_UNDER_WAY => {}
            }
        }
    }

    async fn take_in(&mut self) {
        let Some(source) = &mut self.source else { return };
        let frame = source.frame().await;
        let content = frame.map(|frame| frame.map(|frame| frame.into_data().unwrap_or_default()));
        if !matches!(content, Some(Ok(_))) {
            self.source = None;
        }
        let part = Part { sent: Instant::now(), latency: self.exchange.latency(), content };
        self.bytes += part.bytes();
        self.parts.push_back(part);
    }
}
