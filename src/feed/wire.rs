//! The API server's bytes: a watch stream cut into events, and the few fields of an object that
//! say where it belongs. Objects of other replicas' shards are never decoded further.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use kube::core::Status;
use memchr::memmem;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::client::explain;
use crate::protocol::{Cause, Ending, secs};

/// etcd takes objects of 1.5 MiB by default. This leaves room, and still bounds a line that never ends.
pub(crate) const LONGEST_LINE: usize = 64 << 20;

/// A watch event, of which only the type and the metadata have been decoded.
pub(crate) struct Event<'a> {
    pub(crate) r#type: EventType,
    pub(crate) meta: Meta<'a>,
    pub(crate) bytes: &'a [u8],
}

/// Cuts a watch's stream into events, however it arrives in chunks.
pub(crate) trait Split {
    /// An `ERROR` event is not passed on. It ends the watch.
    fn push(
        &mut self,
        chunk: &[u8],
        on_event: impl FnMut(Event<'_>) -> Result<(), Ending>,
    ) -> Result<(), Ending>;

    fn is_mid_event(&self) -> bool;
}

/// A stream of JSON events, one on each line.
#[derive(Default)]
pub(crate) struct Lines {
    unfinished: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
#[error("the answer is not what an API server sends")]
pub(crate) struct Garbled;

impl From<Garbled> for Ending {
    fn from(garbled: Garbled) -> Self {
        Self::Transient(Cause::new(garbled.to_string()))
    }
}

impl Split for Lines {
    fn push(
        &mut self,
        chunk: &[u8],
        mut on_event: impl FnMut(Event<'_>) -> Result<(), Ending>,
    ) -> Result<(), Ending> {
        self.push_lines(chunk, |bytes| match skim_event(bytes)? {
            (EventType::Error, _) => Err(in_stream(event_object(bytes)?.get())),
            (r#type, meta) => on_event(Event { r#type, meta, bytes }),
        })
    }

    fn is_mid_event(&self) -> bool {
        !self.unfinished.trim_ascii().is_empty()
    }
}

impl Lines {
    fn push_lines<E: From<Garbled>>(
        &mut self,
        mut chunk: &[u8],
        mut on_line: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        while let Some(end) = memchr::memchr(b'\n', chunk) {
            let line = if self.unfinished.is_empty() {
                Cow::Borrowed(&chunk[..end])
            } else {
                self.unfinished.extend_from_slice(&chunk[..end]);
                Cow::Owned(std::mem::take(&mut self.unfinished))
            };
            if !line.trim_ascii().is_empty() {
                on_line(&line)?;
            }
            chunk = &chunk[end + 1..];
        }
        self.unfinished.extend_from_slice(chunk);
        if self.unfinished.len() > LONGEST_LINE { Err(Garbled.into()) } else { Ok(()) }
    }
}

#[derive(Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Meta<'a> {
    #[serde(borrow)]
    pub(crate) name: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) namespace: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) resource_version: Cow<'a, str>,
    /// Only on lists.
    #[serde(borrow, rename = "continue")]
    pub(crate) continuation: Cow<'a, str>,
}

#[derive(Deserialize)]
struct Skimmed<'a> {
    #[serde(borrow, default)]
    metadata: Meta<'a>,
}

/// The metadata of an object, or `None` if it is not one.
pub(crate) fn skim(object: &[u8]) -> Option<Meta<'_>> {
    serde_json::from_slice::<Skimmed<'_>>(object).ok().map(|skimmed| skimmed.metadata)
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum EventType {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

/// A line of a watch stream, with its object read as `O`.
#[derive(Deserialize)]
struct Line<O> {
    r#type: EventType,
    object: O,
}

fn skim_event(line: &[u8]) -> Result<(EventType, Meta<'_>), Garbled> {
    let event: Line<Skimmed<'_>> = serde_json::from_slice(line).map_err(|_| Garbled)?;
    Ok((event.r#type, event.object.metadata))
}

pub(crate) fn event_object(line: &[u8]) -> Result<&RawValue, Garbled> {
    serde_json::from_slice(line).map(|event: Line<_>| event.object).map_err(|_| Garbled)
}

/// What an `ERROR` event means for a chain.
pub(crate) fn in_stream(object: &str) -> Ending {
    let Ok(status) = serde_json::from_str::<Status>(object) else { return Garbled.into() };
    if status.message.contains("Too large resource version") {
        return Ending::ServerBehind;
    }
    meaning(
        StatusCode::from_u16(status.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
        None,
        object.as_bytes(),
    )
}

/// What an error with this status and body means for a chain.
pub(super) fn meaning(status: StatusCode, retry_after: Option<Duration>, body: &[u8]) -> Ending {
    match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            Ending::Failed(Cause::refusal(status.to_string()))
        }
        StatusCode::NOT_FOUND => Ending::NotFound,
        StatusCode::GONE => Ending::Gone,
        // A kind whose storage cannot start, for want of its conversion webhook say, answers 429 too. That
        // is an error, and no sign of load.
        StatusCode::TOO_MANY_REQUESTS if memmem::find(body, b"initializing").is_none() => {
            Ending::Throttled(retry_after.unwrap_or(secs(1)))
        }
        _ => Ending::Transient(Cause::new(explain(status, body))),
    }
}

/// One page of a LIST, with its objects undecoded.
pub(crate) struct Page {
    pub(crate) is_protobuf: bool,
    pub(crate) api_version: String,
    pub(crate) kind: String,
    pub(crate) version: String,
    /// Empty on the last page.
    pub(crate) continuation: String,
    /// The objects, or the rows of a `Table`.
    pub(crate) items: Vec<Bytes>,
    /// Set if it is a `Table`.
    pub(crate) columns: Option<Bytes>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct List<'a> {
    api_version: String,
    kind: String,
    #[serde(borrow)]
    metadata: Meta<'a>,
    /// Some lists say `null` for none.
    #[serde(borrow, alias = "rows")]
    items: Option<Vec<&'a RawValue>>,
    #[serde(borrow)]
    column_definitions: Option<&'a RawValue>,
}

impl Page {
    pub(crate) fn from_json(body: &Bytes) -> Result<Self, Garbled> {
        let List { api_version, kind, metadata, items, column_definitions } =
            serde_json::from_slice(body).map_err(|_| Garbled)?;
        let items = items.into_iter().flatten().map(|item| body.slice_ref(item.get().as_bytes())).collect();
        let (version, continuation) = (metadata.resource_version.into(), metadata.continuation.into());
        let columns = column_definitions.map(|it| body.slice_ref(it.get().as_bytes()));
        Ok(Self { is_protobuf: false, api_version, kind, version, continuation, items, columns })
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use serde_json::json;

    use super::*;

    /// An object with its fields in random order, and keys that are sometimes escaped.
    fn object(rng: &mut Rng, mut fields: Vec<(&str, String)>) -> String {
        rng.shuffle(&mut fields);
        let fields: Vec<_> = (fields.into_iter())
            .map(|(key, value)| {
                format!(
                    "\"{}\": {value}",
                    if rng.u8(..4) == 0 { key.replace('a', "\\u0061") } else { key.into() }
                )
            })
            .collect();
        format!("{{{}}}", fields.join(","))
    }

    fn awkward_text(rng: &mut Rng) -> String {
        let pieces = ["\n", "\"", "\\", "}", "{", "é", "🐕", "\"namespace\":\"decoy\"", "\\n", "x"];
        (0..rng.usize(..6)).map(|_| pieces[rng.usize(..pieces.len())]).collect()
    }

    fn event(rng: &mut Rng, namespace: &str, name: &str) -> String {
        let decoy =
            json!({"namespace": "decoy", "metadata": {"namespace": "decoy", "name": awkward_text(rng)}});
        let mut metadata = vec![
            ("name", json!(name).to_string()),
            ("resourceVersion", "\"7\"".into()),
            ("labels", json!({"namespace": "decoy"}).to_string()),
            ("ownerReferences", json!([decoy]).to_string()),
        ];
        metadata.extend((!namespace.is_empty()).then(|| ("namespace", json!(namespace).to_string())));
        let metadata = object(rng, metadata);
        let body = object(
            rng,
            vec![("metadata", metadata), ("spec", decoy.to_string()), ("namespace", "\"decoy\"".into())],
        );
        object(rng, vec![("type", "\"MODIFIED\"".into()), ("object", body)])
    }

    #[test]
    fn any_chunking_of_any_spelling_gives_the_same_events() {
        for seed in 0..1000 {
            let rng = &mut Rng::with_seed(seed);
            let expected: Vec<_> =
                (0..rng.usize(1..5)).map(|_| (awkward_text(rng), awkward_text(rng))).collect();
            let stream: String = (expected.iter())
                .map(|(namespace, name)| event(rng, namespace, name) + ["\n", "\r\n", "\n\n"][rng.usize(..3)])
                .collect();

            let (mut splitter, mut found, mut rest) = (Lines::default(), Vec::new(), stream.as_bytes());
            let longest_chunk = [1, 7, 300, 9000][rng.usize(..4)];
            while !rest.is_empty() {
                let chunk = rest.split_off(..rng.usize(..=longest_chunk).min(rest.len())).unwrap();
                let on_line = |line: &[u8]| {
                    let (event_type, meta) = skim_event(line)?;
                    assert_eq!((event_type, &*meta.resource_version), (EventType::Modified, "7"));
                    assert_eq!(skim(event_object(line)?.get().as_bytes()).as_ref(), Some(&meta));
                    found.push((meta.namespace.into_owned(), meta.name.into_owned()));
                    Ok::<_, Garbled>(())
                };
                splitter.push_lines(chunk, on_line).unwrap_or_else(|_| panic!("seed {seed}: {stream}"));
            }
            assert_eq!(found, expected, "seed {seed}");
            assert!(!splitter.is_mid_event());
        }
    }

    #[test]
    fn an_endless_line_is_refused() {
        let (mut splitter, chunk) = (Lines::default(), vec![b'x'; 1 << 20]);
        let accepted =
            (0..100).take_while(|_| splitter.push_lines(&chunk, |_| Ok::<_, Garbled>(())).is_ok()).count();
        assert_eq!(accepted, 64);
    }
}
