//! Kubernetes' protobuf, as far as every kind has it in common. Objects stay bytes. Pure.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use serde_json::json;

use crate::feed::wire::{self, EventType, Garbled, Meta, Page, in_stream};
use crate::protocol::Ending;

/// The first bytes of an object that stands alone. Items of a list lack them.
const MAGIC: &[u8] = b"k8s\0";

/// The bytes of the length before each event.
pub(super) const PREFIX: usize = 4;

fn decode<M: Message + Default>(bytes: Option<impl bytes::Buf>) -> Result<M, Garbled> {
    M::decode(bytes.ok_or(Garbled)?).map_err(|_| Garbled)
}

fn unpack(object: &Bytes) -> Result<Envelope, Garbled> {
    decode(object.strip_prefix(MAGIC).map(|rest| object.slice_ref(rest)))
}

/// An `ERROR` event ends the watch.
pub(super) fn skim_event(frame: &[u8]) -> Result<wire::Event<'_>, Ending> {
    let Event { event_type, object } = decode(frame.get(PREFIX..))?;
    let Envelope { raw, .. } = unpack(&object.unwrap_or_default().raw)?;
    let event_type = serde_json::from_value(event_type.into()).map_err(|_| Garbled)?;
    if event_type == EventType::Error {
        let Status { code, message, .. } = decode(Some(raw))?;
        return Err(in_stream(&json!({"code": code, "message": message}).to_string()));
    }
    Ok(wire::Event { r#type: event_type, meta: skim(&raw)?, bytes: frame })
}

/// The metadata of an object without its envelope, as it stands in a list.
pub(super) fn skim(item: &[u8]) -> Result<Meta<'static>, Garbled> {
    let ObjectMeta { namespace, resource_version } =
        decode::<Object>(Some(item))?.metadata.unwrap_or_default();
    Ok(Meta { namespace: namespace.into(), resource_version: resource_version.into(), ..Meta::default() })
}

pub(super) fn page(body: &Bytes) -> Result<Page, Garbled> {
    let Envelope { type_meta, raw } = unpack(body)?;
    let List { metadata, items } = decode(Some(raw))?;
    let TypeMeta { api_version, kind } = type_meta.ok_or(Garbled)?;
    let ListMeta { resource_version: version, continuation } = metadata.ok_or(Garbled)?;
    Ok(Page { is_protobuf: true, api_version, kind, version, continuation, items, columns: None })
}

/// A watch event for `item`, with the length that comes before it in a stream.
pub(super) fn event(event_type: &str, api_version: &str, kind: &str, item: Bytes) -> Vec<u8> {
    let type_meta = Some(TypeMeta { api_version: api_version.into(), kind: kind.into() });
    let raw = [MAGIC, &Envelope { type_meta, raw: item }.encode_to_vec()].concat().into();
    let event = Event { event_type: event_type.into(), object: Some(Raw { raw }) }.encode_to_vec();
    [&(event.len() as u32).to_be_bytes()[..], &event].concat()
}

/// An object of any kind that has nothing but this metadata.
pub(super) fn blank(version: &str, (key, value): (&str, &str)) -> Bytes {
    let annotations = [(key.into(), value.into())].into();
    let metadata = BlankMeta { resource_version: version.into(), annotations };
    Blank { metadata: Some(metadata) }.encode_to_vec().into()
}

/// The message of a `Status` that stands alone.
pub(super) fn message_of(status: &Bytes) -> Option<String> {
    decode::<Status>(Some(unpack(status).ok()?.raw)).ok().map(|status| status.message)
}

/// The holder of a Lease that stands alone, and its duration in seconds.
pub(super) fn term_of(lease: &Bytes) -> Option<(String, i32)> {
    let LeaseSpec { holder, seconds } = decode::<Lease>(Some(unpack(lease).ok()?.raw)).ok()?.spec?;
    Some((holder, seconds))
}

pub(super) fn failure(code: u16, reason: &str, message: &str) -> Bytes {
    Status { status: "Failure".into(), message: message.into(), reason: reason.into(), code: code.into() }
        .encode_to_vec()
        .into()
}

#[derive(Message)]
struct Lease {
    #[prost(message, optional, tag = 2)]
    spec: Option<LeaseSpec>,
}

#[derive(Message)]
struct LeaseSpec {
    #[prost(string, tag = 1)]
    holder: String,
    #[prost(int32, tag = 2)]
    seconds: i32,
}

#[derive(Message)]
struct Event {
    #[prost(string, tag = 1)]
    event_type: String,
    #[prost(message, optional, tag = 2)]
    object: Option<Raw>,
}

#[derive(Message)]
struct Raw {
    #[prost(bytes = "bytes", tag = 1)]
    raw: Bytes,
}

#[derive(Message)]
struct Envelope {
    #[prost(message, optional, tag = 1)]
    type_meta: Option<TypeMeta>,
    #[prost(bytes = "bytes", tag = 2)]
    raw: Bytes,
}

#[derive(Message)]
struct TypeMeta {
    #[prost(string, tag = 1)]
    api_version: String,
    #[prost(string, tag = 2)]
    kind: String,
}

#[derive(Message)]
struct List {
    #[prost(message, optional, tag = 1)]
    metadata: Option<ListMeta>,
    #[prost(bytes = "bytes", repeated, tag = 2)]
    items: Vec<Bytes>,
}

#[derive(Message)]
struct ListMeta {
    #[prost(string, tag = 2)]
    resource_version: String,
    #[prost(string, tag = 3)]
    continuation: String,
}

#[derive(Message)]
struct Object {
    #[prost(message, optional, tag = 1)]
    metadata: Option<ObjectMeta>,
}

#[derive(Message)]
struct ObjectMeta {
    #[prost(string, tag = 3)]
    namespace: String,
    #[prost(string, tag = 6)]
    resource_version: String,
}

/// For encoding only. If [`Object`] had annotations, those of every user's object would be decoded.
#[derive(Message)]
struct Blank {
    #[prost(message, optional, tag = 1)]
    metadata: Option<BlankMeta>,
}

#[derive(Message)]
struct BlankMeta {
    #[prost(string, tag = 6)]
    resource_version: String,
    #[prost(btree_map = "string, string", tag = 12)]
    annotations: BTreeMap<String, String>,
}

#[derive(Message)]
struct Status {
    #[prost(string, tag = 2)]
    status: String,
    #[prost(string, tag = 3)]
    message: String,
    #[prost(string, tag = 4)]
    reason: String,
    #[prost(int32, tag = 6)]
    code: i32,
}
