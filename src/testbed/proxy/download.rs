//! Passes a response's body on, for as long as no fault ends or silences it.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures::stream;
use http::{Response, header};
use http_body_util::BodyExt;

use super::Fault;
use super::answers::{self, Body};
use super::link::{Link, is_stream_reset};
use super::rules::{Exchange, Flow};

pub(super) fn pass_on(
    response: Response<Body>,
    fault: Option<Fault>,
    exchange: Arc<Exchange>,
    link: Arc<Link>,
) -> Response<Body> {
    let content_type = response.headers().get(header::CONTENT_TYPE);
    let is_json = content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/json"));
    let cut = match fault {
        Some(Fault::StallMidBody) => Cut::Halfway,
        _ if exchange.request.is_watch() && response.status().is_success() && is_json => Cut::Events,
        _ => Cut::Chunks,
    };
    response.map(|body| {
        let download = Download { exchange, link, upstream: Some(body), cut, partial: BytesMut::new() };
        answers::body(stream::unfold(download, |mut download| async {
            Some((download.next().await?, download))
        }))
    })
}

/// How the upstream body is divided on its way to the client.
#[derive(PartialEq)]
enum Cut {
    Chunks,
    /// Whole watch events, so that one can be dropped and a clean end never splits one.
    Events,
    /// Half of the first chunk, then silence.
    Halfway,
}

struct Download {
    exchange: Arc<Exchange>,
    link: Arc<Link>,
    upstream: Option<Body>,
    cut: Cut,
    partial: BytesMut,
}

impl Download {
    async fn next(&mut self) -> Option<hyper::Result<Bytes>> {
        loop {
            let mut chunk = match self.next_chunk().await? {
                Ok(chunk) => chunk,
                Err(reset) => return Some(Err(reset)),
            };
            match self.cut {
                Cut::Chunks => {}
                Cut::Events => chunk = self.surviving_events(&chunk),
                Cut::Halfway => {
                    self.exchange.silence();
                    chunk.truncate(chunk.len() / 2);
                }
            }
            if !chunk.is_empty() {
                return Some(Ok(chunk));
            }
        }
    }

    async fn next_chunk(&mut self) -> Option<hyper::Result<Bytes>> {
        match self.exchange.unless_struck(self.upstream.as_mut()?.frame()).await {
            Some(Some(Ok(frame))) => Some(Ok(frame.into_data().unwrap_or_default())),
            Some(Some(Err(error))) if is_stream_reset(&error) => Some(Err(error)),
            Some(Some(Err(_))) => self.exchange.reset().await,
            Some(None) => None,
            None => {
                self.link.abandon_request();
                self.upstream = None;
                if self.exchange.flow() == Flow::Ended { None } else { self.exchange.hang().await }
            }
        }
    }

    fn surviving_events(&mut self, chunk: &[u8]) -> Bytes {
        self.partial.extend_from_slice(chunk);
        let mut events = BytesMut::new();
        while let Some(end) = memchr::memchr(b'\n', &self.partial) {
            let event = self.partial.split_to(end + 1);
            if !(is_change(&event) && self.exchange.drops_next_event()) {
                events.extend_from_slice(&event);
            }
        }
        events.freeze()
    }
}

/// The API server always writes an event's type first.
fn is_change(event: &[u8]) -> bool {
    let kind = event.strip_prefix(br#"{"type":""#).unwrap_or_default();
    ["ADDED", "MODIFIED", "DELETED"].iter().any(|change| kind.starts_with(change.as_bytes()))
}
