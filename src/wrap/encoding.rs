//! The two encodings of a watch. Every client could read JSON, but it costs a Go operator and the API
//! server several times the work of protobuf, so both are relayed. Of an event, only the few fields that
//! say where it belongs are decoded. Pure.

use bytes::BytesMut;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use serde_json::{Value, json};
use tokio_util::codec::{Decoder, LengthDelimitedCodec};

use super::protobuf::{self, PREFIX};
use super::refusal::status;
use crate::feed::wire::{Event, Garbled, LONGEST_LINE, Lines, Split};
use crate::protocol::Ending;

pub(super) const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    Json,
    Protobuf,
}

impl Encoding {
    pub(super) fn of(answer: &HeaderMap) -> Self {
        let is_protobuf =
            answer.get(header::CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(PROTOBUF.as_bytes()));
        if is_protobuf { Self::Protobuf } else { Self::Json }
    }

    pub(super) fn content_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Protobuf => "application/vnd.kubernetes.protobuf;stream=watch",
        }
    }

    /// What to write after an event, as [`Events`] gives it, to make a stream again.
    pub(super) fn ending(self) -> &'static [u8] {
        if self == Self::Json { b"\n" } else { b"" }
    }

    /// The events in a part of a stream that holds only whole ones, as a WebSocket carries them: a JSON event with
    /// its line end, and a protobuf one without its length.
    pub(super) fn events_in(self, mut chunk: &[u8]) -> impl Iterator<Item = &[u8]> {
        std::iter::from_fn(move || {
            let length = match self {
                Self::Json => memchr::memchr(b'\n', chunk)? + 1,
                Self::Protobuf => u32::from_be_bytes(chunk.split_off(..PREFIX)?.try_into().ok()?) as usize,
            };
            chunk.split_off(..length)
        })
    }

    /// An `ERROR` event with 410, which every client answers with a LIST.
    pub(super) fn too_old(self) -> Vec<u8> {
        self.error(&status(StatusCode::GONE, "too old resource version"))
    }

    /// An `ERROR` event with this `Status`.
    pub(super) fn error(self, status: &Value) -> Vec<u8> {
        if self == Self::Json {
            return format!("{}\n", json!({"type": "ERROR", "object": status})).into();
        }
        let [reason, message] = ["reason", "message"].map(|it| status[it].as_str().unwrap_or_default());
        let code = status["code"].as_u64().and_then(|it| it.try_into().ok()).unwrap_or_default();
        protobuf::event("ERROR", "v1", "Status", protobuf::failure(code, reason, message))
    }
}

/// Asks for `encoding` or else JSON. With `as_type` it asks for the objects as that type: their metadata, or a table.
pub(super) fn accepting(mut headers: HeaderMap, encoding: Encoding, as_type: Option<&str>) -> HeaderMap {
    let form = as_type.map(|it| format!(";as={it};g=meta.k8s.io;v=v1")).unwrap_or_default();
    let first = if encoding == Encoding::Protobuf { format!("{PROTOBUF}{form},") } else { String::new() };
    let last = if form.is_empty() { "" } else { ",application/json" };
    let wish = HeaderValue::try_from(format!("{first}application/json{form}{last}"));
    headers.insert(header::ACCEPT, wish.unwrap_or(HeaderValue::from_static("application/json")));
    headers.remove(header::ACCEPT_ENCODING);
    headers
}

/// Cuts a stream into events. A JSON event comes without its line end, and a protobuf one with its length.
pub(super) enum Events {
    Lines(Lines),
    Frames(LengthDelimitedCodec, BytesMut),
}

impl Events {
    pub(super) fn new(encoding: Encoding) -> Self {
        let mut frames = LengthDelimitedCodec::builder();
        frames.max_frame_length(LONGEST_LINE).num_skip(0).length_adjustment(PREFIX as isize);
        match encoding {
            Encoding::Json => Self::Lines(Lines::default()),
            Encoding::Protobuf => Self::Frames(frames.new_codec(), BytesMut::new()),
        }
    }
}

impl Split for Events {
    fn push(
        &mut self,
        chunk: &[u8],
        mut on_event: impl FnMut(Event<'_>) -> Result<(), Ending>,
    ) -> Result<(), Ending> {
        let (codec, unfinished) = match self {
            Self::Lines(lines) => return lines.push(chunk, on_event),
            Self::Frames(codec, unfinished) => (codec, unfinished),
        };
        unfinished.extend_from_slice(chunk);
        while let Some(frame) = codec.decode(unfinished).map_err(|_| Garbled)? {
            on_event(protobuf::skim_event(&frame)?)?;
        }
        Ok(())
    }

    fn is_mid_event(&self) -> bool {
        match self {
            Self::Lines(lines) => lines.is_mid_event(),
            Self::Frames(_, unfinished) => !unfinished.is_empty(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::feed::wire::Page;

    #[test]
    fn any_chunking_gives_the_same_events_and_a_cut_stream_is_known() {
        for encoding in [Encoding::Json, Encoding::Protobuf] {
            let page = br#"{"apiVersion":"v1","kind":"PodList","metadata":{"resourceVersion":"7"}}"#;
            let page = Page::from_json(&page[..].into()).unwrap();
            let stream =
                Page { is_protobuf: encoding == Encoding::Protobuf, ..page }.end_of_list("Pod").repeat(3);
            assert_eq!(encoding.events_in(&stream).count(), 3);
            let too_old = Events::new(encoding).push(&encoding.too_old(), |_| Ok(()));
            assert!(matches!(too_old, Err(Ending::Gone)));
            for size in [1, 3, 50, 9000] {
                let (mut events, mut again) = (Events::new(encoding), Vec::new());
                for chunk in stream.chunks(size) {
                    let on_event = |event: Event<'_>| {
                        assert_eq!(event.meta.resource_version, "7");
                        again.extend([event.bytes, encoding.ending()].concat());
                        Ok(())
                    };
                    events.push(chunk, on_event).unwrap();
                }
                assert!(again == stream && !events.is_mid_event());
                events.push(&stream[..9], |_| Ok(())).unwrap();
                assert!(events.is_mid_event());
            }
        }
    }

    #[test]
    fn what_is_no_protobuf_event_is_refused() {
        assert!(Events::new(Encoding::Protobuf).push(br#"{"type":"ADDED"}"#, |_| Ok(())).is_err());
        for frame in [&b""[..], b"\0\0\0\0", b"\0\0\0\x02\xff\xff"] {
            assert!(matches!(protobuf::skim_event(frame), Err(Ending::Transient(_))));
        }
    }
}
